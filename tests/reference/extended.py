"""Extended-precision solutions, computed from the scatter matrix in 80-digit decimals."""

import decimal
import functools
from types import SimpleNamespace

import numpy as np

_to_decimal = np.frompyfunc(lambda value: decimal.Decimal(float(value)), 1, 1)


def _invert_matrix(matrix):
    """Return the inverse of `matrix`, by Gauss-Jordan elimination."""
    size = len(matrix)
    augmented = np.hstack([matrix, _to_decimal(np.eye(size))])
    for j in range(size):
        pivot_row = augmented[j] / augmented[j, j]
        augmented = augmented - np.outer(augmented[:, j], pivot_row)
        augmented[j] = pivot_row
    return augmented[:, size:]


def fit_tls(X, y, noise):
    """Return `coef`, `stderr` and `sigma` of TLS with an intercept (OLS if only y is noisy)."""
    Z = np.column_stack([X, y]).astype(float)
    return _fit_rows(Z[~np.isnan(Z).any(axis=1)].tobytes(), tuple(map(float, noise)))


@functools.cache
def _fit_rows(row_bytes, noise):
    """Compute `fit_tls` from hashable arguments, because each kernel is tested on the same data."""
    with decimal.localcontext(prec=80):
        Z = _to_decimal(np.frombuffer(row_bytes).reshape(-1, len(noise)))
        Z = Z - Z.sum(axis=0) / len(Z)
        S, Sigma, p = Z.T @ Z, np.diag(_to_decimal(noise) ** 2), len(noise) - 1

        # Power iteration: each squaring squares the ratio of the two largest eigenvalues.
        power = _invert_matrix(S) @ Sigma
        for _ in range(16):
            previous, power = power, power @ power
            power = power / np.abs(power).max()
            # The remaining error is the square of this step's relative change.
            if (np.abs(power - previous) < np.abs(power) / 10**12).all():
                break
        theta = power[:, p] / power[p, p]

        omega, cross_cov = theta @ Sigma @ theta, (Sigma @ theta)[:p]
        eigenvalue = theta @ S @ theta / omega
        variance = eigenvalue / (len(Z) - 1 - p)
        H_inverse = _invert_matrix((S - eigenvalue * Sigma)[:p, :p])
        Gamma = Sigma[:p, :p] - np.outer(cross_cov, cross_cov) / omega
        cov = variance * omega * (H_inverse + eigenvalue * H_inverse @ Gamma @ H_inverse)
        return SimpleNamespace(
            coef=-theta[:p].astype(float),
            stderr=np.sqrt(np.diag(cov)).astype(float),
            sigma=float(variance.sqrt()),
        )
