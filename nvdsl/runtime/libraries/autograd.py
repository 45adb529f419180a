"""What torch must be told of a call, since it cannot see what a kernel reads and writes.

A call begins with `announce`. One that passes a `plain_test` need only bump versions.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

from nvdsl.core.errors import KERNELS_DIR, ArgumentError, Error, SourceLine, is_user_file, user_line

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.function import FunctionCtx


class GradientError(Error, RuntimeError):
    """A derivative was asked of a kernel that has none."""


def leaves(values: Iterable[object]) -> Iterator[object]:
    """The values, with tuples and lists taken apart."""
    for value in values:
        yield from leaves(value) if isinstance(value, (tuple, list)) else [value]


def _torch() -> ModuleType:
    return sys.modules["torch"]


def _tensors(values: Iterable[object]) -> list[Tensor]:
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    return [value for value in values if isinstance(value, kind)]


def is_traced() -> bool:
    """Whether something records torch's operators now, and so would miss a kernel."""
    torch = _torch()
    return bool(
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def announce(name: str, used: Sequence[object], written: Sequence[object]) -> None:
    """Bump the versions of the tensors that `name` writes, and give them a history if need be."""
    if outputs := _tensors(written):
        refuse_tangents(name, used)
        set_history(name, used, outputs)
        _torch()._C._increment_version(outputs)


def plain_test(values: Iterable[object]) -> Callable[[], bool]:
    """Whether tensors that require gradients as these do need no more now than new versions."""
    if not (tensors := _tensors(values)):
        return lambda: True
    torch, tracked = _torch(), any(each.requires_grad for each in tensors)
    grad_enabled, forward_ad = torch.is_grad_enabled, torch.autograd.forward_ad
    modes = torch._C._len_torch_dispatch_stack  # the one tracer that a test of layouts can miss
    return lambda: not ((tracked and grad_enabled()) or forward_ad._current_level >= 0 or modes())


def version_bumper() -> Callable[[Sequence[object]], None]:
    return _torch()._C._increment_version


def refuse_tangents(name: str, values: Iterable[object]) -> None:
    forward_ad = _torch().autograd.forward_ad
    if forward_ad._current_level >= 0:
        if any(forward_ad.unpack_dual(x).tangent is not None for x in _tensors(values)):
            raise GradientError(
                f"{_public_name(name)} has no forward-mode derivative, but was given a dual "
                "tensor; call it in a torch.autograd.Function that has a jvp",
                user_line(with_kernels=False),
            )


def _public_name(name: str) -> str:
    """The library kernel that the user called, if `name` is a part of one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename, with_kernels=False):
        if frame.f_code.co_filename.startswith(KERNELS_DIR):
            name = f"kernels.{frame.f_code.co_name}"
        frame = frame.f_back
    return name


def set_history(name: str, used: Sequence[object], written: Sequence[object]) -> None:
    """Make a backward pass through what was written raise. Going forward stays possible."""
    sources = [each for each in _tensors(used) if each.requires_grad]
    if not sources or not _torch().is_grad_enabled():
        return
    name, outputs = _public_name(name), [x for x in _tensors(written) if x.is_floating_point()]
    if any(each.is_inference() for each in outputs):
        raise ArgumentError(
            f"{name} writes to an inference tensor from one that requires a gradient; "
            "call it under torch.inference_mode() or torch.no_grad()"
        )
    line, autograd = user_line(with_kernels=False), _torch()._C._autograd
    sources = [_with_valid_history(each) for each in sources]
    for output in outputs:
        # A view's history follows its base's, whichever kind of view it is.
        base = output if output._base is None else output._base
        if base.is_leaf and base.requires_grad:
            _refuse_at_leaf(base, name, line)
        elif not _has_history(base, name, sources):
            _node().apply((name, line), base, *(each for each in sources if each is not base))
        if base is not output and output.output_nr == 0:  # torch cannot renew the others
            autograd._set_creation_meta(output, autograd.CreationMeta.DEFAULT)


def _with_valid_history(tensor: Tensor) -> Tensor:
    """torch disowns the history of a view from `chunk` or the like, once its base is written."""
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return tensor._base
    return tensor


def _has_history(base: Tensor, name: str, sources: list[Tensor]) -> bool:
    """Whether the last write did the same. A loop over one buffer must not grow the graph."""
    node = base.grad_fn
    if getattr(node, "nvdsl_call", [None])[0] != name:
        return False
    known = {id(getattr(each, "variable", each)): each for each, _ in node.next_functions}
    return all(each is base or id(each.grad_fn or each) in known for each in sources)


def _refuse_at_leaf(leaf: Tensor, name: str, line: SourceLine | None) -> None:
    """A leaf can have no history, so a hook stands in for it."""

    def nvdsl_wrote(gradient: Tensor) -> None:
        raise GradientError(
            f"{name} wrote to a leaf tensor that requires a gradient, and has no gradient "
            "itself; to set or update a parameter, call it under torch.no_grad()",
            line,
        )

    names = [getattr(hook, "__name__", "") for hook in (leaf._backward_hooks or {}).values()]
    if nvdsl_wrote.__name__ not in names:
        leaf.register_hook(_torch().utils.hooks.unserializable_hook(nvdsl_wrote))


def _no_gradient(name: str, line: SourceLine | None = None) -> GradientError:
    return GradientError(
        f"backward reached {name}, which has no gradient; detach its inputs, or give it one "
        "with torch.autograd.Function, or with nv.torch_op(backward=...)",
        line,
    )


@cache
def _failing_operator() -> Callable[[Tensor, str], Tensor]:
    def fail(gradient: Tensor, name: str) -> Tensor:
        raise _no_gradient(name)

    schema = "(Tensor gradient, str name) -> Tensor"
    custom_op = _torch().library.custom_op
    operator = custom_op("nvdsl::_no_gradient", fail, mutates_args=(), schema=schema)
    operator.register_fake(lambda gradient, name: gradient.new_empty(()))
    return operator  # type: ignore[no-any-return]


def missing_gradient(gradient: Tensor, name: str, line: SourceLine | None = None) -> Tensor:
    """Raise in a backward pass, or if that is being traced, give a scalar that raises when it runs.

    torch.compile traces the backward of programs that never run it.
    """
    if not is_traced():
        raise _no_gradient(name, line)
    return _failing_operator()(gradient, name)


@cache
def _node() -> type[FunctionCtx]:
    torch = _torch()

    class NvdslKernel(torch.autograd.Function):  # type: ignore[name-defined]
        @staticmethod
        def forward(context: FunctionCtx, call: object, base: Tensor, *sources: Tensor) -> Tensor:
            context.nvdsl_call = call
            context.layouts = [(x.shape, x.dtype) for x in (base, *sources)]
            context.mark_dirty(base)
            return base

        @staticmethod
        def backward(context: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
            failed = missing_gradient(gradient, *context.nvdsl_call)
            return None, *(failed.to(dtype).expand(shape) for shape, dtype in context.layouts)

    return NvdslKernel
