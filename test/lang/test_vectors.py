"""One thread's fragments, and their vector loads and stores."""

import re

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run


@nv.jit(dynamic=True)
def double(x, out, *, count, boundary=16):
    if boundary:
        x, out = x.aligned(boundary), out.aligned(boundary)

    @nv.kernel(grid=x.shape[0], block=4)
    def kernel():
        row, start = nv.block_id.x, nv.thread_id.x * count
        out[row, start : start + count] = x[row, start : start + count].load() * 2

    kernel()


@pytest.mark.parametrize(
    ("dtype", "count", "boundary", "load"),
    [(nv.f32, 4, 16, "LDG.E.128"), (nv.bf16, 8, 16, "LDG.E.128"), (nv.f32, 2, 8, "LDG.E.64")],
)
def test_a_promise_leaves_one_load_and_no_test(device, dtype, count, boundary, load):
    x = np.arange(12 * count).reshape(3, -1).astype(dtype.numpy)
    out = np.zeros_like(x)
    double(x, out, count=count, boundary=boundary)
    assert (out == 2 * x).all()
    sass = double.compile(x, out, count=count, boundary=boundary).sass
    assert re.findall(r"LDG\.E\.?\d*", sass) == [load] and "ISETP" not in sass


@pytest.mark.parametrize(("pitch", "start"), [(17, 0), (20, 1)])
def test_misaligned_rows_work_without_a_promise_and_break_one(device, pitch, start):
    x = np.arange(3 * pitch, dtype=np.float32).reshape(3, -1)[:, start : start + 16]
    out = np.zeros((3, 16), np.float32)
    with pytest.raises(nv.ArgumentError, match="x .*16"):
        double(x, out, count=4)
    assert not out.any()
    double(x, out, count=4, boundary=None)
    assert (out == 2 * x).all()


def test_a_broken_promise_in_a_kernel_is_an_assertion():
    def body(x, start):
        x[:4] = x[start:].aligned()[:4].load()

    x = np.arange(12, dtype=np.float32)
    run(body, x, 4)
    assert x[:4].tolist() == [4, 5, 6, 7]
    with pytest.raises(nv.KernelError, match="multiple of 16 bytes"):
        run(body, x, 5)


def test_edges_are_filled_and_dropped(device):
    def body(x, out):
        at = nv.thread_id.x * 4
        x.load(4, at, fill=-1).store(out, at)

    x, whole = np.arange(5, dtype=np.float32), np.zeros(12, np.float32)
    run(body, x, whole[:10], threads=3)
    assert whole.tolist() == [0, 1, 2, 3, 4, -1, -1, -1, -1, -1, 0, 0]


@pytest.mark.parametrize("dtype", [nv.bool_, nv.u8, nv.e4m3, nv.f64])
def test_a_fragment_passes_through_every_kind_of_memory(device, dtype):
    def body(x, out):
        t = nv.thread_id.x
        block, own = nv.shared((2, 4), dtype), nv.local(4, dtype)
        block[t] = x[t]
        nv.sync_block()
        own[:] = block[1 - t]
        own[t] = 0
        out[t] = own

    x = (np.arange(8).reshape(2, 4) % 5).astype(dtype.numpy)
    out = np.zeros_like(x)
    run(body, x, out, threads=2)
    assert (out.astype(float) == x[::-1].astype(float) * (1 - np.eye(2, 4))).all()
    assert compiled(body, x, out, threads=2).cubin


def test_a_private_fragment_behaves_as_a_numpy_array(device):
    def compute(a, b, total):
        total += a[0][:, None] * b + a.T[::-1].reshape(2, 4)[1]
        return total - a[-1, 2]

    def body(a, b, out):
        total = nv.zeros((4, 4), nv.f32)
        for _ in nv.range(2):
            total = compute(a.load(), b.load(), total)
        out[...] = total

    a, b = np.arange(8, dtype=np.float32).reshape(2, 4), np.float32([3, 1, 4, 1])
    out = np.zeros((4, 4), np.float32)
    run(body, a, b, out)
    assert (out == compute(a, b, compute(a, b, np.zeros((4, 4))))).all()
    assert compiled(body, a, b, out).spill_bytes == 0


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: x.load()[nv.thread_id.x], "indices are constants"),
        (lambda x: x.load()[8], "out of bounds"),
        (lambda x: x.load()[3:3], "at least 1"),
        (lambda x: x.load() + x[:3].load(), "do not broadcast"),
        (lambda x: x[nv.thread_id.x :].load(), "run-time size"),
        (lambda x: x.aligned(12), "power of two"),
        (lambda x: x[::2].aligned(), r"strides are \(2,\)"),
        (lambda x: nv.Fragment.load(nv.Layout.interleaved((1, 8), (1, 8)), x[None]), "8 threads"),
        (lambda x: nv.Layout.interleaved((1, 8), (1, 3)), "do not divide"),
        (lambda x: nv.Layout((8,), [], [(8, 1, 1)]), "on axis 1"),
        (lambda x: nv.zeros((128, 128), nv.f32), "at most 4,096"),
    ],
)
def test_refusals(body, words):
    with pytest.raises(nv.TraceError, match=words):
        run(body, np.zeros(8, np.float32))


def test_view_of_another_width_is_numpys(device):
    @nv.jit
    def regroup(words, halves, longs):
        @nv.kernel(grid=1, block=1)
        def kernel():
            halves[:] = words.load().T.view(nv.f16)
            longs[:] = words.load().view(nv.u64)

        kernel()

    words = np.arange(16, dtype=np.float16).view(np.int32).reshape(2, 4)
    halves, longs = np.zeros((4, 4), np.float16), np.zeros((2, 2), np.uint64)
    regroup(words, halves, longs)
    assert np.array_equal(halves, words.T.copy().view(np.float16))
    assert np.array_equal(longs, words.view(np.uint64))
    with pytest.raises(nv.TraceError, match="whole elements"):
        regroup(words[:, :3], halves[:3], longs)
