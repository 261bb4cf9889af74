"""Complex data in `tls`, `ols` and `covariance`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtls
from jaxtls import Status
from tests.reference.complex import fit_complex
from tests.support.assertions import assert_each_matches, assert_matches, index_batch
from tests.support.finite_differences import assert_derivatives


def sample_complex_normal(rng, *shape):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(2)


def simulate_complex_data(rng, fit_count, n=40, p=2, d=1, noise_std=0.2):
    """Return X, y and the true coefficients.

    The real and imaginary parts of X are correlated and have different variances.
    """
    X, coef = sample_complex_normal(rng, fit_count, n, p), sample_complex_normal(rng, p, d) + 1
    X = X + X.real * (1 + 1j) + (2 - 1j)
    y = X @ coef + 3j + noise_std * sample_complex_normal(rng, fit_count, n, d)
    return X + noise_std * sample_complex_normal(rng, *X.shape), y, coef


def test_coefficient_is_not_conjugated():
    x = np.array([1, 1j, 2, 1 - 1j])
    fit = jaxtls.tls(x, (2 + 3j) * x, noise="equal")
    assert fit.coef == pytest.approx([2 + 3j], abs=1e-14)
    assert fit.residuals(x, (2 + 3j) * x) == pytest.approx(0, abs=1e-14)
    assert "x0 imag" in fit.summary()


def test_multi_output_with_correlated_noise_weights_and_gaps_matches_reference(rng):
    X, y, _ = simulate_complex_data(rng, 4, d=2)
    noise_samples, weights = sample_complex_normal(rng, 4, 9), rng.uniform(0.5, 2, (4, 40))
    X[1, 3, 0], y[2, 5, 1] = np.nan, complex(1, np.nan)
    options = {"weights": weights, "multi_output": True, "cov": True}
    fit = jaxtls.tls(X, y, noise=jaxtls.Correlated(np.cov(noise_samples)), **options)
    assert_each_matches(fit, lambda i: fit_complex(X[i], y[i], np.cov(noise_samples), weights[i]))
    assert_each_matches(
        jaxtls.ols(X, y, **options), lambda i: fit_complex(X[i], y[i], None, weights[i])
    )


def test_intervals_have_nominal_coverage_and_invalid_fits_are_flagged(rng):
    X, y, coef = simulate_complex_data(rng, 4000, noise_std=0.5)
    X[0, 0, 0], X[1, :, 1], y[2, 2:] = np.inf, 1j * X[1, :, 0], np.nan
    fit = jaxtls.tls(X, y[..., 0], noise=[1, 1, 1], cov=True)
    assert list(fit.status[:3]) == [Status.BAD_VALUE, Status.NONGENERIC, Status.TOO_FEW_ROWS]
    assert fit.coef[1, 1] == pytest.approx(-1j * fit.coef[1, 0])
    fit = index_batch(fit, slice(3, None))
    assert_matches(index_batch(fit, 0), fit_complex(X[3], y[3, :, 0], np.eye(3)))

    lower, upper = fit.conf_int()
    for get_component in np.real, np.imag:
        is_covered = (get_component(lower) < get_component(coef.T)) & (
            get_component(coef.T) < get_component(upper)
        )
        assert is_covered.mean() == pytest.approx(0.95, abs=0.012)
    null_fit = type(fit)(**vars(fit) | {"coef": fit.coef - coef.T})
    assert (null_fit.pvalue < 0.05).mean() == pytest.approx(0.05, abs=0.012)


def test_complex64_is_accurate_at_low_noise(rng):
    X, y, _ = simulate_complex_data(rng, 4, noise_std=1e-4)
    X, y = X.astype(np.complex64), y[..., 0].astype(np.complex64)
    fit = jaxtls.ols(jnp.asarray(X), jnp.asarray(y), intercept=False)
    assert (fit.coef.dtype, fit.stderr.dtype) == (np.complex64, np.float32)
    complex128_data = X.astype(complex), y.astype(complex)
    assert_each_matches(
        fit,
        lambda i: fit_complex(complex128_data[0][i], complex128_data[1][i], intercept=False),
        1e-5,
    )
    np.testing.assert_allclose(fit.predict(X), np.einsum("bnp,bp->bn", X, fit.coef), 1e-5)
    assert np.isfinite(fit.conf_int()[0]).all()


def test_rank_test_respects_alpha(rng):
    Z = sample_complex_normal(rng, 4000, 30, 1) * [3, 3j, 2 + 2j] + 0.1 * sample_complex_normal(
        rng, 4000, 30, 3
    )
    fit = jaxtls.tls(Z[..., :2], Z[..., 2], noise="equal", alpha=0.05, noise_tolerance=0)
    # The stability check also drops most second components that contain only noise.
    assert 0 < (fit.rank == 2).mean() < 0.06
    assert fit.rank.min() == 1
    expected = np.linalg.pinv([[3, 3j]])[:, 0] * (2 + 2j)
    np.testing.assert_allclose(fit.coef[fit.rank == 1].mean(axis=0), expected, atol=1e-3)


def test_streaming_and_windowed_fits_match_reference(rng):
    (X,), (y,), _ = simulate_complex_data(rng, 1, p=1)
    y, Z = y[:, 0], np.column_stack([X, y])
    state = jaxtls.Covariance.empty(1).update(X[:-1], y[:-1]).update_row(X[-1], y[-1])
    np.testing.assert_allclose(state.mean, Z.mean(axis=0))
    np.testing.assert_allclose(state.matrix, np.cov(Z.T))
    centered = Z - Z.mean(axis=0)
    cholesky = np.linalg.cholesky(centered.conj().T @ centered, upper=True)
    np.testing.assert_allclose(state.factor, cholesky, atol=1e-12)
    assert_matches(jaxtls.ols(state), fit_complex(X, y))
    assert_matches(index_batch(jaxtls.ols(X, y, window=10), 25), fit_complex(X[16:26], y[16:26]))

    with pytest.raises(ValueError, match="Only tls and ols"):
        jaxtls.pcr(state)
    with pytest.raises(TypeError, match="complex=True"):
        jaxtls.covariance(X.real, y.real).merge(state)


def test_gradient_matches_finite_differences(rng, x64):
    X, y, _ = simulate_complex_data(rng, 2, n=12, p=1)

    def compute_loss(X, y):
        fit, state = jaxtls.tls(X, y[..., 0], noise="standardize"), jaxtls.covariance(X, y[..., 0])
        fields = fit.coef, fit.intercept, fit.stderr, fit.sigma, state.factor
        return sum((field.real + 2 * field.imag).sum() for field in fields)

    with jax.numpy_dtype_promotion("standard"):
        assert_derivatives(compute_loss, (X, y), rng)


@pytest.mark.parametrize("estimator", [jaxtls.pcr, jaxtls.stepwise, jaxtls.spectrum])
def test_real_only_estimators_reject_complex_data(estimator):
    with pytest.raises(ValueError, match="tls, ols and covariance"):
        estimator([1j, 2, 3], [1, 2, 3])
