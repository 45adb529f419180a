"""How the thread that deals a block's jobs tells the others of each."""

from __future__ import annotations

from collections.abc import Sequence

from nvdsl.core import dtypes, hopper
from nvdsl.lang.values.functions import cdiv
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.memory import local, shared
from nvdsl.lang.values.number import Integer, Number
from nvdsl.mbarrier import Mbarriers

__rewritten__ = True


class JobBoard:
    """One thread posts jobs of `words` i32 in shared memory, and `readers` threads read each.

    So only that thread divides, or waits for global memory. It may be `slots` jobs ahead.
    Make it at the kernel's top level.
    """

    def __init__(self, words: int, readers: int, slots: int = 2) -> None:
        aligned = cdiv(words, 4) * 4
        self._posts = shared((slots, aligned), dtypes.i32, name="the block's jobs")[:, :words]
        self._posted, self._read = (Mbarriers(slots, name=x) for x in ("posted", "read"))
        if thread_rank() == 0:
            for slot in range(slots):
                self._posted[slot].init(1)
                self._read[slot].init(readers)
        self._count = local((), dtypes.i32)
        self._count[()] = 0

    def _advance(self) -> tuple[Integer, Integer]:
        """The next job's phase and slot."""
        count = self._count[()]
        self._count[()] = count + 1
        return divmod(count, self._posts.shape[0])

    def post(self, words: Sequence[Integer]) -> None:
        """Wait for a free slot, and fill it."""
        room = self._posts.shape[1]
        hopper.require(len(words) == room, f"the board takes {room} words, not {len(words)}")
        phase, slot = self._advance()
        self._read[slot].try_wait(phase + 1)
        for i, word in enumerate(words):
            self._posts[slot, i] = word
        self._posted[slot].arrive()

    def read(self) -> list[Number]:
        """Wait for the next job's words."""
        phase, slot = self._advance()
        self._posted[slot].try_wait(phase)
        words = self._posts[slot].load().registers()
        self._read[slot].arrive()
        return words
