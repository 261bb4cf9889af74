"""Total least squares on lagged rows, with standard errors that account for their overlap.

To first order the error of `coef` is `Σ g e'`, where `g` is the influence of a row and `e` is its
residual. Rows that share a sample also share its noise, so `e` is a moving average process.
Bartlett's formula gives the variance from the lagged products of `g` and `e`.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._arx.mismatch import ResidualStatistics, compute_residual_floor
from jaxtls._backend.matmul import matmul
from jaxtls._backend.reducers import sum_products
from jaxtls._core.status import Status
from jaxtls._linalg.batched import (
    get_diagonal,
    make_identity,
    matmul_transpose,
    safe_reciprocal,
    safe_sqrt,
    sum_axis0,
    transpose,
    transpose_matmul,
)
from jaxtls._linalg.reductions import transform_columns
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import Solver
from jaxtls._solvers.problem import make_normals
from jaxtls._solvers.status import select_status
from jaxtls._solvers.tls.base import Setup, TLSSolver
from jaxtls._solvers.tls.subspace import TLSSolution
from jaxtls._statistics.lags import DelayedIndices
from jaxtls._statistics.sources import LeadingColumns, RowSource
from jaxtls._statistics.summary import Parameters, Source
from jaxtls._statistics.views import Rows, Span

# Longer records are filtered in spans of this many rows. The few pairs of rows that cross a span
# boundary are omitted from the sums.
_SPAN_ROW_COUNT = 1 << 15


class LaggedFit(NamedTuple):
    """A fit and the linear map from a row `z` to `[g e] = filters @ (z - mean)`."""

    fit: Fit
    filters: Array  # (m, m, batch), which give g and e for the columns divided by `scale`
    mean: Array  # (m, batch)
    scale: Array  # (m, batch)
    relative_std: Array  # (m, batch) each column's noise standard deviation divided by `sigma`
    residual_ratio: Array  # (d, batch) the residual sum of squares over its expected value
    residual_squares: Array  # (d, batch) of e, or 0 if the autocorrelations of e cannot be tested


def _supports_bartlett(fit: Fit) -> Array:
    """Return where Bartlett's formula applies: at full rank with a positive `dof`."""
    return (fit.rank == len(fit.coef)) & (fit.dof > 0)


def add_filters(fit: Fit, setup: Setup, solution: TLSSolution) -> LaggedFit:
    """Extend the `fit` of a `TLSSolver` with what Bartlett's formula needs."""
    problem, noise, _ = setup
    variances = noise.covariance if noise.covariance.ndim == 2 else get_diagonal(noise.covariance)
    relative_std = safe_sqrt(variances) * problem.scale * safe_reciprocal(noise.std_scale)
    is_supported = _supports_bartlett(fit)
    mean = problem.mean * problem.scale
    residual_ratio = jnp.ones_like(solution.residual_squares)
    if len(residual_ratio) > 1:
        expected = solution.mean_eigenvalue * get_diagonal(solution.covariance_factors[0].outputs)
        residual_ratio = jnp.where(
            is_supported, solution.residual_squares * safe_reciprocal(expected), 0
        )
    normals = make_normals(solution.coef)
    # A truncated fit has no influence g, but its residuals are tested.
    filters = jnp.concatenate(
        [
            jnp.where(is_supported, solution.compute_influence(), 0),
            jnp.where(is_supported | fit.ok, transpose(normals), 0),
        ]
    )
    offset_norms = safe_sqrt(problem.weight) * jnp.abs(problem.mean)
    floor = compute_residual_floor(normals, safe_sqrt(problem.squares), offset_norms)
    is_testable = fit.ok & (solution.residual_squares > floor**2)
    return LaggedFit(
        fit,
        filters / problem.scale[None],
        mean,
        problem.scale,
        relative_std,
        residual_ratio,
        jnp.where(is_testable, solution.residual_squares, 0),
    )


def _pack_products(products: Array, p: int) -> Array:
    """Pack the diagonal and the two off-diagonal blocks of `products (m, m, batch)`.

    The result is `(m + 2 p d, batch)`, with both blocks flattened from `(p, d)`.
    """
    blocks = (products[:p, p:], transpose(products[p:, :p]))
    flat_blocks = (block.reshape(-1, block.shape[-1]) for block in blocks)
    return jnp.concatenate([get_diagonal(products), *flat_blocks])


