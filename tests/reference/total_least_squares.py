"""Total least squares, with the covariance of Gleser and Fuller."""

import numpy as np

from tests.reference.centered_data import CenteredData


def build_noise_covariance(noise, data):
    """Return the covariance matrix for `noise`: a name, standard deviations, or a matrix."""
    if isinstance(noise, str):
        column_std = np.sqrt((data.Z**2).sum(axis=0) / data.dof)
        noise = column_std if noise == "standardize" else np.ones_like(column_std)
    noise = np.asarray(noise, data.Z.dtype)
    return np.diag(noise**2) if noise.ndim == 1 else noise


def tls(X, y, noise, weights=None, intercept=True, discounts=None):
    """Return the TLS fit of a generic problem. `noise` is as in `build_noise_covariance`."""
    data = CenteredData(X, y, weights, intercept, discounts)
    Z, p, Sigma = data.Z, data.p, build_noise_covariance(noise, data)
    d = Z.shape[1] - p

    # Project out the exact columns, and whiten the noise of the others.
    is_noisy = np.diag(Sigma) > 0
    exact_coef = np.linalg.lstsq(Z[:, ~is_noisy], Z[:, is_noisy])[0]
    whitening = np.linalg.inv(np.linalg.cholesky(Sigma[is_noisy][:, is_noisy])).T
    _, s, Vt = np.linalg.svd(
        (Z[:, is_noisy] - Z[:, ~is_noisy] @ exact_coef) @ whitening, full_matrices=False
    )

    # The last right singular vectors are normal to the plane.
    normals = np.zeros((p + d, d), Z.dtype)
    normals[is_noisy] = whitening @ Vt[-d:].T
    normals[~is_noisy] = -exact_coef @ normals[is_noisy]
    theta = normals @ np.linalg.inv(normals[p:])
    eigenvalue, dof = np.mean(s[-d:] ** 2), d * (data.dof - p)
    variance = eigenvalue * d / dof

    # H is the scatter of X minus that of its noise. Invert it through the SVD of X, which avoids
    # squaring the condition number.
    omega, cross_cov = theta.T @ Sigma @ theta, (Sigma @ theta)[:p]
    scale = np.linalg.norm(data.X, axis=0)
    _, x_s, x_Vt = np.linalg.svd(data.X / scale, full_matrices=False)
    W, identity = x_Vt.T / x_s / scale[:, None], np.eye(p, dtype=Z.dtype)
    if d == 1:
        H_inverse = np.linalg.inv(identity - eigenvalue * W.T @ Sigma[:p, :p] @ W)
        Gamma = W.T @ (Sigma[:p, :p] - cross_cov @ cross_cov.T / omega) @ W
        slope_cov = W @ (H_inverse + eigenvalue * H_inverse @ Gamma @ H_inverse) @ W.T
    else:
        # Project the rows onto the plane. Their scatter replaces H + eigenvalue * Gamma.
        fitted = (data.X - Z @ theta @ np.linalg.solve(omega, cross_cov.T)) @ W
        Gamma = W.T @ (Sigma[:p, :p] - cross_cov @ np.linalg.solve(omega, cross_cov.T)) @ W
        H_inverse = np.linalg.inv(fitted.T @ fitted - eigenvalue * Gamma)
        slope_cov = W @ H_inverse @ fitted.T @ fitted @ H_inverse @ W.T
    sigma = np.sqrt(variance)
    return data.build_fit(-theta[:p], slope_cov, variance * omega, sigma=sigma, dof=dof, rank=p)


def minimum_norm_tls(X, y, rank, intercept=True):
    """Return the minimum-norm TLS coefficients for equal noise and a signal of rank `rank`."""
    data = CenteredData(X, y, None, intercept)
    noise_space = np.linalg.svd(data.Z)[2][rank:].T
    coef = -noise_space[: data.p] @ np.linalg.pinv(noise_space[data.p :])
    return coef[:, 0] if data.is_single_output else coef
