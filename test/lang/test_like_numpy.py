"""Lines that a new user writes, each against Python running it on NumPy's arrays."""

import contextlib
import functools
import itertools
import math

import numpy as np
import pytest

import nvdsl as nv

from .helpers import run

BIG = 2**24 + 1  # the first integer that f32 rounds


class Inputs(tuple):
    """One of each kind of argument, by name. `rows` has a dynamic extent."""

    NAMES = ("i32", "u8", "i8", "u32", "i64", "f16", "f32", "rows", "five", "big")

    def __getattr__(self, name):
        if name not in self.NAMES:
            raise AttributeError(name)
        return self[self.NAMES.index(name)]


def inputs():
    return (
        np.int32([3, -2, 0, 7, BIG]),
        np.uint8([200, 3]),
        np.int8([100, -128]),
        np.uint32([3, 0]),
        np.int64([2**40 + 1]),
        np.float16([1.5, 0, 0.125]),
        np.float32([0.25, -2.5, 7.25]),
        np.int32([4, -1, 9]),
        5,
        BIG,
    )


@nv.jit(dynamic="rows")
def evaluate(i32, u8, i8, u32, i64, f16, f32, rows, five, big, out, *, function, on_host):
    given = Inputs((i32, u8, i8, u32, i64, f16, f32, rows, five, big))
    early = function(given) if on_host else None

    @nv.kernel(grid=1, block=1)
    def kernel():
        for place, result in enumerate(early or function(given)):
            out[place] = result

    kernel()


def traced(function, on_host=False):
    out = np.zeros(16)
    evaluate(*inputs(), out, function=function, on_host=on_host)
    return out


def assert_as_python(function, on_host=False, rtol=0):
    expected = [float(x) for x in function(Inputs(inputs()))]
    np.testing.assert_allclose(traced(function, on_host)[: len(expected)], expected, rtol)


def counts_in_floats(x):
    return (
        math.ceil(x.big / 256),
        int((x.five + 95) * 0.29),
        round(x.big * 0.5 + 0.25),
        math.ceil(math.log2(x.big)),
        int(x.big / 1) - x.big,
        x.big / 1 > BIG - 1,
        x.i32[4] < (x.big + 1) / 1,
        sum(int(j * 0.7) for j in range(90, 86 + x.five)),
    )


def test_python_floats_that_decide_an_integer_have_all_their_bits(device):
    assert_as_python(counts_in_floats)
    assert_as_python(lambda x: (math.ceil(x.big / 256), x.big / 1 > BIG - 1), on_host=True)


def test_a_fraction_of_an_integer_is_pythons(device):
    def body(out, count, fraction):
        out[0] = int(count * fraction)

    run(body, out := np.zeros(1, np.int32), 100, 0.29)
    assert out[0] == int(100 * 0.29) == 28


def test_floats_of_ids_elements_and_float_arguments_stay_f32():
    def body(x, out, scale):
        out[1] = int(scale * 3) + (scale * x.shape[0] > 2)
        out[0] = int(nv.thread_id.x * 0.7) + int(x[0] * 0.7) + int(x[1] / x.shape[0])

    @nv.jit(dynamic=True)
    def launch(x, out, scale):
        nv.kernel(grid=1, block=1)(lambda: body(x, out, scale))()

    assert "f64" not in launch.compile(np.ones(2, np.float32), np.ones(2, np.int32), 0.5).mlir


def choices(x):
    taken = x.i32[0] > 0
    least = math.inf
    for j in range(4, x.five):
        least = min(least, x.i32[j])
    return (
        70000 if taken else x.f16[0],
        0.1 if taken else x.f16[0],
        x.f16[1] or 1e-9,
        min(-1e30, x.f16[0]),
        max(x.f16[0], 2049 + x.i32[2]),
        x.i32[4] if taken else x.f16[0],
        int(x.i64[0] if taken else 0.5),
        int(least),
        least == BIG,
        (1e-50 if taken else 1.0) > 0,
    )


def narrow_operands(x):
    return (
        x.i8[0] ** np.int32(2),
        x.f16[2] * (x.i32[2] + 2**17),
        x.u8[0].item() * 2,
        np.int32(x.u8[0]) * 2,
        (x.big - 1).bit_length(),
        (-x.five).bit_length(),
    )


