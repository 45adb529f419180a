"""Random sequences of tile operations give what NumPy gives, and the checker stays silent."""

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import nvdsl as nv
from nvdsl import tile

from .kernels import integers, one_block
from .seeded import SEEDED

pytestmark = pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
SIDE = 128
# Two shared tiles, two arrays, a fragment, and a tile that the loop fills ahead.
TARGETS = ("s0", "s1", "g0", "g1", "registers")
ends = st.tuples(st.sampled_from([*TARGETS, "staged"]), st.booleans())
steps = st.one_of(
    st.tuples(st.just("copy"), st.sampled_from(TARGETS), ends),
    st.tuples(st.just("fill"), st.sampled_from(TARGETS[:4]), st.integers(0, 2)),
    st.tuples(st.just("poke"), st.sampled_from(TARGETS[:4]), st.integers(0, SIDE - 1)),
    st.tuples(
        st.just("gemm"), st.sampled_from(["s0", "staged"]), st.sampled_from(["s1", "staged"])
    ),
).filter(lambda step: step[0] != "copy" or step[1] != step[2][0])
programs = st.tuples(
    st.lists(steps, min_size=1, max_size=5),
    st.integers(0, 3),
    st.integers(1, 3),
    st.fixed_dictionaries({"specialise": st.booleans(), "block": st.sampled_from([128, 256])}),
)


def in_numpy(program, trips, x, arrays):
    held = {"g0": arrays[0], "g1": arrays[1], "s0": x[0], "s1": x[1], "registers": x[2]}
    held = {name: values.astype(np.float64) for name, values in held.items()}
    total = np.zeros((SIDE, SIDE))
    for i in range(trips):
        held["staged"] = x[i].astype(np.float64)
        for kind, first, second in program:
            if kind == "copy":
                held[first] = (held[second[0]].T if second[1] else held[second[0]]).copy()
            elif kind == "fill":
                held[first][...] = second
            elif kind == "poke":
                held[first][second, 5] = 3
            else:
                total += held[first] @ held[second]
    return [held[name] for name in TARGETS], total


def check(problem):
    program, trips, stages, options = problem

    def body(x, g0, g1, out, total_out):
        held = {name: tile.shared((SIDE, SIDE), nv.f16) for name in ("s0", "s1", "staged")}
        held |= {"g0": g0, "g1": g1}
        tile.copy(x[0], held["s0"])
        tile.copy(x[1], held["s1"])
        registers, total = tile.load(x[2]), tile.fragment((SIDE, SIDE))
        for i in tile.pipelined(trips, num_stages=stages):
            tile.copy(x[i], held["staged"])
            for kind, first, second in program:
                if kind == "copy":
                    source = registers if second[0] == "registers" else held[second[0]]
                    source = source.T if second[1] else source
                    if first == "registers":
                        registers = tile.load(source)
                    else:
                        for _ in nv.range(1):  # so that this copy does not run ahead
                            tile.copy(source, held[first])
                elif kind == "fill":
                    tile.fill(held[first], second)
                elif kind == "gemm":
                    total = tile.gemm(held[first], held[second], total)
                elif nv.thread_id.x == 100:
                    held[first][second, 5] = 3
        for place, source in enumerate((held["s0"], held["s1"], registers)):
            tile.copy(source, out[place])
        tile.copy(total, total_out)

    x, arrays = integers((3, SIDE, SIDE)), integers((2, SIDE, SIDE), seed=1)
    expected, expected_total = in_numpy(program, trips, x, arrays)
    out, total = np.zeros_like(x), np.ones((SIDE, SIDE), np.float32)
    one_block(body, **options)(x, *arrays, out, total)
    np.testing.assert_array_equal([*out[:2], *arrays, out[2]], expected)
    np.testing.assert_array_equal(total, expected_total)


@settings(max_examples=4, **SEEDED)
@given(programs)
def test_programs(device, problem):
    check(problem)


@pytest.mark.parametrize("specialise", [False, True])
def test_four_multiplies_in_a_row_add_to_one_total(device, specialise):
    chain = [("gemm", a, b) for a in ("s0", "staged") for b in ("staged", "s1")]
    check((chain, 3, 2, {"block": 128, "specialise": specialise}))


def test_stages_that_nothing_reads_keep_their_memory(device):
    check(([("fill", "s1", 1)], 3, 3, {"block": 128, "specialise": True}))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(10))
def test_programs_widely(device, part):
    @seed(part)
    @settings(max_examples=15, **SEEDED)
    @given(programs)
    def sweep(problem):
        check(problem)

    sweep()
