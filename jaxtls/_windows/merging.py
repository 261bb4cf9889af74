"""The compiled merge of the stored blocks of a series."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxtls._backend.barriers import materialize_tree
from jaxtls._statistics.accumulator import get_wide_merge
from jaxtls._statistics.blocks import Block, merge_blocks
from jaxtls._windows.packing import Packing, State
from jaxtls._windows.series import Series


def merge_states(
    series: Series,
    packing: Packing,
    operands: list[tuple[State, Array | None]],
    finish: Callable[[Block], Any],
) -> Any:
    """Return `finish` of the merge of `operands`, which are in order, and each have any mask."""
    config, m = series.config, series.column_count
    wide_merge = get_wide_merge(config, m, series.differentiable)
    merge = functools.partial(merge_blocks, merge=wide_merge) if wide_merge else merge_blocks

    def merge_operands(operands: list[tuple[State, Array | None]]) -> Any:
        blocks = (
            packing.unpack(state) if mask is None else packing.unpack(state).mask(mask)
            for state, mask in operands
        )
        return finish(functools.reduce(merge, map(materialize_tree, blocks)))

    if wide_merge:
        return merge_operands(operands)
    return config.compile_dense(merge_operands, m, series.differentiable)(
        materialize_tree(operands)
    )
