"""The alignment of DataArrays: an outer join of the rows, and an exact match of other labels."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import promote_arrays
from jaxtls._core.conversion import as_array
from jaxtls._core.labels import Axis, Labels, get_axes
from jaxtls._core.matching import describe_mismatch, find_order
from jaxtls._core.precision import check_rounding

_ARRAY_OPTIONS = ("weights", "x_std", "y_std", "corr", "noise")
_NOISE_DIMS: list[Hashable] = ["jaxtls column", "jaxtls other column"]


class Dims(NamedTuple):
    """The names of the dimensions that are not batch dimensions."""

    rows: Hashable
    regressors: Hashable
    outputs: list[Hashable]  # empty for a single output


def to_numeric(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return the argument `name` with a NumPy dtype, or raise `TypeError` if it is not numeric."""
    if isinstance(array.dtype, np.dtype) and array.dtype.kind in "biufc":
        return array
    return array.copy(deep=False, data=promote_arrays(as_array(array, name, real=False))[0])


def stack_variables(value: Any, name: str, dim: Hashable) -> Any:
    """Stack the variables of a Dataset along `dim`. Any other `value` is returned unchanged."""
    if not isinstance(value, xr.Dataset):
        return value
    variables = {key: to_numeric(array, f"{name}[{key!r}]") for key, array in value.items()}
    dtype = np.result_type(*(array.dtype for array in variables.values()))
    if dtype.kind == "f":
        for key, array in variables.items():
            _check_float64_rounding(array, f"{name}[{key!r}]")
    return value.assign(variables).to_dataarray(dim)


def _check_float64_rounding(array: xr.DataArray, name: str) -> None:
    """Raise `ValueError` if `array` is in memory, and has integers that float64 cannot resolve."""
    if array.chunks is None:
        check_rounding(array.values.reshape(-1, 1), np.dtype(float), name)


def _read_noise(
    noise: Any, X: xr.DataArray, y: xr.DataArray, dims: Dims, ndim: int
) -> xr.DataArray:
    """Return `noise` with its last `ndim` dimensions in the order of the columns of `[X y]`."""
    new_dims = _NOISE_DIMS[:ndim]
    axes = get_axes(noise)[-ndim:]
    if isinstance(noise, xr.DataArray):
        own_dims = [d for d in noise.dims if d == dims.regressors or d not in (*X.dims, *y.dims)]
        if len(column_dims := own_dims[-ndim:]) < ndim:
            raise ValueError(
                f"noise needs {ndim} dimension(s) for the columns of [X y], which neither X nor y "
                f"has, but has the dimensions {noise.dims}."
            )
        axes = tuple(Axis(noise.indexes.get(d)) for d in column_dims)
        noise = noise.drop_vars([k for k, c in noise.coords.items() if {*c.dims} & {*column_dims}])
        noise = to_numeric(noise, "noise").rename(dict(zip(column_dims, new_dims, strict=True)))
    else:
        values = _read_values(noise, "noise", ndim)
        if values.ndim < ndim:
            return xr.DataArray(values)  # The estimator explains the expected shape.
        noise = xr.DataArray(values, dims=new_dims)

    def get_names(array: xr.DataArray, dim: Hashable) -> Axis:
        return Axis(tuple(map(str, array.indexes[dim])) if dim in array.indexes else None)

    outputs = get_names(y, *dims.outputs) if dims.outputs else Axis()
    # The name of a DataArray often describes a whole cube, so it is used only if `noise` has it.
    if not dims.outputs and axes and axes[-1].labels is not None and y.name in axes[-1].labels:
        outputs = Axis((str(y.name),))
    alignment = Alignment(Labels(get_names(X, dims.regressors), outputs), "X")
    for dim, axis in zip(new_dims[::-1], axes[::-1], strict=False):
        noise = noise.isel(
            {dim: alignment.align(np.arange(noise.sizes[dim]), (axis,), "noise", "columns")}
        )
    return noise


def _read_values(value: Any, name: str, max_ndim: int) -> np.ndarray:
    """Convert an option that is not a DataArray, and so cannot have batch axes."""
    values = np.asarray(promote_arrays(as_array(value, name, real=False))[0])
    if values.ndim > max_ndim:
        raise TypeError(
            f"{name} has {values.ndim} axes, so it must be a DataArray that names them."
        )
    return values


def _read_option(value: Any, name: str, dim: Hashable) -> xr.DataArray:
    """Return an option as a DataArray. A vector of any other type lies along `dim`."""
    if isinstance(value, xr.DataArray):
        return to_numeric(value, name)
    values = _read_values(value, name, 1)
    labels = next((axis.labels for axis in get_axes(value)), None)
    if labels is None and values.size == 1:
        return xr.DataArray(values.reshape(()))
    return xr.DataArray(values, None if labels is None else {dim: labels.rename(dim)}, [dim])


