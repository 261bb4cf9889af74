"""The accumulator of consecutive rows, with the discounts that relate it to its neighbors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.fold import fold_rows
from jaxtls._statistics.accumulator import (
    Accumulator,
    discount_bad_values,
    enable_discounts,
    make_empty_accumulator,
    make_row_accumulator,
    merge_accumulators,
    scale_discount,
)
from jaxtls._statistics.masks import find_complete_rows, mask_weights
from jaxtls._statistics.sources import RowSource
from jaxtls._statistics.views import Rows, Span


class Block(NamedTuple):
    """Consecutive rows. Zeros are a block without rows.

    Valid rows are discounted only to the last of them. After a long gap, two blocks that were each
    discounted to the present would both underflow, and lose their relative weight.
    """

    accumulator: Accumulator
    # Without discounts these are None. Otherwise they are the logarithms `(batch,)` of the discount
    # from before the block to its last valid row, and from there to its end.
    leading: Array | None = None
    trailing: Array | None = None

    def mask(self, is_kept: Array) -> Block:
        """Return a block without rows where `is_kept (batch,)` is false."""
        return jax.tree.map(lambda leaf: jnp.where(is_kept, leaf, jnp.zeros((), leaf.dtype)), self)

    def to_accumulator(self) -> Accumulator:
        """Return the accumulator, discounted to the end of the block."""
        return self.accumulator if self.trailing is None else _discount(self, self.trailing)


def make_empty_block(
    column_count: int, dtype: np.dtype, differentiable: bool, is_discounted: bool
) -> Block:
    """Return a block without rows, in a batch of one."""
    accumulator = make_empty_accumulator(column_count, 1, dtype, differentiable)
    if not is_discounted:
        return Block(accumulator)
    return Block(enable_discounts(accumulator), accumulator.weight, accumulator.weight)


def _discount(block: Block, log_discount: Array) -> Accumulator:
    scale = scale_discount(block.accumulator.discount_scale, jnp.exp(log_discount))
    return block.accumulator._replace(discount_scale=scale)


def merge_blocks(
    older: Block, newer: Block, merge: Callable[..., Accumulator] = merge_accumulators
) -> Block:
    """Return the block of the rows of `older`, followed by those of `newer`."""
    if older.leading is None:
        return Block(merge(older.accumulator, newer.accumulator))
    assert older.trailing is not None
    assert newer.leading is not None
    assert newer.trailing is not None
    has_rows = newer.accumulator.discounts[0] > 0
    gap = jnp.where(has_rows, older.trailing + newer.leading, 0)
    accumulator = discount_bad_values(
        _discount(older, gap), jnp.exp(newer.leading + newer.trailing)
    )
    return Block(
        merge(accumulator, newer.accumulator),
        older.leading + gap,
        jnp.where(has_rows, 0, older.trailing) + newer.trailing,
    )


def enable_row_discounts(row: Accumulator) -> Accumulator:
    """Return `enable_discounts` for one `row`. A bad value will expire, so it does not count."""
    return enable_discounts(row)._replace(effective_count=row.concentration)


def _flag_disorder(accumulator: Accumulator, is_out_of_order: Array | None) -> Accumulator:
    """Keep a fold that XLA evaluated in an unexpected order from passing as valid."""
    if is_out_of_order is None:
        return accumulator
    return accumulator._replace(has_bad_value=accumulator.has_bad_value | is_out_of_order)


def _fold_discounted(rows: Rows, log_discounts: Array) -> Block:
    """Implement `summarize_block` as one kernel, which stores nothing for each row."""
    m, span, dtype = rows.column_count, Span(0, rows.row_count), log_discounts.dtype
    weights = rows.read_weights(span)

    def add_row(state: tuple[Block, Array], row: Array) -> tuple[Block, Array]:
        (block, next_index), index, log_discount = state, row[m], row[m + 1]
        new = enable_row_discounts(
            make_row_accumulator(row[:m], None if weights is None else row[m + 2])
        )
        leading = jnp.where(new.weight > 0, log_discount, 0)
        block = merge_blocks(block, Block(new, leading, log_discount - leading))
        return block, jnp.where(index == next_index, index + 1, -1)

    indices = lax.broadcasted_iota(dtype, log_discounts.shape, 1)
    columns = [
        *rows.read_columns(span),
        indices,
        log_discounts,
        *([] if weights is None else [weights]),
    ]
    zeros = jax.tree.map(jnp.zeros_like, make_empty_block(m, dtype, False, True))
    (block, index), is_out_of_order = fold_rows(add_row, (zeros, jnp.zeros(1, dtype)), columns)
    is_out_of_order |= index < 0
    assert block.accumulator.bad_value_discount is not None
    bad_discount = jnp.where(is_out_of_order, 1, block.accumulator.bad_value_discount)
    accumulator = block.accumulator._replace(bad_value_discount=bad_discount)
    return block._replace(accumulator=_flag_disorder(accumulator, is_out_of_order))


def summarize_block(source: RowSource, log_discounts: Array | None) -> Block:
    """Return the block of `source`, whose rows each apply `log_discounts (batch, n)` if given."""
    if log_discounts is None:
        return Block(_flag_disorder(*source.accumulate()))
    if source.config.folds_rows and not source.differentiable:
        return _fold_discounted(source.rows, log_discounts)
    rows, span = source.rows, Span(0, source.rows.row_count)
    X, y = rows.X.read(span), rows.y.read(span)
    is_used, weights = mask_weights(find_complete_rows(X, y), rows.read_weights(span), X.dtype)
    is_finite = jnp.isfinite(X).all(axis=2) & jnp.isfinite(y).all(axis=2) & jnp.isfinite(weights)
    is_valid = is_used & is_finite & (weights > 0)
    indices = lax.broadcasted_iota(np.int32, is_used.shape, 1)

    def find_later_rows(mask: Array) -> Array:
        return indices > jnp.where(mask, indices, -1).max(axis=1, keepdims=True)

    is_trailing, is_bad = find_later_rows(is_valid), is_used & ~is_valid
    steps = jnp.where(is_trailing, 0, log_discounts)
    discounts = jnp.exp(lax.cumsum(jnp.pad(steps[:, 1:], ((0, 0), (0, 1))), 1, reverse=True))
    # The lower bound keeps every row in the count.
    discounts = jnp.where(is_valid, jnp.maximum(discounts, jnp.finfo(X.dtype).tiny ** 0.75), 0)
    total = discounts.sum(axis=1)
    scale = jnp.where(total > 0, (discounts * discounts).sum(axis=1) / jnp.maximum(total, 0.5), 1)
    weights = jnp.where(is_valid, weights, 0) * (discounts / scale[:, None])
    accumulator = _flag_disorder(*source.with_weights(weights).accumulate())
    bad_discount = jnp.exp(jnp.where(find_later_rows(is_bad), log_discounts, 0).sum(axis=1))
    accumulator = accumulator._replace(
        effective_count=total / scale,
        discount_scale=scale,
        bad_value_discount=(accumulator.has_bad_value | is_bad.any(axis=1)).astype(X.dtype),
    )
    return Block(
        discount_bad_values(accumulator, jnp.where(accumulator.has_bad_value, 1, bad_discount)),
        steps.sum(axis=1),
        jnp.where(is_trailing, log_discounts, 0).sum(axis=1),
    )
