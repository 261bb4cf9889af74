"""The segmented scan of the rows inside many blocks at once, in both directions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.barriers import materialize_together, materialize_tree
from jaxtls._backend.loops import unify_varying_axes
from jaxtls._linalg.batched import move_batch_last
from jaxtls._statistics.accumulator import (
    apply_discount,
    make_row_accumulator,
    merge_accumulators,
)
from jaxtls._statistics.blocks import Block, enable_row_discounts
from jaxtls._windows.block_scan import Carries, make_packing
from jaxtls._windows.grid import BACKWARD, FORWARD, Grid, compensates_scan
from jaxtls._windows.packing import State, pack_triangle, unpack_triangle
from jaxtls._windows.series import SEGMENT_OFFSETS, Series


class BlockRange(NamedTuple):
    """Consecutive blocks of every channel."""

    first: Array
    length: int


class RowStates(NamedTuple):
    """For each row of some blocks and each direction, the rows of its segment up to it."""

    grid: Grid
    channel_count: int
    ranges: Mapping[int, BlockRange]  # by direction
    states: State  # (block_length, ..., directions * channels * blocks)

    def _select_direction(self, direction: int) -> State:
        """Return the states `(block_length, ..., channels * blocks)` of one direction."""
        start = self.channel_count * self.ranges[FORWARD].length * (direction == BACKWARD)
        stop = start + self.channel_count * self.ranges[direction].length
        return jax.tree.map(lambda leaf: leaf[..., start:stop], self.states)

    def gather(self, direction: int, channels: Array, rows: Array) -> State:
        """Return the states of the scan in `direction` that include `rows`."""
        (first, count), length = self.ranges[direction], self.grid.block_length
        blocks, steps = jnp.divmod(rows - self.grid.origin, length)
        scans = channels * count + jnp.clip(blocks - first, 0, count - 1)
        if direction == BACKWARD:
            scans += self.channel_count * self.ranges[FORWARD].length
            steps = length - 1 - steps
        steps, scans = materialize_together(steps, scans)
        return move_batch_last(
            jax.tree.map(
                lambda leaf: leaf.at[steps, ..., scans].get(
                    mode="promise_in_bounds", wrap_negative_indices=False
                ),
                self.states,
            )
        )

    def slice(self, direction: int, first_row: Array, count: int, step: int) -> State:
        """Return `gather` for `count` rows of each channel, `step` apart, several times faster."""
        (first, block_count), length = self.ranges[direction], self.grid.block_length
        start = first_row - (self.grid.origin + first * length)

        def slice_leaf(leaf: Array) -> Array:
            leaf = jnp.moveaxis(leaf[::direction], 0, -1)
            leaf = leaf.reshape(*leaf.shape[:-2], self.channel_count, block_count * length)
            rows = lax.dynamic_slice_in_dim(leaf, start, (count - 1) * step + 1, leaf.ndim - 1)
            return rows[..., ::step].reshape(*leaf.shape[:-2], self.channel_count * count)

        return jax.tree.map(slice_leaf, self._select_direction(direction))


def scan_rows(
    series: Series, grid: Grid, carries: Carries | None, ranges: Mapping[int, BlockRange]
) -> RowStates:
    """Scan the blocks in `ranges`, starting from their `carries`, or from no rows if None."""
    (packing, empty), m, length = make_packing(series), series.column_count, grid.block_length
    has_resets = SEGMENT_OFFSETS in series.arrays or not grid.has_aligned_segments(series.windows)

    def prepare_scans(direction: int) -> tuple[Array, Array, State]:
        """Return the channel, the rows from the one before the block, and the initial state."""
        first, count = ranges[direction]
        channels, blocks = jnp.divmod(lax.iota(np.int32, series.channel_count * count), count)
        boundaries = first + blocks + (direction == BACKWARD)
        previous_rows = grid.origin + boundaries * length - (direction == FORWARD)
        rows = previous_rows + direction * lax.iota(np.int32, length + 1)[:, None]
        if carries is not None:
            return channels, rows, carries.gather(direction, channels, boundaries)
        zeros = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], len(blocks)), a.dtype), empty)
        return channels, rows, packing.pack(zeros)

    def concatenate_scans(*leaves: Array) -> Array:
        count = sum(leaf.shape[-1] for leaf in leaves)
        padding = leaves[0][..., : series.config.round_tile_size(count) - count]
        return jnp.concatenate([*leaves, padding], axis=-1)

    # One loop runs both directions, so that its kernel is compiled once.
    channels, rows, state = jax.tree.map(concatenate_scans, *map(prepare_scans, ranges))
    segments, rows = grid.find_segments(series, channels, rows), rows[1:]
    is_joined = segments[1:] == segments[:-1]
    block = packing.unpack(state)
    block = Block(block.to_accumulator(), *jax.tree.map(jnp.zeros_like, block[1:]))
    state = packing.pack(block if has_resets else block.mask(is_joined[0]))
    columns = [a.swapaxes(1, 2) for a in series.gather_rows(channels, rows) if a is not None]
    discounts = None
    if series.windows.is_exponential:
        discounts = jnp.exp(series.gather_log_discounts(channels, rows))

    def add_row(
        state: State, low: Array | None, row: Array, is_joined: Array | None, discount: Array | None
    ) -> tuple[State, Array | None]:
        """Add `row` to `state`, and update the packed compensation term `low` of its factor."""
        block = packing.unpack(state)
        accumulator = block.accumulator
        if low is not None:
            accumulator = accumulator._replace(factor_low=unpack_triangle(low, m))
        if is_joined is not None:
            accumulator = Block(accumulator).mask(is_joined).accumulator
        new = make_row_accumulator(row[:m], row[m] if len(row) > m else None)
        if discount is not None:
            accumulator = apply_discount(accumulator, discount)
            new = enable_row_discounts(new)
        accumulator = merge_accumulators(accumulator, new)
        low = None if accumulator.factor_low is None else pack_triangle(accumulator.factor_low)
        return packing.pack(block._replace(accumulator=accumulator._replace(factor_low=None))), low

    compiled_add_row = series.config.compile_dense(add_row, m, series.differentiable)

    def step(carry: tuple[State, Array | None], inputs: Any) -> tuple[Any, State]:
        carry = compiled_add_row(*carry, *materialize_tree(inputs))
        return carry, carry[0]

    # Without compensation, the rounding error grows with the square root of the block length.
    low = None
    if compensates_scan(series.windows, m) and series.config.can_fuse(m, series.differentiable):
        low = jnp.zeros((m * (m + 1) // 2, len(channels)), series.y.dtype)
    inputs = jnp.concatenate(columns, axis=1), is_joined if has_resets else None, discounts
    _, states = lax.scan(step, unify_varying_axes(((state, low), series.y))[0], inputs)
    return RowStates(grid, series.channel_count, ranges, states)
