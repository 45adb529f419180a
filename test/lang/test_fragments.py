"""Reductions, broadcasts, masks and slices of a warpgroup's fragments, against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nvdsl as nv

ROWS, COLUMNS = np.ogrid[:64, :48]


@nv.jit
def transform(x, out, *, function):
    @nv.kernel(grid=1, block=128)
    def kernel():
        function(nv.Fragment.load(nv.Layout.accumulator(*x.shape), x)).store(out)

    kernel()


def check(function, x, expected):
    out = np.full(expected.shape, 99, expected.dtype)
    transform(x, out, function=function)
    np.testing.assert_array_equal(out.astype(np.float64), expected.astype(np.float64))


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-50, 50, shape).astype(dtype)


@pytest.mark.parametrize("shape", [(64, 8), (128, 24), (64, 176)])
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_rows_reduce(device, name, shape):
    x = integers(*shape)
    check(lambda tile: getattr(tile, name)(), x, getattr(x, name)(-1, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_reaches_the_extremes_of_its_own_row(device, dtype):
    x = integers(64, 16, dtype=dtype)
    x[3, 0] = x[12, 15] = np.nan
    check(lambda tile: tile.max() - tile.min(), x, x.max(1)[:, None] - x.min(1)[:, None])


def test_any_associative_function_reduces(device):
    x = integers(64, 40, dtype=np.int32)
    expected = np.bitwise_xor.reduce(x, 1, keepdims=True)
    check(lambda tile: tile.reduce(lambda a, b: a ^ b), x, expected)


def test_a_reduction_broadcasts_over_a_tile_of_another_width(device):
    x = integers(128, 48)
    check(lambda tile: tile - tile[:, 8:24].max(), x, x - x[:, 8:24].max(1, keepdims=True))


def test_arrays_broadcast_along_rows_and_columns(device):
    @nv.jit
    def affine(x, scale, bias, out):
        @nv.kernel(grid=1, block=128)
        def kernel():
            tile = nv.Fragment.load(nv.Layout.accumulator(*x.shape), x)
            (tile * scale[:, None] + bias).store(out)

        kernel()

    x, scale, bias = integers(64, 48), integers(64), integers(48)
    out = np.zeros_like(x)
    affine(x, scale, bias, out)
    np.testing.assert_array_equal(out, x * scale[:, None] + bias)


def test_indices_make_a_mask(device):
    x = integers(64, 48)
    expected = np.where(COLUMNS + 5 <= ROWS, x, -np.inf)
    check(lambda t: nv.where(t.indices(1) + 5 <= t.indices(0), t, -np.inf), x, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: nv.where(t.indices(1) <= t.indices(0), t, 0),
        lambda t: t.indices(0) - t.indices(1),
        lambda t: t.indices(1) - t.indices(0) + t,
    ],
)
def test_rows_and_columns_combine_to_the_layout_that_wgmma_takes(function):
    layouts = []

    def record(tile):
        layouts.append(function(tile).layout)
        return tile

    transform.compile(integers(128, 48), integers(128, 48), function=record)
    assert layouts == [nv.Layout.accumulator(128, 48)]


def test_slices_move_no_data_between_threads(device):
    x = integers(128, 48)
    check(lambda t: t[64:, 8:24] - t[:64, -16:], x, x[64:, 8:24] - x[:64, -16:])


def test_a_transpose_reduces_along_its_first_axis(device):
    x = integers(64, 16)
    check(lambda tile: tile.T - tile.T.min(0), x, x.T - x.T.min(0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tile: tile.sum(0), "spread over several warps"),
        (lambda tile: tile.sum(2), "has no axis 2"),
        (lambda tile: tile[:, 4:12], "only multiples of 8"),
        (lambda tile: tile[:32], "only multiples of 64"),
        (lambda tile: tile + tile[:, :8], "do not combine"),
        (lambda tile: tile if tile > 0 else -tile, "use nv.where"),
    ],
)
def test_what_registers_cannot_do_is_refused(function, message):
    x = integers(64, 16)
    with pytest.raises(nv.TraceError, match=message):
        transform(x, x.copy(), function=function)


def test_a_maximum_takes_one_instruction_for_each_value():
    x = integers(64, 32)
    compiled = transform.compile(x, x[:, :1].copy(), function=lambda tile: tile.max())
    assert compiled.ptx.count("max.NaN.f32") == 2 * (7 + 2)


@nv.jit
def chain(a, b, out, *, consumers):
    """Each consumer multiplies its rows of `a` by every matrix of `b`, in turn with the others."""
    a_tma, b_tma = nv.TMA.tiled(a, a.shape), nv.TMA.tiled(b, b.shape[1:])

    @nv.kernel(grid=1, block=128 * (consumers + 1))
    def kernel():
        a_tile, b_tiles = a_tma.shared_tiles(), b_tma.shared_tiles(2)
        once, ring = nv.Pipeline(1, consumers=consumers), nv.Pipeline(2, consumers=consumers)
        turns = nv.NamedBarrier(256, consumers)

        with nv.Warpgroup(0, register_size=32):
            if nv.elect():
                stage = once.acquire()
                a_tma.load(a_tile, stage, at=(0, 0))
                once.commit(stage)
                for i in nv.range(b.shape[0]):
                    stage = ring.acquire()
                    b_tma.load(b_tiles[stage.index], stage, at=(i, 0, 0))
                    ring.commit(stage)

        with nv.Warpgroup(128, register_size=160, count=consumers) as consumer:
            me = consumer.index
            if me == consumers - 1:
                turns[0].arrive()
            once.wait()
            rows = nv.Fragment.load(nv.Layout.accumulator(64, 16), a_tile[64 * me : 64 * me + 64])
            for _ in nv.range(b.shape[0]):
                index = ring.wait()
                turns[me].sync()
                product = nv.matmul_async(rows, b_tiles[index])
                turns[(me + 1) % consumers].arrive()
                rows = product.wait().astype(a.dtype)
                ring.release()
            rows.store(out, at=(64 * me, 0))
            if me == 0:
                turns[0].sync()

    kernel()


@pytest.mark.parametrize("consumers", [2, 3])
def test_consumers_take_turns_and_multiply_from_registers(device, consumers):
    rng = np.random.default_rng(1)
    a = integers(64 * consumers, 16, dtype=np.float16)
    b = np.stack([rng.permutation(np.diag(rng.choice([-2, 1], 16))) for _ in range(5)])
    out = np.zeros_like(a)
    chain(a, b.astype(np.float16), out, consumers=consumers)
    np.testing.assert_array_equal(out, np.linalg.multi_dot([a, *b]))
