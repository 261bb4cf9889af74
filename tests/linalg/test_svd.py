"""Ordinary and generalized SVDs, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from jaxtls._backend.config import CPU
from jaxtls._linalg.svd import compute_generalized_svd, compute_svd
from tests.linalg.matrices import compute_gram, make_diagonal, map_batch, multiply

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.parametrize("is_fallback", [False, True], ids=["jacobi", "library"]),
]

IDENTITY = make_diagonal(np.ones((3, 6)))


def test_svd_matches_numpy_at_every_rank(rng, is_fallback):
    rows = rng.uniform(-1, 1, (3, 5, 6))
    matrix = rows[:, :3]
    matrix[..., 0], matrix[..., 1], matrix[:, 1, 2], matrix[..., 3] = 0, 1, 0, np.eye(3)
    decompose = jax.jit(lambda rows: compute_svd(rows, CPU, complete=True, is_fallback=is_fallback))
    values, vectors, rotated_columns = map(np.asarray, decompose(rows))
    assert_allclose(values, map_batch(np.linalg.svdvals, matrix), 0, 1e-14)
    assert_allclose(compute_gram(vectors), IDENTITY, 0, 1e-14)
    # This is `U' rows`, so it has the same Gram matrix as `rows`.
    rotated = np.concatenate([values[:, None] * vectors.swapaxes(0, 1), rotated_columns], axis=1)
    assert_allclose(compute_gram(rotated), compute_gram(rows), 0, 1e-13)


def test_generalized_svd_matches_scipy_with_singular_operands(rng, is_fallback):
    factor, other = map_batch(np.triu, rng.normal(size=(3, 3, 6))), rng.normal(size=(3, 3, 6))
    factor[-1, -1, 0], factor[..., 1], other[:, 0, 2], other[..., 3] = 0, 0, 0, factor[..., 3]
    decompose = jax.jit(lambda a, b: compute_generalized_svd(a, b, CPU, is_fallback))
    vectors, norms = map(np.asarray, decompose(factor, other))
    stacked = np.concatenate([factor, other])
    expected = map_batch(scipy.linalg.eigvalsh, compute_gram(factor), compute_gram(stacked))
    assert_allclose(norms**2, expected, 0, 1e-12)
    assert_allclose(compute_gram(multiply(stacked, vectors)), IDENTITY, 0, 1e-12)
    assert_allclose(compute_gram(multiply(factor, vectors)), make_diagonal(expected), 0, 1e-12)
