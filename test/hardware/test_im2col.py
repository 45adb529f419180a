"""TMA's im2col mode: what it leaves in shared memory, on both devices, and what is refused."""

import itertools

import numpy as np
import pytest

import nvdsl as nv

PLACES = 24


@nv.jit(dynamic=True)
def gather(x, out, window, stride, padding, dilation, *, channels):
    """`out[tile, tap]` is one load. Threads read it back, so no other copy can undo a fault."""
    geometry = {"window": window, "stride": stride, "padding": padding, "dilation": dilation}
    tma = nv.Im2col(x, (PLACES, channels), **geometry)

    @nv.kernel(grid=out.shape[:2], block=channels)
    def kernel():
        tile, landed = tma.shared_tiles(), nv.Mbarriers()[0]
        if nv.thread_id.x == 0:
            landed.init(1)
        if nv.thread_id.x == 0:
            rest, tap = nv.block_id.y, ()
            for extent in window[::-1]:
                rest, index = divmod(rest, extent)
                tap = (index, *tap)
            tma.load(tile, landed, at=(nv.block_id.x * PLACES, 0), tap=tap)
            landed.arrive(tile.nbytes)
        landed.try_wait(False)
        for row in nv.range(PLACES):
            out[nv.block_id.x, nv.block_id.y, row, nv.thread_id.x] = tile[row, nv.thread_id.x]

    kernel()


def patches(x, window, stride, padding, dilation):
    """`[taps, places, channels]`, by slicing the padded images."""
    margin = max(max(*sides, 0) for sides in padding)
    padded = np.pad(x, [(0, 0), *[(margin, margin)] * len(window), (0, 0)])
    found = []
    for tap in itertools.product(*map(range, window)):
        cuts = [
            slice(margin - before + t * d, margin + n + after - (size - 1 - t) * d, s)
            for n, t, size, s, (before, after), d in zip(
                x.shape[1:-1], tap, window, stride, padding, dilation, strict=True
            )
        ]
        found.append(padded[(slice(None), *cuts)].reshape(-1, x.shape[-1]))
    return np.stack(found)


def numbered(shape, dtype=np.int16):
    return (np.arange(np.prod(shape)) % 32_749 + 1).astype(dtype).reshape(shape)


NONE = ((0, 0), (0, 0))
GEOMETRIES = {
    "rows and images": ((3, 3, 5, 64), 64, (1, 1), (1, 1), NONE, (1, 1)),
    "padding": ((2, 4, 5, 64), 64, (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)),
    "strides": ((3, 7, 9, 64), 64, (2, 3), (2, 3), ((1, 0), (2, 1)), (1, 1)),
    "dilation": ((2, 8, 9, 64), 64, (3, 2), (1, 2), ((2, 2), (0, 3)), (2, 5)),
    "cropping": ((2, 8, 9, 64), 64, (2, 2), (1, 1), ((-2, 1), (-1, -3)), (1, 1)),
    "only padding": ((2, 2, 3, 64), 64, (1, 1), (1, 1), ((-3, 5), (6, -4)), (1, 1)),
    "one pixel": ((30, 1, 1, 64), 64, (1, 2), (8, 8), ((0, 0), (1, 0)), (1, 1)),
    "the limits": ((1, 3, 4, 8), 64, (2, 2), (8, 8), ((128, 127), (0, 127)), (255, 128)),
    "missing channels": ((2, 4, 5, 24), 64, (2, 2), (1, 1), NONE, (1, 1)),
    "over 128 KiB": ((2, 24, 24, 64), 64, (1, 2), (5, 3), ((1, 1), (1, 1)), (1, 1)),
    "two panels": ((2, 4, 5, 128), 128, (2, 2), (1, 1), ((1, 0), (0, 1)), (1, 1)),
    "64-byte swizzle": ((2, 4, 5, 32), 32, (2, 2), (1, 1), ((1, 0), (0, 1)), (1, 1)),
    "32-byte swizzle": ((2, 4, 5, 16), 16, (2, 2), (1, 1), ((1, 0), (0, 1)), (1, 1)),
    "no swizzle": ((2, 4, 5, 24), 24, (2, 2), (1, 1), ((1, 0), (0, 1)), (1, 1)),
    "one axis": ((3, 21, 16), 16, (3,), (2,), ((200, 1),), (4,)),
    "three axes": ((2, 3, 4, 5, 16), 16, (2, 1, 2), (1, 2, 3), ((1, 0), (0, 1), (2, 2)), (1, 1, 2)),
}


def check_gather(x, channels, *geometry):
    matrices = patches(x, *geometry)
    taps, places, present = matrices.shape
    tiles = nv.cdiv(places, PLACES) + 1  # the last lies wholly past the end
    expected = np.zeros((taps, tiles * PLACES, channels), x.dtype)
    expected[:, :places, :present] = matrices
    out = np.full((tiles, taps, PLACES, channels), -1, x.dtype)
    gather(x, out, *geometry, channels=channels)
    np.testing.assert_array_equal(out.swapaxes(0, 1).reshape(expected.shape), expected)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_load_leaves_the_pixels_under_a_tap(device, name):
    shape, channels, *geometry = GEOMETRIES[name]
    check_gather(numbered(shape), channels, *geometry)


