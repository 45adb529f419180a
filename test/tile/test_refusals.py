"""What the tile layer cannot do safely, it refuses with the reason and the line marked `here`."""

import traceback

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import one_block

CASES = []


def refused(reason, specialise=(False, True)):
    def register(body):
        CASES.extend(
            pytest.param(body, reason, way, id=f"{body.__name__}-{way}") for way in specialise
        )

    return register


def staging():
    return tile.shared((64, 16), nv.f16, name="t")


@refused("would read .* early, which the (loop|kernel) writes at line")
def loop_writes_its_source(x, y, ids):
    t = staging()
    for i in tile.pipelined(3):
        tile.copy(x[i], t)  # here
        tile.copy(t, x[i + 1])


@refused("would read .* early, which the kernel writes at line", specialise=[True])
def kernel_writes_its_source(x, y, ids):
    t = staging()
    x[0, 0, 0] = 1
    for i in tile.pipelined(3):
        tile.copy(x[i], t)  # here


@refused("may read what an earlier iteration left in t")
def read_before_the_copy(x, y, ids):
    t = staging()
    for i in tile.pipelined(3):
        tile.copy(t, y[i])
        tile.copy(x[i], t)  # here


@refused("may read what an earlier iteration left in t")
def copy_only_sometimes(x, y, ids):
    t = staging()
    for i in tile.pipelined(3):
        if i % 2 == 0:
            tile.copy(x[i], t)  # here
        tile.copy(t, y[i])


@refused("uses t outside the loop")
def read_after_the_loop(x, y, ids):
    t = staging()
    for i in tile.pipelined(3):
        tile.copy(x[i], t)  # here
    tile.copy(t, y[0])


@refused("writes t too")
def written_twice(x, y, ids):
    t = staging()
    for i in tile.pipelined(3):
        tile.copy(x[i], t)  # here
        tile.fill(t, 0)


@refused("fills only part of t")
def partial_copy(x, y, ids):
    t = staging()
    for i in tile.pipelined(3):
        tile.copy(x[i, :32], t[:32])  # here


@refused("where or whether it copies depends on line")
def place_depends_on_the_data(x, y, ids):
    t, at = staging(), 0
    for _ in tile.pipelined(3):
        tile.copy(x[at], t)  # here
        at = int(t[0, 0])


@refused("where or whether it copies depends on line")
def place_is_written(x, y, ids):
    t = staging()
    for i in tile.pipelined(3):
        tile.copy(x[ids[i]], t)  # here
        ids[i + 1] = i


@refused("another loop fills t")
def stages_disagree(x, y, ids):
    t = staging()
    for stages in (2, 3):
        for i in tile.pipelined(3, num_stages=stages):
            tile.copy(x[i], t)  # here


@refused("`break` or `return`")
def early_exit(x, y, ids):
    for i in tile.pipelined(3):  # here
        if ids[i]:
            break


@refused("depends on the thread's id")
def one_warpgroup_only(x, y, ids):
    if nv.warpgroup_id() == 0:
        tile.fill(staging(), 0)  # here


@refused("depends on the thread's id")
def each_thread_elsewhere(x, y, ids):
    tile.copy(x[nv.thread_id.x % 4], staging())  # here


@refused("write acc = tile.gemm")
def product_is_dropped(x, y, ids):
    t, acc = staging(), tile.fragment((64, 64))
    for _ in tile.pipelined(3):
        tile.gemm(t, t.T, acc)  # here
    tile.copy(acc[:, :16], y[0])


@refused("may be smaller only where its array ends")
def shapes_disagree(x, y, ids):
    tile.copy(x[0, :32], staging())  # here


@refused("reads and writes the same memory")
def overlapping_copy(x, y, ids):
    t = staging()
    tile.copy(t[:32], t[16:48])  # here


@refused("take the step first")
def stepped_slice_may_overhang(x, y, ids):
    top = ids[0]
    tile.copy(x[0, top : top + 128 : 2], staging())  # here


