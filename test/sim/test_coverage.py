"""Whatever nvdsl can put in a kernel, the simulator can run."""

import re
from pathlib import Path

import nvdsl
from nvdsl.sim.machine.decode import HANDLERS

PACKAGE = Path(nvdsl.__file__).parent
OP_NAME = re.compile(r'"((?:arith|cf|gpu|llvm|math|memref|nvvm|scf|ub|vector)\.[\w.]*\w)"')
# These come after the point where the simulator starts, or do not emit at all.
LATER = ("sim", "runtime", "tools", "compiler/assembly.py", "compiler/codegen.py")
READERS = (
    "compiler/tree.py",
    "compiler/usage.py",
    "tile/analysis/dependence.py",
    "hw/accesses.py",
    "hw/fences.py",
    "compose/elements.py",
)
HOST = {"gpu.alloc", "gpu.launch", "gpu.launch_func", "gpu.memset", "llvm.emit_c_interface"}
STRUCTURE = {"gpu.module", "gpu.func", "gpu.terminator", "scf.condition", "scf.yield"}
STRUCTURE |= {"scf.execute_region", "gpu.yield"}  # the tile layer dissolves these after tracing


def test_every_op_that_the_source_names_has_a_handler():
    named = {
        name
        for path in PACKAGE.rglob("*.py")
        if not path.relative_to(PACKAGE).as_posix().startswith(LATER + READERS)
        for name in OP_NAME.findall(path.read_text())
    }
    assert len(named) > 60
    # A pass may match a family of ops by the start of their names.
    starts = {name: name if name.endswith("_") else f"{name}." for name in named}
    families = {name for name in named if any(op.startswith(starts[name]) for op in HANDLERS)}
    assert named - HOST - STRUCTURE - families - HANDLERS.keys() == set()
