"""Rules of the memory model that need no card: what is kept, followed and bounded, and its idioms.

`test/litmus` has the programs that also run on a GPU.
"""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.sim.memory import history


def run(body, *arrays, grid=1, block=1, **options):
    @nv.jit
    def launch(*arrays):
        @nv.kernel(grid=grid, block=block, **options)
        def kernel():
            body(*arrays)

        kernel()

    launch(*arrays)


def report(body, *arrays, error=nv.RaceError, **options):
    with pytest.raises(error) as caught:
        run(body, *arrays, **options)
    return " ".join(str(caught.value).split())


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def zeros(*shape):
    return np.zeros(shape, np.int32)


def _transposed_row(x, i):
    x[0, 0, 0, 0] = x[0, i[0]].T[1, 1]


def _reshaped_row(x, i):
    x[0, 0, 0, 0] = x[0, i[0]].reshape(8)[5]


def _wide_view(x, i):
    x[0, 0, 0, 0] = x[i[0]][0, 0, 0]


def _tile_row(x, i):
    tile, _ = nv.shared_tile((8, 64), nv.f16), nv.shared(4096, nv.i32)
    tile[i[0] + 6, 0] = 1.0


def _tile_of_stack(x, i):
    tiles, _ = nv.shared_tile((2, 8, 64), nv.f16), nv.shared(4096, nv.i32)
    tiles[i[0]][0, 0] = 1.0


def _peer_element(x, i):
    table = nv.shared((2, 2), nv.i32)
    nv.sync_cluster()
    nv.PeerArray(table, 1 - nv.cluster_rank())[0, i[0]] = 1
    nv.sync_cluster()


def _mbarrier(x, i):
    first, _ = nv.Mbarriers(2), nv.Mbarriers(2)
    first[i[0]].init(1)


def _copy_target(x, i):
    rows, _ = nv.shared((2, 4), nv.i32), nv.shared(64, nv.i32)
    nv.copy_async(rows[i[0]], x[0, 0, 0])


def _copy_source(x, i):
    nv.copy_async(nv.shared(4, nv.i32), x[0, i[0], 0])


@pytest.mark.parametrize(
    "body",
    [
        *(_transposed_row, _reshaped_row, _tile_row, _tile_of_stack),
        *(_peer_element, _mbarrier, _copy_target, _copy_source),
    ],
)
def test_an_index_that_leaves_its_axis_is_reported_though_it_stays_in_memory(body):
    x, options = zeros(4, 2, 2, 4), {"grid": 2, "cluster": 2} if body is _peer_element else {}
    run(body, x, ints(1), **options)
    assert "test_model.py" in report(body, x, ints(2), error=nv.MemoryAccessError, **options)


@pytest.mark.parametrize("index", [2**32 + 1, -(2**32) + 1])
def test_a_wide_index_is_not_cut_to_fit(index):
    far = ints(index, dtype=np.int64)
    assert "32 bits" in report(_wide_view, zeros(4, 2, 2, 4), far, error=nv.MemoryAccessError)


def test_a_stray_index_that_is_not_used_is_no_fault():
    def body(x, i, out):
        tiles = nv.shared_tile((2, 8, 64), nv.f16)
        tile, row, piece = tiles[i[0]], x[i[0]], nv.shared(4, nv.i32)
        if i[0] < 2:
            tile[0, 0] = row[0]
        nv.copy_async(piece, row, valid=i[0] < 2)
        nv.commit_copies()
        nv.wait_copies()
        out[0] = piece[0]

    out = ints(7)
    run(body, np.ones((2, 4), np.int32), ints(2), out)
    assert out == 0


def test_what_an_exited_lane_gives_may_be_discarded_but_not_stored():
    def body(out, guarded):
        lane, kept = nv.thread_id.x, nv.local(1, nv.i32)
        if lane >= 20:
            return
        kept[0] = lane
        for distance in (16, 8, 4, 2, 1):
            other = nv.shuffle_down(kept[0], distance)
            kept[0] += nv.where((lane + distance < 20) | (guarded[0] == 0), other, 0)
        if lane == 0:
            out[0] = kept[0]

    out = zeros(1)
    run(body, out, ints(1), block=32)
    assert out == sum(range(20))
    words = report(body, out, ints(0), block=32, error=nv.KernelError)
    assert "nv.shuffle_down" in words and "out[0] = kept[0]" in words


def test_lanes_may_not_skip_a_barrier_and_work_on():
    def body(out):
        for _ in nv.range(nv.thread_id.x, 48, 32):
            nv.sync_block()
        out[nv.thread_id.x] = 1

    assert "threads 16-31 went past" in report(body, zeros(32), block=32, error=nv.KernelError)


