"""LLVM ends the process on an op that it cannot select, so unfamiliar ones go to a child."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from mlir import ir

from nvdsl.core import simulations
from nvdsl.core.errors import PACKAGE_DIR, CompileError, Error, SourceLine
from nvdsl.emit.context import nested_ops
from nvdsl.emit.nvvm import FROM_TABLE

# Families of ops that the wrappers emit, and that Hopper has in every form that verifies.
_FAMILIAR = (
    *("arith.", "builtin.", "cf.", "gpu.", "math.", "memref.", "scf.", "ub.", "vector."),
    *("llvm.load", "llvm.store", "llvm.inttoptr", "llvm.ptrtoint", "llvm.addrspacecast"),
    *("llvm.getelementptr", "llvm.bitcast", "llvm.atomicrmw", "llvm.cmpxchg", "llvm.mlir."),
    *("llvm.extractvalue", "llvm.insertvalue", "llvm.fence"),
    *("nvvm.bar", "nvvm.cluster.", "nvvm.cp.async.", "nvvm.elect", "nvvm.fence.", "nvvm.mapa"),
    *("nvvm.griddepcontrol", "nvvm.ldmatrix", "nvvm.mbarrier.", "nvvm.memory.barrier"),
    *("nvvm.prefetch", "nvvm.read.", "nvvm.setmaxregister", "nvvm.shfl", "nvvm.stmatrix"),
    *("nvvm.vote", "nvvm.wgmma."),
)
_CHILD = "from nvdsl.compiler.isolation import serve; serve()"

T = TypeVar("T")


def first_unfamiliar(module: ir.Module) -> ir.Operation | None:
    strangers = (op for op in nested_ops(module) if not op.name.startswith(_FAMILIAR))
    checked = FROM_TABLE, simulations.ATTRIBUTE
    return next((op for op in strangers if not any(x in op.attributes for x in checked)), None)


def in_child(suspect: str, line: SourceLine | None, function: Callable[..., T], *args: object) -> T:
    """`function(*args)` in another process. If that dies, the op `suspect` is blamed."""
    paths = [os.path.dirname(PACKAGE_DIR.rstrip(os.sep)), *sys.path]
    child = subprocess.run(
        [sys.executable, "-c", _CHILD],
        input=pickle.dumps((function, args)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise CompileError(f"LLVM cannot compile {suspect} for Hopper: {said}", line)
    result, failure = pickle.loads(child.stdout)
    if failure is not None:
        raise CompileError(*failure)
    return result


def serve() -> None:
    function, args = pickle.load(sys.stdin.buffer)
    outcome: tuple[Any, Any]
    try:
        outcome = function(*args), None
    except Error as error:
        outcome = None, (error.message, error.line)
    pickle.dump(outcome, sys.stdout.buffer)
