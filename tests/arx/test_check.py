"""The steady-state filter and the simulation of `ARX.check`, against SciPy and explicit loops."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from matplotlib.figure import Figure
from statsmodels.stats.diagnostic import acorr_ljungbox

import jaxtls
from jaxtls import SignalNoise
from tests.support.systems import simulate_measurements

ROW_COUNT = 200


@functools.cache
def fit_record():
    """Return a second-order model, and the record `u (n, 1)`, `y (n, 1)` that it was fitted to."""
    u, y = simulate_measurements(np.random.default_rng(0), (), ROW_COUNT)
    return jaxtls.arx(u, y, na=2, nb=2, noise="equation"), u, y


def build_model(pole=0.9, zero=0.5, u_std=0.0, y_std=1.0, equation_std=0.0):
    """Return the model with the poles `pole` and 0.5, and the zero `zero`."""
    xp = jax.numpy if isinstance(pole, jax.Array) else np
    a, b = xp.array([pole + 0.5, -pole / 2]), xp.array([1, -zero])
    stds = (xp.array([std]) for std in (u_std, y_std, equation_std))
    noise = SignalNoise(*stds, corr=np.zeros((1, 1)))
    return dataclasses.replace(fit_record()[0], a=a[:, None, None], b=b[:, None, None], noise=noise)


def filter_with_scipy(model, u, y):
    """Return the innovations of SciPy's steady-state filter, divided by their expected std."""
    s = model.state_space()
    P = scipy.linalg.solve_discrete_are(s.A.T, s.C.T, s.Q, s.R, s=s.S)
    variance = (s.C @ P @ s.C.T + s.R).item()
    gain = (s.A @ P @ s.C.T + s.S)[:, 0] / variance
    prediction = np.append(model.a, model.b) @ [*y[1], *y[0], *u[1], *u[0]] + model.intercept[0]
    state, innovations = np.array([prediction, *y[1], *u[1]]), []
    for t in range(2, len(y)):
        innovations.append(y[t, 0] - state[0])
        state = s.A @ state + s.B @ u[t] + s.state_offset + gain * innovations[-1]
    return np.array(innovations) / variance**0.5


@pytest.mark.parametrize(
    "parameters",
    [
        *({"pole": pole, "u_std": 1e-4} for pole in (0.9, 0.999, 0.99999, 1.0, 1.001, -0.999)),
        {"pole": 1.05},
        {"zero": 0.999, "u_std": 1.0, "y_std": 0.0},
        {"zero": 2.0, "u_std": 1.0, "y_std": 0.0},
        {"y_std": 0.0, "equation_std": 1.0},
    ],
    ids=str,
)
def test_diagnostics_match_filter_from_scipy_riccati_solution(parameters, rng):
    model, u = build_model(**parameters), fit_record()[1]
    y = model.simulate(u) - model.simulate(u)[0] * (parameters.get("pole") == 1.05)
    y += rng.normal(size=y.shape)
    check, innovations = model.check(u, y), filter_with_scipy(model, u, y)
    np.testing.assert_allclose(check.variance_ratio, np.mean(innovations**2), 1e-7)
    np.testing.assert_allclose(
        check.whiteness, acorr_ljungbox(innovations, [20])["lb_pvalue"], 1e-5
    )


def test_filter_of_undisturbed_integrator_converges_to_simulation():
    model, (_, u, y) = build_model(pole=1.0), fit_record()
    check = model.check(u, y)
    # The gain tends to 0, so the innovations are the errors of the simulation.
    np.testing.assert_allclose(check.variance_ratio, (1 - check.fit) ** 2 * y[2:].var(), 1e-6)


def test_variance_ratio_derivatives_match_finite_differences(x64):
    _, u, y = fit_record()

    def compute_ratio(pole):
        return build_model(pole, u_std=0.1).check(u, y).variance_ratio[0]

    def compute_expected(pole):
        return np.mean(filter_with_scipy(build_model(pole, u_std=0.1), u, y) ** 2)

    pole, step = 0.999, 1e-4
    lower, center, upper = (compute_expected(pole + k * step) for k in (-1, 0, 1))
    first, second = jax.jit(lambda pole: jax.jvp(jax.grad(compute_ratio), (pole,), (1.0,)))(pole)
    assert first == pytest.approx((upper - lower) / (2 * step), rel=1e-5)
    assert second == pytest.approx((upper - 2 * center + lower) / step**2, rel=1e-4)


def test_whiteness_with_gaps_counts_only_observed_pairs(rng):
    # Without dynamics or a gain, the innovations are the outputs themselves.
    model = dataclasses.replace(build_model(), a=np.zeros((2, 1, 1)), b=np.zeros((2, 1, 1)))
    u, y = fit_record()[1], 5 + rng.normal(size=(ROW_COUNT, 1))
    y[3::2] = np.nan
    expected = acorr_ljungbox(y[2::2, 0], [10])["lb_pvalue"]
    np.testing.assert_allclose(model.check(u, y).whiteness, expected)


def test_simulation_plot_shows_simulation_that_check_scores():
    model, u, y = fit_record()
    ax = jaxtls.plot.simulation(model, u, y, ax=Figure().subplots())
    measured, simulated = (line.get_ydata() for line in ax.lines)
    denominator = [1, *-model.a.ravel()]
    forcing = np.convolve(u[:, 0], model.b.ravel())[1 : ROW_COUNT - 1] + model.intercept
    state = scipy.signal.lfiltic([1], denominator, y[1::-1, 0])
    expected, _ = scipy.signal.lfilter([1], denominator, forcing, zi=state)
    np.testing.assert_allclose(simulated, [np.nan, np.nan, *expected])
    rmse = np.sqrt(np.nanmean((measured - simulated) ** 2))
    np.testing.assert_allclose(model.check(u, y).fit, 1 - rmse / measured[2:].std())
