"""Conversions, sums and limits of narrow types, and NumPy's functions on run-time values."""

import math
import operator

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run


def result(function, x, dtype=np.float64):
    def body(x, out):
        out[0] = function(x)

    out = np.zeros(1, dtype)
    run(body, x, out)
    assert compiled(body, x, out).cubin
    return out[0].item()


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "u4", "f2"])
def test_int_is_signed_and_wide(device, dtype):
    def function(x):
        return int(x[0]) * int(x[1]) * 9 - round(x[1]) * math.floor(x[1]) * 20

    assert result(function, np.array([100, 120], dtype)) == function([100, 120])


def test_int_of_a_u64_must_fit():
    assert result(lambda x: int(x[0]) - (2**63 - 1), np.uint64([2**63 - 1])) == 0
    with pytest.raises(nv.KernelError, match="this u64 does not fit"):
        result(lambda x: int(x[0]), np.uint64([2**63]))


def test_int_of_an_f64_has_64_bits(device):
    def function(x):
        return int(x[0]) + round(x[0]) + math.ceil(x[0])

    assert result(function, np.float64([2**40 + 0.75]), np.int64) == function([2**40 + 0.75])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: float(x[0]) * float(x[0]),
        lambda x: math.pow(x[0], 2),
        lambda x: math.fabs(x[0]) * 300,
        lambda x: math.sqrt(x[0]) ** 4,
    ],
)
def test_float_and_math_have_32_bits(device, function):
    assert result(function, np.float16([300])) == pytest.approx(90000, rel=1e-6)


@pytest.mark.parametrize("dtype", [nv.bool_, nv.i8, nv.u8, nv.u16, nv.f16, nv.bf16, nv.e4m3])
@pytest.mark.parametrize("total", [lambda x: x.load().sum()[0], sum, lambda x: sum(x.load())])
def test_narrow_sums(device, dtype, total):
    x = np.array([120, 1, 120, 120, 1] * 3 + [30000] * 3 * (dtype.bits == 16)).astype(dtype.numpy)
    assert result(total, x) == x.astype(np.float64).sum()


