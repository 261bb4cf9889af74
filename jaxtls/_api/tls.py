"""Total least squares."""

import math
import numbers
from typing import Any

from jaxtls._api.estimator import read_inputs, read_model
from jaxtls._api.grouping import Grouping
from jaxtls._api.linear import fit_linear
from jaxtls._api.options import HAC, read_noise
from jaxtls._core.validation import check_rank_or_alpha
from jaxtls._results.fit import Fit
from jaxtls._solvers.tls.solver import make_tls_solver
from jaxtls._solvers.tls.truncation import Truncation
from jaxtls._windows.specs import Window


def read_truncation(
    rank: Any, alpha: Any, noise_tolerance: Any, regressor_count: int
) -> Truncation | None:
    """Validate the truncation options of `tls`. Return None for a fit at full rank."""
    rank, alpha = check_rank_or_alpha(rank, alpha, regressor_count)
    if not isinstance(noise_tolerance, numbers.Real) or not 0 <= float(noise_tolerance) < math.inf:
        raise ValueError(
            "noise_tolerance must be a nonnegative fraction, such as 0.1 for noise levels known "
            f"to 10%, but got {noise_tolerance!r}. Under jit it must be a static argument."
        )
    if alpha is not None:
        return Truncation(None, alpha, float(noise_tolerance))
    return None if rank in (None, regressor_count) else Truncation(rank)


def tls(
    X: Any,
    y: Any = None,
    *,
    noise: Any = None,
    rank: int | None = None,
    alpha: float | None = None,
    noise_tolerance: float = 0.1,
    weights: Any = None,
    window: Window | None = None,
    by: Any = None,
    time: Any = None,
    group_count: int | None = None,
    intercept: bool = True,
    multi_output: bool = False,
    cov: bool = False,
    robust: bool = False,
    stderr: HAC | None = None,
) -> Fit:
    """Fit `y ≈ X @ coef + intercept` where X is noisy as well as y, for every entry of a batch.

    Each row of `[X y]` is modeled as a point on a hyperplane plus independent noise, whose
    covariance is `sigma²` times the one that `noise` specifies. The fit minimizes the corrections
    that move the rows onto the hyperplane. If there is no unique minimizer, the result is the
    minimum-norm solution at lower rank, with `Status.NONGENERIC`. Bad values never raise an
    exception: they are reported in `Fit.status`.

    Args:
        X: `(..., n, p)`, `(n,)` for one regressor, or a `Covariance` instead of X and y.
            Rows with a NaN are skipped.
        y: `(..., n)`. Its leading axes broadcast with those of X. X and y may be complex.
        noise: required. The noise level of each column of `[X y]`, up to a common factor. One of:
            "equal"; "standardize", for noise proportional to each column's standard deviation;
            standard deviations `(..., p + d)`, with 0 for an exact column; `Correlated(matrix)`.
        rank: the rank to truncate the signal to, for collinear columns. The minimum-norm solution
            of the truncated problem is returned.
        alpha: the significance level, such as 0.01, of a sphericity test that selects the rank.
            The rank is reduced further if the fit would be unstable.
        noise_tolerance: with `alpha`, the relative error in `noise` under which the fit must be
            stable.
        weights: `(..., n)` inverse variances, up to a common factor. Rows of weight 0 are skipped.
        window: a number of rows, a duration such as "7D", `Sliding`, `Expanding` or `Exponential`.
            It adds a window axis after the batch axes.
        by: `(n,)` group labels, or the name of an index level. It adds an axis for the sorted
            `Fit.groups` after the batch axes or, with `window`, keeps each window within a group.
        time: `(n,)` timestamps or numbers, for windows. The default is the pandas index.
        group_count: the number of groups, if `by` holds integer codes, as it must under `jit`.
        intercept: whether to fit an intercept.
        multi_output: whether y is `(..., n, d)`, with `d` outputs to fit jointly.
        cov: whether to also return the covariance matrix of the estimates.
        robust: whether to exclude outlier rows and mark them in `Fit.outliers`.
        stderr: `HAC()` for standard errors that allow autocorrelated or heteroscedastic residuals.
            Neither `robust` nor `stderr` supports `window`, truncation or a `Covariance`.

    Returns:
        A `Fit` of JAX arrays if any argument is a JAX array, and otherwise of NumPy arrays.

    Example:
        >>> fit = tls([0, 1, 2, 3], [0.1, 0.9, 2.1, 2.9], noise="equal")
        >>> fit.coef.round(3), fit.stderr.round(3), bool(fit.ok)
        (array([0.963]), array([0.057]), True)
    """
    grouping = Grouping(window, by, time, group_count)
    inputs = read_inputs(X, y, weights, multi_output, grouping, "either")
    parameters = read_noise(noise, inputs)
    standardize = isinstance(noise, str) and noise == "standardize"
    truncation = read_truncation(rank, alpha, noise_tolerance, inputs.regressor_count)
    solver = make_tls_solver(
        read_model(inputs, intercept, cov), truncation, standardize=standardize
    )
    return fit_linear(inputs, solver, parameters, robust, stderr)
