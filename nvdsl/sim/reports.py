"""Puts the memory model's findings into words."""

from __future__ import annotations

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import Error, MemoryAccessError, RaceError
from nvdsl.sim.machine.block import Cluster
from nvdsl.sim.machine.strand import Strand
from nvdsl.sim.memory.actors import AccessSite, Kind
from nvdsl.sim.memory.findings import (
    EarlyAccess,
    EarlyEntry,
    EarlyExit,
    Event,
    Finding,
    Gap,
    OutOfRange,
    Race,
    Unwritten,
)
from nvdsl.sim.memory.spaces import Memory
from nvdsl.sim.remedies import early_access_remedy, mbarrier_of, remedy
from nvdsl.sim.values import NDArray
from nvdsl.sim.wording import does, entry, report

_COPIES = {"a TMA load": "nvvm.cp.async.bulk", "a peer's send": "st.async"}
_STARTED = {
    Kind.CP_ASYNC: "a cp.async",
    Kind.STORE_READ: "a TMA store",
    Kind.STORE_WRITE: "a TMA store",
    Kind.WGMMA: "a wgmma",
}


def explain(strand: Strand, finding: Finding) -> Error:
    """The error for what an op of `strand` has run into."""
    match finding:
        case Race():
            return _race(strand.cluster, finding)
        case Unwritten():
            return _unwritten(strand.cluster, finding)
        case OutOfRange():
            return _out_of_range(strand, finding)
        case EarlyEntry():
            return _early_entry(strand, finding)
        case EarlyExit():
            return _early_exit(strand.cluster, finding)
        case EarlyAccess():
            return _early_access(strand.cluster, finding)


def _copy_text(cluster: Cluster) -> str:
    """What may signal an mbarrier with bytes in this kernel."""
    return " or ".join(kind for kind, op in _COPIES.items() if cluster.grid.uses(op))


def _actor_text(cluster: Cluster, event: Event, threads: NDArray | None = None) -> str:
    grid, (rank, kind, number) = cluster.grid, event.actor
    block_id = grid.block_id(event.cluster, rank)
    if kind is Kind.MBARRIER:
        mbarrier = mbarrier_of(cluster, event.actor)
        place = "" if grid.launch.grid == (1, 1, 1) else f" of block {block_id}"
        name = mbarrier.name if mbarrier else "an mbarrier"
        return f"{_copy_text(cluster)} that signals {name}{place}"
    if kind is Kind.WGMMA:
        threads = np.arange(hopper.WARPGROUP_SIZE) + number * hopper.WARPGROUP_SIZE
    elif kind is not Kind.CP_ASYNC or threads is None:
        threads = np.array([number])
    who = grid.who(block_id, threads)
    return who if kind is Kind.THREAD else f"{_STARTED[kind]} from {who}"


def _bytes_text(memory: Memory, addresses: range) -> str:
    name, start = memory.name_at(addresses[0])
    first, last = addresses[0] - start, addresses[-1] - start
    span = f"bytes {first}-{last}" if last > first else f"byte {first}"
    return f"{span} of {name}"


def _race(cluster: Cluster, race: Race) -> RaceError:
    earlier, later = race.earlier, race.later
    first = _actor_text(cluster, earlier, np.array(race.earlier_threads))
    second = _actor_text(cluster, later)
    if later.actor.kind is Kind.MBARRIER:
        issuer = _actor_text(cluster, Event(later.cluster, race.issuer, later.site))
        second = f"{_copy_text(cluster)} from {issuer}"
    entries = [
        entry(f"{first} {earlier.site.verb} them", earlier.site.line),
        entry(f"{second} {later.site.verb} them", later.site.line),
    ]
    title = f"race on {_bytes_text(race.memory, race.addresses)}"
    if race.gap is Gap.NOT_VISIBLE and earlier.site.writes and earlier.actor.kind is Kind.THREAD:
        title += f": the write to {race.memory.name_at(race.addresses[0])[0]} may not be visible"
    return report(RaceError, title, entries, remedy(cluster, race), later.site.line)


