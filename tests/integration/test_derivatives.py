"""Derivatives of fits, including at tied singular values, perfect fits and missing rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtls
from jaxtls import Status
from jaxtls._backend.config import CPU
from tests import reference
from tests.support.execution import override_config, parametrize_kernels
from tests.support.finite_differences import (
    assert_close,
    assert_derivatives,
    cast_arrays,
    differentiate_numerically,
    sample_direction,
)
from tests.support.simulation import simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")

FIELDS = ("coef", "intercept", "stderr", "intercept_stderr", "sigma", "r2", "cov")


def flatten_fit(fit, xp=jnp):
    return xp.concatenate([xp.ravel(getattr(fit, name)) for name in FIELDS])


def fit_weighted_tls(X, y, weights, noise):
    return jaxtls.tls(X, y, weights=weights, noise=noise, cov=True)


@jax.jit
def compute_vjp(point, cotangent):
    return jax.vjp(lambda *a: flatten_fit(fit_weighted_tls(*a)), *point)[1](cotangent)


@jax.jit
def compute_jvp(point, direction):
    return jax.jvp(fit_weighted_tls, point, direction)[1]


def simulate_arguments(rng, noise_std=0.1):
    """Return X, y, weights and noise: the arguments of `fit_weighted_tls`."""
    X, y = simulate_data(rng, n=20, p=2, noise_std=noise_std)
    return X, y, rng.uniform(0.5, 2, 20), np.array([1.0, 0.5, 2.0])


def compute_reference_fields(X, y, weights, noise):
    return flatten_fit(reference.tls(X, y, noise, weights), np)


@pytest.mark.parametrize("noise_std", [0.01, 0.3])
@parametrize_kernels("cpu", "gpu")
def test_jvp_and_vjp_match_finite_differences_of_reference(rng, dtype, noise_std):
    point = simulate_arguments(rng, noise_std)
    point[0][4, 1], point[1][7], point[2][9] = np.nan, np.nan, 0
    direction = sample_direction(rng, point)
    direction[2][9] = 0
    expected = differentiate_numerically(compute_reference_fields, point, direction)
    rtol = 1e-7 if dtype is np.float64 else 3e-4
    assert_close(
        flatten_fit(compute_jvp(cast_arrays(point, dtype), cast_arrays(direction, dtype))),
        expected,
        rtol,
    )

    cotangent = rng.normal(size=expected.shape)
    gradient = compute_vjp(cast_arrays(point, dtype), jnp.asarray(cotangent, dtype))
    actual = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    assert_close(actual, cotangent @ expected, 10 * rtol)
    for array in gradient[:3]:
        assert not np.asarray(array)[[4, 7, 9]].any()


@parametrize_kernels("cpu", "gpu")
def test_perfect_fit_has_correct_coef_tangent_and_zero_stderr_tangent(rng, dtype):
    X, _, weights, noise = simulate_arguments(rng)
    point = X, X @ [1.0, 2.0] + 3, weights, noise
    direction = sample_direction(rng, point)
    tangent = compute_jvp(cast_arrays(point, dtype), cast_arrays(direction, dtype))
    expected = differentiate_numerically(
        lambda X, y, w, s: reference.tls(X, y, s, w).coef, point, direction
    )
    assert_close(tangent.coef, expected, 1e-7 if dtype is np.float64 else 1e-4)
    assert not np.any([*tangent.stderr, tangent.intercept_stderr, tangent.sigma])


@pytest.mark.parametrize(
    "invalid_input", ["infinity", "no rows", "negative weight", "zero noise", "NaN noise"]
)
@parametrize_kernels("cpu", "gpu")
def test_nan_estimate_has_zero_derivative(rng, dtype, invalid_input):
    X, y, weights, noise = simulate_arguments(rng)
    match invalid_input:
        case "infinity":
            X[3, 0] = np.inf
        case "no rows":
            y[:] = np.nan
        case "negative weight":
            weights[2] = -1
        case "zero noise":
            noise[:] = 0
        case "NaN noise":
            noise[0] = np.nan
    point = cast_arrays((X, y, weights, noise), dtype)
    assert not any(g.any() for g in compute_vjp(point, jnp.ones(17, dtype)))
    assert not flatten_fit(compute_jvp(point, tuple(map(jnp.ones_like, point)))).any()


@parametrize_kernels("cpu", "gpu")
def test_duplicate_columns_are_differentiated_at_fixed_rank(rng, x64):
    X, y, _, _ = simulate_arguments(rng)
    X[:, 1] = X[:, 0]
    point = X, y, np.ones(20), np.ones(3)
    direction = (*sample_direction(rng, point[:2]), np.zeros(20), np.zeros(3))
    expected = differentiate_numerically(
        lambda X, y, *_: reference.minimum_norm_tls(X, y, 1), point, direction
    )
    assert_close(
        compute_jvp(cast_arrays(point, float), cast_arrays(direction, float)).coef, expected, 1e-7
    )
    assert all(jnp.isfinite(g).all() for g in compute_vjp(cast_arrays(point, float), jnp.ones(17)))
    gradient = compute_vjp(cast_arrays(point, float), jnp.eye(17)[0])
    actual = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    assert_close(actual, expected[0], 1e-7)


def test_gradient_is_correct_at_tied_singular_values():
    def sum_coefficients(Z):
        return jaxtls.tls(Z[:, :2], Z[:, 2], noise="equal", intercept=False).coef.sum()

    expected = np.array([[0, 0, 2], [0, 0, 2], [1, 1, 0]]) / 3
    np.testing.assert_allclose(
        jax.grad(sum_coefficients)(jnp.diag(jnp.array([2.0, 2, 1]))), expected, atol=1e-6
    )


def test_missing_row_has_zero_gradient():
    x = jnp.arange(1.0, 6)
    y = (2 * x).at[2].set(jnp.nan)
    slope, gradient = jax.value_and_grad(lambda x: jaxtls.ols(x, y, intercept=False).coef[0])(x)
    np.testing.assert_allclose(slope, 2, rtol=1e-6)
    np.testing.assert_allclose(gradient, (-2 * x / 46).at[2].set(0), rtol=1e-5)


def test_ols_jvp_matches_reference_at_full_and_deficient_rank(rng, x64):
    X, y = simulate_data(rng, (2,), n=20, output_count=2)
    X[1, :, 2] = 3 * X[1, :, 0] - X[1, :, 1]
    direction = sample_direction(rng, (X, y))
    fit_ols = functools.partial(jaxtls.ols, multi_output=True, cov=True)
    primal, tangent = jax.jvp(fit_ols, cast_arrays((X, y), float), cast_arrays(direction, float))
    assert primal.status.tolist() == [Status.OK, Status.RANK_DEFICIENT]
    for i, rank in enumerate((3, 2)):
        expected = differentiate_numerically(
            lambda X, y, i=i, rank=rank: flatten_fit(reference.ols(X[i], y[i], rank=rank), np),
            (X, y),
            direction,
        )
        assert_close(
            np.concatenate([getattr(tangent, name)[i].ravel() for name in FIELDS]), expected, 1e-7
        )


def test_multi_output_jvp_with_correlated_noise_matches_reference(rng, x64):
    point = (
        *simulate_data(rng, n=20, p=2, output_count=2),
        np.eye(4) + 0.2 * rng.normal(size=(4, 4)),
    )
    direction = sample_direction(rng, point)

    def compute_fields(X, y, noise_factor):
        noise = jaxtls.Correlated(noise_factor @ noise_factor.T)
        return flatten_fit(jaxtls.tls(X, y, noise=noise, multi_output=True, cov=True))

    expected = differentiate_numerically(
        lambda X, y, L: flatten_fit(reference.tls(X, y, L @ L.T), np), point, direction
    )
    assert_close(
        jax.jvp(compute_fields, cast_arrays(point, float), cast_arrays(direction, float))[1],
        expected,
        1e-7,
    )


def test_hessian_vector_product_matches_finite_differences(rng, dtype):
    X, y = simulate_data(rng, (3,), n=12, p=1)
    y[1] = 2 * X[1, :, 0]
    X[0, 3] = np.nan
    direction = sample_direction(rng, (X, y))

    def compute_loss(fits):
        noisy_fits = [fits[0], fits[2]]
        return sum(fit.coef[0] ** 2 + fit.intercept for fit in fits) + sum(
            fit.stderr[0] for fit in noisy_fits
        )

    def compute_actual(X, y):
        fit = jaxtls.tls(X, y, noise="standardize")
        return compute_loss([jax.tree.map(lambda a, i=i: a[i], fit) for i in range(3)])

    def compute_expected(X, y):
        return compute_loss(
            [reference.tls(*dataset, "standardize") for dataset in zip(X, y, strict=True)]
        )

    expected = differentiate_numerically(
        lambda *a: differentiate_numerically(compute_expected, a, direction, 1e-3),
        (X, y),
        direction,
        1e-3,
    )
    hessian_product = jax.jit(lambda *a: jax.jvp(jax.grad(compute_actual, (0, 1)), *a)[1])(
        cast_arrays((X, y), dtype), cast_arrays(direction, dtype)
    )
    actual = sum(np.vdot(h, d) for h, d in zip(hessian_product, direction, strict=True))
    assert_close(actual, expected, 1e-6 if dtype is np.float64 else 1e-4)


def test_invalid_channels_do_not_affect_gradient_of_valid_channel(rng, dtype):
    """The loss uses every differentiable method of `Fit`."""
    X, y = simulate_data(rng, (4,), n=20, p=2)
    y[0, 5] = X[0, 6, 0] = np.nan
    invalid_X, invalid_y = X.copy(), y.copy()
    invalid_X[1], invalid_y[1], invalid_y[2], invalid_X[3, 0, 0] = 0, 0, np.nan, np.inf

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def compute_gradient(X, y):
        fit = jaxtls.tls(X, y, noise="equal")
        outputs = fit.predict(X), fit.residuals(X, y), fit.pvalue, *fit.conf_int()
        masked_loss = sum((jnp.where(jnp.isnan(a), 0, a) ** 2).sum() for a in outputs)
        return masked_loss + (fit.filled(0).coef ** 2).sum() + fit.filled(0).sigma.sum()

    clean_gradients = compute_gradient(*cast_arrays((X, y), dtype))
    invalid_gradients = compute_gradient(*cast_arrays((invalid_X, invalid_y), dtype))
    for a, b in zip(clean_gradients, invalid_gradients, strict=True):
        assert jnp.isfinite(b).all()
        assert_close(b[0], a[0], 1000 * np.finfo(dtype).eps)


def test_shared_design_gradient_sums_over_channels(rng, x64):
    """The channels span several tiles, of which the last is partial."""
    X, _ = simulate_data(rng, n=600, p=2)
    y = rng.normal(size=(333, 600))
    gradient = jax.grad(lambda X, y: jaxtls.ols(X, y).coef.sum(), (0, 1))(
        *cast_arrays((X, y), float)
    )
    direction = sample_direction(rng, (X, y))
    expected = differentiate_numerically(
        lambda X, y: reference.ols(X, y.T).coef.sum(), (X, y), direction
    )
    assert_close(
        sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True)), expected, 1e-7
    )


def test_streaming_jvp_matches_finite_differences(rng, x64):
    point = (*simulate_arguments(rng)[:3], np.array(0.7))
    direction = sample_direction(rng, point)

    def compute_actual(X, y, w, factor):
        state = jaxtls.covariance(X[:10], y[:10], weights=w[:10]).forget(factor)
        state = state.update_row(X[10], y[10], weight=w[10]).update(X[11:], y[11:], weights=w[11:])
        fit = jaxtls.tls(state, noise="standardize", intercept=False, cov=True)
        return flatten_fit(fit), state.matrix, state.factor, state.mean, state.count

    def compute_expected(X, y, w, factor):
        Z, d = np.column_stack([X, y]), np.where(np.arange(20) < 10, factor, 1)
        fit, mean = reference.tls(X, y, "standardize", w, False, d), np.average(Z, 0, w * d)
        lower = np.linalg.cholesky(((Z - mean).T * w * d) @ (Z - mean))
        return flatten_fit(fit, np), np.cov(Z.T, aweights=w * d), lower.T, mean, fit.count

    tangents = jax.jit(lambda *a: jax.jvp(compute_actual, *a)[1])(
        cast_arrays(point, float), cast_arrays(direction, float)
    )
    for i, tangent in enumerate(tangents):
        assert_close(
            tangent,
            differentiate_numerically(lambda *a, i=i: compute_expected(*a)[i], point, direction),
            1e-7,
        )


@pytest.mark.parametrize("p", [2, 18])
def test_gradient_of_broadcast_operands_accumulates_across_tiles(rng, x64, p):
    """The last of three tiles overlaps the second, and X broadcasts along a batch axis."""
    X, y = simulate_data(rng, (5, 1), n=30, p=p)
    y, weights = y + 0.1 * rng.normal(size=(5, 2, 30)), rng.uniform(0.5, 2, 30)
    y[3, 1, 4] = np.nan

    def compute_loss(X, y, weights):
        fit = jaxtls.ols(X, y, weights=weights)
        return (fit.coef * fit.stderr).sum() + fit.intercept.sum()

    with override_config(CPU, row_bytes=4 * 30 * 8 * (p + 1), pass_bytes=8 * 30 * 8 * (p + 1)):
        assert_derivatives(compute_loss, (X, y, weights), rng)


def test_vmap_and_grad_compose_in_either_order(rng):
    X, y = map(jnp.asarray, simulate_data(rng, (3,), n=20, p=1))

    def compute_loss(X, y):
        return jaxtls.ols(X, y).coef.sum()

    centered = X[..., 0] - X.mean(axis=1)
    expected = centered / (centered**2).sum(axis=1, keepdims=True)
    assert_close(jax.jit(jax.vmap(jax.grad(compute_loss, 1)))(X, y), expected, 1e-5)
    assert_close(jax.jit(jax.grad(lambda y: jax.vmap(compute_loss)(X, y).sum()))(y), expected, 1e-5)
    assert jax.eval_shape(jax.vmap(jax.grad(compute_loss, 1)), X[:0], y[:0]).shape == (0, 20)
