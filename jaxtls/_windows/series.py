"""The windows of one tile of series, and random access to their rows."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._statistics.accumulator import Accumulator
from jaxtls._statistics.lags import Tap, Taps

# The optional operands that describe windows. Their entries for each row are relative to that row,
# so that a range of rows is a series of its own.
START_OFFSETS = "start_offsets"  # the rows of the row's window before it
END_OFFSETS = "end_offsets"  # and after it
SEGMENT_OFFSETS = "segment_offsets"  # the rows of its segment before it
GROUP_OFFSETS = "group_offsets"  # the rows of its group before it, which its lags can read
ELAPSED = "elapsed"  # the time since the previous row
WINDOW_ROWS = "window_rows"  # for each window, its row, or -1 if it is empty
HALFLIFE = "halflife"  # for each channel, in rows or in the units of `ELAPSED`

# Entries of `GROUP_OFFSETS` for a row without a group, and for a row whose traced time is invalid.
UNUSED_ROW, INVALID_ROW = -1, -2

OFFSET_OPERANDS = (START_OFFSETS, END_OFFSETS, SEGMENT_OFFSETS, GROUP_OFFSETS)

# A discount underflows after this many half-lives, in any dtype.
_MAX_HALFLIVES = 1e4


class Windows(NamedTuple):
    """The static description of the windows of a series."""

    # The last row of each window. If they are irregular, the row whose offsets describe it or, if
    # `is_selection`, its index in `WINDOW_ROWS`.
    end_rows: range
    size: int | None = None  # None if every window starts at the first row of its segment
    min_count: int | None = None  # if None, a window must span `size` rows of the series
    is_exponential: bool = False
    # `START_OFFSETS` gives the length of each window, of which `size` is an upper bound.
    is_irregular: bool = False
    max_end_offset: int = 0
    # A bound on how much less the `START_OFFSETS` of a row can be than that of any earlier row.
    max_offset_drop: int = 0
    is_selection: bool = False

    @property
    def has_partial_windows(self) -> bool:
        """Whether a window with few rows is fitted at the start of every series."""
        return self.size is None or self.min_count is not None

    def clamp(self, row_count: int) -> Windows:
        """Return windows with the same fits on `row_count` rows, whose cost is bounded by that."""
        if self.size is None or self.size <= row_count or self.is_irregular:
            return self
        # Each window extends `before` and `after` rows from the row that labels it.
        start, stop, step = self.end_rows.start, self.end_rows.stop, self.end_rows.step
        after = start + 1 - step
        before, excess = min(self.size - 1 - after, row_count), max(after - row_count, 0)
        return self._replace(
            end_rows=range(start - excess, stop - excess, step),
            size=before + 1 + after - excess,
            min_count=self.min_count and min(self.min_count, row_count + 1),
        )


def compute_log_discounts(elapsed: Array | float, halflife: Array) -> Array:
    """Return the log of the discount for the `elapsed` time, or 0 if `halflife` is invalid."""
    is_in_range = elapsed / _MAX_HALFLIVES < halflife
    halflives = jnp.where(
        is_in_range, elapsed / jnp.where(is_in_range, halflife, 1), _MAX_HALFLIVES
    )
    return jnp.where(halflife > 0, -math.log(2) * halflives, 0)


@dataclass(frozen=True)
class Series:
    """The channels of one tile, with the kernel configuration that processes them.

    The methods take channel indices and row indices that broadcast against each other.
    """

    arrays: Mapping[str, Array]  # each (channels, n, columns): the data and the operands above
    windows: Windows
    taps: Taps | None  # builds rows from `arrays`; None if those are X, y and optional weights
    config: KernelConfig
    differentiable: bool
    # Set only if `arrays` is a row range of a longer series:
    row_bounds: Array | None = None  # (2,) start and stop row of that series, relative to the range
    preceding: Accumulator | None = None  # the preceding rows, discounted to the last of them

    @property
    def y(self) -> Array:
        return self.arrays["y"]

    @property
    def channel_count(self) -> int:
        return len(self.y)

    @property
    def row_count(self) -> int:
        return self.y.shape[1]

    @property
    def column_count(self) -> int:
        return len(self.taps.columns) if self.taps else self.arrays["X"].shape[2] + self.y.shape[2]

    def _gather(self, name: str, channels: Array, rows: Array) -> Array:
        """Return `rows` of the array `name`, clipped to its bounds, with a trailing column axis."""
        _, row_count, column_count = (array := self.arrays[name]).shape
        indices = channels * row_count + jnp.clip(rows, 0, row_count - 1)
        indexer = array.reshape(-1, column_count).at[indices]
        return indexer.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def gather_scalars(self, name: str, channels: Array, rows: Array) -> Array:
        """Return `rows` of the operand `name`, which has one column."""
        return self._gather(name, channels, rows)[..., 0]

    def gather_rows(
        self, channels: Array, rows: Array, mask: Array | bool = True
    ) -> tuple[Array, Array, Array | None]:
        """Return X, y and the weights of `rows`, each with a trailing column axis.

        y is NaN, which marks the row as missing, where it is out of bounds or `mask` is False.
        """
        max_lag = self.taps.max_lag if self.taps else 0
        is_valid = mask & (rows >= max_lag) & (rows < self.row_count)

        @functools.cache
        def gather_array(name: str, lag: int = 0) -> Array:
            return self._gather(name, channels, rows - lag if lag else rows)

        def gather_taps(taps: tuple[Tap, ...]) -> Array:
            columns = [gather_array(name, lag)[..., column] for name, column, lag in taps]
            return jnp.stack(columns, axis=-1)

        X, y = map(gather_taps, self.taps) if self.taps else map(gather_array, "Xy")
        if GROUP_OFFSETS in self.arrays:
            offsets = self._gather(GROUP_OFFSETS, channels, rows)
            y = jnp.where(
                offsets >= max_lag, y, jnp.where(offsets == INVALID_ROW, jnp.inf, jnp.nan)
            )
        weights = gather_array("weights") if "weights" in self.arrays else None
        return X, jnp.where(is_valid[..., None], y, jnp.nan), weights

    def gather_halflives(self, channels: Array) -> Array:
        return self.gather_scalars(HALFLIFE, channels, jnp.zeros_like(channels))

    def gather_log_discounts(self, channels: Array, rows: Array) -> Array:
        """Return the logarithm of the factor by which each of `rows` discounts the earlier ones."""
        halflives = self.gather_halflives(channels)
        if ELAPSED not in self.arrays:
            return lax.full_like(rows, 0, halflives.dtype) + compute_log_discounts(1, halflives)
        return compute_log_discounts(self.gather_scalars(ELAPSED, channels, rows), halflives)

    def find_bounds(self, channels: Array, indices: Array) -> tuple[Array | None, Array]:
        """Return the first and last rows of the windows `indices`. None is the segment's first."""
        end_rows, size = self.windows.end_rows, self.windows.size
        rows = end_rows.start + indices * end_rows.step
        if self.windows.is_selection:
            rows = self.gather_scalars(WINDOW_ROWS, channels, rows)
        if not self.windows.is_irregular:
            return None if size is None else rows - (size - 1), rows
        starts = rows - self.gather_scalars(START_OFFSETS, channels, rows)
        if END_OFFSETS in self.arrays:
            return starts, rows + self.gather_scalars(END_OFFSETS, channels, rows)
        return starts, rows
