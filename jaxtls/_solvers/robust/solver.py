"""A solver that detects outliers and returns the ordinary fit of the remaining rows."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import any_in_batch, iterate_active_set
from jaxtls._core.status import Status
from jaxtls._linalg.batched import all_axis0
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import LinearSolver, Solver
from jaxtls._solvers.complex import to_real_noise
from jaxtls._solvers.robust.excursions import find_excursion_inliers
from jaxtls._solvers.robust.initial_inliers import find_initial_inliers
from jaxtls._solvers.robust.mahalanobis import Mahalanobis
from jaxtls._solvers.robust.masks import any_axis0, count_rows, find_min
from jaxtls._solvers.robust.quantization import MAX_RESIDUAL_STEPS, estimate_steps
from jaxtls._solvers.status import select_status
from jaxtls._statistics.cholesky_qr import summarize_rows
from jaxtls._statistics.complex import ComplexSource
from jaxtls._statistics.materialized import MaterializedRows, materialize_rows
from jaxtls._statistics.sources import RowSource, SummarySource
from jaxtls._statistics.summary import Parameters
from jaxtls._statistics.views import Span

# The probability that a row with Gaussian noise is classified as an outlier.
_FALSE_POSITIVE_RATE = 0.001
# After this many iterations, rows can only be added, which ends cycles. Most fits need 2 or 3.
_MAX_REMOVAL_ITERATIONS = 12
# A row confirms an extrapolation if its residual is below this fraction of `y - mean(y)`.
_MAX_EXTRAPOLATION_ERROR = 0.2
# One iteration admits rows up to this multiple of the smallest leverage above 1 that it admits.
_MAX_LEVERAGE_RATIO = 100
# If under this fraction of the rows with such leverages are predicted, those are so by chance.
_MIN_PREDICTED_FRACTION = 0.2


class _InlierState(NamedTuple):
    """The loop state of the outlier classification."""

    inliers: Array  # (n, batch)
    converged: Array  # (batch,) the last iteration did not change `inliers`
    iteration_count: Array  # (batch,)
    steps: Array  # (d, batch) the quantization step of each output, or 0


def _add_adjacent_levels(
    rows: MaterializedRows,
    inliers: Array,
    is_central: Array,
    p: int,
    fit_intercept: bool,
    config: KernelConfig,
) -> tuple[Array, Array]:
    """Add to `inliers (batch, n)` the central rows within one quantization step of their fit.

    Also return the steps `(d, batch)`.
    """
    summary = summarize_rows(rows.select_rows(inliers).to_rows(), fit_intercept, config)
    metric = Mahalanobis.from_summary(p, fit_intercept, summary)
    residuals = metric.compute_residuals(rows)
    steps = estimate_steps(rows, residuals, inliers, is_central)
    # An output without a step must be within the range of the inliers' residuals.
    magnitudes = jnp.abs(residuals)
    bounds = jnp.maximum(
        MAX_RESIDUAL_STEPS * steps[..., None], -find_min(-magnitudes, inliers[None])
    )
    is_adjacent = all_axis0(magnitudes <= bounds) & any_axis0(steps > 0)[:, None]
    return inliers | (is_central & is_adjacent), steps


def _find_predicted_rows(
    rows: MaterializedRows,
    metric: Mahalanobis,
    y_mean: Array,
    threshold: Array,
    steps: Array,
    inliers: Array,
) -> Array:
    """Return the mask `(batch, n)` of the rows in the prediction region of the fit of `inliers`.

    `threshold (batch,)` is the largest squared residual distance at zero leverage. A residual of
    one quantization step, given by `steps (d, batch)`, counts as 0.
    """
    leverage, degenerate_distance, distance = metric.compute_distances(rows)
    residuals, threshold = metric.compute_residuals(rows), threshold[:, None]
    residuals = jnp.where(jnp.abs(residuals) < MAX_RESIDUAL_STEPS * steps[..., None], 0, residuals)
    distance = jnp.minimum(distance, metric.compute_output_distances(residuals, rows.weights))
    is_near = distance <= threshold * (1 + jnp.minimum(leverage, 1))

    # The prediction variance grows with the leverage, until it admits an outlier in X alone. A row
    # beyond a leverage of 1 therefore needs a y that has also changed as predicted.
    y_deviations = rows.columns[-len(steps) :] - y_mean[..., None]
    y_distance = metric.compute_output_distances(y_deviations, rows.weights)
    is_predicted = is_near | (
        (distance < threshold * (1 + leverage))
        & (distance < _MAX_EXTRAPOLATION_ERROR**2 * y_distance)
    )
    is_far = leverage > 1
    min_leverage = find_min(leverage, is_far & is_predicted)
    is_in_range = leverage <= min_leverage * _MAX_LEVERAGE_RATIO
    is_far &= is_in_range & (leverage >= min_leverage / _MAX_LEVERAGE_RATIO)
    far_count, predicted_count = (
        count_rows(mask, distance.dtype) for mask in (is_far, is_far & is_predicted)
    )
    is_predicted &= is_in_range & (predicted_count >= _MIN_PREDICTED_FRACTION * far_count)[:, None]
    is_outside_span = (degenerate_distance > 1) & ~inliers
    return (is_near | is_predicted) & ~is_outside_span


@dataclass(frozen=True)
class Robust(Solver):
    """A wrapper that applies `solver` to the inliers.

    It starts from the initial inliers and the excursions of the regressors that are at rest in
    them. Each iteration fits the current inliers, and keeps those excursions and the rows inside
    the prediction region of that fit.
    """

    solver: Solver
    base_solver: LinearSolver  # `solver` without its wrappers

    copies_rows = True

    def _compute_coef(self, source: Any, parameters: Parameters) -> Array | None:
        """Return the TLS `coef (p, d, batch)`, or None if `base_solver` is least squares."""
        if not self.base_solver.has_noisy_regressors:
            return None
        model = self.base_solver.model
        if model.component_count == 2:
            source, parameters = ComplexSource(source), to_real_noise(parameters)
        coef = self.base_solver.solve(source, parameters).coef
        return coef if model.multi_output else coef[:, None]

    def _update_inliers(
        self,
        config: KernelConfig,
        state: _InlierState,
        rows: MaterializedRows,
        is_excursion: Array,
        parameters: Parameters,
    ) -> _InlierState:
        """Fit `state.inliers`, and reclassify all `rows` by their distances from that fit."""
        model = self.base_solver.model
        p, fit_intercept = model.regressor_count, model.fit_intercept
        d, previous = len(rows.columns) - p, state.inliers.T
        summary = summarize_rows(rows.select_rows(previous).to_rows(), fit_intercept, config)
        coef = self._compute_coef(SummarySource(summary, config), parameters)
        metric = Mahalanobis.from_summary(p, fit_intercept, summary, coef)

        # Excursions can reveal a step that the central rows do not.
        needs_steps = (state.iteration_count == 0) & is_excursion.any(axis=1) & (state.steps == 0)
        steps = lax.cond(
            any_in_batch(needs_steps),
            lambda: estimate_steps(
                rows, metric.compute_residuals(rows), previous, rows.weights > 0
            ),
            lambda: state.steps,
        )
        steps = jnp.where(needs_steps, steps, state.steps)

        # Bartlett's approximation to Hotelling's T² distribution.
        dof = (summary.row_count - p - fit_intercept).astype(steps.dtype) - d / 2
        threshold = jnp.expm1(float(scipy.special.chdtri(d, _FALSE_POSITIVE_RATE)) / dof)
        inliers = _find_predicted_rows(rows, metric, summary.mean[p:], threshold, steps, previous)
        is_untestable = ~(dof > 0) | jnp.isnan(metric.log_residual_scale)
        inliers |= is_excursion | is_untestable[:, None]
        inliers |= previous & (state.iteration_count >= _MAX_REMOVAL_ITERATIONS)[:, None]
        inliers &= rows.weights > 0
        converged = count_rows(inliers != previous, dof.dtype) == 0
        return _InlierState(inliers.T, converged, state.iteration_count + 1, steps)

    def solve(self, source: RowSource, parameters: Parameters) -> Fit:
        model, config = self.base_solver.model, source.config
        rows, _ = materialize_rows(source.rows.stop_gradient())
        p, fit_intercept = model.regressor_count, model.fit_intercept
        inliers, is_central, has_extreme_rows = find_initial_inliers(rows, p, fit_intercept, config)
        inliers, steps = _add_adjacent_levels(rows, inliers, is_central, p, fit_intercept, config)
        is_excursion = find_excursion_inliers(
            rows, inliers, has_extreme_rows, p, fit_intercept, config
        )
        inliers |= is_excursion
        converged = jnp.zeros_like(inliers[:, 0])
        state = iterate_active_set(
            lambda state: ~state.converged & (state.iteration_count < config.max_robust_iterations),
            functools.partial(self._update_inliers, config),
            _InlierState(inliers.T, converged, jnp.zeros_like(converged, np.int32), steps),
            config.get_active_set_size(source.rows.tile_size),
            rows=(rows, is_excursion),
            fixed=(lax.stop_gradient(parameters),),
        )

        outliers = (rows.weights > 0) & ~state.inliers.T
        weights = source.rows.read_weights(Span(0, source.rows.row_count))
        if weights is None:
            weights = jnp.ones_like(rows.weights)
        fit = self.solver.solve(source.with_weights(jnp.where(outliers, 0, weights)), parameters)
        is_solved = (fit.status == Status.OK) | (fit.status == Status.WEAK)
        status = select_status(is_solved & ~state.converged, Status.NOT_CONVERGED, fit.status)
        return dataclasses.replace(fit, status=status, outliers=outliers.T)
