"""Noticing that a wrapper's own Python reads or writes the elements of its arrays.

Only a wrapper's `jit` calls are replayed or exported, so any other use of an element would be lost.
Whatever is not known to leave elements alone counts as a touch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from nvdsl.core.errors import PACKAGE_DIR
from nvdsl.runtime.libraries.adapters import describe, library_of
from nvdsl.runtime.libraries.autograd import leaves

if TYPE_CHECKING:
    from torch import Tensor

# Takes the name of the operation, before it runs if it can be known then.
Report = Callable[[str], None]

_LAYOUT = frozenset(
    """__array_finalize__ __array_interface__ __array_priority__ __class__ __dict__ __len__
    _base _c_contiguous _f_contiguous _is_functional_tensor _init _set_shape_and_strides _shape
    _strides _version data_ptr device dim dtype element_size empty_like flags full_like
    get_device grad_fn is_complex is_conj is_contiguous is_cpu is_cuda is_floating_point
    is_inference is_leaf is_meta is_neg is_sparse itemsize layout may_share_memory nbytes ndim
    ndimension nelement new_empty new_full new_ones new_zeros numel ones_like requires_grad
    result_type shape shares_memory size storage_offset stride strides zeros_like""".split()
)
# Each leaves elements alone if its result is a view. Some copy when they cannot make one.
_VIEWS = frozenset(
    """T __getitem__ __iter__ adjoint array_split as_strided atleast_1d atleast_2d atleast_3d
    broadcast_to chunk contiguous data detach diagonal expand expand_as expand_dims flatten flip mT
    moveaxis movedim narrow permute ravel reshape reshape_as select split squeeze swapaxes t
    tensor_split to transpose unbind unflatten unfold unsqueeze view view_as""".split()
)
_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
_OPERATORS = [
    *(form + name for name in _ARITHMETIC for form in ("", "r", "i")),
    *"lt le eq ne gt ge neg pos abs invert bool int float complex index contains".split(),
    *"setitem copy deepcopy bytes format repr str array_ufunc".split(),
]

_report: ContextVar[Report] = ContextVar("report", default=lambda operation: None)


@contextmanager
def watching(values: Sequence[object], report: Report) -> Iterator[list[object]]:
    """Gives the values to use in place of these, on the same memory, and reports each touch."""
    tensors = [each for each in leaves(values) if library_of(each) == "torch"]
    with ExitStack() as stack:
        stack.callback(_report.reset, _report.set(report))
        if tensors:
            stack.enter_context(_torch_mode()({_storage(each) for each in tensors}, report))
        given = [replaced(each, _watched) for each in values]
        if any(library_of(each) == "cupy" and _is_watched(each) for each in leaves(given)):
            stack.enter_context(_cupy_hook()())
        yield given


def call(
    function: Callable[..., object],
    args: Sequence[object],
    keywords: Mapping[str, object],
    report: Report,
) -> object:
    """Call `function`, and report each touch of its arguments."""
    given, count = [*args, *keywords.values()], len(args)
    with watching(given, report) as values:
        result = function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
    pairs = zip([*values, *leaves(values)], [*given, *leaves(given)], strict=True)
    originals = {id(value): original for value, original in pairs}
    if id(result) in originals:
        return originals[id(result)]
    if any(map(_is_watched, leaves([result]))):
        return replaced(result, lambda array: originals.get(id(array), _plain(array)))
    return result


def report(operation: str) -> None:
    """For what nvdsl itself does in a wrapper, and a repeat must not skip."""
    _report.get()(operation)


@contextmanager
def unwatched() -> Iterator[None]:
    """For nvdsl's own work on copies, such as a tuning search, in the middle of a wrapper."""
    token = _report.set(lambda operation: None)
    try:
        yield
    finally:
        _report.reset(token)


def replaced(value: object, change: Callable[[object], object]) -> object:
    """`value`, with each array in it changed."""
    if isinstance(value, (tuple, list)) and any(map(library_of, leaves(value))):
        return getattr(value, "_make", type(value))([replaced(item, change) for item in value])
    return change(value) if library_of(value) else value


def _watched(array: object) -> object:
    kind: type = type(array)
    if not hasattr(kind, "__array_finalize__") or _is_watched(array):
        return array
    return array.view(type=_watched_class(kind))  # type: ignore[attr-defined]


def _is_watched(value: object) -> bool:
    return hasattr(type(value), "_nvdsl_watched")


