import hashlib
import json

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import nvdsl as nv
from nvdsl.compiler.binary import build_side_by_side
from nvdsl.tuning import store


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("NVDSL_TUNING_DIR", str(tmp_path))
    return tmp_path


@nv.jit(dynamic=True)
def add(x, y, out, *, threads=128, blocks=64, skips=0):
    @nv.kernel(grid=blocks, block=threads)
    def kernel():
        first = nv.block_id.x * threads + nv.thread_id.x
        for i in range(first, x.shape[0] - skips, blocks * threads):
            out[i] = x[i].astype(nv.f32) + y[i].astype(nv.f32)

    kernel()


def test_the_arrays_end_as_after_one_call(device, capsys):
    whole = np.arange(200, dtype=np.float32)
    x, y, expected = whole[1::2], np.ones(100, np.float32), whole.copy()
    expected[1::2] += 1
    tuned = nv.autotune([{"threads": 2048}, {"blocks": 1}, {"blocks": 2}])(add)
    tuned(x, y, x)
    np.testing.assert_array_equal(whole, expected)
    assert "1/3 {'threads': 2048}: block (2048, 1, 1) has 2048 threads" in capsys.readouterr().err
    tuned(x[:90], y[:90], x[:90])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, float8_e4m3fn])
def test_a_gap_is_seen_even_if_the_output_already_holds_the_result(device, dtype):
    x = np.ones(64, dtype)
    tuned = nv.autotune([{"blocks": 1}, {"blocks": 1, "skips": 1}])(add)
    with pytest.warns(UserWarning, match="1 of the 64 elements of out differ"):
        assert tuned.best(x, x, np.full(64, 2, dtype)) == {"blocks": 1}


def test_errors_say_what_is_wrong():
    x = np.ones(4, np.float32)
    with pytest.raises(nv.LimitError, match=r"(?s)no configuration fits.*2048.*4096"):
        nv.autotune([{"threads": 2048}, {"threads": 4096}])(add)(x, x, x)
    with pytest.raises(nv.ArgumentError, match="threads is given, but is also being tuned"):
        nv.autotune([{"threads": 32}])(add)(x, x, x, threads=64)
    with pytest.raises(nv.ArgumentError, match="decorated with nv.jit"):
        nv.autotune([{}])(print)
    with pytest.raises(nv.ArgumentError, match="at least one dict"):
        nv.autotune([])(add)


def test_candidates_compile_in_other_processes(monkeypatch, cache_dir):
    x = np.ones(4, np.float32)
    calls = [add._plan_call((x, x, x), {"threads": threads}) for threads in (96, 160)]
    kernels = [kernel for call in calls for kernel in call.build.kernels.values()]
    monkeypatch.setattr("nvdsl.compiler.ptxas.assemble", lambda *_: pytest.fail("built here"))
    assert build_side_by_side(kernels) == [None, None]
    assert ".maxntid 96" in kernels[0].ptx and ".maxntid 160" in kernels[1].ptx


def test_a_result_in_format_1_is_read(results):
    key = '{"arguments": [["f32", [64], [true]]], "card": "NVIDIA H200", "keywords": {}}'
    path = results / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    path.write_text(
        f'{{"format": 1, "key": {key}, "winner": {{"tile": [64, 8]}}, "candidates": []}}'
    )
    assert store.recall(json.loads(key)) == store.spelled({"tile": (64, 8)})
    path.write_text(path.read_text()[:50])
    assert store.recall(json.loads(key)) is None


@pytest.mark.gpu
def test_the_fastest_wins_and_is_remembered(results, capsys):
    torch = pytest.importorskip("torch")
    x, configs = torch.ones(1 << 20, device="cuda"), [{"blocks": 1}, {"blocks": 512}]
    tuned = nv.autotune(configs)(add)
    tuned(x, x, x)
    assert (x == 2).all()
    (record,) = (json.loads(path.read_text()) for path in results.iterdir())
    fastest = min(record["candidates"], key=lambda candidate: candidate["microseconds"])
    assert record["winner"] == fastest["config"] == tuned.best(x, x, x)
    assert record["key"]["card"] == torch.cuda.get_device_name()
    capsys.readouterr()
    assert nv.autotune(configs)(add).best(x, x, x) == record["winner"]
    assert capsys.readouterr().err == ""
    with (
        pytest.raises(nv.DeviceError, match="call it once before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        tuned(x[:8], x[:8], x[:8])