@refused("cannot overlap: it needs two multiplies")
def nothing_to_overlap(x, y, ids):
    t, acc = staging(), tile.fragment((64, 64))
    for i in tile.pipelined(3, overlap=True):  # here
        tile.copy(x[i], t)
        acc = tile.gemm(t, t.T, acc)
    tile.copy(acc[:, :16], y[0])


@refused("reduce= needs an array")
def reduction_into_a_tile(x, y, ids):
    tile.copy(x[0], staging(), reduce="add")  # here


@refused("must be a column or a row")
def matrix_of_indices_beside_a_slice(x, y, ids):
    tile.load(x[0, tile.fragment((4, 4), nv.i32), :])  # here


@refused("wgmma cannot add f32 @ f16")
def operand_types_disagree(x, y, ids):
    acc = tile.gemm(tile.fragment((64, 64)), staging())  # here
    tile.copy(acc, y[0])


@refused("bytes of shared memory")
def too_many_stages(x, y, ids):
    t = tile.shared((64, 16), nv.f16)  # here
    for i in tile.pipelined(3, num_stages=200):
        tile.copy(x[i], t)


@refused("the producer does not run it", specialise=[True])
def own_barriers(x, y, ids):
    nv.Mbarriers()[0].init(1)  # here


@pytest.mark.parametrize(("body", "reason", "specialise"), CASES)
def test_refusal(body, reason, specialise):
    x, y = np.zeros((2, 4, 64, 16), np.float16)
    with pytest.raises((nv.TraceError, nv.LimitError), match=reason) as caught:
        one_block(body, specialise=specialise)(x, y, np.zeros(4, np.int32))
    assert caught.value.line.text.endswith("# here")
    assert caught.getrepr(funcargs=True, showlocals=True)  # which must touch no erased op


def test_tile_operations_need_a_tile_kernel():
    @nv.jit
    def launch():
        nv.kernel(grid=1, block=128)(staging)()

    with pytest.raises(nv.TraceError, match="decorated with tile.kernel"):
        launch()


def test_a_type_is_not_called():
    with pytest.raises(nv.TraceError, match=r"write nv.const\(0, nv.u32\)"):
        nv.jit(lambda: nv.u32(0)).compile()


@pytest.mark.parametrize("is_refused", [False, True])
def test_handles_can_be_shown_once_their_ops_are_gone(is_refused):
    """A debugger or pytest shows every frame of an error."""
    kept = []

    @nv.jit
    def program(x):
        @tile.kernel(grid=1, specialise=True)
        def kernel():
            small, rows = tile.shared((8, 64), x.dtype), tile.arange(8)
            huge = tile.shared((4096 if is_refused else 8, 64), x.dtype)
            tile.copy(x[rows, :], small)
            tile.fill(huge, 1)
            total = tile.load(small) + tile.load(huge[:8])
            tile.copy(total, x[8:16])
            kept.extend([small, huge.T, rows, total, x[rows, :], tile.load(small)])

        kernel()

    if is_refused:
        with pytest.raises(nv.LimitError) as caught:
            program.compile(np.zeros((16, 64), np.float16))
        for frame, _ in traceback.walk_tb(caught.tb):
            kept.extend(x for x in frame.f_locals.values() if "nvdsl.tile" in type(x).__module__)
    else:
        program.compile(np.zeros((16, 64), np.float16))
    assert all(repr(x) and str(x) for x in kept)
    with pytest.raises(nv.TraceError, match="only inside"):
        kept[3].shape  # noqa: B018


@pytest.mark.parametrize("make", [tile.fragment, tile.shared])
def test_handles_stay_in_their_kernel(make):
    @nv.jit
    def program(x):
        kept = []
        tile.kernel(grid=1)(lambda: kept.append(make((8, 8), nv.f32)))()
        tile.kernel(grid=1)(lambda: tile.copy(kept[0], x))()

    with pytest.raises(nv.TraceError, match="only inside the tile kernel that made it"):
        program.compile(np.zeros((8, 8), np.float32))
