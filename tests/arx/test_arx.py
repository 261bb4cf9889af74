"""ARX estimation against statsmodels, published results, the reference and simulated systems."""

import functools

import jax
import numpy as np
import pytest
import scipy.signal
from statsmodels.tsa.api import ARDL, AutoReg

import jaxtls
from jaxtls import SignalNoise, Status
from tests import reference
from tests.support.assertions import index_batch
from tests.support.datasets import load_expected, load_table
from tests.support.finite_differences import (
    assert_close,
    cast_arrays,
    differentiate_numerically,
    sample_direction,
)
from tests.support.systems import A, B, simulate_measurements

fit_second_order = functools.partial(jaxtls.arx, na=2, nb=2)
NOISE = SignalNoise(u=0.3, y=0.3, equation=0.2)


def stack_coefficients(model, suffix=""):
    """Return `a` and `b` of a SISO model, concatenated, or their errors if `suffix="_stderr"`."""
    arrays = [getattr(model, name + suffix)[..., 0, 0] for name in "ab"]
    return (
        jax.numpy.concatenate(arrays, -1) if isinstance(model.a, jax.Array) else np.hstack(arrays)
    )


def test_lagged_aligns_rows_and_pads_with_nan():
    signals = np.arange(8).reshape(4, 2)
    expected = [[0, 1, np.nan, np.nan], [2, 3, np.nan, np.nan], [4, 5, 0, 1], [6, 7, 2, 3]]
    np.testing.assert_array_equal(jaxtls.lagged(signals, [0, 2]), expected)
    assert np.isnan(jaxtls.lagged(jax.numpy.ones((5, 4, 2)), [9])).all()


def test_least_squares_with_per_input_orders_matches_statsmodels(rng):
    u, y = simulate_measurements(rng, (), 300, b=np.tile(B, (1, 1, 2)))
    model = jaxtls.arx(u, y, na=2, nb=[3, 1], nk=[0, 2], noise="equation")
    statsmodels_fit = ARDL(y[:, 0], 2, u, {0: [0, 1, 2], 1: [2]}).fit(use_t=True)
    for actual, expected in (
        ((model.a, model.b), statsmodels_fit.params),
        ((model.a_stderr, model.b_stderr), statsmodels_fit.bse),
    ):
        np.testing.assert_allclose(
            [*actual[0].flat, *actual[1][:, 0, 0], actual[1][0, 0, 1]], expected[1:]
        )
        assert not actual[1][1:, 0, 1].any()
    np.testing.assert_allclose(model.intercept, statsmodels_fit.params[:1])
    np.testing.assert_allclose(model.predict(u, y)[2:, 0], statsmodels_fit.fittedvalues)


def test_sunspots_ar_model_matches_published_results():
    y, published = load_table("sunspots_ar")["sunspots"], load_expected("sunspots_ar")["published"]
    model = jaxtls.arx(None, y, na=9, noise="equation")
    statsmodels_fit = AutoReg(y, 9).fit(use_t=True)
    np.testing.assert_allclose([*model.intercept, *model.a.flat], published["coef"], 1e-9)
    np.testing.assert_allclose(model.a_stderr.ravel(), published["se"][1:], 1e-5)
    np.testing.assert_allclose(model.a_stderr.ravel(), statsmodels_fit.bse[1:])
    np.testing.assert_allclose(model.noise.equation, published["sigma"])
    np.testing.assert_allclose(model.simulate(None, y, steps=5)[:, 0], statsmodels_fit.forecast(5))


def test_gas_furnace_and_daisy_models_match_expected_results():
    cases = {
        ("gas_furnace", "data.csv"): load_expected("gas_furnace")["computed_here"]["arx_2_3_3"]
    }
    cases = list(cases.items()) + [
        (("daisy", name.removesuffix("_first_300") + ".csv"), case)
        for name, case in load_expected("daisy")["computed_here"].items()
        if "se" in case
    ]
    assert len(cases) > 4
    for location, case in cases:
        dataframe = load_table(*location)[["u", "y"]][: case["samples"]]
        # Pad with NaN rows, so that all series have the same length.
        u, y = (dataframe - dataframe.mean()).reindex(range(4000)).to_numpy().T
        orders = {name: case[name] for name in ("na", "nb", "nk")}
        model = jaxtls.arx(u, y, noise="equation", intercept=False, **orders)
        np.testing.assert_allclose(
            stack_coefficients(model), [*np.negative(case["a"]), *case["b"]], 1e-8
        )
        np.testing.assert_allclose(stack_coefficients(model, "_stderr"), case["se"], 1e-8)


