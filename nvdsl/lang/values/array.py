"""Arrays in global, shared and local memory, indexed and viewed as NumPy's are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar, overload

from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import emit
from nvdsl.lang.fragment import Fragment, FragmentLike, load_privately, private_layout
from nvdsl.lang.protocols import Elementwise, Indexer
from nvdsl.lang.values.indexing import Index, Key, full_key
from nvdsl.lang.values.memref import Memref
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    Operand,
    Operators,
    Shape,
    cast,
    elementwise,
    is_number,
    require_fit,
    typed,
)

A = TypeVar("A", bound="Array")
_MOST_FILLED = 256


def _in_place(combine: Callable[[Array, Operand], Operand]) -> Callable[[A, Operand], A]:
    def update(array: A, other: Operand) -> A:
        result = combine(array, other)
        if getattr(result, "dtype", array.dtype).is_float and not array.dtype.is_float:
            raise TraceError(
                f"{array!r} cannot be updated in place with floats, as NumPy's cannot; "
                "to drop the fractions, assign the result"
            )
        if array.ndim:
            array._assign(result)
        else:
            array[()] = result
        return array

    return update


def _indexer_in(key: object) -> Indexer | None:
    keys = key if isinstance(key, tuple) else (key,)
    return next((each for each in keys if isinstance(each, Indexer)), None)


class Array(Memref[Fragment]):
    """An array in global, shared or local memory, indexed and viewed as NumPy's are.

    Whole indices load and store an element; anything less gives a view. Operators load it and give
    a fragment, and augmented assignments write the result back. As the annotation of a `jit`
    function's parameter, it also admits the caller's NumPy, CuPy or torch array.
    """

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __ipow__ = _in_place(operator.mul), _in_place(operator.pow)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __ixor__ = _in_place(operator.mod), _in_place(operator.xor)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)

    def __iter__(self) -> Iterator[Indexed]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} has no truth value; test an element, or `is None`")

    def __contains__(self, item: object) -> bool:
        raise TraceError(f"`in` cannot search {self!r}; use any() of a comparison")

    def view(self, dtype: object) -> NoReturn:
        raise TraceError(f"{self!r} cannot be viewed as another type; view an element, or load()")

    def __pos__(self) -> Fragment:
        return self.load() if self.ndim else self[()]  # type: ignore[return-value]

    def only_element(self) -> Number:
        """What decides its truth, as in NumPy."""
        if any(extent != 1 for extent in self.static_shape):
            raise TraceError(f"{self!r} has no truth value; test an element, or `is None`")
        return self[(0,) * self.ndim]

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> Fragment:
        """A fragment among the operands decides which thread loads what."""
        operands = [x[()] if isinstance(x, Array) and not x.ndim else x for x in operands]
        for x in operands:
            if isinstance(x, Elementwise) and not isinstance(x, Array):
                return x.apply_elementwise(function, operands)
        loaded = [x.load() if isinstance(x, Array) else x for x in operands]
        return elementwise(function)(*loaded)  # type: ignore[return-value]

    @overload
    def __getitem__(self, key: Integer | tuple[Integer, ...]) -> Indexed: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: Key) -> Array: ...
    @overload
    def __getitem__(self, key: Indexer | tuple[Index | Indexer, ...]) -> Array: ...
    def __getitem__(self, key: Any) -> object:
        if (indexer := _indexer_in(key)) is not None:
            return indexer.gather_from(self, full_key(key, self.ndim))
        return self._select(key)

    def _is_taken(self, parent: Array, key: Key) -> bool:
        return self.cut is not None and self.cut.parent is parent and self._key is key

    def __setitem__(self, key: Key | Indexer | tuple[Index | Indexer, ...], item: Operand) -> None:
        if (indexer := _indexer_in(key)) is not None:
            indexer.scatter_to(self, full_key(key, self.ndim), item)  # type: ignore[arg-type]
        else:
            self._write(key, item)  # type: ignore[arg-type]

    def _write(self, key: Key, item: Operand) -> None:
        keys = full_key(key, self.ndim)
        if any(k is None or isinstance(k, slice) for k in keys):
            # `x[key] += y` ends by assigning the view, which it has updated, to itself.
            if not (isinstance(item, Array) and item._is_taken(self, key)):
                self[key]._assign(item)
            return
        indices = self._element(self._windows(keys))
        require_fit(item, self.dtype, f"an element of {self!r}")
        stored = cast(item, self.dtype)
        if not isinstance(stored, Number) or stored.length:
            raise TraceError(f"one element cannot hold {item!r}; assign to a slice")
        emit("memref.store", stored, self, indices)

    def _assign(self, item: object) -> None:
        """This thread writes every element."""
        if isinstance(item, Array):
            item = item.load()
        elif is_number(item):
            if None in self.static_shape or self.size > _MOST_FILLED:
                raise TraceError(
                    f"each thread would fill all of {self!r} by itself; a slice that takes a "
                    f"number has a constant size of at most {_MOST_FILLED}. Use a loop"
                )
            require_fit(item, self.dtype, f"an element of {self!r}")
            item = Fragment(private_layout(self.shape), typed(item, self.dtype, self.size))
        elif isinstance(item, Operators) and not isinstance(item, FragmentLike):  # a gather
            item = item.astype(self.dtype)
        if not isinstance(item, FragmentLike):
            raise TraceError(f"a slice takes a fragment, an array or a number, not {item!r}")
        (item if isinstance(item, Fragment) else item.as_fragment()).store(self)

    def load(
        self, shape: Shape | None = None, at: Shape | None = None, fill: Numeric = 0
    ) -> Fragment:
        """This thread's copy in registers, as a fragment. Aligned rows move 16 bytes at a time.

        With `shape` and `at`, only the part that starts there; beyond the edges it holds `fill`.
        """
        if shape is None:
            return load_privately(self, at, fill)
        return Fragment.load(private_layout(shape), self, at, fill)


if TYPE_CHECKING:

    class _ClosedUnderOperators(Operators[Numeric, "Indexed"]): ...

    class Indexed(_ClosedUnderOperators, Number, Array):  # type: ignore[misc]
        """What integers select: an element or a view, by a rank that types do not tell."""

    # A protocol requires its own members only, but offers those of every base. So any library's
    # array is one of these, and a traced function sees all of `Array` in it.
    class ArrayArgument(Array, Protocol):  # type: ignore[misc]
        """An array: the caller's NumPy, CuPy or torch array, and the kernel's view of it."""

        @property
        def ndim(self) -> int: ...
        def __len__(self) -> int: ...

else:
    ArrayArgument = Array
