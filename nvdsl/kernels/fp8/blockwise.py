"""The kernel for scales that change with every 128 of K.

One warp streams tiles of A and B through a pipeline, and another copies the scales of a run of
steps at a time into a second one. A consumer multiplies one part of its tile for one step, and
meanwhile adds the product before, scaled, to its total.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels.fp8.block_tiling import BlockTiling
from nvdsl.kernels.fp8.kernel import zero_rows
from nvdsl.kernels.fp8.scales import BLOCK, Scale, clamped, is_array
from nvdsl.kernels.fp8.schedule import Schedule, Work
from nvdsl.kernels.fp8.tiling import ROWS
from nvdsl.kernels.splitting import split_tiles

_WARP = 32


def _copy(staged: nv.Array, scale: Scale, *index: nv.Integer) -> None:
    if is_array(scale):
        nv.copy_async(staged, scale[(*clamped(index, scale), None)])
    else:
        staged[0] = scale


class _Scales:
    """The pipeline of scales. They come one by one, so they may have any strides and alignment."""

    def __init__(self, scale_a: Scale, scale_b: Scale, tiling: BlockTiling, run: int) -> None:
        self.scale_a, self.scale_b, self.tiling, self.run = scale_a, scale_b, tiling, run
        stages = tiling.scale_stages(run)
        self.of_rows = nv.shared((stages, run, tiling.rows), nv.f32, name="row_scales")
        self.of_stripes = nv.shared((stages, run, tiling.stripes), nv.f32, name="column_scales")
        self.ring = nv.Pipeline(
            stages,
            consumers=tiling.consumers,
            producers=_WARP,
            release_by="warp",
            cp_async=True,
            name="scales",
        )

    def load(self, tile: Work, first: nv.Integer, last: nv.Integer) -> None:
        """One warp calls it."""
        tiling, lane = self.tiling, nv.lane_id()
        stripe = (tile.n + lane * tiling.stripe) // BLOCK
        for start in nv.range(first, last, self.run, unroll=1):
            stage = self.ring.acquire()
            for i in nv.range(nv.minimum(self.run, last - start), unroll=1):
                for top in range(0, tiling.rows, _WARP):
                    staged = self.of_rows[stage.index, i, top + lane, None]
                    _copy(staged, self.scale_a, tile.m + top + lane, start + i)
                if lane < tiling.stripes:
                    staged = self.of_stripes[stage.index, i, lane, None]
                    _copy(staged, self.scale_b, tile.group, start + i, stripe)
            self.ring.commit(stage)

    def of_part(self, at: tuple[nv.Integer, nv.Integer], top: nv.Integer, left: int) -> nv.Fragment:
        """The product of the two scales for each element of a part, `at` a stage and a step."""
        layout, stripe = nv.Layout.accumulator(ROWS, self.tiling.part_columns), self.tiling.stripe
        rows = self.of_rows[(*at, slice(top, top + ROWS), None)]
        upper, lower = nv.Fragment.load(layout.reduced(1), rows).registers()
        stripes = self.of_stripes[at].load()
        by_row = {0: (stripes * upper).registers(), 8: (stripes * lower).registers()}
        return nv.Fragment(layout, [by_row[i][(left + j) // stripe] for i, j in layout.positions])


class _Consumer:
    """A warpgroup, whose rows of each tile start at `top`."""

    def __init__(self, ring: nv.TilePipeline, scales: _Scales, top: nv.Integer) -> None:
        self.ring, self.scales, self.top, self.tiling = ring, scales, top, scales.tiling

    def multiply(self, steps: nv.Integer) -> list[nv.Fragment]:
        """The totals of its parts."""
        run, shape = self.scales.run, (ROWS, self.tiling.part_columns)
        totals = [nv.Fragment.full(nv.Layout.accumulator(*shape), 0, nv.f32)] * len(
            self.tiling.parts
        )
        products = [nv.accumulator(shape) for _ in range(2)]
        runs, rest = divmod(steps, run)
        for _ in nv.range(runs, unroll=1):
            totals = self._add_steps(totals, products, self.scales.ring.wait(), 0, run)
            self.scales.ring.release()
        if rest:
            stage = self.scales.ring.wait()
            for step in nv.range(rest, unroll=1):
                totals = self._add_steps(totals, products, stage, step, 1)
            self.scales.ring.release()
        return totals

    def _add_steps(
        self,
        totals: list[nv.Fragment],
        products: list[nv.Accumulator],
        stage: nv.Integer,
        first: nv.Integer,
        count: int,
    ) -> list[nv.Fragment]:
        """They are unrolled, because ptxas cannot overlap products across a loop's iterations."""
        parts, totals = self.tiling.parts, list(totals)
        last = count * len(parts) - 1
        for number in range(last + 2):
            if number <= last:
                if number % len(parts) == 0:
                    a, b = self.ring.wait_for_tiles()
                down, left = parts[number % len(parts)]
                rows = a[self.top + down : self.top + down + ROWS]
                # A run-time flag ties the product to its registers, or ptxas would take more.
                columns, adds = b[:, left : left + self.tiling.part_columns], nv.const(False)
                products[number % 2].mma(rows, columns, accumulate=adds)
            if number:
                step, part = divmod(number - 1, len(parts))
                down, left = parts[part]
                scale = self.scales.of_part((stage, first + step), self.top + down, left)
                product = products[(number - 1) % 2].wait(pending=int(number <= last))
                if part == len(parts) - 1:
                    self.ring.release()
                totals[part] = nv.fma(product, scale, totals[part]).pinned()
        return totals

    def pass_over(self, steps: nv.Integer) -> None:
        """Give back a tile's stages unread."""
        for step in nv.range(steps, unroll=1):
            if step % self.scales.run == 0:
                self.scales.ring.wait()
                self.scales.ring.release()
            self.ring.wait()
            nv.sync_warpgroup()  # one thread releases for all, so none may still be waiting
            self.ring.release()


