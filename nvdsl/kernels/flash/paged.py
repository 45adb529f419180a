"""Attention on a cache of pages."""

from __future__ import annotations

from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.flash import arguments, launches, tilings
from nvdsl.kernels.flash.arguments import DTYPES, INTEGERS, Window
from nvdsl.kernels.flash.sequences import LONGEST
from nvdsl.kernels.flash.streams import TMA_ROWS

A = TypeVar("A", bound=nv.Array)


def paged_attention(
    q: A,
    k_pages: nv.Array,
    v_pages: nv.Array,
    page_table: nv.Array,
    lengths: nv.Array,
    scale: float | None = None,
    out: A | None = None,
    *,
    window: Window | None = None,
    softcap: float | None = None,
    lse: nv.Array | None = None,
    k_new: nv.Array | None = None,
    v_new: nv.Array | None = None,
) -> A:
    """Causal `attention` of [batch, queries, heads, d] on pages [pages, page size, KV heads, d].

    Sequence i has `lengths[i]` tokens, of which the queries are the last, and row i of `page_table`
    lists its pages. Both are int32 or int64, and are read on the device. `lse` is f32 [batch,
    heads, queries].

    `k_new` and `v_new`, [batch, tokens, KV heads, d], are first written to the pages as each
    sequence's last tokens. `lengths` already counts them.
    """
    if out is None:
        out = arrays.empty_like(q, _result_shape(q, k_pages, v_pages))
    cache = k_pages, v_pages, page_table, lengths
    return _paged_attention(q, *cache, scale, out, window, softcap, lse, k_new, v_new)


def _result_shape(q: nv.Array, k_pages: nv.Array, v_pages: nv.Array) -> tuple[int, ...]:
    try:
        (batches, queries, heads, _), (_, _, _, d) = q.shape, v_pages.shape
    except (AttributeError, ValueError):
        inputs = _checked_inputs(q, k_pages, v_pages)
        return *inputs[0].shape[:3], inputs[2].shape[3]
    return batches, queries, heads, d


def _checked_inputs(q: nv.Array, k_pages: nv.Array, v_pages: nv.Array) -> tuple[arrays.Array, ...]:
    queries = operands.checked("q", q, DTYPES, (None, None, None, None))
    _, count, heads, d = queries.shape
    arguments.check_extents("q", queries, heads, count, heads)
    keys = operands.checked("k_pages", k_pages, (queries.dtype,), (None, None, None, d))
    values = operands.checked("v_pages", v_pages, (queries.dtype,), (*keys.shape[:3], None))
    for name, pool in (("k_pages", keys), ("v_pages", values)):
        arguments.check_extents(name, pool, pool.shape[2], pool.shape[1], heads)
        if 0 not in pool.shape and not operands.is_aligned(pool):
            raise nv.ArgumentError(
                f"{name} has the strides {pool.strides} and starts at {pool.address:#x}; pages are "
                "never copied, so their rows must be contiguous and start at multiples of 16 bytes"
            )
    return queries, keys, values


def _checked_new(
    k_new: nv.Array | None, v_new: nv.Array | None, batches: int, *pools: arrays.Array
) -> tuple[arrays.Array, ...]:
    if k_new is None and v_new is None:
        return ()
    if k_new is None or v_new is None:
        raise nv.ArgumentError("only one of k_new and v_new is given; they go together")
    dtype = pools[0].dtype
    keys = operands.checked("k_new", k_new, (dtype,), (batches, None, *pools[0].shape[2:]))
    values = operands.checked("v_new", v_new, (dtype,), (*keys.shape[:3], pools[1].shape[3]))
    for name, pool in zip(("k_pages", "v_pages"), pools, strict=True):
        if not pool.writable:
            raise nv.ArgumentError(f"{name} is read-only, so nothing can be appended to it")
    if arrays.overlap(*pools):
        raise nv.ArgumentError("k_pages overlaps v_pages, so nothing can be appended to them")
    return keys, values


@nv.replay
def _paged_attention(
    q: A,
    k_pages: nv.Array,
    v_pages: nv.Array,
    page_table: nv.Array,
    lengths: nv.Array,
    scale: float | None,
    out: A,
    window: Window | None,
    softcap: float | None,
    lse: nv.Array | None,
    k_new: nv.Array | None,
    v_new: nv.Array | None,
) -> A:
    queries, keys, values = _checked_inputs(q, k_pages, v_pages)
    (batches, count, heads, d), (pages, page_size, key_heads, dv) = queries.shape, values.shape
    table = operands.checked("page_table", page_table, INTEGERS, (batches, None))
    if (capacity := table.shape[1] * page_size) > LONGEST:
        raise arguments.refuse("page_table", table, f"a row may list at most {LONGEST:,} tokens")
    counts = operands.checked("lengths", lengths, INTEGERS, (batches,))
    fresh = _checked_new(k_new, v_new, batches, keys, values)
    rule, sign = arguments.checked_rule(d, True, scale, window, softcap)
    result = operands.checked_output(out, queries.dtype, (batches, count, heads, dv))
    cache, logs = (keys, values, table, counts), None
    if lse is not None:
        logs = arguments.checked_lse(lse, (batches, heads, count), queries, result, *cache, *fresh)
    operands.on_one_device(
        q=queries,
        k_pages=keys,
        v_pages=values,
        page_table=table,
        lengths=counts,
        out=result,
        lse=logs,
    )
    repack = arguments.repacking((queries, *fresh), result, *cache)
    if fresh:
        operands.on_one_device(q=queries, k_new=fresh[0], v_new=fresh[1])
        overlaps = [operands.overlaps_any(x, keys, values) for x in (queries, *fresh)]
        repack = (*[a or b for a, b in zip(repack, overlaps, strict=False)], repack[-1])

    new = () if k_new is None or v_new is None or 0 in fresh[0].shape else (k_new, v_new)
    if pages == 0 or capacity == 0:
        launches.without_keys(out, lse)
        return out
    if 0 in result.shape:
        if new:
            launches.append((k_pages, v_pages), new, page_table, lengths, repack=repack[1:3])
        return out

    extents = tilings.Extents(batches, heads, heads // key_heads, count, max(d, dv))
    tiling: tilings.Tiling
    sms = nv.multiprocessors(result)
    if page_size % TMA_ROWS or tilings.is_decoding(extents, sms):
        tiling = tilings.for_decoding(extents, sms)
    else:
        tiling = tilings.for_ragged(extents.d, extents.group, count)
    launches.paged(
        *(q, (k_pages, v_pages), new, page_table, lengths, out, lse, rule, extents.group),
        sign=sign,
        tiling=tiling,
        multiprocessors=sms,
        repack=repack,
    )
    return out
