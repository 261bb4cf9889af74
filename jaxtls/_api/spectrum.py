"""Singular values and vectors of the columns, as a diagnostic before fitting."""

from typing import Any

import numpy as np

from jaxtls._api.covariance import Covariance
from jaxtls._api.estimator import read_inputs, run_estimator
from jaxtls._api.grouping import Grouping
from jaxtls._api.inputs import read_rows
from jaxtls._core.alignment import Alignment
from jaxtls._core.validation import check_flags
from jaxtls._results.spectrum import Spectrum
from jaxtls._solvers.base import Model
from jaxtls._solvers.spectrum import SingularValues
from jaxtls._windows.specs import Window


def spectrum(
    X: Any,
    y: Any = None,
    *,
    scale: bool = False,
    weights: Any = None,
    window: Window | None = None,
    by: Any = None,
    time: Any = None,
    group_count: int | None = None,
    intercept: bool = True,
    multi_output: bool = False,
) -> Spectrum:
    """Compute the singular values, singular vectors and condition number of `[X y]`.

    A gap between large and small singular values indicates the rank of the signal.

    Args:
        y: `(..., n)`, or None to decompose only X.
        scale: whether to scale the columns to unit norm.
        intercept: whether to center the columns.

    The other arguments are those of `tls`.

    Returns:
        A `Spectrum` of JAX arrays if any argument is a JAX array, and otherwise of NumPy arrays.

    Example:
        >>> result = spectrum([0, 1, 2, 3], [0.1, 0.9, 2.1, 2.9])
        >>> result.singular_values.round(3), result.vectors[:, -1].round(3)
        (array([3.102, 0.129]), array([-0.694,  0.72 ]))
    """
    check_flags(scale=scale, intercept=intercept, multi_output=multi_output)
    grouping = Grouping(window, by, time, group_count)
    is_x_only = y is None and not isinstance(X, Covariance)
    if is_x_only:
        alignment = Alignment()
        X = alignment.read_columns(X, "X", "regressors")
        # The readers require a y. This placeholder is excluded by `column_count` below.
        y = np.zeros(X.shape[-2:][:1], np.float32)
        inputs = read_rows(X, y, weights, False, grouping, alignment=alignment)
    else:
        inputs = read_inputs(X, y, weights, multi_output, grouping)
    column_count = inputs.regressor_count + (0 if is_x_only else inputs.output_count)
    model = Model(column_count, bool(intercept), multi_output=False, cov=False)
    return run_estimator(inputs, SingularValues(model, bool(scale)))
