"""Windows of time, and windows within groups, equal refits of their rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxtls
from jaxtls import Expanding, Exponential, Sliding, Status
from tests import reference
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.datasets import load_table
from tests.support.execution import override_chunk_bytes, parametrize_kernels
from tests.support.long_tables import find_window_rows, simulate_long_table

pytestmark = pytest.mark.usefixtures("fast_compilation")


@pytest.fixture
def table(rng):
    return simulate_long_table(rng)


def fit_table(table, window):
    return jaxtls.ols(table[["x"]], table.y, window=window, by=table.station, time=table.time)


def compute_discounts(table, row, window):
    """Return the discount of each row of `table` in the `window` at `row`."""
    size = getattr(window, "size", "10000D")
    if isinstance(size, int):
        is_earlier = find_window_rows(table, row, "10000D")
        return is_earlier * (is_earlier[::-1].cumsum()[::-1] <= size)
    discounts = find_window_rows(table, row, size, getattr(window, "center", False))
    ages = abs(table.time.iloc[row] - table.time) / pd.Timedelta(getattr(window, "halflife", "1D"))
    return discounts * 0.5 ** (ages.to_numpy() * isinstance(window, Exponential))


def assert_windows_match_refits(fit, table, window):
    X, y, checked_count = table[["x"]].to_numpy(), table.y.to_numpy(), 0
    for index, row in enumerate(fit.rows):
        discounts = compute_discounts(table, row, window)
        is_used = (discounts > 0) & np.isfinite(y)
        if isinstance(getattr(window, "size", None), int) and np.sum(discounts) < window.size:
            assert fit.status[index] == Status.TOO_FEW_ROWS
        elif not isinstance(window, Exponential) and is_used.sum() < 3:
            assert fit.count[index] == is_used.sum()
        elif discounts[is_used].sum() > 2:
            expected = reference.ols(X[is_used], y[is_used], discounts=discounts[is_used])
            assert_matches(index_batch(fit, index), expected)
            checked_count += 1
    assert checked_count > len(fit.rows) / 3


@pytest.mark.parametrize(
    ("kernels", "window"),
    [
        ("cpu", Sliding("5D", center=True)),
        ("cpu", Sliding("9D", step="12h")),
        ("cpu", Sliding(8)),
        ("cpu", Expanding(step=3)),
        ("gpu", Sliding("5D", center=True)),
        ("gpu", Exponential("1D")),
    ],
    indirect=["kernels"],
    ids=str,
)
def test_grouped_windows_match_refits(table, kernels, window):
    assert_windows_match_refits(fit_table(table, window), table, window)


@pytest.mark.parametrize(
    "window", [Sliding("12h"), Sliding("12h", step=2), Exponential("1D")], ids=str
)
def test_grouped_windows_match_refits_in_chunks(table, plans, window):
    table.loc[[5, 77], "station"] = None
    with override_chunk_bytes(256):
        fit = fit_table(table, window)
    assert plans[0].chunks.row_partition.part_count > 2
    assert (fit.status[np.isin(fit.rows, [5, 77])] == Status.TOO_FEW_ROWS).all()
    assert_windows_match_refits(fit, table, window)


def test_air_quality_windows_without_gaps_match_refits():
    table = load_table("air_quality")[["time", "s1_co", "ref_co"]].dropna()
    table = table.set_index(pd.to_datetime(table.time))
    X, y, noise = table[["s1_co"]], table.ref_co, np.array([30, 0.2])
    fit = jaxtls.tls(X, y, noise=noise, window=Sliding("7D", min_count=24))
    counts = y.rolling("7D").count().to_numpy(int)
    np.testing.assert_array_equal(fit.count, counts)
    np.testing.assert_array_equal(fit.status == Status.TOO_FEW_ROWS, counts < 24)
    assert fit.to_frame().index.equals(table.index)
    for row in np.flatnonzero(counts >= 24)[::97]:
        rows = slice(row + 1 - counts[row], row + 1)
        expected = reference.tls(X.to_numpy()[rows], y.to_numpy()[rows], noise)
        assert_matches(index_batch(fit, row), expected)


def test_pm10_long_table_matches_refits():
    network = load_table("pm10_network")
    readings = network.drop(columns="date").set_index(pd.to_datetime(network.date).rename("time"))
    table = readings.rename_axis(columns="station").stack().dropna().rename("y").reset_index()
    table["x"] = readings.mean(axis=1).rolling(2, 1).mean()[table.time].to_numpy()
    X, y = table[["x"]].to_numpy(), table.y.to_numpy()
    groups = jaxtls.tls(X, y, noise="equal", by=table.station)
    assert groups.groups.tolist() == sorted(set(table.station))
    for index, station in enumerate(groups.groups):
        rows = (table.station == station).to_numpy()
        assert_matches(index_batch(groups, index), reference.tls(X[rows], y[rows], "equal"))
    windows = jaxtls.tls(X, y, noise="equal", window="30D", by=table.station, time=table.time)
    for row in np.flatnonzero(windows.ok & (windows.count > 5))[::1999]:
        rows = find_window_rows(table, row, "30D")
        assert_matches(index_batch(windows, row), reference.tls(X[rows], y[rows], "equal"))


def test_traced_groups_and_times_match_direct_call_and_flag_disorder(table, x64):
    codes = pd.factorize(table.station)[0]
    hours = ((table.time - table.time[0]) // pd.Timedelta("1h")).to_numpy()
    fit = jax.jit(lambda x, y, by, time: jaxtls.ols(x, y, window=120, by=by, time=time))
    expected = fit_table(table, "5D")
    assert_same_fits(fit(table.x.values, table.y.values, codes, hours), expected)
    is_disordered = codes == 1
    actual = fit(table.x.values, table.y.values, codes, np.where(is_disordered, -hours, hours))
    np.testing.assert_array_equal(actual.status, np.where(is_disordered, 1, expected.status))


def test_results_carry_groups_and_times(table):
    fit = fit_table(table, "5D")
    dataframe = fit.to_frame()
    pd.testing.assert_frame_equal(dataframe.index.to_frame(index=False), table[["station", "time"]])
    by_station = dataframe.droplevel("time").set_axis(table.index)["coef"].groupby(table.station)
    previous = by_station.shift()
    expected = previous.x * table.x + previous.intercept
    np.testing.assert_allclose(fit.predict(table[["x"]]), expected, 1e-12)
    np.testing.assert_allclose(
        fit.residuals(table.x, table.y, by=table.station), table.y - expected, atol=1e-12
    )
    with pytest.raises(ValueError, match="must start with the groups of the fitted rows"):
        fit.predict(table.x, by=table.station.to_numpy()[::-1])
    indexed = table.set_index(["station", "time"])
    from_levels = jaxtls.ols(indexed[["x"]], indexed.y, window="5D", by="station").to_frame()
    pd.testing.assert_frame_equal(from_levels, dataframe)


def test_halflife_of_each_channel_has_gradient_of_refits(rng, x64):
    time, x = rng.exponential(size=90).cumsum(), rng.normal(size=(90, 1))
    y = x[:, 0] + rng.normal(size=(3, 90))

    def compute_actual(halflife):
        fit = jaxtls.ols(x, y, window=Exponential(halflife), time=time)
        return (fit.coef[:2, -1, 0] + fit.stderr[:2, -1, 0]).sum(), fit.status

    def compute_expected(channel, halflife):
        fit = reference.ols(x, y[channel], discounts=0.5 ** ((time[-1] - time) / halflife))
        return (fit.coef + fit.stderr)[0]

    gradient, status = jax.jit(jax.grad(compute_actual, has_aux=True))(jnp.array([5.0, 20, -1]))
    expected = [
        (compute_expected(i, halflife + 1e-4) - compute_expected(i, halflife - 1e-4)) / 2e-4
        for i, halflife in enumerate([5, 20])
    ]
    np.testing.assert_allclose(gradient, [*expected, 0], 1e-6)
    assert (status[2] == Status.BAD_VALUE).all()


@parametrize_kernels("cpu")
@pytest.mark.parametrize("step", [1, 10])
def test_bad_value_expires_from_exponential_window(rng, step):
    x = rng.normal(size=3000)
    y, window = 2 * x + rng.normal(size=3000), Exponential(9.99, step)
    fit, expected = (
        jaxtls.ols(x, np.where(np.arange(3000) == 100, value, y), window=window)
        for value in (np.inf, np.nan)
    )
    is_bad = (fit.rows >= 100) & (0.5 ** ((fit.rows - 100) / 9.99) >= np.finfo(float).eps)
    np.testing.assert_array_equal(fit.status == Status.BAD_VALUE, is_bad)
    assert_same_fits(index_batch(fit, ~is_bad), index_batch(expected, ~is_bad))


def test_bad_value_expires_from_stream(rng):
    x = rng.normal(size=20)
    state = jaxtls.covariance(x, np.append(np.inf, x[1:]))
    for factor, status in (1e-15, Status.BAD_VALUE), (0.1, Status.OK):
        state = state.forget(factor).update(x, 3 * x)
        assert jaxtls.ols(state).status == status
    np.testing.assert_allclose(jaxtls.ols(state).coef, 3)
