"""Scopes and strengths of fences, atomics and mbarriers"""

import nvdsl as nv

from .harness import LINE, OnCard, litmus, one_kernel

RELEASE, ACQUIRE = (
    r'nv\.fence\(|order="(release|acq_rel)"',
    r'nv\.fence\(|order="(acquire|acq_rel)"',
)
WIDER = r'nv\.fence\((\)|"gpu")|scope="gpu"'


@litmus(advice=RELEASE)
@one_kernel(blocks=2)
def relaxed_store(me, broken):
    """A relaxed store raises a flag"""
    if me.block == 0:
        me.write_message()
        nv.atomic_store(me.flags, 0, 1, order="relaxed" if broken else "release")
    else:
        me.cache_message()
        me.wait_for(0)
        me.check_message()


@litmus(advice=ACQUIRE)
@one_kernel(blocks=2)
def relaxed_load(me, broken):
    """A relaxed load sees a flag"""
    if me.block == 0:
        me.write_message()
        nv.atomic_store(me.flags, 0, 1)
    else:
        me.cache_message()
        me.wait_for(0, order="relaxed" if broken else "acquire")
        me.check_message()


@litmus(advice=RELEASE)
@one_kernel(blocks=2)
def fence_too_early(me, broken):
    """The fence comes before the writes that it should publish"""
    if me.block == 0:
        if broken:
            nv.fence()
        me.write_message()
        if not broken:
            nv.fence()
        nv.atomic_exchange(me.flags, 0, 1)
    else:
        me.cache_message()
        me.wait_for(0)
        me.check_message()


@litmus(advice=ACQUIRE)
@one_kernel(blocks=2)
def fence_before_poll(me, broken):
    """The reader's fence comes before its poll"""
    if me.block == 0:
        me.write_message()
        nv.atomic_add(me.flags, 0, 1, order="release")
    else:
        if broken:
            nv.fence(order="acq_rel")
        me.cache_message()
        me.until(lambda: nv.atomic_add(me.flags, 0, 0) == 1)
        if not broken:
            nv.fence(order="acq_rel")
        me.check_message()


@litmus(advice=WIDER)
@one_kernel(blocks=2)
def block_fence(me, broken):
    """A fence for the block publishes to another block"""
    if me.block == 0:
        me.write_message()
        nv.fence("block" if broken else "gpu")
        nv.atomic_store(me.flags, 0, 1, order="relaxed")
    else:
        me.cache_message()
        me.wait_for(0)
        me.check_message()


@litmus(advice=WIDER)
@one_kernel(blocks=2)
def block_acquire(me, broken):
    """An acquire for the block reads another block's flag"""
    if me.block == 0:
        me.write_message()
        nv.atomic_store(me.flags, 0, 1)
    else:
        me.cache_message()
        me.wait_for(0, order="relaxed")
        nv.fence("block" if broken else "gpu", order="acq_rel")
        me.check_message()


@litmus(advice=WIDER)
@one_kernel(blocks=4, cluster=2)
def cluster_release(me, broken):
    """A release for the cluster reaches another cluster"""
    if me.block == 0:
        me.write_message()
        nv.atomic_store(me.flags, 0, 1, scope="cluster")
    elif me.block == (2 if broken else 1):
        me.cache_message()
        me.wait_for(0, scope="cluster")
        me.check_message()


@litmus(advice=WIDER)
@one_kernel(blocks=2)
def block_atomics(me, broken):
    """Two blocks add to one counter, each with the scope of a block"""
    before = nv.atomic_add(me.flags, 0, 1 + me.block, scope="block" if broken else "gpu")
    me.expect(before in (0, 2 - me.block))


@litmus(advice=f"{RELEASE}|{ACQUIRE}")
@one_kernel(blocks=3)
def last_block_sums(me, broken):
    """The last block to count itself, with a relaxed add, sums the parts"""
    me.expect(me.data[3] == 0)
    me.dawdle()
    me.data[me.block] = me.tick
    if nv.atomic_add(me.flags, 0, 1, order="relaxed" if broken else "acq_rel") == 2:
        me.expect(me.data[0] + me.data[1] + me.data[2] == 3 * me.tick)


@litmus(advice=f"{RELEASE}|{ACQUIRE}")
@one_kernel(blocks=3)
def relaxed_lock(me, broken):
    """A lock is taken and given back with relaxed atomics"""
    take, give = ("relaxed", "relaxed") if broken else ("acquire", "release")
    me.expect(me.data[1] == 0)
    me.until(lambda: nv.atomic_compare_exchange(me.flags, 0, 0, 1, order=take) == 0)
    count = me.data[0]
    me.expect(count == nv.atomic_add(me.flags, LINE, 1))
    me.data[0] = count + 1
    nv.atomic_exchange(me.flags, 0, 0, order=give)


