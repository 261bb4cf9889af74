"""Simulated regression data: clean, or with a property that can force a slower code path."""

import numpy as np

DATA_KINDS = ("clean", "precise", "noisy", "gaps", "constant", "empty", "offsets", "collinear")
_NOISE_STD = {"precise": 1e-4, "noisy": 1.0, "collinear": 1e-4}


def simulate_batch(
    fit_count: int, n: int, p: int, dtype: type, kind: str = "clean", is_shared: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return X `(fit_count, n, p)` and y `(fit_count, n)` from random linear models.

    The regressors have unit variance. Every column has the same noise standard deviation, which
    is 0.1 unless `kind`, one of `DATA_KINDS`, overrides it. If `is_shared`, X is `(1, n, p)`.
    """
    rng, noise_std = np.random.default_rng(0), _NOISE_STD.get(kind, 0.1)
    X = rng.standard_normal((1 if is_shared else fit_count, n, p), dtype)
    if kind == "collinear":
        X[..., 1:] = X[..., :1] + 0.01 * X[..., 1:]
    coef = rng.standard_normal((fit_count, p), dtype)
    y = (coef @ X[0].T if is_shared else np.matvec(X, coef)) + 1
    for array in X, y:
        array += noise_std * rng.standard_normal(array.shape, dtype)
        array += 1000 if kind == "offsets" else 0
    degenerate_indices = rng.choice(fit_count, fit_count // 100, replace=False)
    if kind == "gaps":
        y[rng.random(y.shape, np.float32) < 0.1] = np.nan
    elif kind == "empty":
        y[degenerate_indices] = np.nan
    elif kind == "constant" and is_shared:
        y[degenerate_indices] = 1
    elif kind == "constant":
        X[degenerate_indices, :, 0] = 1
    return X, y
