"""Reads of tiles and spans, against NumPy indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxtls._statistics.views import Span, View
from tests.statistics.records import make_rows

ARRAY = np.arange(5 * 7 * 3, dtype=np.float32).reshape(5, 7, 3)
WEIGHTS = -ARRAY[..., 0]


def make_view(array, fit_indices):
    """Return a view of two fits of `array`."""
    return View(array, jnp.asarray(fit_indices, np.int32), 2, np.dtype(np.float32))


@pytest.mark.parametrize(
    ("array", "fit_indices", "tile"),
    [
        (ARRAY, 2, ARRAY[2:4]),
        (ARRAY, [4, 1], ARRAY[[4, 1]]),
        (ARRAY[:1], 2, ARRAY[[0, 0]]),
        (ARRAY[..., 0], 2, ARRAY[2:4, :, :1]),
        (ARRAY.astype(np.int16), 2, ARRAY[2:4]),
    ],
    ids=["consecutive", "indexed", "shared", "one_column", "integer"],
)
def test_view_matches_numpy_indexing(array, fit_indices, tile):
    @jax.jit
    def read(array, first_row):
        view = make_view(array, fit_indices)
        assert (view.tile_size, view.row_count, view.column_count) == tile.shape
        return [
            view.read(),
            view.read(Span(first_row, 4)),
            view.read(Span(1, 2, stride=3), view.column_count - 1),
            view.read_batch_last(),
            view.gather(jnp.array([1, 1, 0])).read(),
        ]

    expected = tile, tile[:, 3:], tile[:, 1:5:3, -1], tile.transpose(1, 2, 0), tile[[1, 1, 0]]
    for actual, values in zip(read(array, 3), expected, strict=True):
        assert_array_equal(actual, values, strict=True)


def test_complex_column_is_read_as_two_real_columns():
    @jax.jit
    def read(array):
        view = View.from_array(array)
        columns = [view.read(column=j) for j in range(view.column_count)]
        return view.read_values(), view.read(), jnp.stack(columns, axis=2)

    array = ARRAY - 2j * ARRAY
    values, pairs, columns = read(array)
    assert_array_equal(values, array)
    assert_array_equal(pairs, array.view(np.float32))
    assert_array_equal(columns, pairs)


def test_perturbation_carries_the_tangents_of_the_tile():
    def sum_entries(perturbation):
        return make_view(ARRAY, 2)._replace(perturbation=perturbation).read(Span(1, 3), 2).sum()

    expected = np.zeros_like(ARRAY[:2])
    gradient = jax.jit(jax.grad(sum_entries))(expected.copy())
    expected[:, 1:4, 2] = 1
    assert_array_equal(gradient, expected)


def test_stop_gradient_removes_the_tangents_of_rows_and_weights():
    def sum_entries(records, weights):
        rows = make_rows(records, weights).stop_gradient()
        return rows.read_block(Span(0, 7)).sum() + rows.read_weights(Span(0, 7)).sum()

    for gradient in jax.jit(jax.grad(sum_entries, (0, 1)))(ARRAY, WEIGHTS):
        assert_array_equal(gradient, 0)


def test_overlap_is_marked_by_nan_in_y():
    @jax.jit
    def read(records, weights, overlap):
        rows, span = make_rows(records, weights), Span(1, 4, overlap=overlap)
        return rows.read_block(span), jnp.stack(rows.read_columns(span), 2), rows.read_weights(span)

    block, columns, weights = read(ARRAY, WEIGHTS, 2)
    expected = ARRAY[:, 1:5].copy()
    expected[:, :2, -1] = np.nan
    assert_array_equal(block, expected)
    assert_array_equal(columns, expected)
    assert_array_equal(weights, WEIGHTS[:, 1:5])


@pytest.mark.parametrize("by_column", [False, True])
def test_copy_of_a_strided_span_has_its_rows_and_weights(by_column):
    @jax.jit
    def read(records, weights):
        rows = make_rows(records, weights).with_distinct_indices(3).copy_span(Span(1, 3, stride=2))
        assert (rows.tile_size, rows.row_count, rows.column_count) == (5, 3, 3)
        return rows.read_row(2, by_column)

    row, weight = read(ARRAY, WEIGHTS)
    assert_array_equal(row, ARRAY[:, 5].T)
    assert_array_equal(weight, WEIGHTS[:, 5])


@pytest.mark.parametrize("span_length", [1, 3, 7, 9])
def test_reduce_spans_counts_each_row_once(span_length):
    @jax.jit
    def sum_y(records):
        rows = make_rows(records)
        return rows.reduce_spans(
            span_length, lambda span: jnp.nansum(rows.read_columns(span)[-1], axis=1), jnp.add
        )

    assert_array_equal(sum_y(ARRAY), ARRAY[..., -1].sum(axis=1))
