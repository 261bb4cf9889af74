"""Batched QR kernels: modified Gram-Schmidt, and Householder updates of a triangular factor.

Each is a loop over the columns, so its compile time does not grow with the column count.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.loops import iterate
from jaxtls._core.integers import ceil_divide
from jaxtls._linalg.batched import (
    dot_rows,
    index_axis,
    make_identity,
    make_vector_indices,
    max_axis0,
    move_batch_first,
    move_batch_last,
    multi_dot,
    safe_reciprocal,
    sum_axis0,
    transpose,
    transpose_matmul,
)

# Separate reflections of more than four such blocks of columns are limited by memory bandwidth.
_BLOCK_SIZE = 32


@jax.jit
def orthogonalize_columns(matrix: Array) -> tuple[Array, Array, Array]:
    """Return `Q = matrix @ K` with orthogonal columns, the unit upper `K`, and `diag(Q'Q)`.

    The method is modified Gram-Schmidt, which is backward stable. A zero column of
    `matrix (n, m, batch)` leaves the other columns unchanged.
    """
    n, m, _ = matrix.shape

    def project_out_column(j: Array, columns: Array) -> Array:
        column = materialize(index_axis(columns, j))[None]
        dot_products = dot_rows(columns[:, :n], column[:, :n])
        coefficients = materialize(
            jnp.where(
                make_vector_indices(m) > j,
                dot_products * safe_reciprocal(index_axis(dot_products, j)),
                0,
            )
        )
        return columns - coefficients[:, None] * column

    augmented = materialize(jnp.concatenate([transpose(matrix), make_identity(m, matrix)], axis=1))
    columns = iterate(m - 1, project_out_column, augmented)
    Q, K = columns[:, :n], columns[:, n:]
    return materialize(transpose(Q)), materialize(transpose(K)), dot_rows(Q, Q)


def _approximate_reciprocal(a: Array) -> Array:
    """Return a power of two near `1 / a`, from the exponent bits only. It is finite for 0."""
    info, integer_type = jnp.finfo(a.dtype), np.dtype(f"i{a.dtype.itemsize}").type
    exponent_mask = (1 << info.nexp) - 1
    exponent = lax.bitcast_convert_type(a, integer_type) & integer_type(exponent_mask << info.nmant)
    return lax.bitcast_convert_type(
        integer_type((exponent_mask - 1) << info.nmant) - exponent, a.dtype
    )


def _reflect_rows(
    factor_row: Array, rows: Array, sines: Array, cosine: Array, beta: Array, projection: Array
) -> Array:
    """Return `rows (k, m, batch)` after the Householder reflection that updates `factor_row`.

    `beta` is `1 / (1 + cosine)` and `projection` is `sines' rows`. A row that dominates the others
    is excluded from its own projection to avoid cancellation.
    """
    if len(rows) == 1:
        return cosine * rows - sines[:, None] * factor_row[None]
    is_dominant = sines * sines > 0.5
    minor_sines = materialize(jnp.where(is_dominant, 0, sines))
    row_scale = (cosine + cosine * cosine + sum_axis0(minor_sines * minor_sines)) * beta
    full_update, minor_update = materialize_together(
        factor_row + beta * projection,
        factor_row + beta * transpose_matmul(minor_sines[:, None], rows)[0],
    )
    row_scale = materialize(jnp.where(is_dominant, row_scale, 1))
    return row_scale[:, None] * rows - sines[:, None] * jnp.where(
        is_dominant[:, None], minor_update, full_update
    )


class _Reflection(NamedTuple):
    """The Householder reflection that eliminates one column of the added rows."""

    sines: Array  # (k, batch)
    beta: Array  # (batch,) 1 / (1 + cosine)
    versine: Array  # (batch,) 1 - cosine


def _eliminate_column(
    factor: Array, j: Array, state: tuple[Array, Array]
) -> tuple[tuple[Array, Array], _Reflection]:
    """Return `state`, the increment and the remaining rows, with column `j` eliminated."""
    m = len(factor)
    update, rows = state
    factor_row, column = index_axis(factor, j), materialize(index_axis(rows, j, axis=1))
    scale = _approximate_reciprocal(
        jnp.maximum(index_axis(factor_row, j), max_axis0(jnp.abs(column)))
    )
    pivot, sum_squares = index_axis(factor_row, j) * scale, sum_axis0((column * scale) ** 2)
    # One division gives `inverse_norm` and `beta`, and avoids XLA's unvectorized `rsqrt`.
    norm = jnp.sqrt(jnp.where(sum_squares > 0, pivot * pivot + sum_squares, 1))
    reciprocal = 1 / (norm * (norm + pivot))
    inverse_norm, beta = reciprocal * (norm + pivot), reciprocal * norm * norm
    cosine = jnp.where(sum_squares > 0, pivot * inverse_norm, 1)
    # `versine` is `1 - cosine`, computed without cancellation.
    scale, cosine, beta, versine = materialize_together(
        scale * inverse_norm, cosine, beta, sum_squares * reciprocal
    )
    sines = materialize(column * scale)
    projection = materialize(transpose_matmul(sines[:, None], rows)[0])
    row_update = jnp.where(make_vector_indices(m) >= j, projection - versine * factor_row, 0)
    rows = jnp.where(
        make_vector_indices(m) > j,
        _reflect_rows(factor_row, rows, sines, cosine, beta, projection),
        0,
    )
    update = lax.dynamic_update_index_in_dim(update, row_update, j, 0, allow_negative_indices=False)
    return (update, rows), _Reflection(sines, beta, versine)


def _update_by_blocks(factor: Array, rows: Array) -> Array:
    """Return `compute_factor_update`, applying each block of reflections by matrix products."""
    m, block_count = len(factor), ceil_divide(len(factor), _BLOCK_SIZE)
    padding = 0, block_count * _BLOCK_SIZE - m
    factor = jnp.pad(move_batch_first(factor), ((0, 0), padding, padding))
    rows = jnp.pad(move_batch_first(rows), ((0, 0), (0, 0), padding))

    def eliminate_block(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (update, rows), start = state, index * _BLOCK_SIZE
        factor_rows = lax.dynamic_slice_in_dim(factor, start, _BLOCK_SIZE, 1)
        block, panel = (
            move_batch_last(lax.dynamic_slice_in_dim(a, start, _BLOCK_SIZE, 2))
            for a in (factor_rows, rows)
        )
        (block_update, _), reflections = lax.scan(
            lambda state, j: _eliminate_column(block, j, state),
            (jnp.zeros_like(block), panel),
            lax.iota(np.int32, _BLOCK_SIZE),
        )
        sines, beta, versine = move_batch_first(reflections)
        # Reflection j subtracts `sines[j]' (factor_rows[j] + beta[j] projections[j])` from `rows`,
        # which changes the projections of the later ones.
        overlaps = jnp.tril(multi_dot(sines, sines.mT), -1)
        projections = lax.linalg.triangular_solve(
            overlaps * beta[:, None],
            multi_dot(sines, rows) - multi_dot(overlaps, factor_rows),
            left_side=True,
            lower=True,
            unit_diagonal=True,
        )
        rows -= multi_dot(sines.mT, factor_rows + beta[..., None] * projections)
        is_trailing = lax.broadcasted_iota(start.dtype, factor_rows.shape, 2) >= start
        row_update = jnp.where(is_trailing, projections - versine[..., None] * factor_rows, 0)
        row_update = lax.dynamic_update_slice_in_dim(
            row_update, move_batch_first(block_update), start, 2
        )
        return lax.dynamic_update_slice_in_dim(update, row_update, start, 1), rows

    update, _ = iterate(block_count, eliminate_block, (jnp.zeros_like(factor), rows))
    return move_batch_last(update[:, :m, :m])


@jax.jit
def compute_factor_update(factor: Array, rows: Array) -> Array:
    """Return the increment to `R = factor (m, m, batch)` that adds `rows' rows` to `R'R`.

    `rows` has shape `(k, m, batch)`. The increment has full relative precision however small it
    is, so it suits compensated summation. Values are scaled before they are squared, and the
    diagonal of `R` stays non-negative.
    """
    m = len(factor)
    if m > 4 * _BLOCK_SIZE and len(rows) > _BLOCK_SIZE:
        return _update_by_blocks(factor, rows)
    return iterate(
        m, lambda j, state: _eliminate_column(factor, j, state)[0], (jnp.zeros_like(factor), rows)
    )[0]
