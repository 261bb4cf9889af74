"""The resolution of `window`, `by` and `time` to the operands that the engine reads."""

import contextlib
import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtls._core.arrays import AnyArray, get_namespace, use_standard_promotion
from jaxtls._core.durations import is_duration, to_nanoseconds
from jaxtls._core.groups import Groups
from jaxtls._core.integers import round_up_to_bucket
from jaxtls._core.labels import RowKeys
from jaxtls._core.validation import check_row_count, is_integer
from jaxtls._statistics.accumulator import MAX_ROW_COUNT
from jaxtls._windows import series
from jaxtls._windows.axis import AddedAxis, WindowAxis
from jaxtls._windows.bounds import find_segment_offsets
from jaxtls._windows.series import Windows
from jaxtls._windows.sorting import SortedRows
from jaxtls._windows.specs import Sliding, WindowSpec
from jaxtls._windows.timeline import Timeline

# Smaller bounds would save little, and would each compile another program.
_MIN_OFFSET_DROP = 256


class Layout(NamedTuple):
    """The windows or the groups of a call."""

    windows: Windows
    axis: AddedAxis
    operands: dict[str, AnyArray]  # those of `series`, for the sorted rows
    typical_size: int | None  # the rows that a typical fit depends on, or None for all of them
    runs: SortedRows | None = None
    result_order: AnyArray | None = None  # the engine's window for each entry of `axis`

    def trim(self, row_count: int) -> Layout:
        """Return the layout without the first `row_count` rows of each sliding window."""
        windows, operands = self.windows._replace(min_count=1), dict(self.operands)
        if not windows.is_irregular:
            size = windows.size and max(windows.size - row_count, 1)
            return self._replace(windows=windows._replace(size=size))
        xp = get_namespace(offsets := operands[series.START_OFFSETS])
        rows, offsets = xp.arange(len(offsets), dtype=np.int32), xp.maximum(offsets - row_count, 0)
        ends = rows + operands.get(series.END_OFFSETS, 0)
        operands[series.START_OFFSETS] = offsets
        operands[series.SEGMENT_OFFSETS] = find_segment_offsets(rows - offsets, ends)
        return self._replace(windows=windows, operands=operands)


class Halflife(NamedTuple):
    """The converted `Exponential.halflife`."""

    values: AnyArray  # (...)
    is_time: bool  # whether it is in the units of the times, and not in rows


def to_ticks(duration: Any, name: str, keys: RowKeys) -> Fraction:
    """Return the `duration` of the option `name` in the resolution of the timestamps."""
    if keys.times is None or (tick_nanoseconds := keys.times.tick_nanoseconds) is None:
        cause = (
            "time holds plain numbers" if keys.has_numeric_time else "the rows have no timestamps"
        )
        raise ValueError(
            f"{name}={duration!r} is a duration, but {cause}. Pass timestamps as time= or as "
            "the pandas index, or else a number of rows, or a number in the units of time."
        )
    return to_nanoseconds(duration, name) / tick_nanoseconds


def _measure_length(name: str, value: Any, keys: RowKeys) -> Fraction | float | None:
    """Return the option `name` in the units of the times, or None if it is a number of rows."""
    if is_duration(value):
        return to_ticks(value, name, keys)
    if keys.has_numeric_time:
        if not is_integer(value):
            return float(value)
        return None if name == "step" and value == 1 else Fraction(int(value))
    if not is_integer(value):
        raise ValueError(
            f"{name} must be a positive integer number of rows, but got {value!r}. For a length "
            'of time, pass a duration such as "7D", or a numeric time=.'
        )
    return None


def _pad_selection(rows: AnyArray) -> tuple[AnyArray, range]:
    """Return `WINDOW_ROWS` with at least one window, which may be empty, and their range."""
    count = max(len(rows), 1)
    padded = get_namespace(rows).pad(rows, (0, count - len(rows)), constant_values=-1)
    return padded.astype(np.int32), range(count)


def _make_group_layout(groups: Groups, runs: SortedRows) -> Layout:
    """Return one expanding window at the last row of each group."""
    xp, (starts, sizes) = get_namespace(runs.codes), runs.find_group_ranges(len(groups))
    window_rows, end_rows = _pad_selection(xp.where(sizes > 0, starts + sizes - 1, -1))
    offsets = xp.arange(runs.row_count, dtype=np.int32) - runs.find_first_rows()
    operands = {series.WINDOW_ROWS: window_rows, series.SEGMENT_OFFSETS: offsets}
    typical_size = runs.row_count // max(len(groups), 1)
    return Layout(Windows(end_rows, is_selection=True), groups, operands, typical_size, runs)


