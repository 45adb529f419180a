"""The launch paths with torch's tensors, whose memory the mock takes for the GPU's."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nvdsl as nv
from nvdsl import kernels
from nvdsl.runtime.libraries import adapters

from . import mock_driver
from . import test_autograd as shared
from .kernels import axpy
from .mock_driver import DeviceArray, current_stream, driver
from .test_autograd import (  # noqa: F401
    test_a_tangent_is_not_dropped,
    test_a_tracer_that_would_miss_the_call_is_refused,
)
from .test_jit import count_calls

mock_driver.install(os.environ["MOCK_DRIVER"])
torch_stream = SimpleNamespace(ptr=0)
torch._C._cuda_getCurrentRawStream = lambda device: torch_stream.ptr
each_call = pytest.mark.parametrize(
    "name", ["axpy", "axpy, replayed", "add_nested", "kernels.cross_entropy_backward"]
)


@pytest.fixture(autouse=True)
def on_the_mock(monkeypatch):
    monkeypatch.setenv("NVDSL_DEVICE", "cuda")
    read = adapters._from_torch
    monkeypatch.setitem(adapters._ADAPTERS, "torch", lambda *x: read(*x)._replace(device=0))
    driver.launches.clear()
    driver.joins.clear()
    yield
    assert not driver.events and not driver.contexts


@pytest.fixture
def ones():
    return lambda *shape, grad=False: torch.ones(shape, requires_grad=grad)


@each_call
def test_bindings_and_replays_tell_torch(ones, name):
    shared.test_every_write_bumps_the_version_and_no_read_does(ones, name)
    shared.test_backward_names_the_kernel(ones, name)


def test_a_repeated_gemm_plans_nothing_until_a_gradient_is_needed(ones, monkeypatch):
    a, b, out = (ones(16, 16).half() for _ in range(3))
    for _ in range(6):
        kernels.gemm(a, b, out)
    launches, version = len(driver.launches), out._version
    with monkeypatch.context() as patch:
        patch.setattr(nv.Jit, "_run", None)
        assert kernels.gemm(a, b, out) is out
    assert (len(driver.launches), out._version) == (launches + 1, version + 1)
    b.requires_grad_()
    with torch.no_grad():
        for _ in range(6):
            kernels.gemm(a, b, out)
    assert kernels.gemm(a, b, out).grad_fn.name() == "torch::autograd::CopyBackwards"


def test_a_repeat_plans_nothing_until_a_gradient_is_needed(ones, monkeypatch):
    function, x, y = nv.jit(axpy), ones(4), ones(4)
    function(x, y, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(function, "_run", None)
        function(x, y, 1.0)
        function(x, moved := ones(4), 2.0)
    assert (y._version, moved._version) == (2, 1)
    function(x.requires_grad_(), y, 1.0)
    assert y.requires_grad


def test_a_tensor_that_is_passed_twice_is_bound(ones, monkeypatch):
    function, x, y = nv.jit(axpy), ones(4), ones(4)
    runs = count_calls(monkeypatch, nv.Jit, "_run")
    for args in [(x, x), (y, y), (x, y), (y, x), (x, x)]:
        function(*args, 1.0)
    assert (len(runs), x._version, y._version) == (2, 3, 2)


def through_scratch(x, y, alpha):
    axpy(x, middle := nv.scratch(x.shape, x.dtype, zeroed=True), alpha)
    axpy(middle, y, alpha)


@pytest.mark.parametrize("body", [axpy, through_scratch])
@pytest.mark.parametrize(
    ("in_torch", "in_cupy", "own", "other"), [(0, 7, 7, 0), (7, 0, 7, 0), (5, 7, 5, 7)]
)
def test_both_streams_are_ordered(ones, monkeypatch, body, in_torch, in_cupy, own, other):
    function, y = nv.jit(body), DeviceArray(np.zeros(4, "f4"))
    function(x := ones(4), y, 1.0)
    count = len(driver.launches)
    assert not driver.joins
    monkeypatch.setattr(torch_stream, "ptr", in_torch)
    monkeypatch.setattr(current_stream, "ptr", in_cupy)
    for arguments in ((x, y), (ones(4), y), (x[:2], DeviceArray(y.host[:2]))):
        driver.launches.clear()
        driver.joins.clear()
        function(*arguments, 1.0)
        assert [each.stream for each in driver.launches] == [own] * count
        assert driver.joins == [(own, other, 0), (other, own, count)]


def test_a_capture_waits_for_nothing_outside_it(ones, monkeypatch):
    monkeypatch.setattr(current_stream, "ptr", 7)
    monkeypatch.setattr(driver, "capturing", True)
    nv.jit(axpy)(ones(4), DeviceArray(np.zeros(4, "f4")), 1.0)
    assert [each.stream for each in driver.launches] == [7] and not driver.joins


@pytest.mark.parametrize(
    ("work", "runs"),
    [
        (lambda x: (x.shape, x[None].T.reshape(-1), len(x), x.contiguous().view_as(x)[1:], *x), 1),
        (lambda x: x[1:].add_(1), 3),
        (lambda x: float(x.detach()[0]), 3),
        (lambda x: x.tolist(), 3),
        (lambda x: torch.zeros(4, out=x), 3),
    ],
)
def test_replay_never_skips_a_wrappers_own_work(ones, capsys, work, runs):
    add = nv.jit(axpy)

    @nv.replay
    def inner(x, y):
        work(x)
        add(x, y, 1.0)
        return y

    @nv.replay
    def outer(x, y):
        print(end=".")
        return inner(x, y)

    x, y = ones(4), ones(4)
    assert all(outer(x, y) is y for _ in range(3))
    assert capsys.readouterr().out == "." * runs
