"""`int4_gemm`: its arguments, and what needs repacking."""

from __future__ import annotations

import math
from typing import TypeVar, cast

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.int4 import kernel
from nvdsl.kernels.int4.format import Header, PackedInt4, Scaling, layout_of
from nvdsl.kernels.int4.tiling import Int4Tiling, choose_tiling

A = TypeVar("A", bound=nv.Array)

_TOKEN_TYPES = (nv.f16, nv.bf16)


def int4_gemm(a: A, packed: PackedInt4, out: A | None = None) -> A:
    """`a @ ((values - zeros) * scales)`, for f16 or bf16 `a` [..., K] and `pack_int4`'s weights.

    A weight may be rounded to `a`'s dtype, which the result has too. The sums are in f32.
    """
    if not isinstance(packed, PackedInt4):
        raise nv.ArgumentError(
            f"packed is a {type(packed).__name__}; it must come from pack_int4 or "
            "PackedInt4.from_state_dict"
        )
    if getattr(a, "ndim", 2) not in (0, 2):
        return _by_rows(a, packed, out)
    if out is None:
        layout_of(packed.header)  # checks it
        out = arrays.empty_like(a, (*arrays.describe(a, "a").shape[:1], packed.shape[1]))
    return _int4_gemm(a, packed.words, packed.scales, packed.header, out)


def _by_rows(a: A, packed: PackedInt4, out: A | None) -> A:
    """For a vector or a batch of tokens, which its own library turns into one matrix."""
    layout_of(packed.header)  # checks it
    (depth, columns), outer = packed.shape, arrays.describe(a, "a").shape[:-1]
    tokens = operands.checked("a", a, _TOKEN_TYPES, (*outer, depth))
    if out is not None:
        result = operands.checked_output(out, tokens.dtype, (*outer, columns))
        operands.on_one_device(a=tokens, out=result)
    product = int4_gemm(a.reshape(math.prod(outer), depth), packed).reshape(*outer, columns)
    if out is None:
        return cast(A, product)
    out[...] = product  # type: ignore[assignment]  # the caller's library does it
    return out


@nv.replay
def _int4_gemm(a: A, words: nv.Array, scales: nv.Array, numbers: tuple[int, ...], out: A) -> A:
    scaling, words_shape, scales_shape = layout_of(numbers)
    header = Header._make(numbers)
    tokens = operands.checked("a", a, _TOKEN_TYPES, (None, header.rows))
    weights = operands.checked("packed.words", words, (nv.i32,), words_shape)
    terms = operands.checked("packed.scales", scales, (nv.i32,), scales_shape)
    result = operands.checked_output(out, tokens.dtype, (tokens.shape[0], header.columns))
    operands.on_one_device(a=tokens, packed=weights, its_scales=terms, out=result)
    if tokens.dtype is nv.f16 and not header.fits_f16:
        raise nv.ArgumentError(
            "a is f16, but the weights leave that type's range: one may pass 65504, or a column's "
            "scales are all below 6.1e-5; make a bf16"
        )
    if 0 in result.shape:
        return out
    if not header.rows:
        _clear(out)
        return out
    tiling = choose_tiling(result.shape[0], header.columns, header.rows, nv.multiprocessors(result))
    in_place = not operands.overlaps_any(result, tokens, weights, terms) and (
        not tiling.stores_by_tma or operands.tma_can_write(result)
    )
    repack = (*[not operands.is_aligned(x) for x in (tokens, weights, terms)], not in_place)
    _product(a, words, scales, out, scaling=scaling, tiling=tiling, repack=repack)
    return out


@nv.jit(dynamic=True)
def _clear(out: nv.Array) -> None:
    operands.clear(out)


@nv.jit(dynamic={"a": 0, "out": 0})
def _product(
    a: nv.Array,
    words: nv.Array,
    scales: nv.Array,
    out: nv.Array,
    *,
    scaling: Scaling,
    tiling: Int4Tiling,
    repack: tuple[bool, ...] = (False,) * 4,
) -> None:
    a, words, scales = [
        operands.packed(x) if is_awkward else x
        for x, is_awkward in zip((a, words, scales), repack, strict=False)
    ]
    result = operands.padded_scratch(out.shape, out.dtype) if repack[-1] else out
    kernel.launch(a, words, scales, result, scaling, tiling)
    if repack[-1]:
        operands.copy(result, out)
