"""The traced host functions: each brings its arrays to one form, and launches a kernel on them."""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.kernels import operands
from nvdsl.kernels.flash import decode, forward, masks
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.scores import ScoreRule, Scoring
from nvdsl.kernels.flash.sequences import Dense, Packed, Paged, as_i32
from nvdsl.kernels.flash.tilings import DecodeTiling, ForwardTiling, Tiling

_THREADS = 256
_HEADS_FIRST = (0, 2, 1, 3)


def aligned(array: nv.Array, repack: bool) -> nv.Array:
    return (operands.packed(array) if repack else array).aligned()


def as_one_matrix(array: nv.Array) -> nv.Array:
    """[total, heads, d] as [1, heads, total, d], with strides that are still seen to be aligned."""
    (total, heads, d), (row, head, _) = array.shape, array.strides
    return array.as_strided((1, heads, total, d), (row, head, row, 1))


def _result(out: nv.Array, repack: bool) -> nv.Array:
    return (nv.scratch(out.shape, out.dtype) if repack else out).aligned()


@nv.jit(dynamic={**dict.fromkeys(["q", "k", "v", "out"], (0, 1, 2)), "lse": True, "mask": True})
def dense(
    q: nv.Array,
    k: nv.Array,
    v: nv.Array,
    out: nv.Array,
    lse: nv.Array | None,
    mask: nv.Array | None,
    rule: ScoreRule,
    group: int,
    *,
    sign: int,
    tiling: Tiling,
    multiprocessors: int,
    repack: tuple[bool, ...],
    mask_has_keys: bool,
) -> None:
    q, k, v = (aligned(x, repack[i]) for i, x in enumerate((q, k, v)))
    result = _result(out, repack[3])
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)] if mask.ndim < 4 else mask
    scoring = Scoring(rule, sign, masks.is_additive(mask))
    problem = Problem(q, k, v, result, lse, Dense(result, k), scoring, mask)
    if isinstance(tiling, DecodeTiling):
        decode.launch(problem, group, tiling, multiprocessors)
    else:
        forward.launch(problem, tiling, multiprocessors, mask_has_keys)
    if repack[3]:
        operands.copy(result, out)


@nv.jit(dynamic={**dict.fromkeys(["q", "k", "v", "out"], (0, 1)), "lse": True, "starts": True})
def packed(
    q: nv.Array,
    k: nv.Array,
    v: nv.Array,
    out: nv.Array,
    lse: nv.Array | None,
    starts: tuple[nv.Array, nv.Array],
    rule: ScoreRule,
    *,
    sign: int,
    tiling: ForwardTiling,
    multiprocessors: int,
    repack: tuple[bool, ...],
) -> None:
    result = _result(out, repack[3])
    q, k, v = (as_one_matrix(aligned(x, repack[i])) for i, x in enumerate((q, k, v)))
    sequences, logs = Packed(q, k, *starts), None if lse is None else lse[None]
    problem = Problem(q, k, v, as_one_matrix(result), logs, sequences, Scoring(rule, sign, False))
    forward.launch(problem, tiling, multiprocessors)
    if repack[3]:
        operands.copy(result, out)


_PAGED: dict[str, bool | tuple[int, ...]]
_PAGED = {"pools": (0, 2), "new": (0, 1, 2), "table": True, "lengths": True}


@nv.jit(dynamic={"q": (0, 1, 2), "out": (0, 1, 2), "lse": True, **_PAGED})
def paged(
    q: nv.Array,
    pools: tuple[nv.Array, nv.Array],
    new: tuple[nv.Array, ...],
    table: nv.Array,
    lengths: nv.Array,
    out: nv.Array,
    lse: nv.Array | None,
    rule: ScoreRule,
    group: int,
    *,
    sign: int,
    tiling: Tiling,
    multiprocessors: int,
    repack: tuple[bool, ...],
) -> None:
    """`repack` is for `q`, each of `new`, and `out`."""
    result = _result(out, repack[-1])
    q, *fresh = (aligned(x, repack[i]).transpose(_HEADS_FIRST) for i, x in enumerate((q, *new)))
    k, v, rows = (x.aligned().transpose(_HEADS_FIRST) for x in (*pools, result))
    sequences = Paged(k, table, lengths, q.shape[2])
    problem = Problem(q, k, v, rows, lse, sequences, Scoring(rule, sign, False), new=tuple(fresh))
    if isinstance(tiling, DecodeTiling):
        decode.launch(problem, group, tiling, multiprocessors)
    else:
        if fresh:
            _append((k, v), problem.new, sequences)
        forward.launch(problem, tiling, multiprocessors)
    if repack[-1]:
        operands.copy(result, out)


@nv.jit(dynamic=_PAGED)
def append(
    pools: tuple[nv.Array, nv.Array],
    new: tuple[nv.Array, ...],
    table: nv.Array,
    lengths: nv.Array,
    *,
    repack: tuple[bool, ...],
) -> None:
    k, v = (x.aligned().transpose(_HEADS_FIRST) for x in pools)
    fresh = tuple(aligned(x, repack[i]).transpose(_HEADS_FIRST) for i, x in enumerate(new))
    _append((k, v), fresh, Paged(k, table, lengths, 0))


def _append(pools: tuple[nv.Array, nv.Array], new: tuple[nv.Array, ...], pages: Paged) -> None:
    batches, heads, tokens, d = map(as_i32, new[0].shape)
    blocks = nv.minimum(nv.cdiv(tokens * (d // 8), _THREADS), nv.multiprocessors())

    @nv.kernel(grid=(batches * heads, blocks), block=_THREADS, early_launch=True)
    def append_to_pages() -> None:
        matrix = divmod(as_i32(nv.block_id.x), heads)
        thread = as_i32(nv.block_id.y * _THREADS + nv.thread_id.x)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        for pool, tokens in zip(pools, new, strict=True):
            pages.append(pool, tokens, matrix, thread, blocks * _THREADS)

    append_to_pages()


@nv.jit(dynamic=True)
def without_keys(out: nv.Array, lse: nv.Array | None) -> None:
    operands.clear(out)
    if lse is None:
        return

    @nv.kernel(grid=nv.cdiv(lse.size, _THREADS), block=_THREADS)
    def clear_lse() -> None:
        number = nv.block_id.x * _THREADS + nv.thread_id.x
        if number < lse.size:
            lse[operands.unravel(number, lse.shape)] = -math.inf

    clear_lse()