def launch(
    a: nv.Array,
    b: nv.Array,
    offsets: nv.Array | None,
    scales: tuple[Scale, Scale],
    out: nv.Array,
    tiling: BlockTiling,
    blocks: int,
) -> None:
    """In a host function, for `a` [M, K], `b` [G, K, N] and an `out` that all suit TMA."""
    (scale_a, scale_b), split, steps = scales, tiling.split, nv.cdiv(a.shape[1], BLOCK)
    by_column = scale_b if is_array(scale_b) and scale_b.shape[2] == b.shape[2] > 1 else None
    clusters = max(min(blocks, nv.multiprocessors(cluster=split)) // split, 1)
    tiles, run = (
        split_tiles(Schedule(out.shape, offsets, tiling, clusters), split),
        tiling.run(steps),
    )
    a_tma = nv.TMA.tiled(a, (tiling.rows, BLOCK), multicast=tiles.same_rows)
    b_tma = nv.TMA.tiled(b, (BLOCK, tiling.columns), multicast=tiles.same_columns)
    out_tma = nv.TMA.tiled(out, (ROWS, tiling.subtile))
    producer_registers, consumer_registers = nv.split_registers(tiling.consumers)
    threads = tiling.consumers * nv.WARP_GROUP_SIZE

    @nv.kernel(grid=tiles.grid, block=128 + threads, cluster=tiles.cluster_size, early_launch=True)
    def block_scaled_gemm() -> None:
        if nv.thread_rank() == _WARP:
            for tma in (a_tma, b_tma, out_tma):
                tma.prefetch()
        maps = {"a_tiles": a_tma, "b_tiles": b_tma}
        ring = nv.TilePipeline(tiling.stages, maps, consumers=tiling.consumers, name="operands")
        staged = _Scales(scale_a, scale_b if by_column is None else 1.0, tiling, run)
        exchange = nv.ClusterExchange(nv.Peers(split), slots=1)
        first, last = ((exchange.peers.index + i) * steps // split for i in range(2))
        count = last - first if steps % split else steps // split
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

        def load(tile: Work) -> None:
            for k in nv.range(first * BLOCK, last * BLOCK, BLOCK, unroll=1):
                ring.load((tile.m, k), (tile.group, k, tile.n))

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                tiles.for_each(load)
                if tiling.cluster != (1, 1):
                    ring.drain()
            if nv.warp_id() == 1:
                tiles.for_each(lambda tile: staged.load(tile, first, last))
                staged.ring.drain()

        with nv.Warpgroup(128, consumer_registers, count=tiling.consumers) as role:
            consumer = _Consumer(ring, staged, role.index * (tiling.rows // tiling.consumers))
            writer = nv.TileWriter(out_tma, slots=tiling.slots)
            # By 0. A compiler that knew each step's stage would hoist all descriptors, and spill.
            ring.skip(nv.block_id.y)

            def write(total: nv.Fragment, row: nv.Integer, column: nv.Integer, tile: Work) -> None:
                total = exchange.reduce_scatter(total)
                column += exchange.peers.index * total.shape[1]
                if by_column is not None:
                    layout = total.layout.reduced(0)
                    total *= nv.Fragment.load(layout, by_column[tile.group], at=(0, column))
                # TMA stops at the array's edges, but not at a group's.
                if offsets is None or row + ROWS <= tile.end:
                    writer.write(total, at=(row, column))
                elif row < tile.end:
                    total.store(out[: tile.end], at=(row, column))

            def compute(tile: Work) -> None:
                row = tile.m + consumer.top
                if offsets is not None and row >= tile.end:
                    consumer.pass_over(count)
                else:
                    for total, (down, left) in zip(
                        consumer.multiply(count), tiling.parts, strict=True
                    ):
                        write(total, row + down, tile.n + left, tile)

            end = tiles.for_each(compute)
            if offsets is not None:
                zero_rows(out, end, nv.thread_rank() - 128, threads)
            writer.drain()

    block_scaled_gemm()
