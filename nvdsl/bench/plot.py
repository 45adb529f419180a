"""Draw the suite's results: one dot for each row, at nvdsl's speed over its peer's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from nvdsl.bench.case import OURS

_TICKS = (0.25, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 5)


def _group(row: Mapping[str, Any]) -> str:
    """The words of its name before the first size, and its peer."""
    words = row["name"].split()
    sized = (i for i, word in enumerate(words) if word[0].isdigit())
    return f"{' '.join(words[: next(sized, None)]).rstrip(',')} / {next(iter(row['contenders']))}"


def draw(results: Mapping[str, Any], path: Path) -> None:
    groups = defaultdict(list)
    for row in results["rows"]:
        groups[_group(row)].append(row["contenders"][OURS]["speedup"])
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for line, speedups in enumerate(groups.values()):
        colours = ["#2a7f3f" if speedup >= 1 else "#c0502c" for speedup in speedups]
        axes.scatter(speedups, [line] * len(speedups), c=colours, s=28, alpha=0.6, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xticks([tick for tick in _TICKS if low <= tick <= high])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.set_xlabel(f"nvdsl's speed over its peer's on an {results['gpu']}; one dot for each shape")
    figure.savefig(path, dpi=110)
