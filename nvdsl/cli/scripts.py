"""`nvdsl show` and `nvdsl check`, which run a user's script."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from contextlib import ExitStack, redirect_stdout
from typing import Any

from nvdsl.call.interception import intercepted
from nvdsl.core import errors, settings
from nvdsl.runtime.build import PlannedCall
from nvdsl.tools.profiling import count_bank_conflicts

STAGES = {
    "tree": "roles, loops and operations, each with its Python line (the default)",
    "mlir": "the IR as it was traced",
    "lowered": "the kernels from which the simulator and the code generator start",
    "nvvm": "the llvm and nvvm ops",
    "ptx": "LLVM's output",
    "sass": "the machine code, with Python lines",
}
_FINDINGS = (
    errors.DeadlockError,
    errors.RaceError,
    errors.MemoryAccessError,
    errors.KernelError,
    errors.LimitError,
    errors.TraceError,
)


def _run(options: argparse.Namespace) -> BaseException | None:
    """Run the script as `python SCRIPT` would, and give what it failed with."""
    saved = sys.argv, sys.path
    sys.argv = [options.script, *options.arguments]
    sys.path = [os.path.dirname(os.path.abspath(options.script)), *sys.path]
    try:
        runpy.run_path(options.script, run_name="__main__")
    except SystemExit as ending:
        return ending if ending.code else None
    except Exception as error:
        return error
    finally:
        sys.argv, sys.path = saved
    return None


def _report(failure: BaseException, script: str) -> None:
    if isinstance(failure, errors.Error):
        print(f"{type(failure).__name__}: {failure}", file=sys.stderr)
        return
    step = failure.__traceback__
    while step is not None and step.tb_frame.f_code.co_filename != script:
        step = step.tb_next
    traceback.print_exception(type(failure), failure, step)


def show(options: argparse.Namespace) -> int:
    calls: dict[Any, Any] = {}

    def plan(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        call = function._plan_call(args, keywords)
        calls.setdefault(call.build, call.build.compiled)

    settings.override("MLIR_NVDSL_PRINT_IR", "1")  # scripts read it to skip their own checks
    with redirect_stdout(sys.stderr), intercepted(plan):
        failure = _run(options)
    for compiled in calls.values():
        is_tree = options.stage == "tree"
        print(compiled.tree(options.depth) if is_tree else getattr(compiled, options.stage))
    if calls and isinstance(failure, (AssertionError, SystemExit)):
        _say("the script stopped at a check of its own, as it may when no kernel has run")
    elif failure is not None:
        _report(failure, options.script)
        return 1 if isinstance(failure, _FINDINGS) else 2
    elif not calls:
        _say(f"{options.script} called no jit function")
        return 2
    return 0


def check(options: argparse.Namespace) -> int:
    settings.override("NVDSL_DEVICE", "sim")
    settings.override("MLIR_NVDSL_PRINT_IR", "0")
    first, before = settings.sim_seed(), PlannedCall.simulated_launches
    with ExitStack() as stack:
        conflicts = stack.enter_context(count_bank_conflicts()) if options.banks else None
        for seed in range(first, first + options.seeds):
            settings.override("NVDSL_SIM_SEED", str(seed))
            if (failure := _run(options)) is not None:
                _report(failure, options.script)
                _say(f"{options.script} failed with NVDSL_SIM_SEED={seed}")
                return 1 if isinstance(failure, (*_FINDINGS, AssertionError)) else 2
    if not (launches := PlannedCall.simulated_launches - before):
        _say(f"{options.script} launched no kernel, so nothing was checked")
        return 2
    if conflicts is not None:
        print(conflicts)
    _say(f"{launches:,} {'launch' if launches == 1 else 'launches'} checked, with no finding")
    return 0


def _say(message: str) -> None:
    print(f"nvdsl: {message}", file=sys.stderr)
