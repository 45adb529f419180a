"""Random tile programs. Each step is drawn, computed with NumPy, and later replayed in a kernel.

All values are small whole numbers, so the two must agree exactly.
"""

import math
import random

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import nvdsl as nv
from nvdsl import tile

EXTENTS = (1, 2, 3, 8, 12, 16, 24, 37, 64, 64, 96, 128)
MOST_ELEMENTS = 96 * 128
DTYPES = (np.float16, np.float32, np.int32, np.int8, bfloat16)
MULTIPLIED = (np.float16, np.float16, bfloat16, np.float32, np.int8, float8_e4m3fn)


def small(x):
    return x % 7 - 3


def first_nonzero(a, b):
    return nv.where(a != 0, a, b)


def padded(array, corner, shape, fill=0):
    places = np.ix_(*(np.arange(at, at + n) for at, n in zip(corner, shape, strict=True)))
    inside = math.prod((0 <= at) & (at < n) for at, n in zip(places, array.shape, strict=True))
    wrapped = tuple(at % n for at, n in zip(places, array.shape, strict=True))
    return np.where(inside, array[wrapped].astype(np.int32), fill)


def windows(corner, shape, zero):
    """`zero` is a run-time multiple of 16, so the slices may start before their array."""
    return tuple(slice(zero + at, zero + at + n) for at, n in zip(corner, shape, strict=True))


