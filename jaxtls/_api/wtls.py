"""Weighted total least squares, with a standard deviation for every value."""

import numbers
from typing import Any, Literal

from jaxtls._api.covariance import Covariance
from jaxtls._api.estimator import read_model, run_estimator
from jaxtls._api.grouping import Grouping
from jaxtls._api.inputs import read_rows
from jaxtls._core.alignment import Alignment, Role
from jaxtls._core.arrays import AnyArray
from jaxtls._core.conversion import as_array
from jaxtls._core.labels import get_axes
from jaxtls._core.validation import broadcast_batch_shapes
from jaxtls._execution.job import Argument
from jaxtls._results.fit import Fit
from jaxtls._solvers.wtls.solver import WeightedTotalLeastSquares

_AXIS_ROLES: dict[str, Role] = {"r": "rows", "c": "regressors"}


def _match_target_axes(
    array: AnyArray, target: Argument, batch_shape: tuple[int, ...]
) -> Argument | None:
    """Return `array` with the trailing axes of `target`, or None if it does not broadcast to it.

    `target` is first broadcast to `batch_shape`.
    """
    axes = target.axes[max(len(target.axes) - array.ndim, 0) :]
    target_shape = batch_shape + target.array.shape[len(target.batch_shape) :]
    is_broadcastable = array.ndim <= len(target_shape) and all(
        size in (1, target_size)
        for size, target_size in zip(array.shape[::-1], target_shape[::-1], strict=False)
    )
    return Argument(array, axes) if is_broadcastable else None


def _read_uncertainty(
    name: str,
    value: Any,
    targets: dict[str, Argument],
    batch_shape: tuple[int, ...],
    alignment: Alignment,
) -> Argument:
    """Convert `x_std`, `y_std` or `corr`, aligned to the first of `targets` it broadcasts to."""
    array = as_array(value, name)
    for target in targets.values():
        if (argument := _match_target_axes(array, target, batch_shape)) is not None:
            roles = [_AXIS_ROLES[axis] for axis in target.axes]
            return argument._replace(array=alignment.align(array, get_axes(value), name, *roles))
    # Labels that do not match explain the shape better than the message below.
    if "X" in targets and array.ndim > 1:
        alignment.align(array, get_axes(value), name, *map(_AXIS_ROLES.get, targets["X"].axes))
    expected = " or ".join(f"{key} {target.array.shape}" for key, target in targets.items())
    if name == "x_std" and "c" in targets["X"].axes:
        hint = f"For one value per row, pass {name}[..., None]."
    else:
        hint = "Make the row axis the last axis."
    raise ValueError(f"{name} must broadcast to {expected}, but got {array.shape}. {hint}")


def wtls(
    X: Any,
    y: Any = None,
    *,
    x_std: Any,
    y_std: Any,
    corr: Any = 0,
    stderr: Literal["york"] | None = None,
    by: Any = None,
    group_count: int | None = None,
    intercept: bool = True,
    cov: bool = False,
    weights: None = None,
    window: None = None,
    time: None = None,
    multi_output: bool = False,
) -> Fit:
    """Fit `y ≈ X @ coef + intercept`, given the standard deviation of every value of X and y.

    For every entry of a batch, the fit minimizes the corrections to the values, each relative to
    its standard deviation. It needs no initial guess. `sigma²` is the mean square weighted
    deviation, which is about 1 if `x_std` and `y_std` are correct.

    Args:
        X: `(..., n, p)`, or `(n,)` for one regressor. Rows with a NaN are skipped, also if it is
            in `x_std` or `y_std`. So are rows in which one of those is infinite.
        y: `(..., n)`. Its leading axes broadcast with those of X.
        x_std: standard deviations that broadcast to X, with 0 for an exact value.
        y_std: standard deviations that broadcast to y, with 0 for an exact value.
        corr: the correlation between the error of each value of X and the error of y in that row.
            It broadcasts to X, or else to y. In each row, its squares must sum to at most 1.
        stderr: "york" for the standard errors of York's method. They treat `x_std` and `y_std` as
            absolute, and are too small at high noise. Multiplied by `sigma`, they equal ODRPACK's.
        by, group_count: as for `tls`.
        intercept: whether to fit an intercept.
        cov: whether to also return the covariance matrix of the estimates.
        weights, window, time, multi_output: not supported. Each raises a `ValueError` that suggests
            an alternative.

    Returns:
        A `Fit` of JAX arrays if any argument is a JAX array, and otherwise of NumPy arrays.

    Example:
        >>> fit = wtls([0, 1, 2, 3], [0.1, 0.9, 2.1, 2.9], x_std=[0, 0.1, 0.1, 0.3], y_std=0.1)
        >>> fit.coef.round(3), fit.stderr.round(3)
        (array([0.973]), array([0.064]))
    """
    unsupported_arguments = {
        "a Covariance, which has no rows. Pass X and y": isinstance(X, Covariance),
        "weights. Divide x_std and y_std by their square roots": weights is not None,
        "window. Pass the windows as a batch": window is not None,
        "time, which only windows use. Omit it": time is not None,
        "multi_output. Pass the outputs as channels: y.T": multi_output,
    }
    for description, is_passed in unsupported_arguments.items():
        if is_passed:
            raise ValueError(f"wtls does not take {description}.")
    if stderr is not None and not (isinstance(stderr, str) and stderr == "york"):
        raise ValueError(f'For wtls, stderr must be None or "york", but got {stderr!r}.')
    inputs = read_rows(X, y, None, False, Grouping(by=by, group_count=group_count))
    is_uncorrelated = isinstance(corr, numbers.Real) and corr == 0
    targets = inputs.arguments
    batch_shape = broadcast_batch_shapes(
        {name: target.batch_shape for name, target in targets.items()}
    )
    uncertainties = {"x_std": (x_std, ["X"]), "y_std": (y_std, ["y"]), "corr": (corr, ["X", "y"])}
    parameters = {
        name: _read_uncertainty(
            name, value, {key: targets[key] for key in keys}, batch_shape, inputs.alignment
        )
        for name, (value, keys) in uncertainties.items()
        if name != "corr" or not is_uncorrelated
    }
    solver = WeightedTotalLeastSquares(read_model(inputs, intercept, cov), stderr == "york")
    return run_estimator(inputs, solver, parameters)
