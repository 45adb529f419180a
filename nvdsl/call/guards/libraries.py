"""Whose code a guard reads, and which of the rest is known to depend on its arguments alone."""

from __future__ import annotations

import sys

from nvdsl.call import objects
from nvdsl.core.errors import is_user_file

# nvdsl and its tools keep no state that decides a trace. pytest is in every test's `assert`.
_TRUSTED = frozenset("nvdsl mlir pytest _pytest".split())
_ARRAY_LIBRARIES = frozenset("numpy ml_dtypes torch cupy jax".split())
_PURE_MODULES = frozenset(
    """builtins abc bisect cmath collections contextlib copy dataclasses enum fractions functools
    heapq itertools json math numbers operator pprint re reprlib statistics string struct textwrap
    types typing collections_abc numpy ml_dtypes""".split()
)
_PURE_NAMES = frozenset(
    """argparse.Namespace argparse._AttributeHolder _warnings.warn torch.Tensor torch.Size
    torch.dtype torch.finfo torch.iinfo torch.is_tensor torch.empty_like torch.zeros_like
    cupy.ndarray logging.debug logging.info
    logging.warning logging.error""".split()
)
# In a pure module, these reach files, hidden state, or names that the code does not spell.
_IMPURE_NAMES = frozenset(
    """open input eval exec globals __import__ breakpoint load loadtxt genfromtxt fromfile
    fromregex memmap open_memmap DataSource geterr get_printoptions getbufsize""".split()
)
_IMPURE_MODULES = ("numpy.random", "numpy.ctypeslib")
# These read attributes that no code names.
REFLECTION = frozenset(
    """getattr hasattr vars dir attrgetter methodcaller format format_map Formatter suppress
    __dict__ __getattribute__ __getstate__ __reduce__ __reduce_ex__""".split()
)
# Methods that Python or nvdsl calls on any object that has them, though the caller names none.
HOOKS = frozenset(
    """keys items read write apply_elementwise gather_from scatter_to name_after trace_loop
    trace_region only_element as_fragment load_fragment store_fragment""".split()
)
# These lead to values by ways that a guard does not follow.
INTROSPECTION = frozenset(
    "__globals__ __closure__ __subclasses__ __builtins__ f_globals f_locals f_back".split()
)


def _root(module: object) -> str:
    return str(module).partition(".")[0]


def is_trusted(module: object) -> bool:
    return _root(module) in _TRUSTED


def is_library(module: object) -> bool:
    """Whether the module's code goes unread. Any other package counts as the user's."""
    root = _root(module)
    if root in sys.stdlib_module_names:
        file = getattr(sys.modules.get(root), "__file__", None)
        return file is None or not is_user_file(file)
    return root in _TRUSTED or root in _ARRAY_LIBRARIES


def is_pure(module: object, name: str) -> bool:
    """Whether a library's function or class reads only what it is given."""
    if is_trusted(module) or f"{module}.{name}" in _PURE_NAMES:
        return True
    is_exception = name in _IMPURE_NAMES or f"{module}.{name}".startswith(_IMPURE_MODULES)
    return _root(module).lstrip("_") in _PURE_MODULES and not is_exception


def is_users(kind: type) -> bool:
    module = kind.__module__
    return not objects.is_native(kind) and (module == "builtins" or not is_library(module))
