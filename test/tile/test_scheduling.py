"""Consumers that take turns, dynamic schedulers, reuse of memory, and the ways that copies take."""

import re

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import gemm, integers, one_block, product


@nv.jit
def persistent(a, b, c, ends, *, dynamic=False, gathers=False, **options):
    tiles = nv.TileScheduler(c.shape, (64, 32), 2, dynamic=dynamic, ends=ends)

    @tile.kernel(tiles.grid, **options)
    def kernel():
        a_tile, b_tile = tile.shared((64, 16), a.dtype), tile.shared((16, 32), b.dtype)
        for *group, m, n in tiles:
            start, end = group[1:] or (0, c.shape[0])
            top, acc = start + m, tile.fragment((64, 32))
            rows = top + acc.indices(0) if gathers else slice(top, top + 64)
            for k in tile.pipelined(0, a.shape[1], 16, num_stages=2):
                tile.copy(a[rows, k : k + 16], a_tile)
                tile.copy(b[k : k + 16, n : n + 32], b_tile)
                acc = tile.gemm(a_tile, b_tile, acc)
            tile.copy(acc + acc.max(0), c[top:end, n : n + 32], reduce="add")
            tile.copy(
                -tile.broadcast_to(acc.max(0), (64, 32)), c[top:end, n : n + 32], reduce="add"
            )

    kernel()


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic": True},
        {"dynamic": True, "specialise": True},
        {"dynamic": True, "specialise": True, "gathers": True, "ends": [70, 70, 200]},
        {"specialise": True, "ping_pong": "tiles"},
        {"specialise": True, "ping_pong": "tiles", "dynamic": True, "ends": [130, 200]},
        {"block": 256, "ping_pong": "multiplies"},
    ],
    ids=str,
)
def test_each_tile_is_done_once(device, options):
    a, b, c = integers((200, 48)), integers((48, 96), seed=1), np.zeros((200, 96), np.float32)
    options = dict(options)
    ends = np.int32(options.pop("ends")) if "ends" in options else None
    persistent(a, b, c, ends, **options)
    np.testing.assert_array_equal(c, product(a, b))


def test_tiles_that_are_never_live_together_share_memory(device):
    def body(x, out):
        for i in range(2):
            staging = tile.shared((128, 256), nv.f32)
            tile.copy(x[i], staging)
            tile.copy(tile.load(staging[8 * i : 8 * i + 8]), out[i])

    x, out = integers((2, 128, 256), np.float32), np.zeros((2, 8, 256), np.float32)
    launch = one_block(body)
    launch(x, out)
    np.testing.assert_array_equal(out, [x[0, :8], x[1, 8:16]])
    assert launch.compile(x, out).shared_bytes < 1.01 * x[0].nbytes


@pytest.mark.parametrize("specialise", [False, True])
def test_loops_that_follow_each_other_share_memory(device, specialise):
    def body(x, out):
        total = tile.fragment((8, 64))
        for half in range(2):
            staging = tile.shared((64, 64), nv.f32)
            for i in tile.pipelined(3, num_stages=8):
                tile.copy(x[half, i], staging)
                total += tile.load(staging[56:])
        tile.copy(total, out)

    x, out = integers((2, 3, 64, 64), np.float32), np.zeros((8, 64), np.float32)
    one_block(body, specialise=specialise)(x, out)
    np.testing.assert_array_equal(out, x.sum((0, 1))[56:])


def test_a_slice_of_a_shared_tile_may_start_at_run_time(device):
    def body(x, out):
        staging, acc = tile.shared((64, 64), nv.f16), tile.fragment((64, 64))
        tile.copy(x, staging)
        for k in nv.range(0, 64, 16):
            acc = tile.gemm(staging[:, k : k + 16], staging[k : k + 16], acc)
        tile.copy(acc, out)

    x, out = integers((64, 64)), np.zeros((64, 64), np.float32)
    one_block(body)(x, out)
    np.testing.assert_array_equal(out, product(x, x))


@pytest.mark.parametrize("end", [0, 37, 64, 100])
def test_a_slice_of_run_time_length_uses_tma(device, end):
    def body(x, out, end):
        staging = tile.shared((64, 64), nv.f16)
        tile.copy(x[3:end], staging)
        tile.copy(staging, out[0])
        tile.copy(staging, out[1, :end])

    x, out = np.ones((100, 64), np.float16), np.full((2, 64, 64), 7, np.float16)
    x[end:] = np.nan
    launch = one_block(body)
    launch(x, out, end)
    rows = np.arange(64)
    np.testing.assert_array_equal(out[0, :, 9], rows < end - 3)
    np.testing.assert_array_equal(out[1, :, 9], np.where(rows < end, rows < end - 3, 7))
    assert launch.compile(x, out, end).tree().count("(TMA)") == 3


@pytest.mark.filterwarnings("ignore:.*would drop a NaN:nvdsl.PerformanceWarning")
@pytest.mark.parametrize(
    ("dtype", "reduce", "instruction", "has_tma"),
    [
        (np.float32, "add", "red.global.add.v4.f32", True),
        # TMA and `red` would drop a NaN, which only the old values show.
        (np.float16, "max", "atom.global.max.noftz.v8.f16", False),
        (np.int32, "min", "atom.global.min.s32", True),
    ],
)
def test_a_copy_reduces_by_tma_or_by_vectors(dtype, reduce, instruction, has_tma):
    def body(x, by_tma, by_threads):
        staging = tile.shared((64, 64), dtype)
        tile.copy(x, staging)
        tile.copy(staging, by_tma, reduce=reduce)
        tile.copy(tile.load(x), by_threads, reduce=reduce)

    ptx = one_block(body).compile(*np.zeros((3, 64, 64), dtype)).ptx
    assert bool(re.search(rf"cp.reduce.async.bulk.tensor\S*{reduce}", ptx)) == has_tma
    assert instruction in ptx


@pytest.mark.parametrize(
    ("a", "options", "cause"),
    [
        (integers((64, 36)), {}, "a stride of a is not known to be a multiple of 16"),
        (integers((64, 64))[::-1], {}, "runs backwards"),
        (integers((128, 36)), {"cluster": 2}, "not multicast, as another pipelined copy needs"),
    ],
)
def test_a_slow_copy_warns_with_its_line_and_cause(a, options, cause):
    b, c = integers((a.shape[1], 32)), np.zeros((len(a), 32), np.float16)
    with pytest.warns(nv.PerformanceWarning) as caught:
        gemm.compile(a, b, c, stages=5, **options)
    (found,) = [each for each in caught if cause in str(each.message)]
    with open(found.filename) as source:
        assert "tile.copy(" in source.readlines()[found.lineno - 1]
