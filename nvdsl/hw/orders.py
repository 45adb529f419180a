"""The orders and scopes of PTX's memory model, as LLVM spells them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from mlir import ir
from mlir.dialects.llvm import AtomicOrdering

from nvdsl.core.errors import TraceError

Order = Literal["relaxed", "acquire", "release", "acq_rel"]
Scope = Literal["block", "cluster", "gpu", "system"]

_ORDERINGS = {
    "relaxed": AtomicOrdering.monotonic,
    "acquire": AtomicOrdering.acquire,
    "release": AtomicOrdering.release,
    "acq_rel": AtomicOrdering.acq_rel,
}
_SYNC_SCOPES = {"block": "block", "cluster": "cluster", "gpu": "device", "system": None}
PTX_SCOPES = {"block": "cta", "cluster": "cluster", "gpu": "gpu", "system": "sys"}


def require_choice(given: object, choices: Collection[str], what: str) -> None:
    if not isinstance(given, str) or given not in choices:
        raise TraceError(f"{what} is one of {', '.join(choices)}, not {given!r}")


def ordering(order: str) -> str:
    return f"{int(_ORDERINGS[order])} : i64"


def sync_scope(scope: str) -> ir.Attribute | None:
    name = _SYNC_SCOPES[scope]
    return None if name is None else ir.StringAttr.get(name)


def memory_scope(scope: str) -> str:
    """The scope of an `nvvm` op."""
    return f"#nvvm.mem_scope<{PTX_SCOPES[scope]}>"