def _get_dim_labels(array: xr.DataArray, dim: Hashable) -> dict[Hashable, pd.Index]:
    """Return the index of `dim` or, if it has none, every other coordinate along it, by name."""
    if dim in array.indexes:
        return {dim: array.indexes[dim]}
    return {name: pd.Index(c.values) for name, c in array.coords.items() if c.dims == (dim,)}


def _match_dims(arrays: dict[str, xr.DataArray], row_dim: Hashable) -> dict[str, xr.DataArray]:
    """Put each dimension in the order of the first array that labels it, except indexed rows."""
    references: dict[Hashable, tuple[str, pd.Index]] = {}
    matched = {}
    for name, array in arrays.items():
        for dim in array.dims:
            for key, labels in _get_dim_labels(array, dim).items():
                source, expected = references.setdefault(key, (name, labels))
                if key == row_dim or labels.equals(expected):
                    continue
                if key != dim or (order := find_order(labels, expected)) is None:
                    raise ValueError(
                        f"The {key!r} labels do not match: "
                        f"{describe_mismatch(name, labels, source, expected)} Select the same ones."
                    )
                array = array.isel({dim: order})
        matched[name] = array
    return matched


def _join_rows(arrays: dict[str, xr.DataArray], dim: Hashable) -> dict[str, xr.DataArray]:
    """Give every array each row that any has, in sorted order, with NaN where it had none."""
    indexes = {name: array.indexes[dim] for name, array in arrays.items() if dim in array.indexes}
    source, first = next(iter(indexes.items()), (None, None))
    if first is None or all(index.equals(first) for index in indexes.values()):
        return arrays
    for name, index in indexes.items():
        mismatch = f"{name} and {source} have no label of {dim!r} in common"
        if len(index) and len(first) and not index.isin(first).any():
            raise ValueError(f"{mismatch}: {describe_mismatch(name, index, str(source), first)}")
        if not index.is_unique:
            raise ValueError(f"{name} repeats labels of {dim!r}, so all arrays need equal labels.")
    is_descending = all(index.is_monotonic_decreasing for index in indexes.values())
    rows = functools.reduce(pd.Index.union, indexes.values()).sort_values(
        ascending=not is_descending
    )
    joined = {}
    for name, array in arrays.items():
        if dim in array.dims and name not in indexes:
            raise ValueError(
                f"The arrays have different labels of {dim!r}, so {name} needs labels too. "
                "Pass it as a DataArray with that coordinate."
            )
        if name in indexes and len(indexes[name]) < len(rows) and array.dtype.kind in "biu":
            _check_float64_rounding(array, name)
            array = array.astype(float)
        joined[name] = array.reindex({dim: rows}, copy=False) if name in indexes else array
    return joined


def align_arguments(
    X: xr.DataArray, y: xr.DataArray, options: dict[str, Any], dims: Dims, is_correlated: bool
) -> tuple[dict[str, xr.DataArray], dict[str, list[Hashable]]]:
    """Return X, y and the array `options` with equal labels, and the core dimensions of each."""
    x_dims = [dims.rows, dims.regressors]
    arrays = {"X": X, "y": y}
    core_dims: dict[str, list[Hashable]] = {"X": x_dims, "y": [dims.rows, *dims.outputs]}
    for name in _ARRAY_OPTIONS:
        value = options.get(name)
        if value is None or isinstance(value, str | int | float):
            continue
        if name == "noise":
            arrays[name] = _read_noise(value, X, y, dims, 1 + is_correlated)
            core_dims[name] = [d for d in _NOISE_DIMS if d in arrays[name].dims]
            continue
        core_dims[name] = x_dims if name in ("x_std", "corr") else [dims.rows]
        # As in a direct call, a vector has one value per row if it cannot have one per regressor.
        value, p = stack_variables(value, name, dims.regressors), X.sizes[dims.regressors]
        is_per_row = np.shape(value) != (p,) and (name == "corr" or p == 1)
        arrays[name] = _read_option(value, name, dims.rows if is_per_row else core_dims[name][-1])
    if "halflife" in options:
        arrays["halflife"], core_dims["halflife"] = to_numeric(options["halflife"], "halflife"), []
    arrays = _join_rows(_match_dims(arrays, dims.rows), dims.rows)
    arrays = dict(zip(arrays, xr.align(*arrays.values(), join="exact", copy=False), strict=True))
    for name, array in arrays.items():
        sizes = {d: arrays["X"].sizes[d] for d in core_dims[name] if d not in array.dims}
        arrays[name] = array.expand_dims(sizes)
    return arrays, core_dims
