"""How the thread that deals a block's jobs tells the others of each."""

from __future__ import annotations

from collections.abc import Sequence

import nvdsl as nv

_SLOTS, _MOST_WORDS = 2, 12


class Board:
    """One thread posts jobs of `words` integers in shared memory, and `readers` threads read each.

    So only that thread divides, or waits for global memory. Make it at the kernel's top level.
    """

    def __init__(self, words: int, readers: int) -> None:
        self._words = words
        self._posts = nv.shared((_SLOTS, _MOST_WORDS), nv.i32, name="the block's jobs")
        self._posted, self._read = (nv.Mbarriers(_SLOTS, name=x) for x in ("posted", "read"))
        if nv.thread_rank() == 0:
            for slot in range(_SLOTS):
                self._posted[slot].init(1)
                self._read[slot].init(readers)
        self._count = nv.local((), nv.i32)
        self._count[()] = 0

    def _advance(self) -> tuple[nv.Integer, nv.Integer]:
        count = self._count[()]
        self._count[()] = count + 1
        return divmod(count, _SLOTS)

    def post(self, words: Sequence[nv.Integer]) -> None:
        """Any further words are dropped."""
        phase, slot = self._advance()
        self._read[slot].try_wait(phase + 1)
        for i, word in enumerate(words[: self._words]):
            self._posts[slot, i] = word
        self._posted[slot].arrive()

    def read(self) -> list[nv.Number]:
        phase, slot = self._advance()
        self._posted[slot].try_wait(phase)
        words = self._posts[slot, : self._words].load().registers()
        self._read[slot].arrive()
        return words
