"""Minimum-norm least squares for a single fit whose regressors may be collinear."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.loops import iterate, iterate_while
from jaxtls._core.integers import ceil_divide
from jaxtls._linalg.batched import multi_dot
from jaxtls._linalg.eigenbasis import invert_matrix_block
from jaxtls._linalg.implicit import make_perturbation
from jaxtls._linalg.svd import Decomposition
from jaxtls._solvers.problem import Problem, get_rank_tolerance

# The pivots that are eliminated between two updates of the whole projector.
_BLOCK_SIZE = 64

# The number of pivots left, the projector, and the blocks of vectors.
type _BlockState = tuple[Array, Array, Array]


class LeastSquaresSolution(NamedTuple):
    """A least squares solution whose coefficients have covariance `sigma² left right'`."""

    coef: Array  # (p, d)
    residual_scatter: Array  # (d, d)
    left: Array  # (p, p)
    right: Array  # (p, p)
    rank: Array


def _compute_sparse_null_basis(null_vectors: Array, nullity: Array, threshold: Array) -> Array:
    """Return a basis of the span of `null_vectors (p, p)` in the first `nullity` columns.

    An SVD mixes separate linear dependencies, and leaves rounding error on regressors that are in
    none. Conversion to the caller's units would amplify both. Pivoted Cholesky of the projector
    separates the dependencies, and entries up to `threshold` are set to zero.
    """
    p = len(null_vectors)
    block_count, block_size = ceil_divide(p, _BLOCK_SIZE), min(p, _BLOCK_SIZE)

    def eliminate_pivots(projector: Array, count: Array) -> Array:
        """Return the next `count` vectors, up to a block, as the rows of `(block_size, p)`."""

        def eliminate_pivot(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            diagonal, vectors = state
            pivot = jnp.argmax(diagonal)
            row = projector[pivot] - multi_dot(vectors[:, pivot], vectors)
            vector = row / jnp.sqrt(row[pivot])
            vector = jnp.where((k < count) & (jnp.abs(vector) > threshold), vector, 0)
            return diagonal - vector * vector, vectors.at[k].set(vector)

        initial_state = jnp.diagonal(projector), jnp.zeros_like(projector[:block_size])
        return iterate(block_size, eliminate_pivot, initial_state)[1]

    def eliminate_block(index: Array, state: _BlockState) -> _BlockState:
        count, projector, blocks = state
        vectors = eliminate_pivots(projector, count)
        projector -= multi_dot(vectors.T, vectors)
        return count - block_size, projector, blocks.at[index].set(vectors)

    projector = multi_dot(null_vectors, null_vectors.T)
    if block_count == 1:
        return eliminate_pivots(projector, nullity).T
    state = nullity, projector, jnp.zeros_like(projector, shape=(block_count, block_size, p))
    blocks = iterate_while(lambda state: state[0] > 0, eliminate_block, state, block_count)[2]
    return blocks.reshape(-1, p)[:p].T


def solve_minimum_norm(
    problem: Problem, decomposition: Decomposition, scatter_perturbation: Array | None
) -> LeastSquaresSolution:
    """Return the least squares solution of minimum norm in the caller's units.

    The rank is determined on the scaled columns. `decomposition` is the SVD of the first `p` rows
    of `problem.factor`. `scatter_perturbation (m, m)` carries the scatter's tangents, if any.
    """
    s, V, y_projection = decomposition
    p, dS = len(s), scatter_perturbation
    tolerance = get_rank_tolerance(problem.factor)
    indices = jnp.arange(p, dtype=problem.max_rank.dtype)
    is_nonzero = (s > tolerance) & (indices < problem.max_rank)
    rank = is_nonzero.sum(dtype=indices.dtype)
    residual_factor = jnp.concatenate(
        [jnp.where(is_nonzero[:, None], 0, y_projection), problem.factor[p:, p:]]
    )
    residual_scatter = multi_dot(residual_factor.T, residual_factor)

    threshold = jnp.minimum(tolerance / jnp.where(is_nonzero, s, 1).min(), tolerance**0.5)
    null_basis = _compute_sparse_null_basis(jnp.where(is_nonzero[None], 0, V), p - rank, threshold)
    x_scale = (problem.scale[:p] / problem.scale[:p].max())[:, None]
    is_null_column = indices < p - rank
    Q, R = jnp.linalg.qr(null_basis / x_scale)

    def project_out_null_space(vectors: Array, Q: Array) -> Array:
        """Remove from `vectors` the null space, which `Q` spans in the caller's units."""
        vectors = vectors / x_scale
        null_gram_inverse = invert_matrix_block(multi_dot(Q.T, Q), is_null_column)
        return x_scale * (vectors - multi_dot(Q, null_gram_inverse, Q.T, vectors))

    # Without tangents, the columns of `Q` are orthonormal.
    V = V - x_scale * multi_dot(jnp.where(is_null_column[None], Q, 0), multi_dot(Q.T, V / x_scale))
    gram = jnp.diag(s * s)
    cross_products = s[:, None] * y_projection
    if dS is not None:
        gram += multi_dot(V.T, dS[:p, :p], V)
        cross_products += multi_dot(V.T, dS[:p, p:])
    gram_inverse = invert_matrix_block(gram, is_nonzero)
    if dS is not None:
        residual_scatter += dS[p:, p:] - make_perturbation(
            multi_dot(cross_products.T, gram_inverse, cross_products)
        )
        null_perturbation = -multi_dot(V, gram_inverse, V.T, dS[:p, :p], null_basis) / x_scale
        R += jnp.diag(~is_null_column).astype(R.dtype)
        R_inverse = lax.linalg.triangular_solve(R, jnp.eye(p, dtype=R.dtype))
        Q += multi_dot(null_perturbation, R_inverse)
        V = project_out_null_space(V, Q)
    left = V * jnp.diagonal(gram_inverse)[None] if dS is None else multi_dot(V, gram_inverse)
    return LeastSquaresSolution(multi_dot(left, cross_products), residual_scatter, left, V, rank)
