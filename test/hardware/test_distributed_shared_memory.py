"""Peers' shared arrays, and the exchange that is built on them."""

import numpy as np
import pytest

import nvdsl as nv

TILE = nv.Layout.accumulator(64, 32)


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-50, 50, shape).astype(dtype)


@nv.jit
def rotate(x, out, *, how, synced=True, waits=True, lingers=True):
    """Block i gets block i + 1's tile."""

    @nv.kernel(grid=3, block=128, cluster=3)
    def kernel():
        rank = nv.cluster_rank()
        tile, landed = nv.shared((64, 32), x.dtype), nv.Mbarriers()
        landed[0].init(1, predicate=nv.thread_rank() == 0)
        mine = nv.Fragment.load(TILE, x[rank])
        before, after = (nv.PeerArray(tile, (rank + step) % 3) for step in (-1, 1))
        if how == "send":
            landed[0].expect(tile, predicate=nv.thread_rank() == 0)
            before.send(mine, landed[0])
            if waits:
                landed[0].try_wait(0)
        else:
            nv.sync_cluster()
            mine.store(before if how == "store" else tile)
            if synced == "by an arrive":
                nv.sync_block()
                signalled = (rank - 1) % 3
                landed[0].arrive(predicate=nv.thread_rank() == 0, peer=signalled)
                landed[0].try_wait(0)
            elif synced:
                nv.sync_cluster()
        nv.Fragment.load(TILE, after if how == "load" else tile).store(out[rank])
        if how == "load" and lingers:
            nv.sync_cluster()

    kernel()


@pytest.mark.parametrize(
    ("how", "dtype"),
    [("load", np.float16), ("store", np.int8), ("store", np.float64), ("send", np.float32)],
)
def test_a_fragment_reaches_a_peer(device, how, dtype):
    x = integers(3, 64, 32, dtype=dtype)
    out = np.zeros_like(x)
    rotate(x, out, how=how)
    np.testing.assert_array_equal(out, np.roll(x, -1, axis=0))


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ({"how": "store", "synced": False}, "cluster barrier"),
        ({"how": "store", "synced": "by an arrive"}, "tile may not be visible"),
        ({"how": "load", "synced": "by an arrive"}, "tile may not be visible"),
        ({"how": "load", "lingers": False}, "may exit"),
        ({"how": "send", "waits": False}, r"landed\[0\]"),
    ],
)
def test_a_missing_wait_is_reported(mistake, report):
    x = integers(3, 64, 32)
    with pytest.raises(nv.RaceError, match=report):
        rotate(x, np.zeros_like(x), **mistake)


def test_elements_and_views_of_a_peer(device):
    @nv.jit
    def swap(out):
        @nv.kernel(grid=2, block=32, cluster=2)
        def kernel():
            rank, lane = nv.cluster_rank(), nv.lane_id()
            table = nv.shared((32, 3), nv.i32)
            other = nv.PeerArray(table, 1 - rank)
            nv.sync_cluster()
            other[:, -1][lane] = 100 * rank + lane
            nv.sync_cluster()
            out[rank, 0, lane], out[rank, 1, lane] = table[lane, 2], other[31 - lane, 2]
            nv.sync_cluster()

        kernel()

    out, lanes = np.zeros((2, 2, 32), np.int32), np.arange(32)
    swap(out)
    np.testing.assert_array_equal(out, [[100 + lanes, 31 - lanes], [lanes, 131 - lanes]])


@nv.jit
def combine(x, out, *, how, slots, peers=None):
    """`x` is [block, turn, 128, 32]. Two warpgroups of three take part, turn after turn."""
    blocks = x.shape[0]

    @nv.kernel(grid=blocks, block=384, cluster=blocks)
    def kernel():
        exchange = nv.ClusterExchange(peers, slots=slots)
        with nv.Warpgroup(128, count=2) as role:
            corner = (64 * role.index, 0)
            for turn in nv.range(x.shape[1]):
                tile = nv.Fragment.load(TILE, x[nv.block_id.x, turn], corner)
                if how == "scatter":
                    result = exchange.reduce_scatter(tile)
                elif how == "maximum":
                    result = exchange.reduce(tile.max(), nv.maximum)
                else:
                    pairs = exchange.gather(tile.sum(), tile.min().astype(nv.i32))
                    result = sum(i * total + least for i, (total, least) in enumerate(pairs))
                result.store(out[nv.block_id.x, turn], corner)

    kernel()


@pytest.mark.parametrize(("blocks", "slots"), [(1, 2), (2, 2), (4, 1)])
def test_reduce_scatter_gives_each_block_its_columns(device, blocks, slots):
    x, out = integers(blocks, 4, 128, 32), np.zeros((blocks, 4, 128, 32 // blocks), np.float32)
    combine(x, out, how="scatter", slots=slots)
    np.testing.assert_array_equal(np.concatenate(out, axis=-1), x.sum(axis=0))


@pytest.mark.parametrize(("blocks", "slots"), [(2, 1), (5, 2)])
def test_gather_keeps_the_order_of_ranks(device, blocks, slots):
    x, out = integers(blocks, 5, 128, 32), np.zeros((blocks, 5, 128, 1), np.float32)
    combine(x, out, how="gather", slots=slots)
    expected = sum(i * part.sum(-1) + part.min(-1) for i, part in enumerate(x))
    np.testing.assert_array_equal(out[..., 0], [expected] * blocks)


def test_a_reduction_stays_among_its_peers(device):
    x, out = integers(4, 3, 128, 32), np.zeros((4, 3, 128, 1), np.float32)
    combine(x, out, how="maximum", slots=2, peers=nv.Peers(2, stride=2))
    np.testing.assert_array_equal(out[..., 0], [x[i % 2 :: 2].max((0, 3)) for i in range(4)])


def test_every_thread_gets_the_clusters_total(device):
    @nv.jit
    def total(x):
        @nv.kernel(grid=3, block=64, cluster=3)
        def kernel():
            at = nv.block_id.x, nv.thread_id.x
            x[at] = nv.ClusterExchange().reduce_all(x[at])

        kernel()

    x = integers(3, 64, dtype=np.int32)
    expected = x.sum()
    total(x)
    np.testing.assert_array_equal(x, np.full((3, 64), expected))


def zeros(dtype=nv.f32):
    return nv.Fragment.full(TILE, 0, dtype)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nv.PeerArray(nv.local(4, nv.f32), 0), "only an nv.shared array"),
        (lambda: nv.PeerArray(nv.shared(4, nv.f32), 3), "no block of rank 3"),
        (lambda: zeros().store(nv.PeerArray(nv.shared(4, nv.f32), 0)), "fragment's shape"),
        (
            lambda: nv.PeerArray(nv.shared((64, 32), nv.f16), 0).send(zeros(), nv.Mbarriers()[0]),
            "32-bit elements",
        ),
        (lambda: nv.ClusterExchange().reduce(zeros(nv.f16)), "f32, i32 or u32"),
        (lambda: nv.ClusterExchange().gather(zeros(), zeros().sum()), "not laid out as"),
        (lambda: nv.ClusterExchange().reduce_scatter(zeros()), "3 blocks can share equally"),
        (lambda: nv.ClusterExchange(nv.Peers(2)), "does not divide"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @nv.jit
    def host():
        @nv.kernel(grid=3, block=128, cluster=3)
        def kernel():
            misuse()

        kernel()

    with pytest.raises(nv.Error, match=message):
        host()
