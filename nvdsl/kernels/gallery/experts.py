"""A mixture of experts: top-k routing, a gathering GEMM with SwiGLU, and a scattering GEMM."""

import nvdsl as nv
from nvdsl import tile

TOKENS, CHUNK = 16, 4096  # that a block routes, and the choices that one sorts at a time


@nv.jit
def mixture_of_experts(
    x: nv.Array, logits: nv.Array, w_in: nv.Array, w_out: nv.Array, out: nv.Array, *, top: int
) -> None:
    """Each token goes to the experts of its `top` highest `logits`, weighted by their softmax.

    `w_in` is [experts, 2 * hidden, d], with the gates' rows first. `w_out` is [experts, d, hidden].
    """
    (tokens, d), (experts, _, width) = x.shape, w_out.shape
    count, sms = tokens * top, nv.multiprocessors()
    choices, weights = nv.scratch((tokens, top), nv.i32), nv.scratch((tokens, top), nv.f32)
    order, ends = nv.scratch(count, nv.i32), nv.scratch(experts, nv.i32)
    hidden, parts = nv.scratch((count, width), x.dtype), nv.scratch((count, d), x.dtype)
    ups = nv.TileScheduler((count, width), (128, 128), sms, ends=ends)
    downs = nv.TileScheduler((count, d), (128, 256), sms, ends=ends)

    @tile.kernel(nv.cdiv(tokens, TOKENS))
    def route() -> None:
        rows = slice(TOKENS * nv.block_id.x, TOKENS * nv.block_id.x + TOKENS)
        scores = tile.load(logits[rows]).astype(nv.f32)
        best, ids = tile.sort((scores, scores.indices(1)), descending=True)
        shares = nv.exp(best[:, :top] - best[:, :1])
        tile.copy(shares / shares.sum(), weights[rows])
        tile.copy(ids[:, :top], choices[rows])

    @tile.kernel(experts, block=512)
    def group(flat: nv.Array) -> None:
        """List each expert's choices, after those of the experts before it."""
        e, place = nv.block_id.x, tile.fragment((1, 1), nv.i32)
        for i in nv.range(0, count, CHUNK):
            place += (tile.load(flat[i : i + CHUNK], fill=experts) < e).sum()
        for i in nv.range(0, count, CHUNK):
            mine = tile.load(flat[i : i + CHUNK], fill=experts) == e
            order[nv.where(mine, place + mine.cumsum() - 1, count)] = i + mine.indices(1)
            place += mine.sum()
        tile.copy(place, ends[e : e + 1])

    @tile.kernel(ups.grid, block=256, specialise=True)
    def up() -> None:
        x_tile, w_tile = tile.shared((128, 64), x.dtype), tile.shared((256, 64), x.dtype)
        for e, start, end, m, n in ups:
            m += start
            rows, acc = tile.load(order[m : m + 128, None]) // top, tile.fragment((128, 256))
            for k in tile.pipelined(0, d, 64, num_stages=4):
                tile.copy(x[rows, k : k + 64], x_tile)
                tile.copy(w_in[e, n : n + 128, k : k + 64], w_tile[:128])
                tile.copy(w_in[e, width + n : width + n + 128, k : k + 64], w_tile[128:])
                acc = tile.gemm(x_tile, w_tile.T, acc)
            gate, value = acc[:, :128], acc[:, 128:]
            swiglu = nv.divide(gate * value, 1 + nv.exp(-gate, fast=True), fast=True)
            tile.copy(swiglu, hidden[m:end, n : n + 128])

    @tile.kernel(downs.grid, block=256, specialise=True)
    def down() -> None:
        h_tile, w_tile = tile.shared((128, 64), x.dtype), tile.shared((256, 64), x.dtype)
        for e, start, end, m, n in downs:
            m += start
            rows = tile.load(order[m:end, None], (128, 1), fill=count)  # which writes nothing
            acc = tile.fragment((128, 256))
            for k in tile.pipelined(0, width, 64, num_stages=4):
                tile.copy(hidden[m : m + 128, k : k + 64], h_tile)
                tile.copy(w_out[e, n : n + 256, k : k + 64], w_tile)
                acc = tile.gemm(h_tile, w_tile.T, acc)
            tile.copy(acc.astype(x.dtype), parts[rows, n : n + 256])

    @tile.kernel(tokens)
    def combine() -> None:
        t = nv.block_id.x
        tile.copy((tile.load(parts[top * t : top * t + top]) * weights[t, :, None]).sum(0), out[t])

    route()
    group(choices.reshape(count))
    up()
    down()
    combine()
