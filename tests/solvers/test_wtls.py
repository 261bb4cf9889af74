"""Weighted total least squares, with a measurement standard deviation for every value."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import jaxtls
from benchmarks.loop_baselines import fit_odrpack
from benchmarks.measurement import simulate_heteroscedastic
from jaxtls import Status
from tests import reference
from tests.support.assertions import assert_each_matches, assert_same_fits, index_batch
from tests.support.datasets import load_table
from tests.support.execution import override_config
from tests.support.finite_differences import assert_derivatives

pytestmark = pytest.mark.usefixtures("fast_compilation")


def fit_wtls(X, y, x_std, y_std, **options):
    return jaxtls.wtls(X, y, x_std=x_std, y_std=y_std, **options)


def compute_chi_square(slope, x, y, x_std, y_std, corr=0):
    """Return the chi-square of lines with slope `slope`, minimized over the intercept."""
    weights = 1 / (y_std**2 + (slope * x_std) ** 2 - 2 * slope * corr * x_std * y_std)
    residuals = y - slope * x
    residuals = residuals - np.average(residuals, -1, weights, keepdims=True)
    return (weights * residuals**2).sum(axis=-1)


def test_x_std_series_is_aligned_with_columns_by_label(rng):
    X = pd.DataFrame(rng.normal(size=(20, 2)), columns=["a", "b"])
    y = X["a"] - X["b"] + 0.1 * rng.normal(size=20)
    fit = fit_wtls(X, y, pd.Series({"b": 0.2, "a": 0.1}), 0.1)
    np.testing.assert_array_equal(fit.coef, fit_wtls(X, y, [0.1, 0.2], 0.1).coef)
    assert (fit.coef != fit_wtls(X, y, [0.2, 0.1], 0.1).coef).all()
    with pytest.raises(ValueError, match="different pandas indexes"):
        fit_wtls(X, X["a"], X[::-1], 1)


def test_pearson_york_matches_published_results():
    data = load_table("pearson_york")
    fit = fit_wtls(data.x, data.y, data.w_x**-0.5, data.w_y**-0.5, stderr="york")
    actual = fit.intercept, fit.intercept_stderr, *fit.coef, *fit.stderr, fit.sigma**2
    np.testing.assert_allclose(actual, [5.47991, 0.294971, -0.480533, 0.057985, 1.48329], 5e-6)
    assert fit.ok


@pytest.mark.parametrize("p", [1, 2, 3, 4, 5])
def test_wtls_matches_odrpack(rng, p):
    data = simulate_heteroscedastic(rng, 6, 30, p, 0.2)
    fit = fit_wtls(*data, stderr="york")
    for i in range(6):
        expected, actual = fit_odrpack(*(a[i] for a in data)), index_batch(fit, i)
        stderr = np.append(actual.stderr, actual.intercept_stderr) * actual.sigma
        np.testing.assert_allclose(stderr, expected.sd_beta, 1e-4)
        assert (abs(np.append(actual.coef, actual.intercept) - expected.beta) < 1e-3 * stderr).all()
        assert actual.sigma**2 == pytest.approx(expected.res_var, rel=1e-7)


@pytest.mark.parametrize("intercept", [True, False])
def test_constant_measurement_std_matches_tls(rng, intercept):
    X, y, *_ = simulate_heteroscedastic(rng, 6, 30, 2, 0.4)
    X[1, ::4, 0] = np.nan
    noise = np.diag([0.3**2, 0, 0.5**2])
    noise[0, 2] = noise[2, 0] = -0.6 * 0.3 * 0.5
    fit = fit_wtls(X, y, [0.3, 0], 0.5, corr=[-0.6, 0], intercept=intercept, cov=True)
    assert_each_matches(fit, lambda i: reference.tls(X[i], y[i], noise, None, intercept), 1e-11)


@pytest.mark.parametrize("noise_std", [0.1, 0.5, 1])
def test_confidence_intervals_have_nominal_coverage(rng, noise_std):
    fit = fit_wtls(*simulate_heteroscedastic(rng, 3000, 200, 2, noise_std))
    lower, upper = fit.conf_int()
    assert 0.935 < np.mean((lower < [1, -0.5]) & (upper > [1, -0.5])) < 0.965
    assert 0.935 < np.mean(abs(fit.intercept - 1) < 1.972 * fit.intercept_stderr) < 0.965


def simulate_heteroskedastic_lines(rng):
    """Return `x`, `y`, `x_std` and `y_std` of 500 lines with log-normal standard deviations.

    In about 2% of them, the global minimum is not the one nearest to the initial estimate.
    """
    x_std, y_std = 0.3 * np.exp(1.5 * rng.normal(size=(2, 500, 10)))
    signal = rng.normal(size=(500, 10))
    return rng.normal(signal, x_std), rng.normal(signal, y_std), x_std, y_std


def fit_lines(x, y, x_std, y_std, corr):
    return fit_wtls(x[..., None], y, x_std[..., None], y_std, corr=corr)


def test_line_fit_finds_global_minimum(rng):
    data = *simulate_heteroskedastic_lines(rng), rng.uniform(-0.9, 0.9, (500, 10))
    grid_costs = compute_chi_square(np.tan(np.linspace(-1.57, 1.57, 1000))[:, None, None], *data)
    is_local_minimum = (grid_costs[1:-1] < grid_costs[:-2]) & (grid_costs[1:-1] < grid_costs[2:])
    assert (is_local_minimum.sum(axis=0) > 1).mean() > 0.2
    fit = fit_lines(*data)
    assert (compute_chi_square(fit.coef, *data) <= grid_costs.min(axis=0) * (1 + 1e-9)).all()
    np.testing.assert_allclose(fit.sigma**2 * 8, compute_chi_square(fit.coef, *data), 1e-8)


@pytest.mark.parametrize("name", ["we", "wd"])
def test_odr_weight_of_zero_drops_the_row(rng, name):
    X, y, x_std, y_std = simulate_heteroscedastic(rng, 500, 10, 1, 0.1)
    weights, corr = {"wd": x_std[..., 0] ** -2, "we": y_std**-2}, np.zeros((500, 10))
    weights[name][:, 3] = 0
    with np.errstate(divide="ignore"):
        fit = fit_lines(X[..., 0], y, weights["wd"] ** -0.5, weights["we"] ** -0.5, corr)
    assert fit.ok.all()
    assert (fit.count == 9).all()
    expected = fit_odrpack(*(np.delete(array[0], 3, axis=0) for array in (X, y, x_std, y_std)))
    np.testing.assert_allclose([*fit.coef[0], fit.intercept[0]], expected.beta, 1e-5)


def test_exact_values_constrain_fit_and_invalid_values_are_flagged(rng):
    X, y, x_std, y_std = simulate_heteroscedastic(rng, 500, 10, 1, 0.1)
    data = x, y, x_std, y_std, corr = X[..., 0], y, x_std[..., 0], y_std, np.zeros((500, 10))
    clean_fit = fit_lines(*data)
    x_std[0, 3], corr[1, 3], y_std[2, 3], y[3, 3] = -0.1, 1.01, -np.inf, np.inf
    x[4, 1:], x_std[5], y_std[5], x[6] = np.nan, 0, 0, 0.7
    x_std[7, 3] = y_std[7, 3] = 0
    x_std[8, :2] = y_std[8, :2] = 0
    x_std[9, ::2] = y_std[9, 1::2] = 0
    y_std[10, 3], x[11, 3], x_std[11, 3] = np.nan, np.nan, -1
    fit = fit_lines(*data)

    expected = [*[Status.BAD_VALUE] * 4, Status.TOO_FEW_ROWS, Status.NO_SOLUTION, Status.NONGENERIC]
    assert list(fit.status[:12]) == expected + [Status.OK] * 5
    assert_same_fits(index_batch(fit, slice(12, None)), index_batch(clean_fit, slice(12, None)))
    assert list(fit.count[10:12]) == [9, 9]
    residuals = fit.residuals(x[..., None], y)
    np.testing.assert_allclose([residuals[7, 3], *residuals[8, :2]], 0, atol=1e-13)
    other_rows = [np.delete(a[7], 3) for a in (x - x[7, 3], y - y[7, 3], x_std, y_std)]

    def compute_constrained_cost(slope):
        return np.sum(
            (other_rows[1] - slope * other_rows[0]) ** 2
            / (other_rows[3] ** 2 + (slope * other_rows[2]) ** 2)
        )

    for i, cost in (
        (7, compute_constrained_cost),
        (9, lambda slope: compute_chi_square(slope, *(a[9] for a in data))),
    ):
        optimum = scipy.optimize.minimize_scalar(cost, (0.9, 1.1))
        assert (fit.coef[i, 0], fit.sigma[i] ** 2 * 8) == pytest.approx(
            (optimum.x, optimum.fun), 1e-6
        )


def test_float32_matches_float64_with_offsets_mixed_scales_and_low_noise(rng):
    X, y, x_std, y_std = simulate_heteroscedastic(rng, 6, 30, 2, 1e-3)
    column_scales = np.array([1e-20, 1e5])
    data = (X + 100) * column_scales, (y + 100) * 1e10, x_std * column_scales, y_std * 1e10
    float32_data = [a.astype(np.float32) for a in data]
    fit, expected = (
        fit_wtls(*arrays, stderr="york") for arrays in (float32_data, map(np.float64, float32_data))
    )
    assert fit.ok.all()
    np.testing.assert_allclose(fit.coef, expected.coef, 1e-6)
    np.testing.assert_allclose(fit.stderr, expected.stderr, 1e-5)
    np.testing.assert_allclose(fit.sigma, expected.sigma, 1e-4)


def test_iteration_limit_flags_only_unconverged_fits(rng):
    X, y, x_std, y_std = simulate_heteroscedastic(rng, 2, 11, 1, 0.1)
    x_std[0] = y_std[0] = 0.1
    with override_config(max_wtls_steps=1):
        fit = fit_wtls(X, y, x_std, y_std)
    assert list(fit.status) == [Status.OK, Status.NOT_CONVERGED]
    np.testing.assert_allclose(fit.coef, 1, atol=0.2)


@pytest.mark.parametrize("order", ["first", "second"])
def test_derivatives_match_finite_differences(rng, x64, order):
    X, y, x_std, y_std = simulate_heteroscedastic(rng, 4, 12, 1, 0.3)
    X[0, 2], y_std[1, 5], y[2], y[3, 0] = np.nan, np.nan, np.nan, np.inf
    x_std[0, 7], y_std[1, 8] = np.inf, np.inf

    def compute_loss(X, y, x_std, y_std, corr):
        fit = fit_wtls(X, y, x_std, y_std, corr=corr).filled(0)
        fields = fit.coef, fit.intercept, fit.stderr, fit.intercept_stderr, fit.sigma, fit.r2
        return sum(field.sum() for field in fields)

    point = X, y, x_std, y_std, rng.uniform(-0.5, 0.5, y.shape)
    assert_derivatives(compute_loss, point, rng, second_order=order == "second")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x_std": np.ones(5)}, r"x_std must broadcast to X \(5, 2\).*x_std\[..., None\]"),
        ({"y_std": np.ones((5, 1))}, r"y_std must broadcast to y \(5,\)"),
        ({"corr": np.zeros(3)}, r"corr must broadcast to X \(5, 2\) or y \(5,\)"),
        ({"stderr": jaxtls.HAC()}, "york"),
        ({"window": 3}, "does not take window"),
        ({"weights": np.ones(5)}, "Divide x_std and y_std"),
    ],
)
def test_invalid_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        jaxtls.wtls(np.ones((5, 2)), np.ones(5), **{"x_std": 1, "y_std": 1} | options)
