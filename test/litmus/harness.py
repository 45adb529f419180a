"""What all litmus tests share.

A litmus test is a small program in two forms, `broken` and corrected, that checks its own
results. The simulator runs one team of blocks once. A card runs hundreds of teams, hundreds of
times, with random delays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, wraps

import numpy as np

import nvdsl as nv

WORDS, FLAGS, BOX = 4096, 128, 256  # of each team's data, of its flags, and of one TMA copy
LINE = 32  # words in a line of the caches
_MOST_POLLS = 1 << 17
_MOST_DELAY_NS = 2048


class OnCard(Enum):
    """How a broken form may run on a card."""

    STRESSED = "stressed"
    ONCE = "once"  # it spins until it gives up, or needs the whole card
    ALONE = "alone"  # it may fault its context, so it gets a process of its own
    NEVER = "never"  # it may hang at an instruction that has no time-out


@dataclass
class Litmus:
    name: str
    topic: str
    summary: str
    program: Callable
    error: type
    advice: str  # a pattern for the call that the report must name
    on_card: OnCard
    slow: bool
    calls: int = 1

    @cached_property
    def _jit(self):
        def host(data, flags, faults, tick, *, broken, call):
            label = self.label(broken)
            self.program(Trial(label, data, flags, faults, tick, call), broken)

        return nv.jit(host)

    def label(self, broken):
        """The name of its kernels."""
        return f"{self.name}__{'broken' if broken else 'corrected'}"

    def compile(self, broken, teams):
        return self._jit.compile(*_arrays(np, teams), 1, broken=broken, call=0).ptx

    def run(self, broken, teams=1, launches=1, library=np):
        """The number of launches in which a thread saw a wrong value, or gave up a wait."""
        data, flags, faults = _arrays(library, teams)
        failed = library.zeros((), np.int32)
        for tick in range(1, launches + 1):
            for array in data, flags, faults:
                array.fill(0)
            for call in range(self.calls):
                self._jit(data, flags, faults, tick, broken=broken, call=call)
            failed += faults[0] != 0
        return int(failed)


def _arrays(library, teams):
    return [library.zeros(shape, np.int32) for shape in ((teams, WORDS), (teams, FLAGS), 2)]


SUITE: dict[str, Litmus] = {}


def litmus(error=nv.RaceError, advice="", *, on_card=OnCard.STRESSED, slow=False, calls=1):
    """Register a host function of a `Trial` and `broken`. Its module names the topic."""

    def register(program):
        name, topic = program.__name__, program.__module__.rpartition(".")[2]
        summary = program.__doc__
        SUITE[name] = Litmus(name, topic, summary, program, error, advice, on_card, slow, calls)
        return program

    return register


def one_kernel(blocks=1, threads=1, **options):
    """Make a host function of a kernel that takes a `Thread` and `broken`."""

    def decorate(body):
        @wraps(body)
        def program(trial, broken):
            trial.launch(lambda me: body(me, broken), blocks, threads, **options)

        del program.__wrapped__
        return program

    return decorate


class Trial:
    """One launch's arrays, which start as zeros, and its number `tick`, which is never zero."""

    def __init__(self, label, data, flags, faults, tick, call):
        self.call = call  # of a test that takes several
        self.label, self.data, self.flags, self.faults, self.tick = label, data, flags, faults, tick
        self.tma = nv.TMA((1, BOX), data)

    def launch(self, body, blocks=1, threads=1, *, teams=None, cluster=1, **options):
        """A team's blocks lie along y, far apart, so that they seldom share a multiprocessor."""

        def kernel():
            body(Thread(self))

        kernel.__name__ = self.label
        grid = (teams or len(self.data), blocks)
        nv.kernel(grid, threads, cluster=(1, cluster), **options)(kernel)()


class Thread:
    def __init__(self, trial):
        self.team, self.block, self.id = nv.block_id.x, nv.block_id.y, nv.thread_id.x
        self.data, self.flags = trial.data[self.team], trial.flags[self.team]
        self.tick, self.tma, self._faults = trial.tick, trial.tma, trial.faults

    def expect(self, holds):
        if not holds:
            nv.atomic_add(self._faults, 0, 1)

    def dawdle(self, who=None):
        """Sleep for a while that depends on the launch, the block and `who`, or else the warp."""
        who = self.id // 32 if who is None else who
        seed = (self.tick * 7919 + self.team * 104729 + self.block * 611 + who * 1299).astype(
            nv.u32
        )
        delay = (seed * 2654435761 >> 16) % _MOST_DELAY_NS
        nv.asm("nanosleep.u32 $0;", "r", delay, simulate=lambda delay: None)

    def until(self, condition):
        """Spin, but not for ever."""
        polls = 0
        while not condition():
            polls += 1
            if polls == _MOST_POLLS:
                self.expect(False)
                break

    def wait_for(self, flag, value=1, **how):
        self.until(lambda: nv.atomic_load(self.flags, flag, **how) == value)

    def clog(self):
        """Fill this block's queue of stores with scattered ones, in the data's second half."""
        for word in range(8):
            self.data[WORDS // 2 + 8 * self.id + word] = self.tick

    def write_message(self):
        """A word in each of many lines, some of which will be slow to arrive."""
        self.dawdle()
        for _ in nv.range(self.team % 8 * 16):  # all teams queue for one slice of L2
            nv.atomic_add(self._faults, 1, 1)
        for line in range(32):
            self.data[4 * LINE * line] = self.tick

    def cache_message(self):
        """Read the words beside the message, so that its old value is in this block's L1."""
        self.expect(sum(self.data[4 * LINE * line + 1] for line in range(32)) == 0)

    def check_message(self):
        self.expect(sum(self.data[4 * LINE * line] for line in range(32)[::-1]) == 32 * self.tick)

    def load_box(self, box, barrier, start=0):
        barrier.expect(box)
        self.tma.load(box, barrier, at=(self.team, start))

    def store_box(self, box, start=0):
        self.tma.store(box, at=(self.team, start))
        nv.commit_stores()

    def mbarrier(self, arrivals=1):
        (barrier,) = nv.Mbarriers(1)
        barrier.init(arrivals, predicate=self.id == 0)
        return barrier


def shared_box():
    return nv.shared((1, BOX), nv.i32, name="box")
