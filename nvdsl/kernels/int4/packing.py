"""`pack_int4`: its checks, and the kernels that put weights in the order of wgmma's registers."""

from __future__ import annotations

import operator
from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.int4.format import (
    GROUPS,
    SCALE_TYPES,
    STEP,
    STRIP,
    VERSION,
    Header,
    PackedInt4,
    Scaling,
    layout_of,
)

T = TypeVar("T", nv.Number, nv.Fragment)

_NUMBERS = (nv.u8, nv.i8, nv.u16, nv.i16, nv.u32, nv.i32, nv.u64, nv.i64, *SCALE_TYPES, nv.f64)
_FURTHEST_ZERO = 64  # that a kernel can subtract exactly, in bf16
_F16_LEAST_NORMAL, _F16_LARGEST = 2.0**-14, 65504.0
_THREADS = 128
_FINDINGS = _BAD_VALUE, _HAS_FRACTIONS, _ABOVE_F16, _BELOW_F16, _HAS_RUN = range(5)


def pack_int4(values: nv.Array, scales: nv.Array, zeros: nv.Array | None = None) -> PackedInt4:
    """The weights `(values - zeros) * scales` in the form that `int4_gemm` reads, on their device.

    `values` is [K, N], of whole numbers from 0 to 15. `scales` (f16, bf16 or f32) and `zeros` are
    [K / group, N], for groups of 32, 64, 128 or all of K. `zeros` defaults to 8, and may have
    fractions. The call waits for the device, since it checks the values.
    """
    weights = operands.checked("values", values, _NUMBERS, (None, None))
    rows, columns = weights.shape
    factors = operands.checked("scales", scales, SCALE_TYPES, (None, columns))
    points = None if zeros is None else operands.checked("zeros", zeros, _NUMBERS, factors.shape)
    operands.on_one_device(values=weights, scales=factors, zeros=points)
    group, scale_type = _group_size(rows, factors.shape), SCALE_TYPES.index(factors.dtype)
    header = Header(VERSION, rows, columns, group, scale_type, 1 if zeros is None else 2, 1)
    words = arrays.empty_like(values, layout_of(header)[1], nv.i32)
    if rows and columns:
        findings = arrays.empty_like(values, (len(_FINDINGS),), nv.i64)
        findings[:] = 0
        _pack_values(values, words, findings)
        _survey(scales, zeros, findings)
        found = (int(findings[i]) for i in _FINDINGS)
        from_the_end, has_fractions, is_above, is_below, has_run = found
        if not has_run:
            raise nv.ArgumentError("no kernel runs inside nv.precompile; call pack_int4 before it")
        if from_the_end:
            k, n = divmod(rows * columns - from_the_end, columns)
            raise nv.ArgumentError(
                f"values[{k}, {n}] is {values[k, n]}; it must be a whole number from 0 to 15"
            )
        fits_f16 = not (is_above or (is_below and factors.dtype is not nv.f16))
        header = header._replace(terms=header.terms + has_fractions, fits_f16=int(fits_f16))
        if factors.dtype is nv.f16 and has_fractions and (is_above or is_below):
            # What the fractions add would overflow f16, or lose its digits there.
            header = header._replace(scale_type=SCALE_TYPES.index(nv.f32))
    scaling, _, shape = layout_of(header)
    terms = arrays.empty_like(values, shape, nv.i32)
    if rows and columns:
        _pack_terms(scales, zeros, terms, scaling=scaling)
    return PackedInt4(words, terms, tuple(header))


def _group_size(rows: int, shape: tuple[int, ...]) -> int:
    if shape[0] == 1:
        return 0
    for group in GROUPS:
        if shape[0] * group == rows:
            return group
    raise nv.ArgumentError(
        f"scales has the shape {shape}, and values has {rows} rows; scales needs one row for "
        "every 32, 64 or 128 of them, or one for all"
    )


