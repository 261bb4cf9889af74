"""Rows of lagged signals, against NumPy slices."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxtls._statistics.lags import Tap, Taps
from jaxtls._statistics.views import Span, View

TAPS = Taps(X=(Tap("y", 0, 1), Tap("u", 1, 0), Tap("u", 0, 3)), y=(Tap("y", 0, 0),))


@pytest.mark.parametrize("span", [Span(0, 9), Span(2, 4), Span(1, 3, stride=3)], ids=str)
def test_lagged_rows_match_slices(rng, span):
    @jax.jit
    def read(signals):
        rows = TAPS.make_rows({name: View.from_array(a) for name, a in signals.items()})
        assert (rows.tile_size, rows.row_count, rows.column_count) == (2, 9, 4)
        assert rows.weights is None
        return rows.read_block(span), rows.stop_gradient().read_columns(span)

    u, y = rng.random((2, 12, 2), np.float32), rng.random((2, 12), np.float32)
    lagged = np.stack([y[:, 2:-1], u[:, 3:, 1], u[:, :-3, 0], y[:, 3:]], axis=2)
    expected = lagged[:, span.first_row :: span.stride][:, : span.row_count]
    block, columns = read({"u": u, "y": y})
    assert_array_equal(block, expected)
    assert_array_equal(np.stack(columns, axis=2), expected)


@pytest.mark.parametrize(("max_delay", "column_count"), [(0, 4), (1, 7), (2, 10)])
def test_append_delayed_adds_each_distinct_tap_once(max_delay, column_count):
    taps, delayed_indices = TAPS.append_delayed(max_delay)
    assert taps.X == TAPS.X
    assert taps.columns[:4] == TAPS.columns
    assert len(taps.columns) == column_count
    assert taps.max_lag == 3 + max_delay
    assert len(delayed_indices) == max_delay + 1
    for delay, indices in enumerate(delayed_indices):
        expected = [Tap(name, column, lag + delay) for name, column, lag in TAPS.columns]
        assert [taps.columns[index] for index in indices] == expected
