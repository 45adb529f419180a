"""Random loop nests of multiplies, under every option that moves work about."""

import random

import numpy as np

import nvdsl as nv
from nvdsl import tile

from .generator import small

DEPTH = 32


class Nest:
    """For each job, a sum over steps of `f(a @ b) @ c`, or of `a @ b`."""

    def __init__(self, seed):
        self.seed, pick = seed, random.Random(seed).choice
        ping_pong = pick([None, None, "multiplies", "tiles"])
        self.options = {
            "ping_pong": ping_pong,
            "block": 128 if ping_pong == "tiles" else pick([128, 256]),
            "specialise": ping_pong == "tiles" or pick([False, True]),
            "cluster": pick([1, 1, 2]),
        }
        self.rows, self.jobs, self.steps = pick([16, 64, 128]), pick([1, 3]), pick([0, 1, 2, 4])
        self.a = pick(["load", "copy", "load before", "copy before"])
        self.b, self.c = pick(["load", "copy"]), pick([None, "load", "copy", "b", "transposed"])
        self.stages = pick([1, 2, 3])
        self.extra = pick([None, "scale", "branch", "store", "fade", "skip", "two sums"])
        can_overlap = self.c and self.stages > 1 and self.extra not in ("skip", "two sums")
        self.overlap = bool(can_overlap) and pick([False, True])
        self.ending = pick(["copy", "add", "centre", "shared", "transposed"])

    def __str__(self):
        return str(vars(self))

    def _job(self, operations, job, steps, arrays):
        """The same code gives the kernel and what to expect of it, by `operations`."""
        a, b, c, scales, trace, out = arrays
        operand, gemm, store, zeros, loop = operations
        if "before" in self.a:
            left = operand(a[job, :, :DEPTH], self.a)
        acc = other = zeros((self.rows, DEPTH))
        for k in loop(steps):
            part = slice(DEPTH * k, DEPTH * k + DEPTH)
            if self.extra == "skip" and k == 1:
                continue
            now = left if "before" in self.a else operand(a[job, :, part], self.a)
            right = operand(b[part], self.b)
            last = right if self.c in ("b", None) else operand(c[part], self.c)
            if self.c is None and self.extra in (None, "skip", "two sums"):
                acc = gemm(now, right, acc)
            else:
                product = small(gemm(now, right, None))
                if self.extra == "scale":
                    product = product * operand(scales[k, None], "load")
                if self.extra == "branch" and k % 2:
                    product = -product
                if self.extra == "store":
                    store(product, trace[job, k], None)
                acc = -acc if self.extra == "fade" else acc
                if self.c is None:
                    acc = acc + product
                elif self.c == "transposed":
                    acc = gemm(last.T, product.astype(np.float16).T, acc.T).T
                else:
                    acc = gemm(product.astype(np.float16), last, acc)
            if self.extra == "two sums":
                other = gemm(now, right.T, other)
        acc = small(acc + other)
        if self.ending == "centre":
            acc = acc - acc[:1]
        if self.ending == "shared":
            acc = operand(acc, "round trip")
        if self.ending == "transposed":
            store(acc.T, out[job].T, None)
        else:
            store(acc, out[job], "add" if self.ending == "add" else None)

    def check(self):
        blocks, numbers = self.options["cluster"], np.random.default_rng(self.seed)
        count, total = blocks * self.jobs, DEPTH * max(self.steps, 1)
        shapes = (count, self.rows, total), (total, DEPTH), (total, DEPTH), (4, DEPTH)
        given = [numbers.integers(-2, 3, shape).astype(np.float16) for shape in shapes]
        shapes = (count, 4, self.rows, DEPTH), (count, self.rows, DEPTH)
        results, expected = ([np.ones(shape, np.float32) for shape in shapes] for _ in range(2))
        for job in range(count):
            self._job(IN_NUMPY, job, self.steps, given + expected)

        def loop(steps):
            overlap = self.overlap and self.c != "transposed"
            return tile.pipelined(steps, num_stages=self.stages, overlap=overlap)

        @nv.jit
        def launch(*arrays):
            @tile.kernel(grid=blocks, **self.options)
            def kernel():
                operations = _operand, tile.gemm, _store, tile.fragment, loop
                for i in nv.range(self.jobs):
                    self._job(operations, blocks * i + nv.block_id.x, self.steps, arrays)

            kernel()

        launch(*given, *results)
        for pair in zip(results, expected, strict=True):
            np.testing.assert_array_equal(*pair, str(self))


def _operand(source, way):
    if "load" in way:
        return tile.load(source)
    staged = tile.shared(source.shape, source.dtype)
    tile.copy(source, staged)
    return tile.load(staged) if way == "round trip" else staged


def _store(source, destination, reduce):
    tile.copy(source, destination, reduce=reduce)


def _store_in_numpy(source, destination, reduce):
    destination[...] = source + (destination if reduce else 0)


IN_NUMPY = (
    lambda source, way: source,
    lambda a, b, acc: a.astype(np.float32) @ b + (0 if acc is None else acc),
    _store_in_numpy,
    lambda shape: np.zeros(shape, np.float32),
    range,
)
