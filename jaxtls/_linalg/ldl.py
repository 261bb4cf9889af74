"""LDL factorization, back substitution and symmetric inversion of `(m, m, batch)` matrices.

Each algorithm is a loop of rank-one updates, so its compile time does not grow with `m`. An
iteration applies the update that the previous one prepared: passing it through the loop state makes
XLA compute each division once. Large matrices use `lax.linalg` instead.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._backend.loops import apply_fallback, iterate, select_tree
from jaxtls._backend.matmul import MAX_ACCELERATOR_UNROLLED_SIZE, matmul
from jaxtls._backend.platform import select_by_platform
from jaxtls._backend.structure import assume_symmetric
from jaxtls._core.integers import ceil_divide
from jaxtls._linalg.batched import (
    get_diagonal,
    index_axis,
    make_identity,
    make_matrix_indices,
    make_vector_indices,
    matmul_transpose,
    move_batch_first,
    move_batch_last,
    multi_dot,
    safe_reciprocal,
    sum_axis0,
)

_UpdateState = tuple[Array, Array, Array]

# Rank-one updates of a matrix of more than two such blocks are limited by memory bandwidth.
_BLOCK_SIZE = 32


def _select_algorithm[T](
    by_updates: Callable[..., T], by_library: Callable[..., T], matrix: Array, *arguments: Array
) -> T:
    """Call the faster algorithm. The loop needs a long batch axis, and a launch for each step."""
    if len(matrix) <= MAX_ACCELERATOR_UNROLLED_SIZE:
        return by_updates(matrix, *arguments)
    if len(matrix) > min(max(matrix.shape[-1], 24), 40):
        return by_library(matrix, *arguments)
    return select_by_platform(matrix, *arguments, cpu=by_updates, accelerator=by_library)


def _factor_cholesky(matrix: Array) -> Array:
    """Return the upper Cholesky factor from the upper triangle of `matrix`, or NaN on failure."""
    return move_batch_last(
        lax.linalg.cholesky(move_batch_first(matrix).mT, symmetrize_input=False).mT
    )


@functools.partial(jax.jit, static_argnames="has_fallback")
def factor_ldl(matrix: Array, thresholds: Array, has_fallback: bool = True) -> tuple[Array, Array]:
    """Return the unit upper triangular `U` and pivots `d (m, batch)` of `matrix = U' diag(d) U`.

    A pivot at or below its entry of `thresholds (m, batch)` becomes 0, and its row of `U` becomes
    that of the identity. Without `has_fallback`, such a pivot may instead make all pivots 0 and `U`
    the identity, and the program has no conditional.
    """
    by_library = functools.partial(_factor_ldl_by_library, has_fallback=has_fallback)
    return _select_algorithm(_factor_ldl_by_updates, by_library, matrix, thresholds)


def _factor_ldl_by_library(
    matrix: Array, thresholds: Array, has_fallback: bool
) -> tuple[Array, Array]:
    # In a near-exact fit the last pivot is rounding error and could make Cholesky fail, so the
    # last diagonal entry is increased and that pivot is computed separately.
    factor = materialize(_factor_cholesky(matrix.at[-1, -1].add(matrix[-1, -1] + 1)))
    diagonal = get_diagonal(factor)
    last_pivot = matrix[-1, -1] - sum_axis0(factor[:-1, -1] ** 2)
    pivots = jnp.concatenate(
        [diagonal[:-1] ** 2, jnp.where(last_pivot > thresholds[-1], last_pivot, 0)[None]]
    )
    needs_fallback = ~(pivots > thresholds)[:-1].all(axis=0)
    result = materialize(factor / diagonal[:, None]), pivots
    if not has_fallback:
        failure = make_identity(len(matrix), matrix), jnp.zeros_like(pivots)
        return select_tree(needs_fallback, failure, result)
    fallback = _factor_ldl_by_blocks if len(matrix) > 2 * _BLOCK_SIZE else _factor_ldl_by_updates
    return apply_fallback(result, needs_fallback, fallback, matrix, thresholds)


def _factor_ldl_by_blocks(matrix: Array, thresholds: Array) -> tuple[Array, Array]:
    """Compute `factor_ldl(matrix, thresholds)` by matrix products, for blocks of rows in turn."""
    m, block_count = len(matrix), ceil_divide(len(matrix), _BLOCK_SIZE)
    padding = 0, block_count * _BLOCK_SIZE - m
    matrix = jnp.pad(move_batch_first(matrix), ((0, 0), padding, padding))
    thresholds = jnp.pad(thresholds, (padding, (0, 0)))

    def factor_block(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (unit_upper, pivots), start = state, index * _BLOCK_SIZE

        def slice_block(array: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(array, start, _BLOCK_SIZE, axis)

        multipliers = slice_block(unit_upper, 2) * pivots.T[..., None]
        rows = slice_block(matrix, 1) - multi_dot(multipliers.mT, unit_upper)
        block, block_pivots = _factor_ldl_by_updates(
            move_batch_last(slice_block(rows, 2)), slice_block(thresholds, 0)
        )
        block = move_batch_first(block)
        rows = lax.linalg.triangular_solve(
            block, rows, left_side=True, transpose_a=True, unit_diagonal=True
        )
        is_trailing = lax.broadcasted_iota(start.dtype, rows.shape, 2) >= start
        rows = jnp.where(is_trailing, rows * safe_reciprocal(block_pivots).T[..., None], 0)
        rows = lax.dynamic_update_slice_in_dim(rows, block, start, 2)
        return (
            lax.dynamic_update_slice_in_dim(unit_upper, rows, start, 1),
            lax.dynamic_update_slice_in_dim(pivots, block_pivots, start, 0),
        )

    zeros = jnp.zeros_like(matrix), jnp.zeros_like(thresholds)
    unit_upper, pivots = iterate(block_count, factor_block, zeros)
    return move_batch_last(unit_upper[:, :m, :m]), pivots[:m]


def _factor_ldl_by_updates(matrix: Array, thresholds: Array) -> tuple[Array, Array]:
    """Compute `factor_ldl(matrix, thresholds)` by a loop of rank-one updates."""
    m = len(matrix)

    def invert_pivot(pivot: Array, threshold: Array) -> Array:
        return jnp.where(pivot > threshold, 1 / pivot, 0)

    def eliminate_column(j: Array, state: _UpdateState) -> _UpdateState:
        matrix, multipliers, row = state
        matrix = matrix - multipliers[:, None] * row[None]
        row = index_axis(matrix, j)
        pivot = index_axis(row, j)
        return (
            matrix,
            jnp.where(
                make_vector_indices(m) > j, row * invert_pivot(pivot, index_axis(thresholds, j)), 0
            ),
            row,
        )

    zeros = jnp.zeros_like(thresholds)
    matrix = iterate(m, eliminate_column, (matrix, zeros, zeros))[0]
    pivots = get_diagonal(matrix)
    row_indices, column_indices = make_matrix_indices(m)
    unit_upper = jnp.where(
        column_indices > row_indices,
        matrix * materialize(invert_pivot(pivots, thresholds))[:, None],
        make_identity(m, thresholds),
    )
    return materialize(unit_upper), jnp.where(pivots > thresholds, pivots, 0)


@jax.jit
def back_substitute(upper: Array, rhs: Array) -> Array:
    """Solve `upper @ x = rhs` for a triangular `upper (m, m, batch)` and `rhs (m, k, batch)`."""
    return _select_algorithm(_substitute_by_updates, _substitute_by_library, upper, rhs)


def _substitute_by_library(upper: Array, rhs: Array) -> Array:
    def solve_left(upper: Array, rhs: Array) -> Array:
        return lax.linalg.triangular_solve(upper, rhs, left_side=True)

    def solve_transposed(upper: Array, rhs: Array) -> Array:
        # cuBLAS is column-major, so the transposed system needs no copies.
        return lax.linalg.triangular_solve(upper.mT, rhs.mT, lower=True).mT

    operands = move_batch_first((upper, rhs))
    solution = select_by_platform(*operands, cpu=solve_left, accelerator=solve_transposed)
    return move_batch_last(solution)


def _substitute_by_updates(upper: Array, rhs: Array) -> Array:
    m = len(upper)

    def substitute_row(iteration: Array, state: _UpdateState) -> _UpdateState:
        rhs, column, row = state
        rhs = rhs - column[:, None] * row[None]
        j = m - 1 - iteration
        column = index_axis(upper, j, axis=1)
        return (
            rhs,
            jnp.where(make_vector_indices(m) < j, column, 0),
            index_axis(rhs, j) * (1 / index_axis(column, j)),
        )

    state = (rhs, jnp.zeros_like(upper[0]), jnp.zeros_like(rhs[0]))
    return materialize(
        iterate(m, substitute_row, state)[0] * materialize(1 / get_diagonal(upper))[:, None]
    )


@jax.custom_jvp
@jax.jit
def invert_normalized(matrix: Array) -> Array:
    """Return the inverse of a symmetric `matrix` whose diagonal entries are at most about 1.

    The result contains NaN unless `matrix` is positive definite.
    """
    if len(matrix) == 1:
        return jnp.where(matrix > 0, 1 / matrix, jnp.nan)
    return _select_algorithm(_invert_by_updates, _invert_by_library, matrix)


def _invert_by_library(matrix: Array) -> Array:
    identity = make_identity(len(matrix), matrix)
    inverse_factor = _substitute_by_library(_factor_cholesky(matrix), identity)
    return matmul_transpose(inverse_factor, inverse_factor)


def _invert_by_updates(matrix: Array) -> Array:
    m = len(matrix)

    def prepare_update(matrix: Array, j: Array) -> _UpdateState:
        # Subtracting 1 from the pivot lets one rank-one update also rewrite its row and column.
        # The diagonal entry is then too large by 2, but no later iteration reads it.
        row = index_axis(matrix, j)
        pivot = index_axis(row, j)
        row = row - (make_vector_indices(m) == j).astype(row.dtype)
        return matrix, row * jnp.where(pivot > 0, 1 / pivot, jnp.nan), row

    def apply_update(state: _UpdateState) -> Array:
        return assume_symmetric(state[0] - state[1][:, None] * state[2][None])

    zeros = jnp.zeros_like(matrix[0])
    state = iterate(
        m, lambda j, state: prepare_update(apply_update(state), j), (matrix, zeros, zeros)
    )
    return materialize(2 * make_identity(m, matrix) - apply_update(state))


@invert_normalized.defjvp
def _invert_normalized_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = invert_normalized(*primals)
    return inverse, -matmul(inverse, matmul(tangents[0], inverse))


def invert_symmetric(matrix: Array) -> Array:
    """Return `invert_normalized(matrix)`, with scaling that allows a diagonal of any magnitude."""
    if len(matrix) == 1:
        return invert_normalized(matrix)
    scale = materialize(jnp.sqrt(1 / lax.stop_gradient(get_diagonal(matrix))))
    scale = scale[:, None] * scale[None]
    return invert_normalized(matrix * scale) * scale
