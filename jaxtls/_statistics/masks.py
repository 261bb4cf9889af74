"""The rule for which rows a fit uses: those without a NaN, and with a nonzero weight."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._linalg.batched import all_axis0
from jaxtls._linalg.reductions import sum_rows


def find_complete_entries(columns: Sequence[Array] | Array) -> Array:
    """Return where none of `columns`, a sequence or an array `(m, ...)`, is NaN."""
    if isinstance(columns, Sequence):
        return functools.reduce(lax.bitwise_and, [lax.eq(column, column) for column in columns])
    return all_axis0(columns == columns)


def find_complete_rows(X: Array, y: Array) -> Array:
    """Return which rows `(batch, n)` have no NaN in `X` and `y`, each `(batch, n, columns)`."""
    magnitudes = sum_rows(lax.stop_gradient(jnp.abs(X))) + sum_rows(lax.stop_gradient(jnp.abs(y)))
    return find_complete_entries([materialize(magnitudes)])


def mask_weights(
    is_complete: Array, weights: Array | None, dtype: jnp.dtype
) -> tuple[Array, Array]:
    """Return which complete rows are used, and their weights, which are 0 for the other rows.

    A row with a zero or NaN weight is unused. A negative weight is kept, so that it invalidates
    the fit. Without `weights`, each used row has weight 1 in `dtype`.
    """
    if weights is None:
        return is_complete, is_complete.astype(dtype)
    is_used = is_complete & (jnp.abs(weights) > 0)
    return is_used, jnp.where(is_used, weights, 0)
