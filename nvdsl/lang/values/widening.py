"""Computes in 64 bits the indices into large arrays, and the Python floats whose last bits show.

Those are the floats that reach an f64, and the ones that decide an integer or a comparison.

Tracing gives each number its narrow type, since it cannot know where the number will go. Afterwards
each one that went to such a place gets a 64-bit *twin*, and so does all that it was computed from,
back through branches and loops. Its other uses keep the narrow value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import defining_op, emit, value
from nvdsl.lang.trace import Trace
from nvdsl.lang.values import arithmetic
from nvdsl.lang.values.carrying import CarriedValue, carried_as, carry_more, loop_of
from nvdsl.lang.values.number import Number
from nvdsl.lang.values.provenance import NOTE, Note, is_pythons

# Ops that only move elements about.
_MOVES = frozenset(
    f"vector.{name}"
    for name in "broadcast extract extract_strided_slice from_elements shuffle to_elements".split()
)


class _History(NamedTuple):
    """A value in the history of a use, and the values that it came from directly."""

    dtype: DType
    sources: Sequence[ir.Value]
    carried: CarriedValue | None


def finish(trace: Trace, function: ir.Operation) -> None:
    """Add the twins, and take the notes out of the IR. The trace must be active."""
    if not trace.notes:
        return
    notes, spent = _take_notes(trace, function), []
    widening = _Widening(notes, trace.python_floats)
    widening.choose_floats()
    widening.choose_integers()
    if widening.remade:
        seals = [x for x, note in notes.items() if note.kind == "seal"]
        spent = widening.rewrite(function)
        notes = {**{x: notes[x] for x in seals}, **_take_notes(trace, function)}
    for sealed, note in notes.items():
        if note.kind == "seal":
            op = defining_op(sealed)
            sealed.replace_all_uses_with(op.operands[0])
            op.erase()
    if spent:
        _erase_unused(function, set(spent))


def _take_notes(trace: Trace, function: ir.Operation) -> dict[ir.Value, Note]:
    notes = {}
    for op in nested_ops(function):
        if NOTE in op.attributes:
            notes[ir.Value(op.results[0])] = trace.notes[op.attributes[NOTE].value]
            del op.attributes[NOTE]
    return notes


def _wide(dtype: DType) -> DType:
    return dtypes.f64 if dtype.is_float else dtype if dtype.bits == 64 else dtypes.i64


def _spread(nodes: dict[ir.Value, _History], seeds: Iterable[ir.Value]) -> set[ir.Value]:
    """The seeds, and all of `nodes` that come from one."""
    users = defaultdict(list)
    for each, node in nodes.items():
        for source in node.sources:
            users[source].append(each)
    reached, pending = set(), list(seeds)
    while pending:
        if (each := pending.pop()) not in reached:
            reached.add(each)
            pending += users[each]
    return reached


def _erase_unused(function: ir.Operation, spent: set[ir.Value]) -> None:
    """Nothing else simplifies the host function, where they would become kernel parameters."""
    for op in reversed(nested_ops(function)):
        if op.name.startswith(("arith.", "math.")) and len(op.results) == 1:
            if (result := ir.Value(op.result)) in spent and not list(result.uses):
                op.erase()


@contextmanager
def _ahead_of(op: ir.Operation) -> Iterator[None]:
    with ir.InsertionPoint(op), op.location:
        yield


class _Widening:
    """Values are plain `ir.Value`s here, since a `Number` is no key and its `==` emits an op."""

    def __init__(self, notes: dict[ir.Value, Note], python_floats: Iterable[ir.Value]) -> None:
        self.notes = notes
        self.steps = self._noted("step", "wrap", "pick", "side")
        self.python_floats = set(map(ir.Value, python_floats))
        self.nodes: dict[ir.Value, _History] = {}
        self.inexact: set[ir.Value] = set()  # those whose twin may differ from their extension
        self.chosen: dict[ir.Value, _History] = {}  # those that get a twin
        self.remade: set[ir.Value] = set()  # those that give way to an exact value
        self.twins: dict[ir.Value, Number] = {}

    def _noted(self, *kinds: str) -> dict[ir.Value, Note]:
        return {x: note for x, note in self.notes.items() if note.kind in kinds}

    def _operands(self, x: ir.Value) -> dict[ir.Value, DType]:
        """Those of a noted value, less integer constants."""
        op = defining_op(x)
        found = ((operand.of(op), operand.dtype) for operand in self.notes[x].operands)
        return {source: dtype for source, dtype in found if source is not None}

    def _trace_back(self, uses: Iterable[ir.Value]) -> None:
        self.nodes = {}
        pending = [source for use in uses for source in self._operands(use).items()]
        while pending:
            each, dtype = pending.pop()
            if each in self.nodes:
                continue
            op, carried = defining_op(each), None
            if each in self.steps:
                sources = self._operands(each)
            else:
                raws: Sequence[ir.Value] = ()
                if op is not None and op.name in _MOVES:
                    raws = [x for x in op.operands if not isinstance(x.type, ir.IndexType)]
                elif loop := loop_of(each):
                    raws = list(loop.operands)[:3]
                elif carried := carried_as(each):
                    raws = carried.incoming
                sources = dict.fromkeys(map(ir.Value, raws), dtype)
            self.nodes[each] = _History(dtype, list(sources), carried)
            pending += sources.items()

    def _remake(self, use: ir.Value) -> bool:
        """Compute `use` from twins, if that could change it."""
        pending = [x for x in self._operands(use) if x in self.inexact]
        if pending:
            self.remade.add(use)
        while pending:
            if (each := pending.pop()) in self.inexact and each not in self.chosen:
                self.chosen[each] = self.nodes[each]
                pending += self.nodes[each].sources
        return use in self.remade

    def _decisions(self, *, on_floats: bool) -> list[ir.Value]:
        noted = self._noted("order", "decision", "whole").items()
        return [x for x, note in noted if note.operands[0].dtype.is_float == on_floats]

    def choose_floats(self) -> None:
        """Arithmetic that a true f32 takes part in stays f32, as in NumPy."""
        uses, sides = self._noted("double"), self._noted("side")
        pythons, numpys = self._converted_integers()
        is_needed = uses or sides or pythons or self._noted("whole")
        decisions = self._decisions(on_floats=True) if is_needed else []
        self._trace_back([*uses, *decisions])
        origins = {each for each, node in self.nodes.items() if not node.sources}
        typed = _spread(self.nodes, origins - self.steps.keys() - self.python_floats)
        # A choice may give an f32 on one path and a Python float on another.
        picks = self._noted("pick")
        choices = {x: node for x, node in self.nodes.items() if node.carried or x in picks}
        self.inexact = _spread(choices, self.nodes.keys() - typed)
        chosen = _spread(choices, self.nodes.keys() & sides.keys())
        has_doubles = bool([use for use in uses if self._remake(use)])
        of_pythons, of_numpys = _spread(self.nodes, pythons), _spread(self.nodes, numpys)
        of_arguments = _spread(self.nodes, self.python_floats)
        for decision in decisions:
            operands = self._operands(decision)
            # `math.ceil(n / 256)` and `i < n / 2` are exact in Python.
            reasons = self.notes[decision].kind == "whole", not of_pythons.isdisjoint(operands)
            # An argument that widens changes a C export's signature, so it takes `int(n * x)`.
            counts = any(reasons) if of_arguments.isdisjoint(operands) else all(reasons)
            is_exact = has_doubles or (counts and of_numpys.isdisjoint(operands))
            if (is_exact and typed.isdisjoint(operands)) or not chosen.isdisjoint(operands):
                self._remake(decision)

    def _converted_integers(self) -> tuple[set[ir.Value], set[ir.Value]]:
        """The f32 values made of Python's integers, and those made of elements and ids."""
        pythons, numpys = set[ir.Value](), set[ir.Value]()
        for x, note in self.steps.items():
            if note.fixed and not note.operands:
                if (integer := note.fixed[0].of(defining_op(x))) is not None:
                    is_scalar = note.fixed[0].length is None
                    (pythons if is_scalar and is_pythons(integer) else numpys).add(x)
        return pythons, numpys

    def choose_integers(self) -> None:
        uses = self._noted("index")
        decisions = self._decisions(on_floats=False) if uses else []
        self._trace_back([*uses, *decisions])
        self.inexact = _spread(self.nodes, self.nodes.keys() & self._noted("wrap").keys())
        found = [use for use in uses if self._remake(use)]
        while found:  # a counter is compared with its bound, and that with others
            forms = [self.steps[x].form for x in self.chosen.keys() & self.steps.keys()]
            terms = {form.terms for form in forms if form and form.terms}
            undecided = [x for x in decisions if x not in self.remade]
            found = [x for x in undecided if self._guards_index(x, terms) and self._remake(x)]

    def _guards_index(self, test: ir.Value, terms: set[frozenset[tuple[int, int]]]) -> bool:
        """A bounds test must see the index that is used. Other tests, as of a hash, still wrap."""
        note, op = self.notes[test], defining_op(test)
        nodes = [self.nodes[x] for x in self._operands(test)]
        is_index = not self.chosen.keys().isdisjoint(self._operands(test))
        if note.kind == "decision":
            return is_index and all(node.sources for node in nodes)
        for operand in note.operands:
            sources = self.nodes[x].sources if (x := operand.of(op)) is not None else ()
            is_extended = any(self.nodes[source].dtype.bits < 64 for source in sources)
            is_index |= operand.dtype.bits == 64 and not is_extended
            is_index |= operand.form is not None and operand.form.terms in terms
        return is_index

    def _twin(self, x: ir.Value, dtype: DType) -> Number:
        twin = self.twins.get(ir.Value(x))
        if twin is None:
            return Number(arithmetic.convert(x, dtype, _wide(dtype)), _wide(dtype))
        return Number(twin, _wide(dtype))

    def _redone(self, x: ir.Value) -> Number:
        note, op = self.notes[x], defining_op(x)
        twins = [self._twin(each.made_for(op), each.dtype) for each in note.operands]
        return note.redo(*twins, *(Number(each.made_for(op), each.dtype) for each in note.fixed))

    def _moved(self, op: ir.Operation, dtype: DType) -> None:
        operands = [
            x if isinstance(x.type, ir.IndexType) else self._twin(x, dtype) for x in op.operands
        ]
        types = [arithmetic.shaped_like(x, _wide(dtype)) for x in op.results]
        named = [op.attributes[i] for i in range(len(op.attributes))]
        moved = emit(op.name, operands, results=types, **{each.name: each.attr for each in named})
        for old, new in zip(op.results, moved.results, strict=True):
            self.twins[ir.Value(old)] = Number(new, _wide(dtype))

    def rewrite(self, function: ir.Operation) -> list[ir.Value]:
        """Return the values that may now be unused."""
        ops, replaced = nested_ops(function), []
        # Arguments and carried values change last, so until then their twins are placeholders.
        waiting = {}
        for each, node in self.chosen.items():
            if each not in self.steps and (node.carried or defining_op(each) is None):
                with _ahead_of(function.regions[0].blocks[0].operations[0].operation):
                    raw = value("ub.poison", arithmetic.shaped_like(each, _wide(node.dtype)))
                    waiting[each] = self.twins[each] = Number(raw, _wide(node.dtype))
        for op in ops:
            for each in map(ir.Value, op.results):
                if each in self.chosen and each not in self.twins:
                    with _ahead_of(op):
                        if each in self.steps:
                            self.twins[each] = self._redone(each)
                        else:
                            self._moved(op, self.chosen[each].dtype)
                if each in self.remade:
                    with _ahead_of(op):
                        replaced.append((each, self._redone(each)))
        spent = [*self.chosen, *self.remade]
        self._connect(waiting, replaced, spent.append)
        types = [argument.type for argument in function.regions[0].blocks[0].arguments]
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        return spent

    def _connect(
        self,
        waiting: dict[ir.Value, Number],
        replaced: list[tuple[ir.Value, ir.Value]],
        spend: Callable[[ir.Value], None],
    ) -> None:
        """Put real values where the placeholders stand."""
        more: dict[ir.Operation, dict[int, tuple[CarriedValue, DType]]] = defaultdict(dict)
        retyped = []
        for each in waiting:
            dtype, _, carried = self.chosen[each]
            if carried:
                more[carried.op][carried.position] = carried, dtype
                continue
            retyped.append(each)
            if loop := loop_of(each):
                with _ahead_of(loop):
                    for i in range(3):
                        loop.operands[i] = self._twin(loop.operands[i], dtype)
        rebuilt: list[tuple[ir.Value, ir.Value]] = []
        for op, positions in more.items():
            twins, new = carry_more(op, list(positions.values()), self._twin)
            replaced += [(waiting[old], twin) for old, twin in twins.items() if old in waiting]
            rebuilt += zip(op.results, new.results, strict=False)
        for each in retyped:
            dtype = self.chosen[each].dtype
            if dtype is not _wide(dtype):
                each.set_type(ir.Type.parse(_wide(dtype).mlir))
                with _ahead_of(each.owner.operations[0].operation):
                    narrow = arithmetic.convert(each, _wide(dtype), dtype)
                each.replace_all_uses_except(narrow, defining_op(narrow))
                spend(ir.Value(narrow))
            replaced.append((waiting[each], each))
        # A use may be remade as a placeholder, so those go after the uses.
        for old, exact in replaced + rebuilt:
            old.replace_all_uses_with(exact)
        for op in (*map(defining_op, waiting.values()), *more):
            op.erase()
