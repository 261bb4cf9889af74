"""Solve every window of a series: sliding, expanding or exponential, by rows or by time.

A window is a suffix of one segment, merged with a prefix of the next. A segmented scan in each
direction gives those, so no row is ever subtracted and the cost does not depend on the size. The
scan has two levels: whole blocks, and then the rows of the blocks that a window partly covers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import fold_tiles, make_output_zeros, map_indices
from jaxtls._linalg.batched import move_batch_first
from jaxtls._statistics.accumulator import Accumulator
from jaxtls._statistics.summary import Parameters
from jaxtls._windows.accumulation import ScannedTile, accumulate_windows, scan_tile
from jaxtls._windows.block_scan import (
    Carries,
    gather_states,
    get_gather_tile_size,
    scan_blocks,
)
from jaxtls._windows.grid import Grid
from jaxtls._windows.series import Series, Windows


def _get_scan_length(
    grid: Grid, column_count: int, itemsize: int, config: KernelConfig, differentiable: bool
) -> int:
    """Return how many rows to scan together. The states of fused kernels stay in a core's cache."""
    if config.can_fuse(column_count, differentiable):
        return config.get_window_tile_size(column_count, itemsize)
    return config.get_scan_tile_size(column_count, itemsize) * grid.block_length


def get_channel_count(
    windows: Windows,
    row_count: int,
    column_count: int,
    itemsize: int,
    config: KernelConfig,
    differentiable: bool,
) -> int:
    """Return how many series of `row_count` rows should be solved together."""
    grid = Grid.from_windows(windows, row_count, column_count, config)
    if grid.scans_rows:
        count = _get_scan_length(grid, column_count, itemsize, config, differentiable) // row_count
    else:
        tile_size = config.get_window_tile_size(column_count, itemsize)
        count = tile_size // max(len(windows.end_rows), 1)
    return max(min(count, config.pass_bytes // (row_count * column_count * itemsize)), 1)


def _divide_windows(series: Series, grid: Grid, window_count: int) -> tuple[int, int]:
    """Return the windows of each channel in a tile, and how many of a tile to solve together."""
    windows, config, m = series.windows, series.config, series.column_count
    itemsize = series.y.dtype.itemsize
    tile_length, limit = window_count, config.get_window_tile_size(m, itemsize)
    if grid.scans_rows:
        scan_length = _get_scan_length(grid, m, itemsize, config, series.differentiable)
        # The backward scan of irregular windows covers up to `max_offset_drop` more rows.
        min_length = 2 * windows.max_offset_drop
        tile_length = config.divide_batch(
            window_count, max(scan_length // windows.end_rows.step, min_length)
        )
        fit_count = series.channel_count * tile_length
        # The transpose of a loop over batches would add up the cotangents of every state in each.
        if series.differentiable or (config.can_fuse(m) and fit_count <= 4 * limit):
            return tile_length, fit_count
    elif grid.is_direct or not grid.has_aligned_windows(windows):
        row_count = windows.size if grid.is_direct else grid.block_length * (1 + bool(windows.size))
        limit = min(limit, get_gather_tile_size(series, row_count or 0))
    return tile_length, config.divide_batch(series.channel_count * tile_length, limit)


def solve_windows(
    series: Series, solve: Callable[[Accumulator, Parameters], Any], parameters: Parameters
) -> Any:
    """Return `solve(accumulator, parameters)` for every window, as `(windows, ..., channels)`."""
    windows, config, channel_count = series.windows, series.config, series.channel_count
    grid = Grid.from_windows(windows, series.row_count, series.column_count, config)
    is_single_block = grid.has_aligned_segments(windows) and windows.size == grid.block_length
    needs_carries = not (grid.is_direct or (grid.scans_rows and is_single_block))
    carries = scan_blocks(series, grid) if needs_carries else None
    # The windows that this adds lie past the end of the series, and are dropped.
    window_count = config.round_tile_size(max(len(windows.end_rows), 1))
    tile_length, batch_size = _divide_windows(series, grid, window_count)
    fit_count = channel_count * tile_length

    @jax.jit
    @jax.checkpoint
    def solve_tile(first_window: Array) -> Any:
        """Return the results `(channels, tile_length, ...)`."""
        scanned: ScannedTile | Carries | None = carries
        if grid.scans_rows:
            first = 0 if tile_length == window_count else first_window
            scanned = scan_tile(series, grid, carries, first, tile_length)
            if batch_size < fit_count:
                scanned = scanned._replace(slices={})

        def solve_batch(indices: Array) -> Any:
            channels, offsets = jnp.divmod(indices, tile_length)
            accumulator = accumulate_windows(
                series, grid, scanned, channels, first_window + offsets
            )
            return move_batch_first(solve(accumulator, gather_states(parameters, channels)))

        results = map_indices(solve_batch, fit_count, batch_size, axis=0)
        shape = channel_count, tile_length
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), results)

    def write_tile(start: Array, overlap: Array, results: Any) -> Any:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
        return jax.tree.map(write, results, solve_tile(start))

    empty = jax.tree.map(
        lambda leaf: jnp.empty((channel_count, window_count, *leaf.shape[2:]), leaf.dtype),
        make_output_zeros(solve_tile, jnp.zeros((), np.int32)),
    )
    results = fold_tiles(window_count, tile_length, write_tile, empty, like=series.y)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf[:, : len(windows.end_rows)], 0, -1), results)
