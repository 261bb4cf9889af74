"""NumPy and JAX baselines for PCR and truncated TLS, which compute only the slopes."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats


def _screen_components(xp, squares, rss, s, dof):
    """Move the `squares` of the ill-conditioned components that fail at `0.05 / k` into `rss`."""
    is_screened = 30 * s < s[..., :1]
    if xp is np and not is_screened.any():
        return squares, rss
    alphas = 0.05 / np.maximum(np.arange(s.shape[-1]), 1)
    critical_ratios = xp.asarray(scipy.stats.f.isf(alphas, 1, dof) / dof, s.dtype)
    thresholds = critical_ratios[is_screened.sum(axis=-1)] * rss
    rejected_squares = squares * (is_screened & (squares < thresholds[:, None]))
    return squares - rejected_squares, rss + rejected_squares.sum(axis=1)


def _select_components(xp, projections, rss, s, critical_values, dof):
    """Return the mask `(fit_count, p)` of the components that pass screening and elimination."""
    squares, rss = _screen_components(xp, projections * projections, rss, s, dof[0])
    sorted_squares = xp.sort(squares, axis=1)
    pooled_rss = rss[:, None] + xp.cumsum(sorted_squares, axis=1) - sorted_squares
    is_significant = sorted_squares * dof >= critical_values * pooled_rss
    return squares >= xp.where(is_significant, sorted_squares, xp.inf).min(axis=1, keepdims=True)


def _compute_f_thresholds(n, p, dtype):
    """Return the 5% critical F value and the degrees of freedom of each elimination step."""
    dof = n - 1 - p + np.arange(p)
    return scipy.stats.f.isf(0.05, 1, dof).astype(dtype), dof.astype(dtype)


def fit_numpy_pcr(X, Y):
    """Return the PCR slopes for a shared X `(n, p)` and Y `(fit_count, n)` from one SVD.

    The residual sum of squares is computed by subtraction, without forming the residuals.
    """
    n, p = X.shape
    centered = X - X.mean(axis=0)
    norms = np.linalg.norm(centered, axis=0)
    U, s, Vt = np.linalg.svd(centered / norms, full_matrices=False)
    projections = Y @ np.column_stack([U, np.full(n, n**-0.5, X.dtype)])
    rss = np.vecdot(Y, Y) - np.vecdot(projections, projections)
    projections = projections[:, :p]
    is_kept = _select_components(np, projections, rss, s, *_compute_f_thresholds(n, p, X.dtype))
    return (projections * is_kept) @ (Vt / s[:, None] / norms)


@jax.jit
def fit_jax_pcr(X, y):
    """Return the PCR slopes for X `(fit_count, n, p)` from a batched SVD."""
    X, y = X - X.mean(axis=1, keepdims=True), y - y.mean(axis=1, keepdims=True)
    norms = jnp.linalg.norm(X, axis=1)
    U, s, Vt = jnp.linalg.svd(X / norms[:, None], full_matrices=False)
    projections = jnp.einsum("lnp,ln->lp", U, y)
    rss = (y * y).sum(axis=1) - (projections * projections).sum(axis=1)
    thresholds = _compute_f_thresholds(*X.shape[1:], X.dtype)
    is_kept = _select_components(jnp, projections, rss, s, *thresholds)
    return jnp.einsum("lk,lkp->lp", is_kept * projections / s, Vt) / norms


@jax.jit(static_argnums=2)
def fit_jax_truncated_tls(X, y, rank):
    """Return the TLS slopes truncated to the given `rank`, running no rank tests."""
    Z = jnp.concatenate([X, y[..., None]], axis=2)
    Vt = jnp.linalg.svd(Z - Z.mean(axis=1, keepdims=True), full_matrices=False)[2]
    noise_basis = Vt[:, rank:]
    normal = jnp.einsum("lkm,lk->lm", noise_basis, noise_basis[..., -1])
    return -normal[:, :-1] / normal[:, -1:]
