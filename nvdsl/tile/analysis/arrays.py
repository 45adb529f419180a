"""Which arrays a kernel reads and writes, and what that asks of its tile operations."""

from __future__ import annotations

from collections import defaultdict

from mlir import ir

from nvdsl.emit.context import nested_ops
from nvdsl.emit.nvvm import CONSTANT
from nvdsl.emit.ops import defining_op
from nvdsl.tile.analysis import dependence
from nvdsl.tile.analysis.aliases import Aliases
from nvdsl.tile.analysis.dependence import LOADS, Slice, is_inside, line_of
from nvdsl.tile.analysis.signals import Signals
from nvdsl.tile.dialect import get, is_tile_op
from nvdsl.tile.program import TileProgram
from nvdsl.tile.regions import Region, region_read, region_written


def arrays_of(region: Region | None) -> set[ir.Value]:
    return set() if region is None else dependence.allocations(region.base)


class Arrays:
    """A survey of the user's code, as it stands before roles are assigned."""

    def __init__(self, program: TileProgram) -> None:
        self._program = program
        self.signals, self.aliases = Signals(program.start), Aliases(program.launch)
        self._writers: dict[ir.Value, list[ir.Operation]] = defaultdict(list)
        self.used: set[ir.Value] = set()  # other than by a tile operation's store
        mapped: set[ir.Value] = set()
        for op in nested_ops(program.root):
            if CONSTANT in op.attributes:  # a declaration, which touches nothing
                continue
            if is_tile_op(op):
                self.used |= arrays_of(region_read(op))
                for array in arrays_of(region_written(op)):
                    self._writers[array].append(op)
                continue
            for array, writes in dependence.accesses(op):
                self.used.add(array)
                if writes:
                    self._writers[array].append(op)
                if any("tensormap" in str(operand.type) for operand in op.operands):
                    mapped.add(array)
        self.written = written = set(self._writers)
        aliases, used = self.aliases, self.used
        # The kernel both writes and otherwise uses these, so threads must meet around each use.
        self.ordered = used & written | used & aliases.of(written)
        self.ordered |= written & aliases.of(used | written)
        self.mapped = mapped | aliases.of(mapped)  # reached by the kernel's own TMA

    def writer(self, arrays: set[ir.Value], scope: ir.Operation) -> ir.Operation | None:
        """An op inside `scope` that may write one of `arrays`."""
        found = (op for array in arrays for op in self._writers.get(array, ()))
        return next((op for op in found if is_inside(op, scope)), None)

    def picks_role(self, op: ir.Operation) -> bool:
        program = self._program
        return program.specialise and op == defining_op(program.root.operands[0])

    def can_run_ahead(self, op: ir.Operation, scope: ir.Operation) -> bool:
        if op.name in LOADS:
            return self.writer(dependence.allocations(op.operands[0]), scope) is None
        if op.name == "tile.load":
            region = region_read(op)
            return region is not None and self.writer(arrays_of(region), scope) is None
        if op.name == "tile.ticket":
            return self._program.specialise
        return dependence.is_pure(op) and op.name not in ("tile.pack", "tile.unpack")

    def _scope(self, loop: ir.Operation) -> ir.Operation:
        """What a copy that runs ahead may overtake."""
        return self._program.launch if self._program.specialise else loop

    def why_not_ahead(self, op: ir.Operation, loop: ir.Operation) -> str | None:
        """Its data and its position must not depend on anything that it would overtake."""
        scope, source = self._scope(loop), region_read(op)
        name = "kernel" if self._program.specialise else "loop"
        if writer := self.writer(arrays_of(source), scope):
            return f"it would read {source} early, which the {name} writes at {line_of(writer)}"
        needed = Slice([op], scope, is_given=self.picks_role)
        if culprit := needed.find(lambda op: not self.can_run_ahead(op, scope)):
            return (
                f"where or whether it copies depends on {line_of(culprit)}, which cannot run "
                f"ahead. Only arithmetic can, and loads from arrays that the {name} does not write"
            )
        return None

    def must_stay(self, copy: ir.Operation, loop: ir.Operation) -> bool:
        """Whether running ahead would overtake a flag, or a write to an overlapping argument."""
        if get(copy, "guarded") and (self._program.specialise or self.signals.acquires_in(loop)):
            return True
        scope, read = self._scope(loop), set[ir.Value]()
        for op in Slice([copy], scope).ops:
            if op.name in (*LOADS, "tile.slice"):
                read |= dependence.allocations(op.operands[0])
        read |= arrays_of(region_read(copy))
        return self.writer(self.aliases.of(read), scope) is not None
