"""The forms that a product's scales may take, and how a kernel reads any of them."""

from __future__ import annotations

from numbers import Real
from typing import NoReturn, TypeGuard, cast

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands

BLOCK = 128
Scale = nv.Array | float

_ONE_NUMBER = ((), (1,), (1, 1))


def as_argument(scale: Scale | None) -> Scale | None:
    """NumPy's scalars and integers become floats, so that all numbers share a compilation."""
    return float(scale) if isinstance(scale, Real) else scale


def checked(name: str, scale: Scale | None) -> arrays.Array | None:
    """The description of an array of scales, or None for a number."""
    if scale is None:
        raise nv.ArgumentError(f"{name} is None; FP8 needs f32 scales")
    return None if isinstance(scale, float) else operands.checked(name, scale, (nv.f32,))


def _refuse(name: str, shape: tuple[int, ...], *allowed: tuple[int, ...]) -> NoReturn:
    vector, matrix, blocks = allowed
    raise nv.ArgumentError(
        f"{name} has the shape {shape}; it must be one number, {vector} or {matrix}, "
        f"or {blocks} for blocks of {BLOCK}"
    )


def a_has_blocks(scale: arrays.Array | None, rows: int, depth: int) -> bool:
    """Whether `scale_a` changes along K."""
    if scale is None or scale.shape in (*_ONE_NUMBER, (rows,), (rows, 1)):
        return False
    blocks = (rows, nv.cdiv(depth, BLOCK))
    if scale.shape != blocks:
        _refuse("scale_a", scale.shape, (rows,), (rows, 1), blocks)
    return True


def b_has_blocks(scale: arrays.Array | None, b_shape: tuple[int, ...]) -> bool:
    """Whether `scale_b` is of blocks, and not of columns or whole matrices."""
    if scale is None or scale.shape in _ONE_NUMBER:
        return False
    groups, (depth, columns) = b_shape[:-2], b_shape[-2:]
    leading, own = scale.shape[: len(groups)], scale.shape[len(groups) :]
    if leading == groups and own in (*_ONE_NUMBER, (columns,), (1, columns)):
        return False
    blocks = (*groups, nv.cdiv(depth, BLOCK), nv.cdiv(columns, BLOCK))
    if scale.shape != blocks:
        _refuse("scale_b", scale.shape, (*groups, columns), (*groups, 1, columns), blocks)
    return True


# The functions below are for traced code.


def is_array(scale: Scale | None) -> TypeGuard[nv.Array]:
    return not (scale is None or isinstance(scale, (nv.Number, float)))


def by_row_and_step(scale: Scale | None) -> Scale | None:
    """`scale_a` with two axes."""
    return scale[(..., *[None] * (2 - scale.ndim))] if is_array(scale) else scale


def by_group_step_and_column(scale: Scale | None, has_groups: bool) -> Scale | None:
    """`scale_b` with three axes."""
    if not is_array(scale):
        return scale
    if not (has_groups and scale.ndim):
        scale = scale[None]
    return scale[(slice(None), *[None] * (3 - scale.ndim), ...)]


def clamped(index: tuple[nv.Integer, ...], scale: nv.Array) -> tuple[nv.Integer, ...]:
    """An index past an edge becomes the last, which also broadcasts an extent of 1."""
    return tuple([nv.minimum(i, n - 1) for i, n in zip(index, scale.shape, strict=True)])


def read(scale: Scale, *index: nv.Integer) -> nv.Scalar:
    """One element of an array of scales, or the number that stands for them all."""
    return scale[clamped(index, scale)] if is_array(scale) else cast(nv.Number, scale)
