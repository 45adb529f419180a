"""Where TMA and wgmma find a tile's 16-byte chunks in shared memory, as the PTX ISA gives it."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from nvdsl.sim.memory.spaces import CHUNK, Chunks
from nvdsl.sim.values import NDArray


def swizzled(addresses: NDArray, width: int) -> NDArray:
    """Within each `width` bytes, a chunk's place is XORed with its 128-byte line's number."""
    return addresses ^ (addresses >> 7 & width // CHUNK - 1) << 4 if width else addresses


@lru_cache(maxsize=256)
def box_chunks(address: int, size: int, width: int) -> NDArray:
    """The chunks of a TMA box of `size` bytes, in row-major order."""
    return swizzled(np.arange(address, address + size, CHUNK), width)


@lru_cache(maxsize=1024)
def operand_chunks(descriptor: int, extent: int, *, mn_major: bool) -> Chunks:
    """The chunks of a wgmma operand with `extent` rows of M or N.

    They come in the row-major order of `[extent, K]`, or of `[K, extent]` if `mn_major`.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (0, 128, 64, 32)[descriptor >> 62 & 3]
    if not mn_major:
        row, chunk = np.ogrid[:extent, :2]
        offsets = (
            row % 8 * (width or CHUNK) + row // 8 * stride + chunk * (CHUNK if width else leading)
        )
    elif width:
        k, chunk = np.ogrid[:16, : extent // 8]
        atom, within = np.divmod(chunk, width // CHUNK)
        offsets = k % 8 * width + k // 8 * stride + within * CHUNK + atom * leading
    else:
        k, chunk = np.ogrid[:16, : extent // 8]
        offsets = k % 8 * CHUNK + k // 8 * leading + chunk * stride
    return Chunks(swizzled(start + offsets.ravel(), width))
