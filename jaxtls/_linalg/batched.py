"""Products, reductions and indexing of small matrices of shape `(rows, columns, batch)`.

With the batch axis last, each scalar step is one vector operation over all the fits of a tile.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.loops import iterate
from jaxtls._backend.matmul import (
    MAX_ACCELERATOR_UNROLLED_SIZE,
    MAX_FOLDED_TERMS,
    MAX_UNROLLED_TERMS,
    matmul,
)
from jaxtls._backend.platform import select_by_platform


def transpose(a: Array) -> Array:
    """Swap the two matrix axes of `a (i, j, batch)`."""
    return jnp.swapaxes(a, 0, 1)


def move_batch_first[T](tree: T) -> T:
    """Move the trailing batch axis of each leaf of `tree` to the front."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)


def move_batch_last[T](tree: T) -> T:
    """Move the leading batch axis of each leaf of `tree` to the end."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def transpose_matmul(a: Array, b: Array) -> Array:
    """Return `a' b` for `a (k, i, batch)` and `b (k, j, batch)`."""
    return matmul(transpose(a), b)


def matmul_transpose(a: Array, b: Array) -> Array:
    """Return `a b'` for `a (i, k, batch)` and `b (j, k, batch)`."""
    return matmul(a, transpose(b))


def matvec(matrix: Array, vector: Array) -> Array:
    """Return the product of `matrix (i, k, batch)` and `vector (k, batch)`."""
    return matmul(matrix, vector[:, None])[:, 0]


def sum_terms(term_count: int, compute_term: Callable[[Any], Array]) -> Array:
    """Sum `compute_term(j)` over `range(term_count)` without stacking the terms in one array."""
    if term_count > MAX_UNROLLED_TERMS:
        return iterate(
            term_count - 1,
            lambda j, partial_sum: partial_sum + compute_term(j + 1),
            compute_term(0),
        )
    return functools.reduce(lax.add, map(compute_term, range(term_count)))


def _reduce_axis(
    binary_op: Callable[..., Array], reduction: Callable[..., Array], a: Array, axis: int = 0
) -> Array:
    """Reduce an `axis` of `a` with an unrolled `binary_op`, or with `reduction` if it is long."""

    def unroll(a: Array) -> Array:
        return functools.reduce(binary_op, [index_axis(a, k, axis) for k in range(a.shape[axis])])

    if a.shape[axis] <= MAX_ACCELERATOR_UNROLLED_SIZE:
        return unroll(a)
    reduce = functools.partial(reduction, axis=axis)
    if a.shape[axis] > MAX_FOLDED_TERMS:
        return reduce(a)
    return select_by_platform(a, cpu=unroll, accelerator=reduce)


@jax.custom_jvp
@jax.jit
def dot_rows(a: Array, b: Array) -> Array:
    """Return the materialized dot products `(k, batch)` of corresponding rows of `a` and `b`.

    The operands must broadcast to `(k, n, batch)`.
    """
    return materialize(_reduce_axis(lax.add, jnp.sum, a * b, axis=1))


dot_rows.defjvps(lambda da, _, a, b: (da * b).sum(axis=1), lambda db, _, a, b: (a * db).sum(axis=1))


@jax.custom_jvp
@jax.jit
def sum_axis0(a: Array) -> Array:
    """Return the sum of `a` over axis 0."""
    return _reduce_axis(lax.add, functools.partial(jnp.sum, dtype=a.dtype), a)


sum_axis0.defjvps(lambda da, _, a: da.sum(axis=0))


@jax.jit
def max_axis0(a: Array) -> Array:
    """Return the maximum of `a` over axis 0."""
    return _reduce_axis(lax.max, jnp.max, a)


@jax.jit
def all_axis0(a: Array) -> Array:
    """Return the logical AND of `a` over axis 0."""
    return _reduce_axis(lax.bitwise_and, jnp.all, a)


def get_diagonal(a: Array) -> Array:
    """Return the diagonal `(m, batch)` of `a (m, m, batch)`."""
    m = len(a)
    return lax.slice_in_dim(a.reshape(m * m, -1), 0, m * m, stride=m + 1)


def make_matrix_indices(m: int) -> tuple[Array, Array]:
    """Return the row indices and the column indices of a matrix, each of shape `(m, m, 1)`."""
    row_indices, column_indices = (
        lax.broadcasted_iota(np.int32, (m, m, 1), axis) for axis in (0, 1)
    )
    return row_indices, column_indices


def make_vector_indices(m: int) -> Array:
    """Return the indices `0, ..., m - 1` with shape `(m, 1)`."""
    return lax.broadcasted_iota(np.int32, (m, 1), 0)


def index_axis(a: Array, index: Array | int, axis: int = 0) -> Array:
    """Return the slice of `a` at `index` along `axis`. `index` may be a traced loop counter."""
    if isinstance(index, int):
        return lax.index_in_dim(a, index, axis, keepdims=False)
    return lax.dynamic_index_in_dim(a, index, axis, keepdims=False, allow_negative_indices=False)


@jax.jit
def compute_ranks(keys: Array) -> Array:
    """Return the stable ascending rank of each entry of `keys (k, batch)` along axis 0.

    Pairwise comparison is much faster than XLA's sort.
    """
    keys, indices = materialize(keys), make_vector_indices(len(keys))

    def count_predecessor(j: Any) -> Array:
        return jnp.where(
            j < indices, index_axis(keys, j) <= keys, index_axis(keys, j) < keys
        ).astype(np.int32)

    return materialize(sum_terms(len(keys), count_predecessor))


def permute_axis0(destinations: Array, *arrays: Array) -> list[Array]:
    """Move entry `j` along axis 0 of each array `(k, ..., batch)` to index `destinations[j]`."""
    indices = make_vector_indices(len(destinations))
    sources = materialize(
        sum_terms(
            len(destinations),
            lambda j: (index_axis(destinations, j) == indices).astype(np.int32) * j,
        )
    )
    return [
        materialize(jnp.take_along_axis(a, sources[:, *[None] * (a.ndim - 2)], 0, mode="clip"))
        for a in arrays
    ]


def find_first_max(scores: Array) -> tuple[Array, Array]:
    """Return the first index of the maximum of `scores (k, batch)`, and that maximum."""
    k, scores = len(scores), materialize(scores)
    maximum = max_axis0(scores)
    index = k - max_axis0(jnp.where(scores == maximum, k - make_vector_indices(k), 1))
    return materialize_together(index, maximum)


def take_per_fit(matrix: Array, index: Array, axis: int) -> Array:
    """Return each fit's row or column of `matrix` at `index (batch,)`, with `axis` of length 1."""
    return materialize(
        jnp.take_along_axis(matrix, materialize(index)[None, None], axis, mode="clip")
    )


