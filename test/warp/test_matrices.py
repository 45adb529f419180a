"""ldmatrix and stmatrix. Each is checked against plain accesses, never against the other."""

import re

import numpy as np
import pytest
from mlir import ir
from mlir.dialects import nvgpu

import nvdsl as nv

HALF, BYTE, WORD = nv.MMA("m16n8k8", nv.f16), nv.MMA("m8n8k16", nv.u8), nv.MMA("m16n8k4", nv.f32)
LAYOUTS = {
    "x1": (HALF.layout("b"), np.float16),
    "x2": (HALF.layout("a"), np.float16),
    "x4": (HALF.layout("a", (16, 16)), np.float16),
    "x4+x4+x4+x2+x1": (HALF.layout("b", (40, 24)), np.float16),
    "panels": (HALF.layout("a", (48, 128)), np.float16),
    "warpgroup": (nv.Layout.accumulator(128, 24), np.float16),
    "bytes": (BYTE.layout("a", (24, 64)), np.uint8),
    "words": (WORD.layout("a", (16, 32)), np.float32),
}


def slice_of_a_stack(rows, columns, dtype):
    """A narrow one starts inside a panel."""
    skip = (16 if columns * dtype.itemsize < 64 else 128) // dtype.itemsize
    return nv.shared_tile((2, rows + 8, 192), dtype)[1, 8:, skip : skip + columns]


MEMORIES = {
    "tile": lambda rows, columns, dtype: nv.shared_tile((rows, columns), dtype),
    "slice": slice_of_a_stack,
    "padded": lambda rows, columns, dtype: nv.shared((rows, columns + 32), dtype)[:, 16:-16],
}


@nv.jit
def through_matrices(x, loaded, stored, *, layout, memory, flipped):
    threads = layout.thread_count

    @nv.kernel(grid=1, block=threads)
    def kernel():
        shape = x.shape[::-1] if flipped else x.shape
        first, second = (MEMORIES[memory](*shape, x.dtype) for _ in range(2))
        first, second = (first.T, second.T) if flipped else (first, second)
        for i in nv.range(nv.thread_id.x, x.size, threads):
            first[divmod(i, x.shape[1])] = x[divmod(i, x.shape[1])]
        nv.store_matrix(nv.Fragment.load(layout, x), second)
        nv.sync_block()
        loaded[:] = nv.load_matrix(layout, first)
        for i in nv.range(nv.thread_id.x, x.size, threads):
            stored[divmod(i, x.shape[1])] = second[divmod(i, x.shape[1])]

    kernel()


def arrays(name):
    layout, dtype = LAYOUTS[name]
    x = np.random.default_rng(0).integers(1, 250, layout.shape).astype(dtype)
    return x, np.zeros_like(x), np.zeros_like(x)


CASES = [
    pytest.param(name, memory, flipped, marks=[pytest.mark.slow] * (flipped and memory != "tile"))
    for name, (_, dtype) in LAYOUTS.items()
    for memory in (MEMORIES if len(name) > 2 else ["tile"])
    for flipped in (False, True)[: 1 + (dtype is np.float16)]
]


@pytest.mark.parametrize("name, memory, flipped", CASES)
def test_load_and_store(device, name, memory, flipped):
    x, loaded, stored = arrays(name)
    through_matrices(x, loaded, stored, layout=LAYOUTS[name][0], memory=memory, flipped=flipped)
    np.testing.assert_array_equal(loaded, x)
    np.testing.assert_array_equal(stored, x)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_fewest_instructions(transposed):
    name = "x4+x4+x4+x2+x1"
    options = {"layout": LAYOUTS[name][0], "memory": "tile", "flipped": not transposed}
    compiled = through_matrices.compile(*arrays(name), **options)
    for verb in ("ld", "st"):
        assert compiled.mlir.count(f"nvvm.{verb}matrix") == 5
        found = re.findall(rf"{verb}matrix.sync.aligned.m8n8.(\S+).shared.b16", compiled.ptx)
        assert found == [count + ".trans" * transposed for count in name.split("+")]


def run(body):
    @nv.jit
    def host(x):
        @nv.kernel(grid=1, block=32)
        def kernel():
            body(x)

        kernel()

    host(np.zeros((16, 8), np.float16))


A = HALF.layout("a")


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda x: nv.load_matrix(A, x), "in shared memory"),
        (lambda x: nv.load_matrix(A, nv.shared((16, 16), nv.f16)), "the fragment's shape"),
        (lambda x: nv.load_matrix(A, nv.shared((16, 12), nv.f16)[:, :8]), r"strides \(12, 1\)"),
        (lambda x: nv.load_matrix(A, nv.shared((16, 16), nv.f16)[:, 4:12]), "aligned to 8"),
        (lambda x: nv.load_matrix(A, nv.shared((16, 8), nv.f32)), "cannot move this layout"),
        (lambda x: nv.load_matrix(BYTE.layout("a"), nv.shared((16, 8), nv.u8).T), "only 16-bit"),
        (lambda x: nv.store_matrix(x, nv.shared((16, 8), nv.f16)), "stores a fragment"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(nv.TraceError, match=message):
        run(misuse)


@pytest.mark.parametrize(
    "instruction", ["ldmatrix", "raw", "stmatrix", "copy to", "copy from", "copy at", "TMA"]
)
def test_a_view_that_passes_the_edge_of_its_array_is_reported(instruction):
    layout = HALF.layout("a", (16, 16))

    @nv.jit
    def move(x, wide, eighth):
        tma = nv.TMA((16, 16), x)

        @nv.kernel(grid=1, block=32)
        def kernel():
            planes = nv.shared((2, 24, 16), nv.f16)
            for row in nv.range(nv.thread_id.x, 48, 32):
                planes[row // 24, row % 24, :] = 1
            nv.sync_block()
            view = planes[0, 8 * eighth : 8 * eighth + 16]
            if instruction == "ldmatrix":
                nv.load_matrix(layout, view).store(x)
            elif instruction == "raw":
                row, column = nv.lane_id() % 16, nv.lane_id() // 16 * 8
                at = [each.astype(ir.IndexType.get()) for each in (row, column)]
                nvgpu.ldmatrix(ir.VectorType.get([4, 2], ir.F16Type.get()), view, at, False, 4)
            elif instruction == "stmatrix":
                nv.store_matrix(nv.Fragment.load(layout, x), view)
            elif instruction == "copy at":
                window = wide[:16, 8 * eighth - 8 : 8 * eighth + 24]  # in part, it is never read
                nv.copy_tile_async(planes[1, :16], window, at=(0, 8))
                nv.commit_copies()
                nv.wait_copies()
            elif instruction == "TMA":
                nv.fence_proxy()
                nv.sync_block()
                if nv.elect():
                    tma.store(view, at=(0, 0))
                    nv.commit_stores()
                    nv.wait_stores()
            else:
                window = wide[:16, 8 * eighth : 8 * eighth + 16]
                nv.copy_tile_async(
                    *(view, x) if instruction == "copy to" else (planes[1, :16], window)
                )
                nv.commit_copies()
                nv.wait_copies()

        kernel()

    x, wide = np.zeros((16, 16), np.float16), np.zeros((32, 24), np.float16)
    move(x, wide, 1)
    with pytest.raises(nv.MemoryAccessError, match="(passes the edge of|outside) its array"):
        move(x, wide, 2)
