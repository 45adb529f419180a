"""The backward functions of softmax and the norms: their arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.rowwise import gradients
from nvdsl.kernels.rowwise.arguments import checked_eps, checked_rows, checked_vectors, new_like
from nvdsl.kernels.rowwise.gradients import Walk

A = TypeVar("A", bound=nv.Array)

_ALGORITHMS = {
    "softmax": gradients.softmax,
    "rms_norm": gradients.rms_norm,
    "layer_norm": gradients.layer_norm,
}


def softmax_backward(grad: A, y: nv.Array) -> A:
    """The gradient of `softmax`'s `x`, from its result `y` and that result's gradient."""
    return fill_gradients("softmax", grad, y, None, 0.0, new_like(grad, "grad"), None, None)


def rms_norm_backward(
    grad: A, x: A, weight: A | None, eps: float = 1e-6, *, add: nv.Array | None = None
) -> tuple[A, A | None]:
    """The gradients of `rms_norm`'s `x` and `weight`, from the gradient of its result.

    `add` is added to the first: the gradient that reaches `x` by a residual connection.
    """
    of_x, of_weight = new_like(grad, "grad"), None if weight is None else new_like(weight, "weight")
    fill_gradients("rms_norm", grad, x, weight, checked_eps(eps), of_x, of_weight, None, add)
    return of_x, of_weight


def layer_norm_backward(grad: A, x: A, weight: A, bias: A, eps: float = 1e-5) -> tuple[A, A, A]:
    """The gradients of a layer norm's `x`, `weight` and `bias`, from the gradient of its result.

    For `gemm_layernorm`, `x` is `a @ b`. It may be f32; its gradient has `grad`'s dtype.
    """
    results = new_like(grad, "grad"), new_like(weight, "weight"), new_like(bias, "bias")
    fill_gradients("layer_norm", grad, x, weight, checked_eps(eps), *results)
    return results


@nv.replay
def fill_gradients(
    name: str,
    grad: nv.Array,
    x: nv.Array,
    weight: nv.Array | None,
    eps: float,
    of_x: A,
    of_weight: nv.Array | None,
    of_bias: nv.Array | None,
    add: nv.Array | None = None,
) -> A:
    incoming = checked_rows("grad", grad)
    dtypes = dict.fromkeys((incoming.dtype, nv.f32) if name == "layer_norm" else [incoming.dtype])
    saved_name = "y" if name == "softmax" else "x"
    inputs = {"grad": incoming, saved_name: operands.checked(saved_name, x, dtypes, incoming.shape)}
    if add is not None:
        inputs["add"] = operands.checked("add", add, [incoming.dtype], incoming.shape)
    width = incoming.shape[-1]
    vectors = checked_vectors(incoming.dtype, width, weight=weight, bias=of_bias)
    operands.on_one_device(**inputs, **vectors)
    column_sums = tuple([each for each in (of_weight, of_bias) if each is not None])
    if 0 in incoming.shape:
        if width and column_sums:
            _clear(column_sums)
        return of_x
    vector = math.gcd(*map(_widest_vector, (*inputs.values(), arrays.describe(of_x))))
    column_bytes = sum([each.dtype.itemsize for each in inputs.values()])
    walk = gradients.choose_walk(width, vector, column_bytes)
    repack = weight is not None and not operands.is_aligned(vectors["weight"])
    kernel = _gradients_of_rank(len(incoming.shape))
    kernel(grad, x, add, weight, eps, of_x, column_sums, name=name, walk=walk, repack=repack)
    return of_x


def _widest_vector(array: arrays.Array) -> int:
    """How many elements can move as one."""
    if array.strides[-1] != 1:
        return 1
    most = operands.ALIGNMENT // array.dtype.itemsize
    strides = [step for n, step in zip(array.shape, array.strides[:-1], strict=False) if n > 1]
    numbers = array.shape[-1], array.address // array.dtype.itemsize, *strides
    return math.gcd(most, *(n % most for n in numbers))


@nv.jit
def _clear(vectors: tuple[nv.Array, ...]) -> None:
    for vector in vectors:
        operands.clear(vector)


@cache
def _gradients_of_rank(rank: int) -> Callable[..., None]:
    leading = tuple(range(rank - 1))
    return nv.jit(dynamic=dict.fromkeys(("grad", "x", "add", "of_x"), leading))(_gradients)


def _gradients(
    grad: nv.Array,
    x: nv.Array,
    add: nv.Array | None,
    weight: nv.Array | None,
    eps: nv.Scalar,
    of_x: nv.Array,
    column_sums: tuple[nv.Array, ...],
    *,
    name: str,
    walk: Walk,
    repack: bool,
) -> None:
    given = [array for array in (grad, x, add, of_x) if array is not None]
    rows = [array[None] if array.ndim == 1 else array for array in given]
    if weight is not None and repack:
        weight = operands.packed(weight)
    gradients.launch(_ALGORITHMS[name], rows, weight, eps, column_sums, walk)
