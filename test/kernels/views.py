"""Awkward views of given values."""

import numpy as np

GUARD = -77.0
VIEWS = ("plain", "column-major", "offset", "every other", "reversed", "padded")


def view_of(values, kind):
    """The same values inside a frame of guard values, and that frame."""
    if kind == "column-major":
        view, frame = view_of(values.T, "plain")
        return view.T, frame
    *outer, n = values.shape
    width, part = {
        "plain": (n, slice(None)),
        "offset": (n + 1, slice(1, None)),
        "every other": (2 * n, slice(None, None, 2)),
        "reversed": (n, slice(None, None, -1)),
        "padded": (n // 16 * 16 + 16, slice(n)),
    }[kind]
    frame = np.full((*outer, width), int(GUARD)).astype(values.dtype)
    frame[..., part] = values
    return frame[..., part], frame
