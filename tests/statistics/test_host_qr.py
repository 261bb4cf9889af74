"""The summary of one fit on the host."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxtls._statistics.host_qr import summarize_on_host
from tests.statistics.records import assert_summary_matches, summarize_record


@pytest.fixture
def record(rng):
    return rng.normal(100, 1, (20, 3))


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("case", ["plain", "gaps", "constant_y", "close_fit"])
def test_summary_matches_numpy(rng, record, fit_intercept, is_weighted, case):
    weights = rng.uniform(0.5, 2, 20)
    match case:
        case "gaps":
            record[0, 1], record[4, 2], weights[1], weights[7] = np.nan, np.nan, 0, np.nan
        case "constant_y":
            record[:, 2] = 0.7
        case "close_fit":
            record[:, 2] = record[:, :2] @ [1, 2] + 1e-6 * rng.normal(size=20)
    weights = weights if is_weighted else None
    summary = summarize_on_host(record.T, weights, fit_intercept)
    factor = np.copysign(1, np.diag(summary.factor))[:, None] * np.triu(summary.factor)
    expected = summarize_record(record, weights, fit_intercept)
    assert_summary_matches(summary._replace(factor=factor), expected, 1e-12)


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="long double is float64")
def test_residual_norm_of_a_near_exact_fit_matches_rational_arithmetic(rng):
    x = rng.normal(size=20)
    z = np.stack([x, 3 * x + 1e-13 * rng.normal(size=20)])
    x, y = np.frompyfunc(Fraction, 1, 1)(z)
    expected = float(y @ y - (x @ y) ** 2 / (x @ x)) ** 0.5
    assert_allclose(abs(summarize_on_host(z, None, False).factor[-1, -1]), expected, 1e-5)


@pytest.mark.parametrize("used_count", [0, 3, 4])
def test_summary_needs_more_rows_than_columns(record, used_count):
    record[used_count:, 0] = np.nan
    assert (summarize_on_host(record.T, None, True) is None) == (used_count <= 3)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize(("value", "weight"), [(np.inf, 1), (1, -1), (1, np.inf)])
def test_invalid_input_has_no_summary(record, fit_intercept, value, weight):
    weights = np.ones(20)
    record[5, 1], weights[5] = value, weight
    with np.errstate(invalid="ignore"):
        assert summarize_on_host(record.T, weights, fit_intercept) is None
