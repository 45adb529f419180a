"""When a library function must go through its torch operator, and what it does around that.

Each family keeps its operators in a module that imports torch, and imports that only once
`needs_operator` holds. `torch.compile` traces the code here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import nvdsl as nv
from nvdsl.core.imported import imported

if TYPE_CHECKING:
    from torch import Tensor


def needs_operator(first: object, *others: object) -> bool:
    """Whether torch must see a call: to trace it, to autocast it, or to differentiate it."""
    torch = imported.torch
    if torch is None or not isinstance(first, torch.Tensor):
        return False
    if torch.compiler.is_compiling():
        return True
    if torch._C._is_any_autocast_enabled() or torch._C._len_torch_dispatch_stack():
        return _are_tensors(others)
    if torch.is_grad_enabled():
        if first.requires_grad:
            return _are_tensors(others)
        for each in others:
            if getattr(each, "requires_grad", False):
                return _are_tensors(others)
    return False


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether a call that has been autocast still needs its operator, which costs much more."""
    torch = imported.torch
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_compiling() -> bool:
    """Whether `torch.compile` traces this call. A graph that is saved could not name a function."""
    return bool(imported.torch.compiler.is_dynamo_compiling())


def _are_tensors(arrays: tuple[object, ...]) -> bool:
    """Anything else takes the plain way, which refuses it or leaves it without a gradient."""
    return all(each is None or isinstance(each, imported.torch.Tensor) for each in arrays)


def autocast(tensor: Tensor) -> Tensor:
    """In autocast's dtype if that is on, as for torch's own matrix products."""
    torch, device = imported.torch, tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def deliver(result: Tensor, out: Tensor | None, name: str = "out") -> Tensor:
    """An operator's result, in the caller's `out` if there is one, which takes on its history."""
    if out is None:
        return result
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise nv.ArgumentError(
            f"{name} is {out.dtype} {tuple(out.shape)} on {out.device}; "
            f"it must be {result.dtype} {tuple(result.shape)} on {result.device}"
        )
    if not imported.torch.compiler.is_compiling():
        has_own_history = out.grad_fn is not None and out._base is None and not out.retains_grad
        if result.requires_grad and has_own_history:
            out.detach_()  # or a loop over one buffer would keep every earlier graph
    return out.copy_(result)
