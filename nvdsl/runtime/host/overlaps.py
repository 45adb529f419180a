"""Whether arrays share memory."""

from __future__ import annotations

import numpy as np

from nvdsl.runtime.host.strides import Ints
from nvdsl.runtime.libraries.adapters import at_address

_EFFORT = 100_000

Elements = tuple[int, int, Ints, Ints]  # the first one's address, the bytes of each, shape, strides


def share_bytes(a: Elements, b: Elements) -> bool:
    """Whether they have a byte in common. Strides too tangled to decide quickly count as so."""
    if 0 in a[2] or 0 in b[2]:
        return False
    try:
        # NumPy compares only addresses here, so device memory serves as well as the host's.
        return a[0] == b[0] or np.shares_memory(at_address(*a), at_address(*b), max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
