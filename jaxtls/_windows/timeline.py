"""The sorted rows of a series with their validated times, on the host or traced."""

import math
from fractions import Fraction
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._core.labels import RowKeys
from jaxtls._core.times import Times
from jaxtls._windows.bounds import count_earlier_rows, shift_times
from jaxtls._windows.series import INVALID_ROW, UNUSED_ROW
from jaxtls._windows.sorting import SortedRows

_HOUR_NANOSECONDS = 3600 * 10**9


def _to_numbers(values: AnyArray) -> AnyArray:
    """Return times as signed integers or floats, of 64 bits unless they are traced."""
    if values.dtype.kind in "mM":
        return values.view(np.int64)
    dtype = np.dtype(np.float64 if values.dtype.kind == "f" else np.int64)
    if isinstance(values, jax.Array):
        return jax.lax.stop_gradient(values).astype(jax.dtypes.canonicalize_dtype(dtype))
    return values.astype(dtype, copy=False)


def _find_intervals(times: np.ndarray, length: Fraction | float) -> np.ndarray:
    """Return the index of the interval of each of `times`. Interval 0 starts at time 0."""
    if times.dtype.kind == "i" and length % 1 == 0 and length < 2**63:
        return times // int(length)
    return np.floor(times / float(length))


def _check_host_times(keys: RowKeys, runs: SortedRows, is_used: bool) -> None:
    """Raise `ValueError` if a time decreases within a group, or a required one is missing."""
    assert keys.times is not None
    name = "the index" if keys.is_index_time else "time"
    values = keys.times.values if runs.order is None else keys.times.values[runs.order]
    has_group, rows, codes = runs.codes >= 0, None, runs.codes
    if not (is_present := np.isfinite(values) & has_group).all():
        if (is_used or not keys.is_index_time) and (is_missing := has_group & ~is_present).any():
            raise ValueError(
                f"{name} has a missing timestamp, in row {runs.to_input_rows(is_missing.argmax())}"
                f" and {is_missing.sum() - 1} others. Drop those rows, or give them a time."
            )
        rows = np.flatnonzero(is_present)
        values, codes = values[rows], codes[rows]
    if (is_decrease := (values[1:] < values[:-1]) & (codes[1:] == codes[:-1])).any():
        index = is_decrease.argmax() + 1
        row = runs.to_input_rows(index if rows is None else rows[index])
        location, fix = (
            "",
            "For a long table of several series, pass their labels as by=. Otherwise sort",
        )
        if keys.codes is not None and keys.groups is not None:
            location, fix = f" in the group {keys.groups.labels[codes[index]]}", "Sort"
        raise ValueError(
            f"The time must not decrease{location}, but {name} goes backward from "
            f"{values[index - 1]} to {values[index]} at row {row}. {fix} the rows by time."
        )


