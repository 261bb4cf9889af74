"""Data with more digits than the computation keeps its variation, or raises `ValueError`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxtls
from tests import reference

ROW_COUNT, START = 200, 1_700_000_000
ONES = np.ones(ROW_COUNT, np.float32)


@pytest.fixture
def data(rng):
    """Return timestamps in seconds, and readings that rise by 0.01 in each."""
    elapsed = np.arange(ROW_COUNT)
    return START + elapsed.astype(float), 0.01 * elapsed + 0.01 * rng.normal(size=ROW_COUNT)


def assert_fields_close(fit, expected):
    assert fit.ok.all()
    for name in "coef", "intercept", "stderr", "intercept_stderr", "sigma":
        assert_allclose(getattr(fit, name), getattr(expected, name), 2e-5, err_msg=name)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.int64, pd.Series, lambda t: jnp.asarray(t, jnp.int32)]
)
def test_timestamps_beside_a_jax_array_keep_their_resolution(data, convert):
    t, y = data
    fit, expected = jaxtls.ols(convert(t), y, weights=jnp.asarray(ONES)), reference.ols(t, y)
    assert isinstance(fit.coef, jax.Array)
    assert fit.cov is None
    assert_fields_close(fit, expected)
    predictions = expected.coef * t + expected.intercept
    assert_allclose(fit.predict(convert(t)), predictions, atol=1e-5)
    assert_allclose(fit.filled(0).residuals(convert(t), y), y - predictions, atol=1e-5)


def test_traced_integers_and_gradients_keep_their_resolution(data):
    t, y = data

    def compute_loss(weights, t):
        fit = jaxtls.ols(t, y + 1e9, weights=weights)
        return fit.coef[0] + fit.residuals(t, y + 1e9)[0]

    gradient = jax.jit(jax.grad(compute_loss))(ONES, t.astype(np.int32))
    # A weight moves the parameters by the row's influence times its residual.
    design = np.column_stack([t - START, ONES])
    influence = np.linalg.pinv(design)
    expected = (influence[0] - influence[1]) * (y - design @ (influence @ y))
    assert_allclose(gradient, expected, atol=1e-3 * np.abs(expected).max())


def test_offsets_of_several_columns_outputs_and_channels(rng):
    X = rng.normal(size=(2, ROW_COUNT, 2))
    y = X @ [[1, 2], [3, 4]] + 0.1 * rng.normal(size=X.shape) + [0, 1e12]
    X += [[[1e9, 0]], [[-1e5, 1e13]]]
    X[0, 60:], y[0, 60:] = 0, np.nan  # The padding is most of the record.
    fit = jaxtls.tls(X, y, noise=jnp.ones(4), multi_output=True, cov=True)
    for channel in 0, 1:
        expected = reference.tls(X[channel], y[channel], np.ones(4))
        assert_fields_close(jax.tree.map(lambda a: a[channel], fit), expected)  # noqa: B023
        scale = np.sqrt(np.einsum("iaia,jbjb->iajb", expected.cov, expected.cov))
        assert_allclose(fit.cov[channel] / scale, expected.cov / scale, atol=1e-4)


def test_complex_offsets(rng):
    x, noise = rng.normal(size=(2, ROW_COUNT, 2)) @ [1, 1j]
    x, y = x + (1e9 - 3e9j), (2 + 1j) * x + 0.1 * noise
    assert_fields_close(jaxtls.ols(x, y, weights=jnp.asarray(ONES)), jaxtls.ols(x, y))
    state = jaxtls.covariance(x, y, weights=jnp.asarray(ONES))
    assert_fields_close(jaxtls.ols(state), jaxtls.ols(x, y))


def test_windows_and_their_predictions(data):
    t, y = data
    fit = jaxtls.ols(t, jnp.asarray(y), window=jaxtls.Sliding(50, 50))
    expected = reference.ols(t[50:100], y[50:100])
    assert_fields_close(jax.tree.map(lambda a: a[1], fit), expected)
    assert_allclose(fit.predict(t)[100:150], expected.coef * t[100:150] + expected.intercept, 1e-5)


@pytest.mark.parametrize("is_first_block_on_device", [False, True])
def test_streams_keep_the_resolution_of_blocks_and_rows(data, is_first_block_on_device):
    t, y = data
    weights = jnp.ones(99) if is_first_block_on_device else None
    state = jaxtls.covariance(t[:99], y[:99], weights=weights)
    state = state.update(t[99:198], jnp.asarray(y[99:198]))
    state = state.update_row(t[198], y[198]).update_row(jnp.int32(t[199]), y[199])
    fit, expected = jaxtls.ols(state), reference.ols(t, y)
    assert_fields_close(fit, expected)
    assert_allclose(fit.predict(t), expected.coef * t + expected.intercept, atol=1e-5)


def test_float64_fit_is_applied_to_jax_arrays(data):
    t, y = data
    fit = jaxtls.ols(t, y)
    assert_allclose(jax.jit(fit.predict)(t.astype(np.int32)), fit.predict(t), atol=1e-6)
    inverse = jaxtls.ols(y, t)
    assert_allclose(inverse.residuals(jnp.asarray(y), t), inverse.residuals(y, t), atol=1e-4)
    on_device = jnp.asarray(t, jnp.int32)
    assert_allclose(inverse.residuals(y, on_device), inverse.residuals(y, t), atol=1e-4)


def test_arx_signal_with_an_offset(rng):
    u, y = rng.normal(size=(2, ROW_COUNT))
    for row in range(1, ROW_COUNT):
        y[row] = 0.5 * y[row - 1] + u[row - 1] + 0.01 * y[row]
    model = jaxtls.arx(jnp.asarray(u), y + 1e9, na=1, nb=1, noise="equation")
    expected = reference.ols(np.column_stack([y + 1e9, u])[:-1], y[1:] + 1e9)
    assert_allclose([model.a.item(), model.b.item()], expected.coef, 1e-5)
    assert_allclose(model.intercept, expected.intercept, 1e-5)
    with pytest.raises(ValueError, match="y would lose its variation in float32"):
        model.predict(u, y + 1e9)


@pytest.mark.parametrize("convert", [np.asarray, pd.Series, pl.Series])
def test_nanosecond_timestamps_keep_their_resolution_in_float64(data, convert):
    elapsed, y = np.arange(ROW_COUNT), data[1]
    t = convert(START * 10**9 + elapsed)
    fit, expected = jaxtls.ols(t, y), reference.ols(elapsed.astype(float), y)
    assert_allclose(fit.coef, expected.coef, 1e-12)
    assert_allclose(fit.predict(t), expected.coef * elapsed + expected.intercept, atol=1e-12)


def test_loss_that_no_offset_prevents_raises(data):
    t, y = data[0], jnp.asarray(data[1])
    steps = np.repeat([0, 1e9, 2e9, 3e9], 50) + t
    nanoseconds = pd.DataFrame({"t": START * 10**9 + np.arange(ROW_COUNT), "x": t})
    calls = [
        lambda: jaxtls.ols(np.column_stack([t, ONES]), y, intercept=False),
        lambda: jaxtls.ols(steps, y, window=25),
        lambda: jaxtls.ols(1e-50 * (t - START), y),
        lambda: jaxtls.covariance(t + 1.7e15, y),
        lambda: jaxtls.ols(y, [y, t]),
        lambda: jaxtls.ols(nanoseconds, data[1]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="would lose its variation"):
            call()


@pytest.mark.parametrize("convert", [np.int64, np.float64])
def test_exact_counter_with_a_large_offset_has_slope_one(rng, convert):
    x = convert(rng.integers(1, 9, (2000, 100)).cumsum(axis=1))
    fit = jaxtls.ols(x[..., None], x + convert(1.7e15))
    assert fit.ok.all()
    assert_allclose(fit.coef, 1, 1e-12)
