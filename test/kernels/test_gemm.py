"""kernels.gemm equals NumPy's product, in every configuration and for any arrays."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import kernels
from nvdsl.kernels.matmul import api, model
from nvdsl.kernels.matmul.config import Config

FAMILIES = {
    "cooperative": Config(128, 48, cluster=(2, 1)),
    "ping-pong": Config(128, 64, ping_pong=True, cluster=(1, 2)),
    "swapped": Config(64, 16, 128, consumers=1, swap=True, streamed=(True, False, True)),
    "split": Config(128, 32, split=2),
    "split, narrow": Config(64, 8, 128, consumers=1, split=2, swap=True),
    "sliced": Config(128, 64, slices=2),
    "sliced pairs": Config(128, 32, cluster=(1, 2), slices=2, swap=True),
    "sliced apart": Config(128, 32, slices=2, apart=True),
    "three consumers": Config(192, 32, consumers=3, cluster=(1, 2)),
    "fours": Config(64, 32, consumers=1, cluster=(2, 2), across_first=True),
    "sliced eights": Config(64, 32, consumers=1, cluster=(4, 2), slices=2, swap=True),
}


def integers(shape, dtype=bfloat16, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def assert_equal(out, expected):
    np.testing.assert_array_equal(out.astype("f8"), expected.astype(out.dtype).astype("f8"))


def check(config, m, n, k):
    a, b = integers((m, k), seed=1), integers((n, k), seed=2).T
    out = np.full((m, n), np.nan, bfloat16)
    api.run(a, b, out, (), None, config)
    assert_equal(out, exact(a, b))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_schedule_with_an_epilogue(device, family, inside):
    m, n, k = (20, 136, 264) if FAMILIES[family].swap else (139, 72, 136)
    a, b = integers((m, k), seed=1), integers((n, k), seed=2).T
    extras = integers(n, seed=3), integers((m, 1), "f4", 4), integers((m, n), "f2", 5), 2.0
    out = np.full((m, n), np.nan, bfloat16)

    def finish(tile, bias, scale, residual, factor):
        return nv.maximum(tile + bias, 0) * scale + factor * residual

    api.run(a, b, out, extras, finish, replace(FAMILIES[family], inside=inside))
    bias, scale, residual = (x.astype("f8") for x in extras[:3])
    assert_equal(out, np.maximum(exact(a, b) + bias, 0) * scale + 2 * residual)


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

    api.run(a, b, out, (bias, 2.0), finish, replace(FAMILIES[family], inside=True))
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


@pytest.mark.parametrize("steps", [3, 4, 5, 7])
def test_stretches_of_k_cover_it_once(device, steps):
    check(Config(64, 32, consumers=1, slices=3, apart=True), 24, 40, 64 * steps - 8)


@pytest.mark.parametrize("swap", [False, True])
def test_a_tile_moved_inside_keeps_a_transposed_operand_aligned(device, swap):
    a, b = integers((64, 144), seed=1)[:, :139].T, integers((64, 88), seed=2)[:, :83]
    frame = np.full((140, 88), np.nan, bfloat16)
    config = Config(64, 64, consumers=1, cluster=(2, 1), swap=swap, inside=True)
    api.run(a, b, frame[:139, :83], (), None, config)
    assert_equal(frame[:139, :83], exact(a, b))
    assert np.isnan(frame[139]).all() and np.isnan(frame[:, 83:]).all()


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
def test_ping_pong_takes_turns_over_several_tiles(device, gemm_on_two_blocks, cluster):
    check(
        Config(128, 32, ping_pong=True, cluster=cluster),
        200,
        168 if cluster == (1, 1) else 152,
        192,
    )


@pytest.mark.slow
@pytest.mark.parametrize("config", model.schedules(), ids=lambda c: f"{c.rows}x{c.columns}")
@pytest.mark.parametrize("inside", [False, True])
def test_every_configuration_that_the_model_can_pick(device, config, inside):
    rows, columns = config.rows + 8, 2 * config.columns + 8
    config = replace(config, inside=inside, across_first=inside != config.swap)
    config = replace(config, apart=inside and config.slices > 1)
    steps = max(config.stages + 1 if config.slices == 1 else 1, config.split * config.slices)
    check(config, *((columns, rows) if config.swap else (rows, columns)), steps * config.depth - 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [c for c in model.schedules() if c.consumers == 3 or math.prod(c.cluster) > 2][::5],
    ids=lambda c: f"{c.rows}x{c.columns}",
)
def test_large_tiles_and_clusters_with_k_as_the_slow_axis(device, config):
    m, n, k = 2 * config.rows + 8, config.columns + 8, config.slices * config.depth + 8
    m, n = (n, m) if config.swap else (m, n)
    a, b = integers((k, m), seed=1).T, integers((k, n), seed=2)
    if config.columns % 64:  # the model then takes it only if the other operand allows
        a, b = (np.ascontiguousarray(a), b) if config.swap else (a, np.asfortranarray(b))
    out, bias = np.full((m, n), np.nan, bfloat16), integers(n, seed=3)
    api.run(a, b, out, (bias,), lambda tile, bias: tile + bias, replace(config, inside=True))
    assert_equal(out, exact(a, b) + bias.astype("f8"))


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
        ((A[0], A.T), {}, r"a has the shape \(16,\)"),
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


def test_the_model_has_an_answer_for_any_shape():
    extents = (1, 40, 1000, 10**6)
    for *shape, along_k, blocks in itertools.product(*[extents] * 3, (False, True), (16, 114, 132)):
        problem = model.Problem(*shape, along_k, along_k, multiprocessors=blocks)
        assert model.suits(problem, model.choose(problem))


@pytest.mark.parametrize("rows", [2093, 3136, 4374])
def test_rounding_m_loses_nothing(rows):
    """A little more of each needs another wave, or wider tiles."""
    for columns in (512, 768, 4608):
        problem = model.Problem(rows, columns, 4096)
        assert model.estimate(problem, model.choose(problem)) < 1.01 * min(model.estimates(problem))


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (8192, 8192, 8192), (16, 4096, 14336)])
def test_the_tuned_kernel_is_clean(shape):
    a, config = np.empty((64, 64), bfloat16), model.choose(model.Problem(*shape))
    plain = {"epilogue": None, "spans": (), "empty": False, "staged": False, "by_tma": True}
    compiled = api._launch.compile(
        a, a.T, a.copy(), (), config=config, repacked=(False,) * 2, **plain
    )
    assert compiled.spill_bytes == 0
    assert "C75" not in compiled.log
    assert "wgmma.mma_async.sync.aligned.m64" in compiled.ptx
    assert "cp.async.bulk.tensor.2d.shared::cluster.global" in compiled.ptx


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
