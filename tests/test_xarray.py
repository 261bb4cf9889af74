"""Fits of labeled arrays with `jaxtls.xarray`."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client

import jaxtls
from tests import reference
from tests.support.simulation import simulate_data


@pytest.fixture
def arrays(rng):
    """Return X `(band, time, lat)` and y `(lon, time, lat)`, with `lat` reversed in y."""
    X, y = simulate_data(rng, (2,), p=2)
    coords = {"time": pd.date_range("2026-01-01", periods=40), "lat": [10, 20]}
    X = xr.DataArray(X, coords | {"band": ["red", "blue"]}, ("lat", "time", "band"))
    y = xr.DataArray(y, coords, ("lat", "time")) * xr.DataArray([1, 2, 3], {"lon": [5, 6, 7]})
    return X.transpose("band", "time", "lat"), y.transpose("lon", "time", "lat").sel(lat=[20, 10])


def select_rows(arrays, lat, lon):
    return arrays[0].sel(lat=lat).values.T, arrays[1].sel(lat=lat, lon=lon).values


def test_dimensions_are_matched_by_name(arrays, tmp_path):
    weights = xr.DataArray(np.linspace(1, 2, 40), dims="time")
    noise = xr.DataArray([[1, 1], [2, 0], [1, 3]], {"lat": [10, 20]}, ("column", "lat"))
    result = jaxtls.xarray.fit(jaxtls.tls, *arrays, "time", noise=noise, weights=weights, cov=True)
    expected = reference.tls(*select_rows(arrays, 20, 6), [1, 0, 3], weights.values)
    for name, value in vars(expected).items():
        np.testing.assert_allclose(result[name].sel(lat=20, lon=6), value, 1e-9)
    assert list(result["coef"]["band"]) == ["red", "blue"]
    assert list(result["term"]) == ["red", "blue", "intercept"]
    result.to_netcdf(tmp_path / "fits.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "fits.nc"), result)


def test_dask_windows_stay_lazy_and_run_on_cluster(arrays):
    X, y = arrays[0].to_dataset("band"), arrays[1].chunk(lon=1, time=15)

    def fail_on_compute(*_, **__):
        pytest.fail("The lazy result was computed eagerly.")

    with dask.config.set(scheduler=fail_on_compute):
        lazy_result = jaxtls.xarray.fit(
            jaxtls.pcr, X, y, "time", window=jaxtls.Sliding(20, 10), rank=2
        )
    assert lazy_result["coef"].chunks
    assert lazy_result["kept"].dims[-2:] == ("time", "component")
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None):
        result = lazy_result.compute()
    expected = reference.ols(*(a[10:30] for a in select_rows(arrays, 10, 7)))
    np.testing.assert_allclose(result["coef"].sel(lat=10, lon=7, time="2026-01-30"), expected.coef)


def test_wtls_with_exact_regressor_matches_multi_output_ols(arrays):
    x, y = arrays[0].sel(band="red", drop=True).rename("red"), arrays[1]
    x_std = xr.DataArray([0, 0], {"lat": [10, 20]})
    wtls_result = jaxtls.xarray.fit(jaxtls.wtls, x, y, "time", x_std=x_std, y_std=1)
    ols_result = jaxtls.xarray.fit(jaxtls.ols, x, y, "time", multi_output=True)
    assert ols_result["status"].dims == ("lat",)
    xr.testing.assert_allclose(
        wtls_result["coef"], ols_result["coef"].transpose(*wtls_result["coef"].dims)
    )
    assert list(wtls_result["regressor"]) == ["red"]


def test_regressor_and_response_can_be_slices_of_one_array(arrays):
    X = arrays[0]
    window = jaxtls.Expanding(20)
    result = jaxtls.xarray.fit(
        jaxtls.ols, X.sel(band=["red"]), X.sel(band="blue"), "time", window=window
    )
    expected = reference.ols(*np.split(X.sel(lat=10).values.T, 2, axis=1))
    actual = result["coef"].sel(lat=10, band="red", time="2026-02-09")
    np.testing.assert_allclose(actual, expected.coef.item())


def test_ambiguous_or_mismatched_dimensions_raise(arrays):
    X, y = arrays
    with pytest.raises(ValueError, match="regressor_dim="):
        jaxtls.xarray.fit(jaxtls.ols, X, y.isel(lat=0, drop=True), "time")
    with pytest.raises(ValueError, match="dim='day'"):
        jaxtls.xarray.fit(jaxtls.ols, X, y, "day")
    with pytest.raises(ValueError, match="no label of 'time' in common"):
        jaxtls.xarray.fit(jaxtls.ols, X[:, :20], y[:, 20:], "time")
    with pytest.raises(TypeError, match="must be a DataArray"):
        jaxtls.xarray.fit(jaxtls.ols, X, y, "time", weights=np.ones((2, 40)))


def test_rows_that_one_array_lacks_stay_in_place(arrays):
    X, y = arrays
    window = jaxtls.Sliding(20, 10)
    result = jaxtls.xarray.fit(jaxtls.ols, X, y[:, ::2], "time", window=window)
    assert result.indexes["time"].equals(X.indexes["time"][9::10])
    expected = reference.ols(*(a[10:30:2] for a in select_rows(arrays, 10, 7)))
    np.testing.assert_allclose(result["coef"].sel(lat=10, lon=7, time="2026-01-30"), expected.coef)


def test_pandas_options_are_matched_by_label(arrays):
    X, y = arrays
    weights = pd.Series(np.linspace(1, 2, 40), X.indexes["time"])
    noise = pd.Series({"y": 3, "blue": 0, "red": 1})
    result = jaxtls.xarray.fit(jaxtls.tls, X, y, "time", noise=noise, weights=weights[::-1])
    expected = reference.tls(*select_rows(arrays, 20, 6), [1, 0, 3], weights.to_numpy())
    np.testing.assert_allclose(result["coef"].sel(lat=20, lon=6), expected.coef)


@pytest.mark.parametrize("window", [None, jaxtls.Sliding(20, 10)])
def test_coordinates_keep_their_attributes(arrays, window):
    X, y = (array.copy() for array in arrays)
    X["lat"].attrs, X["band"].attrs, y["lon"].attrs = {"units": "N"}, {"a": 1}, {"units": "E"}
    X["time"].attrs, X.attrs = {"axis": "T"}, {"units": "V"}
    result = jaxtls.xarray.fit(jaxtls.ols, X, y, "time", window=window)
    for name in result.coords:
        assert result[name].attrs == (X if name in X.coords else y)[name].attrs
    assert result["coef"].attrs == {}


def test_nullable_dataarrays_are_fitted():
    table = pd.DataFrame({"x": [0, 1, 2, 3], "y": [0, 2, None, 6]}, dtype="Int64")
    dataset = table.rename_axis("time").to_xarray()
    for X in dataset["x"], dataset[["x"]]:
        result = jaxtls.xarray.fit(jaxtls.ols, X, dataset["y"], "time")
        np.testing.assert_allclose(result["coef"], [2])


def test_unusable_coordinates_raise_with_the_cause(arrays):
    X, y = arrays
    with pytest.raises(ValueError, match="coordinate or dimension 'sigma'"):
        jaxtls.xarray.fit(jaxtls.ols, X, y.rename(lon="sigma"), "time")
    with pytest.raises(TypeError, match="elapsed seconds"):
        jaxtls.xarray.fit(jaxtls.ols, X["time"], y, "time")
    X, y = (a.assign_coords(site=a["lat"]).drop_vars("lat") for a in arrays)
    with pytest.raises(ValueError, match="'site' labels do not match"):
        jaxtls.xarray.fit(jaxtls.ols, X, y, "time")


def test_stacked_dimensions_and_row_coordinates_are_accepted(arrays):
    X, y = (a.expand_dims(level=[0]).stack(cell=["lat", "level"]) for a in arrays)
    result = jaxtls.xarray.fit(jaxtls.ols, X.assign_coords(sigma=X["time"].dt.day), y, "time")
    expected = reference.ols(*select_rows(arrays, 20, 6))
    np.testing.assert_allclose(result["coef"].sel(cell=(20, 0), lon=6), expected.coef)
    assert result["ok"].all()
