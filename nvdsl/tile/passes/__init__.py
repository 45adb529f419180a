"""The passes that turn a traced tile kernel into instructions. Each rewrites the IR in place."""

from __future__ import annotations

from collections.abc import Callable

from nvdsl.core import settings
from nvdsl.core.errors import ArgumentError
from nvdsl.emit.ops import emit
from nvdsl.lang.entry import verify
from nvdsl.tile.expand.kernel import expand
from nvdsl.tile.passes.allocation import allocate
from nvdsl.tile.passes.barriers import place_barriers
from nvdsl.tile.passes.checking import check
from nvdsl.tile.passes.copies import choose_copies, choose_stores
from nvdsl.tile.passes.inference import infer_layouts
from nvdsl.tile.passes.operands import place_operands
from nvdsl.tile.passes.overlap import overlap
from nvdsl.tile.passes.ping_pong import alternate_tiles, take_turns
from nvdsl.tile.passes.registers import assign_registers
from nvdsl.tile.passes.roles import assign_roles
from nvdsl.tile.passes.scheduling import schedule
from nvdsl.tile.passes.waits import sink_waits
from nvdsl.tile.program import TileProgram

PASSES: dict[str, Callable[[TileProgram], None]] = {
    "check": check,
    "place-operands": place_operands,
    "schedule": schedule,
    "choose-copies": choose_copies,
    "assign-roles": assign_roles,
    "overlap": overlap,
    "alternate-tiles": alternate_tiles,
    "infer-layouts": infer_layouts,
    "choose-stores": choose_stores,
    "sink-waits": sink_waits,
    "assign-registers": assign_registers,
    "allocate": allocate,
    "place-barriers": place_barriers,
    "take-turns": take_turns,
    "expand": expand,
}


def run(program: TileProgram) -> None:
    shown = settings.tile_passes_shown()
    if unknown := shown - {"all", *PASSES}:
        raise ArgumentError(
            f"NVDSL_PRINT_AFTER names {min(unknown)!r}; the passes are {', '.join(PASSES)}"
        )
    for name, rewrite in PASSES.items():
        rewrite(program)
        if shown & {"all", name}:
            _print(program, name)


def _print(program: TileProgram, name: str) -> None:
    last = emit("gpu.terminator")
    verify(program.launch)
    print(f"// After {name}\n{program.launch.get_asm(assume_verified=True)}")
    last.erase()
