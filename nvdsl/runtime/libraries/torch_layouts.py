"""Recognising the layouts of a call's torch tensors in one step.

Reading three tensors' shapes, strides, dtypes and devices from Python takes half as long as a
launch. The check that `torch.compile` uses for its own calls is four times as fast. It also
notices `requires_grad`, `jit.trace` and `export`, though not every dispatch mode.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

from nvdsl.runtime.libraries.autograd import is_traced

if TYPE_CHECKING:
    from torch import Tensor


def matcher(tensors: Sequence[Tensor], static: Sequence[bool]) -> Callable[..., bool]:
    """A test for tensors like these, which keeps none of them alive.

    Only the `static` ones must have the same extents and strides.
    """
    if all(is_recognisable(type(each)) for each in tensors):
        return _torchs_matcher(tensors, static)
    layouts = [*map(_layout, tensors, static)]
    return lambda *others: not is_traced() and [*map(_layout, others, static)] == layouts


def _layout(tensor: Tensor, static: bool) -> object:
    numbers = (tensor.shape, tensor.stride()) if static else tensor.ndim
    return numbers, tensor.dtype, tensor.device, tensor.is_neg(), tensor.requires_grad


def _torchs_matcher(tensors: Sequence[Tensor], static: Sequence[bool]) -> Callable[..., bool]:
    pairs = list(zip(tensors, static, strict=True))
    sizes = [[*x.shape] if fixed else [None] * x.ndim for x, fixed in pairs]
    strides = [[*x.stride()] if fixed else [None] * x.ndim for x, fixed in pairs]
    guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


@cache
def _matcher_works() -> bool:
    """It is private to torch, so it must first show that it tells layouts and tracers apart."""
    with ThreadPoolExecutor(1) as pool:  # a new thread is free of the caller's modes and tracers
        return pool.submit(_try_matcher).result()


def _try_matcher() -> bool:
    torch = sys.modules["torch"]
    try:
        square = torch.empty(2, 2, dtype=torch.float32, device="cpu")
        others = [square[0], square.view(torch.int32), square._neg_view()]
        others += [square.to("meta"), square.clone().requires_grad_()]
        exact, loose = (_torchs_matcher([square], [static]) for static in (True, False))
        for key in ("Tracer", "PreDispatch"):
            with torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(key)):
                if loose(square):
                    return False
        wrong = any(map(exact, [square[:1], square.T, *others])) or any(map(loose, others))
        return exact(square.clone()) and loose(square.T[:1]) and not wrong
    except (AttributeError, RuntimeError, TypeError):
        return False


def is_recognisable(kind: type) -> bool:
    """Other subclasses may compute their own shapes."""
    torch = sys.modules["torch"]
    return kind in (torch.Tensor, torch.nn.Parameter) and _matcher_works()
