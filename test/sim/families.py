"""A small call for each kind of kernel that the library and the tile layer make.

On a device of two multiprocessors, each goes round its pipeline and gives a block several tiles.
"""

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import nvdsl as nv
from nvdsl import kernels, tile
from nvdsl.kernels.gallery import attention as gallery_attention
from nvdsl.kernels.gallery import attention_backward as gallery_backward
from nvdsl.kernels.gallery import decode as gallery_decode
from nvdsl.kernels.gallery import gemm as gallery_gemm
from nvdsl.kernels.matmul import api as matmul
from nvdsl.kernels.matmul.config import Config

FAMILIES = {}


def family(call):
    FAMILIES[call.__name__] = call
    return call


def small(*shape, dtype=bfloat16):
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(dtype)


def ones(*shape):
    return np.ones(shape, np.float32)


@family
def gemm():
    return kernels.gemm(small(640, 448), small(448, 256))


@family
def gemm_of_few_rows():
    return _gemm_with(Config(64, 8, consumers=1, split=2, swap=True), 8, 64, 4096)


def _gemm_with(config, m, n, k):
    matmul.run(small(m, k), small(k, n), out := np.zeros((m, n), bfloat16), (), None, config)
    return out


@family
def gemm_by_stream_k():
    return _gemm_with(Config(128, 64, stream_k=True), 384, 64, 1280)


@family
def gemm_by_ping_pong():
    return _gemm_with(Config(64, 128, ping_pong=True), 640, 128, 320)


@family
def gemm_in_f32():
    return kernels.gemm(small(64, 512, dtype=np.float32), small(512, 64, dtype=np.float32))


@family
def scaled_gemm():
    a, b = small(512, 896, dtype=float8_e4m3fn), small(256, 896, dtype=float8_e4m3fn)
    return kernels.scaled_gemm(a, b.T, ones(512), ones(256))


@family
def grouped_gemm():
    ends = np.array([130, 130, 500], np.int32)
    return kernels.grouped_gemm(small(512, 448), small(3, 448, 128), ends)


@family
def block_scaled_gemm():
    a, b = small(256, 1536, dtype=float8_e4m3fn), small(384, 1536, dtype=float8_e4m3fn)
    return kernels.scaled_gemm(a, b.T, small(256, 12, dtype="f4"), small(12, 3, dtype="f4"))


@family
def int4_gemm():
    packed = kernels.pack_int4(small(1024, 768, dtype="i4") + 8, ones(8, 768))
    return kernels.int4_gemm(small(8, 1024), packed)


@family
def grouped_gemm_weight_gradient():
    ends = np.array([70, 70, 500], np.int32)
    return kernels.grouped_gemm_weight_gradient(small(512, 128), small(512, 128), ends)


@family
def to_fp8():
    return kernels.to_fp8(small(128, 256), (128, 128))


@family
def rms_norm_backward():
    return kernels.rms_norm_backward(small(30, 4096), small(30, 4096), ones(4096))[1]


@family
def attention():
    q, k = small(1, 3, 384, 64), small(1, 3, 640, 64)
    return kernels.attention(q, k, k)


@family
def attention_backward():
    q, k = small(1, 1, 512, 64), small(1, 1, 1536, 64)  # no query sees the later keys
    gradients = kernels.attention_backward(q, q, k, k, q, 9 * ones(1, 1, 512), causal=True)
    return np.concatenate(gradients, axis=2)


@family
def attention_of_one_query():
    k = small(1, 1, 2048, 64)
    return kernels.attention(small(1, 4, 1, 64), k, k)


@family
def varlen_attention():
    q, starts = small(300, 1, 64), np.array([0, 20, 300], np.int32)
    return kernels.varlen_attention(q, q, q, starts, starts, causal=True)


@family
def paged_attention():
    pages, table = small(20, 16, 1, 128), np.arange(20, dtype=np.int32)[None]
    return kernels.paged_attention(small(1, 1, 2, 128), pages, pages, table, np.array([300]))


