"""Where a kernel's time goes: a timeline for each warpgroup, and shared-memory bank conflicts."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nvdsl import arrays
from nvdsl.call.interception import intercepted
from nvdsl.call.jit import Jit
from nvdsl.compose import spans
from nvdsl.core import dtypes, settings
from nvdsl.core.errors import ArgumentError, SourceLine
from nvdsl.emit.ops import constant, emit
from nvdsl.lang import entry
from nvdsl.runtime.libraries import mirrors
from nvdsl.runtime.libraries.adapters import library_of

if TYPE_CHECKING:
    from nvdsl.sim.memory.banks import BankConflicts

FORMAT = 1
_MOST_KERNELS = 1024
_LAUNCH_GAP = 1000.0  # ns


class Span(NamedTuple):
    """One pass through an `nv.span`. Times are in nanoseconds from the start of its launch."""

    launch: int  # counts the kernels that the timeline has recorded
    kernel: str
    block: int  # x fastest
    warpgroup: int
    role: str
    name: str
    start: float
    end: float
    line: SourceLine | None


class Timeline:
    """What `nv.timeline` recorded. `dropped` counts the spans that did not fit."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.dropped = 0

    def __str__(self) -> str:
        """Each span's count, mean time and share of its warpgroups' time."""
        times: dict[tuple[str, str, str], list[float]] = {}
        lives: dict[tuple[str, str], dict[Any, float]] = {}
        for span in self.spans:
            times.setdefault((span.kernel, span.role, span.name), []).append(span.end - span.start)
            ends, track = lives.setdefault((span.kernel, span.role), {}), span[:4]
            ends[track] = max(ends.get(track, 0.0), span.end)
        labels = {key: " / ".join(key) for key in times}
        width = max(map(len, labels.values()), default=0)
        rows = [
            f"{labels[key]:{width}}  {len(each):7,} x {np.mean(each):10,.0f} ns"
            f"  {sum(each) / (sum(lives[key[:2]].values()) or 1):4.0%}"
            for key, each in times.items()
        ]
        rows += [f"{self.dropped:,} more spans did not fit; raise capacity"] * bool(self.dropped)
        return "\n".join(rows) or "no spans were recorded"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in the JSON format that Perfetto opens. Launches follow each other."""
        events: list[dict[str, Any]] = []
        processes: dict[tuple[int, int], int] = {}
        tracks = set()
        launch, origin, latest = 0, 0.0, 0.0
        for span in self.spans:
            if span.launch != launch:
                launch, origin = span.launch, latest + _LAUNCH_GAP
            latest = max(latest, origin + span.end)
            process = processes.setdefault((span.launch, span.block), len(processes) + 1)
            track = {"pid": process, "tid": process * spans.WARPGROUPS + span.warpgroup}
            if track["tid"] not in tracks:
                tracks.add(track["tid"])
                names = {"process": f"{span.kernel}, block {span.block}", "thread": span.role}
                for kind, name in names.items():
                    events.append(
                        {"ph": "M", "name": f"{kind}_name", "args": {"name": name}} | track
                    )
            start, end = round(origin + span.start), round(origin + span.end)
            times = {"ts": start / 1000, "dur": (end - start) / 1000}
            about = {"name": span.name, "args": {"line": str(span.line)}}
            events.append({"ph": "X"} | about | times | track)
        about_all = {"nvdsl_format": FORMAT, "dropped": self.dropped}
        trace = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about_all}
        Path(path).write_text(json.dumps(trace))

    def draw(self, path: str | os.PathLike[str], *, launch: int = -1, blocks: int = 2) -> None:
        """Draw the first `blocks` of one launch, in the format that `path` ends in."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ImportError("drawing a timeline needs matplotlib; pip install it") from None
        launches = sorted({span.launch for span in self.spans})
        if not -len(launches) <= launch < len(launches):
            raise ArgumentError(f"launch is {launch}, but the timeline has {len(launches)}")
        chosen = [span for span in self.spans if span.launch == launches[launch]]
        first_blocks = sorted({span.block for span in chosen})[: max(blocks, 1)]
        chosen = [span for span in chosen if span.block in first_blocks]
        rows = sorted({(span.block, span.warpgroup, span.role) for span in chosen})
        figure = Figure(figsize=(10, 1.3 + 0.35 * len(rows)), dpi=100, layout="constrained")
        axes, names = figure.subplots(), list(dict.fromkeys(span.name for span in chosen))
        bars: dict[tuple[int, int, str], list[tuple[float, float]]] = {}
        for span, depth in zip(chosen, _depths(chosen), strict=True):
            key = depth, rows.index((span.block, span.warpgroup, span.role)), span.name
            bars.setdefault(key, []).append((span.start / 1000, (span.end - span.start) / 1000))
        legend = {}
        for (depth, row, name), extents in sorted(bars.items()):
            height, colour = 0.8 * 0.6**depth, f"C{names.index(name)}"
            legend[name] = axes.broken_barh(extents, (row - height / 2, height), facecolors=colour)
        labels = [_literal(f"block {block}, {role}") for block, _, role in rows]
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlabel="microseconds", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
        figure.legend(
            [legend[name] for name in names],
            list(map(_literal, names)),
            loc="outside upper center",
            ncols=6,
            frameon=False,
        )
        figure.savefig(path)

    def _add(self, kernel: spans.KernelSpans, records: np.ndarray) -> None:
        """`records` is by block, warpgroup, record and word."""
        tracks = {}
        for block, warpgroup in zip(*np.nonzero(records[:, :, 1, 0]), strict=True):
            track = records[block, warpgroup]
            track = track[: 1 + np.argmin(track[1:, 0])]
            self.dropped += max(int(track[-1, 0] >> spans.SPAN_BITS) + 1 - len(track), 0)
            tracks[int(block), int(warpgroup)] = track
        if not tracks:
            return
        launch = self.spans[-1].launch + 1 if self.spans else 0
        named = {number: key for key, number in kernel.spans.items()}
        for (block, warpgroup), times in zip(tracks, _nanoseconds([*tracks.values()]), strict=True):
            role = kernel.roles.get(warpgroup, f"warpgroup {warpgroup}")
            peers = [group for group, name in sorted(kernel.roles.items()) if name == role]
            role += f" {peers.index(warpgroup)}" if len(peers) > 1 else ""
            tags = tracks[block, warpgroup][:, 0] % (1 << spans.SPAN_BITS)
            found = []
            for tag, (start, end) in zip(tags[1:].tolist(), times[1:].tolist(), strict=True):
                name, line = named[tag]
                place = launch, kernel.name, block, warpgroup, role
                found.append(Span(*place, name, start, end, line))
            self.spans += sorted(found, key=lambda span: (span.start, -span.end))


