"""Least squares on the significant principal components."""

from typing import Any

from jaxtls._api.estimator import read_inputs, read_model, run_estimator
from jaxtls._api.grouping import Grouping
from jaxtls._core.validation import check_flags, check_rank_or_alpha, check_single_output
from jaxtls._results.fit import Fit
from jaxtls._solvers.pcr import PrincipalComponents
from jaxtls._windows.specs import Window


def pcr(
    X: Any,
    y: Any = None,
    *,
    alpha: float | None = None,
    rank: int | None = None,
    scale: bool = True,
    pool: bool = True,
    weights: Any = None,
    window: Window | None = None,
    by: Any = None,
    time: Any = None,
    group_count: int | None = None,
    intercept: bool = True,
    multi_output: bool = False,
    cov: bool = False,
) -> Fit:
    """Fit `y ≈ X @ coef + intercept` on the principal components of X that are significant.

    Components whose singular values are rounding errors are dropped first. Then the component that
    explains the least of y is dropped repeatedly, until one passes an F test. A small component is
    therefore kept if y depends on it. The standard errors do not account for the selection.

    Args:
        alpha: the significance level of every test. By default it is 0.05, and the `k` components
            with a singular value below 1/30 of the largest must first pass a test at `0.05 / k`.
        rank: the number of largest components to keep, instead of testing. It is limited to the
            numerical rank of X.
        scale: whether to scale the columns to unit norm first, so that their units do not matter.
        pool: whether to add each dropped component to the residuals before the next test.
        multi_output: must be False, because each output needs a separate selection.

    The other arguments are those of `tls`.

    Returns:
        A `Fit` with `kept`, `singular_values` and `f_statistic`, by decreasing singular value.

    Example:
        >>> X = [[1, 1.1], [2, 1.9], [3, 3.1], [4, 3.9], [5, 5.0]]
        >>> fit = pcr(X, [2.0, 4.1, 6.0, 7.8, 10.1])
        >>> fit.kept, fit.coef.round(2)
        (array([ True, False]), array([1.  , 1.01]))
    """
    check_flags(scale=scale, pool=pool)
    check_single_output("pcr", multi_output or getattr(X, "multi_output", False))
    grouping = Grouping(window, by, time, group_count)
    inputs = read_inputs(X, y, weights, multi_output, grouping)
    rank, alpha = check_rank_or_alpha(rank, alpha, inputs.regressor_count)
    model = read_model(inputs, intercept, cov)
    return run_estimator(inputs, PrincipalComponents(model, rank, alpha, bool(scale), bool(pool)))
