"""Channels that share X, against a separate QR factorization of each channel."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._statistics.shared_design import factor_design, project_channels
from jaxtls._statistics.views import Rows, View
from tests.statistics.records import summarize_record

pytestmark = pytest.mark.usefixtures("x64")

# The fused residual kernel needs a multiple of 8.
CHANNEL_COUNT = 16


@jax.jit(static_argnames=["fit_intercept", "fused"])
def project(X, y, weights, fit_intercept, fused):
    """Factor `X` for the first 3 channels, and project every channel."""

    def make_rows(y):
        arrays = X[None], y, weights[None]
        return Rows(*(View.from_array(a)._replace(tile_size=len(y)) for a in arrays))

    design = factor_design(make_rows(y[:3]), fit_intercept)
    return design, project_channels(design, make_rows(y), fit_intercept, fused)


@pytest.fixture(params=[(True, True), (False, False)], ids=["centered_fused", "uncentered"])
def options(request):
    return dict(zip(["fit_intercept", "fused"], request.param, strict=True))


def make_inputs(rng, noise_std):
    """Return X, y and weights, each of which excludes one row from all channels."""
    X, weights = rng.normal(3, 1, (30, 2)), rng.uniform(0.5, 2, 30)
    y = rng.normal(size=(CHANNEL_COUNT, 2)) @ X.T + rng.normal(0, noise_std, (CHANNEL_COUNT, 30))
    X[0, 1], y[:, 4], weights[9] = np.nan, np.nan, 0
    return X, y, weights


def assert_channel_matches(results, X, y, weights, fit_intercept, channel):
    design, responses = jax.device_get(results)
    expected = summarize_record(np.column_stack([X, y[channel]]), weights, fit_intercept)
    assert not responses.needs_refit[channel]
    assert_allclose(design.factor, expected.factor[:2, :2], 0, 1e-12)
    assert_allclose([*design.mean, responses.mean[channel]], expected.mean, 0, 1e-12)
    assert_allclose(responses.projection[:, channel], expected.factor[:2, 2], 0, 1e-12)
    assert_allclose(responses.residual_norm[channel], expected.factor[2, 2], 1e-13, 1e-13)
    assert_allclose(
        responses.approximate_residual_norm[channel], expected.factor[2, 2], 1e-8, 1e-13
    )


# The residuals are computed explicitly for neither norm, for the accurate one, and for both.
@pytest.mark.parametrize("noise_std", [100, 0.05, 1e-7])
def test_channels_match_separate_factorizations(rng, options, noise_std):
    inputs = make_inputs(rng, noise_std)
    results = project(*inputs, **options)
    for channel in range(CHANNEL_COUNT):
        assert_channel_matches(results, *inputs, options["fit_intercept"], channel)


def test_only_channels_with_their_own_gaps_or_extreme_values_need_a_refit(rng, options):
    X, y, weights = make_inputs(rng, 1)
    y[1, 7], y[3, 4], y[4, 7], y[5], y[6] = np.nan, 1, np.inf, 1e200 * y[5], 1e-200 * y[6]
    y[7, [0, 9]] = np.nan  # in rows that no channel uses
    results = project(X, y, weights, **options)
    responses = jax.device_get(results[1])
    assert_array_equal(np.flatnonzero(responses.needs_refit), [1, 3, 4, 5, 6])
    for field in responses._replace(needs_refit=responses.mean):
        assert_array_equal(field[..., responses.needs_refit], 0)
    for channel in 0, 2, 7:
        assert_channel_matches(results, X, y, weights, options["fit_intercept"], channel)


def test_constant_column_and_channel_are_exactly_zero_after_centering(rng):
    X, y, weights = make_inputs(rng, 1)
    X[1:, 1], y[5] = 0.7, 0 * y[5] + 0.1
    design, responses = jax.device_get(project(X, y, weights, fit_intercept=True, fused=True))
    assert_array_equal(design.factor[:, 1], 0)
    assert_array_equal([*responses.projection[:, 5], responses.residual_norm[5]], 0)
    assert (design.mean[1], responses.mean[5]) == (0.7, 0.1)
