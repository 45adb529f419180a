"""Runs the suite on a GPU: under stress, and under each tool of `compute-sanitizer`."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import nvdsl as nv

from .harness import SUITE, OnCard

TEAMS, LAUNCHES = 128, 500
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
FAULTED, REFUSED = "faulted", "refused"
_SECONDS = 600


def forms(tests):
    """Those that cannot hang."""
    every = [(test, broken) for test in tests for broken in (False, True)]
    return [(test, broken) for test, broken in every if not broken or test.on_card != OnCard.NEVER]


def _is_alone(test, broken):
    return broken and test.on_card is OnCard.ALONE


def _form(label):
    name, _, form = label.rpartition("__")
    return SUITE[name], form == "broken"


def _outcome(test, broken, **how):
    try:
        with warnings.catch_warnings(action="ignore", category=nv.PerformanceWarning):
            return test.run(broken, **how)
    except nv.LimitError:
        return REFUSED
    except Exception as error:
        # A fault shows at the next call into CUDA, whichever library makes that.
        if _is_alone(test, broken) and re.search("CUDA_ERROR|cudaError", str(error)):
            return FAULTED
        raise


def stress_here(test, broken, launches=LAUNCHES):
    """The launches that went wrong and all launches; or else what stopped them."""
    import cupy

    launches = 1 if test.on_card is OnCard.ONCE else launches
    outcome = _outcome(test, broken, teams=TEAMS, launches=launches, library=cupy)
    return outcome if isinstance(outcome, str) else f"{outcome}/{launches}"


def _child(mode, labels, wrapper=()):
    command = [*wrapper, sys.executable, "-m", "litmus", mode, *labels]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"NVDSL_DEVICE": "cuda"},
        capture_output=True,
        text=True,
        timeout=_SECONDS,
    )
    results = dict(re.findall(r"^result (\w+) (\S+)$", done.stdout, re.MULTILINE))
    if missing := set(labels) - results.keys():
        raise RuntimeError(f"{sorted(missing)} did not run:\n{(done.stdout + done.stderr)[-2000:]}")
    return results, done.stdout


def serve(mode, labels):
    """The child's side."""
    for label in labels:
        test, broken = _form(label)
        outcome = stress_here(test, broken) if mode == "stress-here" else _outcome(test, broken)
        print(f"\nresult {label} {outcome}", flush=True)


def stress(test, broken):
    if not _is_alone(test, broken):
        return stress_here(test, broken)
    label = test.label(broken)
    return _child("stress-here", [label])[0][label]


def batches(tests):
    """Lists of labels that can share a process."""
    together = [test.label(b) for test, b in forms(tests) if not _is_alone(test, b)]
    alone = [[test.label(b)] for test, b in forms(tests) if _is_alone(test, b)]
    return [batch for batch in (together, *alone) if batch]


def sanitize(tool, labels):
    """Whether the tool names each form in an error or a warning."""
    options = "--print-limit=0", "--show-backtrace=device", "--report-api-errors=no"
    _, output = _child("run-here", labels, ("compute-sanitizer", f"--tool={tool}", *options))
    said = "\n".join(re.findall(r"=========.*", output))
    if "SUMMARY" not in said or re.search("not supported|Internal Sanitizer Error", said):
        raise RuntimeError(f"{tool} did not work:\n{said[-2000:]}")
    named = set(re.findall(r"\w+__(?:broken|corrected)", said))
    return {label: label in named for label in labels}


def description():
    from nvdsl.runtime.cuda.gpu import gpu

    said = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
    return f"{gpu(0).name}, with compute-sanitizer {re.search(r'Version ([0-9.]+)', said)[1]}"
