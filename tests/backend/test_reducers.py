"""Variadic reductions of the last axis, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.reducers import max_rows, reduce_mapped_rows, sum_products, sum_variadic

pytestmark = pytest.mark.usefixtures("x64")
parametrize_row_count = pytest.mark.parametrize("row_count", [1, 2, 301])


@parametrize_row_count
@pytest.mark.parametrize("term_count", [1, 3])
def test_sum_variadic_matches_numpy(rng, row_count, term_count):
    terms = rng.normal(size=(term_count, 4, row_count))
    terms[0, :2, -1] = np.nan, np.inf
    assert_allclose(jax.jit(sum_variadic)(*terms), terms.sum(axis=-1), 0, 1e-12, strict=True)


@parametrize_row_count
def test_max_rows_matches_numpy(rng, row_count):
    terms = rng.integers(2**31, size=(2, 4, row_count), dtype=np.int32)
    terms[0, 0] = 0
    assert_array_equal(jax.jit(max_rows)(terms), terms.max(axis=-1), strict=True)


@parametrize_row_count
def test_reduce_mapped_rows_maps_each_row_exactly_once(rng, row_count):
    # No term is 0 for arguments of 0, and there are more float arguments than float results.
    def compute_terms(pair, c, counts, mask):
        return [pair[0] * pair[1] + c + 1], [counts + 1, mask.astype(np.int32) + 2]

    a, b, c = rng.normal(size=(3, 4, row_count))
    arguments = (a, b), c, rng.integers(1000, size=a.shape, dtype=np.int32), a > 0
    sums, maxima = jax.jit(lambda *a: reduce_mapped_rows(compute_terms, *a))(*arguments)
    sum_terms, max_terms = compute_terms(*arguments)
    assert_allclose(sums, np.sum(sum_terms, axis=-1), 0, 1e-11)
    assert_array_equal(maxima, np.max(max_terms, axis=-1))


@parametrize_row_count
@pytest.mark.parametrize("magnitude_count", [0, 2])
def test_sum_products_matches_numpy(rng, row_count, magnitude_count):
    factors = rng.normal(size=(3, 4, row_count))
    magnitudes = rng.integers(1000, size=(magnitude_count, 4, row_count))
    pairs = [(0, 0), (0, 1), (2, 1), (2, 2)]
    sums, maxima = jax.jit(lambda a, b: sum_products(a, b, pairs))([*factors], [*magnitudes])
    assert_allclose(sums, [np.vecdot(factors[i], factors[j]) for i, j in pairs], 0, 1e-11)
    assert_array_equal(np.reshape(maxima, (-1, 4)), magnitudes.max(axis=-1))


def test_cuda_lowering_has_no_nested_reduction():
    terms = np.zeros((3, 4, 9))
    traced = jax.jit(sum_variadic).trace(*terms)
    cuda, cpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "cpu"))
    assert cuda.count("stablehlo.reduce(") == 1
    assert cpu.count("stablehlo.reduce(") > 1
