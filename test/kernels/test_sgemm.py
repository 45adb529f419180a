"""The f32 GEMM, and the plain kernels that are benchmarked beside it."""

import re

import numpy as np
import pytest

from nvdsl.bench.simt import saxpy, transpose
from nvdsl.kernels import gemm
from nvdsl.kernels.matmul import api, f32
from nvdsl.kernels.matmul.f32 import TILINGS
from nvdsl.kernels.matmul.launch import Form, OperandAccess

VIEWS = {
    "rows": lambda rows, columns: np.zeros((rows, columns), np.float32),
    "columns": lambda rows, columns: np.zeros((columns, rows), np.float32).T,
    "offset": lambda rows, columns: np.zeros((rows, columns + 4), np.float32)[:, 1:-3],
    "strided": lambda rows, columns: np.zeros((rows, 2 * columns), np.float32)[::-1, ::2],
}


def check(multiply, m, n, k, views):
    rng = np.random.default_rng(0)
    a, b, out = (VIEWS[v](*s) for v, s in zip(views, [(m, k), (k, n), (m, n)], strict=True))
    a[...], b[...] = rng.integers(1, 4, a.shape), rng.integers(1, 4, b.shape)
    a[0, 0] = 1 + 2**-12  # which tf32 would lose
    multiply(a, b, out)
    np.testing.assert_array_equal(out, a.astype(np.float64) @ b)
    assert np.count_nonzero(out if out.base is None else out.base) == m * n


@pytest.mark.parametrize(
    ("shape", "views"),
    [
        ((68, 72, 132), ("rows", "columns", "rows")),
        ((65, 3, 7), ("columns", "offset", "columns")),
        ((1, 5, 1), ("strided", "strided", "strided")),
    ],
)
def test_shapes_and_views(device, shape, views):
    check(gemm, *shape, views)


def test_large_unaligned_operands_are_repacked(device, monkeypatch):
    monkeypatch.setattr(f32, "REPACKS_FROM", 5)
    check(gemm, 9, 6, 7, ("offset", "columns", "columns"))


@pytest.mark.parametrize(
    "tiling", [TILINGS[0], *(pytest.param(t, marks=pytest.mark.slow) for t in TILINGS[1:])]
)
@pytest.mark.parametrize("gemm_on_few_blocks", [1], indirect=True)
def test_a_block_goes_round_its_ring_and_on_to_another_tile(device, tiling, gemm_on_few_blocks):
    shape = tiling.rows, tiling.columns + 4, 3 * tiling.tile_k - 4
    check(
        lambda *x: api.run(*x, (), None, tiling),
        *shape,
        ("rows", "rows", "offset"),
    )


def test_the_main_loop_is_nearly_all_fma():
    a = np.empty((8, 8), np.float32)
    options = {"config": TILINGS[0], "form": Form(*[OperandAccess(-1, True)] * 3), "epilogue": None}
    kernel = api.launch.compile(a, a.T, a.copy(), (), False, False, **options)
    assert kernel.spill_bytes == 0 and "C75" not in kernel.log
    opcodes = re.findall(r"\*/\s+(?:@\S+ )?([A-Z]+)", kernel.sass)
    fmas = [i for i, opcode in enumerate(opcodes) if opcode == "FFMA"]
    assert len(fmas) / (fmas[-1] - fmas[0]) > 0.93


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 2048, 1024), (1001, 1003, 1005), (1025, 1027, 1029)])
def test_large_is_accurate_and_repeatable(shape):
    torch = pytest.importorskip("torch")
    m, n, k = shape
    a, b = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda").T
    first, out = torch.empty(2, m, n, device="cuda")
    gemm(a, b, first)
    exact = a.double() @ b.double()
    # An f32 sum in order is off by 0.3 * 2**-24 * sqrt(K). cuBLAS is no measure: it may split K.
    assert (first - exact).norm() <= 0.45 * 2**-24 * k**0.5 * exact.norm()
    for _ in range(200):
        gemm(a, b, out.fill_(float("nan")))
        assert torch.equal(out, first)


def test_saxpy_and_transpose(device):
    x, y = np.random.default_rng(0).standard_normal((2, 1028), np.float32)[:, :-1]
    out = np.zeros_like(x)
    saxpy(x, y, out, 2.0)
    assert (out == 2 * x + y).all()
    matrix, turned = np.arange(68 * 72, dtype="f").reshape(68, 72), np.zeros((72, 68), "f")
    transpose(matrix, turned)
    assert (turned == matrix.T).all()
