"""Pipelined loops give what the sequential code means, and the checker stays silent."""

import re

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn

import nvdsl as nv
from nvdsl import tile
from nvdsl.kernels.gallery.attention import attention
from nvdsl.kernels.gallery.gemm import gemm as persistent_gemm

from .kernels import dynamic_gemm, gemm, integers, one_block, product
from .seeded import SEEDED

both_ways = pytest.mark.parametrize("specialise", [False, True], ids=["plain", "specialised"])


def placed(values, order, padding, shift):
    """`values` in a larger array of sevens, by rows or columns, and that array."""
    stored = values if order == "rows" else values.T
    rows, columns = stored.shape
    whole = np.full((rows + 1, -(-(columns + shift) // 16) * 16 + padding), 7, values.dtype)
    view = whole[:rows, shift : shift + columns]
    view[...] = stored
    return view if order == "rows" else view.T, whole


placements = st.tuples(
    st.sampled_from(["rows", "columns"]),
    st.sampled_from([0, 0, 0, 1, 2]),
    st.sampled_from([0, 0, 1]),
)


@st.composite
def problems(draw):
    block = draw(st.sampled_from([128, 256]))
    rows = block // 2 * draw(st.sampled_from([1, 1, 2]))
    shape = rows, draw(st.sampled_from([8, 16, 24, 64])), draw(st.sampled_from([16, 32, 48, 64]))
    stages = draw(st.integers(1, 4))
    depth = draw(st.integers(0, stages + 2)) * shape[2]
    size = (
        draw(st.integers(1, rows + 8)),
        draw(st.sampled_from([shape[1], shape[1] + 8, shape[1] - 3])),
        max(depth - draw(st.sampled_from([0, 8, 5])), 0),
    )
    options = {"shape": shape, "stages": stages, "block": block}
    options |= {"specialise": draw(st.booleans()), "cluster": draw(st.sampled_from([1, 1, 2]))}
    return size, options, [draw(placements) for _ in range(3)], draw(st.booleans())


def check_gemm(problem):
    (m, n, k), options, places, is_dynamic = problem
    a, b = integers((m, k)), integers((k, n), seed=1)
    c, whole = placed(np.full((m, n), np.nan, np.float16), *places[2])
    operands = placed(a, *places[0])[0], placed(b, *places[1])[0]
    (dynamic_gemm if is_dynamic else gemm)(*operands, c, **options)
    np.testing.assert_array_equal(whole, placed(product(a, b), *places[2])[1])


@settings(max_examples=10, **SEEDED)
@given(problems())
def test_gemm(device, problem):
    check_gemm(problem)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("part", range(10))
def test_gemm_widely(device, part):
    @seed(part)
    @settings(max_examples=20, **SEEDED)
    @given(problems())
    def sweep(problem):
        check_gemm(problem)

    sweep()


@both_ways
@pytest.mark.parametrize("stages", [1, 3])
def test_every_trip_count(device, specialise, stages):
    """A loop that is entered again must find its ring where the last one left it."""

    def body(a, b, c, counts):
        a_tile, b_tile = tile.shared((64, 16), nv.f16), tile.shared((16, 8), nv.f16)
        for i in nv.range(counts.shape[0]):
            acc = tile.fragment((64, 8))
            for k in tile.pipelined(counts[i], num_stages=stages):
                tile.copy(a[:, 16 * k : 16 * k + 16], a_tile)
                tile.copy(b[16 * k : 16 * k + 16], b_tile)
                acc = tile.gemm(a_tile, b_tile, acc)
            tile.copy(acc, c[i])

    counts = np.array([0, 1, 2, 0, 3, 7, -1, 4], np.int32)
    a, b, c = integers((64, 112)), integers((112, 8), seed=1), np.ones((8, 64, 8), np.float32)
    one_block(body, specialise=specialise)(a, b, c, counts)
    for found, count in zip(c, 16 * np.maximum(counts, 0), strict=True):
        np.testing.assert_array_equal(found, product(a[:, :count], b[:count]))


@pytest.mark.parametrize("dtype", [bfloat16, float8_e4m3fn, np.float32, np.int8])
def test_a_tile_is_stored_as_wgmma_needs(device, dtype):
    a, b = integers((70, 80), dtype), integers((80, 32), dtype, seed=1)
    c = np.zeros((70, 32), np.float32)
    gemm(a, b, c, specialise=True)
    np.testing.assert_array_equal(c, product(a, b))


@both_ways
def test_a_loop_with_no_multiply(device, specialise):
    def body(x, sums, copied):
        x_tile = tile.shared((128, 16), nv.f32)
        total = tile.fragment((128, 1))
        for n in tile.pipelined(0, x.shape[1], 16, num_stages=3):
            tile.copy(x[:, n : n + 16], x_tile)
            total += tile.load(x_tile).sum()
            tile.copy(x_tile, copied[:, n : n + 16])
        tile.copy(total, sums)

    x = integers((128, 84), np.float32)
    sums, copied = np.zeros(128, np.float32), np.zeros_like(x)
    one_block(body, block=256, specialise=specialise)(x, sums, copied)
    np.testing.assert_array_equal(sums, x.sum(1))
    np.testing.assert_array_equal(copied, x)


@both_ways
def test_two_multiplies_stay_in_flight(device, specialise):
    def body(a, b, c):
        a_tile, b_tile = tile.shared((64, 16), nv.f16), tile.shared((16, 32), nv.f16)
        gate = up = tile.fragment((64, 16))
        for k in tile.pipelined(0, 80, 16):
            tile.copy(a[:, k : k + 16], a_tile)
            tile.copy(b[k : k + 16], b_tile)
            gate = tile.gemm(a_tile, b_tile[:, :16], gate)
            up = tile.gemm(a_tile, b_tile[:, 16:], up)
        tile.copy(nv.maximum(gate, 0) * up, c)

    a, b, c = integers((64, 80)), integers((80, 32), seed=1), np.zeros((64, 16), np.float32)
    launch = one_block(body, specialise=specialise)
    launch(a, b, c)
    gate, up = np.split(product(a, b), 2, axis=1)
    np.testing.assert_array_equal(c, np.maximum(gate, 0) * up)
    assert launch.compile(a, b, c).tree().count("left in flight") == 2


@both_ways
def test_copies_under_a_condition_and_at_carried_places(device, specialise):
    def body(x, wanted, strides, out):
        x_tile = tile.shared((64, 8), nv.f32)
        total, left = tile.fragment((64, 8)), 0
        for i in tile.pipelined(wanted.shape[0], num_stages=3):
            left += 4 * strides[i]
            if not wanted[i]:
                continue
            tile.copy(x[:, left : left + 8], x_tile)
            total += tile.load(x_tile) * left
        tile.copy(total, out)

    x, out = integers((64, 64), np.float32), np.zeros((64, 8), np.float32)
    wanted, strides = np.array([[1, 1, 0, 1, 1, 1, 0], [0, 2, 1, 3, -1, 4, 1]], np.int32)
    one_block(body, specialise=specialise)(x, wanted, strides, out)
    lefts = 4 * strides.cumsum()[wanted == 1]
    np.testing.assert_array_equal(out, sum(x[:, left : left + 8] * left for left in lefts))


@both_ways
def test_nested_loops_and_loops_that_share_tiles(device, specialise):
    def body(a, b, c):
        a_tile, b_tile = tile.shared((64, 16), nv.f16), tile.shared((16, 8), nv.f16)
        for i in tile.pipelined(3):
            tile.copy(a[i], a_tile)
            acc = tile.fragment((64, 8))
            for bounds in ((i,), (4, i, -1)):
                for j in tile.pipelined(*bounds, num_stages=3):
                    tile.copy(b[j], b_tile)
                    acc = tile.gemm(a_tile, b_tile, acc)
            tile.copy(acc, c[i])

    a, b = integers((3, 64, 16)), integers((5, 16, 8), seed=1)
    c = np.zeros((3, 64, 8), np.float32)
    one_block(body, specialise=specialise)(a, b, c)
    np.testing.assert_array_equal(c, product(a, b.sum(0) - b[:3]))


@both_ways
def test_an_operand_that_the_loop_computes(device, specialise):
    def body(a, weights, scales, c):
        a_tile, packed = tile.shared((128, 16), nv.f16), tile.shared((128, 16), nv.i8)
        b_tile = tile.shared((128, 16), nv.f16)
        acc = tile.fragment((128, 128))
        for k in tile.pipelined(0, 48, 16):
            tile.copy(a[:, k : k + 16], a_tile)
            tile.copy(weights[:, k : k + 16], packed)
            tile.copy(tile.load(packed) * tile.load(scales[:, None]), b_tile)
            acc = tile.gemm(a_tile, b_tile.T, acc)
        tile.copy(acc, c)

    a, weights = integers((128, 48)), integers((128, 48), np.int8, seed=1)
    scales, c = integers(128, np.float32, seed=2), np.zeros((128, 128), np.float32)
    one_block(body, block=256, specialise=specialise)(a, weights, scales, c)
    np.testing.assert_array_equal(c, product(a, weights.T * scales))


@both_ways
def test_only_a_tile_that_the_whole_cluster_needs_is_multicast(device, specialise):
    a, b, c = integers((130, 96)), integers((96, 32), seed=1), np.zeros((130, 32), np.float16)
    options = {"cluster": 2, "specialise": specialise, "early_launch": True}
    gemm(a, b, c, **options)
    np.testing.assert_array_equal(c, product(a, b))
    tree = gemm.compile(a, b, c, **options).tree()
    assert "copy a -> a_tile (TMA)" in tree
    assert "copy b -> b_tile (TMA, multicast to 2 blocks)" in tree


def test_blocks_that_loop_unequally_do_not_multicast(device):
    @nv.jit
    def prefix_sums(x, out):
        @tile.kernel(grid=2, cluster=2, specialise=True)
        def kernel():
            x_tile, total = tile.shared((64, 8), nv.f32), tile.fragment((64, 8))
            for i in tile.pipelined(3 + nv.block_id.x):
                tile.copy(x[i], x_tile)
                total += tile.load(x_tile)
            tile.copy(total, out[nv.block_id.x])

        kernel()

    x, out = integers((4, 64, 8), np.float32), np.zeros((2, 64, 8), np.float32)
    prefix_sums(x, out)
    np.testing.assert_array_equal(out, x.cumsum(0)[2:])


@both_ways
def test_low_level_code_in_a_tile_kernel(device, specialise):
    def body(a, b, c, corners, calls):
        a_tile, b_tile = tile.shared((64, 16), nv.f16), tile.shared((16, 8), nv.f16)
        reversed_ids = nv.shared(128, nv.i32)
        reversed_ids[nv.block_dim.x - 1 - nv.thread_id.x] = nv.thread_id.x
        nv.sync_block()
        acc = nv.accumulator((64, 8))
        for k in tile.pipelined(4):
            tile.copy(a[:, 16 * k : 16 * k + 16], a_tile)
            tile.copy(b[16 * k : 16 * k + 16], b_tile)
            acc += a_tile.raw @ b_tile.raw
            calls[reversed_ids[nv.thread_id.x]] += 1
            if nv.thread_id.x == 70:
                corners[k] = a_tile[63, 15]
        tile.copy(acc, c)

    a, b, c = integers((64, 64)), integers((64, 8), seed=1), np.zeros((64, 8), np.float32)
    corners, calls = np.zeros(4, np.float16), np.zeros(128, np.int32)
    one_block(body, specialise=specialise)(a, b, c, corners, calls)
    np.testing.assert_array_equal(c, product(a, b))
    np.testing.assert_array_equal(corners, a[63, 15::16])
    np.testing.assert_array_equal(calls, 4)


def exact_attention(q, k, v):
    weights = np.exp(product(q, k.swapaxes(-1, -2)) / np.sqrt(q.shape[-1]))
    return product(weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(1024, 1024, 1024), (4000, 4104, 1000), (1001, 515, 333)])
def test_large_gemms_are_exact_every_time(size):
    import cupy

    m, n, k = size
    a, b = integers((m, k)), integers((k, n), seed=1)
    a, b, expected = map(cupy.asarray, (a, b, a.astype(np.float32) @ b.astype(np.float32)))
    c = cupy.empty((m, n), np.float16)
    for _ in range(100):
        for run in (persistent_gemm, lambda *arrays: gemm(*arrays, shape=(128, 128, 32))):
            c.fill(np.nan)
            run(a, b, c)
            assert bool((c == expected).all())


@pytest.mark.gpu
def test_large_attention_is_right_and_repeats():
    import cupy

    inputs = np.random.default_rng(0).standard_normal((3, 2, 8, 1100, 128)).astype(np.float16)
    q, k, v = map(cupy.asarray, inputs)
    first, out = cupy.empty_like(q), cupy.empty_like(q)
    attention(q, k, v, first)
    np.testing.assert_allclose(first.get(), exact_attention(*inputs), atol=1e-3)
    for _ in range(200):
        attention(q, k, v, out)
        assert bool((out == first).all())


@pytest.mark.parametrize(
    ("specialise", "declared", "waits"), [(True, 2, 1), (True, 1, 2), (False, 2, 1), (False, 1, 1)]
)
def test_a_producer_starts_early_only_if_all_it_reads_is_constant(
    device, specialise, declared, waits
):
    @nv.jit
    def add_picked(weights, picks, out):
        @tile.kernel(1)
        def start():
            tile.fill(out, 1)

        constant = [weights, picks][:declared]

        @tile.kernel(1, specialise=specialise, early_launch=True, constant=constant)
        def kernel():
            w_tile, total = tile.shared((64, 8), nv.f32), tile.load(out)
            for i in tile.pipelined(len(picks)):
                tile.copy(weights[picks[i]], w_tile)
                total += tile.load(w_tile)
            tile.copy(total, out)

        start()
        kernel()

    weights, picks = integers((4, 64, 8), np.float32), np.array([3, 0, 3], np.int32)
    add_picked(weights, picks, out := np.zeros((64, 8), np.float32))
    np.testing.assert_array_equal(out, 1 + weights[picks].sum(0))
    code = add_picked.compile(weights, picks, out).mlir
    assert len(re.findall(r"griddepcontrol +wait", code)) == waits


def test_only_the_first_reads_of_constants_precede_the_wait(device):
    @nv.jit
    def scale(weights, x):
        @tile.kernel(1, early_launch=True, constant=[weights])
        def kernel():
            w_tile = tile.shared(weights.shape, weights.dtype)
            tile.copy(weights, w_tile)
            tile.copy(tile.load(x) * tile.load(w_tile), x)

        kernel()
        kernel()

    weights, x = integers((64, 8), np.float32), np.ones((64, 8), np.float32)
    scale(weights, x)
    np.testing.assert_array_equal(x, weights**2)
    steps = re.findall(
        r"kernel order|weights -> w_tile \(TMA|load x", scale.compile(weights, x).tree()
    )
    assert steps[:4] == ["kernel order", "weights -> w_tile (TMA", "kernel order", "load x"]
