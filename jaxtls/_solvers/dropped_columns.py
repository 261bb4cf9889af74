"""Inference on the columns that a least squares model leaves out, one at a time and jointly."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.loops import iterate_while
from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import (
    all_axis0,
    dot_rows,
    get_diagonal,
    index_axis,
    make_identity,
    multiply_outer,
    safe_reciprocal,
    safe_sqrt,
    sum_axis0,
    transpose,
)
from jaxtls._solvers.inference.critical_values import compute_critical_ratio
from jaxtls._solvers.problem import Problem, get_rank_tolerance

# A model is WEAK if the dropped columns are jointly significant at this level.
_JOINT_ALPHA = 1e-6


class Entries(NamedTuple):
    """For each dropped column, the regression that adds only that column to the model."""

    is_estimable: Array  # (p, batch) dropped, and not collinear with the model
    transform: Array  # (p, p, batch) row j maps X to column j's residual on the model, or is zero
    squares: Array  # (p, batch) the sum of squares of that residual
    coef: Array  # (p, batch) the coefficient of the added column
    rss: Array  # (p, batch) the residual sum of squares of y with the added column

    @classmethod
    def from_model(
        cls, problem: Problem, kept: Array, transform: Array, residual: Array, rss_floor: Array
    ) -> Entries:
        """Compute the regressions for a `problem` without tangents.

        Args:
            kept: `(p, batch)` the mask of the model's columns.
            transform: `(p, p, batch)`. Entry `[j, k]` is minus the coefficient of the kept column
                `k` in the regression of the dropped column `j`. Other entries are ignored. Its
                rounding errors lie in the model's span, so their effect is of second order.
            residual: `(m, batch)` the residual of y, in the coordinates of `problem.factor`.
            rss_floor: `(batch,)` the residual sum of squares at or below which a fit is perfect.
        """
        p = len(kept)
        transform = jnp.where(kept[None], transform, make_identity(p, transform))
        vectors = matmul(transform, transpose(problem.factor[:, :p]))
        squares, y = dot_rows(vectors, vectors), residual[None]
        min_squares = get_rank_tolerance(problem.factor) ** 2 * dot_rows(transform, transform)
        has_free_row = sum_axis0(kept.astype(np.int32)) < problem.max_rank
        is_estimable = ~kept & (squares > min_squares) & has_free_row
        # The residual of a perfect fit is rounding error, which must not appear significant.
        has_slope = is_estimable & (dot_rows(y, y) > rss_floor)
        coef = jnp.where(has_slope, dot_rows(vectors, y) * safe_reciprocal(squares), 0)
        new_residuals = y - coef[:, None] * vectors
        return cls(
            is_estimable,
            jnp.where(is_estimable[:, None], transform, 0),
            jnp.where(is_estimable, squares, 1),
            coef,
            dot_rows(new_residuals, new_residuals),
        )

    def attach_tangents(self, squares: Array, products: Array) -> Entries:
        """Return the same values with tangents, given perturbations of the residuals' scatter.

        `squares (m, batch)` perturbs its diagonal, and `products (m, batch)` its column for y.
        """
        p, coef = len(self.coef), self.coef
        new_squares = self.squares + squares[:p]
        cross = products[:p] - coef * squares[:p]
        correction = cross / new_squares
        rss = squares[p:] - coef * (products[:p] + cross) - cross * correction
        return self._replace(squares=new_squares, coef=coef + correction, rss=self.rss + rss)

    def compute_stderr(self, dof: Array, rss_floor: Array) -> Array:
        """Return the standard errors `(p, batch)` of `coef`, for `dof (batch,)` after the entry."""
        variance = self.rss * safe_reciprocal(self.squares * dof)
        # A standard error is not differentiable at a perfect fit.
        return safe_sqrt(jnp.where(self.rss > rss_floor, variance, lax.stop_gradient(variance)))


class _Projection(NamedTuple):
    """The projection of the model's residual on the span of X."""

    explained: Array  # (batch,) the sum of squares in the span
    rss: Array  # (batch,) the sum of squares orthogonal to it
    rank: Array  # (batch,) its dimension


def _project_rank_deficient(problem: Problem, residual: Array, is_needed: Array) -> _Projection:
    """Project by modified Gram-Schmidt, skipping each column that depends on earlier ones.

    No step runs unless `is_needed (batch,)` is true for some fit.
    """
    p, min_squares = len(residual) - 1, get_rank_tolerance(problem.factor) ** 2

    def project_out_column(
        j: Array, state: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        columns, explained, rank = state
        pivot = index_axis(columns, j)[None]
        products = dot_rows(columns, pivot)
        squares = index_axis(products, j)
        is_independent = (squares > min_squares) & (rank < problem.max_rank)
        slopes = products * safe_reciprocal(jnp.where(is_independent, squares, 0))
        return (
            columns - multiply_outer(slopes, pivot),
            explained + slopes[p] * products[p],
            rank + is_independent.astype(np.int32),
        )

    columns = jnp.concatenate([transpose(problem.factor[:, :p]), residual[None]])
    state = columns, jnp.zeros_like(residual[0]), jnp.zeros_like(residual[0], np.int32)
    columns, explained, rank = iterate_while(lambda _: is_needed, project_out_column, state, p)
    return _Projection(explained, dot_rows(columns[p:], columns[p:])[0], rank)


def are_jointly_significant(
    problem: Problem, model_size: Array, residual: Array, rss_floor: Array, is_valid: Array
) -> Array:
    """Return whether the F test of the model against all columns rejects it, shape `(batch,)`.

    The result is false unless `is_valid (batch,)`, and if the full model has no degrees of freedom.
    `model_size (batch,)` counts the kept columns. See `Entries.from_model` for the other arguments.
    """
    p, R = len(residual) - 1, problem.factor
    is_full_rank = all_axis0(jnp.abs(get_diagonal(R)[:p]) > get_rank_tolerance(R))
    is_full_rank &= problem.max_rank >= p
    is_testable = is_valid & (model_size < p)
    projection = _project_rank_deficient(problem, residual, is_testable & ~is_full_rank)
    # At full rank, X spans the first p coordinates of the triangular factor.
    explained = jnp.where(is_full_rank, sum_axis0(residual[:p] ** 2), projection.explained)
    rss = jnp.where(is_full_rank, residual[p] ** 2, projection.rss)
    rank = jnp.where(is_full_rank, p, projection.rank)

    dof = problem.total_dof.astype(rss.dtype) - rank.astype(rss.dtype)
    tests = tuple((_JOINT_ALPHA, numerator_dof) for numerator_dof in range(1, p + 1))
    critical_ratio = compute_critical_ratio(tests, rank - model_size - 1, dof)
    is_testable &= (rank > model_size) & (dof > 0) & (explained > rss_floor)
    return is_testable & (explained > critical_ratio * jnp.maximum(rss, rss_floor))
