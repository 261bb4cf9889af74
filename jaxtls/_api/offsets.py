"""Removal of large offsets from data that has more significant digits than the computation."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtls._api.inputs import Inputs
from jaxtls._core.arrays import AnyArray, get_namespace, to_host_array
from jaxtls._core.precision import (
    can_lose_digits,
    check_rounding,
    is_narrowing,
    split_terms,
    subtract_terms,
)
from jaxtls._execution.evaluation import evaluate
from jaxtls._execution.gathering import take_entries
from jaxtls._execution.job import insert_missing_axes
from jaxtls._linalg.complex import from_pairs
from jaxtls._windows.layout import Layout

# A smaller offset, relative to the interquartile range, costs at most 6 bits and is kept.
_MAX_OFFSET_RATIO = 64


def _sample_rows(array: AnyArray) -> AnyArray:
    """Return evenly spaced rows and the first few, which are valid even in a padded record."""
    row_count = array.shape[-2]
    rows = np.union1d(np.linspace(0, row_count - 1, 9).astype(int), range(min(row_count, 4)))
    return array[..., rows, :]


def _select_offset(min_offset: float, sample: AnyArray) -> AnyArray:
    """Return the median of each column of `sample (..., k, columns)` if it is large, or else 0.

    Each distinct value counts once, so that a fill value cannot be the median.
    """
    xp = get_namespace(sample)
    values = xp.sort(sample, axis=-2)
    is_new = values[..., 1:, :] > values[..., :-1, :]
    ranks = xp.concatenate([xp.zeros_like(values[..., :1, :], bool), is_new], -2).cumsum(-2)

    def find_quartile(quarter: int) -> AnyArray:
        indices = (ranks < (ranks[..., -1:, :] + 1) * quarter // 4).sum(-2, keepdims=True)
        return xp.take_along_axis(values, indices, axis=-2)[..., 0, :]

    lower, median, upper = map(find_quartile, (1, 2, 3))
    limit = xp.maximum(_MAX_OFFSET_RATIO * (1.0 * upper - 1.0 * lower), min_offset)
    return xp.where(xp.abs(1.0 * median) > limit, median, 0)


def _find_device_offset(min_offset: float, array: jax.Array) -> jax.Array:
    return _select_offset(min_offset, _sample_rows(array))


@np.errstate(all="ignore")
def _inspect_host_columns(min_offset: float, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `_select_offset` for the real `array`, and the magnitude of a value of each column."""
    float64, last_row = np.dtype(float), array.shape[-2] - 1
    # Three rows that are far apart, relative to their size, rule out an offset in most columns.
    a, b, c = (to_host_array(array[..., min(row, last_row), :], float64) for row in range(3))
    magnitudes = np.maximum(np.maximum(abs(a), abs(b)), abs(c))
    gaps = np.minimum(np.minimum(abs(a - b), abs(b - c)), abs(a - c))
    is_undecided = ~(magnitudes < _MAX_OFFSET_RATIO * gaps)
    sample = to_host_array(array.swapaxes(-1, -2)[is_undecided, :].T, float64)
    offset = np.zeros_like(a)
    if sample.size:
        rows = _sample_rows(sample)
        rows[np.isinf(rows)] = np.nan
        is_sparse = np.isnan(rows).all(axis=0)
        rows[0, is_sparse] = np.fmax.reduce(sample[:, is_sparse], axis=0)
        offset[is_undecided] = _select_offset(min_offset, rows)
        magnitudes[is_undecided] = np.fmax.reduce(abs(rows), axis=0)
    return offset, magnitudes


def _find_offset(array: AnyArray, dtype: np.dtype) -> tuple[AnyArray | None, bool]:
    """Return the offsets `(..., columns)` or None, and whether a column is near underflow."""
    info = np.finfo(dtype)
    min_offset = 2.0 ** (info.nmant + 1) if array.dtype.kind in "iu" else 0.0
    if isinstance(array, jax.Array):
        offset = evaluate(_find_device_offset, min_offset, array)
        return offset if isinstance(offset, jax.core.Tracer) or offset.any() else None, False
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    offsets, magnitudes = np.stack([_inspect_host_columns(min_offset, part) for part in parts], 1)
    offset = offsets[0] + 1j * offsets[1] if len(parts) == 2 else offsets[0]
    # An offset that overflows is left in the data, where it is reported as a bad value.
    offset = np.where(np.abs(offset) < float(info.max), offset, 0)
    is_tiny = ((magnitudes > 0) & (magnitudes < 1e12 * float(info.tiny))).any()
    return offset if offset.any() else None, bool(is_tiny)


