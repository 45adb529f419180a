"""The phrases and the layout that all reports share."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from nvdsl.core.errors import Error, SourceLine
from nvdsl.sim.values import NDArray

E = TypeVar("E", bound=Error)
NONE_CAME = "none came"
_WIDTH = 96


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _listing(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def lines_text(lines: Iterable[SourceLine | None], near: SourceLine | None) -> str:
    """ "lines 41 and 43", with the file's name where it is not that of `near`."""
    known = sorted({line for line in lines if line}, key=lambda line: (line.file, line.number))
    if not known:
        return "an unknown line"
    if near and all(line.file == near.file for line in known):
        return f"line{'s' * (len(known) > 1)} {_listing([str(line.number) for line in known])}"
    return _listing([line.brief for line in known])


def threads_text(threads: NDArray) -> str:
    """ "threads 0-31 and 64", from sorted numbers."""
    runs = np.split(threads, (np.diff(threads) != 1).nonzero()[0] + 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(parts) > 4:
        parts[3:] = [f"{sum(map(len, runs[3:]))} more"]
    return f"thread{'s' * (len(threads) > 1)} {_listing(parts)}"


def does(who: str, verb: str) -> str:
    """ "thread 3 reads", but "threads 0-31 read"."""
    if who.startswith("threads"):
        verb = " ".join(word.removesuffix("s") for word in verb.split())
    return f"{who} {verb}"


def entry(text: str, line: SourceLine | None) -> str:
    """A sentence, its source line, and under those any further lines of `text`."""
    head, *rest = text.split("\n")
    place = [f"at {line}"] if line else []
    quote = [f"  {line.text}"] if line and line.text else []
    return "\n".join([f"  {head}", *(f"    {row}" for row in (*place, *quote, *rest))])


def report(
    kind: type[E], title: str, entries: Iterable[str], remedy: str, line: SourceLine | None
) -> E:
    paragraphs = [title, *entries]
    if remedy:
        paragraphs.append(textwrap.indent(_filled(remedy), "  "))
    error = kind("\n\n".join(paragraphs), line)
    error.quotes_line = False
    return error


def _filled(text: str) -> str:
    """Wrapped, with each call on one line, so that it can be copied."""
    glue = "\N{NO-BREAK SPACE}"
    glued = re.sub(r"\w\([^()]*\)", lambda call: call[0].replace(" ", glue), text)
    return textwrap.fill(glued, _WIDTH - 2, break_on_hyphens=False).replace(glue, " ")
