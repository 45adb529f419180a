"""Connects a backward kernel to torch's autograd, by the names of its parameters."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.libraries import autograd

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.function import FunctionCtx
    from torch.library import CustomOpDef

_PREFIX = "grad_"


def _axis_order(strides: Sequence[int]) -> list[int]:
    """Outermost first. A gradient laid out as its tensor passes through views with no copy."""
    axes = range(len(strides))
    return [*axes] if 0 in strides else sorted(axes, key=lambda axis: -strides[axis])


def _is_optional(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or any(
        word in str(parameter.annotation) for word in ("None", "Optional")
    )


class BackwardRule:
    """`types` has the schema's type of each of the operator's arguments, in their order."""

    def __init__(
        self,
        label: str,
        kernel: Callable[..., object],
        types: Mapping[str, str],
        results: Sequence[str],
    ) -> None:
        self.kernel = self._traceable = kernel
        self._label, self._arguments, self._results = label, list(types), results
        self._parameters = parameters = inspect.signature(kernel).parameters
        tensors = [name for name, kind in types.items() if kind.startswith("Tensor")]
        self._saved = [name for name in (*tensors, *results) if name in parameters]
        self._constants = [name for name in types if name in parameters and name not in tensors]
        self.outputs = [_PREFIX + name for name in tensors if _PREFIX + name in parameters]
        self._optional = {name for name, each in parameters.items() if _is_optional(each)}
        self._by_keyword = [p.name for p in parameters.values() if p.kind == p.KEYWORD_ONLY]
        self._by_position = [name for name in parameters if name not in self._by_keyword]
        inputs = [_PREFIX + name for name in results if _PREFIX + name in parameters]
        known = [*types, *results, *(_PREFIX + name for name in (*results, *tensors))]
        for name in parameters:
            if name not in known or known.count(name) > 1:
                raise ArgumentError(
                    f"the backward of {label} takes {name!r}; each of its parameters must be "
                    f"exactly one of {', '.join(known)}"
                )
        if not (inputs and self.outputs):
            raise ArgumentError(
                f"the backward of {label} must take the gradient of a result, and one to fill for "
                f"an argument; those are {', '.join(known[len(types) + len(results) :])}"
            )

    def attach(self, operator: CustomOpDef, traceable: CustomOpDef) -> None:
        """`traceable` is the kernel as an operator."""
        self._traceable = traceable

        operator.register_autograd(self.differentiate, setup_context=self._set_up)

    def eager(self, run: Callable[..., object]) -> Callable[..., object]:
        """`run` with these gradients and none of an operator's layers. It takes every argument."""
        torch = sys.modules["torch"]

        def forward(context: FunctionCtx, *inputs: object) -> object:
            self._set_up(context, inputs, output := run(*inputs))
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self.differentiate)}
        function = type(self._label, (torch.autograd.Function,), methods)
        return torch._disable_dynamo(lambda *inputs: function.apply(*inputs))  # type: ignore[attr-defined, no-any-return]

    def _set_up(
        self, ctx: FunctionCtx, inputs: Sequence[object], output: object, **more: object
    ) -> None:
        results = output if isinstance(output, tuple) else (output,)
        values = dict(zip(self._arguments, inputs, strict=False))
        values |= dict(zip(self._results, results, strict=True))
        self._save(ctx, values | more.get("keyword_only_inputs", {}))  # type: ignore[operator]

    def _save(self, context: FunctionCtx, values: Mapping[str, Tensor]) -> None:
        torch = sys.modules["torch"]
        context.set_materialize_grads(False)
        context.save_for_backward(*(values[name] for name in self._saved))
        context.constants = {name: values[name] for name in self._constants}
        context.layouts = {
            name: (x.shape, x.stride(), x.dtype, x.device)
            for name, x in values.items()
            if isinstance(x, torch.Tensor)
        }

    def differentiate(self, context: FunctionCtx, *given: Tensor | None) -> tuple[object, ...]:
        torch, needs = sys.modules["torch"], context.needs_input_grad
        some = next((each for each in given if each is not None), None)
        if some is None:
            return (None,) * len(needs)

        def empty_like(name: str) -> Tensor:
            shape, strides, dtype, device = context.layouts[name]
            return torch.empty_permuted(shape, _axis_order(strides), dtype=dtype, device=device)

        values = dict(zip(self._saved, context.saved_tensors, strict=True)) | context.constants
        needed = [name for name, need in zip(self._arguments, needs, strict=False) if need]
        failure = None
        for name, gradient in zip(self._results, given, strict=True):
            if _PREFIX + name in self._parameters:
                is_wanted = gradient is None and _PREFIX + name not in self._optional
                values[_PREFIX + name] = empty_like(name).zero_() if is_wanted else gradient
            elif gradient is not None:
                failure = autograd.missing_gradient(gradient, f"the {name} of {self._label}")
        for output in self.outputs:
            name = output.removeprefix(_PREFIX)
            is_wanted = name in needed or (name in context.layouts and output not in self._optional)
            values[output] = empty_like(name) if is_wanted else None

        # In plain eager mode nothing needs to see an operator, which costs more than a launch.
        is_seen = autograd.is_traced() or torch.is_grad_enabled()
        (self._traceable if is_seen else self.kernel)(
            *(values[name] for name in self._by_position),
            **{name: values[name] for name in self._by_keyword},
        )

        def gradient_of(name: str) -> Tensor:
            if _PREFIX + name in values and failure is None:
                return values[_PREFIX + name]
            failed = failure
            if failed is None:
                failed = autograd.missing_gradient(some, f"the {name} of {self._label}")
            shape, _, dtype, _ = context.layouts[name]
            return failed.to(dtype).expand(shape)

        return tuple(gradient_of(x) if x in needed else None for x in self._arguments[: len(needs)])
