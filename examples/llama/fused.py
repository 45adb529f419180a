"""The model's own kernels, in the tile layer."""

import math

import nvdsl as nv
from nvdsl import tile

CHUNK = 2048  # elements of a row that a block of the elementwise kernels takes
# With these, `token_product` takes a third of shared memory, so that the next ones fit beside it.
LONGEST_SEGMENT, STAGES = 256, 2
LEAST_GATE = 2.0**-40  # in magnitude, since the backward pass divides by it


def span(start, count):
    return slice(start, start + count)


def sigmoid(x):
    return nv.divide(1, 1 + nv.exp(-x, fast=True), fast=True)


def swiglu(gate, up):
    return gate * sigmoid(gate) * up


def rotated(low, high, cos, sin):
    return low * cos - high * sin, high * cos + low * sin


def by_token(*names):
    """One compilation serves any number of tokens, which is the first axis of these arrays."""
    return nv.jit(dynamic=dict.fromkeys(names, 0))


@by_token("sources", "angles", "targets")
def rope(sources, angles, targets, *, sign=1):
    """Rotate the first two sources, which are q and k, and copy any third.

    Each is [tokens, heads, d], and may be its own target. `angles` is [tokens, 2, d / 2].
    """
    half = angles.shape[2]

    @tile.kernel(angles.shape[0], early_launch=True)
    def rotate():
        t = nv.block_id.x
        cos, sin = tile.load(angles[t, 0]), sign * tile.load(angles[t, 1])
        pairs = [(tile.load(x[t, :, :half]), tile.load(x[t, :, half:])) for x in sources]
        results = [rotated(*pair, cos, sin) for pair in pairs[:2]] + pairs[2:]
        for (low, high), target in zip(results, targets, strict=True):
            tile.copy(low, target[t, :, :half])
            tile.copy(high, target[t, :, half:])

    rotate()


@nv.jit(dynamic={"k": 0, "v": 0, "slots": 0, "k_cache": 0, "v_cache": 0})
def store(k, v, slots, k_cache, v_cache):
    """Put each token's key and value in its slot of the caches, which are [slots, heads, d]."""

    @tile.kernel(slots.shape[0], early_launch=True)
    def store_in_pages():
        t = nv.block_id.x
        key, value, slot = tile.load(k[t]), tile.load(v[t]), slots[t]
        tile.copy(key, k_cache[slot])
        tile.copy(value, v_cache[slot])

    store_in_pages()


@by_token("gate_up", "out")
def gate(gate_up, out):
    """SwiGLU of [tokens, 2, width]."""

    @tile.kernel((out.shape[0], nv.cdiv(out.shape[1], CHUNK)), early_launch=True)
    def apply_gate():
        t, columns = nv.block_id.x, span(CHUNK * nv.block_id.y, CHUNK)
        g, up = (tile.load(gate_up[t, i, columns]).astype(nv.f32) for i in range(2))
        tile.copy(swiglu(g, up), out[t, columns])

    apply_gate()


@by_token("x", "gates", "out")
def gated_product(x, weight, gates, out):
    """`gate` of `x @ weight.T` for many tokens. `weight` is [2, width, depth].

    The card is at its power limit here, so a large tile is faster, since it loads less.
    `gates`, unless it is None, gets the first half of the product, for the backward pass.
    """
    blocks = nv.multiprocessors(cluster=2)
    tiles = nv.TileScheduler(out.shape, (256, 80), blocks, cluster=(2, 1), band=4)

    @tile.kernel(tiles.grid, block=256, cluster=2, specialise=True, early_launch=True)
    def multiply_and_gate():
        x_tile, w_tile = tile.shared((256, 64), x.dtype), tile.shared((160, 64), x.dtype)
        for m, n in tiles:
            rows, sums = span(m, 256), tile.fragment((256, 160))
            for k in tile.pipelined(0, x.shape[1], 64, num_stages=4):
                tile.copy(x[rows, span(k, 64)], x_tile)
                for i in range(2):
                    tile.copy(weight[i, span(n, 80), span(k, 64)], w_tile[span(80 * i, 80)])
                sums = tile.gemm(x_tile, w_tile.T, sums)
            for left in range(0, 80, 16):
                g, up = sums[:, span(left, 16)], sums[:, span(80 + left, 16)]
                if gates is not None:
                    g = nv.where(abs(g) < LEAST_GATE, LEAST_GATE, g)
                    tile.copy(g, gates[rows, span(n + left, 16)])
                tile.copy(swiglu(g, up), out[rows, span(n + left, 16)])

    multiply_and_gate()


