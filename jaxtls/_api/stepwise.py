"""Least squares on the significant columns."""

from typing import Any

from jaxtls._api.estimator import read_inputs, read_model, run_estimator
from jaxtls._api.grouping import Grouping
from jaxtls._core.validation import check_indices, check_probability, check_single_output
from jaxtls._results.fit import Fit
from jaxtls._solvers.stepwise import Stepwise
from jaxtls._windows.specs import Window


def stepwise(
    X: Any,
    y: Any = None,
    *,
    alpha_enter: float = 0.05,
    alpha_remove: float = 0.10,
    force: Any = None,
    weights: Any = None,
    window: Window | None = None,
    by: Any = None,
    time: Any = None,
    group_count: int | None = None,
    intercept: bool = True,
    multi_output: bool = False,
    cov: bool = False,
) -> Fit:
    """Fit `y ≈ X @ coef + intercept` on the columns that Efroymson's procedure selects.

    The procedure starts from an empty model. Each step removes the least significant column if its
    p-value is above `alpha_remove`, and otherwise adds the most significant candidate if its
    p-value is below `alpha_enter`. A column is never added if the model explains all but 1.5e-8 of
    its variance. The standard errors do not account for the selection.

    Args:
        alpha_enter: the p-value below which a column is added.
        alpha_remove: the p-value above which a column is removed. At least `alpha_enter`.
        force: the indices of columns that are always in the model. A forced column is excluded if
            it is constant, or collinear with the forced columns before it.
        multi_output: must be False, because each output needs a separate selection.

    The other arguments are those of `tls`.

    Returns:
        A `Fit` whose `kept` marks the selected columns. A dropped column has 0 in `coef` and `cov`.
        Its `entry_coef`, `stderr`, `pvalue` and `conf_int` are those that it would have on entering
        the final model, or NaN if it is collinear with that model. The status is `WEAK` if the
        dropped columns are jointly significant at 1e-6.

    Example:
        >>> X = [[1, 3], [2, 1], [3, 4], [4, 1], [5, 5]]
        >>> fit = stepwise(X, [2.1, 4.0, 5.9, 8.1, 10.0])
        >>> fit.kept, fit.coef.round(2)
        (array([ True, False]), array([1.99, 0.  ]))
    """
    alphas = (
        check_probability("alpha_enter", alpha_enter),
        check_probability("alpha_remove", alpha_remove),
    )
    if alpha_enter > alpha_remove:
        raise ValueError(
            f"alpha_enter={alpha_enter} is above alpha_remove={alpha_remove}, so a column could "
            "be added and removed indefinitely. Decrease alpha_enter, or increase alpha_remove."
        )
    check_single_output("stepwise", multi_output or getattr(X, "multi_output", False))
    grouping = Grouping(window, by, time, group_count)
    inputs = read_inputs(X, y, weights, multi_output, grouping)
    forced_indices = check_indices("force", () if force is None else force, inputs.regressor_count)
    solver = Stepwise(read_model(inputs, intercept, cov), *alphas, forced_indices)
    return run_estimator(inputs, solver)
