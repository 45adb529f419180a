"""`gemm` with an epilogue, for `torch.compile`. An operator takes no function, only its number."""

from __future__ import annotations

import types
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

import nvdsl as nv
from nvdsl.kernels import dispatch
from nvdsl.kernels.matmul.api import Finish, plain_gemm
from nvdsl.kernels.matmul.operators import new_result
from nvdsl.runtime.libraries.autograd import missing_gradient

_epilogues: list[Finish] = []
_SCHEMA = (
    "(Tensor a, Tensor b, bool in_f32, str epilogue, Tensor[] arrays, Scalar[] numbers, str kinds)"
    " -> Tensor"
)


def _name_of(number: int) -> str:
    """With the function's own name, so that a graph from another process runs no other's."""
    function = _epilogues[number]
    return f"{number} {function.__module__}.{function.__qualname__}"


@torch.compiler.assume_constant_result
def _registered(epilogue: Finish) -> str:
    """torch compiles again for another function's code, but not for other values that it holds."""
    is_plain = isinstance(epilogue, types.FunctionType) and not (
        epilogue.__closure__ or epilogue.__defaults__ or epilogue.__kwdefaults__
    )
    if not (is_plain or isinstance(epilogue, types.BuiltinFunctionType)):
        raise nv.ArgumentError(
            f"epilogue is {epilogue!r}; under torch.compile it must be a function with no "
            "closure and no defaults. Pass what it needs as extras"
        )
    if epilogue not in _epilogues:
        _epilogues.append(epilogue)
    return _name_of(_epilogues.index(epilogue))


def _run(
    a: Tensor,
    b: Tensor,
    in_f32: bool,
    epilogue: str,
    arrays: list[Tensor],
    numbers: list[float],
    kinds: str,
) -> Tensor:
    """`kinds` has an "a" for each extra that is an array, and an "n" for each number."""
    number = int(epilogue.partition(" ")[0])
    if number >= len(_epilogues) or _name_of(number) != epilogue:
        raise nv.ArgumentError(f"the epilogue {epilogue} was compiled in another process")
    given = {"a": iter(arrays), "n": iter(numbers)}
    extras = tuple(next(given[kind]) for kind in kinds)
    return plain_gemm(a, b, new_result(a, b, in_f32), extras, epilogue=_epilogues[number])


def _save(ctx: FunctionCtx, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    a, b, _, _, arrays, _, _ = inputs
    ctx.layouts = [(x.shape, x.dtype) for x in (a, b, *arrays)]


def _refuse(ctx: FunctionCtx, grad: Tensor) -> tuple[object, ...]:
    failed = missing_gradient(grad, "kernels.gemm with an epilogue")
    a, b, *arrays = (failed.to(dtype).expand(shape) for shape, dtype in ctx.layouts)
    # torch takes an empty list for one of tensors.
    numbers: object = [] if ctx.needs_input_grad[5] == [] else None
    return a, b, None, None, arrays, numbers, None


_gemm = torch.library.custom_op("nvdsl::gemm_with_epilogue", _run, mutates_args=(), schema=_SCHEMA)
_gemm.register_fake(lambda a, b, in_f32, *_: new_result(a, b, in_f32))
_gemm.register_autograd(_refuse, setup_context=_save)


def call(
    a: Tensor, b: Tensor, out: Tensor | None, epilogue: Finish, extras: Sequence[Tensor | float]
) -> Tensor:
    in_f32 = out is not None and out.dtype == torch.float32
    arrays = [x for x in extras if isinstance(x, Tensor)]
    numbers = [x for x in extras if not isinstance(x, Tensor)]
    kinds = "".join(["a" if isinstance(x, Tensor) else "n" for x in extras])
    result = _gemm(a, b, in_f32, _registered(epilogue), arrays, numbers, kinds)
    return dispatch.deliver(result, out)
