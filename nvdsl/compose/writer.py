"""An epilogue's store: through shared memory and TMA, a subtile at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nvdsl.compose.pipeline import PipelineState
from nvdsl.core import hopper
from nvdsl.core.errors import TraceError
from nvdsl.hw.im2col import Im2col
from nvdsl.hw.threads import elect, fence_proxy, sync_warpgroup, warpgroup_id
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.fragment import Fragment, FragmentLike
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.number import Integer
from nvdsl.tma import TMA, commit_stores, wait_stores


class TileWriter:
    """Writes fragments through `tma`, in pieces of its tile's shape, while the next is prepared.

    Create it in the role that writes: each of its warpgroups gets `slots` pieces of shared
    memory. All threads of a warpgroup call its methods.
    """

    def __init__(self, tma: TMA | Im2col, *, slots: int = 2, name: str | None = None) -> None:
        kernel = current_kernel("a TileWriter")
        hopper.require(slots >= 1, f"a TileWriter has {slots} slots; it needs at least 1")
        if not isinstance(tma, TMA | Im2col):
            raise TraceError(f"a TileWriter takes the TMA of its array, not {tma!r}")
        if kernel.threads is None:
            raise TraceError("a TileWriter needs a constant block size")
        groups = kernel.warpgroups or range(kernel.threads // hopper.WARPGROUP_SIZE)
        self._tma, self._count = tma, slots
        self._slots = tma.shared_tiles(len(groups), slots, name=name)[warpgroup_id() - groups.start]
        self._state = PipelineState(slots)
        self._leader = elect()

    def name_after(self, name: str) -> None:
        self._slots.name_after(name)

    def write(self, fragment: FragmentLike, at: Sequence[Integer], **options: object) -> None:
        """Convert `fragment` and start to store it from `at` on. `options` are `TMA.store`'s."""
        if not isinstance(fragment, FragmentLike) or not isinstance(at, Sequence) or len(at) < 2:
            raise TraceError(f"write takes a fragment and its corner, not {fragment!r} and {at!r}")
        fragment = fragment.as_fragment()
        rows, columns = self._tma.tile_shape
        if fragment.shape[0] % rows or fragment.shape[1] % columns:
            raise TraceError(f"{fragment!r} is not a whole number of pieces of {(rows, columns)}")
        for top in range(0, fragment.shape[0], rows):
            for left in range(0, fragment.shape[1], columns):
                subtile = fragment[top : top + rows, left : left + columns]
                self._write_subtile(subtile, (*at[:-2], at[-2] + top, at[-1] + left), options)

    def _write_subtile(
        self, subtile: Fragment, at: Sequence[Integer], options: dict[str, Any]
    ) -> None:
        slot, leader = self._slots[self._state.advance()[0]], self._leader
        if self._count == 1:
            self.drain()
            sync_warpgroup()
        subtile.store(slot)
        fence_proxy("shared")
        if self._count > 1:
            # One barrier then says both that this slot is written and that the next is free.
            choose(leader, lambda: wait_stores(self._count - 2), nothing)
        sync_warpgroup()

        def send() -> None:
            self._tma.store(slot, at=at, **options)
            commit_stores()

        choose(leader, send, nothing)

    def drain(self) -> None:
        """Wait until TMA has read every piece. Call it before the kernel ends."""
        choose(self._leader, wait_stores, nothing)