def _make_regular_layout(window: WindowSpec, row_count: int) -> Layout:
    """Return the layout of a `window` of rows, without groups."""
    # Any step that exceeds `row_count` gives no windows.
    step, size, shift, min_count = min(int(window.step), row_count + 1), None, 0, None  # type: ignore[arg-type]
    if isinstance(window, Sliding):
        size, min_count = int(window.size), window.min_count and int(window.min_count)  # type: ignore[arg-type]
        shift = (size - 1) // 2 if window.center else 0
    if shift > max(MAX_ROW_COUNT, row_count):
        raise ValueError(
            f"window size {size} is too large for center=True on {row_count} rows, "
            f"because the end rows overflow int32. A size of {2 * row_count + 1} already "
            "includes every row in each window."
        )
    end_rows = range(step - 1 + shift, row_count + shift, step)
    axis = WindowAxis(range(step - 1, row_count, step), end_rows)
    return Layout(Windows(end_rows, size, min_count), axis, {}, size)


def _add_sliding_bounds(
    layout: Layout, window: Sliding, size: Fraction | float | None, timeline: Timeline
) -> Layout:
    """Add the bounds of a sliding `window`, whose `size` is None if it is a number of rows."""
    rows, n, min_count = timeline.rows, len(timeline.rows), window.min_count
    xp = get_namespace(rows)
    if size is None:
        row_size = int(window.size)  # type: ignore[arg-type]
        after = (row_size - 1) // 2 if window.center else 0
        starts = xp.maximum(rows - min(row_size - 1 - after, n), timeline.first_rows)
        ends = xp.minimum(rows + min(after, n), timeline.last_rows) if after else rows
        longest = n if xp is not np else int((timeline.last_rows - timeline.first_rows).max()) + 1
        max_size = typical_size = min(row_size, round_up_to_bucket(longest + 1, 1))
    else:
        starts, ends = timeline.find_bounds(size, window.center)
        max_size, typical_size, min_count = n, None, min_count or 1
        if xp is np:
            sizes = ends - starts + 1
            max_size, typical_size = round_up_to_bucket(int(sizes.max()), 1), int(sizes.mean())
    offsets, max_drop = rows - starts, max_size
    if xp is np:
        max_drop = round_up_to_bucket(int((np.maximum.accumulate(offsets) - offsets).max()) + 1, 1)
    operands = {
        series.START_OFFSETS: offsets,
        series.SEGMENT_OFFSETS: find_segment_offsets(starts, ends),
        **({} if ends is rows else {series.END_OFFSETS: ends - rows}),
    }
    windows = layout.windows._replace(
        size=max_size,
        min_count=min_count and min(int(min_count), n + 1),
        is_irregular=True,
        max_offset_drop=min(max(max_drop, _MIN_OFFSET_DROP), max_size),
        max_end_offset=0 if ends is rows else max_size,
    )
    operands = layout.operands | operands
    return layout._replace(windows=windows, operands=operands, typical_size=typical_size)


def _make_irregular_layout(
    window: WindowSpec, keys: RowKeys, timeline: Timeline, lengths: dict[str, Any]
) -> Layout:
    """Return the layout of a `window` of time or of groups."""
    runs, rows, n = timeline.runs, timeline.rows, len(timeline.rows)
    is_grouped, is_traced = keys.codes is not None, get_namespace(rows) is not np
    axis = WindowAxis(range(n), range(n), is_grouped, keys.groups)
    typical_size = n // max(len(keys.groups), 1) if keys.groups else None
    layout = Layout(Windows(range(n)), axis, {}, typical_size, runs)
    if isinstance(window, Sliding):
        layout = _add_sliding_bounds(layout, window, lengths["window size"], timeline)
    elif is_grouped:
        layout.operands[series.SEGMENT_OFFSETS] = rows - timeline.first_rows
    positions = runs.find_positions()
    if lengths["step"] is not None or window.step != 1:
        if is_traced:
            raise ValueError(
                f"With step={window.step!r}, the number of windows depends on the values of time "
                "and by, so neither can be traced. Pass them as constants, or use step=1."
            )
        selected = timeline.select_rows(lengths["step"], window.step)
        layout.operands[series.WINDOW_ROWS], end_rows = _pad_selection(selected)
        windows = layout.windows._replace(end_rows=end_rows, is_selection=True)
        input_rows = runs.to_input_rows(selected)
        order = np.argsort(input_rows, stable=True)
        layout = layout._replace(windows=windows, result_order=order)
        axis = dataclasses.replace(axis, rows=input_rows[order], end_rows=input_rows[order])
    elif runs.order is not None:
        layout = layout._replace(result_order=positions)
    if (end_offsets := layout.operands.get(series.END_OFFSETS)) is not None:
        ends = None if is_traced else (rows + end_offsets)[positions[axis.row_index]]
        axis = dataclasses.replace(axis, end_rows=None if is_traced else runs.to_input_rows(ends))
    return layout._replace(axis=axis)


