"""Reads that a later write races with"""

import nvdsl as nv

from .harness import LINE, litmus, one_kernel

BARRIER = r"nv\.sync_(block|warpgroup|warp)\("


def _middle_warp_is_forgotten(me, cells, broken):
    outer = nv.NamedBarrier(64)
    me.dawdle()
    me.expect(cells[0] == 0)
    if not broken:
        nv.sync_block()
    elif me.id // 32 != 1:
        outer.sync()
    if me.id == 0:
        cells[0] = me.tick


@litmus(advice=BARRIER)
@one_kernel(threads=96)
def middle_warp_global(me, broken):
    """Three warps read a global word; its writer waits for the first and the last"""
    _middle_warp_is_forgotten(me, me.data, broken)


@litmus(advice=BARRIER)
@one_kernel(threads=96)
def middle_warp_shared(me, broken):
    """The same in shared memory"""
    cells = nv.shared(1, nv.i32)
    if me.id == 0:
        cells[0] = 0
    nv.sync_block()
    _middle_warp_is_forgotten(me, cells, broken)
    nv.sync_block()
    me.expect(cells[0] == me.tick)


@litmus()
@one_kernel(threads=64)
def middle_lane(me, broken):
    """A warp reads a word; its writer waits for all lanes but one"""
    barrier = me.mbarrier(31 if broken else 32)
    if me.id < 32:
        if me.id == 13:
            me.dawdle()
        me.expect(me.data[0] == 0)
        barrier.arrive(predicate=me.id != 13 or not broken)
    elif me.id == 32:
        barrier.try_wait(0)
        me.data[0] = me.tick


@litmus()
@one_kernel(blocks=4)
def middle_block(me, broken):
    """Three blocks read a word; its writer waits for the first and the last"""
    if me.block < 3:
        me.dawdle()
        me.expect(me.data[0] == 0)
        nv.atomic_store(me.flags, LINE * me.block, 1)
    else:
        for reader in (0, 2) if broken else (0, 1, 2):
            me.wait_for(LINE * reader)
        me.data[0] = me.tick


@litmus()
@one_kernel(blocks=2)
def flag_reset_while_read(me, broken):
    """A plain store overwrites a flag that another block reads atomically"""
    if me.block == 0:
        me.dawdle()
        me.expect(nv.atomic_load(me.flags, 0) == 0)
        nv.atomic_store(me.flags, LINE, 1)
    else:
        if not broken:
            me.wait_for(LINE)
        me.flags[0] = me.tick


@litmus()
@one_kernel(blocks=2, threads=64)
def wrong_flag_of_many(me, broken):
    """Each thread has a flag of its own, and reads its neighbour's data"""
    if me.block == 0:
        me.dawdle()
        me.data[me.id] = me.tick
        nv.atomic_store(me.flags, me.id, 1)
    else:
        me.wait_for(me.id)
        me.expect(me.data[me.id ^ 32 if broken else me.id] == me.tick)


@litmus(advice=BARRIER)
def huge_array(trial, broken):
    """Two warps race at the end of an array of over 2²⁸ elements"""
    start = 1 << 28
    huge = nv.scratch(start + 64 * len(trial.data), nv.u8)

    def body(me):
        mine, mark = huge[start + 64 * me.team :], me.tick.astype(nv.u8)
        me.dawdle()
        mine[me.id] = mark
        if not broken:
            nv.sync_block()
        me.expect(mine[63 - me.id] == mark)

    trial.launch(body, threads=64)
