"""Simulated regression data."""


def simulate_data(rng, batch=(), n=40, p=3, output_count=None, noise_std=0.1, offset=2.0):
    """Return X and y on a random hyperplane, with noise of `noise_std` in every column.

    X is `(*batch, n, p)`. y is `(*batch, n)`, or `(*batch, n, output_count)` if that is given.
    """
    X = rng.normal(size=(*batch, n, p)) + offset
    y = X @ rng.uniform(0.5, 1.5, size=(*batch, p, output_count or 1)) + 1
    X, y = X + noise_std * rng.normal(size=X.shape), y + noise_std * rng.normal(size=y.shape)
    return X, y if output_count else y[..., 0]


def simulate_collinear_data(rng, batch, n, p, output_count=None):
    """Return noisy X and y that are linear combinations of `(p + 1) // 2` latent signals."""
    signals = rng.normal(size=(*batch, n, (p + 1) // 2))
    X = signals @ rng.uniform(-1, 2, (*batch, (p + 1) // 2, p)) + 2
    y = 2 * signals @ rng.uniform(1, 2, (*batch, (p + 1) // 2, output_count or 1)) + 1
    X, y = X + 0.1 * rng.normal(size=X.shape), y + 0.1 * rng.normal(size=y.shape)
    return X, y if output_count else y[..., 0]
