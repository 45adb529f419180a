"""Time every library kernel beside its peers: `nvdsl bench`."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from nvdsl import timing
from nvdsl.bench import report
from nvdsl.bench.results import Results, load
from nvdsl.core.errors import ArgumentError, DeviceError

FAMILIES = ("gemm", "fp8", "int4", "attention", "backward", "rows", "conv", "simt", "tile")


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nvdsl bench", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}")
    add("--match", default="", help="only rows whose name has this pattern")
    add("--rounds", type=int, default=7, help="pairs of turns, of about 20 ms each (7)")
    add("--chained", action="store_true", help="also time with no kernel between the calls")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="processes that compile ahead")
    add("--json", type=Path, help="write the results here, as rows finish")
    add("--load", type=Path, nargs="+", metavar="JSON", help="time nothing, and report these")
    add("--plot", type=Path, help="draw the results here; needs matplotlib")
    add("--markdown", type=Path, metavar="PAGE", help="rewrite the tables in this page")
    options = parser.parse_args(argv)
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)!r}; choose from {', '.join(FAMILIES)}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; it must be at least 1")
    if options.load and (options.families or options.match or options.json):
        parser.error("--load reports whole files, so it takes no family, --match or --json")
    try:
        re.compile(options.match)
    except re.error as error:
        parser.error(f"--match is {options.match!r}, which is no pattern: {error}")
    return options


def _run(options: argparse.Namespace) -> Results:
    gpu = timing.gpu_name()
    if gpu is None or importlib.util.find_spec("torch") is None:
        raise DeviceError("the benchmarks need a Hopper GPU, and torch for the peers")
    import torch

    from nvdsl.bench import runner

    cases = runner.Selection(options.families or FAMILIES, options.match)
    if not (count := len(cases())):
        raise ArgumentError(f"no row's name has the pattern {options.match!r}")
    software = f"torch {torch.__version__} and CUDA {torch.version.cuda}"
    results = Results(gpu, software, options.rounds)
    print(f"{results.gpu}, {results.software}: compiling for {count} rows", flush=True)
    start = time.monotonic()
    runner.compile_ahead(cases, options.jobs)
    for row in runner.rows(cases, options.rounds, options.chained):
        results.rows.append(row)
        print(f"[{time.monotonic() - start:3.0f} s] {report.as_line(row)}", flush=True)
        if options.json:
            results.save(options.json)
    return results


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if a row has no figure, as after a wrong result. Missed targets are only named."""
    options = _options(argv)
    results = load(options.load) if options.load else _run(options)
    print(*report.missed_targets(results), *report.summary(results), sep="\n")
    if options.plot:
        importlib.import_module("nvdsl.bench.plot").draw(results, options.plot)
    if options.markdown:
        report.write_tables(results, options.markdown, options.plot)
    return int(any(row.failed for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