def make_one_hot(index: Array, length: int) -> tuple[Array, Array]:
    """Return the mask `(length, batch)` of `index (batch,)`, and where `index` is not negative."""
    index = materialize(index)
    return make_vector_indices(length) == index, index >= 0


def compute_max_norms(matrix: Array) -> Array:
    """Return the largest magnitude in each column of `matrix (i, j, batch)`, materialized."""
    return materialize(max_axis0(jnp.abs(matrix)))


def scale_rows(factors: Array, matrix: Array) -> Array:
    """Return `diag(factors) @ matrix`, materialized, for `factors (i, batch)`."""
    return materialize(multiply_outer(factors, matrix))


def multiply_outer(column: Array, row: Array) -> Array:
    """Return the outer product of `column (i, batch)` and a materialized `row (1, j, batch)`."""
    return materialize(column)[:, None] * row


def make_identity(m: int, like: Array) -> Array:
    """Return an identity `(m, m, batch)` with the batch length and dtype of `like`."""
    row_indices, column_indices = make_matrix_indices(m)
    return jnp.broadcast_to(
        (row_indices == column_indices).astype(like.dtype), (m, m, like.shape[-1])
    )


def compute_reciprocal(a: Array) -> Array:
    """Return `1 / a`, materialized so that a broadcast does not repeat the division."""
    return materialize(1 / a)


def safe_reciprocal(a: Array) -> Array:
    """Return `1 / a`, materialized, where `a > 0`, and 0 with a zero derivative elsewhere."""
    return materialize(jnp.where(a > 0, 1 / jnp.where(a > 0, a, 1), 0))


def safe_sqrt(a: Array) -> Array:
    """Return `sqrt(a)` where `a > 0`, and 0 with a zero derivative elsewhere."""
    return jnp.where(a > 0, jnp.sqrt(jnp.where(a > 0, a, 1)), 0)


def get_epsilon(like: Array) -> float:
    """Return the machine epsilon of the dtype of `like`."""
    return float(jnp.finfo(like.dtype).eps)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return `a + b` and its exact rounding error (TwoSum). Only the sum has derivatives."""
    rounded = a + b
    b_virtual = rounded - a
    return rounded, lax.stop_gradient((a - (rounded - b_virtual)) + (b - b_virtual))


def multi_dot(*matrices: Array) -> Array:
    """Return the product of `matrices`, computed at the highest precision on every device."""
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)
