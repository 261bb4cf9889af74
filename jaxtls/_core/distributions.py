"""Student's t distribution, for NumPy and JAX arrays, at fractional degrees of freedom."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jaxtls._core.arrays import AnyArray, get_namespace

# Only heavily discounted fits have a lower `dof`. Their intervals are effectively unbounded.
_MIN_DOF = 0.25


def _compute_betainc(a: Array, b: Array, x: Array) -> Array:
    """Return `lax.betainc(a, b, x)`, which JAX 0.11 cannot lower on Explicit mesh axes."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return lax.betainc(a, b, x)
    return jax.sharding.auto_axes(lax.betainc, out_sharding=sharding)(a, b, x)


@jax.jit
def _compute_tail_probability(t: Array, dof: Array) -> Array:
    """Return `P(|T| > |t|)`, for `t` and `dof` of equal shape.

    `betainc` loses accuracy as `dof` grows, so a large `dof` uses Hill's normalizing transform.
    """
    dof_threshold = 30 if t.dtype == jnp.float32 else 2000
    t = jnp.clip(jnp.abs(t), jnp.finfo(t.dtype).eps ** 2, jnp.finfo(t.dtype).max ** 0.2)
    beta_dof, hill_dof = jnp.minimum(dof, dof_threshold), jnp.maximum(dof, dof_threshold)

    # Near t = 0 the argument for the tail probability rounds to 1, so compute the complement.
    is_small = t < 1
    a, b = jnp.where(is_small, 0.5, beta_dof / 2), jnp.where(is_small, beta_dof / 2, 0.5)
    beta = _compute_betainc(a, b, jnp.where(is_small, t * t, beta_dof) / (beta_dof + t * t))

    y, scale = (hill_dof - 0.5) * jnp.log1p(t * t / hill_dof), 48 * (hill_dof - 0.5) ** 2
    # The tail probability underflows before `y` reaches 2000.
    y = jnp.minimum(y, 2000)
    correction = (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y * y + 100 + scale)
    z_score = (1 + (y + 3 - correction) / scale) * jnp.sqrt(y)
    return jnp.where(
        dof < dof_threshold, jnp.where(is_small, 1 - beta, beta), lax.erfc(z_score * 0.5**0.5)
    )


def compute_two_sided_pvalue(t: AnyArray, dof: AnyArray) -> AnyArray:
    """Return `P(|T| > |t|)`. `dof` must be positive and broadcast to the shape of `t`."""
    if get_namespace(t, dof) is np:
        return (2 * scipy.special.stdtr(dof, -np.abs(t, dtype=np.float64))).astype(t.dtype)
    dof = jnp.broadcast_to(lax.stop_gradient(dof).astype(t.dtype), t.shape)
    return _compute_tail_probability(t, dof)


@functools.cache
def _fit_critical_series(alpha: float, eps: float) -> tuple[float, list[float]]:
    """Return `dof_scale` and the Chebyshev coefficients of `dof log(1 + t² / dof)`.

    Here `t` is the two-sided critical value at `alpha`. As a function of
    `x = (dof_scale - dof) / (dof_scale + dof)`, the expression is smooth and bounded for all `dof`.
    """
    dof_scale = 1 + scipy.special.ndtri(alpha / 2) ** 2

    def compute_target(x: Any) -> Any:
        dof = dof_scale * (1 - x) / (1 + x)
        # For very large `t`, the tail probability is a power of `t`.
        asymptote = -2 * (np.log(alpha * dof / 2) + scipy.special.betaln(dof / 2, 0.5))
        is_asymptotic = asymptote > 40 * dof
        t = scipy.special.stdtrit(dof, np.where(is_asymptotic, 0.5, alpha / 2))
        return np.where(is_asymptotic, asymptote, dof * np.log1p(t * t / dof))

    coefficients = np.polynomial.chebyshev.chebinterpolate(compute_target, 100)
    tolerance = max(eps, 1e-13) * coefficients[0]
    return float(dof_scale), np.polynomial.chebyshev.chebtrim(coefficients, tolerance).tolist()


def evaluate_critical_series(
    dof_scale: float, coefficients: Sequence[float] | Array, dof: Array
) -> Array:
    """Return the critical `ratio` from the Chebyshev `coefficients` of `dof log(1 + ratio)`."""
    dof = jnp.maximum(dof, _MIN_DOF)
    x = (dof_scale - dof) / (dof_scale + dof)
    # Evaluate the series with Clenshaw's recurrence.
    current = previous = jnp.zeros_like(x)
    for term in range(len(coefficients) - 1, 0, -1):
        current, previous = coefficients[term] + 2 * x * current - previous, current
    return jnp.expm1((coefficients[0] + x * current - previous) / dof)


@functools.partial(jax.jit, static_argnums=0)
def compute_critical_f(alpha: float, dof: Array) -> Array:
    """Return the value that `t²`, which is `F(1, dof)`, exceeds with probability `alpha`."""
    dof_scale, coefficients = _fit_critical_series(alpha, float(jnp.finfo(dof.dtype).eps))
    return jnp.maximum(dof, _MIN_DOF) * evaluate_critical_series(dof_scale, coefficients, dof)


def compute_critical_t(alpha: float, dof: AnyArray) -> AnyArray:
    """Return the value that `|T|` exceeds with probability `alpha`, for a floating array `dof`."""
    if get_namespace(dof) is jnp:
        return jnp.sqrt(compute_critical_f(alpha, dof))
    unique_dof, inverse_indices = np.unique(np.maximum(dof, _MIN_DOF), return_inverse=True)
    critical_values = -scipy.special.stdtrit(unique_dof.astype(np.float64), alpha / 2)
    return critical_values.astype(dof.dtype)[inverse_indices].reshape(np.shape(dof))
