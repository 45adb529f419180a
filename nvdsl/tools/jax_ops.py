"""Kernels as functions of JAX's arrays, which run on XLA's buffers and stream."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.libraries.adapters import ArrayInfo, at_address, describe
from nvdsl.tools.declared_writes import DeclaredWrites
from nvdsl.tools.outputs import Like, Outputs

if TYPE_CHECKING:
    from jax import Array, ShapeDtypeStruct
    from jax.experimental.buffer_callback import Buffer, ExecutionContext


def jax_op(
    *, writes: str | Sequence[str] = (), returns: Mapping[str, Like] | None = None
) -> Callable[[Callable[..., object]], Callable[..., Array | tuple[Array, ...]]]:
    """Make a `jit` function, or a function that calls some, callable inside `jax.jit`.

    `returns` names the arguments that XLA allocates. Each is shaped like the argument that it maps
    to, or like what a function of some of the other arguments gives, such as a `ShapeDtypeStruct`.
    `writes` names those that the function updates. JAX's arrays never change, so the new values
    are returned too, after the others.
    """
    if "jax" not in sys.modules:
        raise ArgumentError("nv.jax_op needs JAX; import it first")
    outputs = Outputs(writes, returns)
    return lambda function: _JaxOperator(function, outputs)


class _JaxOperator:
    def __init__(self, function: Callable[..., object], outputs: Outputs) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._outputs = function, outputs
        self._written, self._made = outputs.written, outputs.made
        self._label = getattr(function, "__name__", "kernel")
        self._whole = inspect.signature(function)
        parameters = self._whole.parameters
        for each in parameters.values():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise ArgumentError(
                    f"an operator cannot take {self._label}'s parameter `{each}`; "
                    "wrap the function in one that names its parameters"
                )
        taken = [name for name in parameters if name not in self._made]
        self.__signature__ = self._whole.replace(parameters=[parameters[name] for name in taken])
        outputs.check(self._label, parameters, taken)
        self._declared = DeclaredWrites(self._label, "JAX", self._written)

    def __call__(self, /, *args: object, **keywords: object) -> Array | tuple[Array, ...]:
        jax = sys.modules["jax"]
        given = self.__signature__.bind(*args, **keywords)
        given.apply_defaults()
        arrays = {k: v for k, v in given.arguments.items() if self._is_array(k, v)}
        constants = {k: v for k, v in given.arguments.items() if k not in arrays}
        self._outputs.check(self._label, self._whole.parameters, arrays)
        results = [*self._made, *self._written]
        layouts = [self._layout(name, given.arguments) for name in results]

        def run(context: ExecutionContext, outputs: Sequence[Buffer], *inputs: Buffer) -> None:
            buffers = dict(zip([*arrays, *results], [*inputs, *outputs], strict=True))
            self._run(context, buffers, constants)

        callback = importlib.import_module("jax.experimental.buffer_callback").buffer_callback
        aliases = {list(arrays).index(name): results.index(name) for name in self._written}
        call = callback(run, layouts, input_output_aliases=aliases, vmap_method="sequential")
        with jax.named_scope(self._label):
            outputs = call(*arrays.values())
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _is_array(self, name: str, value: object) -> bool:
        jax = sys.modules["jax"]
        if isinstance(value, (jax.Array, np.ndarray)):
            if self._whole.parameters[name].kind == inspect.Parameter.KEYWORD_ONLY:
                raise ArgumentError(
                    f"{self._label}'s keyword {name} is a compile-time constant, but was given an "
                    "array; name it in jax.jit's static_argnames"
                )
            return True
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            raise ArgumentError(
                f"{name} is a {type(value).__name__} that holds arrays; wrap {self._label} in a "
                "function that takes each array by itself"
            )
        return False

    def _layout(self, name: str, values: Mapping[str, object]) -> ShapeDtypeStruct:
        like = self._outputs.like(name, values)
        if not (hasattr(like, "shape") and hasattr(like, "dtype")):
            raise ArgumentError(f"returns[{name!r}] gives {like!r}, which has no shape and dtype")
        jax = sys.modules["jax"]
        return jax.ShapeDtypeStruct(like.shape, jax.dtypes.canonicalize_dtype(like.dtype))

    def _run(
        self,
        context: ExecutionContext,
        buffers: Mapping[str, Buffer],
        constants: Mapping[str, object],
    ) -> None:
        described = {name: describe(buffer, name) for name, buffer in buffers.items()}
        with _on_stream(context, next(iter(described.values())).device):
            arrays = {name: _view(each) for name, each in described.items()}
            bound = self._whole.bind_partial()
            bound.arguments.update({**constants, **arrays})
            kind = repr(constants), *((each.dtype, each.shape) for each in described.values())
            inputs = {name: each for name, each in arrays.items() if name not in self._made}
            self._declared.run(lambda: self._function(*bound.args, **bound.kwargs), kind, inputs)


@contextlib.contextmanager
def _on_stream(context: ExecutionContext, device: int | None) -> Iterator[None]:
    """Calls on CuPy's arrays go to its current stream, and so do a wrapper's temporaries."""
    if device is None:
        yield
        return
    cuda = importlib.import_module("cupy").cuda
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, context.stream))  # CUDA's stream protocol
    with cuda.Device(device), cuda.Stream.from_external(stream):
        yield


def _view(buffer: ArrayInfo) -> object:
    """A NumPy or CuPy array over XLA's memory, of which a wrapper can take views."""
    shape, dtype = buffer.shape, buffer.dtype
    if buffer.device is None:
        return at_address(buffer.address, dtype.itemsize, shape, buffer.strides).view(dtype.numpy)
    cupy = sys.modules["cupy"]
    low, high = buffer.span
    memory = cupy.cuda.UnownedMemory(buffer.address, high - low, None, buffer.device)
    return cupy.ndarray(shape, dtype.numpy, cupy.cuda.MemoryPointer(memory, 0))
