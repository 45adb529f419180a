"""TMA stores that combine with what the array holds, which takes a tensor map of the right type."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nvdsl as nv

COMBINE = {"add": np.add, "min": np.minimum, "max": np.maximum, "xor": np.bitwise_xor}


@nv.jit
def fold(parts, out, *, how):
    tma = nv.TMA.tiled(out, (64, 32))

    @nv.kernel(grid=parts.shape[0], block=128)
    def kernel():
        writer = nv.TileWriter(tma)
        part = nv.Fragment.load(nv.Layout.accumulator(64, 64), parts[nv.block_id.x], at=(0, 0))
        writer.write(part, at=(0, 0), reduce=how)
        writer.drain()

    kernel()


@pytest.mark.parametrize(
    ("dtype", "how"),
    [
        (np.float32, "add"),
        (np.float16, "add"),
        (np.float16, "min"),
        (bfloat16, "add"),
        (bfloat16, "max"),
        (np.int32, "min"),
        (np.uint32, "xor"),
    ],
)
def test_blocks_combine_into_a_ragged_view(device, dtype, how):
    values = np.random.default_rng(0).integers(-20, 20, (4, 60, 64)).astype(dtype)
    parts, whole = values[1:, :50, :40], values[0]
    expected = whole.copy()
    expected[:50, :40] = COMBINE[how].reduce(values[:, :50, :40])
    fold(parts, whole[:50, :40], how=how)
    np.testing.assert_array_equal(whole, expected)


def test_an_f32_sum_keeps_subnormals(device):
    out = np.zeros((64, 64), np.float32)
    fold(np.full((1, 64, 64), 1e-40, np.float32), out, how="add")
    assert (out == np.float32(1e-40)).all()


@pytest.mark.parametrize(("dtype", "how"), [(np.float32, "max"), (np.uint32, "min")])
def test_what_the_hardware_cannot_combine_is_refused(dtype, how):
    with pytest.raises(nv.TraceError, match=f"reduce for .32 is '{how}'"):
        fold(np.zeros((1, 64, 64), dtype), np.zeros((64, 64), dtype), how=how)