def _sum_fused_products(
    rows: Rows, lagged_fit: LaggedFit, p: int, max_lag: int, span: Span
) -> Array:
    """Sum the lagged products over `span` in a fused kernel that keeps each row in registers."""
    m, columns = rows.column_count, rows.with_distinct_indices(0).read_columns(span)
    is_complete = functools.reduce(jnp.logical_and, map(jnp.isfinite, columns))
    z = [
        jnp.where(is_complete, column - lagged_fit.mean[j][:, None], 0)
        for j, column in enumerate(columns)
    ]
    filtered = [*transform_columns(lagged_fit.filters, z), is_complete.astype(z[0].dtype)]
    cross_pairs = [(i, j) for i in range(p) for j in range(p, m)]
    pairs = [(i, i) for i in range(m)] + cross_pairs + [(j, i) for i, j in cross_pairs] + [(m, m)]

    def sum_at_lag(lag: int) -> Array:
        current = [column[:, lag:] for column in filtered]
        delayed = [column[:, :-lag] for column in filtered]
        factor_pairs = [(i, len(current) + j) for i, j in pairs]
        return jnp.stack(sum_products(current + delayed, [], factor_pairs)[0])

    return jnp.stack([sum_at_lag(lag) for lag in range(1, max_lag + 1)])


def _sum_blocked_products(
    rows: Rows, lagged_fit: LaggedFit, p: int, max_lag: int, span: Span
) -> Array:
    """Sum the lagged products over `span` with matrix products.

    This kernel is differentiable, and its compile time does not depend on the column count.
    """
    z, einsum = rows.read_block(span), functools.partial(jnp.einsum, precision="highest")
    is_complete = jnp.isfinite(z).all(axis=2)
    z = jnp.where(is_complete[..., None], z - lagged_fit.mean.T[:, None], 0)
    current = einsum("lnj,ijl->lni", z, lagged_fit.filters)
    padded = jnp.pad(current, ((0, 0), (max_lag, 0), (0, 0)))
    padded_mask = jnp.pad(is_complete, ((0, 0), (max_lag, 0)))

    def sum_at_lag(lag: Array) -> Array:
        delayed, delayed_mask = (
            lax.dynamic_slice_in_dim(array, max_lag - lag, span.row_count, axis=1)
            for array in (padded, padded_mask)
        )
        blocks = [
            einsum("lni,lnj->ijl", left[..., :p], right[..., p:]).reshape(-1, len(z))
            for left, right in ((current, delayed), (delayed, current))
        ]
        pair_count = (is_complete & delayed_mask).sum(axis=1, dtype=z.dtype)
        return jnp.concatenate([(current * delayed).sum(axis=1).T, *blocks, pair_count[None]])

    return lax.map(sum_at_lag, jnp.arange(1, max_lag + 1))


def _sum_products_from_rows(
    source: RowSource, lagged_fit: LaggedFit, p: int, max_lag: int
) -> tuple[Array, Array]:
    """Return the sums of `[g e][t] [g e][t - h]'` for `h` from 1 to `max_lag`, and their lengths.

    The sums are `(max_lag, m + 2 p d, batch)`, in the layout of `_pack_products`. The numbers of
    pairs of complete rows are `(max_lag, batch)`.
    """
    rows = source.rows
    # The fused kernel is compiled once for each lag.
    is_small = max(rows.column_count, max_lag) <= source.config.max_fused_row_columns
    is_fused = is_small and not source.differentiable
    kernel = _sum_fused_products if is_fused else _sum_blocked_products
    sum_span = functools.partial(kernel, rows, lagged_fit, p, max_lag)
    sums = rows.reduce_spans(_SPAN_ROW_COUNT, sum_span, jnp.add)
    return sums[:, :-1], sums[:, -1]


