"""A traced function as an indented tree: launches, roles, loops and what each Python line does."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from mlir import ir

from nvdsl.core import hopper, settings
from nvdsl.core.errors import ArgumentError, SourceLine
from nvdsl.core.program import Kernel
from nvdsl.emit.context import TILE_LABEL, attribute_of, fresh_context, nested_ops, source_line
from nvdsl.emit.ops import defining_op

# What an op is called, by the start of its name or of its PTX. The first match wins.
_ACTIONS = {
    "nvgpu.tma.create": "tensor map",
    "nvgpu.tma.prefetch": "prefetch",
    "nvgpu.tma.async.load": "TMA load",
    "nvgpu.tma.async.store": "TMA store",
    "nvvm.cp.async.bulk.tensor.prefetch": "prefetch",
    "nvvm.cp.async.bulk.tensor.shared": "TMA load",
    "nvvm.cp.async.bulk.tensor": "TMA store",
    "nvvm.cp.async.bulk.wait": "wait for stores",
    "nvvm.cp.async.shared": "cp.async",
    "nvvm.cp.async.wait": "wait for copies",
    "nvvm.cp.async.mbarrier": "arrive",
    "nvgpu.mbarrier.init": "init barrier",
    "nvgpu.mbarrier.arrive": "arrive",
    "nvvm.mbarrier.arrive": "arrive",
    "nvvm.barrier.arrive": "arrive",
    "nvvm.cluster.arrive": "arrive at cluster",
    "nvgpu.mbarrier.try_wait": "wait",
    "nvvm.cluster.wait": "sync cluster",
    "gpu.barrier": "sync block",
    "nvvm.barrier": "sync",
    "nvvm.bar.warp": "sync warp",
    "nvvm.fence": "fence",
    "nvvm.memory.barrier": "fence",
    "nvvm.griddepcontrol": "kernel order",
    "nvgpu.warpgroup.mma.init": "",
    "nvgpu.warpgroup.mma.store": "store",
    "nvgpu.warpgroup.mma": "wgmma",
    "nvvm.wgmma.mma": "wgmma",
    "wgmma.mma": "wgmma",
    "nvvm.wgmma.wait": "wait for wgmma",
    "nvgpu.mma": "mma",
    "nvvm.mma": "mma",
    "mma.": "mma",
    "nvgpu.ldmatrix": "ldmatrix",
    "nvvm.ldmatrix": "ldmatrix",
    "nvvm.stmatrix": "stmatrix",
    "st.async": "remote store",
    "nvvm.shfl": "shuffle",
    "nvvm.redux": "warp reduction",
    **dict.fromkeys(("memref.load", "vector.load", "vector.maskedload", "llvm.load"), "load"),
    **dict.fromkeys(("memref.store", "vector.store", "vector.maskedstore", "llvm.store"), "store"),
    **dict.fromkeys(("memref.atomic", "llvm.atomicrmw", "llvm.cmpxchg"), "atomic"),
    "gpu.printf": "print",
    "cf.assert": "assert",
    "gpu.alloc": "allocate",
    "gpu.dealloc": "free",
    "gpu.memcpy": "copy",
    "gpu.memset": "fill",
}
_COMPUTE = "compute"
_STYLES = {
    "launch": "1",
    "role": "1;35",
    "control": "33",
    "tile": "36",
    "memory": "32",
    "note": "2",
}
_MAP_WIDTH = 24
_SOURCE_COLUMN, _SOURCE_WIDTH = 64, 60


@dataclass
class Node:
    text: str
    line: SourceLine | None = None
    style: str = ""
    children: list[Node] = field(default_factory=list)

    @property
    def descendants(self) -> int:
        return sum(1 + child.descendants for child in self.children)


def _number(operand: ir.Value) -> str:
    """An integer if it is a constant, and otherwise a question mark."""
    op = defining_op(operand)
    while op is not None and op.name == "arith.index_cast":
        op = defining_op(op.operands[0])
    is_known = op is not None and op.name == "arith.constant"
    return str(op.attributes["value"].value) if is_known else "?"


def _extents(numbers: Sequence[object]) -> str:
    return re.sub(r"( x 1)+$", "", " x ".join(map(str, numbers)))


def _type(kind: ir.Type) -> str:
    if not isinstance(kind, ir.MemRefType):
        return str(kind)
    return f"{kind.element_type}[{', '.join(str(n) if n >= 0 else '?' for n in kind.shape)}]"


def _is_bookkeeping(op: ir.Operation) -> bool:
    """Whether it reads or writes a thread's own scalar, such as its place in a pipeline."""
    kinds = [x.type for x in op.operands if isinstance(x.type, ir.MemRefType)]
    owners = [defining_op(x) for x in op.operands if isinstance(x.type, ir.MemRefType)]
    return bool(kinds) and kinds[0].rank == 0 and getattr(owners[0], "name", "") == "memref.alloca"


