"""Baselines that compute the slopes of a fit with an intercept, for X `(fit_count, n, p)`.

They compute no standard errors or status, and do not handle missing rows. The Gram baselines use
uncentered moments and never copy the rows, which is the fastest and least accurate method. `xp`
is the array module, and `m = p + 1`.
"""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def fit_tls_svd(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the equal-noise TLS slopes from the SVD of the centered `[X y]`."""
    Z = xp.concatenate([X, y[..., None]], axis=-1)
    # R has the same right singular vectors as the centered Z, and its SVD is cheaper.
    R = xp.linalg.qr(Z - Z.mean(axis=-2, keepdims=True), mode="r")
    R = R[1] if isinstance(R, tuple) else R
    normal = xp.linalg.svd(R)[2][..., -1, :]
    return -normal[..., :-1] / normal[..., -1:]


def compute_scatter(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the scatter matrices `(fit_count, m, m)` of `[X y]` about its mean."""
    n, Xt, y_column = y.shape[-1], X.swapaxes(-1, -2), y[..., None]
    if xp is np:
        ones = np.ones(n, y.dtype)
        sums = np.concatenate([ones @ X, (y @ ones)[..., None]], axis=-1)
    else:
        sums = xp.concatenate([X.sum(axis=-2), y_column.sum(axis=-2)], axis=-1)
    xy, yy = Xt @ y_column, xp.einsum("...n,...n->...", y, y)[..., None, None]
    top, bottom = xp.concatenate([Xt @ X, xy], -1), xp.concatenate([xy.swapaxes(-1, -2), yy], -1)
    return xp.concatenate([top, bottom], -2) - sums[..., None] * sums[..., None, :] / n


def compute_shared_scatter(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the scatter matrices `(fit_count, m, m)` for a shared design X `(1, n, p)`."""
    X = X[0] - X[0].mean(axis=0)
    xy, yy = y @ X, xp.einsum("ln,ln->l", y, y) - y.sum(axis=1) ** 2 / len(X)
    top = xp.concatenate([xp.broadcast_to(X.T @ X, (len(y), *2 * X.shape[1:])), xy[..., None]], 2)
    return xp.concatenate([top, xp.concatenate([xy, yy[:, None]], 1)[:, None]], 1)


def compute_window_scatter(
    xp: ModuleType, X: Any, y: Any, window_size: int | None, decay: float = 1
) -> Any:
    """Return the scatter matrices `(series_count, window_count, m, m)` from cumulative sums.

    If `window_size` is None, the windows are expanding and those under about `2 * m` rows are
    omitted. Each new row multiplies the previous sums by `decay`.
    """
    Z = xp.concatenate([X, y[..., None]], axis=-1)

    def accumulate_row(previous_sum: Any, terms: Any) -> tuple[Any, Any]:
        return (decay * previous_sum + terms,) * 2

    def sum_windows(terms: Any) -> Any:
        if decay < 1:
            _, cumulative = jax.lax.scan(accumulate_row, 0 * terms[:, 0], terms.swapaxes(0, 1))
            return cumulative.swapaxes(0, 1)[:, 2 * Z.shape[2] :]
        cumulative = xp.cumsum(xp.concatenate([xp.zeros_like(terms[:, :1]), terms], axis=1), axis=1)
        if window_size:
            return cumulative[:, window_size:] - cumulative[:, :-window_size]
        return cumulative[:, 2 * Z.shape[2] :]

    sums = sum_windows(Z)
    row_count = window_size or sum_windows(xp.ones_like(y[:1]))[..., None, None]
    products = sum_windows(Z[..., None] * Z[..., None, :])
    return products - sums[..., None] * sums[..., None, :] / row_count


def _compute_eigh(xp: ModuleType, matrix: Any) -> Any:
    return xp.linalg.eigh(matrix, **({"symmetrize_input": False} if xp is jnp else {}))


def solve_tls(xp: ModuleType, scatter: Any) -> Any:
    """Return the equal-noise TLS slopes from `scatter`."""
    normal = _compute_eigh(xp, scatter)[1][..., 0]
    return -normal[..., :-1] / normal[..., -1:]


def solve_truncated_tls(xp: ModuleType, scatter: Any) -> Any:
    """Return the equal-noise TLS slopes from `scatter`, truncated to rank `p - 1`."""
    noise_basis = _compute_eigh(xp, scatter)[1][..., :2]
    normal = (noise_basis * noise_basis[..., -1:, :]).sum(axis=-1)
    return -normal[..., :-1] / normal[..., -1:]


def solve_ols(xp: ModuleType, scatter: Any) -> Any:
    """Return the least squares slopes from `scatter` by solving the normal equations."""
    return xp.linalg.solve(scatter[..., :-1, :-1], scatter[..., :-1, -1:])[..., 0]


def solve_pcr(xp: ModuleType, scatter: Any) -> Any:
    """Return the PCR slopes from `scatter`, keeping every component and running no F tests."""
    eigenvalues, V = _compute_eigh(xp, scatter[..., :-1, :-1])
    component_coef = (V * scatter[..., :-1, -1:]).sum(axis=-2) / eigenvalues
    return (V * component_coef[..., None, :]).sum(axis=-1)


def fit_tls_gram(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the equal-noise TLS slopes from Gram matrices and `eigh`."""
    return solve_tls(xp, compute_scatter(xp, X, y))


def fit_sliding_tls(xp: ModuleType, X: Any, y: Any, window_size: int) -> Any:
    """Return the equal-noise TLS slopes of each sliding window from cumulative sums and `eigh`."""
    return solve_tls(xp, compute_window_scatter(xp, X, y, window_size))


def fit_shared_ols(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the least squares slopes for a shared design X `(1, n, p)` by its pseudoinverse."""
    return y @ xp.linalg.pinv(X[0] - X[0].mean(axis=0)).T


fit_numpy_svd = functools.partial(fit_tls_svd, np)
fit_numpy_gram = functools.partial(fit_tls_gram, np)
fit_jax_svd = jax.jit(functools.partial(fit_tls_svd, jnp))
fit_jax_gram = jax.jit(functools.partial(fit_tls_gram, jnp))
fit_jax_cumsum = jax.jit(functools.partial(fit_sliding_tls, jnp), static_argnums=2)


@jax.jit
def sum_inputs(X: jax.Array, y: jax.Array) -> jax.Array:
    """Sum X and y for each fit. This reads the input once, a lower bound on any method's time."""
    return X.reshape(len(X), -1).sum(axis=1) + y.sum(axis=1)
