"""Fragments as NumPy's arrays, beyond what the generated programs cover."""

import functools
import itertools
import math

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import integers, one_block, product


def computed(function, *arrays, like, **options):
    """`function` of the arrays as fragments, into an array of the shape and type of `like`."""

    def body(out, *arrays):
        tile.copy(function(*map(tile.load, arrays)), out)

    out = np.zeros_like(like)
    one_block(body, **options)(out, *arrays)
    return out


def tree_of(body, *arrays, **options):
    return one_block(body, **options).compile(*arrays).tree()


SQUARE = integers((64, 64), np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.sum(1)[:, :1].T,
        lambda x: x[:, :1] - x[:, :1].T,
        lambda x: x[:, ::2] + x[0, 63],
        lambda x: x[5][None] * x[:, 7, None],
        lambda x: x.reshape(4, 16, 64).transpose(1, 0, 2)[3],
        lambda x: np.where(x > 0, np.exp2(x), x[::-1] ** 2),
        lambda x: x[:6, :20].reshape(2, 3, 20).max(axis=(0, 2), keepdims=False),
        lambda x: x[:8, :4].var(1, keepdims=True) * x[:8, :4].prod(axis=1, keepdims=True),
        lambda x: x[:3, :10].clip(-1, 1).cumprod(1).swapaxes(0, 1).repeat(3, 1).ravel(),
        lambda x: x[:5].argmin(0, keepdims=False) + x[:1].squeeze(),
    ],
)
def test_numpy_spelling(device, function):
    class Keeping(np.ndarray):
        def sum(self, axis):
            return np.sum(np.asarray(self), axis, keepdims=True)

    expected = np.asarray(function(SQUARE.view(Keeping)))
    np.testing.assert_array_equal(computed(function, SQUARE, like=expected), expected)


def test_a_fragment_takes_fragments_and_run_time_slices_as_indices(device):
    def picked(x, at, arange):
        first = at[0, 0]
        along = x[arange(6)[:, None], at]
        return along + x[:, arange(19, 4, -5)] + x[:, first : first + 3] + x[2, first : first + 3]

    x, at = integers((6, 20), np.float32), np.int32([[7 - i, -1 - i, 3 - i] for i in range(6)])
    expected = picked(x, at, np.arange)
    found = computed(lambda x, at: picked(x, at, tile.arange), x, at, like=expected)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
def test_a_scan_down_the_rows_does_not_spill(device):
    def body(x, out):
        tile.copy(tile.load(x).cumsum(0), out)

    x, out = integers((93, 96), np.float32), np.zeros((93, 96), np.float32)
    one_block(body)(x, out)
    np.testing.assert_array_equal(out, x.cumsum(0))
    assert one_block(body).compile(x, out).spill_bytes == 0


def test_a_long_scan_carries_its_state_between_its_parts(device):
    def recurrence(a, b):
        return tile.scan((a, b), lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]))[1]

    a, b = integers(4500, np.int32) % 2 * 2 - 1, integers(4500, np.int32, seed=1)
    expected = a.cumprod() * (b * a.cumprod()).cumsum()
    np.testing.assert_array_equal(computed(recurrence, a, b, like=b), expected)


