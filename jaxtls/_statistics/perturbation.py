"""The derivatives of a summary with respect to its rows and weights."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import make_output_zeros
from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import (
    compute_reciprocal,
    make_identity,
    matmul_transpose,
    move_batch_first,
    safe_reciprocal,
    transpose,
)
from jaxtls._linalg.implicit import make_perturbation
from jaxtls._linalg.reductions import sum_rows
from jaxtls._statistics.masks import find_complete_entries, find_complete_rows, mask_weights
from jaxtls._statistics.summary import Perturbation, Summary
from jaxtls._statistics.views import Rows, Span

# With more columns, a matrix product is faster than sums of columns.
_MAX_UNROLLED_COLUMNS = 12


class _Primal(NamedTuple):
    """The values at which the summary is differentiated."""

    mean: Array  # (m, batch)
    weight: Array  # (batch,)
    has_bad_value: Array  # (batch,)
    scale: Array  # (m, batch)
    basis: Array  # (m, m, batch)

    def mask_weights(self, is_complete: Array, weights: Array | None) -> tuple[Array, Array]:
        """Apply `mask_weights`, and exclude every row of a fit with a bad value."""
        return mask_weights(is_complete & ~self.has_bad_value[:, None], weights, self.mean.dtype)


def _compute_perturbation(
    fit_intercept: bool, primal: _Primal, X: Array, y: Array, weights: Array | None
) -> Perturbation:
    """Return the perturbation for `X` and `y (batch, n, columns)`, differentiable to any order."""
    is_used, weights = primal.mask_weights(find_complete_rows(X, y), weights)
    z = jnp.concatenate([X, y], axis=2) - primal.mean.T[:, None]
    z = jnp.where(is_used[..., None], z, 0) / primal.scale.T[:, None]
    u = jnp.einsum("bri,ijb->brj", z, primal.basis, precision="highest")
    w, weight = weights[..., None], weights.sum(axis=1)
    squares = (w * z * z).sum(axis=1).T
    scatter = jnp.einsum("bri,brj->ijb", w * u, u, precision="highest")
    squared_weight = ((weights * safe_reciprocal(primal.weight)[:, None]) ** 2).sum(axis=1)
    mean = jnp.zeros_like(primal.scale)
    if fit_intercept:
        per_weight = safe_reciprocal(weight)
        z_sums, u_sums = (w * z).sum(axis=1).T, (w * u).sum(axis=1).T
        mean = z_sums * per_weight
        squares -= z_sums * mean
        scatter -= u_sums[:, None] * (u_sums * per_weight)[None]
    perturbation = Perturbation(None, weight, squared_weight, mean * primal.scale, squares, scatter)
    return jax.tree.map(make_perturbation, perturbation)


def _compute_row_map(
    fit_intercept: bool, primal: _Primal, cotangent: Perturbation
) -> tuple[Array, Array]:
    """Return `A (m, m, batch)` and `b (m, batch)`. A scaled row `z` has cotangent `w (z A + b)`."""
    half = matmul(primal.basis, materialize(cotangent.scatter + transpose(cotangent.scatter)))
    A = (
        matmul_transpose(half, primal.basis)
        + 2 * make_identity(len(half), half) * cotangent.squares
    )
    b = cotangent.mean * safe_reciprocal(primal.weight) * fit_intercept
    return materialize(A * compute_reciprocal(primal.scale)[None]), materialize(b)


def _pull_back_by_columns(
    fit_intercept: bool,
    inputs: tuple[_Primal, Array, Array, Array | None],
    cotangent: Perturbation,
) -> tuple[Array, Array, Array | None]:
    """Return the cotangents of X, y and the weights, with each row in registers."""
    primal, X, y, given_weights = inputs
    A, b = _compute_row_map(fit_intercept, primal, cotangent)
    columns = [part[..., j] for part in (X, y) for j in range(part.shape[2])]
    is_used, weights = primal.mask_weights(find_complete_entries(columns), given_weights)
    m, p, inverse_scale = len(columns), X.shape[2], compute_reciprocal(primal.scale)
    z = [(a - primal.mean[i, :, None]) * inverse_scale[i, :, None] for i, a in enumerate(columns)]

    def combine(matrix: Array, j: int, start: Array | int = 0) -> Any:
        return sum((a * matrix[i, j, :, None] for i, a in enumerate(z)), start)

    unweighted = (combine(A, j, b[j, :, None]) for j in range(m))
    gradients = materialize_together(*(jnp.where(is_used, a * weights, 0) for a in unweighted))
    of_X, of_y = jnp.stack(gradients[:p], axis=2), jnp.stack(gradients[p:], axis=2)
    if given_weights is None:
        return of_X, of_y, None

    # The cotangent of a weight is quadratic in the row, and keeps its precision only in the basis.
    assert cotangent.squared_weight is not None
    u = [combine(primal.basis, j) for j in range(m)]
    per_weight = safe_reciprocal(primal.weight)[:, None]
    of_weights = cotangent.weight[:, None] + (
        2 * cotangent.squared_weight[:, None] * (weights * per_weight) * per_weight
    )
    for i in range(m):
        of_weights += z[i] * (z[i] * cotangent.squares[i, :, None] + (b * primal.scale)[i, :, None])
        of_weights += u[i] * sum(u[j] * cotangent.scatter[i, j, :, None] for j in range(m))
    return of_X, of_y, jnp.where(is_used, of_weights, 0)


def _pull_back_by_matmul(
    fit_intercept: bool,
    inputs: tuple[_Primal, Array, Array, Array | None],
    cotangent: Perturbation,
) -> tuple[Array, Array, Array | None]:
    """Return the same for wide rows. Concatenating X and y would cost more than the product."""
    primal, X, y, given_weights = inputs
    perturb = functools.partial(_compute_perturbation, fit_intercept, primal, X, y)
    (of_weights,) = jax.vjp(perturb, given_weights)[1](cotangent)

    A, b = _compute_row_map(fit_intercept, primal, cotangent)
    p, d, product = X.shape[2], y.shape[2], functools.partial(jnp.matmul, precision="highest")
    is_used, weights = primal.mask_weights(find_complete_rows(X, y), given_weights)
    vectors = primal.mean, compute_reciprocal(primal.scale), b
    mean, inverse_scale, b = (vector.T[:, None] for vector in vectors)
    A = materialize(move_batch_first(A))
    X, y = (
        (X - mean[..., :p]) * inverse_scale[..., :p],
        (y - mean[..., p:]) * inverse_scale[..., p:],
    )
    of_X = product(X, A[:, :p, :p]) + b[..., :p]
    of_y = product(y, A[:, p:, p:]) + b[..., p:]
    of_X += sum(y[..., j, None] * A[:, None, p + j, :p] for j in range(d))
    of_y += jnp.stack([sum_rows(X * A[:, None, :p, p + j]) for j in range(d)], axis=2)
    of_X, of_y = (jnp.where(is_used[..., None], weights[..., None] * a, 0) for a in (of_X, of_y))
    return of_X, of_y, of_weights


def perturb_rows(
    rows: Rows,
    summary: Summary,
    fit_intercept: bool,
    scale: Array,
    basis: Array,
    config: KernelConfig,
) -> Perturbation:
    """Implement `Source.compute_perturbation` for `rows`."""
    span = Span(0, rows.row_count)
    primal = _Primal(summary.mean, summary.weight, summary.has_bad_value, scale, basis)
    inputs = primal, rows.X.read(span), rows.y.read(span), rows.read_weights(span)
    perturb = functools.partial(_compute_perturbation, fit_intercept)
    if not config.is_reverse_only:
        return perturb(*inputs)

    # The cotangent of a row depends only on that row, so the transpose takes one pass.
    is_narrow = rows.column_count <= _MAX_UNROLLED_COLUMNS
    pull_back = _pull_back_by_columns if is_narrow else _pull_back_by_matmul
    reverse_only = jax.custom_vjp(perturb)
    reverse_only.defvjp(
        lambda *inputs: (make_output_zeros(perturb, *inputs), inputs),
        lambda inputs, cotangent: (None, *pull_back(fit_intercept, inputs, cotangent)),
    )
    return reverse_only(*inputs)
