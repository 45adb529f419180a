"""A ring of stages that producers fill and consumers drain."""

from __future__ import annotations

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.emit.warp import arrive_after_copies
from nvdsl.hw.fences import mark
from nvdsl.hw.threads import fence_proxy, sync_warp
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.memory import local
from nvdsl.lang.values.number import Integer, Number, static_int, where, whole
from nvdsl.mbarrier import Buffer, Mbarrier, Mbarriers

_RELEASING_THREADS = {"warpgroup": hopper.WARPGROUP_SIZE, "warp": hopper.WARP_SIZE}


class PipelineState:
    """One thread's place in a pipeline: a slot, and its phase's parity. It lives in registers."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._index, self._phase = local((), dtypes.i32), local((), dtypes.i32)
        self._index[()] = self._phase[()] = 0

    def advance(self, steps: Integer = 1) -> tuple[Number, Number]:
        """Move on, and return the slot and the parity from before."""
        index, phase = self._index[()], self._phase[()]
        if isinstance(steps, int) and steps == 1:
            wraps = index == self._slots - 1
            self._index[()], self._phase[()] = where(wraps, 0, index + 1), phase ^ wraps
        elif isinstance(steps, int) and 0 < steps < self._slots:
            wraps = index >= self._slots - steps
            self._index[()] = index + where(wraps, steps - self._slots, steps)
            self._phase[()] = phase ^ wraps
        else:
            phases, self._index[()] = divmod(index + steps, self._slots)
            self._phase[()] = (phase + phases) % 2
        return index, phase


class Stage:
    """A stage that a producer has acquired. Give it to `TMA.load` in place of a barrier."""

    run_time_fields = ("index", "barrier", "nbytes")
    changes_in_place = True

    def __init__(self, index: Number, barrier: Mbarrier) -> None:
        self.index = index
        self.barrier = barrier
        self.nbytes: int = 0

    def receive(self, buffer: Buffer) -> Mbarrier:
        """Count `buffer` among what the consumers will wait for, and return the barrier."""
        self.nbytes += buffer.nbytes
        return self.barrier


class Pipeline:
    """The barriers of a ring of `stages`. Create it at the kernel's top level, before the roles.

    A producer goes acquire, load, commit; each of `consumers` warpgroups goes wait, read,
    release. `producers` is the number of threads that commit each stage. With `multicast`, a
    stage is free only when the whole cluster has released it. One thread releases for each
    "warpgroup", or with `release_by="warp"` for each warp. Both are right for any consumer; the
    second spares those that read with their own threads a barrier of the warpgroup.

    With `cp_async`, producers may also fill a stage by `nv.copy_async`, `nv.copy_tile_async` and
    plain stores. Each thread that does so acquires and commits, and counts among `producers`.
    Without `fences`, a release adds no barrier or proxy fence, and those are the caller's to place.
    """

    def __init__(
        self,
        stages: int,
        *,
        consumers: int = 1,
        producers: int = 1,
        multicast: bool = False,
        release_by: str = "warpgroup",
        cp_async: bool = False,
        fences: bool = True,
        name: str | None = None,
    ) -> None:
        kernel = current_kernel("a pipeline")
        if current().regions:
            raise TraceError(
                "a pipeline must be created by all threads, outside roles and branches"
            )
        if release_by not in _RELEASING_THREADS:
            raise TraceError(f'release_by is {release_by!r}; it must be "warpgroup" or "warp"')
        self.stages = static_int(stages, "the number of stages")
        self._cp_async, self._fences = cp_async, fences
        self._group = _RELEASING_THREADS[release_by]
        self._blocks = kernel.cluster_size if multicast else 1
        self.full, self.empty = Mbarriers(self.stages), Mbarriers(self.stages)
        if name is not None:
            self.name_after(name)
        releases = consumers * self._blocks * hopper.WARPGROUP_SIZE // self._group

        def initialise() -> None:
            for full, empty in zip(self.full, self.empty, strict=True):
                full.init(producers)
                empty.init(releases)

        choose(thread_rank() == 0, initialise, nothing)
        self._acquired, self._awaited, self._released = (
            PipelineState(self.stages) for _ in range(3)
        )

    def name_after(self, name: str) -> None:
        self.full.name_after(f"{name}.full")
        self.empty.name_after(f"{name}.empty")

    def acquire(self) -> Stage:
        """Producer: wait until the next stage is free."""
        mark("acquire", self.full.mbar_group_op)
        return self._next_free()

    def _next_free(self) -> Stage:
        index, phase = self._acquired.advance()
        self.empty[index].try_wait(phase == 0)
        return Stage(index, self.full[index])

    def commit(self, stage: Stage) -> None:
        """Producer: hand the stage over. Consumers get it when its loads have landed."""
        if not isinstance(stage, Stage):
            raise TraceError(f"commit takes the stage that acquire returned, not {stage!r}")
        mark("commit", self.full.mbar_group_op)
        if self._cp_async:
            arrive_after_copies(stage.barrier.address())
        stage.barrier.arrive(stage.nbytes)

    def drain(self) -> None:
        """Producer: wait until every stage is released, so that no peer signals a dead block."""
        for _ in range(self.stages):
            self._next_free()

    def wait(self) -> Number:
        """Consumer: wait until the next stage is full, and return its index."""
        index, phase = self._awaited.advance()
        self.full[index].try_wait(phase != 0)
        if self._cp_async:
            fence_proxy("shared")  # here, as a producer could fence only by waiting for its copies
        return index

    def release(self) -> None:
        """Consumer: give back the oldest stage that it holds. Every thread calls it.

        If threads touch the stages anywhere in the kernel, it first waits for them to finish,
        with a proxy fence where TMA refills. Stages that only wgmma reads pay nothing.
        """
        index, _ = self._released.advance()
        if self._fences:
            mark("release", self.full.mbar_group_op, self._group)
        if self._group == hopper.WARP_SIZE:
            sync_warp()
        member = thread_rank() % self._group
        if self._blocks == 1:
            self.empty[index].arrive(predicate=member == 0)
        else:
            # Spread over the warps, so that no warp signals several peers in turn.
            peer, rest = divmod(member, self._group >> (self._blocks - 1).bit_length())
            self.empty[index].arrive(predicate=(rest == 0) & (peer < self._blocks), peer=peer)

    def skip(self, count: Integer) -> None:
        """Consumer: pass over `count` stages that are another consumer's. It must hold none."""
        self._awaited.advance(whole(count, "a number of stages"))
        self._released.advance(count)
