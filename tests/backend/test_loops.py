"""Loops over tiles, and over the marked or active fits of a tile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.loops import (
    any_in_batch,
    apply_fallback,
    fold_tiles,
    iterate,
    iterate_active_set,
    iterate_while,
    make_output_zeros,
    recompute_marked,
    select_tree,
)

pytestmark = pytest.mark.usefixtures("x64")

TILE_SIZE = 7
# Every mask of a tile.
MASKS = (np.arange(2**TILE_SIZE)[:, None] >> np.arange(TILE_SIZE)) % 2 == 1


def test_make_output_zeros_has_the_result_types():
    zeros, mask = make_output_zeros(lambda a: (a.T, a[0] > 0), np.ones((2, 3), np.float32))
    assert_array_equal(zeros, np.zeros((3, 2), np.float32), strict=True)
    assert_array_equal(mask, np.zeros(3, bool), strict=True)


def test_select_tree_selects_in_each_leaf():
    mask, values = np.array([True, False]), np.array([1, 2])
    selected = jax.jit(select_tree)(mask, (values, -values), (10 * values, 0 * values))
    assert_array_equal(selected, [[1, 20], [-1, 0]])


@pytest.mark.parametrize(("count", "expected"), [(0, 9), (3, 9012)])
def test_iterate_passes_indices_in_order(count, expected):
    assert iterate(count, lambda index, digits: 10 * digits + index, np.int32(9)) == expected


def test_iterate_while_stops_when_no_entry_is_active_or_at_the_limit():
    run = jax.jit(lambda a: iterate_while(lambda a: a > 0, lambda _, a: a - 1, a, limit=5))
    assert_array_equal(run(np.array([0, -1])), [0, -1])
    assert_array_equal(run(np.array([1, 3])), [-2, 0])
    assert_array_equal(run(np.array([1, 9])), [-4, 4])


def test_constant_loop_state_can_become_varying_under_shard_map():
    def triple(a):
        return iterate(3, lambda _, partial_sum: partial_sum + a, jnp.zeros(a.shape), like=a)

    mesh = jax.sharding.Mesh(jax.devices()[:2], "fits")
    sharded = jax.shard_map(triple, mesh=mesh, in_specs=jax.P("fits"), out_specs=jax.P("fits"))
    assert_array_equal(jax.jit(sharded)(np.arange(4.0)), 3 * np.arange(4.0))


@pytest.mark.parametrize("tile_size", [1, 3, 4, 7, 8])
def test_fold_tiles_visits_each_index_once_outside_the_overlap(tile_size):
    def sum_tiles(values):
        def add_tile(start, overlap, partial_sum):
            tile = lax.dynamic_slice_in_dim(values, start, tile_size)
            return partial_sum + jnp.where(lax.iota(np.int32, tile_size) < overlap, 0, tile).sum()

        return fold_tiles(len(values), tile_size, add_tile, np.int64(0), like=values)

    assert jax.jit(sum_tiles)(10 ** np.arange(8)) == 11_111_111


def test_any_in_batch_reduces_over_the_mapped_axis():
    reduce = jax.jit(jax.vmap(any_in_batch, out_axes=None))
    assert reduce(MASKS[:2])
    assert not reduce(MASKS[[0, 0]])


def replace_by_square_root(values, mask, group_size):
    def solve(group):
        assert group.shape == (2, group_size or 1)
        # A result is NaN if the group includes an unmarked fit, whose values are negative.
        return jnp.sqrt(group) + 0 * jnp.sqrt(group.min())

    return apply_fallback(-values, mask, solve, values, group_size=group_size)


@pytest.mark.parametrize("group_size", [None, 3, TILE_SIZE])
def test_apply_fallback_solves_only_marked_fits(rng, group_size):
    run = jax.jit(functools.partial(replace_by_square_root, group_size=group_size))
    values = rng.uniform(1, 2, (2, TILE_SIZE))
    for mask in MASKS:
        actual = run(np.where(mask, values, -values), mask)
        assert_allclose(actual, np.where(mask, np.sqrt(values), values), 1e-15)


def test_apply_fallback_supports_grad_under_vmap(rng):
    masks = MASKS[[0, 1, 0b1011010, -1]]
    values = rng.uniform(1, 2, (len(masks), 2, TILE_SIZE))
    compute_gradient = jax.grad(lambda a, mask: replace_by_square_root(a, mask, 3).sum())
    expected = np.where(masks[:, None], 0.5 / np.sqrt(values), -1)
    assert_allclose(jax.jit(jax.vmap(compute_gradient))(values, masks), expected, 1e-14)


@pytest.mark.parametrize("group_size", [1, 3, TILE_SIZE])
def test_recompute_marked_replaces_only_marked_fits(rng, group_size):
    @jax.jit
    def recompute(old, new, mask):
        results = old, jnp.full(TILE_SIZE, -1, np.int32)
        return recompute_marked(results, mask, lambda indices: (new[indices], indices), group_size)

    old, new = rng.normal(size=(2, TILE_SIZE, 2))
    for mask in MASKS:
        values, indices = recompute(old, new, mask)
        assert_array_equal(values, np.where(mask[:, None], new, old))
        assert_array_equal(indices, np.where(mask, np.arange(TILE_SIZE), -1))


@pytest.mark.parametrize("group_size", [1, 3, TILE_SIZE])
def test_iterate_active_set_steps_each_fit_until_it_is_inactive(rng, group_size):
    def step(state, rows, scale):
        return state[0] - 1, state[1] + rows.sum(axis=-1) * scale[None]

    @jax.jit
    def run(step_counts, rows, scale):
        state = step_counts, jnp.zeros((2, TILE_SIZE))
        return iterate_active_set(
            lambda state: state[0] > 0, step, state, group_size, rows=(rows,), fixed=(scale,)
        )

    rows, scale = rng.normal(size=(2, TILE_SIZE, 4)), rng.normal(size=TILE_SIZE)
    for step_counts in np.array([0, 3, 1, 0, 9, 2, 1]), np.zeros(TILE_SIZE, int):
        remaining, sums = run(step_counts, rows, scale)
        assert_array_equal(remaining, 0)
        assert_allclose(sums, step_counts * scale * rows.sum(axis=-1), 1e-13)
