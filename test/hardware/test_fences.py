"""TMA never overtakes the threads that use its memory, and wgmma's stages pay nothing for that."""

from types import SimpleNamespace

import numpy as np
import pytest
from mlir.dialects import memref

import nvdsl as nv

SHARED_FENCE, FULL_FENCE = "fence.proxy.async.shared::cta;", "fence.proxy.async;"
LAYOUT = nv.Layout.accumulator(64, 64)


def first_register(fragment):
    return fragment.registers()[0].astype(nv.f32)


def carried(kit):
    view = kit.plain[kit.index]
    for other in nv.range(kit.index, unroll=1):
        view = kit.plain[other]
    return view[0, 0]


READS = {
    "element": lambda kit: kit.tiles[kit.index, nv.lane_id(), 0],
    "transposed": lambda kit: kit.tiles[kit.index].T[nv.lane_id(), 0],
    "fragment": lambda kit: first_register(nv.Fragment.load(LAYOUT, kit.tiles[kit.index])),
    "ldmatrix": lambda kit: first_register(nv.load_matrix(LAYOUT, kit.tiles[kit.index])),
    "array": lambda kit: kit.plain[kit.index, 0, 0],
    "carried view": carried,
    "raw op": lambda kit: memref.load(kit.plain, [nv.const(0)] * 3),
    "all of memory": lambda kit: nv.get_dynamic_shared_memory()[0],
}
OTHER_READS = {
    "none": lambda kit: 0,
    "loaded once": lambda kit: kit.once[0, 0],
    "written by threads": lambda kit: nv.shared(8, nv.f32)[0],
}


@nv.jit
def ring_with_a_read(x, out, *, read, release_by="warpgroup", late=False, cache=None):
    tma, plain_tma = nv.TMA.tiled(x, (64, 64)), nv.TMA((8, 8), x)

    @nv.kernel(grid=1, block=256)
    def kernel():
        tiles, plain = tma.shared_tiles(2), nv.shared((2, 8, 8), x.dtype)
        once, landed = tma.shared_tiles(), nv.Mbarriers()[0]
        landed.init(1, predicate=nv.thread_id.x == 0)
        ring = nv.Pipeline(2, release_by=release_by)
        with nv.Warpgroup(0):
            if nv.elect():
                landed.expect(once)
                tma.load(once, landed, at=(0, 0))
                for _ in nv.range(4):
                    stage = ring.acquire()
                    tma.load(tiles[stage.index], stage, at=(0, 0), cache=cache)
                    plain_tma.load(plain[stage.index], stage, at=(0, 0))
                    ring.commit(stage)
        with nv.Warpgroup(128):
            total, seen = nv.accumulator((64, 64)), nv.const(0, nv.f32)
            landed.try_wait(0)
            for step in nv.range(4, unroll=1):
                if late and step > 0:
                    ring.release()
                index = ring.wait()
                total.mma(tiles[index], tiles[index])
                nv.wait_wgmma()
                seen += read(SimpleNamespace(tiles=tiles, plain=plain, once=once, index=index))
                if not late:
                    ring.release()
            (total + seen).store(out)

    kernel()


def arrays():
    return np.ones((64, 64), np.float16), np.zeros((64, 64), np.float32)


@pytest.mark.parametrize("read", READS)
def test_a_release_fences_however_threads_read(read):
    assert SHARED_FENCE in ring_with_a_read.compile(*arrays(), read=READS[read]).ptx


@pytest.mark.parametrize("cache", [None, "evict_last"])
@pytest.mark.parametrize("read", OTHER_READS)
def test_a_stage_that_only_wgmma_reads_needs_no_fence_and_no_barrier(read, cache):
    ptx = ring_with_a_read.compile(*arrays(), read=OTHER_READS[read], cache=cache).ptx
    assert "fence.proxy" not in ptx
    assert ptx.count("bar.sync") + ptx.count("barrier.sync") == 1  # after the initialisation


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("release_by", ["warp", "warpgroup"])
def test_threads_may_read_under_either_kind_of_release(device, release_by, late):
    x, out = arrays()
    ring_with_a_read(x, out, read=READS["element"], release_by=release_by, late=late)
    assert (out == 4 * 64 + 4).all()


@nv.jit
def filled_by_threads(out):
    @nv.kernel(grid=1, block=256)
    def kernel():
        t, slot, ring = nv.thread_id.x % 128, nv.shared(128, nv.i32), nv.Pipeline(1, producers=128)
        with nv.Warpgroup(0):
            for lap in nv.range(3):
                stage = ring.acquire()
                slot[t] = t + lap
                ring.commit(stage)
        with nv.Warpgroup(128):
            for lap in nv.range(3):
                ring.wait()
                out[lap, t] = slot[127 - t]
                ring.release()

    kernel()


def test_a_stage_that_threads_fill_needs_a_barrier_but_no_fence(device):
    out = np.zeros((3, 128), np.int32)
    filled_by_threads(out)
    np.testing.assert_array_equal(out, np.add.outer(range(3), range(127, -1, -1)))
    assert "fence.proxy" not in filled_by_threads.compile(out).ptx


