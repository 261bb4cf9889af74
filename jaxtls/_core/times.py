"""The time of each row, from any container and at its full resolution."""

import datetime
from collections.abc import Hashable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas

from jaxtls._core.arrays import AnyArray
from jaxtls._core.conversion import as_array, to_pandas_index
from jaxtls._core.dataframes import as_dataframe
from jaxtls._core.durations import get_tick_nanoseconds

_TIME_TYPES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "period")


class Times(NamedTuple):
    """Numbers, or timestamps in UTC."""

    values: AnyArray  # (n,) numbers, `datetime64` or `timedelta64`. Only numbers can be traced.
    name: Hashable = None
    time_zone: Any = None
    local_values: np.ndarray | None = None  # the wall-clock times, if there is a `time_zone`

    @property
    def tick_nanoseconds(self) -> Fraction | None:
        """The resolution of timestamps, or None for numbers."""
        return get_tick_nanoseconds(self.values.dtype) if self.values.dtype.kind in "mM" else None

    def take(self, rows: Any) -> Times:
        """Return the times of `rows`."""
        local_values = None if self.local_values is None else self.local_values[rows]
        return self._replace(values=self.values[rows], local_values=local_values)

    def to_index(self) -> Any:
        """Return a pandas index in the time zone. pandas must have been imported."""
        index = get_pandas().Index(self.values, name=self.name or "time")
        return index.tz_localize("UTC").tz_convert(self.time_zone) if self.time_zone else index


def _read_pandas_times(index: Any) -> Times:
    if hasattr(index, "calendar"):  # xarray's CFTimeIndex
        return Times(index.asi8.view("m8[us]"), index.name)
    index = index.to_timestamp() if index.inferred_type == "period" else index
    if getattr(index.dtype, "pyarrow_dtype", None) is not None and index.dtype.kind in "mM":
        index = get_pandas().Index(index.array.__arrow_array__().to_pandas(), name=index.name)
    if getattr(index, "tz", None) is not None:
        utc_values, local_values = index.tz_convert(None).values, index.tz_localize(None).values
        return Times(utc_values, index.name, index.tz, local_values)
    is_numeric = index.dtype.kind in "iuf"
    values = as_array(index.to_series(), "time") if index.hasnans and is_numeric else index
    return _read_array_times(np.asarray(values))._replace(name=index.name)


def _read_array_times(values: np.ndarray) -> Times:
    first = next((item for item in values.flat if item is not None), None)
    if values.dtype.kind == "O" and isinstance(first, datetime.date | datetime.timedelta):
        if (time_zone := getattr(first, "tzinfo", None)) is not None:
            utc_values, local_values = (
                np.array([t and t.astimezone(zone).replace(tzinfo=None) for t in values], "M8[us]")
                for zone in (datetime.UTC, time_zone)
            )
            return Times(utc_values, None, time_zone, local_values)
        values = np.array([getattr(t, "asm8", t) for t in values])
        if values.dtype.kind == "O":
            values = values.astype("M8[us]" if isinstance(first, datetime.date) else "m8[us]")
    if values.dtype.kind not in "mMiuf":
        raise TypeError(
            f"time must hold timestamps or numbers, but holds {type(first).__name__} values, such "
            f"as {first!r}. Parse text with pandas.to_datetime, or read_csv(parse_dates=...)."
        )
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "generic"):
        values = values.astype("M8[D]")
    return Times(values)


def read_times(value: Any) -> Times:
    """Convert the argument `time`. A missing time is NaN or NaT."""
    if isinstance(value, jax.core.Tracer):
        return Times(as_array(value, "time"))
    value = to_pandas_index(value)
    pandas = get_pandas()
    if pandas and isinstance(value, pandas.Index):
        return _read_pandas_times(value)
    if pandas and isinstance(value, pandas.Series | pandas.api.extensions.ExtensionArray):
        return _read_pandas_times(pandas.Index(value))
    if isinstance(series := as_dataframe(value), nw.Series):
        if time_zone := getattr(series.dtype, "time_zone", None):
            utc_values, local_values = (
                times.dt.replace_time_zone(None).to_numpy()
                for times in (series.dt.convert_time_zone("UTC"), series)
            )
            return Times(utc_values, series.name, time_zone, local_values)
        return _read_array_times(series.to_numpy())._replace(name=series.name)
    if np.ma.is_masked(value):
        value = value.filled("NaT") if value.dtype.kind in "mM" else (1.0 * value).filled(np.nan)
    if pandas and isinstance(value, list | tuple) and len(value):
        return _read_pandas_times(pandas.Index(value))
    return _read_array_times(np.asarray(value))


def find_index_times(index: Any) -> Times | None:
    """Return the only level of a pandas `index` that has timestamps or is named "time", or None."""
    if hasattr(index, "calendar"):
        return _read_pandas_times(index)
    levels = getattr(index, "levels", [index])
    kinds = [getattr(level, "inferred_type", None) for level in levels]
    matches = [i for i, kind in enumerate(kinds) if kind in _TIME_TYPES] or [
        i
        for i, kind in enumerate(kinds)
        if kind in ("integer", "floating") and str(levels[i].name).lower() == "time"
    ]
    return _read_pandas_times(index.get_level_values(*matches)) if len(matches) == 1 else None
