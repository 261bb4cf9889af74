"""Records with so many columns that their factorizations work on blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtls
from tests import reference
from tests.execution.test_plan import make_ols_plan
from tests.support.assertions import assert_matches, index_batch
from tests.support.execution import override_chunk_bytes
from tests.support.simulation import simulate_data


@pytest.mark.parametrize("shape", [(4200, 1024), (2500, 2047)])
def test_wide_record_is_one_chunk_with_little_padding(shape):
    layout = make_ols_plan(shape).chunks
    assert layout.row_partition is None
    assert layout.row_padding <= shape[0] / 16


def test_row_partition_of_wide_record_has_more_rows_than_columns(rng, plans):
    X, y = simulate_data(rng, n=2200, p=130)
    with override_chunk_bytes(1600):
        fit = jaxtls.ols(X, y)
    assert plans[0].chunks.row_partition.part_count == 2
    assert_matches(fit, reference.ols(X, y), 1e-11)


def test_rank_deficient_wide_records_have_minimum_norm_solutions(rng):
    X, y = simulate_data(rng, (3,), n=200, p=140)
    X[0, :, 70] = X[0, :, 3] - X[0, :, 139]
    X[1] = X[1, :, :20] @ rng.normal(size=(20, 140))
    y[2, 50:] = np.nan
    fit = jaxtls.ols(X, y)
    assert (fit.status == jaxtls.Status.RANK_DEFICIENT).all()
    assert fit.rank.tolist() == [139, 20, 49]
    for i in range(2):
        assert_matches(index_batch(fit, i), reference.ols(X[i], y[i], rank=fit.rank[i]), 1e-10)
    centered = (a - a.mean(axis=0) for a in (X[2, :50], y[2, :50]))
    np.testing.assert_allclose(fit.coef[2], np.linalg.lstsq(*centered)[0], 0, 1e-11)


def solve_by_lstsq(X, y, weights, intercept):
    """Return the minimum-norm slopes and the intercept for the complete rows."""
    is_used = ~np.isnan(y) & (weights > 0)
    X, y, weights = X[is_used], y[is_used], weights[is_used]
    x_mean, y_mean = (intercept * np.average(a, 0, weights) for a in (X, y))
    scale = np.sqrt(weights)
    coef = np.linalg.lstsq(scale[:, None] * (X - x_mean), scale * (y - y_mean), 1e-11)[0]
    return coef, y_mean - x_mean @ coef


@pytest.mark.parametrize("intercept", [True, False])
def test_underdetermined_record_is_interpolated_with_minimum_norm(rng, intercept):
    (X, y), weights = simulate_data(rng, n=20, p=2000), rng.uniform(0.5, 2, 20)
    X[:, 7], y[0], weights[3] = 0.7, np.nan, 0
    fit = jaxtls.ols(X, y, weights=weights, intercept=intercept)
    coef, expected_intercept = solve_by_lstsq(X, y, weights, intercept)
    np.testing.assert_allclose(fit.coef, coef, 0, 1e-12 * np.abs(coef).max())
    np.testing.assert_allclose(fit.intercept, expected_intercept, 1e-11)
    assert (fit.count, fit.rank, fit.dof, fit.r2) == (18, 18 - intercept, 0, 1)
    assert fit.status == jaxtls.Status.RANK_DEFICIENT
    assert np.isnan([*fit.stderr, fit.sigma, fit.intercept_stderr]).all()


def test_dependent_or_invalid_underdetermined_records_use_fallback(rng, x64):
    X, y = simulate_data(rng, (4,), n=20, p=64)
    X[1, 5], X[2, 3, 3], y[3] = X[1, 4], np.inf, np.nan
    fit = jax.jit(jaxtls.ols)(jnp.asarray(X), jnp.asarray(y))
    assert fit.rank.tolist() == [19, 18, 0, 0]
    assert fit.status[2:].tolist() == [jaxtls.Status.BAD_VALUE, jaxtls.Status.TOO_FEW_ROWS]
    for i in range(2):
        expected, _ = solve_by_lstsq(X[i], y[i], np.ones(20), intercept=True)
        np.testing.assert_allclose(fit.coef[i], expected, 0, 1e-11)
