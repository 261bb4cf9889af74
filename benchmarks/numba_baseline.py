"""A baseline that computes equal-noise TLS slopes in a parallel Numba loop."""

import numba
import numpy as np


@numba.njit(parallel=True, fastmath=True)
def fit_tls_numba(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the slopes `(fit_count, p)` from centered scatter matrices and LAPACK's `eigh`.

    The columns are copied to contiguous memory so that their dot products vectorize.
    """
    fit_count, n, p = X.shape
    coef, chunk_size = np.empty((fit_count, p), X.dtype), 64
    for chunk in numba.prange((fit_count + chunk_size - 1) // chunk_size):
        Z, S = np.empty((p + 1, n), X.dtype), np.empty((p + 1, p + 1), X.dtype)
        for fit in range(chunk * chunk_size, min((chunk + 1) * chunk_size, fit_count)):
            for row in range(n):
                for i in range(p):
                    Z[i, row] = X[fit, row, i]
                Z[p, row] = y[fit, row]
            for i in range(p + 1):
                mean = X.dtype.type(0)
                for row in range(n):
                    mean += Z[i, row]
                mean /= X.dtype.type(n)
                for row in range(n):
                    Z[i, row] -= mean
                for j in range(i + 1):
                    dot_product = X.dtype.type(0)
                    for row in range(n):
                        dot_product += Z[i, row] * Z[j, row]
                    S[i, j] = S[j, i] = dot_product
            eigenvectors = np.linalg.eigh(S)[1]
            for i in range(p):
                coef[fit, i] = -eigenvectors[i, 0] / eigenvectors[p, 0]
    return coef
