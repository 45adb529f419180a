"""Kernels as torch operators, which `torch.compile` can see through."""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.libraries import autograd
from nvdsl.tools import torch_caches
from nvdsl.tools.backward_rules import BackwardRule
from nvdsl.tools.declared_writes import DeclaredWrites
from nvdsl.tools.outputs import Like, Outputs

if TYPE_CHECKING:
    from torch import DispatchKeySet, Tensor
    from torch.library import CustomOpDef

_SCALARS = {"int": "SymInt", "float": "float", "bool": "bool", "str": "str"}
_TENSORS = ("Tensor", "Array", "Any")
_default_names: Counter[str] = Counter()


def torch_op(
    *,
    writes: str | Sequence[str] = (),
    returns: Mapping[str, Like] | None = None,
    backward: Callable[..., object] | None = None,
    name: str | None = None,
) -> Callable[[Callable[..., object]], CustomOpDef]:
    """Make a `jit` function, or a function that calls some, into a `torch.library` operator.

    `writes` names the arguments that it changes in place. `returns` names those that the operator
    allocates and returns instead of taking them. Each is shaped like the argument that it maps to,
    or made by a function of some of the other arguments, which it takes by their names.

    A parameter is a tensor unless its annotation or default is an `int`, `float`, `bool` or `str`.
    `backward` is the kernel of its gradients. By name, that takes any of the arguments and results,
    `grad_out` for the gradient of a result `out`, and `grad_x` to fill for an argument `x`.
    `name` is "namespace::operator". The result is what `torch.library.custom_op` gives.
    """
    if "torch" not in sys.modules:
        raise ArgumentError("nv.torch_op needs torch; import it first")
    outputs = Outputs(writes, returns)
    if backward is not None and outputs.written:
        raise ArgumentError(
            "torch cannot differentiate an operator that writes to its arguments; "
            "with backward=, name every output in returns="
        )
    return lambda function: _Operator(function, outputs).register(name, backward)


def _kind(value: Tensor | float | str | None) -> object:
    """What of an argument can decide which kernels run, and so what they write."""
    if value is None or isinstance(value, (int, float, str)):
        return value
    return value.dtype, value.shape, value.stride()


