"""A dictionary that forgets, so that a long-running process stays the same size."""

from __future__ import annotations

from typing import TypeVar

V = TypeVar("V")


class Memo(dict[object, V]):
    """Read it as a `dict`. Threads may share it: a lost entry is only computed again."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def keep(self, key: object, value: V) -> V:
        if len(self) >= self.capacity:
            for oldest in list(self)[: self.capacity // 4 + 1]:
                self.pop(oldest, None)
        self[key] = value
        return value
