"""Heteroskedasticity and autocorrelation consistent (HAC) standard errors.

A row's score is its contribution to the error of an estimate. The Newey-West variance weights the
lagged products of the scores with the Bartlett kernel. It equals the sum of the squared moving sums
of the scores, divided by the window length. That form is nonnegative, and its cost does not depend
on the number of lags.

A row with a leverage of 1 has no residual, so its score lacks its noise. A coefficient that such a
row determines keeps its classical standard error.
"""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._linalg.batched import get_diagonal, max_axis0, safe_reciprocal, safe_sqrt, sum_axis0
from jaxtls._linalg.complex import from_pairs
from jaxtls._linalg.reductions import cumsum_rows, sum_rows, transform_rows
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import Solver
from jaxtls._solvers.inference.influence import Influence
from jaxtls._statistics.materialized import materialize_rows
from jaxtls._statistics.sources import RowSource
from jaxtls._statistics.summary import Parameters

# A row determines a coefficient if it exceeds this leverage and this fraction of its variance.
_MIN_LEVERAGE = 0.95
_MIN_VARIANCE_FRACTION = 0.25


def _sum_products(a: Array, b: Array) -> Array:
    """Return the real part of the inner product of `a` and `b` over the row axis."""
    return sum_rows((a * b.conj()).real)


