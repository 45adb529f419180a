"""Division by a run-time number without a divide, which is too slow for a kernel's first steps."""

from __future__ import annotations

from typing import NamedTuple

from nvdsl.core import dtypes
from nvdsl.lang.values.functions import maximum
from nvdsl.lang.values.number import Integer, Number, cast, known_value, where


class Divisor(NamedTuple):
    """Divides numbers from 0 to 2^31. Made in the host function, it costs a kernel a multiply."""

    value: Integer
    reciprocal: Integer

    @staticmethod
    def of(number: Integer) -> Divisor:
        """0 counts as 1."""
        known = known_value(number)
        value = cast(maximum(number, 1), dtypes.u32) if known is None else max(known, 1)
        return Divisor(value, (2**32 - 1) // value)

    def divmod(self, number: Integer) -> tuple[Number, Number]:
        """The quotient and the remainder, as u32."""
        number = cast(number, dtypes.u32)
        if isinstance(self.value, int):
            return divmod(number, self.value)
        # It is the quotient, or one less.
        guess = cast(cast(number, dtypes.u64) * self.reciprocal >> 32, dtypes.u32)
        rest = number - guess * self.value
        is_short = rest >= self.value
        return where(is_short, guess + 1, guess), where(is_short, rest - self.value, rest)
