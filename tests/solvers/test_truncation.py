"""Truncated total least squares, and `spectrum`."""

import numpy as np
import pytest

import jaxtls
from jaxtls import Status
from tests import reference
from tests.support.assertions import assert_each_matches, assert_matches, index_batch
from tests.support.datasets import load_expected, load_table
from tests.support.simulation import simulate_collinear_data

NOISE_COVARIANCE = 0.3 + np.diag([1, 2, 0.5, 1, 1, 1.5, 1])


@pytest.mark.parametrize(
    ("n", "p", "output_count", "options"),
    [
        (60, 4, None, {"noise": "standardize", "rank": 2, "intercept": False}),
        (60, 5, 2, {"noise": NOISE_COVARIANCE, "alpha": 0.01, "noise_tolerance": 0.25}),
        (20, 27, None, {"noise": np.linspace(1, 2, 28), "rank": 5}),
    ],
)
def test_truncated_tls_matches_reference(rng, n, p, output_count, options):
    X, y = simulate_collinear_data(rng, (12,), n, p, output_count)
    weights = rng.uniform(0.5, 2, (12, n))
    X[1, ::5, 0] = np.nan
    noise = {"noise": jaxtls.Correlated(NOISE_COVARIANCE)} if output_count else {}
    fit = jaxtls.tls(
        X, y, weights=weights, cov=True, multi_output=bool(output_count), **options | noise
    )
    assert_each_matches(
        fit, lambda i: reference.truncated_tls(X[i], y[i], weights=weights[i], **options), 1e-8
    )


def simulate_rank_three_data(rng, fit_count, n=200):
    """Return X with six columns and signal rank 3, y, and the minimum-norm coefficients.

    The signal-to-noise ratios of the components are 30, 10 and 3.
    """
    axes = np.linalg.qr(rng.normal(size=(fit_count, 6, 3)))[0].swapaxes(1, 2)
    X = (rng.normal(size=(fit_count, n, 3)) * np.sqrt([30, 10, 3])) @ axes
    coef = axes.sum(axis=1) / 3**0.5
    y = np.vecdot(X, coef[:, None]) + rng.normal(size=(fit_count, n))
    return X + rng.normal(size=X.shape), y, coef


def test_rank_selection_recovers_signal_rank(rng):
    X, y, coef = simulate_rank_three_data(rng, 2000)
    fit = jaxtls.tls(X, y, noise="equal", alpha=0.01)
    assert (fit.rank == 3).mean() > 0.95
    tls_error, ols_error = (
        np.median(np.linalg.norm(result.coef - coef, axis=1)) for result in (fit, jaxtls.ols(X, y))
    )
    assert tls_error < ols_error / 2
    lower, upper = fit.conf_int()
    assert ((lower < coef) & (coef < upper)).mean() == pytest.approx(0.95, abs=0.02)
    for i in [*range(5), *np.flatnonzero(fit.rank != 3)[:5]]:
        assert_matches(
            index_batch(fit, i), reference.truncated_tls(X[i], y[i], "equal", alpha=0.01)
        )

    # Slightly misspecified noise fails the sphericity test, so the stability check limits the rank.
    fit = jaxtls.tls(X * rng.uniform(0.9, 1.1, (2000, 1, 6)), y, noise="equal", alpha=0.01)
    assert (fit.rank == 3).mean() > 0.9

    # With fewer rows than columns, the zero singular values must not be treated as noise.
    X, y, _ = simulate_rank_three_data(rng, 2000)
    X = X[..., :1] * np.ones(6) * 30 + rng.normal(size=X.shape)
    X[:, 6:] = np.nan
    fit = jaxtls.tls(X, X[..., 0] + rng.normal(size=y.shape), noise="equal", alpha=0.01)
    assert (fit.rank == 1).mean() > 0.9