def test_wrong_noise_model_on_gas_furnace_has_status_weak():
    dataframe = load_table("gas_furnace")
    model = jaxtls.arx(dataframe["u"], dataframe["y"], na=2, nb=3, nk=3, noise="equal")
    assert abs(model.b).max() > 20
    assert model.status == Status.WEAK


def test_mimo_model_with_correlated_noise_and_gaps_matches_reference(rng):
    a, b = np.array([[[0.5, 0.2], [-0.3, 0.4]]]), rng.normal(size=(1, 2, 2))
    u, y = simulate_measurements(rng, (), 400, a=a, b=b, nk=0)
    y[::50, 1], u[7] = np.nan, np.nan
    noise = SignalNoise([0.3, 0.2], [0.4, 0.3], [0, 0.1], corr=[[0.5, 0], [0, -0.2]])
    model = jaxtls.arx(u, y, na=1, nb=1, nk=0, noise=noise)
    covariance = np.diag(np.array([0.4, 0.3, 0.3, 0.2, 0.4, 0.1**0.5]) ** 2)
    covariance[[2, 4, 3, 5], [4, 2, 5, 3]] = 0.06, 0.06, -0.012, -0.012
    expected = reference.tls(np.hstack([y[:-1], u[1:]]), y[1:], covariance)
    np.testing.assert_allclose(np.hstack([model.a[0], model.b[0]]), expected.coef.T)
    np.testing.assert_allclose(model.noise.u, expected.sigma * np.array(noise.u))
    assert model.count == expected.count

    model = jaxtls.arx(u, y, na=1, nb=1, nk=0, noise="equation", rank=3)
    X = np.where(np.isnan(y[1:, :1]), np.nan, np.hstack([y[:-1], u[1:]]))
    expected = np.stack([reference.pcr(X, output, rank=3).coef for output in y[1:].T])
    np.testing.assert_allclose(np.hstack([model.a[0], model.b[0]]), expected)


def test_estimates_are_unbiased_with_nominal_coverage(rng):
    (u, y), true_coef = simulate_measurements(rng, (1000,), 2000, equation_std=0.2), np.append(A, B)
    model = fit_second_order(u, y, noise=NOISE)
    assert model.ok.all()
    errors = stack_coefficients(model) - true_coef
    assert (np.abs(errors.mean(axis=0)) < 0.15 * errors.std(axis=0)).all()
    is_covered = np.abs(errors) < 1.96 * stack_coefficients(model, "_stderr")
    np.testing.assert_allclose(is_covered.mean(axis=0), 0.95, atol=0.02)
    bias = stack_coefficients(fit_second_order(u, y, noise="equation")).mean(axis=0) - true_coef
    assert (np.abs(bias[:3]) > 3 * errors.std(axis=0)[:3]).all()

    # For this system, standard errors that assume independent rows would give 100% coverage.
    u, y = simulate_measurements(rng, (1000,), 2000, u_std=0, a=A * [[[1.6]], [[1.5]]])
    model = fit_second_order(u, y, noise=SignalNoise(y=1))
    errors = stack_coefficients(model) - np.append([1.6, -0.75], B)
    is_covered = np.abs(errors) < 1.96 * stack_coefficients(model, "_stderr")
    np.testing.assert_allclose(is_covered.mean(axis=0), 0.95, atol=0.02)


def test_long_fir_filter_has_nominal_coverage(rng):
    b = np.hanning(22)[1:-1, None, None]
    u, y = simulate_measurements(rng, (400,), 2000, a=A[:0], b=b)
    model = jaxtls.arx(u, y, na=0, nb=20, noise="equal")
    assert (np.abs(model.b - b) < 1.96 * model.b_stderr).mean() == pytest.approx(0.95, abs=0.02)


