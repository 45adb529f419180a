"""The kernel of `int4_gemm`, which computes the transposed product.

The weights are then wgmma's A, which may come from registers: each thread reads its own words of
a stage, widens them, and multiplies. The tokens are wgmma's N, which may be as small as 8.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels.int4.format import GROUPS, STEP, STEP_WORDS, STRIP, Scaling
from nvdsl.kernels.int4.tiling import WRITER_SLOTS, Int4Tiling

_THREADS = nv.WARP_GROUP_SIZE
_WORD_ROWS = 16  # of K, for which a thread has one word
_NIBBLES = 0x000F000F
_F16_BASE, _F16_BASE_BITS = 1024, 0x64006400  # its last place is worth 1, so a nibble adds to it
# A bf16's lowest eight bits count steps of 2^-133, and no bf16 factor makes those more than 1/64.
_BF16_FACTOR, _BF16_SHRINKING = 2.0**127, 64


def _shrinking(dtype: nv.DType) -> int:
    """By how much the widened weights, and so the sums, are too small."""
    return _BF16_SHRINKING if dtype is nv.bf16 else 1


class _Stages:
    """The pipeline of packed weights, scales and tokens."""

    def __init__(self, maps: tuple[nv.TMA, ...], scaling: Scaling, tiling: Int4Tiling) -> None:
        self.maps, self.scaling, self.tiling = maps, scaling, tiling
        (words, scales, tokens), count = maps, tiling.stages(scaling)
        self.tokens = tokens.shared_tiles(count, name="tokens")
        self.words = nv.shared((count, *words.tma_box_shape), nv.i32, name="words")
        self.scales = nv.shared((count, *scales.tma_box_shape), nv.i32, name="scales")
        self.pipeline = nv.Pipeline(count, consumers=tiling.across, release_by="warp", name="ring")
        # Where ptxas can see this constant, it loads it again for almost every use.
        self.base = nv.shuffle((_F16_BASE_BITS + nv.lane_id()).astype(nv.u32), 0)

    def load(self, m: nv.Integer, n: nv.Integer, k: nv.Integer) -> None:
        (words, scales, tokens), stage = self.maps, self.pipeline.acquire()
        words.load(self.words[stage.index], stage, at=(n // STRIP, k // STEP, 0, 0))
        scales.load(self.scales[stage.index], stage, at=(n // STRIP, self.scaling.group_at(k), 0))
        tokens.load(self.tokens[stage.index], stage, at=(k, m))
        self.pipeline.commit(stage)

    def release(self) -> None:
        """Give back a stage, and pass over those of the other consumers that share out K."""
        self.pipeline.release()
        if self.tiling.deep > 1:
            self.pipeline.skip(self.tiling.deep - 1)


class _Share:
    """What one thread multiplies of a stage: two columns of some strips."""

    def __init__(self, stages: _Stages, strip: nv.Integer) -> None:
        scaling, tiling, index = stages.scaling, stages.tiling, stages.pipeline.wait()
        thread, self.tokens = nv.thread_rank() % _THREADS, stages.tokens[index]
        self._words, self._terms = [], []
        for i in range(tiling.strips):
            words = stages.words[index, strip + i].reshape(-1, _THREADS, 4)
            terms = stages.scales[index, strip + i]
            pairs = terms.reshape(len(terms), scaling.terms, STRIP // 2, -1)
            self._words.append(words[:, thread].load().view(nv.u32).reshape(-1))
            self._terms.append(pairs[:, :, thread // 4])
        self._scaling, self._base = scaling, stages.base
        # Short groups have too many terms for the registers, and five consumers too few registers.
        has_room = scaling.has_long_groups and tiling.consumers < 5
        self._loaded = [terms.load() for terms in self._terms] if has_room else []

    def _terms_at(self, strip: int, k: int) -> nv.Fragment:
        """By term and column."""
        group = self._scaling.group_at(k)
        words = (
            self._loaded[strip][group, :, :] if self._loaded else self._terms[strip][group].load()
        )
        return words.view(self._scaling.dtype)

    def _widened(self, word: nv.Number, zero: nv.Fragment | nv.Scalar) -> nv.Fragment:
        """A word's values less `zero`, exactly: by half of K, column and row.

        The second column's nibbles are not shifted down, but take a factor 16 times smaller.
        """
        dtype = self.tokens.dtype
        pairs = [word >> half & _NIBBLES << column for half in (0, 8) for column in (0, 4)]
        factors = nv.vector([nv.const(1, dtype), nv.const(1 / 16, dtype)]).reshape(2, 1)
        if dtype is nv.bf16:
            tiny = nv.vector(pairs).view(dtype).reshape(2, 2, 2)
            return nv.fma(tiny, factors * _BF16_FACTOR, zero * (-1 / _BF16_SHRINKING))
        raised = nv.vector([pair | self._base for pair in pairs]).view(dtype).reshape(2, 2, 2)
        return nv.fma(raised, factors, factors * -_F16_BASE - zero)

    def weights(self, k: int, depth: int, *, scaled: bool) -> nv.Fragment:
        """wgmma's A for `depth` rows from `k` on."""
        dtype, values = self.tokens.dtype, []
        for strip, words in enumerate(self._words):
            for at in range(k, k + depth, _WORD_ROWS):
                scale, *others = self._terms_at(strip, at)[:, :, None].astype(dtype)
                weights = self._widened(words[at // _WORD_ROWS], others[0] if others else 8)
                if scaled and others[1:]:
                    weights = nv.fma(weights, scale, others[1] * (1 / _shrinking(dtype)))
                elif scaled:
                    weights *= scale
                values += weights.registers()
        return nv.Fragment(nv.Layout.wgmma_operand(len(self._words) * STRIP, depth, 2), values)

    def scales(self, k: int, layout: nv.Layout) -> nv.Fragment:
        """The scales at `k` of an accumulator's rows."""
        pairs = [self._terms_at(i, k)[0, :].astype(nv.f32) for i in range(len(self._terms))]
        return nv.Fragment(layout.reduced(1), [x for pair in pairs for x in pair.registers()])


def _scale_weights(stages: _Stages, strip: nv.Integer, count: nv.Integer) -> nv.Fragment:
    """A consumer's sums over `count` stages. It widens each piece while the last is multiplied."""
    tiling = stages.tiling
    total, piece = nv.accumulator((tiling.strips * STRIP, tiling.tokens)), STEP // tiling.strips
    # With few tokens the multiplies are short, and it pays more to free a stage at once.
    overlaps_stages = tiling.stores_by_tma
    for step in nv.range(count, unroll=1):
        share = _Share(stages, strip)
        for at in range(0, tiling.stage_k, piece):
            total += share.weights(at, piece, scaled=True) @ share.tokens[at : at + piece]
            # Any earlier in the stage, this branch makes ptxas serialise the multiplies.
            if overlaps_stages and 2 * (at + piece) == tiling.stage_k and step > 0:
                stages.release()
        if not overlaps_stages:
            nv.wait_wgmma(0)
            stages.release()
    sums = total.wait()
    if overlaps_stages:
        stages.release()
    return sums


def _scale_sums(stages: _Stages, strip: nv.Integer, count: nv.Integer) -> nv.Fragment:
    """The same, where a thread has far fewer sums than a group has weights."""
    tiling = stages.tiling
    product = nv.accumulator((tiling.strips * STRIP, tiling.tokens))
    total = nv.Fragment.full(product.layout, 0, nv.f32)
    for _ in nv.range(count, unroll=1):
        share = _Share(stages, strip)
        for at in range(0, tiling.stage_k, STEP):
            weights, adds = share.weights(at, STEP, scaled=False), at % GROUPS[-1] > 0
            if at and not adds:
                total = nv.fma(product.wait(), share.scales(at - 1, total.layout), total).pinned()
            product.mma(weights, share.tokens[at : at + STEP], accumulate=adds)
            nv.wait_wgmma(1)
        total = nv.fma(product.wait(), share.scales(tiling.stage_k - 1, total.layout), total)
        stages.release()
    return total


def _add_within_block(
    partial: nv.Fragment, place: nv.Integer, part: nv.Integer, tiling: Int4Tiling
) -> nv.Fragment:
    """The sum of the consumers that share out K, for the one whose `part` is 0."""
    values, thread = nv.vector(partial.registers()).reshape(-1, 4), nv.thread_rank() % _THREADS
    parts = nv.shared((tiling.across, tiling.deep - 1, values.shape[0], _THREADS, 4), nv.f32)
    barrier = nv.NamedBarrier(tiling.consumers * _THREADS)
    if part > 0:
        parts[place, part - 1, :, thread] = values
    barrier.sync()
    for other in parts[place, :, :, thread].load():
        values += other
    barrier.sync()  # the next tile writes them again
    return nv.Fragment(partial.layout, values.registers())


def _add_and_store(
    partial: nv.Fragment, exchange: nv.ClusterExchange, out: nv.Array, m: nv.Integer, n: nv.Integer
) -> None:
    """For too few tokens to share out: each block sums and stores some of every thread's values."""
    values, blocks = partial.registers(), exchange.peers.size
    share = nv.cdiv(len(values), blocks)
    padded = (values * blocks)[: share * blocks]
    flat = nv.Layout.interleaved((len(padded), _THREADS), threads=(1, _THREADS))
    sums, lane = exchange.reduce_scatter(nv.Fragment(flat, padded), axis=0), nv.lane_id()
    for i, total in enumerate(sums.registers()):
        number = exchange.peers.index * share + i
        row = m + number // 4 * 8 + lane % 4 * 2 + number % 2
        column = n + nv.warp_id() % 4 * 16 + number // 2 % 2 * 8 + lane // 4
        if (number < len(values)) & (row < out.shape[0]) & (column < out.shape[1]):
            out[row, column] = total


def launch(
    a: nv.Array,
    words: nv.Array,
    scales: nv.Array,
    out: nv.Array,
    scaling: Scaling,
    tiling: Int4Tiling,
) -> None:
    """In a host function, for inputs that suit TMA, and an `out` that does if the tiling asks."""
    strips, stage_k, split = tiling.columns // STRIP, tiling.stage_k, tiling.split
    clusters = nv.multiprocessors(cluster=split) // split
    tiles = nv.TileScheduler(out.shape, (tiling.tokens, tiling.columns), clusters)
    maps = (
        nv.TMA((strips, stage_k // STEP, *STEP_WORDS), words, l2promo=256),
        nv.TMA((strips, scaling.groups_in(stage_k), scaling.words), scales),
        nv.TMA.tiled(a.T, (stage_k, tiling.tokens)),
    )
    out_tma = nv.TMA.tiled(out.T, (STRIP, tiling.subtile)) if tiling.stores_by_tma else None
    scales_sums = tiling.tokens <= 16 and scaling.has_long_groups and scaling.terms < 3
    multiply = _scale_sums if scales_sums else _scale_weights
    steps = nv.cdiv(a.shape[1], stage_k)
    is_heavy = tiling.strips > 1 or tiling.consumers > 3
    producer_registers, consumer_registers = (
        nv.split_registers(tiling.consumers) if is_heavy else (None, None)
    )

    @nv.kernel(
        grid=(tiles.grid, split),
        block=(1 + tiling.consumers) * _THREADS,
        cluster=(1, split),
        early_launch=True,
    )
    def int4_gemm() -> None:
        if nv.thread_rank() == 32:
            for tma in maps:
                tma.prefetch()
        stages, exchange = _Stages(maps, scaling, tiling), nv.ClusterExchange(slots=1)
        first, last = ((nv.cluster_rank() + i) * steps // split for i in range(2))
        if nv.thread_rank() == 32 and not tiling.stores_by_tma:
            # Memory would idle while the kernel before ends.
            _, n = tiles.work(nv.block_id.x)
            for i in range(tiling.deep):
                maps[0].prefetch_tile((n // STRIP, (first + i) * stage_k // STEP, 0, 0))
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for k in nv.range(first * stage_k, last * stage_k, stage_k, unroll=1):
                        stages.load(m, n, k)

        with nv.Warpgroup(128, consumer_registers, count=tiling.consumers) as consumer:
            place, part = divmod(consumer.index, tiling.deep)
            strip = place * tiling.strips
            writer = None if out_tma is None else nv.TileWriter(out_tma, slots=WRITER_SLOTS)
            ahead = part  # of a tile's stages, those before this consumer's first
            if tiling.deep > 1:
                stages.pipeline.skip(part)
            for m, n in tiles:
                count = nv.cdiv(last - first - ahead, tiling.deep)
                ahead += count * tiling.deep - (last - first)
                total = multiply(stages, strip, count) * _shrinking(a.dtype)
                if tiling.deep > 1:
                    total = _add_within_block(total, place, part, tiling)
                if writer is not None:  # and no consumers share out K
                    total = exchange.reduce_scatter(total)
                    writer.write(total, (n + strip * STRIP, m + nv.cluster_rank() * total.shape[1]))
                elif part == 0:
                    _add_and_store(total, exchange, out, m, n + strip * STRIP)
            if writer is not None:
                writer.drain()

    int4_gemm()
