"""Families of data on which the normal equations lose accuracy."""

import numpy as np

DATA_FAMILIES = (
    "baseline",
    "low noise",
    "high noise",
    "offset",
    "mixed scales",
    "collinear",
    "random walk",
    "leading zeros",
    "periodic",
    "high leverage",
    "gaps",
)


def simulate_family(name, rng, dtype, fit_count, n, p):
    """Return X `(fit_count, n, p)`, y `(fit_count, n)` and the `p + 1` column scales of a family.

    The noise of each column is proportional to its scale.
    """
    eps = np.finfo(dtype).eps
    X, noise_std = rng.normal(size=(fit_count, n, p)), 0.03
    match name:
        case "low noise":
            noise_std = 1000 * eps
        case "high noise":
            noise_std = 0.7
        case "collinear":
            X, noise_std = X[..., :1] + eps**0.45 * X, eps**0.7
        case "random walk":
            X = X.cumsum(axis=1).cumsum(axis=1)
        case "leading zeros":
            X[:, : -n // 16], noise_std = 0, 1e-4
        case "periodic":
            X[:, np.arange(n) % 15 != 1], noise_std = 0, 1e-4
        case "high leverage":
            X[np.arange(fit_count), rng.integers(0, n, fit_count)] *= eps**-0.5
    Z = np.concatenate([X, X @ rng.uniform(0.5, 1.5, (fit_count, p, 1))], axis=2)
    Z += noise_std * rng.normal(size=Z.shape)
    column_scales = np.ones(p + 1)
    match name:
        case "offset":
            Z += eps**-0.6 * rng.uniform(0.5, 1, (fit_count, 1, p + 1))
        case "mixed scales":
            column_scales = np.geomspace(1e-8, 1e8, p + 1)
        case "gaps":
            Z[:, : n // 2] = np.nan
            Z[rng.uniform(size=(fit_count, n)) < 0.5, 0] = np.nan
    Z = (Z * column_scales).astype(dtype)
    return Z[..., :p], Z[..., p], column_scales.astype(dtype)
