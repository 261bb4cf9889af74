"""Approximate order statistics, against sorted values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._linalg.quantile import select_order_statistic

ROW_COUNT = 200
RANKS = np.array([1, 10, 100, 150], np.float32)


def select(values):
    """Return the estimate and the bound for each of `RANKS`, in float32."""
    values = np.broadcast_to(np.float32(values), (len(RANKS), ROW_COUNT))
    return map(np.asarray, select_order_statistic(values, RANKS))


@pytest.mark.parametrize(
    "transform",
    [
        lambda a: a,
        lambda a: np.exp(15 * a),
        lambda a: np.where(a > 1, 1e37, a),
        lambda a: np.where(a > 1, np.inf, a),
        lambda a: np.where(a > 1, np.nan, a),
    ],
    ids=["normal", "lognormal", "fill_value", "infinity", "nan"],
)
def test_estimate_and_bound_are_near_the_requested_rank(rng, transform):
    values = transform(rng.normal(size=ROW_COUNT)).astype(np.float32)
    estimates, bounds = select(values)
    bound_ranks = (values <= bounds[:, None]).sum(axis=1)
    assert (bound_ranks >= RANKS).all()
    assert (bound_ranks <= 1.1 * RANKS).all()
    estimate_ranks = (values <= estimates[:, None]).sum(axis=1)
    assert_allclose(estimate_ranks, RANKS, 0.1, 1)


@pytest.mark.parametrize("distinct_values", [[0.0], [0.1], [0.1, 0.7, 5.0]], ids=str)
def test_tied_values_give_the_order_statistic(rng, distinct_values):
    values = rng.choice(distinct_values, ROW_COUNT).astype(np.float32)
    estimates, bounds = select(values)
    expected = np.sort(values)[RANKS.astype(int) - 1]
    assert_allclose(estimates, expected, 1e-5)
    assert (bounds >= expected).all()


@pytest.mark.parametrize("finite_count", [0, 10, 11])
def test_bound_is_infinite_unless_more_than_rank_values_are_finite(rng, finite_count):
    values = rng.normal(size=ROW_COUNT)
    values[finite_count:] = np.nan
    _, bounds = select(values)
    assert_array_equal(np.isposinf(bounds), finite_count <= RANKS)
