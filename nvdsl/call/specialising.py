"""Binding a library function: its own checks and choices, as tests in straight-line code.

After a real call, the function runs once more, on descriptions whose numbers are `Symbol`s. Each
question that it asks of one becomes a test, so any call that passes them all would take the same
path to the same `jit` call. Whatever else it does to an array ends the attempt.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from nvdsl.call import guards
from nvdsl.call.bindings import Binding, Bindings, BindingWriter, can_bind
from nvdsl.call.calls import is_in_place
from nvdsl.call.interception import handled_by, intercepted
from nvdsl.call.keys import constant_key, keyword_outline, parts_of
from nvdsl.runtime.libraries.adapters import Described, describe, library_of
from nvdsl.runtime.libraries.autograd import leaves
from nvdsl.runtime.libraries.touches import replaced
from nvdsl.runtime.memo import Memo

_FREE_ATTEMPTS, _CALLS_PER_ATTEMPT = 128, 128  # an attempt costs about twenty unbound calls
_ARITHMETIC = dict(
    zip(
        "add sub mul floordiv truediv mod pow lshift rshift and or xor".split(),
        "+ - * // / % ** << >> & | ^".split(),
        strict=True,
    )
)
_COMPARISONS = dict(zip("lt le eq ne gt ge".split(), "< <= == != > >=".split(), strict=True))
_log = logging.getLogger("nvdsl")

_Call = tuple[Any, tuple[object, ...], dict[str, object]]  # a `jit` function and its arguments


class Symbol:
    """A number of the present call, and the source that computes it for another.

    Python cannot read it unseen: whatever needs its value makes the binding require that value.
    From then on it has no source, so it is harmless in a cache.
    """

    def __init__(
        self, writer: BindingWriter, value: Any, source: str, is_early: bool = False
    ) -> None:
        self.writer, self.value, self.source = writer, value, source
        self.is_early = is_early  # it is an extent, or a comparison of extents

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, which must answer as it would for the number."""
        return type(self.value)

    def pinned(self) -> Any:
        if self.source:
            self.writer.require(f"{self.source} == {self.writer.name(self.value)}")
            self.source = ""
            del self.writer  # which holds the call's arrays
        return self.value

    def derived(self, function: Callable[..., object], form: str, *operands: object) -> Any:
        if not all(isinstance(each, (int, float)) for each in operands):
            return NotImplemented
        value = function(*(x.value if type(x) is Symbol else x for x in operands))
        live = [x for x in operands if type(x) is Symbol and x.source]
        if not live:
            return value
        writer = live[0].writer
        source = form.format(*(source_of(x, writer) for x in operands))
        if type(value) is bool:
            return Symbol(writer, value, source, all(x.is_early for x in live))
        return Symbol(writer, value, writer.let(source))

    def __bool__(self) -> bool:
        if self.source:
            self.writer.require(
                self.source if self.value else f"not {self.source}", first=self.is_early
            )
        return bool(self.value)

    def __repr__(self) -> str:
        return "?"  # a message that is made in case of need must not pin its numbers

    def __neg__(self) -> Any:
        return self.derived(operator.neg, "(-{})", self)

    def __abs__(self) -> Any:
        return self.derived(abs, "abs({})", self)

    def bit_length(self) -> Any:
        return self.derived(int.bit_length, "{}.bit_length()", self)


def _define_operators() -> None:
    def binary(name: str, sign: str, order: int) -> Callable[[Symbol, object], object]:
        function = getattr(operator, f"__{name}__")
        return lambda x, y: x.derived(function, f"({{}} {sign} {{}})", *(x, y)[::order])

    def pinning(function: Callable[[Any], object]) -> Callable[[Symbol], object]:
        return lambda x: function(x.pinned())

    for name, sign in (_ARITHMETIC | _COMPARISONS).items():
        setattr(Symbol, f"__{name}__", binary(name, sign, 1))
    for name, sign in _ARITHMETIC.items():
        setattr(Symbol, f"__r{name}__", binary(name, sign, -1))
    for function in (hash, int, float, operator.index):
        setattr(Symbol, f"__{function.__name__}__", pinning(function))  # type: ignore[attr-defined]


_define_operators()


def source_of(value: object, writer: BindingWriter) -> str:
    if type(value) is Symbol:
        return value.source or source_of(value.value, writer)
    return f"({value})" if type(value) is int else writer.name(value)


def _require_constant(symbolic: object, real: object) -> None:
    """Pin the symbols in a keyword, which must come out as it did in the real call."""
    own, others = parts_of(symbolic), parts_of(real)
    if own is not None and others is not None and type(symbolic) is type(real):
        for pair in zip(own.values(), others.values(), strict=True):
            _require_constant(*pair)
        return
    value = symbolic.pinned() if type(symbolic) is Symbol else symbolic
    if constant_key(value) != constant_key(real):
        raise LookupError(f"it gave {symbolic!r} where the real call gave {real!r}")