def test_lanes_may_meet_at_different_warp_barriers():
    def body(out):
        lane, cells = nv.thread_id.x, nv.shared(64, nv.i32)
        if lane % 2:
            cells[lane] = 1
            nv.sync_warp()
            out[lane] = cells[lane - 1]
        else:
            cells[lane] = 2
            nv.sync_warp()
            out[lane] = cells[lane + 1]

    out = zeros(64)
    run(body, out, block=64)
    assert out.tolist() == [1, 2] * 32


def test_a_lane_that_was_left_polling_joins_its_warp_inside_a_later_branch():
    def body(flag, data, out):
        thread, pair = nv.thread_id.x, nv.NamedBarrier(64)
        offset = 10 * thread
        if nv.block_id.x == 1:
            if thread == 0:
                data[0] = 5
                nv.atomic_store(flag, 0, 1)
            return
        if thread == 0:
            while nv.atomic_load(flag, 0) == 0:
                pass
        seen = 0
        if thread < 64:
            pair.sync()
            seen = data[0]
        out[thread] = seen + offset

    out = zeros(96)
    run(body, zeros(1), zeros(1), out, grid=2, block=96)
    np.testing.assert_array_equal(out, 10 * np.arange(96) + 5 * (np.arange(96) < 64))


def test_threads_may_write_one_value_and_each_read_it_back():
    def body(out):
        out[0] = 3
        out[1 + 64 * nv.block_id.x + nv.thread_id.x] = out[0]

    out = zeros(129)
    run(body, out, grid=2, block=64)
    assert (out == 3).all()


def test_a_new_value_must_follow_every_write_of_the_old_one():
    def body(out):
        out[0] = 1
        if nv.thread_id.x == 63:
            out[0] = 2

    assert "out[0] = 1" in report(body, zeros(1), block=64)


@pytest.mark.parametrize("shared", [False, True], ids=["global", "shared"])
@pytest.mark.parametrize("late", [0, 1, 2])
def test_a_read_is_kept_however_many_follow_it(shared, late, monkeypatch):
    """One warp reads once more after the barrier, and then the others fill the log."""
    monkeypatch.setattr(history, "_MOST_UNSORTED", 200)

    def body(x, out, late):
        thread, cells = nv.thread_id.x, nv.shared(2, nv.i32) if shared else x
        others = nv.NamedBarrier(96)
        if thread < 2:
            cells[thread] = 1
        nv.sync_block()
        out[thread] = cells[0]
        nv.sync_block()
        if thread // 32 == late[0]:
            out[thread] = cells[nv.where(thread == 32 * late[0] + 5, 0, 1)]
        else:
            for _ in nv.range(20):
                out[thread] += cells[0]
            others.sync()
            if thread == 127:
                cells[0] = 2

    words = report(body, zeros(2), zeros(128), ints(late), block=128)
    assert f"thread {32 * late + 5} reads" in words and "thread 127 writes" in words


def test_a_race_is_found_in_an_array_of_any_size():
    def body(x):
        x[2**28 + 5] = nv.block_id.x

    assert "byte 268435461 of" in report(body, np.zeros(2**28 + 8, np.int8), grid=2)


def _last_block_sums(parts, count, out, *, fence=nv.fence):
    """CUDA's classic form, in which the fence is not the signalling thread's own."""
    thread, ticket = nv.thread_id.x, nv.shared(1, nv.i32)
    parts[nv.block_id.x, thread] = nv.block_id.x
    fence()
    nv.sync_block()
    if thread == 0:
        ticket[0] = nv.atomic_add(count, 0, 1)
    nv.sync_block()
    if ticket[0] == nv.grid_dim.x - 1:
        nv.fence()
        for block in nv.range(nv.grid_dim.x):
            out[thread] += parts[block, thread]
        if thread == 0:
            count[0] = 0


