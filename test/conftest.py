"""Fixtures for all tests.

Test files in different folders may share a name. A test imports a helper module that lies beside
it with a relative import: `from .helpers import pattern`.
"""

import os
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@cache
def why_no_hopper():
    from nvdsl.runtime.cuda import driver, gpu

    return driver.why_absent() or gpu.gpu(0).why_unusable


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_hopper():
        pytest.skip(why_no_hopper())


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the user's settings or cache, and a subprocess imports this checkout."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLIR_NVDSL_PRINT_IR", "NVDSL_BOUNDED_WAITS", "NVDSL_CACHE_MB"):
            patch.delenv(name, raising=False)
        patch.setenv("NVDSL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NVDSL_TUNING_DIR", str(tmp_path_factory.mktemp("tuning")))
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        # Tests of wrong kernels must never reach a GPU by accident.
        patch.setenv("NVDSL_DEVICE", "sim")
        yield


@pytest.fixture(autouse=True)
def gpu_tests_use_the_gpu(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("gpu"):
            patch.setenv("NVDSL_DEVICE", "cuda")
        yield


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Run the test on the simulator, and again on a Hopper GPU if there is one."""
    monkeypatch.setenv("NVDSL_DEVICE", request.param)
    return request.param


@pytest.fixture
def gemm_on_few_blocks(request, monkeypatch, cache_dir):
    """The GEMM gets traces of its own, since a trace has the number of multiprocessors built in."""
    import nvdsl as nv
    from nvdsl.kernels.matmul import api

    monkeypatch.setattr(nv, "multiprocessors", lambda *_, **__: getattr(request, "param", 2))
    monkeypatch.setattr(api, "launch", nv.jit(api.launch.__wrapped__, dynamic=True))


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty disk cache for this test alone."""
    monkeypatch.setenv("NVDSL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
