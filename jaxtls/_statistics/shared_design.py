"""Summaries of channels that share X: factor X once, then project each channel onto its basis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._backend.reducers import sum_products
from jaxtls._linalg.batched import dot_rows, get_epsilon, multi_dot, safe_reciprocal, safe_sqrt
from jaxtls._linalg.reductions import sum_rows, sum_rows_together
from jaxtls._statistics.masks import find_complete_entries, mask_weights
from jaxtls._statistics.moments import is_in_range
from jaxtls._statistics.views import Rows, Span

# A difference of sums of squares is accurate if it is at least this fraction of the total.
_MIN_RESIDUAL_FRACTION = 1 / 8
# Significance tests need the residual sum of squares only to this relative error.
_APPROXIMATE_RTOL = 1e-9
# This many channels share each load of the basis, and their independent sums hide the add latency.
_INTERLEAVED_CHANNELS = 8


class Design(NamedTuple):
    """The QR factorization of a shared X.

    The centered rows of X, each multiplied by `sqrt(weights)`, equal `basis[-p:].T @ factor`.
    """

    # (p, n) orthonormal rows, preceded by one for the intercept if it is fitted. Rows after the
    # n-th are zero.
    basis: Array
    # `basis`, recomputed by a triangular solve per data row if X has full rank, so that the
    # rounding error of a large row does not affect the other rows.
    solved_basis: Array
    factor: Array  # (p, p) upper triangular
    mean: Array  # (p,)
    weights: Array  # (n,) weights of the majority of channels, 0 for a row that they lack
    is_complete: Array  # (n,) the row of X contains no NaN
    shift_indices: Array  # (3,) rows at 17%, 50% and 83% of the cumulative weight


def _read_effective_weights(rows: Rows) -> Array:
    """Return the weights `(batch, n)` of `rows`, with 0 where y is missing."""
    span = Span(0, rows.row_count)
    y = rows.y.read(span, 0)
    return mask_weights(find_complete_entries([y]), rows.read_weights(span), y.dtype)[1]


def factor_design(sample: Rows, fit_intercept: bool) -> Design:
    """Factor the X of `sample`, with the median weight over its channels for each row.

    `sample` must have an odd number of channels.
    """
    X = sample.X.read(Span(0, sample.row_count))[0]
    weights = jnp.sort(_read_effective_weights(sample), axis=0)[sample.tile_size // 2]
    is_used = jnp.isfinite(X).all(axis=1) & jnp.isfinite(weights) & (weights > 0)
    weights, is_complete = jnp.where(is_used, weights, 0), find_complete_entries(X.T)

    X, mean = jnp.where(is_used[:, None], X, 0), jnp.zeros_like(X[0])
    if fit_intercept:
        # Subtracting one data row first makes a constant column exactly zero.
        shift = X[jnp.argmax(weights)]
        shifted_mean = multi_dot(weights * safe_reciprocal(weights.sum()), X - shift)
        X, mean = (
            jnp.pad(X - shift - shifted_mean, ((0, 0), (1, 0)), constant_values=1),
            shift + shifted_mean,
        )
    X *= jnp.sqrt(weights)[:, None]
    Q, R = jnp.linalg.qr(X)
    pad_count = X.shape[1] - len(R)
    Q, R = jnp.pad(Q, ((0, 0), (0, pad_count))), jnp.pad(R, ((0, pad_count), (0, 0)))
    signs, p = jnp.where(jnp.diagonal(R) < 0, -1, 1).astype(R.dtype), len(mean)
    Q, R = Q * signs, R * signs[:, None]
    solved_basis = lax.linalg.triangular_solve(R, X)
    solved_basis = jnp.where(
        (jnp.abs(solved_basis - Q) < 0.01 / len(Q) ** 0.5).all(), solved_basis, Q
    )
    cumulative_weights = jnp.cumsum(weights)
    shift_indices = jnp.argmax(
        cumulative_weights >= cumulative_weights[-1] * jnp.array([[0.17], [0.5], [0.83]], R.dtype),
        1,
    )
    return Design(Q.T, solved_basis.T, R[-p:, -p:], mean, weights, is_complete, shift_indices)


class Responses(NamedTuple):
    """The part of the summary that is specific to each channel, or zero where `needs_refit`.

    The residual norm is given at two precisions, so that XLA need not compute the residuals if only
    the coefficients are used.
    """

    projection: Array  # (p, batch) last column of the factor, above the diagonal
    residual_norm: Array  # (batch,) residual norm, the last diagonal entry of the factor
    approximate_residual_norm: (
        Array  # (batch,) residual norm, accurate enough for significance tests
    )
    mean: Array  # (batch,)
    needs_refit: Array  # (batch,) the channel has its own gaps, weights or extreme values


def _compute_shift(design: Design, rows: Rows) -> Array:
    """Return the median of y over the three rows at `design.shift_indices`.

    Subtracting it makes a constant channel exactly zero.
    """
    a, b, c = (rows.y.read(Span(design.shift_indices[i], 1), 0)[:, 0] for i in range(3))
    return materialize(jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c)))


def _sum_squared_residuals(z: Array, coefficients: Array, basis: Array, fused: bool) -> Array:
    """Return the sums of squares `(batch,)` of `z (batch, n) - coefficients' basis`.

    `coefficients` has shape `(k, batch)`, and `basis` has shape `(k, n)`.
    """
    if not fused or len(z) % _INTERLEAVED_CHANNELS:
        return sum_rows((z - multi_dot(coefficients.T, basis)) ** 2)
    group_size, residuals = len(z) // _INTERLEAVED_CHANNELS, []
    for start in range(0, len(z), group_size):
        residual = z[start : start + group_size]
        for j in range(len(basis)):
            residual = lax.sub(
                residual,
                lax.mul(coefficients[j, start : start + group_size, None], basis[j : j + 1]),
            )
        residuals.append(residual)
    return jnp.concatenate(
        sum_products(residuals, [], [(i, i) for i in range(_INTERLEAVED_CHANNELS)])[0]
    )


def project_channels(design: Design, rows: Rows, fit_intercept: bool, fused: bool) -> Responses:
    """Project each channel of `rows` onto `design` with one matrix product.

    The residual sum of squares is a difference of sums of squares. Where cancellation would make it
    inaccurate, a second matrix product computes the residuals explicitly.
    """
    weights, intercept_count = design.weights, int(fit_intercept)
    y = rows.y.read(Span(0, rows.row_count), 0)
    shift = _compute_shift(design, rows) if fit_intercept else jnp.zeros_like(y[:, 0])
    z = jnp.where(weights > 0, (y - shift[:, None]) * materialize(jnp.sqrt(weights)), 0)
    z = jnp.where((_read_effective_weights(rows) != weights) & design.is_complete, jnp.nan, z)
    # The intercept's row is excluded from the product, which is fastest for round column counts.
    # Without the barrier, XLA fuses the transpose into the product, which halves its speed.
    projection = materialize(
        jnp.einsum("ln,pn->lp", z, design.basis[intercept_count:], precision="highest")
    )
    sum_squares, mean_component, absolute_sum = sum_rows_together(
        z * z, z * design.basis[0], jnp.abs(z)
    )
    needs_refit, mean_component = (
        materialize(~is_in_range(absolute_sum)),
        mean_component * fit_intercept,
    )
    factor_column = materialize(jnp.where(needs_refit, 0, projection.T))
    difference = materialize(
        sum_squares
        - mean_component * mean_component
        - dot_rows(factor_column[None], factor_column[None])[0]
    )

    def compute_from_residuals() -> Array:
        coefficients = jnp.concatenate([mean_component[None][:intercept_count], factor_column])
        return _sum_squared_residuals(z, materialize(coefficients), design.solved_basis, fused)

    def has_cancellation(fraction: float) -> Array:
        return ((difference < fraction * sum_squares) & ~needs_refit).any()

    fraction = min(get_epsilon(z) / _APPROXIMATE_RTOL, _MIN_RESIDUAL_FRACTION)
    approximate = accurate = lax.cond(
        has_cancellation(fraction), compute_from_residuals, lambda: difference
    )
    if fraction < _MIN_RESIDUAL_FRACTION:
        accurate = lax.cond(
            has_cancellation(_MIN_RESIDUAL_FRACTION) & ~has_cancellation(fraction),
            compute_from_residuals,
            lambda: approximate,
        )
    accurate, approximate = (
        safe_sqrt(jnp.where(needs_refit, 0, a)) for a in (accurate, approximate)
    )
    mean = shift + mean_component * safe_sqrt(safe_reciprocal(weights.sum()))
    return Responses(
        factor_column, accurate, approximate, jnp.where(needs_refit, 0, mean), needs_refit
    )
