"""Atomic operations."""

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run

UPDATES = [
    (nv.atomic_add, np.add, [nv.i32, nv.u64, nv.f16, nv.bf16, nv.f32, nv.f64]),
    (nv.atomic_max, np.maximum, [nv.i32, nv.u32, nv.f32]),
    (nv.atomic_min, np.minimum, [nv.i64, nv.u64, nv.f64]),
    (nv.atomic_and, np.bitwise_and, [nv.i32]),
    (nv.atomic_or, np.bitwise_or, [nv.u32]),
    (nv.atomic_xor, np.bitwise_xor, [nv.i64]),
]


@pytest.mark.parametrize(
    ("atomic", "ufunc", "dtype"), [(a, u, d) for a, u, dtypes in UPDATES for d in dtypes]
)
def test_updates_of_a_reversed_view(device, atomic, ufunc, dtype):
    def body(x, out):
        i = nv.block_id.x * 32 + nv.thread_id.x
        atomic(out[::-1], (i % 4, 1), x[i])

    x = np.random.default_rng(0).integers(-5, 6, 64).astype(dtype.numpy)
    out = np.full((4, 3), 3, dtype.numpy)
    expected = out.copy()
    ufunc.at(expected[::-1, 1], np.arange(64) % 4, x)
    run(body, x, out, threads=32, blocks=2)
    assert (out == expected).all()
    assert compiled(body, x, out, threads=32, blocks=2).cubin


@pytest.mark.parametrize("dtype", [nv.f16, nv.bf16, nv.f32, nv.f64])
def test_only_f32_sums_in_global_memory_flush_subnormals(device, dtype):
    def body(x, out):
        t, cells = nv.thread_id.x, nv.shared(3, dtype)
        cells[t] = out[1, t]
        nv.atomic_add(out, (0, t), x[t])
        nv.atomic_add(cells, t, x[t])
        out[1, t] = cells[t]

    least = ml_dtypes.finfo(dtype.numpy).smallest_normal
    x, start = (np.array([[0.25, 0, -1], [0, 0.5, 1.5]]) * least).astype(dtype.numpy)
    out = np.stack([start, start])
    run(body, x, out, threads=3)
    exact = [0.25, 0.5, 0.5]
    assert (out.astype(np.float64) / least).tolist() == [
        [0] * 3 if dtype is nv.f32 else exact,
        exact,
    ]


def test_old_values_in_shared_memory(device):
    def body(out):
        t, cells = nv.thread_id.x, nv.shared(3, nv.i32)
        if t < 3:
            cells[t] = -1
        nv.sync_block()
        out[0, t] = nv.atomic_add(cells, 0, 1)
        out[1, t] = nv.atomic_exchange(cells, 1, t)
        out[2, t] = nv.atomic_compare_exchange(cells, -1, -1, t)

    out = np.zeros((3, 64), np.int32)
    run(body, out, threads=64)
    assert sorted(out[0]) == list(range(-1, 63))
    assert len(set(out[1])) == 64 and out[1].min() == -1
    (winner,) = np.flatnonzero(out[2] == -1)
    assert set(out[2]) == {-1, winner}
    assert "cas.b32" in compiled(body, out, threads=64).ptx


def test_a_flag_hands_data_to_another_block(device):
    def body(flag, data):
        if nv.block_id.x == 0:
            data[0] = 7
            nv.atomic_store(flag, 0, 1)
        else:
            while nv.atomic_load(flag, 0) == 0:
                pass
            data[1] = data[0]

    flag, data = np.zeros(1, np.int32), np.zeros(2, np.int32)
    run(body, flag, data, blocks=2)
    assert data.tolist() == [7, 7]
    ptx = compiled(body, flag, data, blocks=2).ptx
    assert "ld.acquire.gpu" in ptx and "st.release.gpu" in ptx


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: nv.atomic_add(x[0, 0], 0, 1), "an array and then an index"),
        (lambda x: nv.atomic_add(x, 0, 1), "does not select one element"),
        (lambda x: nv.atomic_or(x, (0, 0), 1), "takes i32, u32, i64, u64"),
        (lambda x: nv.atomic_add(nv.local(2, nv.f32)[1:], 0, 1), "one thread's"),
        (lambda x: nv.atomic_add(x, (0, nv.thread_id.x + 2), 1), r"\[0, 2\] of"),
    ],
)
def test_refusals(body, words):
    with pytest.raises(nv.Error, match=words):
        run(body, np.zeros((2, 2), np.float32))
