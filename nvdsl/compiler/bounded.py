"""Bounded waits: a hang on the GPU becomes a record, and the kernel runs to its end.

A thread that gives up does not exit, as others may wait for it at a named barrier. It skips
every later wait, arrive and copy instead. `runtime/cuda/waits.py` reads the record.
"""

from __future__ import annotations

from mlir import ir

from nvdsl.core.errors import SourceLine
from nvdsl.core.ptx import Asm, try_wait
from nvdsl.emit import nvvm
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import combine, constant, emit, only_if, value

_PATIENCE_NS = 2_000_000_000
_PATIENCE_AFTER_ABORT_NS = 20_000_000
_SIGNALS = ("nvvm.mbarrier.arrive", "nvvm.cp.async.bulk.tensor", "nvvm.cp.async.mbarrier")


def _bounded_wait(*, cluster: bool) -> Asm:
    """Its operands: gave up (out and in), barrier, parity, record, wait, barrier offset, thread.

    Six words of the header hold a bit for each wait and warpgroup, so that one role cannot fill
    the record.
    """
    text = f"""{{
    .reg .pred p, first; .reg .b32 flag, bit, word, slot; .reg .b64 start, waited, limit, at;
    setp.ne.u32 p, $0, 0; @p bra done;
    mov.u64 start, %globaltimer;
again:
    {try_wait(cluster=cluster)} p, [$2], $3; @p bra done;
    ld.volatile.u32 flag, [$4+4]; setp.eq.u32 first, flag, 0;
    selp.b64 limit, {_PATIENCE_NS}, {_PATIENCE_AFTER_ABORT_NS}, first;
    mov.u64 waited, %globaltimer; sub.s64 waited, waited, start;
    setp.lt.s64 p, waited, limit; @p bra again;
    mov.b32 $0, 1; st.volatile.u32 [$4+4], $0;
    shr.u32 bit, $7, 7; mad.lo.u32 bit, $5, 8, bit; rem.u32 bit, bit, 192;
    shr.u32 word, bit, 5; mad.wide.u32 at, word, 4, $4; and.b32 bit, bit, 31; shl.b32 bit, 1, bit;
    atom.or.b32 word, [at+8], bit; and.b32 word, word, bit; setp.ne.u32 p, word, 0; @p bra done;
    atom.add.u32 slot, [$4], 1; setp.ge.u32 p, slot, 64; @p bra done;
    mad.wide.u32 at, slot, 32, $4;
    st.u32 [at+32], $5; st.u32 [at+36], $6; st.u32 [at+40], $3; st.u32 [at+44], $7;
    mov.u32 word, %ctaid.x; st.u32 [at+48], word; mov.u32 word, %ctaid.y; st.u32 [at+52], word;
    mov.u32 word, %ctaid.z; st.u32 [at+56], word; selp.b32 word, 1, 0, first; st.u32 [at+60], word;
done:
}}"""
    return Asm(text, "=r,0,r,r,l,r,r,r,~{memory}")


def bound_waits(function: ir.Operation, *, clustered: bool) -> tuple[SourceLine | None, ...]:
    """Rewrite the kernel, which then takes the record last. Return the line of each wait."""
    waits = nested_ops(function, "nvvm.mbarrier.try_wait.parity")
    if not waits:
        return ()
    lines = tuple(source_line(op.location) for op in waits)
    body = function.regions[0].blocks[0]
    record = body.add_argument(ir.Type.parse("!llvm.ptr"), function.location)
    signature = ir.FunctionType.get([argument.type for argument in body.arguments], [])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    with ir.InsertionPoint.at_block_begin(body), function.location:
        gave_up = value("memref.alloca", "memref<i32>", [], [], segmented=True)
        emit("memref.store", constant(0), gave_up)

    for op in nested_ops(function):
        if op.name.startswith(_SIGNALS) and not len(op.results):
            with ir.InsertionPoint(op), op.location:
                flag = value("memref.load", "i32", gave_up)
                with only_if(value("arith.cmpi", "i1", flag, constant(0), predicate="0 : i64")):
                    op.clone()
            op.erase()

    for number, op in enumerate(waits):
        with ir.InsertionPoint(op), op.location:
            barrier = value("llvm.ptrtoint", "i32", op.operands[0])
            place = constant(number), combine("arith.subi", barrier, nvvm.shared_base())
            before = value("memref.load", "i32", gave_up)
            operands = before, barrier, op.operands[1], record, *place, nvvm.thread_in_block(False)
            wait = _bounded_wait(cluster=nvvm.SCOPE in op.attributes)
            emit("memref.store", nvvm.inline_asm(wait, "i32", *operands), gave_up)
        op.erase()

    if clustered:
        # A block that gave up must outlive the peers that still signal it.
        with ir.InsertionPoint.at_block_terminator(body), function.location:
            emit("nvvm.cluster.arrive")
            emit("nvvm.cluster.wait")
    return lines
