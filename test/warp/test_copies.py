"""cp.async, one piece at a time and for whole tiles."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nvdsl as nv


def pattern(shape, dtype):
    return (np.arange(np.prod(shape)) % 125 + 1).reshape(shape).astype(dtype)


@nv.jit
def pieces(x, out, *, tiled=False, valid=None, skip=()):
    rows, count = x.shape

    @nv.kernel(grid=1, block=rows)
    def kernel():
        t = nv.thread_id.x
        options = {"valid": valid(t)} if valid else {}
        if tiled:
            staged = nv.shared_tile((2, rows, 64), x.dtype)
            nv.copy_async(staged, x[t], to=(1, t, 16), **options)
        else:
            staged = nv.shared((2, rows, 64), x.dtype)
            nv.copy_async(staged[1, t, 16 : 16 + count], x[t], **options)
        for step in (nv.commit_copies, nv.wait_copies, nv.sync_block):
            if step.__name__ not in skip:
                step()
        for i in range(count):
            out[rows - 1 - t, i] = staged[1, rows - 1 - t, 16 + i]

    kernel()


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_piece_is_read_as_far_as_it_is_valid(device, count, tiled):
    x = pattern((64, count), np.float16)
    out = np.full_like(x, -1)
    pieces(x, out, tiled=tiled, valid=lambda t: t % 12 - 1)
    kept = np.arange(count) < (np.arange(64) % 12 - 1)[:, None]
    np.testing.assert_array_equal(out, x * kept)


def test_a_bool_copies_all_or_nothing_and_the_source_may_be_read_only(device):
    x = pattern((64, 4), np.int32)
    x.flags.writeable = False
    out = np.full_like(x, -1)
    pieces(x, out, valid=lambda t: t % 3 == 0)
    np.testing.assert_array_equal(out, x * (np.arange(64) % 3 == 0)[:, None])


@pytest.mark.parametrize("skipped", ["commit_copies", "wait_copies", "sync_block"])
def test_the_checker_needs_commit_wait_and_barrier(skipped):
    x = pattern((64, 4), np.float32)
    with pytest.raises(nv.RaceError, match="cp.async"):
        pieces(x, np.empty_like(x), skip=(skipped,))


def test_the_instructions():
    for count, cache in ((1, "ca"), (2, "ca"), (4, "cg")):
        x = pattern((64, count), np.float32)
        compiled = pieces.compile(x, x.copy())
        assert f", {4 * count}, cache = " in compiled.mlir
        assert f"cp.async.{cache}.shared.global" in compiled.ptx
        assert "cp.async.wait_group" in compiled.ptx


@nv.jit
def whole_tile(x, out, top, left, *, tiled, threads=64, flipped=False, aligned=False):
    shape = out.shape[::-1] if flipped else out.shape
    source = x.aligned(16) if aligned else x

    @nv.kernel(grid=1, block=threads)
    def kernel():
        stored = (nv.shared_tile if tiled else nv.shared)(shape, x.dtype)
        staged = stored.T if flipped else stored
        nv.copy_tile_async(staged, source, at=(top, 8 * left if aligned else left))
        nv.commit_copies()
        nv.wait_copies()
        nv.sync_block()
        for i in nv.range(nv.thread_id.x, out.size, threads):
            row, column = divmod(i, out.shape[1])
            out[row, column] = staged[row, column]

    kernel()


def check_tile(x, shape, at, **options):
    out = np.full(shape, 127, x.dtype)
    whole_tile(x, out, *at, **options)
    padded = np.pad(x, 200)[200 + at[0] :, 200 + at[1] :]
    np.testing.assert_array_equal(out, padded[: shape[0], : shape[1]])


@pytest.mark.parametrize("tiled", [False, True])
def test_every_way_through_one_compilation(device, tiled):
    x = pattern((40, 168), np.float16)[:, :157]
    for at in [(0, 0), (8, 16), (30, 96), (-3, -8), (1, 2), (29, 102), (2, 3), (-1, -5), (90, 0)]:
        check_tile(x, (16, 128), at, tiled=tiled)


def test_reversed_rows_wide_indices_and_an_empty_source(device):
    x, out = pattern((40, 64), np.float16), np.ones((16, 64), np.float16)
    check_tile(x[::-1], (16, 64), (30, 8), tiled=True)
    check_tile(x[:0], (16, 64), (0, 0), tiled=True)
    whole_tile(x, out, 2**32, 0, tiled=True)
    assert not out.any()


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    dtype=st.sampled_from([np.uint8, np.float16, np.float32, np.float64]),
    shape=st.tuples(st.sampled_from([16, 48]), st.sampled_from([16, 32, 48])),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    pitch=st.sampled_from([96, 98, 99, 100]),
    skip=st.sampled_from([0, 0, 1, 2, 4]),
    step=st.sampled_from([1, 1, 1, 2]),
    at=st.tuples(st.integers(-5, 20), st.sampled_from([0, 0, 16, -16, 4, 1])),
    threads=st.sampled_from([32, 96, 128]),
    tiled=st.booleans(),
    flipped=st.booleans(),
)
def test_any_view_fills_any_tile(
    device, dtype, shape, size, pitch, skip, step, at, threads, tiled, flipped
):
    x = pattern((size[0], pitch), dtype)[:, skip::step][:, : size[1]]
    x, at = (x.T, at[::-1]) if flipped else (x, at)
    check_tile(x, shape, at, tiled=tiled, threads=threads, flipped=flipped)


def test_a_promise_of_alignment_leaves_only_wide_copies(device):
    x, out = pattern((32, 64), np.float16), np.empty((16, 64), np.float16)
    ptx = whole_tile.compile(x, out, 0, 0, tiled=True, aligned=True).ptx
    assert "cp.async.cg" in ptx and "cp.async.ca" not in ptx and "ld.global" not in ptx
    whole_tile(x, out, 3, 1, tiled=True, aligned=True)
    np.testing.assert_array_equal(out, np.pad(x[3:19, 8:], [(0, 0), (0, 8)]))


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda x, s, t: nv.copy_async(s[0, :3], x[0, :3]), "4, 8 or 16 contiguous bytes"),
        (lambda x, s, t: nv.copy_async(s[0, :4], x[:4, 0]), "4, 8 or 16 contiguous bytes"),
        (lambda x, s, t: nv.copy_async(s[:4, 0], x[0, :4]), "4 neighbouring elements"),
        (lambda x, s, t: nv.copy_async(x[0, :4], x[1, :4]), "writes a shared array"),
        (lambda x, s, t: nv.copy_async(s[0, :4], s[1, :4]), "in global memory"),
        (lambda x, s, t: nv.copy_async(s[0, :4], nv.local(8, nv.f32)[:4]), "in global memory"),
        (lambda x, s, t: nv.copy_async(nv.shared(4, nv.i32), x[0, :4]), "types must agree"),
        (lambda x, s, t: nv.copy_async(t, x[0, :4]), r"needs to=\(row, column\)"),
        (lambda x, s, t: nv.copy_async(t, x[0, :4], to=(0, 8)), "is not inside"),
        (lambda x, s, t: nv.copy_tile_async(t, x), "the same shape unless at="),
        (lambda x, s, t: nv.copy_tile_async(t, x, (0,)), "one index for each axis"),
        (lambda x, s, t: nv.copy_tile_async(s[0], x, (0, 0)), "one matrix"),
        (lambda x, s, t: nv.copy_tile_async(t, x, (0, 0), threads=64), "from 1 to the 32"),
        (lambda x, s, t: nv.wait_copies(-1), "pending is -1"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @nv.jit
    def host(x):
        @nv.kernel(grid=1, block=32)
        def kernel():
            misuse(x, nv.shared((8, 8), nv.f32), nv.shared_tile((8, 8), nv.f32))

        kernel()

    with pytest.raises(nv.TraceError, match=message):
        host(np.zeros((16, 16), np.float32))
