"""Each hard limit is refused before a launch, with the user's line, the value and the rule."""

import numpy as np
import pytest

import nvdsl as nv

HALVES = np.zeros((128, 128), np.float16)


def refusal(host, kernel=None, array=HALVES, **launch):
    """`host(x)` runs in the host function, and `kernel` gets what it returns."""

    @nv.jit
    def function(x):
        made = host(x)
        nv.kernel(**{"grid": 1, "block": 128, **launch})(kernel or (lambda _: None))(made)

    with pytest.raises(nv.Error) as caught:
        function(array)
    assert caught.value.line.file == __file__
    return caught.value.message


def tiled(x):
    return nv.TMA.tiled(x, (64, 64))


def bar():
    return nv.Mbarriers()[0]


def tile(*shape, dtype=nv.f16):
    return nv.shared_tile(shape, dtype)


@pytest.mark.parametrize(
    "host, array, words",
    [
        (tiled, np.zeros((128, 100), "f2"), "200-byte stride"),
        (tiled, HALVES[:, ::2], "stride of 2 elements"),
        (tiled, HALVES[::-1], "-256-byte stride"),
        (tiled, HALVES[:, 1:], "2 bytes past a 16-byte boundary"),
        (tiled, HALVES[:0], "every extent must be 1 to 2^31"),
        (lambda x: nv.TMA((1,) * 5 + (8,), x), np.zeros((1,) * 5 + (8,), "f2"), "rank 6"),
        (lambda x: nv.TMA((8,), x), HALVES, "its array has rank 2"),
        (lambda x: nv.TMA((257, 8), x), HALVES, "1 to 256"),
        (lambda x: nv.TMA((8, 4), x), HALVES, "rows of 8 bytes"),
        (lambda x: nv.TMA((8, 64), x, swizzle=64), HALVES, "at most 64"),
        (lambda x: nv.TMA((8, 16), x, swizzle=128), HALVES, "would pad"),
        (lambda x: nv.TMA((8, 16), x, swizzle=16), HALVES, "swizzle is 16"),
    ],
)
def test_tensor_maps(host, array, words):
    assert words in refusal(host, lambda tma: tma.prefetch(), array)


def manual(offset):
    return nv.get_dynamic_shared_memory((64, 64), nv.f16, offset)


@pytest.mark.parametrize(
    "kernel, words",
    [
        (lambda tma: tma.load(tile(64, 64), bar(), at=(2**31, 0)), "must fit 32 bits"),
        (lambda tma: tma.store(tile(64, 64), at=(-1, 0)), "negative only on a load"),
        (lambda tma: tma.load(tile(64, 64), bar(), at=(0, 4)), "8 bytes into a row"),
        (lambda tma: tma.load(tile(64, 32), bar(), at=(0, 0)), "not laid out"),
        (lambda tma: tma.load(tile(96, 64), bar(), at=(0, 0)), "whole number of TMA boxes"),
        (lambda tma: tma.load(tile(64, 64, dtype=nv.bf16), bar(), at=(0, 0)), "cannot convert"),
        (lambda tma: tma.load(tile(64, 64), bar(), at=(0, 0), multicast=3), "cluster of 1"),
        (lambda tma: tma.load(manual(128), bar(), at=(0, 0)), "multiple of 1024"),
        (lambda _: manual(9000), "passes the end"),
        (lambda _: nv.shared(232_448, nv.u8), "a block has 232,448"),
        (lambda _: (nv.shared(232_448 - 16384, nv.u8), nv.Mbarriers()) and None, "232,456 bytes"),
        (lambda _: bar().init(0), "count is 0"),
        (lambda _: bar().init(2**20), "1 to 1,048,575"),
        (lambda _: bar().arrive(2**20), "1,048,576 bytes"),
        (lambda _: bar().arrive(peer=1), "no block of rank 1"),
        (lambda _: nv.Mbarriers(2)[2], "barrier 2 does not exist"),
        (lambda _: nv.NamedBarrier(48), "multiple of 32"),
        (lambda _: nv.NamedBarrier(32, count=16), "17 named barriers"),
        (lambda _: nv.accumulator((96, 64)), "M = 96"),
        (lambda _: nv.accumulator((64, 12)), "N = 12"),
        (lambda _: nv.accumulator((64, 264)), "N = 264"),
        (lambda _: nv.accumulator((64, 40), nv.i32), "multiple of 16"),
        (lambda _: nv.accumulator((64, 64), nv.f16), "f32 or i32"),
        (lambda _: nv.matmul_async(tile(64, 24), tile(24, 64)), "K = 24"),
        (lambda _: nv.matmul_async(tile(64, 32), tile(64, 64)), "shapes disagree"),
        (lambda _: nv.matmul_async(*[tile(64, 64, dtype=nv.e4m3)] * 2), "only 16-bit"),
        (lambda _: tile(64, 64)[4:12], "multiple, as in 64 * i"),
        (lambda tma: tma.load(tile(64, 64), bar(), at=(None, 0)), "integer, not None"),
        (lambda tma: tma.load(tile(64, 64), bar(), at=(0, 0), multicast=1.5), "integer, not 1.5"),
        (lambda tma: nv.TileWriter(tma).write(tile(64, 64), (0, 0)), "takes a fragment"),
        (lambda _: bar().try_wait(0.5), "integer, not 0.5"),
        (lambda _: bar().expect(128), "arrive takes bytes"),
        (lambda _: nv.Pipeline(2).skip(0.5), "integer, not 0.5"),
        (lambda _: nv.Pipeline(2).commit(0), "the stage that acquire returned"),
        (lambda _: nv.NamedBarrier(64, count=0), "at least 1"),
        (lambda _: nv.const(1.5, nv.i32), "integer, not 1.5"),
        (lambda _: nv.Warpgroup(0, 20), "24 to 256"),
        (lambda _: nv.Warpgroup(0, 100), "steps of 8"),
        (lambda _: nv.Warpgroup(64), "multiple of 128"),
        (lambda _: nv.Warpgroup(128), "block's 128 threads"),
    ],
)
def test_inside_a_kernel(kernel, words):
    assert words in refusal(tiled, kernel, smem=16384)


