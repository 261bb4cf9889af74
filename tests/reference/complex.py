"""Least squares and total least squares in complex arithmetic."""

from types import SimpleNamespace

import numpy as np


def _conjugate_transpose(matrix):
    return matrix.conj().T


def fit_complex(X, Y, noise=None, weights=None, intercept=True):
    """Return the least squares fit if `noise` is None, and otherwise the TLS fit.

    `noise` is a positive definite covariance matrix in the convention of `numpy.cov`.
    """
    Z, p = np.column_stack([X, Y]), X.shape[1]
    w = np.ones(len(Z)) if weights is None else weights
    is_complete = ~np.isnan(Z).any(axis=1)
    Z, w, d = Z[is_complete], w[is_complete], Z.shape[1] - p
    mean = w @ Z / w.sum() * intercept
    Z, residual_dof = (Z - mean) * np.sqrt(w)[:, None], len(Z) - intercept - p
    if noise is None:
        coef = np.linalg.lstsq(Z[:, :p], Z[:, p:])[0]
        residuals = Z[:, p:] - Z[:, :p] @ coef
        slope_cov = np.linalg.inv(_conjugate_transpose(Z[:, :p]) @ Z[:, :p])
        residual_cov, dof = _conjugate_transpose(residuals) @ residuals / residual_dof, residual_dof
        sigma = np.sqrt(np.diag(residual_cov).real)
    else:
        Sigma = noise.conj()
        whitening = np.linalg.inv(_conjugate_transpose(np.linalg.cholesky(Sigma)))
        _, s, Vh = np.linalg.svd(Z @ whitening, full_matrices=False)
        normals = whitening @ _conjugate_transpose(Vh[p:])
        theta, eigenvalue = normals @ np.linalg.inv(normals[p:]), np.mean(s[p:] ** 2)
        coef = -theta[:p]
        omega = _conjugate_transpose(theta) @ Sigma @ theta
        cross_cov = (Sigma @ theta)[:p]
        fitted = Z[:, :p] - Z @ theta @ np.linalg.solve(omega, _conjugate_transpose(cross_cov))
        Gamma = Sigma[:p, :p] - cross_cov @ np.linalg.solve(omega, _conjugate_transpose(cross_cov))
        H_inverse = np.linalg.inv(_conjugate_transpose(fitted) @ fitted - eigenvalue * Gamma)
        slope_cov = H_inverse @ _conjugate_transpose(fitted) @ fitted @ H_inverse
        residual_cov = eigenvalue / residual_dof * omega
        sigma, dof = np.sqrt(eigenvalue / residual_dof), d * residual_dof

    jacobian = np.vstack([np.eye(p), -mean[:p]])
    term_cov = jacobian @ slope_cov @ _conjugate_transpose(jacobian)
    term_cov[p, p] += intercept / w.sum()
    cov = np.einsum("ij,ab->iajb", term_cov, residual_cov.conj())
    stderr = np.sqrt(np.einsum("iaia->ia", cov).real)
    unexplained_fraction = (abs(Z[:, p:] - Z[:, :p] @ coef) ** 2).sum(0) / (abs(Z[:, p:]) ** 2).sum(
        0
    )
    fields = {"coef": coef, "intercept": mean[p:] - mean[:p] @ coef, "r2": 1 - unexplained_fraction}
    fields |= {"stderr": stderr[:p], "intercept_stderr": stderr[p], "sigma": sigma}
    if Y.ndim == 1:
        fields = {
            name: value[..., 0] if np.ndim(value) else value for name, value in fields.items()
        }
        cov = cov[:, 0, :, 0]
    return SimpleNamespace(**fields, cov=cov, count=len(Z), dof=dof, rank=p)
