"""Scripts may use nvgpu's warp-level ops directly, lane maps and all."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from mlir import ir
from mlir.dialects import arith, nvgpu, scf, vector

import nvdsl as nv


def kind(rows, columns, dtype):
    return ir.VectorType.get([rows, columns], ir.Type.parse(dtype.mlir))


def indices(*numbers):
    return [nv.const(x) if isinstance(x, int) else x.astype(ir.IndexType.get()) for x in numbers]


def staged(array, lane, *, elements=None):
    """The first 32 pieces of 16 bytes, by cp.async."""
    shared, count = nv.shared(array.shape, array.dtype), 16 // array.dtype.itemsize
    row, column = divmod(lane * count % array.size, array.shape[1])
    at = indices(row, column)
    read = None if elements is None else nv.const(elements)
    token = nvgpu.device_async_copy(shared, at, array, at, count, src_elements=read, bypass_l1=True)
    nvgpu.device_async_wait(nvgpu.device_async_create_group([token]))
    nv.sync_warp()
    return shared


def store(result, c, lane):
    for i in range(2):
        pair = vector.extract(result, [], [i])
        c[lane // 4 + 8 * i, lane % 4 * 2] = vector.extract(pair, [], [0])
        c[lane // 4 + 8 * i, lane % 4 * 2 + 1] = vector.extract(result, [], [i, 1])


@nv.jit
def three_products(a, b, c, *, transposed=False, elements=None):
    """`b` is [N, K], or [K, N] if transposed."""
    packed = 4 // a.dtype.itemsize

    @nv.kernel(grid=1, block=32)
    def kernel():
        lane = nv.thread_id.x
        left, right = staged(a, lane, elements=elements), staged(b, lane)
        at = indices(lane % 16, lane // 16 * 4 * packed)
        x = nvgpu.ldmatrix(kind(4, packed, a.dtype), left, at, False, 4)
        at = indices(lane % 16, 0) if transposed else indices(lane % 8, lane // 8 % 2 * 4 * packed)
        y = nvgpu.ldmatrix(kind(2, packed, a.dtype), right, at, transposed, 2)
        sums = kind(2, 2, c.dtype)
        start = arith.constant(
            sums, ir.Attribute.parse(f"dense<[{START[c.dtype.is_float]}]> : {sums}")
        )
        start = vector.insert(nv.const(7, sums.element_type), start, [], [1, 0])
        loop = scf.ForOp(*indices(0, 3, 1), [start])
        with ir.InsertionPoint(loop.body):
            shape, tf32 = [16, 8, 8 * packed], a.dtype is nv.f32
            scf.yield_(
                [nvgpu.mma_sync(sums, x, y, loop.inner_iter_args[0], shape, tf32_enabled=tf32)]
            )
        store(loop.result, c, lane)

    kernel()


START = {True: "[1.0, 2.0], [3.0, 4.0]", False: "[1, 2], [3, 4]"}
BIAS = np.tile([[1, 2], [7, 4]], 4).repeat(8, axis=0)


@pytest.mark.parametrize(
    "dtype, total, transposed",
    [
        (np.float16, np.float32, False),
        (np.float16, np.float16, True),
        (bfloat16, np.float32, True),
        (np.float32, np.float32, False),
        (np.int8, np.int32, False),
    ],
)
def test_copy_load_and_multiply(device, dtype, total, transposed):
    rng, depth = np.random.default_rng(0), 32 // np.dtype(dtype).itemsize
    a, b = rng.integers(-3, 4, (16, depth)), rng.integers(-3, 4, (depth, 8))
    c = np.zeros((16, 8), total)
    given = a.astype(dtype), (b if transposed else b.T).astype(dtype, order="C"), c
    three_products(*given, transposed=transposed)
    np.testing.assert_array_equal(c, 3 * a @ b + BIAS)


def test_the_ops_become_their_instructions():
    a, b, c = np.ones((16, 16), bfloat16), np.ones((8, 16), bfloat16), np.zeros((16, 8), "f4")
    compiled = three_products.compile(a, b, c)
    assert "nvgpu.mma.sync" in compiled.mlir and "nvgpu." not in compiled.lowered
    assert all(word in compiled.ptx for word in ("cp.async.cg", "ldmatrix", "mma.sync"))


def test_zero_fill(device):
    a, b, c = np.ones((16, 16), np.float16), np.ones((8, 16), np.float16), np.zeros((16, 8), "f4")
    three_products(a, b, c, elements=3)
    np.testing.assert_array_equal(c, 3 * 6 + BIAS)


@nv.jit
def sparse_product(values, metadata, b, c, *, after=None):
    @nv.kernel(grid=1, block=32)
    def kernel():
        lane, mma = nv.thread_id.x, nv.MMA("m16n8k16", nv.f16, sparse=True)
        x, y = (
            vector.shape_cast(kind(2, 2, nv.f16), mma.load(role, array).values)
            for role, array in (("a", values), ("b", b))
        )
        # Selector 1 makes the second lane of each four the only one that counts.
        word = nv.where(lane % 4 == 1, mma.load("metadata", metadata), 0).values
        zeros = vector.broadcast(kind(2, 2, nv.f32), nv.const(0.0, ir.F32Type.get()))
        product = nvgpu.mma_sp_sync(zeros.type, x, y, zeros, word, [16, 8, 16], sparsity_selector=1)
        store(after(product) if after else arith.addf(product, product), c, lane)

    kernel()


def test_sparse(device):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1, 9, (16, n)).astype(np.float16) for n in (16, 8))
    a *= (rng.random((16, 4, 4)).argsort() < 2).reshape(16, 16)
    given = *nv.pack_sparse(a), b, np.zeros((16, 8), np.float32)
    sparse_product(*given)
    np.testing.assert_array_equal(given[-1], 2 * a @ b)
    assert "mma.sp.sync.aligned.m16n8k16" in sparse_product.compile(*given).ptx
    with pytest.raises(nv.CompileError, match="vector.transpose of a 2-D vector"):
        sparse_product.compile(*given, after=lambda x: vector.transpose(x.type, x, [1, 0]))
