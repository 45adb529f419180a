"""What an `early_launch` kernel may run beside: chains of kernels, and those of earlier calls."""

import weakref

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.runtime import devices


def zeros(*shape):
    return np.zeros(shape, np.float32)


@nv.jit
def fill(x):
    @nv.kernel(grid=1, block=len(x))
    def prepare():
        x[nv.thread_id.x] = 2

    prepare()


@nv.jit
def use(weights, out):
    @nv.kernel(grid=1, block=len(weights), early_launch=True, constant=[weights])
    def kernel():
        weight = weights[nv.thread_id.x]
        nv.wait_for_previous_kernel()
        out[nv.thread_id.x] = weight

    kernel()


@nv.jit
def copy(x, out, count):
    @nv.kernel(grid=1, block=4, early_launch=True)
    def copying():
        if nv.thread_id.x >= count:
            return
        nv.wait_for_previous_kernel()
        out[nv.thread_id.x] = x[nv.thread_id.x]

    copying()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_constant_that_the_call_before_writes_is_reported(library):
    pool = pytest.importorskip(library).zeros(16)
    fill(pool[6:10])
    with pytest.raises(nv.RaceError, match="prepare, of an earlier call, writes it") as caught:
        use(pool[8:12], pool[:4])
    assert "x[nv.thread_id.x] = 2" in str(caught.value)
    assert "nv.synchronize()" in str(caught.value)


def test_synchronize_lies_between_two_calls(device):
    fill(weights := zeros(4))
    nv.synchronize()
    use(weights, out := zeros(4))
    assert (out == 2).all()


def test_synchronize_is_refused_inside_a_call():
    with pytest.raises(nv.TraceError, match="cannot be inside"):
        nv.jit(lambda x: nv.synchronize())(zeros(4))


@pytest.mark.gpu
def test_a_replay_does_not_skip_synchronize(monkeypatch):
    cupy, waits = pytest.importorskip("cupy"), []
    monkeypatch.setattr(devices, "synchronize", lambda: waits.append(None))

    @nv.replay
    def both(weights, out):
        fill(weights)
        nv.synchronize()
        use(weights, out)

    weights, out = cupy.zeros((2, 4), np.float32)
    for _ in range(4):
        both(weights, out)
    assert len(waits) == 4


def test_a_constant_may_lie_between_what_the_call_before_writes():
    pool = zeros(4, 2)
    fill(pool[:, 0])
    use(pool[:, 1], zeros(4))


def test_a_change_by_the_host_lies_between_two_calls():
    copy(x := zeros(4), weights := zeros(4), 4)
    x[0] = 1
    use(weights, zeros(4))


def test_a_call_that_waits_first_lies_between_two_others():
    fill(weights := zeros(4))
    copy(zeros(4), zeros(4), 4)
    use(weights, zeros(4))


def test_a_new_array_at_a_freed_address_is_not_the_old_one():
    memory = bytearray(16)
    fill(first := np.frombuffer(memory, np.float32))
    gone = weakref.ref(first)
    del first
    assert gone() is None
    use(np.frombuffer(memory, np.float32), zeros(4))


@pytest.mark.parametrize("hazard", ["read", "overwrite"])
def test_a_wait_does_not_reach_through_a_kernel_that_never_waits(hazard):
    def chain(count):
        x, y = zeros(4), zeros(4)
        copy(x, y, 4)
        copy(zeros(4), zeros(4), count)
        copy(zeros(4), zeros(4), 4)
        copy(*((y, zeros(4)) if hazard == "read" else (zeros(4), x)), 4)

    chain(1)
    with pytest.raises(nv.RaceError, match="copying starts early, and never waits"):
        chain(0)


def test_such_a_chain_may_share_what_all_only_read():
    copy(x := zeros(4), y := zeros(4), 4)
    copy(x, y, 0)
    copy(x, zeros(4), 4)


def test_an_ordinary_launch_ends_the_chain():
    fill(x := zeros(4))
    copy(x, zeros(4), 0)
    fill(zeros(4))
    copy(x, zeros(4), 4)
