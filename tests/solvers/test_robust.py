"""Robust fits, which detect and exclude outliers."""

import functools

import jax
import numpy as np
import pytest

import jaxtls
from jaxtls import Status
from tests import reference
from tests.support.assertions import assert_matches, index_batch
from tests.support.datasets import load_table
from tests.support.execution import override_config
from tests.support.finite_differences import assert_derivatives
from tests.support.robust_families import COEF, simulate_line_family, simulate_plane_family
from tests.support.simulation import simulate_data

TRUE_COEF = np.array([1, -0.5, 2])
ESTIMATORS = {"ols": jaxtls.ols, "tls": functools.partial(jaxtls.tls, noise="equal")}
parametrize_estimator = pytest.mark.parametrize("name", ESTIMATORS)


def simulate_clean_data(rng, name):
    """Return 600 data sets of 120 rows without outliers, whose columns have correlation 0.6."""
    X = rng.multivariate_normal(np.zeros(3), 0.6 + 0.4 * np.eye(3), (600, 120))
    y = X @ TRUE_COEF + 1 + 0.1 * rng.normal(size=(600, 120))
    return X + 0.1 * rng.normal(size=X.shape) * (name == "tls"), y


def inject_outliers(rng, X, y, kind):
    """Return copies of `X` and `y` in which 20% of the rows are outliers of type `kind`."""
    X, y = X.copy(), y.copy()
    rows = slice(40, 64) if kind == "burst" else slice(2, None, 5)
    dX, dy = rng.normal(size=X[:, rows].shape), rng.normal(size=y[:, rows].shape)
    X[:, rows], y[:, rows] = {
        "y": (X[:, rows], y[:, rows] + 10 * dy),
        "X": (X[:, rows] + 10 * dX, y[:, rows]),
        "one column": (X[:, rows] + [0, 4, 0], y[:, rows]),
        "both": (8 + dX, dy - 8),
        "burst": (1e6 * dX, 1e6 * dy),
        "in-range": (dX, 1 + y.std() * dy),
        "mirrored": (X[:, rows], 2 - y[:, rows]),
        "in-range cluster": ([1.2, -1.2, 1.2] + 0.1 * dX, 0.1 * dy - 1),
    }[kind]
    return X, y


@parametrize_estimator
@pytest.mark.parametrize(
    "kind", ["y", "X", "one column", "both", "burst", "in-range", "mirrored", "in-range cluster"]
)
def test_error_stays_bounded_with_20_percent_outliers(rng, name, kind):
    X, y = simulate_clean_data(rng, name)

    def compute_median_error(fit):
        return np.median(np.linalg.norm(fit.coef - TRUE_COEF, axis=1))

    contaminated = inject_outliers(rng, X, y, kind)
    baseline_error = compute_median_error(ESTIMATORS[name](X, y))
    assert compute_median_error(ESTIMATORS[name](*contaminated, robust=True)) < 1.6 * baseline_error
    assert compute_median_error(ESTIMATORS[name](*contaminated)) > 5 * baseline_error


@parametrize_estimator
def test_clean_data_keeps_efficiency_and_coverage(rng, name):
    datasets = [simulate_clean_data(rng, name) for _ in range(5)]
    nonrobust_coef = np.concatenate([ESTIMATORS[name](*dataset).coef for dataset in datasets])
    fits = [ESTIMATORS[name](*dataset, robust=True) for dataset in datasets]
    fit = jax.tree.map(lambda *leaves: np.concatenate(leaves), *fits)
    assert fit.ok.all()
    assert np.mean((nonrobust_coef - TRUE_COEF) ** 2) / np.mean((fit.coef - TRUE_COEF) ** 2) > 0.95
    lower, upper = fit.conf_int()
    assert 0.935 < np.mean((lower < TRUE_COEF) & (upper > TRUE_COEF)) < 0.96
    assert fit.outliers.mean() < 0.003


