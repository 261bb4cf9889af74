"""Checks of shapes, types and options. Each error message states the cause and suggests a fix."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtls._core.arrays import AnyArray

# Each fit stores several (m, m) matrices and takes O(m³) time, for m columns.
MAX_COLUMNS = 2048
# The kernels index rows with int32.
_MAX_DEVICE_ROWS = 2**31 - 2**25 - 1

_STATIC_HINT = "Under jit it must be a static argument."


def is_integer(value: Any) -> bool:
    """Return whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_flags(**flags: Any) -> None:
    """Raise `TypeError` unless each keyword's value is a Python or NumPy bool."""
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, but got {value!r}. {_STATIC_HINT}")


def check_positive_integers(**counts: Any) -> None:
    """Raise `ValueError` unless each keyword's value is a positive integer."""
    for name, value in counts.items():
        if not is_integer(value) or value < 1:
            raise ValueError(
                f"{name} must be a positive integer, but got {value!r}. {_STATIC_HINT}"
            )


def check_probability(name: str, value: Any) -> float:
    """Return `value` as a float, or raise `ValueError` unless `0 < value < 1`."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"{name} must be a number between 0 and 1, but got {value!r}. "
            f"Pass 5% as 0.05. {_STATIC_HINT}"
        )
    return float(value)


def check_rank_or_alpha(
    rank: Any, alpha: Any, regressor_count: int
) -> tuple[int | None, float | None]:
    """Validate and return `rank` and `alpha`, of which at least one must be None."""
    if rank is None:
        return None, None if alpha is None else check_probability("alpha", alpha)
    if alpha is not None:
        raise ValueError(
            f"Got both rank={rank!r} and alpha={alpha!r}. Pass rank to fix the rank, "
            "or alpha to select it by a significance test."
        )
    if not is_integer(rank) or not 0 <= rank <= regressor_count:
        raise ValueError(
            f"rank must be an integer from 0 to the {regressor_count} columns of X, "
            f"but got {rank!r}. {_STATIC_HINT}"
        )
    return int(rank), None


def check_indices(name: str, value: Any, count: int) -> tuple[int, ...]:
    """Return `value`, one or more indices into `count` items, as distinct nonnegative integers.

    Negative indices count from the end.
    """
    message = f"{name} must be indices from 0 to {count - 1}, static under jit, but got {value!r}."
    if isinstance(value, range) and value[2 * count :]:
        raise ValueError(message)  # Some indices are out of range, so do not expand it.
    try:
        indices = np.atleast_1d(sorted(value) if isinstance(value, set) else value)
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if indices.dtype.kind == "b":
        raise ValueError(f"{message} For a mask, pass numpy.flatnonzero(mask).")
    is_vector = indices.dtype.kind in "iu" and indices.ndim == 1
    if indices.size and not (is_vector and -count <= indices.min() and indices.max() < count):
        raise ValueError(message)
    return tuple(dict.fromkeys(int(index) % count for index in indices.flat))


def check_single_output(estimator_name: str, multi_output: bool) -> None:
    """Raise `ValueError` if `multi_output` is set for an estimator that selects regressors."""
    if multi_output:
        raise ValueError(
            f"{estimator_name} selects regressors for each output separately, so it does not "
            "support multi_output. Pass the outputs as channels: y.T, of shape (outputs, n)."
        )


def _get_shape_hint(
    x_shape: tuple[int, ...], y_shape: tuple[int, ...], row_count: int, multi_output: bool
) -> str:
    """Return the most likely fix when y does not have the `row_count` rows of X."""
    if multi_output:
        if y_shape[-1] == row_count:
            return "Pass y.T if its rows are outputs, or drop multi_output=True if they are fits."
    elif len(x_shape) > 1 and y_shape == x_shape:
        return "For a batch of fits with one regressor each, pass x[..., None]."
    elif len(y_shape) > 1 and y_shape[-2] == row_count:
        if y_shape[-1] == 1:
            return "Pass y[..., 0] for one output, or multi_output=True to keep its axis."
        return (
            "Pass y.T to fit each column of y separately, or multi_output=True to fit them jointly."
        )
    if len(x_shape) > 1 and x_shape[-1] == y_shape[-1 - multi_output]:
        return "Pass X.T if its rows are regressors, or x[..., None] for one regressor per fit."
    return "Give X and y the same number of rows, with NaN for missing values."


def check_record_shapes(
    X: AnyArray, y: AnyArray, weights: AnyArray | None, multi_output: bool
) -> None:
    """Raise `ValueError` unless the row and column axes are consistent and unambiguous.

    `X` must be `(n,)` or `(..., n, p)`, and `weights` must be `(..., n)`. `y` must be
    `(..., n, d)` with `multi_output`, and otherwise `(..., n)`.
    """
    actual = f"got X {X.shape} and y {y.shape}"
    expected = f"X must be (..., n, p) and y {'(..., n, d)' if multi_output else '(..., n)'}"
    if X.ndim == 0 or y.ndim == 0:
        raise ValueError(f"{expected}, but {actual}. Pass arrays with one entry per row.")
    if multi_output and y.ndim == 1:
        raise ValueError(f"{expected}, but {actual}. Drop multi_output=True, or pass y[:, None].")
    row_count = X.shape[-2] if X.ndim > 1 else len(X)
    if y.shape[-1 - multi_output] != row_count:
        hint = _get_shape_hint(X.shape, y.shape, row_count, multi_output)
        raise ValueError(f"{expected}, but {actual}. {hint}")
    if (X.ndim > 1 and X.shape[-1] == 0) or (multi_output and y.shape[-1] == 0):
        raise ValueError(f"X and y each need at least one column, but {actual}.")
    if not multi_output and X.ndim <= 2 and y.shape == (row_count, row_count) and row_count > 1:
        shared_design = "X[None]" if X.ndim == 2 else "X[None, :, None]"
        batch_hint = ", or x[..., None] for one regressor per fit" if X.shape == y.shape else ""
        raise ValueError(
            f"The shapes are ambiguous: {actual}. Pass {shared_design} if each row of y is a "
            f"channel, or multi_output=True if each column is an output{batch_hint}."
        )
    if weights is not None and weights.shape[-1:] != (row_count,):
        raise ValueError(
            f"weights must be (..., {row_count}), one per row, but got weights {weights.shape} "
            f"with X {X.shape}. The row axis of weights must be its last axis."
        )


def broadcast_batch_shapes(batch_shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the broadcast of `batch_shapes`, whose keys name the arguments in an error message."""
    unique_shapes = set(batch_shapes.values())
    if len(unique_shapes) == 1:
        return unique_shapes.pop()
    try:
        return np.broadcast_shapes(*unique_shapes)
    except ValueError:
        # The fields of a pytree argument are named `argument.field`, and share its batch shape.
        argument_shapes = {name.partition(".")[0]: shape for name, shape in batch_shapes.items()}
        actual = ", ".join(f"{name} {shape}" for name, shape in argument_shapes.items())
        raise ValueError(
            f"The leading (batch) axes do not broadcast: {actual}. Make them equal, or insert axes "
            "of length 1, as in X[:, None], to fit every combination."
        ) from None


def check_column_count(column_count: int) -> None:
    """Raise `ValueError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"jaxtls fits at most {MAX_COLUMNS} columns of X and y together, counting a complex "
            f"column twice, but got {column_count}. If X is transposed, pass X.T. "
            "For a single model with this many columns, use scipy.linalg."
        )


def check_row_count(row_count: int) -> None:
    """Raise `ValueError` if the kernels cannot index `row_count` rows with int32."""
    if row_count > _MAX_DEVICE_ROWS:
        raise ValueError(
            f"X has {row_count} rows; int32 indexing allows at most {_MAX_DEVICE_ROWS} per device. "
            "Pass NumPy arrays, which are processed in chunks, or shard the row axis."
        )