@family
def paged_attention_by_teams():
    pages, table = small(24, 64, 1, 64), np.zeros((2, 1024), np.int32)  # room for long sequences
    table[:, :12] = np.arange(24).reshape(2, 12)
    return kernels.paged_attention(small(2, 1, 2, 64), pages, pages, table, np.int32([760, 70]))


@family
def conv2d():
    return kernels.conv2d(small(2, 20, 20, 64), small(64, 3, 3, 64), padding=1)


@family
def conv2d_of_few_channels():
    return kernels.conv2d(small(1, 80, 80, 3), small(64, 7, 7, 3), stride=2, padding=3)


@family
def cross_entropy():
    return kernels.cross_entropy(small(3, 9000), np.array([0, 17, 8999]))


@family
def softmax():
    return kernels.softmax(small(3, 4096))


@family
def softmax_of_long_rows():
    return kernels.softmax(small(1, 1 << 17))


@family
def rms_norm():
    return kernels.rms_norm(small(3, 4096), ones(4096))


@family
def gemm_layernorm():
    return kernels.gemm_layernorm(small(384, 448), small(448, 512), ones(512), ones(512))


@family
def tile_gemm_with_roles():
    gallery_gemm.gemm(small(512, 320), small(320, 256), out := np.zeros((512, 256), bfloat16))
    return out


@family
def tile_attention():
    q, k = small(1, 1, 192, 64), small(1, 1, 384, 64)
    gallery_attention.attention(q, k, k, out := np.zeros_like(q))
    return out


@family
def tile_attention_backward():
    q, gradients = small(1, 384, 64), np.zeros((3, 1, 384, 64), bfloat16)
    gallery_backward.attention_backward(q, q, q, q, 40 * ones(1, 384), q, gradients)
    return gradients


@family
def tile_decode():
    pages, table = small(40, 16, 1, 64), np.arange(40, dtype=np.int32)[None]
    out = np.zeros((1, 1, 4, 64), bfloat16)
    gallery_decode.decode(small(1, 1, 4, 64), pages, pages, table, np.int32([630]), out)
    return out


@nv.jit
def _plain_gemm(a, b, c):
    @tile.kernel(grid=1)
    def kernel():
        a_tile, b_tile = tile.shared((64, 32), a.dtype), tile.shared((32, 64), b.dtype)
        for m in nv.range(0, len(a), 64):
            total = tile.fragment((64, 64))
            for k in tile.pipelined(0, len(b), 32, num_stages=3):
                tile.copy(a[m : m + 64, k : k + 32], a_tile)
                tile.copy(b[k : k + 32, 0:64], b_tile)
                total = tile.gemm(a_tile, b_tile, total)
            tile.copy(total, c[m : m + 64, 0:64])

    kernel()


@family
def tile_gemm_by_tma():
    _plain_gemm(small(192, 224), small(224, 64), out := np.zeros((192, 64), bfloat16))
    return out


@family
def tile_gemm_by_threads():
    a, b = small(192, 226)[:, :224], small(224, 66)[:, :64]  # strides that TMA cannot take
    _plain_gemm(a, b, out := np.zeros((192, 64), bfloat16))
    return out


@nv.jit
def _moves(x, order, out):
    @tile.kernel(grid=1, specialise=True)
    def kernel():
        rows, total = tile.shared((32, 32), x.dtype), tile.fragment((32, 32))
        for m in tile.pipelined(0, len(order), 32):
            tile.copy(x[tile.load(order[m : m + 32, None]), :], rows)
            total = total.T + tile.load(rows).cumsum(0)
        tile.copy(total - total.max(0), out)

    kernel()


@family
def tile_gather_and_conversions():
    order = np.arange(160, dtype=np.int32)[::-1].copy()
    _moves(small(160, 32), order, out := np.zeros((32, 32), np.float32))
    return out
