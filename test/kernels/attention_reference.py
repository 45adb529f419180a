"""Attention in float64, written plainly, and the comparison with it."""

import numpy as np
from hypothesis import HealthCheck, settings
from ml_dtypes import finfo

import nvdsl as nv

GUARD = -77.0


def examples(count):
    checks = list(HealthCheck)
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=checks
    )


def shrink_the_card(monkeypatch, multiprocessors):
    """So that small shapes give each block several jobs."""
    monkeypatch.setattr(nv, "multiprocessors", lambda *_: multiprocessors)


def reference(q, k, v, causal=False, scale=None, *, window=None, softcap=None, mask=None, shift=0):
    """Of [..., heads, length, d]: the result, a bound for its error, and the log-sum-exp."""
    q, k, v = (x.astype(np.float64).repeat(q.shape[-3] // x.shape[-3], -3) for x in (q, k, v))
    logits = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * np.tanh(logits / softcap)
    ahead = np.arange(k.shape[-2]) - np.arange(q.shape[-2])[:, None] - shift
    left, right = (np.inf if side is None else side for side in window or (None, None))
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    if mask is not None and mask.dtype == bool:
        seen = seen & mask
    elif mask is not None:
        logits = logits + mask.astype(np.float64)
    logits = np.where(seen, logits, -np.inf)
    maximum = logits.max(-1, keepdims=True, initial=-1e300)
    weights = np.exp(logits - maximum)
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        return weights @ v, weights @ abs(v), (maximum + np.log(total))[..., 0]


def compare(result, lse, expected):
    """The weights are rounded once, and so is the result."""
    exact, magnitude, logs = expected
    assert result.shape == exact.shape
    error, eps = abs(result.astype(np.float64) - exact), float(finfo(result.dtype).eps)
    assert (error <= eps * magnitude + 1e-7).all()
    assert exact.size < 256 or np.linalg.norm(error) <= 0.4 * eps * np.linalg.norm(exact)
    if lse is not None:
        np.testing.assert_allclose(lse, np.broadcast_to(logs, lse.shape), rtol=1e-5, atol=1e-3)
