"""The options `by` and `time`, as indexes in the order of the aligned rows."""

from collections.abc import Hashable
from typing import Any

import pandas as pd
import xarray as xr

from jaxtls._core.conversion import to_pandas_index
from jaxtls._core.times import find_index_times


def _read_row_option(
    value: Any, name: str, arrays: dict[str, xr.DataArray], dim: Hashable
) -> pd.Index:
    """Return `value`, which is the name of a coordinate or has one entry for each row."""
    X, y = arrays["X"], arrays["y"]
    if isinstance(value, str):
        if value not in (coords := {**y.coords, **X.coords}):
            raise ValueError(f"{name}={value!r} must be one of the coordinates {list(coords)}.")
        value = coords[value]
    if isinstance(value, pd.Series):
        value = xr.DataArray(
            value.rename_axis(dim) if value.index.nlevels == 1 else value.array, dims=[dim]
        )
    if not isinstance(value, xr.DataArray):
        return pd.Index(value, tupleize_cols=False)
    if value.dims != (dim,):
        raise ValueError(f"{name} must have only the dimension {dim!r}, but has {value.dims}.")
    if dim in value.indexes and dim in X.indexes and not value.indexes[dim].equals(X.indexes[dim]):
        if not (value.indexes[dim].is_unique and X.indexes[dim].isin(value.indexes[dim]).all()):
            raise ValueError(f"{name} must have each label of {dim!r} that X or y has, once.")
        value = value.sel({dim: X.indexes[dim]})
    return to_pandas_index(value)


def read_row_options(
    options: dict[str, Any], arrays: dict[str, xr.DataArray], dim: Hashable
) -> dict[str, pd.Index]:
    """Return `by` and `time`. The default `time` of a window is any timestamps that label `dim`."""
    indexes = {
        name: _read_row_option(options[name], name, arrays, dim)
        for name in ("by", "time")
        if options.get(name) is not None
    }
    if options.get("window") is not None and "time" not in indexes:
        index = arrays["X"].indexes.get(dim, arrays["y"].indexes.get(dim))
        if (times := find_index_times(index)) is not None and times.tick_nanoseconds:
            indexes["time"] = times.to_index()
    return indexes
