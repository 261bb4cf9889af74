"""Heteroskedasticity and autocorrelation consistent (HAC) standard errors."""

import numpy as np
import pytest
import statsmodels.api as sm

import jaxtls
from benchmarks.coverage import simulate_ar1
from jaxtls import HAC
from tests.support.simulation import simulate_data


def compute_statsmodels_hac(X, y, lags, weights):
    """Return the HAC covariance of one fit, computed by statsmodels.

    Missing rows get a weight of 0, which preserves the lags between the other rows.
    """
    weights = np.where(np.isnan(y), 0, weights)
    model = sm.WLS(np.nan_to_num(y), sm.add_constant(X, prepend=False), weights)
    return model.fit(cov_type="HAC", cov_kwds={"maxlags": int(lags)}).cov_params()


@pytest.mark.parametrize("lags", [0, 5, None])
def test_ols_hac_covariance_matches_statsmodels(rng, lags):
    X, weights = simulate_ar1(rng, 4, 100, 2) + 3, rng.uniform(0.5, 2, (4, 100))
    y = X @ [1, 2] + simulate_ar1(rng, 4, 100) * X[..., 0]
    y[1, 20:30], y[3] = np.nan, np.nan
    fit = jaxtls.ols(X, y, weights=weights, stderr=HAC(lags), cov=True)
    assert (fit.lags[:3] > 3).all() if lags is None else (fit.lags == lags).all()
    for i in range(3):
        expected = compute_statsmodels_hac(X[i], y[i], fit.lags[i], weights[i])
        np.testing.assert_allclose(fit.cov[i], expected, 1e-9)
        stderr = [*fit.stderr[i], fit.intercept_stderr[i]]
        np.testing.assert_allclose(stderr, np.sqrt(np.diag(expected)), 1e-9)
    assert np.isnan(fit.stderr[3]).all()


def test_tls_hac_restores_coverage_under_autocorrelation(rng):
    signal, noise = simulate_ar1(rng, 1500, 2000, 2), 0.5 * simulate_ar1(rng, 1500, 2000, 3)
    X, y = signal + noise[..., :2], signal @ [1, -0.5] + noise[..., 2]
    fit = jaxtls.tls(X, y, noise="equal", stderr=HAC())
    errors = fit.coef - [1, -0.5]
    assert 0.925 < np.mean(abs(errors) < 1.96 * fit.stderr) < 0.96
    assert np.mean(abs(fit.intercept) < 1.96 * fit.intercept_stderr) > 0.9
    assert np.mean(abs(errors) < 1.96 * jaxtls.tls(X, y, noise="equal").stderr) < 0.8


def test_complex_multi_output_hac_matches_sandwich_formula(rng):
    (X, Y), (X_imag, Y_imag) = (simulate_data(rng, p=1, output_count=2) for _ in range(2))
    X, Y = X + 1j * X_imag, Y + 1j * Y_imag
    fit = jaxtls.ols(X, Y, multi_output=True, stderr=HAC(1), cov=True)
    design = np.column_stack([X, np.ones(40)])
    scores = np.einsum("it,ta->tia", np.linalg.pinv(design), fit.residuals(X, Y))
    bartlett_kernel = np.eye(40) + (np.eye(40, k=1) + np.eye(40, k=-1)) / 2
    expected = np.einsum("tia,ts,sjb->iajb", scores, bartlett_kernel, scores.conj())
    np.testing.assert_allclose(fit.cov, expected, 1e-9)
    np.testing.assert_allclose(fit.stderr[0] ** 2, np.diag(expected[0, :, 0]).real, 1e-9)


def simulate_single_row_dummy(rng):
    """Return 4 data sets whose last regressor is 1 on one row, or 0 on one row for the last two."""
    X = simulate_ar1(rng, 4, 100, 2)
    X[..., 1] = np.arange(100) == 30
    X[2:, :, 1] = 1 - X[2:, :, 1]
    return X, X @ [1, 2] + 0.03 * simulate_ar1(rng, 4, 100)


@pytest.mark.parametrize("lags", [0, 5, None])
def test_coefficient_determined_by_one_row_has_classical_stderr(rng, lags):
    (X, y), weights = simulate_single_row_dummy(rng), rng.uniform(0.5, 2, (4, 100))
    fit = jaxtls.ols(X, y, weights=weights, stderr=HAC(lags), cov=True)
    for i in range(4):
        is_classical = np.array([False, True, i >= 2])
        classical = sm.WLS(y[i], sm.add_constant(X[i], prepend=False), weights[i]).fit().bse
        hac_cov = compute_statsmodels_hac(X[i], y[i], fit.lags[i], weights[i])
        expected = np.where(is_classical, classical, np.sqrt(np.diag(hac_cov)))
        np.testing.assert_allclose([*fit.stderr[i], fit.intercept_stderr[i]], expected, 1e-9)
        np.testing.assert_allclose(np.diag(fit.cov[i]), expected**2, 1e-9)
        block = np.ix_(~is_classical, ~is_classical)
        np.testing.assert_allclose(fit.cov[i][block], hac_cov[block], 1e-9)
        assert np.linalg.eigvalsh(fit.cov[i]).min() > 0


def test_tls_single_row_dummy_has_classical_stderr(rng):
    X, y = simulate_single_row_dummy(rng)
    X += 0.005 * rng.normal(size=X.shape)
    y[1] = np.nan
    options = {"noise": [0.005, 0.005, 0.03]}
    fit, classical = jaxtls.tls(X, y, stderr=HAC(2), **options), jaxtls.tls(X, y, **options)
    np.testing.assert_allclose(fit.stderr[:, 1], classical.stderr[:, 1], 1e-9)
    np.testing.assert_allclose(fit.intercept_stderr[2:], classical.intercept_stderr[2:], 1e-9)
    assert fit.intercept_stderr[0] > 1.2 * classical.intercept_stderr[0]


def test_complex_single_row_pulse_has_classical_stderr(rng):
    X = np.where(np.arange(40) == 9, 2 + 1j, 0)[:, None]
    Y = X * [1j, 2] + rng.normal(size=(40, 2, 2)) @ [1, 1j]
    fit = jaxtls.ols(X, Y, multi_output=True, stderr=HAC(1), cov=True)
    residual_variance = np.delete(Y, 9, axis=0).var(axis=0, ddof=1)
    expected = residual_variance * (1 + 1 / 39) / 5
    np.testing.assert_allclose(fit.stderr[0] ** 2, expected, 1e-9)
    np.testing.assert_allclose(np.diag(fit.cov[0, :, 0]), expected, 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stderr": "hac"}, r"jaxtls.HAC\(\)"),
        ({"stderr": HAC(5)}, "more rows than lags"),
        ({"stderr": HAC(), "window": 3}, "whole records"),
        ({"robust": True, "rank": 1}, "full rank"),
    ],
)
def test_invalid_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        jaxtls.tls(np.ones((5, 2)), np.ones(5), noise="equal", **options)


def test_negative_lags_and_covariance_input_raise_value_error():
    with pytest.raises(ValueError, match="nonnegative integer"):
        HAC(-1)
    with pytest.raises(ValueError, match="Covariance lacks"):
        jaxtls.ols(jaxtls.Covariance.empty(1), stderr=HAC())
