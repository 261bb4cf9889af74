"""Principal component regression against published results and the reference refitting loop."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxtls
from jaxtls import Status
from tests import reference
from tests.support.assertions import assert_each_matches, assert_matches, index_batch
from tests.support.datasets import load_expected, load_table
from tests.support.execution import override_config
from tests.support.simulation import simulate_collinear_data


@pytest.mark.parametrize(
    ("p", "options"),
    [
        (1, {}),
        (4, {"scale": False, "pool": False, "intercept": False}),
        (9, {"alpha": 0.2}),
        (27, {"rank": 11}),
    ],
)
def test_pcr_matches_reference(rng, p, options):
    X, y = simulate_collinear_data(rng, (12,), 60, p)
    weights = rng.uniform(0.5, 2, y.shape)
    X[1, ::3, 0], weights[2, :9] = np.nan, 0
    fit = jaxtls.pcr(X, y, weights=weights, cov=True, **options)
    assert fit.ok.all()
    assert_each_matches(fit, lambda i: reference.pcr(X[i], y[i], weights=weights[i], **options))


@given(st.integers(0, 2**32 - 1))
def test_pcr_is_invariant_to_column_scale_and_order(seed):
    rng = np.random.default_rng(seed)
    (X, y), order = simulate_collinear_data(rng, (), 40, 3), rng.permutation(3)
    column_scales = 10 ** rng.uniform(-9, 9, 3)
    fit, transformed_fit = jaxtls.pcr(X, y), jaxtls.pcr(X[:, order] * column_scales, y)
    assert_matches(fit, reference.pcr(X, y))
    np.testing.assert_allclose(transformed_fit.coef * column_scales, fit.coef[order], rtol=1e-8)


def test_lawson_hanson_example_matches_published_results():
    dataframe, expected = load_table("lawson_hanson"), load_expected("lawson_hanson")
    X, y, published = dataframe.iloc[:, :5], dataframe["b"], expected["published"]
    options = {"scale": False, "intercept": False}
    fit = jaxtls.pcr(X, y, **options)
    assert fit.kept.tolist() == [True, True, True, False, False]
    np.testing.assert_allclose(fit.singular_values, published["singular_values"], rtol=1e-4)
    np.testing.assert_allclose(fit.coef, published["solution_rank_3"], rtol=1e-5)
    np.testing.assert_allclose(fit.sigma, published["sigma_rank_0_to_5"][3], rtol=2e-4)
    fit = jaxtls.pcr(X, y, rank=4, pool=False, **options)
    np.testing.assert_allclose(fit.coef, published["solution_rank_4"], rtol=1e-5)
    full_model_f = expected["computed_here"]["component_F_against_full_model"]
    np.testing.assert_allclose(fit.f_statistic, full_model_f, rtol=1e-6)


@pytest.mark.parametrize("estimator", ["pcr", "stepwise"])
def test_linthurst_selection_matches_reference(estimator):
    dataframe = load_table("linthurst")
    X, y = dataframe.iloc[:, 3:], dataframe["biomass"]
    expected = getattr(reference, estimator)(X.to_numpy(float), y.to_numpy(float))
    assert 1 < expected.rank < 14
    assert_matches(getattr(jaxtls, estimator)(X, y, cov=True), expected)


def test_yarn_spectra_with_more_columns_than_rows_match_reference():
    dataframe = load_table("yarn_pcr")
    X, y = dataframe.iloc[:, 1:].to_numpy(), dataframe["density"].to_numpy()
    assert_matches(jaxtls.pcr(X, y, rank=6, scale=False), reference.pcr(X, y, rank=6, scale=False))


def test_significant_component_with_small_singular_value_is_kept(dtype):
    basis = scipy.linalg.hadamard(8) / 8**0.5
    X, y = basis[:, :3] * [10, 1, 0.1], basis[:, :4] @ [5, 0.05, 3, 0.2]
    fit = jaxtls.pcr(X.astype(dtype), y.astype(dtype), scale=False, intercept=False)
    assert fit.kept.tolist() == [True, False, True]
    np.testing.assert_allclose(fit.coef, [0.5, 0, 30], rtol=1e-5, atol=1e-6)
    pooled_f = [25 * 7 / 9.0425, 0.0025 * 5 / 0.04, 9 * 6 / 0.0425]
    np.testing.assert_allclose(fit.f_statistic, pooled_f, rtol=1e-4)


def test_degenerate_inputs_give_expected_status_and_rank(rng, dtype):
    X = np.tile(rng.normal(size=(20, 3)), (8, 1, 1))
    y = np.tile(X[0] @ [1, 2, 3] + 4, (8, 1))
    X[1, :, 2], X[2, :, 2] = X[1, :, 0], 0.7
    y[1:3] = X[1:3] @ [1, 2, 1]
    y[3] = 5
    y[4] = scipy.linalg.null_space(np.column_stack([X[4], np.ones(20)]).T)[:, 0]
    y[5, 3:], y[6], y[7, 0] = np.nan, np.nan, np.inf
    fit = jaxtls.pcr(X.astype(dtype), y.astype(dtype))
    assert fit.status.tolist() == [Status.OK] * 6 + [Status.TOO_FEW_ROWS, Status.BAD_VALUE]
    assert fit.rank.tolist() == fit.kept.sum(axis=1).tolist() == [3, 2, 2, 0, 0, 2, 0, 0]
    expected = [[1, 2, 3], [1, 2, 1], [1, 2, 0], [0, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(fit.coef[:5], expected, rtol=1e-5)
    assert fit.intercept[3] == 5
    # With zero degrees of freedom, no component is tested and the fit interpolates the rows.
    assert np.isnan(fit.stderr[5]).all()
    np.testing.assert_allclose(index_batch(fit, 5).predict(X[5, :3]), y[5, :3], rtol=1e-5)
    assert np.isnan(fit.singular_values[6:]).all()


FALSE_POSITIVE_RATES = {
    (15, 10): (0.101, 0.050),
    (30, 5): (0.054, 0.049),
    (30, 20): (0.091, 0.051),
    (200, 10): (0.051, 0.050),
    (200, 50): (0.059, 0.050),
    (2000, 10): (0.049, 0.049),
}


@pytest.mark.parametrize("pool", [True, False])
def test_false_positive_rates_match_expected(rng, pool):
    for (n, p), rates in FALSE_POSITIVE_RATES.items():
        # Pad with zero columns and NaN rows, so that all cases share one compiled shape.
        X = np.pad(rng.normal(size=(n, p)), ((0, 2000 - n), (0, 50 - p)))
        y = np.full((8000, 2000), np.nan, np.float32)
        y[:, :n] = rng.normal(size=(8000, n))
        fit = jaxtls.pcr(X.astype(np.float32), y, alpha=0.05, pool=pool)
        assert fit.rank.mean() / p == pytest.approx(rates[not pool], abs=0.01)


@pytest.mark.parametrize("alpha", [1e-12, 0.5])
def test_selection_threshold_matches_t_quantile(dtype, alpha):
    row_counts = np.array([3, 4, 12, 100, 3000])
    x, y = np.full((2, 2, 5, 3000), np.nan)
    for i, n in enumerate(row_counts):
        t = scipy.stats.t.isf(alpha / 2, n - 1) * np.array([[0.9999], [1.0001]])
        x[:, i, :n], y[:, i, :n] = np.eye(n)[0], np.where(np.arange(n) == 0, t, 1)
    fit = jaxtls.pcr(x[..., None].astype(dtype), y.astype(dtype), alpha=alpha, intercept=False)
    # In float32, `t` at the smallest row counts is so large that the fit counts as perfect.
    is_tested = row_counts > (4 if dtype is np.float32 and alpha < 0.5 else 0)
    assert fit.rank[:, is_tested].tolist() == [[0] * is_tested.sum(), [1] * is_tested.sum()]


def test_default_screens_ill_conditioned_components_at_bonferroni_level(dtype):
    basis, cases = scipy.linalg.hadamard(16)[:, 1:] / 4, []
    for screened_count in (1, 2, 3):
        singular_values = np.where(np.arange(4) < 4 - screened_count, 1 / 29, 1 / 31)
        singular_values *= [29, 0.999, 0.998, 0.997]
        t = scipy.stats.t.isf(0.025 / screened_count, 11)
        # The third component is always insignificant, and must not be pooled into the test.
        for factor in (0.9999, 1.0001):
            y = basis[:, :5] @ [50, 20, 0.1, factor * t, 11**0.5] + 1
            cases.append((basis[:, :4] * singular_values, y))
    X, y = (np.array(arrays, dtype) for arrays in zip(*cases, strict=True))
    fit = jaxtls.pcr(X, y, scale=False)
    assert fit.kept.tolist() == [[True, True, False, False], [True, True, False, True]] * 3
    assert_each_matches(fit, lambda i: reference.pcr(*cases[i], scale=False), 1e-3)


def sample_harmonics(rng, cap_degrees):
    """Return the 35 real spherical harmonics of degrees 1 to 5, at 100 points in a polar cap."""
    colatitude = np.arccos(rng.uniform(np.cos(np.radians(cap_degrees)), 1, 100))
    longitude, columns = rng.uniform(0, 2 * np.pi, 100), []
    for n in range(1, 6):
        for m in range(n + 1):
            value = scipy.special.sph_harm_y(n, m, colatitude, longitude) * (4 * np.pi) ** 0.5
            columns += [value.real * 2**0.5, value.imag * 2**0.5] if m else [value.real]
    return np.column_stack(columns)


def eliminate_at_five_percent(X, y):
    """Return the slopes of each channel of `y (channels, n)`, with every test at the 5% level."""
    X, y = X - X.mean(axis=0), y - y.mean(axis=1, keepdims=True)
    norms, dof = np.linalg.norm(X, axis=0), len(X) - 1 - np.arange(X.shape[1], 0, -1)
    U, s, Vt = np.linalg.svd(X / norms, full_matrices=False)
    projections = y @ U
    squares = np.sort(projections**2)
    rss = np.vecdot(y, y)[:, None] - np.cumsum(squares[:, ::-1], axis=1)[:, ::-1]
    is_significant = squares * dof / rss > scipy.stats.f.isf(0.05, 1, dof)
    kept = projections**2 >= np.where(is_significant, squares, np.inf).min(axis=1, keepdims=True)
    return (kept * projections / s) @ Vt / norms


@pytest.mark.parametrize("cap_degrees", [40, 90, 180])
def test_default_avoids_wild_fits_without_larger_prediction_error(rng, plans, cap_degrees):
    X, degrees = sample_harmonics(rng, cap_degrees), np.repeat(np.arange(1, 6), np.arange(3, 12, 2))
    coef = rng.normal(size=(2000, 35)) / degrees**2
    y = coef @ X.T + 0.1 * rng.normal(size=(2000, 100))
    with override_config(min_shared_design_products=0):
        fit = jaxtls.pcr(X, y)
    assert plans[0].shares_design
    assert_matches(index_batch(fit, 0), reference.pcr(X, y[0]), 1e-7)

    errors = np.array([fit.coef, eliminate_at_five_percent(X, y)]) - coef
    is_wild = np.linalg.norm(errors + coef, axis=2) > 100 * np.linalg.norm(coef, axis=1)
    assert is_wild[0].mean() < 0.05
    assert (is_wild[1].mean() > 0.2) == (cap_degrees == 40)
    prediction_errors = np.linalg.norm(errors @ (X - X.mean(axis=0)).T, axis=2)
    error, unscreened_error = np.median(prediction_errors, axis=1)
    assert error <= unscreened_error * (1 + 1e-9)
