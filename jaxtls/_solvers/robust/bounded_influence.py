"""Regression through the origin in which every row has the same influence."""

import jax.numpy as jnp
from jax import Array

from jaxtls._backend.loops import iterate
from jaxtls._linalg.batched import (
    get_epsilon,
    make_identity,
    matvec,
    max_axis0,
    safe_reciprocal,
    sum_axis0,
)
from jaxtls._linalg.ldl import invert_symmetric
from jaxtls._linalg.reductions import sum_rows

# The convex L1 loss finds the majority of the rows, and the Cauchy loss then removes its bias.
_L1_ITERATIONS = 10
_CAUCHY_ITERATIONS = 6
# Clipping y to this magnitude keeps its squares in the range of float32.
_MAX_MAGNITUDE = 1e12


def fit_bounded_influence(
    X: Array, y: Array, is_initial: Array, is_used: Array, noise_std: Array
) -> Array:
    """Return the `coef (p, batch)` that fits most rows of `X (p, batch, n)` and `y (batch, n)`.

    Each row in `is_used` is divided by its largest regressor, so that none has high leverage. The
    search starts from the rows in `is_initial`, where X and y must have a typical magnitude of 1.
    `noise_std (batch,)` is a lower bound on y's noise.
    """
    row_scale = safe_reciprocal(max_axis0(jnp.abs(X)))
    X = jnp.where(is_used, X * row_scale, 0)
    y = jnp.where(is_used, jnp.clip(y * row_scale, -_MAX_MAGNITUDE, _MAX_MAGNITUDE), 0)
    identity = make_identity(len(X), noise_std)

    def reweight_rows(index: Array, coef: Array) -> Array:
        residuals = y - sum_axis0(coef[..., None] * X)
        loss_scale = jnp.maximum(noise_std[:, None], 0.5 ** index.astype(y.dtype))
        variances = residuals**2 + loss_scale**2
        weights = jnp.where(is_initial, 1 / jnp.sqrt(variances), 0)
        weights = jnp.where(index < _L1_ITERATIONS, weights, 1 / variances)
        scatter = sum_rows(X[:, None] * X[None] * weights)
        # The ridge term keeps the coefficients that the rows do not determine at 0.
        scatter += identity * jnp.where(scatter > 0, get_epsilon(y) ** 0.5 * scatter, 1)
        return coef + matvec(invert_symmetric(scatter), sum_rows(X * (weights * residuals)))

    initial_coef = jnp.zeros_like(X[..., 0])
    return iterate(_L1_ITERATIONS + _CAUCHY_ITERATIONS, reweight_rows, initial_coef, like=(X, y))
