"""Lanes as threads"""

from mlir.dialects import nvvm

import nvdsl as nv

from .harness import OnCard, litmus, one_kernel, shared_box

WARP = r"nv\.sync_warp\("
FAULT = (nv.KernelError, nv.DeadlockError)


def _swap_with_neighbour(me, between):
    """The halves of the warp part for a while, as nothing forbids them to."""
    cells = nv.shared(32, nv.i32)
    if me.id % 2:
        me.dawdle()
    cells[me.id] = me.tick
    me.expect(cells[between()] == me.tick)


@litmus(advice=WARP)
@one_kernel(threads=32)
def lanes_in_step(me, broken):
    """A lane reads its neighbour's write, trusting the warp to run in step"""

    def between():
        if not broken:
            nv.sync_warp()
        return me.id ^ 1

    _swap_with_neighbour(me, between)


@litmus(advice=WARP)
@one_kernel(threads=32)
def shuffle_as_barrier(me, broken):
    """A shuffle stands for a warp barrier"""

    def between():
        other = nv.shuffle_xor(me.id, 1)
        if not broken:
            nv.sync_warp()
        return other

    _swap_with_neighbour(me, between)


@litmus(advice=WARP)
@one_kernel(threads=32)
def vote_as_barrier(me, broken):
    """A vote stands for a warp barrier"""

    def between():
        everyone = nv.ballot(me.id >= 0).bit_count()
        if not broken:
            nv.sync_warp()
        return everyone - 1 - me.id

    _swap_with_neighbour(me, between)


@litmus(advice=WARP)
@one_kernel(blocks=2, threads=32)
def elected_lane_signals(me, broken):
    """An elected lane raises a flag for its warp's writes, with no warp barrier"""
    if me.block == 0:
        me.data[32 * me.id] = me.tick
        if not broken:
            nv.sync_warp()
        if nv.elect("warp"):
            nv.atomic_store(me.flags, 0, 1)
    else:
        me.wait_for(0)
        me.expect(me.data[32 * me.id] == me.tick)


@litmus(advice=r"nv\.sync_(warpgroup|block)\(")
@one_kernel(threads=128)
def wgmma_wait_as_barrier(me, broken):
    """The wait for a wgmma stands for a barrier"""
    cells, tile = nv.shared(128, nv.i32), nv.shared_tile((64, 16), nv.f16)
    nv.Fragment.full(nv.Layout.accumulator(64, 16), 1, nv.f16).store(tile)
    nv.fence_proxy()
    nv.sync_block()
    me.dawdle()
    cells[me.id] = me.tick
    me.expect(nv.matmul_async(tile, tile.T).wait().registers()[0] == 16)
    if not broken:
        nv.sync_warpgroup()
    me.expect(cells[127 - me.id] == me.tick)


def _start_copy(me, threads):
    """Each thread starts to copy zeros over its own row of ticks."""
    rows = nv.shared((threads, 4), nv.i32)
    rows[me.id] = me.tick
    nv.sync_block()
    nv.copy_async(rows[me.id], me.data[32 * me.id : 32 * me.id + 4])
    nv.commit_copies()
    return rows


