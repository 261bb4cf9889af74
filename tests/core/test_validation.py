"""Invalid shapes, types and options raise an error whose message suggests a fix."""

import re

import numpy as np
import pandas as pd
import pytest

import jaxtls

X, y = np.ones((10, 2)), np.ones(10)


@pytest.mark.parametrize(
    ("X_shape", "y_shape", "options", "hint"),
    [
        ((10, 2), (10, 3), {}, "y.T"),
        ((10, 2), (10, 3), {}, "multi_output=True"),
        ((10, 2), (10, 1), {}, "y[..., 0]"),
        ((5, 10), (5, 10), {}, "x[..., None]"),
        ((2, 10), (10,), {}, "X.T"),
        ((10, 2), (9,), {}, "X (10, 2) and y (9,)"),
        ((10, 2), (10, 10), {}, "X[None]"),
        ((10, 2), (10,), {"multi_output": True}, "y[:, None]"),
        ((10, 2), (3, 10), {"multi_output": True}, "y.T"),
        ((4, 10, 2), (3, 10), {}, "X (4,), y (3,)"),
        ((10, 0), (10,), {}, "at least one column"),
        ((), (), {}, "one entry per row"),
        ((10, 2), (10,), {"weights": np.ones((10, 1))}, "weights must be (..., 10)"),
    ],
)
@pytest.mark.parametrize("function", [jaxtls.ols, jaxtls.covariance])
def test_invalid_shapes_raise_with_hint(function, X_shape, y_shape, options, hint):
    with pytest.raises(ValueError, match=re.escape(hint)):
        function(np.ones(X_shape), np.ones(y_shape), **options)


@pytest.mark.parametrize(
    ("noise", "hint"),
    [
        (None, 'noise="standardize"'),
        ("Equal", 'noise="equal"'),
        (0.1, "2 of X and then 1 of y"),
        ([1, 1], "must be (..., 3)"),
        (jaxtls.Correlated(np.ones(3)), "must be (..., 3, 3)"),
    ],
)
def test_invalid_noise_raises_with_hint(noise, hint):
    with pytest.raises(ValueError, match=re.escape(hint)):
        jaxtls.tls(X, y, noise=noise)


@pytest.mark.parametrize(
    ("arguments", "options", "hint"),
    [
        ((X, ["a"] * 10), {}, "real numbers"),
        ((X, [None] * 10), {}, "NaN for a gap"),
        ((pd.DataFrame({"a": y, "site": "north"}), y), {}, "column 'site'"),
        ((X,), {}, "y is missing"),
        ((X, y), {"intercept": "no"}, "True or False"),
        ((X, y), {"cov": 1}, "True or False"),
    ],
)
def test_invalid_types_raise_with_hint(arguments, options, hint):
    with pytest.raises(TypeError, match=re.escape(hint)):
        jaxtls.ols(*arguments, **options)


def test_ragged_rows_raise_with_hint():
    with pytest.raises(ValueError, match="Pad them with NaN"):
        jaxtls.ols([[1, 2], [3]], [1, 2])


def test_mismatched_pandas_indexes_raise():
    with pytest.raises(ValueError, match="different pandas indexes"):
        jaxtls.ols(pd.DataFrame(X), pd.Series(y)[::-1])


@pytest.mark.parametrize("options", [{"y": y}, {"weights": y}, {"multi_output": True}])
def test_covariance_input_rejects_row_options(options):
    with pytest.raises(ValueError, match=re.escape("to covariance() instead")):
        jaxtls.ols(jaxtls.Covariance.empty(2), **options)
