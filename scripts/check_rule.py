"""Time gemm's likeliest configurations for one shape, beside the rule's estimates of them.

python scripts/check_rule.py M N K
"""

import argparse
from functools import partial

import numpy as np
import torch

import nvdsl as nv
from nvdsl import kernels, timing
from nvdsl.kernels.matmul import api, choice
from nvdsl.kernels.rule import ProductShape, extra_requests

LIKELIEST = 12
WAYS = ("whole", "cut level", "cut evenly")


def run(config, way, a, b, out):
    api.run(a, b, out, (), None, config, cuts=way > 0, evenly=way > 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("extents", type=int, nargs=3, help="M, N and K; the last a multiple of 8")
    m, n, k = parser.parse_args().extents
    rule, extra = choice.rule_for(True, True, False), extra_requests(2 * k)
    problem = ProductShape(n, k, 1, nv.multiprocessors(), (extra, extra))
    estimates = rule.times(np.array([float(m)]), problem)[..., 0]
    contenders = {"cuBLAS": lambda a, b, out: torch.mm(a, b, out=out), "gemm": kernels.gemm}
    for place in estimates.argsort(axis=None)[:LIKELIEST]:
        way, index = divmod(int(place), len(rule.tilings))
        name = f"{estimates[way, index] / 1e3:.1f} µs estimated: {WAYS[way]}, {rule.tilings[index]}"
        contenders[name] = partial(run, rule.tilings[index], way)
    a, b, out = (torch.randn(s, device="cuda").bfloat16() for s in ((m, k), (n, k), (m, n)))
    for name, time in timing.compare(contenders, timing.rotation(a, b.T, out), rounds=3).items():
        print(f"{time.seconds * 1e6:8.1f} µs  {name}")


if __name__ == "__main__":
    main()
