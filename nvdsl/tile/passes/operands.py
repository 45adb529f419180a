"""place-operands: put each multiply's operands where wgmma can read them, and lay out the tiles."""

from __future__ import annotations

import math

from mlir import ir

from nvdsl.core import hopper
from nvdsl.core.hopper import WGMMA_M
from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import defining_op
from nvdsl.hw.tiles import widest_swizzle
from nvdsl.tile.analysis.dependence import innermost_loop, is_inside, users_of
from nvdsl.tile.buffers import SharedTile, Storage, tiles_of, uses_of_buffers
from nvdsl.tile.dialect import create, get, put
from nvdsl.tile.operations import product_of
from nvdsl.tile.passes.checking import erase_unused
from nvdsl.tile.program import STAGES, TileProgram, following, type_of, written_before
from nvdsl.tile.regions import region_read, regions_of
from nvdsl.tile.tensors import loaded

_SWIZZLE_ROWS = 8
_MOST_PREFETCHED = 4096  # bytes, of a load in a loop that multiplies
_FROM_ARRAYS = ("ordered", "mapped", "guarded", "announced")


def has_whole_bands(program: TileProgram, gemm: ir.Operation) -> bool:
    """Whether A has all the rows that wgmma would read from shared memory."""
    product = product_of(program, gemm)
    return product.down * product.rows == type_of(gemm.result).shape[0]


def place_operands(program: TileProgram) -> None:
    for gemm in program.ops("tile.gemm"):
        for side in (0, 1):
            _place(program, gemm, side)
    erase_unused(program)
    _prefetch_small_loads(program)
    for buffer, uses in uses_of_buffers(program.ops()).items():
        lay_out(program, buffer, uses)
    for gemm in program.ops("tile.gemm"):
        for side in (0, 1):
            tile = SharedTile.of(gemm.operands[side])
            if tile is not None and not _is_readable(tile, side):
                _load_operand(gemm, side, tile)
                if side or has_whole_bands(program, gemm):
                    stage(program, gemm, side, anew=True)
    erase_unused(program)


def _untransposed(x: ir.Value) -> tuple[ir.Value, bool]:
    """The matrix that `x` is, or is the transpose of; and whether it is the latter."""
    op = defining_op(x)
    if op is None or op.name != "tile.transpose" or get(op, "order") != [1, 0]:
        return ir.Value(x), False
    source, transposed = _untransposed(op.operands[0])
    return source, not transposed


def _load_operand(gemm: ir.Operation, side: int, tile: SharedTile) -> None:
    with written_before(gemm):
        gemm.operands[side] = loaded(tile, None, 0).raw


def _place(program: TileProgram, gemm: ir.Operation, side: int) -> None:
    fits = side == 1 or has_whole_bands(program, gemm)
    if (tile := SharedTile.of(gemm.operands[side])) is not None:
        if not fits:
            _load_operand(gemm, side, tile)
        return
    source, transposed = _untransposed(gemm.operands[side])
    load, loop = defining_op(source), innermost_loop(gemm)
    if fits and load is not None and _is_plain_load(load):
        # A that is loaded once stays in registers.
        if side == 1 or _is_pipelined(loop) and is_inside(load, loop):
            _through_shared(load)
    if fits and load is not None and load.name == "tile.load" and get(load, "of_own_tile"):
        _use(gemm, side, tiles_of(load)[0], transposed)
    elif side == 1:
        stage(program, gemm, side)


def _is_pipelined(loop: ir.Operation | None) -> bool:
    return loop is not None and STAGES in loop.attributes


def _is_plain_load(op: ir.Operation) -> bool:
    """Whether it is from global memory, and fills with zeros as a copy does."""
    region = region_read(op) if op.name == "tile.load" else None
    if region is None or not region.is_global or len(region.axes) != 2 or get(op, "per_thread"):
        return False
    fill = defining_op(op.operands[1])
    return fill is not None and fill.name == "arith.constant" and get(fill, "value") == 0


def _through_shared(load: ir.Operation) -> None:
    """Make it a copy, which runs ahead if it can, and a load from the copy's tile."""
    kind = type_of(load.result)
    with written_before(load):
        buffer = Storage.create(kind.shape, kind.dtype, f"a tile of {region_read(load)}")
        buffer.op.location = load.location
        copy = create("copy", load.operands[0], buffer.op.result, optional=True)
    put(copy, **{name: get(load, name) for name in _FROM_ARRAYS})
    put(load, of_own_tile=True, **dict.fromkeys(_FROM_ARRAYS))
    load.operands[0] = buffer.op.result


def _use(gemm: ir.Operation, side: int, tile: SharedTile, transposed: bool) -> None:
    with written_before(gemm):
        gemm.operands[side] = (tile.T if transposed else tile).operand()


