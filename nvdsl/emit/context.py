"""MLIR contexts, the lock that guards them, and walks over their IR."""

from __future__ import annotations

import gc
import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.passmanager import PassManager

from nvdsl.core.errors import CompileError, SourceLine

# The bindings keep location settings and value casters for the whole process.
_LOCK = threading.RLock()
_OWN_DIALECTS = "arith cf func gpu llvm math memref nvgpu nvvm scf ub vector".split()
SIMULATED = "nvdsl.simulated"  # marks an assertion that only the simulator makes
TILE_LABEL = "tile: "  # starts the name of a location that the ops of one tile operation share
_FILE_AND_LINE = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')


@contextmanager
def without_collection() -> Iterator[None]:
    """With torch imported, one garbage collection outlasts a whole trace."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def fresh_context(*, every_dialect: bool = False) -> Iterator[ir.Context]:
    """Enter a new MLIR context, in which ops default to the unknown location.

    The parser and the passes load the dialects that they need, but builders do not.
    """
    dialects = None if every_dialect else _OWN_DIALECTS
    with _LOCK, without_collection(), ir.Context(dialects) as context, ir.Location.unknown():
        context.enable_multithreading(False)
        yield context


def source_line(location: ir.Location | str) -> SourceLine | None:
    """The first file and line in an MLIR location, or in a diagnostic that quotes one."""
    match = _FILE_AND_LINE.search(str(location))
    if match is None:
        return None
    file = match[1]
    if "\\" in file:
        file = os.fsdecode(ir.StringAttr(ir.Attribute.parse(f'"{file}"', ir.Context())).value_bytes)
    return SourceLine(file, int(match[2]))


def nested_ops(root: ir.Operation, *names: str) -> list[ir.Operation]:
    """`root` and the operations inside it, in program order; only those in `names` if given."""
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if not names or operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def symbols(root: ir.Operation, name: str) -> list[ir.Operation]:
    """As `nested_ops`, but only what lies directly in modules, which saves a long walk."""
    found = []
    for op in (each.operation for each in root.operation.regions[0].blocks[0].operations):
        if op.name == name:
            found.append(op)
        elif op.name == "gpu.module":
            found += symbols(op, name)
    return found


def attribute_of(op: ir.Operation, name: str) -> ir.Attribute:
    return op.attributes[name] if name in op.attributes else None


def defined_values(op: ir.Operation) -> Iterator[ir.Value]:
    """An op's results, and the arguments of its blocks."""
    yield from op.results
    for region in op.regions:
        for block in region.blocks:
            yield from block.arguments


def as_text(root: ir.Operation) -> str:
    """IR with its source locations. Some custom forms, like `nvvm.barrier`'s, do not parse back."""
    options = {"enable_debug_info": True, "print_generic_op_form": True, "assume_verified": True}
    return str(root.operation.get_asm(**options))


def as_bytecode(root: ir.Operation) -> bytes:
    """The same as `as_text`, and several times faster to write and to parse."""
    file = io.BytesIO()
    root.operation.write_bytecode(file)
    return file.getvalue()


def readable(module: str | bytes) -> str:
    """IR in its custom form, without locations."""
    with fresh_context():
        return str(ir.Module.parse(module))


def run_passes(root: ir.Operation, *passes: str) -> None:
    try:
        PassManager.parse(f"{root.operation.name}({','.join(passes)})").run(root.operation)
    except ir.MLIRError as error:
        raise CompileError(*diagnosis(error)) from None


def diagnosis(error: ir.MLIRError) -> tuple[str, SourceLine | None]:
    """The message and the user's line of an `MLIRError`'s first diagnostic."""
    if not error.error_diagnostics:
        return str(error), None
    first = error.error_diagnostics[0]
    return first.message, source_line(first.location)