@nv.jit
def slow_readers(x, errors, laps, *, blocks, cluster, release_by):
    """Stages alternate between zeros and ones. Nothing uses a load until after the release."""
    tma = nv.TMA.tiled(x, (32, 32), multicast=nv.Peers(cluster))

    @nv.kernel(grid=blocks, block=384, cluster=cluster)
    def kernel():
        tile = tma.shared_tiles()
        ring = nv.Pipeline(1, consumers=2, release_by=release_by, multicast=True)
        with nv.Warpgroup(0):
            if nv.elect():
                for lap in nv.range(laps):
                    stage = ring.acquire()
                    tma.load(tile, stage, at=(lap % 2 * 32, 0))
                    ring.commit(stage)
                ring.drain()
        with nv.Warpgroup(128, count=2):
            row, wrong, held = nv.lane_id(), 0, nv.zeros(32, nv.i32) + 1
            for lap in nv.range(laps, unroll=1):
                ring.wait()
                wrong += nv.where(held.sum()[0] == (lap + 1) % 2 * 32, 0, 1)
                # Against the swizzle, so that the lanes queue at one bank.
                held = nv.vector([tile[row, column ^ row % 8 * 4] for column in range(32)])
                ring.release()
            nv.atomic_add(errors, 0, wrong)

    kernel()


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("release_by", ["warp", "warpgroup"])
def test_a_refill_waits_for_slow_readers(device, release_by, cluster):
    laps, blocks = (3, 2) if device == "sim" else (3000, 132)
    x, errors = np.zeros((64, 32), np.int32), np.zeros(1, np.int32)
    x[32:] = 1
    slow_readers(x, errors, laps, blocks=blocks, cluster=cluster, release_by=release_by)
    assert errors[0] == 0


@nv.jit
def round_trip(written, loaded, errors, laps, *, space=None):
    """Threads write a block's rows of an array, and TMA loads them through another name."""
    tma = nv.TMA((128, 8), loaded)

    @nv.kernel(grid=loaded.shape[0] // 128, block=128)
    def kernel():
        t, top, wrong = nv.thread_id.x, nv.block_id.x * 128, 0
        rows, landed = nv.shared((128, 8), nv.i32), nv.Mbarriers()[0]
        landed.init(1, predicate=t == 0)
        for lap in nv.range(1, laps + 1, unroll=1):
            for column in range(8):
                written[top + t, column] = lap
            nv.fence_proxy(space)
            nv.sync_block()
            if t == 0:
                landed.expect(rows)
                tma.load(rows, landed, at=(top, 0))
            landed.try_wait(lap - 1)
            wrong += nv.where(rows[t, 7] == lap, 0, 1)
        nv.atomic_add(errors, 0, wrong)

    kernel()


def test_the_proxy_fence_covers_global_memory(device):
    laps, blocks = (3, 2) if device == "sim" else (3000, 1056)
    x, errors = np.zeros((128 * blocks, 32), np.int32), np.zeros(1, np.int32)
    round_trip(x, x, errors, laps)
    assert errors[0] == 0
    assert FULL_FENCE in round_trip.compile(x, x, errors, laps).ptx


@pytest.mark.parametrize(("space", "access"), [("shared", "write"), ("global", "read")])
def test_the_checker_reports_a_fence_for_the_wrong_space(space, access):
    x = np.zeros((128, 32), np.int32)
    with pytest.raises(nv.RaceError, match=rf"follows\s+the\s+{access}"):
        round_trip(x, x, np.zeros(1, np.int32), 2, space=space)


@nv.jit
def doubled(x, out, flag, *, before):
    tma = nv.TMA((128,), out)

    @nv.kernel(grid=1, block=128)
    def kernel():
        t, row, mine = nv.thread_id.x, nv.shared(128, nv.i32), nv.local(1, nv.i32)
        before(flag)
        mine[0] = x[t]
        row[t] = 2 * mine[0]
        nv.fence_proxy()
        nv.sync_block()
        if t == 0:
            tma.store(row, at=(0,))
            nv.commit_stores()
            nv.wait_stores()
            flag[0] = 1

    kernel()


@pytest.mark.parametrize(
    ("before", "fence"),
    [
        (lambda flag: flag[0], SHARED_FENCE),
        (lambda flag: nv.zeros(2, nv.i32).store(flag), FULL_FENCE),
        (lambda flag: nv.atomic_add(flag, 0, 1), FULL_FENCE),
        (lambda flag: nv.atomic_load(flag, 0), FULL_FENCE),
    ],
)
def test_the_fence_is_the_cheap_one_unless_a_global_write_can_precede_it(before, fence):
    x, out, flag = (np.zeros(n, np.int32) for n in (128, 128, 2))
    ptx = doubled.compile(x, out, flag, before=before).ptx
    assert ptx.count("fence.proxy") == ptx.count(fence) == 1


def test_a_fence_for_an_unknown_space_is_refused():
    x = np.zeros((128, 32), np.int32)
    with pytest.raises(nv.TraceError, match="not 'local'"):
        round_trip(x, x, np.zeros(1, np.int32), 2, space="local")