def remove_offset(
    array: AnyArray, name: str, dtype: np.dtype, has_intercept: bool, layout: Layout | None
) -> tuple[AnyArray, Any]:
    """Prepare the argument `name`, `array (..., n, columns)`, for a fit in the real `dtype`.

    Returns:
        The array, and the offsets `(..., columns, 2)` that were subtracted, as two `split_terms`.
        They are None if the array needs none, or if no intercept can absorb them.

    Raises:
        ValueError: if rounding would still lose the variation of a column, or of its windows.
    """
    if not can_lose_digits(array, dtype):
        return array, None
    offset, is_tiny = _find_offset(array, dtype)
    window_size = layout.typical_size if layout else None

    def check_fitted_rows(array: AnyArray) -> None:
        order = layout.runs.order if layout and layout.runs else None
        if isinstance(order, np.ndarray):
            array = take_entries(array, order, -2)
        check_rounding(array, dtype, name, window_size or None)

    if offset is None or not has_intercept:
        if offset is not None or is_tiny or (window_size and dtype.itemsize < 8):
            check_fitted_rows(array)
        return array, None
    terms = split_terms(offset, dtype)
    exact_dtype = dtype if isinstance(array, jax.Array) else np.dtype(float)
    shifted = subtract_terms(array, [term[..., None, :] for term in terms], exact_dtype)
    if is_tiny or window_size:
        check_fitted_rows(shifted)
    return shifted, get_namespace(*terms).stack(terms, axis=-1)


class Offsets(NamedTuple):
    """The offsets of X and y, which broadcast to those of `Origin`."""

    x: AnyArray
    y: AnyArray
    has_x: bool  # false if `x` is known to be zero


def _remove_means(inputs: Inputs, dtype: np.dtype) -> tuple[Inputs, Offsets | None]:
    """Use the means of a `Covariance` as offsets, if they are more precise than `dtype`."""
    mean, mean_low = (inputs.arguments[f"Covariance.{name}"] for name in ("mean", "mean_low"))
    if not (inputs.has_exact_mean or is_narrowing(mean.array.dtype, dtype)):
        return inputs, None
    xp = get_namespace(mean.array)
    values = jax.lax.stop_gradient(mean.array) if xp is not np else mean.array
    high, low = split_terms(values, dtype)
    terms = xp.stack([high, low + mean_low.array.astype(dtype)], axis=-1)
    terms = terms if inputs.component_count == 1 else from_pairs(terms, -2)
    # These zeros keep the derivatives of the means.
    zeros = mean._replace(array=mean.array - values)
    arguments = inputs.arguments | {"Covariance.mean": zeros, "Covariance.mean_low": zeros}
    p = inputs.regressor_count
    return inputs._replace(arguments=arguments), Offsets(terms[..., :p, :], terms[..., p:, :], True)


def remove_offsets(
    inputs: Inputs, dtype: np.dtype, has_intercept: bool
) -> tuple[Inputs, Offsets | None]:
    """Apply `remove_offset` to X and y. The offsets are None if neither has one."""
    if inputs.reader.taps:
        return inputs, None  # `arx` removes the offset of each signal, which all its lags share.
    if not inputs.reader.row_operands:
        return _remove_means(inputs, dtype) if has_intercept else (inputs, None)
    arguments, offsets, layout = dict(inputs.arguments), {}, inputs.layout
    for name in "X", "y":
        if is_narrowing((argument := arguments[name]).array.dtype, dtype):
            array = insert_missing_axes(argument.array, argument.axes)
            array, offset = remove_offset(array, name, dtype, has_intercept, layout)
            if offset is not None:
                arguments[name] = argument._replace(array=array, axes="rc")
                offsets[name] = offset if layout is None else offset[..., None, :, :]
    if not offsets:
        return inputs, None
    x, y = (
        offsets.get(name, np.zeros((count, 2), dtype))
        for name, count in (("X", inputs.regressor_count), ("y", inputs.output_count))
    )
    return inputs._replace(arguments=arguments), Offsets(x, y, "X" in offsets)