class Program:
    def __init__(self, seed, length=7):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.options = {
            "block": self.pick(128, 128, 256, 384),
            "specialise": self.pick(False, True),
        }
        self.arrays, self.values, self.steps = [], [], []
        self.load()
        moves = [
            self.transpose,
            self.reshape,
            self.slice,
            self.concatenate,
            self.view,
            self.element,
        ]
        folds = [self.reduce, self.reduce, self.scan, self.sort]
        others = [self.load, self.arithmetic, self.arithmetic, self.through_shared, self.gather]
        control = [self.gemm, self.gemm, self.branch, self.loop, self.pipelined_loop]
        while len(self.steps) < length:
            self.pick(*moves, *folds, *others, *control)()
        self.expected = [self.store(i) for i in range(length // 2, length)]

    def __str__(self):
        steps = zip(self.steps, self.values, strict=False)
        return f"{self.options}: " + ", ".join(f"{name} {x.shape}" for (name, _), x in steps)

    def pick(self, *choices):
        return self.random.choice(choices)

    def operand(self, rank=None):
        """A recent value, for preference."""
        found = [i for i, x in enumerate(self.values) if rank in (None, x.ndim)]
        i = self.pick(*found, *found[-2:] * 2)
        return i, self.values[i], self.random.randrange(self.values[i].ndim)

    def add(self, name, expected, step):
        if expected.size <= MOST_ELEMENTS:
            self.values.append(expected.astype(np.int32))
            self.steps.append((name, step))

    def array(self, shape, dtype=None):
        values = self.numbers.integers(-3, 4, shape).astype(dtype or self.pick(*DTYPES))
        self.arrays.append(np.asfortranarray(values) if self.random.random() < 0.25 else values)
        return len(self.arrays) - 1

    def around(self, shape, dtype=None):
        """An array that a tile of `shape` mostly covers, and the tile's corner."""
        corner = [self.pick(0, 0, 0, 8, -8, 1) if n > 8 else 0 for n in shape]
        return self.array([n + self.pick(0, 0, 16, -1) * (n > 8) for n in shape], dtype), corner

    def loaded(self, shape):
        (at, corner), fill = self.around(shape), self.pick(0, 0, 2)

        def step(arrays, zero):
            return tile.load(arrays[at][windows(corner, shape, zero)], shape, fill=fill).astype(
                nv.i32
            )

        return padded(self.arrays[at], corner, shape, fill), step

    def load(self):
        rank = self.pick(2, 2, 3) if self.values else 2
        shape = (*[self.pick(2, 3)] * (rank - 2), self.pick(*EXTENTS[:-1]), self.pick(*EXTENTS))
        expected, step = self.loaded(shape)
        self.add("load", expected, lambda v, *given: step(*given))

    def arithmetic(self):
        i, x, axis = self.operand()
        fits = [j for j, y in enumerate(self.values) if broadcasts(x.shape, y.shape)]
        j = self.pick(*fits)
        index = np.indices(x.shape)[axis]

        def step(v, *_):
            return small(nv.where(v[i].indices(axis) % 3 == 0, v[i] * v[j], v[j] - v[i] + 1))

        y = self.values[j]
        self.add("arithmetic", small(np.where(index % 3 == 0, x * y, y - x + 1)), step)

    def transpose(self):
        i, x, _ = self.operand()
        order = self.random.sample(range(x.ndim), x.ndim)[:: self.pick(1, -1)]
        order = order[::-1] if order == sorted(order) else order
        self.add("transpose", x.transpose(order), lambda v, *_: v[i].transpose(order))

    def reshape(self):
        i, x, _ = self.operand()
        shape = []
        for _ in range(self.pick(0, 1, 1, 2)):
            rest = x.size // math.prod(shape)
            shape.append(self.pick(*(n for n in range(1, min(rest, 128) + 1) if rest % n == 0)))
        self.add("reshape", x.reshape(*shape, -1), lambda v, *_: v[i].reshape(*shape, -1))

    def slice(self):
        i, x, _ = self.operand()
        key = tuple(
            self.pick(
                slice(None),
                slice(n // 2, None),
                slice(None, n // 2 + 1),
                slice(self.random.randrange(n), None, self.pick(1, 2, 3, -1)),
            )
            for n in x.shape
        )
        self.add(f"slice {key}", x[key], lambda v, *_: v[i][key])

    def concatenate(self):
        i, x, axis = self.operand()
        half = (*[slice(None)] * axis, slice(None, self.pick(x.shape[axis] // 2 + 1, None)))
        expected = np.concatenate([x, -x[half]], axis)
        self.add("concatenate", expected, lambda v, *_: tile.concatenate([v[i], -v[i][half]], axis))

    def view(self):
        i, x, _ = self.operand()
        pairs = [
            (np.int32, np.int16),
            (np.int16, np.int8),
            (np.int8, np.int32),
            (np.int16, np.int32),
        ]
        old, new = self.pick(*pairs[: 4 if x.shape[-1] % 4 == 0 else 2])
        expected = small(np.ascontiguousarray(x, old).view(new).astype(np.int32))
        self.add("view", expected, lambda v, *_: small(v[i].astype(old).view(new).astype(nv.i32)))

    def element(self):
        i, x, _ = self.operand()
        at, moves = tuple(map(self.random.randrange, x.shape)), self.pick(0, 1)

        def step(v, arrays, zero):
            return small(v[i] + v[i][(at[0] + zero if moves else at[0], *at[1:])])

        self.add("element", small(x + x[at]), step)

    def reduce(self):
        i, x, axis = self.operand()
        name = self.pick("sum", "max", "min", "argmax", "first")
        dtype = self.pick(np.int32, np.float32, np.float16)

        def step(v, *_):
            y = v[i].astype(dtype)
            folded = (
                tile.reduce(y, first_nonzero, axis) if name == "first" else getattr(y, name)(axis)
            )
            return small(folded.astype(nv.i32))

        if name == "first":
            expected = np.take_along_axis(x, (x != 0).argmax(axis, keepdims=True), axis)
        else:
            expected = getattr(x, name)(axis, keepdims=True)
        self.add(f"{name} {axis}", small(expected), step)

    def scan(self):
        i, x, axis = self.operand()
        if self.pick(False, True):
            self.add(
                f"cumsum {axis}", small(x.cumsum(axis)), lambda v, *_: small(v[i].cumsum(axis))
            )
            return
        state, states = 0, []
        for part in np.moveaxis(x, axis, 0):
            state = ((part % 2 + 1) * state + part) % 7
            states.append(state)

        def then(f, g):
            return f[0] * g[0] % 7, (f[1] * g[0] + g[1]) % 7

        def step(v, *_):
            return tile.scan((v[i] % 2 + 1, v[i] % 7), then, axis)[1] - 3

        self.add(f"recurrence {axis}", np.moveaxis(np.array(states), 0, axis) - 3, step)

    def sort(self):
        (i, x, axis), descending = self.operand(), self.pick(False, True)
        if x.size > 2048:
            return
        order = np.argsort(-x if descending else x, axis, kind="stable")

        def step(v, *_):
            keys, places = tile.sort((v[i], v[i].indices(axis)), axis, descending=descending)
            return small(keys + places)

        self.add(f"sort {axis}", small(np.take_along_axis(x, order, axis) + order), step)

    def through_shared(self):
        (i, x, _), dtype = self.operand(2), self.pick(*DTYPES)
        top = self.pick(0, x.shape[0] // 2)

        def step(v, *_):
            staging = tile.shared(x.shape, dtype)
            tile.copy(v[i], staging)
            return tile.load(staging[top:].T).astype(nv.i32)

        self.add("through shared", x[top:].T, step)

    def gather(self):
        (i, x, _), columns = self.operand(2), self.pick(*EXTENTS)
        at, staged = self.array((5, columns)), self.pick(False, True)
        rows = x[:, 0] * 3  # some count from the end, and some lie outside
        expected = np.where(((rows >= -5) & (rows < 5))[:, None], self.arrays[at][rows % 5], 0)

        def step(v, arrays, zero):
            source = arrays[at][v[i][:, :1] * 3, :]
            if staged:
                staging = tile.shared(expected.shape, arrays[at].dtype)
                tile.copy(source, staging)
            return tile.load(staging if staged else source).astype(nv.i32)

        self.add("gather", expected, step)

    def gemm(self):
        (i, x, _), dtype = self.operand(2), self.pick(*MULTIPLIED)
        columns, swapped = self.pick(*EXTENTS), self.pick(False, True)
        if max(x.shape) > 128:
            return
        other, load = self.loaded((x.shape[1], columns))
        ways = [self.pick("fragment", "shared", "shared.T") for _ in range(2)]

        def placed(fragment, way):
            if way == "fragment":
                return fragment
            if way == "shared":
                staging = tile.shared(fragment.shape, dtype)
            else:
                staging = tile.shared(fragment.shape[::-1], dtype).T
            tile.copy(fragment, staging)
            return staging

        def step(v, *given):
            a, b = (
                placed(y.astype(dtype), way)
                for y, way in zip((v[i], load(*given)), ways, strict=True)
            )
            return small((tile.gemm(b.T, a.T) if swapped else tile.gemm(a, b)).astype(nv.i32))

        expected = small(x @ other)
        self.add(f"gemm {dtype.__name__} {ways}", expected.T if swapped else expected, step)

    def branch(self):
        (i, x, axis), taken = self.operand(), self.pick(0, 1)

        def step(v, arrays, zero):
            y = v[i]
            if zero == 1 - taken:
                y = small(y.max(axis) - y.T.T)
            return y

        self.add("branch", small(x.max(axis, keepdims=True) - x) if taken else x, step)

    def loop(self):
        (i, x, axis), trips = self.operand(), self.pick(0, 1, 3)
        flip = (*[slice(None)] * axis, slice(None, None, -1))
        for _ in range(trips):
            x = small(x[flip] + x.sum(axis, keepdims=True))

        def step(v, arrays, zero):
            y = v[i]
            for _ in nv.range(zero + trips):
                y = small(y[flip] + y.sum(axis))
            return y

        self.add("loop", x, step)

    def pipelined_loop(self):
        """A product over K, whose A may be gathered, cut short or filled in pieces."""
        rows, columns, depth = self.pick(16, 64, 64, 128), self.pick(8, 32, 64), self.pick(32, 64)
        trips, stages = self.pick(0, 1, 2, 5), self.pick(1, 2, 3)
        way, end = (
            self.pick("whole", "gather", "cut", "pieces", "load"),
            self.random.randrange(rows),
        )
        twice = stages > 1 and self.pick(False, True)
        total = max(trips * depth - self.pick(0, 8), 8)
        a, b = (self.array(shape, np.float16) for shape in ((rows, total), (total, columns)))
        left, right = (self.arrays[at].astype(np.int32) for at in (a, b))
        left = left[::-1] if way == "gather" else left
        left = left * (np.arange(rows)[:, None] < end) if way == "cut" else left
        expected = np.zeros((rows, depth if twice else columns), np.int32)
        for k in range(0, trips * depth, depth):
            part = padded(right, (k, 0), (depth, columns))
            product = padded(left, (0, k), (rows, depth)) @ part
            expected += small(product) @ part.T if twice else product

        def step(v, arrays, zero):
            a_tile, b_tile = (
                tile.shared((rows, depth), nv.f16),
                tile.shared((depth, columns), nv.f16),
            )
            acc = tile.fragment(expected.shape)
            for k in tile.pipelined(
                0, zero + trips * depth, depth, num_stages=stages, overlap=twice
            ):
                source = arrays[a][:, k : k + depth]
                if way == "gather":
                    tile.copy(arrays[a][rows - 1 - tile.arange(rows), k : k + depth], a_tile)
                elif way == "pieces":
                    for top in (0, rows // 2):
                        tile.copy(source[top : top + rows // 2], a_tile[top : top + rows // 2])
                elif way != "load":
                    tile.copy(source[: zero + end] if way == "cut" else source, a_tile)
                tile.copy(arrays[b][k : k + depth], b_tile)
                operand = tile.load(source) if way == "load" else a_tile
                if twice:
                    weights = small(tile.gemm(operand, b_tile).astype(nv.i32)).astype(nv.f16)
                    acc = tile.gemm(weights, b_tile.T, acc)
                else:
                    acc = tile.gemm(operand, b_tile, acc)
            return small(acc.astype(nv.i32))

        self.add(f"pipelined {way} {trips} {stages} {twice}", small(expected), step)

    def store(self, i):
        """Return the array, and what it is to hold."""
        x, reduce = self.values[i], self.pick(None, None, "add", "max")
        at, corner = self.around(x.shape, self.pick(*DTYPES[:3]))
        scatters = x.ndim == 2 and self.pick(False, False, True)
        corner[0] = 0 if scatters else corner[0]
        before = self.arrays[at].astype(np.int32)
        moved = x[::-1] if scatters else x
        given = padded(moved, [-start for start in corner], before.shape, fill=99)
        combined = {None: given, "add": given + before, "max": np.maximum(given, before)}[reduce]

        def step(v, arrays, zero):
            key = windows(corner, x.shape, zero)
            if scatters:
                key = x.shape[0] - 1 - v[i].indices(0), key[1]
            tile.copy(v[i], arrays[at][key], reduce=reduce)

        self.steps.append(("store", step))
        return at, np.where(given == 99, before, combined)

    def check(self):
        steps, options = [step for _, step in self.steps], self.options

        @nv.jit
        def launch(*arrays):
            @tile.kernel(grid=1, **options)
            def kernel():
                values = []
                for step in steps:
                    values.append(step(values, arrays, 16 * nv.block_id.x))

            kernel()

        launch(*self.arrays)
        for at, expected in self.expected:
            np.testing.assert_array_equal(self.arrays[at].astype(np.int32), expected, str(self))


def broadcasts(a, b):
    pairs = zip(a[::-1], b[::-1], strict=False)
    return all(m == n or 1 in (m, n) for m, n in pairs)
