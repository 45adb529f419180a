"""Draw the suite's results: one dot for each row, at nvdsl's speed over its fastest peer's."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from nvdsl.bench.results import Results

_TICKS = (0.1, 0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5)


def draw(results: Results, path: Path) -> None:
    groups = {name: [row.speed for row in rows] for name, rows in results.groups().items()}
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
    axes.set_xlabel(f"nvdsl's speed over its fastest peer's on an {results.gpu}")
    figure.savefig(path, dpi=110)
