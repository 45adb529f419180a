"""What traced ops depend on, and which arrays they touch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from mlir import ir

from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import constant_value, defining_op, value
from nvdsl.tile import dialect

LOOPS = ("scf.for", "scf.while")
LOADS = ("memref.load", "vector.load", "vector.maskedload")
BOUNDS = 3  # the operands of scf.for that come before the carried values
_TERMINATORS = ("scf.yield", "scf.condition")
_READS = (*LOADS, "nvgpu.tma.async.load")
_SHAPE_QUERIES = (
    "memref.dim",
    "memref.extract_strided_metadata",
    "memref.extract_aligned_pointer_as_index",
    "nvgpu.tma.prefetch.descriptor",
)
_PURE = (
    *("arith.", "math.", "scf.", "ub.", "nvvm.read.ptx.sreg.", "gpu.block_", "gpu.grid_dim"),
    "gpu.yield",
    *("memref.subview", "memref.reinterpret_cast", "memref.cast", *_SHAPE_QUERIES),
    *("vector.broadcast", "vector.extract", "vector.from_elements", "vector.to_elements"),
)
_PER_THREAD = ("gpu.thread_id", "gpu.lane_id", "nvvm.elect.sync", "nvvm.read.ptx.sreg.tid")


def ancestors(op: ir.Operation) -> Iterator[ir.Operation]:
    while (op := op.parent) is not None:
        yield op


def is_inside(op: ir.Operation, outer: ir.Operation) -> bool:
    return op is not None and any(parent == outer for parent in ancestors(op))


def is_in_kernel(op: ir.Operation) -> bool:
    return op is not None and any(parent.name == "gpu.launch" for parent in ancestors(op))


def innermost_loop(op: ir.Operation) -> ir.Operation | None:
    return next((parent for parent in ancestors(op) if parent.name in LOOPS), None)


def statement_of(op: ir.Operation, block: ir.Block) -> ir.Operation | None:
    """The op of `block` that is or holds `op`."""
    return next((x for x in (op, *ancestors(op)) if x.parent and x.block == block), None)


def statements(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def blocks_of(op: ir.Operation) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def precedes(first: ir.Operation, second: ir.Operation) -> bool:
    return first != second and first.is_before_in_block(second)


def users_of(item: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in item.uses]


def line_of(op: ir.Operation) -> str:
    line = source_line(op.location)
    return "another line" if line is None else f"line {line.number}"


def body_of(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def terminator(op: ir.Operation, region: int = 0) -> ir.Operation:
    operations = body_of(op, region).operations
    return operations[len(operations) - 1].operation


def owner_of(item: ir.Value) -> ir.Operation:
    return defining_op(item) or item.owner.owner.operation


def inputs_of(item: ir.Value) -> list[ir.Value]:
    """The values that `item` is computed from or, through a branch or loop, stands for."""
    op, is_result = owner_of(item), defining_op(item) is not None
    if op.name in dialect.FOLDS:
        used = (x for inner in nested_ops(op) for x in inner.operands)
        return [x for x in used if (owner := owner_of(x)) != op and not is_inside(owner, op)]
    if not op.name.startswith("scf."):
        return list(op.operands) if is_result else []
    siblings = op.results if is_result else item.owner.arguments
    at = [ir.Value(sibling) for sibling in siblings].index(item)
    if op.name == "scf.for":
        at -= not is_result
        return [] if at < 0 else [op.operands[BOUNDS + at], terminator(op).operands[at]]
    if op.name != "scf.while":
        return [terminator(op, side).operands[at] for side in range(len(op.regions))]
    if is_result or item.owner == body_of(op, 1):
        return [terminator(op).operands[1 + at]]
    return [op.operands[at], terminator(op, 1).operands[at]]


def origins(item: object) -> set[ir.Operation]:
    """The ops that the value of `item` comes from. A loop's counter comes from its start."""
    found, seen, pending = set(), set(), [item] if isinstance(item, ir.Value) else []
    while pending:
        item = ir.Value(pending.pop())
        if item not in seen:
            seen.add(item)
            found.add(op := owner_of(item))
            pending += inputs_of(item) or list(op.operands)[: op.name == "scf.for"]
    return found


def _control(op: ir.Operation) -> list[ir.Value]:
    """The values that decide whether, and how often, the inside of `op` runs."""
    if op.name == "scf.while":
        return [terminator(op).operands[0]]
    return list(op.operands)[: BOUNDS if op.name == "scf.for" else 1]


