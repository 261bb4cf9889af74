"""Conversion of a solver's estimate to a `Fit`: standard errors, units, NaN masks and status."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._core.status import Status
from jaxtls._linalg.batched import get_diagonal, safe_reciprocal, safe_sqrt, sum_axis0
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import Model
from jaxtls._solvers.inference.classical import CovarianceFactors, Variances, compute_variances
from jaxtls._solvers.problem import Problem, estimate_residual_rounding
from jaxtls._solvers.status import is_invalid_input, select_status


class Estimate(NamedTuple):
    """A solver's result for the scaled columns."""

    coef: Array  # (p, d, batch)
    variances: Variances
    noise_variance: Array  # (d, batch), or (1, batch) if the outputs share it
    residual_squares: Array  # (d, batch)
    rank: Array  # (batch,)
    dof: Array  # (batch,)
    status: Array  # (batch,)
    # (batch,) changes OK to WEAK. It is separate so that the mask of `coef` needs no variances.
    is_weak: Array | bool = False


def is_perfect_fit(problem: Problem, coef: Array, residual_squares: Array) -> Array:
    """Return whether each output's residuals are within rounding error, shape `(d, batch)`."""
    return safe_sqrt(residual_squares) <= estimate_residual_rounding(problem, len(coef), coef)


def _stop_perfect_fit_gradients(problem: Problem, estimate: Estimate) -> Estimate:
    """Give the variances of perfect fits a zero derivative.

    Standard errors are proportional to the residual norm, which is not differentiable at zero.
    """
    is_perfect = is_perfect_fit(problem, estimate.coef, estimate.residual_squares)
    if len(estimate.noise_variance) == 1:
        is_perfect = is_perfect.all(axis=0, keepdims=True)

    def stop_gradient(variance: Array) -> Array:
        return jnp.where(is_perfect, lax.stop_gradient(variance), variance)

    coef, intercept, joint = estimate.variances
    return estimate._replace(
        variances=Variances(stop_gradient(coef), stop_gradient(intercept), joint),
        noise_variance=stop_gradient(estimate.noise_variance),
    )


def build_fit(
    model: Model,
    problem: Problem,
    estimate: Estimate,
    input_status: Array,
    noise_scale: Array,
    differentiable: bool,
) -> Fit:
    """Return the fit in the caller's units, with the batch axis last.

    An invalid `input_status` overrides `estimate.status`. `noise_scale` multiplies `sigma`, and is
    `(d, batch)`, or `(batch,)` if the outputs share it.
    """
    if differentiable:
        estimate = _stop_perfect_fit_gradients(problem, estimate)
    p, variances = model.regressor_count, estimate.variances
    status = jnp.where(is_invalid_input(input_status), input_status, estimate.status)
    is_solved = (status == Status.OK) | (status > Status.NO_SOLUTION)
    has_stderr = is_solved & (estimate.dof > 0)
    y_scale = problem.scale[p:]
    coef_scale = y_scale[None] / problem.scale[:p, None]
    intercept = problem.mean[p:] - sum_axis0(problem.mean[:p, None] * estimate.coef)
    unexplained_fraction = estimate.residual_squares * safe_reciprocal(problem.squares[p:])

    def make_field(is_defined: Array, value: Array) -> Array:
        """Mask `value (..., d, batch)` with NaN, and drop the output axis for a single output."""
        value = jnp.where(is_defined, value, jnp.nan)
        return value if model.multi_output else value[..., 0, :]

    cov = variances.joint
    if cov is not None:
        joint_scale = jnp.concatenate([coef_scale, y_scale[None]])
        cov = jnp.where(has_stderr, cov * joint_scale[:, :, None, None] * joint_scale, jnp.nan)
        cov = cov if model.multi_output else cov[:, 0, :, 0]
    sigma = safe_sqrt(estimate.noise_variance) * noise_scale
    return Fit(
        coef=make_field(is_solved, estimate.coef * coef_scale),
        intercept=make_field(is_solved, intercept * y_scale),
        stderr=make_field(has_stderr, safe_sqrt(variances.coef) * coef_scale),
        intercept_stderr=make_field(has_stderr, safe_sqrt(variances.intercept) * y_scale),
        sigma=make_field(has_stderr, sigma)
        if noise_scale.ndim == 2
        else jnp.where(has_stderr, sigma[0], jnp.nan),
        r2=make_field(
            is_solved & (problem.squares[p:] > 0),
            jnp.where(estimate.rank > 0, 1 - unexplained_fraction, 0),
        ),
        count=problem.effective_count,
        dof=jnp.where(is_solved, estimate.dof, 0),
        rank=jnp.where(is_solved, estimate.rank, 0),
        status=select_status((status == Status.OK) & estimate.is_weak, Status.WEAK, status),
        cov=cov,
    )


def build_least_squares_fit(
    model: Model,
    problem: Problem,
    coef: Array,
    covariance_factors: CovarianceFactors,
    rank: Array,
    status: Array,
    differentiable: bool,
    is_weak: Array | bool = False,
) -> Fit:
    """Return the fit for noise-free X. `covariance_factors.outputs` is the residual scatter."""
    residual_scatter = covariance_factors.outputs
    dof = jnp.maximum(problem.total_dof - rank, 0)
    noise_covariance = residual_scatter * safe_reciprocal(dof.astype(coef.dtype))
    estimate = Estimate(
        coef,
        compute_variances(model, problem, [covariance_factors._replace(outputs=noise_covariance)]),
        noise_variance=get_diagonal(noise_covariance),
        residual_squares=get_diagonal(residual_scatter),
        rank=rank,
        dof=dof,
        status=status,
        is_weak=is_weak,
    )
    y_scale = problem.scale[model.regressor_count :]
    return build_fit(model, problem, estimate, status, y_scale, differentiable)
