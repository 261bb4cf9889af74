"""The single-fit executor, which computes one small fit of NumPy arrays without XLA."""

import jax
import numpy as np
import pytest

import jaxtls
from jaxtls._execution.plan import Executor
from tests import reference
from tests.support.assertions import assert_matches
from tests.support.simulation import simulate_data


@pytest.fixture(autouse=True)
def _forbid_chunk_executor(plans):
    yield
    assert plans[0].executor is Executor.SINGLE_FIT
    assert Executor.CHUNKS not in {plan.executor for plan in plans}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("output_count", [None, 2])
def test_matches_reference_at_any_row_count_with_weights_and_gaps(rng, output_count, intercept):
    options = {"intercept": intercept, "multi_output": bool(output_count), "cov": True}
    for n in 12, 57, 3001:
        X, y = simulate_data(rng, n=n, p=2, output_count=output_count)
        weights, noise = rng.uniform(0.5, 2, n), [1, 0, 2, 1][: 2 + (output_count or 1)]
        X[0, 1], y[3], weights[5:7] = np.nan, np.nan, (0, np.nan)
        fit = jaxtls.tls(np.ma.masked_invalid(X), y, noise=noise, weights=weights, **options)
        assert_matches(fit, reference.tls(X, y, noise, weights, intercept=intercept))
        fit = jaxtls.ols(X, y, weights=weights, **options)
        assert_matches(fit, reference.ols(X, y, weights, intercept=intercept))


def test_tls_converges_at_high_noise(rng):
    X, y = simulate_data(rng, n=200, noise_std=1)
    assert_matches(jaxtls.tls(X, y, noise="equal"), reference.tls(X, y, "equal"))


def test_result_shapes_and_dtypes_match_traced_fit(rng):
    X, y = (a.astype(">f4") for a in simulate_data(rng, (1, 1)))
    original_X = X.copy()
    with jax.disable_jit():
        fit = jaxtls.tls(X, y, noise="standardize")
    traced = jax.eval_shape(
        lambda *a: jaxtls.tls(*a, noise="standardize"), *map(np.float32, (X, y))
    )
    for a, b in zip(jax.tree.leaves(fit), jax.tree.leaves(traced), strict=True):
        assert (type(a), a.shape, a.dtype, a.flags.writeable) == (
            np.ndarray,
            b.shape,
            b.dtype,
            True,
        )
    np.testing.assert_array_equal(X, original_X)
