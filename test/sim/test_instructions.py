"""Ops that users may write raw, each against what its manual says."""

import numpy as np
import pytest

from nvdsl import DeadlockError, KernelError, MemoryAccessError, RaceError
from nvdsl.core.program import SharedBuffer

from .raw import launch

LANES = np.arange(32, dtype=np.int32)
BUFFER = (SharedBuffer("buffer", 0, 1024, "data"), SharedBuffer("bar", 1024, 8, "mbarriers"))
SHARED = """
    %start = arith.constant 1024 : i32
    %all = arith.constant -1 : i32
    %base = llvm.inttoptr %start : i32 to !llvm.ptr<3>
    %bar = llvm.getelementptr %base[1024] : (!llvm.ptr<3>) -> !llvm.ptr<3>, i8
    %mine = llvm.getelementptr %base[%t] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i32
"""


def pointer(name):
    return f"""
        %{name}_index = memref.extract_aligned_pointer_as_index %{name}
          : memref<32xi32> -> index
        %{name}_int = arith.index_cast %{name}_index : index to i64
        %{name}_base = llvm.inttoptr %{name}_int : i64 to !llvm.ptr<1>
        %{name}_mine = llvm.getelementptr %{name}_base[%t]
          : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i32
    """


def each_lane(body, **options):
    """What `%v` is in each lane of a warp. `%x` holds 100 plus the lane."""
    body = f"{SHARED} {pointer('x')} {body}\n memref.store %v, %out[%tid] : memref<32xi32>"
    return launch(body, block=32, shared=BUFFER, x=100 + LANES, out=0 * LANES, **options)["out"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("%v = nvvm.shfl.sync up %all, %t, %i3, %i0 : i32 -> i32", LANES - 3 * (LANES >= 3)),
        ("%v = nvvm.shfl.sync down %all, %t, %i3, %i31 : i32 -> i32", LANES + 3 * (LANES < 29)),
        (
            """%by8 = arith.constant 0x181f : i32
            %v = nvvm.shfl.sync idx %all, %t, %i2, %by8 : i32 -> i32""",
            LANES // 8 * 8 + 2,
        ),
        (
            """%p = arith.cmpi slt, %t, %i5 : i32
            %v = nvvm.vote.sync ballot %all, %p -> i32""",
            0b11111,
        ),
        (
            """%p = arith.cmpi slt, %t, %i5 : i32
            %q = nvvm.vote.sync all %all, %p -> i1
            %v = arith.extui %q : i1 to i32""",
            0,
        ),
        ("%v = nvvm.redux.sync add %t, %all : i32 -> i32", 496),
        ("%v = llvm.atomicrmw add %x_base, %i2 monotonic : !llvm.ptr<1>, i32", 100 + 2 * LANES),
        (
            """%hundred = arith.constant 100 : i32
            %pair = llvm.cmpxchg %x_base, %hundred, %i7 monotonic monotonic : !llvm.ptr<1>, i32
            %v = llvm.extractvalue %pair[0] : !llvm.struct<(i32, i1)>""",
            np.where(LANES, 7, 100),
        ),
        (
            """%grid = memref.expand_shape %x [[0, 1]] output_shape [4, 8]
              : memref<32xi32> into memref<4x8xi32>
            %turned = memref.transpose %grid (i, j) -> (j, i)
              : memref<4x8xi32> to memref<8x4xi32, strided<[1, 8]>>
            %row = arith.divui %tid, %c4 : index
            %column = arith.remui %tid, %c4 : index
            %v = memref.load %turned[%row, %column] : memref<8x4xi32, strided<[1, 8]>>""",
            100 + LANES.reshape(4, 8).T.ravel(),
        ),
        (
            """%table = arith.constant dense<[5, 6, 7, 8]> : vector<4xi32>
            %at = arith.remui %tid, %c4 : index
            %changed = vector.insert %t, %table[%at] : i32 into vector<4xi32>
            %sum = vector.reduction <add>, %changed : vector<4xi32> into i32
            %old = vector.extract %table[%at] : i32 from vector<4xi32>
            %v = arith.addi %sum, %old : i32""",
            26 + LANES,
        ),
    ],
    ids="up down segments ballot all redux add swap views vectors".split(),
)
def test_each_lane_gets_its_value(body, expected):
    np.testing.assert_array_equal(each_lane(body), expected)


@pytest.mark.parametrize("layout", ["row", "col"])
def test_ldmatrix_gives_each_lane_two_neighbours_of_a_row(layout):
    words = each_lane(f"""
        %low = arith.muli %t, %i2 : i32
        %odd = arith.addi %low, %i1 : i32
        %high = arith.shli %odd, %i16 : i32
        %word = arith.ori %low, %high : i32
        llvm.store %word, %mine : i32, !llvm.ptr<3>
        nvvm.bar.warp.sync %all : i32
        %row = llvm.getelementptr %base[%t] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, vector<4xi32>
        %v = nvvm.ldmatrix %row {{num = 1 : i32, layout = #nvvm.mma_layout<{layout}>,
          shape = #nvvm.ld_st_matrix_shape<m = 8, n = 8>,
          eltType = #nvvm.ld_st_matrix_elt_type<b16>}} : (!llvm.ptr<3>) -> i32""")
    matrix = np.arange(64).reshape(8, 8)
    assert (words.view(np.int16).reshape(8, 8) == (matrix if layout == "row" else matrix.T)).all()


