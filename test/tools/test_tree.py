"""The tree view of low-level kernels and of tile kernels."""

import re
import sys

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile


@nv.jit
def two_kernels(x, out):
    @nv.kernel(grid=(2, 3), block=256)
    def roles():
        staged, ready = nv.shared(64, nv.f32), nv.Mbarriers(2)
        ready[0].init(128, predicate=nv.thread_id.x == 0)
        with nv.Warpgroup(0, name="writer"):
            for i in nv.range(0, 64, 16):
                if nv.thread_id.x == 0:
                    staged[i] = x[0, i]
                else:
                    print(i)
            ready[0].arrive()
        with nv.Warpgroup(128, name="reader"):
            ready[0].try_wait()

    @tile.kernel(grid=1, specialise=True)
    def tiles():
        part = tile.shared((64, 16), nv.f32)
        for n in tile.pipelined(0, 64, 16, num_stages=3):
            tile.copy(x[:, n : n + 16], part)
            tile.copy(tile.load(part) * 2, out[:, n : n + 16])

    roles()
    tiles()


EXPECTED = """\
two_kernels(f32[64, 64], f32[64, 64])
├── launch roles: grid 2 x 3, block 256
│   ├── shared memory: 272 of 232,448 bytes
│   │   ├── ██████████████████████··       0 +256     staged
│   │   └── ······················██     256 +16      ready
│   ├── init barrier, sync block
│   ├── role writer: warpgroup 0
│   │   ├── loop of 4
│   │   │   ├── if
│   │   │   │   └── load, store
│   │   │   └── else
│   │   │       └── print
│   │   └── arrive
│   └── role reader: warpgroup 1
│       └── wait
├── tensor map
└── launch tiles: grid 1, block 256
    ├── shared memory: 12,336 of 232,448 bytes
    │   ├── ███████████████████████·       0 +12,288  part
    │   ├── ·······················█  12,288 +24      part.full
    │   └── ·······················█  12,312 +24      part.empty
    ├── barriers for part
    ├── prefetch the tensor maps
    ├── role producer: warpgroup 1
    │   └── one thread
    │       └── pipelined loop of 4, 3 stages
    │           ├── acquire part
    │           ├── copy x -> part (TMA)
    │           └── commit part
    └── role consumer: warpgroup 0
        └── pipelined loop of 4, 3 stages
            ├── wait for part
            ├── load part
            ├── release part
            ├── compute
            └── copy f32[64, 16] -> out (threads)"""


@pytest.fixture(scope="module")
def arrays():
    return np.ones((64, 64), np.float32), np.zeros((64, 64), np.float32)


@pytest.fixture(scope="module")
def compiled(arrays):
    return two_kernels.compile(*arrays)


def without_lines(tree):
    return re.sub(r" +test_tree\.py:.*", "", tree)


def test_structure(compiled):
    assert without_lines(compiled.tree()) == EXPECTED


def test_each_node_quotes_its_line(compiled):
    tree = compiled.tree()
    assert re.search(r"load, store +test_tree\.py:\d+  staged\[i\] = x\[0, i\]\n", tree)
    assert re.search(r"part \(TMA\) +test_tree\.py:\d+  tile\.copy\(x\[", tree)


def test_depth(compiled):
    assert without_lines(compiled.tree(1)).splitlines()[1:] == [
        "├── launch roles: grid 2 x 3, block 256 (+13)",
        "├── tensor map",
        "└── launch tiles: grid 1, block 256 (+19)",
    ]
    assert compiled.tree(0) == "two_kernels(f32[64, 64], f32[64, 64]) (+35)"
    with pytest.raises(nv.ArgumentError, match="depth is -1"):
        compiled.tree(-1)


def test_colour_only_on_a_terminal(compiled, monkeypatch):
    plain = compiled.tree()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = compiled.tree()
    assert coloured != plain == re.sub(r"\x1b\[[\d;]+m", "", coloured)
    monkeypatch.setenv("NO_COLOR", "1")
    assert compiled.tree() == plain


def test_the_setting_prints_instead_of_running(arrays, monkeypatch, capsys):
    monkeypatch.setenv("MLIR_NVDSL_PRINT_IR", "tree")
    two_kernels(*arrays)
    assert without_lines(capsys.readouterr().out) == EXPECTED + "\n"
    assert not arrays[1].any()
