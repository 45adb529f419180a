"""The calls that would order the two accesses of a race."""

from __future__ import annotations

from nvdsl.core.program import Kernel
from nvdsl.sim.machine.block import Cluster
from nvdsl.sim.machine.mbarrier import MbarrierState
from nvdsl.sim.memory.actors import AccessSite, Actor, Kind, Scope
from nvdsl.sim.memory.findings import EarlyAccess, Gap, HandOver, Race
from nvdsl.sim.wording import lines_text


def mbarrier_of(cluster: Cluster, actor: Actor) -> MbarrierState | None:
    """In this cluster. Another's is numbered alike, unless it has taken other paths."""
    mbarriers = list(cluster.blocks[actor.rank].mbarriers.values())
    return mbarriers[actor.number] if actor.number < len(mbarriers) else None


def remedy(cluster: Cluster, race: Race) -> str:
    if race.gap is Gap.NO_PROXY_FENCE:
        return _proxy_fence(race)
    if race.gap is Gap.UNLIKE_ATOMICS:
        return _unlike_atomics(race)
    if race.gap is Gap.NOT_VISIBLE:
        advice = _too_weak(cluster, race)
    elif race.hand_over and (race.scope is Scope.GPU or race.hand_over.signal_is_later):
        advice = _hand_over(cluster, race, race.hand_over)
        if race.scope is not Scope.GPU and race.earlier.actor.kind is Kind.THREAD:
            advice += f" Or put {_barrier(race)} between the two."
    elif race.scope is Scope.GPU:
        advice = _across_clusters(cluster, race)
    else:
        advice = _within_cluster(cluster, race)
    return _hasty_poll(race) + advice + _proxy_fence_too(race) + _plain_update(race)


def _plain_update(race: Race) -> str:
    """No barrier fits within `x[i] += 1`."""
    first, second = race.earlier.site, race.later.site
    are_threads = race.earlier.actor.kind is race.later.actor.kind is Kind.THREAD
    if are_threads and first.line == second.line and not (first.ordering or second.ordering):
        return " If several threads update one element, use an atomic such as nv.atomic_add()."
    return ""


def _hasty_poll(race: Race) -> str:
    if race.earlier_poll is None:
        return ""
    return (
        f"If the read is meant to see this write, its wait at {_line(race.earlier_poll, race)} "
        "ends too soon: it must count every writer, in every round. If the write is meant to "
        "follow the read, order them so. "
    )


def early_access_remedy(kernel: Kernel, finding: EarlyAccess) -> str:
    name, rival = finding.memory.name_at(finding.memory.start)[0], finding.rival
    if rival and (middle := rival.kernel.skipped_by):
        advice = (
            "A wait covers only the kernel just before, and what that one has waited for. Some "
            f"thread of {middle.name} must call nv.wait_for_previous_kernel() before it exits."
        )
    else:
        advice = (
            f"Call nv.wait_for_previous_kernel() before this access, as {kernel.name} has "
            "early_launch=True."
        )
    if finding.is_constant:
        advice += f" {name} is declared constant, but is not; take it out of constant=."
    elif not (rival or finding.access.site.writes):
        advice += f" If no earlier kernel writes {name}, say so with nv.kernel(constant=[{name}])."
    if rival and rival.kernel.is_of_earlier_call:
        if finding.is_constant or rival.kernel.skipped_by:
            advice += (
                " Or call nv.synchronize() between the two calls. The simulator takes every array "
                "for a GPU's, and does not see the host read one."
            )
    return advice


def _line(site: AccessSite, race: Race) -> str:
    return lines_text([site.line], race.later.site.line)


def _scope(scope: Scope) -> str:
    return f'"{scope.name.lower()}"'


def _barrier(race: Race) -> str:
    return "nv.sync_block()" if race.scope is Scope.BLOCK else "nv.sync_cluster()"


def _proxy_fence_call(race: Race) -> str:
    if race.memory.rank is None:
        return 'nv.fence_proxy("global")'
    return "nv.fence_proxy()"


def _proxy_fence(race: Race) -> str:
    access, who = ("write", "writer") if race.earlier.site.writes else ("read", "reader")
    return (
        f"TMA and wgmma use the async proxy, and no proxy fence follows the {access}, or none for "
        f"this memory. Each {who} needs {_proxy_fence_call(race)} (fence.proxy.async) before the "
        "barrier or flag that hands the buffer over."
    )


def _proxy_fence_too(race: Race) -> str:
    is_generic = race.earlier.actor.kind in (Kind.THREAD, Kind.CP_ASYNC)
    if is_generic and race.is_async:
        return f" As TMA and wgmma use the async proxy, {_proxy_fence_call(race)} must come first."
    return ""


