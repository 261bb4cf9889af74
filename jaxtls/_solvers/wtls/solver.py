"""The weighted total least squares solver: initial fit, minimization and standard errors."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.loops import select_tree
from jaxtls._backend.matmul import matmul
from jaxtls._core.status import Status
from jaxtls._linalg.batched import (
    get_diagonal,
    make_identity,
    matvec,
    max_axis0,
    safe_reciprocal,
    safe_sqrt,
    sum_axis0,
    transpose,
)
from jaxtls._linalg.eigenbasis import rotate_form
from jaxtls._linalg.implicit import attach_root_tangents
from jaxtls._linalg.ldl import invert_symmetric
from jaxtls._linalg.reductions import sum_rows, transform_rows
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import Model, Solver
from jaxtls._solvers.inference.classical import CovarianceFactors, compute_variances
from jaxtls._solvers.problem import (
    Problem,
    Regression,
    compute_column_sizes,
    make_normalized_problem,
    solve_regression,
)
from jaxtls._solvers.report import Estimate, build_fit
from jaxtls._solvers.status import select_status
from jaxtls._solvers.tls.base import WEAK_ERROR_THRESHOLD
from jaxtls._solvers.tls.solver import TotalLeastSquares
from jaxtls._solvers.wtls.descent import minimize_cost
from jaxtls._solvers.wtls.measurement_std import MeasurementStd, Misfit
from jaxtls._statistics.cholesky_qr import summarize_rows
from jaxtls._statistics.materialized import MaterializedRows, materialize_rows
from jaxtls._statistics.sources import RowSource
from jaxtls._statistics.summary import Parameters


class _Standardization(NamedTuple):
    """A transform that keeps intermediate values in floating-point range.

    It scales each column to a standard deviation of about 1, and the measurement standard
    deviations to about 1 in the noisiest column.
    """

    center: Array  # (m, batch)
    scale: Array  # (m, batch)
    noise_scale: Array  # (batch,) multiplies the measurement std of the scaled columns

    def standardize_rows(self, rows: MaterializedRows) -> MaterializedRows:
        """Center and scale the columns of `rows`. Unused rows stay zero."""
        centered = jnp.where(rows.weights > 0, rows.columns - self.center[..., None], 0)
        return MaterializedRows(centered / self.scale[..., None], rows.weights)


def _invert_corrected_scatter(
    std: MeasurementStd, misfit: Misfit, whitener: Array, noise_variance: Array
) -> tuple[Array, Array, Array]:
    """Invert `M`, the scatter `G` of the fitted X minus its noise, in the basis `whitener`.

    Return `M⁻¹ (p, p, batch)`, `tr(sum(w Σₓₓ) M⁻¹ G M⁻¹)`, and whether `M` is positive definite.
    Where it is not, `G` replaces `M`.
    """
    p = len(whitener)
    identity = make_identity(p, whitener)
    noise = rotate_form(std.sum_covariances(misfit.weights)[:p, :p], whitener)
    directions = transform_rows(transpose(whitener), misfit.weights * misfit.correction_directions)
    M = identity - noise_variance * (noise - sum_rows(directions[:, None] * directions[None]))
    is_definite = jnp.isfinite(invert_symmetric(lax.stop_gradient(M))[0, 0])
    inverse = invert_symmetric(jnp.where(is_definite, M, identity))
    return inverse, sum_axis0(sum_axis0(noise * matmul(inverse, inverse))), is_definite


@dataclass(frozen=True)
class WeightedTotalLeastSquares(Solver):
    """Total least squares with a standard deviation for every value.

    The search starts from the TLS fit with one noise covariance for all rows. If the status of that
    fit is neither `OK` nor `WEAK`, it is returned unchanged.
    """

    model: Model
    use_york_stderr: bool

    copies_rows = True
    row_parameters = "x_std", "y_std", "corr"

    def _compute_initial_fit(
        self, source: RowSource, rows: MaterializedRows, std: MeasurementStd, has_bad_value: Array
    ) -> tuple[Fit, _Standardization]:
        """Return the TLS fit under `std.approximate_noise`, and the standardization of `rows`."""
        weights, covariance, mean_std = std.approximate_noise(rows.weights)
        source = dataclasses.replace(source, rows=MaterializedRows(rows.columns, weights).to_rows())
        summary = summarize_rows(
            source.rows.stop_gradient(), self.model.fit_intercept, source.config
        )
        summary = summary._replace(has_bad_value=summary.has_bad_value | has_bad_value)
        if std.corr is None:
            noise = {"noise_std": (safe_sqrt(get_diagonal(covariance)) * mean_std)[None]}
        else:
            noise = {"noise_covariance": covariance * mean_std[:, None] * mean_std[None]}
        fit = TotalLeastSquares(self.model).solve_summary(source, summary, noise)

        scale = compute_column_sizes(summary) * safe_sqrt(safe_reciprocal(summary.weight))
        scale = jnp.where(scale > 0, scale, jnp.where(mean_std > 0, lax.stop_gradient(mean_std), 1))
        max_std = lax.stop_gradient(max_axis0(mean_std / scale))
        return fit, _Standardization(summary.mean, scale, 1 / jnp.where(max_std > 0, max_std, 1))

    def _regress_residuals(
        self, source: RowSource, fitted_rows: MaterializedRows
    ) -> tuple[Problem, Regression]:
        """Regress the residuals on the fitted X, to which they are orthogonal at a minimum."""
        fit_intercept = self.model.fit_intercept
        source = dataclasses.replace(source, rows=fitted_rows.to_rows())
        summary = source.summarize(fit_intercept)
        problem = make_normalized_problem(summary, fit_intercept)
        regression, is_full_rank = solve_regression(problem, self.model.regressor_count)
        if not source.differentiable:
            return problem, regression
        regression = regression.mask(is_full_rank)
        basis = regression.make_basis(is_full_rank)
        perturbation = source.compute_perturbation(summary, fit_intercept, problem.scale, basis)
        problem = make_normalized_problem(summary, fit_intercept, perturbation)
        return problem, regression.attach_tangents(perturbation)

    def _build_fit(
        self,
        source: RowSource,
        rows: MaterializedRows,
        std: MeasurementStd,
        coef: Array,
        standardization: _Standardization,
    ) -> Fit:
        """Return the `Fit` in the caller's units for the standardized slopes `coef (p, batch)`."""
        model, p = self.model, len(coef)
        center, scale, noise_scale = standardization
        misfit = Misfit.from_slopes(rows, std, coef, model.fit_intercept)
        problem, regression = self._regress_residuals(source, misfit.correct_rows(rows, 1))
        x_scale, dof = problem.scale[:p], jnp.maximum(problem.total_dof - p, 0)
        whitener = regression.whitener / x_scale[:, None]
        cost = regression.residual_scatter[0, 0] * problem.scale[p] ** 2
        variance = cost * safe_reciprocal(dof.astype(cost.dtype))
        inverse_count = safe_reciprocal(problem.effective_count.astype(cost.dtype))
        inverse_scatter, noise_trace, is_definite = _invert_corrected_scatter(
            std, misfit, whitener, cost * inverse_count
        )
        squared_error = variance * inverse_count * noise_trace
        is_weak = ~is_definite | ~(squared_error <= WEAK_ERROR_THRESHOLD**2) | (dof == 0)
        # The covariance of `coef` is `multiplier * L L'`.
        if self.use_york_stderr:
            L, multiplier = whitener, noise_scale**-2
        else:
            L, multiplier = matmul(whitener, inverse_scatter), variance

        y, x_mean = rows.columns[-1], problem.mean[:p] * x_scale
        y_mean = (
            sum_rows(misfit.weights * y) * safe_reciprocal(problem.weight) * model.fit_intercept
        )
        y_squares = sum_rows(misfit.weights * (y - y_mean[:, None]) ** 2)
        fitted_mean = jnp.concatenate([x_mean, (misfit.intercept + sum_axis0(x_mean * coef))[None]])
        problem = problem._replace(
            scale=scale,
            squares=jnp.concatenate([problem.squares[:p] * x_scale**2, y_squares[None]]),
            mean=center / scale + fitted_mean,
        )
        estimate = Estimate(
            coef[:, None],
            compute_variances(model, problem, [CovarianceFactors(L, L, multiplier[None, None])]),
            noise_variance=variance[None],
            residual_squares=cost[None],
            rank=jnp.full_like(dof, p),
            dof=dof,
            status=select_status(is_weak, Status.WEAK),
        )
        return build_fit(
            model, problem, estimate, estimate.status, noise_scale, source.differentiable
        )

    def solve(self, source: RowSource, parameters: Parameters) -> Fit:
        p, fit_intercept = self.model.regressor_count, self.model.fit_intercept
        std = MeasurementStd.from_parameters(p, parameters)
        has_std, is_valid_std = std.compute_row_masks()
        rows, is_bad_row = materialize_rows(source.rows, has_std)
        bad_row_count = sum_rows(jnp.where(is_bad_row, 1, jnp.where(is_valid_std, 0, rows.weights)))
        std = std.replace_nonfinite()
        initial_fit, standardization = self._compute_initial_fit(
            source, rows, std, bad_row_count > 0
        )
        is_generic = (initial_fit.status == Status.OK) | (initial_fit.status == Status.WEAK)

        scale = standardization.scale
        rows = standardization.standardize_rows(rows.select_rows(is_generic[:, None]))
        std = std.divide_columns(scale / standardization.noise_scale)
        initial_coef = jnp.where(is_generic, initial_fit.coef * scale[:p] / scale[p], 0)
        coef, inverse_hessian, converged = minimize_cost(
            *lax.stop_gradient((rows, std, initial_coef)), is_generic, fit_intercept, source.config
        )

        def compute_scaled_gradient(coef: Array) -> Array:
            """Return `inverse_hessian` times the gradient, whose Jacobian is the identity."""
            misfit = Misfit.from_slopes(rows, std, coef, fit_intercept)
            columns, weights = misfit.correct_rows(rows, 1)
            return -matvec(inverse_hessian, sum_rows(weights * columns[-1] * columns[:-1]))

        if source.differentiable:
            coef = attach_root_tangents(compute_scaled_gradient, coef)
        fit = self._build_fit(source, rows, std, coef, standardization)
        status = select_status(~converged, Status.NOT_CONVERGED, fit.status)
        return select_tree(is_generic, dataclasses.replace(fit, status=status), initial_fit)
