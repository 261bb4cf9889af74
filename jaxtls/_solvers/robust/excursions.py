"""Inliers among the excursions of regressors that are at rest in most rows.

A regressor is *at rest* in a subset of the rows if it is constant there, or could be largely noise.
The subset then does not determine its coefficient, and cannot predict the rows in which it is far
from its mean: its *excursions*. These are fitted separately, by a hyperplane through the subset's
mean. They are inliers if enough of them lie on it, and the subset does not contradict it. The
search starts from the small ones, because outliers in X can outnumber the true excursions.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import iterate_active_set
from jaxtls._linalg.batched import all_axis0, get_epsilon, safe_reciprocal, sum_axis0
from jaxtls._linalg.quantile import select_order_statistic
from jaxtls._linalg.reductions import combine_columns
from jaxtls._solvers.robust.bounded_influence import fit_bounded_influence
from jaxtls._solvers.robust.mahalanobis import Mahalanobis
from jaxtls._solvers.robust.masks import any_axis0, compute_median, count_rows
from jaxtls._statistics.cholesky_qr import summarize_rows
from jaxtls._statistics.materialized import MaterializedRows

# A regressor can be at rest if the other regressors leave this fraction of its variance unexplained
# and its effect is so small that noise could attenuate its coefficient by 10%.
_MIN_PARTIAL_VARIANCE = 0.4
_MAX_EFFECT = 3
# An excursion is this many standard deviations from the mean.
_MIN_EXCURSION = 5
# The two-sided Gaussian quantile for a probability of 0.001.
_CRITICAL_VALUE = 3.3
# The significance threshold for t is high, because a false positive drops all excursions.
_MIN_T_VALUE = 4.5
# The median of the absolute value of a standard Gaussian.
_GAUSSIAN_MAD = 0.6745
# Fewer excursions than this are outliers, except in a column that is otherwise 0.
_MIN_EXCURSION_COUNT = 3
# A small excursion is at most 1.5 times the lower quartile of the magnitudes, or the 6th smallest.
_SMALL_FACTOR, _SMALL_FRACTION, _MIN_SMALL_COUNT = 1.5, 0.25, 6
# Excursions form a cluster if the MAD of their magnitudes is below this fraction of the median.
_MAX_CLUSTER_SPREAD = 0.15
# Some hyperplane passes through any cluster, so one counts as a second operating point only if it
# has this distance in standard deviations, this fraction of the rows, and noise of its own.
_MIN_CLUSTER_DISTANCE = 15
_MIN_CLUSTER_FRACTION = 0.03
_MIN_CLUSTER_NOISE = 0.01
# Excursions may be noisier than the subset, up to this fraction of the change that they cause in y.
_MAX_RELATIVE_NOISE = 0.25
# A quantized regressor needs two iterations: one for its noise at rest, and one for its signal.
_MAX_ITERATIONS = 2


class _Subset(NamedTuple):
    """The least squares fit of a subset of the rows."""

    deviations: Array  # (p, batch, n) of each regressor from its mean, in standard deviations
    residuals: Array  # (d, batch, n)
    residual_std: Array  # (d, batch)
    partial_std: Array  # (p, batch) of each regressor given the others, in standard deviations
    effects: Array  # (p, d, batch) the change in y per `partial_std`, divided by `residual_std`
    is_degenerate: Array  # (p, batch)
    is_zero: Array  # (p, batch) the regressor is 0 in every row of the subset
    row_count: Array  # (batch,)


class _Excursions(NamedTuple):
    """The rows that can determine the coefficients of the regressors at rest."""

    mask: Array  # (p, batch, n)
    is_small: Array  # (p, batch, n) a subset of `mask`
    magnitude: Array  # (p, batch) of the `_Subset.deviations` of a typical small excursion
    is_category: Array  # (p, batch) the regressor is degenerate, and only these rows can fit it


class _SearchState(NamedTuple):
    """The loop state of the search for excursions."""

    inliers: Array  # (n, batch)
    is_active: Array  # (batch,)
    iteration_count: Array  # (batch,)


def _fit_subset(
    rows: MaterializedRows, inliers: Array, p: int, fit_intercept: bool, config: KernelConfig
) -> _Subset:
    """Fit `inliers (batch, n)`, and scale the deviations and residuals of all rows by weight."""
    summary = summarize_rows(rows.select_rows(inliers).to_rows(), fit_intercept, config)
    metric = Mahalanobis.from_summary(p, fit_intercept, summary)
    row_count, is_degenerate = summary.row_count.astype(rows.weights.dtype), metric.is_degenerate
    norms, mean = metric.regressor_norms, summary.mean[:p]
    standardized = (rows.columns[:p] - mean[..., None]) * safe_reciprocal(norms)[..., None]
    standardized *= jnp.sqrt(row_count)[:, None]
    # A whitened degenerate regressor exceeds 1 if it differs by more than its rounding error.
    whitened = combine_columns(metric.whitener[:p], rows.columns) - metric.offset[:p, :, None]
    deviations = jnp.where(is_degenerate[..., None], _MIN_EXCURSION * whitened, standardized)
    x_whitener = jnp.where(is_degenerate[:, None], 0, metric.whitener[:p, :p]) * norms[None]
    partial_std = safe_reciprocal(jnp.sqrt(sum_axis0(x_whitener**2)))
    coef = -metric.normals[:, :p].swapaxes(0, 1)
    root_weights = jnp.sqrt(rows.weights)
    return _Subset(
        deviations * root_weights,
        metric.compute_residuals(rows) * root_weights,
        metric.residual_norms * jnp.sqrt(safe_reciprocal(row_count - p - fit_intercept)),
        partial_std,
        coef * (partial_std * norms)[:, None] / metric.residual_norms[None],
        is_degenerate,
        (norms == 0) & (mean == 0),
        row_count,
    )


def _find_excursions(subset: _Subset, is_eligible: Array) -> _Excursions:
    """Return the excursions among the rows in `is_eligible (batch, n)`."""
    dtype, is_degenerate = subset.deviations.dtype, subset.is_degenerate
    is_weak = (jnp.abs(subset.effects) < _MAX_EFFECT).all(axis=1)
    is_weak &= subset.partial_std**2 > _MIN_PARTIAL_VARIANCE
    is_at_rest = (is_degenerate | is_weak)[..., None]
    magnitudes = jnp.abs(subset.deviations)
    is_eligible &= all_axis0(jnp.isfinite(magnitudes)) & all_axis0(jnp.isfinite(subset.residuals))
    is_far = is_eligible & (magnitudes > _MIN_EXCURSION)
    # Rows that are also far in a regressor that is not at rest are used only if no others exist.
    is_in_range = ~any_axis0(is_far & ~is_at_rest)
    is_category = is_degenerate & (count_rows(is_far & is_in_range, dtype) > 0)
    mask = is_far & is_at_rest & (is_in_range | (is_degenerate & ~is_category)[..., None])

    count, magnitude = count_rows(mask, dtype), compute_median(magnitudes, mask)
    spread = compute_median(jnp.abs(magnitudes - magnitude[..., None]), mask)
    is_cluster = ~is_degenerate & (spread < _MAX_CLUSTER_SPREAD * magnitude)
    is_operating_point = (
        (magnitude > _MIN_CLUSTER_DISTANCE)
        & (count >= _MIN_CLUSTER_FRACTION * subset.row_count)
        & (spread > _MIN_CLUSTER_NOISE + 8 * get_epsilon(spread) * magnitude)
    )
    is_valid = (count >= _MIN_EXCURSION_COUNT) | (is_category & subset.is_zero)
    is_valid &= ~is_cluster | is_operating_point
    # One cluster cannot determine two coefficients.
    cluster_count = sum_axis0((mask & is_cluster[..., None]).astype(dtype))
    mask &= ~any_axis0(mask & ~is_valid[..., None]) & (cluster_count < 2)
    rank = jnp.maximum(jnp.ceil(_SMALL_FRACTION * count), _MIN_SMALL_COUNT)
    magnitude, _ = select_order_statistic(jnp.where(mask, magnitudes, jnp.nan), rank)
    max_magnitude = _SMALL_FACTOR * magnitude
    is_small = mask & (magnitudes <= jnp.where(count > rank, max_magnitude, jnp.inf)[..., None])
    return _Excursions(mask, is_small, magnitude, is_category)


def _is_attenuation(effects: Array, changes: Array, row_count: Array) -> Array:
    """Return whether noise in X can attenuate `effects + changes` to `effects (p, d, batch)`.

    The true effect lies between those of the regressions of y on x and of x on y (Frisch's bounds).
    An effect that is not significant bounds nothing.
    """
    margin = _MIN_T_VALUE * jnp.sqrt(safe_reciprocal(row_count))
    min_effect, growth = jnp.abs(effects) - margin, changes * jnp.sign(effects)
    return (min_effect <= 0) | ((growth >= -margin) & (min_effect * (growth - margin) <= 1))


def _select_consistent_rows(subset: _Subset, excursions: _Excursions) -> Array:
    """Return the mask `(batch, n)` of the excursions that lie on a common hyperplane."""
    (p, _, n), d = subset.deviations.shape, len(subset.residuals)
    dtype, mask = subset.deviations.dtype, excursions.mask
    counts, is_used = count_rows(mask, dtype), any_axis0(mask)
    rank = sum_axis0((counts > 0).astype(dtype))
    x_scale = jnp.where(counts > 0, 1 / excursions.magnitude, 0)
    X = jnp.where(is_used, subset.deviations * x_scale[..., None], 0)
    is_small = jnp.broadcast_to(any_axis0(excursions.is_small), subset.residuals.shape)
    y_scale = jnp.fmax(compute_median(jnp.abs(subset.residuals), is_small), subset.residual_std)
    y, subset_std = subset.residuals / y_scale[..., None], subset.residual_std / y_scale
    # Each output is fitted separately, as part of the batch.
    coef = fit_bounded_influence(
        jnp.tile(X, (1, d, 1)),
        y.reshape(-1, n),
        is_small.reshape(-1, n),
        jnp.tile(is_used, (d, 1)),
        subset_std.reshape(-1),
    ).reshape(p, d, -1)
    fitted = sum_axis0(coef[..., None] * X[:, None])
    errors = jnp.abs(y - fitted)

    # The noise of the regressors at rest adds to the subset's residuals from the new hyperplane.
    changes = coef * jnp.where(subset.is_degenerate, 0, x_scale)[:, None]
    rest_std = jnp.sqrt(subset_std**2 + sum_axis0(changes**2))
    median_std = compute_median(errors, is_small, rank) / _GAUSSIAN_MAD
    is_near = is_used & (errors <= _CRITICAL_VALUE * median_std[..., None])
    excursion_std = compute_median(errors, is_near, rank) / _GAUSSIAN_MAD
    max_std = _MAX_RELATIVE_NOISE * compute_median(jnp.abs(fitted), is_near)
    has_own_std = (excursion_std <= max_std) | all_axis0(excursions.is_category | (counts == 0))
    has_own_std &= count_rows(is_used, dtype) >= 2 * rank + _MIN_EXCURSION_COUNT
    std = jnp.fmax(rest_std, jnp.where(has_own_std, excursion_std, 0))
    tolerance = _CRITICAL_VALUE * std[..., None] + get_epsilon(y) ** 0.5 * jnp.abs(fitted)
    is_on_plane = is_used & all_axis0(errors <= tolerance)

    changes *= subset.partial_std[:, None] / subset_std[None]
    is_consistent = _is_attenuation(subset.effects, changes, subset.row_count).all(axis=1)
    # A steep hyperplane has a large `rest_std`, so a row needs a smaller error to support it.
    tolerance = jnp.maximum(
        _CRITICAL_VALUE * subset_std[..., None], _MAX_RELATIVE_NOISE * jnp.abs(fitted)
    )
    is_support = is_on_plane & all_axis0(errors <= tolerance)
    support_counts = count_rows(mask & is_support, dtype)
    is_consistent &= 2 * support_counts >= count_rows(excursions.is_small, dtype)
    is_consistent &= support_counts >= _SMALL_FRACTION * counts
    is_consistent &= count_rows(is_support, dtype) >= rank + _MIN_EXCURSION_COUNT - 1
    is_consistent |= excursions.is_category
    return is_on_plane & ~any_axis0(mask & ~is_consistent[..., None])


def _add_excursions(
    p: int, fit_intercept: bool, config: KernelConfig, state: _SearchState, rows: MaterializedRows
) -> _SearchState:
    """Add the consistent excursions to `state.inliers`."""
    inliers, dtype = state.inliers.T, rows.weights.dtype
    subset = _fit_subset(rows, inliers, p, fit_intercept, config)
    excursions = _find_excursions(subset, (rows.weights > 0) & ~inliers)
    is_added = _select_consistent_rows(subset, excursions)
    remaining_count = count_rows(any_axis0(excursions.mask) & ~is_added, dtype)
    iteration_count = state.iteration_count + 1
    is_active = (count_rows(is_added, dtype) > 0) & (remaining_count >= _MIN_EXCURSION_COUNT)
    is_active &= iteration_count < _MAX_ITERATIONS
    return _SearchState((inliers | is_added).T, is_active, iteration_count)


def find_excursion_inliers(
    rows: MaterializedRows,
    inliers: Array,
    is_active: Array,
    p: int,
    fit_intercept: bool,
    config: KernelConfig,
) -> Array:
    """Return the mask `(batch, n)` of the excursions to add to `inliers (batch, n)`.

    Only the fits in `is_active (batch,)` are searched. The first `p` columns are regressors.
    """
    state = iterate_active_set(
        lambda state: state.is_active,
        functools.partial(_add_excursions, p, fit_intercept, config),
        _SearchState(inliers.T, is_active, jnp.zeros_like(is_active, np.int32)),
        config.get_active_set_size(len(is_active)),
        rows=(rows,),
    )
    return state.inliers.T & ~inliers
