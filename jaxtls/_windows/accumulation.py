"""The accumulator of each window, from its prefix and its suffix."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._core.integers import ceil_divide
from jaxtls._statistics.accumulator import Accumulator
from jaxtls._statistics.blocks import Block
from jaxtls._windows.block_scan import (
    Carries,
    make_packing,
    summarize_gathered,
)
from jaxtls._windows.grid import BACKWARD, FORWARD, Grid
from jaxtls._windows.merging import merge_states
from jaxtls._windows.packing import State
from jaxtls._windows.row_scan import BlockRange, RowStates, scan_rows
from jaxtls._windows.series import Series

type _Operands = list[tuple[State, Array | None]]


def _find_used_scans(
    series: Series, grid: Grid, channels: Array, starts: Array, ends: Array
) -> tuple[Array, Array]:
    """Return where a sliding window has a suffix of a segment, and where it has a prefix."""
    pivots = jnp.maximum(grid.find_segments(series, channels, ends), grid.origin)
    return starts != pivots, starts <= pivots


class ScannedTile(NamedTuple):
    """A scan of the rows of a tile of windows."""

    states: RowStates
    slices: dict[int, State]  # by direction, the states of all the windows if they are regular

    def select(self, direction: int, channels: Array, rows: Array) -> State:
        """Return the states at `rows`."""
        if direction in self.slices:
            return self.slices[direction]
        return self.states.gather(direction, channels, rows)


def scan_tile(
    series: Series, grid: Grid, carries: Carries | None, first_window: Any, window_count: int
) -> ScannedTile:
    """Scan the blocks in which `window_count` windows end and, if they slide, start."""
    windows, length, step = series.windows, grid.block_length, series.windows.end_rows.step
    first_rows = {FORWARD: windows.end_rows.start + first_window * step}
    margins = {FORWARD: windows.max_end_offset}  # the rows by which the bounds can be later
    if windows.size is not None:
        first_rows[BACKWARD] = first_rows[FORWARD] - (windows.size - 1)
        margins[BACKWARD] = windows.max_offset_drop
    if windows.is_irregular:
        channels = lax.iota(np.int32, series.channel_count)
        starts, _ = series.find_bounds(channels, jnp.full_like(channels, first_window))
        first_rows[BACKWARD] = jnp.asarray(starts).min()
    ranges = {}
    for direction, row in first_rows.items():
        offset = (row - grid.origin) % length if isinstance(row, int) else length - 1
        count = ceil_divide(offset + (window_count - 1) * step + 1 + margins[direction], length)
        ranges[direction] = BlockRange(grid.find_blocks(row), count)
        if margins[direction]:
            count = min(count, grid.block_count)
            first = jnp.clip(grid.find_blocks(row), 0, grid.block_count - count)
            ranges[direction] = BlockRange(first, count)
    states = scan_rows(series, grid, carries, ranges)
    slices = {
        direction: states.slice(direction, row, window_count, step)
        for direction, row in first_rows.items()
        if not margins[direction]
    }
    return ScannedTile(states, slices)


def _select_scanned_rows(
    series: Series, tile: ScannedTile, channels: Array, starts: Array | None, ends: Array
) -> _Operands:
    """Return the prefix and the suffix of each window, from a scan of the rows."""
    prefixes = tile.select(FORWARD, channels, ends)
    if starts is None:
        return [(prefixes, None)]
    has_suffix, has_prefix = _find_used_scans(series, tile.states.grid, channels, starts, ends)
    suffixes = tile.select(BACKWARD, channels, starts)
    return [(prefixes, has_prefix if series.windows.is_irregular else None), (suffixes, has_suffix)]


def _gather_blocks(
    series: Series, carries: Carries, channels: Array, starts: Array | None, ends: Array
) -> _Operands:
    """Return the whole blocks of each window's prefix and suffix, and then its other rows."""
    grid, length = carries.grid, carries.grid.block_length
    pivots = grid.find_segments(series, channels, ends)
    has_prefix = jnp.ones_like(ends, bool)
    if starts is not None:
        _, has_prefix = _find_used_scans(series, grid, channels, starts, ends)

    boundaries = grid.find_blocks(ends + 1)
    boundary_rows = grid.origin + boundaries * length
    is_joined = has_prefix & (pivots < boundary_rows)
    operands: _Operands = [(carries.gather(FORWARD, channels, boundaries), is_joined)]
    # The other rows of each side are a range, from `first_rows` to before `stops`.
    first_rows = jnp.maximum(pivots, boundary_rows)[:, None]
    stops = jnp.where(has_prefix, ends + 1, grid.origin)[:, None]
    offsets = lax.iota(np.int32, length)
    if starts is not None:
        boundaries = grid.find_blocks(starts + length - 1)
        boundary_rows = grid.origin + boundaries * length
        suffix_stops = jnp.where(has_prefix, pivots, ends + 1)
        is_joined = boundary_rows < suffix_stops
        operands.append((carries.gather(BACKWARD, channels, boundaries), is_joined))
        is_suffix, offsets = jnp.divmod(lax.iota(np.int32, 2 * length), length)
        first_rows = jnp.where(is_suffix, starts[:, None], first_rows)
        stops = jnp.where(is_suffix, jnp.minimum(boundary_rows, suffix_stops)[:, None], stops)
    if grid.has_aligned_windows(series.windows):
        return operands
    block = summarize_gathered(series, channels, first_rows + offsets, first_rows + offsets < stops)
    return [*operands, (make_packing(series)[0].pack(block), None)]


def accumulate_windows(
    series: Series,
    grid: Grid,
    scanned: ScannedTile | Carries | None,
    channels: Array,
    indices: Array,
) -> Accumulator:
    """Return the accumulators of the windows `indices` of `channels`."""
    windows, (starts, ends) = series.windows, series.find_bounds(channels, indices)
    if scanned is None:
        assert starts is not None
        assert windows.size is not None
        rows = starts[:, None] + lax.iota(np.int32, windows.size)
        accumulator = summarize_gathered(series, channels, rows, rows <= ends[:, None]).accumulator
    else:
        bounds = None if starts is None else jnp.maximum(starts, grid.origin)
        if isinstance(scanned, Carries):
            operands = _gather_blocks(series, scanned, channels, bounds, ends)
        else:
            operands = _select_scanned_rows(series, scanned, channels, bounds, ends)
        accumulator = merge_states(series, make_packing(series)[0], operands, Block.to_accumulator)

    if windows.is_exponential:
        is_invalid = ~(series.gather_halflives(channels) > 0)
        return accumulator._replace(has_bad_value=accumulator.has_bad_value | is_invalid)
    if windows.min_count is not None:
        return accumulator._replace(is_incomplete=accumulator.row_count < windows.min_count)
    if starts is None or windows.size is None:
        return accumulator
    start, stop = (0, series.row_count) if series.row_bounds is None else series.row_bounds
    is_incomplete = (starts < start) | (ends >= stop) | (ends - starts + 1 < windows.size)
    return accumulator._replace(is_incomplete=is_incomplete)
