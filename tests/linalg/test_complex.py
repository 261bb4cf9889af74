"""Complex arrays as interleaved pairs, against NumPy's complex arithmetic."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._linalg.complex import (
    combine_pair_products,
    from_pairs,
    multiply_by_i,
    swap_pairs,
    to_pairs,
    to_real_form,
)

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def pairs(rng):
    return rng.normal(size=(4, 6))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "jax"])
def test_conversions_match_numpy_memory_layout(pairs, transform):
    values = pairs.view(complex)
    assert_array_equal(transform(to_pairs)(values), pairs, strict=True)
    assert_array_equal(transform(lambda a: from_pairs(a, -1))(pairs), values, strict=True)
    assert_array_equal(transform(lambda a: from_pairs(a, 0))(pairs.T), values.T, strict=True)


def test_swap_pairs_exchanges_components(pairs):
    assert_array_equal(jax.jit(swap_pairs)(pairs), pairs[[1, 0, 3, 2]])


def test_multiply_by_i_matches_complex_product(pairs):
    assert_array_equal(jax.jit(multiply_by_i)(pairs.T).T, (1j * pairs.view(complex)).view(float))


def test_real_form_matches_complex_product(rng, pairs):
    matrix = rng.normal(size=(3, 4))
    real_form = np.asarray(jax.jit(to_real_form)(matrix[..., None]))[..., 0]
    assert_allclose((pairs @ real_form).view(complex), pairs.view(complex) @ matrix.view(complex))


def test_combine_pair_products_conjugates_the_second_factor(rng, pairs):
    other = rng.normal(size=(4, 4))
    actual = jax.jit(lambda products: combine_pair_products(products, 0, 1))(pairs.T @ other)
    assert_allclose(actual, pairs.view(complex).T @ other.view(complex).conj())
