"""Conversion to a floating dtype that has fewer significant digits than the data."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtls._core.arrays import promote_arrays, use_standard_promotion

# The largest acceptable rounding error, as a fraction of a column's spread.
MAX_RELATIVE_ROUNDING = 1e-4
# Fewer rows can be nearly equal by chance, so they do not show the spread of a signal.
MIN_SPREAD_ROWS = 16


def is_narrowing(source: np.dtype, target: np.dtype) -> bool:
    """Return whether the real or complex floating dtype `target` rounds some values of `source`."""
    if source.kind in "iu":
        return 8 * source.itemsize > np.finfo(target).nmant + 1
    return source.kind in "fc" and np.finfo(source).nmant > np.finfo(target).nmant


def can_lose_digits(array: Any, dtype: np.dtype) -> bool:
    """Return whether `dtype` may round `array`. Only integers on the host are inspected."""
    if not (is_narrowing(array.dtype, dtype) and array.size):
        return False
    if array.dtype.kind not in "iu" or isinstance(array, jax.Array):
        return True
    values = np.asarray(array)
    return max(-int(values.min()), int(values.max())) > 2 ** (np.finfo(dtype).nmant + 1)


@np.errstate(all="ignore")
def split_terms(array: Any, dtype: np.dtype, count: int = 2) -> list[Any]:
    """Return `count` arrays of decreasing magnitude whose exact sum approximates `array`.

    Each is floating, in the precision of `dtype`. A masked value gives NaN in the first array.
    """
    dtype = np.result_type(dtype, 1j) if array.dtype.kind == "c" else dtype
    if isinstance(array, jax.Array):
        if array.dtype.kind in "iu" and is_narrowing(array.dtype, dtype):
            low = array & ((1 << (8 * array.dtype.itemsize - np.finfo(dtype).nmant - 1)) - 1)
            high = array - low
        elif is_narrowing(array.dtype, dtype):
            high = array.astype(dtype)
            low = jnp.where(jnp.isfinite(high), array - high.astype(array.dtype), 0)
        else:
            high, low = array, jnp.zeros_like(array)
        return [high.astype(dtype), low.astype(dtype), *[jnp.zeros((), dtype)] * (count - 2)]
    terms, remainder = [], np.ma.getdata(array)
    for _ in range(count):
        terms.append(remainder.astype(dtype))
        if remainder.dtype.kind in "iu":
            # Unsigned subtraction wraps around, so the signed result is exact.
            rounded = np.abs(terms[-1]).astype(np.uint64)
            remainder = remainder.astype(np.uint64) - np.where(terms[-1] < 0, -rounded, rounded)
            remainder = np.asarray(remainder).astype(np.int64)
        else:
            remainder = np.where(np.isfinite(terms[-1]), remainder - terms[-1], 0)
    return [np.where(np.ma.getmask(array), np.nan, terms[0]), *terms[1:]]


@np.errstate(all="ignore")
def subtract_terms(array: Any, terms: Sequence[Any], dtype: np.dtype) -> Any:
    """Return `array` minus the sum of two `split_terms`, rounded to `dtype` only afterward."""
    with use_standard_promotion():
        offset_high, offset_low = split_terms(terms[0], dtype)
        offset_low = offset_low + terms[1].astype(offset_low.dtype)
        if not is_narrowing(array.dtype, dtype):
            array, offset_high, offset_low = promote_arrays(array, offset_high, offset_low)
            return array - offset_high - offset_low
        high, low, lowest = split_terms(array, dtype, 3)
        return (high - offset_high) + (low - offset_low) + lowest


def _find_rounded_columns(
    array: np.ndarray, dtype: np.dtype, block_rows: int, term_count: int
) -> np.ndarray:
    """Return where rounding the real `array` is too coarse in most blocks, `(..., columns)`."""
    *batch_shape, row_count, column_count = array.shape
    block_count = row_count // block_rows
    blocks = array[..., : block_count * block_rows, :]
    blocks = blocks.reshape(*batch_shape, block_count, block_rows, column_count)
    high, low = split_terms(blocks, np.dtype(float))
    high[np.isinf(high)] = np.nan
    values = (high - np.fmax.reduce(high, -2, keepdims=True)) + low
    # The range of a sample is about four standard deviations.
    spread = (np.fmax.reduce(values, -2) - np.fmin.reduce(values, -2)) / 4
    errors = np.where(np.isnan(high), 0, split_terms(blocks, dtype, term_count + 1)[-1])
    # XLA flushes subnormal numbers to zero.
    max_errors = np.abs(errors).max(-2, initial=np.finfo(dtype).tiny)
    is_rounded = (spread > 0) & (max_errors > MAX_RELATIVE_ROUNDING * spread)
    return 2 * is_rounded.sum(axis=-2) > (spread > 0).sum(axis=-2)


@np.errstate(all="ignore")
def check_rounding(
    array: Any, dtype: np.dtype, name: str, window_size: int | None = None, term_count: int = 1
) -> None:
    """Raise `ValueError` if rounding `array (..., n, columns)` would lose a column's variation.

    Args:
        array: the data. It is not checked if it is traced, or on devices of another process.
        dtype: the real dtype to round to.
        name: the argument's name, for the error message.
        window_size: the number of rows over which the spread is measured, or None for all.
        term_count: the number of `split_terms` that represent each value.
    """
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return
    if not can_lose_digits(array, dtype):
        return
    array, row_count = np.asanyarray(array), array.shape[-2]
    block_rows = min(max(window_size or row_count, MIN_SPREAD_ROWS), row_count)
    for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
        if len(indices := np.argwhere(_find_rounded_columns(part, dtype, block_rows, term_count))):
            fix = "Subtract a reference value from it, or change its units"
            if dtype.itemsize < 8:
                fix += ". To compute in float64, pass only NumPy arrays or enable JAX's x64 mode"
            raise ValueError(
                f"{name} would lose its variation in {dtype}: the rounding error of column "
                f"{indices[0, -1]} exceeds {MAX_RELATIVE_ROUNDING} of its spread. {fix}."
            )
