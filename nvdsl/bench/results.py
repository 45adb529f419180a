"""What a run of the suite found, and its JSON file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nvdsl.bench.case import OURS
from nvdsl.core.errors import ArgumentError

FORMAT_VERSION = 2


@dataclass
class Pairing:
    """nvdsl in turns with one peer. Times include the small kernel before each call."""

    speed: float  # nvdsl's over the peer's: the median of the pairs
    microseconds: float  # nvdsl's
    peer_microseconds: float
    yardstick: bool = False  # whether the peer computes something else
    target: float | None = None
    chained_speed: float | None = None  # with no kernel between the calls


@dataclass
class ResultRow:
    name: str
    group: str
    work: float
    unit: str
    pairings: dict[str, Pairing] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative, in the 2-norm
    left_out: dict[str, str] = field(default_factory=dict)  # who did not run, and why

    @property
    def failed(self) -> bool:
        return OURS in self.left_out or not self.pairings

    @property
    def fastest(self) -> str:
        """The peer against which nvdsl does worst. A yardstick counts only if there is no other."""
        pairings = self.pairings
        return min(pairings, key=lambda peer: (pairings[peer].yardstick, pairings[peer].speed))

    @property
    def speed(self) -> float:
        return self.pairings[self.fastest].speed


@dataclass
class Results:
    gpu: str
    software: str
    rounds: int
    rows: list[ResultRow] = field(default_factory=list)

    def groups(self) -> dict[str, list[ResultRow]]:
        """The rows that have a figure."""
        found: dict[str, list[ResultRow]] = {}
        for row in self.rows:
            if not row.failed:
                found.setdefault(row.group, []).append(row)
        return found

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT_VERSION, **asdict(self)}, indent=1))


def _load(path: Path) -> Results:
    try:
        stored = json.loads(path.read_text())
        if (version := stored["format"]) != FORMAT_VERSION:
            raise ArgumentError(
                f"{path} has format {version}, not {FORMAT_VERSION}; run the suite again"
            )
        rows = [
            ResultRow(
                **row | {"pairings": {peer: Pairing(**p) for peer, p in row["pairings"].items()}}
            )
            for row in stored["rows"]
        ]
        return Results(stored["gpu"], stored["software"], stored["rounds"], rows)
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{path} does not hold results of nvdsl bench: {error!r}") from None


def load(paths: Sequence[Path]) -> Results:
    """Several runs on one kind of card as one. Of rows with the same name, the last counts."""
    runs = [_load(path) for path in paths]
    setups = {f"{run.gpu} with {run.software}" for run in runs}
    if len(setups) > 1:
        raise ArgumentError(f"the results are from {' and '.join(sorted(setups))}; give one kind")
    rows = {row.name: row for run in runs for row in run.rows}
    rounds = min(run.rounds for run in runs)
    return Results(runs[0].gpu, runs[0].software, rounds, list(rows.values()))