class Timeline:
    """The rows of a series in sorted order. Each row without a group is a run of its own."""

    def __init__(self, runs: SortedRows, times: Times | None, xp: Any) -> None:
        self.runs, self._times, self._xp = runs, times, xp
        self.rows = xp.arange(runs.row_count, dtype=np.int32)

    @classmethod
    def from_keys(cls, keys: RowKeys, row_count: int, uses_time: bool) -> Timeline:
        """Sort and validate the rows. Their times are kept only if `uses_time`."""
        times = keys.times
        runs = SortedRows.from_codes(
            np.zeros(row_count, np.int32) if keys.codes is None else keys.codes
        )
        if times is not None and get_namespace(runs.codes, times.values) is np:
            _check_host_times(keys, runs, uses_time)
        times = times if uses_time else None
        return cls(runs, times, get_namespace(runs.codes, times and times.values))

    def _isolate_ungrouped(self, bounds: AnyArray) -> AnyArray:
        return (
            bounds
            if self._has_only_groups
            else self._xp.where(self.runs.codes >= 0, bounds, self.rows)
        )

    @property
    def _has_only_groups(self) -> bool:
        """Whether every row is known to have a group. Those without one are sorted last."""
        return self._xp is np and self.runs.codes[-1] >= 0

    @cached_property
    def first_rows(self) -> AnyArray:
        """The first row of each row's run."""
        return self._isolate_ungrouped(self.runs.find_first_rows())

    @cached_property
    def last_rows(self) -> AnyArray:
        """The last row of each row's run."""
        return self._isolate_ungrouped(self.runs.find_last_rows())

    def _sort_times(self, values: AnyArray) -> AnyArray:
        values = self._xp.asarray(_to_numbers(values))
        return values if self.runs.order is None else values[self.runs.order]

    @cached_property
    def _checked_times(self) -> tuple[AnyArray, AnyArray | bool]:
        """The sorted times, and where a run's traced times are invalid. Unused times are 0."""
        assert self._times is not None
        times = self._sort_times(self._times.values)
        is_invalid: AnyArray = False
        if self._xp is jnp:
            is_decrease = (times < jnp.roll(times, 1)) & (self.rows > self.first_rows)
            is_missing = jnp.isinf(times) | (times != times)
            if self._times.tick_nanoseconds is not None:
                is_missing = times == np.iinfo(np.int64).min
            flags = jnp.zeros(len(times), bool).at[self.first_rows].max(is_decrease | is_missing)
            is_invalid = flags[self.first_rows]
        if self._has_only_groups:
            return times, is_invalid
        return self._xp.where(is_invalid | (self.runs.codes < 0), 0, times), is_invalid

    def get_group_offsets(self, is_grouped: bool) -> AnyArray | None:
        """Return the `GROUP_OFFSETS`, or None if every row is valid and in one group."""
        if not is_grouped and self._xp is np:
            return None
        offsets = self.rows - self.first_rows
        if self._times is not None and self._xp is jnp:
            offsets = jnp.where(self._checked_times[1], INVALID_ROW, offsets)
        return self._xp.where(self.runs.codes < 0, UNUSED_ROW, offsets)

    def compute_elapsed(self) -> AnyArray:
        """Return the time since the previous row of the run."""
        xp, times = self._xp, self._checked_times[0]
        elapsed = xp.where(self.rows > self.first_rows, times - xp.roll(times, 1), 0)
        return elapsed.astype(float)

    def find_bounds(self, size: Fraction | float, center: bool) -> tuple[AnyArray, AnyArray]:
        """Return the first and last rows of the window of `size` time units at each row."""
        xp, times = self._xp, self._checked_times[0]
        before, after = (size / 2, size / 2) if center else (size, 0)
        if times.dtype.kind == "i":
            before, after = math.ceil(min(before, 2**63)), math.floor(min(after, 2**63))
        else:
            before, after = float(before), float(after)
        starts = count_earlier_rows(times, shift_times(times, -before), self.runs)
        starts = xp.clip(starts, self.first_rows, self.rows)
        if not center:
            return starts, self.rows
        ends = count_earlier_rows(times, shift_times(times, after), self.runs) - 1
        return starts, xp.minimum(ends, self.last_rows)

    def select_rows(self, interval: Fraction | float | None, step: Any) -> np.ndarray:
        """Return the last row of each `interval` of time or, if None, of each `step` rows."""
        if interval is None:
            counts = self.rows - self.first_rows + 1
            return np.flatnonzero(counts % min(int(step), len(counts) + 1) == 0)
        assert self._times is not None
        times, local_values = self._checked_times[0], self._times.local_values
        local_times = times if local_values is None else self._sort_times(local_values)
        keys = [_find_intervals(local_times, interval)]
        if interval * (self._times.tick_nanoseconds or 0) <= _HOUR_NANOSECONDS:
            # An hour that daylight saving time repeats is another interval.
            keys.append(local_times - times)
        is_last = self.rows == self.last_rows
        for key in keys:
            is_last[:-1] |= key[1:] != key[:-1]
        return np.flatnonzero(is_last & (self.runs.codes >= 0))
