"""A poll sees only what the oldest value that passes its test carries, and all of that."""

import numpy as np
import pytest

import nvdsl as nv


def zeros(*shape):
    return np.zeros(shape, np.int32)


# For each way to test a flag: what a writer does to it, and whether `n` of them seem to be done.
TESTS = {
    "bits": (lambda i: 1 << i, lambda flag, n: flag & (1 << n) - 1 == (1 << n) - 1),
    "high half": (lambda i: 1 << 16, lambda flag, n: n <= flag >> 16),
    "unsigned": (lambda i: 1, lambda flag, n: flag.view(nv.u32).astype(nv.i64) >= n),
    "countdown": (lambda i: -1, lambda flag, n: 3 + flag <= 3 - n),
}


@pytest.mark.parametrize("reader", [0, 3])
@pytest.mark.parametrize("name", TESTS)
def test_a_wait_for_too_few_writers_is_reported(name, reader):
    share, is_done = TESTS[name]

    @nv.jit
    def gather(parts, flag, out, awaited):
        @nv.kernel(grid=4, block=1)
        def kernel():
            if nv.block_id.x == reader:
                while not is_done(nv.atomic_load(flag, 0), awaited[0]):
                    pass
                out[0] = sum(parts[i] for i in range(3))
            else:
                i = nv.block_id.x - (reader == 0)
                parts[i] = 1
                nv.atomic_add(flag, 0, share(i), order="release")

        kernel()

    gather(zeros(3), zeros(1), out := zeros(1), np.int32([3]))
    assert out == 3
    with pytest.raises(nv.RaceError, match="earlier value"):
        gather(zeros(3), zeros(1), zeros(1), np.int32([2]))


@pytest.mark.parametrize("seed", ["0", "1"])
def test_a_barrier_whose_flag_goes_back_and_forth_is_silent(device, monkeypatch, seed):
    monkeypatch.setenv("NVDSL_SIM_SEED", seed)

    @nv.jit
    def rotate(x, count, sense):
        @nv.kernel(grid=3, block=64)
        def kernel():
            block = nv.block_id.x
            for turn in nv.range(4):
                x[turn + 1, block] = x[turn, (block + 1) % 3]
                nv.sync_block()
                if nv.thread_id.x == 32 * (turn % 2):
                    if nv.atomic_add(count, 0, 1, order="acq_rel") == 2:
                        nv.atomic_store(count, 0, 0, order="relaxed")
                        nv.atomic_store(sense, 0, 1 - turn % 2)
                    while nv.atomic_load(sense, 0) == turn % 2:
                        pass
                nv.sync_block()

        kernel()

    x = zeros(5, 3)
    x[0] = 1, 2, 3
    rotate(x, zeros(1), zeros(1))
    assert x[4].tolist() == [2, 3, 1]


def test_a_scan_that_looks_back_is_silent(device):
    @nv.jit
    def scan(own, prefixes, states, tickets):
        @nv.kernel(grid=len(own), block=1)
        def kernel():
            i = nv.atomic_add(tickets, 0, 1)
            own[i] = total = i + 1
            nv.atomic_store(states, i, 1)
            other = i - 1
            while other >= 0:
                while nv.atomic_load(states, other) == 0:
                    pass
                if nv.atomic_load(states, other) == 2:
                    total += prefixes[other]
                    break
                total += own[other]
                other -= 1
            prefixes[i] = total
            nv.atomic_store(states, i, 2)

        kernel()

    scan(zeros(5), prefixes := zeros(5), zeros(5), zeros(1))
    assert prefixes.tolist() == [1, 3, 6, 10, 15]
