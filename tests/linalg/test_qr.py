"""Gram-Schmidt orthogonalization and Householder updates, against NumPy's QR factorization."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._linalg.qr import compute_factor_update, orthogonalize_columns
from tests.linalg.matrices import compute_gram, make_diagonal, map_batch, multiply

pytestmark = pytest.mark.usefixtures("x64")


def compute_factor(rows):
    """Return the R factor of `rows` with a non-negative diagonal."""
    factor = map_batch(lambda a: np.linalg.qr(a, "r"), rows)
    return factor * np.sign(map_batch(np.diag, factor))[:, None]


@pytest.fixture
def factor(rng):
    return compute_factor(rng.normal(size=(6, 3, 5)))


@pytest.mark.parametrize("column_count", [1, 3])
def test_orthogonalize_columns_matches_qr(rng, column_count):
    matrix = rng.normal(size=(6, column_count, 5))
    Q, K, squared_norms = orthogonalize_columns(matrix)
    factor = compute_factor(matrix)
    diagonal = map_batch(np.diag, factor)
    assert_allclose(squared_norms, diagonal**2, 1e-12)
    assert_allclose(K, map_batch(np.linalg.inv, factor / diagonal[:, None]), 0, 1e-12)
    assert_allclose(Q, multiply(matrix, K), 0, 1e-12)
    assert_allclose(compute_gram(Q), make_diagonal(squared_norms), 0, 1e-12)


def test_zero_column_does_not_affect_the_others(rng):
    matrix = rng.normal(size=(6, 3, 5))
    matrix[:, 0] = 0
    Q, _, squared_norms = map(np.asarray, orthogonalize_columns(matrix))
    assert_array_equal(Q[:, :2], matrix[:, :2])
    assert_allclose(squared_norms[1:], map_batch(np.diag, compute_factor(matrix[:, 1:])) ** 2)


@pytest.mark.parametrize("row_count", [1, 4])
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_updated_factor_matches_qr_of_all_rows(rng, factor, row_count, scale):
    rows = rng.normal(size=(row_count, 3, 5))
    update = np.asarray(compute_factor_update(scale * factor, scale * rows)) / scale
    assert_allclose(factor + update, compute_factor(np.concatenate([factor, rows])), 0, 1e-13)


def test_zero_factor_is_updated_with_rank_deficient_rows(rng):
    rows = rng.normal(size=(4, 3, 5))
    rows[:, 0, 0], rows[:, 1, 1], rows[..., 2] = 0, rows[:, 0, 1], 0
    update = compute_factor_update(np.zeros((3, 3, 5)), rows)
    assert_allclose(compute_gram(update), compute_gram(rows), 0, 1e-13)
    assert (map_batch(np.diag, update) >= 0).all()


def test_small_update_has_full_relative_precision(rng, factor):
    rows = 1e-12 * rng.normal(size=(4, 3, 5))
    first_order = multiply(factor.swapaxes(0, 1), compute_factor_update(factor, rows))
    assert_allclose(first_order + first_order.swapaxes(0, 1), compute_gram(rows), 1e-11)


def test_dominant_row_does_not_reduce_the_precision_of_the_others(rng, factor):
    rows = rng.normal(size=(4, 3, 5))
    rows[2] *= 1e14
    # Householder QR is accurate in each row if the largest row is first.
    expected = compute_factor(np.concatenate([rows[[2, 0, 1, 3]], factor]))
    assert_allclose(factor + compute_factor_update(factor, rows), expected, 1e-11)


@pytest.mark.parametrize("case", ["plain", "zero_factor", "small_rows", "dependent_columns"])
def test_update_by_blocks_matches_gram_of_rows(rng, case):
    old_rows, rows = rng.normal(size=(200, 130, 2)), rng.normal(size=(40, 130, 2))
    if case == "dependent_columns":
        for array in old_rows, rows:
            array[:, 31], array[:, 64] = array[:, 5], 0
    factor = (case != "zero_factor") * map_batch(lambda a: np.linalg.qr(a, "r"), old_rows)
    factor *= np.copysign(1, map_batch(np.diag, factor))[:, None]
    rows *= 1e-12 if case == "small_rows" else 1
    update = np.asarray(compute_factor_update(factor, rows))
    assert not map_batch(lambda a: np.tril(a, -1), update).any()
    assert (map_batch(np.diag, factor + update) >= 0).all()
    first_order, expected = multiply(factor.swapaxes(0, 1), update), compute_gram(rows)
    increment = first_order + first_order.swapaxes(0, 1) + compute_gram(update)
    assert_allclose(increment, expected, 0, 1e-14 * expected.max())
