"""The triangular factor of the rows, as accurate as a QR factorization, usually in one pass.

Products of raw rows square their condition number, which a close fit makes large. Products of
approximately whitened rows lose no precision. A subsample that is spread over the record gives the
preconditioner that whitens them. The full pass then shows whether that preconditioner was adequate,
and gives a better one for another pass.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import iterate_while
from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_unit_triangular
from jaxtls._linalg.batched import (
    all_axis0,
    get_diagonal,
    get_epsilon,
    make_identity,
    make_matrix_indices,
    safe_reciprocal,
    transpose_matmul,
    two_sum,
)
from jaxtls._linalg.ldl import back_substitute, factor_ldl
from jaxtls._statistics.moments import Moments, Preconditioner, compute_moments, is_in_range
from jaxtls._statistics.views import Rows, Span

# A column keeps its precision if elimination divides its sum of squares by at most this.
_MAX_CANCELLATION = 8
# Each pass gains about half the significant digits, so this many span the floating-point range.
_MAX_PASSES = 24


class RowSummary(NamedTuple):
    """A `Summary` in the form that a pass computes, which also preconditions the next pass.

    The columns times `inverse_scale` have the scatter `unit_upper' diag(pivots) unit_upper`.
    """

    row_count: Array  # (batch,)
    weight: Array  # (batch,)
    concentration: Array  # (batch,) Σw² / (Σw)²
    mean: Array  # (m, batch)
    mean_low: Array | None  # (m, batch) the rounding error of the mean, if requested
    inverse_scale: Array  # (m, batch)
    unit_upper: Array  # (m, m, batch) unit upper triangular
    pivots: Array  # (m, batch)
    has_bad_value: Array  # (batch,)
    needs_fallback: Array | None = None  # (batch,)
    effective_count: None = None
    is_incomplete: None = None

    @property
    def factor(self) -> Array:
        """The upper triangular factor `(m, m, batch)`."""
        norms, scale = materialize_together(jnp.sqrt(self.pivots), 1 / self.inverse_scale)
        return norms[:, None] * assume_unit_triangular(self.unit_upper) * scale[None]


def _select_subsample(row_count: int, size: int) -> Span:
    """Return `size` rows that are spread over a record of `row_count` rows."""
    # An odd stride avoids the most common periods of signals.
    stride = (row_count // size - 1) | 1
    return Span((row_count - (size - 1) * stride) // 2, size, stride)


def _invert_magnitude(magnitudes: Array) -> Array:
    """Return about `1 / magnitudes`, or 1 for 0. The result is never flushed to zero."""
    largest = 0.25 / float(jnp.finfo(magnitudes.dtype).tiny)
    return 1 / jnp.where(magnitudes > 0, jnp.minimum(magnitudes, largest), 1)


def _make_initial_preconditioner(
    fit_intercept: bool, row: Array, weight: Array | None
) -> Preconditioner:
    """Shift and scale by one `row (m, batch)`, which makes a constant column exactly zero."""
    weight = jnp.ones_like(row[0]) if weight is None else weight
    row = jnp.where(jnp.isfinite(row) & (weight > 0), row, 0)
    row, inverse_scale = materialize_together(row, _invert_magnitude(jnp.abs(row)))
    inverse_weight = 1 / jnp.where(weight > 0, weight, 1)
    return Preconditioner(row if fit_intercept else None, inverse_scale, inverse_weight, None)


def _to_empty_summary(preconditioner: Preconditioner, exact_mean: bool) -> RowSummary:
    """Return a summary from which the next pass takes the shift and scales of `preconditioner`."""
    shift, inverse_scale, inverse_weight, *_ = preconditioner
    zeros = jnp.zeros_like(inverse_scale)
    return RowSummary(
        row_count=jnp.zeros_like(inverse_weight, jnp.int32),
        weight=1 / inverse_weight,
        concentration=zeros[0],
        mean=zeros if shift is None else shift,
        mean_low=zeros if exact_mean else None,
        inverse_scale=inverse_scale,
        unit_upper=make_identity(len(zeros), zeros),
        pivots=zeros,
        has_bad_value=jnp.zeros_like(inverse_weight, bool),
    )


def _to_preconditioner(summary: RowSummary, fit_intercept: bool) -> Preconditioner:
    """Return the preconditioner that centers and whitens the rows of `summary`."""
    return Preconditioner(
        summary.mean if fit_intercept else None,
        summary.inverse_scale,
        1 / jnp.where(summary.weight > 0, summary.weight, 1),
        summary.unit_upper,
    )


def _simplify_whitening(preconditioner: Preconditioner, summary: RowSummary) -> Preconditioner:
    """Leave the leading columns as they are in each fit where they are well conditioned.

    The last column of `unit_upper` then holds regression coefficients, and still gives a residual.
    """
    U, pivots = summary.unit_upper, summary.pivots
    squares = (U * U * pivots[:, None]).sum(axis=0)
    # The margin allows for the difference between the subsample and the whole record.
    is_well_conditioned = all_axis0((squares <= 0.75 * _MAX_CANCELLATION * pivots)[:-1])
    slopes = back_substitute(U[:-1, :-1], U[:-1, -1:])
    residual_only = make_identity(len(U), U).at[:-1, -1:].set(slopes)
    return preconditioner._replace(
        unit_upper=jnp.where(is_well_conditioned, residual_only, U),
        is_residual_only=is_well_conditioned,
    )


class _RangeCheck(NamedTuple):
    """Whether the values of a pass stayed in floating-point range."""

    is_finite: Array  # (batch,) false only if the data has a bad value
    is_in_range: Array  # (batch,) no product overflowed or underflowed
    # (m, batch) the largest scaled value, or 0 if unknown. It is the scale of the rounding errors.
    maxima: Array
    varies: Array  # (m, batch) the column differs from its shift
    inverse_scale: Array  # (m, batch) the scaling for the next pass


def _check_range(moments: Moments, inverse_scale: Array) -> _RangeCheck:
    """Check the `moments` of columns that were multiplied by `inverse_scale (m, batch)`."""
    squares = get_diagonal(moments.products)
    if moments.maxima is None:
        # Zeros, underflow, overflow and bad values cannot be distinguished, so all of them fail.
        limit = float(jnp.finfo(squares.dtype).max) ** 0.75
        is_safe = all_axis0((squares > 1 / limit) & (squares < limit)) & jnp.isfinite(
            moments.weight
        )
        is_safe |= moments.row_count == 0
        unknown = jnp.zeros_like(squares)
        return _RangeCheck(jnp.ones_like(is_safe), is_safe, unknown, unknown == 0, inverse_scale)
    magnitudes = lax.bitcast_convert_type(moments.maxima, squares.dtype)
    is_finite = all_axis0(jnp.isfinite(magnitudes)) & jnp.isfinite(moments.weight)
    maxima = magnitudes * inverse_scale
    is_scaled = (magnitudes == 0) | (is_in_range(maxima) & (maxima > 0))
    is_safe = is_finite & all_axis0(is_scaled & jnp.isfinite(squares))
    inverse_scale = jnp.where(is_scaled | ~is_finite, inverse_scale, _invert_magnitude(magnitudes))
    is_finite, is_safe = materialize_together(is_finite, is_safe)
    return _RangeCheck(is_finite, is_safe, maxima, magnitudes > 0, inverse_scale)


def _factor_moments(
    exact_mean: bool, preconditioner: Preconditioner, moments: Moments
) -> tuple[RowSummary, Array]:
    """Return the summary from one pass, and a mask `(batch,)` of the fits that need another."""
    shift, inverse_scale, inverse_weight, old_upper, _ = preconditioner
    m, eps = len(inverse_scale), get_epsilon(inverse_scale)
    check = _check_range(moments, inverse_scale)

    per_weight, scatter, offset = safe_reciprocal(moments.weight), moments.products, moments.sums
    if shift is not None:
        offset = materialize(offset * per_weight)
        scatter = scatter - offset[:, None] * moments.sums[None]
    squares = get_diagonal(moments.products)
    thresholds = 8 * eps * squares
    unit_upper, pivots = factor_ldl(scatter, thresholds, has_fallback=moments.maxima is not None)
    if old_upper is not None:
        old_upper = assume_unit_triangular(old_upper)
        unit_upper = matmul(unit_upper, old_upper)
        offset = transpose_matmul(old_upper, offset[:, None])[:, 0]

    mean = mean_low = jnp.zeros_like(offset)
    if shift is not None:
        offset = materialize(jnp.where(check.is_in_range, offset / inverse_scale, 0))
        mean, mean_low = two_sum(shift, offset)
    if shift is not None and moments.maxima is not None:
        # Once the shift equals the rounded mean, another pass cannot reduce the offset from it.
        is_centered = all_axis0(jnp.abs(mean - shift) <= eps * jnp.abs(mean))
        squares = jnp.where(
            is_centered, jnp.maximum(get_diagonal(scatter) - thresholds, 0), squares
        )
    # Cancellation is harmless where it is far below the rounding error of the column's values.
    is_harmless = 32 * squares <= check.maxima * jnp.sqrt(jnp.maximum(pivots, thresholds))
    is_accurate = all_axis0((squares <= _MAX_CANCELLATION * pivots) | is_harmless)

    # A column that equals its shift is zero, whatever rounding error the preconditioner added.
    varies = check.is_in_range & check.varies
    row_indices, column_indices = make_matrix_indices(m)
    is_computed = (column_indices > row_indices) & varies[:, None] & varies[None]
    concentration = moments.squared_weight * (per_weight / inverse_weight) ** 2
    summary = RowSummary(
        row_count=moments.row_count,
        weight=jnp.where(check.is_finite, moments.weight, 0),
        concentration=jnp.where(check.is_finite, concentration, 0),
        mean=mean,
        mean_low=mean_low if exact_mean else None,
        inverse_scale=check.inverse_scale,
        unit_upper=jnp.where(is_computed, unit_upper, make_identity(m, unit_upper)),
        pivots=jnp.where(varies, pivots, 0),
        has_bad_value=~check.is_in_range,
    )
    return summary, check.is_finite & ~(check.is_in_range & is_accurate)


def summarize_rows(
    rows: Rows, fit_intercept: bool, config: KernelConfig, exact_mean: bool = False
) -> RowSummary:
    """Return the summary of `rows`, which must have no tangents.

    With `exact_mean`, it includes the rounding error of the mean.
    """
    m = rows.column_count
    factor_moments = config.compile_dense(functools.partial(_factor_moments, exact_mean), m)
    span, subsample = Span(0, rows.row_count), rows
    if config.uses_subsample:
        span = _select_subsample(rows.row_count, config.get_subsample_size(rows.row_count, m))
    make_initial = functools.partial(_make_initial_preconditioner, fit_intercept)
    first_row = span.first_row
    if span.stride > 1:
        subsample, span = rows.copy_span(span), Span(0, span.row_count)
    if config.is_accelerator:
        # Reading the row from the subsample would make XLA store the subsample.
        initial = make_initial(*rows.read_row(first_row, by_column=False))
    else:
        row = subsample.read_row(span.first_row, by_column=m <= config.max_fully_fused_columns)
        initial = config.compile_dense(make_initial, m)(*row)

    def run_pass(rows: Rows, previous: RowSummary) -> tuple[RowSummary, Array]:
        preconditioner = _to_preconditioner(previous, fit_intercept)
        if config.fixed_step_count and m > config.max_fused_row_columns:
            preconditioner = _simplify_whitening(preconditioner, previous)
        return factor_moments(preconditioner, compute_moments(rows, preconditioner, config))

    if config.uses_subsample:
        summary, _ = factor_moments(initial, compute_moments(subsample, initial, config, span))
    else:
        summary = _to_empty_summary(initial, exact_mean)
    if config.fixed_step_count:
        summary, needs_pass = run_pass(rows, summary)
        return summary._replace(needs_fallback=needs_pass)
    return iterate_while(
        lambda state: state[1],
        lambda index, state: run_pass(rows.with_distinct_indices(index), state[0]),
        (summary, jnp.ones_like(summary.has_bad_value)),
        _MAX_PASSES,
    )[0]
