"""The sequential loop over rows that runs as one kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtls._backend.fold import fold_rows


def update_mean(state, row):
    """Welford's update, which has no associative form without a second kind of operand."""
    count, mean, squares = state
    deviation = row - mean
    mean = mean + deviation / (count[None] + 1)
    return count + 1, mean, squares + deviation * (row - mean)


@pytest.mark.parametrize("row_count", [1, 2, 33, 64])
def test_fold_matches_numpy(rng, dtype, row_count):
    columns = rng.normal(size=(3, 70, row_count)).astype(dtype)
    zeros = jnp.zeros(1, dtype), jnp.zeros((3, 1), dtype), jnp.zeros((3, 1), dtype)
    fold = jax.jit(lambda columns: fold_rows(update_mean, zeros, list(columns)))
    (count, mean, squares), is_out_of_order = fold(columns)
    tolerance = 100 * np.finfo(dtype).eps
    assert not is_out_of_order.any()
    np.testing.assert_array_equal(count, np.full(70, row_count))
    np.testing.assert_allclose(mean, columns.mean(axis=2), atol=tolerance)
    np.testing.assert_allclose(squares, row_count * columns.var(axis=2), tolerance, tolerance)


def test_fold_keeps_state_of_other_dtypes_and_constant_entries(rng):
    column = np.float32(rng.normal(size=(5, 9)))

    def count_positive(state, row):
        return state[0] + jnp.int32(row[0] > 0), state[1] + row, jnp.zeros_like(state[2])

    zeros = jnp.zeros(1, np.int32), jnp.zeros((1, 1)), jnp.zeros((2, 1))
    (count, total, constant), _ = fold_rows(count_positive, zeros, [jnp.asarray(column)])
    np.testing.assert_array_equal(count, (column > 0).sum(axis=1))
    np.testing.assert_allclose(total[0], column.sum(axis=1), atol=1e-5)
    np.testing.assert_array_equal(constant, np.zeros((2, 5)))
