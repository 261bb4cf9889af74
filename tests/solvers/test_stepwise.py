"""Stepwise regression against published results and the reference refitting loop."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxtls
from jaxtls import Status
from tests import reference
from tests.reference.selection import compute_joint_pvalue
from tests.support.assertions import assert_each_matches, assert_matches
from tests.support.datasets import load_expected, load_table
from tests.support.execution import parametrize_kernels
from tests.support.simulation import simulate_collinear_data


@pytest.mark.parametrize(
    ("n", "p", "options"),
    [
        (60, 9, {"force": [7, 2], "intercept": False}),
        (20, 27, {"alpha_enter": 0.03, "alpha_remove": 0.03}),
    ],
)
def test_stepwise_matches_reference(rng, n, p, options):
    X, y = simulate_collinear_data(rng, (12,), n, p)
    weights = rng.uniform(0.5, 2, y.shape)
    X[1, ::5, 0], weights[2, :3] = np.nan, 0
    fit = jaxtls.stepwise(X, y, weights=weights, cov=True, **options)
    assert fit.ok.all()
    assert (fit.coef[~fit.kept] == 0).all()
    assert_each_matches(
        fit, lambda i: reference.stepwise(X[i], y[i], weights=weights[i], **options)
    )


@given(st.integers(0, 2**32 - 1))
def test_proxy_column_is_added_then_removed_as_in_reference(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(13, 4))
    y = X[:, :2].sum(axis=1) + 0.05 * rng.normal(size=13)
    X[:, 3] = X[:, :2].sum(axis=1) + 0.4 * X[:, 3]
    assert_matches(jaxtls.stepwise(X, y), reference.stepwise(X, y))


def test_hald_cement_matches_published_results():
    dataframe, published = load_table("hald_cement"), load_expected("hald_cement")["published"]
    X, y = dataframe.iloc[:, :4], dataframe["y"]
    fit = jaxtls.stepwise(X, y, alpha_enter=0.06)
    assert fit.kept.tolist() == [True, True, False, False]
    actual = [[fit.intercept, *fit.coef[:2]], [fit.intercept_stderr, *fit.stderr[:2]]]
    np.testing.assert_allclose(
        actual, [published["final_coef_1_x1_x2"], published["final_se"]], 3e-5
    )

    fit = jaxtls.stepwise(X, y)
    assert X.columns[fit.kept].tolist() == published["enter_0.05_selected"]
    actual = [fit.intercept, fit.sigma**2 * fit.dof, fit.sigma]
    np.testing.assert_allclose(actual, published["enter_0.05_intercept_rss_rmse"], 3e-5)


def test_degenerate_inputs_give_expected_status_and_selection(rng, dtype):
    basis = scipy.linalg.hadamard(16)[1:].T
    X = np.tile(basis[:, :3], (8, 1, 1)).astype(float)
    y = np.tile(basis[:, 5], (8, 1)).astype(float)
    # Two identical columns.
    X[1, :, 1] = X[1, :, 2] = rng.normal(size=16)
    y[1] += 9 * X[1, :, 1]
    # F is twice as large for the second column, and both p-values are about 0.
    for i, f_statistic in ((2, 1e4), (3, 1e8)):
        y[i] = basis[:, 0]
        X[i, :, :2] = basis[:, :1] + basis[:, 1:2] * (14 / f_statistic) ** 0.5 * np.array(
            [1, 0.5**0.5]
        )
        X[i, :, 0] += 1e-3 * f_statistic**-0.5 * basis[:, 3]
        y[i] += (14 / f_statistic) ** 0.5 * basis[:, 4] * 3
    # A perfect fit, a constant y, no complete rows, and an infinite value.
    X[4] = rng.normal(size=(16, 3))
    y[4], y[5], y[6], y[7, 0] = X[4] @ [2, 0, -1] + 3, 0.7, np.nan, np.inf
    fit = jaxtls.stepwise(X.astype(dtype), y.astype(dtype))
    assert fit.status.tolist() == [Status.OK] * 6 + [Status.TOO_FEW_ROWS, Status.BAD_VALUE]
    kept = [np.flatnonzero(mask).tolist() for mask in fit.kept]
    assert kept == [[], [1], [1], [1], [0, 2], [], [], []]
    np.testing.assert_allclose(fit.coef[4], [2, 0, -1], rtol=1e-5)
    # The duplicate has no entry statistics, and a perfect fit leaves nothing to explain.
    for values in (fit.entry_coef, fit.stderr, fit.pvalue):
        assert np.isnan(values[1]).tolist() == [False, False, True]
        assert np.isnan(values[6:]).all()
    assert fit.entry_coef[4, 1] == 0
    assert fit.stderr[4, 1] < 1e-5


def test_forced_column_is_kept_unless_collinear(rng):
    X, y = rng.normal(size=(13, 4)), rng.normal(size=13)
    X[:, 3] = 2 * X[:, 0]
    assert jaxtls.stepwise(X, y, force=[0, 1, -1]).kept.tolist() == [True, True, False, False]


def test_entry_statistics_are_nan_without_degrees_of_freedom(rng):
    X, y = rng.normal(size=(13, 4)), rng.normal(size=13)
    y[4:] = np.nan
    fit = jaxtls.stepwise(X, y, force=[0, 1, -1])
    assert fit.ok
    assert np.isnan([fit.entry_coef[2], *fit.stderr]).all()
    X[:, 3] = X[:, 0] - X[:, 1]
    fit = jaxtls.stepwise(X, y, force=[0, 1, -1])
    assert fit.ok
    expected = np.linalg.solve(np.column_stack([X[:4, :3], np.ones(4)]), y[:4])
    np.testing.assert_allclose(fit.entry_coef[2:], [expected[2], np.nan])
    assert np.isnan(fit.stderr).tolist() == [False, False, True, True]


def test_dropped_column_has_pvalue_and_interval_of_its_entry(rng):
    X = rng.normal(size=(13, 4))
    y = 3 * X[:, 0] + rng.normal(size=13)
    fit = jaxtls.stepwise(X, y)
    assert not fit.kept.all()
    for j in np.flatnonzero(~fit.kept):
        entry = reference.ols(X[:, [*np.flatnonzero(fit.kept), j]], y)
        coef, stderr, t = entry.coef[-1], entry.stderr[-1], scipy.stats.t(entry.dof)
        interval = coef + stderr * np.array(t.interval(0.95))
        expected = [0, stderr, 2 * t.sf(abs(coef) / stderr), *interval]
        np.testing.assert_allclose(fit.to_frame().iloc[j], expected)


# The simulations below share one compiled shape.
SIMULATION_SHAPE = 2000, 200, 4


@pytest.mark.parametrize("correlation", [0, 0.5])
@pytest.mark.parametrize("effect", range(6))
def test_intervals_cover_effects_of_up_to_five_standard_errors(rng, effect, correlation):
    X = rng.normal(size=SIMULATION_SHAPE)
    X += (correlation / (1 - correlation)) ** 0.5 * rng.normal(size=X[..., :1].shape)
    centered = X - X.mean(axis=1, keepdims=True)
    stderr = np.linalg.inv(centered.mT @ centered).diagonal(axis1=1, axis2=2) ** 0.5
    coef = stderr * [effect, 10, 10, 0]
    fit = jaxtls.stepwise(X, np.matvec(X, coef) + rng.normal(size=X.shape[:2]))
    lower, upper = fit.conf_int()
    assert ((lower <= coef) & (coef <= upper)).mean(axis=0).min() >= 0.88
    assert fit.ok.all()


@pytest.mark.parametrize("twin_difference", [1e-2, 1e-6])
def test_twin_sensors_are_both_selected_or_status_is_weak(rng, twin_difference):
    X = rng.normal(size=SIMULATION_SHAPE)
    X[..., 1] = X[..., 0] + twin_difference * X[..., 1]
    y = 0.3 / twin_difference * (X[..., 0] - X[..., 1]) + 0.03 * rng.normal(size=X.shape[:2])
    fit = jaxtls.stepwise(X, y)
    has_pair = fit.kept[:, :2].all(axis=1)
    assert has_pair.mean() < 0.5
    np.testing.assert_array_equal(fit.status, np.where(has_pair, Status.OK, Status.WEAK))


@parametrize_kernels("default", "gpu")
def test_weak_status_matches_joint_f_test_at_any_rank_and_row_count(rng, dtype, kernels):
    row_counts = rng.integers(8, 17, 200)
    X = rng.normal(size=(200, 16, 3))
    X[..., 1] = X[..., 0] + 0.01 * X[..., 1]
    X[0::4, :, 2], X[1::4, :, 2] = 0.7, 2 * X[1::4, :, 0]
    X[0::8] = X[0::8, :, ::-1]
    is_varying = np.ptp(X, axis=1) > 0
    coef = np.where(is_varying[:, :1], [100, -100, 0], [0, -100, 100])
    noise_std = np.geomspace(0.01, 2, 200)[:, None]
    y = np.matvec(X, coef) + noise_std * rng.normal(size=(200, 16))
    y[np.arange(16) >= row_counts[:, None]] = np.nan
    # Batches of 8 reuse the program of the degenerate inputs.
    fits = map(
        jaxtls.stepwise, np.split(X.astype(dtype), 25), np.split(y.astype(dtype), 25), strict=True
    )
    fit = jax.tree.map(lambda *leaves: np.concatenate(leaves), *fits)
    expected = [
        fit.rank[i] < np.linalg.matrix_rank(X[i] - X[i, 0], 1e-10)
        and compute_joint_pvalue(X[i, :n], y[i, :n], fit.kept[i]) < 1e-6
        for i, n in enumerate(row_counts)
    ]
    assert 50 < sum(expected) < 150
    np.testing.assert_array_equal(fit.status, np.where(expected, Status.WEAK, Status.OK))
