"""Runs a family of kernels with each kind of synchronisation on each source line made wrong.

    python -m sim.sweep [--every N] FAMILY ...    from test/; prints what the checker lets pass

It needs a process of its own, as it shrinks the device to two multiprocessors.
"""

import argparse
import json
import os
import tempfile
from dataclasses import dataclass, replace
from unittest import mock

from mlir import ir

import nvdsl as nv
from nvdsl.emit.context import as_text, fresh_context, nested_ops, source_line
from nvdsl.emit.ops import constant, emit
from nvdsl.sim import Simulator

from .families import FAMILIES
from .mutants import CHANGES, DROP, leave_one_more

_RELAXED, _TRAP = 2, "this mutant's line was reached"


def relax(op):
    for key in {"ordering", "success_ordering", "failure_ordering"} & set(op.attributes):
        op.attributes[key] = ir.IntegerAttr.get(op.attributes[key].type, _RELAXED)


def wait_only_until_read(op):
    op.attributes["read"] = ir.UnitAttr.get()


def leave_one_more_copy(op):
    op.attributes["n"] = ir.IntegerAttr.get(op.attributes["n"].type, op.attributes["n"].value + 1)


def trap(op):
    with ir.InsertionPoint(op):
        emit("cf.assert", constant(0, "i1"), msg=ir.StringAttr.get(_TRAP))


def changes_for(op):
    attributes = op.attributes
    if op.name in ("llvm.load", "llvm.store", "llvm.atomicrmw", "llvm.cmpxchg"):
        keys = {"ordering", "success_ordering"} & set(attributes)
        return {"relax": relax} if any(attributes[key].value > _RELAXED for key in keys) else {}
    if op.name == "nvvm.griddepcontrol":
        return DROP if "wait" in str(attributes["kind"]) else {}
    if op.name == "nvvm.cp.async.bulk.wait_group" and "read" not in attributes:
        return DROP | {"raise": leave_one_more, "read only": wait_only_until_read}
    if op.name == "nvvm.cp.async.wait.group":
        return DROP | {"raise": leave_one_more_copy}
    if op.name in ("nvvm.bar.warp.sync", "nvvm.cp.async.commit.group"):
        return DROP
    if op.name in ("nvvm.memory.barrier", "llvm.fence", "nvvm.cp.async.mbarrier.arrive"):
        return DROP
    return CHANGES.get(op.name, {})


@dataclass(frozen=True)
class Mutant:
    """All ops of one name that one line of one kernel made, changed alike."""

    source: str
    op: str
    line: object
    change: str

    def edit(self, source, how=None):
        if source != self.source:
            return source
        with fresh_context():
            module = ir.Module.parse(source)
            for op in nested_ops(module, self.op):
                if source_line(op.location) == self.line and self.change in changes_for(op):
                    (how or changes_for(op)[self.change])(op)
            return as_text(module)

    def __str__(self):
        return f"{self.change} {self.op} at {self.line.brief}: {self.line.text}"


def mutants_of(source):
    with fresh_context():
        module = ir.Module.parse(source)
        found = [
            Mutant(source, op.name, source_line(op.location), change)
            for op in nested_ops(module)
            for change in changes_for(op)
        ]
    return list(dict.fromkeys(found))


def run(call, edit):
    """The call's results as bytes, or the checker's report."""
    launch = Simulator.launch

    def launch_edited(simulator, step):
        kernel = replace(step.kernel, source=edit(step.kernel.source))
        launch(simulator, replace(step, kernel=kernel))

    with mock.patch.object(Simulator, "launch", launch_edited):
        try:
            results = call()
        except nv.Error as error:
            assert "does not know" not in str(error), error
            return error
    return [x.tobytes() for x in (results if isinstance(results, tuple) else [results])]


def sweep(call, every=1):
    sources = []
    right = run(call, lambda source: sources.append(source) or source)
    assert not isinstance(right, nv.Error), right
    verdicts = {"caught": [], "not reached": [], "harmless": [], "wrong": []}
    mutants = [mutant for source in dict.fromkeys(sources) for mutant in mutants_of(source)]
    for mutant in mutants[::every]:
        outcome = run(call, mutant.edit)
        if isinstance(outcome, nv.Error):
            verdict = "caught"
        elif outcome != right:
            verdict = "wrong"
        else:
            reached = _TRAP in str(run(call, lambda source: mutant.edit(source, trap)))
            verdict = "harmless" if reached else "not reached"
        verdicts[verdict].append(str(mutant))
    return verdicts


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    options = parser.parse_args()
    nv.multiprocessors = lambda *_, cluster=1: max(2, cluster)
    with tempfile.TemporaryDirectory() as cache:  # a stored trace has the device's size built in
        os.environ |= {"NVDSL_DEVICE": "sim", "NVDSL_CACHE_DIR": cache}
        for name in options.families:
            print(json.dumps({"family": name, **sweep(FAMILIES[name], options.every)}), flush=True)


if __name__ == "__main__":
    main()
