"""Kernels that overlap, and grids that must be resident"""

import nvdsl as nv

from .harness import BOX, OnCard, litmus, shared_box

WAIT = r"nv\.wait_for_previous_kernel\("


def _slowly(me):
    """Lets the next kernel start, and gives it time to."""
    nv.allow_next_kernel()
    for turn in nv.range(32):
        me.dawdle(turn)


def _write_late(me):
    _slowly(me)
    me.data[me.id] = me.tick


@litmus(advice=WAIT)
def read_before_wait(trial, broken):
    """An early kernel reads before its wait"""

    def read(me):
        if not broken:
            nv.wait_for_previous_kernel()
        seen = me.data[me.id]
        nv.wait_for_previous_kernel()
        me.expect(seen == me.tick)

    trial.launch(_write_late, threads=32)
    trial.launch(read, threads=32, early_launch=True)


@litmus(advice=WAIT)
def write_before_wait(trial, broken):
    """An early kernel writes what the one before it still reads"""

    def read_late(me):
        _slowly(me)
        me.expect(me.data[me.id] == 0)

    def write(me):
        if not broken:
            nv.wait_for_previous_kernel()
        me.data[me.id] = me.tick
        nv.wait_for_previous_kernel()

    trial.launch(read_late, threads=32)
    trial.launch(write, threads=32, early_launch=True)


@litmus(advice=WAIT)
def one_warp_waits(trial, broken):
    """Only one warp of an early kernel waits"""

    def read(me):
        if me.id < 32 or not broken:
            nv.wait_for_previous_kernel()
        seen = me.data[me.id]
        nv.wait_for_previous_kernel()
        me.expect(seen == me.tick)

    trial.launch(_write_late, threads=64)
    trial.launch(read, threads=64, early_launch=True)


def _load_early(me, waits):
    box, barrier = shared_box(), me.mbarrier()
    if waits:
        nv.wait_for_previous_kernel()
    if me.id == 0:
        me.load_box(box, barrier)
    barrier.try_wait(0)
    nv.wait_for_previous_kernel()
    me.expect(box[0, me.id] == me.tick)


@litmus(advice=WAIT)
def tma_load_before_wait(trial, broken):
    """An early kernel starts a TMA load before its wait"""
    trial.launch(_write_late, threads=BOX)
    trial.launch(lambda me: _load_early(me, not broken), threads=BOX, early_launch=True)


@litmus(advice="constant")
def constant_is_written(trial, broken):
    """An array is declared constant, but the kernel before writes it"""
    trial.launch(_write_late, threads=BOX)
    if not broken:
        trial.launch(_slowly)
    options = {"early_launch": True, "constant": [trial.tma]}
    trial.launch(lambda me: _load_early(me, False), threads=BOX, **options)


@litmus(advice=r"nv\.synchronize\(", calls=2)
def constant_of_the_call_before(trial, broken):
    """An array is declared constant, but the call before writes it"""
    if trial.call == 0:
        trial.launch(_write_late, threads=BOX)
    else:
        options = {"early_launch": True, "constant": [trial.tma] if broken else []}
        trial.launch(lambda me: _load_early(me, not broken), threads=BOX, **options)


@litmus(advice="never waits")
def middle_kernel_never_waits(trial, broken):
    """The last of three kernels waits, but the early one before it never has"""

    def idle(me):
        if not broken and me.id == 0 and me.team == 0:
            nv.wait_for_previous_kernel()

    def read(me):
        nv.wait_for_previous_kernel()
        me.expect(me.data[me.id] == me.tick)

    trial.launch(_write_late, threads=32)
    trial.launch(idle, threads=32, early_launch=True)
    trial.launch(read, threads=32, early_launch=True)


@litmus(advice=r"nv\.sync_grid\(|atomic_store")
def block_barrier_for_grid(trial, broken):
    """A block barrier stands for `sync_grid`"""

    def body(me):
        me.dawdle()
        me.data[32 * me.block + me.id] = me.tick
        (nv.sync_block if broken else nv.sync_grid)()
        me.expect(me.data[32 * (2 - me.block) + me.id] == me.tick)

    trial.launch(body, blocks=3, threads=32, cooperative=True)


def _meet(me):
    """A barrier of the whole grid that only the number of blocks can break."""
    if me.id == 0:
        nv.atomic_add(me.flags, 0, 1)
        me.wait_for(0, nv.grid_dim.y, order="relaxed")
    nv.sync_block()


def _resident(error=nv.DeadlockError):
    return litmus(error, on_card=OnCard.ONCE, slow=True)


@_resident()
def too_much_shared_memory(trial, broken):
    """All blocks meet, but shared memory admits one too few"""
    trial.launch(_meet, nv.multiprocessors() + broken, 32, teams=1, smem=120_000)


@_resident()
def too_many_role_registers(trial, broken):
    """All blocks meet, but their roles' registers admit one too few"""

    def body(me):
        with nv.Warpgroup(0, 40):
            pass
        with nv.Warpgroup(128, 232, count=2):
            pass
        _meet(me)

    trial.launch(body, nv.multiprocessors() + broken, 384, teams=1)


@_resident()
def too_many_registers(trial, broken):
    """Two blocks for each multiprocessor meet, with no `blocks_per_sm` to cap their registers"""

    def body(me):
        held = [nv.atomic_load(me.flags, 1 + i, order="relaxed") for i in range(72)]
        _meet(me)
        me.expect(sum(x * me.data[i] for i, x in enumerate(held)) == 0)

    blocks = 2 * nv.multiprocessors()
    trial.launch(body, blocks, 512, teams=1, blocks_per_sm=None if broken else 2)


@_resident()
def too_many_clusters(trial, broken):
    """Clusters of 4 meet, one block for each multiprocessor, though groups leave some idle"""
    blocks = nv.multiprocessors(cluster=4) + 4 * broken
    trial.launch(_meet, blocks, 32, teams=1, cluster=4, smem=120_000)


@_resident(nv.LimitError)
def cooperative_grid_too_large(trial, broken):
    """A cooperative grid has one block too many"""
    options = {"teams": 1, "smem": 120_000, "cooperative": True}
    trial.launch(lambda me: nv.sync_grid(), nv.multiprocessors() + broken, 32, **options)
