"""Reductions and transforms of data whose last axis indexes rows, as in `(columns, batch, n)`."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.platform import select_by_platform
from jaxtls._backend.reducers import sum_variadic
from jaxtls._linalg.batched import index_axis, sum_terms

# A longer sequence of additions would lose precision.
_MAX_SEQUENTIAL_TERMS = 1 << 14
_CUMSUM_BLOCK_SIZE = 16


def combine_columns(matrix: Array, columns: Array) -> Array:
    """Multiply each data row of `columns (k, batch, n)` by `matrix (j, k, batch)`.

    The result has shape `(j, batch, n)`, and is computed by the kernel that consumes it.
    """
    matrix = materialize(matrix)
    return sum_terms(
        len(columns), lambda k: index_axis(matrix, k, 1)[..., None] * index_axis(columns, k)[None]
    )


def transform_rows(matrix: Array, columns: Array) -> Array:
    """Return `combine_columns(matrix, columns)`, materialized for repeated reads."""
    return materialize(combine_columns(matrix, columns))


def sum_row_scores(matrix: Array, columns: Array, score: Callable[[Array], Array]) -> Array:
    """Return the sums `(j, batch)` of `score` of each entry of `combine_columns`, for large `j`."""
    return sum_rows(score(combine_columns(matrix, materialize(columns))))


def transform_columns(matrix: Array, columns: Sequence[Array]) -> tuple[Array, ...]:
    """Return `transform_rows` for a few separate `columns (batch, n)`, from one kernel."""
    terms = ([matrix[i, j][:, None] * a for j, a in enumerate(columns)] for i in range(len(matrix)))
    return materialize_together(*(functools.reduce(jnp.add, row) for row in terms))


def _sum_separately(*terms: Array) -> list[Array]:
    """Sum each of `terms` over the last axis, with one reduction per array."""
    return [a.sum(axis=-1) for a in terms]


@jax.custom_jvp
@jax.jit
def sum_rows_together(*terms: Array) -> list[Array]:
    """Sum each of `terms`, real arrays of the same shape, over the last axis in one pass."""
    if terms[0].shape[-1] > _MAX_SEQUENTIAL_TERMS:
        return _sum_separately(*terms)
    return select_by_platform(*terms, cpu=sum_variadic, accelerator=_sum_separately)


sum_rows_together.defjvp(
    lambda terms, tangents: (sum_rows_together(*terms), _sum_separately(*tangents))
)


def sum_rows(terms: Array) -> Array:
    """Sum the real array `terms` over the last axis."""
    return sum_rows_together(terms)[0]


def cumsum_rows(terms: Array) -> Array:
    """Return the cumulative sum of `terms` over the last axis.

    Within each block it is a matrix product, which XLA runs much faster than `cumsum`.
    """
    *batch_shape, n = terms.shape
    blocks = jnp.pad(terms, [*[(0, 0)] * len(batch_shape), (0, -n % _CUMSUM_BLOCK_SIZE)]).reshape(
        *batch_shape, -1, _CUMSUM_BLOCK_SIZE
    )
    block_cumsums = jnp.matmul(
        blocks, np.tri(_CUMSUM_BLOCK_SIZE, dtype=terms.dtype).T, precision="highest"
    )
    block_offsets = jnp.cumsum(block_cumsums[..., -1], axis=-1) - block_cumsums[..., -1]
    return (block_cumsums + block_offsets[..., None]).reshape(*batch_shape, -1)[..., :n]
