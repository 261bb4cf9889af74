"""A windowed fit equals a refit of the window's rows, regardless of earlier rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxtls
from jaxtls import Expanding, Exponential, Sliding, Status
from tests import reference
from tests.reference.windows import compute_discounts, refit_window
from tests.support.accuracy import compute_error_ratio
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.datasets import load_table
from tests.support.simulation import simulate_data


@pytest.mark.parametrize(
    "window",
    [
        Sliding(20),
        Sliding(50, step=3, min_count=12),
        Sliding(101, min_count=30, center=True),
        Sliding(331, step=2),
        Sliding(30, step=40),
        Sliding(250, step=17, center=True),
        Expanding(),
        Exponential(15.5),
        Exponential(40, step=25),
    ],
    ids=str,
)
def test_every_window_matches_refit_with_weights_and_gaps(rng, window):
    n = 500
    X, y = simulate_data(rng, (2,), n, p=1)
    weights, noise = rng.uniform(0.5, 2, n), np.array([[1, 1], [0.5, 2]])
    X[0, 5::9], y[1, 200:240], weights[77] = np.nan, np.nan, 0
    fit = jaxtls.tls(X, y, noise=noise, weights=weights, window=window, cov=True)

    size, min_count = getattr(window, "size", 0), getattr(window, "min_count", None)
    center_offset = (size - 1) // 2 if getattr(window, "center", False) else 0
    np.testing.assert_array_equal(
        fit.rows, np.arange(window.step - 1, n, window.step) + center_offset
    )
    is_complete = np.isfinite(X[..., 0] + y) & (weights > 0)
    for i, k in np.ndindex(fit.status.shape):
        end = fit.rows[k]
        row_count = (is_complete[i] & (compute_discounts(window, end, n) > 0)).sum()
        is_too_short = row_count < min_count if min_count else not size - 1 <= end < n
        assert (fit.status[i, k] == Status.TOO_FEW_ROWS) == (is_too_short or row_count < 2)
        if not is_too_short and row_count > 3:
            expected = refit_window(reference.tls, X[i], y[i], window, end, weights, noise=noise[i])
            assert_matches(index_batch(fit, (i, k)), expected)


@pytest.mark.parametrize(
    ("batch", "n", "p", "output_count", "window"),
    [
        ((), 70_001, 2, 2, Sliding(1003)),
        ((1201,), 90, 7, None, Sliding(25)),
        ((), 3000, 11, None, Exponential(60)),
    ],
    ids=["one long series", "many short series", "wide"],
)
def test_windows_without_intercept_match_refit_across_tiles(rng, batch, n, p, output_count, window):
    X, y = simulate_data(rng, batch, n, p, output_count)
    fit = jaxtls.ols(X, y, window=window, intercept=False, multi_output=bool(output_count))
    assert fit.ok[..., getattr(window, "size", p) - 1 :].all()
    for end in (*rng.integers(n // 3, n, 40), n - 1):
        i = tuple(rng.integers(batch))
        expected = refit_window(reference.ols, X[i], y[i], window, end, intercept=False)
        assert_matches(index_batch(fit, (*i, end)), expected)


def compute_window_error_ratio(X, y, size, ends):
    """Return `compute_error_ratio` for the sliding windows of `size` rows that end at `ends`."""
    fit, noise = jaxtls.tls(X, y, noise="equal", window=size), np.ones(X.shape[1] + 1)
    datasets = [(X[end - size + 1 : end + 1], y[end - size + 1 : end + 1]) for end in ends]
    fit_svd = functools.partial(reference.tls, noise="equal")
    return compute_error_ratio(
        [index_batch(fit, end) for end in ends], datasets, noise, noise, fit_svd
    )


@pytest.mark.parametrize("size", [48, 300])
@pytest.mark.parametrize(
    "scenario", ["after spike", "containing spike", "drift", "offset", "low noise"]
)
def test_median_error_is_within_ten_times_svd_error(rng, dtype, size, scenario):
    X, noise_std = rng.normal(size=(2000, 3)), 1e-4 if scenario == "low noise" else 0.01
    if scenario == "drift":
        X += np.linspace(0, 1, 2000)[:, None] * [100, -300, 200]
    Z = np.column_stack([X, X @ [1, -0.5, 2]]) + noise_std * rng.normal(size=(2000, 4))
    if "spike" in scenario:
        Z[1000] = [1e9, -1e9, 1e9, 1e9] if scenario == "after spike" else 1e4 * Z[1000]
    Z = (Z + 1e4 * (scenario == "offset")).astype(dtype)
    ends = 1000 + np.arange(0, size, size // 15) + size * (scenario != "containing spike")
    assert (compute_window_error_ratio(Z[:, :3], Z[:, 3], size, ends) < 10).all()


def test_eeg_windows_are_accurate_during_and_after_outliers(dtype):
    dataframe = load_table("eeg_eye_state")
    X, y = dataframe[["AF3", "F7", "F3"]].to_numpy(dtype), dataframe["FC5"].to_numpy(dtype)
    outlier_rows = np.array([898, 10386, 11509, 13179])[:, None]
    for ends in (outlier_rows + [0, 1, 100, 255], outlier_rows + [256, 257, 280, 400]):
        assert (compute_window_error_ratio(X, y, 256, ends.ravel()) < 10).all()


def test_pm10_windows_with_gaps_match_refit():
    readings = load_table("pm10_network").drop(columns="date").to_numpy().T
    X, y = np.stack([np.roll(readings, 1, 0), np.roll(readings, 2, 0)], axis=2), readings
    fit = jaxtls.tls(X, y, noise="equal", window=Sliding(90, min_count=20))
    counts = pd.DataFrame(np.isfinite(X.sum(axis=2) + y).T).rolling(90, 1).sum().to_numpy().T
    np.testing.assert_array_equal(fit.count, counts)
    np.testing.assert_array_equal(fit.status == Status.TOO_FEW_ROWS, counts < 20)
    for i, end in np.argwhere(counts >= 20)[::97]:
        assert_matches(
            index_batch(fit, (i, end)),
            refit_window(reference.tls, X[i], y[i], Sliding(90), end, noise="equal"),
        )


@pytest.mark.parametrize("outlier", [(1e9, -1e9), (5, np.inf)])
def test_outlier_affects_only_windows_that_contain_it(outlier):
    x = np.arange(1.0, 21)
    y = 2 * x
    x[4], y[4] = outlier
    fit = jaxtls.ols(x, y, window=4, intercept=False)
    np.testing.assert_allclose(fit.coef[[3, *range(8, 20)]], 2, rtol=1e-15)
    assert (fit.status[4:8] == (Status.BAD_VALUE if outlier[1] == np.inf else Status.OK)).all()


def test_incomplete_leading_window_is_nan():
    fit = jaxtls.ols([1, 2, 1, 3], [1, 4, 3, 3], window=2, intercept=False)
    np.testing.assert_allclose(fit.coef[:, 0], [np.nan, 1.8, 2.2, 1.2])


def test_series_shorter_than_window_size_or_step_is_accepted():
    x = np.arange(1.0, 6)
    fit = jaxtls.ols(x, 2 * x, window=Sliding(50, min_count=3))
    np.testing.assert_allclose(fit.coef[:, 0], [np.nan, np.nan, 2, 2, 2])
    empty_fit = jaxtls.ols(x, 2 * x, window=Sliding(3, step=6))
    assert empty_fit.coef.shape == (0, 1)
    assert np.isnan(empty_fit.predict(x)).all()


def test_window_statistics_match_closed_form():
    fit = index_batch(jaxtls.ols([9, 0, 1, 2, 3], [-7, 0, 1, 1, 2], window=4), 4)
    actual = [*fit.coef, fit.intercept, fit.sigma**2, *fit.stderr, fit.r2]
    np.testing.assert_allclose(actual, [0.6, 0.1, 0.1, 0.02**0.5, 0.9], rtol=1e-13)
    np.testing.assert_allclose(fit.predict([0, 10]), [0.1, 6.1])


@pytest.mark.parametrize(
    ("estimator", "status"),
    [
        (jaxtls.ols, Status.RANK_DEFICIENT),
        (functools.partial(jaxtls.tls, noise="equal"), Status.NONGENERIC),
    ],
)
def test_constant_segment_flags_only_windows_inside_it(rng, estimator, status):
    x = rng.normal(size=40)
    x[15:25] = 0.7
    fit = estimator(x, 1 + 2 * x + 1e-3 * rng.normal(size=40), window=5)
    assert fit.status.tolist() == [Status.TOO_FEW_ROWS] * 4 + [0] * 15 + [status] * 6 + [0] * 15
    np.testing.assert_allclose(fit.coef[fit.ok], 2, atol=0.02)


@pytest.mark.parametrize("size", [50, 10_001])
def test_temporary_memory_is_under_four_times_input_size(size):
    X, y = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((10**6, 3), (10**6,)))
    program = (
        jax.jit(functools.partial(jaxtls.tls, noise="equal", window=size)).lower(X, y).compile()
    )
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.argument_size_in_bytes


def test_exponential_window_keeps_fit_across_long_gap_and_resumes(rng, dtype):
    x = rng.normal(size=30_000).astype(dtype)
    y = (np.where(np.arange(len(x)) < 200, 2, -3) * x + 0.1 * rng.normal(size=len(x))).astype(dtype)
    y[200:29_900] = np.nan
    window, rtol = Exponential(10), 1000 * np.finfo(dtype).eps
    fit = jaxtls.ols(x, y, window=window)
    for field in (fit.coef[:, 0], fit.stderr[:, 0], fit.count):
        np.testing.assert_allclose(field[200:29_900], field[199], rtol)
    for end in (199, 29_905, 29_999):
        assert_matches(
            index_batch(fit, end),
            refit_window(reference.ols, x.astype(float), y, window, end),
            rtol,
        )


def test_exponential_window_has_unbiased_variance_and_nominal_coverage(rng):
    X = rng.normal(size=(4000, 200, 2))
    y = X @ [1, -2] + 3 + 0.2 * rng.normal(size=(4000, 200))
    fit = jaxtls.tls(
        X + 0.2 * rng.normal(size=X.shape), y, noise="equal", window=Exponential(10, 100)
    )
    lower, upper = fit.conf_int()
    np.testing.assert_allclose(np.mean(fit.sigma**2), 0.04, rtol=0.02)
    np.testing.assert_allclose(
        ((lower < [1, -2]) & (upper > [1, -2])).mean(axis=0), 0.95, atol=0.02
    )


def test_windowed_covariance_matches_pandas_and_can_be_fitted(rng):
    X, y = simulate_data(rng, n=60, p=1)
    state, dataframe = jaxtls.covariance(X, y, window=8), pd.DataFrame(np.column_stack([X, y]))
    np.testing.assert_allclose(
        state.matrix, dataframe.rolling(8).cov().to_numpy().reshape(-1, 2, 2), 1e-10
    )
    np.testing.assert_allclose(state.mean, dataframe.rolling(8).mean(), 1e-13)
    assert_same_fits(jaxtls.ols(state), jaxtls.ols(X, y, window=8))
    discounted = jaxtls.covariance(X, y, window=Exponential(7)).matrix
    np.testing.assert_allclose(
        discounted, dataframe.ewm(halflife=7).cov().to_numpy().reshape(-1, 2, 2), 1e-10
    )


@pytest.mark.parametrize("xp", [np, jnp])
def test_predictions_are_causal_by_default(rng, xp):
    X, y = simulate_data(rng, (2,), n=33, p=2)
    fit = jaxtls.ols(X[:, :30], y[:, :30], window=Sliding(10, step=3))
    for ahead in (None, 0, 4):
        expected = np.full((2, 33), np.nan)
        for t in range(33):
            for k in np.flatnonzero(fit.rows <= t - (1 if ahead is None else ahead))[-1:]:
                expected[:, t] = (X[:, t] * fit.coef[:, k]).sum(axis=1) + fit.intercept[:, k]
        np.testing.assert_allclose(fit.predict(xp.asarray(X), ahead), expected, 1e-5)
        np.testing.assert_allclose(fit.residuals(xp.asarray(X), y, ahead), y - expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make_window", "hint"),
    [
        (lambda: 0, "positive integer"),
        (lambda: True, "positive integer"),
        (lambda: 2.0, "positive integer"),
        (lambda: "1h", "number of rows"),
        (lambda: Sliding(5, step=-1), "step must be a positive integer"),
        (lambda: Sliding(5, min_count=6), "min_count=6"),
        (lambda: Expanding(1.5), "step must be a positive integer"),
        (lambda: Exponential(np.nan), "halflife must be a positive number"),
    ],
)
def test_invalid_windows_raise_with_hint(make_window, hint):
    with pytest.raises(ValueError, match=hint):
        jaxtls.ols(np.ones(9), np.ones(9), window=make_window())
