"""The model's own kernels, in the tile layer."""

import math

import nvdsl as nv
from nvdsl import tile

CHUNK = 2048  # elements of a row that a block of the elementwise kernels takes
# With these, `token_product` takes a third of shared memory, so that the next ones fit beside it.
LONGEST_SEGMENT, STAGES = 256, 2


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
    """Rotate q and k, and copy v. Each is [tokens, heads, d]; `angles` is [tokens, 2, d / 2]."""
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


@by_token("grad_out", "gate_up", "grad_gate_up")
def gate_backward(grad_out, gate_up, grad_gate_up):
    @tile.kernel((grad_out.shape[0], nv.cdiv(grad_out.shape[1], CHUNK)), early_launch=True)
    def gate_gradients():
        t, columns = nv.block_id.x, span(CHUNK * nv.block_id.y, CHUNK)
        g, up = (tile.load(gate_up[t, i, columns]).astype(nv.f32) for i in range(2))
        share = sigmoid(g)
        grad = tile.load(grad_out[t, columns]) * share
        tile.copy(grad * up * (1 + g * (1 - share)), grad_gate_up[t, 0, columns])
        tile.copy(grad * g, grad_gate_up[t, 1, columns])

    gate_gradients()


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
