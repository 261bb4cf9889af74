"""Ordinary least squares."""

import numpy as np

from tests.reference.centered_data import CenteredData


def ols(X, y, weights=None, intercept=True, discounts=None, rank=None):
    """Return the least squares fit, or the minimum-norm fit on `rank` singular values."""
    data = CenteredData(X, y, weights, intercept, discounts)
    # Column scaling improves the accuracy, but would change which solution has minimum norm.
    scale = np.linalg.norm(data.X, axis=0) if rank is None else np.ones_like(data.X[0])
    rank = data.p if rank is None else rank
    U, s, Vt = np.linalg.svd(data.X / scale, full_matrices=False)
    inverse_factor = Vt[:rank].T / s[:rank] / scale[:, None]
    coef = inverse_factor @ (U[:, :rank].T @ data.Y)

    residuals, dof = data.Y - data.X @ coef, data.dof - rank
    residual_cov = residuals.T @ residuals / dof
    sigma = np.sqrt(np.diag(residual_cov))
    sigma = sigma[0] if data.is_single_output else sigma
    slope_cov = inverse_factor @ inverse_factor.T
    return data.build_fit(coef, slope_cov, residual_cov, sigma=sigma, dof=dof, rank=rank)
