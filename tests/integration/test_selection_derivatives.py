"""Derivatives at a fixed selection, against finite differences of the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxtls
from tests import reference
from tests.support.finite_differences import (
    assert_close,
    cast_arrays,
    differentiate_numerically,
    sample_direction,
)
from tests.support.simulation import simulate_collinear_data

pytestmark = pytest.mark.usefixtures("fast_compilation")

FIELDS = ("coef", "intercept", "stderr", "intercept_stderr", "sigma", "r2")


def flatten_fields(xp, result, fields):
    return xp.concatenate([xp.ravel(getattr(result, name)) for name in fields])


def assert_field_derivatives(
    rng, estimator, reference_estimator, point, fields=FIELDS, second_order=False
):
    """Check the derivatives of `fields` along a random direction against `reference_estimator`.

    Use forward mode, and reverse mode over it if `second_order` is true.
    """
    direction = sample_direction(rng, point)

    def compute_expected(*point):
        return differentiate_numerically(
            lambda *a: flatten_fields(np, reference_estimator(*a), fields), point, direction, 1e-4
        )

    @jax.jit
    def compute_jvp(*point):
        tangent = cast_arrays(direction, point[0].dtype)
        return jax.jvp(lambda *a: flatten_fields(jnp, estimator(*a), fields), point, tangent)[1]

    if not second_order:
        return assert_close(compute_jvp(*cast_arrays(point, float)), compute_expected(*point), 1e-7)
    cotangent = rng.normal(size=compute_expected(*point).shape)
    second_direction = sample_direction(rng, point)
    value_and_grad = jax.value_and_grad(lambda point: compute_jvp(*point) @ cotangent)
    value, gradient = jax.jit(value_and_grad)(cast_arrays(point, float))
    assert_close(value, compute_expected(*point) @ cotangent, 1e-7)
    actual = sum(np.vdot(a, b) for a, b in zip(gradient, second_direction, strict=True))
    return assert_close(
        actual,
        differentiate_numerically(
            lambda *a: compute_expected(*a) @ cotangent, point, second_direction, 1e-3
        ),
        1e-5,
    )


def bind_options(estimator, **options):
    """Return `estimator` with `options` bound, as a function of `(X, y, weights)`."""
    return lambda X, y, weights: estimator(X, y, weights=weights, **options)


@pytest.fixture
def point(rng):
    X, _ = simulate_collinear_data(rng, (), 30, 4)
    return X, X[:, :2].sum(axis=1) + 0.3 * rng.normal(size=30), rng.uniform(1, 2, 30)


def test_pcr_first_and_second_derivatives_match_reference(rng, x64, point):
    X = point[0]
    X[:, 3] = X[:, 2] + 0.05 * rng.normal(size=30)
    expected = reference.pcr(*point[:2], weights=point[2])
    assert 0 < expected.rank < 4
    is_screened = expected.singular_values[0] > 30 * expected.singular_values
    assert (is_screened & ~expected.kept).any()
    fields = (*FIELDS, "singular_values", "f_statistic")
    assert_field_derivatives(
        rng, bind_options(jaxtls.pcr), bind_options(reference.pcr), point, fields, second_order=True
    )


def test_stepwise_first_and_second_derivatives_match_reference(rng, x64, point):
    assert 0 < reference.stepwise(*point[:2], weights=point[2]).rank < 4
    estimators = bind_options(jaxtls.stepwise), bind_options(reference.stepwise)
    assert_field_derivatives(rng, *estimators, point, (*FIELDS, "entry_coef"), second_order=True)


def test_stepwise_gradient_is_correct_at_perfect_fit_with_duplicate_column(rng, x64):
    X = np.tile(rng.normal(size=(16, 2))[:, [0, 1, 0]], (2, 1, 1))
    y = 2 * X[..., 0] * np.array([[1], [np.nan]])

    def compute_loss(y):
        fit = jaxtls.stepwise(X, y).filled(0)
        return fit.entry_coef[:, 1:].sum() + fit.stderr.sum()

    gradient = jax.jit(jax.grad(compute_loss))(y)
    expected = np.linalg.pinv(X[0, :, :2] - X[0, :, :2].mean(axis=0))[1]
    np.testing.assert_allclose(gradient, [expected, np.zeros(16)], atol=1e-12)


def test_truncated_tls_derivatives_in_data_and_noise_match_reference(rng, x64, point):
    estimator, reference_estimator = (
        lambda X, y, noise, function=function: function(X, y, noise=noise, rank=2)
        for function in (jaxtls.tls, reference.truncated_tls)
    )
    assert_field_derivatives(
        rng, estimator, reference_estimator, (*point[:2], rng.uniform(1, 2, 5))
    )


def test_spectrum_derivatives_match_svd(rng, x64, point):
    def compute_reference_spectrum(X):
        X = X - X.mean(axis=0)
        _, s, Vt = np.linalg.svd(X / np.linalg.norm(X, axis=0))
        V = Vt.T * np.sign(Vt.max(axis=1) + Vt.min(axis=1))
        return jaxtls.Spectrum(s, V, s[0] / s[-1], None, None, None)

    fields = ("singular_values", "vectors", "condition")
    assert_field_derivatives(
        rng,
        functools.partial(jaxtls.spectrum, scale=True),
        compute_reference_spectrum,
        point[:1],
        fields,
    )


@pytest.mark.parametrize(
    ("estimator", "reference_estimator", "options"),
    [
        (jaxtls.pcr, reference.pcr, {"scale": False}),
        (jaxtls.tls, reference.truncated_tls, {"noise": "equal"}),
    ],
)
def test_gradient_is_correct_with_zero_components_and_all_nan_channel(
    rng, x64, estimator, reference_estimator, options
):
    t = rng.normal(size=(16, 1))
    X, y = t * [1, 2, -1, 3], 2 * t[:, 0]
    gradient = jax.jit(
        jax.grad(lambda X, y: estimator(X, y, rank=1, **options).filled(0).coef.sum(), (0, 1))
    )(np.stack([X, X]), np.stack([y, y * np.nan]))
    direction = sample_direction(rng, (X, y))
    expected = differentiate_numerically(
        lambda *a: reference_estimator(*a, rank=1, **options).coef.sum(), (X, y), direction
    )
    assert_close(
        sum(np.vdot(g[0], d) for g, d in zip(gradient, direction, strict=True)), expected, 1e-7
    )
    assert not any(g[1].any() for g in gradient)


def test_derivatives_are_correct_when_kept_components_are_tied(rng, x64):
    basis = scipy.linalg.hadamard(16)
    point = basis[:, 1:4] * [2, 2, 1.0], basis[:, 1:6] @ [3, 2, 1, 0.5, 0.2]
    estimator, reference_estimator = (
        functools.partial(function, rank=2, scale=False) for function in (jaxtls.pcr, reference.pcr)
    )
    assert_field_derivatives(
        rng, estimator, reference_estimator, point, ("coef", "intercept_stderr", "sigma")
    )
