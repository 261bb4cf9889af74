"""Multistart minimization of the weighted total least squares cost.

Newton's method runs on the sphere of normals, so a slope may pass through infinity. If the minimum
is shallow enough that a lower one may exist, the search restarts from other directions.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import iterate_active_set, select_tree
from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_symmetric
from jaxtls._linalg.batched import (
    get_epsilon,
    make_identity,
    matmul_transpose,
    matvec,
    safe_reciprocal,
    sum_axis0,
    transpose,
)
from jaxtls._linalg.eigenbasis import rotate_form
from jaxtls._linalg.ldl import invert_symmetric
from jaxtls._solvers.problem import make_normalized_problem, make_normals, solve_regression
from jaxtls._solvers.wtls.measurement_std import MeasurementStd, Misfit
from jaxtls._statistics.cholesky_qr import summarize_rows
from jaxtls._statistics.materialized import MaterializedRows
from jaxtls._statistics.summary import Summary

# The uncertainty of a minimum is the predicted error of its normal times the noise heterogeneity.
# In simulations, no minimum with an uncertainty below 0.08 was only local. The number of restarts
# grows linearly over this range.
_MIN_RESTART_UNCERTAINTY, _MAX_RESTART_UNCERTAINTY = 0.07, 0.25


class _Iterate(NamedTuple):
    """Slopes, their cost, and the Newton step from them."""

    coef: Array  # (p, batch)
    cost: Array  # (batch,)
    step: Array  # (p, batch)
    y_step: Array  # (batch,) what the step subtracts from the last entry of the normal
    inverse_hessian: Array  # (p, p, batch) of half the cost
    converged: Array  # (batch,)
    squared_error: Array  # (batch,) the square of the normal's predicted relative error

    @property
    def next_coef(self) -> Array:
        return self.coef + self.step / (1 - self.y_step)


def _compute_newton_step(
    fit_intercept: bool, summary: Summary, noise: Array, coef: Array
) -> tuple[_Iterate, Array]:
    """Return the iterate at `coef (p, batch)`, and a bound on the rounding error of its cost.

    `summary` describes the rows with twice their correction, and `noise (m, m, batch)` is
    `sum(w² e² Σ)`. Half the Hessian is the scatter of those regressors minus `noise`.
    """
    p, problem = len(coef), make_normalized_problem(summary, fit_intercept)
    regression, _ = solve_regression(problem, p)
    W = regression.whitener / problem.scale[:p, None]
    cost = problem.squares[p] * problem.scale[p] ** 2
    identity = make_identity(p, coef)

    # The gradient and the Hessian are those of half the cost, in the basis `W`.
    noise_term = matvec(transpose(W), matvec(noise[:p], make_normals(coef[:, None])[:, 0]))
    negative_gradient = problem.factor[:p, p] * problem.scale[p] + noise_term
    relative_noise_term = noise_term * safe_reciprocal(cost)
    whitened_noise = rotate_form(noise[:p, :p], W)
    outer_product = negative_gradient[:, None] * relative_noise_term[None]
    hessian = identity - whitened_noise + outer_product + transpose(outer_product)
    inverse_hessian = invert_symmetric(assume_symmetric(hessian))
    # If the Hessian is not positive definite, the Gauss-Newton step is still a descent direction.
    is_convex = jnp.isfinite(inverse_hessian[0, 0])
    inverse_hessian = jnp.where(is_convex, inverse_hessian, identity)
    step = matvec(inverse_hessian, negative_gradient)

    epsilon = get_epsilon(coef)
    column_norms = jnp.sqrt(problem.squares[:p] + problem.weight * problem.mean[:p] ** 2)
    residual_rounding = 4 * epsilon * sum_axis0(column_norms * problem.scale[:p] * jnp.abs(coef))
    tolerance = 8 * epsilon * cost + residual_rounding**2
    dof = problem.total_dof.astype(cost.dtype) - p
    iterate = _Iterate(
        coef=coef,
        cost=cost,
        step=matvec(W, step),
        y_step=-sum_axis0(relative_noise_term * step),
        inverse_hessian=matmul_transpose(matmul(W, inverse_hessian), W),
        converged=is_convex & (sum_axis0(negative_gradient * step) <= tolerance),
        squared_error=sum_axis0(sum_axis0(whitened_noise * inverse_hessian)) * safe_reciprocal(dof),
    )
    return iterate, 4 * tolerance + 2 * residual_rounding * jnp.sqrt(cost)


@functools.cache
def _make_restart_slopes(p: int) -> np.ndarray:
    """Return slopes `(restart_count, p)`. The normals of any prefix are spread over the sphere."""
    if p == 1:
        return np.tan(0.01 + np.pi * (5**0.5 - 1) / 2 * np.arange(21))[:, None]
    normals = np.random.default_rng(0).normal(size=(40, p + 1))
    return normals[:, :p] / normals[:, p:]


class _SearchState(NamedTuple):
    """The loop state of the multistart search."""

    current: _Iterate
    best: _Iterate
    step_count: Array  # (batch,) steps since the current start
    start_count: Array  # (batch,) completed starts
    is_active: Array  # (batch,)


def _is_in_basin(coef: Array, minimum: _Iterate) -> Array:
    """Return whether `coef (p, batch)` is close enough to `minimum` to converge to it."""
    squared_distance = sum_axis0((coef - minimum.coef) ** 2) / (1 + sum_axis0(minimum.coef**2))
    return squared_distance < jnp.minimum(minimum.squared_error / 4, 1e-3)


def _make_initial_iterate(coef: Array) -> _Iterate:
    """Return an iterate at `coef` with a zero step and an infinite cost."""
    zero = jnp.zeros_like(coef[0])
    return _Iterate(
        coef=coef,
        cost=zero + jnp.inf,
        step=0 * coef,
        y_step=zero,
        inverse_hessian=0 * coef[:, None] * coef,
        converged=zero > 0,
        squared_error=zero,
    )


def minimize_cost(
    rows: MaterializedRows,
    std: MeasurementStd,
    initial_coef: Array,
    is_active: Array,
    fit_intercept: bool,
    config: KernelConfig,
) -> tuple[Array, Array, Array]:
    """Minimize the cost from `initial_coef (p, batch)` in the fits where `is_active`.

    Return the slopes, the inverse Hessian of half the cost, and the mask of converged fits. The
    columns of `rows` must have similar standard deviations.
    """
    p = len(initial_coef)
    restart_slopes = jnp.asarray(_make_restart_slopes(p), initial_coef.dtype)
    max_restarts = len(restart_slopes)
    compute_step = config.compile_dense(
        functools.partial(_compute_newton_step, fit_intercept), p + 1
    )

    def advance_search(
        state: _SearchState, rows: MaterializedRows, std: MeasurementStd, heterogeneity: Array
    ) -> _SearchState:
        previous, best, step_count, start_count, _ = state
        coef = previous.next_coef
        misfit = Misfit.from_slopes(rows, std, coef, fit_intercept)
        summary = summarize_rows(misfit.correct_rows(rows, 2).to_rows(), fit_intercept, config)
        noise = std.sum_covariances((misfit.weights * misfit.residuals) ** 2)
        trial, tolerance = compute_step(summary, noise, coef)
        is_accepted = (
            (trial.cost <= previous.cost + tolerance)
            & ~summary.has_bad_value
            & jnp.isfinite(sum_axis0(trial.step))
        )
        backtracked = previous._replace(step=previous.step / 4, y_step=previous.y_step / 4)
        current = select_tree(is_accepted, trial, backtracked)

        is_duplicate = (
            best.converged & (current.cost > best.cost) & _is_in_basin(current.next_coef, best)
        )
        is_finished = (
            current.converged
            | is_duplicate
            | (step_count + 1 >= config.max_wtls_steps)
            | jnp.isinf(current.cost)
        )
        # A repeat of the best minimum replaces it only if the best iterate had not converged.
        cost_offset = jnp.where(current.converged & ~best.converged, tolerance, -tolerance)
        is_better = current.cost < best.cost + cost_offset
        best = select_tree(is_finished & (is_better | (start_count == 0)), current, best)

        uncertainty = jnp.where(best.converged, jnp.sqrt(best.squared_error) * heterogeneity, 1)
        restart_fraction = (uncertainty - _MIN_RESTART_UNCERTAINTY) / (
            _MAX_RESTART_UNCERTAINTY - _MIN_RESTART_UNCERTAINTY
        )
        required_restarts = jnp.minimum(restart_fraction, 1) * max_restarts
        restart_coef = restart_slopes[jnp.minimum(start_count, max_restarts - 1)].T
        return _SearchState(
            current=select_tree(is_finished, _make_initial_iterate(restart_coef), current),
            best=best,
            step_count=jnp.where(is_finished, 0, step_count + 1),
            start_count=start_count + is_finished,
            is_active=~is_finished | (start_count < required_restarts),
        )

    initial, zero = _make_initial_iterate(initial_coef), jnp.zeros_like(is_active, np.int32)
    best = iterate_active_set(
        lambda state: state.is_active,
        advance_search,
        _SearchState(initial, initial, zero, zero, is_active),
        config.get_active_set_size(len(is_active)),
        rows=(rows, std),
        fixed=(std.compute_heterogeneity(rows.weights),),
    ).best
    coef = jnp.where(best.converged, best.next_coef, best.coef)
    return coef, best.inverse_hessian, best.converged