def then(first, second):
    """Two maps `x * a + b` of odd `a`, one after the other. Any change of order shows."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@pytest.mark.parametrize(
    ("shape", "axis", "block"),
    [((1, 5001), 1, 256), ((3, 1400), 1, 128), ((300, 20), 0, 512), ((50, 200), 0, 256)],
)
def test_scans_and_reductions_in_pieces_keep_their_order(device, shape, axis, block):
    def both(a, b):
        return tile.scan((a, b), then, axis)[1] ^ tile.reduce((a, b), then, axis)[1] << 1

    a, b = integers(shape, np.int32) | 1, integers(shape, np.int32, seed=1)
    lines = zip(a.swapaxes(0, axis), b.swapaxes(0, axis), strict=True)
    scanned = np.stack([line for _, line in itertools.accumulate(lines, then)], axis)
    expected = scanned ^ scanned.take([-1], axis) << 1
    np.testing.assert_array_equal(computed(both, a, b, like=b, block=block), expected)


@pytest.mark.parametrize(
    ("function", "shape", "block"),
    [
        (lambda x: x.cumsum(), (1, 16384), 128),
        (lambda x: x.cumsum(), (1, 16384), 512),
        (lambda x: x.cumsum(0), (100, 200), 256),
        (lambda x: x - tile.reduce(x, lambda p, q: p + q, 0), (512, 64), 512),
        (lambda x: (e := nv.exp(x - x.max())) * (1 / e.sum()), (1, 50257), 1024),
    ],
)
def test_folds_of_large_fragments_do_not_spill(function, shape, block):
    def body(x, out):
        tile.copy(function(tile.load(x)), out)

    x = np.zeros(shape, np.float32)
    assert one_block(body, block=block).compile(x, x.copy()).spill_bytes == 0


def test_stacks_of_matrices_multiply(device):
    def function(a, b, c):
        return tile.gemm(a, b, tile.gemm(tile.stack([c, -c]), c))

    a, b, c = integers((2, 16, 32)), integers((2, 32, 16), seed=1), integers((16, 16), seed=2)
    expected = product(a, b) + product(np.stack([c, -c]), c)
    np.testing.assert_array_equal(computed(function, a, b, c, like=expected), expected)


def test_what_is_stored_broadcasts(device):
    def body(x, codes, rows, columns, counts):
        rows[1:] = tile.load(x).sum(0)
        tile.copy(tile.load(x).sum(1), columns)
        tile.copy(1, counts[tile.load(codes)], reduce="add")

    x, codes = integers((6, 10), np.float32), np.uint8([3, 0, 3, 1, 3])
    (rows, columns), counts = np.zeros((2, 6, 10), np.float32), np.zeros(4, np.int32)
    one_block(body)(x, codes, rows, columns, counts)
    np.testing.assert_array_equal(rows, [np.zeros(10), *[x.sum(0)] * 5])
    np.testing.assert_array_equal(columns.T, [x.sum(1)] * 10)
    np.testing.assert_array_equal(counts, np.bincount(codes))
    with pytest.raises(nv.TraceError, match="cannot broadcast"):
        one_block(lambda x, out: tile.copy(tile.load(x[0]), out[: nv.block_id.x + 2]))(x, rows)


def test_a_nan_is_the_greatest(device):
    x = np.random.default_rng(0).standard_normal((3, 50)).astype(np.float32)
    x[1, [7, 30]], x[2, 4] = np.nan, -np.inf
    np.testing.assert_array_equal(computed(tile.sort, x, like=x), np.sort(x))
    falling = functools.partial(tile.sort, descending=True)
    np.testing.assert_array_equal(computed(falling, x, like=x), np.sort(x)[:, ::-1])
    places = np.stack([x.argmax(1), x.argmin(1)], 1)
    found = computed(lambda y: tile.concatenate([y.argmax(), y.argmin()], 1), x, like=places)
    np.testing.assert_array_equal(found, places)


def test_a_combining_function_may_branch(device):
    def longest(a, b):
        return a if a[0] >= b[0] else b

    x = integers((3, 40), np.int32)
    expected = x.argmax(1, keepdims=True)
    found = computed(lambda y: tile.reduce((y, y.indices(1)), longest)[1], x, like=expected)
    np.testing.assert_array_equal(found, expected)


def test_philox_gives_its_published_first_word(device):
    bits = computed(lambda _: tile.random_bits(0, tile.arange(2)), SQUARE, like=np.uint32([0, 0]))
    assert bits[0] == 0x6627E8D5 != bits[1]


def test_random_numbers_depend_only_on_their_counters(device):
    def body(out, seed):
        counters = tile.arange(4096).reshape(64, 64)
        tile.copy(tile.random(seed, counters), out[0])
        tile.copy(tile.random_normal(seed, counters.T).T, out[1])

    draws = np.zeros((3, 2, 64, 64), np.float32)
    for out, seed, block in zip(draws, (7, 7, 8), (128, 256, 128), strict=True):
        one_block(body, block=block)(out, seed)
    np.testing.assert_array_equal(draws[0], draws[1])
    assert (draws[0] != draws[2]).mean() > 0.99
    uniform, normal = draws[0]
    assert 0 <= uniform.min() and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.02
    assert abs(normal.mean()) < 0.06 and abs(normal.std() - 1) < 0.05


def test_a_loop_promotes_what_it_carries(device):
    def halves(x):
        total = tile.fragment((64, 64), nv.i32)
        for _ in nv.range(3):
            total += x / 2
        return total

    np.testing.assert_array_equal(computed(halves, SQUARE, like=SQUARE), 1.5 * SQUARE)


def test_a_python_float_reaches_f64_whole(device):
    def body(x, out, factor):
        tile.copy(tile.load(x) * (factor / 3) + 0.1, out)

    x, out = SQUARE.astype(np.float64) ** 0, np.zeros((64, 64))
    one_block(body)(x, out, 0.1)
    np.testing.assert_allclose(out, 0.1 / 3 + 0.1, rtol=1e-15)


def test_an_index_fragment_reads_and_writes_as_in_numpy(device):
    def body(x, ids, out, counts):
        at = tile.load(ids)
        out[at.T, at] = x[at, at.T] + 1
        tile.copy(tile.fragment(at.shape, fill=1), counts[at % 4], reduce="add")

    ids = np.random.default_rng(0).permutation(64).astype(np.int32)[:24]
    out, counts, expected = np.zeros_like(SQUARE), np.zeros(4, np.float32), np.zeros_like(SQUARE)
    expected[ids[:, None], ids] = SQUARE[ids, ids[:, None]] + 1
    one_block(body)(SQUARE, ids, out, counts)
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(counts, np.bincount(ids % 4))


@pytest.mark.parametrize("block", [128, 256])
def test_low_level_code_sees_an_accumulators_layout(device, block):
    def body(x, firsts, out):
        values = tile.load(x) + 1
        assert isinstance(values, nv.Fragment)
        firsts[nv.thread_id.x] = values.registers()[0]
        if nv.warp_id() == 1:
            (values * nv.lane_id()).store(out)

    x = np.arange(128 * 16, dtype=np.float32).reshape(128, 16)
    firsts, out = np.zeros(block, np.float32), np.zeros_like(x)
    one_block(body, block=block)(x, firsts, out)
    warp, lane = divmod(np.arange(block), 32)
    np.testing.assert_array_equal(firsts, x[16 * warp + lane // 4, lane % 4 * 2] + 1)
    rows, columns = np.indices((16, 16))
    np.testing.assert_array_equal(out[16:32], (x[16:32] + 1) * (rows % 8 * 4 + columns % 8 // 2))
    assert not out[:16].any()


def test_inline_ptx_takes_fragments(device):
    def halves(x):
        low, high = nv.asm(
            "and.b32 $0, $2, 1; shr.s32 $1, $2, 1;",
            "=&r,=r,r",
            x,
            dtype=(nv.i32, nv.i32),
            simulate=lambda a: (a & 1, a >> 1),
        )
        return 10 * low + high

    x = integers((64, 8), np.int32)
    np.testing.assert_array_equal(computed(halves, x, like=x), 10 * (x & 1) + (x >> 1))


@pytest.mark.parametrize(("shape", "block"), [((64, 512), 256), ((64, 272), 128), ((3, 16), 256)])
def test_a_product_of_any_width(device, shape, block):
    a, b = integers((shape[0], 16)), integers((16, shape[1]), seed=1)
    found = computed(tile.gemm, a, b, like=np.zeros(shape, np.float32), block=block)
    np.testing.assert_array_equal(found, product(a, b))


def test_a_row_takes_every_thread_and_whole_vectors():
    def body(x, out):
        row = tile.load(x).astype(nv.f32)
        tile.copy(row - row.max(), out)

    row = np.zeros(4096, np.float16)
    ptx = one_block(body, block=256).compile(row, row).ptx
    assert ptx.count("ld.global") == ptx.count("ld.global.v4.b32") == 2
    assert ptx.count("st.global") == ptx.count("st.global.v4.b32") == 2


def test_the_tree_shows_each_conversion():
    def body(x, out):
        values = tile.load(x)
        tile.copy(values.T + values[:, ::-1] + values[:, :32].reshape(32, 64)[0], out)

    tree = tree_of(body, SQUARE, SQUARE.copy())
    assert "f32[64, 64] (shared memory)" in tree
    assert "convert for extract: f32[64, 64] (shuffles)" in tree


def test_what_is_cheap_to_make_again_is_not_converted():
    def body(a, bias, out, other):
        row = tile.load(bias) * tile.arange(64)
        tile.copy(tile.gemm(tile.load(a), tile.load(a)) + row, out)
        tile.copy(tile.load(other) + row, other)

    half = SQUARE.astype(np.float16)
    assert "convert" not in tree_of(body, half, SQUARE[0], SQUARE, SQUARE.copy())


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
def test_narrow_values_stay_packed():
    def body(x, out, count):
        held = tile.load(x[0, 0:96, 0:512])
        for i in nv.range(count):
            tile.copy(held, out[i, 0:96, 0:512])

    x = np.zeros((2, 90, 504), np.float16)
    assert one_block(body).compile(x, x, 2).spill_bytes == 0


def test_a_spill_names_its_fragments():
    def body(x, out):
        held = tile.load(x)  # too large
        tile.copy(held - held.max(None), out)

    x = np.zeros((128, 320), np.float32)
    with pytest.warns(nv.PerformanceWarning, match=r"spills.*f32\[128, 320\] of line") as caught:
        one_block(body).compile(x, x)
    assert caught[0].lineno == body.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[:, nv.block_id.x :], "known only at run time"),
        (lambda x: x[70:], "takes nothing"),
        (lambda x: x.reshape(2, 2, 2, -1), "takes 1 to 3 axes"),
        (lambda x: x.reshape(5, -1), "cannot take the shape"),
        (lambda x: x + x[:3], "do not broadcast"),
        (lambda x: x[:, :3].view(nv.f64), "not whole numbers"),
        (lambda x: x[x > 0], "must hold integers"),
        (lambda x: x @ x, "write tile.gemm"),
        (lambda x: x.squeeze(0), "more than one element"),
        (lambda x: x.sum((1, -1)), "twice"),
        (lambda x: x.sum(2), "has no axis 2"),
        (lambda x: tile.concatenate([x, x[:, :8]]), "cannot be joined"),
        (lambda x: tile.reduce(x, lambda a, b: a + x), "cannot use fragments"),
        (lambda x: tile.scan((x, x), lambda a, b: a[0]), "must return 2 numbers"),
        (lambda x: tile.random(math.pi, x.indices(0)), "must be integers"),
        (lambda x: x + (x[:3] * nv.thread_id.x).sum(0), "depends on the thread's id"),
    ],
)
def test_refusal(function, reason):
    with pytest.raises(nv.TraceError, match=reason) as caught:
        computed(function, SQUARE, like=SQUARE)
    assert "lambda x" in caught.value.line.text


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("rows", [64, 41])
def test_a_wide_product_and_its_column_sums_do_not_spill(device, rows):
    def body(a, b, out):
        whole = tile.gemm(tile.load(a), tile.load(b))
        tile.copy(whole - whole.sum(0), out)

    a, b = integers((rows, 32), np.float16), integers((32, 256), np.float16)
    out, whole = np.zeros((rows, 256), np.float32), product(a, b)
    one_block(body)(a, b, out)
    np.testing.assert_array_equal(out, whole - whole.sum(0))
    assert one_block(body).compile(a, b, out).spill_bytes == 0


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_many_columns_fold_across_warps_in_order(device, dtype):
    def argmax_of_columns(a, b):
        return tile.gemm(a, b).astype(dtype).argmax(0)

    a, b = integers((50, 16), np.float16), integers((16, 160), np.float16)
    expected = product(a, b).argmax(0, keepdims=True)
    np.testing.assert_array_equal(computed(argmax_of_columns, a, b, like=expected), expected)
