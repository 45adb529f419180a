"""What the text of an `nv.asm` does besides computing, as its opcodes show."""

from __future__ import annotations

import re

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# After any braces, labels and guard that start a statement.
_OPCODE = re.compile(r"(?:[\s{}]|[\w$%]+\s*:(?!:)|@\s*!?\s*[\w$%]+)*([a-z][\w.:]*)")

_HINTS = ("prefetch", "prefetchu", "applypriority", "createpolicy", "cp.async.bulk.prefetch")
_ACROSS_LANES = (
    "shfl",
    "vote",
    "match",
    "redux",
    "elect",
    "activemask",
    "movmatrix",
    "mma",
    "wmma",
)
# What the checker must see, and the calls through which it does.
_CHECKED = {
    ("ld", "ldu", "st", "discard", "multimem"): "an array's indexing, or nv.atomic_load()",
    ("atom", "red"): "nv.atomic_add() or another atomic",
    ("ldmatrix", "stmatrix"): "nv.load_matrix() or nv.store_matrix()",
    ("cp", "tensormap"): "nv.copy_async(), nv.TMA or their waits",
    ("bar", "barrier"): "nv.sync_warp(), nv.sync_block(), nv.sync_cluster() or nv.NamedBarrier",
    ("mbarrier",): "nv.Mbarriers",
    ("fence", "membar"): "nv.fence() or nv.fence_proxy()",
    ("griddepcontrol",): "nv.wait_for_previous_kernel() or nv.allow_next_kernel()",
    ("wgmma",): "nv.accumulator() or nv.wait_wgmma()",
    ("setmaxnreg",): "nv.Warpgroup",
    ("exit", "ret", "call"): "Python's return, or a Python function",
}


def _instructions(text: str) -> list[tuple[str, str]]:
    """Each opcode with its statement. Declarations have none."""
    statements = _COMMENT.sub(" ", text).split(";")
    return [(found[1], each) for each in statements if (found := _OPCODE.match(each))]


def _is_among(opcode: str, families: tuple[str, ...]) -> bool:
    return any(f"{opcode}.".startswith(f"{family}.") for family in families)


def unchecked_instruction(text: str) -> tuple[str, str] | None:
    """An opcode that touches memory or orders threads, and what to use in its place."""
    for opcode, statement in _instructions(text):
        if _is_among(opcode, _HINTS):
            continue
        for families, wrapper in _CHECKED.items():
            if _is_among(opcode, families):
                return opcode, wrapper
        if "[" in statement:
            return opcode, "an array's indexing"
    return None


def crosses_lanes(text: str) -> bool:
    return any(_is_among(opcode, _ACROSS_LANES) for opcode, _ in _instructions(text))
