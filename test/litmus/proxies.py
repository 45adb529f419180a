"""Proxies, and copies in flight"""

import nvdsl as nv

from .harness import BOX, litmus, one_kernel, shared_box

FENCE, WRITTEN = r"nv\.fence_proxy\(", r"written=True"


def _store_and_check(me, box):
    """By all threads, after a barrier."""
    if me.id == 0:
        me.store_box(box)
        nv.wait_stores(written=True)
    nv.sync_block()
    me.expect(me.data[me.id] == me.tick)


@litmus(advice=FENCE)
@one_kernel(threads=BOX)
def write_then_tma_store(me, broken):
    """Threads write shared memory, and TMA stores it with no proxy fence"""
    box = shared_box()
    me.clog()
    box[0, me.id] = me.tick
    if not broken:
        nv.fence_proxy("shared")
    nv.sync_block()
    _store_and_check(me, box)


@litmus(advice=FENCE)
@one_kernel(threads=BOX)
def global_fence_for_shared(me, broken):
    """The same, with the proxy fence for global memory"""
    box = shared_box()
    me.clog()
    box[0, me.id] = me.tick
    nv.fence_proxy("global" if broken else "shared")
    nv.sync_block()
    _store_and_check(me, box)


@litmus(advice=FENCE)
@one_kernel(threads=128)
def write_then_wgmma(me, broken):
    """Threads write a tile, and wgmma reads it with no proxy fence"""
    tile, one = nv.shared_tile((64, 16), nv.f16), me.tick % 8 + 1
    nv.Fragment.full(nv.Layout.accumulator(64, 16), one, nv.f16).store(tile)
    if not broken:
        nv.fence_proxy()
    nv.sync_block()
    me.expect(nv.matmul_async(tile, tile.T).wait().registers()[0] == 16 * one * one)


@litmus(advice=FENCE)
@one_kernel(threads=64)
def copy_then_tma_store(me, broken):
    """`cp.async` fills a buffer, and TMA stores it with no proxy fence"""
    box, mine = shared_box(), slice(4 * me.id, 4 * me.id + 4)
    me.data[BOX:][mine] = me.tick
    nv.sync_block()
    nv.copy_async(box[0, mine], me.data[BOX:][mine])
    nv.commit_copies()
    nv.wait_copies()
    if not broken:
        nv.fence_proxy()
    nv.sync_block()
    _store_and_check(me, box)


@litmus(advice=FENCE)
@one_kernel(threads=BOX)
def shared_fence_for_global(me, broken):
    """Threads write global memory, and TMA loads it after the fence for shared memory"""
    box, barrier = shared_box(), me.mbarrier()
    me.clog()
    me.data[me.id] = me.tick
    nv.fence_proxy("shared" if broken else "global")
    nv.sync_block()
    if me.id == 0:
        me.load_box(box, barrier)
    barrier.try_wait(0)
    me.expect(box[0, me.id] == me.tick)


@litmus(advice=FENCE)
@one_kernel(blocks=2, threads=BOX)
def flag_then_tma_load(me, broken):
    """A flag hands one block's writes to another's TMA load, with no proxy fence"""
    box, barrier = shared_box(), me.mbarrier()
    if me.block == 0:
        me.data[me.id] = me.tick
        if not broken:
            nv.fence_proxy()
        nv.sync_block()
        if me.id == 0:
            nv.atomic_store(me.flags, 0, 1)
    else:
        if me.id == 0:
            me.wait_for(0)
            if not broken:
                nv.fence_proxy()
            me.load_box(box, barrier)
        barrier.try_wait(0)
        me.expect(box[0, me.id] == me.tick)


@litmus(advice=FENCE)
@one_kernel(threads=BOX)
def write_then_tma_load(me, broken):
    """Threads fill a buffer, and TMA overwrites it with no proxy fence"""
    box, barrier = shared_box(), me.mbarrier()
    box[0, me.id] = me.tick
    if not broken:
        nv.fence_proxy("shared")
    nv.sync_block()
    if me.id == 0:
        me.load_box(box, barrier)
    barrier.try_wait(0)
    me.expect(box[0, me.id] == 0)