def ranges(x):
    return (
        x.u8[1] in range(10, 300),
        x.i8[1] in range(-200, 0, 2),
        x.five in range(x.five + 4, 0, -2),
        x.f32[2] in range(10),
        [place for place, _ in enumerate(range(60), x.u8[0])][-1],
        min(j - 1 for j in range(x.u32[0])),
        len(range(x.u32[0])) - 5,
        bool(range(x.five - 5)),
        isinstance(range(x.five), range),
    )


def dynamic_extents(x):
    last = 0
    for place, item in enumerate(reversed(x.rows)):
        last = place * item
    total = 0
    for item in x.rows:
        total += item
    return len(x.rows), len(x.rows[1:]), max(x.rows), all(x.rows), last, total


def iterators_run_out(x):
    pairs, backwards = enumerate(zip(range(x.five), x.i32, strict=True)), reversed(range(x.five))
    first = sum(a for a, _ in pairs) if x.i32[0] < 0 else sum(a + 1 for a, _ in pairs)
    doubled = map(abs, range(x.five))
    skipped = sum(doubled) if x.i32[0] < 0 else 0
    return first, sum(a for a, _ in pairs), sum(backwards), sum(backwards), skipped, sum(doubled)


def list_changes_under_zip(x):
    items, total = [1, 2, 3], 0
    for _, item in zip(range(x.five), items, strict=False):
        items[2] = 50
        total += item
    return (total,)


def views_are_chosen(x):
    front, back = x.i32[0:2], x.i32[2:4]
    for _ in range(x.five):
        front[0] += 1
        front, back = back, front
    rest = x.rows
    while len(rest) > 1:
        rest = rest[1:]
    strided = x.i32[::2] if x.i32[1] < 0 else x.i32[:2]
    return front[0], back[0], rest[0], strided[2], len(strided)


class Countdown:
    def __init__(self, value):
        self.value, self.left = value, 2

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.value if self.value > self.left else 0


class Pair:
    def __init__(self, value):
        self.value = value

    def __getitem__(self, position):
        if position > 1:
            raise IndexError(position)
        return self.value if position < self.value else -1


def own_iterators(x):
    one = x.i32[2] + 1
    first, second = Pair(one)
    total = 0
    for item in Countdown(one):
        total += item
    return first, second, total, *Countdown(one), sum(Pair(one)), list(Countdown(one))[1]


def searches(x):
    return (
        next(j for j in range(x.five) if x.i32[j] == 0),
        next((item for item in x.i32 if item > 3), -1),
        next((j for j in range(x.five) if j > 9), -1),
        next(item * 2 for item in (3, 4)),
        math.prod(range(1, x.five)),
    )


def negated_indices(x):
    return sum(j * x.i32[-1 - j] for j in range(x.five)), x.rows[-x.i32[0]], x.rows[-x.i32[2]]


def types(x):
    match x.i32.dtype:
        case np.int32:
            matched = True
        case _:
            matched = False
    return (
        matched,
        x.f16.dtype == np.float16,
        x.f16.dtype != np.float16,
        np.dtype("f4") == x.f32[0].dtype,
        x.f32.dtype == "float32",
        x.f32.dtype == np.float64,
        x.u8.dtype in (np.int8, np.uint8),
        x.f16.dtype.kind == "f",
        np.finfo(x.f16.dtype).max,
        np.issubdtype(x.u8.dtype, np.integer),
        {np.dtype("f2"): 2}.get(x.f16.dtype, 0),
        np.isscalar(x.five),
    )


@pytest.mark.parametrize(
    "function",
    [
        narrow_operands,
        ranges,
        dynamic_extents,
        iterators_run_out,
        list_changes_under_zip,
        views_are_chosen,
        own_iterators,
        searches,
        negated_indices,
        types,
    ],
)
def test_means_what_python_means(device, function):
    assert_as_python(function)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_choice_hands_on_what_it_chose(device):
    assert_as_python(choices, rtol=1e-15)