def _unlike_atomics(race: Race) -> str:
    if race.earlier.actor.kind is not race.later.actor.kind:
        return (
            "A reduction by TMA and a thread's atomic use different proxies, so they are not "
            'atomic to each other. Use nv.atomic_add() for both, or store(..., reduce="add").'
        )
    return (
        "Atomics are atomic to each other only if the scope of each holds the other's thread. "
        f"Give both scope={_scope(race.scope)}."
    )


def _completion(cluster: Cluster, race: Race) -> str | None:
    """How the earlier access is waited for, if it is asynchronous."""
    kind = race.earlier.actor.kind
    if kind is Kind.MBARRIER:
        mbarrier = mbarrier_of(cluster, race.earlier.actor)
        name = mbarrier.name if mbarrier else "barrier"
        return f"The load may still be running: only {name}.try_wait(phase) shows that it is done."
    if kind is Kind.WGMMA:
        return (
            "The wgmma may still be running. Its warpgroup must wait for it, with nv.wait_wgmma() "
            "(wgmma.wait_group), and only then release the buffer, and the writer must wait for "
            "that release, at an mbarrier or at nv.sync_block()."
        )
    if kind is Kind.CP_ASYNC:
        return (
            "The copy may still be running. The thread that started it must call "
            "nv.commit_copies() and nv.wait_copies(), which cover only its own copies."
        )
    if kind is Kind.THREAD:
        return None
    wait = "nv.wait_stores() (cp.async.bulk.wait_group.read)"
    if kind is Kind.STORE_WRITE:
        wait = "nv.wait_stores(written=True) (cp.async.bulk.wait_group)"
    return (
        "The store may still be running. The thread that issued it must commit it, with "
        f"nv.commit_stores(), and call {wait}."
    )


def _hand_over(cluster: Cluster, race: Race, chain: HandOver) -> str:
    """Name each link that is missing from the chain through a flag."""
    signal, wait = chain.signal.site, chain.wait.site
    assert signal.ordering is not None and wait.ordering is not None
    flag, poll, scope = _line(signal, race), _line(wait, race), _scope(race.scope)
    fence = "nv.fence()" if race.scope is Scope.GPU else f"nv.fence({scope})"
    steps = []
    if not chain.signal_is_later:
        steps.append(f"The atomic at {flag} comes before the first access; move it after.")
    elif not chain.signaller_follows and (completion := _completion(cluster, race)):
        steps.append(f"{completion} That must come before the atomic at {flag}.")
    if not chain.signaller_follows and chain.signal.actor.number != race.earlier.actor.number:
        text = (
            "A flag publishes only what its own thread has done or waited for. Put "
            f"nv.sync_block() before the atomic at {flag}"
        )
        is_one_warp = chain.signal.actor.number >> 5 == race.earlier.actor.number >> 5
        steps.append(
            f"{text}, or nv.sync_warp() if only its warp takes part." if is_one_warp else f"{text}."
        )
    if not chain.is_released:
        weakness = "only acquires" if signal.ordering.acquires else "is relaxed"
        steps.append(
            f'The atomic at {flag} {weakness}, and publishes nothing. Give it order="release", '
            f"or put {fence} just before it."
        )
    if min(signal.ordering.scope, wait.ordering.scope) < race.scope:
        steps.append(f"The atomics at {flag} and {poll} both need scope={scope}.")
    if not chain.is_acquired and not wait.ordering.acquires:
        steps.append(
            f'Unless {fence} follows the atomic at {poll}, it needs order="acquire" to see what '
            "was published."
        )
    if chain.passes_early and not chain.is_acquired:
        steps.append(
            f"The test of the atomic at {poll} also passes on an earlier value, before the one at "
            f"{flag} has run. Wait for a value that only comes after it: count every writer, and "
            "start the flag from a value that fails the test. If the earlier value is the one "
            "meant, the first thread must wait for an answer before it goes on. A lock is taken "
            'with nv.atomic_compare_exchange(..., order="acquire").'
        )
    if chain.is_acquired:
        steps.append(
            f"Only the threads that run the atomic at {poll} have waited. Put nv.sync_block() "
            "after it."
        )
    return " ".join(steps) or _through_others(race, chain)


def _through_others(race: Race, chain: HandOver) -> str:
    """Both ends of the chain are sound."""
    if chain.relaxed_relays:
        lines = lines_text([site.line for site in chain.relaxed_relays], race.later.site.line)
        return (
            f"The order passes through other threads, and the relaxed atomics at {lines} drop it. "
            'Give each read order="acquire" and each write order="release", or put nv.fence() '
            "between the two."
        )
    return (
        f"The atomic at {_line(chain.wait.site, race)} has not seen the value from "
        f"{_line(chain.signal.site, race)} when the access is made. Wait for it in a loop of "
        "nv.atomic_load(), and put nv.sync_block() after that."
    )


