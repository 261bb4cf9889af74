"""The bounds of windows of time, and the segments of irregular windows, on the host or traced."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._windows.sorting import SortedRows, find_first_rows

# For fewer rows, a binary search is as fast as a merge.
_MIN_MERGED_ROWS = 4096


def _search_sorted(times: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return `times.searchsorted(limits, "right")` for ascending `limits`."""
    if len(times) < _MIN_MERGED_ROWS:
        return times.searchsorted(limits, "right")
    # A stable sort merges two ascending runs in linear time.
    order = np.argsort(np.concatenate([times, limits]), stable=True)
    return np.flatnonzero(order >= len(times)) - np.arange(len(limits))


def count_earlier_rows(times: AnyArray, limits: AnyArray, runs: SortedRows) -> AnyArray:
    """Return for each row the first row of its run whose time exceeds its entry of `limits`."""
    if get_namespace(times, runs.codes) is np:
        rows = np.empty(len(times), np.int32)
        for start, stop in zip(runs.run_starts.tolist(), runs.run_stops.tolist(), strict=True):
            rows[start:stop] = start + _search_sorted(times[start:stop], limits[start:stop])
        return rows
    times = jnp.asarray(times)

    def bisect(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        middle = low + (high - low) // 2
        is_earlier = (low < high) & (times.at[middle].get(mode="clip") <= limits)
        return jnp.where(is_earlier, middle + 1, low), jnp.where(is_earlier, high, middle)

    interval = jnp.asarray(runs.find_first_rows()), jnp.asarray(runs.find_last_rows() + 1)
    return lax.fori_loop(0, len(times).bit_length(), bisect, interval)[0]


def shift_times(times: AnyArray, offset: float) -> AnyArray:
    """Return `times + offset`. Integers saturate instead of overflowing."""
    if times.dtype.kind == "f":
        return times + offset
    info = np.iinfo(times.dtype)
    offset = max(min(offset, info.max), -info.max)
    return times.clip(info.min - min(offset, 0), info.max - max(offset, 0)) + offset


def find_segment_offsets(starts: AnyArray, ends: AnyArray) -> AnyArray:
    """Return the `SEGMENT_OFFSETS` for the window `starts[i]` to `ends[i]` around each row `i`.

    Both bounds must be ascending. Each segment ends with the first window that starts after it
    does, so every window contains at most one boundary, and contains or touches at least one.
    """
    row_count, xp = len(starts), get_namespace(starts, ends)
    counts = (
        np.bincount(starts, minlength=row_count)
        if xp is np
        else jnp.bincount(starts, length=row_count)
    )
    next_starts = xp.append(ends + 1, np.int32(row_count))[counts.cumsum()]
    if xp is np:
        successors, segment_starts = memoryview(next_starts), [0]
        while segment_starts[-1] < row_count:
            segment_starts.append(successors[segment_starts[-1]])
        first_rows = find_first_rows(np.array(segment_starts), row_count)
        return np.arange(row_count, dtype=np.int32) - first_rows
    rows = lax.iota(np.int32, row_count)

    def follow_bit(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Advance entry `k` by `2**bit` segments if `k` has that bit, and double the `jumps`."""
        starts, jumps = state
        return jnp.where((rows >> bit) & 1 == 1, jumps[starts], starts), jumps[jumps]

    state = jnp.zeros_like(rows), jnp.append(next_starts, np.int32(row_count)).astype(np.int32)
    bit_count = np.int32(row_count.bit_length())
    return rows - find_first_rows(
        lax.fori_loop(np.int32(0), bit_count, follow_bit, state)[0], row_count
    )
