"""A user's file, which is never run. mypy must report the marked lines, and no other."""

import operator
from typing import assert_type

import numpy as np

import nvdsl as nv
from nvdsl import tile


@nv.jit(dynamic=True)
def scale(x: nv.Array, y: nv.Array, factor: float, *, threads: int = 128) -> None:
    x = x.aligned(16)

    @nv.kernel(grid=nv.cdiv(x.shape[0], threads), block=threads)
    def kernel(first: int) -> None:
        i = first + nv.block_id.x * threads + nv.thread_id.x
        assert_type(i, nv.Number)
        total: nv.Scalar = 0.0
        for k in range(min(x.shape[1], 8)):
            total += x[i, k] * y[k]
        element = x[i, 0]
        element = nv.maximum(-element, 0) * factor
        y[i] += nv.warp_reduce(element, operator.add).astype(nv.f32) + max(element, y[0]) + total
        y[0:4] *= x[y[i], 0:4].load()
        assert_type(x[i, :].load().sum(), nv.Fragment)
        assert_type(nv.where(i < 4, 0.5, 1.5), nv.Number)
        fill(nv.shared((2, 4), nv.f32)[1], i)
        x.lod()  # error
        x[i].astyp(nv.f16)  # error
        x[i, :].T.reshap(4)  # error
        (i + 1).astyp(nv.f16)  # error
        nv.sqrt(i).astyp(nv.f16)  # error
        nv.shuffle_xor(i, 1).astyp(nv.f16)  # error
        nv.atomic_add(y, i, 1).astyp(nv.f16)  # error
        x[1.5]  # error
        i + "1"  # error

    kernel(0)
    kernel()  # error


def fill(row: nv.Array, number: nv.Integer) -> None:
    row[:] = number


@nv.jit
def multiply(a: nv.Array, c: nv.Array) -> None:
    tma = nv.TMA.tiled(a, (64, 64))

    @nv.kernel(grid=1, block=128)
    def kernel() -> None:
        tiles, pipeline = tma.shared_tiles(2), nv.Pipeline(2)
        stage = pipeline.acquire()
        tma.load(tiles[stage.index], stage, at=(0, 0))
        left = tiles[pipeline.wait()]
        assert_type(left, nv.Tile)
        product = nv.accumulator((64, 64))
        product += left @ left.T
        product *= 2
        assert_type(product, nv.Accumulator)
        assert_type(nv.exp(product - product.max()), nv.Fragment)
        assert_type(nv.thread_id.x * product, nv.Fragment)
        assert_type(nv.where(product > 0, product, 0)[:, :8], nv.Fragment)
        product.store(c)
        product.stor(c)  # error
        product.sum().stor(c)  # error
        product.update_smem(c)  # error
        left.transpose()  # error
        stage.indx  # noqa: B018  # error
        pipeline.wait().astyp(nv.i64)  # error
        nv.Mbarriers(2)[0].wait()  # error
        product.mma(a, left)  # error
        tma.load(left, 0, at=(0, 0))  # error
        nv.shared((4, 4), 32)  # error

    kernel()


def tiled(a: nv.Array) -> None:
    buffer = tile.shared((64, 64), nv.f16)
    tile.copy(buffer, a[0:64, 0:64])
    assert_type(tile.gemm(buffer, buffer, tile.fragment((64, 64))) * 2, tile.Tensor)
    assert_type(tile.load(buffer).T[::2].astype(nv.f32).sum(0), tile.Tensor)
    tile.load(buffer).T.cumsun()  # error
    buffer.transpos()  # error
    tile.copy("buffer", a)  # error
    tile.copy(buffer, 1)  # error
    tile.gemm(None, buffer)  # error
    tile.gemm(buffer, "buffer")  # error


matrix = np.zeros((64, 64), np.float32)
scale(matrix, matrix[0], 2.0, threads=64)
scale.compile(matrix, matrix[0], 2.0).ptx.splitlines()
nv.kernels.gemm(matrix, matrix).argmax()
scale(matrix, matrix)  # error
scale(matrix, 1, 2.0)  # error
scale(matrix, matrix, "2")  # error
scale(matrix, matrix, 2.0, 64)  # error
scale(matrix, matrix, 2.0, thread=64)  # error
scale.compile(matrix, matrix, 2.0).ptz  # noqa: B018  # error
nv.kernels.gemm(matrix, 2)  # error
nv.kernels.gemm(matrix, matrix).argmaks()  # error
nv.kernels.matmul_(matrix, matrix)  # error
nv.thread_idx  # noqa: B018  # error