def lanes_collide(
    strand: Strand, memory: Memory, addresses: range, threads: NDArray, site: AccessSite
) -> RaceError:
    first, second = (strand.grid.who(strand.block.id, thread) for thread in threads[:, None])
    return report(
        RaceError,
        f"race on {_bytes_text(memory, addresses)}",
        [entry(f"{first} and {second} write different values to them", site.line)],
        "Give each thread its own address, let one thread write, or use an atomic such as "
        "nv.atomic_add().",
        site.line,
    )


def _unwritten(cluster: Cluster, finding: Unwritten) -> Error:
    memory, address, site = finding.memory, finding.address, finding.read.site
    where = _bytes_text(memory, range(address, address + 1))
    text = f"{_actor_text(cluster, finding.read)} {site.verb} {where}, which nothing has written"
    if memory.rank is None:
        text += "; write it first, or allocate it with nv.scratch(..., zeroed=True)"
    return MemoryAccessError(text, site.line)


def _out_of_range(strand: Strand, finding: OutOfRange) -> Error:
    memory, site = finding.memory, finding.site
    name, start = memory.name_at(memory.end)
    return MemoryAccessError(
        f"{does(strand.who(), site.verb)} byte {finding.address - start:,} of {name}, "
        f"which has {memory.end - memory.first:,} bytes",
        site.line,
    )


def _early_entry(strand: Strand, finding: EarlyEntry) -> RaceError:
    block, site = strand.cluster.blocks[finding.rank], finding.site
    text = f"{does(strand.who(), site.verb)} {block.shared.name_at(finding.address)[0]}"
    title = f"block {block.id} may not have started when a peer uses its shared memory"
    advice = "Begin the kernel with a cluster barrier, nv.sync_cluster()."
    return report(RaceError, title, [entry(text, site.line)], advice, site.line)


def _early_exit(cluster: Cluster, finding: EarlyExit) -> RaceError:
    block, access, address = cluster.blocks[finding.rank], finding.access, finding.address
    name = block.shared.name_at(address)[0]
    if access.actor.kind is Kind.MBARRIER:
        mbarrier = mbarrier_of(cluster, access.actor)
        name = "its shared memory"
        wait = f"{mbarrier.name if mbarrier else 'barrier'}.try_wait(phase)"
        advice = f"Wait for the load, with {wait}, before the block exits."
    elif access.actor.kind is Kind.STORE_READ:
        advice = (
            "Before the block exits, the thread must call nv.commit_stores() and then "
            "nv.wait_stores() (cp.async.bulk.wait_group.read)."
        )
    else:
        name = block.mbarriers[address].name if address in block.mbarriers else name
        advice = (
            "End the kernel with a cluster barrier, nv.sync_cluster(), or wait for all that peers "
            "send, as a pipeline's drain() does."
        )
    text = f"{_actor_text(cluster, access)} {access.site.verb} {name}"
    title = f"block {block.id} may exit while its shared memory is in use"
    return report(RaceError, title, [entry(text, access.site.line)], advice, access.site.line)


def _early_access(cluster: Cluster, finding: EarlyAccess) -> RaceError:
    site, name = finding.access.site, finding.memory.name_at(finding.memory.start)[0]
    entries = [entry(f"{_actor_text(cluster, finding.access)} {site.verb} it", site.line)]
    if (rival := finding.rival) is None:
        text = "the kernel may start before the previous one ends"
        entries.insert(0, entry(text, cluster.grid.kernel.line))
    else:
        call = ", of an earlier call," * rival.kernel.is_of_earlier_call
        text = f"the earlier kernel {rival.kernel.name}{call} {rival.site.verb} it"
        entries.insert(0, entry(text, rival.site.line))
        if middle := rival.kernel.skipped_by:
            entries.insert(1, entry(f"{middle.name} starts early, and never waits", middle.line))
    advice = early_access_remedy(cluster.grid.kernel, finding)
    return report(RaceError, f"race on {name} with the previous kernel", entries, advice, site.line)