def test_invalid_series_are_flagged_without_affecting_others(rng):
    u, y = simulate_measurements(rng, (1000,), 2000)
    clean_models = [fit_second_order(u, y, noise=noise) for noise in (NOISE, "equation")]
    u[0], y[1, 4:], y[2, 9], y[3] = 0.7, np.nan, np.inf, np.nan
    for noise, clean_model in zip((NOISE, "equation"), clean_models, strict=True):
        model = fit_second_order(u, y, noise=noise)
        assert model.ok.tolist() == [False] * 4 + [True] * 996
        np.testing.assert_allclose(
            stack_coefficients(model, "_stderr")[4:], stack_coefficients(clean_model, "_stderr")[4:]
        )
    assert fit_second_order([1, 2], [3, 4], noise="equation").status == Status.TOO_FEW_ROWS


def test_correct_noise_rarely_has_status_noise_mismatch(rng):
    exact_u, exact_y = simulate_measurements(rng, (1000,), 2000, u_std=0, y_std=0)
    u, y = (signal + 0.3 * rng.normal(size=signal.shape) for signal in (exact_u, exact_y))
    u_noise, y_noise = 0.1 * rng.standard_t(4, (2, *u.shape))
    disturbance = scipy.signal.lfilter([0.3], [1, *-A.ravel()], rng.normal(size=y.shape), axis=1)
    row_indices = np.arange(2000)[:, None]
    cases = {
        "sensor noise": (u, y, "equal"),
        "equation noise": (exact_u, exact_y + disturbance, SignalNoise(equation=1)),
        "approximate ratio": (u, y, SignalNoise(u=1.25, y=1)),
        "gaps": (u, np.where(rng.random(y.shape) < 0.2, np.nan, y), "equal"),
        "no pairs at lag 2": (u, np.where(row_indices % 5 == 0, np.nan, y), "equal"),
        "short": (u, np.where(row_indices < 60, y, np.nan), "equal"),
        "heavy tails": (exact_u + u_noise, exact_y + y_noise, "equal"),
        "no noise": (exact_u, exact_y, "equal"),
        "large units": (u, 1e100 * y, SignalNoise(u=1, y=1e100)),
    }
    for name, (u, y, noise) in cases.items():
        model = fit_second_order(u, y, noise=noise)
        assert np.mean(model.status == Status.NOISE_MISMATCH) < 0.01, name
        assert model.ok.mean() > 0.9, name


def test_estimated_noise_matches_true_std(rng):
    u, y = simulate_measurements(rng, (43,), 20_000, u_std=0.4, y_std=0.3, equation_std=0.4)
    y[40], u[41] = np.nan, 0.7
    # No white noise explains a periodic disturbance.
    y[42, :, 0] += 3 * np.sin(0.1 * np.arange(20_000))
    model = fit_second_order(u, y, noise="estimate")
    assert model.ok.tolist() == [True] * 40 + [False] * 3
    assert model.status[42] == Status.NOISE_MISMATCH
    model = index_batch(model, slice(40))
    noise_stds = [np.median(getattr(model.noise, name)) for name in ("u", "y", "equation")]
    np.testing.assert_allclose(noise_stds, [0.4, 0.3, 0.4], rtol=0.1)
    np.testing.assert_allclose(stack_coefficients(model).mean(axis=0), np.append(A, B), atol=0.01)
    assert np.isnan(model.a_stderr).all()


def test_window_matches_refit_with_rescaled_input(rng):
    u, y = simulate_measurements(rng, (), 600, a=A[:1] / 2, b=B[:1])
    fit_first_order = functools.partial(jaxtls.arx, na=1, nb=1, noise="standardize")
    model = fit_first_order(u, y, window=jaxtls.Sliding(200, step=10))
    assert model.ok.tolist() == [False] * 19 + [True] * 41
    assert model.rows[39] == 399
    window_model, refitted = index_batch(model, 39), fit_first_order(1000 * u[199:400], y[199:400])
    np.testing.assert_allclose(
        stack_coefficients(window_model), stack_coefficients(refitted) * [1, 1000]
    )
    np.testing.assert_allclose(
        stack_coefficients(window_model, "_stderr"),
        stack_coefficients(refitted, "_stderr") * [1, 1000],
        0.05,
    )
    np.testing.assert_allclose(1000 * window_model.noise.u, refitted.noise.u)
    np.testing.assert_allclose(model.predict(u, y)[400], window_model.predict(u, y)[400])


