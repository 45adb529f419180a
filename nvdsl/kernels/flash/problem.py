"""What a kernel is given."""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.scores import Scoring
from nvdsl.kernels.flash.sequences import Sequences


class Problem(NamedTuple):
    """Arrays are aligned, and [matrices, heads, rows, d]. `lse` lacks the last axis."""

    q: nv.Array
    k: nv.Array
    v: nv.Array
    out: nv.Array
    lse: nv.Array | None
    sequences: Sequences
    scoring: Scoring
    mask: nv.Array | None = None
    new: tuple[nv.Array, ...] = ()  # keys and values to append to pages
