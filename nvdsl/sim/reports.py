"""The words of every diagnosis."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from nvdsl.core.errors import DeadlockError, Error, MemoryAccessError, RaceError, SourceLine
from nvdsl.sim.memory.clocks import ACTOR, Agent, Kind, Site
from nvdsl.sim.values import Array

if TYPE_CHECKING:
    from nvdsl.sim.machine.block import Block, Cluster
    from nvdsl.sim.machine.mbarrier import Mbarrier
    from nvdsl.sim.machine.scheduler import Run
    from nvdsl.sim.machine.strand import Strand
    from nvdsl.sim.memory.shadow import Conflict
    from nvdsl.sim.memory.spaces import Memory

E = TypeVar("E", bound=Error)
NONE_CAME = "none came"
_MOST_WAITS_SHOWN = 8


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _listing(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def lines_text(lines: Iterable[SourceLine | None], near: SourceLine | None) -> str:
    """ "lines 41 and 43", with the file's name where it is not that of `near`."""
    known = sorted({line for line in lines if line}, key=lambda line: (line.file, line.number))
    if not known:
        return "an unknown line"
    if near and all(line.file == near.file for line in known):
        return f"line{'s' * (len(known) > 1)} {_listing([str(line.number) for line in known])}"
    return _listing([line.brief for line in known])


def _runs(numbers: Array, step: int) -> list[Array]:
    return np.split(numbers, (np.diff(numbers) != step).nonzero()[0] + 1)


