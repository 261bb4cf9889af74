"""Fit xarray's labeled arrays, in memory or lazily with dask."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxtls._api.options import Correlated
from jaxtls._core.extras import require_extra
from jaxtls._core.groups import Groups
from jaxtls._core.status import Status
from jaxtls._results.fit import Fit
from jaxtls._results.spectrum import Spectrum
from jaxtls._windows.axis import AddedAxis
from jaxtls._windows.specs import Exponential

with require_extra("xarray"):
    import xarray as xr

    from jaxtls.xarray._alignment import Dims, align_arguments, stack_variables, to_numeric
    from jaxtls.xarray._grouping import read_row_options

__all__ = ["fit"]

# Temporary name of the dimension of windows or groups, which cannot share the name of the row
# dimension or of its coordinates until `_assign_labels` runs.
_ADDED_DIM = "jaxtls fits"


def _get_unique_dim(candidates: Sequence[Hashable], role: str, keyword: str) -> Hashable | None:
    """Return the only candidate, or None if there is none. Raise if there are several."""
    if len(candidates) > 1:
        raise ValueError(
            f"The {role} dimension is ambiguous: it could be any of {list(candidates)}. "
            f"Specify it with {keyword}=."
        )
    return candidates[0] if candidates else None


def _get_public_fields(result: Any) -> dict[str, Any]:
    """Return the public dataclass fields of `result` that are not None, by name."""
    return {
        field.name: value
        for field in dataclasses.fields(result)
        if (value := getattr(result, field.name)) is not None and not field.name.startswith("_")
    }


def _call_estimator(
    estimator: Callable[..., Any],
    core_ndims: dict[str, int],
    options: dict,
    is_correlated: bool,
    *arrays: Any,
) -> Any:
    """Call `estimator` on `arrays`, whose names and core ranks are given by `core_ndims`.

    Every array is expanded to the same number of batch axes, so that no shape is ambiguous.
    """
    operands = list(zip(core_ndims, arrays, core_ndims.values(), strict=True))
    batch_ndim = max(array.ndim - core_ndim for _, array, core_ndim in operands)
    arguments = {
        name: array[(None,) * (batch_ndim + core_ndim - array.ndim)]
        for name, array, core_ndim in operands
    }
    if is_correlated:
        arguments["noise"] = Correlated(arguments["noise"])
    if "halflife" in arguments:
        window = dataclasses.replace(options["window"], halflife=arguments.pop("halflife"))
        options = options | {"window": window}
    return estimator(arguments.pop("X"), arguments.pop("y"), **arguments, **options)


def _compute_field_arrays(call_estimator: Callable[..., Any], *arrays: Any) -> tuple[Any, ...]:
    """Return the fields of `call_estimator(*arrays)` as the tuple that `apply_ufunc` expects."""
    return tuple(_get_public_fields(call_estimator(*arrays)).values())


def _get_field_dims(
    result: Any, dim: Hashable, regressor_dim: Hashable, output_dims: list[Hashable]
) -> dict[str, list[Hashable]]:
    """Return the dimension names of each field of an unbatched `result`."""
    core_dims: dict[str, list[Hashable]] = {
        "coef": [regressor_dim, *output_dims],
        "stderr": [regressor_dim, *output_dims],
        "entry_coef": [regressor_dim],
        "cov": ["term", *output_dims, "other_term", *(f"other_{name}" for name in output_dims)],
        "kept": [regressor_dim if getattr(result, "f_statistic", None) is None else "component"],
        "singular_values": ["component"],
        "f_statistic": ["component"],
        "vectors": ["column", "component"],
    }
    added_dims: list[Hashable] = [_ADDED_DIM] * result.status.ndim
    field_dims = {
        name: added_dims + core_dims.get(name, output_dims if array.ndim > len(added_dims) else [])
        for name, array in _get_public_fields(result).items()
    }
    return field_dims | ({"outliers": [dim]} if "outliers" in field_dims else {})


def _check_result_names(
    arrays: dict[str, xr.DataArray], field_dims: dict[str, list[Hashable]], own_dims: list[Hashable]
) -> None:
    """Raise `ValueError` if the result uses the name of a coordinate or dimension of `arrays`.

    `own_dims` are the core dimensions of the arrays, starting with that of the rows.
    """
    new_dims = {name for dims in field_dims.values() for name in dims}.difference(own_dims)
    has_rows = not {_ADDED_DIM, own_dims[0]}.isdisjoint(itertools.chain(*field_dims.values()))
    for argument, array in arrays.items():
        names = (
            name
            for name in (*array.dims, *array.coords)
            if has_rows or own_dims[0] not in array[name].dims
        )
        if conflicts := {*field_dims, "ok", *new_dims}.intersection(names):
            name = min(conflicts, key=str)
            raise ValueError(
                f"{argument} has a coordinate or dimension {name!r}, which is also a name in the "
                f"result. Rename it, as with {argument}.rename({{{name!r}: '{name}_'}})."
            )


def _rechunk_core_dims(array: xr.DataArray, core_dims: list[Hashable]) -> xr.DataArray:
    """Rechunk a dask-backed `array`, if necessary, to a single chunk along each of `core_dims`."""
    if not any(len(array.chunksizes.get(name, ())) > 1 for name in core_dims):
        return array
    return array.chunk({name: -1 if name in core_dims else "auto" for name in array.dims})


def fit(
    estimator: Callable[..., Any],
    X: xr.DataArray | xr.Dataset,
    y: xr.DataArray,
    dim: Hashable,
    *,
    regressor_dim: Hashable | None = None,
    output_dim: Hashable | None = None,
    **options: Any,
) -> xr.Dataset:
    """Fit along `dim`, once for each point of the other dimensions.

    Dimensions and labels are matched by name, in any order. A row that some arrays lack is a
    missing row, and any other labels that differ raise `ValueError`. With dask arrays the result is
    lazy.

    Args:
        estimator: `jaxtls.tls`, `ols`, `pcr`, `stepwise`, `wtls` or `spectrum`.
        X: The regressors, along the one dimension that y does not have. If there is no such
            dimension, X is a single regressor. The variables of a Dataset are stacked along
            "regressor".
        y: The output.
        dim: The row dimension. A window dimension takes its name, and each window the
            coordinates of its row.
        regressor_dim: The regressor dimension. Required only if X has several dimensions that y
            does not have.
        output_dim: A dimension of y whose entries are fitted jointly. With `multi_output=True`,
            the default is the one that X does not have.
        **options: Keyword arguments of `estimator`. `weights`, `x_std`, `y_std`, `corr` and
            `noise` may be DataArrays, as may the matrix in `Correlated`. The columns of `noise` lie
            along a dimension that neither X nor y has. `by` and `time` may be DataArrays or the
            names of coordinates along `dim`, whose own timestamps are the default `time`. Groups
            lie along a dimension with the name of `by`. A `halflife` may be a DataArray of numbers.

    Returns:
        A Dataset with one variable per field of the `Fit`, and `ok`.
    """
    X = stack_variables(X, "X", "regressor")
    for name, array in ("X", X), ("y", y):
        if not isinstance(array, xr.DataArray):
            raise TypeError(f"{name} must be a DataArray, but got {type(array).__name__}.")
        if dim not in array.dims:
            raise ValueError(f"dim={dim!r} must be one of the dimensions of {name}: {array.dims}.")
    X, y = to_numeric(X, "X"), to_numeric(y, "y")
    for keyword, value, array in ("regressor_dim", regressor_dim, X), ("output_dim", output_dim, y):
        if value is not None and value not in array.dims:
            raise ValueError(f"{keyword}={value!r} must be one of the dimensions {array.dims}.")
    regressor_dim = regressor_dim or _get_unique_dim(
        [name for name in X.dims if name not in y.dims], "regressor", "regressor_dim"
    )
    needs_default_name = regressor_dim is None and X.name is None
    if regressor_dim is None:
        regressor_dim = "regressor"
        X = X.expand_dims(regressor=1 if needs_default_name else [X.name])
    if options.get("multi_output") and output_dim is None:
        output_dim = _get_unique_dim(
            [name for name in y.dims if name not in X.dims], "output", "output_dim"
        )
    output_dims = [] if output_dim is None else [output_dim]
    options |= {"multi_output": True} if output_dims else {}

    is_correlated = isinstance(options.get("noise"), Correlated)
    if is_correlated:
        options["noise"] = options["noise"].covariance
    window = options.get("window")
    if isinstance(window, Exponential) and isinstance(window.halflife, xr.DataArray):
        options["halflife"] = window.halflife
    arrays, core_dims = align_arguments(
        X, y, options, Dims(dim, regressor_dim, output_dims), is_correlated
    )
    if needs_default_name and regressor_dim not in arrays["X"].coords:
        arrays["X"] = arrays["X"].assign_coords({regressor_dim: ["x0"]})
    options = {name: value for name, value in options.items() if name not in arrays}
    options |= read_row_options(options, arrays, dim)

    core_ndims = {name: len(dims) for name, dims in core_dims.items()}
    call_estimator = functools.partial(
        _call_estimator, estimator, core_ndims, options, is_correlated
    )
    # Trace one unbatched fit to get the shape and dtype of each field without computing it.
    with jax.enable_x64(True):
        abstract_inputs = (
            jax.ShapeDtypeStruct(
                [array.sizes[d] for d in core_dims[name]], array.dtype.newbyteorder("=")
            )
            for name, array in arrays.items()
        )
        abstract_result = jax.eval_shape(call_estimator, *abstract_inputs)
    if not isinstance(abstract_result, Fit | Spectrum):
        raise TypeError(
            f"estimator must return a Fit or a Spectrum, but got {type(abstract_result).__name__}."
        )
    fields = _get_public_fields(abstract_result)
    field_dims = _get_field_dims(abstract_result, dim, regressor_dim, output_dims)
    _check_result_names(arrays, field_dims, [dim, regressor_dim, *output_dims])
    output_sizes = {
        d: size
        for name, field in fields.items()
        for d, size in zip(field_dims[name], field.shape, strict=True)
    }
    field_arrays = xr.apply_ufunc(
        functools.partial(_compute_field_arrays, call_estimator),
        *(_rechunk_core_dims(array, core_dims[name]) for name, array in arrays.items()),
        input_core_dims=list(core_dims.values()),
        output_core_dims=list(field_dims.values()),
        dask="parallelized",
        output_dtypes=[field.dtype for field in fields.values()],
        dask_gufunc_kwargs={"output_sizes": output_sizes, "allow_rechunk": True},
        keep_attrs=False,
    )
    dataset = xr.Dataset(dict(zip(fields, field_arrays, strict=True)))
    dataset = _label_added_dim(dataset, arrays, dim, abstract_result._axis, options)
    return _assign_labels(dataset, arrays, regressor_dim)


def _label_added_dim(
    dataset: xr.Dataset,
    arrays: dict[str, xr.DataArray],
    dim: Hashable,
    axis: AddedAxis | None,
    options: dict[str, Any],
) -> xr.Dataset:
    """Return `dataset` with the name and the coordinates of its windows or groups."""
    if axis is None:
        return dataset
    if isinstance(axis, Groups):
        labels = axis.to_index()
        name = "group" if labels.name in (None, dim) else labels.name
        dataset = dataset.drop_vars([name], errors="ignore").rename({_ADDED_DIM: name})
        return dataset.assign_coords({name: labels.to_flat_index().rename(name)})
    dataset = dataset.rename({_ADDED_DIM: dim})
    for array in arrays["X"], arrays["y"]:
        other_names = [
            name for name, coordinate in array.coords.items() if dim not in coordinate.dims
        ]
        rows = array.coords.to_dataset().drop_vars(other_names)
        dataset = dataset.assign_coords(
            rows.isel({dim: axis.row_index}, missing_dims="ignore").coords
        )
    for default_name, option in ("group", "by"), ("time", "time"):
        values = options.get(option)
        if values is not None and (name := values.name or default_name) not in dataset.coords:
            dataset = dataset.assign_coords({name: (dim, values.to_flat_index()[axis.row_index])})
    return dataset


def _assign_labels(
    dataset: xr.Dataset, arrays: dict[str, xr.DataArray], regressor_dim: Hashable
) -> xr.Dataset:
    """Return `dataset` with term coordinates, attributes and `ok`."""
    for array in reversed(arrays.values()):
        for name, coordinate in array.coords.items():
            if name in dataset.coords and coordinate.attrs:
                dataset[name].attrs = dict(coordinate.attrs)
    if "cov" in dataset:
        term_names = [*map(str, dataset[regressor_dim].values), "intercept"]
        dataset = dataset.assign_coords(term=term_names, other_term=term_names)
    # The netCDF (CF) conventions for a flag variable.
    dataset["status"].attrs = {
        "flag_values": np.array(list(Status), np.int32),
        "flag_meanings": " ".join(status.name for status in Status),
    }
    status = dataset["status"].variable
    return dataset.assign(ok=(status.dims, status.data == Status.OK.value))
