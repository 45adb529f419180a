"""Threads as a barrier sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from nvdsl.sim.memory.clocks import Team
from nvdsl.sim.values import NDArray

# What a step returns to give up the processor. Whoever wakes the strand resumes it...
RETRY = -1  # at the same step
PAUSE = -2  # at the next step
GONE = -3  # never: it has exited, or other strands have taken over its lanes


class Waiter(Protocol):
    """Threads of one block, which can sleep."""

    threads: NDArray  # their sorted numbers within the block

    @property
    def team(self) -> Team: ...

    def who(self, lane: int | None = None) -> str: ...
    def wait(self, queue: list[Waiter], explain: Callable[[], str]) -> None: ...
    def wake(self) -> None: ...


def wake_all(queue: list[Waiter]) -> None:
    for waiter in queue:
        waiter.wake()
    queue.clear()
