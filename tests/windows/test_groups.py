"""A grouped fit equals a separate fit of the rows of each group."""

import functools

import jax
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr

import jaxtls
import jaxtls.plot
import jaxtls.xarray
from jaxtls import Status
from tests import reference
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.execution import override_chunk_bytes, record_compilations
from tests.support.long_tables import simulate_long_table

pytestmark = pytest.mark.usefixtures("fast_compilation")

STATIONS = ["east", "north", "south", "west"]


@pytest.fixture
def table(rng):
    return simulate_long_table(rng)


def split_stations(table):
    """Yield the index and the rows of each station that has more than one row."""
    for index, station in list(enumerate(STATIONS))[1:]:
        yield index, table[table.station == station]


def pad_stations(table, column):
    """Return `column` as a batch `(stations, n)` that is padded with NaN."""
    rows = table.groupby("station").cumcount()
    return table.assign(row=rows).pivot(index="station", columns="row", values=column).to_numpy()


def test_groups_match_reference_and_predict_their_own_rows(table):
    fit = jaxtls.ols(table[["x"]], table.y, by=table.station)
    dataframe = fit.to_frame()
    assert fit.groups.tolist() == dataframe.index.tolist() == STATIONS
    assert (dataframe.index.name, fit.ok.tolist()) == ("station", [False, True, True, True])
    for index, rows in split_stations(table):
        assert_matches(index_batch(fit, index), reference.ols(rows[["x"]].values, rows.y.values))
    predictions = fit.predict([2.0, 3, 4], by=["west", None, "north"])
    expected = np.array([2, np.nan, 4]) * fit.coef[[3, 0, 1], 0] + fit.intercept[[3, 0, 1]]
    np.testing.assert_allclose(predictions, expected)
    with pytest.raises(ValueError, match="'up'.* only the groups"):
        fit.predict([1.0], by=["up"])
    with pytest.raises(ValueError, match="by="):
        fit.residuals(table.x, table.y)


def test_other_group_sizes_reuse_the_program(rng, table):
    jaxtls.ols(table[["x"]], table.y, by=table.station)
    other = simulate_long_table(rng, (3, 100, 50, 70))
    with record_compilations() as names:
        assert jaxtls.ols(other[["x"]], other.y, by=other.station).ok.any()
    assert not names


def test_groups_that_span_chunks_match_unchunked_groups(table, plans):
    with override_chunk_bytes(256):
        fit = jaxtls.ols(table[["x"]], table.y, by=table.station)
    assert plans[0].chunks.row_partition.part_count > 4
    assert_same_fits(fit, jaxtls.ols(table[["x"]], table.y, by=table.station))


def test_large_interleaved_table_matches_closed_form(rng):
    table = pd.DataFrame(rng.normal(size=(140_000, 3)), columns=["x", "z", "y"])
    by = rng.integers(70_000, size=len(table))
    state = jaxtls.covariance(table[["x", "z"]], table.y, by=by)
    np.testing.assert_allclose(state.mean, table.groupby(by).mean(), atol=1e-14)


def test_hac_of_each_group_matches_statsmodels_without_padding_to_longest(rng, plans):
    by = np.repeat(np.arange(301), [3000] + [12] * 300)
    x, y = rng.normal(size=(2, len(by)))
    fit = jaxtls.ols(x, y, by=by, stderr=jaxtls.HAC(2))
    assert len(plans) == 2
    for group in 0, 1, 300:
        model = sm.OLS(y[by == group], sm.add_constant(x[by == group]))
        expected = model.fit(cov_type="HAC", cov_kwds={"maxlags": 2}).bse[1]
        np.testing.assert_allclose(fit.stderr[group], expected, 1e-9)


def test_wtls_reads_error_bars_of_each_group(rng, table):
    table["x_std"] = rng.uniform(0.01, 0.05, len(table))
    fit = jaxtls.wtls(table.x, table.y, x_std=table.x_std, y_std=0.1, by=table.station)
    x, y, x_std = (pad_stations(table, name) for name in ("x", "y", "x_std"))
    assert_same_fits(fit, jaxtls.wtls(x[..., None], y, x_std=x_std[..., None], y_std=0.1))


def test_robust_marks_outliers_in_input_order(table):
    rows = [table.dropna().query("station == @name").index[7] for name in ("north", "west")]
    table.loc[rows, "y"] += 50
    fit = jaxtls.ols(table.x, table.y, by=table.station, robust=True)
    assert np.flatnonzero(fit.outliers).tolist() == sorted(rows)
    np.testing.assert_allclose(fit.coef[[1, 3], 0], [2, 1], atol=0.05)


