import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import nvdsl as nv
from nvdsl.compiler.binary import build_side_by_side
from nvdsl.tools.tuning.search import Search
from nvdsl.tools.tuning.trials import Trial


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


def test_a_new_extent_keeps_its_winner_without_planning_until_that_is_refused(monkeypatch):
    @nv.autotune([{"per_thread": 1}, {"per_thread": 2}])
    @nv.jit(dynamic=True)
    def mark(x, *, per_thread):
        @nv.kernel(grid=1, block=nv.cdiv(x.shape[0], per_thread) + 16)
        def kernel():
            if nv.thread_id.x == 0:
                x[0] = 1

        kernel()

    monkeypatch.setenv("NVDSL_DEVICE", "sim")
    x = np.zeros(1024, np.int32)
    mark(x[:600])
    with monkeypatch.context() as patch:
        patch.setattr(Search, "fits", None)
        mark(x[1:700])
    mark(x[2:])
    assert x[:4].tolist() == [1, 1, 1, 0]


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


@pytest.fixture
def card(monkeypatch):
    """The simulator stands for an H200 on which the last candidate is the fastest."""
    searches, begin = [], Search.__init__

    def on_card(search, *args):
        begin(search, *args)
        search.card = "NVIDIA H200"

    def run(search, simulate=Search.run):
        searches.append(simulate(search))
        return searches[-1]._replace(position=search._fitting()[-1].position)

    monkeypatch.setattr(Search, "__init__", on_card)
    monkeypatch.setattr(Search, "run", run)
    return searches


def whole_blocks(count, threads):
    return count // threads


def marker(count, tolerance=None, blocks=whole_blocks):
    """Its second candidate is right only if 4 divides `count`."""

    @nv.autotune([{"threads": 1}, {"threads": 4}], tolerance=tolerance)
    @nv.jit(dynamic=True)
    def mark(x, *, threads):
        rounds = blocks(count + MORE, threads)

        @nv.kernel(grid=1, block=threads)
        def kernel():
            for i in range(rounds):
                x[i * threads + nv.thread_id.x] = 1

        kernel()

    return mark


MORE = 0


@pytest.mark.filterwarnings("ignore:.*is rejected")
def test_a_result_belongs_to_all_that_the_function_reads(card, monkeypatch):
    def threads(tuned, size=16):
        return tuned.best(np.zeros(size, np.float32))["threads"]

    assert threads(first := marker(8)) == threads(marker(8), size=12) == 4 and len(card) == 1
    assert threads(marker(9)) == 1
    assert threads(marker(8, blocks=lambda count, threads: 8 // threads - (threads > 1))) == 1
    assert threads(marker(9, tolerance=10)) == 4 and threads(marker(9)) == 1
    monkeypatch.setitem(globals(), "MORE", 1)
    assert threads(first) == 1


@pytest.mark.filterwarnings("ignore:.*is rejected")
def test_a_function_that_reads_a_file_is_keyed_by_its_traces(card, tmp_path):
    file, x = tmp_path / "count", np.zeros(16, np.float32)
    tuned = marker(0, blocks=lambda _, threads: int(file.read_text()) // threads)
    for count, threads in ((8, 4), (9, 1), (8, 4)):
        file.write_text(str(count))
        assert tuned.best(x) == {"threads": threads}
    assert len(card) == 2


def test_a_winner_that_no_longer_fits_is_replaced(card, results):
    @nv.jit
    def record(x, n, *, step):
        @nv.kernel(grid=1, block=nv.cdiv(n, step))
        def kernel():
            if nv.thread_id.x == 0:
                x[0] = n

        kernel()

    x, configs = np.zeros(1, np.int32), [{"step": 64}, {"step": 1}]
    assert nv.autotune(configs)(record).best(x, 4) == {"step": 1}
    nv.autotune(configs)(record)(x, 2000)
    (stored,) = (json.loads(path.read_text()) for path in results.iterdir())
    assert x[0] == 2000 and (stored["format"], stored["winner"]) == (2, {"step": 64})


def test_a_tuned_function_is_exported_before_any_call(device, tmp_path):
    x = np.ones(64, np.float32)
    tuned = nv.autotune([{"threads": 2048}, {"threads": 96}, {"threads": 32}])(add)
    assert nv.export(tmp_path / "out" / "add", tuned, (x + 1, x + 2, x))
    assert (x == 1).all()


@nv.autotune([{"threads": 32}, {"threads": 256}])
@nv.jit
def double(x, *, threads):
    @nv.kernel(grid=nv.cdiv(x.shape[0], threads), block=threads)
    def kernel():
        i = nv.block_id.x * threads + nv.thread_id.x
        if i < x.shape[0]:
            x[i] *= 2

    kernel()


@pytest.mark.parametrize("agrees", [True, False])
def test_a_result_in_format_1_is_verified_and_used(card, results, monkeypatch, agrees):
    """The file is one that an H200 stored for `double`, whose text must stay as it is."""
    (released,) = (Path(__file__).parent / "data").glob("*.json")
    shutil.copy(released, results)
    outcomes = iter([1, 1 if agrees else 2, 1])  # a million simulated threads would take long
    monkeypatch.setattr(Trial, "outcome", lambda *_: {0: np.array([next(outcomes)], np.float32)})
    configs, x = [{"threads": 32}, {"threads": 256}], np.ones(1 << 20, np.float32)
    with nullcontext() if agrees else pytest.warns(UserWarning, match="256.* is rejected"):
        for _ in range(2):
            best = nv.autotune(configs)(double.__wrapped__).best(x)
            assert best == {"threads": 256 if agrees else 32}
    assert len(card) == (not agrees) and len(list(outcomes)) == agrees
    assert (results / released.name).read_bytes() == released.read_bytes()
    (new,) = (json.loads(p.read_text()) for p in results.iterdir() if p.name != released.name)
    assert (new["candidates"] == json.loads(released.read_text())["candidates"]) == agrees


@pytest.mark.parametrize("damage", ["", "[]", '{"format": 2, "position": 7, "candidates": []}'])
def test_a_damaged_result_costs_a_search(card, results, damage):
    x = np.zeros(16, np.float32)
    marker(8).best(x)
    next(results.iterdir()).write_text(damage)
    assert marker(8).best(x) == {"threads": 4} and len(card) == 2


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
