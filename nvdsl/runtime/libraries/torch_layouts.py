"""Recognising the layouts of a call's torch tensors in one step.

Reading three tensors' shapes, strides, dtypes and devices from Python takes half as long as a
launch. The check that `torch.compile` uses for its own calls is four times as fast. It also
notices `requires_grad`, `jit.trace` and `export`, though not every dispatch mode.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from nvdsl.runtime.libraries.autograd import is_traced
from nvdsl.runtime.memo import Memo

_KEPT = 4096


def layout_of(tensor: Any) -> Hashable:
    if is_traced():
        raise LookupError  # no key, so the full path refuses the call
    flags = tensor.is_neg(), tensor.requires_grad
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), flags


def _matcher(*tensors: Any) -> Callable[..., bool]:
    """A test for tensors like these, which keeps none of them alive."""
    guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@cache
def _matcher_works() -> bool:
    """It is private to torch, so it must first show that it tells layouts and tracers apart."""
    with ThreadPoolExecutor(1) as pool:  # a new thread is free of the caller's modes and tracers
        return pool.submit(_try_matcher).result()


def _try_matcher() -> bool:
    torch = sys.modules["torch"]
    try:
        square = torch.empty(2, 2, dtype=torch.float32, device="cpu")
        others = [square[:1], square.T, square.view(torch.int32), square._neg_view()]
        others += [square.to("meta"), square.clone().requires_grad_()]
        matches = _matcher(square)
        for key in ("Tracer", "PreDispatch"):
            with torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(key)):
                if matches(square):
                    return False
        return matches(square.clone()) and not any(map(matches, others))
    except (AttributeError, RuntimeError, TypeError):
        return False


def is_recognisable(kind: type) -> bool:
    """Other subclasses may compute their own shapes."""
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter) and _matcher_works()


class Known(NamedTuple):
    matches: Callable[..., bool]
    token: object  # stands for the layouts in a key, and is quick to hash


class Recogniser:
    """Guesses that tensors lie as those did that were last seen at their addresses.

    `at.get(addresses, latest)` is the guess, and `learn` corrects it.
    """

    def __init__(self) -> None:
        self.at: Memo[Known] = Memo(_KEPT)
        self.latest = Known(lambda *tensors: False, None)
        self._tokens: Memo[object] = Memo(_KEPT)

    def learn(self, addresses: tuple[int, ...], *tensors: Any) -> Known:
        layouts = tuple(map(layout_of, tensors))
        token = self._tokens.get(layouts) or self._tokens.keep(layouts, object())
        self.latest = known = self.at.keep(addresses, Known(_matcher(*tensors), token))
        return known
