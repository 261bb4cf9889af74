"""One-sided Jacobi rotations, against NumPy's singular values."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxtls._linalg.jacobi import get_zero_threshold, orthogonalize_rows
from tests.linalg.matrices import compute_gram, make_diagonal, map_batch

pytestmark = pytest.mark.usefixtures("x64")


@jax.jit
def rotate_rows(rows):
    return orthogonalize_rows(rows, len(rows), lambda sweep: sweep)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_rotated_rows_are_orthogonal_and_keep_the_gram_matrix(rng, size):
    rows = rng.uniform(-1, 1, (size, size + 1, 5))
    rows[..., 0], rows[..., 1], rows[..., 2] = 0, 1, np.eye(size, size + 1)
    rotated = np.asarray(rotate_rows(rows))
    assert_allclose(compute_gram(rotated), compute_gram(rows), 0, 1e-13)
    norms = np.linalg.norm(rotated[:, :size], axis=1)
    row_products = compute_gram(rotated[:, :size].swapaxes(0, 1))
    assert_allclose(row_products, make_diagonal(norms**2), 0, 1e-13)
    expected = map_batch(np.linalg.svdvals, rows[:, :size])
    assert_allclose(-np.sort(-norms, axis=0), expected, 0, 1e-13)


def test_small_singular_values_of_graded_rows_have_full_relative_precision(rng):
    rows, scales = rng.uniform(-1, 1, (3, 4, 5)), np.array([1e-10, 1, 1e-20])
    norms = np.linalg.norm(rotate_rows(rows * scales[:, None, None])[:, :3], axis=1)
    assert (norms > get_zero_threshold(rows)).all()
    determinants = map_batch(np.linalg.det, rows[:, :3]) * scales.prod()
    assert_allclose(norms.prod(axis=0), np.abs(determinants), 1e-12)
