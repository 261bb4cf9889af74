"""Ordinary and generalized SVDs, by batched Jacobi rotations or by `jnp.linalg` per matrix."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import apply_fallback
from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_triangular
from jaxtls._linalg.batched import (
    compute_ranks,
    dot_rows,
    move_batch_first,
    move_batch_last,
    permute_axis0,
    safe_reciprocal,
    transpose,
)
from jaxtls._linalg.jacobi import get_zero_threshold, orthogonalize_rows
from jaxtls._linalg.qr import orthogonalize_columns


class Decomposition(NamedTuple):
    """The SVD `A = U diag(values) vectors'`, with `values` in descending order."""

    values: Array  # (k, batch)
    vectors: Array  # (k, k, batch) right singular vectors, as columns
    rotated_columns: Array  # (k, j, batch) U' times the columns appended to A


def _compute_library_svd(rows: Array) -> Decomposition:
    """Decompose the first `k` columns of `rows (k, k + j, batch)` with `jnp.linalg.svd`."""
    k = len(rows)
    U, values, Vt = move_batch_last(jnp.linalg.svd(move_batch_first(rows[:, :k])))
    rotated_columns = jnp.einsum("ikl,ijl->kjl", U, rows[:, k:], precision="highest")
    return Decomposition(values, transpose(Vt), rotated_columns)


def _complete_basis(vectors: Array) -> Array:
    """Replace the trailing zero columns of `vectors` so that it is an orthonormal basis."""
    Q = move_batch_last(jnp.linalg.qr(move_batch_first(vectors))[0])
    return jnp.where((vectors != 0).any(axis=0, keepdims=True), vectors, Q)


def compute_svd(
    rows: Array, config: KernelConfig, complete: bool, is_fallback: bool = False
) -> Decomposition:
    """Return the SVD of the first `k` columns of `rows (k, k + j, batch)`.

    The largest entry of those columns must be about 1. Unless `complete` is true, the vector of a
    negligible singular value may be zero. `is_fallback` marks a rarely executed code path, for
    which compile time matters more than run time.
    """
    k = len(rows)
    if not config.uses_jacobi_svd(k, is_fallback):
        return _compute_library_svd(rows)
    rows = orthogonalize_rows(rows, k, functools.partial(config.compile_dense, column_count=k))
    norms = materialize(jnp.sqrt(dot_rows(rows[:, :k], rows[:, :k])))
    values, rows = permute_axis0(compute_ranks(-norms), norms, rows)
    is_nonzero = values > get_zero_threshold(values)
    vectors = materialize(
        transpose(rows[:, :k]) * safe_reciprocal(jnp.where(is_nonzero, values, 0))[None]
    )
    if complete:
        vectors = apply_fallback(vectors, ~is_nonzero[-1], _complete_basis, vectors)
    return Decomposition(values, vectors, rows[:, k:])


def _whiten_stacked(factor: Array, other: Array) -> tuple[Array, Array]:
    """Factor `[factor; other] = Q T`, and return the rows of `Q` for `factor`, and `inv(T)`."""
    Q, K, squared_norms = orthogonalize_columns(jnp.concatenate([assume_triangular(factor), other]))
    inverse_norms = materialize(jnp.sqrt(squared_norms) / squared_norms)[None]
    top_block = Q[: len(factor)] * inverse_norms
    return jnp.where(jnp.isfinite(top_block), top_block, 0), K * inverse_norms


def compute_generalized_svd(
    factor: Array, other: Array, config: KernelConfig, is_fallback: bool
) -> tuple[Array, Array]:
    """Return the vectors `V (m, m, batch)` and the ascending column norms of `factor V`.

    The columns of `[factor; other] V` are orthonormal, and those of each block are orthogonal.
    Neither `factor` nor `other` is inverted. `is_fallback` is as in `compute_svd`.
    """
    m = len(factor)
    if config.uses_jacobi_svd(m, is_fallback):
        top_block, inverse = config.compile_dense(_whiten_stacked, m)(
            materialize(factor), materialize(other)
        )
        cosines, vectors, _ = compute_svd(top_block, config, complete=True)
        return matmul(inverse, materialize(vectors[:, ::-1])), cosines[::-1]
    Q, T = jnp.linalg.qr(move_batch_first(jnp.concatenate([factor, other])))
    cosines, vectors, _ = _compute_library_svd(move_batch_last(Q[:, :m]))
    vectors = lax.linalg.triangular_solve(T, move_batch_first(vectors[:, ::-1]), left_side=True)
    return move_batch_last(vectors), cosines[::-1]
