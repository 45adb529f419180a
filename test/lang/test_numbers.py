"""Operators, casts and math functions against NumPy, in every type."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run

INTEGERS = [nv.i8, nv.i16, nv.i32, nv.i64, nv.u8, nv.u16, nv.u32, nv.u64]
FLOATS = [nv.f16, nv.bf16, nv.f32, nv.f64]
ALL = [*INTEGERS, *FLOATS, nv.e4m3, nv.e5m2, nv.bool_]
ARITHMETIC = "add sub mul floordiv mod lt le eq ne gt ge".split()

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def _apply(functions, inputs, outs):
    t = nv.thread_id.x
    for function, out in zip(functions, outs, strict=True):
        out[t] = function(*(x[t] for x in inputs))


def evaluate(functions, inputs, dtypes):
    """Each function of the inputs, elementwise, stored as its dtype. It must compile, too."""

    def body(inputs, outs):
        _apply(functions, inputs, outs)

    outs = [np.zeros(len(inputs[0]), dtype) for dtype in dtypes]
    run(body, list(inputs), outs, threads=len(inputs[0]))
    assert compiled(body, list(inputs), outs, threads=len(inputs[0])).cubin
    return outs


def all_pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype.numpy)] * 2)]


def assert_same(found, expected, name):
    if expected.dtype.kind not in "iub":
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all(), name
    np.testing.assert_array_equal(found, expected, name)


def compare(pairs, inputs):
    expected = [reference(*inputs) for _, reference in pairs]
    outs = evaluate([f for f, _ in pairs], inputs, [x.dtype for x in expected])
    for (function, _), found, wanted in zip(pairs, outs, expected, strict=True):
        assert_same(found, wanted, function.__name__)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(device, dtype):
    limits = np.iinfo(dtype.numpy)
    values = [
        limits.max,
        limits.max - 1,
        0,
        1,
        2,
        7,
        64,
        *[limits.min + 1, -1, -7] * dtype.is_signed,
    ]
    a, b = all_pairs(values, dtype)
    functions = [getattr(operator, name) for name in [*ARITHMETIC, "and_", "or_", "xor"]]
    functions += [lambda a, b: a << (b & 127), lambda a, b: a >> (b & 127), lambda a, b: a**3]
    functions += [
        lambda a, b: -a,
        lambda a, b: ~a,
        lambda a, b: abs(a),
        lambda a, b: a // 4 + a % 4,
    ]
    pairs = [(f, f) for f in functions] + [(nv.maximum, np.maximum), (nv.minimum, np.minimum)]
    pairs.append((lambda a, b: a.bit_count(), lambda a, b: np.bitwise_count(a)))
    pairs.append((nv.cdiv, lambda a, b: (-(-a.astype(object) // b)).astype(a.dtype)))
    compare(pairs, (a[b != 0], b[b != 0]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators(device, dtype):
    inputs = all_pairs([0.0, -0.0, 0.1, 1, -2, 4, -7.5, 999, np.inf, np.nan], dtype)
    functions = [getattr(operator, name) for name in [*ARITHMETIC, "truediv"]]
    functions += [lambda a, b: -a, lambda a, b: abs(a)]
    pairs = [(f, f) for f in functions]
    for name in ("floor", "ceil", "trunc", "rint", "isnan", "isinf"):
        pairs.append([lambda a, b, f=f: f(a) for f in (getattr(nv, name), getattr(np, name))])
    pairs.append([lambda a, b, x=x: abs(x.maximum(a, b)) for x in (nv, np)])
    compare(pairs, inputs)


@pytest.mark.parametrize("source", ALL)
def test_casts_to_every_type(device, source):
    x = np.array([0, 1, 2.5, 3.5, 17, 100.75]).astype(source.numpy)
    pairs = [
        (lambda x, t=t: x.astype(t), lambda x, t=t: x.astype(np.float64).astype(t.numpy))
        for t in ALL
    ]
    compare(pairs, [x])


@pytest.mark.parametrize("dtype", [nv.e4m3, nv.e5m2])
def test_fp8_round_trips_and_saturates(device, dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    functions = [lambda x: x, lambda x: x.astype(nv.f32) * 1.3, lambda x: 1e9]
    wide, narrow, literal = evaluate(functions, [every], [np.float32, dtype.numpy, dtype.numpy])
    assert_same(wide, every.astype(np.float32), "up")
    assert_same(narrow, np.clip(wide * 1.3, -largest, largest).astype(dtype.numpy), "down")
    assert float(literal[0]) == largest


EXTREMES = [-math.inf, -1e20, -70000, -200, -2.5, -0.5, 0.9, 256, 300, 2.0**31, 1e20, math.nan]


def saturated(numbers, dtype):
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    return [0 if math.isnan(x) else int(min(max(x, low), high)) for x in map(float, numbers)]


@pytest.mark.parametrize("source", [*FLOATS, nv.e5m2])
def test_floats_saturate_into_integers(device, source):
    x = np.array(EXTREMES).astype(source.numpy)
    results = evaluate([lambda x: x] * len(INTEGERS), [x], [t.numpy for t in INTEGERS])
    assert [got.tolist() for got in results] == [saturated(x, t) for t in INTEGERS]


@pytest.mark.parametrize("dtype", [nv.u8, nv.i16, nv.i64, nv.u64])
def test_constants_and_the_host_saturate_too(device, dtype):
    @nv.jit
    def convert(out, numbers):
        on_host = [x.astype(dtype) for x in numbers]

        @nv.kernel(grid=1, block=1)
        def kernel():
            for i, x in enumerate(EXTREMES):
                out[0, i], out[1, i] = float(x), on_host[i]

        kernel()

    out = np.zeros((2, len(EXTREMES)), dtype.numpy)
    convert(out, tuple(np.float64(EXTREMES)))
    assert out.tolist() == [saturated(EXTREMES, dtype)] * 2


def test_an_integer_meets_a_float_unrounded(device):
    inputs = np.int32([2**24 + 1, 100_000]), np.float32([2**24, 0]), np.float16([1, np.inf])
    functions = [lambda i, x, h: i > x, lambda i, x, h: i < h]
    assert np.array(evaluate(functions, inputs, [bool] * 2)).tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (nv.i8, 1, nv.i8),
        (nv.u8, 300, nv.i32),
        (nv.i32, 0.5, nv.f32),
        (nv.f16, 0.5, nv.f16),
        (nv.u32, nv.i32, nv.i64),
        (nv.f16, nv.bf16, nv.f32),
        (nv.i64, nv.f16, nv.f16),
        (nv.bool_, nv.bool_, nv.i32),
    ],
)
def test_promotion(a, b, result):
    def body():
        x, y = (nv.thread_id.x.astype(t) if hasattr(t, "bits") else t for t in (a, b))
        assert (x + y).dtype is (y + x).dtype is result

    run(body)


MATH = {name: getattr(np, name) for name in "exp exp2 expm1 log log2 log1p sqrt".split()}
MATH |= {"sin": np.sin, "cos": np.cos, "tan": np.tan, "tanh": np.tanh}
MATH |= {"rsqrt": lambda x: x**-0.5, "erf": np.vectorize(math.erf)}


@pytest.mark.parametrize(("dtype", "fast"), [*((t, False) for t in FLOATS), (nv.f32, True)])
def test_math(device, dtype, fast):
    x = np.linspace(0.1, 3, 32).astype(dtype.numpy)
    functions = [lambda x, name=name: getattr(nv, name)(x, fast=fast) for name in MATH]
    functions += [lambda x: nv.divide(1, x, fast=fast), lambda x: x**1.5, lambda x: nv.fma(x, x, 1)]
    references = [*MATH.values(), lambda x: 1 / x, lambda x: x**1.5, lambda x: x * x + 1]
    tolerance = 2**-10 if fast else 4 * float(ml_dtypes.finfo(dtype.numpy).eps)
    for found, reference in zip(evaluate(functions, [x], [float] * 16), references, strict=True):
        np.testing.assert_allclose(found, reference(x.astype(float)), tolerance)


def test_fma_of_f16_is_rounded_once(device):
    # The product lies half-way between two f16s, and an f32 sum would lose what breaks the tie.
    a, b, c = (np.full(32, x, np.float16) for x in (3, 683, 2**-24))
    assert (evaluate([nv.fma], [a, b, c], [np.float16])[0] == 2050).all()


def test_fast_math_is_one_instruction():
    def body(x):
        x[0] = nv.exp2(x[0], fast=True)

    sass = compiled(body, np.zeros(1, np.float32)).sass
    assert sass.count("MUFU") == 1 and "FMUL" not in sass


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda t: t.astype(nv.e4m3) + 1, "storage"),
        (lambda t: t.astype(nv.u64) + t, "no integer type holds both"),
        (lambda t: t * 0.5 & 1, "takes integers"),
        (lambda t: t << -1, "cannot be negative"),
        (lambda t: t + 2**64, "does not fit"),
        (lambda t: t.view(nv.f16), "widths differ"),
        (lambda t: t + "1", "expected a number"),
    ],
)
def test_refusals(body, words):
    with pytest.raises(nv.TraceError, match=words):
        run(lambda: body(nv.thread_id.x))
