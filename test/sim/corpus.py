"""Small kernels that are right until `bug=` breaks them in one named way.

Each comes with its inputs and what it must compute. `test_corpus.py` lists the diagnoses.
"""

import numpy as np

import nvdsl as nv

CHECKS = {}


def integers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def computes(expected, *inputs):
    """Register a kernel that takes `inputs` and then its output."""

    def register(function):
        def check(bug):
            right = expected(*inputs)
            out = np.zeros_like(right)
            traced(*inputs, out, bug=bug)
            np.testing.assert_array_equal(out, right)

        traced = nv.jit(function)
        CHECKS[function.__name__] = check
        return traced

    return register


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


A, B = integers((64, 16), np.float16, 1), integers((16, 16), np.float16, 2)
LONG_A, LONG_B = integers((128, 80), np.float16, 3), integers((80, 16), np.float16, 4)


@computes(lambda x: x[::-1].copy(), integers(64))
def reverse(x, out, *, bug):
    @nv.kernel(grid=1, block=64)
    def kernel():
        t = nv.thread_id.x
        buffer = nv.shared(64, nv.f32)
        if bug != "half written" or t < 32:
            buffer[t] = x[t + (bug == "global bounds")]
        if bug == "warp barrier":
            nv.sync_warp()
        elif bug != "no barrier":
            nv.sync_block()
        out[t] = buffer[63 - t + (bug == "shared bounds")]

    kernel()


@computes(lambda x: np.roll(x, -2), np.arange(32, dtype=np.int32))
def rotate_twice(x, out, *, bug):
    @nv.kernel(grid=1, block=32)
    def kernel():
        t = nv.thread_id.x
        ring, value = nv.shared(32, nv.i32), x[t]
        for _ in nv.range(2):
            ring[t] = value
            nv.sync_warp()
            value = ring[(t + 1) % 32]
            if bug != "overwritten":
                nv.sync_warp()
        out[t] = value

    kernel()