@pytest.mark.parametrize(
    "launch, words",
    [
        ({"block": 1025}, "1025 threads"),
        ({"block": (1, 1, 65)}, "65 threads in z"),
        ({"grid": (1, 65_536)}, "y must be 0 to 65,535"),
        ({"grid": 3, "cluster": 2}, "x = 3 is no multiple of 2"),
        ({"grid": 16, "cluster": 16}, "large_cluster=True"),
        ({"grid": 32, "cluster": 32, "large_cluster": True}, "32 blocks"),
        ({"smem": 232_449}, "232,449 bytes"),
    ],
)
def test_launches(launch, words):
    assert words in refusal(lambda x: x, **launch)


def test_a_store_cannot_pass_the_edge_of_a_slice():
    def store(tma):
        tma.store(tile(64, 64), at=(0, 64))

    assert "rows have 200 bytes" in refusal(tiled, store, HALVES[:, :100])


def test_too_many_parameters():
    def prefetch(maps):
        for tma in maps:
            tma.prefetch()

    assert "32,764" in refusal(lambda x: [tiled(x) for _ in range(256)], prefetch)


def test_roles_cannot_ask_for_more_registers_than_the_block_has():
    def roles(_):
        with nv.Warpgroup(0, 40):
            pass
        with nv.Warpgroup(128, 240, count=2):
            pass

    assert "40/240/240" in refusal(lambda x: x, roles, block=384)


def test_a_serialised_wgmma_is_a_warning(cache_dir):
    def talkative(c):
        @nv.kernel(grid=1, block=128)
        def kernel():
            total = nv.matmul_async(tile(64, 64), tile(64, 64))
            print("started")
            total.store(c)

        kernel()

    for _ in ("cold", "from the disk"):
        with pytest.warns(nv.PerformanceWarning, match="C75"):
            nv.jit(talkative).compile(np.zeros((64, 64), np.float32))


def test_an_instruction_that_hopper_lacks_does_not_end_the_process():
    from mlir.dialects import nvvm

    @nv.jit
    def blackwell():
        @nv.kernel(grid=1, block=32)
        def kernel():
            nvvm.tcgen05_relinquish_alloc_permit()

        kernel()

    with pytest.raises(nv.CompileError, match="tcgen05"):
        blackwell.compile()
