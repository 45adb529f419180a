"""`raise` in a kernel, and mistakes that must name the user's line."""

import contextlib
import pickle

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run


def checked(x):
    if x < 0:
        raise ValueError(f"{x} is negative")
    return x


def test_a_raise_under_a_run_time_condition_is_an_assertion():
    def body(x):
        x[nv.thread_id.x] = checked(x[nv.thread_id.x]) + 1

    x = np.arange(3)
    run(body, x, threads=3)
    assert x.tolist() == [1, 2, 3]
    with pytest.raises(nv.KernelError, match=r"(?s)thread 1: ValueError: \? is neg.*raise Value"):
        run(body, np.array([0, -1]), threads=2)
    assert "__assertfail" in compiled(body, x).ptx


def test_a_raise_in_the_host_function_comes_before_anything_runs():
    @nv.jit
    def fill(x, n):
        nv.kernel(grid=1, block=1)(lambda: x.__setitem__(0, 1))()
        checked(n)

    x = np.zeros(1)
    with pytest.raises(nv.ArgumentError, match="is negative"):
        fill(x, -1)
    assert x[0] == 0


def test_a_raise_at_compile_time_is_the_users_own():
    with pytest.raises(ValueError, match="-1 is negative") as caught:
        run(lambda x: checked(-1), np.ones(1))
    assert not isinstance(caught.value, nv.Error)


def suppressed(x):
    with contextlib.suppress(ValueError):
        checked(x[0])


def overridden(x):
    try:
        checked(x[0])
    finally:
        return  # noqa: B012


def both_sides_raise(x):
    if x[0]:
        raise ValueError("one")
    else:
        raise ValueError("other")


class Mistake(Exception):
    def __init__(self, code, text):
        super().__init__(text)


def raises_in_a_loop(x):
    while x[0] < 0:
        raise Mistake(1, "negative")


def factorial(n):
    return 1 if n <= 1 else n * factorial(n - 1)


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (suppressed, nv.TraceError, "caught outside"),
        (overridden, nv.TraceError, "caught outside"),
        (both_sides_raise, ValueError, "other"),
        (raises_in_a_loop, Mistake, "Mistake: negative"),
        (lambda x: open("/"), OSError, "IsADirectoryError"),
        (lambda x: factorial(x[0]), RecursionError, "recursion must end"),
        (lambda x: x.missing, AttributeError, "missing"),
        (lambda x: nv.shared(4), TypeError, "dtype"),
        (lambda x: nv.exp("one"), nv.TraceError, "."),
        (lambda x: x.shape[3], IndexError, "out of range"),
        (lambda x: missing, NameError, "missing"),  # noqa: F821
    ],
)
def test_a_mistake_is_a_trace_error_of_pythons_class_too(body, kind, words):
    with pytest.raises(nv.TraceError, match=words) as caught:
        run(body, np.ones(2, np.int32))
    assert isinstance(caught.value, kind) and caught.value.line.file == __file__
    assert pickle.loads(pickle.dumps(caught.value)).line == caught.value.line


def test_a_value_of_an_earlier_trace_is_refused():
    kept = []
    run(lambda x: kept.append(nv.Mbarriers(1)), np.ones(1))
    with pytest.raises(nv.TraceError, match="a trace that has ended"):
        run(lambda x: kept[0][0].arrive(), np.ones(1))