@nv.jit(dynamic=True)
def _pack_values(values: nv.Array, words: nv.Array, findings: nv.Array) -> None:
    (rows, columns), (strips, steps) = values.shape, words.shape[:2]

    @nv.kernel(grid=strips * steps, block=nv.WARP_GROUP_SIZE)
    def pack_values() -> None:
        strip, step = divmod(nv.block_id.x, steps)
        layout = nv.Layout.wgmma_operand(STRIP, STEP, 2)
        tile = nv.Fragment.load(layout, values.T, at=(strip * STRIP, step * STEP))
        nibbles = tile.astype(nv.i32) & 15
        is_wrong = nibbles.astype(tile.dtype) != tile
        if nv.vector(is_wrong.registers()).astype(nv.i32).sum()[0]:
            k = (tile.indices(1) + step * STEP).astype(nv.i64)
            from_the_end = (rows - k) * columns - (tile.indices(0) + strip * STRIP)
            first = nv.vector(nv.where(is_wrong, from_the_end, 0).registers()).max()[0]
            nv.atomic_max(findings, _BAD_VALUE, first)
        # A register's two halves lie 16 bits apart, so that one mask takes both.
        shifts = nv.vector(nv.const(4 * i + 16 * half, nv.i32) for i in range(4) for half in (0, 1))
        shifted = nv.vector(nibbles.registers()).reshape(4, 8) << shifts
        mine = words[strip, step, nv.warp_id(), 4 * nv.lane_id() : 4 * nv.lane_id() + 4]
        shifted.reduce(operator.or_).reshape(4).store(mine)

    pack_values()


def _whole_part(zero: T) -> T:
    return nv.minimum(nv.maximum(nv.rint(zero), -_FURTHEST_ZERO), _FURTHEST_ZERO)


@nv.jit(dynamic=True)
def _survey(scales: nv.Array, zeros: nv.Array | None, findings: nv.Array) -> None:
    groups, columns = scales.shape

    @nv.kernel(grid=nv.cdiv(columns, _THREADS), block=_THREADS)
    def survey() -> None:
        column = nv.minimum(nv.block_id.x * _THREADS + nv.thread_id.x, columns - 1)
        largest, has_fractions, overflows = nv.const(0.0), nv.const(False), nv.const(False)
        for group in nv.range(groups):
            scale = abs(scales[group, column].astype(nv.f32))
            zero = nv.const(8.0) if zeros is None else zeros[group, column].astype(nv.f32)
            largest = nv.maximum(largest, scale)
            has_fractions |= zero != _whole_part(zero)
            overflows |= scale * nv.maximum(abs(zero), abs(15 - zero)) > _F16_LARGEST
        nv.atomic_max(findings, _HAS_RUN, 1)
        if has_fractions:
            nv.atomic_max(findings, _HAS_FRACTIONS, 1)
        if overflows:
            nv.atomic_max(findings, _ABOVE_F16, 1)
        # Beside one normal scale, what a subnormal one loses is below the column's rounding.
        if 0 < largest < _F16_LEAST_NORMAL:
            nv.atomic_max(findings, _BELOW_F16, 1)

    survey()


@nv.jit(dynamic=True)
def _pack_terms(
    scales: nv.Array, zeros: nv.Array | None, packed: nv.Array, *, scaling: Scaling
) -> None:
    groups, columns = scales.shape
    pairs, pair_words = STRIP // 2, scaling.dtype.itemsize // 2

    @nv.kernel(grid=packed.shape[0] * groups, block=pairs)
    def pack_terms() -> None:
        (strip, group), pair = divmod(nv.block_id.x, groups), nv.thread_id.x
        first = strip * STRIP + pair // 8 * 16 + pair % 8

        def both(array: nv.Array) -> nv.Fragment:
            two = [array[group, nv.minimum(first + i, columns - 1)] for i in (0, 8)]
            return nv.vector(two).astype(nv.f32)

        terms = [both(scales)]
        if zeros is not None:
            whole = _whole_part(both(zeros))
            terms += [whole, (whole - both(zeros)) * terms[0]]
        for i, term in enumerate(terms[: scaling.terms]):
            start = (i * pairs + pair) * pair_words
            words = term.astype(scaling.dtype).view(nv.i32)
            words.store(packed[strip, group, start : start + pair_words])

    pack_terms()
