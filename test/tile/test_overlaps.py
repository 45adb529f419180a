"""Arguments that share memory give the sequential result, or are refused before the launch."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import gemm, integers, one_block, product, running_sum, shifted


@pytest.mark.parametrize("specialise", [False, True])
def test_a_loop_reads_what_it_has_written(device, specialise):
    launch = one_block(running_sum, specialise=specialise)
    x, out = np.zeros((2, 256, 8), np.float32)
    launch(x, out)
    assert out[::64, 0].tolist() == [0, 1, 1, 1]
    launch(x, x)
    assert x[::64, 0].tolist() == [0, 1, 2, 3]
    assert "TMA" in launch.compile(x, out).tree()


def test_a_block_orders_views_that_overlap_in_part(device):
    def body(x, out):
        tile.copy(tile.load(x).T, out)

    x = integers((72, 64), np.float32)
    expected = np.vstack([x[:8], x[:64].T])
    one_block(body)(x[:64], x[8:])
    np.testing.assert_array_equal(x, expected)


def test_two_outputs_are_written_in_order(device):
    def body(first, second):
        tile.copy(tile.fragment((64, 8), fill=1), first)
        tile.fill(second, 2)

    x = np.zeros((96, 8), np.float32)
    one_block(body)(x[:64], x[32:])
    assert x[::32, 0].tolist() == [1, 2, 2]


def test_blocks_may_work_in_place_on_their_own_tiles(device):
    x = integers((200, 8), np.float32)
    expected = 2 * x
    shifted(x, x, by=0)
    np.testing.assert_array_equal(x, expected)


def test_a_product_may_overwrite_the_rows_that_only_it_reads(device):
    a, b = integers((128, 32)), integers((32, 32), seed=1)
    expected = product(a, b)
    gemm(a, b, a)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: shifted(x[:, :8], x[:, :8], by=1),
        lambda x: shifted(x[8:, :8], x[:-8, :8], by=0),
        lambda x: gemm(x, integers((64, 64)), x),
    ],
    ids=["halo", "shifted view", "several blocks to a row"],
)
def test_a_race_between_blocks_is_refused(device, call):
    x = integers((136, 64))
    with pytest.raises(nv.ArgumentError, match="share memory, so one block may write") as caught:
        call(x)
    assert "tile.copy" in caught.value.line.text
    np.testing.assert_array_equal(x, integers((136, 64)))


def test_blocks_may_read_a_part_that_none_writes(device):
    @nv.jit
    def to_second_half(x, out):
        @tile.kernel(grid=2)
        def kernel():
            m = 64 * nv.block_id.x
            tile.copy(tile.load(x[m - 1 : m + 63]), out[m + 128 : m + 192])

        kernel()

    x = integers((256, 8), np.float32)
    to_second_half(x, x)
    np.testing.assert_array_equal(x[129:], x[:127])


def test_interleaved_views_do_not_overlap(device):
    x = integers((128, 16), np.float32)
    shifted(x[:, :8], x[:, 8:], by=1)
    np.testing.assert_array_equal(x[:-1, 8:], 2 * x[1:, :8])


def test_a_direct_copy_must_not_overwrite_its_source(device):
    launch, x = one_block(lambda x, out: tile.copy(x, out)), integers((72, 8))
    launch(x[:64], x[:64])
    with pytest.raises(nv.ArgumentError, match="go through tile.load"):
        launch(x[:64], x[8:])
    np.testing.assert_array_equal(x, integers((72, 8)))


@pytest.mark.gpu
def test_a_known_call_notices_that_its_arrays_now_overlap():
    import cupy

    launch, memory = one_block(running_sum), cupy.zeros((5, 256, 8), np.float32)
    for source, target in ((0, 1), (0, 2), (3, 3), (0, 4)):
        launch(memory[source], memory[target])
    apart, in_place = [0, 1, 1, 1], [0, 1, 2, 3]
    assert memory[1:, ::64, 0].tolist() == [apart, apart, in_place, apart]