@computes(lambda x: x.sum(axis=1), integers((2, 64)))
def row_sums(x, out, *, bug):
    @nv.kernel(grid=2, block=64)
    def kernel():
        t, row = nv.thread_id.x, nv.block_id.x
        sums = nv.shared((2, 32), nv.f32)
        sums[t // 32, t % 32 + (bug == "column bounds")] = x[row, t]
        nv.sync_block()
        if t == 0:
            total = nv.const(0.0, nv.f32)
            for i in nv.range(32):
                total += sums[0, i] + sums[1, i]
            out[0 if bug == "blocks share" else row] += total

    kernel()


@computes(lambda x: x[:1], np.arange(7, 71, dtype=np.int32))
def broadcast(x, out, *, bug):
    @nv.kernel(grid=2, block=64)
    def kernel():
        t = nv.thread_id.x
        divisor = x[0] - (7 if bug == "division" else 6)
        assert t < (63 if bug == "assertion" else 64), "too many threads"
        # Many threads may write one address, as long as they agree.
        out[0] = x[t if bug == "lanes differ" else 0] // divisor

    kernel()


@computes(lambda x: np.vstack([x, np.zeros_like(x)]), integers((8, 32)))
def load_box(x, out, *, bug):
    tma = nv.TMA((16, 32), x)

    @nv.kernel(grid=1, block=64)
    def kernel():
        t = nv.thread_id.x
        box, landed = nv.shared((16, 32), nv.f32), nv.Mbarriers()
        if bug != "never initialised":
            landed[0].init(2 if bug == "count" else 1, predicate=t == 0)
        if t == 0 or bug == "all arrive":
            size = {"clamped bytes": x.nbytes, "extra bytes": 2176}.get(bug, box.nbytes)
            landed[0].arrive(size)
        if t == 0:
            tma.load(box, landed[0], at=(0, t + 1 if bug == "coordinate" else 0))
        if bug == "exit":
            return
        if bug != "no wait" and (bug != "one warp waits" or t < 32):
            landed[0].try_wait(0)
        for row in nv.range(t // 32, 16, 2):
            out[row, t % 32] = box[row, t % 32]

    kernel()


@computes(lambda x: x.reshape(4, 32).sum(axis=0), integers(128))
def lone_barrier(x, out, *, bug):
    tma = nv.TMA((32,), x)

    @nv.kernel(grid=1, block=32)
    def kernel():
        t = nv.thread_id.x
        slots, landed = nv.shared((2, 32), nv.f32), nv.Mbarriers()
        landed[0].init(1, predicate=t == 0)
        total = nv.const(0.0, nv.f32)
        for k in nv.range(4):
            if t == 0:
                tma.load(slots[k % 2], landed[0], at=(32 * k,))  # its bytes may come first
            if bug == "ring parity" and k == 1:
                landed[0].try_wait(k // 2)
            else:
                landed[0].expect(slots[0], predicate=t == 0)
                landed[0].try_wait(k)
            nv.sync_warp()
            total += slots[k % 2, t]
            if bug != "no fence":
                nv.fence_proxy()
        out[t] = total

    kernel()


@computes(lambda x: x + 1, integers((2, 64)))
def store_rows(x, out, *, bug):
    tma = nv.TMA((1, 64), out)

    @nv.kernel(grid=1, block=64, smem=512)
    def kernel():
        t = nv.thread_id.x
        offset = nv.block_id.x + 16 if bug == "misaligned" else 0
        row = nv.get_dynamic_shared_memory((1, 64), nv.f32, offset)
        for i in nv.range(2):
            if bug == "early fence":
                nv.fence_proxy()
            row[0, t] = x[i, t] + 1
            if bug not in ("no fence", "early fence") and (bug != "one fence" or t == 0):
                nv.fence_proxy()
            if bug != "no barrier":
                nv.sync_block()
            if t == 0:
                tma.store(row, at=(i, 0))
                if bug != "no commit":
                    nv.commit_stores()
                if bug != "exit" or i == 0:
                    nv.wait_stores(1 if bug == "still draining" else 0)
            if bug != "only one knows":
                nv.sync_block()

    kernel()


@computes(lambda x: 2 * x, integers(32))
def read_back(x, out, *, bug):
    tma = nv.TMA((32,), out)

    @nv.kernel(grid=1, block=32)
    def kernel():
        t = nv.thread_id.x
        row = nv.shared(32, nv.f32)
        row[t] = x[t]
        nv.fence_proxy()
        nv.sync_block()
        if t == 0:
            tma.store(row, at=(0,))
            nv.commit_stores()
            nv.wait_stores(written=bug != "read is not written")
        nv.sync_block()
        out[t] *= 2

    kernel()


@computes(product, A, B)
def multiply_written(a, b, out, *, bug):
    @nv.kernel(grid=1, block=128)
    def kernel():
        t = nv.thread_id.x
        left, right = nv.shared_tile((64, 16), nv.f16), nv.shared_tile((16, 16), nv.f16)
        for i in nv.range(t // 16, 64, 8):
            left[i, t % 16] = a[i, t % 16]
            if i < 16:
                right[i, t % 16] = b[i, t % 16]
        if bug != "no fence":
            nv.fence_proxy()
        if bug != "no barrier":
            nv.sync_block()
        result = nv.matmul_async(left, right, commit=bug != "no commit")
        if bug == "operand changed":
            left[0, 0] = 1.0
        if bug == "divergent":
            if t < 64:
                nv.wait_wgmma()
        result.wait(1 if bug == "early read" else 0).store(out)

    kernel()


@computes(lambda a, b: product(a, b)[:64], LONG_A, LONG_B)
def multistage(a, b, out, *, bug):
    """One warpgroup, whose first thread refills a slot."""
    load_a, load_b = nv.TMA.tiled(a, (64, 16)), nv.TMA.tiled(b, (16, 16))

    @nv.kernel(grid=1, block=128)
    def kernel():
        first = nv.thread_id.x == 0
        lefts, rights, full = load_a.shared_tiles(2), load_b.shared_tiles(2), nv.Mbarriers(2)
        for barrier in full:
            barrier.init(1, predicate=first)

        def fill(k):
            if first and k < 5:
                full[k % 2].expect(lefts[0], rights[0])
                load_a.load(lefts[k % 2], full[k % 2], at=(0, 16 * k))
                load_b.load(rights[k % 2], full[k % 2], at=(16 * k, 0))

        total = nv.accumulator((64, 16))
        fill(0)
        for k in nv.range(5):
            full[k % 2].try_wait(k // 2)
            total.mma(lefts[k % 2], rights[k % 2])
            nv.wait_wgmma(2 if bug == "early refill" else 1)
            fill(k + 1)
        total.wait().store(out)

    kernel()


@computes(product, LONG_A, LONG_B)
def persistent(a, b, out, *, bug):
    """Two tiles of five steps through three stages, with the phases counted by hand."""
    load_a, load_b = nv.TMA.tiled(a, (64, 16)), nv.TMA.tiled(b, (16, 16))

    @nv.kernel(grid=1, block=256)
    def kernel():
        lefts, rights = load_a.shared_tiles(3), load_b.shared_tiles(3)
        full, empty = nv.Mbarriers(3), nv.Mbarriers(3)
        if nv.thread_id.x == 0:
            for stage in range(3):
                full[stage].init(1)
                empty[stage].init(128 if bug == "release count" else 1)
        with nv.Warpgroup(0, name="producer") as role:
            if role.is_wg_primary:
                for step in nv.range(10):
                    lap, stage = divmod(step, 3)
                    if bug != "no acquire":
                        empty[stage].try_wait(lap + (bug != "first lap"))
                    full[stage].expect(lefts[0], rights[0])
                    load_a.load(lefts[stage], full[stage], at=(step // 5 * 64, step % 5 * 16))
                    if bug != "missing load":
                        load_b.load(rights[stage], full[stage], at=(step % 5 * 16, 0))
        with nv.Warpgroup(128, name="consumer") as role:
            for tile in nv.range(2):
                total = nv.accumulator((64, 16))
                for k in nv.range(5):
                    lap, stage = divmod(5 * tile + k, 3)
                    full[stage].try_wait(k // 3 if bug == "phase lost" else lap)
                    total.mma(lefts[stage], rights[stage])
                    if bug != "early release":
                        nv.wait_wgmma()
                    if bug != "no release":
                        empty[stage].arrive(predicate=role.is_wg_primary)
                total.wait().store(out[64 * tile : 64 * tile + 64])

    kernel()


@computes(lambda x: x.sum(axis=0), integers((4, 128)))
def stream(x, out, *, bug):
    """A consumer that reads with its own threads."""
    tma = nv.TMA((1, 128), x)

    @nv.kernel(grid=1, block=256)
    def kernel():
        rows = nv.shared((2, 1, 128), nv.f32)
        ring = nv.Pipeline(2, release_by="warp")
        with nv.Warpgroup(0, name="producer"):
            if nv.elect():
                for i in nv.range(4):
                    stage = ring.acquire()
                    tma.load(rows[stage.index], stage, at=(i, 0))
                    ring.commit(stage)
        with nv.Warpgroup(128, name="consumer"):
            t, total = nv.thread_id.x - 128, nv.const(0.0, nv.f32)
            for _ in nv.range(5 if bug == "extra step" else 4):
                index = ring.wait()
                if bug == "early release":
                    ring.release()
                total += rows[index, 0, t]
                if bug != "early release":
                    ring.release()
            out[t] = total

    kernel()


@computes(product, LONG_A, LONG_B)
def multicast(a, b, out, *, bug):
    """Each of two blocks loads half of B into both."""
    load_a = nv.TMA.tiled(a, (64, 16))
    load_b = nv.TMA.tiled(b, (16, 16), multicast=nv.Peers(2))

    @nv.kernel(grid=2, block=256, cluster=2)
    def kernel():
        lefts, rights, top = load_a.shared_tiles(2), load_b.shared_tiles(2), 64 * nv.block_id.x
        ring = nv.Pipeline(2, multicast=bug != "local release")
        with nv.Warpgroup(0, name="producer"):
            if nv.elect():
                for k in nv.range(0, 80, 16):
                    stage = ring.acquire()
                    load_a.load(lefts[stage.index], stage, at=(top, k))
                    load_b.load(rights[stage.index], stage, at=(k, 0))
                    ring.commit(stage)
                if bug != "no drain":
                    ring.drain()
        with nv.Warpgroup(128, name="consumer"):
            total = nv.accumulator((64, 16))
            for _ in nv.range(5):
                index = ring.wait()
                total.mma(lefts[index], rights[index])
                nv.wait_wgmma()
                ring.release()
            total.wait().store(out[top : top + 64])

    kernel()


@computes(product, integers((256, 48), np.float16, 5), LONG_B[:48])
def ping_pong(a, b, out, *, bug):
    """Two consumers take turns at one ring. Every thread of the producer waits."""
    load_a, load_b = nv.TMA.tiled(a, (64, 16)), nv.TMA.tiled(b, (16, 16))

    @nv.kernel(grid=1, block=384)
    def kernel():
        lefts, rights = load_a.shared_tiles(2), load_b.shared_tiles(2)
        ring, turn = nv.Pipeline(2), nv.NamedBarrier(256, count=2)
        with nv.Warpgroup(0, name="producer") as role:
            for step in nv.range(12):
                stage = ring.acquire()
                if role.is_wg_primary:
                    load_a.load(lefts[stage.index], stage, at=(step // 3 * 64, step % 3 * 16))
                    load_b.load(rights[stage.index], stage, at=(step % 3 * 16, 0))
                    ring.commit(stage)
        with nv.Warpgroup(128, count=2, name="consumer") as role:
            ring.skip(3 * role.index)
            for tile in nv.range(role.index, 4, 2):
                if bug != "no turns" and tile > 0:
                    turn[role.index].sync()
                total = nv.accumulator((64, 16))
                for _ in nv.range(3):
                    index = ring.wait()
                    total.mma(lefts[index], rights[index])
                    nv.wait_wgmma()
                    ring.release()
                if bug != "no turns" and tile < 3:
                    turn[1 - role.index].arrive()
                ring.skip(3)
                total.wait().store(out[64 * tile : 64 * tile + 64])

    kernel()


@computes(lambda x: x.sum(axis=0), integers((3, 32)))
def split_sum(x, out, *, bug):
    """Blocks add to one row through TMA, which needs no order."""
    tma = nv.TMA((32,), out)

    @nv.kernel(grid=3, block=32)
    def kernel():
        row = nv.shared(32, nv.f32)
        row[nv.thread_id.x] = x[nv.block_id.x, nv.thread_id.x]
        nv.fence_proxy()
        nv.sync_block()
        if nv.elect():
            if bug == "first overwrites" and nv.block_id.x == 0:
                tma.store(row, at=(0,))
            else:
                tma.store(row, at=(0,), reduce="add")
            nv.commit_stores()
            nv.wait_stores()

    kernel()


@computes(lambda x: x + 1, integers(32))
def hand_over(x, out, *, bug):
    """Two warps of one warpgroup part ways, and meet at a named barrier."""

    @nv.kernel(grid=1, block=128)
    def kernel():
        lane, buffer = nv.lane_id(), nv.shared(32, nv.f32)
        ready = nv.NamedBarrier(96 if bug == "count" else 64)
        if nv.warp_id() == 0:
            ready.arrive() if bug == "arrive only" else ready.sync()
            out[lane] = buffer[lane] + 1
        if nv.warp_id() == 1:
            buffer[lane] = x[lane]
            ready.arrive()

    kernel()


@computes(lambda x: x + 1, integers(32))
def roles_meet(x, out, *, bug):
    """A block barrier in one role completes once the other role has exited."""

    @nv.kernel(grid=1, block=256)
    def kernel():
        buffer, done = nv.shared(32, nv.f32), nv.Mbarriers()
        done[0].init(128, predicate=nv.thread_id.x == 0)
        with nv.Warpgroup(0, name="idler"):
            if bug == "barrier in a role":
                done[0].try_wait(0)
        with nv.Warpgroup(128, name="worker"):
            t = nv.thread_id.x - 128
            if t < 32:
                buffer[t] = x[t]
            nv.sync_block()
            done[0].arrive()
            if t >= 96:
                out[t - 96] = buffer[t - 96] + 1

    kernel()


@computes(lambda x: x[::-1].copy(), integers((2, 32)))
def swap_blocks(x, out, *, bug):
    """Two blocks of a cluster trade rows through global memory."""
    mailbox = nv.scratch((2, 32), nv.f32)

    @nv.kernel(grid=2, block=32, cluster=2)
    def kernel():
        t, rank = nv.thread_id.x, nv.cluster_rank()
        mailbox[rank, t] = x[rank, t]
        if bug == "block barrier":
            nv.sync_block()
        else:
            if bug != "no arrive" or rank == 0:
                nv.arrive_cluster()
            nv.wait_cluster()
        out[rank, t] = mailbox[1 - rank, t]

    kernel()


@computes(lambda x: x.copy(), integers(2))
def signal_twice(x, out, *, bug):
    """A parity stays only until the next phase ends, so a signaller must hear back first."""

    @nv.kernel(grid=1, block=256)
    def kernel():
        ready, heard = nv.Mbarriers(), nv.Mbarriers()
        for barrier in (ready[0], heard[0]):
            barrier.init(1, predicate=nv.thread_id.x == 0)
        if nv.thread_id.x == 0:
            ready[0].arrive()
            heard[0].try_wait(0)
            ready[0].arrive()
        if nv.thread_id.x == 128:
            if bug == "answers early":
                heard[0].arrive()
            ready[0].try_wait(0)
            if bug != "answers early":
                heard[0].arrive()
            out[0], out[1] = x[0], x[1]

    kernel()


@computes(lambda x: x.copy(), integers(64))
def late_initialisation(x, out, *, bug):
    """nvdsl orders an initialisation before later statements, but not within its own."""

    @nv.kernel(grid=1, block=64)
    def kernel():
        t, meet = nv.thread_id.x, nv.Mbarriers()
        if x.shape[0] > nv.block_id.x:
            meet[0].init(64, predicate=t == 0)
            if bug != "unseen":
                nv.sync_block()
            meet[0].arrive()
        meet[0].try_wait(0)
        out[t] = x[t]

    kernel()
