"""Hand-written IR, so that the simulator is tested apart from the language."""

import numpy as np
import pytest

from nvdsl.core import dtypes, errors, ptx
from nvdsl.core.program import SharedBuffer

from .raw import launch


def test_lanes_leave_nested_loops_and_branches_at_different_times():
    body = """
        %start = arith.addi %t, %i1 : i32
        %n, %steps = scf.while (%a = %start, %s = %i0) : (i32, i32) -> (i32, i32) {
          %more = arith.cmpi ne, %a, %i1 : i32
          scf.condition(%more) %a, %s : i32, i32
        } do { ^bb0(%a: i32, %s: i32):
          %odd = arith.trunci %a : i32 to i1
          %next = scf.if %odd -> i32 {
            %sum = scf.for %j = %i0 to %a step %i1 iter_args(%x = %i1) -> i32 : i32 {
              %y = arith.addi %x, %i3 : i32
              scf.yield %y : i32
            }
            scf.yield %sum : i32
          } else {
            %half = arith.divsi %a, %i2 : i32
            scf.yield %half : i32
          }
          %s1 = arith.addi %s, %i1 : i32
          scf.yield %next, %s1 : i32, i32
        }
        memref.store %steps, %out[%tid] : memref<12xi32>"""
    out = launch(body, block=12, out=np.zeros(12, np.int32))["out"]
    assert out.tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19, 6, 14, 9]


def test_lanes_that_parted_for_a_wait_meet_again_for_a_shuffle():
    body = """
        %low = arith.cmpi slt, %t, %i16 : i32
        scf.if %low {
          scf.while : () -> () {
            %seen = memref.atomic_rmw addi %i0, %flag[%c0] : (i32, memref<1xi32>) -> i32
            %not_yet = arith.cmpi eq, %seen, %i0 : i32
            scf.condition(%not_yet)
          } do { scf.yield }
        }
        %old = memref.atomic_rmw addi %i1, %flag[%c0] : (i32, memref<1xi32>) -> i32
        %v, %ok = gpu.shuffle xor %t, %i16, %i32 : i32
        memref.store %v, %out[%tid] : memref<32xi32>"""
    out = launch(body, block=32, flag=np.zeros(1, np.int32), out=np.zeros(32, np.int32))["out"]
    assert (out == np.arange(32) ^ 16).all()


LAST_BLOCK_FIRST = """
    %b = gpu.block_id x
    %turn = arith.subi %c3, %b : index
    %mine = arith.index_cast %turn : index to i32
    scf.if %first {
      scf.while : () -> () {
        %seen = memref.atomic_rmw addi %i0, %flag[%c0] : (i32, memref<1xi32>) -> i32
        %not_yet = arith.cmpi ne, %seen, %mine : i32
        scf.condition(%not_yet)
      } do { scf.yield }
      nvvm.memory.barrier <gpu>
      %old = memref.load %out[%c0] : memref<1xi32>
      %shifted = arith.muli %old, %i10 : i32
      %new = arith.addi %shifted, %mine : i32
      memref.store %new, %out[%c0] : memref<1xi32>
      nvvm.memory.barrier <gpu>
      %x = memref.atomic_rmw addi %i1, %flag[%c0] : (i32, memref<1xi32>) -> i32
    }"""


def test_blocks_take_turns_through_an_atomic_flag():
    zero = np.zeros(1, np.int32)
    assert launch(LAST_BLOCK_FIRST, block=32, grid=4, flag=zero, out=zero)["out"] == 123


def test_an_endless_spin_is_reported():
    zero = np.zeros(1, np.int32)
    with pytest.raises(errors.DeadlockError, match="in a loop that has turned"):
        launch(LAST_BLOCK_FIRST, block=32, grid=1, flag=zero, out=zero)


