"""The rows of each window and group, which are computed before any fit."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxtls
from jaxtls import Expanding, Exponential, Sliding
from jaxtls._api.grouping import Grouping, read_layout
from jaxtls._core.alignment import Alignment
from jaxtls._core.durations import to_nanoseconds
from jaxtls._core.groups import read_groups
from tests.support.long_tables import simulate_long_table


def make_layout(window, row_count, by=None, time=None):
    return read_layout(Grouping(window, by, time), row_count, Alignment())


def count_window_rows(window, time, by=None):
    """Return the number of rows in the window at each input row."""
    layout = make_layout(window, len(time), by, time)
    counts = layout.operands["start_offsets"] + layout.operands.get("end_offsets", 0) + 1
    return counts if layout.result_order is None else counts[layout.result_order]


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("size", ["1h", "90min", "1D", "7D", 5])
def test_window_membership_matches_pandas(rng, size, center):
    table = simulate_long_table(rng).assign(one=1)
    assert table.time.duplicated().any()
    assert table.time.iloc[0].utcoffset() != table.time.iloc[-1].utcoffset()
    for by in (None, table.station):
        expected = pd.concat(
            rows.rolling(size, min_periods=1, center=center, on="time")
            .one.sum()
            .set_axis(rows.index)
            for _, rows in table.groupby(table.one if by is None else by)
        ).sort_index()
        if by is not None or isinstance(size, str):
            actual = count_window_rows(Sliding(size, center=center), table.time, by)
            np.testing.assert_array_equal(actual, expected)


@given(
    gaps=st.lists(st.sampled_from([0, 0.1, 0.1, 0.2, 0.7, 5]), min_size=1, max_size=40),
    size=st.sampled_from([0.1, 0.3, 1.1, 100]),
    center=st.booleans(),
)
def test_each_window_is_a_suffix_and_a_prefix_of_segments(gaps, size, center):
    time, rows = np.cumsum(gaps), np.arange(len(gaps))
    operands = make_layout(Sliding(size, center=center), len(time), time=time).operands
    starts, ends = rows - operands["start_offsets"], rows + operands.get("end_offsets", 0)
    np.testing.assert_array_equal(starts, (time <= time[:, None] - size / (1 + center)).sum(1))
    boundaries = {*(rows - operands["segment_offsets"]), len(time)}
    for start, end in zip(starts, ends, strict=True):
        assert len(boundaries & {*range(start + 1, end + 1)}) <= 1
        assert boundaries & {*range(start, end + 2)}


def test_traced_layout_matches_host_layout(rng):
    codes, time = rng.integers(-1, 3, 50), rng.integers(0, 4, 50).cumsum() + 2**30

    def get_bounds(codes, time):
        layout = make_layout(Sliding(9, center=True), 50, codes, time)
        return {name: array[layout.result_order] for name, array in layout.operands.items()}

    expected = get_bounds(np.ma.masked_less(codes, 0), time)
    for actual in jax.jit(get_bounds)(codes, time), jax.jit(lambda c: get_bounds(c, time))(codes):
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("step", ["1h", "6h", "1D"])
def test_duration_step_selects_last_row_of_each_local_interval(step):
    time = pd.date_range("2021-10-30", periods=300, freq="17min", tz="Europe/Berlin")
    intervals = time.tz_convert("UTC").floor(step) if step == "1h" else time.floor(step)
    expected = np.flatnonzero(~intervals.duplicated(keep="last"))
    np.testing.assert_array_equal(make_layout(Expanding(step), 300, time=time).axis.rows, expected)


def test_row_step_counts_rows_of_each_group():
    layout = make_layout(Sliding(3, step=2), 9, by=list("ababbbaac"))
    assert layout.axis.rows.tolist() == [2, 3, 5, 7]


@pytest.mark.parametrize(
    "convert",
    [
        lambda time: time,
        lambda time: time.tz_convert("Asia/Kolkata").to_series(),
        lambda time: time.tz_convert(None).to_numpy().astype("M8[ms]"),
        lambda time: list(time.to_pydatetime()),
        lambda time: time.to_pydatetime(),
        lambda time: time - time[0],
        lambda time: time.tz_convert(None).to_period("h"),
        lambda time: (
            pl.Series(time.tz_convert(None).values)
            .dt.replace_time_zone("UTC")
            .dt.convert_time_zone("Europe/Berlin")
        ),
        lambda time: xr.DataArray(time),
    ],
)
def test_every_container_of_times_gives_same_windows(rng, convert):
    time = pd.DatetimeIndex(simulate_long_table(rng).time)
    expected = count_window_rows(24, (time - time[0]) // pd.Timedelta("1h"))
    np.testing.assert_array_equal(count_window_rows("1D", convert(time)), expected)


def test_model_calendar_sets_window_length():
    time = xr.DataArray(xr.date_range("2000-02-27", periods=5, calendar="360_day", use_cftime=True))
    assert count_window_rows("3D", time[[0, 1, 4]]).tolist() == [1, 2, 1]


def test_nanosecond_timestamps_keep_their_resolution():
    time = np.datetime64("2026-01-01", "ns") + np.array([0, 1, 2, 3, 10**17, 10**17 + 2], "m8[ns]")
    assert count_window_rows("3ns", time).tolist() == [1, 2, 3, 3, 1, 2]
    assert count_window_rows("1000000D", time).tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "duration",
    [
        "36h",
        "1.5D",
        "1d12h",
        "1 day 720 min",
        datetime.timedelta(1.5),
        np.timedelta64(36, "h"),
        pd.Timedelta("36h"),
        pd.offsets.Hour(36),
    ],
)
def test_every_form_of_duration_has_same_length(duration):
    assert to_nanoseconds(duration, "size") == 36 * 3600 * 10**9


@pytest.mark.parametrize(
    ("by", "labels"),
    [
        (["b", None, "a", "b"], ["a", "b"]),
        (np.array([2.5, np.nan, -1, 2.5]), [-1, 2.5]),
        (np.ma.masked_equal([7, 0, 3, 7], 0), [3, 7]),
        ([(1, "b"), (None, "a"), (1, "a"), (1, "b")], [(1, "a"), (1, "b")]),
        (["b", np.nan, 1, "b"], [1, "b"]),
        (pd.Series(["b", None, "a", "b"]), ["a", "b"]),
        (pd.Series([7, pd.NA, 3, 7], dtype="Int64"), [3, 7]),
        (pd.Categorical(["b", None, "a", "b"], ["unused", "b", "a"]), ["a", "b"]),
        (pd.DataFrame({"name": [1, 1, 1, 1], "j": ["b", None, "a", "b"]}), [(1, "a"), (1, "b")]),
        (pl.Series(["b", None, "a", "b"]), ["a", "b"]),
        (pl.Series(["b", None, "a", "b"], dtype=pl.Categorical), ["a", "b"]),
        (pl.Series([7, None, 3, 7]), [3, 7]),
        (xr.DataArray([2.5, np.nan, -1, 2.5]), [-1, 2.5]),
    ],
)
def test_every_container_of_labels_gives_sorted_groups(by, labels):
    groups, codes = read_groups(by, None)
    assert (groups.labels.tolist(), codes.tolist()) == (labels, [1, -1, 0, 1])


DAYS = pd.date_range("2020-01-01", periods=4)
LONG_INDEX = pd.MultiIndex.from_product([["a", "b"], DAYS[:2]], names=["station", "time"])


@pytest.mark.parametrize(
    ("index", "options", "hint"),
    [
        (LONG_INDEX, {"window": 2}, "goes backward .* at row 2.* by="),
        (LONG_INDEX.set_levels([0, 1], level="time"), {"window": 2}, "goes backward .* by="),
        (DAYS[::-1], {"window": Expanding()}, "goes backward"),
        (DAYS[[0, 2, 3, 1]], {"window": "2D", "by": list("abab")}, "in the group b"),
        (None, {"time": [0, 2, 1, 3], "by": [1] * 4}, "must not decrease"),
        (DAYS.insert(1, pd.NaT)[:4], {"window": "2D"}, "missing timestamp, in row 1"),
        (None, {"window": 2, "time": [0, np.nan, 1, 2]}, "missing timestamp"),
        (None, {"window": "2D"}, "no timestamps"),
        (None, {"window": Exponential("2D")}, "no timestamps"),
        (None, {"window": "2D", "time": np.arange(4)}, "plain numbers"),
        (DAYS, {"window": "1M"}, "not a unit of fixed length"),
        (DAYS, {"window": pd.offsets.MonthEnd()}, "fixed length"),
        (DAYS, {"window": "0s"}, "not positive"),
        (None, {"by": [1, 2, 3]}, "one entry per row, 4 in all, but has 3"),
        (None, {"by": np.ones((4, 2))}, "one label for each row"),
        (None, {"by": "station"}, "not a level"),
        (DAYS, {"by": pd.Series([1] * 4)}, "different pandas indexes"),
        (None, {"by": [0, 1, 2, 3], "group_count": 3}, "code 3"),
        (None, {"window": 2, "time": DAYS[:3]}, "one entry per row"),
        (None, {"time": DAYS}, "no effect"),
    ],
)
def test_invalid_groups_and_times_raise_with_hint(index, options, hint):
    x = pd.Series(np.arange(4.0), index)
    with pytest.raises(ValueError, match=hint):
        jaxtls.ols(x, x, **options)


def test_unparsed_timestamps_raise_with_hint():
    with pytest.raises(TypeError, match="parse_dates"):
        jaxtls.ols([1, 2], [1, 2], window="1D", time=pd.Series(["2020-01-01", "2020-01-02"]))


@pytest.mark.parametrize(
    ("options", "hint"),
    [({"window": Sliding(2, step=2)}, "neither can be traced"), ({}, "group_count=")],
)
def test_traced_groups_raise_if_they_determine_shape(options, hint):
    with pytest.raises(ValueError, match=hint):
        jax.eval_shape(
            lambda by: jaxtls.ols(np.ones(4), np.ones(4), by=by, **options), np.arange(4)
        )
