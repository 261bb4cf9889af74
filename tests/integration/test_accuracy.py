"""Accuracy relative to an SVD, and coverage of the confidence intervals."""

import functools

import numpy as np
import pytest

import jaxtls
from tests import reference
from tests.support.accuracy import compute_error_ratio
from tests.support.assertions import index_batch
from tests.support.execution import parametrize_kernels
from tests.support.families import DATA_FAMILIES, simulate_family

FIT_COUNT = 15


@pytest.mark.parametrize("family", DATA_FAMILIES)
@pytest.mark.parametrize(
    ("kernels", "estimator", "n", "p"),
    [
        *[("cpu", "tls", 256, 3), ("cpu", "tls", 256, 8), ("cpu", "ols", 256, 3)],
        *[("gpu", "tls", 256, 3), ("gpu", "tls", 256, 8), ("gpu", "ols", 256, 3)],
        ("gpu", "tls", 64, 3),
    ],
    indirect=["kernels"],
)
def test_median_error_is_within_ten_times_svd_error(rng, dtype, kernels, estimator, n, p, family):
    X, y, column_scales = simulate_family(family, rng, dtype, FIT_COUNT, n, p)
    options = {"noise": column_scales} if estimator == "tls" else {}
    fit = getattr(jaxtls, estimator)(X, y, **options)
    assert fit.coef.dtype == dtype
    fit_svd = functools.partial(getattr(reference, estimator), **options)
    fits = [index_batch(fit, i) for i in range(FIT_COUNT)]
    noise = options.get("noise", np.eye(p + 1)[p])
    datasets = list(zip(X, y, strict=True))
    assert (compute_error_ratio(fits, datasets, column_scales, noise, fit_svd) < 10).all()


@pytest.mark.parametrize("family", DATA_FAMILIES)
@pytest.mark.parametrize(("estimator", "p"), [("tls", 3), ("tls", 8), ("ols", 3)])
def test_single_fit_median_error_is_within_ten_times_svd_error(rng, dtype, estimator, p, family):
    X, y, column_scales = simulate_family(family, rng, dtype, FIT_COUNT, 256, p)
    options = {"noise": column_scales} if estimator == "tls" else {}
    datasets = list(zip(X, y, strict=True))
    fits = [getattr(jaxtls, estimator)(*dataset, **options) for dataset in datasets]
    fit_svd = functools.partial(getattr(reference, estimator), **options)
    noise = options.get("noise", np.eye(p + 1)[p])
    assert (compute_error_ratio(fits, datasets, column_scales, noise, fit_svd) < 10).all()


@pytest.mark.parametrize("family", DATA_FAMILIES)
@parametrize_kernels("cpu", "gpu")
def test_wide_model_error_is_within_ten_times_svd_error(rng, family):
    # In two families only one row in 16 has a signal, and those rows must determine the model.
    X, y, column_scales = simulate_family(family, rng, np.float32, FIT_COUNT, 512, 30)
    fit = jaxtls.tls(X, y, noise=column_scales)
    fit_svd = functools.partial(reference.tls, noise=column_scales)
    fits = [index_batch(fit, i) for i in range(FIT_COUNT)]
    datasets = zip(X, y, strict=True)
    assert (compute_error_ratio(fits, datasets, column_scales, column_scales, fit_svd) < 10).all()


def test_float32_error_is_within_ten_eps_on_million_rows(rng):
    X, y, _ = simulate_family("offset", rng, np.float32, 1, 1_000_003, 2)
    fit = jaxtls.tls(X[0], y[0], noise="equal")
    expected = reference.tls(X[0].astype(float), y[0].astype(float), "equal")
    assert fit.count == 1_000_003
    for name in ("coef", "stderr", "sigma"):
        np.testing.assert_allclose(
            getattr(fit, name), getattr(expected, name), 10 * np.finfo("f4").eps
        )


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@parametrize_kernels("cpu", "gpu")
def test_float32_fit_is_scale_invariant_when_squares_overflow_or_underflow(rng, scale):
    X, y, column_scales = simulate_family("baseline", rng, np.float32, FIT_COUNT, 256, 3)
    fit = jaxtls.tls(X, y, noise=column_scales)
    scaled_fit = jaxtls.tls(X * scale, y * scale, noise=column_scales)
    assert scaled_fit.ok.all()
    np.testing.assert_allclose(scaled_fit.coef, fit.coef, rtol=1e-5)
    np.testing.assert_allclose(scaled_fit.sigma, fit.sigma * scale, rtol=1e-5)


@pytest.mark.parametrize(
    ("noise", "n"),
    [([0.1, 0.1, 0.1, 0.1], 30), ([0.5, 0, 0.2, 1], 200), ([1, 1, 1, 1], 200), ([0, 0, 0, 1], 12)],
)
def test_confidence_intervals_have_nominal_coverage(rng, dtype, noise, n):
    fit_count, coef = 4000, np.array([1, -0.5, 2])
    X, weights = rng.normal(size=(fit_count, 200, 3)) + 1, rng.uniform(0.5, 2, (fit_count, 200))
    Z = np.concatenate([X, (X @ coef + 3)[..., None]], axis=2)
    Z = (Z + noise * rng.normal(size=Z.shape) / np.sqrt(weights)[..., None]).astype(dtype)
    Z[:, n:] = np.nan
    estimator = functools.partial(jaxtls.tls, noise=noise) if any(noise[:3]) else jaxtls.ols
    fit = estimator(Z[..., :3], Z[..., 3], weights=weights)
    lower, upper = fit.conf_int()
    critical_value = (upper - fit.coef)[:, 0] / fit.stderr[:, 0]
    is_covered = np.column_stack(
        [
            (lower < coef) & (coef < upper),
            np.abs(fit.intercept - 3) < critical_value * fit.intercept_stderr,
        ]
    )
    np.testing.assert_allclose(is_covered.mean(axis=0), 0.95, atol=0.02)
    np.testing.assert_allclose(np.mean(fit.sigma**2), 1, atol=0.03)