class Specialiser(Bindings):
    """Runs a function that makes one `jit` call, and binds it once its calls begin to vary."""

    def __init__(self, function: Callable[..., object], guard_of: Callable[..., guards.Guard]):
        super().__init__()
        self._function, self._guard_of = function, guard_of
        # For each outline, the extents and strides that its calls have had, or None if they varied.
        self._common: Memo[list[list[int | None]]] = Memo(self.kept.capacity)
        self._credit = _FREE_ATTEMPTS * _CALLS_PER_ATTEMPT

    def call(self, args: tuple[Any, ...], keywords: dict[str, object]) -> Any:
        """For a call that the latest binding declined."""
        shapes = [
            (x.dtype, x.ndim, x.shape[-1:]) if library_of(x) else keyword_outline(x) for x in args
        ]
        outline: Hashable = (*shapes, *map(keyword_outline, keywords.values()))
        if found := self.find(outline, args, keywords):
            return found[0]
        self._credit += 1
        if self._credit < _CALLS_PER_ATTEMPT:
            return self._function(*args, **keywords)
        made: list[_Call] = []

        def run(function: Any, args: tuple[object, ...], keywords: dict[str, object]) -> None:
            made.append((function, args, keywords))
            function(*args, **keywords)

        with intercepted(run):
            result = self._function(*args, **keywords)
        arrays = [describe(each) for each in leaves(args) if library_of(each)]
        now: list[list[int | None]] = [[*each.shape, *each.strides] for each in arrays]
        before = self._common.get(outline, [])
        if [*map(len, before)] != [*map(len, now)]:
            self._common.keep(outline, now)
            return result
        pairs = (zip(*each, strict=True) for each in zip(before, now, strict=True))
        common = self._common.keep(outline, [[a if a == b else None for a, b in x] for x in pairs])
        self._credit -= _CALLS_PER_ATTEMPT
        try:
            self.add(outline, self._bind(args, keywords, common, made))
        except Exception as reason:
            _log.info("%s runs in full for each new call, because %r", self._function, reason)
        return result

    def _bind(
        self,
        args: tuple[object, ...],
        keywords: Mapping[str, object],
        common: Sequence[Sequence[int | None]],
        made: Sequence[_Call],
    ) -> Binding | None:
        if len(made) != 1:
            raise LookupError(f"it made {len(made)} jit calls, not one")
        function, real_args, real_keywords = made[0]
        request = function._request(real_args, real_keywords, to_run=False)
        if request.device is None or not is_in_place(request.arguments):
            return None
        guard, call = function._planned(request)
        checks = guard, self._guard_of({**dict(enumerate(args)), **keywords})
        if not can_bind(call, *checks):
            return None
        writer = BindingWriter(args, keywords)
        names = [x for x, value in writer.leaves.items() if library_of(value)]
        writer.require(*(writer.same(x, v) for x, v in writer.leaves.items() if x not in names))
        writer.read({x: None not in numbers for x, numbers in zip(names, common, strict=True)})
        stand_ins = [_stand_in(writer, *each) for each in zip(names, common, strict=True)]
        unused, calls = iter(stand_ins), []
        given = [replaced(each, lambda _: next(unused)) for each in args]
        with handled_by(lambda *parts: calls.append(parts)):
            result = self._function(*given, **keywords)
        ((called, own_args, own_keywords),) = calls
        _require_constant((called, *own_keywords.items()), (function, *real_keywords.items()))
        variables = {id(each): x for each, x in zip(stand_ins, names, strict=True)}
        sources: list[str] = []
        known: dict[int, int | Sequence[int | None]] = {}
        for own, argument in zip(leaves(own_args), call.arguments, strict=True):
            position = sum(each.type is not None for each in call.arguments[: len(sources)])
            sources.append(x := variables.get(id(own)) or source_of(own, writer))
            if not library_of(argument.given):
                _require_constant(own.value if type(own) is Symbol else own, argument.given)
                if type(own) is int:
                    known[position] = own
            elif writer.leaves[x] is argument.given:
                known[position] = common[names.index(x)]
            else:
                raise LookupError("it passed another array than in the real call")
        returned = "None" if result is None else variables[id(result)]
        # Lowering again takes milliseconds, which only a changing length repays.
        varies = any(None in numbers for numbers in common)
        return writer.finish(
            request.device, call, sources, checks, returned, known if varies else None
        )


def _stand_in(writer: BindingWriter, x: str, common: Sequence[int | None]) -> Described:
    """Only those numbers are symbols that have been seen to vary, and the address."""
    array, read = describe(writer.leaves[x]), writer.arrays[x]
    numbers: list[Any] = [*array.shape, *array.strides]
    rank = len(array.shape)
    for position, known in enumerate(() if read.static else common):
        source = f"{read.shape if position < rank else read.strides}[{position % rank}]"
        if known is None and position < rank:
            writer.first.append(f"{x}_{position}_extent = {x}.shape[{position}]")
            numbers[position] = Symbol(writer, numbers[position], f"{x}_{position}_extent", True)
        elif known is None:
            numbers[position] = Symbol(writer, numbers[position], writer.let(source))
        else:
            writer.require(f"{source} == {known}")
    address: Any = Symbol(writer, array.address, read.address)
    layout = array._replace(shape=(*numbers[:rank],), strides=(*numbers[rank:],), address=address)
    return Described(layout, type(writer.leaves[x]))
