"""Fit the constants of gemm's cost model.

    python benchmarks/fit_gemm_model.py sweep times.json    # on a GPU: about ten minutes
    python benchmarks/fit_gemm_model.py fit times.json      # anywhere: prints new Costs

The fit wants each estimate close, but above all the chosen configuration close to the fastest.
A second fit leaves out every fourth shape, to show how the model does on shapes it has not seen.
"""

import argparse
import dataclasses
import json
import random
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from nvdsl import timing
from nvdsl.kernels.matmul import api, model
from nvdsl.kernels.matmul.config import Config

SHAPES, CANDIDATES = 80, 12
SOFTNESS = 0.015  # estimates this close, relatively, share the choice


def shapes():
    draw = random.Random(0)
    while True:
        m, n, k = (8 * round(2 ** draw.uniform(*powers)) for powers in ((0, 10), (5, 12), (5, 12)))
        if m * n * k < 2**40 and n * k < 2**29:
            yield m, n, k if draw.random() < 0.2 else -(-k // 64) * 64


def sweep(path):
    rng, records = np.random.default_rng(0), []
    for (m, n, k), _ in zip(shapes(), range(SHAPES), strict=False):
        problem = model.Problem(m, n, k)
        fitting = [config for config in model.schedules() if model.suits(problem, config)]
        likely = sorted(fitting, key=lambda config: model.estimate(problem, config))
        configs = [model.with_cache_policy(problem, c) for c in likely[: 3 * CANDIDATES : 3]]
        a, b = (rng.standard_normal((rows, k), np.float32).astype(bfloat16) for rows in (m, n))
        contenders = {c: lambda *arrays, c=c: api.run(*arrays, (), None, c) for c in configs}
        inputs = timing.rotation(a, b.T, np.empty((m, n), bfloat16))
        times = timing.compare(contenders, inputs, rounds=5, graph_seconds=0.005)
        rows = [(dataclasses.asdict(config), time.seconds * 1e9) for config, time in times.items()]
        records.append(((m, n, k), rows))
        path.write_text(json.dumps(records))
        print(len(records), m, n, k, flush=True)


def logs(record, costs):
    """The logarithms of each configuration's estimated and measured time."""
    problem, rows = model.Problem(*record[0]), record[1]
    estimates = [model.estimate(problem, Config(**config), costs) for config, _ in rows]
    return np.log(estimates), np.log([time for _, time in rows])


def residuals(record, costs):
    estimated, measured = logs(record, costs)
    error, loss = estimated - measured, measured - measured.min()
    matters, chosen = np.exp(-4 * loss), np.exp((estimated.min() - estimated) / SOFTNESS)
    ranking = (error - np.average(error, weights=matters)) * np.sqrt(matters)
    regret = np.sqrt(1e-4 + 0.05 * np.average(loss, weights=chosen))
    return [*0.3 * error, *0.7 * ranking, 4 * regret]


def fitted(records, restarts):
    from scipy.optimize import least_squares

    start, rng = np.log(dataclasses.astuple(model.COSTS)), np.random.default_rng(0)

    def objective(point):
        costs = model.Costs(*np.exp(point).tolist())
        each = (x for record in records for x in residuals(record, costs))
        return [*each, *0.03 * (point - start)]

    starts = [start, *start + rng.normal(0, 0.3, (restarts, start.size))]
    fits = [least_squares(objective, x, loss="soft_l1", f_scale=0.15, max_nfev=40) for x in starts]
    best = min(fits, key=lambda fit: fit.cost).x
    return model.Costs(*(float(f"{constant:.3g}") for constant in np.exp(best)))


def report(name, records, costs):
    pairs = [logs(record, costs) for record in records]
    losses = [measured[estimated.argmin()] - measured.min() for estimated, measured in pairs]
    print(f"{name}: {np.mean(losses):.1%} behind the fastest, at worst {max(losses):.1%}")


def fit(path):
    records = json.loads(path.read_text())
    costs = fitted(records, restarts=2)
    print(costs)
    report("all shapes", records, costs)
    unseen = records[::4]
    report("unseen shapes", unseen, fitted([r for r in records if r not in unseen], restarts=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["sweep", "fit"])
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    {"sweep": sweep, "fit": fit}[options.step](options.path)