def _refill(me, *, readers_fence, loader_fences):
    stage, (full, empty) = nv.shared((4, 1, BOX), nv.i32), nv.Mbarriers(2)
    if me.id == 0:
        full.init(4)
        empty.init(BOX)
    if me.id < BOX:
        for part in range(16):
            me.data[BOX * part + me.id] = me.tick + part // 4
    nv.fence_proxy()
    nv.sync_block()
    for lap in range(4):
        if me.id == BOX:
            empty.try_wait(lap + 1)
            if loader_fences:
                nv.fence_proxy("shared")
            for part in range(4):
                me.load_box(stage[part], full, BOX * (4 * lap + part))
        elif me.id < BOX:
            full.try_wait(lap)
            # All in one bank, so that the loads are still queued at the arrive.
            columns = [(32 * (me.id + i) + me.id // 32) % BOX for i in range(8)]
            values = [stage[(me.id // 8 + i) % 4, 0, at] for i in range(4) for at in columns]
            if readers_fence:
                nv.fence_proxy("shared")
            empty.arrive()
            me.expect(sum(values) == len(values) * (me.tick + lap))


@litmus(advice=FENCE)
@one_kernel(threads=BOX + 32)
def read_then_tma_load(me, broken):
    """Threads read a stage and release it, and TMA refills it with no proxy fence"""
    _refill(me, readers_fence=not broken, loader_fences=False)


@litmus(advice=FENCE)
@one_kernel(threads=BOX + 32)
def loader_fences_for_readers(me, broken):
    """The same, but corrected by a proxy fence in the thread that refills"""
    _refill(me, readers_fence=False, loader_fences=not broken)


@litmus(advice=FENCE)
@one_kernel(threads=BOX)
def read_then_tma_store(me, broken):
    """Threads read global memory, and TMA overwrites it with no proxy fence"""
    box = shared_box()
    box[0, me.id] = me.tick
    old = me.data[me.id]
    nv.fence_proxy("shared" if broken else None)
    nv.sync_block()
    _store_and_check(me, box)
    me.expect(old == 0)


def _filled_box(me):
    box = shared_box()
    box[0, me.id] = me.tick
    nv.fence_proxy("shared")
    nv.sync_block()
    return box


@litmus(advice=WRITTEN)
@one_kernel(threads=BOX)
def read_of_unfinished_store(me, broken):
    """A block reads what TMA stores, once TMA has only read its source"""
    box = _filled_box(me)
    if me.id == 0:
        me.store_box(box)
        nv.wait_stores(written=not broken)
    nv.sync_block()
    me.expect(me.data[me.id] == me.tick)


@litmus(advice=WRITTEN)
@one_kernel(blocks=2, threads=BOX)
def flag_after_unfinished_store(me, broken):
    """A flag is raised once TMA has only read its source"""
    box = _filled_box(me)
    if me.block == 1:
        me.wait_for(0)
        me.expect(me.data[15 * BOX + me.id] == me.tick)
    elif me.id == 0:
        for part in range(16):
            me.store_box(box, BOX * part)
        nv.wait_stores(written=not broken)
        nv.atomic_store(me.flags, 0, 1)


@litmus(advice=r"nv\.wait_stores\(")
@one_kernel(threads=BOX)
def source_reused_early(me, broken):
    """Threads overwrite a buffer that TMA is still storing"""
    box = _filled_box(me)
    if me.id == 0:
        me.store_box(box)
        if not broken:
            nv.wait_stores()
    nv.sync_block()
    box[0, me.id] = -1
    if me.id == 0:
        nv.wait_stores(written=True)
    nv.sync_block()
    me.expect(me.data[me.id] == me.tick)
    me.expect(box[0, BOX - 1 - me.id] == -1)


@litmus(advice=r"try_wait\(")
@one_kernel(threads=BOX)
def read_before_load_lands(me, broken):
    """Threads read a buffer before they wait for TMA to fill it"""
    barrier, box = me.mbarrier(), _filled_box(me)
    if me.id == 0:
        me.load_box(box, barrier)
    if not broken:
        barrier.try_wait(0)
    me.expect(box[0, me.id] == 0)
    barrier.try_wait(0)
