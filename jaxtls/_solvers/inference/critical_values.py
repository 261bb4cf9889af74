"""Critical values of F tests whose level or numerator degrees of freedom differ between fits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from jaxtls._core.distributions import evaluate_critical_series

# The significance level and the numerator degrees of freedom of one F test.
type FTest = tuple[float, int]

_NODE_COUNT = 48
_SERIES_TOLERANCE = 1e-7


@functools.lru_cache
def _fit_series(tests: tuple[FTest, ...]) -> tuple[float, np.ndarray]:
    """Return `dof_scale` and the Chebyshev coefficients `(terms, len(tests))` of each test.

    The series approximates `dof log(1 + ratio)` at the critical ratio. As a function of
    `x = (dof_scale - dof) / (dof_scale + dof)`, that is smooth and bounded for all `dof`.
    """
    alpha, numerator_dof = np.array(tests).T
    dof_scale = 2 * np.sqrt(scipy.special.chdtri(numerator_dof, alpha).max())
    nodes = np.polynomial.chebyshev.chebpts1(_NODE_COUNT)
    dof = (dof_scale * (1 - nodes) / (1 + nodes))[:, None]
    a, b = dof / 2, numerator_dof / 2
    # For a very large ratio, the tail probability is a power of the ratio.
    asymptote = -2 * (np.log(alpha * a) + scipy.special.betaln(a, b))
    is_asymptotic = asymptote > 40 * dof
    quantile = scipy.special.betaincinv(np.where(is_asymptotic, 1, a), b, alpha)
    values = np.where(is_asymptotic, asymptote, -dof * np.log(quantile))
    coefficients = np.polynomial.chebyshev.chebfit(nodes, values, _NODE_COUNT - 1)
    is_needed = (np.abs(coefficients) > _SERIES_TOLERANCE * coefficients[0]).any(axis=1)
    return float(dof_scale), coefficients[: np.flatnonzero(is_needed)[-1] + 1]


@functools.partial(jax.jit, static_argnums=0)
def compute_critical_ratio(tests: tuple[FTest, ...], index: Array, dof: Array) -> Array:
    """Return the critical ratio of explained to residual sum of squares, shape `(batch,)`.

    Each fit uses the entry of `tests` at its `index (batch,)`, which is clipped to the valid range,
    with `dof (batch,)` residual degrees of freedom. A table of series takes the place of `betainc`,
    whose loop would cost more than the rest of a small fit.
    """
    dof_scale, table = _fit_series(tests)
    coefficients = jnp.take(table.astype(dof.dtype), index, axis=1, mode="clip")
    return evaluate_critical_series(dof_scale, coefficients, dof)
