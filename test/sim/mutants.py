"""Drops or alters, one at a time, each synchronisation op of a kernel's lowered IR."""

from collections import Counter

from mlir import ir

from nvdsl.emit.context import as_text, fresh_context, nested_ops, source_line
from nvdsl.emit.ops import combine


def drop(op):
    op.erase()


def change_operand(position, name, amount):
    def change(op):
        with ir.InsertionPoint(op):
            op.operands[position] = combine(name, op.operands[position], amount)

    return change


def leave_one_more(op):
    group = op.attributes["group"]
    op.attributes["group"] = ir.IntegerAttr.get(group.type, group.value + 1)


def by(position, amount):
    return {
        "raise": change_operand(position, "arith.addi", amount),
        "lower": change_operand(position, "arith.subi", amount),
    }


DROP = {"drop": drop}
CHANGES = {
    "nvvm.mbarrier.init": DROP | by(1, 1),
    "nvvm.mbarrier.arrive": DROP,
    "nvvm.mbarrier.arrive.expect_tx": DROP | by(1, 16),
    "nvvm.mbarrier.try_wait.parity": DROP | {"flip": change_operand(1, "arith.xori", 1)},
    "nvvm.fence.proxy": DROP,
    "nvvm.fence.mbarrier.init": DROP,
    "nvvm.cluster.arrive": DROP,
    "nvvm.cluster.arrive.relaxed": DROP,
    "nvvm.cluster.wait": DROP,
    "gpu.barrier": DROP,
    "nvvm.barrier": DROP | by(1, 32),
    "nvvm.barrier.arrive": DROP | by(1, 32),
    "nvvm.wgmma.fence.aligned": DROP,
    "nvvm.wgmma.commit.group.sync.aligned": DROP,
    "nvvm.wgmma.wait.group.sync.aligned": DROP | {"raise": leave_one_more},
    "nvvm.cp.async.bulk.commit.group": DROP,
    "nvvm.cp.async.bulk.wait_group": DROP | {"raise": leave_one_more},
}


def mutations(source):
    """Each as its op's name, which op of that name it is, the change, and its line's text."""
    with fresh_context():
        module, seen, found = ir.Module.parse(source), Counter(), []
        for op in nested_ops(module, *CHANGES):
            line = source_line(op.location)
            found += [(op.name, seen[op.name], change, line.text) for change in CHANGES[op.name]]
            seen[op.name] += 1
        return found


def mutated(source, name, number, change):
    with fresh_context():
        module = ir.Module.parse(source)
        CHANGES[name][change](nested_ops(module, name)[number])
        return as_text(module)
