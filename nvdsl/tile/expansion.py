"""Replace each step that stays in its place by its instructions, and by the barriers it needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from mlir import ir

from nvdsl.compose.pipeline import Cursor
from nvdsl.compose.writer import TileWriter
from nvdsl.core import dtypes, hopper
from nvdsl.core.layouts import Layout
from nvdsl.emit.ops import only_if
from nvdsl.hw.copies import commit_copies, wait_copies
from nvdsl.hw.threads import elect, fence_proxy, sync_block, warpgroup_id
from nvdsl.hw.tiles import Tile
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.functions import minimum
from nvdsl.lang.values.number import Number, cast
from nvdsl.mbarrier import Mbarriers
from nvdsl.tile import transfers
from nvdsl.tile.buffers import SharedTile
from nvdsl.tile.dependence import may_be_negative
from nvdsl.tile.operations import block_layout
from nvdsl.tile.plan import Plan
from nvdsl.tile.regions import Region
from nvdsl.tile.steps import Site, Step, written_before
from nvdsl.tma import commit_stores, wait_stores
from nvdsl.wgmma import accumulator, matmul_async, wait_wgmma

_ROOM_FOR_BARRIERS = 2048  # which come last in shared memory, and for a tile's alignment


def _name(item: Any) -> str:
    return f"{item.dtype}{list(item.shape)}" if isinstance(item, Fragment) else str(item)


class Expander:
    """`top` is an op before the roles; `start` and `end` enclose the user's code."""

    def __init__(
        self, plan: Plan, maps: transfers.TensorMaps, top: Any, start: Any, end: Any
    ) -> None:
        self.plan, self.maps = plan, maps
        self.top, self.start, self.end = top, start, end
        self.threads, self.warpgroups = plan.recording.threads, plan.recording.warpgroups
        self._in_flight = {step for loop in plan.loops for step in loop.in_flight}
        self._stages = {
            (reader.step, buffer): turn
            for turn in plan.turns
            for reader in turn.readers
            for buffer in turn.ring.buffers
        }
        self._writers: dict[Any, TileWriter] = {}
        self._ways: dict[Step, str] = {}
        self._arrivals: Any = None

    def run(self) -> None:
        fetches = {site.step for turn in self.plan.turns for site in turn.copies}
        own = [site for site in self.plan.sites if site.step not in fetches]
        self._choose_ways([site for site in own if site.step.kind == "copy"])
        for site in own:
            self._expand(site)
        for site in self.plan.sites:
            site.op.erase()

    def _choose_ways(self, copies: list[Site]) -> None:
        for site in copies:
            self._ways[site.step] = self._way(site)
        # A thread's store and TMA's are not ordered, so one array gets only one kind.
        for site in copies:
            if isinstance(target := site.step.target, Region):
                if any(self._ways.get(s.step) != "TMA" for s in self.plan.stores_to(target)):
                    self._ways[site.step] = "threads"

    def _way(self, site: Site) -> str:
        target, (source,), _ = site.step.operands_at(site.op)
        is_free = self.plan.may_use_tma(site.step)
        if isinstance(source, Region) and isinstance(target, SharedTile):
            if is_free and transfers.suits_tma(source, target, storing=False):
                return "TMA"
            return "cp.async" if transfers.is_plain(source, target) else "threads"
        if isinstance(target, Region) and is_free:
            if isinstance(source, SharedTile) and transfers.suits_tma(target, source, storing=True):
                return "TMA"
            if isinstance(source, Fragment) and self._writer(site, source, target):
                return "TMA"
        return "threads"

    def _own_rows(self, fragment: Fragment) -> Fragment | None:
        """This warpgroup's part, if the fragment is laid out as a product is."""
        rows, columns = fragment.shape
        if rows % (hopper.WGMMA_M * self.warpgroups) or columns % 8:
            return None
        if fragment.layout != block_layout(fragment.shape, self.warpgroups):
            return None
        return Fragment(Layout.accumulator(rows // self.warpgroups, columns), fragment.values)

    def _top_row(self, rows: int) -> Any:
        return rows * warpgroup_id() if self.warpgroups > 1 else 0

    def _rows_of(self, tile: Tile) -> Tile:
        rows = tile.shape[0] // self.warpgroups
        top = self._top_row(rows)
        return tile[top : top + rows]

    def _writer(self, site: Site, fragment: Fragment, region: Region) -> TileWriter | None:
        """The way out by TMA, if the array suits it and shared memory has room."""
        own = self._own_rows(fragment)
        shape = own is not None and transfers.piece_shape(region, own.shape[0])
        if not shape:
            return None
        key = ir.Value(region.base), tuple(region.tma_order()), shape
        if key not in self._writers:
            free = hopper.SHARED_BYTES - _ROOM_FOR_BARRIERS - current_kernel("a copy").shared_bytes
            slots = min(2, free // (math.prod(shape) * region.dtype.itemsize * self.warpgroups))
            if slots < 1:
                return None
            with written_before(self.start, site.op.location):
                tma, name = self.maps.get(region, shape), f"{region} on its way out"
                self._writers[key] = writer = TileWriter(tma, slots=slots, name=name)
            if not all(each.step in self.plan.announced for each in self.plan.stores_to(region)):
                with written_before(self.end, site.op.location, f"finish the stores to {region}"):
                    writer.drain()
        return self._writers[key]

    def _expand(self, site: Site) -> None:
        step, op = site.step, site.op
        target, sources, extra = step.operands_at(op)
        action: Callable[..., Any] = getattr(self, f"_{step.kind}")
        if self._ways.get(step) == "TMA" and isinstance(target, SharedTile):
            self._create_barrier(op.location)
        with written_before(op, op.location, self._label(step, extra)):
            before, after = self._guards(site)
            if before or step in self.plan.guarded:
                self._meet(site, is_before=True)
            ends = [self._resolved(step, item) for item in (target, *sources)]
            result = action(site, *ends, extra)
            if after:
                self._meet(site, is_before=False)
        if step in self.plan.announced and not after:
            label = f"finish the stores to {target}" if isinstance(target, Region) else "barrier"
            with written_before(op, op.location, label):
                self._meet(site, is_before=False)
        if result is not None:
            op.result.replace_all_uses_with(result)

    def _label(self, step: Step, extra: Any) -> str | None:
        names = [_name(item) for item in step.sources]
        if step.kind == "copy":
            return f"copy {names[0]} -> {step.target} ({self._ways[step]})"
        if step.kind == "gemm":
            return f"gemm {' @ '.join(names)}{' (left in flight)' * (step in self._in_flight)}"
        if step.kind in ("load", "fill"):
            return f"{step.kind} {step.target or names[0]}"
        return "barrier" if step.kind == "sync" else None

    def _exposed(self, step: Step) -> list[SharedTile]:
        tiles = [x for x in (step.target, *step.sources) if isinstance(x, SharedTile)]
        return [tile for tile in tiles if self.plan.is_exposed(tile.buffer)]

    def _guards(self, site: Site) -> tuple[bool, bool]:
        """Whether threads meet before the step, and after it.

        They do both around whatever writes shared memory, so that reading it needs no care.
        """
        step = site.step
        if not step.is_collective:
            return False, False
        if self._exposed(step) or any(map(self.plan.is_ordered, (step.target, *step.sources))):
            return True, True
        if isinstance(step.target, SharedTile):
            return True, self._ways.get(step) != "TMA"
        return isinstance(step.target, Region) and self.plan.may_overwrite(site), False

    def _meet(self, site: Site, *, is_before: bool) -> None:
        step, exposed = site.step, self._exposed(site.step)
        by_tma = self._ways.get(step) == "TMA"
        if any(tile.buffer.is_raw for tile in exposed):
            wait_wgmma()
        if isinstance(step.target, SharedTile):
            touched = self._threads_read(step.target) if by_tma else not is_before
        else:
            touched = False
        if touched or exposed:
            fence_proxy("shared")
        if any(map(self.plan.is_mapped, (step.target, *step.sources))):
            fence_proxy("global")
        stores_by_tma = by_tma and isinstance(step.target, Region)
        if stores_by_tma:
            self._finish_stores(fence=not is_before)
        sync_block()
        if stores_by_tma and is_before and step in self.plan.guarded:
            fence_proxy("global")

    def _threads_read(self, tile: SharedTile) -> bool:
        """Whether threads ever load from it, so that a barrier alone does not hold TMA back."""
        return any(
            step.kind != "gemm" and self._ways.get(step) != "TMA"
            for step in (site.step for site in self.plan.uses[tile.buffer])
            if any(isinstance(x, SharedTile) and x.buffer is tile.buffer for x in step.sources)
        )

    def _finish_stores(self, *, fence: bool) -> None:
        """Wait until TMA has written the array. With `fence`, for threads to use it."""
        with only_if(elect()):
            wait_stores(written=True)
            if fence:
                fence_proxy("global")

    def _resolved(self, step: Step, item: Any) -> Any:
        if not isinstance(item, SharedTile):
            return item
        turn = self._stages.get((step, item.buffer))
        whole = item.buffer.storage[0 if turn is None else turn.index]
        return whole if step.kind == "raw" else item.part_of(whole)

    def _create_barrier(self, location: Any) -> None:
        """One mbarrier serves every TMA load that is waited for at once."""
        if self._arrivals is None:
            with written_before(self.top, location, "barrier for single copies"):
                self._arrivals = Mbarriers(1, name="tile.copy")
                self._arrivals[0].init(1, elect("block"))
                self._lap = Cursor(1)

    def _copy(self, site: Site, target: Any, source: Any, _: None) -> None:
        way = self._ways[site.step]
        corner = target.tma_corner()[-2:] if way == "TMA" and isinstance(target, Region) else ()
        if not (doubtful := list(filter(may_be_negative, corner))):
            self._move(site, target, source, way)
            return
        # A TMA store cannot start before its array.
        is_inside = functools.reduce(minimum, doubtful) >= 0
        with only_if(is_inside):
            self._move(site, target, source, way)
        with only_if(~is_inside):
            self._finish_stores(fence=True)
            sync_block()
            self._move(site, target, source, "threads")
            fence_proxy()
            sync_block()

    def _move(self, site: Site, target: Any, source: Any, way: str) -> None:
        if isinstance(source, Fragment):
            self._store(site, source, target, way)
        elif way == "threads":
            transfers.move_by_threads(source, target, self.threads)
        elif way == "cp.async":
            transfers.start_by_threads(source, target, self.threads)
            commit_copies()
            wait_copies()
        elif isinstance(target, Tile):
            tma, barrier = self.maps.get(source, target.shape, target.swizzle), self._arrivals[0]
            with only_if(elect("block")):
                barrier.expect(target)
                tma.load(target, barrier, at=source.tma_corner())
            barrier.try_wait(self._lap.advance()[1])
        else:
            tma = self.maps.get(target, source.shape, source.swizzle)
            with only_if(elect("block")):
                tma.store(source, at=target.tma_corner())
                commit_stores()
                wait_stores()

    def _store(self, site: Site, fragment: Fragment, target: Any, way: str) -> None:
        own = self._own_rows(fragment)
        if isinstance(target, Tile):
            if own is not None and target.dtype.bits == 16:
                own.store(self._rows_of(target))
            else:
                fragment.store(target)
        elif way == "TMA" and own is not None and (writer := self._writer(site, fragment, target)):
            *outer, row, column = target.tma_corner()
            writer.write(own, (*outer, row + self._top_row(own.shape[0]), column))
        else:
            fragment.store(*target.matrix())

    def _fill(self, site: Site, target: Any, number: Number) -> None:
        transfers.move_by_threads(number, target, self.threads)

    def _load(self, site: Site, _: None, source: Any, extra: tuple[Layout, Number]) -> Number:
        layout, fill = extra
        if isinstance(source, Tile):
            return Fragment.load(layout, source).values
        matrix, corner = source.matrix()
        return Fragment.load(layout, matrix, corner, fill).values

    def _gemm(self, site: Site, _: None, a: Any, b: Tile, addend: Fragment | None) -> Number:
        a = self._rows_of(a) if isinstance(a, Tile) else self._own_rows(a)
        if addend is None:
            return matmul_async(a, b).wait().values
        product = accumulator((a.shape[0], b.shape[1]), addend.dtype)
        if site.step in self._in_flight:
            product.update_accumulator(addend.values)
            product.mma(a, b)
            return product.acc_op
        product.assign(self._own_rows(addend))
        product.mma(a, b)
        return product.wait().values

    def _read(self, site: Site, _: None, tile: Tile, element: tuple[Any, Any]) -> Number:
        return tile[element]

    def _write(self, site: Site, tile: Tile, extra: tuple[Any, Number]) -> None:
        tile[extra[0]] = extra[1]

    def _raw(self, site: Site, _: None, tile: Tile, extra: None) -> Number:
        return cast(tile.offset, dtypes.i32)

    def _sync(self, site: Site, _: None, extra: None) -> None:
        sync_block()
