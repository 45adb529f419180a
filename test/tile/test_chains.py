"""Random loops of multiplies, which add to, scale and feed each other, give what NumPy gives."""

import random

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import one_block

pytestmark = pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
SIDE = 64
STAGED, SHARED, SUMS = ["first", "second"], ["first", "second", "fixed"], ["p", "q"]


def steps_of(draw):
    steps = []
    for _ in range(draw.randint(2, 6)):
        total, kinds = draw.choice(SUMS), ["add"] * 3 + ["scale", "feed", "if"]
        if all(total != step[1] for step in steps):  # later, it could leave a product unused
            kinds += ["set"] * 3
        a, b = draw.choice([*SHARED, "operand", "operand"]), draw.choice(SHARED)
        steps.append((draw.choice(kinds), total, a, b))
    return steps


def run(steps, held, i, gemm, half):
    """One iteration, on fragments or on NumPy's arrays."""
    held = dict(held)
    for kind, total, a, b in steps:
        if kind == "scale":
            held[total] = held[total] * held["signs"]
        elif kind == "feed":
            held["operand"] = half(held[total].clip(-2, 2))
        elif kind == "set":
            held[total] = gemm(held[a], held[b])
        else:
            result = held[total]
            if kind == "add" or i % 2 == 0:
                result = gemm(held[a], held[b], result)
            held[total] = result
    return held["p"], held["q"], held["operand"]


def check(steps, trips=3, stages=2, overlap=False, **options):
    def body(x, signs, out):
        tiles = {name: tile.shared((SIDE, SIDE), nv.f16) for name in SHARED}
        tile.copy(x[0, 0], tiles["fixed"])
        constants, operand = {**tiles, "signs": tile.load(signs)}, tile.load(x[0, 1])
        p, q = tile.fragment((SIDE, SIDE)), tile.fragment((SIDE, SIDE))
        for i in tile.pipelined(trips, num_stages=stages, overlap=overlap):
            for place, name in enumerate(STAGED):
                tile.copy(x[i + 1, place], tiles[name])
            held = {**constants, "p": p, "q": q, "operand": operand}
            p, q, operand = run(steps, held, i, tile.gemm, lambda x: x.astype(nv.f16))
        for place, result in enumerate((p, q, operand)):
            tile.copy(result, out[place])

    draw = np.random.default_rng(0)
    x = draw.integers(-2, 3, (trips + 1, 2, SIDE, SIDE)).astype(np.float16)
    signs, out = draw.choice(np.float32([-1, 1]), (SIDE, 1)), np.ones((3, SIDE, SIDE), np.float32)
    one_block(body, **options)(x, signs, out)
    exact = x.astype(np.float64)
    carried = *np.zeros((2, SIDE, SIDE)), exact[0, 1]
    for i in range(trips):
        names = "p", "q", "operand", *SHARED, "signs"
        held = dict(zip(names, (*carried, *exact[i + 1], exact[0, 0], signs), strict=True))
        carried = run(steps, held, i, lambda a, b, total=0: total + a @ b, np.asarray)
    np.testing.assert_array_equal(out, carried)


def check_random(seed):
    draw = random.Random(seed)
    steps, trips, stages = steps_of(draw), draw.randint(0, 4), draw.randint(2, 3)
    options = {"specialise": draw.random() < 0.5, "block": draw.choice([128, 128, 256])}
    try:
        check(steps, trips, stages, overlap=draw.random() < 0.5, **options)
    except nv.TraceError as error:
        if "multiplies cannot overlap" not in str(error):
            raise
        check(steps, trips, stages, **options)


def test_an_overlapped_multiply_takes_a_carried_operand(device):
    scaled_sum = [("scale", "q", None, None), ("add", "q", "operand", "second")]
    steps = [("set", "p", "fixed", "first"), *scaled_sum, ("feed", "p", None, None)]
    check(steps, overlap=True)


@pytest.mark.parametrize("seed", range(6))
def test_chain(device, seed):
    check_random(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 150))
def test_more_chains(device, seed):
    check_random(seed)
