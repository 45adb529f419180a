"""Fragments that pass between the blocks of a cluster."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import integers


@pytest.mark.parametrize(
    ("blocks", "shape", "specialise"), [(3, (5, 7), False), (2, (1, 512), True), (1, (8, 8), False)]
)
def test_each_block_gets_all_fragments_in_order(device, blocks, shape, specialise):
    @nv.jit
    def gather(x, out):
        @tile.kernel(blocks, cluster=blocks, specialise=specialise)
        def kernel():
            for step in nv.range(len(x), unroll=1):
                own = tile.load(x[step, nv.block_id.x])
                for rank, (part, top) in enumerate(tile.all_gather((own, own.max()))):
                    tile.copy(part - top, out[nv.block_id.x, step, rank])

        kernel()

    x = integers((3, blocks, *shape), np.float32)
    gather(x, out := np.zeros((blocks, *x.shape), np.float32))
    assert (out == x - x.max(-1, keepdims=True)).all()


def test_narrow_types_are_refused():
    @nv.jit
    def gather(x):
        tile.kernel(2, cluster=2)(lambda: tile.all_gather(tile.load(x)))()

    with pytest.raises(nv.TraceError, match="takes one of f32, i32 and u32"):
        gather(np.zeros((8, 8), np.float16))
