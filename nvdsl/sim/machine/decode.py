"""Turns a kernel's IR into a flat list of Python closures, so that running it calls no MLIR.

To support an op, write a function in `ops/` that takes an `Op` and returns its step:

    @handles("math.sqrt")
    def _sqrt(op: Op) -> Step:
        return op.computes(np.sqrt)

A step is called as `step(strand, registers)`. It returns None to go on, the number of the step
to jump to, or one of the signals in `waiting`. It must keep no MLIR object.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import KernelError, SourceLine
from nvdsl.emit.context import fresh_context, nested_ops, source_line
from nvdsl.emit.dataflow import loads_that_feed_shared
from nvdsl.sim.machine import accumulators
from nvdsl.sim.machine.comparisons import prepare_polls
from nvdsl.sim.machine.grid import BULK_STORES
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import (
    Causes,
    Rule,
    computing,
    copying,
    only_computes,
    tracked,
    using,
)
from nvdsl.sim.memory.actors import AccessSite, Ordering, Sites
from nvdsl.sim.values import NumpyType, Registers, Value

Handler = Callable[["Op"], Step | None]
HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@dataclass
class Code:
    """A decoded kernel."""

    steps: list[Step] = field(default_factory=list)
    lines: list[SourceLine | None] = field(default_factory=list)  # of each step
    registers: Registers = field(default_factory=list)  # constants, and None for the rest
    parameters: list[int] = field(default_factory=list)
    op_names: set[str] = field(default_factory=set)
    sites: Sites = field(default_factory=Sites)
    rules: list[Rule | None] = field(default_factory=list)  # of each step, for undefined values
    warp_barrier_masks: dict[int, int] = field(default_factory=dict)  # the register, by step
    causes: Causes = field(default_factory=Causes)

    @cached_property
    def tracking_steps(self) -> list[Step]:
        """The steps for a block in which some value is undefined."""
        return list(map(tracked, self.steps, self.rules))


class Decoder:
    def __init__(self, function: ir.Operation, index_bits: int) -> None:
        self.code = Code()
        self.index = np.dtype(f"int{index_bits}")
        self.reads: list[int] = []  # every register that an op has asked for, in order
        self.polls = prepare_polls(function)
        self.maybe_pending = accumulators.maybe_pending(function)
        self._function = function
        self._registers: dict[ir.Value, int] = {}

    @cached_property
    def feeding_shared(self) -> set[ir.Operation]:
        """Only matters, and so is only worked out, where a bulk store may overwrite a load."""
        names = {op.name for op in nested_ops(self._function)}
        has_stores = any(name.startswith(BULK_STORES) for name in names)
        return loads_that_feed_shared(self._function) if has_stores else set()

    def new_register(self, value: Value = None) -> int:
        self.code.registers.append(value)
        return len(self.code.registers) - 1

    def register(self, value: ir.Value) -> int:
        key = ir.Value(value)
        if key not in self._registers:
            self._registers[key] = self.new_register()
        return self._registers[key]

    @property
    def next_step(self) -> int:
        return len(self.code.steps)

    def add(self, step: Step, line: SourceLine | None, rule: Rule | None = None) -> None:
        self.code.steps.append(step)
        self.code.rules.append(rule)
        self.code.lines.append(line)

    def decode(self, ops: Iterable[ir.OpView]) -> None:
        for view in ops:
            op = Op(self, view)
            if op.name not in HANDLERS:
                raise op.unsupported(op.name)
            self.code.op_names.add(op.name)
            if step := HANDLERS[op.name](op):
                self.add(step, op.line, op.rule)

    def dtype(self, mlir_type: ir.Type) -> NumpyType | None:
        text = str(getattr(mlir_type, "element_type", mlir_type))
        if text == "index":
            return self.index
        if text.startswith("!llvm.ptr"):
            return np.dtype(np.int64)
        return dtypes.BY_MLIR[text].numpy if text in dtypes.BY_MLIR else None


class Op:
    """One op, as its handler sees it. Operands and results are register numbers."""

    def __init__(self, decoder: Decoder, view: ir.OpView) -> None:
        self.decoder = decoder
        self.view = view
        self.name: str = view.operation.name
        self.line = source_line(view.location)
        self._values = [ir.Value(value) for value in view.operation.operands]
        self.carries_pending = any(value in decoder.maybe_pending for value in self._values)
        self.operands = [self._read(position) for position in range(len(self._values))]
        self.results = [decoder.register(value) for value in view.operation.results]
        # What it makes of undefined operands. A handler may replace this.
        self.rule = self._default_rule()

    def _default_rule(self) -> Rule | None:
        if not self.operands:
            return None
        if self.results and only_computes(self.name):
            return computing(self.results, self.operands)
        is_predicated = isinstance(getattr(self.view, "predicate", None), ir.Value)
        predicate = self.operand("predicate") if is_predicated else None
        return using(self.operands, self.decoder.code.causes, self.line, predicate)

    def _read(self, position: int) -> int:
        decoder, value = self.decoder, self._values[position]
        register = decoder.register(value)
        decoder.reads.append(register)
        if value not in decoder.maybe_pending or accumulators.passes_on(self.view, position):
            return register
        ready = decoder.new_register()
        step = accumulators.read_step(register, ready, self.line)
        decoder.add(step, self.line, copying([ready], [register]))
        return ready

    @property
    def result(self) -> int:
        return self.results[0]

    @property
    def result_type(self) -> ir.Type:
        return self.view.operation.results[0].type

    @property
    def is_used(self) -> bool:
        return any(len(list(result.uses)) for result in self.view.operation.results)

    def operand_type(self, position: int) -> ir.Type:
        return self._values[position].type

    def dtype(self, mlir_type: ir.Type | None = None) -> NumpyType:
        """The element type of `mlir_type`, or of the result."""
        mlir_type = self.result_type if mlir_type is None else mlir_type
        dtype = self.decoder.dtype(mlir_type)
        if dtype is None:
            raise self.unsupported(f"the type {mlir_type} in {self.name}")
        return dtype

    def length(self, mlir_type: ir.Type | None = None) -> int | None:
        """The length of a vector type, or of the result; None for a scalar."""
        mlir_type = self.result_type if mlir_type is None else mlir_type
        if not isinstance(mlir_type, ir.VectorType):
            return None
        if mlir_type.rank != 1:
            raise self.unsupported(f"{mlir_type}, a vector that is not 1-D")
        return int(mlir_type.shape[0])

    def operand(self, name: str, default: Value = None) -> int:
        """The operand that the dialect calls `name`. If absent, a register holding `default`."""
        value = getattr(self.view, name, None)
        if value is None:
            return self.decoder.new_register(default)
        return self.operands[self._values.index(ir.Value(value))]

    def variadic(self, name: str) -> list[int]:
        values = getattr(self.view, name)
        return [self.operands[self._values.index(ir.Value(value))] for value in values]

    def has(self, attribute: str) -> bool:
        return attribute in self.view.operation.attributes

    def attribute(self, name: str) -> ir.Attribute:
        return self.view.operation.attributes[name]

    def word(self, name: str, default: str = "") -> str:
        """The case of an enum attribute: `add` of `#vector.kind<add>`, `x` of `#gpu<dim x>`."""
        if not self.has(name):
            return default
        return str(re.findall(r"[\w.]+", str(self.attribute(name)))[-1])

    def numbers(self, name: str) -> list[int]:
        """An attribute that lists integers."""
        return [int(getattr(item, "value", item)) for item in self.attribute(name)]

    def site(self, verb: str, ordering: Ordering | None = None) -> AccessSite:
        """Names this op in reports, as in "thread 3 <verb> tile". An atomic has an `ordering`."""
        # An update whose result is unused becomes a `red`, but a load stays a load.
        observes = ordering is not None and (self.is_used or self.name == "llvm.load")
        feeds_shared = verb == "reads" and (
            self.name == "nvvm.cp.async.shared.global"
            or self.view.operation in self.decoder.feeding_shared
        )
        is_flag = ordering is not None and any(
            isinstance(value.type, ir.IntegerType) for value in self._values
        )
        polls = self.view.operation in self.decoder.polls
        site = AccessSite(self.line, verb, ordering, observes, feeds_shared, is_flag, polls)
        return self.decoder.code.sites.add(site)

    def unsupported(self, what: str) -> KernelError:
        return KernelError(f"the simulator does not know {what}", self.line)

    def is_constant(self, value: Value) -> None:
        self.decoder.code.registers[self.result] = value

    def computes(self, function: Callable[..., Value], operands: list[int] | None = None) -> Step:
        """The step of an op whose one result is `function` of its operands."""
        out, operands = self.result, self.operands if operands is None else operands
        if len(operands) == 1:
            (a,) = operands

            def step(strand: Strand, r: Registers) -> None:
                r[out] = function(r[a])

        elif len(operands) == 2:
            a, b = operands

            def step(strand: Strand, r: Registers) -> None:
                r[out] = function(r[a], r[b])

        else:

            def step(strand: Strand, r: Registers) -> None:
                r[out] = function(*[r[operand] for operand in operands])

        return step

    def moves(self, function: Callable[..., Value]) -> Step:
        """As `computes`, for an op that only renames registers, and so may see a pending wgmma."""
        return self.computes(accumulators.moving(function) if self.carries_pending else function)


@lru_cache(maxsize=32)
def decode(source: str, index_bits: int) -> Code:
    with fresh_context():
        module = ir.Module.parse(source)
        (function,) = nested_ops(module, "gpu.func")
        decoder = Decoder(function, index_bits)
        body = function.regions[0].blocks[0]
        decoder.code.parameters = [decoder.register(argument) for argument in body.arguments]
        decoder.decode(body.operations)
        return decoder.code
