"""Ordinary least squares against the reference, on full-rank and degenerate problems."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtls
from jaxtls import Status
from tests import reference
from tests.support.assertions import assert_matches, index_batch
from tests.support.execution import parametrize_kernels
from tests.support.simulation import simulate_data


@pytest.mark.parametrize(
    ("n", "p", "output_count", "intercept"),
    [(40, 3, 2, True), (1500, 7, None, False), (90, 30, None, True)],
)
def test_all_fields_match_reference_with_weights_and_gaps(rng, n, p, output_count, intercept):
    X, y = simulate_data(rng, (2,), n, p, output_count)
    weights = rng.uniform(0.1, 10, n)
    X[0, 1, 0], y[1, 5], weights[6] = np.nan, np.nan, 0
    fit = jaxtls.ols(
        X, y, weights=weights, intercept=intercept, multi_output=bool(output_count), cov=True
    )
    assert fit.ok.all()
    for i in range(2):
        assert_matches(index_batch(fit, i), reference.ols(X[i], y[i], weights, intercept))


@parametrize_kernels("default", "cpu")
def test_four_point_statistics_match_closed_form():
    fit = jaxtls.ols([0, 1, 2, 3], [0, 1, 1, 2])
    actual = [*fit.coef, fit.intercept, fit.sigma**2, *fit.stderr, fit.r2]
    np.testing.assert_allclose(actual, [0.6, 0.1, 0.1, 0.02**0.5, 0.9], rtol=1e-13)


def test_status_and_estimates_degrade_with_row_count():
    t = np.arange(4.0)
    y = np.where(t < np.array([[4], [2], [1], [0]]), 1 + 2 * t, np.nan)
    fit = jaxtls.ols(t[None, :, None], y)
    assert fit.status.tolist() == [Status.OK, Status.OK, Status.RANK_DEFICIENT, Status.TOO_FEW_ROWS]
    np.testing.assert_allclose(fit.coef[:, 0], [2, 2, 0, np.nan])
    np.testing.assert_allclose(fit.intercept, [1, 1, 1, np.nan])
    np.testing.assert_allclose(fit.stderr[:, 0], [0, np.nan, np.nan, np.nan], atol=1e-15)
    assert np.isnan(fit.predict(t)[3]).all()


@given(st.integers(0, 2**32 - 1), st.integers(1, 3))
@parametrize_kernels("default", "cpu", "gpu")
def test_collinear_columns_give_minimum_norm_solution_in_input_units(seed, rank):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, rank)) @ rng.normal(size=(rank, 4)) * 10 ** rng.uniform(-1, 1, 4)
    y = rng.normal(size=30)
    fit = jaxtls.ols(X, y, cov=True)
    assert fit.status == Status.RANK_DEFICIENT
    assert_matches(fit, reference.ols(X, y, rank=rank), 1e-8)


@parametrize_kernels("default", "cpu", "gpu")
def test_rank_is_invariant_to_column_scale(rng):
    X, y = simulate_data(rng, n=30, p=4)
    X *= [1e-30, 1, 1e30, 1]
    fit = jaxtls.ols(X, y, cov=True)
    assert fit.ok
    np.testing.assert_allclose(fit.coef, reference.ols(X, y).coef, rtol=1e-10)


@parametrize_kernels("default", "cpu", "gpu")
def test_constant_and_shifted_duplicate_columns_do_not_add_rank(rng):
    X, y = simulate_data(rng, n=30, p=4)
    X[:, 1], X[:, 3] = 0.1, X[:, 0] + 273.15
    fit, reduced_fit = jaxtls.ols(X, y, cov=True), reference.ols(X[:, [0, 2]], y)
    assert (fit.status, fit.rank) == (Status.RANK_DEFICIENT, 2)
    half_coef = reduced_fit.coef[0] / 2
    np.testing.assert_allclose(fit.coef, [half_coef, 0, reduced_fit.coef[1], half_coef], atol=1e-11)


@parametrize_kernels("default", "cpu", "gpu")
def test_underdetermined_fit_matches_pseudoinverse(rng):
    X, y = simulate_data(rng, n=30, p=4)
    y[3:] = np.nan
    fit = jaxtls.ols(X, y, cov=True)
    assert (fit.status, fit.rank, fit.dof) == (Status.RANK_DEFICIENT, 2, 0)
    expected = np.linalg.pinv(X[:3] - X[:3].mean(axis=0), rtol=1e-10) @ y[:3]
    np.testing.assert_allclose(fit.coef, expected, rtol=1e-11)


@parametrize_kernels("default", "cpu")
def test_float32_resolves_nearly_collinear_columns(rng):
    x = rng.normal(size=1000)
    X = np.column_stack([x, x + 1e-4 * rng.normal(size=1000)]).astype(np.float32)
    fit = jaxtls.ols(X, (X.astype(float) @ [1, 2]).astype(np.float32))
    assert fit.ok
    assert fit.coef.dtype == np.float32
    np.testing.assert_allclose(fit.coef, [1, 2], atol=1e-3)