@pytest.mark.parametrize("seed", range(3))
def test_the_last_block_sums_whichever_it_is(seed, monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
    count, out = zeros(1), zeros(64)
    run(_last_block_sums, zeros(20, 64), count, out, grid=20, block=64)
    assert count == 0 and (out == sum(range(20))).all()


def test_a_fence_for_the_block_publishes_nothing_to_the_others():
    def body(*arrays):
        _last_block_sums(*arrays, fence=lambda: nv.fence("block"))

    words = report(body, zeros(3, 64), zeros(1), zeros(64), grid=3, block=64)
    assert 'order="release"' in words and "nv.fence()" in words


def test_a_seed_changes_which_block_runs_first(monkeypatch):
    def body(count, out):
        out[nv.atomic_add(count, 0, 1)] = nv.block_id.x

    orders = set()
    for seed in range(3):
        monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
        run(body, zeros(1), out := zeros(6), grid=6)
        orders.add(tuple(out.tolist()))
    assert len(orders) == 3 and tuple(range(6)) in orders


def test_a_lock_orders_lanes_and_blocks():
    def body(lock, total):
        while nv.atomic_compare_exchange(lock, 0, 0, 1, order="acquire") != 0:
            pass
        total[0] += 1
        nv.atomic_store(lock, 0, 0)

    total = zeros(1)
    run(body, zeros(1), total, grid=2, block=40)
    assert total == 80


def test_a_compare_exchange_releases_only_if_it_succeeds():
    def body(flags, data, expected):
        if nv.block_id.x == 0:
            data[0] = 1
            nv.atomic_compare_exchange(flags, 0, expected[0], 0, order="release")
            nv.atomic_add(flags, 0, 1)
        else:
            while nv.atomic_load(flags, 0) == 0:
                pass
            data[1] = data[0]

    run(body, zeros(1), zeros(2), ints(0), grid=2)
    assert "data[0] = 1" in report(body, zeros(1), zeros(2), ints(9), grid=2)


@nv.jit
def overwrite(x, out, *, staged, space):
    tma = nv.TMA((32,), x)

    @nv.kernel(grid=1, block=32)
    def kernel():
        thread, row = nv.thread_id.x, nv.shared(32, nv.i32)
        old = x[thread]
        row[thread] = old + 1 if staged else 1
        nv.fence_proxy(space)
        nv.sync_block()
        if thread == 0:
            tma.store(row, at=(0,))
            nv.commit_stores()
            nv.wait_stores()
        out[thread] = old

    kernel()


def test_tma_overwrites_a_global_load_only_after_a_fence_that_covers_it():
    for staged, space in [(True, "shared"), (True, None), (False, None)]:
        overwrite(x := zeros(32), zeros(32), staged=staged, space=space)
        assert (x == 1).all()
    with pytest.raises(nv.RaceError, match=r'nv.fence_proxy\("global"\)'):
        overwrite(zeros(32), zeros(32), staged=False, space="shared")


@nv.jit
def three_kernels(weights, out, *, allows_first):
    @nv.kernel(grid=1, block=1)
    def prepare():
        weights[0] = 2

    @nv.kernel(grid=1, block=1, early_launch=True)
    def between():
        if allows_first:
            nv.allow_next_kernel()
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

    @nv.kernel(grid=1, block=1, early_launch=True, constant=[weights])
    def use():
        weight = weights[0]
        nv.wait_for_previous_kernel()
        out[0] = weight

    prepare()
    between()
    use()


def test_a_constant_is_safe_only_behind_a_kernel_that_waits_before_it_allows():
    three_kernels(zeros(1), out := zeros(1), allows_first=False)
    assert out == 2
    with pytest.raises(nv.RaceError, match="the earlier kernel prepare writes it"):
        three_kernels(zeros(1), zeros(1), allows_first=True)


def test_scratch_counts_as_written_byte_by_byte_from_kernel_to_kernel():
    @nv.jit
    def staged(out, index):
        scratch = nv.scratch(4, nv.i8)

        @nv.kernel(grid=1, block=2)
        def fill():
            scratch[2 * nv.thread_id.x] = 9

        @nv.kernel(grid=1, block=1)
        def take():
            out[0] = scratch[index]

        fill()
        take()

    staged(out := zeros(1), 2)
    assert out == 9
    with pytest.raises(nv.MemoryAccessError, match="byte 1 of scratch.*nothing has written"):
        staged(out, 1)


def test_a_poll_with_a_plain_load_is_a_race():
    def body(flag):
        if nv.block_id.x == 0:
            nv.atomic_store(flag, 0, 1)
        else:
            while flag[0] == 0:
                pass

    assert "nv.atomic_load()" in report(body, zeros(1), grid=2)


def test_tma_pads_the_edges_of_a_matrix_but_not_the_axes_before_it():
    @nv.jit
    def fetch(pages, page, row):
        tma = nv.TMA.tiled(pages, (8, 32))

        @nv.kernel(grid=1, block=1)
        def kernel():
            tile, landed = tma.shared_tiles(), nv.Mbarriers()[0]
            landed.init(1)
            landed.expect(tile)
            tma.load(tile, landed, at=(page, row, 0))
            landed.try_wait(0)

        kernel()

    fetch(pages := zeros(2, 8, 32), 1, 64)
    for page in (-1, 2):
        with pytest.raises(nv.MemoryAccessError, match=f"index {page} is out of bounds for axis 0"):
            fetch(pages, page, 0)
    assert "cp.async.bulk.tensor.3d" in fetch.compile(pages, 1, 0).ptx


def test_a_constant_view_does_not_cover_what_lies_between_its_rows():
    @nv.jit
    def early(x, out, column):
        @nv.kernel(grid=1, block=4, early_launch=True, constant=[x[:, :2]])
        def kernel():
            element = x[nv.thread_id.x % 3, column]
            nv.wait_for_previous_kernel()
            out[nv.thread_id.x] = element

        kernel()

    early(zeros(4, 4), zeros(4), 1)
    with pytest.raises(nv.RaceError, match="wait_for_previous_kernel"):
        early(zeros(4, 4), zeros(4), 2)
