"""A stack of tiles lends its memory to an array."""

import numpy as np
import pytest

import nvdsl as nv


@nv.jit
def reverse(x, out, *, shape=(2, 128), synced=True):
    @nv.kernel(grid=1, block=128)
    def kernel():
        t, tiles = nv.thread_id.x, nv.shared_tile((2, 8, 64), nv.f16)
        spare = tiles.reuse(shape, nv.f32)
        tiles[0, t // 64, t % 64] = x[t]
        nv.sync_block()
        mirrored = tiles[0, 1 - t // 64, 63 - t % 64]
        if synced:
            nv.sync_block()
        spare[0, t] = mirrored
        out[t] = spare[0, t]

    kernel()


def test_both_views_share_memory(device):
    x, out = np.arange(128, dtype=np.float16), np.zeros(128, np.float32)
    reverse(x, out)
    assert (out == x[::-1]).all()


def test_misuse_is_reported():
    x, out = np.arange(128, dtype=np.float16), np.zeros(128, np.float32)
    with pytest.raises(nv.RaceError):
        reverse(x, out, synced=False)
    with pytest.raises(nv.TraceError, match="cannot be reused for 2,560 bytes"):
        reverse(x, out, shape=(5, 128))
