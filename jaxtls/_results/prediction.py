"""Predictions and residuals. NaN outputs that the caller masks do not propagate to gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtls._core.arrays import (
    AnyArray,
    get_compute_dtype,
    get_namespace,
    promote_arrays,
    to_host_array,
    use_standard_promotion,
)
from jaxtls._core.precision import is_narrowing, split_terms, subtract_terms
from jaxtls._core.programs import jit_with_eviction
from jaxtls._core.validation import broadcast_batch_shapes
from jaxtls._results.origin import Origin


def _apply_model_jax(subscripts: str, X: AnyArray, coef: AnyArray, intercept: AnyArray) -> AnyArray:
    """Implement `_apply_model`, zeroing non-finite operands first to keep gradients finite."""
    is_finite_row = jnp.isfinite(X).all(axis=-1, keepdims=True)
    is_finite_fit = jnp.isfinite(intercept)
    X, coef = jnp.where(is_finite_row, X, 0), jnp.where(jnp.isfinite(coef), coef, 0)
    predictions = jnp.einsum(subscripts, X, coef, precision="highest") + intercept
    return jnp.where(is_finite_row & is_finite_fit, predictions, jnp.nan)


def _apply_model(subscripts: str, X: AnyArray, coef: AnyArray, intercept: AnyArray) -> AnyArray:
    """Return `einsum(subscripts, X, coef) + intercept`, or NaN for a non-finite row or fit."""
    if get_namespace(X) is jnp:
        return _apply_model_jax(subscripts, X, coef, intercept)
    predictions = np.einsum(subscripts, X, coef, optimize=True) + intercept
    return np.where(np.isfinite(predictions), predictions, np.nan)


def _as_design_matrix(X: AnyArray, regressor_count: int) -> AnyArray:
    """Return `X` as `(..., n, regressor_count)`. A 1-D `X` is a single regressor."""
    design = X[:, None] if X.ndim == 1 else X
    if design.ndim < 2 or design.shape[-1] != regressor_count:
        hint = (
            "For a batch of lines, pass x[..., None]."
            if regressor_count == 1
            else "For one row, pass x[None]."
        )
        raise ValueError(
            f"X must be (..., n, {regressor_count}) to match the fit, but got {X.shape}. {hint}"
        )
    return design


class Plane(NamedTuple):
    """The fields of a fit that predictions need."""

    coef: AnyArray  # (..., p), or (..., p, d) with several outputs
    intercept: AnyArray
    origin: Origin | None


def _select_fits(array: AnyArray, axis: int, row_fits: AnyArray) -> AnyArray:
    """Return the entries `row_fits (n,)` of the negative `axis` of `array`, or NaN for -1."""
    xp = get_namespace(array, row_fits)
    pad_widths = [(int(index == axis), 0) for index in range(-array.ndim, 0)]
    return xp.take(xp.pad(array, pad_widths, constant_values=np.nan), row_fits + 1, axis)


def _predict_in_parts(
    plane: Plane, multi_output: bool, X: AnyArray, row_fits: AnyArray | None
) -> tuple[AnyArray, list[AnyArray] | None]:
    """Return the predictions `(..., n, d)`, less any large offset, and its two `split_terms`."""
    coef, intercept, origin = plane
    if not multi_output:
        coef, intercept = coef[..., None], intercept[..., None]
    X = _as_design_matrix(X, coef.shape[-2])
    batch_shape = coef.shape[: -2 - (row_fits is not None)]
    broadcast_batch_shapes({"the fit": batch_shape, "X": X.shape[:-2]})
    dtype = get_compute_dtype([X, coef], get_namespace(X, coef))

    def select_rows(array: AnyArray, core_ndim: int = 1) -> AnyArray:
        """Give a field of the fit an axis of rows."""
        if row_fits is None:
            return array[..., None, *[slice(None)] * core_ndim]
        return _select_fits(array, -1 - core_ndim, row_fits)

    def apply_model(X: AnyArray, intercept: AnyArray) -> AnyArray:
        X, slopes, intercept = promote_arrays(X, coef, intercept)
        if row_fits is None:
            return _apply_model("...np,...pd->...nd", X, slopes, select_rows(intercept))
        return _apply_model(
            "...np,...npd->...nd", X, select_rows(slopes, 2), select_rows(intercept)
        )

    if origin is not None:
        x_terms, y_terms = ([select_rows(a[..., i]) for i in (0, 1)] for a in (origin.x, origin.y))
        return apply_model(subtract_terms(X, x_terms, dtype), origin.intercept), y_terms
    if not is_narrowing(coef.dtype, dtype):
        return apply_model(X, intercept), None
    # A float64 fit of NumPy arrays is applied to a JAX array, without JAX's x64 mode.
    if X.dtype.kind in "iu":
        with jax.enable_x64(True):
            terms = split_terms(apply_model(X, intercept), dtype)
        return jnp.zeros_like(terms[0]), terms
    return apply_model(X, 0 * intercept), [*map(select_rows, split_terms(intercept, dtype))]


def _check_output_shape(y: AnyArray, shape: tuple[int, ...], multi_output: bool) -> None:
    """Raise `ValueError` unless `y` broadcasts with predictions of `shape`, row by row."""
    core_ndim = 1 + multi_output
    if y.shape[-core_ndim:] != shape[-core_ndim:]:
        raise ValueError(
            f"y must have the trailing shape {shape[-core_ndim:]} to match the predictions "
            f"{shape}, but got {y.shape}. Use the axis order of the fitted y."
        )
    broadcast_batch_shapes({"the predictions": shape[:-core_ndim], "y": y.shape[:-core_ndim]})


def _subtract_predictions(
    y: AnyArray, predictions: AnyArray, terms: list[AnyArray] | None
) -> AnyArray:
    """Return `y - predictions - sum(terms)`, or NaN where that is not finite."""
    dtype = get_compute_dtype([y, predictions], get_namespace(y, predictions))
    if terms is None and is_narrowing(predictions.dtype, dtype):
        predictions, terms = np.zeros((), dtype), split_terms(predictions, dtype)
    if terms is not None:
        y = subtract_terms(y, terms, dtype)
    y, predictions = promote_arrays(y, predictions)
    xp = get_namespace(y)
    return xp.where(xp.isfinite(y) & xp.isfinite(predictions), y - predictions, np.nan)


def _compute_rows(
    multi_output: bool, plane: Plane, X: AnyArray, y: AnyArray | None, row_fits: AnyArray | None
) -> AnyArray:
    """Implement `predict_rows`."""
    values, terms = _predict_in_parts(plane, multi_output, X, row_fits)
    if y is not None:
        _check_output_shape(y, values.shape if multi_output else values.shape[:-1], multi_output)
        values = _subtract_predictions(y if multi_output else y[..., None], values, terms)
    elif terms is not None:
        values, high, low = promote_arrays(values, *terms)
        values = values + low + high
    return values if multi_output else values[..., 0]


_compute_rows_compiled = jit_with_eviction(_compute_rows)


def _to_device_dtype(array: AnyArray) -> AnyArray:
    """Return a host `array` in a floating dtype of JAX's, and a JAX array unchanged."""
    if isinstance(array, jax.Array):
        return array
    (array,) = promote_arrays(array)
    return to_host_array(array, jax.dtypes.canonicalize_dtype(array.dtype))


def predict_rows(
    plane: Plane,
    multi_output: bool,
    X: AnyArray,
    y: AnyArray | None,
    row_fits: AnyArray | None,
) -> AnyArray:
    """Return the predictions for the rows of `X`, or their residuals unless `y` is None.

    If the last batch axis holds windows or groups, `row_fits (n,)` is each row's index in it.
    """
    with use_standard_promotion():
        # Host data is rounded after any offset is subtracted, which a compiled call cannot do.
        is_on_device = all(isinstance(array, jax.Array) for array in jax.tree.leaves((X, y)))
        if not (isinstance(plane.coef, jax.Array) and (is_on_device or plane.origin is None)):
            return _compute_rows(multi_output, plane, X, y, row_fits)
        X, y = jax.tree.map(_to_device_dtype, (X, y))
        return _compute_rows_compiled(multi_output, plane, X, y, row_fits)
