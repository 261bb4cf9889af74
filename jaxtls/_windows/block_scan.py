"""The segmented scan of whole blocks, in both directions.

Each block is summarized from its rows. Merging it with the result `2**level` blocks before it then
doubles the number of blocks that it covers, up to the start of its segment.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.loops import iterate, map_indices
from jaxtls._core.integers import ceil_divide
from jaxtls._statistics.blocks import Block, make_empty_block, summarize_block
from jaxtls._statistics.sources import RowSource
from jaxtls._statistics.views import Rows, View
from jaxtls._windows.grid import BACKWARD, Grid
from jaxtls._windows.merging import merge_states
from jaxtls._windows.packing import Packing, State
from jaxtls._windows.series import Series


def _map_states(
    series: Series, function: Callable[[Array], State], count: int, limit: int
) -> State:
    return map_indices(function, count, series.config.divide_batch(count, limit))


def summarize_gathered(series: Series, channels: Array, rows: Array, mask: Array) -> Block:
    """Return the block of the `rows (batch, k)` of `channels (batch,)` where `mask` is true."""
    arrays = series.gather_rows(channels[:, None], rows, mask)
    X, y, weights = (None if array is None else View.from_array(array) for array in arrays)
    assert X is not None
    assert y is not None
    folds_rows = series.config.can_fold_rows(series.column_count, rows.shape[1])
    config = dataclasses.replace(series.config, folds_rows=folds_rows)
    log_discounts = None
    if series.windows.is_exponential:
        log_discounts = jnp.where(mask, series.gather_log_discounts(channels[:, None], rows), 0)
    source = RowSource(Rows(X, y, weights), config, series.differentiable)
    return summarize_block(source, log_discounts)


def get_gather_tile_size(series: Series, row_count: int) -> int:
    """Return the batch size at which `summarize_gathered` should read `row_count` rows."""
    config, m, itemsize = series.config, series.column_count, series.y.dtype.itemsize
    if config.can_fold_rows(m, row_count) and not series.differentiable:
        return config.get_window_tile_size(m, itemsize)
    return config.get_record_tile_size(row_count, m, itemsize, copies_rows=True)


def make_packing(series: Series) -> tuple[Packing, Block]:
    """Return the packing of the blocks of `series`, and a block without rows `(..., 1)`."""
    empty = make_empty_block(
        series.column_count, series.y.dtype, series.differentiable, series.windows.is_exponential
    )
    return Packing.from_template(series, empty), empty


class Carries(NamedTuple):
    """For each direction, channel and boundary between blocks, the rows of a segment up to it.

    Each direction counts the boundaries in the order of its scan, so the first has no rows of the
    series before it.
    """

    grid: Grid
    channel_count: int
    states: State  # (..., directions * channels * boundaries)

    def gather(self, direction: int, channels: Array, boundaries: Array) -> State:
        """Return the states at the starts of the blocks `boundaries`, which may be one past."""
        count = self.grid.block_count
        boundaries = jnp.clip(boundaries, 0, count)
        if direction == BACKWARD:
            channels, boundaries = channels + self.channel_count, count - boundaries
        return gather_states(self.states, channels * (count + 1) + boundaries)


def gather_states(states: State, indices: Array) -> State:
    """Return the entries `indices` of the last axis of each leaf of `states`."""
    return jax.tree.map(
        lambda leaf: leaf.at[..., indices].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        ),
        states,
    )


def _locate_blocks(series: Series, grid: Grid, indices: Array) -> tuple[Array, Array, Array]:
    """Return the channel, the first row and the last scanned row of the block before each carry."""
    scans, boundaries = jnp.divmod(indices, grid.block_count + 1)
    is_backward, channels = jnp.divmod(scans, series.channel_count)
    blocks = jnp.where(is_backward, grid.block_count - boundaries, boundaries - 1)
    first_rows = grid.origin + blocks * grid.block_length
    return channels, first_rows, jnp.where(is_backward, 0, grid.block_length - 1) + first_rows


def _summarize_blocks(series: Series, grid: Grid, packing: Packing, scan_count: int) -> State:
    """Return the rows of each block that are in the segment of its last scanned row."""

    def summarize(indices: Array) -> State:
        channels, first_rows, last_rows = _locate_blocks(series, grid, indices)
        rows = first_rows[:, None] + lax.iota(np.int32, grid.block_length)
        segments = grid.find_segments(series, channels[:, None], rows)
        is_in_segment = segments == grid.find_segments(series, channels, last_rows)[:, None]
        # The block before the series discounts nothing.
        mask = is_in_segment & (rows >= 0)
        return packing.pack(summarize_gathered(series, channels, rows, mask))

    count, tile_size = grid.block_count + 1, get_gather_tile_size(series, grid.block_length)
    if scan_count == 1 or not grid.has_aligned_segments(series.windows):
        return _map_states(series, summarize, scan_count * series.channel_count * count, tile_size)

    def append_reversed(leaf: Array) -> Array:
        forward = leaf.reshape(*leaf.shape[:-1], series.channel_count, count)
        backward = jnp.concatenate([forward[..., :1], forward[..., :0:-1]], axis=-1)
        return jnp.concatenate([leaf, backward.reshape(leaf.shape)], axis=-1)

    states = _map_states(series, summarize, series.channel_count * count, tile_size)
    return jax.tree.map(append_reversed, states)


def scan_blocks(series: Series, grid: Grid) -> Carries:
    """Return the carries of the forward scan and, for sliding windows, of the backward scan."""
    (packing, empty), size, count = make_packing(series), series.windows.size, grid.block_count + 1
    scan_count = 1 if size is None else 2
    states = _summarize_blocks(series, grid, packing, scan_count)
    if series.preceding is not None:
        unused: dict[str, Any] = {k: a for k, a in empty.accumulator._asdict().items() if a is None}
        preceding = series.preceding._replace(**unused)
        zeros = None if empty.leading is None else jnp.zeros_like(preceding.weight)
        states = jax.tree.map(
            lambda leaf, first: leaf.at[..., ::count].set(first),
            states,
            packing.pack(Block(preceding, zeros, zeros)),
        )

    def find_segments(indices: Array) -> Array:
        channels, _, last_rows = _locate_blocks(series, grid, indices)
        return grid.find_segments(series, channels, last_rows)

    def double_coverage(level: Array, states: State) -> State:
        def merge(indices: Array) -> State:
            older = jnp.maximum(indices - (1 << level), 0)
            is_joined = (indices % count >= 1 << level) & (
                find_segments(older) == find_segments(indices)
            )
            operands: list[tuple[State, Array | None]] = [
                (gather_states(states, older), is_joined),
                (gather_states(states, indices), None),
            ]
            return merge_states(series, packing, operands, packing.pack)

        tile_size = series.config.get_window_tile_size(series.column_count, series.y.dtype.itemsize)
        return _map_states(series, merge, scan_count * series.channel_count * count, tile_size)

    # The prefix and the suffix of a window each have at most `size` rows in whole blocks.
    covered_count = count if size is None else min(ceil_divide(size, grid.block_length), count)
    if level_count := (covered_count - 1).bit_length():
        states = iterate(level_count, double_coverage, states, like=series.y)
    return Carries(grid, series.channel_count, states)
