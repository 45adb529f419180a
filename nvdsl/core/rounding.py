"""Arithmetic on the host that rounds as the hardware does."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def fused_multiply_add(a: float, b: float, c: float) -> float:
    """`a * b + c`, rounded once. The plain sum has the infinities, the NaNs and a zero's sign."""
    try:
        # The simulator does this for each element, and `Fraction` takes several times as long.
        (an, ad), (bn, bd), (cn, cd) = (x.as_integer_ratio() for x in (a, b, c))
        return (an * bn * cd + cn * ad * bd) / (ad * bd * cd) or a * b + c
    except (OverflowError, ValueError):
        return a * b + c


def round_half_away(x: ArrayLike) -> NDArray[np.floating]:
    """C's `round`."""
    return np.copysign(np.trunc(np.abs(x)) + (np.abs(x) % 1 >= 0.5), x)
