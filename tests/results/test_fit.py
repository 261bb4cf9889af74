"""The methods of `Fit`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxtls
from tests.support.assertions import index_batch
from tests.support.simulation import simulate_data


def build_synthetic_fit(t, dof, xp, dtype):
    """Return a synthetic `Fit` with the t statistics `t` and degrees of freedom `dof`."""
    t, dof = (xp.asarray(a, dtype) for a in np.broadcast_arrays(t, dof))
    ones = xp.ones_like(t)
    return jaxtls.Fit(t[..., None], ones, ones[..., None], ones, ones, ones, dof, dof, dof, dof * 0)


@pytest.mark.parametrize("xp", [np, jnp])
def test_pvalue_and_conf_int_match_scipy_at_any_dof(xp, dtype):
    t = np.array([0, 1e-4, 0.5, -1, 2, 4, -6, 9])[:, None]
    dof = np.array([0.5, 1, 2, 7.5, 29, 30, 300, 1999, 2000, 1e5, 1e7, 1e9])
    fit, rtol = build_synthetic_fit(t, dof, xp, dtype), 1e-4 if dtype is np.float32 else 1e-9
    np.testing.assert_allclose(fit.pvalue[..., 0], 2 * scipy.stats.t.sf(abs(t), dof), rtol)
    for confidence in (0.5, 0.95, 0.999):
        np.testing.assert_allclose(
            fit.conf_int(confidence)[1][0, :, 0], scipy.stats.t.interval(confidence, dof)[1], rtol
        )


def test_pvalue_derivative_is_twice_t_density(x64):
    t, dof = np.array([0.3, 1.5, -3.0]), np.array([5, 40, 5000])
    fit = build_synthetic_fit(t, dof, jnp, float)
    gradient = jax.grad(lambda fit: fit.pvalue.sum())(fit).coef[:, 0]
    np.testing.assert_allclose(gradient, -2 * np.sign(t) * scipy.stats.t.pdf(t, dof), 1e-8)


@pytest.fixture(scope="module")
def dataset():
    X, y = simulate_data(np.random.default_rng(0), (3,), p=2)
    X[0, 4, 1] = y[0, 5] = y[2] = np.nan
    return X, y, jaxtls.ols(X, y)


@pytest.mark.parametrize("xp", [np, jnp])
def test_predictions_are_nan_only_for_missing_values(dataset, xp):
    X, y, fit = dataset
    expected = np.einsum("cnp,cp->cn", X, fit.coef) + fit.intercept[:, None]
    predicted, residuals = fit.predict(xp.asarray(X)), fit.residuals(X, xp.asarray(y))
    assert isinstance(predicted, xp.ndarray)
    assert isinstance(residuals, xp.ndarray)
    np.testing.assert_allclose(predicted, expected, 1e-6)
    np.testing.assert_allclose(residuals, y - expected, atol=1e-5)
    np.testing.assert_allclose(fit.predict(X[1])[1], expected[1])


def test_multi_output_fit_supports_residuals_pvalue_and_summary(rng):
    X, y = simulate_data(rng, p=1, output_count=2)
    fit = jaxtls.ols(X[:, 0], y, multi_output=True)
    np.testing.assert_allclose(
        fit.residuals(X[:, 0], y), y - X @ fit.coef - fit.intercept, atol=1e-14
    )
    regressions = [scipy.stats.linregress(X[:, 0], column) for column in y.T]
    np.testing.assert_allclose(
        fit.pvalue[0], [regression.pvalue for regression in regressions], 1e-8
    )
    assert "intercept (y1)" in fit.summary()


def test_filled_replaces_only_nan_estimates(dataset):
    fit = dataset[2]
    filled = fit.filled(-1)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(filled))
    np.testing.assert_array_equal(filled.coef, [*fit.coef[:2], [-1, -1]])
    np.testing.assert_array_equal(filled.ok, [True, True, False])


def test_summary_reports_statuses_and_estimates(dataset):
    fit = dataset[2]
    assert "1  TOO_FEW_ROWS" in fit.summary()
    assert f"{fit.coef[:2, 0].mean():.6g}" in fit.summary()
    assert f"{fit.stderr[1, 1]:.6g}" in index_batch(fit, 1).summary()
    assert "too few complete rows" in index_batch(fit, 2).summary()


def test_fit_round_trips_through_pickle(dataset):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dataset[2])).coef, dataset[2].coef)


def test_invalid_method_arguments_raise_with_hint(dataset):
    X, y, fit = dataset
    with pytest.raises(ValueError, match=r"x\[None\]"):
        fit.predict(X[0, 0])
    with pytest.raises(ValueError, match="do not broadcast"):
        fit.predict(X[:2])
    with pytest.raises(ValueError, match=r"\(3, 40, 1\)"):
        fit.residuals(X, y[..., None])
    with pytest.raises(ValueError, match="between 0 and 1"):
        fit.conf_int(95)
