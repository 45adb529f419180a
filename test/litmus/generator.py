"""Seeded programs in which a producer hands one word to a consumer, by way of up to two others.

Each hand-over is a flag, an mbarrier or a barrier, any part of which may be too weak. No program
can hang. `model` says which of them race.
"""

import random
from dataclasses import dataclass
from itertools import pairwise

import nvdsl as nv

from .harness import LINE, Litmus, OnCard
from .model import ACCESSES, SCOPES, Actor, Step, common_scope, is_ordered, writes

_ACTORS = [Actor(block, thread) for block in range(4) for thread in (0, 1, 32)]
_CARELESS = 0.15  # how often a choice is made without regard to what is needed
_WORDS = 4  # the least that TMA copies


@dataclass
class Program:
    space: str
    steps: list[Step]
    races: bool

    def __str__(self):
        return "\n".join([f"a word in {self.space} memory", *map(str, self.steps)])

    def as_litmus(self):
        def host(trial, broken):
            tma = nv.TMA((1, _WORDS), trial.data)
            trial.launch(lambda me: _run(self, me, tma), blocks=4, threads=64, cluster=2)

        return Litmus("generated", "", "", host, nv.RaceError, "", OnCard.STRESSED, False)


def generate(seed, *, disputed=False):
    """A program on which the manual and common practice agree; or if `disputed`, differ."""
    rng = random.Random(seed)
    while True:
        space = rng.choice(["global", "shared"])
        steps = _draw(rng, space)
        strictly, leniently = (is_ordered(steps, space, lenient=x) for x in (False, True))
        if (strictly != leniently) == disputed:
            return Program(space, steps, not strictly)


def _near(rng, actor, scopes):
    scope = rng.choice(scopes)
    return rng.choice([x for x in _ACTORS if x != actor and x.group(scope) == actor.group(scope)])


def _draw(rng, space):
    actors = [rng.choice(_ACTORS)]
    for _ in range(rng.randint(0, 2)):
        actors.append(_near(rng, actors[-1], SCOPES[1:]))
    last = _near(rng, actors[0], SCOPES[1:] if space == "global" else ["block"])
    if last != actors[-1]:
        actors.append(last)
    while True:
        kinds = rng.choices(ACCESSES, weights=(2, 2, 1, 1), k=2)
        first = Step(kinds[0], actors[0], finished=kinds[0] != "tma_store" or rng.random() < 0.7)
        second = Step(kinds[1], last)
        if writes(first, space) or writes(second, space):
            break
    steps = [first]
    if second.kind.startswith("tma") and rng.random() > _CARELESS:
        steps.append(
            Step("fence_proxy", first.actor, rng.choice([None, space, "shared", "global"]))
        )
    for link, (one, other) in enumerate(pairwise(actors)):
        needed = common_scope(one, other)
        ways = [_flag] if needed == "gpu" else [_flag, _mbarrier, _barrier]
        steps += rng.choice(ways)(rng, one, other, link)
    return [*steps, second]


def _scope(rng, one, other, choices, careless=_CARELESS):
    enough = [x for x in choices if SCOPES.index(x) >= SCOPES.index(common_scope(one, other))]
    return rng.choice(choices if rng.random() < careless else enough)


def _flag(rng, one, other, link):
    def side(kind, actor, order):
        """The operation on the flag, which itself never races, and any fence that goes with it."""
        scope = _scope(rng, one, other, SCOPES[1:], careless=0)
        if rng.random() < _CARELESS:
            return [Step(kind, actor, scope, link=link)]
        if rng.random() < 0.5:
            return [Step(kind, actor, scope, order, link)]
        reach = _scope(rng, one, other, SCOPES[1:], careless=2 * _CARELESS)
        fence = Step("fence", actor, reach, rng.choice(["seq_cst", "acq_rel"]))
        return [Step(kind, actor, scope, link=link), fence]

    signal = side(rng.choice(["store", "add"]), one, "release")
    return [*reversed(signal), *side("poll", other, "acquire")]


def _mbarrier(rng, one, other, link):
    arrive, wait = (_scope(rng, one, other, SCOPES[1:3], 2 * _CARELESS) for _ in range(2))
    return [
        Step("arrive", one, arrive, "release", link, other.block),
        Step("try_wait", other, wait, "acquire", link),
    ]


def _barrier(rng, one, other, link):
    if rng.random() < _CARELESS:
        return [Step("shuffle")]
    return [Step("barrier", scope=_scope(rng, one, other, SCOPES[:3], 2 * _CARELESS))]


class _Access:
    """One of a program's two accesses, with a place of its own at the far end of a TMA copy."""

    def __init__(self, me, step, number):
        self.me, self.step, self.value = me, step, me.tick + number
        self.start = LINE * (1 + 2 * me.block + number)
        self.box, self.landed = nv.shared((1, _WORDS), nv.i32), me.mbarrier()
        if me.id == 0:
            self.box[:, :] = self.value
            me.data[self.start] = self.value

    def make(self, space, word, tma, expected):
        me, kind = self.me, self.step.kind
        box, start = (self.box, 0) if space == "global" else (word, self.start)
        cell = me.data if space == "global" else word[0]
        if kind == "write":
            cell[0] = self.value
        elif kind == "read":
            me.expect(cell[0] == expected)
        elif kind == "tma_load":
            self.landed.expect(box)
            tma.load(box, self.landed, at=(me.team, start))
            self.landed.try_wait(0)
            if space == "global":
                me.expect(box[0, 0] == expected)
        else:
            tma.store(box, at=(me.team, start))
            nv.commit_stores()
            nv.wait_stores(written=self.step.finished)
            if space == "shared" and self.step.finished:
                me.expect(me.data[start] == expected)


def _synchronise(step, me, barriers):
    how = {"order": step.order, "scope": step.scope}
    if step.kind == "store":
        nv.atomic_store(me.flags, LINE * step.link, 1, **how)
    elif step.kind == "add":
        nv.atomic_add(me.flags, LINE * step.link, 1, **how)
    elif step.kind == "poll":
        me.wait_for(LINE * step.link, **how)
    elif step.kind == "fence":
        nv.fence(**how)
    elif step.kind == "fence_proxy":
        nv.fence_proxy(step.scope)
    elif step.kind == "arrive":
        peer = None if step.peer == step.actor.block else step.peer % 2
        barriers[step.link].arrive(peer=peer, scope=step.scope)
    elif step.kind == "try_wait":
        barriers[step.link].try_wait(0, scope=step.scope)
    elif step.kind == "shuffle":
        me.expect(nv.shuffle_xor(me.id, 1) == me.id ^ 1)
    else:
        {"warp": nv.sync_warp, "block": nv.sync_block, "cluster": nv.sync_cluster}[step.scope]()


def _run(program, me, tma):
    space, steps = program.space, program.steps
    word = nv.shared((1, _WORDS), nv.i32)
    barriers = {step.link: me.mbarrier() for step in steps if step.kind == "arrive"}
    first, second = _Access(me, steps[0], 0), _Access(me, steps[-1], 1)
    if me.id == 0:
        word[:, :] = 0
    nv.fence_proxy()
    nv.sync_block()
    for step in steps:
        if step.actor is None or (me.block, me.id) == step.actor:
            if step is first.step:
                me.dawdle()
                first.make(space, word, tma, 0)
            elif step is second.step:
                second.make(space, word, tma, first.value if writes(first.step, space) else 0)
            else:
                _synchronise(step, me, barriers)
    nv.wait_stores(written=True)
    nv.sync_cluster()