def _select_lags(scores: Array, row_count: Array) -> Array:
    """Return the lag count `(batch,)` from Andrews's AR(1) rule, at most `row_count // 4`.

    The rule uses the series in `scores (k, batch, n)` with the largest absolute autocorrelation.
    """
    lagged_products = _sum_products(scores[..., 1:], scores[..., :-1])
    rho = max_axis0(jnp.abs(lagged_products) * safe_reciprocal(_sum_products(scores, scores)))
    bandwidth = 1.1447 * jnp.cbrt(row_count * (2 * rho * safe_reciprocal(1 - rho * rho)) ** 2)
    return jnp.minimum(bandwidth, row_count // 4).astype(np.int32)


def _compute_moving_sums(scores: Array, lags: Array, max_lags: int) -> Array:
    """Return the sum over every window of `lags + 1` rows that overlaps `scores (k, batch, n)`.

    The result is padded with zeros to `(k, batch, n + max_lags)`.
    """
    cumulative = cumsum_rows(jnp.pad(scores, ((0, 0), (0, 0), (max_lags + 1, max_lags))))
    window_count = scores.shape[2] + max_lags

    def slice_lagged(cumulative: Array, lags: Array) -> Array:
        return lax.dynamic_slice_in_dim(cumulative, max_lags - lags, window_count, axis=1)

    return cumulative[..., max_lags + 1 :] - jax.vmap(slice_lagged, (1, 0), 1)(cumulative, lags)


def _find_single_row_coefficients(gains: Array, weights: Array, leverage: Array) -> Array:
    """Return the mask `(p + 1, batch)` of the coefficients that a single row determines.

    `gains` is `(p + 1, batch, n)`, and `weights` and `leverage` are `(batch, n)`.
    """
    variances = (gains * gains.conj()).real * weights
    max_variance = jnp.where(leverage > _MIN_LEVERAGE, variances, 0).max(axis=-1)
    return max_variance > _MIN_VARIANCE_FRACTION * sum_rows(variances)


def _restore_classical_variances(cov: Array, classical_cov: Array, is_restored: Array) -> Array:
    """Return `cov (k, k, batch)` with the classical variances where `is_restored (k, batch)`.

    The classical block is added and the sum is rescaled, so the result is positive semidefinite.
    """
    classical_cov = jnp.where(is_restored[:, None] & is_restored[None], classical_cov, 0)
    cov += classical_cov
    ratios = get_diagonal(classical_cov.real) * safe_reciprocal(get_diagonal(cov.real))
    scale = jnp.where(is_restored, safe_sqrt(ratios), 1)
    return cov * (scale[:, None] * scale[None]).astype(cov.dtype)


@dataclass(frozen=True)
class NeweyWest(Solver):
    """A wrapper that replaces the standard errors of `solver` with Newey-West estimates.

    If `lags` is None, the lag count is selected for each fit.
    """

    solver: Solver  # returns an `Influence`
    lags: int | None
    fit_intercept: bool

    copies_rows = True

    def solve(self, source: RowSource, parameters: Parameters) -> Fit:
        influence: Influence = self.solver.solve(source, parameters)
        fit, sensitivity, normals, mean, scale, x_mean, inverse_weight, is_perfect = influence
        p, _, tile_size = sensitivity.shape
        d, n = len(normals), source.rows.row_count
        has_dof = fit.dof > 0
        (columns, weights), _ = materialize_rows(source.rows, has_dof[:, None])
        z = jnp.where(weights > 0, columns - mean[..., None], 0) / scale[..., None]

        # Dividing by these scales keeps the squared scores in floating-point range.
        slope_scale = lax.stop_gradient(jnp.abs(sensitivity).max(axis=1))
        y_scale = lax.stop_gradient(jnp.abs(normals).max(axis=1))
        coef_scale = jnp.concatenate(
            [slope_scale, jnp.sqrt(lax.stop_gradient(inverse_weight))[None]]
        )
        coef_scale = jnp.where(coef_scale > 0, coef_scale, 1)
        y_scale = jnp.where(y_scale > 0, y_scale, 1)

        # A gain is the change in a coefficient per unit of a row's weighted residual.
        residuals = transform_rows(normals / y_scale[:, None], z) * weights
        slope_gains = transform_rows(sensitivity, z)
        mean_gains = inverse_weight[:, None] * self.fit_intercept
        intercept_gains = mean_gains - sum_axis0(x_mean[..., None] * slope_gains)
        gains = jnp.concatenate([slope_gains, intercept_gains[None]]) / coef_scale[..., None]
        scores = (gains[:, None] * residuals[None]).reshape(-1, tile_size, n)

        X = z * scale[..., None]
        X = from_pairs(X[: 2 * p], 0) if jnp.iscomplexobj(slope_gains) else X[:p]
        leverage = weights * (mean_gains + sum_axis0((X * slope_gains).real))
        is_single_row = _find_single_row_coefficients(
            *lax.stop_gradient((gains, weights, leverage))
        )

        if self.lags is None:
            series = lax.stop_gradient(jnp.concatenate([scores[: p * d], residuals]))
            lags, max_lags = _select_lags(series, fit.count), n // 4
        else:
            lags, max_lags = jnp.full_like(fit.rank, self.lags), self.lags
        sums = _compute_moving_sums(scores, lags, max_lags) if max_lags else scores
        error_scale = coef_scale[:, None] * y_scale[None]
        error_scale /= jnp.sqrt((lags + 1).astype(coef_scale.dtype))

        stderr = safe_sqrt(_sum_products(sums, sums)).reshape(p + 1, d, tile_size) * error_scale
        stderr = jnp.where(is_perfect, lax.stop_gradient(stderr), stderr)
        classical_stderr = jnp.concatenate([fit.stderr, fit.intercept_stderr[None]])
        stderr = jnp.where(is_single_row[:, None], classical_stderr.reshape(stderr.shape), stderr)
        stderr = jnp.where(has_dof, stderr, jnp.nan)
        cov = None
        if fit.cov is not None:
            cov = jnp.einsum("ilt,jlt->ijl", sums, sums.conj(), precision="highest")
            cov *= error_scale.reshape(-1, 1, tile_size)
            cov *= error_scale.reshape(1, -1, tile_size)
            is_restored = jnp.repeat(is_single_row, d, axis=0)
            cov = _restore_classical_variances(cov, fit.cov.reshape(cov.shape), is_restored)
            cov = jnp.where(has_dof, cov, jnp.nan).reshape(fit.cov.shape)
        return dataclasses.replace(
            fit,
            stderr=stderr[:p].reshape(fit.stderr.shape),
            intercept_stderr=stderr[p].reshape(fit.intercept_stderr.shape),
            cov=cov,
            lags=lags,
        )
