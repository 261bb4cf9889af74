"""`Status.NOISE_MISMATCH` on simulated systems whose noise is known."""

import functools

import numpy as np
import scipy.signal

import jaxtls
from jaxtls import SignalNoise, Status
from tests.support.systems import simulate_measurements

RECORD_COUNT, ROW_COUNT = 200, 2000


def test_equation_noise_fitted_with_standardize_is_flagged(rng):
    u, disturbance = rng.normal(size=(2, RECORD_COUNT, ROW_COUNT, 1))
    forcing = np.roll(u, 1, axis=1) + rng.uniform(0.1, 1, (RECORD_COUNT, 1, 1)) * disturbance
    poles = rng.uniform(0.2, 0.99, RECORD_COUNT)
    records = zip(poles, forcing, strict=True)
    y = np.stack([scipy.signal.lfilter([1], [1, -pole], x, axis=0) for pole, x in records])
    model = jaxtls.arx(u, y, na=1, nb=1, noise="standardize")
    assert np.mean(model.status == Status.NOISE_MISMATCH) > 0.8
    assert np.isfinite(model.a_stderr).all()


def test_correlation_of_noise_is_tested_across_delay(rng):
    # With this delay, no row contains an input and an output of the same time step.
    a, b = np.zeros((0, 1, 1)), np.ones((1, 1, 1))
    u, y = simulate_measurements(rng, (RECORD_COUNT,), 500, 0, 0, a=a, b=b, nk=2)
    common_noise = 0.2 * rng.normal(size=u.shape)
    fit_delay = functools.partial(jaxtls.arx, u + common_noise, y + common_noise, na=0, nb=1, nk=2)
    assert fit_delay(noise=SignalNoise(1, 1, corr=1)).ok.mean() > 0.99
    assert (fit_delay(noise=SignalNoise(1, 1, corr=-0.5)).status == Status.NOISE_MISMATCH).all()


def test_mismatch_in_one_output_is_flagged_with_truncation(rng):
    a, b = np.diag([0.8, -0.6])[None], np.array([[[1, 1], [0.5, 0.5]]])
    # The second input measures the same signal as the first, so the rank is 3 of 4.
    u, y = simulate_measurements(
        rng, (20,), ROW_COUNT, 0, 0, np.repeat([[[0, 0]], [[0, 0.3]]], 10, 0), a, b[..., :1]
    )
    u, y = u + 0.1 * rng.normal(size=y.shape), y + 0.1 * rng.normal(size=y.shape)
    model = jaxtls.arx(u, y, na=1, nb=1, noise="equal", rank=3)
    assert model.status.tolist() == [Status.OK] * 10 + [Status.NOISE_MISMATCH] * 10
