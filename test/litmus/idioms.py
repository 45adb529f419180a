"""Common idioms, some of which go beyond the manual"""

import nvdsl as nv

from .harness import BOX, litmus, one_kernel, shared_box


@litmus(advice=r"wait")
def release_for_warpgroup(trial, broken):
    """One thread releases a wgmma's operand for its warpgroup, before the wait"""
    teams = len(trial.data)
    zeros = nv.TMA.tiled(nv.scratch((teams, 256, 64), nv.f16, zeroed=True), (256, 64))

    def body(me):
        tile, empty, full = nv.shared_tile((256, 64), nv.f16), me.mbarrier(), me.mbarrier()
        if me.id < 128:
            for first in range(0, 256, 64):
                nv.Fragment.full(nv.Layout.accumulator(64, 64), 1, nv.f16).store(
                    tile[first : first + 64]
                )
        nv.fence_proxy()
        nv.sync_block()
        if me.id < 128:
            me.dawdle()
            empty.arrive(predicate=broken and me.id == 0)
            product = nv.matmul_async(tile[192:], tile[:64].T).wait()
            empty.arrive(predicate=not broken and me.id == 0)
            me.expect(sum(product.registers()) == 32 * 64)
        elif me.id == 128:
            empty.try_wait(0)
            full.expect(tile)
            zeros.load(tile, full, at=(me.team, 0, 0))
            full.try_wait(0)

    trial.launch(body, threads=256)