def test_narrow_sums_over_a_block(device):
    def body(x, out):
        out[nv.thread_id.x] = nv.block_reduce(x[nv.thread_id.x])

    out = np.zeros(64, np.int32)
    run(body, np.full(64, 200, np.uint8), out, threads=64)
    assert (out == 12800).all()


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u4", "u8"])
def test_cdiv_at_the_limits(device, dtype):
    def body(x, out):
        t = nv.thread_id.x
        out[t, 0], out[t, 1], out[t, 2] = nv.cdiv(x[t], 2), nv.cdiv(x[t], x[2]), nv.cdiv(9, x[2])

    limits = np.iinfo(dtype)
    numbers, out = [limits.min, limits.max, 7], np.zeros((3, 3), dtype)
    run(body, np.array(numbers, dtype), out, threads=3)
    assert out.tolist() == [[-(-n // 2), -(-n // 7), 2] for n in numbers]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("i1", 1000), ("u4", -1), ("i4", 0.5), ("i4", -math.inf), ("f2", -1e30), ("?", 2)],
)
def test_a_fill_that_does_not_fit_is_refused(dtype, fill):
    with pytest.raises(nv.TraceError, match="does not fit"):
        result(lambda x: x.load(4, 0, fill)[3], np.zeros(2, dtype))


def test_fills_at_run_time_and_at_the_limit():
    assert result(lambda x: x.load(4, 0, -3.4028235e38)[3], np.zeros(2, "f4")) < -3.4e38
    assert result(lambda x: x.load(4, 0, nv.thread_id.x + 127)[3], np.zeros(2, "i1")) == 127
    with pytest.raises(nv.KernelError, match="does not fit"):
        result(lambda x: x.load(4, 0, nv.thread_id.x + 128)[3], np.zeros(2, "i1"))
    with pytest.raises(nv.TraceError, match="does not fit"):
        run(lambda x: operator.setitem(x, slice(2), 128), np.zeros(2, "i1"))


@pytest.mark.parametrize("dtype", ["i4", "u1", "i8"])
def test_integer_powers(device, dtype):
    def body(a, b, out):
        out[0:6] = a.load() ** b.load()
        out[6] = 3 ** b[3]

    a, b = np.array([0, 0, 2, 3, 7, 5], dtype), np.array([0, 3, 7, 5, 100, 127], dtype)
    out = np.zeros(7, dtype)
    run(body, a, b, out)
    assert out.tolist() == [*a**b, 243]
    assert compiled(body, a, b, out).cubin


def test_negative_integer_exponents():
    assert result(lambda x: x[0] ** -2, np.int32([4])) == 1 / 16
    with pytest.raises(nv.KernelError, match="exponent is negative"):
        result(lambda x: 2 ** x[0], np.int32([-1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sqrt(x[1]) + np.exp(x[0:2])[1],
        lambda x: np.maximum(x[0], 0) + np.minimum(np.float32(2), x[1]),
        lambda x: np.float32(3) - x[0] + (np.float32(3) < x[1]),
        lambda x: np.where(x[0:2] > 0, np.abs(x[0]), np.clip(x[1], 0, 2))[0],
        lambda x: np.logical_and(x[0], np.isfinite(x[1])),
    ],
)
def test_numpy_functions(device, function):
    x = np.float32([-1.5, 4])
    assert result(function, x) == pytest.approx(float(function(x)), rel=1e-6)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.sinc(x[0]), "np.sinc cannot"),
        (lambda x: np.mean(x.load()), "np.mean cannot"),
        (lambda x: np.add.reduce(x), "np.add.reduce cannot"),
        (lambda x: np.sqrt(x[0], dtype="f8"), "takes no dtype"),
        (lambda x: np.ones(2) * x[0], "NumPy array"),
    ],
)
def test_other_numpy_functions_are_refused_by_name(function, words):
    with pytest.raises(nv.TraceError, match=words):
        result(function, np.zeros(2, "f4"))


def test_scratch_that_is_too_large():
    @nv.jit
    def host():
        scratch = nv.scratch(2**50, nv.f32)

        @nv.kernel(grid=1, block=1)
        def kernel():
            scratch[0] = 1

        kernel()

    with pytest.raises(nv.DeviceError, match="needs 4,503,599,627,370,496 bytes"):
        host()


@pytest.mark.parametrize("dtype", ["u1", "i1", "u4", "u8"])
def test_slices_with_narrow_and_unsigned_bounds(device, dtype):
    def body(x, at, out):
        low, high = at[0], at[1]
        for i, view in enumerate((x[high:low], x[low:high:2], x[high:low:-3], x[low:])):
            out[i] = view.shape[0]
        out[4] = x.load(8, at[2], fill=-1)[7] + x.load(8, at[2], fill=-1)[2]

    top = min(np.iinfo(dtype).max, 255) - 1
    x, out = np.arange(top + 4, dtype="i4"), np.zeros(5, "i4")
    run(body, x, np.array([3, 100, top], dtype), out)
    assert out.tolist() == [0, 49, 33, len(x) - 3, top + 1]


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u1", -1), ("i4", 0.5), ("i4", -np.inf), ("f2", -1e30)]
)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, fill: nv.tile.load(x[0:8, 0:8], fill=fill),
        lambda x, fill: nv.tile.fragment((8, 8), x.dtype, fill=fill),
        lambda x, fill: nv.tile.fill(x, fill),
        lambda x, fill: nv.Fragment.full(nv.Layout.private(2), fill, x.dtype),
    ],
)
def test_no_fill_wraps_or_saturates(use, dtype, fill):
    @nv.jit
    def host(x):
        @nv.tile.kernel(grid=1)
        def kernel():
            use(x, fill)

        kernel()

    with pytest.raises(nv.TraceError, match="does not fit"):
        host(np.zeros((4, 4), dtype))
