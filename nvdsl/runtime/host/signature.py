"""A call's positional arguments: their names, their values and the types that get compiled."""

from __future__ import annotations

import builtins
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError
from nvdsl.core.program import Alignment, ArrayType
from nvdsl.runtime.host import strides
from nvdsl.runtime.host.strides import Ints
from nvdsl.runtime.libraries.adapters import (
    ArrayInfo,
    check_tensor,
    describe,
    library_of,
    library_of_class,
)

Axes = bool | int | Sequence[int]
Dynamic = bool | str | Sequence[str] | Mapping[str, Axes]


class Argument(NamedTuple):
    """One array, scalar or None. A tuple or list gives one for each of its items."""

    name: str
    type: ArrayType | DType | None
    value: Any  # an ArrayInfo, a Python number or None
    given: Any

    @property
    def traced_type(self) -> ArrayType | DType | builtins.type[float] | None:
        """A Python float is an f32 too, but unlike NumPy's it has more bits to give."""
        return float if self.type is dtypes.f32 and isinstance(self.given, float) else self.type

    @property
    def needs_wide_index(self) -> bool:
        value = self.value
        if isinstance(value, ArrayInfo):
            return strides.needs_wide_index(value.shape, value.strides)
        return self.type in (dtypes.i64, dtypes.u64, dtypes.index) and not dtypes.i32.holds(value)

    @property
    def alignment(self) -> Alignment | None:
        array, kind = self.value, self.type
        if not isinstance(kind, ArrayType):
            return None
        return Alignment(*alignment(kind, array.address, array.shape, array.strides))


def alignment(kind: ArrayType, address: int, shape: Ints, steps: Ints) -> tuple[int, int, int]:
    """The fields of an `Alignment`."""
    size, most = kind.dtype.itemsize, hopper.TMA_ALIGNMENT
    known, row, common, is_regular = kind.strides or steps, None, 0, True
    for axis in reversed(range(len(shape))):
        extent = shape[axis]
        is_regular &= 0 < extent < 2**31
        if row is None and known[axis] == 1:
            row = extent
        elif extent != 1:
            common, is_regular = math.gcd(common, steps[axis]), is_regular and steps[axis] >= 0
    outer = math.gcd(most, common * size) if is_regular else 0
    return math.gcd(most, address), outer, math.gcd(most, size * (1 if row is None else row))


