"""The methods of a fitted ARX model, against SciPy and explicit loops."""

import dataclasses
import functools

import numpy as np
import pytest
import scipy.linalg
import scipy.signal

import jaxtls
from jaxtls import SignalNoise
from tests.support.systems import simulate_measurements, simulate_outputs

A = np.array([[[0.5, 0.2], [-0.3, 0.4]], [[0.1, 0], [0.1, -0.2]]])
B = np.array([[[1, 0.5], [-0.4, 0.8]], [[0.3, 0], [0.6, -0.7]], [[0.2, 0.4], [0, 0.5]]])
NOISE = SignalNoise(*map(np.array, ([0.3, 0.2], [0.2, 0.3], [0.1, 0.2], [[0.6, 0], [0, -0.5]])))


@functools.cache
def build_known_model():
    """Return the model `A`, `B`, `NOISE`, with two inputs without delay and two outputs."""
    u, y = simulate_measurements(np.random.default_rng(1), (), 50, a=A, b=B, nk=0)
    fitted = jaxtls.arx(u, y, na=2, nb=3, nk=0, noise="equation")
    return dataclasses.replace(fitted, a=A, b=B, intercept=np.ones(2), noise=NOISE)


def simulate_signals(rng, n):
    """Return `n` rows of inputs and outputs of the known model, with correlated noise."""
    u, u_noise = rng.normal(size=(2, n, 2))
    y = simulate_outputs(A, B, u, 0, 1.0, NOISE.equation * rng.normal(size=(n, 2)))
    corr = np.diag(NOISE.corr)
    y_noise = corr * u_noise + np.sqrt(1 - corr**2) * rng.normal(size=(n, 2))
    return u + NOISE.u * u_noise, y + NOISE.y * y_noise


def test_simulate_starts_from_past_outputs_or_steady_state(rng):
    model, u = build_known_model(), rng.normal(size=(3, 40, 2))
    padded_u = np.concatenate([np.repeat(u[:, :1], 200, axis=1), u], axis=1)
    np.testing.assert_allclose(model.simulate(u), simulate_outputs(A, B, padded_u, 0, 1.0)[:, 200:])
    y = simulate_outputs(A, B, padded_u[:, 197:], 0, 1.0)
    np.testing.assert_allclose(model.simulate(u, y[:, :3]), y[:, 3:])


def test_unstable_or_nan_model_simulates_to_nonfinite_values(rng):
    u = rng.normal(size=(3, 40, 2))
    unstable_model = dataclasses.replace(build_known_model(), a=1e20 * A)
    assert not unstable_model.stable
    assert not np.isfinite(unstable_model.simulate(u)[:, -1]).any()
    nan_model = dataclasses.replace(unstable_model, a=np.nan * A, intercept=np.full(2, np.nan))
    assert not nan_model.stable
    assert np.isnan(nan_model.simulate(u)).all()


def test_state_space_matches_simulation_poles_and_frequency_response(rng):
    model, u = build_known_model(), rng.normal(size=(30, 2))
    system = model.state_space()
    _, y, _ = scipy.signal.dlsim((system.A, system.B, system.C, system.D, 1), u)
    np.testing.assert_allclose(y, simulate_outputs(A, B, u, 0), atol=1e-12)

    assert model.stable
    expected = sorted(np.linalg.eigvals(system.A), key=abs)[-4:]
    np.testing.assert_allclose(np.poly(model.poles), np.poly(expected), atol=1e-12)
    resolvent = np.linalg.inv(np.exp(0.7j) * np.eye(len(system.A)) - system.A)
    expected = system.C @ resolvent @ system.B + system.D
    np.testing.assert_allclose(model.frequency_response([0.7]), [expected])


def test_state_space_noise_covariances_whiten_kalman_innovations(rng):
    (u, y), system = simulate_signals(rng, 20_000), build_known_model().state_space(observed=[1])
    P = scipy.linalg.solve_discrete_are(system.A.T, system.C.T, system.Q, system.R, s=system.S)
    variance = system.C @ P @ system.C.T + system.R
    gain = (system.A @ P @ system.C.T + system.S) / variance
    state, innovations = np.zeros(len(P)), np.empty(len(y))
    for t in range(len(y)):
        error = y[t, 1:] - system.C @ state - system.D @ u[t] - system.output_offset
        state = system.A @ state + system.B @ u[t] + system.state_offset + gain @ error
        innovations[t] = error[0] / variance.item() ** 0.5
    autocovariances = [
        np.mean(innovations[50:] * np.roll(innovations, lag)[50:]) for lag in range(5)
    ]
    np.testing.assert_allclose(autocovariances, [1, 0, 0, 0, 0], atol=0.03)


def test_check_detects_wrong_noise_model(rng):
    (u, y), model = simulate_signals(rng, 20_000), build_known_model()
    y[100, 0], u[0, 1] = np.nan, np.nan
    correct_check = model.check(u, y)
    np.testing.assert_allclose(correct_check.variance_ratio, 1, atol=0.04)
    assert (correct_check.whiteness > 0.01).all()
    # Fill the NaN input. The first rows affect only the initial transient.
    u[0, 1] = u[1, 1]
    for actual, estimate in (
        (correct_check.multiplier, model.predict(u, y)),
        (correct_check.simulation_multiplier, simulated := model.simulate(u)),
    ):
        slope = np.polyfit(estimate[200:, 1], y[200:, 1], 1)[0]
        assert actual[1] == pytest.approx(slope, abs=2e-3)
    rmse = np.sqrt(np.mean((y - simulated)[200:] ** 2, axis=0))
    np.testing.assert_allclose(correct_check.fit, 1 - rmse / y[200:].std(axis=0), atol=2e-3)

    wrong_check = dataclasses.replace(model, noise=dataclasses.replace(NOISE, u=np.zeros(2))).check(
        u, y
    )
    assert (wrong_check.variance_ratio > 1.1).all()
    assert (wrong_check.whiteness < 1e-4).all()


def test_signals_that_mismatch_model_raise_value_error():
    with pytest.raises(ValueError, match=r"u must be \(..., n, 2\)"):
        build_known_model().simulate(np.ones(9))
    with pytest.raises(ValueError, match="last 2 outputs"):
        build_known_model().simulate(np.ones((9, 2)), np.ones((1, 2)))
    with pytest.raises(ValueError, match="observed must be indices from 0 to 1"):
        build_known_model().state_space([2])