def test_degenerate_inputs_give_expected_status_and_rank(rng, dtype):
    t = rng.normal(size=(7, 50, 1)) + 3
    X, y = t * [1, 2, 2], 9 * t[..., 0]
    X[1] = rng.normal(size=(50, 3))
    y[1] = X[1] @ [1, 2, 3]
    X[2], y[2] = rng.normal(size=(50, 3)), rng.normal(size=50)
    X[3, :, :2] = rng.normal(size=(50, 2))
    y[3] = X[3, :, :2] @ [1, 2] + 0.01 * rng.normal(size=50)
    X[3, :, 2] = X[3, :, 1]
    y[5], y[6, 0] = np.nan, np.inf
    noise = np.ones((7, 4))
    noise[4, :2] = 0
    fit = jaxtls.tls(X.astype(dtype), y.astype(dtype), noise=noise, alpha=0.01)
    assert [Status(code).name for code in fit.status] == [
        *("OK", "OK", "WEAK", "NONGENERIC", "NO_SOLUTION", "TOO_FEW_ROWS", "BAD_VALUE")
    ]
    assert fit.rank[:4].tolist() == [1, 3, 0, 2]
    np.testing.assert_allclose(fit.coef[:3], [[1, 2, 2], [1, 2, 3], [0, 0, 0]], rtol=1e-5)
    np.testing.assert_allclose(fit.coef[3], [1, 1, 1], atol=0.01)


def test_exact_and_noise_dominated_columns_match_reference(rng, dtype):
    X, y = (np.stack([a] * 3) for a in simulate_collinear_data(rng, (), 50, 4))
    y[1] *= 1e-3
    noise = np.array([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 1, 1]])
    fit = jaxtls.tls(X.astype(dtype), y.astype(dtype), noise=noise, rank=2)
    for i in (0, 1):
        expected = reference.truncated_tls(X[i], y[i], np.maximum(noise[i], 1e-5), rank=2)
        # An SVD computes the normal vector to an absolute error of a few eps, however small the
        # coefficients are.
        assert_matches(index_batch(fit, i), expected, 1e-3 if dtype is np.float32 else 1e-8)
    # The rank cannot be less than the number of exact columns.
    assert fit.status[2] == Status.NO_SOLUTION


def test_slicot_spectrum_matches_published_results():
    dataframe, published = load_table("slicot_tls"), load_expected("slicot_tls")["published"]
    spectrum = jaxtls.spectrum(dataframe.iloc[:, :3], dataframe["b"], intercept=False)
    np.testing.assert_allclose(spectrum.singular_values, published["singular_values"], atol=5e-5)
    np.testing.assert_allclose(spectrum.vectors[:, -1], published["null_vector"], atol=5e-5)


@pytest.mark.parametrize(("p", "scale"), [(3, False), (8, True), (27, False)])
def test_spectrum_matches_numpy_svd(rng, p, scale):
    X = simulate_collinear_data(rng, (4,), 60, p)[0] * np.geomspace(1, 100, p)
    X[1, :, 1], X[2, :, 1], X[3, 0, 0] = X[1, :, 0], 0.7, np.inf
    spectrum = jaxtls.spectrum(X, scale=scale)
    assert spectrum.rank.tolist() == [p, p - 1, p - 1, 0]
    assert spectrum.ok.tolist() == [True, True, True, False]
    Z = X[:3] - X[:3, :1]
    Z -= Z.mean(axis=1, keepdims=True)
    Z /= np.maximum(np.linalg.norm(Z, axis=1, keepdims=True), 1e-300) if scale else 1
    s, V = spectrum.singular_values[:3], spectrum.vectors[:3]
    np.testing.assert_allclose(s, np.linalg.svdvals(Z), atol=1e-13 * s.max())
    np.testing.assert_allclose(V.mT @ V, np.tile(np.eye(p), (3, 1, 1)), atol=1e-13)
    np.testing.assert_allclose(np.linalg.norm(Z @ V, axis=1), s, atol=1e-13 * s.max())
    np.testing.assert_allclose(spectrum.condition, [np.linalg.cond(Z[0]), np.inf, np.inf, np.nan])
