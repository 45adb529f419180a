"""Text that shows a run-time value has only a mark in its place, so nothing may look into it."""

from __future__ import annotations

import re
from typing import TypeVar

from nvdsl.core.errors import TraceError
from nvdsl.lang.values.number import FORMAT_MARK

T = TypeVar("T")
UNDECIDED = "<set on some paths>"
_SHOWN_VALUE = re.compile(
    rf"{FORMAT_MARK}\d+{FORMAT_MARK}|{UNDECIDED}|^[(\[]*<run-time \w+>|<run-time \w+>[,)\]]*$"
)


def legible(item: T) -> T:
    """`item`, whose characters are about to be looked at if it is text."""
    if isinstance(item, str) and _SHOWN_VALUE.search(item):
        raise TraceError("text that shows a run-time value can be printed, but not compared")
    return item
