"""Labels that disagree give the right value, or an error that lists both."""

import re

import dask.array
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxtls
from tests import reference
from tests.support.simulation import simulate_data


@pytest.fixture
def data(rng):
    X, y = simulate_data(rng, p=2)
    time = pd.date_range("2026-01-01", periods=len(y))
    return pd.DataFrame(X, time, ["a", "b"]), pd.Series(y, time, name="y")


@pytest.fixture
def channels():
    x = pd.Series([0.0, 1, 2, 3], name="x")
    return x, pd.DataFrame({"north": 2 * x, "south": 4 * x}).T


@pytest.mark.parametrize("convert_y", [pd.Series.copy, pd.Series.to_numpy])
def test_noise_is_matched_to_columns_by_name(data, convert_y):
    X, y = data
    expected = reference.tls(X.to_numpy(), y.to_numpy(), [1, 0.1, 2]).coef
    noise = pd.Series({"b": 0.1, "y": 2, "a": 1})
    matrix = pd.DataFrame(np.diag(noise**2), noise.index, noise.index)[["y", "a", "b"]]
    for option in noise, jaxtls.Correlated(matrix):
        assert_allclose(jaxtls.tls(X, convert_y(y), noise=option).coef, expected)


def test_default_labels_are_positions_unless_they_are_reordered(data):
    X, y = data
    fit, unnamed = jaxtls.ols(X, y), pd.DataFrame(X.to_numpy())
    assert_allclose(fit.predict(unnamed), fit.predict(X))
    assert_allclose(jaxtls.ols(unnamed, y.to_numpy()).predict(unnamed[[1, 0]]), fit.predict(X))
    expected = jaxtls.tls(X, y, noise=[1, 2, 3]).coef
    assert_allclose(jaxtls.tls(X, y, noise=pd.Series([1, 2, 3])).coef, expected)


def test_swapped_channels_are_matched_after_the_fit_and_in_a_stream(channels):
    x, y = channels
    assert_allclose(jaxtls.ols(x, y).residuals(x, y[::-1]), 0, atol=1e-12)
    state = jaxtls.Covariance.empty(1, 2).update(x, y).update(x, y[::-1])
    assert_allclose(jaxtls.ols(state).to_frame()["coef", "x"][["north", "south"]], [2, 4])


def test_one_channel_is_not_broadcast_to_the_others(channels):
    x, y = channels
    with pytest.raises(ValueError, match=re.escape("y lacks ['north']")):
        jaxtls.covariance(x, y).update(x, y.loc["south"])


def test_stream_takes_the_first_labels_that_it_is_given(channels):
    x, y = channels
    state = jaxtls.covariance(x.to_numpy(), y.to_numpy()).update(x, y).update(x, y[::-1])
    assert_allclose(jaxtls.ols(state).coef[:, 0], [2, 4])


@pytest.mark.parametrize("transform", [lambda fit: fit, jax.device_get])
def test_predict_on_other_columns_lists_both(data, transform):
    X, y = data
    fit = transform(jaxtls.ols(X.set_axis(["temp", "rh"], axis=1), y))
    message = "X has ['wind', 'temp'], but the fit has ['temp', 'rh']"
    with pytest.raises(ValueError, match=re.escape(message)):
        fit.predict(X.set_axis(["wind", "temp"], axis=1))


def test_reversed_rows_of_dataarrays_are_matched(data):
    X, y = (xr.DataArray(a) for a in data)
    assert_allclose(jaxtls.ols(X, y[::-1]).coef, reference.ols(X.values, y.values).coef)


def test_shuffled_rows_beside_a_reset_index_raise(rng, data):
    X, y = (a.reset_index(drop=True).sample(frac=1, random_state=0) for a in data)
    with pytest.raises(ValueError, match="different pandas indexes"):
        jaxtls.ols(X.reset_index(drop=True), y)


def test_transposed_dimensions_raise():
    X = xr.DataArray(np.ones((2, 2, 5, 1)), dims=("lat", "lon", "time", "band"))
    with pytest.raises(ValueError, match="dimension 'lat' in y, but 'lon' in X"):
        jaxtls.ols(X, X[..., 0].transpose("lon", "lat", "time"))


def test_labels_inside_lists_are_checked(data):
    X, y = data
    halves = slice(20), slice(20, 40)
    fit = jaxtls.ols([X[rows] for rows in halves], [y[rows] for rows in halves])
    assert_allclose(fit.coef[1], reference.ols(X.to_numpy()[20:], y.to_numpy()[20:]).coef)
    with pytest.raises(ValueError, match="different pandas indexes"):
        jaxtls.ols(X, [y, y[::-1]])
    with pytest.raises(ValueError, match="must have equal regressor labels"):
        jaxtls.ols([X, X[["b", "a"]]], y)


def test_windowed_predictions_must_start_at_the_fitted_rows(data):
    X, y = data
    fit = jaxtls.ols(X, y, window=jaxtls.Sliding(9, step=4, center=True))
    assert_allclose(fit.predict(X[:30]), fit.predict(X.to_numpy())[:30])
    with pytest.raises(ValueError, match="must start with the fitted rows"):
        fit.predict(X[10:])


def test_unlabeled_rows_beside_two_orders_raise(data):
    X, y = data
    with pytest.raises(ValueError, match="weights has none"):
        jaxtls.ols(X, y[::-1], weights=np.ones(len(y)))


def test_only_names_of_columns_are_labels(data):
    X, y = data
    fit = jaxtls.ols(X[["a"]], y)
    expected = fit.predict(X["a"].to_numpy())
    assert_allclose(fit.predict(X[["a"]].iloc[0]), expected[:1])
    lazy = dask.array.from_array(X["a"].to_numpy())
    for value in lazy, xr.DataArray(lazy):
        assert_allclose(fit.predict(value), expected)
    with pytest.raises(ValueError, match=re.escape("X has ['b'], but the fit has ['a']")):
        fit.predict(X["b"])
