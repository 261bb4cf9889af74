"""The conversion of an argument in any container to an array, which honors its mask."""

import datetime
import numbers
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from narwhals.dependencies import get_pandas

from jaxtls._core.arrays import AnyArray, get_compute_dtype, is_complex, to_host_array
from jaxtls._core.dataframes import as_dataframe, to_numpy
from jaxtls._core.precision import check_rounding

_SCALAR_TYPES = (int, float, complex, np.generic, str, bytes)


def is_dataarray(value: Any) -> bool:
    """Return whether `value` is a DataArray or a Variable of xarray, without importing it."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Variable)


def to_pandas_index(value: Any) -> Any:
    """Return a one-dimensional DataArray as a pandas index with its name, and others unchanged."""
    if not (is_dataarray(value) and value.ndim == 1):
        return value
    index = value.to_index()
    return index if index.nlevels > 1 else index.rename(getattr(value, "name", None))


class ComplexDataError(TypeError, ValueError):
    """Complex data was passed to an operation that supports only real data."""


def _is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biufc" or (
        isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    )


def _describe_non_numeric(value: Any, array: np.ndarray) -> str:
    """Return the cause and the fix for a `value` that NumPy converts to a non-numeric `array`."""
    type_name = type(value).__name__
    if hasattr(value, "toarray"):
        return f"is a sparse {type_name}. Convert it with toarray()"
    if "GroupBy" in type_name:
        return f"is a {type_name}. Pass the columns of the table, and its labels as by="
    if isinstance(value, Mapping):
        return f"is a {type_name}. Convert it to a dataframe or an array"
    element = next((item for item in array.flat if not isinstance(item, numbers.Real)), 0.0)
    if array.dtype.kind in "mM" or isinstance(element, datetime.date | datetime.timedelta):
        return f"holds times ({array.dtype}). Convert them to elapsed seconds or days"
    if array.dtype.kind in "SUT" or isinstance(element, str):
        return f"holds text, such as {str(element)!r}. Convert it to numbers"
    if array.dtype.names:
        return "has a structured dtype. Convert it to a dataframe"
    if type(element).__name__ in ("NoneType", "NAType"):
        return f"holds {element}. Use NaN for a gap"
    if not array.ndim:
        return f"is a {type_name}. Pass an array, a dataframe or a list"
    return f"has dtype {array.dtype}. Convert it with astype(float)"


def _stack_elements(elements: Sequence[Any], name: str) -> AnyArray:
    """Convert nested sequences, whose elements may be anything that `as_array` accepts."""
    leaves = jax.tree.leaves(elements)
    types = set(map(type, leaves))
    xp: ModuleType = np
    is_plain = all(t is np.ndarray or issubclass(t, _SCALAR_TYPES) for t in types)
    if not is_plain and not all(issubclass(t, (jax.Array, int, float)) for t in types):
        elements = [as_array(element, name, real=False) for element in elements]
        xp = np.ma if any(map(np.ma.is_masked, elements)) else np
    if any(issubclass(t, jax.Array) for t in types):
        xp = jnp
        elements = jax.tree.map(lambda leaf: _to_jax_element(leaf, name), elements)
    try:
        return np.ma.stack(elements) if xp is np.ma else xp.asarray(elements)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} has rows of unequal length. Pad them with NaN.") from error


def _to_jax_element(element: Any, name: str) -> Any:
    """Prepare an element of a list that also holds JAX arrays, and so has their precision."""
    if not isinstance(element, np.ndarray):
        return element
    dtype = get_compute_dtype([element], jnp)
    check_rounding(element.reshape(*element.shape, *[1] * (2 - element.ndim)), dtype, name)
    return to_host_array(element, np.result_type(dtype, 1j) if is_complex(element) else dtype)


def _convert_container(value: Any, name: str) -> AnyArray:
    """Return the values of any container as a JAX array, an `ndarray` or a `MaskedArray`."""
    if isinstance(value, _SCALAR_TYPES):
        return np.asarray(value)
    if isinstance(value, Sequence):
        return _stack_elements(value if isinstance(value, list) else list(value), name)
    if not isinstance(value, np.ndarray):
        if is_dataarray(value):
            return as_array(value.data, name, real=False)
        if isinstance(value, Mapping) or "GroupBy" in type(value).__name__:
            return np.empty((), object)  # NumPy would iterate over the keys or the groups.
        if hasattr(value, "__dask_graph__") and hasattr(value, "chunks"):
            # Dask's conversion to an array drops the masks of its chunks.
            return as_array(value.compute(), name, real=False)
        if (dataframe := as_dataframe(value)) is not None:
            return to_numpy(dataframe, name)
        if hasattr(getattr(value, "dtype", None), "numpy_dtype"):  # a nullable array of pandas
            return to_numpy(get_pandas().Series(value), name)
    array = np.asanyarray(value)
    mask = getattr(array, "mask", None)
    values = np.asarray(getattr(array, "unmasked", array))
    return values if mask is None or mask is np.ma.nomask else np.ma.array(values, mask=mask)


def as_array(value: Any, name: str, real: bool = True) -> AnyArray:
    """Convert `value` to a numeric JAX array, `numpy.ndarray` or `numpy.ma.MaskedArray`.

    An array is not copied. A subclass keeps only its values and its mask.

    Args:
        value: an array, a dataframe, a scalar or nested sequences of these.
        name: the argument's name, for error messages.
        real: whether to raise `ComplexDataError` if `value` is complex.
    """
    is_array = type(value) is np.ndarray or isinstance(value, jax.Array)
    array = value if is_array else _convert_container(value, name)
    if not _is_numeric(array.dtype):
        raise TypeError(
            f"{name} must hold real numbers, but {_describe_non_numeric(value, array)}."
        )
    if real and is_complex(array):
        raise ComplexDataError(
            f"{name} must hold real numbers, but has dtype {array.dtype}. "
            "Only X and y of tls, ols and covariance may be complex."
        )
    return array
