"""Loops over the tiles of an axis, and over all or some of the fits of one tile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._core.integers import ceil_divide


def unify_varying_axes[T](tree: T) -> T:
    """Under `shard_map`, mark each leaf as varying over every mesh axis that any leaf varies over.

    A loop state must keep its type, but constants are initially invariant across devices.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    flags = [jnp.ones_like(leaf, bool, shape=()) for leaf in jax.tree.leaves(tree)]
    varying = functools.reduce(jnp.logical_and, flags)
    return jax.tree.map(lambda leaf: jnp.where(varying, leaf, leaf), tree)


def make_output_zeros[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return zeros with the types of `function(*arguments)`, without calling it."""
    shapes = jax.eval_shape(function, *arguments)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    # Under `shard_map`, the cotangent of an invariant result would be summed over the devices.
    return unify_varying_axes((zeros, arguments))[0]


def select_tree[T](condition: Array, on_true: T, on_false: T) -> T:
    """Apply `jnp.where(condition, ...)` to each pair of leaves."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def iterate[T](count: int, step: Callable[[Array, T], T], state: T, *, like: Any = None) -> T:
    """Apply `step(index, state)` `count` times. `like` holds the arrays that `step` closes over."""
    state, _ = unify_varying_axes((state, like))
    return lax.fori_loop(np.int32(0), np.int32(count), step, state)


def iterate_while[T](
    is_active: Callable[[T], Array],
    step: Callable[[Array, T], T],
    state: T,
    limit: int,
    *,
    like: Any = None,
) -> T:
    """Apply `step(index, state)` up to `limit` times, while any of `is_active(state)` is true."""
    return lax.while_loop(
        lambda carry: (carry[0] < limit) & is_active(carry[1]).any(),
        lambda carry: (carry[0] + 1, unify_varying_axes((step(*carry), carry[1]))[0]),
        (jnp.zeros((), np.int32), unify_varying_axes((state, like))[0]),
    )[1]


def fold_tiles[T](
    length: int, tile_size: int, step: Callable[[Array, Array, T], T], state: T, *, like: Any
) -> T:
    """Apply `step(start, overlap, state)` to equal tiles that cover `range(length)`.

    The last tile ends at `length`, so its first `overlap` entries also belong to the previous one.
    """
    if tile_size == length:
        zero = jnp.zeros((), np.int32)
        return step(zero, zero, state)

    def step_tile(index: Array, state: T) -> T:
        start = jnp.minimum(index * tile_size, length - tile_size)
        return step(start, index * tile_size - start, state)

    return iterate(ceil_divide(length, tile_size), step_tile, state, like=like)


def map_indices[T](function: Callable[[Array], T], count: int, tile_size: int, axis: int = -1) -> T:
    """Return `function(arange(count))`, computed in tiles along `axis` of its results."""
    compute_tile = jax.jit(
        jax.checkpoint(lambda start: function(start + lax.iota(np.int32, tile_size)))
    )
    zero = jnp.zeros((), np.int32)
    if tile_size == count:
        return compute_tile(zero)

    def allocate(leaf: Any) -> Array:
        shape = list(leaf.shape)
        shape[axis] = count
        return jnp.empty_like(leaf, shape=shape)

    def write_tile(start: Array, overlap: Array, results: T) -> T:
        return jax.tree.map(
            lambda a, tile: lax.dynamic_update_slice_in_dim(a, tile, start, axis % a.ndim),
            results,
            compute_tile(start),
        )

    first = compute_tile(zero)  # only for its types, including the mesh axes over which it varies
    return fold_tiles(count, tile_size, write_tile, jax.tree.map(allocate, first), like=first)


@jax.custom_batching.custom_vmap
def any_in_batch(mask: Array) -> Array:
    """Return whether any entry of `mask` is true, including those along the axes of a `vmap`."""
    return mask.any()


# An unbatched predicate prevents `vmap` from running both branches of a `cond`.
any_in_batch.def_vmap(lambda axis_size, is_mapped, mask: (any_in_batch(mask), False))


def _find_group(counts: Array, offset: Array | int, group_size: int) -> Array:
    """Return the indices of `group_size` marked fits, after skipping `offset` of them.

    `counts` is the cumulative sum of the mask. Indices past the last marked fit are out of bounds.
    """
    return jnp.searchsorted(counts, offset + jnp.arange(1, group_size + 1, dtype=np.int32))


def _repeat_first_as_padding(indices: Array, tile_size: int) -> Array:
    return jnp.where(indices < tile_size, indices, indices[0]) % tile_size


def _scatter_group[T](tile: T, indices: Array, group: T) -> T:
    return jax.tree.map(lambda old, new: old.at[..., indices].set(new, mode="drop"), tile, group)


def apply_fallback[T](
    results: T, mask: Array, solve: Callable[..., T], *operands: Any, group_size: int | None = None
) -> T:
    """Replace the fits of `results` where `mask (batch,)` is true by `solve(*operands)`.

    All arrays have the batch axis last. `solve` receives only marked fits, in groups that are
    padded with repeats to `group_size`, by default a 64th of the tile. The call is differentiable.
    """
    tile_size = len(mask)
    group_size = group_size or ceil_divide(tile_size, 64)

    @jax.checkpoint
    def solve_group(results: T, operands: Any, group: Array, counts: Array) -> T:
        indices = _find_group(counts, group * group_size, group_size)
        sources = _repeat_first_as_padding(indices, tile_size)
        group_operands = jax.tree.map(lambda leaf: leaf[..., sources], operands)
        return _scatter_group(results, indices, solve(*group_operands))

    @jax.checkpoint
    def solve_marked(results: T, operands: Any) -> T:
        counts = jnp.cumsum(mask, dtype=np.int32)

        def step(group: Array, results: T) -> T:
            has_fits = any_in_batch(group * group_size < counts[-1])
            arguments = results, operands, group, counts
            return lax.cond(has_fits, solve_group, lambda results, *_: results, *arguments)

        return iterate(ceil_divide(tile_size, group_size), step, results)

    results, _ = unify_varying_axes((results, operands))
    return lax.cond(any_in_batch(mask), solve_marked, lambda results, _: results, results, operands)


def recompute_marked[T](
    results: T, mask: Array, compute: Callable[[Array], T], group_size: int
) -> T:
    """Replace the fits of `results` where `mask (batch,)` is true by `compute(indices)`.

    Unlike in `apply_fallback`, the arrays have the batch axis first, the call is not
    differentiable, and the last group of `indices (group_size,)` is padded with arbitrary fits,
    which are less likely than the marked ones to be slow.
    """
    tile_size = len(mask)

    def recompute(results: T) -> T:
        counts = jnp.cumsum(mask, dtype=np.int32)

        def step(group: Array, results: T) -> T:
            indices = _find_group(counts, group * group_size, group_size)
            sources = jnp.where(indices < tile_size, indices, lax.iota(np.int32, group_size))
            return jax.tree.map(
                lambda old, new: old.at[indices].set(new, mode="drop"), results, compute(sources)
            )

        return lax.fori_loop(
            np.int32(0), (counts[-1] + group_size - 1) // group_size, step, results
        )

    results, _ = unify_varying_axes((results, mask))
    return lax.cond(mask.any(), recompute, lambda results: results, results)


def iterate_active_set[T](
    is_active: Callable[[T], Array],
    step: Callable[..., T],
    state: T,
    group_size: int,
    *,
    rows: Any = (),
    fixed: Any = (),
) -> T:
    """Apply `step(state, *rows, *fixed)` to each fit while `is_active(state)` is true for it.

    A step gathers `group_size` active fits, so a slow fit does not cost steps of the whole tile.
    The leaves of `rows` have the batch axis second to last, and all others have it last.
    """
    tile_size = len(is_active(state))

    def step_group(state: T) -> T:
        indices = _find_group(jnp.cumsum(is_active(state), dtype=np.int32), 0, group_size)
        sources = _repeat_first_as_padding(indices, tile_size)
        group_rows = jax.tree.map(
            lambda leaf: materialize(leaf.at[..., sources, :].get(mode="clip")), rows
        )
        group_state, group_fixed = jax.tree.map(
            lambda leaf: materialize(leaf[..., sources]), (state, fixed)
        )
        return _scatter_group(state, indices, step(group_state, *group_rows, *group_fixed))

    def step_tile(state: T) -> T:
        return select_tree(is_active(state), step(state, *rows, *fixed), state)

    state, *_ = unify_varying_axes((state, rows, fixed))
    body = step_group if group_size < tile_size else step_tile
    return lax.while_loop(lambda state: is_active(state).any(), body, state)
