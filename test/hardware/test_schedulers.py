"""Every job is dealt exactly once, however the work is shaped and dealt."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compose.division import Divisor


@nv.jit
def count_visits(visits, ends=None, *, dynamic=False, step=1):
    tiles = nv.TileScheduler(visits.shape[1:], (2, 1), 3, band=2, ends=ends, dynamic=dynamic)

    def note(role, work):
        if ends is None:
            nv.atomic_add(visits, (role, *work), 1)
        else:
            group, start, end, m, n = work
            for row in range(start + m, nv.minimum(start + m + 2, end)):
                nv.atomic_add(visits, (role, row, n), group + 1)

    @nv.kernel(grid=tiles.grid, block=64)
    def kernel():
        leader, followers = tiles.open(followers=32)
        if nv.thread_id.x == 0:
            for work in leader:
                note(0, work)
        elif nv.thread_id.x >= 32:
            for work in followers if step == 1 else followers[nv.thread_id.x % step :: step]:
                note(1, work)

    kernel()


DEALS = pytest.mark.parametrize("dynamic, step", [(False, 1), (False, 2), (True, 1)])


@DEALS
def test_a_batch(device, dynamic, step):
    visits = np.zeros((2, 2, 3, 5, 2), np.int32)
    count_visits(visits, dynamic=dynamic, step=step)
    assert (visits[0, ..., ::2, :] == 1).all() and not visits[..., 1::2, :].any()
    assert (visits[1] == 32 // step * visits[0]).all()


@DEALS
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ragged_groups(device, dynamic, step, dtype):
    visits = np.zeros((2, 12, 2), np.int32)
    ends = np.array([-1, 3, 3, 2, 10, np.iinfo(dtype).max], dtype)
    count_visits(visits, ends, dynamic=dynamic, step=step)
    assert visits[0].T.tolist() == [[2] * 3 + [5] * 7 + [6] * 2] * 2
    assert (visits[1] == 32 // step * visits[0]).all()


def test_a_queue_must_be_opened():
    @nv.jit
    def forgets(out):
        jobs = nv.Scheduler(4, 2, dynamic=True)

        @nv.kernel(grid=jobs.grid, block=1)
        def kernel():
            for job in jobs:
                out[job] = 1

        kernel()

    with pytest.raises(nv.TraceError, match="`open`") as caught:
        forgets(np.zeros(4, np.int32))
    assert "for job in jobs" in caught.value.line.text


def test_a_reciprocal_divides_exactly(device):
    @nv.jit
    def divide(numbers, by, out):
        divisor = Divisor.of(by)

        @nv.kernel(grid=1, block=len(numbers))
        def kernel():
            out[nv.thread_id.x, 0], out[nv.thread_id.x, 1] = divisor.divmod(numbers[nv.thread_id.x])

        kernel()

    for by in (1, 2, 3, 641, 65537, 2**30 + 1, 2**31 - 1):
        most = (2**31 - 1) // by * by
        numbers = np.array([0, by - 1, by, most - 1, most, 2**31 - 1], np.int32)
        divide(numbers, by, out := np.zeros((6, 2), np.int32))
        assert (out.T == np.divmod(numbers, by)).all()


def test_an_epilogue_in_a_kernel_of_one_s_own(device):
    @nv.jit
    def finish(x, bias, *, varies):
        ending = nv.Epilogue(lambda t, b: t + b + t.indices(0), x.shape, [bias[None]], [varies])

        @nv.kernel(grid=2, block=128)
        def kernel():
            at = 64 * nv.block_id.x, 0
            ending.apply(nv.Fragment.load(nv.Layout.accumulator(64, 8), x, at), at).store(x, at)

        kernel()

    x, bias = np.ones((70, 8), np.float32), np.arange(8, dtype=np.float32)
    finish(x, bias, varies=(False, True))
    assert (x == 1 + bias + np.arange(70)[:, None]).all()
    with pytest.raises(nv.TraceError, match="2 bools for each array"):
        finish(x, bias, varies=(True,))


def test_budgets():
    splits = [nv.split_registers(2), nv.split_registers(2, producer=24), nv.split_registers(3)]
    assert splits == [(40, 232), (24, 240), (32, 160)]
    assert [nv.split_registers(1, blocks_per_sm=n) for n in (1, 2)] == [(None, None), (32, 224)]
    assert nv.stages_that_fit(48 * 1024, other_bytes=32 * 1024) == 4


@pytest.mark.parametrize("by_warp", [False, True])
def test_jobs_from_a_counter_may_wait_for_lower_ones(device, by_warp):
    """One warp draws each job and posts it, and the other continues a sum in the jobs' order."""

    @nv.jit
    def running_sums(sums, counter, turn):
        jobs = nv.Scheduler(sums.shape[0] - 1, 3, counter=counter)

        @nv.kernel(grid=jobs.grid, block=64)
        def kernel():
            (numbers, _), board = jobs.open(0, by_warp), nv.JobBoard(2, readers=1)
            if nv.thread_id.x < (32 if by_warp else 1):
                for job in numbers:
                    if nv.thread_id.x == (31 if by_warp else 0):
                        board.post([job, job * job])
                if nv.thread_id.x == (31 if by_warp else 0):
                    board.post([-1, 0])
            elif nv.thread_id.x == 32:
                number, square = board.read()
                while number >= 0:
                    while nv.atomic_load(turn, 0) != number:
                        pass
                    sums[number + 1] = sums[number] + square
                    nv.atomic_store(turn, 0, number + 1)
                    number, square = board.read()

        kernel()

    sums = np.zeros(9, np.int32)
    running_sums(sums, np.zeros(1, np.int32), np.zeros(1, np.int32))
    np.testing.assert_array_equal(sums[1:], np.cumsum(np.arange(8) ** 2))
