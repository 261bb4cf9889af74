"""Windows under `grad` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtls
from jaxtls import Exponential, Sliding
from tests import reference
from tests.reference.windows import refit_window
from tests.support.assertions import assert_same_fits
from tests.support.finite_differences import (
    assert_close,
    cast_arrays,
    differentiate_numerically,
    sample_direction,
)
from tests.support.simulation import simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")


@pytest.mark.parametrize("window", [Sliding(12), Sliding(150, step=2), Exponential(9)], ids=str)
def test_gradient_matches_finite_differences_of_refits(rng, x64, window):
    point = (*simulate_data(rng, n=200, p=1), rng.uniform(0.5, 2, 200))
    point[1][170] = np.nan
    ends, direction = np.array([151, 175, 199]), sample_direction(rng, point)

    def compute_loss(fit):
        return fit.coef[..., 0] + fit.intercept + 10 * fit.stderr[..., 0] + fit.sigma

    def compute_actual(X, y, weights):
        fit = jaxtls.tls(X, y, noise="equal", weights=weights, window=window)
        return compute_loss(fit)[ends // window.step].sum()

    def compute_expected(X, y, weights):
        fits = (
            refit_window(reference.tls, X, y, window, end, weights, noise="equal") for end in ends
        )
        return sum(map(compute_loss, fits))

    gradient = jax.jit(jax.grad(compute_actual, (0, 1, 2)))(*cast_arrays(point, float))
    actual = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    assert_close(actual, differentiate_numerically(compute_expected, point, direction), 1e-7)
    assert not any(g[170].any() for g in gradient)


def test_vmap_matches_batched_call(rng):
    X, y = cast_arrays(simulate_data(rng, (3,), n=50, p=1), jnp.float32)
    mapped = jax.vmap(lambda X, y: jaxtls.ols(X, y, window=10))(X, y)
    assert_same_fits(mapped, jaxtls.ols(X, y, window=10), 1e-6)
    np.testing.assert_array_equal(mapped.rows, np.arange(50))
