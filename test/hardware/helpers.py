import numpy as np


def small_integers(shape, dtype, seed=0, transposed=False):
    """Data on which every product and sum is exact. `transposed` stores it column by column."""
    values = np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)
    return np.asfortranarray(values) if transposed else values


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def line_of(error):
    return error.value.line.text
