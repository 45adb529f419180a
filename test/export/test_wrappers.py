"""A wrapper is exported only if its `jit` calls are all that it does to elements."""

import ctypes

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import arrays
from nvdsl.tools.export import stand_ins
from nvdsl.tools.tuning.trials import Trial

from ..runtime.kernels import axpy

add = nv.jit(axpy)
TOUCHES = {
    "reduction": lambda x: float(x.max()),
    "element": lambda x: float(x[3]),
    "comparison": lambda x: bool((x > 0).all()),
    "update": lambda x: x.__iadd__(1),
    "store through a view": lambda x: x.reshape(2, 4)[1].__setitem__(0, 0),
    "store of the same": lambda x: x.__setitem__(..., 1),
    "iteration": lambda x: sum(x),
    "list": lambda x: x.tolist(),
    "copying reshape": lambda x: x.reshape(2, 4).T.reshape(8),
    "failure": lambda x: 1 / int(x[0] - x[0]),
}
BY_ADDRESS = {
    "ufunc": lambda x: np.negative(1, out=np.asarray(x)),
    "buffer": lambda x: bytes(memoryview(np.asarray(x))),
    "pointer": lambda x: ctypes.string_at(arrays.describe(x).address, 4),
}
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch on cuda")]


@pytest.fixture(params=["numpy", "numpy, watched", "torch", "torch, watched", *ON_GPU])
def examples(request, monkeypatch):
    library = pytest.importorskip(request.param.replace(",", "").split()[0])
    if "watched" in request.param:
        monkeypatch.setattr(stand_ins, "_tracks_pages", lambda: False)
    place = {"device": "cuda"} if "cuda" in request.param else {}
    return tuple(library.ones(9, dtype=library.float32, **place)[1:] for _ in range(2))


def export(folder, work, examples):
    def wrapper(x, y):
        work(x)
        add(x.reshape(2, 4)[1], y[::2], 1.0)

    return nv.export(folder / "f", wrapper, examples)


@pytest.mark.parametrize("touch", TOUCHES)
def test_a_touch_is_refused_and_changes_no_example(tmp_path, examples, touch):
    with pytest.raises(nv.ArgumentError, match="reads or writes the elements"):
        export(tmp_path, TOUCHES[touch], examples)
    assert examples[0].tolist() == [1] * 8 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("touch", BY_ADDRESS)
def test_so_is_one_that_goes_round_the_array(tmp_path, touch):
    if not stand_ins._tracks_pages():
        pytest.skip("this system does not tell which pages were used")
    x, y = np.ones((2, 8), "f4")
    with pytest.raises(nv.ArgumentError, match="reads or writes the elements"):
        export(tmp_path, BY_ADDRESS[touch], (x, y))
    assert (x == 1).all()


def test_layouts_and_views_are_free_to_use(tmp_path, examples):
    def look(x):
        assert isinstance(x, type(examples[0])) and x.dtype == examples[0].dtype
        assert (len(x), x.ndim, x[None].T.shape) == (8, 1, (8, 1))
        assert arrays.describe(x).address % 16 == arrays.describe(examples[0]).address % 16
        assert not arrays.overlap(x[::2], x[1::2])

    assert len(export(tmp_path, look, examples)) == 3


def test_a_tuning_search_is_no_touch(tmp_path, examples):
    function = nv.jit(lambda x, y, *, unused: axpy(x, y, 1.0))
    tuned = nv.autotune([{"unused": 0}, {"unused": 1}])(function)
    assert len(nv.export(tmp_path / "f", lambda x, y: tuned(x, y), examples)) == 3


def test_trials_read_the_examples_elements(tmp_path):
    def look(x):
        trial = Trial(add._signature.read((x[2:],))[0], on_gpu=False)
        assert trial.outcome(lambda: None)[0].tolist() == [2, 3, 4, 5, 6, 7]

    export(tmp_path, look, (np.arange(8, dtype="f4"), np.ones(8, "f4")))