@parametrize_estimator
def test_robust_fit_matches_reference_on_inliers(rng, name):
    X, y = inject_outliers(rng, *simulate_clean_data(rng, name), "both")
    X[0, ::7, 1], X[1, 0, 0], y[2], y[3, 5:] = np.nan, np.inf, np.nan, np.nan
    y[4, 2::5], y[4] = 0, X[4] @ TRUE_COEF + np.where(np.arange(120) % 5 == 2, 1e-6, 0)
    fit = ESTIMATORS[name](X, y, robust=True)
    assert list(fit.status[:3]) == [Status.OK, Status.BAD_VALUE, Status.TOO_FEW_ROWS]
    assert not fit.outliers[0, ::7].any()
    assert not fit.outliers[2:4].any()
    np.testing.assert_array_equal(np.flatnonzero(fit.outliers[4]), range(2, 120, 5))
    assert fit.outliers[5:, 2::5].all()
    fit_reference = (
        reference.ols if name == "ols" else functools.partial(reference.tls, noise="equal")
    )
    for i in 0, 5, 599:
        assert_matches(
            index_batch(fit, i), fit_reference(X[i, ~fit.outliers[i]], y[i, ~fit.outliers[i]])
        )


def test_extreme_sentinel_values_are_outliers(rng):
    X, y = simulate_clean_data(rng, "ols")
    X[:, ::10, 0], y[:, 5::10] = 1e308, -1e308
    fit = jaxtls.ols(X, y, robust=True)
    assert fit.outliers[:, ::5].all()
    np.testing.assert_allclose(fit.coef, np.broadcast_to(TRUE_COEF, (600, 3)), atol=0.08)


def test_binary_polynomial_and_duplicate_columns_do_not_cause_outliers(rng):
    X, _ = simulate_clean_data(rng, "ols")
    X[:200, :, 0] = rng.uniform(size=(200, 120)) < 0.15
    X[200:400] = np.linspace(0, 3, 120)[:, None] ** [1, 2, 3]
    X[400:, :, 1] = X[400:, :, 0]
    fit = jaxtls.ols(X, X @ TRUE_COEF + 0.1 * rng.normal(size=(600, 120)), robust=True)
    assert (fit.outliers.reshape(3, -1).mean(axis=1) < 0.004).all()
    assert fit.ok[:400].all()
    assert (fit.status[400:] == Status.RANK_DEFICIENT).all()


def compute_coverage(fit, coef):
    lower, upper = fit.conf_int()
    return np.mean((lower < coef) & (upper > coef))


def assert_matches_nonrobust_fit(fit, nonrobust_fit):
    """Assert that few rows are excluded, and that the slopes and their errors barely change."""
    assert fit.ok.all()
    assert fit.outliers.mean() < 0.005
    assert fit.outliers.mean(axis=1).max() < 0.2
    assert np.mean(abs(fit.coef - nonrobust_fit.coef) < nonrobust_fit.stderr) > 0.96
    assert np.mean(abs(fit.stderr / nonrobust_fit.stderr - 1) < 0.2) > 0.96


def assert_resists_outliers(rng, estimator, X, y, kinds=("y", "both", "burst")):
    """Assert that 10% outliers of each of `kinds` give about the fit of the other rows."""
    is_outlier = np.arange(y.shape[1]) % 10 == 2
    expected = estimator(X, np.where(is_outlier, np.nan, y))
    dX, dy = rng.normal(size=X.shape), rng.normal(size=y.shape)
    x_std, y_std = X.std(axis=1, keepdims=True), y.std(axis=1, keepdims=True)
    for kind in kinds:
        X_outliers, y_outliers = {
            "y": (X, y + 10 * y_std * dy),
            "both": (X + x_std * (8 + dX), y + y_std * (dy - 8) * np.sign(expected.coef[:, :1])),
            "burst": (1e6 * dX, 1e6 * dy),
        }[kind]
        fit = estimator(
            np.where(is_outlier[:, None], X_outliers, X),
            np.where(is_outlier, y_outliers, y),
            robust=True,
        )
        assert np.mean(abs(fit.coef - expected.coef) < 3 * expected.stderr) > 0.9, kind


# Where `has_coverage` is false, the noise depends on x, so the non-robust intervals undercover too.
@pytest.mark.parametrize(
    ("family", "has_coverage"),
    [
        ("quantized y", False),
        ("quantized y in volts", True),
        ("quantized x and y", False),
        ("five levels", False),
        ("at rest", True),
        ("at rest, steep", True),
        ("at rest, quantized", True),
        ("tied at rest", False),
        ("zero-inflated", True),
        ("dummy", True),
        ("noisy dummy", True),
        ("lognormal", True),
        ("extended range", True),
    ],
)
def test_degenerate_line_data_matches_nonrobust_fit(rng, family, has_coverage):
    X, y, slope = simulate_line_family(rng, family)
    fit, nonrobust_fit = jaxtls.ols(X, y, robust=True), jaxtls.ols(X, y)
    assert_matches_nonrobust_fit(fit, nonrobust_fit)
    min_coverage = 0.9 if has_coverage else compute_coverage(nonrobust_fit, slope) - 0.03
    assert compute_coverage(fit, slope) >= min_coverage
    # A single far row is excluded if most rows with a similar leverage are outliers.
    kinds = ("y", "burst") if family == "extended range" else ("y", "both", "burst")
    assert_resists_outliers(rng, jaxtls.ols, X, y, kinds)


