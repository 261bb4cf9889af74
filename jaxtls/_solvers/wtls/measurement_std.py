"""Rows with a standard deviation for every value, and their misfit to a hyperplane.

With `θ = [-coef; 1]`, a row with noise covariance `Σ` has the residual `e` and the weight
`w = 1 / θ'Σθ`. The fit minimizes the cost `sum(w e²)`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._linalg.batched import (
    all_axis0,
    get_epsilon,
    make_identity,
    max_axis0,
    safe_reciprocal,
    sum_axis0,
)
from jaxtls._linalg.reductions import sum_rows, sum_rows_together
from jaxtls._statistics.materialized import MaterializedRows
from jaxtls._statistics.summary import Parameters


def _zero_nonfinite(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


class MeasurementStd(NamedTuple):
    """Noise standard deviations and correlations. A broadcast batch or row axis has length 1."""

    x: Array  # (p, batch, n)
    y: Array  # (batch, n)
    corr: Array | None  # (p, batch, n) between each regressor's error and that of y

    @classmethod
    def from_parameters(cls, p: int, parameters: Parameters) -> MeasurementStd:
        """Read `x_std`, `y_std` and the optional `corr` for `p` regressors."""

        def read_columns(name: str) -> Array:
            array = jnp.moveaxis(parameters[name], 0, 2)
            return jnp.broadcast_to(array, (p, *array.shape[1:]))

        corr = read_columns("corr") if "corr" in parameters else None
        return cls(read_columns("x_std"), parameters["y_std"][:, 0].T, corr)

    def compute_row_masks(self) -> tuple[Array, Array]:
        """Return masks `(batch, n)` of the present rows, and of those with a valid `Σ`.

        A row is missing if it has a NaN, or an infinite standard deviation and so a weight of 0.
        """
        is_present = all_axis0(self.x < jnp.inf) & (self.y < jnp.inf)
        is_valid = all_axis0(self.x >= 0) & (self.y >= 0)
        if self.corr is not None:
            is_valid &= sum_axis0(self.corr**2) <= 1 + 4 * get_epsilon(self.y)
            is_present &= all_axis0(self.corr == self.corr)
        return is_present, is_valid

    def replace_nonfinite(self) -> MeasurementStd:
        """Return a copy with 0 in place of NaN and infinite values."""
        corr = None if self.corr is None else _zero_nonfinite(self.corr)
        return MeasurementStd(_zero_nonfinite(self.x), _zero_nonfinite(self.y), corr)

    def divide_columns(self, scale: Array) -> MeasurementStd:
        """Return a copy with each column's standard deviations divided by `scale (m, batch)`."""
        inverse_scale = safe_reciprocal(scale)[..., None]
        return MeasurementStd(self.x * inverse_scale[:-1], self.y * inverse_scale[-1], self.corr)

    def sum_covariances(self, weights: Array) -> Array:
        """Return `sum(weights * Σ)` over the rows, with shape `(m, m, batch)`."""
        weighted_x, weighted_y = weights * self.x, weights * self.y
        variances = jnp.concatenate(
            [sum_rows(weighted_x * self.x), sum_rows(weighted_y * self.y)[None]]
        )
        covariance = make_identity(len(variances), variances) * variances[None]
        if self.corr is None:
            return covariance
        cross = sum_rows(weighted_x * self.corr * self.y)
        return covariance.at[:-1, -1].set(cross).at[-1, :-1].set(cross)

    def _compute_mean_std(self, row_mask: Array) -> Array:
        """Return each column's mean standard deviation `(m, batch)` where `row_mask` is 1."""
        sums = jnp.concatenate([sum_rows(row_mask * self.x), sum_rows(row_mask * self.y)[None]])
        return sums * safe_reciprocal(sum_rows(row_mask))

    def approximate_noise(self, row_mask: Array) -> tuple[Array, Array, Array]:
        """Approximate each row's `Σ` by one shared covariance divided by a row weight.

        Return the weights `(batch, n)`, the covariance `(m, m, batch)`, and the mean standard
        deviations `(m, batch)` that are its units. `row_mask (batch, n)` is 1 for the rows in use.
        """
        mean_std = self._compute_mean_std(row_mask)
        relative = self.divide_columns(mean_std)
        weights = row_mask / jnp.maximum(sum_axis0(relative.x**2) + relative.y**2, 1e-3)
        covariance = relative.sum_covariances(weights) * safe_reciprocal(sum_rows(row_mask))
        return weights, covariance, mean_std

    def compute_heterogeneity(self, row_mask: Array) -> Array:
        """Return a score `(batch,)` for how much the shape of `Σ` differs between rows.

        It is 0 if all rows have proportional `Σ`. It is 1 if a ratio of standard deviations differs
        from the ratio of their means by a factor of 20 or more, or if `corr` is given.
        """
        if self.corr is not None:
            return jnp.ones_like(row_mask[:, 0])
        mean_std = self._compute_mean_std(row_mask)
        relative = self.divide_columns(mean_std)
        std = jnp.concatenate([relative.x * row_mask, relative.y[None] * row_mask])
        min_std = -max_axis0(jnp.where(mean_std[..., None] > 0, -std, -jnp.inf))
        ratios = jnp.where(row_mask > 0, min_std * safe_reciprocal(max_axis0(std)), 1)
        return jnp.minimum(-jnp.log(ratios.min(axis=1)) / 3, 1)


class Misfit(NamedTuple):
    """Each row's weight and residual for given slopes and the optimal intercept."""

    weights: Array  # (batch, n)
    residuals: Array  # (batch, n)
    correction_directions: Array  # (p, batch, n) `(Σθ)ₓ`
    intercept: Array  # (batch,)

    @classmethod
    def from_slopes(
        cls, rows: MaterializedRows, std: MeasurementStd, coef: Array, fit_intercept: bool
    ) -> Misfit:
        """Evaluate the misfit of `rows` at the slopes `coef (p, batch)`."""
        coef, is_used = coef[..., None], rows.weights > 0
        # Writing `θ'Σθ` as a sum of squares avoids cancellation.
        x_terms, y_variance = coef * std.x, std.y**2
        if std.corr is not None:
            x_terms -= std.corr * std.y
            y_variance *= jnp.maximum(1 - sum_axis0(std.corr**2), 0)
        variances = sum_axis0(x_terms * x_terms) + y_variance
        residuals = rows.columns[-1] - sum_axis0(coef * rows.columns[:-1])
        weights = jnp.where(is_used, safe_reciprocal(variances), 0)
        # The hyperplane must pass through a row with zero variance, so its weight dominates.
        inexact_weight = lax.stop_gradient(sum_rows(weights))
        epsilon = get_epsilon(inexact_weight)
        exact_weight = jnp.where(inexact_weight > 0, inexact_weight, 1) / epsilon
        weights = jnp.where(is_used & (weights == 0), exact_weight[:, None], weights)
        residual_sum, weight_sum = sum_rows_together(weights * residuals, weights)
        intercept = residual_sum * safe_reciprocal(weight_sum) * fit_intercept
        return cls(weights, residuals - intercept[:, None], -std.x * x_terms, intercept)

    def correct_rows(self, rows: MaterializedRows, multiplier: int) -> MaterializedRows:
        """Return X plus `multiplier` times its correction, with the residuals in place of y.

        A `multiplier` of 1 gives the fitted X, which lies on the hyperplane.
        """
        corrections = multiplier * self.weights * self.residuals * self.correction_directions
        X = rows.columns[:-1] - corrections
        return MaterializedRows(jnp.concatenate([X, self.residuals[None]]), self.weights)
