"""The scaling of the inputs and the construction of the fit, which the TLS solvers share."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._core.status import Status
from jaxtls._linalg.batched import (
    safe_reciprocal,
)
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import LinearSolver, Model
from jaxtls._solvers.inference.classical import compute_variances
from jaxtls._solvers.inference.influence import Influence, build_influence
from jaxtls._solvers.problem import (
    Problem,
    compute_column_sizes,
    make_problem,
)
from jaxtls._solvers.report import Estimate, build_fit
from jaxtls._solvers.status import get_input_status, select_status
from jaxtls._solvers.tls.noise import Noise, NoiseSpec
from jaxtls._solvers.tls.subspace import TLSSolution
from jaxtls._statistics.summary import Parameters, Perturbation, Summary

# A fit is `WEAK` above this predicted relative error of the plane, where estimates start to
# diverge.
WEAK_ERROR_THRESHOLD = 0.2
# Integer dof saturates at this value instead of overflowing int32.
_MAX_DOF = 2**31 - 1024


def _build_estimate(
    model: Model, problem: Problem, noise: Noise, solution: TLSSolution
) -> Estimate:
    """Return the variances, dof and status of a `solution` from either code path."""
    m, rank = len(problem.scale), solution.rank
    row_dof = jnp.maximum(problem.total_dof - rank, 0)
    noise_variance = solution.mean_eigenvalue * safe_reciprocal(
        row_dof.astype(solution.mean_eigenvalue.dtype)
    )
    covariance_factors = [
        term._replace(outputs=noise_variance * term.outputs) for term in solution.covariance_factors
    ]
    left, right, *_ = covariance_factors[0]
    squared_error = noise_variance * noise.compute_trace(left, right)

    is_weak = ~(squared_error <= WEAK_ERROR_THRESHOLD**2) | (row_dof == 0) | (rank == 0)
    status = select_status(~solution.is_generic, Status.NONGENERIC)
    status = select_status(~solution.has_solution, Status.NO_SOLUTION, status)
    dof = (m - rank) * row_dof
    if dof.dtype.kind == "i":
        float_dof = (m - rank).astype(np.float32) * row_dof.astype(np.float32)
        dof = jnp.where(float_dof < _MAX_DOF, dof, _MAX_DOF)
    return Estimate(
        solution.coef,
        compute_variances(model, problem, covariance_factors),
        noise_variance=noise_variance[None],
        residual_squares=solution.residual_squares,
        rank=rank,
        dof=dof,
        status=status,
        is_weak=is_weak,
    )


class Setup(NamedTuple):
    """The scaled and validated inputs of total least squares."""

    problem: Problem
    noise: Noise
    input_status: Array  # (batch,) BAD_VALUE, TOO_FEW_ROWS or OK


def _pool_noise(noise: Noise, scale: Array, groups: tuple[int, ...]) -> Noise:
    """Average the variances, in the caller's units, of the columns with equal `groups` entries."""

    def pool_variance(j: int) -> Array:
        members = [k for k, group in enumerate(groups) if group == groups[j]]
        terms = [noise.covariance[k] * (scale[k] / scale[j]) ** 2 for k in members]
        return functools.reduce(jnp.add, terms) / len(terms)

    return noise._replace(covariance=jnp.stack([pool_variance(j) for j in range(len(scale))]))


def _add_influence(fit: Fit, setup: Setup, solution: TLSSolution) -> Influence:
    sensitivity = solution.compute_influence()
    return build_influence(
        fit, setup.problem, solution.coef, sensitivity, solution.residual_squares
    )


@dataclass(frozen=True)
class TLSSolver(LinearSolver):
    """The base class of the TLS solvers, which call `extend_fit(fit, setup, solution)`."""

    standardize: bool = field(default=False, kw_only=True)
    # With `standardize`, columns with equal entries have one pooled noise variance.
    noise_groups: tuple[int, ...] | None = field(default=None, kw_only=True)

    has_noisy_regressors = True

    def with_influence(self) -> Self:
        return replace(self, extend_fit=_add_influence)

    def make_setup(
        self, summary: Summary, parameters: Parameters, perturbation: Perturbation | None = None
    ) -> Setup:
        """Scale and validate `summary` and the noise in `parameters`."""
        model, column_sizes = self.model, compute_column_sizes(summary)
        noise_spec = NoiseSpec.from_parameters(parameters, self.standardize, like=column_sizes)
        scale = noise_spec.compute_column_scales(column_sizes)
        problem = make_problem(summary, scale, model.fit_intercept, perturbation)
        noise = noise_spec.make_scaled_noise(problem)
        if self.standardize and self.noise_groups:
            noise = _pool_noise(noise, scale, self.noise_groups)
        min_row_count = model.regressor_count + model.fit_intercept if self.has_full_rank else 1
        return Setup(problem, noise, get_input_status(summary, min_row_count, ~noise_spec.is_valid))

    def build_fit(self, setup: Setup, solution: TLSSolution, differentiable: bool) -> Any:
        """Convert `solution` to a fit in the caller's units."""
        problem, noise, input_status = setup
        estimate = _build_estimate(self.model, problem, noise, solution)
        fit = build_fit(
            self.model, problem, estimate, input_status, noise.std_scale, differentiable
        )
        return self.extend_fit(fit, setup, solution) if self.extend_fit else fit