class Slice:
    """All that some ops need in order to run, short of what lies outside `within`.

    `is_given` marks further ops whose own inputs do not matter.
    """

    def __init__(
        self,
        roots: Iterable[ir.Operation],
        within: ir.Operation,
        *,
        operands: Iterable[ir.Value] | None = None,
        is_given: Callable[[ir.Operation], bool] = lambda op: False,
    ) -> None:
        self.roots = list(roots)
        self.ops: dict[ir.Operation, None] = {}
        self.values: set[ir.Value] = set()
        self._within = within
        if operands is None:
            operands = [operand for op in self.roots for operand in op.operands]
        self._pending = list(operands)
        for op in self.roots:
            self._need(op)
        while self._pending:
            item = ir.Value(self._pending.pop())
            op = owner_of(item)
            if item in self.values or not (op == within or is_inside(op, within)) or is_given(op):
                continue
            self.values.add(item)
            self._need(op)
            self._pending += inputs_of(item)

    def _need(self, op: ir.Operation) -> None:
        for needed in (op, *ancestors(op)):
            if needed in self.ops or needed.name == "gpu.launch":
                return
            self.ops[needed] = None
            if needed.name.startswith("scf."):
                self._pending += _control(needed)
            if needed == self._within:
                return

    def find(self, test: Callable[[ir.Operation], bool]) -> ir.Operation:
        """The first op besides the roots that passes `test`, or None."""
        return next((op for op in self.ops if op not in self.roots and test(op)), None)

    def erase_the_rest(self) -> None:
        """Leave nothing else inside `within`. Loops carry poison in place of what is gone."""
        for op in reversed(nested_ops(self._within)[1:]):
            is_statement = op.parent in self.ops and not dialect.is_tile_op(op.parent)
            if is_statement and op not in self.ops and op.name not in _TERMINATORS:
                for result in op.results:
                    if next(iter(result.uses), None) is not None:
                        with ir.InsertionPoint(op):
                            result.replace_all_uses_with(value("ub.poison", result.type))
                op.erase()


def is_pure(op: ir.Operation) -> bool:
    if op.name in dialect.FOLDS:
        return all(map(is_pure, nested_ops(op)[1:]))
    return op.name.startswith(_PURE) or op.name in dialect.PURE


def differs_by_thread(op: ir.Operation) -> bool:
    return op.name.startswith(_PER_THREAD)


def _is_block_id(op: ir.Operation, cluster: tuple[int, ...]) -> bool:
    """Whether it reads the block's id along an axis of the cluster."""
    if op.name != "gpu.block_id":
        return False
    return cluster["xyz".index(str(op.attributes["dimension"])[-2])] > 1


def is_cluster_id(op: ir.Operation, cluster: tuple[int, ...]) -> bool:
    """Whether it divides the block's id by the cluster's size, as `TileScheduler` does."""
    if op.name not in ("arith.shrsi", "arith.shrui") or cluster[1:] != (1, 1):
        return False
    source = defining_op(op.operands[0])
    while source is not None and source.name == "arith.index_cast":
        source = defining_op(source.operands[0])
    divisor = 1 << (constant_value(op.operands[1]) or 0)
    return source is not None and _is_block_id(source, cluster) and divisor % cluster[0] == 0


def differs_by_block(op: ir.Operation, cluster: tuple[int, ...]) -> bool:
    """Whether a pure op may tell the blocks of a cluster apart."""
    return _is_block_id(op, cluster) or op.name.startswith("nvvm.")


def _is_array(item: ir.Value) -> bool:
    kind = item.type
    if isinstance(kind, (ir.IntegerType, ir.IndexType, ir.FloatType, ir.ShapedType)):
        return isinstance(kind, (ir.MemRefType, ir.UnrankedMemRefType))
    return str(kind).startswith("!nvgpu.tensormap")


def array_sources(array: ir.Value) -> list[ir.Value]:
    """An array or a tensor map, and all that it may be a view of."""
    found = [ir.Value(array)]
    for item in found:
        found += [x for x in map(ir.Value, inputs_of(item)) if _is_array(x) and x not in found]
    return found


def allocations(array: ir.Value) -> set[ir.Value]:
    """The arguments and allocations among its sources."""
    return {item for item in array_sources(array) if not any(map(_is_array, inputs_of(item)))}


def accesses(op: ir.Operation) -> Iterator[tuple[ir.Value, bool]]:
    """The allocations that a low-level op touches, each with whether it may write there."""
    is_view = any(map(_is_array, op.results))
    if not (is_view or op.name in _SHAPE_QUERIES or op.name.startswith("scf.")):
        for array in filter(_is_array, op.operands):
            yield from ((found, op.name not in _READS) for found in allocations(array))
