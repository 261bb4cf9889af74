"""The rule for which rows a fit uses."""

import itertools

import jax
import numpy as np
from numpy.testing import assert_array_equal

from jaxtls._statistics.masks import find_complete_entries, find_complete_rows, mask_weights

# Every row of three special values. Their sums may overflow, or cancel to NaN.
ROWS = np.float32(list(itertools.product([0, 3e38, np.inf, -np.inf, np.nan], repeat=3)))
IS_COMPLETE = ~np.isnan(ROWS).any(axis=1)


def test_only_nan_makes_an_entry_incomplete():
    assert_array_equal(jax.jit(find_complete_entries)(ROWS.T), IS_COMPLETE)
    assert_array_equal(jax.jit(find_complete_entries)(list(ROWS.T)), IS_COMPLETE)


def test_only_nan_makes_a_row_incomplete():
    assert_array_equal(
        jax.jit(find_complete_rows)(ROWS[None, :, :2], ROWS[None, :, 2:]), [IS_COMPLETE]
    )


def test_zero_and_nan_weights_are_unused_and_invalid_weights_are_kept():
    weights = np.float32([2, 0, np.nan, -1, np.inf, 2])
    is_used, masked = jax.jit(mask_weights, static_argnums=2)(np.arange(6) < 5, weights, np.float32)
    assert_array_equal(is_used, [True, False, False, True, True, False])
    assert_array_equal(masked, [2, 0, 0, -1, np.inf, 0])


def test_default_weight_of_a_complete_row_is_one():
    is_used, weights = mask_weights(IS_COMPLETE, None, np.float32)
    assert_array_equal(is_used, IS_COMPLETE)
    assert_array_equal(weights, np.float32(IS_COMPLETE), strict=True)
