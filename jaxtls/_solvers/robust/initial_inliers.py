"""Selection of an outlier-free majority of the rows, without an initial fit.

The majority is taken among the *central* rows, which have no extreme regressor. Rows with a
univariate outlier are excluded first. Two candidate subsets are then refined by concentration steps
(Rousseeuw and Van Driessen's C-step), which fit a subset and select the rows nearest to that fit.
The candidate with the smaller residuals is returned.

- The rows nearest to the column medians, concentrated on all columns, exclude scattered outliers.
- A tight cluster of outliers attracts that candidate. After whitening, however, each row of the
  cluster points along the normal of the inliers' hyperplane. The other candidate therefore starts
  from the best hyperplane whose normal is a whitened row.
"""

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import iterate
from jaxtls._linalg.batched import get_epsilon, max_axis0, safe_reciprocal, sum_axis0
from jaxtls._linalg.quantile import select_order_statistic
from jaxtls._linalg.reductions import combine_columns, sum_row_scores, sum_rows
from jaxtls._solvers.robust.mahalanobis import Mahalanobis
from jaxtls._solvers.robust.masks import any_axis0, count_rows
from jaxtls._statistics.cholesky_qr import summarize_rows
from jaxtls._statistics.materialized import MaterializedRows

# The fraction of the central rows that must be inliers.
_MIN_INLIER_FRACTION = 0.6
# If fewer rows than this fraction, plus 3 per column, are central, all rows are treated as such.
_MIN_CENTRAL_FRACTION = 0.15
# If too few rows have no univariate outlier, this fraction of the central rows is eligible.
_MIN_ELIGIBLE_FRACTION = 0.8
# The univariate outlier threshold in median absolute deviations (3.5 standard deviations).
_MAX_MEDIAN_DEVIATION = 5.2
# A regressor is extreme beyond this many median absolute deviations (5 standard deviations).
_EXTREME_MEDIAN_DEVIATION = 7.4
# The number of rows tried as normals. All miss a cluster of 20% of the rows with probability 1/200.
_NORMAL_SAMPLE_SIZE = 24
# A row supports a hyperplane if its residual is below this fraction of the least squares RMS.
_SUPPORT_THRESHOLD = 0.6
# The probability that a Gaussian residual exceeds the cutoff for the initial inliers.
_TAIL_PROBABILITY = 0.01
# Each candidate takes three steps. The last two step kinds add the leverage to the distance.
_START_FROM_NORMALS, _RESIDUAL_STEP, _START_FROM_MEDIANS, _ALL_COLUMNS_STEP = range(4)
_STEP_KINDS = [
    _START_FROM_NORMALS,
    _RESIDUAL_STEP,
    _RESIDUAL_STEP,
    _START_FROM_MEDIANS,
    _ALL_COLUMNS_STEP,
    _RESIDUAL_STEP,
]

# The subset to fit next, the best inliers so far, and their cost.
_State = tuple[Array, Array, Array]


def _compute_median_deviations(rows: MaterializedRows, row_count: Array) -> tuple[Array, Array]:
    """Return `|value - median| / MAD` and a mask of the extreme values, each `(m, batch, n)`."""
    values = jnp.where(rows.weights > 0, rows.columns, jnp.nan)
    median_rank = jnp.ceil(row_count / 2)
    median, _ = select_order_statistic(values, median_rank)
    deviations = jnp.abs(values - median[..., None])
    mad, _ = select_order_statistic(deviations, median_rank)
    rounding = 8 * get_epsilon(median) * jnp.abs(median)
    # In a mostly constant column, every other value is beyond the threshold, in order of magnitude.
    is_constant = mad <= rounding
    is_different = is_constant[..., None] & (deviations > rounding[..., None])
    different_counts = count_rows(is_different, values.dtype)
    mean_deviation = sum_rows(jnp.where(is_different, deviations / different_counts[..., None], 0))
    deviations *= safe_reciprocal(jnp.where(is_constant, mean_deviation, mad))[..., None]
    deviations += jnp.where(is_different, _MAX_MEDIAN_DEVIATION, 0)
    return deviations, is_different | (deviations > _EXTREME_MEDIAN_DEVIATION)


def _select_nearest(distances: Array, is_eligible: Array, row_count: Array) -> tuple[Array, Array]:
    """Return a mask of about `row_count` nearest eligible rows, and their largest distance."""
    distances = jnp.where(is_eligible, distances, jnp.nan)
    max_distance, bound = select_order_statistic(distances, row_count)
    return distances <= bound[:, None], max_distance