def _across_clusters(cluster: Cluster, race: Race) -> str:
    text = (
        "Blocks run in any order. Use separate addresses, a second kernel, or nv.sync_grid() in a "
        "kernel with cooperative=True. To hand the data over through a flag, the first block "
        "calls nv.sync_block() and then nv.atomic_store(flag, i, 1); the second polls "
        "nv.atomic_load(flag, i) and then calls nv.sync_block()."
    )
    if cluster.grid.uses("nvvm.read.ptx.sreg.envreg"):
        text += " Every thread must come to nv.sync_grid(), so none may return before it."
    if race.earlier.site.ordering or race.later.site.ordering:
        plain = race.later.site if race.earlier.site.ordering else race.earlier.site
        call = "nv.atomic_store()" if plain.writes else "nv.atomic_load()"
        text += f" If no order is needed, make {_line(plain, race)} atomic too, with {call}."
    completion = _completion(cluster, race)
    return f"{text} {completion}" if completion else text


def _within_cluster(cluster: Cluster, race: Race) -> str:
    earlier, later, issuer = race.earlier.actor, race.later.actor, race.issuer
    is_one_thread = race.scope is Scope.BLOCK and earlier.number == issuer.number
    is_one_warp = race.scope is Scope.BLOCK and earlier.number >> 5 == issuer.number >> 5
    barrier = "nv.sync_warp()" if is_one_warp and later.kind is not Kind.WGMMA else _barrier(race)
    if earlier.kind is later.kind is Kind.MBARRIER:
        return (
            "The second load may overtake the first, or its readers. Before it refills a buffer, "
            "a producer must wait until the consumers have released it, as a pipeline's acquire() "
            "does."
        )
    if completion := _completion(cluster, race):
        if earlier.kind is Kind.MBARRIER:
            return completion + _last_wait(cluster, race)
        if earlier.kind is Kind.WGMMA or is_one_thread:
            return completion
        return f"{completion} Then a barrier must pass that on to the other threads: {barrier}."
    if later.kind is Kind.MBARRIER:
        mbarrier = mbarrier_of(cluster, later)
        return (
            "Nothing orders the two. To use what the load brings, call "
            f"{mbarrier.name if mbarrier else 'barrier'}.try_wait(phase) first, with the parity of "
            "the load's phase. To refill a buffer, wait until its users have released it, at an "
            f"mbarrier or at {barrier}."
        )
    if is_one_warp and later.kind is not Kind.WGMMA:
        return (
            "The lanes of a warp need not run in step, and no shuffle, vote or wait orders their "
            "accesses. Put nv.sync_warp() between the two."
        )
    kind = "a block barrier" if race.scope is Scope.BLOCK else "a cluster barrier"
    text = (
        f"Nothing orders the two. Put {kind}, {_barrier(race)}, or an mbarrier's arrive() and "
        "try_wait() between them. Both threads must come to it, and the second must wait."
    )
    if cluster.grid.uses("nvvm.mbarrier.arrive"):
        text += (
            " Each of those counts only for the thread that calls it, so one that arrives for "
            "others needs nv.sync_warp() or nv.sync_warpgroup() first."
        )
    return text


def _too_weak(cluster: Cluster, race: Race) -> str:
    if len(cluster.blocks) == 1:
        return "Only a relaxed barrier lies between the two. Put nv.sync_block() between them."
    if race.scope is Scope.BLOCK:
        return (
            "What lies between the two is relaxed, or passes through another block with only the "
            'scope of a block. Put nv.sync_block() between them, or give scope="cluster" to each '
            "arrive and wait on the way."
        )
    return (
        "What lies between the two has only the scope of a block, or is relaxed. Use "
        'arrive(peer=rank, scope="cluster") and try_wait(phase, scope="cluster"), or put a cluster '
        "barrier, nv.sync_cluster(), between them."
    )


def _last_wait(cluster: Cluster, race: Race) -> str:
    mbarrier, issuer = mbarrier_of(cluster, race.earlier.actor), race.issuer
    if mbarrier is None or issuer.rank != mbarrier.rank:
        return " Then nv.sync_cluster() passes that on to other blocks."
    if not (wait := mbarrier.last_waits.get(issuer.number >> 5)):
        return " Each thread must wait, or follow one that has through nv.sync_block()."
    line, parity, phase = wait
    where = lines_text([line], race.later.site.line)
    if race.is_known_in_warp:
        return f" Only other lanes have waited, at {where}. Put nv.sync_warp() after that."
    passes = "before any phase completes" if phase < 0 else f"once phase {phase} completes"
    return (
        f" The last one, for parity {parity} at {where}, can pass {passes}, but the load belongs "
        "to a later phase. Look for a missing wait, a wrong parity, too few expected bytes, or a "
        "release before the buffer's last use."
    )