def one_tile(multiply, descriptor_a, descriptor_b):
    """Load `a` and `b` by TMA, multiply them, and store each thread's four registers."""
    return f"""
        %pa_ = arith.constant 1024 : i32
        %pb_ = arith.constant 9216 : i32
        %bar_ = arith.constant 10240 : i32
        %pa = llvm.inttoptr %pa_ : i32 to !llvm.ptr<7>
        %pb = llvm.inttoptr %pb_ : i32 to !llvm.ptr<7>
        %bar = llvm.inttoptr %bar_ : i32 to !llvm.ptr<3>
        nvvm.mbarrier.init %bar, %i1, predicate = %first : !llvm.ptr<3>, i32, i1
        gpu.barrier
        scf.if %first {{
          %bytes = arith.constant 2304 : i32
          nvvm.mbarrier.arrive.expect_tx %bar, %bytes : !llvm.ptr<3>, i32
          nvvm.cp.async.bulk.tensor.shared.cluster.global %pa, %a, %bar, box[%i0, %i0]
            : !llvm.ptr<7>, !llvm.ptr
          nvvm.cp.async.bulk.tensor.shared.cluster.global %pb, %b, %bar, box[%i0, %i0]
            : !llvm.ptr<7>, !llvm.ptr
        }}
        nvvm.mbarrier.try_wait.parity %bar, %i0, %i1 : !llvm.ptr<3>, i32, i32
        %da = arith.constant {descriptor_a} : i64
        %db = arith.constant {descriptor_b} : i64
        nvvm.wgmma.fence.aligned
        {multiply}
        vector.store %v, %out[%tid, %c0] : memref<128x4xf32>, vector<4xf32>"""


WAIT = "nvvm.wgmma.commit.group.sync.aligned\nnvvm.wgmma.wait.group.sync.aligned 0\n"
ASM = ptx.wgmma(
    8, dtypes.f16, dtypes.f16, a_in_registers=False, transpose_a=False, transpose_b=False
)
INLINE = f"""
    %d = ub.poison : vector<4xf32>
    %no = arith.constant false
    %v = llvm.inline_asm has_side_effects "{ASM.text}", "{ASM.constraints}" %d, %da, %db, %no
      : (vector<4xf32>, i64, i64, i1) -> vector<4xf32>
    {WAIT}"""
STRUCT = "!llvm.struct<(f32, f32, f32, f32)>"
RAW = (
    f"""%d = llvm.mlir.poison : {STRUCT}
    %s = nvvm.wgmma.mma_async %da, %db, %d, #nvvm.shape<m = 64, n = 8, k = 16>,
      D [<f32>, <zero>], A [<f16>, <one>, <row>], B [<f16>, <one>, <col>] : {STRUCT} -> {STRUCT}
    {WAIT}"""
    + "".join(f"%e{i} = llvm.extractvalue %s[{i}] : {STRUCT}\n" for i in range(4))
    + "%v = vector.from_elements %e0, %e1, %e2, %e3 : vector<4xf32>"
)


def multiply_tile(multiply, edit=lambda text: text):
    a, b = (np.random.default_rng(n).integers(-4, 5, (n, 16)).astype(np.float16) for n in (64, 8))
    swizzle_32 = 16 << 32 | -1 << 62
    shared = SharedBuffer("tiles", 0, 9216, "data"), SharedBuffer("full", 9216, 8, "mbarriers")
    body = edit(one_tile(multiply, swizzle_32 | 1024 >> 4, swizzle_32 | 9216 >> 4))
    boxes = {"a": ((64, 16), 32), "b": ((8, 16), 32)}
    out = np.zeros((128, 4), np.float32)
    return a @ b.T, launch(body, block=128, shared=shared, boxes=boxes, a=a, b=b, out=out)["out"]


@pytest.mark.parametrize("multiply", [INLINE, RAW], ids=["inline", "raw"])
def test_a_wgmma_leaves_the_fragment_of_the_ptx_manual(multiply):
    product, registers = multiply_tile(multiply)
    for thread, register in np.ndindex(128, 4):
        row = thread // 32 * 16 + thread % 32 // 4 + register // 2 * 8
        assert registers[thread, register] == product[row, thread % 4 * 2 + register % 2]


@pytest.mark.parametrize("multiply", [INLINE, RAW], ids=["inline", "raw"])
@pytest.mark.parametrize(
    ("old", "new", "error", "words"),
    [
        ("2304", "2432", errors.DeadlockError, "expects 2,432 bytes, 2,304 were sent"),
        ("aligned 0", "aligned 1", errors.RaceError, "race on an accumulator"),
        ("gpu.barrier", "", errors.RaceError, r"race on full\[0\]"),
        ("%bar, %i0, %i1", "%bar, %i1, %i1", errors.DeadlockError, "parity 1"),
        ("nvvm.wgmma.fence.aligned", "", errors.KernelError, "needs a wgmma.fence"),
        ("gpu.barrier", "nvvm.breakpoint", errors.KernelError, "does not know nvvm.breakpoint"),
    ],
)
def test_a_broken_tile_is_reported(multiply, old, new, error, words):
    with pytest.raises(error, match=words):
        multiply_tile(multiply, lambda text: text.replace(old, new))