class _Operator:
    def __init__(
        self,
        function: Callable[..., object],
        outputs: Outputs,
        known_types: Mapping[str, str] | None = None,
    ) -> None:
        self._function, self._outputs = function, outputs
        self._written, self._made = outputs.written, outputs.made
        self._label = getattr(function, "__name__", "kernel")
        self._all = list(inspect.signature(function).parameters.values())
        self._taken = [each for each in self._all if each.name not in self._made]
        self._names = [each.name for each in self._taken]
        self._defaults = {p.name: p.default for p in self._taken if p.default is not p.empty}
        self._types = {each.name: self._schema_type(each) for each in self._taken}
        self._types |= {k: v for k, v in (known_types or {}).items() if k in self._types}
        tensors = [name for name, kind in self._types.items() if kind.startswith("Tensor")]
        outputs.check(self._label, [each.name for each in self._all], tensors)
        self._declared = DeclaredWrites(self._label, "torch", self._written)

    def _schema_type(self, parameter: inspect.Parameter) -> str:
        annotation, default = parameter.annotation, parameter.default
        if annotation is parameter.empty:
            annotation = (
                "Tensor" if default is parameter.empty or default is None else type(default)
            )
        text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        base = re.sub(r"^(?:typing\.)?Optional\[(.*)\]$|^(.*) \| None$", r"\1\2", text)
        kind = "Tensor" if base.rpartition(".")[2] in _TENSORS else _SCALARS.get(base)
        by_keyword = parameter.kind == parameter.KEYWORD_ONLY
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if kind is None or is_variadic or (by_keyword and kind == "Tensor"):
            raise ArgumentError(
                f"an operator cannot take {self._label}'s parameter `{parameter}`. It takes "
                "tensors by position, and what is annotated as int, float, bool or str; "
                "wrap the function in one that has only those"
            )
        if isinstance(default, float) and not math.isfinite(default):
            raise ArgumentError(
                f"torch cannot spell the default of {self._label}'s parameter `{parameter}`; "
                "leave it out, or let None stand for it"
            )
        return kind + "?" * (base != text or default is None)

    def _schema(self) -> str:
        parts = []
        for position, each in enumerate(self._taken):
            kind = self._types[each.name]
            if each.kind == each.KEYWORD_ONLY and "*" not in parts:
                parts.append("*")
            if each.name in self._written:
                kind = kind.replace("Tensor", f"Tensor(a{position}!)")
            default = f"={each.default!r}" if each.name in self._defaults else ""
            parts.append(f"{kind} {each.name}{default}")
        results = ", ".join(["Tensor"] * len(self._made))
        return f"({', '.join(parts)}) -> {results if len(self._made) == 1 else f'({results})'}"

    def register(
        self, name: str | None, backward: Callable[..., object] | None = None
    ) -> CustomOpDef:
        rule = None
        if backward is not None:
            rule = BackwardRule(self._label, backward, self._types, list(self._made))
        if name is None:
            # torch lets a second operator replace the first of its name.
            stem = "op_" * self._label.startswith(("_", "<")) + self._label
            stem = re.sub(r"\W", "_", stem, flags=re.ASCII)
            _default_names[stem] += 1
            name = f"nvdsl::{stem}" + f"__{_default_names[stem]}" * (_default_names[stem] > 1)

        def run(*args: Any, **keywords: Any) -> Any:
            values = self._allocate(args, keywords)
            torch_caches.check_results(name, *self._dtypes(values))
            self._call(values)
            return self._results(values)

        run.__doc__ = self._function.__doc__
        custom_op = sys.modules["torch"].library.custom_op
        operator = custom_op(name, run, mutates_args=self._written, schema=self._schema())

        def fake(*args: object, **keywords: object) -> object:
            values = self._allocate(args, keywords)
            torch_caches.note_trace(name, *self._dtypes(values))
            return self._results(values)

        operator.register_fake(fake)
        if rule is not None:
            traceable = _Operator(rule.kernel, Outputs(rule.outputs, None), self._types)
            rule.attach(operator, traceable.register(f"{name}__backward"))
        self._guard_gradients(name, operator, rule, run)
        if self._written:
            self._count_writes(name, operator)
        # A graph calls the kernels by name, but has the rest of the definition built in.
        torch_caches.register(name, lambda: self._built_in(operator, fake, rule))
        for method in ("register_autograd", "register_fake"):
            setattr(operator, method, torch_caches.redefining(name, getattr(operator, method)))
        return operator

    def _dtypes(self, values: Mapping[str, Tensor]) -> tuple[tuple[object, ...], ...]:
        """Those of the arguments, with the options that may choose others, and of the results."""
        given = [values[name] for name in self._names]
        return (
            tuple(x if isinstance(x, (bool, str)) else getattr(x, "dtype", None) for x in given),
            tuple(values[name].dtype for name in self._made),
        )

    def _built_in(
        self, operator: CustomOpDef, fake: object, rule: BackwardRule | None
    ) -> tuple[object, ...]:
        own_fake = None if operator._abstract_fn is fake else operator._abstract_fn
        backward = operator._backward_fn, operator._setup_context_fn
        if rule is not None and backward[0] == rule.differentiate:
            backward = None, None  # it follows from the schemas of the two operators
        return self._schema(), dict(self._made), own_fake, *backward

    def _guard_gradients(
        self,
        name: str,
        operator: CustomOpDef,
        rule: BackwardRule | None,
        run: Callable[..., object],
    ) -> None:
        """torch's own rule drops tangents, and keeps the old history of what is written."""
        torch = sys.modules["torch"]
        eager = None if rule is None else rule.eager(run)
        below, devices = torch._C._after_ADInplaceOrView_keyset, torch._C.DispatchKey
        backends = devices.CPU, devices.CUDA
        is_transformed = torch._C._are_functorch_transforms_active

        def is_plain(keys: DispatchKeySet, args: Sequence[object]) -> bool:
            """Whether only the kernel and its own backward lie ahead: no mode and no subclass."""
            return (
                rule is not None
                and len(args) == len(self._names)
                and (keys & below).highestPriorityTypeId() in backends
                and operator._backward_fn == rule.differentiate
                and len(operator._backend_fns) == 1
            )

        def guarded(key: str) -> Callable[..., object]:
            usual = torch.library.get_kernel(name, key).call_boxed

            def kernel(keys: DispatchKeySet, /, *args: object, **keywords: object) -> object:
                autograd.refuse_tangents(self._label, args)
                if is_transformed() and any(getattr(x, "requires_grad", False) for x in args):
                    raise autograd.GradientError(
                        f"{self._label} cannot be differentiated by torch.func; use torch.autograd"
                    )
                if eager is not None and is_plain(keys, args):
                    return eager(*args)
                result = usual(keys, *args, **keywords)
                if self._written:
                    autograd.set_history(self._label, args, self._written_among(args))
                return result

            return kernel

        for key in ("AutogradCPU", "AutogradCUDA"):
            operator._lib.impl(name, guarded(key), key, with_keyset=True)

    def _written_among(self, args: Sequence[object]) -> list[object]:
        """The dispatcher leaves out the last arguments if they equal their defaults."""
        given = zip(self._names, args, strict=False)
        return [value for name, value in given if name in self._written and value is not None]

    def _count_writes(self, name: str, operator: CustomOpDef) -> None:
        """Replace torch's kernel for this, which in 2.11 fails on an argument that is left out."""
        torch = sys.modules["torch"]

        def kernel(keys: DispatchKeySet, /, *args: object, **keywords: object) -> object:
            torch.autograd.graph.increment_version(self._written_among(args))
            below = keys & torch._C._after_ADInplaceOrView_keyset
            return operator._opoverload.redispatch(below, *args, **keywords)

        operator._lib.impl(name, kernel, "ADInplaceOrView", with_keyset=True, allow_override=True)

    def _allocate(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        values = {**self._defaults, **dict(zip(self._names, args, strict=False)), **keywords}
        for name, how in self._made.items():
            like: Any = self._outputs.like(name, values)
            values[name] = like.new_empty(like.shape) if isinstance(how, str) else like
        return values

    def _results(self, values: Mapping[str, Any]) -> Any:
        results = tuple(values[name] for name in self._made)
        return results[0] if len(results) == 1 else results or None

    def _call(self, values: Mapping[str, Any]) -> None:
        args = [values[each.name] for each in self._all if each.kind != each.KEYWORD_ONLY]
        keywords = {p.name: values[p.name] for p in self._all if p.kind == p.KEYWORD_ONLY}
        kind = tuple(map(_kind, values.values()))
        tensors = {
            name: values[name]
            for name, schema_type in self._types.items()
            if schema_type.startswith("Tensor") and values[name] is not None
        }
        self._declared.run(lambda: self._function(*args, **keywords), kind, tensors)
