"""What a kernel has touched in global memory, small enough to keep after its shadows are gone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nvdsl.sim.memory.actors import AccessSite, Sites, site_bits
from nvdsl.sim.memory.shadow import Shadow
from nvdsl.sim.memory.spaces import Allocation
from nvdsl.sim.values import NDArray


@dataclass(frozen=True, eq=False)
class Footprint:
    """Sorted runs of bytes that one op touched in one array, by their `Allocation.places`."""

    site: AccessSite
    starts: NDArray
    stops: NDArray

    def lies_in(self, span: range) -> bool:
        return span.start <= int(self.starts[0]) and int(self.stops[-1]) <= span.stop

    def meets(self, starts: NDArray, size: int) -> bool:
        runs = self.stops.searchsorted(starts, "right")
        exists = runs < len(self.stops)
        return bool((self.starts[runs[exists]] < starts[exists] + size).any())

    def conflicts_with(self, site: AccessSite) -> bool:
        are_atomic = self.site.ordering and site.ordering
        return (self.site.writes or site.writes) and not are_atomic


def footprints_in(memory: Allocation, sites: Sites) -> Iterator[Footprint]:
    """Writes are exact. The reads of an op count as all that lies between the first and last."""
    for shadow in memory.shadows.values():
        yield from _writes(memory, shadow, sites)
    for bits, ends in memory.read_spans.items():
        yield Footprint(sites.of(bits), *memory.places(np.array(ends))[:, None])


def _writes(memory: Allocation, shadow: Shadow, sites: Sites) -> Iterator[Footprint]:
    stamps = shadow.last_writes()
    written = stamps.nonzero()[0]
    writers = site_bits(stamps[written])
    for bits in np.unique(writers).tolist():
        cells = written[writers == bits]
        breaks = (np.diff(cells) != 1).nonzero()[0]
        ends = np.array([cells[np.append(0, breaks + 1)], cells[np.append(breaks, -1)] + 1])
        addresses = np.minimum(shadow.start + ends * shadow.cell, memory.end)
        yield Footprint(sites.of(bits), *memory.places(addresses))
