"""Errors of a fit relative to those of an SVD-based fit in the same precision."""

import numpy as np

from tests.reference import extended

FIELDS = ("coef", "stderr", "sigma")


def compute_relative_errors(fit, expected, column_scales):
    """Return the relative error of each of `FIELDS`, in the maximum norm.

    `coef` and `stderr` are multiplied by `column_scales`, so that no column dominates the norm.
    """
    scales = {"coef": column_scales[:-1], "stderr": column_scales[:-1], "sigma": 1}
    return [
        float(
            np.max(np.abs((getattr(fit, field) - getattr(expected, field)) * scales[field]))
            / np.max(np.abs(getattr(expected, field) * scales[field]))
        )
        for field in FIELDS
    ]


def compute_error_ratio(fits, datasets, column_scales, noise, fit_svd):
    """Return, for each of `FIELDS`, the ratio of the median errors of `fits` and `fit_svd(X, y)`.

    `datasets` yields one `(X, y)` per fit. Errors are measured against the extended-precision
    solution for `noise`, and the denominator is at least machine epsilon.
    """
    fit_errors, svd_errors = [], []
    for fit, (X, y) in zip(fits, datasets, strict=True):
        expected = extended.fit_tls(X, y, noise)
        fit_errors.append(compute_relative_errors(fit, expected, column_scales))
        svd_errors.append(compute_relative_errors(fit_svd(X, y), expected, column_scales))
    return np.median(fit_errors, axis=0) / np.maximum(
        np.median(svd_errors, axis=0), np.finfo(X.dtype).eps
    )
