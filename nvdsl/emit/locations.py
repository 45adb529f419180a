"""Give each traced op the user's line.

MLIR's bindings do that quickly, for raw builders too, but fail on a frame whose path is not UTF-8.
A trace that meets such a path goes on without them, and `emit` finds the lines itself.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

import mlir
from mlir import ir

from nvdsl.core.errors import KERNELS_DIR, PACKAGE_DIR, SourceLine, user_line

_MACHINERY = (PACKAGE_DIR, *mlir.__path__, contextlib.__file__, functools.__file__)

_finds_lines = False  # the contexts' lock covers this, as it does the bindings' settings


def location_of(line: SourceLine) -> ir.Location:
    file = ir.StringAttr.get(os.fsencode(line.file))
    return ir.Location.from_attr(ir.Attribute.parse(f"loc({file}:{line.number}:0)"))


def explicit_location() -> ir.Location | None:
    """The location for a new op, or None if the bindings supply it."""
    return location_of(line) if _finds_lines and (line := user_line()) else None


def _is_utf8(path: str) -> bool:
    return path.encode(errors="ignore").decode() == path


def expect_file(path: str) -> None:
    """Code from this file is about to run in the present trace."""
    global _finds_lines
    if not path.isascii() and not _is_utf8(path):
        _finds_lines = True
        ir._globals.set_loc_tracebacks_enabled(False)


@functools.cache
def _skip_machinery() -> None:
    if all(map(_is_utf8, _MACHINERY)):
        for path in _MACHINERY:
            ir._globals.register_traceback_file_exclusion(path)
        ir._globals.register_traceback_file_inclusion(KERNELS_DIR)


@contextlib.contextmanager
def user_locations() -> Iterator[None]:
    global _finds_lines
    _skip_machinery()
    caller = user_line()
    with ir.loc_tracebacks(max_depth=1):
        try:
            for path in (*_MACHINERY, caller.file if caller else ""):
                expect_file(path)
            yield
        finally:
            _finds_lines = False
