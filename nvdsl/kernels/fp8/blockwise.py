"""The kernel for scales that change with every 128 of K.

One warp streams tiles of A and B through a pipeline, and another brings the scales of a run of
steps at a time into a second one. A consumer multiplies one part of its tile for one step, and
adds the product, scaled, to its total. The other consumer, or its own next product, keeps the
tensor cores busy meanwhile.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels.fp8.block_tiling import ALIGNED_ROWS, LONGEST_RUN, SCALE_STAGES, BlockTiling
from nvdsl.kernels.fp8.kernel import zero_rows
from nvdsl.kernels.fp8.scales import BLOCK, Scale, clamped, is_array, read
from nvdsl.kernels.fp8.schedule import GroupTile, Schedule
from nvdsl.kernels.fp8.tiling import ROWS

_WARP = 32


class _BlockScales:
    """The pipeline of scales. `scale_a` is best a tensor map; threads can copy any other."""

    def __init__(
        self, scale_a: Scale | nv.TMA, scale_b: Scale, tiling: BlockTiling, run: int
    ) -> None:
        self.scale_a, self.scale_b, self.tiling, self.run = scale_a, scale_b, tiling, run
        outer = (SCALE_STAGES, LONGEST_RUN)
        self.of_rows = nv.shared((*outer, tiling.rows + ALIGNED_ROWS), nv.f32, name="row_scales")
        self.of_stripes = nv.shared((*outer, tiling.stripes), nv.f32, name="column_scales")
        self.pipeline = nv.Pipeline(
            SCALE_STAGES,
            consumers=tiling.consumers,
            producers=_WARP,
            release_by="warp",
            cp_async=not isinstance(scale_a, nv.TMA),
            name="scales",
        )

    def skew(self, tile: GroupTile) -> nv.Integer:
        """Where in a stage the tile's first row lies, since a group may start at any."""
        return tile.m % ALIGNED_ROWS if isinstance(self.scale_a, nv.TMA) else 0

    def load(self, tile: GroupTile, first: nv.Integer, last: nv.Integer) -> None:
        """One warp calls it."""
        stripes, width = self.tiling.stripes, self.tiling.stripe
        places = [divmod(i + nv.lane_id(), stripes) for i in range(0, self.run * stripes, _WARP)]
        for start in nv.range(first, last, self.run, unroll=1):
            of_stripes = [
                read(self.scale_b, tile.group, start + step, (tile.n + stripe * width) // BLOCK)
                for step, stripe in places
            ]
            stage = self.pipeline.acquire()
            staged = self.of_rows[stage.index]
            if not isinstance(self.scale_a, nv.TMA):
                self._copy_rows(staged, self.scale_a, tile.m, start)
            elif nv.lane_id() == 0:
                self.scale_a.load(staged, stage, at=(start, tile.m - self.skew(tile)))
            for (step, stripe), scale in zip(places, of_stripes, strict=True):
                if step < LONGEST_RUN:
                    self.of_stripes[stage.index, step, stripe] = scale
            self.pipeline.commit(stage)

    def _copy_rows(self, staged: nv.Array, scale: Scale, m: nv.Integer, start: nv.Integer) -> None:
        for step in nv.range(self.run, unroll=1):
            for top in nv.range(0, self.tiling.rows, _WARP, unroll=1):
                row = top + nv.lane_id()
                if is_array(scale):
                    source = scale[(*clamped((m + row, start + step), scale), None)]
                    nv.copy_async(staged[step, row, None], source)
                else:
                    staged[step, row] = read(scale)

    def of_step(self, stage: nv.Integer, step: nv.Integer, top: nv.Integer) -> nv.Fragment:
        """The products of the two scales, by this thread's row and by stripe."""
        layout = nv.Layout.accumulator(ROWS, self.tiling.part).reduced(1)
        rows = nv.Fragment.load(layout, self.of_rows[stage, step, top : top + ROWS, None])
        stripes = self.of_stripes[stage, step].load()
        return (nv.vector(rows.registers()).reshape(2, 1) * stripes).pinned()

    def of_part(self, of_step: nv.Fragment, left: int) -> nv.Fragment:
        """One of those for each element of the part that starts at column `left`."""
        layout, tiling = nv.Layout.accumulator(ROWS, self.tiling.part), self.tiling
        places = [
            i // 8 * tiling.stripes + (left + j) // tiling.stripe for i, j in layout.positions
        ]
        factors = of_step.registers()
        return nv.Fragment(layout, [factors[place] for place in places])


class _Product:
    """One consumer's share of one tile: 64 rows from `top` on, with a total for each part."""

    def __init__(
        self, pipeline: nv.TilePipeline, scales: _BlockScales, top: nv.Integer, tile: GroupTile
    ) -> None:
        self.pipeline, self.scales, self.tiling = pipeline, scales, scales.tiling
        self.rows, self.first_scale = slice(top, top + ROWS), top + scales.skew(tile)
        self.products = [
            nv.accumulator((ROWS, self.tiling.part)) for _ in range(self.tiling.products)
        ]
        zeros = nv.Fragment.full(self.products[0].layout, 0, nv.f32)
        self.totals = [zeros] * (self.tiling.columns // self.tiling.part)

    def multiply(self, steps: nv.Integer) -> nv.Fragment:
        runs, rest = divmod(steps, self.scales.run)
        for _ in nv.range(runs, unroll=1):
            self._add_run()
        if rest:
            stage = self.scales.pipeline.wait()
            for step in nv.range(rest, unroll=1):
                factors = self.scales.of_step(stage, step, self.first_scale)
                tiles = self.pipeline.wait_for_tiles()
                for part in range(len(self.totals)):
                    self._start(self.products[0], tiles, part)
                    self._add(self.products[0].wait(), factors, part)
            self.scales.pipeline.release()
        layout = nv.Layout.accumulator(ROWS, self.tiling.columns)
        return nv.Fragment(layout, [x for total in self.totals for x in total.registers()])

    def _start(self, product: nv.Accumulator, tiles: tuple[nv.Tile, ...], part: int) -> None:
        (a, b), width = tiles, self.tiling.part
        # A run-time flag ties the product to its registers, or ptxas would take more.
        product.mma(
            a[self.rows], b[:, part * width : (part + 1) * width], accumulate=nv.const(False)
        )

    def _add(self, product: nv.Fragment, factors: nv.Fragment, part: int) -> None:
        if part == len(self.totals) - 1:
            self.pipeline.release()
        scale = self.scales.of_part(factors, part * self.tiling.part)
        self.totals[part] = nv.fma(product, scale, self.totals[part]).pinned()

    def _add_run(self) -> None:
        """It is unrolled, because ptxas cannot overlap products across a loop's iterations.

        Nothing slow may come between a product's end and the next one's start. So the stage of
        scales is taken and given back while a product runs, and a step's scales are read ahead of
        its tiles' barrier, where they arrive during the additions.
        """
        run, parts, lag = self.scales.run, len(self.totals), len(self.products) - 1
        tiles = self.pipeline.wait_for_tiles()
        self._start(self.products[0], tiles, 0)
        stage = self.scales.pipeline.wait()
        factors = [self.scales.of_step(stage, 0, self.first_scale)]
        for number in range(run * parts + lag):
            step, part = divmod(number, parts)
            if 0 < step < run and part == 0:
                factors.append(self.scales.of_step(stage, step, self.first_scale))
                tiles = self.pipeline.wait_for_tiles()
            if 0 < number < run * parts:
                self._start(self.products[number % (lag + 1)], tiles, part)
            if number == run * parts - 1:
                self.scales.pipeline.release()
            if number >= lag:
                ended = self.products[(number - lag) % (lag + 1)].wait(lag if step < run else 0)
                step, part = divmod(number - lag, parts)
                self._add(ended, factors[step], part)


def _pass_over(pipeline: nv.TilePipeline, scales: _BlockScales, steps: nv.Integer) -> None:
    """Give back a tile's stages unread."""
    for step in nv.range(steps, unroll=1):
        if step % scales.run == 0:
            scales.pipeline.wait()
            scales.pipeline.release()
        pipeline.wait()
        nv.sync_warpgroup()  # one thread may release for all, so none may still be waiting
        pipeline.release()


def launch(
    a: nv.Array,
    b: nv.Array,
    offsets: nv.Array | None,
    scales: tuple[Scale, Scale],
    out: nv.Array,
    tiling: BlockTiling,
    blocks: int,
    scales_by_tma: bool,
) -> None:
    """In a host function, for `a` [M, K], `b` [G, K, N] and an `out` that all suit TMA."""
    (scale_a, scale_b), split, steps = scales, tiling.split, nv.cdiv(a.shape[1], BLOCK)
    by_column = scale_b if is_array(scale_b) and scale_b.shape[2] == b.shape[2] > 1 else None
    clusters = max(min(blocks, nv.multiprocessors(cluster=split)) // split, 1)
    tiles = Schedule(out.shape, offsets, tiling, clusters)
    a_tma = nv.TMA.tiled(a, (tiling.rows, BLOCK), multicast=tiles.same_rows, l2promo=256)
    b_tma = nv.TMA.tiled(b, (BLOCK, tiling.columns), multicast=tiles.same_columns, l2promo=256)
    out_tma = nv.TMA.tiled(out, (ROWS, tiling.columns // split))
    of_rows: Scale | nv.TMA = scale_a
    if scales_by_tma and is_array(scale_a):
        of_rows = nv.TMA((LONGEST_RUN, tiling.rows + ALIGNED_ROWS), scale_a.T)
    producer_registers, consumer_registers = nv.split_registers(tiling.consumers)
    threads = tiling.consumers * nv.WARP_GROUP_SIZE

    @nv.kernel(
        grid=(tiles.grid, split),
        block=128 + threads,
        cluster=(tiles.cluster_size, split),
        early_launch=True,
    )
    def block_scaled_gemm() -> None:
        if nv.thread_rank() == _WARP:
            for tma in (a_tma, b_tma, of_rows, out_tma):
                if isinstance(tma, nv.TMA):
                    tma.prefetch()
        pipeline = nv.TilePipeline(
            tiling.stages(steps),
            {"a_tiles": a_tma, "b_tiles": b_tma},
            consumers=tiling.consumers,
            release_by="warp",
            name="operands",
        )
        staged = _BlockScales(
            of_rows, scale_b if by_column is None else 1.0, tiling, tiling.run(steps)
        )
        exchange = nv.ClusterExchange(nv.Peers(split), slots=1)
        first, last = ((exchange.peers.index + i) * steps // split for i in range(2))
        count = last - first if steps % split else steps // split
        if offsets is not None:
            nv.wait_for_previous_kernel()  # the schedule reads them

        def load_scales(tile: GroupTile) -> None:
            nv.wait_for_previous_kernel()
            staged.load(tile, first, last)

        def load(tile: GroupTile) -> None:
            nv.wait_for_previous_kernel()  # in the loop, so that the first tile is found meanwhile
            for k in nv.range(first * BLOCK, last * BLOCK, BLOCK, unroll=1):
                pipeline.load((tile.m, k), (tile.group, k, tile.n))

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                tiles.for_each(load)
                if tiling.cluster != (1, 1):
                    pipeline.drain()
            if nv.warp_id() == 1:
                tiles.for_each(load_scales)
                staged.pipeline.drain()  # its copies must not outlive it

        with nv.Warpgroup(128, consumer_registers, count=tiling.consumers) as role:
            top = role.index * ROWS
            writer = nv.TileWriter(
                out_tma, slots=1
            )  # all of a tile, so that it never waits for TMA
            # By 0. A compiler that knew each step's stage would hoist all descriptors, and spill.
            pipeline.skip(nv.block_id.z)
            nv.wait_for_previous_kernel()
            nv.allow_next_kernel()

            def write(
                total: nv.Fragment, row: nv.Integer, column: nv.Integer, tile: GroupTile
            ) -> None:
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

            def compute(tile: GroupTile) -> None:
                if offsets is not None and tile.m + top >= tile.end:
                    _pass_over(pipeline, staged, count)
                else:
                    total = _Product(pipeline, staged, top, tile).multiply(count)
                    write(total, tile.m + top, tile.n, tile)

            end = tiles.for_each(compute)
            if offsets is not None and nv.block_id.y == 0:
                zero_rows(out, end, nv.thread_rank() - 128, threads)
            writer.drain()

    block_scaled_gemm()
