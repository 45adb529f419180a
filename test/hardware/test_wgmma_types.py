"""wgmma in every input type, with A in shared memory and in registers."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16 as bf16
from ml_dtypes import float8_e4m3fn as e4m3
from ml_dtypes import float8_e5m2 as e5m2

import nvdsl as nv

PAIRS = [
    *itertools.product([e4m3, e5m2], repeat=2),
    *itertools.product([np.int8, np.uint8], repeat=2),
    *((dtype, dtype) for dtype in (np.float16, bf16, np.float32)),
]
each_pair = pytest.mark.parametrize(("a_type", "b_type"), PAIRS)
each_source = pytest.mark.parametrize("from_registers", [False, True])


@nv.jit
def multiply(a, b, c, *, from_registers=False):
    a_tma, b_tma = nv.TMA.tiled(a, a.shape), nv.TMA.tiled(b, b.shape)

    @nv.kernel(grid=1, block=128)
    def kernel():
        left, right, loaded = a_tma.shared_tiles(), b_tma.shared_tiles(), nv.Mbarriers()[0]
        if nv.thread_id.x == 0:
            loaded.init(1)
        if nv.thread_id.x == 0:
            loaded.expect(left, right)
            a_tma.load(left, loaded, at=(0, 0))
            b_tma.load(right, loaded, at=(0, 0))
        loaded.try_wait()
        if from_registers:
            left = nv.Fragment.load(nv.Layout.wgmma_operand(*a.shape, a.dtype.itemsize), left)
        nv.matmul_async(left, right).store(c)

    kernel()


def product_of(a, b, **options):
    c = np.zeros((len(a), b.shape[1]), np.int32 if a.dtype.kind in "iu" else np.float32)
    multiply(a, b, c, **options)
    return c


def matrix(shape, dtype, seed):
    """Any integers of the type, or floats whose sums fit the few bits that FP8's sums keep."""
    limits = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else None
    low, high = (limits.min, limits.max) if limits else (-4, 4)
    return np.random.default_rng(seed).integers(low, high, shape, endpoint=True).astype(dtype)


def check(a_type, b_type, rows, columns, depth_bytes, from_registers):
    depth = depth_bytes // np.dtype(a_type).itemsize
    a, b = matrix((rows, depth), a_type, 0), matrix((columns, depth), b_type, 1).T
    expected = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_array_equal(product_of(a, b, from_registers=from_registers), expected)


@each_pair
@each_source
def test_products_are_exact(device, a_type, b_type, from_registers):
    check(a_type, b_type, 128, 48, 256, from_registers)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [e4m3, np.int8, bf16, np.float32])
@pytest.mark.parametrize(("columns", "depth_bytes"), [(8, 32), (24, 64), (112, 96), (256, 128)])
@each_source
def test_each_width_and_swizzle(device, dtype, columns, depth_bytes, from_registers):
    check(dtype, dtype, 64, columns, depth_bytes, from_registers)


@pytest.mark.parametrize("dtype", [e4m3, e5m2])
@each_source
def test_every_finite_fp8_value_is_read_as_itself(device, dtype, from_registers):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    a = np.resize(values[np.isfinite(values.astype(np.float32))], (64, 32))
    result = product_of(a, np.eye(32).astype(dtype).T, from_registers=from_registers)
    np.testing.assert_array_equal(result, a.astype(np.float32))


@each_source
def test_tf32_drops_the_last_13_bits(device, from_registers):
    a = np.random.default_rng(0).standard_normal((64, 8), np.float32)
    result = product_of(a, np.eye(8, dtype=np.float32).T, from_registers=from_registers)
    np.testing.assert_array_equal(result, (a.view(np.uint32) >> 13 << 13).view(np.float32))


@pytest.mark.parametrize(
    ("a_type", "b_type", "b_order", "columns", "message"),
    [
        (e4m3, np.int8, "F", 32, "cannot add e4m3 @ i8"),
        (np.float16, bf16, "F", 32, "cannot add f16 @ bf16"),
        (e4m3, e4m3, "C", 32, "transposes only 16-bit types"),
        (np.float32, np.float32, "C", 32, "transposes only 16-bit types"),
        (np.int8, np.int8, "F", 40, "N = 40"),
    ],
)
def test_what_wgmma_cannot_do_is_refused(a_type, b_type, b_order, columns, message):
    with pytest.raises(nv.LimitError, match=message):
        product_of(np.zeros((64, 32), a_type), np.zeros((32, columns), b_type, order=b_order))


@pytest.mark.parametrize(("a_type", "b_type"), [(e5m2, e4m3), (np.uint8, np.int8), ("f4", "f4")])
@each_source
def test_ptxas_takes_each_kind(a_type, b_type, from_registers):
    a, b = np.zeros((64, 32), a_type), np.zeros((16, 32), b_type).T
    c = np.zeros((64, 16), np.float32)
    compiled = multiply.compile(a, b, c, from_registers=from_registers)
    assert compiled.cubin
    assert "C75" not in compiled.log