@litmus(advice=f"{RELEASE}|{ACQUIRE}")
@one_kernel(blocks=3)
def relaxed_relay(me, broken):
    """A third block passes a flag on, and acquires nothing"""
    if me.block == 0:
        me.write_message()
        nv.atomic_store(me.flags, 0, 1)
    elif me.block == 1:
        me.wait_for(0, order="relaxed" if broken else "acquire")
        nv.atomic_store(me.flags, LINE, 1)
    else:
        me.cache_message()
        me.wait_for(LINE)
        me.check_message()


@litmus()
@one_kernel(blocks=3)
def overwritten_release(me, broken):
    """A relaxed store replaces a released value; an add would have kept its release"""
    if me.block == 0:
        me.write_message()
        nv.atomic_store(me.flags, 0, 1)
    elif me.block == 1:
        me.wait_for(0, order="relaxed")
        if broken:
            nv.atomic_store(me.flags, 0, 2, order="relaxed")
        else:
            nv.atomic_add(me.flags, 0, 1)
        nv.atomic_store(me.flags, LINE, 1, order="relaxed")
    else:
        me.cache_message()
        me.wait_for(LINE, order="relaxed")  # so that it never reads the released value itself
        me.wait_for(0, 2)
        me.check_message()


@litmus(advice=r"nv\.sync_(block|warpgroup)\(")
@one_kernel(blocks=2, threads=128)
def flag_before_barrier(me, broken):
    """One thread raises a flag for its block's writes, with no barrier"""
    if me.block == 0:
        me.dawdle()
        me.data[me.id] = me.tick
        if not broken:
            nv.sync_block()
        if me.id == 0:
            nv.atomic_store(me.flags, 0, 1)
    else:
        me.wait_for(0)
        me.expect(me.data[me.id] == me.tick)


@litmus(advice=r"nv\.sync_(block|warpgroup|warp)\(")
@one_kernel(blocks=2, threads=128)
def read_before_barrier(me, broken):
    """One thread waits for a flag, and its block reads with no barrier"""
    if me.block == 0:
        me.dawdle()
        me.data[me.id] = me.tick
        nv.sync_block()
        if me.id == 0:
            nv.atomic_store(me.flags, 0, 1)
    else:
        if me.id == 0:
            me.wait_for(0)
        if not broken:
            nv.sync_block()
        me.expect(me.data[me.id] == me.tick)


@litmus(advice=RELEASE)
@one_kernel(threads=64)
def relaxed_shared_flag(me, broken):
    """A relaxed flag in shared memory hands global data to another warp"""
    flag = nv.shared(1, nv.i32)
    if me.id == 0:
        flag[0] = 0
    nv.sync_block()
    if me.id == 0:
        me.write_message()
        nv.atomic_store(flag, 0, 1, order="relaxed" if broken else "release")
    elif me.id == 32:
        me.cache_message()
        me.until(lambda: nv.atomic_load(flag, 0) == 1)
        me.check_message()


def _through_mbarrier(me, arrive, wait):
    barrier = me.mbarrier()
    if me.block == 0:
        me.write_message()
        barrier.arrive(peer=1, scope=arrive)
    else:
        me.cache_message()
        barrier.try_wait(0, scope=wait)
        me.check_message()
    nv.sync_cluster()


@litmus(advice=r'scope="cluster"')
@one_kernel(blocks=2, cluster=2)
def block_arrive(me, broken):
    """An arrive for the block publishes global writes to a peer"""
    _through_mbarrier(me, "block" if broken else "cluster", "cluster")


@litmus(advice=r'scope="cluster"')
@one_kernel(blocks=2, cluster=2)
def block_wait(me, broken):
    """A wait for the block acquires a peer's global writes"""
    _through_mbarrier(me, "cluster", "block" if broken else "cluster")


@litmus(advice=r'scope="cluster"')
@one_kernel(blocks=2, cluster=2)
def peer_store(me, broken):
    """A wait for the block acquires a peer's store to shared memory"""
    cell, barrier = nv.shared(1, nv.i32), me.mbarrier()
    nv.sync_cluster()
    if me.block == 0:
        me.dawdle()
        nv.PeerArray(cell, 1)[0] = me.tick
        barrier.arrive(peer=1, scope="cluster")
    else:
        barrier.try_wait(0, scope="block" if broken else "cluster")
        me.expect(cell[0] == me.tick)
    nv.sync_cluster()


@litmus(advice=r"nv\.sync_cluster\(", on_card=OnCard.ALONE)
@one_kernel(blocks=2, cluster=2)
def peer_has_exited(me, broken):
    """A block reads the shared memory of a peer that may have exited"""
    cell = nv.shared(1, nv.i32)
    cell[0] = me.tick
    nv.sync_cluster()
    if me.block == 0:
        me.dawdle()
        me.expect(nv.PeerArray(cell, 1)[0] == me.tick)
    if not broken:
        nv.sync_cluster()