def _matrix():
    """A matrix for four 8x8 loads, and the first element of the row that this lane addresses."""
    layout = nv.MMA("m16n8k16", nv.f16).layout("a")
    return nv.shared((16, 16), nv.f16), layout, nv.lane_id() % 16, 8 * (nv.lane_id() // 16)


@litmus(advice=r"nv\.sync_warp\(")
@one_kernel(threads=32)
def ldmatrix_as_barrier(me, broken):
    """Each lane writes the row that it gives to `ldmatrix`, with no warp barrier"""
    matrix, layout, row, column = _matrix()
    me.dawdle(me.id)
    matrix[row, column : column + 8] = me.tick
    if not broken:
        nv.sync_warp()
    me.expect(nv.load_matrix(layout, matrix).registers()[7] == me.tick.astype(nv.f16))


@litmus(advice=r"nv\.sync_warp\(")
@one_kernel(threads=32)
def stmatrix_as_barrier(me, broken):
    """Each lane reads the row that it gave to `stmatrix`, with no warp barrier"""
    matrix, layout, row, column = _matrix()
    nv.store_matrix(nv.Fragment.full(layout, me.tick, nv.f16), matrix)
    if not broken:
        nv.sync_warp()
    me.expect(matrix[row, column + 7] == me.tick.astype(nv.f16))


@litmus(advice=WARP)
@one_kernel(threads=32)
def copy_of_another_lane(me, broken):
    """A lane waits for its own `cp.async`, and reads its neighbour's"""
    rows = _start_copy(me, 32)
    nv.wait_copies()
    if not broken:
        nv.sync_warp()
    me.expect(rows[me.id ^ 1, 0] == 0)


@litmus(advice=r"nv\.wait_copies\(")
@one_kernel(threads=64)
def one_thread_waits_for_copies(me, broken):
    """One thread waits for `cp.async` on behalf of its block"""
    rows = _start_copy(me, 64)
    if me.id == 0 or not broken:
        nv.wait_copies()
    nv.sync_block()
    me.expect(rows[me.id, 0] == 0)
    nv.wait_copies()


@litmus(advice=rf"{WARP}|try_wait\(")
@one_kernel(threads=32)
def one_lane_waits_for_tma(me, broken):
    """One lane waits for a TMA load, and all read"""
    box, barrier = shared_box(), me.mbarrier()
    box[0, me.id] = me.tick
    nv.fence_proxy()
    nv.sync_warp()
    if me.id == 0:
        me.load_box(box, barrier)
        barrier.try_wait(0)
    if not broken:
        nv.sync_warp()
    me.expect(box[0, me.id] == 0)


@litmus(advice=WARP)
@one_kernel(threads=64)
def one_lane_arrives(me, broken):
    """One lane arrives on an mbarrier for its warp's writes, with no warp barrier"""
    cells, barrier = nv.shared(32, nv.i32), me.mbarrier()
    if me.id < 32:
        if me.id > 0:
            me.dawdle()
        cells[me.id] = me.tick
        if not broken:
            nv.sync_warp()
        barrier.arrive(predicate=me.id == 0)
    else:
        barrier.try_wait(0)
        me.expect(cells[me.id - 32] == me.tick)


@litmus(FAULT, on_card=OnCard.NEVER)
@one_kernel(threads=64)
def divergent_barrier(me, broken):
    """The halves of a warp reach different block barriers"""
    cells = nv.shared(64, nv.i32)
    if me.id % 2:
        cells[me.id] = me.tick
        if broken:
            nv.sync_block()
            me.expect(cells[63 - me.id] == -me.tick)
    else:
        cells[me.id] = -me.tick
        if broken:
            nv.sync_block()
            me.expect(cells[63 - me.id] - me.tick == 0)
    if not broken:
        nv.sync_block()
        me.expect(abs(cells[63 - me.id]) == me.tick)


@litmus((*FAULT, nv.RaceError), on_card=OnCard.NEVER)
@one_kernel(threads=128)
def barrier_counts_warps(me, broken):
    """A barrier for 64 threads is to hold the 16 that remain of each of four warps"""
    cells, barrier = nv.shared(4, nv.i32), nv.NamedBarrier(64 if broken else 128)
    if me.id % 32 >= 16:
        return
    me.dawdle()
    if me.id % 32 == 0:
        cells[me.id // 32] = me.tick
    barrier.sync()
    me.expect(cells[3 - me.id // 32] == me.tick)


@litmus(FAULT, on_card=OnCard.NEVER)
@one_kernel(threads=32)
def shuffle_in_half_a_warp(me, broken):
    """Half of a warp shuffles while the other half waits at a barrier"""
    if me.id < 16 or not broken:
        me.expect(nv.shuffle_xor(me.id, 1) == me.id ^ 1)
    nv.sync_block()
    me.data[me.id] = me.tick


@litmus((*FAULT, nv.RaceError), r"nv\.sync_warpgroup\(", on_card=OnCard.NEVER)
@one_kernel(threads=256, blocks_per_sm=4)
def registers_set_twice(me, broken):
    """A warpgroup runs `setmaxnreg` twice, with no barrier between"""
    with nv.Warpgroup(0, 40):
        me.data[me.id] = me.tick
        if broken:
            nvvm.setmaxregister(32, nvvm.SetMaxRegisterAction.decrease)
    if not broken:
        with nv.Warpgroup(0, 32):
            me.expect(me.data[me.id] == me.tick)
