"""Fit the constants of gemm's cost model.

    python scripts/fit_gemm_model.py sweep times.json    # on a GPU: about ten minutes
    python scripts/fit_gemm_model.py fit *.json          # anywhere: prints new Costs

The fit wants each estimate close, but above all the chosen configuration close to the fastest.
A second fit leaves out every fourth shape, to show how the model does on shapes it has not seen.
`nvdsl bench gemm --match fresh` times other shapes against cuBLAS.
"""

import argparse
import dataclasses
import json
import math
from functools import partial
from pathlib import Path

import numpy as np

import nvdsl as nv
from nvdsl import timing
from nvdsl.bench import gemm
from nvdsl.kernels.matmul import api, cost, model
from nvdsl.kernels.matmul.config import Config

SWEPT, CANDIDATES = 224, 16
SOFTNESS = 0.015  # estimates this close, relatively, share the choice


def swept_shapes():
    """Random ones, and the suite's, since few random ones are as large or as round."""
    return [*gemm.random_shapes(SWEPT, seed=0), *gemm.shapes()]


def candidates(shape):
    """The likeliest of each kind of schedule, and then the likeliest of the rest."""
    problem = cost.Problem(*shape)
    times = model.estimates(problem)
    ranked = [model.schedules()[i] for i in times.argsort() if times[i] < 1.25 * times.min()]
    kinds = {}
    for c in ranked:
        kinds.setdefault((c.rows, c.ping_pong, c.split, c.slices > 1, math.prod(c.cluster)), c)
    chosen = dict.fromkeys([*list(kinds.values())[: CANDIDATES // 2], *ranked])
    return [model.adapted(problem, c) for c in list(chosen)[:CANDIDATES]]


def matrices(m, n, k):
    import torch

    a, b, out = (torch.randn(s, device="cuda").bfloat16() for s in ((m, k), (n, k), (m, n)))
    return a, b.T, out


def measure(shape, contenders, **options):
    """Each contender's time, after cuBLAS's."""
    import torch

    contenders = {"cuBLAS": lambda a, b, out: torch.matmul(a, b, out=out), **contenders}
    return timing.compare(contenders, timing.rotation(*matrices(*shape)), **options)


@nv.replay
def run(a, b, out, *, config):
    api.run(a, b, out, (), None, config)


def swept(shape):
    contenders = {config: partial(run, config=config) for config in candidates(shape)}
    times = measure(shape, contenders, rounds=3, graph_seconds=0.002)
    peer = times.pop("cuBLAS").seconds * 1e9
    return shape, [(dataclasses.asdict(c), time.seconds * 1e9) for c, time in times.items()], peer


def sweep(path):
    records = []
    for shape in swept_shapes():
        records.append(swept(shape))
        path.write_text(json.dumps(records))
        print(len(records), *shape, flush=True)


def weight(shape):
    """Real models' shapes count for more, and most of all the large squares that people compare."""
    return 1 + 1.5 * (shape in set(gemm.shapes())) + 10 * (shape in ((4096,) * 3, (8192,) * 3))


class Sweep:
    """Arrays with an element for each measurement. Times are logarithms."""

    def __init__(self, records):
        shapes, timed = ([record[i] for record in records] for i in (0, 1))
        self.record = np.repeat(range(len(records)), [len(rows) for rows in timed])
        self.starts = np.searchsorted(self.record, range(len(records)))
        self.weights = np.array([weight(tuple(shape)) for shape in shapes])
        self.problems = cost.Problem(*np.array(shapes)[self.record].T)
        self.configs = cost.table([Config(**config) for rows in timed for config, _ in rows])
        self.measured = np.log([time for rows in timed for _, time in rows])
        self.loss = self.behind(self.measured)

    def behind(self, times):
        """How far each is behind its record's least."""
        return times - np.minimum.reduceat(times, self.starts)[self.record]

    def averages(self, values, weights):
        """One for each record."""
        return np.bincount(self.record, values * weights) / np.bincount(self.record, weights)

    def estimated(self, costs):
        return np.log(cost.estimate(self.problems, self.configs, costs))

    def residuals(self, costs):
        estimated, loss = self.estimated(costs), self.loss
        error = estimated - self.measured
        matters, chosen = np.exp(-4 * loss), np.exp(-self.behind(estimated) / SOFTNESS)
        ranking = (error - self.averages(error, matters)[self.record]) * np.sqrt(matters)
        regret = np.sqrt(1e-4 + 0.05 * self.averages(loss + 8 * loss**2, chosen))
        return np.concatenate([0.07 * error, 0.3 * ranking, 4 * self.weights * regret])

    def report(self, name, costs):
        losses = self.averages(self.loss, self.behind(self.estimated(costs)) == 0)
        print(f"{name}: {losses.mean():.1%} behind the fastest, at worst {losses.max():.1%}")


def fitted(sweep, restarts):
    from scipy.optimize import least_squares

    start, rng = np.log(dataclasses.astuple(cost.COSTS)), np.random.default_rng(0)

    def objective(point):
        return np.append(sweep.residuals(cost.Costs(*np.exp(point))), 0.03 * (point - start))

    starts = [start, *start + rng.normal(0, 0.3, (restarts, start.size))]
    with np.errstate(all="ignore"):  # the search backs away from a step that overflows
        fits = [
            least_squares(objective, x, loss="soft_l1", f_scale=0.15, max_nfev=40) for x in starts
        ]
    best = min(fits, key=lambda fit: fit.cost).x
    return cost.Costs(*(float(f"{constant:.3g}") for constant in np.exp(best)))


def fit(*paths):
    records = [record for path in paths for record in json.loads(path.read_text())]
    costs = fitted(Sweep(records), restarts=2)
    print(costs)
    Sweep(records).report("all shapes", costs)
    left_out = [record[0] for record in records[: len(records) // len(paths) : 4]]
    seen, unseen = ([r for r in records if (r[0] in left_out) == x] for x in (False, True))
    Sweep(unseen).report("unseen shapes", fitted(Sweep(seen), restarts=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["sweep", "fit"])
    parser.add_argument("paths", type=Path, nargs="+", help="fit takes one for each card")
    options = parser.parse_args()
    if options.step != "fit" and len(options.paths) > 1:
        parser.error(f"{options.step} writes one file")
    {"sweep": sweep, "fit": fit}[options.step](*options.paths)
