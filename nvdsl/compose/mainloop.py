"""The main loop: a producer loads tiles into a pipeline, and consumers multiply them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from nvdsl.compose.pipeline import Pipeline, Stage
from nvdsl.core import hopper
from nvdsl.hw.accumulator import Accumulator
from nvdsl.hw.threads import NamedBarrier, Peers
from nvdsl.hw.tiles import Tile
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.number import Integer, where
from nvdsl.wgmma import accumulator

__rewritten__ = True

Corner = Sequence[Integer] | Mapping[str, object]
_MOST_REGISTERS = 240


def split_registers(
    consumers: int, producer: int = 32, blocks_per_sm: int = 1
) -> tuple[int, int] | tuple[None, None]:
    """The registers of a producer that needs at least `producer`, and of each of `consumers`."""
    entry = hopper.entry_registers(hopper.WARPGROUP_SIZE * (1 + consumers) * blocks_per_sm)
    if not producer < entry < _MOST_REGISTERS:
        return None, None  # the producer has none to spare, or a consumer no use for more
    total = entry * (1 + consumers)
    each = min((total - producer) // consumers // 8 * 8, _MOST_REGISTERS)
    return min(total - consumers * each, entry), each


def stages_that_fit(stage_bytes: int, other_bytes: int = 0, most: int = 16) -> int:
    """How many stages a block's shared memory holds, beside `other_bytes` and 64 mbarriers."""
    room = hopper.SHARED_BYTES - 64 * hopper.MBARRIER_BYTES - other_bytes
    return min(room // stage_bytes, most)


class TileSource(Protocol):
    """A `TMA`, an `Im2col`, or anything else that loads tiles as they do."""

    @property
    def peers(self) -> Peers: ...

    @property
    def load(self) -> Callable[..., None]: ...

    def shared_tiles(self, *stack: int, name: str | None = None) -> Tile: ...


class TilePipeline(Pipeline):
    """A `Pipeline` whose stages hold a tile from each of `maps`: `tiles[i][stage]`.

    The keys name the tiles in reports. It is multicast if any map is.
    """

    def __init__(
        self,
        stages: int,
        maps: Mapping[str, TileSource],
        *,
        consumers: int = 1,
        producers: int = 1,
        release_by: str = "warpgroup",
        cp_async: bool = False,
        fences: bool = True,
        name: str | None = None,
    ) -> None:
        self.maps = tuple(maps.values())
        self.tiles = tuple(tma.shared_tiles(stages, name=name) for name, tma in maps.items())
        super().__init__(
            stages,
            consumers=consumers,
            producers=producers,
            multicast=any(tma.peers.size > 1 for tma in self.maps),
            release_by=release_by,
            cp_async=cp_async,
            fences=fences,
            name=name,
        )

    def fill(self, stage: Stage, *corners: Corner) -> None:
        """Producer: start each map's load. A corner is its `at`, or a dict of its keywords."""
        for tma, tiles, corner in zip(self.maps, self.tiles, corners, strict=True):
            keywords: Any = corner if isinstance(corner, Mapping) else {"at": corner}
            tma.load(tiles[stage.index], stage, **keywords)

    def load(self, *corners: Corner) -> None:
        """Producer: acquire a stage, `fill` it and commit it."""
        stage = self.acquire()
        self.fill(stage, *corners)
        self.commit(stage)

    def wait_for_tiles(self) -> tuple[Tile, ...]:
        """Consumer: `wait`, and return the stage's tiles."""
        index = self.wait()
        return tuple(tiles[index] for tiles in self.tiles)


class PingPong:
    """`count` warpgroups have the tensor cores one after another, from the one whose `me` is 0."""

    def __init__(self, me: Integer, count: int = 2) -> None:
        barriers = NamedBarrier(2 * hopper.WARPGROUP_SIZE, count=count)
        self._mine, self._next = barriers[me], barriers[where(me == count - 1, 0, me + 1)]
        if me == count - 1:
            self.pass_on()

    def take(self) -> None:
        """Wait until the warpgroup before has passed on."""
        self._mine.sync()

    def pass_on(self) -> None:
        """Let the next warpgroup go."""
        self._next.arrive()


class MainLoop:
    """A consumer's loop over K, for `rows` of the first tiles of `pipeline` times its second tiles.

    Each product takes `steps` stages, at least one. With a `ping_pong` of 0 or 1 it is one of a
    pair, which own every other product, so that each writes while the other multiplies.
    """

    def __init__(
        self, pipeline: TilePipeline, rows: slice, steps: Integer, ping_pong: Integer | None = None
    ) -> None:
        self.pipeline, self.steps, self.ping_pong = pipeline, steps, ping_pong
        self.a_tiles, self.b_tiles = pipeline.tiles[0][:, rows], pipeline.tiles[1]
        if ping_pong is not None:
            self._order = PingPong(ping_pong)
            if ping_pong == 1:
                pipeline.skip(steps)

    def start(self, steps: Integer | None = None) -> Accumulator:
        """An accumulator whose last multiply is pending, and still holds its stage.

        Without ping-pong, each product may have `steps` of its own.
        """
        if self.ping_pong is not None:
            hopper.require(steps is None, "a ping-pong pair's products must be equally long")
            self._order.take()
        product = accumulator((self.a_tiles.shape[1], self.b_tiles.shape[2]))
        for step in Range(self.steps if steps is None else steps):
            index = self.pipeline.wait()
            product += self.a_tiles[index] @ self.b_tiles[index]
            if step > 0:  # the previous multiply has now ended
                self.pipeline.release()
        if self.ping_pong is not None:
            self._order.pass_on()
        return product

    def finish(self, product: Accumulator) -> Fragment:
        """Wait for the last multiply, and free its stage."""
        result = product.wait()
        self.pipeline.release()
        if self.ping_pong is not None:
            self.pipeline.skip(self.steps)
        return result
