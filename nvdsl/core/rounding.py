"""Arithmetic on Python floats that rounds as the hardware does."""

from fractions import Fraction


def fused_multiply_add(a: float, b: float, c: float) -> float:
    """`a * b + c`, rounded once."""
    plain = a * b + c  # which has the infinities, the NaNs and the sign of a zero
    try:
        return float(Fraction(a) * Fraction(b) + Fraction(c)) or plain
    except (OverflowError, ValueError):
        return plain
