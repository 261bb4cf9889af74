"""Sums and transforms along the row axis, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.matmul import MAX_UNROLLED_TERMS
from jaxtls._linalg.reductions import (
    cumsum_rows,
    sum_rows,
    sum_rows_together,
    transform_columns,
    transform_rows,
)

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("column_count", [1, 3, MAX_UNROLLED_TERMS + 1])
def test_transforms_match_einsum(rng, column_count):
    matrix, columns = rng.normal(size=(2, column_count, 5)), rng.normal(size=(column_count, 5, 7))
    expected = np.einsum("jkb,kbn->jbn", matrix, columns)
    assert_allclose(jax.jit(transform_rows)(matrix, columns), expected, 0, 1e-13)
    assert_allclose(jax.jit(transform_columns)(matrix, list(columns)), expected, 0, 1e-13)


@pytest.mark.parametrize("row_count", [1, 37, 20_000])
def test_sums_and_their_tangents_match_numpy(rng, row_count):
    terms, tangents = rng.normal(size=(2, 2, 3, row_count))
    differentiate = jax.jit(lambda a, da: jax.jvp(sum_rows_together, a, da))
    sums, sum_tangents = differentiate(list(terms), list(tangents))
    assert_allclose(sums, terms.sum(axis=-1), 0, 1e-10)
    assert_allclose(sum_tangents, tangents.sum(axis=-1), 0, 1e-10)


def test_long_float32_sum_keeps_its_precision():
    terms = np.full((2, 10**6), 0.1, np.float32)
    assert_allclose(jax.jit(sum_rows)(terms), terms.sum(axis=-1, dtype=np.float64), 1e-5)


@pytest.mark.parametrize("shape", [(1,), (3, 16), (2, 3, 37)], ids=str)
def test_cumsum_rows_matches_numpy(rng, shape):
    terms = rng.integers(-9, 9, shape).astype(np.float32)
    assert_array_equal(jax.jit(cumsum_rows)(terms), terms.cumsum(axis=-1), strict=True)