def _add_discounts(layout: Layout, halflife: AnyArray, elapsed: AnyArray | None) -> Layout:
    """Discount the windows by `halflife`, which is in rows if `elapsed` is None."""
    operands = layout.operands | {series.HALFLIFE: halflife}
    operands |= {} if elapsed is None else {series.ELAPSED: elapsed}
    typical_size = layout.typical_size
    if get_namespace(halflife, elapsed) is np and (halflife > 0).any():
        row_time = 1 if elapsed is None else float(elapsed.mean()) or math.inf
        size = 4 * float(halflife[halflife > 0].min()) / row_time
        typical_size = math.ceil(min(typical_size or MAX_ROW_COUNT, size))
    windows = layout.windows._replace(is_exponential=True)
    return layout._replace(windows=windows, operands=operands, typical_size=typical_size)


def _make_window_layout(
    window: WindowSpec, row_count: int, keys: RowKeys, halflife: Halflife | None
) -> Layout:
    """Implement `make_layout` for a `window`."""
    lengths = {"step": _measure_length("step", window.step, keys)}
    if isinstance(window, Sliding):
        lengths["window size"] = size = _measure_length("window size", window.size, keys)
        if size is None and (window.min_count or 0) > window.size:  # type: ignore[operator]
            raise ValueError(
                f"min_count={window.min_count} must not exceed the window size {window.size}."
            )
    has_elapsed = halflife is not None and halflife.is_time
    uses_time = has_elapsed or any(length is not None for length in lengths.values())
    timeline = None
    if row_count and (keys.codes is not None or keys.times is not None):
        check_row_count(row_count)
        timeline = Timeline.from_keys(keys, row_count, uses_time)
    if timeline and (keys.codes is not None or uses_time):
        layout = _make_irregular_layout(window, keys, timeline, lengths)
        if (offsets := timeline.get_group_offsets(keys.codes is not None)) is not None:
            layout.operands[series.GROUP_OFFSETS] = offsets
    else:
        layout = _make_regular_layout(Sliding(1) if uses_time else window, row_count)
    if halflife is not None and not (uses_time and timeline is None):
        elapsed = timeline.compute_elapsed() if timeline and has_elapsed else None
        return _add_discounts(layout, halflife.values, elapsed)
    if layout.windows.size is None and row_count > MAX_ROW_COUNT:
        # This discounts nothing, but makes the accumulator count rows in floating point.
        return _add_discounts(layout, np.array(np.inf), None)
    return layout


def make_layout(
    window: WindowSpec | None, row_count: int, keys: RowKeys, halflife: Halflife | None = None
) -> Layout:
    """Return the layout of `window`, or of whole groups if it is None, on `row_count` rows."""
    # Host times keep their 64 bits when traced codes sort them. Only their differences are used.
    has_host_times = keys.times is not None and isinstance(keys.times.values, np.ndarray)
    needs_x64 = has_host_times and isinstance(keys.codes, jax.Array)
    with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext(), use_standard_promotion():
        if window is not None:
            return _make_window_layout(window, row_count, keys, halflife)
        if keys.groups is None:
            raise ValueError("Under jit, pass the number of groups as group_count=, with by=.")
        check_row_count(row_count)
        if keys.times is None:
            return _make_group_layout(keys.groups, SortedRows.from_codes(keys.codes))
        return _make_group_layout(keys.groups, Timeline.from_keys(keys, row_count, False).runs)
