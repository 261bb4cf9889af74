"""Efroymson's stepwise regression, by orthogonal updates of the triangular factor.

Sweeping the correlation matrix would lose the residuals of a near-perfect fit to cancellation.
Instead, each column is represented by a vector: its residual on the model or, if it is in the
model, its dual basis vector. The same update adds or removes a column: it eliminates that column's
vector from all the others.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import iterate_while
from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_triangular
from jaxtls._core.distributions import compute_critical_f
from jaxtls._core.status import Status
from jaxtls._linalg.batched import (
    dot_rows,
    find_first_max,
    get_diagonal,
    make_identity,
    make_one_hot,
    make_vector_indices,
    multiply_outer,
    safe_reciprocal,
    safe_sqrt,
    sum_axis0,
    take_per_fit,
    transpose,
    transpose_matmul,
)
from jaxtls._linalg.implicit import make_whitening_correction
from jaxtls._linalg.qr import orthogonalize_columns
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import DirectSolver
from jaxtls._solvers.dropped_columns import Entries, are_jointly_significant
from jaxtls._solvers.inference.classical import CovarianceFactors
from jaxtls._solvers.problem import (
    Problem,
    Regression,
    compute_column_scales,
    estimate_residual_rounding,
    get_rank_tolerance,
    make_normalized_problem,
)
from jaxtls._solvers.report import build_least_squares_fit
from jaxtls._solvers.status import get_input_status, select_status
from jaxtls._statistics.summary import Parameters, Perturbation, Summary

# A candidate's 1 - R² on the model must exceed this value, in both float32 and float64.
_COLLINEARITY_TOLERANCE = 2.0**-26


class _SelectionState(NamedTuple):
    """The loop state. For every column `k`, including y, `vectors[k] = factor @ transform[k]`."""

    vectors: Array  # (m, m, batch)
    transform: Array  # (m, m, batch)
    in_model: Array  # (m, batch)
    is_active: Array  # (batch,) the last step changed the model


def _toggle_column(state: _SelectionState, column: Array) -> _SelectionState:
    """Add `column (batch,)` to the model, or remove it. A `column` of -1 changes nothing."""
    vectors, transform, in_model, _ = state
    is_pivot, is_active = make_one_hot(column, len(in_model))
    pivot_vector = take_per_fit(vectors, column, 0)
    pivot_transform = take_per_fit(transform, column, 0)
    is_removal = (in_model & is_pivot).any(axis=0)
    inverse_square = is_active / dot_rows(pivot_vector, pivot_vector)[0]
    # Between a column in the model and one outside it, the product is an entry of `transform`.
    cross = jnp.where(is_removal, take_per_fit(transform, column, 1)[:, 0], -pivot_transform[0])
    products = jnp.where(in_model == is_removal, dot_rows(vectors, pivot_vector), cross)
    multipliers = jnp.where(is_active, jnp.where(is_pivot, -1, products) * inverse_square, 0)
    return _SelectionState(
        jnp.where(is_pivot[:, None], 0, vectors) - multiply_outer(multipliers, pivot_vector),
        jnp.where(is_pivot[:, None], 0, transform) - multiply_outer(multipliers, pivot_transform),
        in_model != is_pivot,
        is_active,
    )


class _Selection(NamedTuple):
    """The final model, for the scaled columns."""

    kept: Array  # (p, batch)
    regression: Regression  # the whitener is zero for the dropped columns
    entries: Entries
    rss_floor: Array  # (batch,)
    is_unconverged: Array  # (batch,)
    is_weak: Array  # (batch,) the dropped columns are jointly significant

    def attach_tangents(self, scatter: Array) -> _Selection:
        """Attach a perturbation `scatter (m, m, batch)` in the basis of `Stepwise.get_basis`."""
        p, (whitener, coef, rss) = len(self.kept), self.regression
        model_rows = jnp.where(self.kept[:, None], scatter[:p], 0)
        correction = make_whitening_correction(jnp.where(self.kept[None], model_rows[:, :p], 0))
        explained = transpose_matmul(correction, model_rows)
        whitener = matmul(assume_triangular(whitener), assume_triangular(correction))
        # The diagonal and the last column of the scatter of the residuals on the model.
        squares = get_diagonal(scatter) - sum_axis0(explained * explained)
        products = scatter[:, p] - sum_axis0(explained * explained[:, p:])
        return self._replace(
            regression=Regression(
                whitener, coef + matmul(whitener, explained[:, p:]), rss + squares[None, p:]
            ),
            entries=self.entries.attach_tangents(squares, products),
        )


@dataclass(frozen=True)
class Stepwise(DirectSolver):
    """Stepwise regression. The columns in `force` enter first and are never removed."""

    alpha_enter: float
    alpha_remove: float
    force: tuple[int, ...]

    def _take_step(self, problem: Problem, state: _SelectionState) -> _SelectionState:
        """Remove the least significant column if it fails its F test, or else try to add one."""
        p = self.model.regressor_count
        is_forced = jnp.asarray(np.isin(range(p), self.force))[:, None]
        X, y, in_model = state.vectors[:p], state.vectors[p:], state.in_model[:p]
        coef = -state.transform[p, :p]
        squares, products, rss = dot_rows(X, X), dot_rows(X, y), dot_rows(y, y)[0]
        model_size = sum_axis0(in_model.astype(np.int32))
        dof = (problem.total_dof - model_size).astype(y.dtype)
        rss_floor = _compute_rss_floor(problem, coef[:, None])

        rss_increases = jnp.where(in_model & ~is_forced, coef * coef / squares, jnp.inf)
        removal_column, negated_increase = find_first_max(-rss_increases)
        rss_increase = -negated_increase
        should_remove = rss_increase * dof < compute_critical_f(self.alpha_remove, dof) * rss
        should_remove |= rss + rss_increase <= rss_floor

        slopes = products * safe_reciprocal(squares)
        new_residuals = y - slopes[:, None] * X
        new_rss = jnp.maximum(dot_rows(new_residuals, new_residuals), rss_floor)
        is_candidate = ~in_model & (model_size < problem.max_rank)
        unexplained = squares / problem.squares[:p]  # 1 - R² of each candidate on the model
        is_eligible = is_candidate & (unexplained > _COLLINEARITY_TOLERANCE)
        ratios = jnp.where(is_eligible, slopes * products / new_rss, -1)
        ratios = jnp.where((rss > rss_floor) & (dof >= 2), ratios, -1)
        rank_tolerance = get_rank_tolerance(state.vectors)
        must_enter = is_forced & is_candidate & (unexplained > rank_tolerance**2)
        # Break ties between duplicate columns toward the lower index, despite rounding error.
        ratios *= 1 - make_vector_indices(p).astype(y.dtype) * float(16 * jnp.finfo(y.dtype).eps)
        entry_column, ratio = find_first_max(jnp.where(must_enter, jnp.inf, ratios))
        critical_ratio = compute_critical_f(self.alpha_enter, dof - 1) / (dof - 1)
        should_enter = (ratio == jnp.inf) | ((dof >= 2) & (ratio > critical_ratio))

        is_active = state.is_active & (should_remove | should_enter)
        column = jnp.where(should_remove, removal_column, entry_column)
        return _toggle_column(state, jnp.where(is_active, column, -1))

    def _select_columns(self, problem: Problem, is_active: Array) -> _SelectionState:
        """Step from the empty model until no fit changes, for at most `4 * m` steps."""
        m = len(problem.scale)
        initial_state = _SelectionState(
            vectors=transpose(problem.factor),
            transform=make_identity(m, problem.factor),
            in_model=jnp.zeros_like(problem.scale, bool),
            is_active=is_active,
        )
        return iterate_while(
            lambda state: state.is_active,
            lambda _, state: self._take_step(problem, state),
            initial_state,
            4 * m,
        )

    def find_solution(
        self, config: KernelConfig, summary: Summary, parameters: Parameters, differentiable: bool
    ) -> _Selection:
        p = self.model.regressor_count
        problem = make_normalized_problem(summary, self.model.fit_intercept)
        is_valid = get_input_status(summary, 1) == Status.OK
        state = self._select_columns(problem, is_valid)
        refit_columns = config.compile_dense(_refit_columns, len(summary.mean))
        regression, residual = refit_columns(problem.factor, state.in_model)
        kept, rss_floor = state.in_model[:p], _compute_rss_floor(problem, regression.coef)
        model_size = sum_axis0(kept.astype(np.int32))
        return _Selection(
            kept,
            regression,
            Entries.from_model(problem, kept, state.transform[:p, :p], residual, rss_floor),
            rss_floor,
            is_unconverged=state.is_active,
            is_weak=are_jointly_significant(problem, model_size, residual, rss_floor, is_valid),
        )

    def get_basis(self, summary: Summary, solution: _Selection) -> tuple[Array, Array]:
        """Use the whitened model, and the residuals of the dropped columns and of y on it."""
        columns = solution.regression.whitener + transpose(solution.entries.transform)
        basis = solution.regression._replace(whitener=columns).make_basis(True)
        return compute_column_scales(summary), basis

    def build_result(
        self,
        summary: Summary,
        parameters: Parameters,
        solution: _Selection,
        perturbation: Perturbation | None = None,
    ) -> Fit:
        problem = make_normalized_problem(summary, self.model.fit_intercept, perturbation)
        if perturbation is not None:
            solution = solution.attach_tangents(perturbation.scatter)
        kept, entries = solution.kept, solution.entries
        whitener, coef, residual_scatter = solution.regression
        input_status = get_input_status(summary, 1)
        fit = build_least_squares_fit(
            self.model,
            problem,
            jnp.where(kept[:, None], coef, 0),
            CovarianceFactors(whitener, whitener, residual_scatter),
            sum_axis0(kept.astype(np.int32)),
            select_status(solution.is_unconverged, Status.NOT_CONVERGED, input_status),
            perturbation is not None,
            solution.is_weak,
        )
        entry_dof = fit.dof.astype(coef.dtype) - 1
        entry_stderr = entries.compute_stderr(entry_dof, solution.rss_floor)
        coef_scale = problem.scale[-1:] / problem.scale[:-1]
        has_coef = entries.is_estimable & (input_status == Status.OK)
        entry_coef = jnp.where(has_coef, entries.coef * coef_scale, jnp.nan)
        entry_stderr = jnp.where(has_coef & (entry_dof > 0), entry_stderr * coef_scale, jnp.nan)
        return dataclasses.replace(
            fit,
            kept=kept,
            entry_coef=jnp.where(kept, fit.coef, entry_coef),
            stderr=jnp.where(kept, fit.stderr, entry_stderr),
        )


def _compute_rss_floor(problem: Problem, coef: Array) -> Array:
    """Return the residual sum of squares `(batch,)` of a perfect fit with `coef (p, 1, batch)`."""
    return (2 * estimate_residual_rounding(problem, len(coef), coef)[0]) ** 2


def _refit_columns(factor: Array, in_model: Array) -> tuple[Regression, Array]:
    """Regress y on the columns `in_model (m, batch)`, without the steps' accumulated rounding.

    Also return the residual `(m, batch)`, in the coordinates of `factor`.
    """
    p = len(factor) - 1
    is_used = in_model | (make_vector_indices(p + 1) == p)
    Q, K, squares = orthogonalize_columns(jnp.where(is_used[None], assume_triangular(factor), 0))
    whitener = K[:p, :p] * (safe_sqrt(squares[:p]) * safe_reciprocal(squares[:p]))[None]
    return Regression(whitener, -K[:p, p:], squares[None, p:]), Q[:, p]
