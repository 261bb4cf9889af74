"""Ordinary and weighted least squares."""

from typing import Any

from jaxtls._api.estimator import read_inputs, read_model
from jaxtls._api.grouping import Grouping
from jaxtls._api.linear import fit_linear
from jaxtls._api.options import HAC
from jaxtls._results.fit import Fit
from jaxtls._solvers.ols import LeastSquares
from jaxtls._windows.specs import Window


def ols(
    X: Any,
    y: Any = None,
    *,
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
    """Fit `y ≈ X @ coef + intercept` where X is exact, for every entry of a batch.

    Collinear or constant columns give the minimum-norm solution, in the units of X, and
    `Status.RANK_DEFICIENT`. The rank is computed from centered columns scaled to about unit norm.
    With `m` columns, a singular value counts as zero if it is at most `max(8 √m eps, 1e-13)`.

    Args:
        X: `(..., n, p)`, `(n,)` for one regressor, or a `Covariance` instead of X and y.
            Rows with a NaN are skipped.
        y: `(..., n)`. Its leading axes broadcast with those of X. X and y may be complex.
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
            Neither `robust` nor `stderr` supports `window` or a `Covariance`.

    Returns:
        A `Fit` of JAX arrays if any argument is a JAX array, and otherwise of NumPy arrays.

    Example:
        >>> fit = ols([0, 1, 2, 3], [0, 1, 1, 2])
        >>> fit.coef.round(3), fit.stderr.round(3), float(fit.r2.round(3))
        (array([0.6]), array([0.141]), 0.9)
    """
    grouping = Grouping(window, by, time, group_count)
    inputs = read_inputs(X, y, weights, multi_output, grouping, "either")
    return fit_linear(inputs, LeastSquares(read_model(inputs, intercept, cov)), {}, robust, stderr)
