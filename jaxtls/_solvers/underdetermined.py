"""Minimum-norm least squares for wide records with fewer rows than regressors.

An SVD of the `n` rows takes `n² p` operations, whereas a summary and its SVD take `p³`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._linalg.batched import get_epsilon, multi_dot, safe_reciprocal
from jaxtls._solvers.minimum_norm import LeastSquaresSolution
from jaxtls._solvers.problem import Problem
from jaxtls._statistics.masks import find_complete_rows, mask_weights
from jaxtls._statistics.sources import RowSource
from jaxtls._statistics.summary import Source
from jaxtls._statistics.views import Rows, Span

# With fewer regressors, the operations that are saved do not repay the compilation.
_MIN_REGRESSOR_COUNT = 64


def get_underdetermined_rows(source: Source) -> Rows | None:
    """Return the rows of `source` if `solve_underdetermined` suits them, and otherwise None."""
    # An accelerator's library would decompose one matrix at a time.
    if not isinstance(source, RowSource) or source.differentiable or source.config.is_accelerator:
        return None
    p = source.rows.X.column_count
    return source.rows if p >= _MIN_REGRESSOR_COUNT and source.rows.row_count < p else None


def solve_underdetermined(
    rows: Rows, fit_intercept: bool
) -> tuple[Problem, LeastSquaresSolution, Array]:
    """Return the problem without its factor, the solution, and where it is certified `(batch,)`.

    A fit is certified if its rows are valid, and far from linearly dependent in the caller's
    units. It then interpolates them, and has no degrees of freedom for standard errors.
    """
    span, p = Span(0, rows.row_count), rows.X.column_count
    z = rows.read_block(span)
    is_used, weights = mask_weights(
        find_complete_rows(z[..., :p], z[..., p:]), rows.read_weights(span), z.dtype
    )
    row_count, weight = is_used.sum(axis=1, dtype=np.int32), weights.sum(axis=1)
    z, mean = jnp.where(is_used[..., None], z, 0), jnp.zeros_like(z[:, :1])
    if fit_intercept:
        # Subtracting one data row first makes a constant column exactly zero.
        shift = jnp.take_along_axis(z, weights.argmax(axis=1)[:, None, None], axis=1)
        offset = multi_dot((weights / weight[:, None])[:, None], z - shift)
        z, mean = z - shift - offset, shift + offset
    z *= jnp.sqrt(weights)[..., None]
    is_valid = jnp.isfinite(z).all(axis=(1, 2)) & jnp.isfinite(weight)
    z = jnp.where(is_valid[:, None, None], z, 0)

    # The regressors share one scale, which preserves the solution of minimum norm.
    sizes = jnp.abs(z).max(axis=1, keepdims=True)
    scale = sizes.at[..., :p].set(sizes[..., :p].max(axis=2, keepdims=True))
    scale = jnp.where(scale > 0, scale, 1)
    z /= scale
    V, s, Ut = jnp.linalg.svd(z[..., :p].mT, full_matrices=False)
    rank = row_count - int(fit_intercept)
    is_kept = jnp.arange(rows.row_count, dtype=np.int32) < rank[:, None]
    is_separated = (~is_kept | (s > get_epsilon(s) ** 0.5 * s[:, :1])).all(axis=1)
    slopes = safe_reciprocal(jnp.where(is_kept, s, 0))[..., None] * multi_dot(Ut, z[..., p:])
    coef = jnp.moveaxis(jnp.where(sizes[..., :p].mT > 0, multi_dot(V, slopes), 0), 0, -1)

    problem = Problem(
        scale=scale[:, 0].T,
        factor=jnp.zeros_like(z, shape=(0, z.shape[2], len(z))),
        squares=(z * z).sum(axis=1).T,
        mean=(mean / scale)[:, 0].T,
        weight=weight,
        effective_count=row_count,
        total_dof=rank,
        max_rank=rank,
    )
    zeros = jnp.zeros_like(coef)
    solution = LeastSquaresSolution(coef, zeros[:1] * zeros[0, :, None], zeros, zeros, rank)
    return problem, solution, is_valid & is_separated & (rank > 0)
