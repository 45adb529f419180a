"""Time every library kernel beside its peers: `nvdsl bench`."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nvdsl import timing
from nvdsl.bench import gemm
from nvdsl.bench.case import OURS, Case, as_line, measure
from nvdsl.errors import DeviceError, Error

FAMILIES = ("gemm", "fp8", "attention", "rows", "conv", "simt", "tile")
FORMAT_VERSION = 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nvdsl bench", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}")
    parser.add_argument("--match", default="", help="only rows whose name has this pattern")
    parser.add_argument("--rounds", type=int, default=9, help="turns of about 20 ms for each")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--plot", type=Path, help="draw them here; needs matplotlib")
    return parser


def _cases(families: Sequence[str], pattern: str) -> Iterator[tuple[str, Case]]:
    for family in families:
        for case in importlib.import_module(f"nvdsl.bench.{family}").cases():
            if re.search(pattern, case.name):
                yield family, case


def speedup(row: dict[str, Any]) -> float:
    """nvdsl's speed over that of the row's first contender."""
    return float(row["contenders"][OURS]["speedup"])


def summary(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    if gemms := [row for row in rows if row["name"].startswith(gemm.PREFIX)]:
        mean, worst = statistics.geometric_mean(map(speedup, gemms)), min(gemms, key=speedup)
        yield f"{len(gemms)} bf16 GEMMs: {mean:.3f}x cuBLAS as a geometric mean"
        yield f"The worst is {worst['name']}: {speedup(worst):.3f}x"
    for row in rows:
        if row["target"] and speedup(row) < row["target"]:
            yield f"Below its target of {row['target']}x: {row['name']}, {speedup(row):.3f}x"


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if a result was wrong. A missed target is only reported."""
    parser = _parser()
    options = parser.parse_args(argv)
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)!r}; choose from {', '.join(FAMILIES)}")
    if timing.gpu_name() is None or importlib.util.find_spec("torch") is None:
        raise DeviceError("the benchmarks need a Hopper GPU, and torch for the peers")
    import torch

    torch.manual_seed(0)
    versions = {"torch": torch.__version__, "CUDA": torch.version.cuda}
    results: dict[str, Any] = {"format": FORMAT_VERSION, "gpu": timing.gpu_name(), **versions}
    print(*(f"{key} {value}" for key, value in results.items() if key != "format"), sep=", ")
    rows = results["rows"] = []
    failed = False
    for family, case in _cases(options.families or FAMILIES, options.match):
        try:
            rows.append({"family": family, **measure(case, options.rounds)})
        except (Error, RuntimeError) as error:  # torch reports what a peer cannot do as the latter
            failed = True
            print(f"FAILED {case.name}: {error}", file=sys.stderr, flush=True)
            continue
        print(as_line(rows[-1]), flush=True)
        if options.json:  # after every row, so that an interrupted run keeps what it has
            options.json.write_text(json.dumps(results, indent=1))
    print(*summary(rows), sep="\n")
    if options.plot:
        importlib.import_module("nvdsl.bench.plot").draw(results, options.plot)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
