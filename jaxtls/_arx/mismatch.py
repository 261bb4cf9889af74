"""Test the autocorrelations of the residuals against those that the noise model predicts.

The residual of a correct model is a moving average of the noise on each signal, with the model's
coefficients as weights. Its autocorrelations therefore follow from `a`, `b` and the noise ratios.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jaxtls._arx.lags import Structure
from jaxtls._arx.response import System
from jaxtls._linalg.batched import get_epsilon, multi_dot, safe_reciprocal, sum_axis0

# The significance level for all lags and outputs of one fit together.
_ALPHA = 1e-3
# The tolerated error in the logarithm of each noise variance, which is 25% in a standard deviation.
_LOG_VARIANCE_TOLERANCE = 0.45
# The tolerated error in an autocorrelation, for noise that is not exactly white.
_AUTOCORRELATION_TOLERANCE = 0.03
_MAX_UNROLLED_LAGS = 4


class ResidualStatistics(NamedTuple):
    """The sample autocorrelations of the residuals of `coef`, at the lags from 1."""

    coef: Array  # (..., p, d)
    autocorrelation: Array  # (..., lags, d)
    pair_count: Array  # (..., lags) the number of pairs of complete rows at each lag
    is_testable: Array  # (..., d) False for a fit that is not `OK`, and for noise-free data


def compute_residual_floor(normals: Array, norms: Array, offset_norms: Array) -> Array:
    """Return the residual norm `(d, ...)` below which rounding errors may dominate the noise.

    `normals (m, d, ...)` maps a row to its residuals. `norms (m, ...)` and `offset_norms (m, ...)`
    are the norms of the centered columns and of their means.
    """
    eps = get_epsilon(normals)
    # The lower bound covers float64 data that was once stored in float32.
    errors = max(32 * eps, 1e-6) * norms + 4 * eps * offset_norms
    return sum_axis0(jnp.abs(normals) * errors[:, None])


def _make_noise_filters(b: Array, system: System, lag_count: int) -> tuple[Array, Array, Array]:
    """Return the weights of the unit-variance output, input and equation noise in each residual.

    The shapes are `(..., lag_count + 1, d, d)`, `(..., lag_count + 1, d, inputs)` and `(..., d)`.
    Each residual is scaled to a largest weight of 1, so that no square overflows.
    """
    a, noise = system.a, system.noise
    d = a.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(d, dtype=a.dtype), (*a.shape[:-3], 1, d, d))
    y_filter = jnp.concatenate([identity, -a], axis=-3) * noise.y[..., None, None, :]
    u_filter = -b * noise.u[..., None, None, :]
    y_max, u_max = (jnp.abs(weights).max((-3, -1), initial=0) for weights in (y_filter, u_filter))
    scale = safe_reciprocal(y_max + u_max + noise.equation)

    def pad_lags(weights: Array) -> Array:
        pad_widths = [(0, 0)] * weights.ndim
        pad_widths[-3] = 0, lag_count + 1 - weights.shape[-3]
        return jnp.pad(weights * scale[..., None, :, None], pad_widths)

    return pad_lags(y_filter), pad_lags(u_filter), noise.equation * scale


def _predict_autocorrelations(
    structure: Structure, system: System, has_correlation: bool, lag_count: int
) -> tuple[Array, Array]:
    """Return the autocorrelations `(..., lag_count, d)` of the residuals, and their sensitivities.

    A sensitivity sums the absolute derivatives in the logarithms of the noise variances.
    """
    # The delays matter only if the noise on an input is correlated with that on an output.
    b = system.align_b_by_lag(structure) if has_correlation else system.b
    y_filter, u_filter, equation = _make_noise_filters(b, system, lag_count)

    def sum_lagged_products(left: Array, right: Array, lag: Array | int) -> Array:
        padded = jnp.concatenate([right, jnp.zeros_like(right)], axis=-3)
        return (left * lax.dynamic_slice_in_dim(padded, lag, lag_count + 1, axis=-3)).sum(axis=-3)

    def compute_autocovariances(lag: Array | int) -> Array:
        """Return the contribution `(..., d, signals)` of the noise on each signal."""
        u_terms = sum_lagged_products(u_filter, u_filter, lag)
        if has_correlation:
            cross_filter = multi_dot(y_filter, system.noise.corr.mT[..., None, :, :])
            u_terms += sum_lagged_products(u_filter, cross_filter, lag)
            u_terms += sum_lagged_products(cross_filter, u_filter, lag)
        return jnp.concatenate([sum_lagged_products(y_filter, y_filter, lag), u_terms], axis=-1)

    variances = compute_autocovariances(0)
    inverse_variance = safe_reciprocal(variances.sum(axis=-1) + equation**2)

    def predict_at_lag(_: None, lag: Array) -> tuple[None, tuple[Array, Array]]:
        autocovariances = compute_autocovariances(lag)
        expected = autocovariances.sum(axis=-1) * inverse_variance
        sensitivity = jnp.abs(autocovariances - expected[..., None] * variances).sum(axis=-1)
        sensitivity += jnp.abs(expected) * equation**2
        return None, (expected, sensitivity * inverse_variance)

    lags = jnp.arange(1, lag_count + 1, dtype=np.int32)
    _, results = lax.scan(predict_at_lag, None, lags, unroll=_MAX_UNROLLED_LAGS)
    expected, sensitivity = results
    return jnp.moveaxis(expected, 0, -2), jnp.moveaxis(sensitivity, 0, -2)


def detect_noise_mismatch(
    structure: Structure, system: System, has_correlation: bool, residuals: ResidualStatistics
) -> Array:
    """Return `(...)` whether an autocorrelation in `residuals` contradicts `system.noise`.

    `system` has the coefficients `residuals.coef`. A deviation must exceed the sampling error and
    the effect of a small error in each noise level, so a long record does not need exact levels.
    """
    system, residuals = lax.stop_gradient((system, residuals))
    *_, lag_count, d = residuals.autocorrelation.shape
    expected, sensitivity = _predict_autocorrelations(structure, system, has_correlation, lag_count)
    p = residuals.coef.shape[-2]
    pair_dof = residuals.pair_count[..., None] - (p + 1)
    # Bartlett's variance beyond the last lag. Unlike that of a lower lag, it also holds with gaps.
    variance = (1 + 2 * (expected**2).sum(axis=-2, keepdims=True)) * safe_reciprocal(pair_dof)
    critical_value = float(-scipy.special.ndtri(_ALPHA / (2 * lag_count * d)))
    tolerance = _AUTOCORRELATION_TOLERANCE + _LOG_VARIANCE_TOLERANCE * sensitivity
    squared_threshold = critical_value**2 * variance + tolerance**2
    is_significant = (residuals.autocorrelation - expected) ** 2 > squared_threshold
    return (is_significant & (pair_dof > 0) & residuals.is_testable[..., None, :]).any((-2, -1))
