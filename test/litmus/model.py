"""The PTX memory model for straight-line programs, as the manual's axioms give it.

It judges the generated programs, and shares nothing with the checker: it builds the graph of
causality from the program's text, where the checker keeps clocks while the program runs.
"""

from dataclasses import dataclass
from typing import NamedTuple

SCOPES = ("warp", "block", "cluster", "gpu")


class Actor(NamedTuple):
    block: int  # clusters are of two
    thread: int

    def group(self, scope):
        warp = self.block, self.thread // 32
        return {"warp": warp, "block": self.block, "cluster": self.block // 2, "gpu": 0}[scope]


def common_scope(one, other):
    return next(scope for scope in SCOPES if one.group(scope) == other.group(scope))


@dataclass(frozen=True, eq=False)
class Step:
    """One instruction. Without an actor, all threads run it."""

    kind: str
    actor: Actor | None = None
    scope: str | None = None  # or a proxy fence's space
    order: str = "relaxed"
    link: int = 0  # which flag or mbarrier
    peer: int = 0  # the block that holds the mbarrier
    finished: bool = True  # whether a TMA store is awaited until it has written


SIGNALS, WAITS = ("store", "add", "arrive"), ("poll", "try_wait")
ACCESSES = ("read", "write", "tma_load", "tma_store")


def writes(access, space):
    return access.kind in ("write", "tma_store" if space == "global" else "tma_load")


def _morally_strong(one, other):
    needed = SCOPES.index(common_scope(one.actor, other.actor))
    return min(SCOPES.index(one.scope), SCOPES.index(other.scope)) >= needed


def _pattern_ends(operation, order, neighbours):
    """The operation if it has the order itself, and each fence on that side of it."""
    fences = [step for step in neighbours if step.kind == "fence" and step.actor == operation.actor]
    return [operation, *fences] if operation.order == order else fences


def _synchronising_pairs(steps, is_observed, hands_back):
    for place, signal in enumerate(steps):
        if signal.kind not in SIGNALS:
            continue
        wait = next(step for step in steps if step.kind in WAITS and step.link == signal.link)
        if hands_back and signal.kind == "arrive":
            yield signal, wait
        if is_observed or _morally_strong(signal, wait):
            for release in _pattern_ends(signal, "release", steps[:place]):
                for acquire in _pattern_ends(wait, "acquire", steps[steps.index(wait) + 1 :]):
                    if _morally_strong(release, acquire):
                        yield release, acquire


def _causes(steps, pairs):
    """For each step, those that precede it in base causality order."""
    seen = {step.actor: set() for step in steps if step.actor}
    before = {}
    for step in steps:
        if step.kind == "barrier":
            seen = {
                actor: set().union(
                    *(seen[x] for x in seen if x.group(step.scope) == actor.group(step.scope))
                )
                for actor in seen
            }
        elif step.actor:
            for release, acquire in pairs:
                if acquire is step:
                    seen[step.actor] |= before[release] | {release}
            before[step] = set(seen[step.actor])
            seen[step.actor].add(step)
    return before


def is_ordered(steps, space, *, lenient):
    """Whether the first access to the word precedes the second.

    Practice departs from the manual in two ways, which `lenient` allows: an arrive for the block
    reaches a peer, and hands back what was only read, or a TMA load's target for the next load.
    And it lets a proxy fence be anywhere on the path, where practice puts it in the thread that
    touched the memory.
    """
    first, second = (step for step in steps if step.kind in ACCESSES)
    hands_back = lenient and (not writes(first, space) or first.kind == second.kind == "tma_load")
    before = _causes(steps, list(_synchronising_pairs(steps, lenient, hands_back)))
    if first not in before[second] or (writes(first, space) and not first.finished):
        return False
    if first.kind.startswith("tma") or not second.kind.startswith("tma"):
        return True
    return any(
        first in before[fence] and (lenient or fence.actor == first.actor)
        for fence in before[second]
        if fence.kind == "fence_proxy" and fence.scope in (None, space)
    )