@parametrize_estimator
@pytest.mark.parametrize(
    "family", ["independently at rest", "jointly at rest", "one at rest", "one-hot"]
)
def test_several_regressors_at_rest_match_nonrobust_fit(rng, name, family):
    X, y = simulate_plane_family(rng, family)
    fit = ESTIMATORS[name](X, y, robust=True)
    assert_matches_nonrobust_fit(fit, ESTIMATORS[name](X, y))
    assert compute_coverage(fit, COEF) > 0.9
    assert_resists_outliers(rng, ESTIMATORS[name], X, y)


@parametrize_estimator
def test_several_quantized_regressors_match_nonrobust_fit(rng, name):
    X = np.round(5 * rng.normal(size=(600, 120, 3)))
    y = np.round(X @ [1.01, -1, 2] + 0.3 * rng.normal(size=(600, 120)))
    assert_matches_nonrobust_fit(ESTIMATORS[name](X, y, robust=True), ESTIMATORS[name](X, y))
    assert_resists_outliers(rng, ESTIMATORS[name], X, y)


def test_weighted_multi_output_data_with_gaps_keeps_quantized_and_moving_rows(rng):
    signal = rng.normal(size=(40, 200, 2)) * (rng.uniform(size=(40, 200, 2)) < [1, 0.3])
    weights = rng.uniform(0.2, 5, (40, 200))
    noise = rng.normal(size=(40, 200, 3)) / np.sqrt(weights)[..., None]
    X = signal + [0, 0.01] * noise[..., :1]
    quantized = 0.1 * np.round(200 + 0.4 * signal[..., 0] + 0.2 * noise[..., 1])
    Y = np.dstack([quantized, signal @ [1, 2] + 0.01 * noise[..., 2]])
    Y[:, 50:80], Y[:, 100::20, 0], Y[:, 110::20, 1] = np.nan, 21, -50
    X, Y, weights = (array.astype(np.float32) for array in (X, Y, weights))
    fit = jaxtls.ols(X, Y, weights=weights, multi_output=True, robust=True)
    assert fit.outliers[:, 100::10].all()
    assert np.delete(fit.outliers, np.s_[100::10], axis=1).mean() < 0.005
    np.testing.assert_allclose(fit.coef[:, 0, 0], 0.04, atol=0.015)
    np.testing.assert_allclose(fit.coef[:, 1, 1], 2, atol=0.02)


@pytest.mark.parametrize("design", ["continuous", "grid", "levels", "zero-inflated", "dummy"])
@pytest.mark.parametrize("outlier_kind", ["equal", "random"])
def test_exact_data_with_gross_outliers_is_recovered(rng, design, outlier_kind):
    x, uniform = rng.normal(size=(300, 200)), rng.uniform(size=(300, 200))
    x = {
        "continuous": x,
        "grid": np.broadcast_to(np.arange(200.0), x.shape),
        "levels": np.floor(5 * uniform),
        "zero-inflated": x * (uniform < 0.3),
        "dummy": 1.0 * (uniform < 0.2),
    }[design]
    y, is_outlier = 2 * x + 1, np.arange(200) % 25 == 3
    y[:, is_outlier] += 50 if outlier_kind == "equal" else rng.uniform(10, 100, (300, 8))
    fit = jaxtls.ols(x[..., None], y, robust=True)
    np.testing.assert_array_equal(fit.outliers, np.broadcast_to(is_outlier, y.shape))
    np.testing.assert_allclose(fit.coef, 2, 1e-12)


