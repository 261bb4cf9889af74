"""Public data sets, against published results and the reference."""

import numpy as np
import pytest
import scipy.linalg
from statsmodels.stats.diagnostic import acorr_ljungbox

import jaxtls
from jaxtls import Status
from tests import reference
from tests.support.assertions import assert_matches, index_batch
from tests.support.datasets import load_expected, load_table
from tests.support.execution import parametrize_kernels

NIST_DATASETS = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{i}" for i in range(1, 6)),
]


@parametrize_kernels("default", "cpu")
def test_slicot_example_matches_published_results():
    dataframe = load_table("slicot_tls")
    X, y = dataframe[["a1", "a2", "a3"]], dataframe["b"]
    fit = jaxtls.tls(X, y, noise="equal", intercept=False)
    np.testing.assert_allclose(fit.coef, load_expected("slicot_tls")["published"]["x"], atol=5e-5)
    assert_matches(fit, reference.tls(X.to_numpy(), y.to_numpy(), "equal", intercept=False))


@pytest.mark.parametrize("case", ["unique", "nonunique", "nonexistent"])
@parametrize_kernels("default", "cpu")
def test_nongeneric_examples_are_flagged(case):
    dataframe = load_table("tls_nongeneric").query("case == @case")
    fit = jaxtls.tls(dataframe["a"], dataframe["b"], noise="equal", intercept=False)
    assert fit.coef[0] == 0
    assert (fit.status == Status.NONGENERIC) == (case != "unique")


def test_pearson_line_matches_published_results_at_any_y_scale():
    x, y = load_table("pearson_york")[["x", "y"]].to_numpy().T
    fit = jaxtls.tls(x, [y, 1000 * y], noise=[[1, 1], [1, 1000]])
    np.testing.assert_allclose(fit.coef[:, 0], [-0.5455611975, -545.5611975], rtol=1e-9)
    np.testing.assert_allclose(fit.intercept, [5.7840437745, 5784.0437745], rtol=1e-9)


@parametrize_kernels("default", "cpu")
def test_boulder_magnetometer_matches_published_calibration():
    dataframe = load_table("boulder_magnetometer")
    X, Y = dataframe[["H", "E", "Z"]].to_numpy(), dataframe[["X_adj", "Y_adj", "Z_adj"]].to_numpy()
    fit = jaxtls.tls(X, Y, noise="equal", multi_output=True, cov=True)
    published = np.array(
        load_expected("boulder_magnetometer")["published"]["matrix_rows_XYZ_columns_HEZ1"]
    )
    assert fit.ok
    # The readings are rounded to 0.01 nT, which limits the agreement.
    np.testing.assert_allclose(fit.coef.T, published[:, :3], atol=1e-5)
    np.testing.assert_allclose(fit.intercept, published[:, 3], atol=0.3)
    assert_matches(fit, reference.tls(X, Y, "equal"))


@parametrize_kernels("cpu", "gpu")
def test_pm10_nearest_neighbor_fits_match_reference():
    stations = load_table("pm10_network", "stations.csv")
    y = load_table("pm10_network")[stations["station"]].to_numpy().T
    east, north = stations["lon"].to_numpy() * np.cos(np.radians(51)), stations["lat"].to_numpy()
    neighbors = np.hypot(east[:, None] - east, north[:, None] - north).argsort(axis=1)[:, 1:4]
    X = y[neighbors].swapaxes(1, 2)
    fit = jaxtls.tls(X, y, noise="equal", cov=True)
    np.testing.assert_array_equal(fit.count, np.isfinite(X.sum(axis=2) + y).sum(axis=1))
    np.testing.assert_array_equal(fit.status == Status.TOO_FEW_ROWS, fit.count < 4)
    assert (fit.count > 4).sum() > 30
    for i in np.flatnonzero(fit.count > 4):
        assert_matches(index_batch(fit, i), reference.tls(X[i], y[i], "equal"))


@parametrize_kernels("default", "cpu")
def test_air_quality_calibration_matches_reference():
    dataframe = load_table("air_quality")
    X, y, noise = dataframe[["s1_co", "temp", "rh"]], dataframe["ref_co"], [40, 0, 2, 0.2]
    fit = jaxtls.tls(X, y, noise=noise, cov=True)
    assert fit.ok
    assert_matches(fit, reference.tls(X.to_numpy(), y.to_numpy(), noise))


def count_correct_digits(actual, certified):
    """Return the minimum number of digits on which `actual` and `certified` agree, at most 15."""
    error = np.abs(np.subtract(actual, certified)) / np.where(certified, np.abs(certified), 1)
    return -np.log10(max(error.max(), 1e-15))


def fit_householder(design, y):
    """Return `coef`, `stderr` and `sigma` of least squares by Householder QR."""
    Q, R = np.linalg.qr(design)
    coef = scipy.linalg.solve_triangular(R, Q.T @ y)
    sigma = np.linalg.norm(y - design @ coef) / np.sqrt(len(y) - len(coef))
    return (
        coef,
        sigma * np.linalg.norm(scipy.linalg.solve_triangular(R, np.eye(len(R))), axis=1),
        sigma,
    )


@pytest.mark.parametrize("name", NIST_DATASETS)
@parametrize_kernels("default", "cpu")
def test_nist_accuracy_is_within_one_digit_of_householder_qr(name):
    dataframe, problem = load_table("nist_strd", f"{name}.csv"), load_expected("nist_strd")[name]
    y, X = dataframe.pop("y").to_numpy(float), dataframe.to_numpy(float)
    if X.shape[1] == 1:
        X = X ** [power for power in problem["powers_of_x"] if power]
    intercept = problem["intercept"]
    fit = jaxtls.ols(X, y, intercept=intercept)
    assert fit.ok
    first_term = int(not intercept)
    fit_values = (
        [fit.intercept, *fit.coef][first_term:],
        [fit.intercept_stderr, *fit.stderr][first_term:],
        fit.sigma,
    )
    qr_values = fit_householder(np.column_stack([np.ones(len(y)), X])[:, first_term:], y)
    for key, actual, qr_value in zip(
        ("coef", "sd", "residual_sd"), fit_values, qr_values, strict=True
    ):
        certified = problem["published"][key]
        min_digits = 7 if name == "Filip" else count_correct_digits(qr_value, certified) - 1
        assert count_correct_digits(actual, certified) >= min_digits, key
    np.testing.assert_allclose(fit.r2, problem["published"]["r2"], rtol=1e-9)


def test_arx_with_wrong_noise_on_robot_arm_has_status_noise_mismatch():
    dataframe = load_table("daisy", "robot_arm.csv")
    model = jaxtls.arx(dataframe["u"], dataframe["y"], na=6, nb=6, nk=0, noise="standardize")
    assert model.status == Status.NOISE_MISMATCH


def test_arx_whiteness_on_hair_dryer_matches_statsmodels():
    u, y = load_table("daisy", "hair_dryer.csv")[["u", "y"]].to_numpy().T
    model = jaxtls.arx(u[:500], y[:500], na=3, nb=4, nk=2, noise="equation")
    u, y = u[500:], y[500:]
    X = np.column_stack([y[4:-1], y[3:-2], y[2:-3], u[3:-2], u[2:-3], u[1:-4], u[:-5]])
    residuals = y[5:] - X @ np.append(model.a, model.b) - model.intercept
    expected = acorr_ljungbox(residuals, [20])["lb_pvalue"].item()
    assert expected == pytest.approx(0.3, abs=0.1)
    np.testing.assert_allclose(model.check(u, y).whiteness, expected)