def test_arx_lags_stay_within_groups(table):
    fit_arx = functools.partial(jaxtls.arx, table.x, table.y, na=1, nb=1, nk=0, noise="equation")
    model = fit_arx(by=table.station)
    windows = fit_arx(by=table.station, window=jaxtls.Expanding())
    predictions = model.predict(table.x, table.y, by=table.station)[:, 0]
    for index, rows in split_stations(table):
        X = np.column_stack([rows.y.shift(), rows.x])
        expected = reference.ols(X, rows.y.to_numpy())
        for actual in index_batch(model, index), index_batch(windows, rows.index[-1]):
            np.testing.assert_allclose([actual.a.item(), actual.b.item()], expected.coef, 1e-9)
        np.testing.assert_allclose(predictions[rows.index], X @ expected.coef + expected.intercept)
    with pytest.raises(ValueError, match="one record for each group"):
        model.check(table.x, table.y)


@pytest.mark.parametrize("stderr", [None, jaxtls.HAC(1)], ids=["summary", "rows"])
def test_traced_codes_match_labels(table, x64, stderr):
    codes = np.searchsorted(STATIONS, table.station)
    estimator = functools.partial(jaxtls.ols, table.x.values, table.y.values, stderr=stderr)
    fit = jax.jit(lambda codes: estimator(by=codes, group_count=5))(codes)
    assert (fit.groups.tolist(), fit.status[4]) == ([0, 1, 2, 3, 4], Status.TOO_FEW_ROWS)
    assert_same_fits(index_batch(fit, slice(4)), estimator(by=table.station))


def test_gradient_of_group_depends_only_on_its_rows(table, x64):
    gradient = jax.jit(
        jax.grad(lambda y: jaxtls.ols(table.x.values, y, by=table.station).coef[1, 0])
    )
    x = table.x.where((table.station == "north") & table.y.notna())
    expected = ((x - x.mean()) / ((x - x.mean()) ** 2).sum()).fillna(0)
    np.testing.assert_allclose(gradient(table.y.values), expected, atol=1e-13)


def test_grouped_covariance_is_updated_by_label(table):
    is_later = (table.index > 100) & (table.station != "east")
    first, later = table[~is_later], table[is_later]
    state = jaxtls.covariance(first.x, first.y, by=first.station)
    fit = jaxtls.ols(state.update(later.x, later.y, by=later.station))
    assert fit.groups.tolist() == STATIONS
    assert_same_fits(fit, jaxtls.ols(table[["x"]], table.y, by=table.station))
    with pytest.raises(ValueError, match="by="):
        state.update(later.x, later.y)


def test_table_without_groups_or_rows_gives_empty_result():
    assert jaxtls.ols([1.0, 2], [1.0, 2], by=[None, None]).coef.shape == (0, 1)
    assert jaxtls.ols([], [], by=[]).coef.shape == (0, 1)


def test_xarray_adapter_labels_groups_and_windows(table):
    table["time"] = table.time.dt.tz_convert(None)
    dataset = xr.Dataset.from_dataframe(table).set_coords(["station", "time"])
    fit_dataset = functools.partial(jaxtls.xarray.fit, jaxtls.ols, dataset.x, dataset.y, "index")
    fit_table = functools.partial(jaxtls.ols, table[["x"]], table.y, by=table.station)
    groups, windows = fit_dataset(by="station"), fit_dataset(by="station", time="time", window="5D")
    np.testing.assert_allclose(groups.coef.sel(station="south"), fit_table().coef[2])
    np.testing.assert_allclose(windows.coef, fit_table(window="5D", time=table.time).coef)
    assert windows.station.values.tolist() == table.station.tolist()

    series = dataset.swap_dims(index="time")
    daily = jaxtls.xarray.fit(jaxtls.ols, series.x, series.y, "time", window=jaxtls.Expanding("1D"))
    assert daily.indexes["time"].tolist() == table.time.groupby(table.time.dt.date).max().tolist()


def test_plot_has_line_for_each_group(table):
    fit = jaxtls.ols(table[["x"]], table.y, by=table.station, time=table.time, window="5D")
    ax = jaxtls.plot.coefficients(fit, ax=matplotlib.figure.Figure().subplots())
    assert [line.get_label() for line in ax.lines] == STATIONS
    rows = (table.station == "north").to_numpy()
    times, values = ax.lines[1].get_data()
    assert pd.DatetimeIndex(times).tolist() == table.time[rows].dt.tz_localize(None).tolist()
    np.testing.assert_array_equal(values, np.where(fit.ok, fit.coef[:, 0], np.nan)[rows])
    ax = jaxtls.plot.coefficients(fit, group="north", ax=matplotlib.figure.Figure().subplots())
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), values)
