"""Python's values as C text. Whatever a user wrote reaches C only through these."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from nvdsl.core.errors import SourceLine


def string(text: str) -> str:
    """A string literal. `?` is escaped too, since it can start a trigraph."""
    plain = (32 <= byte < 127 and byte not in b'"\\?' for byte in range(256))
    table = [chr(byte) if fits else f"\\{byte:03o}" for byte, fits in enumerate(plain)]
    return '"' + "".join(table[byte] for byte in text.encode(errors="replace")) + '"'


def comment(text: str) -> str:
    """Text that is safe inside a comment."""
    return re.sub(r"[^\w .,:;()\[\]=<>+-]", lambda found: f"%{ord(found[0]):X}", text, flags=re.A)


def integer(number: int) -> str:
    if number == -(2**63):
        return "INT64_MIN"
    return str(number) if abs(number) < 2**31 else f"INT64_C({number})"


def real(number: float) -> str:
    if math.isfinite(number):
        return number.hex()
    return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"


def braces(items: Iterable[object]) -> str:
    """An initialiser, which C does not allow to be empty."""
    spelled = (integer(item) if isinstance(item, int) else str(item) for item in items)
    return "{" + (", ".join(spelled) or "0") + "}"


def place(line: SourceLine | None) -> str:
    """The end of a message. It leaves out the folders of the machine that exported."""
    return f" ({line.brief})" if line else ""
