"""The checker catches wrong synchronisation in every family of kernels."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from .families import FAMILIES

# No run, however small, can do without these.
NEVER_HARMLESS = ("mbarrier.init", "expect_tx", "flip ", "wgmma.commit", "raise nvvm.barrier")


def check(families, every):
    command = [sys.executable, "-m", "sim.sweep", f"--every={every}", *families]
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    sweeps = [json.loads(line) for line in output.splitlines()]
    assert [sweep["family"] for sweep in sweeps] == list(families)
    assert [mutant for sweep in sweeps for mutant in sweep["wrong"]] == []
    harmless = [mutant for sweep in sweeps for mutant in sweep["harmless"]]
    assert [x for x in harmless if any(kind in x for kind in NEVER_HARMLESS)] == []
    assert sum(len(sweep["caught"]) for sweep in sweeps) >= max(3 * len(harmless), len(families))


def test_the_mutants_of_two_small_kernels():
    check(["softmax", "tile_gemm_by_tma"], every=1)


@pytest.mark.slow
def test_a_sample_of_the_mutants_of_every_family():
    check(FAMILIES, every=5)
