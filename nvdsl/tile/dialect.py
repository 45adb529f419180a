"""The `tile` dialect, which MLIR loads from IRDL: its types, its ops and their attributes.

A fragment is a `tensor`, whose encoding is its layout once that has been inferred.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import irdl
from mlir.dialects._ods_common import _cext

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.layouts import Layout
from nvdsl.emit.ops import emit
from nvdsl.tile import layouts
from nvdsl.tile.layouts import Digits, Extents

MOST_OPERANDS = 8  # IRDL gives all of a variadic operand one type, so these ops list optional ones
_TENSORS = "tensor? " * MOST_OPERANDS


class _Signature(NamedTuple):
    operands: str = ""  # kinds, each of which may be optional (?) or variadic (*)
    results: str = ""
    attributes: str = ""
    has_body: bool = False


_OPS = {
    # Memory. `copy` goes from a slice, a shared tile or a tensor to a slice or a shared tile.
    "shared": _Signature(results="shared", attributes="number"),
    "view": _Signature("shared any? any*", "shared", "corner"),
    "slice": _Signature(f"memref any* {_TENSORS}", "slice", "facts"),
    "load": _Signature("any any", "tensor"),
    "copy": _Signature("any any"),
    "fill": _Signature("any any"),
    "read": _Signature("shared any any", "any"),
    "write": _Signature("shared any any any"),
    "raw": _Signature("shared", "any"),
    "ticket": _Signature("memref", "any"),
    # Arithmetic. A body is a function of single elements.
    "splat": _Signature("any", "tensor"),
    "iota": _Signature(results="tensor", attributes="axis"),
    "map": _Signature("any? " * MOST_OPERANDS, "tensor", has_body=True),
    "reduce": _Signature(_TENSORS, _TENSORS, "axis", has_body=True),
    "scan": _Signature(_TENSORS, _TENSORS, "axis", has_body=True),
    "gemm": _Signature("any any tensor?", "tensor"),
    "all_gather": _Signature("tensor*", "tensor*"),  # the operands of each block of the cluster
    # Moves, each of which renames registers, shuffles or goes through shared memory.
    "transpose": _Signature("tensor", "tensor", "order"),
    "reshape": _Signature("tensor", "tensor"),
    "extract": _Signature("tensor", "tensor", "starts steps"),
    "concatenate": _Signature(_TENSORS, "tensor", "axis"),
    "convert": _Signature("tensor", "tensor"),
    # To and from low-level code.
    "pack": _Signature("vector", "tensor", "layout"),
    "unpack": _Signature("tensor", "vector", "layout"),
    "scalar": _Signature("tensor", "any"),
    # What the passes add.
    "ring": _Signature(results="ring", attributes="name stages"),
    "acquire": _Signature("ring", "any"),
    "commit": _Signature("ring any"),
    "wait": _Signature("ring", "any"),
    "release": _Signature("ring any?"),
    "skip": _Signature("ring"),
    "arrived": _Signature("shared", attributes="arrival"),
    "pad": _Signature("slice shared"),
    "finish": _Signature(attributes="pending reads"),
    "ready": _Signature("tensor", "tensor"),
    "recycle": _Signature("tensor"),  # the next multiply overwrites these registers
    "barrier": _Signature(),
    "open_gate": _Signature(attributes="gate"),  # the consumers let the producer reuse memory
    "await_gate": _Signature(attributes="gate"),
    "take_turn": _Signature(),
    "pass_turn": _Signature(),
}
MOVES = ("tile.transpose", "tile.reshape", "tile.extract", "tile.concatenate", "tile.convert")
FOLDS = ("tile.reduce", "tile.scan")
# These touch no memory that the program can see.
PURE = (
    *(*MOVES, *FOLDS, "tile.view", "tile.slice", "tile.splat", "tile.iota", "tile.map"),
    *("tile.pack", "tile.unpack", "tile.scalar", "tile.shared", "tile.ring"),
)
# All threads do these together and at one place.
COLLECTIVE = ("tile.load", "tile.copy", "tile.fill", "tile.gemm", "tile.ticket", "tile.all_gather")
_CONSTRAINTS = {
    "any": "irdl.any",
    **{name: f'irdl.base "!builtin.{name}"' for name in ("tensor", "vector", "memref")},
    "shared": "irdl.base @tile::@buffer",
    "slice": "irdl.base @tile::@region",
    "ring": "irdl.base @tile::@stages",
}
_MODIFIERS = {"?": "optional ", "*": "variadic "}
_ELEMENTS = {f"u{t.mlir}" if t.kind == "u" else t.mlir: t for t in dtypes.ALL}
_SPELLINGS = {dtype: name for name, dtype in _ELEMENTS.items()}
_TENSOR = re.compile(r'tensor<((?:\d+x)+)(\w+)(?:, #tile\.layout<"(.*)">)?>')


def _definition(name: str, signature: _Signature) -> str:
    lines = []
    for keyword, kinds in (("operands", signature.operands), ("results", signature.results)):
        named = []
        for i, kind in enumerate(kinds.split()):
            lines.append(f"%{keyword}{i} = {_CONSTRAINTS[kind.rstrip('?*')]}")
            named.append(f"{keyword}{i}: {_MODIFIERS.get(kind[-1], '')}%{keyword}{i}")
        if named:
            lines.append(f"irdl.{keyword}({', '.join(named)})")
    if keys := signature.attributes.split():
        lines += [f"%{key} = irdl.any" for key in keys]
        lines.append("irdl.attributes {" + ", ".join(f'"{key}" = %{key}' for key in keys) + "}")
    if signature.has_body:
        lines += ["%body = irdl.region", "irdl.regions(body: %body)"]
    return f"irdl.operation @{name} {{ {' '.join(lines)} }}"


@cache
def _irdl() -> str:
    parameter = "{ %of = irdl.any irdl.parameters(of: %of) }"
    parts = [f"irdl.type @buffer {parameter}", f"irdl.type @region {parameter}"]
    parts += ["irdl.type @stages {}", f"irdl.attribute @layout {parameter}"]
    parts += [_definition(name, signature) for name, signature in _OPS.items()]
    return "irdl.dialect @tile {\n" + "\n".join(parts) + "\n}"


# Until they find a module of the dialect's name, the bindings search anew for each op.
_cext.globals.append_dialect_search_prefix("nvdsl")


def load() -> None:
    """Make the dialect known to the current context."""
    if not ir.Context.current.is_registered_operation("tile.gemm"):
        irdl.load_dialects(ir.Module.parse(_irdl()))


class TensorType(NamedTuple):
    """The type of a tensor, or what a shared tile or a slice holds."""

    shape: Extents
    dtype: DType
    digits: Digits | None = None

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> TensorType:
        match = _TENSOR.search(text)
        assert match is not None, text
        shape = tuple(map(int, match[1].split("x")[:-1]))
        return TensorType(shape, _ELEMENTS[match[2]], layouts.parsed(match[3] or "") or None)

    @property
    def mlir(self) -> str:
        encoding = f', #tile.layout<"{layouts.spelled(self.digits)}">' if self.digits else ""
        return f"tensor<{'x'.join(map(str, self.shape))}x{_SPELLINGS[self.dtype]}{encoding}>"

    @property
    def layout(self) -> Layout:
        assert self.digits is not None
        return layouts.spread(self.digits, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_tensor(item: ir.Value) -> bool:
    return isinstance(item.type, ir.RankedTensorType)


def is_tile_op(op: ir.Operation) -> bool:
    return op.name.startswith("tile.")


Setting = bool | int | str | Sequence[int] | None


def put(op: ir.Operation, **settings: Setting) -> None:
    """Set attributes. None and False remove one."""
    for name, setting in settings.items():
        if setting is None or setting is False:
            if name in op.attributes:
                del op.attributes[name]
        elif setting is True:
            op.attributes[name] = ir.UnitAttr.get()
        elif isinstance(setting, str):
            op.attributes[name] = ir.StringAttr.get(setting)
        elif isinstance(setting, int):
            op.attributes[name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), setting)
        else:
            op.attributes[name] = ir.DenseI64ArrayAttr.get(list(setting))


def get(op: ir.Operation, name: str, default: Setting = None) -> Any:
    """An attribute as it was given to `put`."""
    if name not in op.attributes:
        return default
    attribute = op.attributes[name]
    if isinstance(attribute, ir.UnitAttr):
        return True
    return list(attribute) if isinstance(attribute, ir.DenseI64ArrayAttr) else attribute.value


def _is_segmented(kinds: list[str]) -> bool:
    return sum(kind[-1] in _MODIFIERS for kind in kinds) > 1


def create(
    name: str,
    /,
    *operands: ir.Value | list[ir.Value] | None,
    results: Sequence[str | ir.Type] = (),
    **settings: Setting,
) -> ir.Operation:
    """The op `tile.name`. Optional operands at the end may be left out."""
    signature = _OPS[name]
    taken, given = signature.operands.split(), signature.results.split()
    op = emit(
        f"tile.{name}",
        *operands,
        *[None] * (len(taken) - len(operands)),
        results=results,
        segmented=_is_segmented(taken),
        regions=int(signature.has_body),
    )
    if _is_segmented(given):
        sizes = [int(i < len(results)) for i in range(len(given))]
        op.attributes["resultSegmentSizes"] = ir.DenseI32ArrayAttr.get(sizes)
    put(op, **settings)
    return op
