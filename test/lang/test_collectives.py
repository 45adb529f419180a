"""Shuffles, votes and reductions."""

import functools

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run


@pytest.mark.parametrize("dtype", [nv.u8, nv.i32, nv.i64, nv.bf16, nv.f32, nv.f64, nv.bool_])
def test_shuffles(device, dtype):
    def body(x, out):
        t = nv.thread_id.x
        out[0, t] = nv.shuffle(x[t], 31 - t % 32)
        out[1, t] = nv.shuffle_xor(x[t], 5)
        out[2, t] = nv.shuffle_up(x[t], 3)
        out[3, t] = nv.shuffle_down(x[t], 3)

    t = np.arange(64)
    x = (t % 3 * ((t << 33) + t)).astype(dtype.numpy)
    out = np.zeros((4, 64), dtype.numpy)
    run(body, x, out, threads=64)
    sources = [t ^ 31, t ^ 5, np.where(t % 32 < 3, t, t - 3), np.where(t % 32 > 28, t, t + 3)]
    assert (out == x[np.array(sources)]).all()


def test_votes(device):
    def body(out):
        t = nv.thread_id.x
        mask = nv.ballot(t % 31 == 0)
        answers = mask, mask.bit_count(), nv.warp_any(t == 40), nv.warp_all(t != 40)
        out[t, :] = nv.vector(answers)

    out = np.zeros((64, 4), np.int64)
    run(body, out, threads=64)
    assert (out[:32] == [2**31 + 1, 2, 0, 1]).all() and (out[32:] == [2**30, 1, 1, 0]).all()
    assert "vote.sync.ballot" in compiled(body, out, threads=64).ptx


@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_warp_reduction_of_a_fragment(device, lanes):
    def body(x, out):
        t = nv.thread_id.x
        out[t] = nv.warp_reduce(x[t].load(), max, lanes=lanes)

    x = np.random.default_rng(0).standard_normal((64, 2), np.float32)
    out = np.zeros_like(x)
    run(body, x, out, threads=64)
    assert (out == x.reshape(-1, lanes, 2).max(1).repeat(lanes, 0)).all()


@pytest.mark.parametrize("threads", [32, 96, 192, 1024])
def test_block_reductions_in_a_loop(device, threads):
    def better(a, b):
        return a if a[0] > b[0] or (a[0] == b[0] and a[1] < b[1]) else b

    def body(x, out):
        t = nv.thread_id.x
        for row in nv.range(3):
            out[0, row, t] = nv.block_reduce(x[row, t])
            out[1, row, t] = nv.block_reduce((x[row, t], t), better)[1]

    x = np.random.default_rng(0).integers(0, 50, (3, threads)).astype(np.float32)
    out = np.zeros((2, *x.shape), np.float32)
    run(body, x, out, threads=threads)
    assert (out == np.array([x.sum(1), x.argmax(1)])[..., None]).all()


@pytest.mark.parametrize(
    ("body", "threads", "words"),
    [
        (lambda: nv.warp_reduce(1.0), 48, "multiple of that, not 48"),
        (lambda: nv.warp_reduce(1.0, lanes=3), 32, "power of two"),
        (lambda: nv.shuffle(1.0, 32), 32, "from 0 to 31"),
        (lambda: nv.shuffle("a", 0), 32, "threads exchange numbers"),
    ],
)
def test_refusals(body, threads, words):
    with pytest.raises(nv.Error, match=words):
        run(body, threads=threads)


def test_a_reduction_after_some_lanes_returned_is_reported():
    def body(out):
        if nv.thread_id.x >= 20:
            return
        out[0] = nv.warp_reduce(nv.thread_id.x)

    with pytest.raises(nv.KernelError, match="has exited"):
        run(body, np.zeros(1, np.int32), threads=32)


@pytest.mark.parametrize("threads", [32, 192])
def test_a_fold_keeps_the_order_of_the_threads(device, threads):
    def compose(f, g):  # of x -> f[0] * x + f[1], and then g
        return f[0] * g[0] % 251, (f[1] * g[0] + g[1]) % 251

    def body(maps, out):
        t = nv.thread_id.x
        out[t, 0], out[t, 1] = nv.block_reduce((maps[t, 0], maps[t, 1]), compose)

    maps = np.random.default_rng(0).integers(1, 251, (threads, 2), np.int32)
    out = np.zeros_like(maps)
    run(body, maps, out, threads=threads)
    assert (out == functools.reduce(compose, maps.tolist())).all()
