"""Records `(batch, n, m)` as `Rows`, and their statistics computed with NumPy."""

from typing import NamedTuple

import numpy as np

from jaxtls._statistics.views import Rows, View


class ExpectedSummary(NamedTuple):
    """The statistics of one record, in float64."""

    row_count: int
    weight: float
    concentration: float
    mean: np.ndarray
    factor: np.ndarray


def make_rows(records, weights=None):
    """Return the `Rows` of `records (batch, n, m)`, whose last column is y."""
    arrays = {"X": records[..., :-1], "y": records[..., -1], "weights": weights}
    return Rows.from_views(
        {name: View.from_array(a) for name, a in arrays.items() if a is not None}
    )


def summarize_record(record, weights=None, fit_intercept=True):
    """Return the statistics of `record (n, m)`. A column without variance has a zero factor row."""
    weights = np.ones(len(record)) if weights is None else np.asarray(weights, np.float64)
    is_used = ~np.isnan(record).any(axis=1) & (weights > 0)
    record, weights, m = np.asarray(record[is_used], np.float64), weights[is_used], record.shape[1]
    mean, factor = np.zeros(m), np.zeros((m, m))
    if not is_used.any():
        return ExpectedSummary(0, 0, 0, mean, factor)
    if fit_intercept:
        mean = record[0] + np.average(record - record[0], 0, weights)
    columns = np.sqrt(weights)[:, None] * (record - mean)
    varies = columns.any(axis=0)
    R = np.linalg.qr(np.pad(columns[:, varies], ((0, m), (0, 0))), "r")
    factor[np.ix_(varies, varies)] = np.copysign(1, np.diag(R))[:, None] * R
    concentration = np.sum((weights / weights.sum()) ** 2)
    return ExpectedSummary(len(record), weights.sum(), concentration, mean, factor)


def assert_summary_matches(summary, expected, rtol):
    """Assert that the `summary` of one fit is within `rtol` of the norm of each column."""
    assert not summary.has_bad_value
    assert summary.row_count == expected.row_count
    np.testing.assert_allclose(summary.weight, expected.weight, rtol)
    norms = np.linalg.norm(expected.factor, axis=0)
    factor_error = np.abs(summary.factor - expected.factor)
    assert (factor_error <= rtol * norms).all(), (summary.factor, expected.factor)
    mean_scale = np.abs(expected.mean) + norms / np.sqrt(expected.weight or 1)
    mean_error = np.abs(summary.mean - expected.mean)
    assert (mean_error <= rtol * mean_scale).all(), (summary.mean, expected.mean)
