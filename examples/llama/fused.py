"""The model's own kernels, in the tile layer."""

import nvdsl as nv
from nvdsl import tile

CHUNK = 2048  # elements of a row that a block of the elementwise kernels takes
TILE_ELEMENTS = 8192  # of the weights, in each of a stage's two tiles
RING_BYTES = 112 * 1024  # under half of shared memory, so that the next kernel's ring fits beside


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
    def kernel():
        t = nv.block_id.x
        cos, sin = tile.load(angles[t, 0]), sign * tile.load(angles[t, 1])
        pairs = [(tile.load(x[t, :, :half]), tile.load(x[t, :, half:])) for x in sources]
        results = [rotated(*pair, cos, sin) for pair in pairs[:2]] + pairs[2:]
        for (low, high), target in zip(results, targets, strict=True):
            tile.copy(low, target[t, :, :half])
            tile.copy(high, target[t, :, half:])

    kernel()


@nv.jit(dynamic={"k": 0, "v": 0, "slots": 0, "k_cache": 0, "v_cache": 0})
def store(k, v, slots, k_cache, v_cache):
    """Put each token's key and value in its slot of the caches, which are [slots, heads, d]."""

    @tile.kernel(slots.shape[0], early_launch=True)
    def kernel():
        t = nv.block_id.x
        key, value, slot = tile.load(k[t]), tile.load(v[t]), slots[t]
        tile.copy(key, k_cache[slot])
        tile.copy(value, v_cache[slot])

    kernel()


@by_token("gate_up", "out")
def gate(gate_up, out):
    """SwiGLU of [tokens, 2, width]."""

    @tile.kernel((out.shape[0], nv.cdiv(out.shape[1], CHUNK)), early_launch=True)
    def kernel():
        t, columns = nv.block_id.x, span(CHUNK * nv.block_id.y, CHUNK)
        g, up = (tile.load(gate_up[t, i, columns]).astype(nv.f32) for i in range(2))
        tile.copy(swiglu(g, up), out[t, columns])

    kernel()


@by_token("grad_out", "gate_up", "grad_gate_up")
def gate_backward(grad_out, gate_up, grad_gate_up):
    @tile.kernel((grad_out.shape[0], nv.cdiv(grad_out.shape[1], CHUNK)), early_launch=True)
    def kernel():
        t, columns = nv.block_id.x, span(CHUNK * nv.block_id.y, CHUNK)
        g, up = (tile.load(gate_up[t, i, columns]).astype(nv.f32) for i in range(2))
        share = sigmoid(g)
        grad = tile.load(grad_out[t, columns]) * share
        tile.copy(grad * up * (1 + g * (1 - share)), grad_gate_up[t, 0, columns])
        tile.copy(grad * g, grad_gate_up[t, 1, columns])

    kernel()


def _stream_weights(x, gain, eps, weight, groups, finish):
    """Multiply one token by `weight`, after an RMS norm if there is a `gain`.

    The rows are taken as [groups, 2, half], since RoPE and SwiGLU both pair them so.
    `finish(group, rows, first, second)` gets a column of results from each half.

    Reading the weights is all the work. They are constant, so the producer fills its ring while
    the previous kernels still run, and memory has no pause between them.
    """
    half, depth = weight.shape[0] // groups // 2, weight.shape[1]
    pairs = weight.reshape(groups, 2, half, depth)
    count = min(max(TILE_ELEMENTS // depth, 1), half)
    steps = nv.cdiv(half, count)
    stages = min(max(RING_BYTES // (2 * count * depth * weight.dtype.itemsize), 2), 4)
    blocks = min(nv.multiprocessors(), groups * steps)

    @tile.kernel(
        blocks, block=256, specialise=True, blocks_per_sm=2, early_launch=True, constant=[weight]
    )
    def kernel():
        tiles = [tile.shared((count, depth), weight.dtype, name=name) for name in ("low", "high")]
        token = tile.load(x[0]).astype(nv.f32)
        if gain is not None:
            token = token * tile.load(gain) * nv.rsqrt((token * token).mean() + eps)
        for job in tile.pipelined(nv.block_id.x, groups * steps, blocks, num_stages=stages):
            group, rows = job // steps, span(job % steps * count, count)
            for i in range(2):
                tile.copy(pairs[group, i, rows], tiles[i])
            finish(group, rows, *[(tile.load(each) * token).sum() for each in tiles])

    kernel()


@nv.jit
def token_linear(x, gain, eps, weight, out, *, accumulate=False):
    halves = out.reshape(2, -1, 1)

    def finish(_, rows, *results):
        for i in range(2):
            tile.copy(results[i], halves[i, rows], reduce="add" if accumulate else None)

    _stream_weights(x, gain, eps, weight, 1, finish)


@nv.jit
def token_gate(x, gain, eps, weight, out):
    def finish(_, rows, g, up):
        tile.copy(swiglu(g, up), out[0, rows, None])

    _stream_weights(x, gain, eps, weight, 1, finish)


@nv.jit
def token_qkv(x, gain, eps, weight, angles, out, *, rotated_heads):
    heads = out.reshape(out.shape[1], 2, -1, 1)

    def finish(head, rows, low, high):
        if head < rotated_heads:
            low, high = rotated(low, high, *[tile.load(angles[0, i, rows, None]) for i in range(2)])
        tile.copy(low, heads[head, 0, rows])
        tile.copy(high, heads[head, 1, rows])

    _stream_weights(x, gain, eps, weight, out.shape[1], finish)