def threads_text(threads: Array) -> str:
    """ "threads 0-31 and 64", from sorted numbers."""
    runs = _runs(threads, 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(parts) > 4:
        parts[3:] = [f"{sum(map(len, runs[3:]))} more"]
    return f"thread{'s' * (len(threads) > 1)} {_listing(parts)}"


def _who(run: Run, block_id: tuple[int, ...], threads: Array) -> str:
    """ "consumer (threads 128-255) of block (1, 0, 0)"."""
    text = threads_text(threads)
    for role in run.kernel.roles:
        first, end = role.first_warpgroup * 128, (role.first_warpgroup + role.warpgroups) * 128
        if first <= threads[0] and threads[-1] < end:
            text = f"{role.name} ({text})"
            break
    return text if run.launch.grid == (1, 1, 1) else f"{text} of block {block_id}"


def _does(who: str, verb: str) -> str:
    """ "thread 3 reads", but "threads 0-31 read"."""
    return f"{who} {verb.removesuffix('s') if who.startswith('threads') else verb}"


def strand_text(strand: Strand, lane: int | None = None) -> str:
    threads = strand.threads if lane is None else strand.threads[lane : lane + 1]
    return _who(strand.cluster.run, strand.block.id, threads)


def _copy_text(cluster: Cluster) -> str:
    """What may signal an mbarrier with bytes in this kernel."""
    kinds = {"a TMA load": "nvvm.cp.async.bulk", "a peer's send": "st.async"}
    return " or ".join(kind for kind, op in kinds.items() if cluster.run.code.uses(op))


def _actor_text(cluster: Cluster, actor: int, number: int | None = None) -> str:
    """An actor of this cluster, or of the one with another `number`."""
    run = cluster.run
    rank, kind, index = run.actors.identify(actor)
    block_id = run.block_id(cluster.number if number is None else number, rank)
    if kind is Kind.THREAD:
        return _who(run, block_id, np.array([index]))
    if kind is Kind.MBARRIER:
        mbarriers = list(cluster.blocks[rank].mbarriers.values())
        name = mbarriers[index].name if index < len(mbarriers) else "an mbarrier"
        place = "" if run.launch.grid == (1, 1, 1) else f" of block {block_id}"
        return f"{_copy_text(cluster)} that signals {name}{place}"
    size = 128 if kind is Kind.WGMMA else 32
    threads = np.arange(index * size, min((index + 1) * size, run.threads))
    if kind in (Kind.STORE_READ, Kind.STORE_WRITE):
        storing = np.intersect1d(threads, list(cluster.blocks[rank].store_groups))
        threads = storing if len(storing) else threads
    issuer = _who(run, block_id, threads)
    what = {Kind.WGMMA: "a wgmma", Kind.CP_ASYNC: "a cp.async"}.get(kind, "a TMA store")
    return f"{what} from {issuer}"


def _entry(text: str, line: SourceLine | None) -> str:
    """A sentence, its source line, and under those any further lines of `text`."""
    head, *rest = text.split("\n")
    place = [f"at {line}"] if line else []
    quote = [f"  {line.text}"] if line and line.text else []
    return "\n".join([f"  {head}", *(f"    {row}" for row in (*place, *quote, *rest))])


def _report(
    kind: type[E], title: str, entries: Iterable[str], remedy: str, line: SourceLine | None
) -> E:
    ending = [textwrap.fill(remedy, 96, initial_indent="  ", subsequent_indent="  ")] * bool(remedy)
    error = kind("\n\n".join([title, *entries, *ending]), line)
    error.quotes_line = False
    return error


def _bytes_text(memory: Memory, low: int, high: int) -> str:
    name, start = memory.name_at(low)
    first, last = low - start, high - 1 - start
    span = f"bytes {first}-{last}" if last > first else f"byte {first}"
    return f"{span} of {name}"


def race(memory: Memory, agent: Agent, site: Site, conflict: Conflict) -> RaceError:
    cluster = agent.strand.cluster
    run = cluster.run
    stamp, actor = int(conflict.stamps[0]), int(conflict.actors[0])
    earlier, owner = run.code.sites.of(stamp), run.cluster_of(stamp)
    addresses = conflict.addresses[(conflict.stamps == stamp) & (conflict.actors == actor)]
    first_run = _runs(np.unique(addresses), conflict.cell)[0]
    where = _bytes_text(memory, int(first_run[0]), int(first_run[-1]) + conflict.cell)
    who = _actor_text(cluster, actor)
    if run.actors.identify(actor)[1] is Kind.MBARRIER:
        who = f"{_copy_text(cluster)} from {_actor_text(cluster, int(np.min(agent.threads)))}"
    entries = [
        _entry(f"{_actor_text(cluster, stamp & ACTOR, owner)} {earlier.verb} them", earlier.line),
        _entry(f"{who} {site.verb} them", site.line),
    ]
    if owner != cluster.number:
        remedy = "Blocks run in any order. Use atomics, separate addresses or a second kernel."
    else:
        remedy = _remedy(agent, actor, site, stamp, earlier)
    return _report(RaceError, f"race on {where}", entries, remedy, site.line)


def _remedy(agent: Agent, actor: int, site: Site, stamp: int, earlier: Site) -> str:
    """The wait or fence that would order `actor`'s access after the one that left `stamp`."""
    cluster, other = agent.strand.cluster, stamp & ACTOR
    actors = cluster.run.actors
    (rank, kind, index), (own_rank, own_kind, own_index) = map(actors.identify, (other, actor))
    if agent.warps is None and actors.is_generic[other]:
        if other == agent.threads or stamp <= agent.clocks[other]:
            access, who = ("read", "reader") if earlier.verb == "reads" else ("write", "writer")
            return (
                f"TMA and wgmma use the async proxy, and no proxy fence for this memory follows "
                f"the {access}. Each {who} needs nv.fence_proxy() (fence.proxy.async) before the "
                "barrier that hands the buffer over."
            )
    if kind is own_kind is Kind.MBARRIER:
        return (
            "The second load may overtake the first, or its readers. Before it refills a buffer, "
            "a producer must wait until the consumers have released it."
        )
    if kind is Kind.MBARRIER:
        warp = own_index >> 5 if own_kind is Kind.THREAD else int(agent.strand.warps[0])
        return _load_remedy(list(cluster.blocks[rank].mbarriers.values())[index], warp, site)
    if kind is Kind.WGMMA:
        return (
            "The wgmma may still be running. Its warpgroup must wait for it (wgmma.wait_group) "
            "and only then release the buffer, and the writer must wait for that release."
        )
    if kind is Kind.CP_ASYNC:
        return (
            "The copy may still be running. Commit it and wait for its group, then use a barrier."
        )
    if kind is not Kind.THREAD:
        wait = "cp.async.bulk.wait_group" + ".read" * (kind is Kind.STORE_READ)
        return (
            "The store may still be running. The thread that issued it must commit it and wait "
            f"({wait}), and a barrier must pass that on to the other threads."
        )
    if own_kind is Kind.MBARRIER:
        name = list(cluster.blocks[own_rank].mbarriers.values())[own_index].name
        return (
            f"Nothing orders the two. To use what the load brings, wait on {name} first, with the "
            "parity of the load's phase. To refill a buffer, wait until its users have released it."
        )
    if own_kind is Kind.THREAD and rank == own_rank and index >> 5 == own_index >> 5:
        return "The lanes of a warp need not run in step. Put a warp or block barrier between them."
    scope = "a block barrier" if rank == own_rank else "a cluster barrier"
    return f"Nothing orders the two. Put {scope}, or an mbarrier's arrive and wait, between them."


def _load_remedy(mbarrier: Mbarrier, warp: int, site: Site) -> str:
    text = f"The load may still be running: only a wait on {mbarrier.name} shows that it is done."
    if wait := mbarrier.last_waits.get(warp):
        line, parity, phase = wait
        passes = "before any phase completes" if phase < 0 else f"once phase {phase} completes"
        text += (
            f" The last one, for parity {parity} at {lines_text([line], site.line)}, can pass "
            f"{passes}, but the load belongs to a later phase. Look for a missing wait, a wrong "
            "parity, too few expected bytes, or a release before the buffer's last use."
        )
    return text


def lanes_collide(
    memory: Memory, agent: Agent, site: Site, addresses: Array, data: Array, loser: int
) -> RaceError:
    address = int(addresses[loser])
    winner = (addresses == address).nonzero()[0][-1]
    cluster = agent.strand.cluster
    first, second = (_actor_text(cluster, int(agent.actors[lane])) for lane in (loser, winner))
    return _report(
        RaceError,
        f"race on {_bytes_text(memory, address, address + data.shape[1])}",
        [_entry(f"{first} and {second} write different values to them", site.line)],
        "Give each thread its own address, let one thread write, or use an atomic.",
        site.line,
    )


def early_read(strand: Strand, line: SourceLine | None, writer: int) -> RaceError:
    group = strand.warpgroup
    if writer > group.committed:
        remedy = "The wgmma is in no committed group, so no wait covers it. Commit, then wait."
    else:
        later = sum(last >= writer for last, _ in group.groups) - 1
        remedy = f"The wgmma may still be running. Wait for it first (wgmma.wait_group {later})."
    if group.last_wait and group.last_wait[1]:
        wait_line, pending = group.last_wait
        running = count_text(pending, "group")
        remedy += f" The wait at {lines_text([wait_line], line)} leaves {running} running."
    entries = [
        _entry("a wgmma writes it", group.lines[writer]),
        _entry(f"{_does(strand_text(strand), 'reads')} it", line),
    ]
    return _report(RaceError, "race on an accumulator", entries, remedy, line)


def unseen_initialisation(mbarrier: Mbarrier, strand: Strand, lane: int, site: Site) -> RaceError:
    cluster, stamp = strand.cluster, mbarrier.init_stamp
    initialiser = _actor_text(cluster, stamp & ACTOR)
    entries = [
        _entry(f"{initialiser} initialises it", cluster.run.code.sites.of(stamp).line),
        _entry(f"{strand_text(strand, lane)} {site.verb} it", site.line),
    ]
    barrier = "a block barrier"
    if len(cluster.blocks) > 1:
        barrier = "fence.mbarrier_init and a cluster barrier"
    remedy = f"It may be used before it is initialised. Put {barrier} between the two."
    return _report(RaceError, f"race on {mbarrier.name}", entries, remedy, site.line)


def early_visit(block: Block, strand: Strand, site: Site, address: int) -> RaceError:
    text = f"{_does(strand_text(strand), site.verb)} {block.shared.name_at(address)[0]}"
    title = f"block {block.id} may not have started when a peer uses its shared memory"
    remedy = "Begin the kernel with a cluster barrier."
    return _report(RaceError, title, [_entry(text, site.line)], remedy, site.line)


def unpublished(name: str, strand: Strand, site: Site, stamp: int) -> RaceError:
    write = strand.cluster.run.code.sites.of(stamp)
    entries = [
        _entry(f"{_actor_text(strand.cluster, stamp & ACTOR)} {write.verb} it", write.line),
        _entry(f"{_does(strand_text(strand), site.verb)} it", site.line),
    ]
    remedy = (
        "An arrive at a peer's mbarrier only hands a buffer back. Put a cluster barrier between "
        "the two, or send the data with PeerArray.send."
    )
    title = f"a write to {name} may not be visible to another block"
    return _report(RaceError, title, entries, remedy, site.line)


def early_exit(block: Block, stamp: int, address: int) -> RaceError:
    cluster = block.cluster
    site, (_, kind, _) = (
        cluster.run.code.sites.of(stamp),
        cluster.run.actors.identify(stamp & ACTOR),
    )
    name = block.shared.name_at(address)[0]
    if kind is Kind.MBARRIER:
        name, remedy = "its shared memory", "Wait for the load before the block exits."
    elif kind is Kind.STORE_READ:
        remedy = "Commit the store and wait (cp.async.bulk.wait_group.read) before the block exits."
    else:
        name = block.mbarriers[address].name if address in block.mbarriers else name
        remedy = "End the kernel with a cluster barrier, or wait for all that peers send."
    entry = _entry(f"{_actor_text(cluster, stamp & ACTOR)} {site.verb} {name}", site.line)
    title = f"block {block.id} may exit while its shared memory is in use"
    return _report(RaceError, title, [entry], remedy, site.line)


def lapped(mbarrier: Mbarrier, strand: Strand, line: SourceLine | None) -> DeadlockError:
    number, arrivals = mbarrier.number, lines_text(mbarrier.phase.arrival_lines, line)
    text = (
        f"{_does(strand_text(strand), 'waits')} for parity {~number & 1} of {mbarrier.name}\n"
        f"arrivals from {arrivals} can complete phase {number} first, which flips the parity"
    )
    remedy = (
        "The wait passed here, but hangs if it comes late. Check its parity, and that the next "
        "phase cannot complete until this wait is over."
    )
    title = f"possible deadlock in {strand.cluster.run.kernel.name}"
    return _report(DeadlockError, title, [_entry(text, line)], remedy, line)


def deadlock(clusters: Sequence[Cluster], unstarted: int = 0) -> DeadlockError:
    cluster = clusters[0]
    run = cluster.run
    waits: dict[tuple[int, SourceLine | None, str], list[Array]] = {}
    for strand in sorted(cluster.blocked, key=lambda s: (s.block.rank, s.threads[0])):
        assert strand.explain_wait is not None
        line, explain = strand.polled or (strand.line, strand.explain_wait)
        waits.setdefault((strand.block.rank, line, explain()), []).append(strand.threads)
    # A barrier that nobody has touched is mostly a consequence, so its waiters come last.
    waits = dict(sorted(waits.items(), key=lambda wait: wait[0][2].endswith(NONE_CAME)))
    entries = []
    for (rank, line, text), threads in waits.items():
        who = _who(run, cluster.blocks[rank].id, np.sort(np.concatenate(threads)))
        entries.append(_entry(f"{_does(who, 'waits')} {text}", line))
    notes = []
    if len(entries) > _MOST_WAITS_SHOWN:
        notes.append(f"{len(entries) - _MOST_WAITS_SHOWN} more waits are not shown.")
    for block in cluster.blocks:
        if block.live < block.size:
            notes.append(f"Exited: {_who(run, block.id, (~block.running).nonzero()[0])}.")
    if unstarted:
        blocks = count_text(unstarted * run.cluster_size, "block")
        notes.append(f"{blocks} cannot start until a running one exits.")
    title = f"deadlock in {run.kernel.name}"
    line = next(iter(waits))[1]
    return _report(DeadlockError, title, entries[:_MOST_WAITS_SHOWN], " ".join(notes), line)


def out_of_range(memory: Memory, strand: Strand, site: Site, low: int, high: int) -> Error:
    name, start = memory.name_at(memory.end)
    byte = (low if low < memory.first else high - 1) - start
    return MemoryAccessError(
        f"{_does(strand_text(strand), site.verb)} byte {byte:,} of {name}, "
        f"which has {memory.end - memory.first:,} bytes",
        site.line,
    )


def misaligned(agent: Agent, site: Site, addresses: Array, alignment: int) -> Error:
    lane = int((addresses % alignment != 0).argmax())
    actor = int(np.broadcast_to(agent.actors, addresses.shape)[lane])
    return MemoryAccessError(
        f"{_actor_text(agent.strand.cluster, actor)} {site.verb} an address "
        f"{addresses[lane] % alignment} bytes past a {alignment}-byte boundary; it must be on one",
        site.line,
    )


def unwritten(memory: Memory, agent: Agent, site: Site, address: int) -> Error:
    who = strand_text(agent.strand)
    if agent.warps is None:
        who = _actor_text(agent.strand.cluster, agent.actors)
    where = _bytes_text(memory, address, address + 1)
    return MemoryAccessError(
        f"{_does(who, site.verb)} {where}, which nothing has written", site.line
    )