def _action(op: ir.Operation) -> str:
    name = op.attributes["asm_string"].value if op.name == "llvm.inline_asm" else op.name
    if name.startswith(("arith.", "math.")):
        is_tile = name != "arith.constant" and isinstance(op.results[0].type, ir.VectorType)
        return _COMPUTE * is_tile
    if name == "nvvm.shfl.sync" and str(op.attributes["kind"]).endswith("idx>"):
        return ""  # how a warp learns its id, in every kernel
    found = next((action for start, action in _ACTIONS.items() if name.startswith(start)), "")
    return "" if found in ("load", "store") and _is_bookkeeping(op) else found


def _label(op: ir.Operation) -> str | None:
    location = op.location
    is_tile = location.is_a_name() and location.name_str.startswith(TILE_LABEL)
    return location.name_str.removeprefix(TILE_LABEL) if is_tile else None


def _is_structure(op: ir.Operation) -> bool:
    """A launch, or a loop or branch that the user wrote, unlike one inside a library call."""
    if not op.regions or _label(op):
        return False
    if "nvdsl.role" in op.attributes or "nvdsl.title" in op.attributes:
        return True
    line = source_line(op.location)
    return any(
        inner.name == "gpu.launch" or source_line(inner.location) != line or _label(inner)
        for inner in nested_ops(op)
    )


