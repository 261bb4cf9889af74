"""Total least squares against the reference, on generic and degenerate problems."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtls
from jaxtls import Correlated, Status
from tests import reference
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.execution import parametrize_kernels
from tests.support.simulation import simulate_data

seeds = st.integers(0, 2**32 - 1)


def fit_weighted_tls(X, y, noise, weights=None):
    """Return the TLS fit of 40 rows, always weighted so that tests share one compiled kernel."""
    return jaxtls.tls(
        X, y, noise=noise, weights=np.ones(40) if weights is None else weights, cov=True
    )


@pytest.mark.parametrize(
    "noise",
    [
        "standardize",
        [1, 1, 1, 1],
        [0.5, 1, 2, 0.25],
        [1, 0, 1, 3],
        [0, 0, 0, 1],
        [1, 2, 1, 0],
        np.array([[2, 1, 0, 0.5], [1, 3, 0, 0], [0, 0, 0, 0], [0.5, 0, 0, 1]]),
    ],
    ids=["standardize", "equal", "Deming", "mixed", "exact X", "exact y", "correlated"],
)
@parametrize_kernels("default", "cpu", "gpu")
def test_every_noise_form_matches_reference_with_weights_and_gaps(rng, noise):
    X, y = simulate_data(rng)
    weights = rng.uniform(0.1, 10, 40)
    X[0, 1], y[5], weights[6], weights[7] = np.nan, np.nan, 0, np.nan
    fit = fit_weighted_tls(X, y, Correlated(noise) if np.ndim(noise) == 2 else noise, weights)
    assert fit.status == Status.OK
    assert fit.count == 36
    assert_matches(fit, reference.tls(X, y, noise, weights))


@pytest.mark.parametrize(
    ("n", "p", "output_count", "intercept"),
    [
        (9, 1, None, False),
        (2100, 5, None, True),
        (130, 2, 3, True),
        (77, 9, None, True),
        (1100, 20, 2, False),
    ],
)
def test_kernels_match_reference_across_row_and_column_counts(rng, n, p, output_count, intercept):
    X, y = simulate_data(rng, (3,), n, p, output_count, noise_std=0.05)
    X[1, ::7, 0] = np.nan
    fit = jaxtls.tls(
        X, y, noise="equal", intercept=intercept, multi_output=bool(output_count), cov=True
    )
    for i in range(3):
        assert_matches(index_batch(fit, i), reference.tls(X[i], y[i], "equal", intercept=intercept))


@given(seeds, st.floats(-4, 0.5))
@parametrize_kernels("default", "cpu", "gpu")
def test_solution_matches_svd_at_any_noise_std(seed, log_noise_std):
    X, y = simulate_data(np.random.default_rng(seed), noise_std=10**log_noise_std)
    assert_matches(fit_weighted_tls(X, y, np.ones(4)), reference.tls(X, y, "equal"), 1e-8)


@given(seeds, st.integers(0, 2))
@parametrize_kernels("default", "cpu")
def test_swapping_regressor_with_y_preserves_hyperplane(seed, column):
    rng = np.random.default_rng(seed)
    Z, noise = np.column_stack(simulate_data(rng)), rng.uniform(0.5, 2, 4)
    order = np.arange(4)
    order[[column, 3]] = 3, column
    fit = fit_weighted_tls(Z[:, :3], Z[:, 3], noise)
    swapped_fit = fit_weighted_tls(Z[:, order[:3]], Z[:, column], noise[order])
    plane = np.append(np.append(swapped_fit.coef, -1)[order], swapped_fit.intercept)
    np.testing.assert_allclose(plane / -plane[3], [*fit.coef, -1, fit.intercept], rtol=1e-10)
    np.testing.assert_allclose(swapped_fit.sigma, fit.sigma, rtol=1e-11)


@given(seeds, st.lists(st.integers(-100, 100), min_size=5, max_size=5))
@parametrize_kernels("default", "cpu", "gpu")
def test_fit_is_equivariant_to_column_and_noise_scales(seed, exponents):
    X, y = simulate_data(np.random.default_rng(seed))
    column_scales, noise_scale = 10.0 ** np.array(exponents[:4]), 10.0 ** exponents[4]
    fit = fit_weighted_tls(X, y, np.ones(4))
    scaled_fit = fit_weighted_tls(
        X * column_scales[:3], y * column_scales[3], column_scales * noise_scale
    )
    assert scaled_fit.status == fit.status
    for name in ("coef", "stderr"):
        np.testing.assert_allclose(
            getattr(scaled_fit, name) * column_scales[:3] / column_scales[3],
            getattr(fit, name),
            1e-10,
        )
    np.testing.assert_allclose(scaled_fit.sigma * noise_scale, fit.sigma, 1e-10)


@parametrize_kernels("default", "cpu", "gpu")
def test_noise_only_in_y_matches_ols(rng):
    X, y = simulate_data(rng)
    assert_matches(fit_weighted_tls(X, y, [0, 0, 0, 1]), reference.ols(X, y))


@parametrize_kernels("default", "cpu", "gpu")
def test_statuses_are_assigned_per_fit(rng):
    """Also check that the invalid fits of the batch do not affect the valid one."""
    X, y = simulate_data(rng, (12,))
    noise, weights = np.ones((12, 4)), np.ones((12, 40))
    X[1, 3, 0] = np.inf
    weights[2, 0] = -1
    noise[3, 1] = -1
    y[4] = np.nan
    y[5, 3:] = np.nan
    X[6, :, 0], noise[6, 0] = 7, 0
    noise[7] = 0
    X[8, :, 1] = 0.7
    X[9], y[9] = 0, 0
    y[10, 4:] = np.nan
    X[11], y[11] = rng.normal(size=(40, 3)), rng.normal(size=40)
    fit = jaxtls.tls(X, y, noise=noise, weights=weights, cov=True)
    expected = ["OK", *["BAD_VALUE"] * 3, *["TOO_FEW_ROWS"] * 2, *["NO_SOLUTION"] * 2]
    expected += [*["NONGENERIC"] * 2, *["WEAK"] * 2]
    assert [Status(code).name for code in fit.status] == expected
    assert_same_fits(index_batch(fit, 0), fit_weighted_tls(X[0], y[0], noise[0]), 1e-13)
    for name in ("coef", "intercept", "stderr", "intercept_stderr", "sigma", "r2", "cov"):
        assert np.isnan(getattr(fit, name)[1:8]).all()
    assert np.isfinite(fit.coef[8:]).all()
    assert fit.dof[10] == 0
    assert np.isnan(fit.stderr[10]).all()
    np.testing.assert_allclose(fit.coef[8], reference.minimum_norm_tls(X[8], y[8], 2), atol=1e-12)


@parametrize_kernels("default", "cpu", "gpu")
def test_invalid_noise_covariance_has_status_bad_value(rng):
    asymmetric, indefinite = np.eye(4), np.eye(4)
    asymmetric[0, 1] = 0.5
    indefinite[:3, :3] = [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]
    for matrix in (asymmetric, indefinite, -np.eye(4), np.full((4, 4), np.nan)):
        assert fit_weighted_tls(*simulate_data(rng), Correlated(matrix)).status == Status.BAD_VALUE


@parametrize_kernels("default", "cpu", "gpu")
def test_perfect_fit_has_status_ok(rng):
    X, _ = simulate_data(rng)
    fit = fit_weighted_tls(X, X @ [1, 2, 3] + 4, np.ones(4))
    assert fit.ok
    np.testing.assert_allclose([*fit.coef, fit.intercept, fit.r2], [1, 2, 3, 4, 1], rtol=1e-13)
    assert max(fit.sigma, *fit.stderr) < 1e-14


@parametrize_kernels("default", "cpu")
def test_duplicate_columns_get_equal_coefficients():
    x = np.arange(1, 21)
    fit = jaxtls.tls(np.column_stack([x, x]), 2 * x, noise="equal")
    assert (fit.status, fit.rank) == (Status.NONGENERIC, 1)
    np.testing.assert_allclose(fit.coef, [1, 1], rtol=1e-13)


@parametrize_kernels("default", "cpu")
def test_nonexistent_solution_gives_zero_coefficient():
    fit = jaxtls.tls([1, -1, 1, -1], [2, 2, -2, -2], noise="equal")
    assert (fit.status, fit.coef[0]) == (Status.NONGENERIC, 0)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (np.linalg.cholesky(np.eye(3) + 8 / 3).T, [0.5, 0.5]),
        (np.array([[2, 0, 2], [0, 0.1, 0], [0, 0, 1]]), [1.13278222, 0]),
    ],
    ids=["many solutions", "none"],
)
@parametrize_kernels("default", "cpu", "gpu")
def test_nongeneric_problems_are_solved_at_lower_rank(rows, expected):
    fit = jaxtls.tls(rows[:, :2], rows[:, 2], noise="equal", intercept=False)
    assert (fit.status, fit.rank) == (Status.NONGENERIC, 1)
    np.testing.assert_allclose(fit.coef, expected, atol=1e-8)


def test_fallback_solves_nongeneric_fits_across_tiles(rng):
    X, y = simulate_data(rng, (20_011,), n=16, p=2)
    nongeneric_indices = rng.choice(len(X), 700, replace=False)
    X[nongeneric_indices, :, 0] = 0.7
    fit = jaxtls.tls(X, y, noise="equal")
    assert set(np.flatnonzero(fit.status == Status.NONGENERIC)) == set(nongeneric_indices)
    for i in (*nongeneric_indices[::20], *range(0, len(X), 500), len(X) - 1):
        expected = reference.minimum_norm_tls(X[i], y[i], 1 if i in nongeneric_indices else 2)
        np.testing.assert_allclose(fit.coef[i], expected, atol=1e-10)


def test_slowly_converging_fits_in_large_batch_match_reference(rng):
    X, y = simulate_data(rng, (600,), n=16, p=2, noise_std=1.5)
    fit = jaxtls.tls(X, y, noise="equal")
    expected = np.array(
        [reference.tls(*dataset, "equal").coef for dataset in zip(X, y, strict=True)]
    )
    np.testing.assert_allclose(fit.coef, expected, 1e-6)
