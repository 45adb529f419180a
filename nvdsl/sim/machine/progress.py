"""Tells on stderr how far a long launch has come, and how long the rest will take."""

from __future__ import annotations

import sys
import time

_QUIET_SECONDS = 3.0


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


class Progress:
    def __init__(self, name: str, clusters: int, cluster_size: int) -> None:
        self._name, self._total, self._size = name, clusters, cluster_size
        self._done = 0
        self._start = time.monotonic()
        self._next = self._start + _QUIET_SECONDS
        self._line_is_open = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._line_is_open:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def advance(self) -> None:
        self._done += 1

    def poll(self) -> None:
        now = time.monotonic()
        if now < self._next:
            return
        left = (now - self._start) * (self._total - self._done) / max(self._done, 1)
        text = (
            f"nvdsl: simulating {self._name}: {self._done * self._size:,} of "
            f"{self._total * self._size:,} blocks, "
            f"{'about' if self._done else 'perhaps over'} {_duration(left)} left"
        )
        if left > 600:
            text += "; Ctrl-C stops it, and a smaller problem checks the same code"
        self._line_is_open = sys.stderr.isatty()
        if self._line_is_open:
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            print(text, file=sys.stderr, flush=True)
        self._next = now + (1 if self._line_is_open else 30)