@by_token("grad", "gates", "gated", "out")
def gate_gradients(grad, weight, gates, gated, out):
    """The gradients of SwiGLU's inputs, [tokens, 2, width], if its result's is `grad @ weight`.

    `gated` is that result. The second input is `gated / silu(gates)`, and so was not kept.
    """
    blocks = nv.multiprocessors(cluster=2)
    tiles = nv.TileScheduler(gates.shape, (128, 128), blocks, cluster=(2, 1))

    @tile.kernel(tiles.grid, cluster=2, specialise=True, ping_pong="tiles", early_launch=True)
    def multiply_and_differentiate():
        grad_tile, w_tile = tile.shared((128, 64), grad.dtype), tile.shared((64, 128), grad.dtype)
        halves = [tile.shared((128, 64), grad.dtype) for _ in range(2)]
        for m, n in tiles:
            rows, sums = span(m, 128), tile.fragment((128, 128))
            for k in tile.pipelined(0, grad.shape[1], 64, num_stages=5):
                tile.copy(grad[rows, span(k, 64)], grad_tile)
                tile.copy(weight[span(k, 64), span(n, 128)], w_tile)
                sums = tile.gemm(grad_tile, w_tile, sums)
            for left in range(0, 128, 64):
                for half, saved in zip(halves, (gates, gated), strict=True):
                    tile.copy(saved[rows, span(n + left, 64)], half)
                for i in range(0, 64, 16):  # so few at a time that the registers suffice
                    parts = [half[:, span(i, 16)] for half in halves]
                    differentiate_in_place(sums[:, span(left + i, 16)], *parts)
                for i, half in enumerate(halves):
                    tile.copy(half, out[rows, i, span(n + left, 64)])

    multiply_and_differentiate()


def differentiate_in_place(grad, gates, gated):
    g, result = tile.load(gates).astype(nv.f32), tile.load(gated)
    share = sigmoid(g)
    tile.copy(grad * result * (nv.divide(1, g, fast=True) + 1 - share), gates)
    tile.copy(grad * g * share, gated)


def segments_of(depth):
    """How many segments `token_product` cuts a row into: a power of two."""
    return 1 << (nv.cdiv(depth, LONGEST_SEGMENT) - 1).bit_length()


def suits_token_product(depth, parts):
    return segments_of(depth) * parts <= 64 and depth % (16 * segments_of(depth)) == 0


@nv.jit
def token_product(x, gain, eps, weight, extra, out, *, finish):
    """Multiply one token by `weight`, after an RMS norm if there is a `gain`.

    `weight` is [groups, parts, rows, depth], with two parts where RoPE or SwiGLU pairs the rows.
    From a column of sums and one of `extra` for each part, `finish(group, sums, extras)` gives the
    columns of `out`. That and `extra` are [groups, any, rows].

    Reading the weights is all the work. They are constant, so the producer fills its stages while
    the previous kernels still run, and memory has no pause between them.
    """
    groups, parts, rows, depth = weight.shape
    # wgmma takes 64 rows, too many to share a matrix evenly among the multiprocessors. So it gets
    # the segments of a few. Each meets all the token's segments, and only one product is kept.
    segments = segments_of(depth)
    length, height = depth // segments, 64 // parts
    count, weights = height // segments, weight.reshape(groups, parts, -1, length)
    x, gains = (None if each is None else each.reshape(segments, length) for each in (x, gain))
    steps = nv.cdiv(rows, count)
    blocks = min(nv.multiprocessors(), groups * steps)
    constant = [weight] if gain is None else [weight, gain]

    @tile.kernel(blocks, specialise=True, blocks_per_sm=3, early_launch=True, constant=constant)
    def product():
        w_tile = tile.shared((64, length), weight.dtype)
        x_tile = tile.shared((segments, length), x.dtype)
        if gain is None:
            tile.copy(x, x_tile)
        else:
            factors, token = tile.load(gains), tile.load(x).astype(nv.f32)
            tile.copy(token * factors * nv.rsqrt((token * token).mean(None) + eps), x_tile)
        for job in tile.pipelined(nv.block_id.x, groups * steps, blocks, num_stages=STAGES):
            group, step = job // steps, job % steps
            mine, extras = span(step * count, count), []
            for i in range(parts):
                source = weights[group, i, span(step * height, height)]
                tile.copy(source, w_tile[span(i * height, height)])
                if extra is not None:
                    extras.append(tile.load(extra[group, i, mine, None]))
            products = tile.gemm(w_tile, x_tile.T)
            kept = nv.where(products.indices(0) % segments == products.indices(1), products, 0)
            totals = kept.sum().reshape(-1, segments).sum()
            sums = [totals[span(i * count, count)] for i in range(parts)]
            for i, result in enumerate(finish(group, sums, extras)):
                tile.copy(result, out[group, i, mine, None])

    product()


@by_token("logits", "out")
def argmax(logits, out):
    """Of each row. torch's takes longer than a layer of a small model."""

    @tile.kernel(out.shape[0], block=1024, early_launch=True)
    def likeliest():
        row, best = logits[nv.block_id.x], tile.fragment((1, 8 * CHUNK), fill=-math.inf)
        starts = tile.fragment(best.shape, nv.i32)
        for start in nv.range(0, row.shape[0], best.size):
            part = tile.load(row[span(start, best.size)], fill=-math.inf)
            best, starts = nv.where(part > best, part, best), nv.where(part > best, start, starts)
        places = nv.where(best == best.max(), starts + best.indices(1), row.shape[0])
        tile.copy(places.min(), out[span(nv.block_id.x, 1)])

    likeliest()