def stage(program: TileProgram, gemm: ir.Operation, side: int, *, anew: bool = False) -> None:
    """Pass a fragment through a shared tile. One that is made `anew` is laid out here."""
    source, transposed = _untransposed(gemm.operands[side])
    kind, maker = type_of(source), defining_op(source)
    earlier = [op for op in users_of(source) if get(op, "stages_operand") and not anew]
    if earlier and kind.dtype.bits == 16:
        _use(gemm, side, tiles_of(earlier[0])[0], transposed)
        return
    place = following(maker) if maker is not None else source.owner.operations[0].operation
    with written_before(place, gemm.location):
        buffer = Storage.create(kind.shape, kind.dtype, f"an operand of {kind}")
        buffer.op.location = gemm.location
        copy = create("copy", source, buffer.op.result, stages_operand=True)
    _use(gemm, side, buffer.whole, transposed)
    if anew:
        lay_out(program, buffer, [copy, gemm])


def _prefetch_small_loads(program: TileProgram) -> None:
    """Between two multiplies, a load of scales or of row statistics would wait for memory."""
    loops = [op for op in program.ops("scf.for") if _is_pipelined(op)]
    most_stages = max((get(loop, STAGES) for loop in loops), default=1)
    room = hopper.SHARED_BYTES - program.scope.shared_bytes - _MOST_PREFETCHED
    for buffer, uses in uses_of_buffers(program.ops()).items():
        is_staged = any(op.name == "tile.copy" and region_read(op) for op in uses) and any(
            _is_pipelined(innermost_loop(op)) for op in uses if op.name == "tile.copy"
        )
        room -= buffer.type.nbytes * (most_stages if is_staged else 1)
    for loop in loops:
        for load in nested_ops(loop, "tile.load") if nested_ops(loop, "tile.gemm") else ():
            size, region = type_of(load.result).nbytes, region_read(load)
            if (
                region is not None
                and innermost_loop(load) == loop
                and _is_plain_load(load)
                and 1 in region.shape
                and hopper.shared_alignment(0) <= size <= min(_MOST_PREFETCHED, room // most_stages)
                and region.why_not_tma(storing=False) is None
                and region.shape[region.contiguous or 0] > 1
                and not any(get(load, name) for name in _FROM_ARRAYS)
                and program.arrays.why_not_ahead(load, loop) is None
                and not _places_a_copy(load.result)
            ):
                room -= size * most_stages
                _through_shared(load)


def _places_a_copy(item: ir.Value) -> bool:
    """Whether a producer may need the tensor, as an index."""
    return any(
        user.name in ("tile.slice", "tile.scalar")
        or user.name != "tile.gemm"
        and any(map(_places_a_copy, user.results))
        for user in users_of(item)
    )


def _is_readable(tile: SharedTile, side: int) -> bool:
    """wgmma reads panels, and transposes only 16-bit types."""
    is_k_major = tile.column_major == bool(side)
    return tile.buffer.swizzle is not None and (is_k_major or tile.dtype.bits == 16)


def lay_out(program: TileProgram, buffer: Storage, uses: list[ir.Operation]) -> None:
    """Choose its order, and the widest swizzle that its slices allow."""
    kind = buffer.type
    if buffer.is_raw:
        put(buffer.op, swizzle=widest_swizzle(kind.shape[1] * kind.dtype.itemsize))
        return
    grain, operands = list(kind.shape), []
    for op in uses:
        for side, tile in enumerate(map(SharedTile.of, list(op.operands)[:2])):
            if tile is None or tile.buffer != buffer:
                continue
            grain = list(map(math.gcd, grain, tile.grain))
            if op.name == "tile.gemm":
                operands.append((tile, side))
                axis = side ^ tile.transposed  # which the warpgroups share out
                share = product_of(program, op).columns if side else WGMMA_M
                grain[axis] = math.gcd(grain[axis], share)

    def has_panels(column_major: bool) -> bool:
        rows, columns = grain[::-1] if column_major else grain
        return rows % _SWIZZLE_ROWS == 0 == columns * kind.dtype.itemsize % hopper.TMA_ALIGNMENT

    column_major = _follows_columns(buffer, uses)
    if operands and kind.dtype.bits != 16:
        tile, side = operands[0]
        column_major = tile.transposed != bool(side)
    elif operands and not has_panels(column_major):
        column_major = not column_major
    swizzle = None
    if has_panels(column_major):
        swizzle = widest_swizzle(grain[not column_major] * kind.dtype.itemsize)
    put(buffer.op, column_major=column_major, swizzle=swizzle)


def _follows_columns(buffer: Storage, uses: list[ir.Operation]) -> bool:
    """Whether the first array that it is copied to or from is column-major."""
    for op in uses:
        for region in regions_of(op):
            return region.column_major != tiles_of(op)[0].transposed
    return False