def lesser_functions(x):
    a, b, c = x.f32
    return (
        *(function(a) for function in (math.acos, math.atanh, math.sinh, math.erfc, np.arcsin)),
        *(function(c) for function in (math.log10, math.cbrt, math.radians, np.sign)),
        *(function(b, c) for function in (math.atan2, math.hypot, math.fmod, np.copysign)),
        math.hypot(c * 1e30, b),
        np.sign(x.i32[1]),
    )


def test_the_lesser_functions_of_math_and_numpy(device):
    assert_as_python(lesser_functions, rtol=1e-6)


def test_a_type_is_torchs_too():
    torch = pytest.importorskip("torch")

    def tests(x):
        dtype = x.f16.dtype
        found = {torch.float32: 4, torch.float16: 2}.get(dtype)
        return dtype == torch.float16, dtype is torch.half, dtype in {torch.bfloat16}, found

    assert traced(tests)[:4].tolist() == [1, 1, 0, 2]
    assert torch.bfloat16 == nv.bf16 != torch.float16


def resumes_an_iterator(x):
    pairs = enumerate(range(x.five))
    for place, _ in pairs:
        if place == 2:
            break
    return (sum(place for place, _ in pairs),)


def changes_what_a_loop_goes_through(x):
    items, total = [1, 2, 3], 0
    for item in items:
        if x.i32[0] < 0:
            items = [7, 8, 9]
        items[2] = 10
        total += item
    return (total,)


def fills_a_cache_on_one_path(x):
    state = [1]
    cached = functools.cache(lambda: state[0])
    if x.i32[0] < 0:
        cached()
    state[0] = 7
    return (cached(),)


def chains_undecided_keys(x):
    table = {}
    if x.i32[0] < 0:
        table["key"] = 1
    return (len(list(itertools.chain.from_iterable([table]))),)


def updates_fragments_in_a_list(x):
    sums = [nv.zeros(2, nv.f32), nv.zeros(2, nv.f32)]
    for each in sums:
        each += 1


def updates_a_callers_fragment(x):
    def add_to(total):
        total += x.f32[0]

    add_to(nv.zeros(2, nv.f32))


def asks_for_its_variables(x):
    if x.i32[0] > 0:
        found = 3
    return (locals().get("found", -1),)


def adds_floats_to_integers(x):
    view = x.i32[:2]
    view += 0.5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: [len(str(x.five))], "can be printed, but not compared"),
        (lambda x: [f"{x.five:b}".count("1")], "can be printed, but not compared"),
        (lambda x: ["5" in str(x.five)], "can be printed, but not compared"),
        (lambda x: [range(x.five) == range(5)], "compare its bounds"),
        (lambda x: [isinstance(x.i32, np.ndarray)], "an array of any library"),
        (resumes_an_iterator, "may leave it early"),
        (changes_what_a_loop_goes_through, "what a loop goes through"),
        (fills_a_cache_on_one_path, "caches a function whose state changes"),
        (chains_undecided_keys, "set on only some paths"),
        (updates_fragments_in_a_list, "update would be lost"),
        (updates_a_callers_fragment, "update would be lost"),
        (asks_for_its_variables, "would miss variables"),
        (adds_floats_to_integers, "in place with floats"),
    ],
)
def test_what_cannot_be_told_is_refused(function, message):
    with pytest.raises(nv.TraceError, match=message) as refusal:
        traced(function)
    assert refusal.value.line.file == __file__


@pytest.mark.parametrize(
    ("risky", "error"),
    [
        (lambda x, n: 1 / n, ZeroDivisionError),
        (lambda x, n: x[2 - n], IndexError),
        (lambda x, n: math.log(n), ValueError),
        (lambda x, n: int(x[0] / n), OverflowError),
    ],
)
def test_an_error_that_python_would_catch_is_an_assertion(risky, error):
    def with_try(x, n):
        try:
            x[1] = risky(x, n)
        except error:
            x[1] = -1

    def with_suppress(x, n):
        with contextlib.suppress(error):
            x[1] = risky(x, n)

    for body in (with_try, with_suppress):
        x = np.float32([4, 0])
        run(body, x, 2)
        assert x[1] == pytest.approx(risky([4], 2))
        with pytest.raises(nv.KernelError, match=error.__name__):
            run(body, x, 0)
