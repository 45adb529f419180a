"""The packed form of 4-bit weights, version 1. docs/kernels/int4.md specifies it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands

VERSION = 1
STRIP = 64  # columns that are packed together: the M of one wgmma
STEP = 64  # rows of a strip that give each thread of a warpgroup 16 bytes
STEP_WORDS = (4, 128)  # by warp, and by lane and word
GROUPS = (32, 64, 128)
SCALE_TYPES = (nv.f16, nv.bf16, nv.f32)


class Scaling(NamedTuple):
    """What each group of each column has: `terms` numbers of `dtype`.

    They are a scale, then a whole zero point, then what a zero point's fraction adds to a weight.
    `group` is 0 if it is all of K.
    """

    group: int
    dtype: nv.DType
    terms: int

    @property
    def words(self) -> int:
        """For one group of a strip."""
        return self.terms * STRIP * self.dtype.itemsize // 4

    @property
    def has_long_groups(self) -> bool:
        return self.group in (0, GROUPS[-1])

    def group_at(self, k: nv.Integer) -> nv.Integer:
        return k // self.group if self.group else 0

    def groups_in(self, rows: int) -> int:
        return nv.cdiv(rows, self.group) if self.group else 1


class Header(NamedTuple):
    """The numbers that say how to read the arrays."""

    version: int
    rows: int
    columns: int
    group: int
    scale_type: int  # its place in SCALE_TYPES
    terms: int
    fits_f16: int


def _check_version(version: int) -> None:
    if version != VERSION:
        raise nv.ArgumentError(
            f"the packed weights have the format version {version}, but this nvdsl reads "
            f"{VERSION}; upgrade nvdsl, or pack them again"
        )


@cache
def layout_of(numbers: tuple[int, ...]) -> tuple[Scaling, tuple[int, ...], tuple[int, ...]]:
    """A header's scaling, and the shapes of its words and its scales."""
    _check_version(numbers[0] if numbers else 0)
    header = Header(*numbers) if len(numbers) == len(Header._fields) else None
    if header is None or not (
        min(header) >= 0
        and (not header.group or (header.group in GROUPS and header.rows % header.group == 0))
        and header.scale_type < len(SCALE_TYPES)
        and header.terms in (1, 2, 3)
    ):
        raise nv.ArgumentError(f"the packed weights have a damaged header: {list(numbers)}")
    scaling = Scaling(header.group, SCALE_TYPES[header.scale_type], header.terms)
    strips = nv.cdiv(header.columns, STRIP)
    words = (strips, nv.cdiv(header.rows, STEP), *STEP_WORDS)
    return scaling, words, (strips, scaling.groups_in(header.rows), scaling.words)


@dataclass(frozen=True, eq=False)
class PackedInt4:
    """4-bit weights as `pack_int4` leaves them: two i32 arrays, and a header of plain numbers.

    To save them or move them to another device, go through `state_dict`.
    """

    words: nv.Array
    scales: nv.Array
    header: tuple[int, ...]

    @property
    def version(self) -> int:
        """The version of the format."""
        return self.header[0]

    @property
    def shape(self) -> tuple[int, int]:
        """K and N."""
        return self.header[1], self.header[2]

    def state_dict(self) -> dict[str, nv.Array]:
        """Three integer arrays, for `numpy.savez`, `torch.save` or safetensors."""
        is_torch = arrays.describe(self.words).library == "torch"
        header = np.array(self.header, np.int64)
        as_saved = sys.modules["torch"].from_numpy(header) if is_torch else header
        return {"header": as_saved, "words": self.words, "scales": self.scales}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, nv.Array]) -> PackedInt4:
        """The weights of a `state_dict`, on the device of its arrays. Nothing is copied."""
        if "header" not in state:
            raise nv.ArgumentError(f"the packed weights have no header, only {list(state)}")
        operands.checked("the header", state["header"], (nv.i64, nv.i32), (None,))
        header = tuple(int(number) for number in state["header"][:])
        _, *shapes = layout_of(header)
        for name, shape in zip(("words", "scales"), shapes, strict=True):
            if name not in state:
                raise nv.ArgumentError(f"the packed weights have no {name}, only {list(state)}")
            operands.checked(f"packed.{name}", state[name], (nv.i32,), shape)
        return cls(state["words"], state["scales"], header)