class Signature:
    """Turns a function's positional arguments into `Argument`s."""

    def __init__(self, function: Callable[..., object], dynamic: Dynamic, integer: DType) -> None:
        self._name = getattr(function, "__name__", "the function")
        self._python = inspect.signature(function)
        self._integer = integer
        parameters = self._python.parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "")
        known = [*self._names, *filter(None, [self._rest])]
        if isinstance(dynamic, bool):
            dynamic = known if dynamic else ()
        elif isinstance(dynamic, str):
            dynamic = [dynamic]
        self._dynamic = dynamic if isinstance(dynamic, Mapping) else dict.fromkeys(dynamic, True)
        for name in self._dynamic:
            if name not in known:
                raise ArgumentError(
                    f"dynamic names {name!r}, but the positional parameters of {self._name} "
                    f"are {', '.join(known) or 'none'}"
                )

    def check(self, args: Sequence[object], keywords: Mapping[str, object]) -> None:
        try:
            self._python.bind(*args, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{self._name}(): {error}") from None

    def read(self, args: Sequence[object]) -> tuple[list[Argument], tuple[object, ...]]:
        """The flat arguments, and the nesting with which `regroup` restores them."""
        flat: list[Argument] = []
        nesting = []
        for position, value in enumerate(args):
            extra = position - len(self._names)
            parameter = self._names[position] if extra < 0 else self._rest
            name = parameter if extra < 0 else f"{parameter or 'argument'}[{extra}]"
            nesting.append(self._add(flat, name, value, self._dynamic.get(parameter, False)))
        return flat, tuple(nesting)

    def outline(self, args: Sequence[object]) -> tuple[object, ...]:
        """A quick digest, which calls that get the same trace share, and most others do not."""
        parts = []
        for position, value in enumerate(args):
            part: object = type(value)
            if library_of_class(type(value)) in ("torch", "cupy"):
                name = self._names[position] if position < len(self._names) else self._rest
                axes = self._dynamic.get(name, False)
                part = value.dtype, value.shape if axes is False else _last_extent(value, axes)  # type: ignore[attr-defined]
            parts.append(part)
        return tuple(parts)

    def _add(self, flat: list[Argument], name: str, value: object, axes: Axes) -> object:
        if isinstance(value, (tuple, list)):
            items = [self._add(flat, f"{name}[{i}]", item, axes) for i, item in enumerate(value)]
            return type(value), tuple(items)
        if library_of(value):
            array = describe(value, name)
            if array.library == "torch":
                check_tensor(value, name)
            flat.append(Argument(name, *_typed_array(name, array, axes), value))
        elif value is None:
            flat.append(Argument(name, None, None, None))
        else:
            flat.append(Argument(name, *self._typed_scalar(name, value), value))
        return None

    def _typed_scalar(self, name: str, value: object) -> tuple[DType, int | float]:
        if isinstance(value, np.generic) and value.dtype in dtypes.BY_NUMPY:
            dtype = dtypes.BY_NUMPY[value.dtype]
            return dtype, float(value) if dtype.is_float else int(value)  # type: ignore[arg-type]
        if isinstance(value, bool):
            return dtypes.bool_, int(value)
        if isinstance(value, float):
            return dtypes.f32, value
        if isinstance(value, int):
            for dtype in (self._integer, dtypes.i64):
                if dtype.holds(value):
                    return dtype, int(value)
            raise ArgumentError(
                f"{name} is {value}; an integer argument must fit in 64 signed bits"
            )
        raise ArgumentError(
            f"{name} is a {type(value).__name__}; a positional argument must be an array, a "
            "number, None or a tuple of those. Pass a compile-time constant by keyword"
        )


def regroup(nesting: Sequence[Any], flat: Iterator[Any]) -> list[Any]:
    """Put flat values back into the tuples and lists that `Signature.read` took apart."""
    values = []
    for group in nesting:
        if group is None:
            values.append(next(flat))
        else:
            kind, items = group
            values.append(getattr(kind, "_make", kind)(regroup(items, flat)))
    return values


def _typed_array(name: str, array: ArrayInfo, axes: Axes) -> tuple[ArrayType, ArrayInfo]:
    """The compiled type, and the array with the strides that this type implies."""
    dynamic = _dynamic_axes(name, axes, len(array.shape))
    kind = array_type(array.dtype, array.shape, array.strides, dynamic)
    if kind.strides is None:
        array = array._replace(strides=strides.contiguous(array.shape))
    return kind, array


def array_type(dtype: DType, shape: Ints, steps: Ints, dynamic: Sequence[int]) -> ArrayType:
    extents = tuple([None if axis in dynamic else n for axis, n in enumerate(shape)])
    # A transposed single row is contiguous too, but TMA must see it as transposed.
    is_column = len(shape) > 1 and steps[-1] != 1 and 0 not in shape
    is_row_major = not is_column and strides.is_contiguous(shape, steps)
    if is_row_major and None not in extents[1:]:
        return ArrayType(dtype, extents)
    if not dynamic:
        return ArrayType(dtype, extents, steps)
    units = [axis for axis, stride in enumerate(steps) if stride == 1]
    last = len(shape) - 1
    unit = (
        last if is_row_major or last in units else max(units, key=shape.__getitem__, default=None)
    )
    return ArrayType(
        dtype, extents, tuple([1 if axis == unit else None for axis in range(last + 1)])
    )


def _last_extent(array: Any, axes: Axes) -> int | None:
    """None if it is dynamic."""
    chosen, last = (axes,) if isinstance(axes, int) else axes, array.ndim - 1
    return None if axes is True or last < 0 or last in chosen or -1 in chosen else array.shape[-1]


def _dynamic_axes(name: str, axes: Axes, rank: int) -> Sequence[int]:
    if isinstance(axes, bool):
        return range(rank if axes else 0)
    chosen = [axes] if isinstance(axes, int) else axes
    for axis in chosen:
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise ArgumentError(f"dynamic names axis {axis!r} of {name}, which has {rank} axes")
    return [axis % rank for axis in chosen]
