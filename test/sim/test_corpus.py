"""Every broken kernel of the corpus gets its diagnosis, and every correct twin none."""

import pytest

from nvdsl import DeadlockError, KernelError, MemoryAccessError, RaceError

from .corpus import CHECKS

SEEDS = range(4)

# By kernel and bug: the error, then what its text must hold. Reports quote their source lines.
DIAGNOSES = {
    "reverse": {
        "no barrier": (RaceError, "of buffer", "buffer[t] = x", "out[t] =", "a block barrier"),
        "warp barrier": (RaceError, "bytes 252-255", "thread 63 writes", "thread 0 reads"),
        "half written": (MemoryAccessError, "byte 128 of buffer, which nothing has", "out[t] ="),
        "global bounds": (MemoryAccessError, "thread 63 reads [64] of x", "buffer[t] = x"),
        "shared bounds": (MemoryAccessError, "thread 0 reads [64] of buffer", "out[t] ="),
    },
    "rotate_twice": {
        "overwritten": (RaceError, "value = ring", "ring[t] = value", "lanes of a warp"),
    },
    "row_sums": {
        "column bounds": (MemoryAccessError, "[0, 32] of sums, which has shape (2, 32)"),
        "blocks share": (RaceError, "bytes 0-3 of out", "block (0, 0, 0)", "block (1, 0, 0)"),
    },
    "broadcast": {
        "lanes differ": (RaceError, "write different values", "out[0] ="),
        "division": (KernelError, "divided by zero", "// divisor"),
        "assertion": (KernelError, "thread 63", "too many threads"),
    },
    "load_box": {
        "no wait": (RaceError, "of box", "tma.load", "= box[row", "landed[0]"),
        "one warp waits": (RaceError, "thread 32 reads", "landed[0]"),
        "clamped bytes": (DeadlockError, "expects 1,024 bytes, 2,048 were sent by line"),
        "extra bytes": (DeadlockError, "expects 2,176 bytes, 2,048 were sent", "try_wait(0)"),
        "count": (DeadlockError, "phase 0 (parity 0) of landed[0]", "2 arrivals, 1 came from"),
        "all arrive": (KernelError, "landed[0] gets more than the 1 arrival", ".arrive(size)"),
        "never initialised": (DeadlockError, "landed[0], which nothing has initialised"),
        "coordinate": (MemoryAccessError, "byte 4; that must be a multiple of 16", "tma.load"),
        "exit": (RaceError, "may exit", "tma.load", "Wait for the load"),
    },
    "lone_barrier": {
        "no fence": (RaceError, "total += slots", "tma.load", "follows the read"),
        "ring parity": (RaceError, "bytes 128-131 of slots", "for parity 0", "once phase 0"),
    },
    "store_rows": {
        "no fence": (RaceError, "row[0, t] =", "tma.store", "no proxy fence"),
        "early fence": (RaceError, "no proxy fence"),
        "one fence": (RaceError, "Each writer needs nv.fence_proxy()"),
        "no barrier": (RaceError, "thread 32 writes", "a TMA store from thread 0 reads"),
        "no commit": (RaceError, "tma.store", "row[0, t] =", "must commit it"),
        "still draining": (RaceError, "tma.store", "row[0, t] =", "wait_group.read"),
        "only one knows": (RaceError, "thread 32 writes", "a barrier must pass that on"),
        "exit": (RaceError, "may exit", "tma.store"),
        "misaligned": (MemoryAccessError, "16 bytes past a 128-byte boundary", "tma.store"),
    },
    "read_back": {
        "read is not written": (RaceError, "of out", "out[t] *= 2", "(cp.async.bulk.wait_group)"),
    },
    "multiply_written": {
        "no fence": (RaceError, "of left", "left[i, t % 16] =", "matmul_async", "no proxy fence"),
        "no barrier": (RaceError, "a wgmma from threads 0-127 reads", "a block barrier"),
        "operand changed": (RaceError, "matmul_async", "left[0, 0] = 1.0", "wgmma.wait_group"),
        "early read": (RaceError, "an accumulator", "result.wait", "leaves 1 group running"),
        "no commit": (RaceError, "an accumulator", "in no committed group"),
        "divergent": (DeadlockError, "which threads 64-127 must also reach"),
    },
    "multistage": {
        "early refill": (RaceError, "bytes 0-2047 of lefts", "total.mma", "load_a.load"),
    },
    "persistent": {
        "phase lost": (DeadlockError, "consumer (threads 128-255) waits", "of full["),
        "first lap": (DeadlockError, "producer (thread 0) waits for phase 0", "of empty[0]"),
        "no release": (DeadlockError, "of empty[0]", "1 arrival, none came"),
        "release count": (DeadlockError, "128 arrivals, 1 came from line"),
        "missing load": (DeadlockError, "expects 2,560 bytes, 2,048 were sent"),
        "no acquire": (RaceError, "of lefts", "a TMA load from producer", "released it"),
        "early release": (RaceError, "a wgmma from consumer", "a TMA load from producer"),
    },
    "stream": {
        "early release": (RaceError, "of rows", "total += rows", "tma.load", "release"),
        "extra step": (DeadlockError, "phase 2 (parity 0) of ring.full[0]", "Exited: producer"),
    },
    "multicast": {
        "local release": (RaceError, "of rights", "block (0, 0, 0)", "block (1, 0, 0)"),
        "no drain": (RaceError, "may exit", "arrives on ring.empty[", "ring.release()"),
    },
    "ping_pong": {
        # The load that the read races with may never be issued.
        "no turns": ((RaceError, MemoryAccessError), "of lefts", "total.mma"),
    },
    "split_sum": {
        "first overwrites": (RaceError, "of out", "atomically updates", "Blocks run in any order"),
    },
    "hand_over": {
        "count": (DeadlockError, "named barrier 1", "expects 96 threads, 64 came from lines"),
        "arrive only": (RaceError, "of buffer", "buffer[lane] = x", "out[lane] ="),
    },
    "roles_meet": {
        "barrier in a role": (DeadlockError, "the block's barrier", "missing: threads 0-127"),
    },
    "swap_blocks": {
        "block barrier": (RaceError, "mailbox[rank, t] =", "a cluster barrier"),
        "no arrive": (DeadlockError, "cluster's barrier", "missing: threads 0-31 of block (1,"),
    },
    "signal_twice": {
        "answers early": (DeadlockError, "thread 128 waits for", "ready[0].try_wait(0)"),
    },
    "late_initialisation": {
        "unseen": (RaceError, "race on meet[0]", ".init(64", "thread 32 arrives on it"),
    },
}


@pytest.mark.parametrize("kernel", CHECKS)
def test_the_twin_is_silent_and_right(kernel, monkeypatch):
    assert kernel in DIAGNOSES
    for seed in SEEDS:
        monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
        CHECKS[kernel](None)


@pytest.mark.parametrize(("kernel", "bug"), [(k, bug) for k in DIAGNOSES for bug in DIAGNOSES[k]])
def test_the_bug_is_diagnosed_under_every_schedule(kernel, bug, monkeypatch):
    error, *phrases = DIAGNOSES[kernel][bug]
    for seed in SEEDS:
        monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
        with pytest.raises(error) as caught:
            CHECKS[kernel](bug)
        assert caught.value.line.file.endswith("corpus.py")
        report = " ".join(str(caught.value).split())
        assert [phrase for phrase in phrases if phrase not in report] == [], str(caught.value)
