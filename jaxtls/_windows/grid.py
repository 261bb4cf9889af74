"""The division of a series into blocks of equal length, and into segments.

The segments are chosen so that every window is a suffix of one and a prefix of the next.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._core.integers import ceil_divide, round_up_to_bucket
from jaxtls._windows.series import SEGMENT_OFFSETS, Series, Windows

# The directions of a scan, as the difference between consecutive rows.
FORWARD, BACKWARD = 1, -1

# With a larger step, summarizing a few rows for each window costs less than a scan of every row.
_MAX_SCAN_STEP = 6
# Windows of at most this many steps are summarized from their rows alone.
_MAX_DIRECT_STEPS = 3
_MIN_BLOCK_LENGTH, _MAX_SCAN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 32, 96, 512
_MAX_COMPENSATED_COLUMNS = 7
# A scan for irregular windows stores a factor for `max_offset_drop` rows, in at most this memory.
_MAX_SCAN_BYTES = 256 << 20


def compensates_scan(windows: Windows, column_count: int) -> bool:
    """Return whether a fused scan of the rows sums its factor with compensation.

    A discount rounds the factor in every step anyway, and a wider one exceeds a kernel's operands.
    """
    return column_count <= _MAX_COMPENSATED_COLUMNS and not windows.is_exponential


def _choose_fold_length(extent: int, step: int) -> int:
    """Return the block length for an accelerator, where each window adds up to two blocks' rows.

    Longer blocks cost more arithmetic, and save memory traffic in the scan of `extent` rows.
    """
    return 32 if step > 16 or extent > 1 << 13 else 16 if extent > 128 else 8


def _choose_scan_length(windows: Windows, column_count: int, row_count: int) -> int:
    """Return the block length for a scan of the rows. It divides any regular `size` if it can."""
    length = max(_MIN_BLOCK_LENGTH, min(3 * column_count, _MAX_SCAN_BLOCK_LENGTH))
    size = None if windows.is_irregular else windows.size
    if size is not None and size <= 2 * length:
        return size
    if (windows.size or row_count) >= 8 * length and compensates_scan(windows, column_count):
        length *= 2
    if size is None:
        return ceil_divide(row_count, ceil_divide(row_count, length))
    candidates = (*range(length, 2 * length), *range(length, length // 2, -1))
    return next((candidate for candidate in candidates if size % candidate == 0), length)


class Grid(NamedTuple):
    """The blocks of a series, and how to add the rows of the blocks that a window partly covers."""

    block_length: int
    origin: int  # the first row of the first block, which is at most 0
    block_count: int
    # Those rows are added one at a time for all windows, and not summarized for each.
    scans_rows: bool
    # Each window is summarized from its rows alone.
    is_direct: bool

    @classmethod
    def from_windows(
        cls, windows: Windows, row_count: int, column_count: int, config: KernelConfig
    ) -> Grid:
        end_rows, size, extent = windows.end_rows, windows.size, windows.size or row_count
        is_regular = not (windows.is_irregular or windows.is_selection)
        step = row_count // max(len(end_rows), 1) if windows.is_selection else end_rows.step
        scan_bytes = 8 * column_count**2 * windows.max_offset_drop
        can_scan = scan_bytes <= _MAX_SCAN_BYTES and not windows.is_selection
        scans_rows, max_direct_size = False, _MAX_DIRECT_STEPS * step
        if config.can_fold_rows(column_count):
            length = _choose_fold_length(extent, step)
            max_direct_size = 2 * length
        elif can_scan and step <= _MAX_SCAN_STEP and (step == 1 or extent > step):
            length = _choose_scan_length(windows, column_count, row_count)
            scans_rows = True
        elif is_regular and (size or 0) % step == 0 and step >= column_count:
            length = step
        else:
            length = min(round_up_to_bucket(min(step, extent) // 4 + 1, 1), _MAX_BLOCK_LENGTH)
            length = max(length, _MIN_BLOCK_LENGTH, 2 * column_count)
            max_direct_size = max(max_direct_size, 2 * length)
        origin = -(-(end_rows.start + 1 - end_rows.step) % length) if is_regular else 0
        stop = max(row_count, end_rows[-1] + 1) if is_regular and end_rows else row_count
        is_direct = not scans_rows and size is not None and size <= max_direct_size
        return cls(length, origin, ceil_divide(stop - origin, length), scans_rows, is_direct)

    def find_blocks(self, rows: Array) -> Array:
        """Return the index of the block of each of `rows`."""
        return (rows - self.origin) // self.block_length

    def has_aligned_segments(self, windows: Windows) -> bool:
        """Return whether `windows` are not irregular, and their size is a number of blocks."""
        return not windows.is_irregular and (windows.size or 0) % self.block_length == 0

    def has_aligned_windows(self, windows: Windows) -> bool:
        """Return whether every window consists of whole blocks."""
        is_multiple = windows.end_rows.step % self.block_length == 0
        return is_multiple and not windows.is_selection and self.has_aligned_segments(windows)

    def find_segments(self, series: Series, channels: Array, rows: Array) -> Array:
        """Return the first row of the segment of each of `rows`, or `origin - 1` if it is less."""
        if SEGMENT_OFFSETS in series.arrays:
            first_rows = rows - series.gather_scalars(SEGMENT_OFFSETS, channels, rows)
        elif series.windows.size is not None:
            first_rows = rows - (rows - self.origin) % series.windows.size
        else:
            return jnp.full_like(rows, self.origin - 1)
        return jnp.maximum(first_rows, self.origin - 1)
