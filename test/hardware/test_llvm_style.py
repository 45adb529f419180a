"""GEMMs written as LLVM's examples are: raw loops, manual offsets and run-time phases."""

import re

import numpy as np
import pytest
from mlir import ir
from mlir.dialects import arith, gpu, memref, nvgpu, nvvm, scf
from mlir.extras import types as T

from nvdsl import CompileError
from nvdsl.compat import (
    NVDSL,
    TMA,
    WARP_GROUP_SIZE,
    Mbarriers,
    Warpgroup,
    WGMMAMatrix,
    WGMMAType,
    const,
    get_dynamic_shared_memory,
    get_type_size,
)

from .helpers import product, small_integers

SWIZZLE = nvgpu.TensorMapSwizzleKind.SWIZZLE_128B
DEPTH = 64


class Staged:
    """Stages of one tile of A and one of B, placed by hand."""

    def __init__(self, a, b, rows, columns):
        self.a_tma = TMA([rows, DEPTH], a.type, swizzle=SWIZZLE)
        self.b_tma = TMA([DEPTH, 64], b.type, swizzle=SWIZZLE)
        self.a_tma.create_descriptor(a)
        self.b_tma.create_descriptor(b)
        self.rows, self.columns = rows, columns
        self.a_bytes = get_type_size(self.a_tma.tma_memref)
        self.panel_bytes = get_type_size(self.b_tma.tma_memref)
        self.bytes = self.a_bytes + columns // 64 * self.panel_bytes

    def view(self, shape, slot, offset):
        return get_dynamic_shared_memory(shape, T.f16(), slot * self.bytes + offset)

    def load(self, barrier, slot, step, predicate):
        top = gpu.block_id(gpu.Dimension.x) * self.rows
        barrier.arrive(self.bytes, predicate=predicate)
        self.a_tma.load(
            self.view((self.rows, DEPTH), slot, 0), barrier, [step * DEPTH, top], predicate
        )
        for panel in range(self.columns // 64):
            buffer = self.view((DEPTH, 64), slot, self.a_bytes + panel * self.panel_bytes)
            self.b_tma.load(buffer, barrier, [64 * panel, step * DEPTH], predicate)

    def multiply(self, steps, before, after, result):
        A = WGMMAMatrix(WGMMAType.Descriptor, [self.rows, DEPTH], desc=self.a_tma)
        B = WGMMAMatrix(WGMMAType.Descriptor, [DEPTH, self.columns], desc=self.b_tma)
        D = WGMMAMatrix(WGMMAType.Accumulator, shape=[self.rows, self.columns], ty=T.f32())
        loop = scf.ForOp(const(0), const(steps), const(1), [D.acc_op, const(False, T.bool())])
        with ir.InsertionPoint(loop.body):
            step, (accumulator, phase) = loop.induction_variable, loop.inner_iter_args
            slot, next_phase = before(step, phase)
            A.update_smem(self.view((self.rows, DEPTH), slot, 0))
            B.update_smem(self.view((DEPTH, self.columns), slot, self.a_bytes))
            D.update_accumulator(accumulator)
            D += A @ B
            after(step)
            scf.yield_([D.acc_op, next_phase])
        nvvm.WgmmaWaitGroupSyncOp(0)
        D.update_accumulator(loop.results[0])
        top = gpu.block_id(gpu.Dimension.x) * self.rows
        D.store_accumulator(memref.subview(result, [top, 0], [self.rows, self.columns], [1, 1]))


def waiting_on(barriers, stages):
    def before(step, phase):
        slot = step % stages
        barriers[slot].try_wait(phase)
        return slot, arith.select(slot == stages - 1, phase ^ const(True, T.bool()), phase)

    return before


@NVDSL.mlir_func
def multistage(a, b, c, *, rows, stages=3):
    staged, steps = Staged(a, b, rows, c.type.shape[1]), a.type.shape[1] // DEPTH

    @NVDSL.mlir_gpu_launch((c.type.shape[0] // rows, 1, 1), (128, 1, 1), stages * staged.bytes)
    def kernel():
        first = gpu.thread_id(gpu.Dimension.x) == 0
        full = Mbarriers(number_of_barriers=stages)
        with ir.InsertionPoint(scf.IfOp(first).then_block):
            for i in scf.for_(0, stages, 1):
                full[i].init(1)
                scf.yield_([])
            scf.yield_([])
        for step in scf.for_(0, stages - 1, 1):
            staged.load(full[step], step, step, first)
            scf.yield_([])

        def refill(step):
            ahead = step + (stages - 1)
            staged.load(full[ahead % stages], ahead % stages, ahead, first & (ahead < steps))

        staged.multiply(steps, waiting_on(full, stages), refill, c)

    kernel()


@NVDSL.mlir_func
def two_roles(a, b, c, *, rows, stages=2):
    staged, steps = Staged(a, b, rows, c.type.shape[1]), a.type.shape[1] // DEPTH
    block = (2 * WARP_GROUP_SIZE, 1, 1)

    @NVDSL.mlir_gpu_launch((c.type.shape[0] // rows, 1, 1), block, stages * staged.bytes)
    def kernel():
        producer = Warpgroup(primary_thread=0, register_size=40)
        consumer = Warpgroup(primary_thread=128, register_size=232)
        full, empty = Mbarriers(stages), Mbarriers(stages)
        for i in range(stages):
            full[i].init(1, predicate=gpu.thread_id(gpu.Dimension.x) == 0)
            empty[i].init(1, predicate=gpu.thread_id(gpu.Dimension.x) == 0)

        with producer:
            with ir.InsertionPoint(scf.IfOp(producer.is_wg_primary).then_block):
                for step in scf.for_(0, steps, 1):
                    empty[step % stages].try_wait(step / stages % 2 == 0)
                    staged.load(full[step % stages], step % stages, step, None)
                    scf.yield_([])
                scf.yield_([])

        def release(step):
            empty[(step - 1) % stages].arrive(predicate=consumer.is_wg_primary & (step > 0))

        with consumer:
            staged.multiply(steps, waiting_on(full, stages), release, c)
            gpu.barrier()

    kernel()


# Stock MLIR gets 128x64 and 128x256 wrong. The latter needs more registers than a thread has.
@pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("gemm", [multistage, two_roles])
@pytest.mark.parametrize("rows, columns", [(64, 128), (128, 64), (128, 256)])
def test_the_product_is_exact(device, gemm, rows, columns):
    a = small_integers((2 * rows, 5 * DEPTH), np.float16, 1)
    b = small_integers((5 * DEPTH, columns), np.float16, 2)
    c = np.zeros((2 * rows, columns), np.float32)
    gemm(a, b, c, rows=rows)
    np.testing.assert_array_equal(c, product(a, b))


def test_setmaxnreg_takes_effect():
    a, b, c = np.zeros((64, 256), "f2"), np.zeros((256, 128), "f2"), np.zeros((64, 128), "f4")
    compiled = two_roles.compile(a, b, c, rows=64)
    assert "C75" not in compiled.log
    assert compiled.registers == 232
    assert compiled.sass.count("USETMAXREG") == 2


def test_the_ir_has_no_more_than_llvms_wrappers_emit():
    a, b, c = np.zeros((64, 256), "f2"), np.zeros((256, 128), "f2"), np.zeros((64, 128), "f4")
    compiled = two_roles.compile(a, b, c, rows=64)
    size = re.search(r"dynamic_shared_memory_size (%\w+) \{", compiled.mlir)[1]
    assert re.search(
        rf"{size} = .*\n(.* = arith.constant \d+ : index\n){{6}} *gpu.launch", compiled.mlir
    )
    assert re.search(r"arith.divui %thread_id_x, %c128\w* : index", compiled.mlir)
    assert re.search(r"setmaxregister +increase 232", compiled.mlir)
    assert "nvvm.shfl" not in compiled.mlir
    assert compiled.kernels[0].name == "kernel"


def printing(text):
    @NVDSL.mlir_func
    def show(base, bytes_, reals):
        @NVDSL.mlir_gpu_launch(grid=(1, 1, 1), block=(1, 1, 1))
        def kernel():
            thread = gpu.thread_id(gpu.Dimension.x)
            gpu.printf(text, thread + 65, base - 107, bytes_[0], bytes_[0], reals[0], base)

        kernel()

    show(100, np.array([-3], np.int8), np.array([1.5], np.float16))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%llu %lld %lld %llx %.1f %llu", "65 -7 -3 fd 1.5 100"),
        ("%c %d %hhd %u %lg 100%% %04i", "A -7 -3 253 1.5 100% 0100"),
    ],
)
def test_printf_reads_each_value_at_its_own_width(device, capfd, text, expected):
    printing(text + "\n")
    assert capfd.readouterr().out == expected + "\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%f", "%f cannot print index"),
        ("%d %d %d %d %d", "%d cannot print f16"),
        ("%s", "%s cannot"),
        ("%d %d %d %d %f %d %d", "needs more values than its 6"),
    ],
)
def test_a_format_that_does_not_suit_its_values_is_refused(text, message):
    with pytest.raises(CompileError, match=f"(?s){message}.*test_llvm_style.py"):
        printing(text)