def _plain(array: object) -> object:
    if not _is_watched(array):
        return array
    (kind,) = type(array).__bases__
    return kind.view(array, type=kind)  # type: ignore[attr-defined]


def _is_view(result: object, array: object) -> bool:
    low, high = describe(array).span
    spans = [describe(x).span if library_of(x) else (0, 1) for x in leaves([result])]
    return all(start == end or low <= start < high for start, end in spans)


@cache
def _watched_class(kind: type) -> type:
    """A subclass of NumPy's or CuPy's array. Its views are of that class too."""

    def touching(name: str) -> Callable[..., object]:
        def method(self: object, *args: object, **keywords: object) -> object:
            _report.get()(name)
            if name == "__array_ufunc__":  # which declines arrays that override it
                args = tuple(replaced(each, _plain) for each in args)
                keywords = {key: replaced(value, _plain) for key, value in keywords.items()}
            return getattr(kind, name)(_plain(self), *args, **keywords)

        return method

    def viewing(name: str) -> Callable[..., object]:
        def method(self: object, *args: object, **keywords: object) -> object:
            result = getattr(kind, name)(self, *args, **keywords)
            if not _is_view(result, self):
                _report.get()(name)
            return result

        return method

    def function(self: object, called: Callable[..., object], *rest: object) -> object:
        if called.__name__ not in _LAYOUT | _VIEWS:
            _report.get()(called.__name__)
        return own_function(self, called, *rest)

    def attribute(self: object, name: str) -> object:
        if name.startswith("__cupy_override"):  # CuPy's kernels ask each operand for this
            _report.get()("a CuPy kernel")
        found = own(self, name)
        # Whoever holds the raw memory can use it unseen, as `x.data.memset(...)` does.
        is_raw = name == "data" and not sys._getframe(1).f_code.co_filename.startswith(PACKAGE_DIR)
        if is_raw or not (name in _LAYOUT or name in _VIEWS or name in members):
            _report.get()(name)
        return found

    own, own_function = (getattr(kind, x) for x in ("__getattribute__", "__array_function__"))
    operators = [f"__{name}__" for name in _OPERATORS]
    members: dict[str, object] = {
        **{name: touching(name) for name in operators if hasattr(kind, name)},
        **{name: viewing(name) for name in _VIEWS if callable(getattr(kind, name, None))},
        "__array_function__": function,
        "__getattribute__": attribute,
        "_nvdsl_watched": True,
    }
    members["__iter__"] = lambda self: (self[i] for i in range(len(self)))
    return type(kind.__name__, (kind,), members)


@cache
def _cupy_hook() -> type:
    """Many of CuPy's functions read an array without asking it, but need memory for a result."""

    class Allocations(sys.modules["cupy"].cuda.MemoryHook):  # type: ignore[misc, name-defined]
        name = property(lambda self: f"nvdsl {id(self)}")  # hooks of one name cannot nest

        def malloc_preprocess(self, **details: int) -> None:
            _report.get()("a CuPy function that allocates")

    return Allocations


def _storage(tensor: Tensor) -> int | None:
    try:
        with sys.modules["torch"]._C.DisableTorchFunction():  # hidden from an outer watch
            return tensor.untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):  # it has none
        return None


@cache
def _torch_mode() -> type:
    torch = sys.modules["torch"]

    class TouchWatch(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __init__(self, storages: set[int | None], report: Report) -> None:
            self._storages, self._report = storages, report

        def _holds(self, value: object) -> bool:
            return isinstance(value, torch.Tensor) and _storage(value) in self._storages

        def __torch_function__(
            self,
            function: Callable[..., object],
            types: object,
            args: Sequence[object] = (),
            keywords: Mapping[str, object] | None = None,
        ) -> object:
            name, keywords = getattr(function, "__name__", "an operator"), keywords or {}
            if name == "__get__":
                getter = function.__self__  # type: ignore[attr-defined]
                name = getattr(getter, "fget", getter).__name__
            given = (
                [] if name in _LAYOUT else [*map(self._holds, leaves([args, *keywords.values()]))]
            )
            may_view = name in _VIEWS and (name.endswith("_as") or not any(given[1:]))
            if any(given) and not may_view:
                self._report(name)
            result = function(*args, **keywords)
            if may_view and given[0] and not all(map(self._holds, leaves([result]))):
                self._report(name)
            return result

    return TouchWatch
