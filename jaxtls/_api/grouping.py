"""The arguments `window`, `by` and `time`, which divide the rows among fits."""

from typing import Any, NamedTuple

import numpy as np

from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import promote_arrays
from jaxtls._core.durations import is_duration
from jaxtls._core.groups import Groups, read_groups
from jaxtls._core.labels import RowKeys, get_axes
from jaxtls._core.times import find_index_times, read_times
from jaxtls._windows.layout import Halflife, Layout, make_layout, to_ticks
from jaxtls._windows.specs import Exponential, Window, to_window_spec

# Beyond these, a discount rounds to 0 or to 1, and the half-life may not be a finite float32.
_MIN_HALFLIFE, _MAX_HALFLIFE = 1e-30, 1e30


class Grouping(NamedTuple):
    """The caller's arguments of these names."""

    window: Window | None = None
    by: Any = None
    time: Any = None
    group_count: int | None = None
    known_groups: Groups | None = None  # of the result that receives the rows


NO_GROUPING = Grouping()


def _read_halflife(value: Any, keys: RowKeys, alignment: Alignment) -> Halflife:
    """Convert `Exponential.halflife`. Durations are converted to the ticks of the times."""
    if is_duration(value):
        return Halflife(np.array(float(to_ticks(value, "halflife", keys))), True)
    dtype_kind = getattr(getattr(value, "dtype", None), "kind", "")
    if dtype_kind == "m" or (isinstance(value, list | tuple) and any(map(is_duration, value))):
        durations = np.asarray(value, None if dtype_kind else object)
        ticks = np.array([to_ticks(a, "halflife", keys) for a in durations.flat], float)
        return Halflife(
            alignment.align(ticks.reshape(durations.shape), get_axes(value), "halflife"), True
        )
    if isinstance(value, int | float):
        value = float(min(max(value, _MIN_HALFLIFE), _MAX_HALFLIFE))
    (values,) = promote_arrays(alignment.read(value, "halflife"))
    return Halflife(values, keys.has_numeric_time)


def read_row_keys(grouping: Grouping, row_count: int, alignment: Alignment) -> RowKeys:
    """Convert and align `by` and `time`. Without `time`, a window reads the index's timestamps."""
    groups, codes, times = grouping.known_groups, None, None
    if grouping.by is not None:
        by = alignment.get_row_key(grouping.by, "by")
        if groups is None:
            groups, codes = read_groups(by, grouping.group_count)
        else:
            codes = groups.find_codes(by, "the Covariance")
        codes = alignment.align_row_key(codes, by, "by", row_count)
    elif grouping.group_count is not None:
        raise ValueError("group_count is the number of groups of by, which is missing. Pass by=.")
    if grouping.time is not None:
        times = read_times(time := alignment.get_row_key(grouping.time, "time"))
        if times.values.ndim != 1:
            raise ValueError(
                f"time must be (n,), with one entry for each row, but got {times.values.shape}."
            )
        rows = np.arange(len(times.values))
        if (order := alignment.align_row_key(rows, time, "time", row_count)) is not rows:
            times = times.take(order)
    elif grouping.window is not None:
        times = find_index_times(alignment.labels.rows.labels)
    return RowKeys(groups, codes, times, is_index_time=grouping.time is None)


def read_layout(grouping: Grouping, row_count: int, alignment: Alignment) -> Layout | None:
    """Validate `grouping`, after the data has set `alignment`. Return None for whole records."""
    if grouping.window is None and grouping.by is None:
        if grouping.time is not None or grouping.group_count is not None:
            name = "group_count" if grouping.time is None else "time"
            raise ValueError(
                f"{name} has no effect without window= or by=. Pass one, or omit {name}."
            )
        return None
    window = None if grouping.window is None else to_window_spec(grouping.window)
    keys, halflife = read_row_keys(grouping, row_count, alignment), None
    if isinstance(window, Exponential):
        halflife = _read_halflife(window.halflife, keys, alignment)
    layout = make_layout(window, row_count, keys, halflife)
    if window is not None:
        alignment.set_row_keys(keys)
    return layout