def _nanoseconds(tracks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The start and end of each record.

    A multiprocessor's clock is fine but its own, and the timer is coarse but shared. So the timer
    gives the clocks' rate and each track's origin. Both have 32 bits, and wrap.
    """
    cycles = [(track[:, 1:3] - track[0, 1]).astype(float) for track in tracks]
    timers = [(track[:, 3] - tracks[0][0, 3]).view(np.int32).astype(float) for track in tracks]
    elapsed = sum(timer[-1] - timer[0] for timer in timers)
    period = elapsed / sum(each[-1, 1] for each in cycles) if elapsed else 0.5
    times = [
        each * period + np.median(timer - each[:, 1] * period)
        for each, timer in zip(cycles, timers, strict=True)
    ]
    origin = min(each.min() for each in times)
    return [each - origin for each in times]


def _depths(ordered: Sequence[Span]) -> Iterator[int]:
    """How many others each span lies inside."""
    inside: list[Span] = []
    for span in ordered:
        inside = [outer for outer in inside if outer[:4] == span[:4] and span.start < outer.end]
        yield len(inside)
        inside.append(span)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib would take it for mathematics


@contextmanager
def timeline(blocks: int = 4, capacity: int = 4096) -> Iterator[Timeline]:
    """Record the `nv.span`s of the kernels that this thread calls inside the `with` block.

    Each launch's first `blocks` blocks record up to `capacity` spans for each warpgroup. Such calls
    are compiled apart, and wait for their results.
    """
    for name, number in (("blocks", blocks), ("capacity", capacity)):
        if not isinstance(number, int) or number < 1:
            raise ArgumentError(f"{name} is {number!r}; it must be a whole number of at least 1")
    recorded = Timeline()
    shape = blocks, spans.WARPGROUPS, capacity + 2, spans.WORDS
    with intercepted(functools.partial(_record_call, recorded, shape)):
        yield recorded


def _record_call(
    recorded: Timeline,
    shape: tuple[int, ...],
    function: Jit,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
) -> None:
    kernels: list[spans.KernelSpans] = []

    def with_records(records: Any, *own: Any, **keywords: Any) -> None:
        kernels.clear()
        emit("gpu.memset", records, constant(0))
        with spans.recording(records, kernels):
            entry.inline(function._function, *own, **keywords)

    with_records.__name__ = getattr(function, "__name__", "a jit function")
    given = [each.given for each in function._signature.read(args)[0]]
    like = next(filter(library_of, given), np.empty(0))
    instrumented = function._with_first_argument(with_records)
    # Only a trace tells how many kernels have spans.
    trial = arrays.empty_like(
        like, (_MOST_KERNELS, 1, spans.WARPGROUPS, 3, spans.WORDS), dtypes.i32
    )
    instrumented._plan_call((trial, *args), keywords)
    if not kernels or settings.print_ir():
        function(*args, **keywords)
        return
    records = arrays.empty_like(like, (len(kernels), *shape), dtypes.i32)
    instrumented(records, *args, **keywords)
    (mirror,) = mirrors.group({0: arrays.describe(records)})
    words = mirror.load().view(np.uint32).reshape(-1, *shape)
    for kernel, own in zip(kernels, words, strict=True):
        recorded._add(kernel, own)


@contextmanager
def count_bank_conflicts() -> Iterator[BankConflicts]:
    """Simulate the calls inside the `with` block, even beside a GPU, and count bank conflicts.

    Printing the result lists each line whose shared accesses take extra passes, the worst first.
    """
    from nvdsl import sim

    def simulate(function: Jit, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        call = function._plan_call(args, keywords, device=None, bounded_waits=False)
        call.admit(getattr(function, "__name__", "a jit function"))
        call.simulate()

    with sim.count_bank_conflicts() as conflicts, intercepted(simulate):
        yield conflicts
