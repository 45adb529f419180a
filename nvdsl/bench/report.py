"""The suite's results as text for a terminal, and as tables for the manual."""

from __future__ import annotations

import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nvdsl.bench.results import ResultRow, Results
from nvdsl.core.errors import ArgumentError

START, END = "<!-- nvdsl bench writes from here -->", "<!-- to here -->"


def _own_time(row: ResultRow) -> str:
    microseconds = row.pairings[row.fastest].microseconds
    rate = row.work / microseconds / 1e6
    return f"{microseconds:,.1f} µs, {rate:,.{0 if rate > 20 else 2}f} {row.unit}"


def _against(row: ResultRow, peer: str) -> str:
    pairing = row.pairings[peer]
    chained = "" if pairing.chained_speed is None else f" (chained {pairing.chained_speed:.2f})"
    return f"{pairing.speed:.2f}× {peer}{chained}"


def _cells(row: ResultRow) -> list[str]:
    others = ", ".join(_against(row, peer) for peer in row.pairings if peer != row.fastest)
    return [row.name, _own_time(row), _against(row, row.fastest), others]


def as_line(row: ResultRow) -> str:
    cells = [f"FAILED {row.name}"] if row.failed else _cells(row)
    cells += [f"no {name} ({why})" for name, why in row.left_out.items()]
    return " | ".join(filter(None, cells))


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *lines):
        yield f"| {' | '.join(cells)} |"


def _group_cells(group: str, rows: Sequence[ResultRow]) -> list[str]:
    speeds = [row.speed for row in rows]
    peers = Counter(row.fastest for row in rows).most_common()
    return [
        group,
        f"{statistics.geometric_mean(speeds):.2f}",
        f"{min(speeds):.2f} to {max(speeds):.2f}",
        f"{sum(speed < 1 for speed in speeds)} of {len(rows)}",
        ", ".join(peer + f" ({count})" * (len(peers) > 1) for peer, count in peers),
    ]


def summary(results: Results) -> Iterator[str]:
    """A table of the groups, and then all that has no figure."""
    header = "Group", "Geometric mean", "Range", "Rows below 1", "Fastest peer"
    yield from _table(header, [_group_cells(*each) for each in results.groups().items()])
    yield ""
    gaps: dict[tuple[str, str], list[str]] = {}
    for row in results.rows:
        for gap in row.left_out.items():
            gaps.setdefault(gap, []).append(row.name)
    for (name, why), names in gaps.items():
        where = names[0] if len(names) == 1 else f"{len(names)} rows"
        yield f"- {name} is left out of {where}: `{why}`"


def missed_targets(results: Results) -> Iterator[str]:
    for row in results.rows:
        for peer, pairing in row.pairings.items():
            if pairing.target and pairing.speed < pairing.target:
                yield f"Below its target of {pairing.target}: {row.name}, {_against(row, peer)}"


def _section(results: Results, picture: str | None) -> Iterator[str]:
    yield f"These are from an {results.gpu}, with {results.software}."
    yield f"Each is the median of at least {results.rounds} pairs.\n"
    yield "\n".join(summary(results)).rstrip() + "\n"
    if picture:
        yield f"![nvdsl's speed over its fastest peer's, with a dot for each row]({picture})\n"
    yield "<details><summary>Every row</summary>\n"
    lines = [_cells(row) for rows in results.groups().values() for row in rows]
    yield from _table(("Row", "nvdsl", "Against the fastest peer", "Against others"), lines)
    yield "\n</details>"


def write_tables(results: Results, page: Path, plot: Path | None) -> None:
    """Replace what stands between the page's two marks."""
    parts = re.split(f"{START}.*?{END}", page.read_text(), flags=re.DOTALL)
    if len(parts) != 2:
        raise ArgumentError(f"{page} must have {START} and then {END}, once")
    picture = os.path.relpath(plot, page.parent) if plot else None
    page.write_text("\n".join([START, "", *_section(results, picture), "", END]).join(parts))
