"""kernels.gemm equals NumPy's product, in every configuration and for any arrays."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import kernels
from nvdsl.kernels.matmul import api, choice
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.launch import Form, OperandAccess
from nvdsl.kernels.rule import extra_requests

FAMILIES = {
    "cooperative": Config(128, 48, cluster=(2, 1)),
    "ping-pong": Config(128, 64, ping_pong=True, cluster=(1, 2)),
    "swapped": Config(64, 16, 128, consumers=1, swap=True),
    "split": Config(128, 32, split=2),
    "split, narrow": Config(64, 8, 128, consumers=1, split=2, swap=True),
    "stream-K": Config(128, 64, stream_k=True),
    "stream-K in pairs": Config(128, 32, cluster=(1, 2), stream_k=True, swap=True),
    "three consumers": Config(192, 32, consumers=3, cluster=(1, 2)),
    "tall consumers": Config(256, 48, cluster=(1, 2), stream_k=True),
    "stream-K in eights": Config(64, 32, consumers=1, cluster=(4, 2), stream_k=True, swap=True),
}


def integers(shape, dtype=bfloat16, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def assert_equal(out, expected):
    np.testing.assert_array_equal(out.astype("f8"), expected.astype(out.dtype).astype("f8"))


def check(config, m, n, k, **cutting):
    a, b = integers((m, k), seed=1), integers((n, k), seed=2).T
    out = np.full((m, n), np.nan, bfloat16)
    api.run(a, b, out, (), None, config, **cutting)
    assert_equal(out, exact(a, b))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_schedule_with_an_epilogue(device, family):
    m, n, k = (20, 136, 264) if FAMILIES[family].swap else (139, 72, 136)
    a, b = integers((m, k), seed=1), integers((n, k), seed=2).T
    extras = integers(n, seed=3), integers((m, 1), "f4", 4), integers((m, n), "f2", 5), 2.0
    out = np.full((m, n), np.nan, bfloat16)

    def finish(tile, bias, scale, residual, factor):
        return nv.maximum(tile + bias, 0) * scale + factor * residual

    api.run(a, b, out, extras, finish, FAMILIES[family])
    bias, scale, residual = (x.astype("f8") for x in extras[:3])
    assert_equal(out, np.maximum(exact(a, b) + bias, 0) * scale + 2 * residual)


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        (Config(128, 128, cluster=(2, 1), stream_k=True), (3, 93)),
        pytest.param(Config(64, 64, consumers=1), (7,), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("gemm_on_few_blocks", [6], indirect=True)
def test_a_residual_follows_the_operands(device, gemm_on_few_blocks, config, rows):
    a, b = integers((*rows, 136), seed=1), integers((139, 136), seed=2).T
    bias, residual = integers(139, seed=3), integers((*rows, 144), seed=4)[..., :139]
    out = np.full((*rows, 139), np.nan, bfloat16)
    api.run(a, b, out, (bias, residual), lambda tile, bias, x: tile + bias - x, config)
    assert_equal(out, exact(a, b) + bias.astype("f8") - residual.astype("f8"))


@pytest.mark.parametrize("family", list(FAMILIES)[:7])
def test_an_epilogue_has_the_indices_and_the_shape_of_the_result(device, family):
    m, n, k = (20, 136, 264) if FAMILIES[family].swap else (139, 72, 136)
    a, b = integers((m, k), "f2", 1), integers((n, k), "f2", 2).T
    out, bias = np.full((m, n), np.nan, "f2"), integers(n, "f4", 3)

    def finish(tile, bias, factor):
        if factor > 0:
            tile = tile * factor
        rows, columns = (tile + bias).indices(0), bias.indices(-1) + bias.indices(0)
        return nv.where(rows >= columns, tile, 3 * rows - tile.indices(1)) + tile.shape[1]

    api.run(a, b, out, (bias, 2.0), finish, FAMILIES[family])
    rows, columns = np.indices((m, n))
    assert_equal(out, np.where(rows >= columns, 2 * exact(a, b), 3 * rows - columns) + n)


SEEING_THE_TILE = {
    "sum": lambda t, e: t / t.sum(),
    "reduce": lambda t, e: t - (t * 2).reduce(nv.maximum, 0),
    "an extra's maximum": lambda t, e: t - e.max(1),
    "the last index": lambda t, e: t + t.indices(1).max(),
    "slice": lambda t, e: t + t[:, :8],
    "iteration": lambda t, e: sum(t),
    "transpose": lambda t, e: t.T,
    "registers": lambda t, e: t + t.registers()[0],
    "layout": lambda t, e: t + t.layout.shape[0],
    "fragment": lambda t, e: t + nv.Fragment.full(nv.Layout.accumulator(64, 8), 1, nv.f32),
    "fragment first": lambda t, e: nv.zeros((1, 1), nv.f32) + t,
    "shuffle": lambda t, e: nv.shuffle_xor(t, 1),
    "warp": lambda t, e: t + nv.warp_id(),
    "block": lambda t, e: t + nv.block_id.x,
}


@pytest.mark.parametrize("epilogue", SEEING_THE_TILE)
def test_an_epilogue_cannot_see_its_tile(epilogue):
    a = integers((16, 16))
    with pytest.raises(nv.TraceError, match="element by element") as caught:
        kernels.gemm(a, a, epilogue=SEEING_THE_TILE[epilogue], extras=[a])
    assert epilogue in caught.value.line.text


@pytest.mark.parametrize("extra", [integers(8, "f4"), integers((8, 8)), integers((1, 8)), 3.0])
def test_one_extra_needs_no_list(device, extra):
    a, b = integers((8, 16), seed=1), integers((16, 8), seed=2)
    out = kernels.gemm(a, b, epilogue=lambda tile, *extras: tile + sum(extras), extras=extra)
    assert_equal(out, exact(a, b) + np.asarray(extra, "f8"))


@pytest.mark.parametrize("gemm_on_few_blocks", [5], indirect=True)
def test_stream_k_covers_every_step_once(device, gemm_on_few_blocks):
    config = Config(64, 8, consumers=1, stream_k=True)
    for tiles, steps, evenly in itertools.product((1, 2, 4, 5, 8), (1, 2, 7), (False, True)):
        check(config, 64 * tiles - 3, 8, 64 * steps - 8, evenly=evenly)
    check(config, 70, 8, 200, cuts=False)


def test_stream_k_adds_many_parts_and_keeps_an_infinity_to_itself(device):
    a, b = integers((9, 64 * 13), seed=1), np.ones((8, 64 * 13), bfloat16).T
    a[3, -1] = np.inf
    out = np.zeros((9, 8), np.float32)
    api.run(a, b, out, (), None, Config(64, 8, consumers=1, stream_k=True))
    assert_equal(out, exact(a, b))


@pytest.mark.parametrize("swap", [False, True])
def test_a_tile_moved_inside_keeps_a_transposed_operand_aligned(device, swap):
    a, b = integers((64, 144), seed=1)[:, :139].T, integers((64, 88), seed=2)[:, :83]
    frame = np.full((140, 88), np.nan, bfloat16)
    config = Config(64, 64, consumers=1, cluster=(2, 1), swap=swap)
    api.run(a, b, frame[:139, :83], (), None, config)
    assert_equal(frame[:139, :83], exact(a, b))
    assert np.isnan(frame[139]).all() and np.isnan(frame[:, 83:]).all()


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
def test_ping_pong_takes_turns_over_several_tiles(device, gemm_on_few_blocks, cluster):
    check(
        Config(128, 32, ping_pong=True, cluster=cluster),
        200,
        168 if cluster == (1, 1) else 152,
        192,
    )


def name_of(config):
    return f"{config.rows}x{config.columns}"


def distinct(configs):
    """One with stream-K stands for its twin without."""
    return [c for c in configs if c.stream_k or replace(c, stream_k=True) not in configs]


@pytest.mark.slow
@pytest.mark.parametrize("config", distinct(choice.CONFIGS), ids=name_of)
def test_every_configuration(device, config):
    rows, columns = config.rows + 8, config.columns + 8
    depth = max(2, config.split) * config.tile_k - 8
    for cuts in {False, config.stream_k}:
        check(config, *((columns, rows) if config.swap else (rows, columns)), depth, cuts=cuts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", distinct(choice.rule_for(False, False, True).tilings), ids=name_of
)
def test_k_as_the_slow_axis_with_an_epilogue_and_an_f32_result(device, config):
    m, n, k = config.rows + 8, config.columns + 8, config.split * config.tile_k + 8
    m, n = (n, m) if config.swap else (m, n)
    a, b = integers((k, m), seed=1).T, integers((k, n), seed=2)
    out, bias = np.full((m, n), np.nan, np.float32), integers(n, seed=3)
    api.run(a, b, out, (bias,), lambda tile, bias: tile + bias, config)
    assert_equal(out, exact(a, b) + bias.astype("f8"))


SHAPES = [
    ((16,), (16,)),
    ((16,), (2, 16, 8)),
    ((2, 9, 16), (16,)),
    ((2, 3, 5, 16), (1, 16, 8)),
    ((9, 16), (2, 16, 8)),
    ((2, 1, 9, 7), (3, 7, 5)),
    ((2, 1, 2, 1, 3, 16), (2, 1, 2, 16, 8)),
    ((2, 3, 0), (0, 8)),
    ((0, 3, 8), (8, 8)),
]


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("left, right", SHAPES, ids=str)
def test_all_of_matmul_with_an_epilogue_that_sees_the_result_s_axes(device, left, right, dtype):
    a, b = integers(left, dtype, 1), integers(right, dtype, 2)
    product = np.asarray(exact(a, b))
    shape = product.shape
    bias, residual = integers(shape[-1:], "f4", 3), integers(shape, dtype, 4)

    def finish(tile, bias, residual):
        for axis in range(len(tile.shape)):
            tile += tile.indices(axis) * (axis + 1) + bias.indices(axis) + bias.shape[axis]
        return tile + bias + residual

    out = kernels.gemm(a, b, epilogue=finish, extras=[np.asarray(bias), np.asarray(residual)])
    indices = np.indices(shape)
    places = sum((axis + 1) * index for axis, index in enumerate(indices))
    of_bias = indices[-1] + shape[-1] + len(shape) - 1 if shape else 0
    assert out.shape == shape
    assert_equal(out, np.asarray(product + places + of_bias + bias + residual))


def test_f32_takes_batches_and_epilogues(device):
    a, b, scale = integers((2, 5, 4), "f4", 1), integers((2, 4, 3), "f4", 2), integers((2, 1, 3))
    out = np.zeros((2, 3, 5), "f4").mT
    kernels.gemm(a, b, out, epilogue=lambda tile, x: tile * x + tile.indices(1), extras=scale)
    assert_equal(out, exact(a, b) * scale.astype("f8") + np.arange(5)[:, None])


BATCHED_VIEWS = {
    "gaps between matrices": lambda x: np.concatenate([x, x], axis=-2)[..., : x.shape[-2], :],
    "transposed": lambda x: np.ascontiguousarray(x.mT).mT,
    "batch inside": lambda x: np.ascontiguousarray(x.swapaxes(0, 1)).swapaxes(0, 1),
    "reversed": lambda x: x[::-1],
}


@pytest.mark.parametrize("view", BATCHED_VIEWS)
def test_views_of_a_batch(device, view):
    a = BATCHED_VIEWS[view](integers((3, 8, 16), seed=1))
    out = BATCHED_VIEWS[view](np.zeros((3, 8, 24), np.float32))
    weights, scales = integers((16, 24), seed=2), integers((3, 1, 1), seed=3)
    assert_equal(kernels.gemm(a, np.broadcast_to(weights, (3, 16, 24)), out), exact(a, weights))
    kernels.gemm(a, weights, out, epilogue=lambda tile, scale: tile * scale, extras=scales)
    assert_equal(out, exact(a, weights) * scales.astype("f8"))


def test_an_f32_result_is_not_rounded(device):
    a, b = np.full((2, 1032), 1 + 2**-7, bfloat16), np.ones((1032, 8), bfloat16)
    assert (kernels.gemm(a, b, np.zeros((2, 8), np.float32)) == 1032 + 1032 / 128).all()


@st.composite
def views(draw, shape, dtype, *, writable=False):
    """A view of that shape, and the whole array that it lies in."""
    transposed = draw(st.booleans())
    rows, columns = shape[::-1] if transposed else shape
    start, pad = draw(st.sampled_from([(0, 0), (0, -columns % 8), (1, 2), (8, -columns % 8)]))
    step = draw(st.sampled_from([1, 1, 1, 2, -1]))
    whole = integers((rows + 1, start + abs(step) * columns + pad), dtype, draw(st.integers(0, 9)))
    view = whole[1:, start : start + abs(step) * columns][:, ::step]
    if not writable and rows and draw(st.integers(0, 7)) == 0:
        view = np.broadcast_to(view[:1], view.shape)
    return (view.T if transposed else view), whole


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_view_of_any_shape(device, data):
    m, n, k = (data.draw(st.sampled_from([24, 70, 1, 7, 0])) for _ in range(3))
    dtype = data.draw(st.sampled_from([bfloat16, np.float16, np.float32]))
    (a, _), (b, _) = data.draw(views((m, k), dtype)), data.draw(views((k, n), dtype))
    out, whole = data.draw(views((m, n), dtype, writable=True))
    out[...] = exact(a, b).astype(dtype)
    expected = whole.copy()
    out[...] = np.nan
    assert kernels.gemm(a, b, out) is out
    assert_equal(whole, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_result_may_replace_an_operand(device, dtype):
    a = integers((72, 72), dtype)
    expected = exact(a, a.T)
    assert_equal(kernels.gemm(a, a.T, out=a), expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_an_empty_sum_is_zero(device, dtype):
    result = kernels.gemm(np.ones((3, 0), dtype), np.ones((0, 5), dtype))
    assert (result.dtype, result.tolist()) == (dtype, [[0] * 5] * 3)


A = np.ones((8, 16), np.float16)


@pytest.mark.parametrize(
    "arguments, options, words",
    [
        ((A.astype("i4"), A.T), {}, "a has the dtype i32"),
        ((A, A.T.astype(bfloat16)), {}, "b has the dtype bf16; it must be f16"),
        ((A, A), {}, r"b has the shape \(8, 16\); it must be \(16, any\)"),
        ((A[0, 0, ...], A.T), {}, r"a has the shape \(\)"),
        ((A, A[0, :8]), {}, r"b has the shape \(8,\); it must be \(16\)"),
        ((np.stack([A] * 2), np.stack([A.T] * 3)), {}, "leading axes must broadcast"),
        ((A, A.T, np.ones((8, 8), "f8")), {}, "out has the dtype f64; it must be f16 or f32"),
        (([[1.0]], A.T), {}, "a is a list"),
        ((A, A.T, np.ones((8, 9), "f2")), {}, "out has the shape"),
        ((A, A.T, np.broadcast_to(A[0, 0], (8, 8))), {}, "out is read-only"),
        ((A, A.T, np.lib.stride_tricks.as_strided(A, (8, 8), (2, 2))), {}, "share memory"),
        ((A, A.T), {"extras": [A]}, "epilogue is None"),
        ((A, A.T), {"epilogue": max, "extras": [A]}, r"extras\[0\] has the shape"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(arguments, options, words):
    with pytest.raises(nv.ArgumentError, match=words) as caught:
        kernels.gemm(*arguments, **options)
    assert caught.value.line.file == __file__


def test_a_new_m_compiles_nothing(monkeypatch):
    b = integers((32, 40)).T
    kernels.gemm(integers((9, 40)), b)
    monkeypatch.setattr("nvdsl.lang.entry.trace", lambda *_, **__: pytest.fail("traced again"))
    for rows in (10, 16):
        assert_equal(kernels.gemm(integers((rows, 40)), b), exact(integers((rows, 40)), b))


@pytest.mark.parametrize("blocks", [16, 114, 132])
def test_the_rule_has_few_answers_and_one_for_any_shape(blocks):
    for n, k, along_k in itertools.product((1, 1000, 10**6), (0, 136, 520, 10**6), (False, True)):
        rule = choice.rule_for(along_k, along_k, has_epilogue=not along_k)
        configs = {rule.choose(m, n, k, 1, blocks).tiling for m in [*range(1, 20000, 7), 10**9]}
        assert len(configs) <= 10
        assert all(nv.cdiv(max(k, 1), config.tile_k) >= config.split for config in configs)


def test_the_rule_multicasts_rows_that_start_inside_a_sector():
    assert [extra_requests(4096 + offset) for offset in (0, 64, 32, 16)] == [0, 0.5, 0.75, 1.875]
    rule = choice.rule_for(True, True, False)
    aligned, misaligned = (rule.choose(1024, 1024, 1024, 1, 132, (x, x)) for x in (0, 1.875))
    assert aligned.tiling.cluster == (1, 1) != misaligned.tiling.cluster


@pytest.mark.parametrize("result_bytes", [2, 4])
def test_every_configuration_has_room_for_its_buffers(result_bytes):
    for config in choice.CONFIGS:
        stages, slots = config.buffers(result_bytes)
        assert stages >= 3
        assert slots >= min(2, config.own_columns // config.subtile_columns(result_bytes))


def test_after_precompiling_no_call_compiles(monkeypatch, gemm_on_few_blocks):
    x, w, seen = integers((20, 24)), integers((24, 8), seed=1), []
    out = np.full((20, 8), np.nan, bfloat16)
    count = nv.precompile(
        lambda m: kernels.gemm(x[:m], w, out[:m]), range(1, 9), progress=lambda *x: seen.append(x)
    )
    assert count and seen == [(done, count) for done in range(count + 1)]
    assert np.isnan(out).all()
    for name in ("lang.entry.trace", "compiler.binary._build", "compiler.binary.in_child"):
        monkeypatch.setattr(f"nvdsl.{name}", lambda *_, **__: pytest.fail("compiled again"))
    assert nv.precompile(lambda m: kernels.gemm(x[:m], w), range(1, 9), progress=False) == count
    assert_equal(kernels.gemm(x[:5], w), exact(x[:5], w))


def compiled(config):
    a = np.empty((64, 64), bfloat16)
    form = Form(OperandAccess(-1, True), OperandAccess(-2, True), OperandAccess(-1, True))
    arguments = a, a.T, a.copy(), (), True, False
    return api.launch.compile(*arguments, config=config, form=form, epilogue=None)


@pytest.mark.parametrize(
    "config",
    [
        c if c.ping_pong and not c.swap else pytest.param(c, marks=pytest.mark.slow)
        for c in distinct(choice.CONFIGS)
    ],
    ids=name_of,
)
def test_the_kernels_are_clean(config):
    kernel = compiled(config)
    assert kernel.spill_bytes == 0
    assert "C75" not in kernel.log
    assert "wgmma.mma_async.sync.aligned.m64" in kernel.ptx


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(4096,) * 3, (1000, 1001, 999), (16, 4096, 14336), (384, 256, 32768)]
)
def test_large_products_are_accurate_and_repeat_bit_for_bit(shape):
    torch = pytest.importorskip("torch")
    m, n, k = shape
    a, b = (torch.randn(x, k, device="cuda", dtype=torch.bfloat16) for x in (m, n))
    first, reference = kernels.gemm(a, b.T), a.double() @ b.T.double()
    assert (first - reference).norm() <= 1.5 * (a @ b.T - reference).norm()
    assert all(torch.equal(kernels.gemm(a, b.T), first) for _ in range(200))


@pytest.mark.gpu
def test_a_kernel_that_starts_early_still_sees_the_last_one_s_result():
    torch = pytest.importorskip("torch")
    shuffle = torch.eye(1024, device="cuda", dtype=torch.float16)[torch.randperm(1024)]
    start = torch.randn(512, 1024, device="cuda").half()
    x, y, expected = start.clone(), torch.empty_like(start), start
    kernels.gemm(x, shuffle, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(25):
            kernels.gemm(kernels.gemm(x, shuffle, y), shuffle, x)
    graph.replay()
    for _ in range(50):
        expected = expected @ shuffle
    assert torch.equal(x, expected)
