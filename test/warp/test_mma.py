"""Every form of mma.sync and mma.sp, exact against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nvdsl as nv

STORED = {"f16": np.float16, "bf16": bfloat16, "tf32": np.float32, "f64": np.float64}
RANGES = {"s8": (-128, 128), "u8": (0, 256), "s4": (-8, 8), "u4": (0, 16), "b1": (0, 2)}


def forms(shapes, *types, **options):
    return [nv.MMA(shape, *types, **options) for shape in shapes.split()]


DENSE = [
    *forms("m8n8k4 m16n8k8 m16n8k16", "f16"),
    *forms("m8n8k4 m16n8k8 m16n8k16", "f16", accumulator=nv.f16),
    *forms("m16n8k8 m16n8k16", "bf16"),
    *forms("m16n8k4 m16n8k8", "tf32"),
    *forms("m8n8k4", "f64"),
    *forms("m8n8k16 m16n8k16 m16n8k32", "s8"),
    *(nv.MMA("m16n8k32", a, b) for a, b in [("u8", "u8"), ("s8", "u8"), ("u8", "s8")]),
    *forms("m8n8k32 m16n8k32 m16n8k64", "s4"),
    *(nv.MMA("m8n8k32", a, b) for a, b in [("u4", "u4"), ("s4", "u4"), ("u4", "s4")]),
    *forms("m8n8k128 m16n8k128 m16n8k256", "b1"),
    *forms("m8n8k128 m16n8k256", "b1", xor=True),
]
SPARSE = [
    *forms("m16n8k16 m16n8k32", "f16", sparse=True),
    *forms("m16n8k16 m16n8k32", "bf16", sparse=True),
    *forms("m16n8k16", "f16", sparse=True, accumulator=nv.f16),
]


def name(mma):
    words = [mma.shape, mma.a, mma.b, mma.accumulator, mma.xor and "xor", mma.sparse and "sparse"]
    return "-".join(str(word) for word in words if word)


@nv.jit
def multiply(a, b, c, d, metadata=None, *, mma):
    """Two warps, each with half of the rows."""
    half = c.shape[0] // 2

    @nv.kernel(grid=1, block=64)
    def kernel():
        rows = slice(half * nv.warp_id(), half * nv.warp_id() + half)
        d[rows] = mma(a[rows], b, c[rows], metadata=None if metadata is None else metadata[rows])

    kernel()


def stored(x, kind):
    """Rows of whole numbers, as the instruction reads them."""
    if kind == "b1":
        return np.packbits(x, axis=1, bitorder="little")
    if kind in ("s4", "u4"):
        return (x[:, ::2] & 15 | x[:, 1::2] << 4).astype(np.uint8)
    return x.astype({"s8": np.int8, "u8": np.uint8, **STORED}[kind])


def problem(mma):
    """A, B transposed and C, two steps or more along each axis."""
    rng, depth = np.random.default_rng(1), 2 * int(mma.shape.partition("k")[2])
    a, b = (rng.integers(*RANGES.get(x, (-4, 5)), (n, depth)) for x, n in types_and_rows(mma))
    total = np.int32 if mma.a in RANGES else np.float64 if mma.a == "f64" else np.float32
    return a, b, rng.integers(-9, 10, (64, 32)).astype(np.float16 if mma.accumulator else total)


def types_and_rows(mma):
    return (mma.a, 64), (mma.b or mma.a, 32)


def arguments(mma, a, b, c):
    left, right = stored(a, mma.a), stored(b, mma.b or mma.a).T
    left, metadata = nv.pack_sparse(left) if mma.sparse else (left, None)
    return left, right, c, np.zeros_like(c), metadata


def two_of_four(a):
    """Every pair of places occurs, and so do groups with one element or none."""
    order = np.random.default_rng(2).random((len(a), a.shape[1] // 4, 4)).argsort(axis=2)
    return a * (order < 2).reshape(a.shape)


def case(mma):
    rare = mma.shape in ("m8n8k16", "m16n8k4", "m16n8k64", "m8n8k128", "m16n8k128")
    return pytest.param(mma, id=name(mma), marks=[pytest.mark.slow] * rare)


@pytest.mark.parametrize("mma", [case(mma) for mma in DENSE + SPARSE])
def test_exact(device, mma):
    a, b, c = problem(mma)
    a = two_of_four(a) if mma.sparse else a
    given = arguments(mma, a, b, c)
    multiply(*given, mma=mma)
    product = (a[:, None] != b).sum(axis=2) if mma.xor else a @ b.T
    np.testing.assert_array_equal(given[3], product + c)


def test_every_form_becomes_its_instruction():
    """All in one kernel, since ptxas is slow to start."""

    @nv.jit
    def every_form(*arrays):
        @nv.kernel(grid=1, block=32)
        def kernel():
            for mma, operands in zip(DENSE + SPARSE, arrays, strict=True):
                roles = ["a", "b", "c", "c", "metadata"][: 4 + mma.sparse]
                a, b, c, d, *metadata = (
                    x[tuple(map(slice, mma.layout(role).shape))]
                    for x, role in zip(operands, roles, strict=False)
                )
                d[:] = mma(a, b, c, metadata=metadata[0] if metadata else None)

        kernel()

    problems = [(mma, *problem(mma)) for mma in DENSE + SPARSE]
    compiled = every_form.compile(*(arguments(m, 0 * a, b, c) for m, a, b, c in problems))
    assert compiled.mlir.count("nvvm.mma.sync") == len(DENSE)
    assert compiled.mlir.count("nvvm.mma.sp.sync") == len(SPARSE)
    found = [line.split()[0] for line in compiled.ptx.splitlines() if line.startswith("\tmma.")]
    for mma, instruction in zip(DENSE + SPARSE, found, strict=True):
        start = "mma.sp::ordered_metadata" if mma.sparse else "mma"
        assert instruction.startswith(f"{start}.sync.aligned.{mma.shape}.row.col.")
        assert f".{mma.a}.{mma.b or mma.a}." in instruction
        assert ("xor.popc" in instruction) == mma.xor
    assert compiled.cubin


@pytest.mark.parametrize("saturate", [False, True])
def test_integer_overflow(device, saturate):
    a, b = np.full((32, 32), 127, np.int8), np.full((32, 8), 127, np.int8)
    a[16:] = -127
    c = np.repeat(np.int32([2**31 - 5, 5 - 2**31]), 16 * 8).reshape(32, 8)
    d = np.zeros_like(c)
    multiply(a, b, c, d, mma=nv.MMA("m16n8k32", nv.i8, saturate=saturate))
    exact = a.astype(np.int64) @ b + c
    np.testing.assert_array_equal(
        d, (exact.clip(-(2**31), 2**31 - 1) if saturate else exact).astype("i4")
    )


def test_tf32_ignores_the_low_13_bits(device):
    a = np.random.default_rng(3).standard_normal((32, 8), np.float32)
    d = np.zeros_like(a)
    multiply(a, np.eye(8, dtype=np.float32), d.copy(), d, mma=nv.MMA("m16n8k8", nv.f32))
    np.testing.assert_array_equal(d, (a.view(np.int32) & -(2**13)).view(np.float32))


def test_a_result_is_a_fragment_and_can_be_the_next_a(device):
    mma = nv.MMA("m16n8k16", nv.f16)

    @nv.jit
    def chain(q, k, v, out):
        @nv.kernel(grid=1, block=32)
        def kernel():
            scores = mma(q, k.T)
            scores = nv.where(scores.indices(1) <= scores.indices(0), scores - scores.max(), 0)
            out[:] = mma(scores[16:, :].astype(nv.f16), v)

        kernel()

    q, k, v = np.random.default_rng(4).integers(-2, 3, (3, 32, 16)).astype(np.float16)
    out = np.zeros((16, 16), np.float32)
    chain(q, k, v, out)
    scores = q.astype(np.float32) @ k.T
    np.testing.assert_array_equal(out, np.tril(scores - scores.max(1, keepdims=True))[16:] @ v)


def test_pack_sparse_by_hand():
    a = np.float16([[0, 1, 0, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, np.nan]])
    values, metadata = nv.pack_sparse(a)
    np.testing.assert_array_equal(values, [[1, 2, 3, 0, 0, 0, 0, np.nan]])
    assert metadata.dtype == np.uint16 and metadata.tolist() == [[0b1100_0100_0100_1101]]
    assert [x.shape for x in nv.pack_sparse(np.zeros((0, 32)))] == [(0, 16), (0, 2)]
    a[0, 5:7] = 1
    with pytest.raises(nv.ArgumentError, match=r"a\[0, 4:8\]"):
        nv.pack_sparse(a)
    with pytest.raises(nv.ArgumentError, match="multiple of 16"):
        nv.pack_sparse(a[:, :8])


def test_the_checker_reports_undefined_metadata():
    mma = SPARSE[0]
    a, b, c = problem(mma)
    given = arguments(mma, two_of_four(a), b, c)
    given[4][9, 0] = 0x4454
    with pytest.raises(nv.KernelError, match=r"\[1, 1\] for group 1 of row 9"):
        multiply(*given, mma=mma)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: nv.MMA((16, 8, 16), nv.f16), "spelled like"),
        (lambda: nv.MMA("m16n8k32", nv.f16), "it has m8n8k4, m16n8k8, m16n8k16"),
        (lambda: nv.MMA("m16n8k16", nv.f16, nv.bf16), "f16 by bf16"),
        (lambda: nv.MMA("m16n8k32", "s8", "s4"), "s8 by s4"),
        (lambda: nv.MMA("m16n8k16", nv.i32), "not i32"),
        (lambda: nv.MMA("m16n8k16", nv.bf16, accumulator=nv.f16), "accumulates in f32"),
        (lambda: nv.MMA("m16n8k32", nv.i8, sparse=True), "f16 or bf16"),
        (lambda: nv.MMA("m16n8k16", nv.f16, saturate=True), "saturate is for"),
        (lambda: nv.MMA("m16n8k16", nv.f16, xor=True), "xor is for"),
        (lambda: nv.MMA("m16n8k16", nv.f16).layout("a", (24, 16)), r"multiples of \(16, 16\)"),
        (lambda: nv.MMA("m16n8k16", nv.f16).layout("metadata"), "operands a, b, c"),
    ],
)
def test_forms_that_do_not_exist(make, message):
    with pytest.raises(nv.Error, match=message):
        make()


@pytest.mark.parametrize(
    "misuse, threads, message",
    [
        (lambda mma, x: mma(x, x[:16]), 32, "shapes of an MMA's operands disagree"),
        (lambda mma, x: mma(x, x, mma.zeros((16, 8))), 32, "disagree"),
        (lambda mma, x: mma(x, x, x), 32, "takes f32 there"),
        (lambda mma, x: mma(x, mma.load("a", x)), 32, "not laid out as this MMA's b"),
        (lambda mma, x: mma(x, 2), 32, "a tile or an array"),
        (lambda mma, x: mma(x, x, metadata=x), 32, "sparse=True"),
        (lambda mma, x: mma(x, x), 48, "whole warps"),
    ],
)
def test_misuse_is_refused(misuse, threads, message):
    @nv.jit
    def host(x):
        @nv.kernel(grid=1, block=threads)
        def kernel():
            misuse(nv.MMA("m16n8k16", nv.f16), x)

        kernel()

    with pytest.raises(nv.Error, match=message):
        host(np.zeros((32, 32), np.float16))


def test_the_checker_reports_half_a_warp():
    @nv.jit
    def host(x, out):
        @nv.kernel(grid=1, block=32)
        def kernel():
            if nv.thread_id.x < 16:
                out[:] = nv.MMA("m16n8k16", nv.f16)(x, x)

        kernel()

    with pytest.raises(nv.KernelError, match="mma.sync"):
        host(np.zeros((16, 16), np.float16), np.zeros((16, 16), np.float32))
