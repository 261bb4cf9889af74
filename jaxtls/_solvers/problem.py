"""A summary with scaled columns, and the least squares regression that every solver starts from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_triangular
from jaxtls._linalg.batched import (
    compute_max_norms,
    compute_reciprocal,
    get_epsilon,
    make_identity,
    safe_sqrt,
    sum_axis0,
    transpose_matmul,
)
from jaxtls._linalg.implicit import make_whitening_correction
from jaxtls._linalg.ldl import back_substitute
from jaxtls._statistics.summary import Perturbation, Summary


class Problem(NamedTuple):
    """A summary whose columns are divided by `scale`, so that no solver depends on their units."""

    scale: Array  # (m, batch)
    factor: Array  # (m, m, batch) never has tangents
    squares: Array  # (m, batch) the diagonal of the scatter
    mean: Array  # (m, batch)
    weight: Array  # (batch,)
    effective_count: Array  # (batch,) the row count, or (Σd)²/Σd² for discounts d
    total_dof: Array  # (batch,) effective_count, minus 1 for an intercept
    max_rank: Array  # (batch,) the row count, minus 1 for an intercept


def compute_column_sizes(summary: Summary) -> Array:
    """Return each column's norm to within a factor of `√m`, without squaring: `(m, batch)`."""
    return compute_max_norms(assume_triangular(summary.factor))


def compute_column_scales(summary: Summary) -> Array:
    """Return `compute_column_sizes`, with 1 for a constant column."""
    sizes = compute_column_sizes(summary)
    return jnp.where(sizes > 0, sizes, 1)


def make_problem(
    summary: Summary, scale: Array, fit_intercept: bool, perturbation: Perturbation | None = None
) -> Problem:
    """Divide the columns by a positive `scale (m, batch)`, and add any `perturbation`."""
    inverse_scale = compute_reciprocal(scale)
    factor = assume_triangular(summary.factor) * inverse_scale[None]
    squares = sum_axis0(factor * factor)
    mean, weight = summary.mean, summary.weight
    effective_count = (
        summary.row_count if summary.effective_count is None else summary.effective_count
    )
    if perturbation is not None:
        squares = squares + perturbation.squares
        mean = mean + perturbation.mean
        weight = weight + perturbation.weight
        if perturbation.effective_count is not None:
            effective_count = effective_count + perturbation.effective_count
    return Problem(
        scale,
        factor,
        squares,
        mean * inverse_scale,
        weight,
        effective_count,
        total_dof=jnp.maximum(effective_count - int(fit_intercept), 0),
        max_rank=summary.row_count - int(fit_intercept),
    )


def make_normalized_problem(
    summary: Summary, fit_intercept: bool, perturbation: Perturbation | None = None
) -> Problem:
    """Return the problem in which each non-constant column has a norm of about 1."""
    return make_problem(summary, compute_column_scales(summary), fit_intercept, perturbation)


def estimate_residual_rounding(problem: Problem, p: int, coef: Array | None = None) -> Array:
    """Return the norm of the rounding error in `y - X @ coef`, shape `(d, batch)`.

    X is the first `p` columns, and `coef` is `(p, d, batch)`, or None for the error in y only.
    """
    norms = safe_sqrt(problem.squares) + safe_sqrt(problem.weight) * jnp.abs(problem.mean)
    prediction_bound = 0 if coef is None else sum_axis0(norms[:p, None] * jnp.abs(coef))
    return get_epsilon(norms) * (norms[p:] + prediction_bound)


def get_rank_tolerance(factor: Array) -> float:
    """Return the largest singular value of the scaled columns that is treated as zero.

    The floor of 1e-13 lets float64 also detect collinearity that the rounding of an offset hides,
    as between the same temperatures in Celsius and in kelvin.
    """
    return max(8 * len(factor) ** 0.5 * get_epsilon(factor), 1e-13)


def make_normals(coef: Array) -> Array:
    """Return `θ = [-coef; I] (m, d, batch)`, which maps a centered row to its residuals."""
    return jnp.concatenate([-coef, make_identity(coef.shape[1], coef)])


class Regression(NamedTuple):
    """The least squares regression of y on X. The columns of `X @ whitener` are orthonormal."""

    whitener: Array  # (p, p, batch) upper triangular
    coef: Array  # (p, d, batch)
    residual_scatter: Array  # (d, d, batch) the scatter of the residuals

    def make_basis(self, is_valid: Array | bool) -> Array:
        """Return the `(m, m, batch)` map from a row to its whitened regressors and residuals.

        The map is the identity where `is_valid` is false.
        """
        p, d, _ = self.coef.shape
        identity = make_identity(p + d, self.coef)
        x_rows = jnp.concatenate([self.whitener, -self.coef], axis=1)
        return jnp.where(is_valid, jnp.concatenate([x_rows, identity[p:]]), identity)

    def mask(self, is_valid: Array) -> Regression:
        """Return zeros where `is_valid (batch,)` is false, so that no NaN reaches a derivative."""
        return jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, 0), self)

    def attach_tangents(self, perturbation: Perturbation) -> Regression:
        """Return the same values with the tangents of a `perturbation` in `make_basis`'s basis."""
        p, scatter = len(self.coef), perturbation.scatter
        correction = make_whitening_correction(scatter[:p, :p])
        explained = transpose_matmul(correction, scatter[:p, p:])
        whitener = matmul(assume_triangular(self.whitener), assume_triangular(correction))
        return Regression(
            whitener,
            self.coef + matmul(whitener, explained),
            self.residual_scatter + scatter[p:, p:] - transpose_matmul(explained, explained),
        )


def solve_regression(problem: Problem, p: int) -> tuple[Regression, Array]:
    """Return the regression on the first `p` columns, and a `(batch,)` mask of certain full rank.

    Where the mask is false, the regression holds arbitrary values that may be non-finite.
    """
    R = problem.factor
    right_hand_side = jnp.concatenate([make_identity(p, R), R[:p, p:]], axis=1)
    solution = back_substitute(R[:p, :p], right_hand_side)
    whitener, coef = solution[:, :p], solution[:, p:]
    squared_norm = sum_axis0(sum_axis0(whitener * whitener))
    is_full_rank = (squared_norm < get_rank_tolerance(R) ** -2) & (problem.max_rank >= p)
    return Regression(whitener, coef, transpose_matmul(R[p:, p:], R[p:, p:])), is_full_rank
