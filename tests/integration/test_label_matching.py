"""Each public call matches the labels of each argument by name, or raises `ValueError`."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import jaxtls
from jaxtls.sklearn import TLSRegressor

pytestmark = pytest.mark.usefixtures("fast_compilation")

COORDS = {
    "time": pd.date_range("2026-01-01", periods=24),
    "past": [0, 1],
    "regressor": ["a", "b"],
    "output": ["p", "q"],
    "column": ["a", "b", "y"],
    "other_column": ["a", "b", "y"],
    "joint_column": ["a", "b", "p", "q"],
    "channel": ["north", "south", "west"],
    "axis": ["lon", "lat"],
}
# The dimensions of each argument that a call below can name. A suffix makes a second one.
DIMS = {
    "X": ("time", "regressor"),
    "y": ("time",),
    "Y": ("time", "output"),
    "channels": ("channel", "time"),
    "weights": ("time",),
    "channel_weights": ("channel", "time"),
    "noise": ("column",),
    "joint_noise": ("joint_column",),
    "channel_noise": ("channel", "column"),
    "matrix": ("column", "other_column"),
    "x_std": ("time", "regressor"),
    "per_regressor": ("regressor",),
    "per_output": ("output",),
    "per_channel": ("channel",),
    "orders": ("regressor",),
    "corr": ("regressor", "output"),
    "row": ("channel", "regressor"),
    "history": ("past", "output"),
    "positions": ("channel", "axis"),
}


def make_argument(name):
    """Return the seeded DataArray for the parameter `name`, with values from 0.2 to 0.6."""
    kind, rng = name.removesuffix("_new"), np.random.default_rng(list(name.encode()))
    coords = {dim: COORDS[dim] for dim in DIMS[kind]}
    values = rng.uniform(0.2, 0.6, [len(labels) for labels in coords.values()])
    if kind == "matrix":
        values = values @ values.T
    elif kind == "orders":
        values = np.array([1, 2] if name == kind else [2, 1])
    return xr.DataArray(values, coords, name="y" if kind == "y" else None)


def to_pandas(array):
    return array.to_pandas().rename(array.name) if array.ndim == 1 else array.to_pandas()


def to_polars(array):
    """Use polars for a table of rows by columns, and pandas for labels that polars lacks."""
    if array.ndim == 1 or array.dims[0] != "time":
        return to_pandas(array)
    return pl.DataFrame(array.values, [*map(str, array[array.dims[1]].values)], orient="row")


def get_line_values(ax):
    values = [np.ravel(line.get_ydata()) for line in ax.lines]
    plt.close(ax.figure)
    return np.concatenate(values)


def get_point_values(ax):
    """Return a value that combines the position and the color of each point."""
    points = ax.collections[0]
    plt.close(ax.figure)
    return np.asarray(points.get_offsets().sum(axis=1) * points.get_array())


def fit_arx(X, Y):
    return jaxtls.arx(X, Y, na=1, nb=1, noise="equation")


def make_stream(X, channels):
    return jaxtls.Covariance.empty(2, 3).update(X, channels)


# Each call returns values that depend on the pairing of its arguments' entries.
CALLS = {
    "ols": lambda X, channels, channel_weights: (
        jaxtls.ols(X, channels, weights=channel_weights).coef
    ),
    "tls": lambda X, y, weights, noise: jaxtls.tls(X, y, weights=weights, noise=noise).coef,
    "tls channels": lambda X, channels, channel_noise: (
        jaxtls.tls(X, channels, noise=channel_noise).coef
    ),
    "tls outputs": lambda X, Y, joint_noise: (
        jaxtls.tls(X, Y, noise=joint_noise, multi_output=True).coef
    ),
    "Correlated": lambda X, y, matrix: jaxtls.tls(X, y, noise=jaxtls.Correlated(matrix)).coef,
    "tls Covariance": lambda X, channels, channel_noise: (
        jaxtls.tls(jaxtls.covariance(X, channels), noise=channel_noise).coef
    ),
    "pcr": lambda X, y: jaxtls.pcr(X, y, rank=2).coef,
    "stepwise": lambda X, y: jaxtls.stepwise(X, y, force=[0, 1]).coef,
    "spectrum": lambda X, weights: jaxtls.spectrum(X, weights=weights).singular_values,
    "wtls": lambda X, y, x_std, weights, per_regressor: (
        jaxtls.wtls(X, y, x_std=x_std, y_std=weights, corr=per_regressor).coef
    ),
    "predict": lambda X, y, X_new: jaxtls.ols(X, y).predict(X_new),
    "residuals": lambda X, channels, X_new, channels_new: jaxtls.ols(X, channels).residuals(
        X_new, channels_new
    ),
    "residuals outputs": lambda X, Y, X_new, Y_new: jaxtls.ols(X, Y, multi_output=True).residuals(
        X_new, Y_new
    ),
    "residuals window": lambda X, y, X_new, y_new: jaxtls.ols(X, y, window=8).residuals(
        X_new, y_new
    ),
    "update": lambda X, channels, X_new, channels_new: (
        make_stream(X, channels).update(X_new, channels_new).matrix
    ),
    "update_row": lambda X, channels, row, per_channel, per_channel_new: (
        make_stream(X, channels).update_row(row, per_channel, weight=per_channel_new).matrix
    ),
    "merge": lambda X, channels, X_new, channels_new: (
        make_stream(X, channels).merge(jaxtls.covariance(X_new, channels_new)).matrix
    ),
    "forget": lambda X, channels, per_channel: (
        make_stream(X, channels).forget(per_channel).factor[:, -1, -1]
    ),
    "arx": lambda X, y, per_regressor: (
        jaxtls.arx(X, y, na=1, nb=1, noise=jaxtls.SignalNoise(per_regressor, 1)).b
    ),
    "arx orders": lambda X, y, orders, orders_new: (
        jaxtls.arx(X, y, na=0, nb=orders, nk=orders_new, noise="equation").b
    ),
    "arx_orders": lambda X, y: jaxtls.arx_orders(X, y, na=1, nb=1).aic,
    "simulate": lambda X, Y, X_new, history: fit_arx(X, Y).simulate(X_new, history),
    "ARX.predict": lambda X, Y, X_new, Y_new: fit_arx(X, Y).predict(X_new, Y_new),
    "check": lambda X, Y, X_new, Y_new: fit_arx(X, Y).check(X_new, Y_new).fit,
    "plot.simulation": lambda X, y, X_new, y_new: get_line_values(
        jaxtls.plot.simulation(fit_arx(X, y), X_new, y_new)
    ),
    "plot.fit": lambda X, y, X_new, y_new: get_line_values(
        jaxtls.plot.fit(jaxtls.ols(X, y, cov=True), X_new, y_new, "a")
    ),
    "TLSRegressor": lambda X, y, weights, noise: (
        TLSRegressor(noise=noise).fit(X, y, weights=weights).coef_
    ),
    "TLSRegressor.score": lambda X, y, X_new, y_new, weights_new: np.array(
        TLSRegressor(noise="equal").fit(X, y).score(X_new, y_new, weights_new)
    ),
    "plot.sensor_map": lambda X, channels, positions: get_point_values(
        jaxtls.plot.sensor_map(jaxtls.ols(X, channels), positions, "a")
    ),
}
# A factor's columns cannot be permuted, and scikit-learn requires the fitted order.
ORDER_SENSITIVE_CALLS = ("merge", "TLSRegressor.score")


def call_or_refuse(call, arguments, convert):
    """Return the sorted values of the result, or None if the call raises `ValueError`."""
    try:
        return np.sort(call(**{name: convert(a) for name, a in arguments.items()}), axis=None)
    except ValueError:
        return None


def count_labeled(arguments, dim):
    """Return how many axes of `arguments` hold the labels of `dim`."""
    return sum(
        COORDS[dim][0] in array.indexes[d] for array in arguments.values() for d in array.dims
    )


@pytest.mark.filterwarnings("ignore::jaxtls.sklearn.FitWarning")
@pytest.mark.parametrize("convert", [to_pandas, to_polars, xr.DataArray.copy])
@pytest.mark.parametrize("call_name", CALLS)
def test_labels_are_matched_or_refused(rng, call_name, convert):
    call = CALLS[call_name]
    arguments = {name: make_argument(name) for name in call.__code__.co_varnames}
    expected = np.sort(call(**{name: convert(a) for name, a in arguments.items()}), axis=None)
    assert np.isfinite(expected).any()

    for name, array in arguments.items():
        for dim in set(array.dims) - {"past", "axis"}:
            # polars has no row labels, and new inputs of `simulate` have no rows to agree with.
            is_free = (call_name, name) == ("simulate", "X_new") or convert is to_polars
            if dim == "time" and is_free:
                continue
            size = array.sizes[dim]
            permuted = array.isel({dim: np.roll(np.arange(size), rng.integers(1, size))})
            actual = call_or_refuse(call, arguments | {name: permuted}, convert)
            if actual is None:
                assert dim == "time" or call_name in ORDER_SENSITIVE_CALLS, (
                    f"{name} permuted along {dim}"
                )
            else:
                np.testing.assert_allclose(actual, expected, 1e-6, 1e-9, err_msg=f"{name}, {dim}")

            # A different or missing label is refused, if another argument has that label.
            has_own_rows = dim == "time" and call_name in ("predict", "update_row", "forget")
            if count_labeled(arguments, dim) < 2 or (has_own_rows and name == "X_new"):
                continue
            if (call_name, name, dim) == ("plot.sensor_map", "channels", "channel"):
                continue  # The table of positions may list more channels than were fitted.
            labels = array.indexes[dim].delete(0)
            other = pd.Timestamp("2000") if dim == "time" else "other"
            for changed in (
                array.assign_coords({dim: labels.insert(0, other)}),
                array.sel({dim: labels}),
            ):
                actual = call_or_refuse(call, arguments | {name: changed}, convert)
                assert actual is None, f"{name} with the {dim} labels {changed[dim].values}"


def test_xarray_adapter_matches_labels_or_refuses(rng):
    calls = {
        "noise": lambda X, channels, weights, channel_noise: jaxtls.xarray.fit(
            jaxtls.tls, X, channels, "time", weights=weights, noise=channel_noise
        ),
        "Correlated": lambda X, y, matrix: jaxtls.xarray.fit(
            jaxtls.tls, X, y, "time", noise=jaxtls.Correlated(matrix)
        ),
        "wtls": lambda X, y, x_std, weights, per_regressor: jaxtls.xarray.fit(
            jaxtls.wtls, X, y, "time", x_std=x_std, y_std=weights, corr=per_regressor
        ),
    }
    for call in calls.values():
        arguments = {name: make_argument(name) for name in call.__code__.co_varnames}
        expected = call(**arguments)["coef"]
        for name, array in arguments.items():
            for dim in array.dims:
                permuted = array.isel({dim: rng.permutation(array.sizes[dim])[::-1]}).transpose()
                actual = call(**arguments | {name: permuted})["coef"].reindex_like(expected)
                xr.testing.assert_allclose(actual, expected, rtol=1e-6)
                if dim == "time" or count_labeled(arguments, dim) < 2:
                    continue
                labels = array.indexes[dim].delete(0)
                renamed = array.assign_coords({dim: labels.insert(0, "other")})
                for changed in renamed, array.sel({dim: labels}):
                    with pytest.raises(
                        ValueError, match=r"has \[.*\], but .* has \[|noise must be"
                    ):
                        call(**arguments | {name: changed})