def test_windows_with_disturbance_have_status_noise_mismatch(rng):
    u, y = simulate_measurements(rng, (), 600, 0, 0, a=0.9 * A[:1], b=B[:1])
    y[:300, 0] += 0.05 * y.std() * rng.normal(size=300)
    u[:300, 0] += 0.05 * rng.normal(size=300)
    y[300:, 0] += scipy.signal.lfilter([0.3], np.poly([0.9, 0.4]), rng.normal(size=300))
    model = jaxtls.arx(u, y, na=1, nb=1, noise="standardize", window=jaxtls.Sliding(200, step=10))
    assert (model.status[19:30] == Status.OK).all()
    assert (model.status[50:] == Status.NOISE_MISMATCH).all()


def test_gradient_of_estimates_and_stderr_matches_finite_differences(rng, x64):
    point = (*simulate_measurements(rng, (), 60, a=A[:1] / 2, b=B[:1]), np.array(0.4))

    def compute_loss(u, y, u_std):
        model = jaxtls.arx(u, y, na=1, nb=1, noise=SignalNoise(u_std, 0.3))
        simulated = model.simulate(u)[-1, 0]
        return (
            stack_coefficients(model).sum()
            + 9 * stack_coefficients(model, "_stderr").sum()
            + simulated
            + model.noise.y[0]
        )

    gradient = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(*cast_arrays(point, float))
    direction = sample_direction(rng, point)
    actual = sum(np.vdot(a, b) for a, b in zip(gradient, direction, strict=True))
    assert_close(actual, differentiate_numerically(compute_loss, point, direction), 1e-7)


def test_arx_orders_criteria_match_separate_fits(rng):
    u, y = simulate_measurements(rng, (), 400, u_std=0, y_std=0, equation_std=0.3)
    orders = jaxtls.arx_orders(u, y, na=range(4), nb=[0, 2], nk=[1, 2])
    assert orders.best() == {"na": 2, "nb": 2, "nk": 1}
    X = np.hstack([y[2:-1], u[1:-2], u[:-3]])
    index, y = orders.candidates.index((1, 2, 2)), y[3:, 0]
    full_fit, training_fit = reference.ols(X, y), reference.ols(X[:298], y[:298])
    deviance = 397 * np.log(full_fit.sigma**2 * full_fit.dof / 397)
    holdout_rmse = np.sqrt(np.mean((y - X @ training_fit.coef - training_fit.intercept)[298:] ** 2))
    actual = [orders.aic[index], orders.bic[index], orders.holdout[index]]
    np.testing.assert_allclose(actual, [deviance + 8, deviance + 4 * np.log(397), holdout_rmse])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"na": -1}, "cannot be negative"),
        ({"nk": -1}, "cannot be negative"),
        ({"na": 1.5}, "must be integers"),
        ({"na": 0, "nb": 0}, "leave no regressors"),
        ({"nb": [1, 2]}, "each of 1 inputs"),
        ({"u": np.ones(49)}, "equally long"),
        ({"u": np.ones((3, 50)), "y": np.ones((3, 50))}, r"x\[..., None\]"),
        ({"noise": None}, "needs noise="),
        ({"noise": [1, 1]}, "Unknown noise"),
        ({"noise": SignalNoise(u=[1, 2])}, "SignalNoise.u must be"),
        ({"noise": "estimate", "window": 9}, "whole record"),
        ({"na": 10**9}, "Reduce na or nb"),
        ({"nb": 10**9}, "Reduce na or nb"),
        ({"na": 1000}, "beyond the 50 rows"),
        ({"nk": range(10**9)}, "at most 2048 entries"),
        ({"rank": 3}, "from 0 to the 2"),
    ],
)
def test_invalid_arguments_raise_value_error(options, message):
    arguments = {"u": np.ones(50), "y": np.ones(50), "na": 1, "nb": 1, "noise": "equal"}
    with pytest.raises(ValueError, match=message):
        jaxtls.arx(**arguments | options)
