"""A `Block` as one array for each dtype, without the zeros below the diagonal of its factor.

Between fused kernels, copies cost as much as the arithmetic, and each array costs a launch. Also,
if a scan step has more than eight independent copies, XLA moves the work between CPU cores.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._statistics.blocks import Block
from jaxtls._windows.series import Series

# A pytree of arrays with the batch axis last.
type State = Any


def pack_triangle(matrix: Array) -> Array:
    """Return the upper triangle of `matrix (m, m, batch)` as `(m (m + 1) / 2, batch)`."""
    return jnp.concatenate([row[i:] for i, row in enumerate(matrix)])


def unpack_triangle(triangle: Array, m: int) -> Array:
    """Invert `pack_triangle`."""
    zeros, stops = jnp.zeros_like(triangle[:m]), np.cumsum(range(m, 0, -1)).tolist()
    rows = [(zeros[:i], triangle[stop - m + i : stop]) for i, stop in enumerate(stops)]
    return jnp.concatenate(jax.tree.leaves(rows)).reshape(m, m, -1)


def _replace_factor(block: Block, factor: Array) -> Block:
    return block._replace(accumulator=block.accumulator._replace(factor=factor))


def _pack_block(block: Block) -> tuple[Array, Array]:
    """Return the count, whose lowest bit is the bad value flag, and the values `(k, batch)`."""
    triangle = pack_triangle(block.accumulator.factor)
    row_count, has_bad_value, *leaves = jax.tree.leaves(_replace_factor(block, triangle))
    values = jnp.concatenate([leaf.reshape(-1, leaf.shape[-1]) for leaf in leaves])
    return 2 * row_count + has_bad_value.astype(np.int32), values


def _unpack_block(template: Block, counts: Array, values: Array) -> Block:
    """Invert `_pack_block` for a block with the fields of `template`."""
    m = len(template.accumulator.mean)
    triangle = jnp.zeros((m * (m + 1) // 2, 1))
    templates, structure = jax.tree.flatten(_replace_factor(template, triangle))
    leaves, start = [counts >> 1, (counts & 1) == 1], 0
    for leaf in templates[2:]:
        stop = start + math.prod(leaf.shape[:-1])
        leaves.append(values[start:stop].reshape(*leaf.shape[:-1], -1))
        start = stop
    block = jax.tree.unflatten(structure, leaves)
    return _replace_factor(block, unpack_triangle(block.accumulator.factor, m))


class Packing(NamedTuple):
    """The conversions between a `Block` and the state that is stored between kernels."""

    pack: Callable[[Block], State]
    unpack: Callable[[State], Block]

    @classmethod
    def from_template(cls, series: Series, template: Block) -> Packing:
        """Return the packing for blocks like `template`. It is the identity without fusion."""
        if not series.config.can_fuse(series.column_count, series.differentiable):
            return cls(lambda block: block, lambda state: state)
        return cls(_pack_block, lambda state: _unpack_block(template, *state))
