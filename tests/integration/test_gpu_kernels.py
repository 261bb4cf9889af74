"""The GPU kernel configuration: its results on the CPU, and the program exported for CUDA."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxtls
from jaxtls import Status
from jaxtls._backend.config import GPU
from tests import reference
from tests.support.assertions import assert_each_matches, assert_matches, index_batch
from tests.support.execution import override_config
from tests.support.finite_differences import (
    assert_close,
    differentiate_numerically,
    sample_direction,
)
from tests.support.simulation import simulate_collinear_data, simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")


@pytest.fixture
def gpu_config():
    with override_config(GPU, max_single_fit_values=0):
        yield


def test_tls_matches_reference_with_gpu_config(rng, gpu_config):
    X, y = simulate_data(rng, (5,), n=1300, offset=1e5)
    weights = rng.uniform(0.5, 2, (5, 1300))
    X[1, ::3, 0], X[3, 0, 0], X[4, :, 1] = np.nan, np.inf, 0.7
    fit = jaxtls.tls(X, y, noise="equal", weights=weights, cov=True)
    assert [jaxtls.Status(code).name for code in fit.status[3:]] == ["BAD_VALUE", "NONGENERIC"]
    for i in range(3):
        assert_matches(index_batch(fit, i), reference.tls(X[i], y[i], "equal", weights[i]))


def test_pcr_matches_reference_with_gpu_config(rng, gpu_config):
    X, y = simulate_collinear_data(rng, (5,), 60, 4)
    assert_each_matches(jaxtls.pcr(X, y), lambda i: reference.pcr(X[i], y[i]))


def test_wide_rank_deficient_fits_match_reference_with_gpu_config(rng, gpu_config):
    X, y = simulate_data(rng, (2,), n=80, p=33)
    X[..., 1] = X[..., 0]
    assert_each_matches(jaxtls.ols(X, y), lambda i: reference.ols(X[i], y[i], rank=32))
    expected = [reference.minimum_norm_tls(X[i], y[i], 32) for i in range(2)]
    np.testing.assert_allclose(jaxtls.tls(X, y, noise="equal").coef, expected, 1e-7)


@pytest.mark.parametrize(("n", "p"), [(32, 8), (100, 16)])
def test_tls_matches_reference_from_low_to_high_noise(rng, x64, gpu_config, n, p):
    """The fixed Newton steps do not suffice for the noisiest fits, which take the fallback."""
    datasets = [simulate_data(rng, n=n, p=p, noise_std=std) for std in np.geomspace(1e-4, 3, 20)]
    X, y = map(np.stack, zip(*datasets, strict=True))
    y[::3, 5] = np.nan
    fit = jax.device_get(jax.jit(functools.partial(fit_equal_noise, cov=True))(X, y))
    assert_each_matches(fit, lambda i: reference.tls(X[i], y[i], "equal"), 1e-8)


@pytest.mark.parametrize(
    ("estimator", "n"), [("tls", 40), ("tls", 80), ("ols", 80), ("covariance", 40)]
)
def test_degenerate_fits_under_jit_match_reference(rng, gpu_config, estimator, n):
    """Under `jit`, the fallback is gathered inside the program instead of run by the host."""
    X, y = simulate_data(rng, (10,), n=n, p=2)
    scales = np.array([1, 1e30, 1e-30])
    X[:3], y[:3] = X[0] * scales[:, None, None], y[0] * scales[:, None]
    y[3] = X[3] @ [1, 2] + 3
    X[4, :, 0], X[5, :, 1] = 0.7, X[5, :, 0]
    y[6], X[7, 39, 1], y[8, 2:], y[9, :-5] = np.nan, np.inf, np.nan, np.nan
    function = fit_equal_noise if estimator == "tls" else getattr(jaxtls, estimator)
    result = jax.device_get(jax.jit(function)(np.float32(X), np.float32(y)))
    assert result.count[[0, 6, 8, 9]].tolist() == [n, 0, 2, 5]

    if estimator == "covariance":
        assert np.isnan(result.mean[6:8]).all()
        for i in (0, 1, 2, 3, 4, 5, 8, 9):
            Z = np.column_stack([X[i], y[i]])[np.isfinite(y[i])]
            centered, factor = Z - Z.mean(axis=0), result.factor[i].astype(float)
            assert_close(result.mean[i], Z.mean(axis=0), 1e-6)
            assert_close(factor.T @ factor, centered.T @ centered, 1e-5)
        return
    is_tls = estimator == "tls"
    deficient = Status.NONGENERIC if is_tls else Status.RANK_DEFICIENT
    expected = [*[Status.OK] * 4, deficient, deficient, Status.TOO_FEW_ROWS, Status.BAD_VALUE]
    assert list(result.status[:9]) == [*expected, Status.TOO_FEW_ROWS if is_tls else deficient]
    assert np.isnan(result.coef[6:8]).all()
    for i, rank in {0: 2, 1: 2, 2: 2, 3: 2, 4: 1, 5: 1, 9: 2}.items():
        if is_tls:
            expected_coef = reference.minimum_norm_tls(X[i], y[i], rank)
        else:
            expected_coef = reference.ols(X[i], y[i], rank=rank).coef
        assert_close(result.coef[i], expected_coef, 1e-5)
    np.testing.assert_allclose(result.sigma[:3] / scales, result.sigma[0], 1e-5)
    assert result.sigma[3] < 1e-5


@pytest.mark.parametrize(
    ("name", "n", "p"),
    [
        ("covariance", 40, 2),
        ("ols", 80, 2),
        ("equal", 32, 8),
        ("standardize", 40, 1),
        ("noise vector", 1100, 1),
        ("correlated", 40, 2),
    ],
)
def test_gradient_of_each_fit_matches_finite_differences(rng, x64, gpu_config, name, n, p):
    """The batch has fits for the fused reverse pass and for the fallback, and invalid fits."""
    noise_stds = [0.01, 0.01, 3, 0.1, 0.1, 3, 0.1, 0.1, 0.1]
    datasets = [simulate_data(rng, n=n, p=p, noise_std=std) for std in noise_stds]
    X, y = map(np.stack, zip(*datasets, strict=True))
    weights = rng.uniform(0.5, 2, y.shape)
    noise_factor = np.eye(p + 1) + 0.2 * rng.uniform(size=(9, p + 1, p + 1))
    X[1:3, 4, 0], y[1:3, 7], weights[1:3, 9] = np.nan, np.nan, 0
    X[3, 2], y[3, 2] = 300 * X[3, 2], 300 * y[3, 2]
    y[4, : n - 2 * p - 4] = np.nan
    X[6] += 100
    X[7, 3, 0], y[8] = np.inf, np.nan
    point = X, y, weights, noise_factor
    direction = sample_direction(rng, point)
    direction[2][weights == 0] = 0

    def compute_fields(module, X, y, weights, noise_factor):
        """Return the fields of the batch if `module` is jaxtls, and otherwise those of one fit."""
        if name == "covariance" and module is jaxtls:
            state = jaxtls.covariance(X, y, weights=weights)
            return state.mean, state.matrix
        if name == "covariance":
            Z = np.column_stack([X, y])
            is_complete = np.isfinite(Z).all(axis=1)
            Z, weights = Z[is_complete], weights[is_complete]
            return np.average(Z, 0, weights), np.cov(Z.T, aweights=weights)
        if name == "ols":
            fit = module.ols(X, y, weights=weights)
        else:
            matrix = noise_factor @ noise_factor.mT
            noises = {
                "noise vector": noise_factor[..., 0, :],
                "correlated": jaxtls.Correlated(matrix) if module is jaxtls else matrix,
            }
            fit = module.tls(X, y, noise=noises.get(name, name), weights=weights)
        return fit.coef, fit.intercept, fit.stderr, fit.intercept_stderr, fit.sigma, fit.r2

    @jax.jit
    def compute_gradients(point, cotangents):
        return jax.vjp(functools.partial(compute_fields, jaxtls), *point)[1](cotangents)

    first_fields = compute_fields(reference, *index_batch(point, 0))
    cotangents = tuple(rng.normal(size=(9, *np.shape(field))) for field in first_fields)
    gradients = jax.device_get(compute_gradients(point, cotangents))
    for i in range(7):

        def compute_loss(*arguments, i=i):
            fields = compute_fields(reference, *arguments)
            return sum(np.vdot(a[i], b) for a, b in zip(cotangents, fields, strict=True))

        fit_point, fit_direction = index_batch((point, direction), i)
        actual = sum(np.vdot(g[i], d) for g, d in zip(gradients, fit_direction, strict=True))
        assert_close(
            actual, differentiate_numerically(compute_loss, fit_point, fit_direction), 1e-6
        )
    assert not any(gradient[7:].any() for gradient in gradients)
    assert not any(gradient[1:3, [4, 7, 9]].any() for gradient in gradients[:3])


def fit_equal_noise(X, y, **options):
    return jaxtls.tls(X, y, noise="equal", **options)


CALLS = {
    "tls": lambda X, y: fit_equal_noise(X, y, cov=True).predict(X),
    "truncated tls": lambda X, y: fit_equal_noise(X, y, alpha=0.01).stderr,
    "robust ols with HAC": lambda X, y: jaxtls.ols(X, y, robust=True, stderr=jaxtls.HAC()).stderr,
    "shared pcr": lambda X, y: jaxtls.pcr(X[0], y).stderr,
    "stepwise": lambda X, y: jaxtls.stepwise(X, y).stderr,
    "wtls": lambda X, y: jaxtls.wtls(X, y, x_std=X * X, y_std=1).stderr,
    "spectrum": lambda X, y: jaxtls.spectrum(X, y).singular_values,
    "complex covariance": lambda X, y: abs(jaxtls.covariance(X, lax.complex(y, y)).factor),
    "arx": lambda X, y: jaxtls.arx(X, y[..., None], na=1, nb=1, noise="equal").b_stderr,
    "sliding": lambda X, y: jaxtls.ols(X, y, window=5000).coef,
    "expanding": lambda X, y: jaxtls.covariance(X, y, window=jaxtls.Expanding()).mean,
    "exponential": lambda X, y: jaxtls.covariance(X, y, window=jaxtls.Exponential(9)).mean,
}
ROW_COUNT = 100_000


def find_cuda_antipatterns(function, p=40):
    """Return the slow or inexact patterns in the CUDA program of `function` and its gradient."""
    shapes = (
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8, ROW_COUNT, p), (8, ROW_COUNT))
    )
    value_and_grad = jax.jit(jax.value_and_grad(lambda X, y: function(X, y).sum(), (0, 1)))
    module_text = jax.export.export(value_and_grad, platforms=["cuda"])(*shapes).mlir_module()
    antipatterns = set()
    for line in module_text.splitlines():
        if "stablehlo.dot_general" in line and "precision = [HIGHEST, HIGHEST]" not in line:
            antipatterns.add("TF32")
        if call := re.search(
            r"@cu\w*?_(gesvd|orgqr|householder)\w*\(.* : \(tensor<([\dx]+)x", line
        ):
            *batch, row_count, column_count = map(int, call[2].split("x"))
            if np.prod(batch) > 1 and max(row_count, column_count) > (
                32 if call[1] == "gesvd" else 128
            ):
                antipatterns.add("batch loop")
    for body in module_text.split("func.func"):
        # A loop with a static trip count compares its counter with a constant.
        constants = dict(re.findall(r"(%\w+) = stablehlo.constant dense<(\d+)>", body))
        limits = re.findall(r"stablehlo.compare +LT, %iterArg\w*, (%\w+)", body)
        if any(int(constants.get(limit, 0)) > ROW_COUNT // 100 for limit in limits):
            antipatterns.add("row loop")
    return antipatterns


@pytest.mark.parametrize("name", CALLS)
def test_cuda_program_has_no_tf32_or_serial_loops(name):
    assert not find_cuda_antipatterns(CALLS[name])


def test_find_cuda_antipatterns_detects_each_pattern():
    def run_naive_program(X, y):
        running_sums = lax.scan(lambda carry, row: (carry / 2 + row, carry), y[:, 0], y.T)[1]
        return jnp.linalg.svdvals(X.mT @ X).sum() + running_sums

    assert find_cuda_antipatterns(run_naive_program) == {"TF32", "batch loop", "row loop"}
