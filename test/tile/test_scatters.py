"""Gathers, scatters and reducing copies, at the values where NumPy's meaning is easy to lose."""

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import integers, one_block

ROWS = [0, -1, -20, 19, 20, -21, 3, -4]


@pytest.mark.parametrize("kind", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("part", [slice(None), slice(5, 25)])
def test_a_negative_index_counts_from_the_end(device, kind, part):
    def body(x, rows, taken, put):
        picks = tile.load(rows)
        tile.copy(tile.load(x[part][picks, :], fill=-9), taken)
        put[part][picks[:, 4:], :] = 1

    x = integers((20 if part == slice(None) else 30, 16), np.float32)
    taken, put = np.zeros((8, 16), np.float32), np.zeros_like(x)
    one_block(body)(x, np.array(ROWS, kind), taken, put)
    wanted = [x[part][row] if -20 <= row < 20 else np.full(16, -9) for row in ROWS]
    np.testing.assert_array_equal(taken, wanted)
    written = np.zeros_like(x)
    written[part][[3, -4]] = 1
    np.testing.assert_array_equal(put, written)


def test_a_slice_takes_a_gather(device):
    def body(x, rows, out):
        out[:] = x[tile.load(rows), :]

    x, out = integers((5, 16), np.float32), np.zeros((3, 16), np.float32)
    one_block(body)(x, np.int32([4, 0, 4]), out)
    np.testing.assert_array_equal(out, x[[4, 0, 4]])


def test_a_negative_run_time_index_of_a_fragment_counts_from_the_end(device):
    x, out = integers((8, 16), np.float32), np.zeros(16, np.float32)
    one_block(lambda x, at, out: tile.copy(tile.load(x)[at[0]], out))(x, np.int32([-2]), out)
    np.testing.assert_array_equal(out, x[-2])


@pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize(
    ("dtype", "columns", "reduce", "is_shared"),
    [
        (np.float32, 64, "max", False),
        (np.float16, 64, "max", True),
        (np.float16, 63, "min", False),
        (ml_dtypes.bfloat16, 64, "min", False),
    ],
)
def test_a_nan_wins_a_reducing_copy(device, dtype, columns, reduce, is_shared):
    @nv.jit
    def fold(x, out):
        @tile.kernel(len(x))
        def kernel():
            source = tile.load(x[nv.block_id.x])
            if is_shared:
                tile.copy(source, source := tile.shared(source.shape, x.dtype))
            tile.copy(source, out, reduce=reduce)

        kernel()

    x, out = np.split(integers((5, 16, columns), np.float32).astype(dtype), [4])
    x[0, 1, 2] = x[3, 4, 5] = x[1:3, 6, 7] = out[0, 8, 9] = out[0, 1, 4] = np.nan
    wanted = getattr(np, reduce)(np.concatenate([x, out]).astype(np.float32), axis=0)
    fold(x, out[0])
    np.testing.assert_array_equal(out[0].astype(np.float32), wanted)


@pytest.mark.parametrize(
    "start",
    [lambda b: 3 - b % 5, lambda b: (b - 3) // 3, lambda b: b % -3],
)
def test_a_computed_start_may_lie_before_the_array(device, start):
    @nv.jit
    def windows(x, tops, out):
        @tile.kernel(len(out))
        def kernel():
            tops[nv.block_id.x] = top = start(nv.block_id.x)
            tile.copy(tile.load(x[top : top + 4], fill=-9), out[nv.block_id.x])

        kernel()

    x, tops, out = integers((8, 8), np.float32), np.zeros(5, "i"), np.zeros((5, 4, 8), "f")
    windows(x, tops, out)
    assert tops.min() < 0
    padded = np.pad(x, ((4, 0), (0, 0)), constant_values=-9)
    np.testing.assert_array_equal(out, [padded[top + 4 : top + 8] for top in tops])


def test_blocks_meet_at_a_grid_barrier(device):
    @nv.jit
    def centre(x, out):
        sums = nv.scratch((4, 1), nv.f32)

        @tile.kernel(4, cooperative=True)
        def kernel():
            b = nv.block_id.x
            row = tile.load(x[b])
            tile.copy(row.sum(), sums[b])
            nv.sync_grid()
            tile.copy(row - tile.load(sums).sum(0), out[b])

        kernel()

    x, out = integers((4, 256), np.float32), np.zeros((4, 256), np.float32)
    centre(x, out)
    np.testing.assert_array_equal(out, x - x.sum())


@pytest.mark.parametrize(("step", "meets"), [(128, False), (64, True)])
def test_a_loop_of_stores_needs_a_barrier_only_if_its_tiles_overlap_in_part(device, step, meets):
    def body(a, b, places, out):
        left, right = tile.load(a), tile.load(b)
        for i in nv.range(4):
            m = (places[i] & 1) * step
            tile.copy(tile.gemm(left, right) + i, out[m : m + 128])

    a, b = integers((128, 16), np.float16), integers((16, 32), np.float16)
    out, wanted = np.zeros((2, 256, 32), np.float32)
    run, places = one_block(body, block=256), np.int32([1, 0, 0, 1])
    run(a, b, places, out)
    for i, place in enumerate(places):
        wanted[place * step :][:128] = a.astype("f") @ b.astype("f") + i
    np.testing.assert_array_equal(out, wanted)
    assert ("finish the stores, barrier" in run.compile(a, b, places, out).tree()) == meets


def test_an_index_into_a_large_array_keeps_its_bits_between_threads():
    page = 1 << 16

    def body(pool, table, out):
        pages = tile.load(table)
        starts = [
            (pages * page).T,
            (pages * page)[0, 5],
            (pages * (page // 64)).sum(),
            tile.sort(pages * page)[:, :1],
            (pages * page)[:, tile.arange(1)],
            ((pages >> 9).astype(nv.i8) * 8).max() * (64 * page),
        ]
        for i, start in enumerate(starts):
            out[i] = pool[start + tile.arange(64)[None]]

    pool, out = np.zeros(2**31 + page, np.uint8), np.zeros((6, 64, 64), np.uint8)
    pool[2**31 :] = 77
    one_block(body)(pool, np.full(64, 2**31 // page, np.int32), out)
    assert (out == 77).all()