def _compute_consensus_residuals(
    rows: MaterializedRows, metric: Mahalanobis, is_eligible: Array, fit_intercept: bool
) -> Array:
    """Return the squared residuals `(batch, n)` from the hyperplane with the most support.

    The candidate normals are that of least squares and a sample of the whitened rows.
    """
    p, n = len(metric.is_degenerate), is_eligible.shape[1]
    constant = jnp.sqrt(safe_reciprocal(sum_rows(rows.weights * is_eligible))) * fit_intercept
    Z = jnp.concatenate(
        [metric.whiten_rows(rows), jnp.broadcast_to(constant[:, None], (1, *is_eligible.shape))]
    )
    Z = jnp.where(is_eligible, Z * jnp.sqrt(rows.weights), 0)
    # A golden ratio sequence does not alias with periodic data.
    fractions = np.arange(_NORMAL_SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1
    sample_indices = np.unique((fractions * n).astype(np.int32))
    normals = jnp.moveaxis(Z[..., sample_indices], 2, 0)
    least_squares_normal = jnp.zeros_like(normals[:1]).at[:, -2].set(1)
    normals = jnp.concatenate([least_squares_normal, normals])
    y_norms = jnp.sqrt(jnp.sum(normals[:, p:-1] ** 2, axis=1))
    normals = normals * safe_reciprocal(y_norms)[:, None]
    precision = (sum_rows(is_eligible.astype(Z.dtype)) / _SUPPORT_THRESHOLD**2)[:, None]
    support = sum_row_scores(
        normals, Z, lambda distance: jnp.maximum(1 - distance**2 * precision, 0)
    )
    best_index = jnp.argmax(jnp.where(y_norms > 0, support, -1), axis=0)
    return combine_columns(jnp.take_along_axis(normals, best_index[None, None], 0), Z)[0] ** 2


def find_initial_inliers(
    rows: MaterializedRows, p: int, fit_intercept: bool, config: KernelConfig
) -> tuple[Array, Array, Array]:
    """Return the masks `(batch, n)` of the initial inliers and of the central rows.

    Also return whether any regressor has an extreme value, `(batch,)`. The first `p` columns are
    regressors.
    """
    m, is_used, dtype = len(rows.columns), rows.weights > 0, rows.weights.dtype
    used_count = count_rows(is_used, dtype)
    deviations, is_extreme = _compute_median_deviations(rows, used_count)
    is_central = is_used & ~any_axis0(is_extreme[:p])
    central_count = count_rows(is_central, dtype)
    has_enough = central_count >= _MIN_CENTRAL_FRACTION * used_count + 3 * m
    is_central = jnp.where(has_enough[:, None], is_central, is_used)
    row_count = jnp.where(has_enough, central_count, used_count)

    subset_size = jnp.floor(_MIN_INLIER_FRACTION * row_count + (1 - _MIN_INLIER_FRACTION) * (m + 1))
    max_deviation = max_axis0(deviations)
    is_eligible = is_central & (max_deviation < _MAX_MEDIAN_DEVIATION)
    # The search can exclude rows only if more than `subset_size` are eligible.
    eligible_count = jnp.maximum(subset_size, jnp.floor(_MIN_ELIGIBLE_FRACTION * row_count))
    eligible_count = jnp.where(
        count_rows(is_eligible, dtype) < subset_size, eligible_count, jnp.inf
    )
    least_deviating, _ = _select_nearest(max_deviation, is_central, eligible_count)
    is_eligible |= least_deviating & jnp.isfinite(eligible_count)[:, None]
    median_subset, _ = _select_nearest(sum_axis0(deviations**2), is_eligible, subset_size)

    d = m - p
    tail_quantile = scipy.special.chdtri(d, _TAIL_PROBABILITY)
    subset_quantile = scipy.special.chdtri(d, 1 - _MIN_INLIER_FRACTION)
    # Selecting few rows by their residuals biases those residuals toward zero.
    small_sample_factor = (1 + 2 * m * safe_reciprocal(row_count)) ** 2
    cutoff_ratio = float(tail_quantile / subset_quantile) * small_sample_factor

    def concentrate_subset(step_index: Array, state: _State) -> _State:
        subset, best_inliers, best_cost = state
        step_kind = jnp.asarray(_STEP_KINDS, np.int32)[step_index]
        subset = jnp.where(step_kind == _START_FROM_MEDIANS, median_subset, subset)
        summary = summarize_rows(rows.select_rows(subset).to_rows(), fit_intercept, config)
        metric = Mahalanobis.from_summary(p, fit_intercept, summary)

        def compute_distances() -> Array:
            leverage, _, residual_distance = metric.compute_distances(rows)
            return residual_distance + jnp.where(step_kind >= _START_FROM_MEDIANS, leverage, 0)

        distances = lax.cond(
            step_kind == _START_FROM_NORMALS,
            lambda: _compute_consensus_residuals(rows, metric, is_eligible, fit_intercept),
            compute_distances,
        )
        subset, max_distance = _select_nearest(distances, is_eligible, subset_size)
        cost = jnp.log(max_distance) + metric.log_residual_scale
        is_better = (step_kind == _RESIDUAL_STEP) & (cost < best_cost)
        inliers = subset | (is_eligible & (distances <= (cutoff_ratio * max_distance)[:, None]))
        return (
            subset,
            jnp.where(is_better[:, None], inliers, best_inliers),
            jnp.where(is_better, cost, best_cost),
        )

    initial_state = (is_eligible, is_eligible, row_count + jnp.inf)
    _, inliers, _ = iterate(len(_STEP_KINDS), concentrate_subset, initial_state, like=rows)
    return inliers, is_central, central_count < used_count
