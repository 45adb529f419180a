"""The kernel for scales of whole rows and columns, or none.

One warp streams tiles of A and B through a ring, and another stages each tile's scales. Two
warpgroups multiply, scale and write: either each its half of a tile, or each a tile in turn.
"""

from __future__ import annotations

from collections.abc import Callable

import nvdsl as nv
from nvdsl.kernels.fp8.scales import Scale, read
from nvdsl.kernels.fp8.schedule import GroupTile, Schedule
from nvdsl.kernels.fp8.tiling import ROWS, STEP_BYTES, TRIM, RowTiling

_WARP = 32

# Takes a subtile, its row and column, and its group's end.
Write = Callable[[nv.Fragment, nv.Integer, nv.Integer, nv.Integer], None]


class _Operands:
    """The ring of tiles of A and B."""

    def __init__(self, a_tma: nv.TMA, b_tma: nv.TMA, steps: int, tiling: RowTiling) -> None:
        self.steps, self.tiling, maps = steps, tiling, {"a_tiles": a_tma, "b_tiles": b_tma}
        self.pipeline = nv.TilePipeline(
            tiling.stages, maps, consumers=tiling.sharers, name="operands"
        )

    def load(self, tile: GroupTile) -> None:
        for step in nv.range(self.steps, unroll=1):
            k = step * self.pipeline.tiles[0].shape[-1]
            self.pipeline.load((tile.m, k), (tile.group, k, tile.n))

    def _next(self, top: nv.Integer, columns: int) -> tuple[nv.Tile, nv.Tile]:
        a, b = self.pipeline.wait_for_tiles()
        return a[top : top + self.tiling.consumer_rows], b[:, :columns]

    def multiply(self, top: nv.Integer, columns: int, hand_over: Callable[[], None]) -> nv.Fragment:
        """The product's rows from `top` on, summed in the tensor cores.

        It calls `hand_over` once its last multiply has started.
        """
        product = nv.matmul_async(*self._next(top, columns))
        for _ in nv.range(1, self.steps, unroll=1):
            a, b = self._next(top, columns)
            product += a @ b
            self.pipeline.release()
        hand_over()
        total = product.wait()
        self.pipeline.release()
        return total

    def multiply_accurately(
        self, top: nv.Integer, columns: int, hand_over: Callable[[], None]
    ) -> nv.Fragment:
        """The same, with each step's product added in full f32."""
        total = nv.Fragment.full(nv.Layout.accumulator(ROWS, columns), 0, nv.f32)
        run = self.tiling.run(self.steps)
        for count, length in zip(divmod(self.steps, run), (run, 1), strict=True):
            for _ in nv.range(count, unroll=1):
                total = self._add_run(total, top, length)
        hand_over()
        return total

    def _add_run(self, total: nv.Fragment, top: nv.Integer, steps: int) -> nv.Fragment:
        """Each step but the last is added while the next is multiplied."""
        products = [nv.matmul_async(*self._next(top, total.shape[1]))]
        for step in range(steps):
            if step + 1 < steps:
                products.append(nv.matmul_async(*self._next(top, total.shape[1])))
            partial = products[step].wait(pending=int(step + 1 < steps))
            self.pipeline.release()
            total += partial
        return total

    def pass_over(self) -> None:
        """Give back a tile's stages unread."""
        for _ in nv.range(self.steps, unroll=1):
            self.pipeline.wait()
            nv.sync_warpgroup()  # one thread releases for all, so none may still be waiting
            self.pipeline.release()


class _Scales:
    """One tile's scales, which reach shared memory while its product is computed."""

    def __init__(self, scale_a: Scale, scale_b: Scale, tiling: RowTiling) -> None:
        self.scale_a, self.scale_b = scale_a, scale_b
        self.of_rows = nv.shared(tiling.rows, nv.f32, name="row_scales")
        self.of_columns = nv.shared(tiling.columns, nv.f32, name="column_scales")
        self.pipeline = nv.Pipeline(
            1, consumers=tiling.sharers, producers=_WARP, release_by="warp", name="scales"
        )

    def load(self, tile: GroupTile) -> None:
        """One warp calls it. Past an edge, where nothing is stored, the last scale repeats."""
        rows, columns = (
            [nv.lane_id() + start for start in range(0, len(staged), _WARP)]
            for staged in (self.of_rows, self.of_columns)
        )
        moves = [(self.of_rows, i, read(self.scale_a, tile.m + i, 0)) for i in rows]
        moves += [
            (self.of_columns, i, read(self.scale_b, tile.group, 0, tile.n + i)) for i in columns
        ]
        stage = self.pipeline.acquire()
        for staged, i, scale in moves:
            staged[i] = scale
        self.pipeline.commit(stage)

    def apply(self, subtile: nv.Fragment, top: nv.Integer, left: int) -> nv.Fragment:
        rows, columns = subtile.shape
        return (
            subtile * self.of_columns[left : left + columns] * self.of_rows[top : top + rows, None]
        )


