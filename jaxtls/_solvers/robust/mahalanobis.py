"""Mahalanobis distances of rows from a subset of rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_triangular
from jaxtls._linalg.batched import (
    get_diagonal,
    make_identity,
    matvec,
    safe_reciprocal,
    sum_axis0,
    transpose,
    transpose_matmul,
)
from jaxtls._linalg.ldl import back_substitute, factor_ldl
from jaxtls._linalg.reductions import combine_columns
from jaxtls._solvers.problem import (
    estimate_residual_rounding,
    make_normalized_problem,
    make_normals,
)
from jaxtls._statistics.materialized import MaterializedRows
from jaxtls._statistics.summary import Summary

# Distances up to this multiple of the rounding error of the values are negligible.
_ROUNDING_MULTIPLIER = 4


class Mahalanobis(NamedTuple):
    """An affine map that whitens a subset's regressors and, separately, its residuals."""

    whitener: Array  # (m, m, batch)
    offset: Array  # (m, batch) `whitener @ mean`
    is_degenerate: Array  # (p, batch) constant in the subset, given the preceding regressors
    log_residual_scale: Array  # (batch,) the log determinant of the residual scatter, divided by d
    normals: Array  # (d, m, batch) maps a centered row to its residuals
    intercept: Array  # (d, batch)
    regressor_norms: Array  # (p, batch) of the subset's centered regressors
    residual_norms: Array  # (d, batch) of the subset's residuals, at least their rounding error

    @classmethod
    def from_summary(
        cls, p: int, fit_intercept: bool, summary: Summary, coef: Array | None = None
    ) -> Mahalanobis:
        """Return the metric of the rows in `summary`, whose first `p` columns are regressors.

        The residuals are those of `coef (p, d, batch)`, or of least squares if it is None.
        """
        problem = make_normalized_problem(summary, fit_intercept)
        R, scale = problem.factor, problem.scale
        x_floor = _ROUNDING_MULTIPLIER * estimate_residual_rounding(problem, 0)[:p]
        is_degenerate = get_diagonal(R)[:p] <= x_floor
        # An all-zero column has no scale from which to derive a floor.
        x_floor = jnp.where(x_floor > 0, x_floor, jnp.finfo(x_floor.dtype).tiny ** 0.25)
        x_identity = make_identity(p, R)
        x_factor = jnp.where(is_degenerate[:, None], x_identity * x_floor[:, None], R[:p, :p])
        x_whitener = back_substitute(assume_triangular(x_factor), x_identity)
        if coef is None:
            coef = matmul(x_whitener, jnp.where(is_degenerate[:, None], 0, R[:p, p:]))
        else:
            coef = coef * scale[:p, None] / scale[None, p:]

        normals = make_normals(coef)
        residuals = matmul(R, normals)
        y_floor = (_ROUNDING_MULTIPLIER * estimate_residual_rounding(problem, p, coef)) ** 2
        y_floor += jnp.finfo(y_floor.dtype).tiny ** 0.5
        d = len(y_floor)
        y_identity = make_identity(d, y_floor)
        residual_scatter = transpose_matmul(residuals, residuals) + y_identity * y_floor[None]
        unit_upper, pivots = factor_ldl(residual_scatter, y_floor / 2)
        pivots = jnp.maximum(pivots, y_floor)
        inverse_roots = y_identity * (jnp.sqrt(pivots) / pivots)[None]
        y_whitener = matmul(normals, back_substitute(unit_upper, inverse_roots))

        x_whitener = jnp.pad(x_whitener, ((0, d), (0, 0), (0, 0)))
        basis = jnp.concatenate([x_whitener, y_whitener], axis=1)
        whitener = transpose(basis) * safe_reciprocal(scale)[None]
        log_residual_scale = sum_axis0(jnp.log(pivots) + 2 * jnp.log(scale[p:])) / d
        normals = transpose(normals) * scale[p:, None] / scale[None]
        return cls(
            whitener,
            matvec(whitener, summary.mean),
            is_degenerate,
            log_residual_scale,
            normals,
            intercept=matvec(normals, summary.mean),
            regressor_norms=jnp.sqrt(problem.squares[:p]) * scale[:p],
            residual_norms=jnp.sqrt(get_diagonal(residual_scatter)) * scale[p:],
        )

    def compute_residuals(self, rows: MaterializedRows) -> Array:
        """Return the residuals `(d, batch, n)` of `rows`, without applying the weights."""
        return combine_columns(self.normals, rows.columns) - self.intercept[..., None]

    def compute_output_distances(self, deviations: Array, weights: Array) -> Array:
        """Return the weighted squared norms `(batch, n)` of `deviations (d, batch, n)` in y.

        The metric is that of the residuals.
        """
        p = len(self.is_degenerate)
        return sum_axis0(combine_columns(self.whitener[p:, p:], deviations) ** 2) * weights

    def whiten_rows(self, rows: MaterializedRows) -> Array:
        """Return the whitened columns `(m, batch, n)` of `rows`, without applying the weights."""
        return combine_columns(self.whitener, rows.columns) - self.offset[..., None]

    def compute_distances(self, rows: MaterializedRows) -> tuple[Array, Array, Array]:
        """Return three weighted squared distances `(batch, n)` for each of `rows`.

        They are measured in the nondegenerate regressors (the leverage), in the degenerate
        regressors, and in the residuals.
        """
        p, is_degenerate = len(self.is_degenerate), self.is_degenerate[..., None]
        squares = self.whiten_rows(rows) ** 2
        return (
            sum_axis0(jnp.where(~is_degenerate, squares[:p], 0)) * rows.weights,
            sum_axis0(jnp.where(is_degenerate, squares[:p], 0)) * rows.weights,
            sum_axis0(squares[p:]) * rows.weights,
        )
