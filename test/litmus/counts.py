"""Waits that end too soon"""

import nvdsl as nv

from .harness import LINE, OnCard, litmus, one_kernel, shared_box

EARLIER_VALUE = "passes on an earlier value"


@litmus(advice=EARLIER_VALUE)
@one_kernel(blocks=4)
def counter_too_low(me, broken):
    """A block sums the parts of three others once two have counted themselves"""
    if me.block < 3:
        me.dawdle()
        me.data[LINE * me.block] = me.tick
        nv.atomic_add(me.flags, 0, 1, order="release")
    else:
        me.until(lambda: nv.atomic_load(me.flags, 0) >= nv.grid_dim.y - 1 - broken)
        me.expect(sum(me.data[LINE * part] for part in range(3)) == 3 * me.tick)


@litmus(advice=EARLIER_VALUE)
@one_kernel(threads=128)
def shared_counter_too_low(me, broken):
    """The same between warps, polled by adding zero"""
    count, box = nv.shared(1, nv.i32), shared_box()
    if me.id == 0:
        count[0] = 0
    nv.sync_block()
    if me.id >= 32:
        me.dawdle()
        box[0, me.id] = me.tick
        nv.sync_warp()
        if me.id % 32 == 0:
            nv.atomic_add(count, 0, 1, order="release")
    else:
        me.until(lambda: nv.atomic_add(count, 0, 0, order="acquire") >= 3 - broken)
        me.expect(sum(box[0, 32 * warp + me.id] for warp in (1, 2, 3)) == 3 * me.tick)


@litmus(advice=EARLIER_VALUE)
@one_kernel(blocks=2)
def flag_of_last_round(me, broken):
    """The second round's wait is content with the first round's flag"""
    for turn in nv.range(2):
        if me.block == 0:
            me.dawdle(turn)
            me.data[LINE * turn] = me.tick
            nv.atomic_store(me.flags, 0, turn + 1)
        else:
            me.until(lambda: nv.atomic_load(me.flags, 0) > (0 if broken else turn))
            me.expect(me.data[LINE * turn] == me.tick)


@litmus(advice=EARLIER_VALUE)
@one_kernel(blocks=2)
def acquire_without_poll(me, broken):
    """A flag is acquired once, without the relaxed poll that should come first"""
    if me.block == 0:
        me.write_message()
        nv.atomic_store(me.flags, 0, 1)
    else:
        if not broken:
            me.wait_for(0, order="relaxed")
        nv.atomic_load(me.flags, 0)
        me.check_message()


@litmus(advice="atomic_compare_exchange")
@one_kernel(blocks=3)
def lock_tested_then_set(me, broken):
    """A lock is tested by one atomic and taken by another"""
    if broken:
        me.wait_for(0, 0)
        nv.atomic_store(me.flags, 0, 1, order="relaxed")
    else:
        me.until(lambda: nv.atomic_compare_exchange(me.flags, 0, 0, 1, order="acquire") == 0)
    me.data[0] += 1
    nv.atomic_store(me.flags, 0, 0)
    if nv.atomic_add(me.flags, LINE, 1, order="acq_rel") == 2:
        me.expect(me.data[0] == 3)


@litmus(advice=r"\.init\(", on_card=OnCard.ALONE)  # synccheck ends its process
@one_kernel(threads=128)
def mbarrier_count_too_low(me, broken):
    """Three warps arrive on an mbarrier that counts two"""
    box, barrier = shared_box(), me.mbarrier(64 if broken else 96)
    if me.id < 96:
        me.dawdle()
        box[0, me.id] = me.tick
        barrier.arrive()
    else:
        barrier.try_wait(0)
        me.expect(box[0, me.id - 96] + box[0, me.id - 64] == 2 * me.tick)


@litmus(advice=r"nv\.NamedBarrier\(", on_card=OnCard.NEVER)
@one_kernel(threads=96)
def barrier_count_too_low(me, broken):
    """Three warps come to a named barrier that counts two"""
    box, barrier = shared_box(), nv.NamedBarrier(64 if broken else 96)
    if me.id >= 32:
        me.dawdle()
        box[0, me.id] = me.tick
        barrier.arrive()
    else:
        barrier.sync()
        me.expect(box[0, me.id + 32] == me.tick)


@litmus(advice=r"nv\.sync_block\(", on_card=OnCard.NEVER)
@one_kernel(threads=64)
def mbarrier_set_again(me, broken):
    """One thread initialises an mbarrier again, while another warp may still wait on it"""
    barrier = me.mbarrier()
    barrier.arrive(predicate=me.id == 0)
    me.dawdle()
    barrier.try_wait(0)
    if not broken:
        nv.sync_block()
    barrier.init(1, predicate=me.id == 0)
