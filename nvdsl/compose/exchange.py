"""Reductions across a cluster, in which each thread meets the same thread of the other blocks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import overload

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WARP_SIZE, WARPGROUP_SIZE
from nvdsl.core.layouts import Layout, Mode
from nvdsl.hw.collectives import block_reduce
from nvdsl.hw.remote import PeerArray
from nvdsl.hw.threads import Peers, cluster_rank, elect, fence_proxy, lane_id, sync_warp, warp_id
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.fragment import Fragment, FragmentLike
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.memory import local, shared
from nvdsl.lang.values.number import (
    Boolean,
    Integer,
    Number,
    Scalar,
    cast,
    dtype_of,
    is_number,
    where,
)
from nvdsl.mbarrier import Mbarrier, Mbarriers

Combine = Callable[[Fragment, Fragment], Fragment]
_ONE_FOR_A_WARP = Layout((1,), threads=(Mode(WARP_SIZE, None),), values=())


class ClusterExchange:
    """Combines fragments of 32-bit numbers across `peers`, by default the whole cluster.

    Create it at the kernel's top level. Whole warps then call its methods, in roles and loops
    too, and the same warp of each peer must make the same calls. Nothing else waits, and no
    barrier is needed before the kernel ends. Each call in the source takes shared memory for
    what it receives, `slots` times over; with one slot, each use but the first costs a handshake.
    """

    def __init__(
        self, peers: Peers | None = None, *, slots: int = 2, name: str | None = None
    ) -> None:
        kernel = current_kernel("a ClusterExchange")
        if current().regions:
            raise TraceError("an exchange must be created by all threads, outside roles and loops")
        if not kernel.threads or kernel.threads % WARP_SIZE:
            raise TraceError(
                f"an exchange needs a constant block of whole warps, not {kernel.block}"
            )
        hopper.require(slots in (1, 2), f"an exchange has {slots} slots; it takes 1 or 2")
        self.peers, self._slots = peers or Peers(kernel.cluster_size), slots
        self._warps, self._name = kernel.threads // WARP_SIZE, name
        self._first_rank = cluster_rank() - self.peers.index * self.peers.stride
        if self.peers.size == 1:
            return
        # Two for each warp: one for each slot, or else one for the data and one for the handshake.
        self._barriers = Mbarriers(2 * self._warps, name=name)
        mine, leads = 2 * warp_id(), elect("warp")  # lanes would initialise one after another
        self._barriers[mine].init(1, predicate=leads)
        self._barriers[mine + 1].init(1 if slots == 2 else self.peers.size, predicate=leads)
        self._uses = local((), dtypes.u32)
        self._uses[()] = 0

    def name_after(self, name: str) -> None:
        self._name = self._name or name
        if self.peers.size > 1:
            self._barriers.name_after(name)

    @overload
    def gather(self, fragment: FragmentLike, /) -> list[Fragment]: ...
    @overload
    def gather(
        self, first: FragmentLike, second: FragmentLike, /, *others: FragmentLike
    ) -> list[tuple[Fragment, ...]]: ...
    def gather(self, *fragments: FragmentLike) -> Sequence[Fragment | tuple[Fragment, ...]]:
        """Each peer's fragment, in order of rank. For several of one layout, a tuple from each."""
        mine = _checked(fragments)
        everyone = [mine]
        if self.peers.size > 1:
            message = _Message(mine)
            inbox, barrier, parity = self._open(message, self.peers.size)
            # Lanes that hold copies of the same elements share out the peers.
            for first in range(0, self.peers.size, message.copies):
                peer = first + message.copy
                wanted = first + message.copies <= self.peers.size or peer < self.peers.size
                self._send(wanted, message, peer, inbox[self.peers.index], barrier)
            barrier.try_wait(parity, scope="cluster")
            everyone = [message.read(place) for place in inbox]
        return [tuple(each) if len(mine) > 1 else each[0] for each in everyone]

    def reduce(self, fragment: FragmentLike, combine: Combine = operator.add) -> Fragment:
        """The peers' fragments, combined in order of rank, so that all get the same bits."""
        return reduce(combine, self.gather(fragment))

    def reduce_all(
        self, number: Scalar, combine: Callable[[Number, Number], Number] = operator.add
    ) -> Number:
        """As `nv.block_reduce` of one number, over all threads of all peers."""
        if not is_number(number):
            raise TraceError(f"reduce_all takes one number from each thread, not {number!r}")
        own = Fragment(_ONE_FOR_A_WARP, [block_reduce(cast(number, dtype_of(number)), combine)])
        return reduce(combine, [part.registers()[0] for part in self.gather(own)])

    def reduce_scatter(
        self, fragment: FragmentLike, combine: Combine = operator.add, *, axis: int = -1
    ) -> Fragment:
        """Cut `axis` into a part for each peer. Return part `peers.index`, combined over all.

        The order of combining is fixed. This moves far less than `reduce`, and suits split K.
        """
        (whole,), size, own = _checked([fragment]), self.peers.size, self.peers.index
        if size == 1:
            return whole
        if not -len(whole.shape) <= axis < len(whole.shape) or whole.shape[axis] % size:
            raise TraceError(f"{whole!r} has no axis {axis} that {size} blocks can share equally")
        length, before = whole.shape[axis] // size, (slice(None),) * (axis % len(whole.shape))
        parts = [whole[(*before, slice(i * length, (i + 1) * length))] for i in range(size)]
        messages = [_Message([part]) for part in parts]
        inbox, barrier, parity = self._open(messages[0], size - 1)
        kept = parts[0].values
        for peer, message in enumerate(messages):
            place = inbox[where(own > peer, own - 1, where(own == peer, 0, own))]
            self._send((own != peer) & (message.copy == 0), message, peer, place, barrier)
            kept = where(own == peer, parts[peer].values, kept)
        barrier.try_wait(parity, scope="cluster")
        received = (messages[0].read(place)[0] for place in inbox)
        return reduce(combine, received, Fragment(parts[0].layout, kept))

    def _rank(self, peer: Integer) -> Integer:
        return self._first_rank + peer * self.peers.stride

    def _send(
        self, wanted: Boolean, message: _Message, peer: Integer, place: Array, to: Mbarrier
    ) -> None:
        def send() -> None:
            remote = PeerArray(place[:, message.holder], self._rank(peer))
            remote.send(message.words, to)

        choose(wanted, send, nothing)

    def _open(self, message: _Message, senders: int) -> tuple[Array, Mbarrier, Number]:
        """Begin a use: this warp's inbox, the barrier that expects its bytes, and its parity."""
        groups, per_group = current_kernel("an exchange").warpgroups, WARPGROUP_SIZE // WARP_SIZE
        warps = len(groups) * per_group if groups else self._warps
        shape = (self._slots, warps, senders, *message.shape)
        inboxes = shared(shape, dtypes.i32, name=f"the inbox of {self._name or 'an exchange'}")
        warp, lane, use = warp_id(), lane_id(), self._uses[()]
        self._uses[()] = use + 1
        phase, slot = (x.astype(dtypes.i32) for x in divmod(use, self._slots))
        # What this warp sends next tells its peers that all its lanes have read their inbox.
        # With two slots that is enough, as no peer can then be two uses ahead. Neither a send
        # nor an arrive is known to wait for those reads, but the fence does.
        choose(use != 0, lambda: fence_proxy("shared"), nothing)
        sync_warp()
        if self._slots == 1:
            ready = self._barriers[2 * warp + 1]

            def shake_hands() -> None:
                ready.arrive(predicate=lane < self.peers.size, peer=self._rank(lane))
                ready.try_wait(phase - 1)

            choose(use != 0, shake_hands, nothing)
        inbox = inboxes[slot, warp - (groups.start * per_group if groups else 0)]
        barrier = self._barriers[2 * warp + slot]
        barrier.expect(inbox, predicate=lane == 0)
        return inbox, barrier, phase


