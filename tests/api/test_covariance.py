"""`covariance`, and fits computed from a `Covariance`."""

import numpy as np
import pytest

import jaxtls
from tests import reference
from tests.support.assertions import assert_matches, index_batch
from tests.support.execution import parametrize_kernels
from tests.support.simulation import simulate_data


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    X, y = simulate_data(rng, (5,), p=2, output_count=2)
    weights = rng.uniform(0.5, 2, 40)
    X[1, 10:, 0], y[2, 1:], y[3], X[4, 0, 0] = np.nan, np.nan, np.nan, np.inf
    return X, y, weights, jaxtls.covariance(X, y, weights=weights, multi_output=True)


def test_covariance_fields_match_numpy(dataset):
    X, y, weights, state = dataset
    np.testing.assert_array_equal(state.count, [40, 10, 1, 0, 40])
    for i, n in enumerate((40, 10)):
        Z, w = np.hstack([X[i, :n], y[i, :n]]), weights[:n]
        mean = np.average(Z, 0, w)
        np.testing.assert_allclose(state.mean[i], mean, 1e-14)
        np.testing.assert_allclose(state.matrix[i], np.cov(Z.T, aweights=w), 1e-12)
        R = np.linalg.qr((Z - mean) * np.sqrt(w)[:, None], mode="r")
        np.testing.assert_allclose(state.factor[i], R * np.sign(np.diag(R))[:, None], 1e-11)
    assert np.isnan(state.matrix[2:]).all()
    assert np.isnan(state.mean[3:]).all()


@pytest.mark.parametrize("intercept", [True, False])
def test_fits_from_covariance_match_fits_from_rows(dataset, intercept):
    X, y, weights, state = dataset
    tls_fit = jaxtls.tls(state, noise=[1, 2, 1, 1], intercept=intercept, cov=True)
    ols_fit = jaxtls.ols(state, intercept=intercept, cov=True)
    assert [jaxtls.Status(code).name for code in tls_fit.status[2:]] == ["TOO_FEW_ROWS"] * 2 + [
        "BAD_VALUE"
    ]
    for i in range(2):
        assert_matches(
            index_batch(tls_fit, i), reference.tls(X[i], y[i], [1, 2, 1, 1], weights, intercept)
        )
        assert_matches(index_batch(ols_fit, i), reference.ols(X[i], y[i], weights, intercept))


@parametrize_kernels("cpu", "gpu")
def test_float32_matrix_is_accurate_with_large_offset(rng):
    Z = (50_000 + rng.normal(size=(1000, 2))).astype(np.float32)
    matrix = jaxtls.covariance(Z[:, 0], Z[:, 1]).matrix
    assert matrix.dtype == np.float32
    np.testing.assert_allclose(matrix, np.cov(Z.T.astype(float)), atol=1e-6)


def test_mean_of_single_row_equals_that_row(rng):
    X, y = rng.normal(size=(20, 1, 2)), rng.normal(size=(20, 1))
    state = jaxtls.covariance(X, y)
    np.testing.assert_array_equal(state.count, 1)
    np.testing.assert_array_equal(state.mean, np.column_stack([X[:, 0], y]))


@pytest.mark.parametrize("row_count", [2, 3])
@parametrize_kernels("cpu", "gpu")
def test_rank_deficient_rows_with_an_offset_are_not_bad_values(rng, dtype, row_count):
    X, y = (array.astype(dtype) for array in simulate_data(rng, (5000,), n=24, p=2, offset=1000))
    weights = rng.uniform(0.1, 10, y.shape).astype(dtype)
    y[:, row_count:] = np.nan
    state = jaxtls.covariance(X, y, weights=weights)
    expected = np.average(y[:, :row_count], axis=1, weights=weights[:, :row_count])
    np.testing.assert_allclose(state.mean[:, -1], expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("options", [{}, {"noise": "equal"}], ids=["ols", "tls"])
def test_exact_data_with_a_large_offset_has_status_ok(rng, options):
    counter = rng.integers(1, 10, (2000, 100)).cumsum(axis=1).astype(float)
    fit = (jaxtls.tls if options else jaxtls.ols)(counter[..., None], counter + 1.7e15, **options)
    assert fit.ok.all()
    np.testing.assert_allclose(fit.coef, 1, 1e-14)