def _sum_products_from_summary(
    source: Source,
    fit_intercept: bool,
    lagged_fit: LaggedFit,
    p: int,
    delayed_indices: DelayedIndices,
) -> Array:
    """Return the sums of `_sum_products_from_rows`, without reading rows.

    The summary of `source` must contain the delayed columns at `delayed_indices`.
    """
    summary, filters = source.summarize(fit_intercept), lagged_fit.filters
    indices = np.array(delayed_indices, np.int32)
    current = matmul_transpose(summary.factor[:, indices[0]], filters)
    scatter_perturbation = None
    if source.differentiable:
        ones = jnp.ones_like(summary.mean)
        scatter_perturbation = source.compute_perturbation(
            summary, fit_intercept, ones, make_identity(len(ones), ones)
        ).scatter[indices[0]]

    def sum_at_lag(columns: Array) -> Array:
        products = transpose_matmul(current, matmul_transpose(summary.factor[:, columns], filters))
        if scatter_perturbation is not None:
            products += matmul(filters, matmul_transpose(scatter_perturbation[:, columns], filters))
        return _pack_products(products, p)

    return lax.map(sum_at_lag, indices[1:])


@dataclass(frozen=True)
class OverlapSolver(Solver):
    """A solver that returns the `Fit` of `solver` with corrected `stderr`, and its by-products.

    Those are `relative_std` and the `ResidualStatistics`, which are None if `max_lag` is 0.
    The residuals are correlated over `max_lag` rows, and `stderr` is NaN below full rank. Without
    `delayed_indices` the rows are read a second time. With them no rows are read, but the source
    must have the columns of `Taps.append_delayed`.
    """

    solver: TLSSolver  # with `add_filters`
    column_count: int
    max_lag: int
    delayed_indices: DelayedIndices | None = None

    def solve(
        self, source: Any, parameters: Parameters
    ) -> tuple[Fit, Array, ResidualStatistics | None]:
        model, m = self.solver.model, self.column_count
        p, d = model.regressor_count, m - model.regressor_count
        undelayed_source: Any = LeadingColumns(source, m) if self.delayed_indices else source
        lagged_fit: Any = self.solver.solve(undelayed_source, parameters)
        fit = lagged_fit.fit
        is_supported = _supports_bartlett(fit)
        coef_scale = lagged_fit.scale[None, p:] / lagged_fit.scale[:p, None]
        # The term for lag 0 is the variance for independent rows.
        scaled_stderr = jnp.where(is_supported, fit.stderr, 0) / coef_scale
        variance = scaled_stderr**2 * lagged_fit.residual_ratio[None]
        residuals = None
        if self.max_lag:
            row_count = fit.count.astype(variance.dtype)
            if self.delayed_indices:
                sums = _sum_products_from_summary(
                    source, model.fit_intercept, lagged_fit, p, self.delayed_indices
                )
                pair_count = jnp.broadcast_to(row_count, (self.max_lag, len(row_count)))
            else:
                sums, pair_count = _sum_products_from_rows(source, lagged_fit, p, self.max_lag)
            autocorrelation = sums[:, p:m] * safe_reciprocal(lagged_fit.residual_squares)[None]
            autocorrelation *= (row_count[None] * safe_reciprocal(pair_count))[:, None]
            residuals = ResidualStatistics(
                *lax.stop_gradient((fit.coef, autocorrelation, pair_count)),
                is_testable=lagged_fit.residual_squares > 0,
            )
            cross_sums = sums[:, m:].reshape(self.max_lag, 2, p, d, -1)
            terms = sums[:, :p, None] * sums[:, None, p:m] + cross_sums[:, 0] * cross_sums[:, 1]
            variance += 2 * d * sum_axis0(terms) * safe_reciprocal(fit.dof.astype(terms.dtype))
        # In a perfect fit all terms are rounding errors, so a negative sum is not a failure.
        is_negative = (variance < 0) & (fit.r2 < 1)[None]
        stderr = jnp.where(is_supported & ~is_negative, safe_sqrt(variance) * coef_scale, jnp.nan)
        status = select_status(is_negative.any(axis=(0, 1)) & fit.ok, Status.WEAK, fit.status)
        fit = dataclasses.replace(fit, stderr=stderr, status=status)
        return fit, lagged_fit.relative_std, residuals
