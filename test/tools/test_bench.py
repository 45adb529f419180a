"""The suite's checks, recovery and reports, on host tensors and with a made-up timer."""

import json
import multiprocessing
import os
import time
from pathlib import Path

import pytest

from nvdsl import timing
from nvdsl.bench import report, results
from nvdsl.bench.case import OURS, Case
from nvdsl.bench.results import Pairing, ResultRow, Results
from nvdsl.cli.main import main

PAGE = Path(__file__).resolve().parents[2] / "docs" / "performance.md"
SECONDS = {OURS: 2e-6, "slow": 4e-6, "fast": 1.6e-6, "copy": 1e-6}


def double(x, out):
    return out.copy_(2 * x)


def row_of(name="a", ours=double, peer=double, **optional):
    import torch

    return Case(
        *(name, 1e6, "TB/s", lambda: (torch.arange(4.0), 2 * torch.arange(4.0))),
        contenders={"copy": lambda x, out: out.copy_(x), "slow": peer, OURS: ours},
        reference=lambda x, out: 2 * x,
        tolerance=1e-6,
        yardsticks=("copy",),
        optional=optional,
        group="doubling",
    )


@pytest.fixture
def run(monkeypatch):
    """Children are forked, so that they have the stand-ins too."""
    torch = pytest.importorskip("torch")
    from nvdsl.bench import runner

    def compare(contenders, inputs, rounds, chained=False):
        peer, _ = contenders
        seconds = {peer: SECONDS[peer], OURS: SECONDS[OURS] / (1 + chained)}
        return {n: timing.Timing(s, seconds[peer] / s, ()) for n, s in seconds.items()}

    monkeypatch.setattr(timing, "compare", compare)
    monkeypatch.setattr(timing, "rotation", lambda *arguments, total_bytes: [arguments])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(runner, "_PROCESSES", multiprocessing.get_context("fork"))
    return lambda *cases, chained=False: list(runner.rows(lambda: list(cases), 3, chained))


def test_the_figure_is_against_the_fastest_peer_that_computes_the_same(run):
    (row,) = run(row_of(fast=double), chained=True)
    assert (row.fastest, row.speed) == ("fast", pytest.approx(0.8))
    assert report.as_line(row).split(" | ")[1:3] == [
        "2.0 µs, 0.50 TB/s",
        "0.80× fast (chained 1.60)",
    ]


@pytest.mark.parametrize(
    "peer, why",
    [
        (lambda x, out: __import__("no_such_peer"), "absent: there is no module no_such_peer"),
        (lambda x, out: 1 / 0, "ZeroDivisionError"),
        (lambda x, out: 3 * x, "relative error of 0.5"),
        (lambda x, out: out, "not finite"),
        (lambda x, out: os._exit(1), "its process died"),
    ],
)
def test_a_peer_that_does_not_run_is_named_and_costs_no_row(run, peer, why):
    rows = run(row_of("a", fast=peer), row_of("b", fast=peer))
    assert [(row.name, row.fastest) for row in rows] == [("a", "slow"), ("b", "slow")]
    assert all(why in row.left_out["fast"] for row in rows)


@pytest.mark.parametrize(
    "broken",
    [
        {"ours": lambda x, out: out},
        {"ours": lambda x, out: os._exit(1)},
        {"peer": lambda x, out: os._exit(1)},
    ],
)
def test_a_failing_row_does_not_end_the_run(run, broken):
    rows = run(row_of("a"), row_of("b", **broken), row_of("c"))
    assert [row.failed for row in rows] == [False, True, False]
    assert rows[2].fastest == "slow"


@pytest.mark.slow
def test_a_hang_is_given_up_on(run, monkeypatch):
    monkeypatch.setattr("nvdsl.bench.runner.PATIENCE_SECONDS", 5)
    first, second = run(row_of("a", ours=lambda x, out: time.sleep(60)), row_of("b"))
    assert "did not finish" in first.left_out[OURS] and not second.failed


def saved(path, gpu="H200", **speeds):
    rows = [
        ResultRow(name, "gemm", 1e9, "TFLOP/s", {"cuBLAS": Pairing(speed, 10, 10 * speed)})
        for name, speed in speeds.items()
    ]
    Results(gpu, "torch", 7, rows).save(path)
    return str(path)


def test_one_command_rewrites_the_manuals_tables_from_several_runs(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(before := PAGE.read_text())
    files = saved(tmp_path / "1.json", a=9, b=0.5), saved(tmp_path / "2.json", a=2)
    for _ in range(2):
        assert main(["bench", "--load", *files, "--markdown", str(page)]) == 0
    after = page.read_text()
    assert after.count("| gemm | 1.00 | 0.50 to 2.00 | 1 of 2 | cuBLAS |") == 1
    assert "| b | 10.0 µs, 100 TFLOP/s | 0.50× cuBLAS |" in after
    assert after.startswith(before.partition(report.START)[0])
    assert after.endswith(before.partition(report.END)[2])


def test_results_that_do_not_belong_together_are_refused(tmp_path, capsys):
    other = tmp_path / "other.json"
    files = [saved(tmp_path / "one.json", a=1), saved(other, "H100", b=1)]
    assert main(["bench", "--load", *files]) == 2
    assert "H100 with torch and H200" in capsys.readouterr().err
    other.write_text(json.dumps({"format": 1}))
    assert main(["bench", "--load", *files]) == 2
    assert f"has format 1, not {results.FORMAT_VERSION}" in capsys.readouterr().err
