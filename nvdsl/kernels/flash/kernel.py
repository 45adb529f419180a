"""The attention kernel: a producer that streams Q, K and V, and consumers that take turns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import nvdsl as nv
from nvdsl.kernels.flash.schedule import Schedule, Work
from nvdsl.kernels.flash.softmax import ROWS, Softmax

_STAGES = 2  # of K, and of V


@dataclass(frozen=True)
class Tiling:
    """A block multiplies 64 queries for each of its `consumers` by `keys` keys at a time."""

    keys: int
    consumers: int = 2
    queries_in_registers: bool = True
    query_stages: int = 1


def launch(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    scale: Any,
    *,
    sign: int,
    causal: bool,
    tiling: Tiling,
    blocks: int,
) -> None:
    """Softmax in base 2 of `sign * scale * q @ k.T`, times `v`. `scale` is positive."""
    rows, width, consumers = ROWS * tiling.consumers, tiling.keys, tiling.consumers
    query_count, key_count = q.shape[2].astype(nv.i32), k.shape[2].astype(nv.i32)
    schedule = Schedule(out, key_count, rows, blocks, causal)
    q_tma = nv.TMA.tiled(q, (rows, q.shape[3]))
    k_tma = nv.TMA.tiled(k, (width, k.shape[3]))
    v_tma = nv.TMA.tiled(v, (width, v.shape[3]))
    out_tma = nv.TMA.tiled(out, (ROWS, 64))

    def last_key_tile(work: Work) -> Any:
        """Keys go from last to first, so that the tiles which need a mask come first."""
        return ((work.keys - 1).astype(nv.u32) // width).astype(nv.i32)

    def load_all(stream: nv.TilePipeline, array: Any) -> None:
        for work in schedule:
            matrix, last = schedule.matrix_of(array, work), last_key_tile(work)
            for step in nv.range(last + 1):
                stream.load((*matrix, (last - step) * width, 0))

    def produce(queries: nv.TilePipeline, keys: nv.TilePipeline, values: nv.TilePipeline) -> None:
        """A warp for each array, so that none waits behind another's ring."""
        if nv.warp_id() == 0:
            for work in schedule:
                queries.load((*schedule.matrix_of(q, work), work.top, 0))
        elif nv.warp_id() == 1:
            load_all(keys, k)
        elif nv.warp_id() == 2:
            values.load((0, 0, -width, 0))  # zeros, for the first step, which has no weights yet
            load_all(values, v)

    def masked(scores: Any, top: Any, left: Any) -> Any:
        end = nv.minimum(scores.indices(0) + top + 1, key_count) if causal else key_count
        return nv.where(scores.indices(1) < end - left, scores, -math.inf)

    def consume(
        me: Any, queries: nv.TilePipeline, keys: nv.TilePipeline, values: nv.TilePipeline
    ) -> None:
        writer, turns = nv.TileWriter(out_tma), nv.PingPong(me, consumers)
        sums = nv.accumulator((ROWS, v.shape[3]))
        weights = nv.Fragment.full(nv.Layout.accumulator(ROWS, width), 0, v.dtype)
        normaliser = nv.Fragment.full(sums.layout.reduced(1), 0, nv.f32)
        corner = (0, 0, query_count)  # of the tile that is yet to be written: none

        def next_scores(query: Any) -> Any:
            """Also starts to add the values of the step before, by its weights."""
            key = keys.wait_for_tiles()[0]
            turns.take()
            product = nv.matmul_async(query, key.T)
            sums.mma(weights, values.wait_for_tiles()[0])
            turns.pass_on()
            scores = product.wait(pending=1)
            keys.release()
            return scores if sign == 1 else scores * sign

        def wait_for_sums() -> Any:
            result = sums.wait()
            values.release()
            return result

        def write(result: Any) -> None:
            if corner[2] < query_count:
                writer.write(result * normaliser, at=(*corner, 0))

        for work in schedule:
            top, last = work.top + ROWS * me, last_key_tile(work)
            query = queries.wait_for_tiles()[0][ROWS * me : ROWS * me + ROWS]
            if tiling.queries_in_registers:
                query = nv.Fragment.load(nv.Layout.accumulator(*query.shape), query)
                queries.release()

            # The first step of these queries is also the last step of those before.
            scores = masked(next_scores(query), top, last * width)
            softmax = Softmax(scores, scale)
            first_weights = softmax.weigh(scores - softmax.peak, 0.0)
            finished = wait_for_sums()
            weights = first_weights.astype(v.dtype)
            write(finished)
            sums.assign(0)

            for step in nv.range(last):
                scores, left = next_scores(query), (last - 1 - step) * width
                if causal and width % rows and left + width - 1 > top:
                    scores = masked(scores, top, left)
                outgrown, peak = softmax.is_outgrown(scores), softmax.peak
                so_far = wait_for_sums()
                if outgrown:
                    sums.assign(so_far * softmax.raise_peak(scores))
                    # Subtracted before the scaling, a peak of any size leaves exactly zero.
                    scores, peak = scores - softmax.peak, nv.Fragment.full(peak.layout, 0, nv.f32)
                weights = softmax.weigh(scores, peak).astype(v.dtype)

            if not tiling.queries_in_registers:
                queries.release()
            normaliser, corner = softmax.normaliser(), (work.batch, work.head, top)

        sums.mma(weights, values.wait_for_tiles()[0])
        write(wait_for_sums())
        writer.drain()
        if me == 0:
            turns.take()  # the last consumer has passed on once more

    threads = nv.WARP_GROUP_SIZE * (1 + consumers)

    @nv.kernel(grid=schedule.grid, block=threads, early_launch=True)
    def attend() -> None:
        readers = "warp" if tiling.queries_in_registers else "warpgroup"
        ring = partial(nv.TilePipeline, consumers=consumers)
        queries = ring(tiling.query_stages, {"queries": q_tma}, release_by=readers)
        keys, values = ring(_STAGES, {"keys": k_tma}), ring(_STAGES, {"values": v_tma})
        few, many = nv.split_registers(consumers, producer=24)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

        with nv.Warpgroup(0, register_size=few, name="producer"):
            if nv.elect("warp"):
                produce(queries, keys, values)
        with nv.Warpgroup(nv.WARP_GROUP_SIZE, register_size=many, count=consumers) as consumer:
            consume(consumer.index, queries, keys, values)

    attend()
