"""What TMA leaves in shared memory and in arrays, byte for byte, on both devices."""

import math

import numpy as np
import pytest

import nvdsl as nv


@nv.jit
def load_box(x, dump, *, box, at, swizzle=0, oob="zero", cache=None):
    tma = nv.TMA(box, x, swizzle=swizzle, oob=oob)

    @nv.kernel(grid=1, block=32, smem=dump.nbytes)
    def kernel():
        landed = nv.Mbarriers()[0]
        leader = nv.thread_id.x == 0
        landed.init(1, predicate=leader)
        buffer = nv.get_dynamic_shared_memory(box, x.dtype)
        landed.expect(buffer, predicate=leader)
        tma.load(buffer, landed, at=at, predicate=leader, cache=cache)
        landed.try_wait()
        for i in nv.range(nv.thread_id.x, dump.size, 32):
            dump[i] = buffer.reshape(-1)[i]

    kernel()


def numbered(shape, dtype=np.int32):
    return (np.arange(math.prod(shape)) + 1).reshape(shape).astype(dtype)


def loaded(x, box, at, **options):
    dump = np.zeros(math.prod(box), x.dtype)
    load_box(x, dump, box=box, at=at, **options)
    return dump.reshape(box)


def cut(x, box, at):
    padded = np.pad(x, 20)
    return padded[tuple(slice(20 + a, 20 + a + n) for a, n in zip(at, box, strict=True))]


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("at", [(0, 1, 0, 1, 4), (-1, 1, 2, -1, -4), (1, 0, 1, 2, 8)])
def test_boxes_of_every_rank_read_zero_beyond_the_edges(device, rank, at):
    x, box = numbered((2, 2, 3, 3, 12)[-rank:]), (2, 1, 2, 2, 8)[-rank:]
    np.testing.assert_array_equal(loaded(x, box, at[-rank:]), cut(x, box, at[-rank:]))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_swizzle_exchanges_pieces_of_16_bytes(device, swizzle, dtype):
    columns = swizzle // np.dtype(dtype).itemsize
    x = numbered((16, columns), dtype)
    pieces = x.view(np.uint8).reshape(-1, 16)
    place = np.arange(len(pieces))
    expected = pieces[place ^ (place // 8 % (swizzle // 16))]
    found = loaded(x, x.shape, (0, 0), swizzle=swizzle)
    np.testing.assert_array_equal(found.view(np.uint8).reshape(-1, 16), expected)


def test_a_box_taller_than_its_array_signals_all_its_bytes(device):
    x = numbered((8, 4))
    np.testing.assert_array_equal(loaded(x, (16, 4), (0, 0)), cut(x, (16, 4), (0, 0)))


def test_nan_can_fill_the_edges(device):
    found = loaded(numbered((2, 4), np.float32), (3, 4), (0, 0), oob="nan")
    assert np.isnan(found[2]).all()
    np.testing.assert_array_equal(found[:2], numbered((2, 4)))


@pytest.mark.parametrize("cache", ["evict_first", "evict_last"])
def test_a_cache_hint_changes_no_value(device, cache):
    x = numbered((4, 8))
    np.testing.assert_array_equal(loaded(x, (4, 8), (0, 0), cache=cache), x)


def test_a_slice_with_an_aligned_stride_is_read_in_place(device):
    x = numbered((16, 104), np.float16)[3:, 8:100]
    np.testing.assert_array_equal(loaded(x, (4, 16), (10, 80)), cut(x, (4, 16), (10, 80)))


@nv.jit
def through_a_tile(x, y, *, shape, cache=None):
    """Threads add one to each element in place, so they must agree with TMA on the layout."""
    x_tma, y_tma = nv.TMA.tiled(x, shape), nv.TMA.tiled(y, shape)

    @nv.kernel(grid=1, block=128)
    def kernel():
        ring = nv.Pipeline(1)
        nv.Mbarriers(3), nv.shared(136, nv.u8)  # these must not shift the tile off its boundary
        tile = x_tma.shared_tiles()
        if nv.elect():
            stage = ring.acquire()
            x_tma.load(tile, stage, at=(0, 0))
            ring.commit(stage)
        ring.wait()
        for i in nv.range(nv.thread_id.x, shape[0] * shape[1], 128):
            row, column = divmod(i, shape[1])
            tile[row, column] += 100 * row + column
        nv.fence_proxy()
        nv.sync_block()
        if nv.elect():
            y_tma.store(tile, at=(0, 0), cache=cache)
            nv.commit_stores()
            nv.wait_stores()

    kernel()


@pytest.mark.parametrize("columns", [12, 24, 48, 64])
@pytest.mark.parametrize("transposed", [False, True])
def test_threads_index_a_tile_as_tma_stores_it(device, columns, transposed):
    x, whole = numbered((13, columns - 4)), np.full((20, 80), -1, np.int32)
    y, shape = whole[2:15, 4:columns], (16, columns)
    if transposed:
        x, y, shape = x.T, y.T, shape[::-1]
    through_a_tile(x, y, shape=shape, cache="evict_first" if transposed else None)
    rows, across = np.indices(x.shape)
    np.testing.assert_array_equal(y, x + 100 * rows + across)
    assert (whole == -1).sum() == whole.size - y.size


@nv.jit
def multicast(x, seen, *, peers):
    tma = nv.TMA.tiled(x, (32, 32), multicast=peers)

    @nv.kernel(grid=4, block=128, cluster=4)
    def kernel():
        tile, ring = tma.shared_tiles(), nv.Pipeline(1, multicast=True, release_by="warp")
        group = nv.cluster_rank() - peers.index * peers.stride
        if nv.elect():
            stage = ring.acquire()
            tma.load(tile, stage, at=(32 * group, 0))
            ring.commit(stage)
        ring.wait()
        for i in nv.range(nv.thread_id.x, 32 * 32, 128):
            seen[nv.block_id.x, i // 32, i % 32] = tile[i // 32, i % 32]
        nv.sync_cluster()

    kernel()


@pytest.mark.parametrize(
    "peers, groups",
    [(nv.Peers(4), [0, 0, 0, 0]), (nv.Peers(2), [0, 0, 2, 2]), (nv.Peers(2, 2), [0, 1, 0, 1])],
)
def test_peers_each_load_a_share_for_all(device, peers, groups):
    x, seen = numbered((128, 32)), np.zeros((4, 32, 32), np.int32)
    multicast(x, seen, peers=peers)
    np.testing.assert_array_equal(seen, x.reshape(4, 32, 32)[groups])