def _checked(given: Sequence[FragmentLike]) -> list[Fragment]:
    if not given or not all(isinstance(x, FragmentLike) for x in given):
        raise TraceError(f"an exchange takes fragments, not {tuple(given)!r}")
    fragments = [x.as_fragment() for x in given]
    for fragment in fragments:
        if fragment.dtype not in (dtypes.f32, dtypes.i32, dtypes.u32):
            raise TraceError(f"an exchange takes f32, i32 or u32; convert {fragment!r}")
        if fragment.layout != fragments[0].layout:
            raise TraceError(f"{fragment!r} is not laid out as {fragments[0]!r}; send it apart")
    return fragments


def _lane_modes(layout: Layout) -> list[tuple[int, bool]]:
    """The extents of a lane's digits, lowest first, each with whether its lanes hold copies."""
    modes, below = [], 1
    for extent, axis, _ in layout.threads:
        if below >= WARP_SIZE or extent.bit_count() > 1:
            break
        extent = min(extent, WARP_SIZE // below)
        modes.append((extent, axis is None))
        below *= extent
    return modes


def inbox_bytes(layout: Layout, fragments: int, threads: int, peers: int) -> int:
    """The shared memory that a `gather` of so many fragments takes, with two slots."""
    copies = math.prod(extent for extent, is_copied in _lane_modes(layout) if is_copied)
    return 2 * peers * threads // copies * fragments * len(layout.positions) * 4


class _Message:
    """A warp's fragments as it sends them: [vector, holder, word], which has no bank conflicts.

    Of the lanes that hold the same elements, each is a `copy` of one `holder`.
    """

    def __init__(self, fragments: list[Fragment]) -> None:
        self._fragments = fragments
        words = [x.view(dtypes.i32) for fragment in fragments for x in fragment.registers()]
        width = math.gcd(len(words), 4)
        self.words = Fragment(Layout.private(len(words) // width, width), words)
        lane, below = lane_id(), 1
        self.copy: Integer = 0
        self.holder: Integer = 0
        self.copies = 1
        for extent, is_copied in _lane_modes(fragments[0].layout):
            if is_copied:
                self.copy += lane // below % extent * self.copies
                self.copies *= extent
            else:
                self.holder += lane // below % extent * (below // self.copies)
            below *= extent
        if below < WARP_SIZE:
            self.holder += lane // below * (below // self.copies)
        self.shape = (len(words) // width, WARP_SIZE // self.copies, width)

    def read(self, place: Array) -> list[Fragment]:
        words = iter(Fragment.load(self.words.layout, place[:, self.holder]).registers())

        def like(model: Fragment) -> list[Number]:
            return [next(words).view(model.dtype) for _ in model.layout.positions]

        return [Fragment(model.layout, like(model)) for model in self._fragments]
