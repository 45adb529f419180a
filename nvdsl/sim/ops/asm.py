"""Inline PTX, found by the start of its text.

A handler is written as for any op, with `@handles_asm("ex2.approx")` in place of `@handles`.
"""

from __future__ import annotations

from collections.abc import Callable

from nvdsl.core import simulations
from nvdsl.sim.machine.decode import Handler, Op, handles
from nvdsl.sim.machine.strand import Step
from nvdsl.sim.ops.user_asm import simulated

ASM_HANDLERS: dict[str, Handler] = {}


def handles_asm(*starts: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        ASM_HANDLERS.update(dict.fromkeys(starts, handler))
        return handler

    return register


def asm_text(op: Op) -> str:
    return str(op.attribute("asm_string").value).strip()


@handles("llvm.inline_asm")
def _inline_asm(op: Op) -> Step | None:
    text = asm_text(op)
    if op.has(simulations.ATTRIBUTE):
        return simulated(op, text)
    matches = [start for start in ASM_HANDLERS if text.startswith(start)]
    if not matches:
        raise op.unsupported(f"the inline PTX {text!r}")
    return ASM_HANDLERS[max(matches, key=len)](op)


@handles_asm("// pin")
def _pin(op: Op) -> Step:
    return op.computes(lambda value: value)


@handles_asm("// ready")
def _ready(op: Op) -> None:
    return None
