"""LDL factorization, back substitution and inversion, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._linalg.ldl import back_substitute, factor_ldl, invert_normalized, invert_symmetric
from tests.linalg.matrices import (
    compute_gram,
    make_diagonal,
    make_positive_definite,
    map_batch,
    multiply,
)

pytestmark = pytest.mark.usefixtures("x64")

TILE_SIZE = 3
# The loop handles 4 columns, the library 25, and the platform selects the algorithm for 14.
# The fallback for 70 works on blocks.
SIZES = [1, 4, 14, 25, 70]


def make_thresholds(matrix):
    return 1e-12 * map_batch(np.diag, matrix)


def make_rank_deficient(rng, size):
    """Return Gram matrices with a dependent column 1, a zero column 0, a dependent last column."""
    rows = rng.normal(size=(4 * size, size, TILE_SIZE))
    rows[:, 1, 0], rows[:, 0, 1], rows[:, -1, 2] = 3 * rows[:, 0, 0], 0, rows[:, :-1, 2].sum(axis=1)
    return compute_gram(rows)


@pytest.mark.parametrize("size", SIZES)
def test_factor_ldl_matches_cholesky(rng, size):
    matrix = make_positive_definite(rng, size, TILE_SIZE)
    unit_upper, pivots = factor_ldl(matrix, make_thresholds(matrix))
    factor = map_batch(scipy.linalg.cholesky, matrix)
    diagonal = map_batch(np.diag, factor)
    assert_allclose(pivots, diagonal**2, 1e-12)
    assert_allclose(unit_upper, factor / diagonal[:, None], 0, 1e-12)


@pytest.mark.parametrize("size", SIZES[1:])
def test_factor_ldl_zeroes_the_pivots_of_dependent_columns(rng, size):
    matrix = make_rank_deficient(rng, size)
    unit_upper, pivots = map(np.asarray, factor_ldl(matrix, make_thresholds(matrix)))
    for fit, column in enumerate([1, 0, size - 1]):
        assert_array_equal(np.flatnonzero(pivots[:, fit] == 0), [column])
        assert_array_equal(unit_upper[column, :, fit], np.eye(size)[column])
    assert_allclose(compute_gram(np.sqrt(pivots)[:, None] * unit_upper), matrix, 0, 1e-10)


def test_factor_ldl_without_fallback_fails_only_for_a_leading_zero_pivot(rng):
    matrix = make_rank_deficient(rng, 25)
    factors = factor_ldl(matrix, make_thresholds(matrix), has_fallback=False)
    unit_upper, pivots = map(np.asarray, factors)
    assert_array_equal(pivots[:, :2], 0)
    assert_array_equal(unit_upper[..., :2], make_diagonal(np.ones((25, 2))))
    product = compute_gram(np.sqrt(pivots)[:, None] * unit_upper)
    assert_allclose(product[..., 2], matrix[..., 2], 0, 1e-10)


@pytest.mark.parametrize("size", SIZES)
def test_back_substitute_matches_scipy(rng, size):
    upper = map_batch(scipy.linalg.cholesky, make_positive_definite(rng, size, TILE_SIZE))
    rhs = rng.normal(size=(size, 2, TILE_SIZE))
    expected = map_batch(scipy.linalg.solve_triangular, upper, rhs)
    assert_allclose(back_substitute(upper, rhs), expected, 0, 1e-12)


@pytest.mark.parametrize("size", SIZES)
def test_inverse_matches_numpy_or_is_nan_if_indefinite(rng, size):
    matrix = make_positive_definite(rng, size, TILE_SIZE)
    matrix[-1, -1, 0] = -1
    inverse = np.asarray(invert_normalized(matrix))
    assert np.isnan(inverse[..., 0]).any()
    assert_allclose(inverse[..., 1:], map_batch(np.linalg.inv, matrix[..., 1:]), 0, 1e-12)


@pytest.mark.parametrize("size", [1, 4])
def test_invert_symmetric_and_its_tangent_allow_any_scale(rng, size):
    matrix, tangent = (make_positive_definite(rng, size, TILE_SIZE) for _ in range(2))
    scale = 10.0 ** rng.integers(-30, 30, (size, TILE_SIZE))
    scale = scale[:, None] * scale
    differentiate = jax.jit(lambda a, da: jax.jvp(invert_symmetric, (a,), (da,)))
    inverse, inverse_tangent = differentiate(matrix * scale, tangent * scale)
    expected = map_batch(np.linalg.inv, matrix)
    assert_allclose(np.asarray(inverse) * scale, expected, 0, 1e-12)
    assert_allclose(
        np.asarray(inverse_tangent) * scale, -multiply(expected, tangent, expected), 0, 1e-12
    )