@litmus(advice=r'scope="cluster"|nv\.fence_proxy\(')
@one_kernel(blocks=2, threads=BOX, cluster=2)
def hand_back_to_peer(me, broken):
    """Threads hand what they read back to a peer by a block-scoped arrive, with no proxy fence"""
    cells, empty = nv.shared((32, 32), nv.i32), me.mbarrier(BOX)
    for row in range(4):
        cells[8 * row + me.id // 32, me.id % 32] = me.tick
    nv.sync_cluster()
    if me.block == 0:
        me.dawdle()
        # All in one bank, so that the loads are still queued at the arrive.
        values = [cells[(me.id + i) % 32, me.id // 32] for i in range(32)]
        if not broken:
            nv.fence_proxy("shared")
        empty.arrive(peer=1)
        me.expect(sum(values) == 32 * me.tick)
    else:
        empty.try_wait(0)
        nv.PeerArray(cells, 0)[me.id % 32, me.id // 32] = 0
    nv.sync_cluster()


@litmus(advice=r"try_wait\(")
@one_kernel(blocks=2, threads=32, cluster=2)
def sent_bytes(me, broken):
    """A block reads what a peer sends, without its block-scoped wait for the bytes"""
    inbox, full = nv.shared((32, 4), nv.i32), me.mbarrier()
    if me.block == 0:
        me.dawdle()
        nv.PeerArray(inbox[me.id], 1).send(nv.vector([me.tick] * 4), full)
    else:
        me.dawdle()  # so that the bytes often come before they are expected
        full.expect(inbox, predicate=me.id == 0)
        if not broken:
            full.try_wait(0)
        me.expect(inbox[31 - me.id, 3] == me.tick)
        full.try_wait(0)
    nv.sync_cluster()


@litmus(advice=r'scope="cluster"')
@one_kernel(blocks=2, threads=64, cluster=2)
def load_handed_on(me, broken):
    """A finished TMA load is handed to a peer and back by block-scoped waits, and overwritten"""
    box, full, turn = shared_box(), me.mbarrier(), me.mbarrier()
    scope = "block" if broken else "cluster"
    if me.block == 0 and me.id == 0:
        me.dawdle()
        me.load_box(box, full)
        full.try_wait(0)
        turn.arrive(peer=1, scope="cluster")
    elif me.id == 32:
        turn.try_wait(0, scope=scope)
        if me.block == 1:
            turn.arrive(peer=0, scope="cluster")
        else:
            box[0, BOX - 1] = me.tick
    nv.sync_cluster()
    if me.block == 0:
        me.expect(box[0, BOX - 1] == me.tick)


@litmus(advice=r"try_wait\(|released")
@one_kernel(blocks=2, cluster=2)
def refill_by_peer(me, broken):
    """A block-scoped arrive lets a peer's multicast overwrite a load that has not finished"""
    full, again, empty = me.mbarrier(), me.mbarrier(), me.mbarrier()
    box = shared_box()
    if me.block == 1:
        me.data[3 * BOX - 1] = me.tick
    nv.fence_proxy()
    again.expect(box)
    nv.sync_cluster()
    if me.block == 0:
        me.dawdle()
        me.load_box(box, full)
        if not broken:
            full.try_wait(0)
        empty.arrive(peer=1)
        full.try_wait(0)
    else:
        empty.try_wait(0)
        me.tma.load(box, again, at=(me.team, 2 * BOX), multicast=0b11)
    again.try_wait(0)
    me.expect(box[0, BOX - 1] == me.tick)
    nv.sync_cluster()


@litmus()
@one_kernel(threads=128)
def same_value(me, broken):
    """Threads write one word with different values, not all with the same"""
    me.dawdle()
    me.data[0] = me.tick + broken * (me.id // 32)
    nv.sync_block()
    me.expect(me.data[0] == me.tick)


@litmus(advice=r"nv\.sync_(block|warpgroup)\(")
@one_kernel(threads=128)
def barrier_after_exits(me, broken):
    """Two warps skip a block barrier, which needs none of the two that have exited"""
    box = shared_box()
    me.dawdle()
    if me.id >= 64:
        return
    box[0, me.id] = me.tick
    if not broken:
        nv.sync_block()
    me.expect(box[0, 63 - me.id] == me.tick)


@litmus(advice=r"nv\.fence\(|order=")
@one_kernel(blocks=2, threads=128)
def fences_outside_barriers(me, broken):
    """One thread's relaxed flag stands between two barriers, and no thread fences outside them"""
    mine = 32 * me.id
    if me.block == 0:
        me.dawdle()
        me.data[mine] = me.tick
        if not broken:
            nv.fence()
        nv.sync_block()
        if me.id == 0:
            nv.atomic_store(me.flags, 0, 1, order="relaxed")
    else:
        me.expect(me.data[mine + 1] == 0)
        if me.id == 0:
            me.wait_for(0, order="relaxed")
        nv.sync_block()
        if not broken:
            nv.fence()
        me.expect(me.data[mine] == me.tick)


@litmus(advice=r'scope="cluster"')
@one_kernel(blocks=2, cluster=2)
def fences_round_mbarrier(me, broken):
    """A block-scoped arrive and wait hand writes to a peer, with no cluster fences round them"""
    barrier = me.mbarrier()
    if me.block == 0:
        me.write_message()
        nv.fence("block" if broken else "cluster")
        barrier.arrive(peer=1)
    else:
        me.cache_message()
        barrier.try_wait(0)
        nv.fence("block" if broken else "cluster")
        me.check_message()
    nv.sync_cluster()


@litmus(advice="written=True")
@one_kernel(blocks=2, threads=BOX)
def tma_to_tma(me, broken):
    """A flag hands an unfinished TMA store to a TMA load; a finished one needs no proxy fence"""
    box, barrier = shared_box(), me.mbarrier()
    if me.block == 0:
        box[0, me.id] = me.tick
        nv.fence_proxy("shared")
        nv.sync_block()
        if me.id == 0:
            for part in range(16):
                me.store_box(box, BOX * part)
            nv.wait_stores(written=not broken)
            nv.atomic_store(me.flags, 0, 1)
    else:
        if me.id == 0:
            me.wait_for(0)
            me.load_box(box, barrier, 15 * BOX)
        barrier.try_wait(0)
        me.expect(box[0, me.id] == me.tick)


@litmus(advice=r"nv\.fence_proxy\(")
@one_kernel(threads=BOX)
def update_in_place(me, broken):
    """TMA stores over what threads loaded into its source, without even the fence for shared"""
    box = shared_box()
    me.clog()
    box[0, me.id] = me.data[me.id] + me.tick
    if not broken:
        nv.fence_proxy("shared")
    nv.sync_block()
    if me.id == 0:
        me.store_box(box)
        nv.wait_stores(written=True)
    nv.sync_block()
    me.expect(me.data[me.id] == me.tick)


@litmus()
@one_kernel(blocks=2, threads=32, cluster=2)
def send_as_hand_back(me, broken):
    """A peer refills an inbox without waiting for the send that shows it was read"""
    inbox, full = nv.shared((32, 32), nv.i32), me.mbarrier()
    inbox[me.id] = me.tick
    nv.sync_cluster()
    full.arrive(32 * 16, predicate=me.id == 0)
    if me.block == 0:
        # All in one bank, so that the loads are still queued at the send.
        values = [inbox[(me.id + i) % 32, 0] for i in range(32)]
        nv.PeerArray(inbox[me.id, :4], 1).send(nv.vector([0] * 4), full)
        me.expect(sum(values) == 32 * me.tick)
        full.try_wait(0, scope="cluster")
    else:
        if not broken:
            full.try_wait(0, scope="cluster")
        nv.PeerArray(inbox[me.id, :4], 0).send(nv.vector([0] * 4), full)
        full.try_wait(0, scope="cluster")
    nv.sync_cluster()
