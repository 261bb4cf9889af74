"""Merged accumulators, against the statistics of the concatenated rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.config import CPU, GPU
from jaxtls._statistics.accumulator import (
    MAX_ROW_COUNT,
    Accumulator,
    apply_discount,
    enable_discounts,
    get_named_fields,
    get_wide_merge,
    make_empty_accumulator,
    make_row_accumulator,
    merge_accumulators,
    scale_discount,
    transform_perturbation,
    unpack_accumulator,
)
from tests.statistics.records import assert_summary_matches, summarize_record

pytestmark = pytest.mark.usefixtures("x64")

merge = jax.jit(merge_accumulators)


@pytest.fixture
def tile(rng):
    """Return 5 weighted records: plain, late start, early end, constant column and empty."""
    records, weights = rng.normal(100, 1, (5, 12, 3)), rng.uniform(0.5, 2, (5, 12))
    records[1, :6, 0], weights[2, 6:], records[3, :, 2], records[4] = np.nan, 0, 0.7, np.nan
    return records, weights


def make_accumulator(records, weights):
    """Return the accumulator of each record, computed with NumPy."""
    summaries = zip(*map(summarize_record, records, weights, strict=True), strict=True)
    row_count, weight, concentration, mean, factor = (np.stack(a, axis=-1) for a in summaries)
    return Accumulator(
        np.int32(row_count), row_count < 0, weight, concentration, mean, 0 * mean, factor
    )


def accumulate_rows(accumulator, records, weights, decay=None):
    """Merge the rows of `records (batch, n, m)` into `accumulator` one at a time."""

    def add_row(accumulator, row):
        if decay is not None:
            accumulator = apply_discount(accumulator, np.exp(decay))
        return merge_accumulators(accumulator, make_row_accumulator(*row)), None

    return jax.lax.scan(add_row, accumulator, (jnp.moveaxis(records, 0, 2), weights.T))[0]


@jax.jit(static_argnames="decay")
def accumulate_records(records, weights, decay=None):
    empty = make_empty_accumulator(3, len(records), records.dtype, differentiable=False)
    empty = empty if decay is None else enable_discounts(empty)
    return accumulate_rows(empty, records, weights, decay)


def assert_accumulator_matches(accumulator, records, weights):
    for fit, expected in enumerate(map(summarize_record, records, weights, strict=True)):
        summary = jax.tree.map(lambda a, fit=fit: np.asarray(a)[..., fit], accumulator)
        assert_summary_matches(summary, expected, 1e-12)
        assert_allclose(summary.concentration, expected.concentration, 1e-12)


def test_merging_single_rows_matches_qr(tile):
    assert_accumulator_matches(accumulate_records(*tile), *tile)


@pytest.mark.parametrize(
    "merge_function",
    [merge, *(config.compile_dense(merge_accumulators, 3) for config in (CPU, GPU))],
    ids=["unfused", "cpu", "gpu"],
)
@pytest.mark.parametrize("split_index", [0, 1, 6, 12])
def test_merging_two_parts_matches_qr(tile, merge_function, split_index):
    first, second = map(
        make_accumulator, *(np.split(a, [split_index], axis=1) for a in tile), strict=True
    )
    assert_accumulator_matches(merge_function(first, second), *tile)
    assert_accumulator_matches(merge_function(second, first), *tile)


def test_merge_that_exceeds_the_operand_limit_matches_qr(rng):
    # Two factors of 9 columns have 90 entries.
    tile = rng.normal(size=(2, 24, 9)), rng.uniform(0.5, 2, (2, 24))
    first, second = map(make_accumulator, *(np.split(a, 2, axis=1) for a in tile), strict=True)
    assert_accumulator_matches(jax.jit(get_wide_merge(CPU, 9, False))(first, second), *tile)


def test_bad_value_is_recorded_and_leaves_the_fields_finite(tile):
    records, weights = tile
    records[0, 3, 1], weights[2, 0], weights[3, -1] = np.inf, -1, np.inf
    records[1, 0, 1], weights[4] = np.inf, -1  # in unused rows
    accumulator = accumulate_records(records, weights)
    assert_array_equal(accumulator.has_bad_value, [True, False, True, True, False])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(accumulator))


def test_row_count_saturates(tile):
    accumulator = make_accumulator(*tile)._replace(row_count=np.full(5, MAX_ROW_COUNT, np.int32))
    assert_array_equal(merge(accumulator, accumulator).row_count, MAX_ROW_COUNT)


def test_discounts_are_equivalent_to_normalized_exponential_weights(tile):
    records, weights = (a[:4] for a in tile)
    is_used = ~np.isnan(records).any(axis=2) & (weights > 0)
    discounts = is_used * np.exp(-0.3 * np.arange(12)[::-1])
    scale = (discounts**2).sum(axis=1) / discounts.sum(axis=1)
    accumulator = accumulate_records(records, weights, decay=-0.3)
    assert_allclose(accumulator.discounts, [discounts.sum(axis=1) / scale, scale], 1e-12)
    assert_accumulator_matches(accumulator, records, weights * discounts / scale[:, None])


def test_discount_scale_does_not_underflow():
    tiny = np.finfo(np.float32).tiny
    assert_array_equal(
        scale_discount(np.float32([1, 1e-30]), np.float32(1e-20)), [np.float32(1e-20), tiny]
    )


def test_compensated_float32_merges_keep_rows_below_the_rounding_error(rng):
    # Without compensation, a weight of 1e-8 does not change a float32 total of about 1.
    records = rng.normal(size=(1, 2010, 3)).astype(np.float32)
    weights = np.where(np.arange(2010) < 10, 0.1, 1e-8).astype(np.float32)[None]

    @jax.jit
    def accumulate(records, weights):
        empty = make_empty_accumulator(3, 1, records.dtype, differentiable=False)
        compensated = empty._replace(weight_low=empty.weight, factor_low=empty.factor)
        return accumulate_rows(compensated, records, weights)

    summary = jax.tree.map(lambda a: np.asarray(a)[..., 0], accumulate(records, weights))
    assert_summary_matches(summary, summarize_record(records[0], weights[0]), 1e-6)


def test_tangents_of_merged_rows_match_finite_differences(rng, tile):
    def compute_statistics(records, weights):
        empty = make_empty_accumulator(3, 5, records.dtype, differentiable=True)
        accumulator = accumulate_rows(empty, records, weights)
        identity = np.tile(np.eye(3)[..., None], 5)
        scatter = transform_perturbation(accumulator, np.ones((3, 5)), identity)
        return accumulator.weight, accumulator.concentration, accumulator.mean, scatter

    def compute_expected(step):
        accumulator = make_accumulator(
            *(a + step * da for a, da in zip(tile, tangents, strict=True))
        )
        scatter = np.einsum("kib,kjb->ijb", accumulator.factor, accumulator.factor)
        return accumulator.weight, accumulator.concentration, accumulator.mean, scatter

    tangents = rng.normal(size=(5, 12, 3)), rng.normal(size=(5, 12)) * tile[1]
    derivatives = jax.jit(lambda a, da: jax.jvp(compute_statistics, a, da)[1])(tile, tangents)
    cases = zip(derivatives, compute_expected(1e-5), compute_expected(-1e-5), strict=True)
    for derivative, above, below in cases:
        assert_allclose(derivative, (above - below) / 2e-5, 0, 1e-6)


def test_named_fields_round_trip(tile):
    accumulator = make_accumulator(*tile)
    arrays = {
        name: array[(None,) * (2 - len(axes))]
        for name, (array, axes) in get_named_fields("state", accumulator).items()
    }
    jax.tree.map(assert_array_equal, unpack_accumulator(arrays, "state"), accumulator)
