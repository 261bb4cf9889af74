"""Behavior common to `pcr`, `stepwise` and truncated `tls`: windows, accuracy and validation."""

import functools

import jax
import numpy as np
import pytest

import jaxtls
from tests import reference
from tests.reference.windows import refit_window
from tests.support.assertions import assert_each_matches, assert_same_fits, index_batch
from tests.support.families import DATA_FAMILIES, simulate_family
from tests.support.simulation import simulate_collinear_data

ESTIMATORS = {
    "pcr": (jaxtls.pcr, reference.pcr),
    "stepwise": (jaxtls.stepwise, reference.stepwise),
    "tls": tuple(
        functools.partial(function, noise="standardize", alpha=0.01)
        for function in (jaxtls.tls, reference.truncated_tls)
    ),
}
parametrize_estimator = pytest.mark.parametrize(
    ("estimator", "reference_estimator"), ESTIMATORS.values(), ids=ESTIMATORS
)


@parametrize_estimator
def test_exponential_windows_match_reference_and_covariance_input(
    rng, estimator, reference_estimator
):
    (X, y), window = simulate_collinear_data(rng, (), 120, 3), jaxtls.Exponential(15, step=12)
    X[::7, 0] = np.nan
    fit = estimator(X, y, window=window)
    assert_each_matches(fit, lambda i: refit_window(reference_estimator, X, y, window, fit.rows[i]))
    assert_same_fits(estimator(jaxtls.covariance(X, y, window=window)), fit)


def test_sliding_pcr_under_vmap_matches_reference(rng, x64):
    (X, y), window = simulate_collinear_data(rng, (2,), 60, 3), jaxtls.Sliding(20)
    fit = jax.jit(jax.vmap(functools.partial(jaxtls.pcr, window=window)))(X, y)
    assert not fit.kept[:, :19].any()
    full_windows = index_batch(jax.device_get(fit), (1, slice(19, None)))
    assert_each_matches(
        full_windows, lambda i: refit_window(reference.pcr, X[1], y[1], window, 19 + i)
    )


@parametrize_estimator
@pytest.mark.parametrize("family", DATA_FAMILIES)
def test_float32_matches_svd_accuracy_and_rank(rng, estimator, reference_estimator, family):
    X, y, column_scales = simulate_family(family, rng, np.float32, 15, 256, 3)
    fit, errors = estimator(X, y), []
    for i in range(15):
        expected = reference_estimator(X[i].astype(float), y[i].astype(float))
        assert fit.rank[i] == expected.rank
        scales = {"coef": column_scales[:-1], "stderr": column_scales[:-1], "sigma": 1}
        errors.append(
            [
                [
                    np.abs((getattr(actual, field) - getattr(expected, field)) * scale).max()
                    / np.abs(getattr(expected, field) * scale).max()
                    for field, scale in scales.items()
                ]
                for actual in (index_batch(fit, i), reference_estimator(X[i], y[i]))
            ]
        )
    error, svd_error = np.median(errors, axis=0)
    assert (error < 10 * np.maximum(svd_error, np.finfo(np.float32).eps)).all()


@parametrize_estimator
def test_float32_rank_matches_float64_on_million_rows_at_any_noise(
    rng, estimator, reference_estimator
):
    signal = rng.normal(size=(4, 1_000_000, 2)) @ [[1, 1, 0, 1], [0, 0, 1, -1]]
    noise = np.array([1, 0.1, 1e-2, 1e-3])[:, None, None] * rng.normal(size=signal.shape)
    Z = (signal / signal.std(axis=1, keepdims=True) + noise).astype(np.float32)
    fit = estimator(Z[..., :3], Z[..., 3])
    for i, rows in enumerate(Z.astype(float)):
        expected = reference_estimator(rows[:, :3], rows[:, 3])
        assert fit.rank[i] == expected.rank
        np.testing.assert_allclose(fit.coef[i], expected.coef, atol=1e-3)


fit_equal_noise = functools.partial(jaxtls.tls, noise="equal")


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (jaxtls.pcr, {"alpha": 0}, "alpha must be a number between 0 and 1"),
        (jaxtls.pcr, {"alpha": np.nan}, "alpha must be a number between 0 and 1"),
        (jaxtls.pcr, {"rank": 4}, "from 0 to the 3 columns"),
        (jaxtls.pcr, {"rank": 2, "alpha": 0.05}, "both rank"),
        (jaxtls.pcr, {"multi_output": True}, "as channels"),
        (fit_equal_noise, {"alpha": 5}, "5% as 0.05"),
        (fit_equal_noise, {"rank": -1}, "from 0 to the 3 columns"),
        (fit_equal_noise, {"rank": 1.5}, "an integer"),
        (fit_equal_noise, {"rank": 2, "alpha": 0.05}, "both rank"),
        (fit_equal_noise, {"alpha": 0.01, "noise_tolerance": -1}, "noise_tolerance must be"),
        (jaxtls.stepwise, {"alpha_enter": 0.2}, "above alpha_remove"),
        (jaxtls.stepwise, {"alpha_remove": 1}, "alpha_remove must be"),
        (jaxtls.stepwise, {"force": [3]}, "indices from 0 to 2"),
        (jaxtls.stepwise, {"force": ["x0"]}, "indices from 0 to 2"),
        (jaxtls.stepwise, {"force": [True, False, True]}, "flatnonzero"),
    ],
)
def test_invalid_options_raise_value_error(estimator, options, message):
    with pytest.raises(ValueError, match=message):
        estimator(np.ones((9, 3)), np.ones(9), **options)