class _Consumer:
    """One of the two warpgroups that multiply and write. `index` tells which."""

    def __init__(self, index: nv.Integer, operands: _Operands, scales: _Scales | None) -> None:
        self.index, self.operands, self.scales = index, operands, scales
        self.tiling = operands.tiling
        self.top = 0 if self.tiling.ping_pong else ROWS * index
        if self.tiling.ping_pong:
            self.order = nv.PingPong(index)
            self.whose = nv.local((), nv.i32)
            self.whose[()] = 0

    def _hand_over(self) -> None:
        # Waiting for the scales before passing on keeps the two warpgroups' waits in order.
        if self.scales is not None:
            self.scales.pipeline.wait()
        if self.tiling.ping_pong:
            self.order.pass_on()

    def _multiply_and_write(self, tile: GroupTile, columns: int, write: Write) -> None:
        operands, top = self.operands, self.top
        multiply = operands.multiply_accurately if self.tiling.accurate else operands.multiply
        total = multiply(top, columns, self._hand_over)
        for down in range(0, total.shape[0], ROWS):
            for left in range(0, columns, self.tiling.subtile):
                subtile = total[down : down + ROWS, left : left + self.tiling.subtile]
                if self.scales is not None:
                    subtile = self.scales.apply(subtile, top + down, left)
                write(subtile, tile.m + top + down, tile.n + left, tile.end)

    def _compute(self, tile: GroupTile, write: Write) -> None:
        if self.tiling.ping_pong:
            self.order.take()
        if tile.m + self.top >= tile.end:
            self.operands.pass_over()
            self._hand_over()
        elif tile.trimmed:
            self._multiply_and_write(tile, self.tiling.columns - TRIM, write)
        else:
            self._multiply_and_write(tile, self.tiling.columns, write)
        if self.scales is not None:
            self.scales.pipeline.release()

    def visit(self, tile: GroupTile, write: Write) -> None:
        if not self.tiling.ping_pong or self.whose[()] == self.index:
            self._compute(tile, write)
        else:
            self.operands.pipeline.skip(self.operands.steps)
            if self.scales is not None:
                self.scales.pipeline.skip(1)
        if self.tiling.ping_pong:
            self.whose[()] ^= 1


def zero_rows(out: nv.Array, first: nv.Integer, thread: nv.Integer, threads: int) -> None:
    """In a kernel: `threads` threads of each block clear its share of the rows from `first` on."""
    zeros = nv.Fragment.full(nv.Layout.private(1, 8), 0, out.dtype)
    for row in nv.range(first + nv.block_id.x, out.shape[0], nv.grid_dim.x, unroll=1):
        for column in nv.range(thread * 8, out.shape[1], threads * 8, unroll=1):
            zeros.store(out, at=(row, column))


def launch(
    a: nv.Array,
    b: nv.Array,
    offsets: nv.Array | None,
    scale_a: Scale | None,
    scale_b: Scale | None,
    out: nv.Array,
    tiling: RowTiling,
    blocks: int,
) -> None:
    """In a host function, for `a` [M, K], `b` [G, K, N] and an `out` that all suit TMA."""
    tile_k = STEP_BYTES // a.dtype.itemsize
    tiles = Schedule(out.shape, offsets, tiling, blocks)
    a_tma = nv.TMA.tiled(a, (tiling.rows, tile_k), multicast=tiles.same_rows)
    b_tma = nv.TMA.tiled(b, (tile_k, tiling.columns), multicast=tiles.same_columns)
    out_tma = nv.TMA.tiled(out, (ROWS, tiling.subtile))
    producer_registers, consumer_registers = nv.split_registers(2)

    @nv.kernel(grid=tiles.grid, block=384, cluster=tiles.cluster_size, early_launch=True)
    def scaled_gemm() -> None:
        if nv.thread_rank() == _WARP:
            for tma in (a_tma, b_tma, out_tma):
                tma.prefetch()
        operands = _Operands(a_tma, b_tma, nv.cdiv(a.shape[1], tile_k), tiling)
        scales = None if scale_a is None or scale_b is None else _Scales(scale_a, scale_b, tiling)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                tiles.for_each(operands.load)
                operands.pipeline.drain()
            if scales is not None and nv.warp_id() == 1:
                tiles.for_each(scales.load)

        with nv.Warpgroup(128, consumer_registers, count=2) as consumer:
            worker = _Consumer(consumer.index, operands, scales)
            writer = nv.TileWriter(out_tma, slots=tiling.slots)

            def write(
                subtile: nv.Fragment, row: nv.Integer, column: nv.Integer, end: nv.Integer
            ) -> None:
                # TMA stops at the array's edges, but not at a group's.
                if offsets is None or row + ROWS <= end:
                    writer.write(subtile, at=(row, column))
                elif row < end:
                    subtile.store(out[:end], at=(row, column))

            end = tiles.for_each(lambda tile: worker.visit(tile, write))
            if offsets is not None:
                zero_rows(out, end, nv.thread_rank() - 128, 256)
            writer.drain()

    scaled_gemm()