def test_single_deviating_row_is_kept_only_in_a_zero_column(rng):
    X, _ = simulate_clean_data(rng, "ols")
    X[:300, :, 0], X[300:, :, 0], X[:, 9, 0] = 0, 0.7, 1
    fit = jaxtls.ols(X, X @ TRUE_COEF + 0.1 * rng.normal(size=(600, 120)), robust=True)
    assert fit.ok[:300].all()
    assert (fit.status[300:] == Status.RANK_DEFICIENT).all()


@pytest.mark.parametrize("kind", ["cluster", "sentinel", "scattered"])
def test_outliers_do_not_determine_a_zero_coefficient(rng, kind):
    X, y = rng.normal(size=(600, 120, 3)), rng.normal(size=(600, 120))
    dX, dy = rng.normal(size=(600, 12, 3)), rng.normal(size=(600, 12))
    X[:, ::10], y[:, ::10] = {
        "cluster": ([10, 20, 30] + dX, 20 + dy),
        "sentinel": (np.where([True, False, False], -9999, dX), -9999),
        "scattered": (100 * dX, 1000 * dy),
    }[kind]
    fit = jaxtls.ols(X, y, robust=True)
    assert np.mean(abs(fit.coef).max(axis=1) < 0.4) > 0.95


def test_eeg_outliers_are_detected_and_excluded():
    Z = load_table("eeg_eye_state").to_numpy()[:, :14]
    outlier_rows = np.flatnonzero((abs(Z - np.median(Z, axis=0)) > 1000).any(axis=1))
    rows = (outlier_rows[:, None] - np.arange(5, 120, 24)).reshape(-1, 1) + np.arange(120)
    # Regress each electrode on three others.
    Z = np.concatenate([np.roll(Z[rows], k, axis=2)[..., :4] for k in range(14)])
    is_outlier = np.tile(np.isin(rows, outlier_rows), (14, 1))
    X, y = np.resize(Z[..., 1:], (600, 120, 3)), np.resize(Z[..., 0], (600, 120))
    is_outlier = np.resize(is_outlier, y.shape)
    for estimator in ESTIMATORS.values():
        inlier_fit = estimator(X, np.where(is_outlier, np.nan, y))
        robust_fit = estimator(X, y, robust=True)

        def compute_distance(fit, inlier_fit=inlier_fit):
            return (abs(fit.coef - inlier_fit.coef) / inlier_fit.stderr).max(axis=1)[inlier_fit.ok]

        assert np.median(compute_distance(estimator(X, y))) > 5
        assert np.median(compute_distance(robust_fit)) < 0.01
        assert np.mean(compute_distance(robust_fit) < 2) > 0.9
        assert robust_fit.outliers[is_outlier].mean() > 0.97


def test_outliers_are_detected_in_weighted_complex_multi_output_data(rng):
    (X, Y), (X_imag, Y_imag) = (simulate_data(rng, n=80, p=1, output_count=2) for _ in range(2))
    X = X + 1j * X_imag
    weights = np.resize([1, 1e-2], 80)
    Y = X * [1 + 1j, 2] + 0.01 * (rng.normal(size=(80, 2, 2)) @ [1, 1j]) / np.sqrt(weights)[:, None]
    Y[:12:2, 1] += 0.1j
    fit = jaxtls.ols(X, Y, weights=weights, multi_output=True, robust=True)
    np.testing.assert_array_equal(np.flatnonzero(fit.outliers), range(0, 12, 2))


def test_iteration_limit_flags_only_unconverged_fits(rng):
    with override_config(max_robust_iterations=1):
        fit = jaxtls.ols(*simulate_data(rng, (30,), n=50, p=1), robust=True)
    assert set(fit.status) == {Status.OK, Status.NOT_CONVERGED}
    assert np.isfinite(fit.coef).all()


def test_robust_hac_gradient_matches_finite_differences(rng, x64):
    X, y = simulate_data(rng, (3,), n=30, p=1)
    y[0, 3], y[1, 4], y[2] = 50, np.nan, np.nan
    # One row determines the slope of the second fit.
    X[1, 7] = 200
    y[1, 7] = np.polyval(np.polyfit(X[1, 8:, 0], y[1, 8:], 1), 200)

    def compute_loss(X, y):
        options = {"noise": "equal", "robust": True, "stderr": jaxtls.HAC(), "cov": True}
        fit = jaxtls.tls(X, y, **options).filled(0)
        return fit.coef.sum() + fit.stderr.sum() + fit.intercept_stderr.sum() + fit.cov.sum()

    assert_derivatives(compute_loss, (X, y), rng)
