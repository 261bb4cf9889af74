"""Reductions over masks whose last axis indexes rows."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxtls._linalg.batched import all_axis0
from jaxtls._linalg.quantile import select_order_statistic
from jaxtls._linalg.reductions import sum_rows


def any_axis0(mask: Array) -> Array:
    """Return the logical OR of `mask` over axis 0."""
    return ~all_axis0(~mask)


def count_rows(mask: Array, dtype: DTypeLike) -> Array:
    """Return the number of true entries in each row of `mask (..., n)`, as a float `dtype`."""
    return sum_rows(mask.astype(dtype))


def find_min(values: Array, mask: Array) -> Array:
    """Return the minimum `(..., 1)` of `values (..., n)` where `mask` is true, or infinity."""
    return jnp.where(mask, values, jnp.inf).min(axis=-1, keepdims=True)


def compute_median(values: Array, mask: Array, skipped_count: Array | int = 0) -> Array:
    """Return about the median of `values (..., n)` where `mask` is true, or NaN if it never is.

    The `skipped_count` smallest values are left out.
    """
    rank = jnp.ceil((count_rows(mask, values.dtype) + skipped_count) / 2)
    return select_order_statistic(jnp.where(mask, values, jnp.nan), rank)[0]
