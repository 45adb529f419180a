"""What the simulator tells about a correct kernel: progress and bank conflicts."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.sim import count_bank_conflicts
from nvdsl.sim.machine import progress


@nv.jit
def transpose(x, out, *, pitch=32, blocks=1):
    @nv.kernel(grid=blocks, block=(32, 32))
    def kernel():
        column, row, _ = nv.thread_id
        tile = nv.shared((32, pitch), nv.f32)
        tile[row, column] = x[row, column]
        nv.sync_block()
        out[row, column] = tile[column, row]

    kernel()


def arrays():
    return np.arange(1024, dtype=np.float32).reshape(32, 32), np.zeros((32, 32), np.float32)


@pytest.mark.parametrize(("pitch", "ways"), [(32, 32), (34, 2), (33, 1)])
def test_bank_conflicts_are_counted_by_line(pitch, ways):
    with count_bank_conflicts() as banks:
        transpose(*arrays(), pitch=pitch)
    found = {line.text[:4]: banks.passes[line] / banks.ideal[line] for line in banks.passes}
    assert found == {"tile": 1, "out[": ways}
    assert ("tile[column, row]" in str(banks)) == (ways > 1)


def test_a_short_launch_prints_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 1e9)
    transpose(*arrays())
    assert capsys.readouterr().err == ""


def test_an_endless_launch_says_so_and_stops_on_ctrl_c(capsys, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress.Progress, "advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        transpose(*arrays(), blocks=2**31 - 1)
    told = capsys.readouterr().err
    assert "0 of 2,147,483,647 blocks" in told and "hours left; Ctrl-C" in told
