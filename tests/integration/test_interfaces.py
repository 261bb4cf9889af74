"""Input array types, broadcasting, and JAX transformations."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxtls
from jaxtls._backend.config import CPU
from tests import reference
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.execution import override_config
from tests.support.simulation import simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")


def fit_equal_noise(X, y):
    return jaxtls.tls(X, y, noise="equal")


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda a: a.astype(">f8"),
        lambda a: np.repeat(a, 2, axis=0)[::2],
        lambda a: a[::-1],
        lambda a: a.tolist(),
        lambda a: np.ma.masked_equal(np.nan_to_num(a, nan=-999), -999),
        lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a),
        lambda a: (pd.DataFrame(a) if a.ndim == 2 else pd.Series(a)).convert_dtypes(),
    ],
    ids=["Fortran", "big-endian", "strided", "reversed", "list", "masked", "pandas", "nullable"],
)
def test_host_arrays_are_fitted_in_float64_without_enabling_x64(rng, convert):
    X, y = simulate_data(rng, p=2, offset=1e6)
    X[3, 0] = y[8] = np.nan
    fit = fit_equal_noise(convert(X), convert(y))
    assert not jax.config.jax_enable_x64
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(fit))
    assert_matches(fit, reference.tls(X, y, "equal"), 1e-11)


def test_host_array_keeps_float64_after_use_in_float32_jit(rng):
    X, y = simulate_data(rng, p=2)
    jax.jit(lambda X, y: X.sum() + y.sum())(X, y)
    assert_matches(fit_equal_noise(X, y), reference.tls(X, y, "equal"), 1e-12)


def test_read_only_memory_map_is_fitted_in_chunks(rng, tmp_path):
    X, y = simulate_data(rng, (3, 3001), n=64, p=2)
    np.save(tmp_path / "X.npy", X)
    original_y = y.copy()
    fit = fit_equal_noise(np.load(tmp_path / "X.npy", mmap_mode="r"), y[0])
    np.testing.assert_array_equal(y, original_y)
    assert fit.coef.flags.writeable
    for i in (0, 1, 1500, 3000):
        assert_matches(index_batch(fit, (0, i)), reference.tls(X[0, i], y[0, i], "equal"))
        assert_matches(index_batch(fit, (2, i)), reference.tls(X[2, i], y[0, i], "equal"), 1e-7)


def test_three_million_fits_match_separately_fitted_chunks():
    x = jax.random.normal(jax.random.key(0), (3_000_000, 4, 2))
    X, y = x[..., :1], x[..., 0] + 0.1 * x[..., 1]
    full_fit = fit_equal_noise(X, y)
    for start in (0, 1_000_000, 2_000_000):
        chunk = slice(start, start + 1_000_000)
        chunk_fit = fit_equal_noise(X[chunk], y[chunk])
        ok = np.asarray(chunk_fit.ok)
        assert ok.mean() > 0.9
        np.testing.assert_allclose(
            full_fit.coef[chunk][ok], chunk_fit.coef[ok], rtol=1e-5, atol=1e-6
        )


@pytest.mark.parametrize(
    ("xp", "input_dtype", "result_dtype"),
    [
        (np, np.int16, np.float64),
        (np, np.float16, np.float32),
        (jnp, jnp.bfloat16, np.float32),
        (jnp, np.int32, np.float32),
    ],
)
def test_result_dtype_follows_input_dtype(xp, input_dtype, result_dtype):
    state = jaxtls.covariance(
        xp.array([0, 1, 2, 3], input_dtype), xp.array([0, 1, 1, 2], input_dtype)
    )
    assert isinstance(state.mean, xp.ndarray)
    assert state.mean.dtype == result_dtype
    np.testing.assert_allclose(state.mean, [1.5, 1], rtol=1e-6)


def test_any_jax_argument_gives_jax_result(rng, dtype):
    X, y = (a.astype(dtype) for a in simulate_data(rng, p=2))
    fit = jaxtls.tls(X, y, noise=[1.0, jnp.asarray(2.0), 3.0])
    assert isinstance(fit.coef, jax.Array)
    assert fit.coef.dtype == fit.pvalue.dtype == fit.conf_int()[0].dtype == dtype
    assert_matches(fit, reference.tls(X, y, [1, 2, 3]), 1000 * np.finfo(dtype).eps)


def test_host_arrays_inside_jit_keep_float64_accuracy(rng):
    X, y = simulate_data(rng, p=2, offset=1e9)
    coef = jax.jit(lambda factor: factor * fit_equal_noise(X, y).coef.astype(np.float32))(2.0)
    np.testing.assert_allclose(coef, 2 * reference.tls(X, y, "equal").coef, rtol=1e-6)


def test_every_argument_broadcasts(rng):
    X, y = simulate_data(rng, (2, 1), p=2)
    y = y + 0.05 * rng.normal(size=(2, 3, 40))
    weights, noise = rng.uniform(0.5, 2, (3, 40)), rng.uniform(0.5, 2, (4, 1, 1, 3))
    fit = jaxtls.tls(X, y, weights=weights, noise=noise)
    assert fit.coef.shape == (4, 2, 3, 2)
    for k, i, j in np.ndindex(4, 2, 3):
        assert_matches(
            index_batch(fit, (k, i, j)), reference.tls(X[i, 0], y[i, j], noise[k, 0, 0], weights[j])
        )


def test_empty_batch_and_zero_rows_are_accepted():
    assert jaxtls.ols(np.zeros((0, 5, 2)), np.zeros((0, 5))).coef.shape == (0, 2)
    assert jaxtls.ols(np.zeros((0, 2)), np.zeros(0)).status == jaxtls.Status.TOO_FEW_ROWS


def test_nested_vmap_and_scan_match_direct_call(rng):
    X, y = map(jnp.asarray, simulate_data(rng, (2, 3), p=2))
    direct = fit_equal_noise(X[:, :1], y[:, :1] + 0.1 * y)
    map_over_y = jax.vmap(fit_equal_noise, (None, 1))
    mapped = jax.jit(jax.vmap(map_over_y))(X[:, 0], jnp.swapaxes(y[:, :1] + 0.1 * y, 1, 2))
    assert_same_fits(mapped, direct, 1e-4)
    scanned = jax.lax.map(
        lambda arguments: fit_equal_noise(*arguments), (X[:, :1], y[:, :1] + 0.1 * y)
    )
    assert_same_fits(scanned, direct, 1e-4)


def test_vmapped_gradient_matches_batched_gradient(rng):
    X, y = map(jnp.asarray, simulate_data(rng, (5,), p=1))
    X = X.at[2].set(0.7)
    compute_gradient = jax.grad(lambda X, y: fit_equal_noise(X, y).intercept.sum(), 1)
    mapped = jax.jit(jax.vmap(compute_gradient))(X, y)
    np.testing.assert_allclose(mapped, compute_gradient(X, y), atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(mapped[2], 1 / 40, rtol=1e-5)


def test_multithreaded_batch_matches_single_jit_program(rng, plans):
    X = jnp.asarray(rng.normal(size=(1003, 1, 200, 7)), np.float32)
    y = X.sum(-1) + jnp.asarray(rng.normal(size=(1003, 2, 200)), np.float32).at[5].set(np.nan)
    fit_ols = functools.partial(jaxtls.ols, weights=rng.uniform(0.5, 2, 200))
    with override_config(CPU, thread_count=3), jax.transfer_guard("disallow"):
        actual = fit_ols(X, y)
    expected = jax.jit(fit_ols)(X, y)
    if jax.default_backend() == "cpu":
        assert len(plans[0].chunks.get_slices(2006)) == 3
    assert isinstance(actual.coef, jax.Array)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, strict=True)


def test_new_fit_values_do_not_retrace(rng):
    chex.clear_trace_counter()
    compiled = jax.jit(chex.assert_max_traces(lambda fit: fit.predict(jnp.ones((3, 2))), n=1))
    for _ in range(2):
        fit = fit_equal_noise(*simulate_data(rng, p=2))
        np.testing.assert_allclose(compiled(fit), fit.coef.sum() + fit.intercept, rtol=1e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = None
