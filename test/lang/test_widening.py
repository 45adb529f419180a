"""Python floats that reach an f64, and indices into large arrays, have all their 64 bits."""

import math

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run


def _in_a_loop(s, i, x):
    total = 0.0
    for k in range(i):
        total += s * k + 0.1
    return total * x


def _in_a_while(s, i, x):
    power, count = 0.3, 0
    while count < i:
        power, count = power * s if count else power / 7, count + 1
    return power + x


def _with_an_early_return(s, i, x):
    for k in range(i):
        if k == 2:
            return 0.7 / k
    return s


def _joining_an_f64(s, i, x):
    total = s
    for _ in range(i):
        total = total + x
    return total


@pytest.mark.parametrize(
    "function",
    [
        lambda s, i, x: s,
        lambda s, i, x: -s * 3 * x,
        lambda s, i, x: x * (0.1 if i > 2 else 0.2),
        lambda s, i, x: (i * 0.1 + 1 / i) * x,
        lambda s, i, x: float(i + 2**24) + x,
        lambda s, i, x: max(s, 1e-3) + abs(s) ** 1.5 + s**2 + 7.3 // s + 7.3 % s,
        lambda s, i, x: math.sqrt(i) + math.exp(s),
        lambda s, i, x: s * 1e-60 if s * 1e-60 > 0 else 1.0,
        lambda s, i, x: int(s * 1e9) + s * x,
        _in_a_loop,
        _in_a_while,
        _with_an_early_return,
        _joining_an_f64,
    ],
)
def test_python_floats_keep_their_bits(device, function):
    def body(s, i, x, out):
        out[0] = function(s, i[0], x[0])

    arguments = 0.1, np.int32([5]), np.float64([1.5]), np.zeros(1)
    run(body, *arguments)
    assert arguments[-1][0] == pytest.approx(function(0.1, 5, 1.5), rel=1e-14, abs=0)
    assert compiled(body, *arguments).cubin


def test_python_floats_in_fragments_shuffles_and_the_host(device):
    @nv.jit
    def scale(x, s):
        third = s / 3 if s > 0 else s

        @nv.kernel(grid=1, block=32)
        def kernel():
            passed = nv.shuffle(nv.thread_id.x * 0.1, 3)
            if nv.thread_id.x == 0:
                x[0:2] *= nv.vector([s, 0.7])[::-1]
                x[2], x[3] = third, passed

        kernel()

    for s in (0.1, 0.2, 1e-60):
        x = np.ones(4)
        scale(x, s)
        assert x.tolist() == [0.7, s, s / 3, 3 * 0.1]


def test_an_f32_stays_an_f32(device):
    def body(s, named, x, out):
        out[0], out[1], out[2] = s.astype(nv.f32), named * 3.0, x[0] * s
        out[3], out[4] = (nv.zeros(1, nv.f32) + s)[0], x.load(2, 0, fill=s)[1]
        out[5] = s

    tenth, out = np.float32(0.1), np.zeros(6)
    run(body, 0.1, tenth, np.float32([3]), out)
    assert out.tolist() == [*map(float, (tenth, tenth * 3, tenth * 3, tenth, tenth)), 0.1]


def test_a_kernel_without_an_f64_gets_none():
    def body(s, x):
        x[0] = (x[0] * s).astype(nv.f32) + nv.thread_id.x * 0.1

    mlir = compiled(body, 0.1, np.zeros(1, np.float32)).mlir
    assert "f64" not in mlir and "bitcast" not in mlir and "nvdsl.note" not in mlir


PAGE, PAGES = 1 << 16, (1 << 15) + 2
FAR = (PAGES - 1) * PAGE


def _chosen(pool, page):
    at = page * PAGE if page > 0 else 0
    return pool[nv.where(page > 1, at + 5, 0)]


def _counted(pool, page):
    total = 0
    for i in range(page * PAGE + 4, page * PAGE + 6):
        total += pool[i]
    return total


def _stepped(pool, page):
    last = 0
    for i in range(5, (page + 1) * PAGE, page * PAGE // 4):
        last = pool[i]
    return last


def _advanced(pool, page):
    at, end, last = page * PAGE, page * PAGE + 6, 0
    while at < end:
        last, at = pool[at], at + 1
    return last


def _guarded(pool, page):
    beyond = (page + 1) * PAGE
    return pool[beyond] if beyond < pool.shape[0] else pool[(page << 16) + 5]


@pytest.fixture(scope="module")
def pool():
    array = np.zeros(PAGES * PAGE, np.uint8)  # untouched pages take no memory
    array[FAR + 5] = 77
    return array


READS = [
    lambda pool, page: pool[page * PAGE + 5],
    lambda pool, page: pool[page * PAGE + nv.thread_id.x + 5],
    lambda pool, page: pool[page.astype(nv.u16) * 256 * 256 + 5],
    lambda pool, page: pool[page * PAGE : (page + 1) * PAGE][5],
    lambda pool, page: pool[page * PAGE :][5],
    lambda pool, page: pool.load(8, page * PAGE)[5],
    lambda pool, page: pool[(nv.vector([page, page]) * PAGE)[1] + 5],
    lambda pool, page: pool[max(page * PAGE * 4 // 4, 0) + 5],
    lambda pool, page: pool[page * 2 ** (page - page + 16) + 5],
    _chosen,
    _counted,
    _stepped,
    _advanced,
    _guarded,
]


@pytest.mark.parametrize("dynamic", [False, True])
def test_indices_into_a_large_array(pool, dynamic):
    @nv.jit(dynamic=dynamic)
    def gather(pool, table, bins, out):
        @nv.kernel(grid=1, block=1)
        def kernel():
            for i, read in enumerate(READS):
                out[i] = read(pool, table[0])
            hashed = table[0].astype(nv.u32) * 2654435761
            out[len(READS)] = bins[hashed >> 28]  # a small array's index still wraps
            out[len(READS) + 1] = table[0] * PAGE  # and so does what is no index

        kernel()

    table, out = np.int32([PAGES - 1]), np.zeros(len(READS) + 2, np.int64)
    arguments = pool, table, np.arange(16), out
    gather(*arguments)
    assert out.tolist() == [77] * len(READS) + [(PAGES - 1) * 2654435761 % 2**32 >> 28, FAR - 2**32]
    assert gather.compile(*arguments).cubin


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b,
        lambda a, b: -a * 30000 - b * 30000,
        lambda a, b: a << b // 3000,
        lambda a, b: -1 << b // 2000,
        lambda a, b: a ** (b // 20000),
        lambda a, b: int(a * 65536.0),
        lambda a, b: nv.cdiv(a - 70000 - 2**30 - 2**30, 2),
        lambda a, b: sum(a * 20000 for _ in range(b // 20000)),
    ],
)
def test_host_integers_do_not_overflow(function):
    @nv.jit
    def host(out, a, b):
        result = function(a, b)

        @nv.kernel(grid=1, block=1)
        def kernel():
            out[0] = result

        kernel()

    out = np.zeros(1, np.int64)
    host(out, 70000, 70001)
    assert out[0] == function(70000, 70001)


def test_the_host_wraps_only_unsigned_integers():
    @nv.jit
    def host(out, a):
        result = a * a * a

        @nv.kernel(grid=1, block=1)
        def kernel():
            out[0] = result

        kernel()

    out = np.zeros(1, np.uint64)
    host(out, np.uint64(2**30 + 1))
    assert int(out[0]) == (2**30 + 1) ** 3 % 2**64
    with pytest.raises(nv.ArgumentError, match="overflow 64 bits"):
        host(out, 2**30 + 1)
