"""Copies, fills and reductions outside pipelined loops."""

import functools
import operator

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import integers, one_block, product


def through_shared(x, out):
    staging = tile.shared((64, 32), nv.f16)
    top = 8 * nv.block_id.x
    tile.copy(x[top : top + 64, top : top + 32], staging)
    tile.copy(staging, out[top : top + 64, top : top + 32])


def aligned(size, dtype=np.float16):
    """Whole numbers that start on a 16-byte boundary."""
    values = integers(size + 16, dtype)
    return values[-values.ctypes.data % 16 // values.itemsize :][:size]


@pytest.mark.parametrize(
    ("x", "way"),
    [
        (aligned(50 * 24).reshape(50, 24), "TMA"),
        (aligned(40 * 56).reshape(40, 56).T, "TMA"),
        (np.broadcast_to(aligned(24), (50, 24)), "TMA"),
        (aligned(70 * 36).reshape(70, 36), "cp.async"),
        (aligned(70 * 40 + 1)[1:].reshape(70, 40), "cp.async"),
        (aligned(70 * 40).reshape(70, 40)[::-1], "cp.async"),
        (aligned(70 * 40, np.float32).reshape(70, 40), "threads"),
    ],
    ids=["rows", "columns", "broadcast", "odd stride", "odd start", "backwards", "conversion"],
)
def test_copy_picks_its_way_and_pads_with_zeros(device, x, way):
    launch, out = one_block(through_shared), np.full((66, 40), 7, np.float16)
    expected, part = out.copy(), x[:64, :32]
    expected[:64, :32] = 0
    expected[: part.shape[0], : part.shape[1]] = part
    launch(x, out)
    np.testing.assert_array_equal(out, expected)
    assert f"-> staging ({way})" in launch.compile(x, out).tree()


def test_one_function_serves_each_alignment(device):
    launch, memory = one_block(through_shared), aligned(64 * 32 + 16)
    held = pytest.importorskip("cupy").asarray(memory) if device == "cuda" else memory
    out = np.zeros_like(held, shape=(64, 32))
    for shift in (0, 8, 1, 16, 2, 0):
        launch(held[shift : shift + 64 * 32].reshape(64, 32), out)
        assert out.ravel().tolist() == memory[shift : shift + 64 * 32].tolist()


@pytest.mark.parametrize(("left", "way"), [(8, "TMA"), (4, "cp.async")])
def test_a_view_from_the_host_has_its_own_edges_and_alignment(device, left, way):
    @nv.jit
    def launch(x, out):
        tile.kernel(grid=1)(through_shared)(x.reshape(60, 48)[:, left : left + 24], out)

    x, out = aligned(60 * 48), np.ones((64, 32), np.float16)
    launch(x, out)
    part = x.reshape(60, 48)[:, left : left + 24]
    np.testing.assert_array_equal(out, np.pad(part, [(0, 4), (0, 8)]))
    assert f"-> staging ({way})" in launch.compile(x, out).tree()


def test_a_slice_may_start_before_its_array(device):
    def body(x, out):
        staging, top = tile.shared((64, 16), nv.f16), 64 * nv.block_id.x - 3
        tile.copy(x[top : top + 64], staging)
        tile.copy(staging, out[0])
        tile.copy(tile.load(staging) + 1, out[1][top : top + 64])

    x, out = integers((64, 16)), np.zeros((2, 64, 16), np.float16)
    one_block(body)(x, out)
    np.testing.assert_array_equal(out[0], np.pad(x[:61], [(3, 0), (0, 0)]))
    np.testing.assert_array_equal(out[1], np.pad(x[:61] + 1, [(0, 3), (0, 0)]))


def test_slices_of_slices_keep_every_edge(device):
    def body(x, out, top, end):
        staging = tile.shared((64, 16), nv.f32)
        tile.copy(x[1].T[top : top + 64][:, 4:12][:, top - 10 : top + 6], staging)
        tile.copy(staging, out[0])
        tile.copy(tile.load(x[0, top:end, :16], (64, 16), fill=9), out[1])
        tile.fill(out[2, top:end][top : top + 64, :8], 5)

    x, out = integers((2, 30, 40), np.float32), np.ones((3, 64, 16), np.float32)
    expected = np.stack([np.full((64, 16), value, np.float32) for value in (0, 9, 1)])
    expected[0, :32, 2:10] = x[1].T[8:, 4:12]
    expected[1, :12] = x[0, 8:20, :16]
    expected[2, 16:20, :8] = 5
    one_block(body)(x, out, 8, 20)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("specialise", [False, True])
def test_steps_take_effect_in_order(device, specialise):
    def body(x, y, out):
        first, second = tile.shared((128, 128), nv.f16), tile.shared((128, 128), nv.f32)
        tile.fill(first, 1)
        tile.copy(x, first[64:, 32:96])
        tile.copy(first.T, second)
        if nv.thread_id.x == 200:
            second[0, 127] = 9
        for _ in nv.range(2):
            tile.copy(tile.load(second) + tile.load(y.T), y)
            tile.copy(tile.load(y), second.T)
        tile.fill(out[:8], 3)
        tile.copy(second, out)

    x, y = integers((64, 64)), integers((128, 128), np.float32, seed=1)
    first, out, expected = np.ones((128, 128)), np.zeros_like(y), y.copy()
    first[64:, 32:96] = x
    second = first.T
    second[0, 127] = 9
    for _ in range(2):
        expected = second + expected.T
        second = expected.T
    one_block(body, block=256, specialise=specialise)(x, y, out)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(out, second)


def test_a_later_store_overwrites_an_earlier_one(device):
    def body(out):
        for i in nv.range(3):
            tile.copy(tile.fragment((128, 16), fill=i), out[64 * i : 64 * i + 128])

    out = np.full((256, 16), 7, np.float32)
    one_block(body, block=256)(out)
    np.testing.assert_array_equal(out[:, 3], np.repeat([0, 1, 2, 2], 64))


@pytest.mark.parametrize("block", [128, 256])
def test_elementwise_work_and_reductions(device, block):
    def body(x, bias, out, columns, transposed):
        values = tile.load(x) + tile.load(bias)
        tile.copy(values - tile.reduce(values, nv.maximum, 0) + values.sum(), out)
        tile.copy(tile.reduce(values * values.indices(0), operator.add, 0), columns)
        tile.copy(values.T, transposed)

    x, bias = integers((128, 24), np.float32), integers(24, np.float32, seed=1)
    x[77, 5] = 40
    out, columns, transposed = np.zeros_like(x), np.zeros_like(bias), np.zeros((24, 128), "f")
    one_block(body, block=block)(x, bias, out, columns, transposed)
    values = x + bias
    np.testing.assert_array_equal(out, values - values.max(0) + values.sum(1, keepdims=True))
    np.testing.assert_array_equal(columns, np.arange(128) @ values)
    np.testing.assert_array_equal(transposed, values.T)


def test_an_accumulator_keeps_its_value(device):
    def body(a, out):
        a_tile = tile.shared((64, 64), nv.f16)
        tile.copy(a, a_tile)
        once = tile.gemm(a_tile, a_tile)
        tile.copy(tile.gemm(a_tile.T, a_tile, once), out[0])
        tile.copy(tile.gemm(tile.load(a), a_tile.T, once), out[1])

    a, out = integers((64, 64)), np.zeros((2, 64, 64), np.float32)
    one_block(body)(a, out)
    np.testing.assert_array_equal(out, [product(a, a) + product(*x) for x in ((a.T, a), (a, a.T))])


def test_a_dynamic_axis_must_fit_in_its_tile():
    @nv.jit(dynamic=True)
    def double(x):
        tile.kernel(grid=1)(lambda: tile.copy(2 * tile.load(x, (64, 8)), x))()

    x = np.ones((60, 8), np.float32)
    double(x)
    np.testing.assert_array_equal(x, 2)
    with pytest.raises(nv.Error, match="axis 0 of .* is longer than its tile's 64"):
        double(np.ones((65, 8), np.float32))


def then(first, second):
    """Compose two maps x -> a * x + b modulo 251, each packed as 256 * a + b."""
    scale = second // 256
    return first // 256 * scale % 251 * 256 + (first % 256 * scale + second % 256) % 251


@pytest.mark.parametrize(
    ("shape", "block"), [((64, 24), 128), ((128, 1), 128), ((256, 8), 256), ((1, 40), 256)]
)
def test_a_reduction_keeps_its_operands_in_order(device, shape, block):
    def body(x, of_columns, of_rows):
        for axis, out in enumerate((of_columns, of_rows)):
            tile.copy(tile.reduce(tile.load(x), then, axis), out)

    scales, offsets = np.random.default_rng(0).integers(1, 251, (2, *shape), np.int32)
    x = 256 * scales + offsets
    of_columns, of_rows = np.zeros_like(x[:1]), np.zeros_like(x[:, :1])
    one_block(body, block=block)(x, of_columns, of_rows)
    np.testing.assert_array_equal(of_columns[0], functools.reduce(then, x))
    np.testing.assert_array_equal(of_rows[:, 0], functools.reduce(then, x.T))


@pytest.mark.parametrize("least", [0, 1])
def test_a_scratch_array_uses_tma_if_it_cannot_be_empty(least, recwarn):
    @nv.jit(dynamic={"x": 0})
    def from_scratch(x):
        zeros = nv.scratch((nv.maximum(x.shape[0], least), 72), nv.f16, zeroed=True)[:, :64]

        @tile.kernel(1)
        def kernel():
            tile.copy(zeros[0:64, 0:64], staging := tile.shared((64, 64), nv.f16))
            tile.copy(staging, x[0:64, 0:64])

        kernel()

    from_scratch(x := np.ones((5, 64), np.float16))
    assert not x.any()
    assert any("may be empty" in str(each.message) for each in recwarn) == (least == 0)