CP_ASYNC = """
    %size = arith.select %first, %i0, %i4 : i32
    nvvm.cp.async.shared.global %mine, %x_mine, 4, cache = ca, %size
      : !llvm.ptr<3>, !llvm.ptr<1>, i32
    nvvm.cp.async.commit.group
    nvvm.cp.async.wait.group 0
    %v = llvm.load %mine : !llvm.ptr<3> -> i32"""


def test_cp_async_fills_with_zeros_and_needs_its_wait():
    assert (each_lane(CP_ASYNC) == np.where(LANES, 100 + LANES, 0)).all()
    with pytest.raises(RaceError, match="a cp.async from threads 0-31 writes"):
        each_lane(CP_ASYNC.replace("wait.group 0", "wait.group 1"))


def test_a_bulk_copy_can_be_polled_for():
    body = """
        %bytes = arith.constant 128 : i32
        nvvm.mbarrier.init %bar, %i1, predicate = %first : !llvm.ptr<3>, i32, i1
        gpu.barrier
        scf.if %first {
          %target = llvm.addrspacecast %base : !llvm.ptr<3> to !llvm.ptr<7>
          nvvm.mbarrier.arrive.expect_tx %bar, %bytes : !llvm.ptr<3>, i32
          nvvm.cp.async.bulk.shared.cluster.global %target, %x_base, %bar, %bytes
            : !llvm.ptr<7>, !llvm.ptr<1>
        }
        scf.while : () -> () {
          %done = nvvm.mbarrier.try_wait %bar, %i0 : !llvm.ptr<3>, i32 -> i1
          %true = arith.constant true
          %again = arith.xori %done, %true : i1
          scf.condition(%again)
        } do { scf.yield }
        %v = llvm.load %mine : !llvm.ptr<3> -> i32"""
    assert (each_lane(body) == 100 + LANES).all()
    with pytest.raises(DeadlockError, match="expects 64 bytes, 128 were sent"):
        each_lane(body.replace("expect_tx %bar, %bytes", "expect_tx %bar, %i64"))


SYNC_CLUSTER = "nvvm.cluster.arrive\nnvvm.cluster.wait\n"
READ_PEER = """
    %rank = nvvm.read.ptx.sreg.cluster.ctarank : i32
    %other = arith.xori %rank, %i1 : i32
    %peer = nvvm.mapa %mine, %other : !llvm.ptr<3> -> !llvm.ptr<7>
    llvm.store %t, %mine : i32, !llvm.ptr<3>
    {}
    %v = llvm.load %peer : !llvm.ptr<7> -> i32
    {}"""


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (SYNC_CLUSTER, SYNC_CLUSTER, None),
        (SYNC_CLUSTER, SYNC_CLUSTER.replace("arrive", "arrive.relaxed"), None),
        ("", SYNC_CLUSTER, "may not have started"),
        (SYNC_CLUSTER.replace("arrive", "arrive.relaxed"), SYNC_CLUSTER, "race on bytes 0-3"),
        (SYNC_CLUSTER, "", "may exit while its shared memory is in use"),
    ],
    ids=["right", "relaxed end", "no start", "relaxed start", "no end"],
)
def test_distributed_shared_memory(before, after, words):
    body = READ_PEER.format(before, after)
    if words is None:
        assert (each_lane(body, grid=2, cluster=2) == LANES).all()
    else:
        with pytest.raises(RaceError, match=words):
            each_lane(body, grid=2, cluster=2)


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (
            """%four = llvm.load %x_mine {alignment = 16} : !llvm.ptr<1> -> vector<4xi32>
            %v = vector.extract %four[0] : i32 from vector<4xi32>""",
            MemoryAccessError,
            "thread 1 reads an address 4 bytes past a 16-byte boundary",
        ),
        (
            """%next = llvm.getelementptr %x_mine[1] : (!llvm.ptr<1>) -> !llvm.ptr<1>, i32
            %v = llvm.load %next : !llvm.ptr<1> -> i32""",
            MemoryAccessError,
            "byte 131 of x, which has 128 bytes",
        ),
        (
            """%old = llvm.atomicrmw add %x_base, %i1 monotonic : !llvm.ptr<1>, i32
            %v = llvm.load %x_base : !llvm.ptr<1> -> i32""",
            RaceError,
            "atomically updates",
        ),
        (
            '%v = llvm.inline_asm "brev.b32 $0, $1;", "=r,r" %t : (i32) -> i32',
            KernelError,
            "does not know the inline PTX 'brev.b32",
        ),
    ],
    ids=["misaligned", "past the end", "read among atomics", "unknown PTX"],
)
def test_a_fault_is_named(body, error, words):
    with pytest.raises(error, match=words):
        each_lane(body)


def test_a_request_for_registers_that_nobody_frees_is_a_deadlock():
    with pytest.raises(DeadlockError, match="for 64 more registers a thread; 0 are free"):
        launch("nvvm.setmaxregister increase 232", block=384, out=LANES)