def test_a_load_reads_a_view_with_ragged_channels(device):
    x = numbered((6, 9, 3, 16)).transpose(2, 1, 0, 3)[:, ::2, 1:, 8:11]
    check_gather(x, 64, (2, 2), (1, 1), ((1, 0), (0, 1)), (1, 1))


def test_a_load_reads_pixels_that_overlap(device):
    x = np.lib.stride_tricks.sliding_window_view(numbered((2, 3, 64)), 28, axis=2)[:, :, ::8]
    check_gather(x, 32, (2, 1), (1, 1), ((1, 0), (0, 0)), (1, 1))


@nv.jit
def scatter(rows, y, *, window=1):
    source, target = nv.TMA.tiled(rows, (PLACES, 64)), nv.Im2col(y, (PLACES, 64), window=window)

    @nv.kernel(grid=rows.shape[0] // PLACES, block=1)
    def kernel():
        tile, landed, at = source.shared_tiles(), nv.Mbarriers()[0], (nv.block_id.x * PLACES, 0)
        landed.init(1)
        source.load(tile, landed, at=at)
        landed.arrive(tile.nbytes)
        landed.try_wait(False)
        target.store(tile, at=at)
        nv.commit_stores()
        nv.wait_stores()

    kernel()


def test_a_store_fills_a_view_and_nothing_else(device):
    rows, whole = numbered((4 * PLACES, 64)), np.zeros((5, 7, 11, 64), np.int16)
    expected, view = whole.copy(), np.s_[:3, 1::2, 2::2, 8:48]
    expected[view] = rows[:45, :40].reshape(3, 3, 5, 40)
    scatter(rows, whole[view])
    np.testing.assert_array_equal(whole, expected)


def test_a_store_with_a_window_is_refused():
    with pytest.raises(nv.LimitError, match="no window, padding or multicast"):
        scatter(numbered((PLACES, 64)), numbered((1, 4, 4, 64)), window=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": (1, 9)}, "axis 2, the stride is 9; it must be 1 to 8"),
        ({"stride": (0, 1)}, "axis 1, the stride is 0"),
        ({"padding": ((129, 0), (0, 0))}, "leading padding is 129; it must be -127 to 128"),
        ({"padding": ((0, 0), (0, 129))}, "trailing padding.* is 128; it must be -128 to 127"),
        ({"dilation": (256, 1)}, "dilated window.* is 256; it must be 0 to 255"),
        ({"window": (5, 2)}, "axis 1, the window does not fit"),
    ],
)
def test_run_time_geometry_is_checked_before_the_launch(change, message):
    geometry = {"window": (2, 2), "stride": (1, 1), "padding": NONE, "dilation": (1, 1)} | change
    out = np.zeros((1, 1, PLACES, 64), np.int16)
    with pytest.raises(nv.LimitError, match=message) as caught:
        gather(numbered((2, 4, 5, 64)), out, *geometry.values(), channels=64)
    assert "test_im2col.py" in str(caught.value)
    assert not out.any()


@nv.jit
def one_load(x, row, *, shape=(8, 64), tap=0, tile_shape=(8, 64)):
    tma = nv.Im2col(x, shape, window=2)

    @nv.kernel(grid=1, block=1)
    def kernel():
        tile, landed = nv.shared_tile(tile_shape, x.dtype), nv.Mbarriers()[0]
        landed.init(1)
        tma.load(tile, landed, at=(0, row, 0, 0), tap=tap)
        landed.arrive(tile.nbytes)
        landed.try_wait(False)

    kernel()


@pytest.mark.parametrize(
    ("shape", "row", "options", "error", "message"),
    [
        ((4, 64), 0, {}, nv.LimitError, "the rank must be 3 to 5"),
        ((1, 4, 4, 3), 0, {}, nv.LimitError, "24-byte stride"),
        ((1, 4, 4, 64), 0, {"shape": (1032, 64)}, nv.LimitError, "1032 places; it takes 1 to 1024"),
        ((1, 4, 4, 64), 0, {"tap": (0, 2)}, nv.TraceError, "outside the window"),
        ((1, 4, 4, 64), 0, {"tile_shape": (16, 64)}, nv.TraceError, "shared_tiles"),
        ((1, 4, 4, 64), 3, {}, nv.MemoryAccessError, "3 is outside the range 0 to 2"),
    ],
)
def test_misuse_is_named(shape, row, options, error, message):
    with pytest.raises(error, match=message):
        one_load(numbered(shape), row, **options)


def test_it_compiles_to_the_im2col_instructions():
    x = numbered((1, 4, 4, 64))
    assert "im2col" in one_load.compile(x, 0).ptx
    assert "IM2COL" in one_load.compile(x, 0).sass
    assert "im2col_no_offs" in scatter.compile(numbered((PLACES, 64)), x).ptx


@nv.jit
def copy_windows(x, out):
    windows = x.as_strided(out.shape, (2, 1))

    @nv.kernel(grid=out.shape[0], block=out.shape[1])
    def kernel():
        out[nv.block_id.x, nv.thread_id.x] = windows[nv.block_id.x, nv.thread_id.x]

    kernel()


def test_as_strided_makes_windows_that_stay_inside_their_array(device):
    x, out = numbered((8,))[1:], np.zeros((3, 3), np.int16)
    copy_windows(x, out)
    assert out.tolist() == [[2, 3, 4], [4, 5, 6], [6, 7, 8]]
    with pytest.raises(nv.MemoryAccessError, match="leaves x"):
        copy_windows(x[:-1], out)