def _shared_memory(kernel: Kernel) -> Node:
    total = kernel.shared_bytes
    pieces = [(b.offset, b.size, b.name, b.line) for b in kernel.shared]
    pieces.sort(key=lambda piece: piece[0])
    first = min((piece[0] for piece in pieces), default=total)
    pieces[:0] = [(0, first, "smem=", kernel.line)] * bool(first)
    rows = []
    for offset, size, name, line in pieces:
        left = min(offset * _MAP_WIDTH // total, _MAP_WIDTH - 1)
        right = max((offset + size) * _MAP_WIDTH // total, left + 1)
        bar = ("·" * left + "█" * (right - left)).ljust(_MAP_WIDTH, "·")
        rows.append(Node(f"{bar} {offset:>7,} +{size:<7,} {name}", line, "memory"))
    return Node(f"shared memory: {total:,} of {hopper.SHARED_BYTES:,} bytes", None, "memory", rows)


class _Builder:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = iter(kernels)

    def inside(self, region: ir.Region) -> list[Node]:
        ops = [op.operation for block in region.blocks for op in block.operations]
        ops = [op for op in ops if op.regions or _label(op) or _action(op)]
        nodes = []
        for (is_structure, label, line), run in groupby(
            ops, lambda op: (_is_structure(op), _label(op), source_line(op.location))
        ):
            if is_structure:
                nodes += [node for op in run for node in self._structure(op, line)]
            elif label:
                nodes.append(Node(label, line, "tile"))
            elif summary := _summary(list(run)):
                nodes.append(Node(summary, line))
        return nodes

    def _structure(self, op: ir.Operation, line: SourceLine | None) -> Iterator[Node]:
        if op.name == "gpu.launch":
            yield self._launch(op, line)
            return
        first, *others = [self.inside(region) for region in op.regions]
        rest = [node for nodes in others for node in nodes]
        if (role := attribute_of(op, "nvdsl.role")) is not None:
            yield Node(_role(op, role.value), line, "role", first)
        elif op.name == "scf.if" and (first or rest):
            title = attribute_of(op, "nvdsl.title")
            yield Node("if" if title is None else title.value, line, "control", first)
            yield from [Node("else", None, "control", rest)] * bool(rest)
        elif op.name != "scf.if":
            yield Node(_loop(op), line, "control", first + rest)

    def _launch(self, op: ir.Operation, line: SourceLine | None) -> Node:
        kernel, view = next(self._kernels), op.opview
        parts = [
            f"{what} {_extents([_number(getattr(view, f'{what}Size{axis}')) for axis in 'XYZ'])}"
            for what in ("grid", "block")
        ]
        parts += [f"cluster {_extents(kernel.cluster)}"] * (kernel.cluster != (1, 1, 1))
        children = [_shared_memory(kernel)] if kernel.shared_bytes else []
        children += self.inside(op.regions[0])
        return Node(f"launch {kernel.name}: {', '.join(parts)}", line, "launch", children)


def _summary(ops: list[ir.Operation]) -> str:
    counts = Counter(filter(None, (_action(x) for op in ops for x in nested_ops(op))))
    if len(counts) > 1:
        counts.pop(_COMPUTE, None)
    return ", ".join(
        action if count == 1 or action == _COMPUTE else f"{count} x {action}"
        for action, count in counts.items()
    )


def _role(op: ir.Operation, name: str) -> str:
    first, count = op.attributes["nvdsl.warpgroups"]
    who = f"warpgroup {first}" if count == 1 else f"warpgroups {first} to {first + count - 1}"
    registers = [x.attributes["regCount"].value for x in nested_ops(op, "nvvm.setmaxregister")]
    return f"role {name}: {who}" + "".join(f", {count} registers" for count in registers[:1])


def _loop(op: ir.Operation) -> str:
    if (title := attribute_of(op, "nvdsl.title")) is not None:
        return str(title.value)
    if op.name != "scf.for":
        return op.name.rpartition(".")[2]
    bounds = [_number(operand) for operand in list(op.operands)[:3]]
    text = "loop" if "?" in bounds else f"loop of {len(range(*map(int, bounds)))}"
    stages = attribute_of(op, "nvdsl.stages")
    return text if stages is None else f"pipelined {text}, {stages.value} stages"


def _rows(node: Node, own: str, below: str, depth: int | None) -> Iterator[tuple[str, str, Node]]:
    """The branches, the text and the node of each row."""
    hidden = node.descendants if depth == 0 else 0
    yield own, node.text + f" (+{hidden})" * bool(hidden), node
    for child in () if hidden else node.children:
        branch, trunk = ("└── ", "    ") if child is node.children[-1] else ("├── ", "│   ")
        yield from _rows(child, below + branch, below + trunk, depth and depth - 1)


def _source(line: SourceLine | None) -> str:
    if line is None:
        return ""
    text = line.text if len(line.text) <= _SOURCE_WIDTH else line.text[: _SOURCE_WIDTH - 3] + "..."
    return f"{line.brief}  {text}".rstrip()


def render(
    traced: bytes, kernels: Sequence[Kernel], depth: int | None = None, colour: bool | None = None
) -> str:
    """The tree of traced IR, `depth` levels deep. `colour` defaults to whether stdout shows it."""
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise ArgumentError(f"depth is {depth!r}; it must be a whole number, or None for no limit")
    if colour is None:
        colour = sys.stdout.isatty() and settings.allows_colour()
    with fresh_context():
        module = ir.Module.parse(traced)
        function = nested_ops(module, "func.func")[0]
        types = ", ".join(_type(x.type) for x in function.regions[0].blocks[0].arguments)
        children = _Builder(kernels).inside(function.regions[0])
        root = Node(f"{function.attributes['sym_name'].value}({types})", None, "launch", children)

    def painted(text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style and text else text

    rows = list(_rows(root, "", "", depth))
    widths = [len(branches + text) for branches, text, node in rows if node.line]
    column = min(max(widths, default=0), _SOURCE_COLUMN)
    lines = []
    for branches, text, node in rows:
        gap = " " * (2 + max(column - len(branches + text), 0)) if node.line else ""
        note = painted(_source(node.line), "note")
        lines.append(painted(branches, "note") + painted(text, node.style) + gap + note)
    return "\n".join(lines)
