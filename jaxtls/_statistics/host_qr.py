"""The summary of a single small fit, computed on the host with LAPACK's QR factorization."""

import math

import numpy as np
from scipy.linalg import lapack

from jaxtls._statistics.summary import PlainSummary

# A fit is near-exact if its residual norm is below this fraction of the magnitude of y.
_NEAR_EXACT_RATIO = 1e-3


def _center_columns(z: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the centered columns `z (m, n)` and their weighted mean `(m,)`.

    Subtracting one data row first makes a constant column exactly zero.
    """
    shift = z[:, 0 if weights is None else weights.argmax()]
    z = z - shift[:, None]
    shifted_mean = z.sum(axis=1) / z.shape[1] if weights is None else z @ weights / weights.sum()
    return z - shifted_mean[:, None], shift + shifted_mean


def summarize_on_host(
    z: np.ndarray, weights: np.ndarray | None, fit_intercept: bool
) -> PlainSummary | None:
    """Return the summary, without a batch axis, of the columns `z (m, n)` of `[X y]`.

    Return None if at most `m` rows are in use, or if a value or weight is invalid. Only the upper
    triangle of the summary's `factor` is meaningful.
    """
    if weights is not None or math.isnan(z.sum()):
        is_used = ~np.isnan(z).any(axis=0) & (weights is None or np.abs(weights) > 0)
        z, weights = z[:, is_used], None if weights is None else weights[is_used]
    m, n = z.shape
    if n <= m:
        return None

    def center_and_weight(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z, mean = _center_columns(z, weights) if fit_intercept else (z, np.zeros(m))
        return z if weights is None else z * np.sqrt(weights), mean

    columns, mean = center_and_weight(z)
    factor = lapack.dgeqrf(columns.T)[0][:m]
    if abs(factor[-1, -1]) < _NEAR_EXACT_RATIO * abs(factor[:-1, -1]).max():
        # The residuals are more accurate if computed before the Householder reflections.
        slopes = lapack.dtrtrs(factor[:-1, :-1], factor[:-1, -1])[0]
        extended = center_and_weight(z.astype(np.longdouble))[0]
        residuals = (extended[-1] - slopes @ extended[:-1]).astype(z.dtype)
        factor[-1, -1] = lapack.dgeqrf(np.vstack([columns[:-1], residuals]).T)[0][m - 1, -1]
    weight = np.float64(n) if weights is None else weights.sum()
    if not math.isfinite(factor.sum() + weight):
        return None
    return PlainSummary(np.int32(n), weight, mean, factor, np.False_)
