"""Approximate order statistics by partitioning at the mean, which avoids XLA's slow sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.loops import iterate_while
from jaxtls._linalg.reductions import sum_rows_together

# Each iteration removes at least one order of magnitude of outliers.
_MAX_ITERATIONS = 100
# The rank of the result may exceed the requested rank by this fraction.
_RANK_TOLERANCE = 1 / 16


class _Bracket(NamedTuple):
    """An interval `(low, high]` that contains the order statistic."""

    low: Array
    high: Array
    low_rank: Array  # number of values that are at most `low`
    high_rank: Array  # number of values that are at most `high`
    pivot: Array  # mean of the values in the interval
    is_active: Array  # the interval needs another iteration


@jax.jit
def select_order_statistic(values: Array, rank: Array) -> tuple[Array, Array]:
    """Return approximately the `rank`th smallest of `values (..., n)`, and an upper bound on it.

    At least `rank` values do not exceed the bound. NaN is ignored. The bound is infinite if there
    are at most `rank` finite values.
    """
    # Dividing by `scale` prevents overflow of the sums, even with netCDF's fill value of 1e37.
    scale = 2.0 ** values.shape[-1].bit_length()

    def narrow_bracket(_: Array, bracket: _Bracket) -> _Bracket:
        low, high, pivot = (a[..., None] for a in (bracket.low, bracket.high, bracket.pivot))
        is_lower = values <= pivot
        pivot_rank, lower_sum, upper_sum = sum_rows_together(
            is_lower.astype(values.dtype),
            jnp.where(is_lower & (values > low), values / scale, 0),
            jnp.where((values > pivot) & (values <= high), values / scale, 0),
        )
        # If the mean does not split the interval, all values in the interval are equal.
        is_split = (
            bracket.is_active & (pivot_rank > bracket.low_rank) & (pivot_rank < bracket.high_rank)
        )
        keep_lower, keep_upper = is_split & (pivot_rank >= rank), is_split & (pivot_rank < rank)
        is_active = keep_upper | (keep_lower & (pivot_rank > rank * (1 + _RANK_TOLERANCE)))
        mean = jnp.where(keep_lower, lower_sum, upper_sum) / jnp.where(
            keep_lower, pivot_rank - bracket.low_rank, bracket.high_rank - pivot_rank
        )
        *float_fields, is_active = materialize_together(
            jnp.where(keep_upper, bracket.pivot, bracket.low),
            jnp.where(keep_lower, bracket.pivot, bracket.high),
            jnp.where(keep_upper, pivot_rank, bracket.low_rank),
            jnp.where(keep_lower, pivot_rank, bracket.high_rank),
            jnp.where(is_active, mean * scale, bracket.pivot),
            is_active,
        )
        return _Bracket._make((*float_fields, is_active))

    values = materialize(values)
    is_finite = jnp.isfinite(values)
    finite_count, scaled_sum = sum_rows_together(
        is_finite.astype(values.dtype), jnp.where(is_finite, values / scale, 0)
    )
    zero = jnp.zeros_like(finite_count)
    initial_bracket = _Bracket(
        zero - jnp.inf,
        zero + jnp.finfo(values.dtype).max,
        zero,
        finite_count,
        scaled_sum / finite_count * scale,
        finite_count > rank,
    )
    final_bracket = iterate_while(
        lambda bracket: bracket.is_active, narrow_bracket, initial_bracket, _MAX_ITERATIONS
    )
    return final_bracket.pivot, jnp.where(finite_count > rank, final_bracket.high, jnp.inf)
