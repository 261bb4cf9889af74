"""Conversion of the dataframes and series of pandas, polars and other libraries."""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas

from jaxtls._core.precision import check_rounding

_TEMPORAL_DTYPE_KEYWORDS = ("date", "time", "duration", "period")


def is_pandas(value: Any) -> bool:
    """Return whether `value` is a pandas Series or DataFrame."""
    pandas = get_pandas()
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def as_dataframe(value: Any) -> Any:
    """Return `value` as a pandas or narwhals series or frame, or None if it is not tabular.

    pandas objects are not wrapped, because narwhals rejects repeated column names.
    """
    if is_pandas(value):
        return value
    wrapped = nw.from_native(value, pass_through=True, allow_series=True)
    return wrapped if isinstance(wrapped, nw.Series | nw.DataFrame | nw.LazyFrame) else None


def _get_numpy_dtype(dtype: Any) -> np.dtype:
    """Return the NumPy dtype for a pandas or narwhals `dtype`, or `object` if it is not numeric."""
    if not isinstance(dtype, nw.dtypes.DType):
        return np.dtype(getattr(dtype, "numpy_dtype", dtype if hasattr(dtype, "char") else object))
    if dtype in (nw.Int64, nw.UInt64, nw.Float32):
        return np.dtype(str(dtype).lower())
    return np.dtype(float if dtype.is_numeric() or dtype == nw.Boolean else object)


def _check_numeric(name: str, column_name: Any, dtype: Any) -> None:
    """Raise `TypeError` unless the column of the argument `name` has a numeric `dtype`."""
    if _get_numpy_dtype(dtype).kind not in "biufc":
        is_temporal = any(keyword in str(dtype).lower() for keyword in _TEMPORAL_DTYPE_KEYWORDS)
        raise TypeError(
            f"{name} must hold real numbers, but its column {column_name!r} has dtype {dtype}. "
            "Drop the column, or convert it to "
            f"{'elapsed seconds or days' if is_temporal else 'numbers'}."
        )


def _convert_values(dataframe: Any, dtype: np.dtype) -> np.ndarray:
    """Return the values of `dataframe` in `dtype`, with NaN for nulls, or 0 if it is integer."""
    if is_pandas(dataframe):
        dtypes = [dataframe.dtype] if dataframe.ndim == 1 else set(dataframe.dtypes)
        # Passing `na_value` makes pandas scan for missing values, which NumPy dtypes do not need.
        if all(isinstance(column_dtype, np.dtype) for column_dtype in dtypes):
            return dataframe.to_numpy(dtype)
        return dataframe.to_numpy(dtype, na_value=0 if dtype.kind in "iu" else np.nan)
    is_series = isinstance(dataframe, nw.Series)
    columns: Any = dataframe if is_series else nw.all()
    if dtype.kind in "iu":
        columns = columns.fill_null(0)
    else:
        columns = columns.cast(nw.Float32 if dtype == np.float32 else nw.Float64)
    return (columns if is_series else dataframe.select(columns)).to_numpy()


def to_numpy(dataframe: Any, name: str) -> np.ndarray:
    """Return the values of the argument `name`, from `as_dataframe`. Nulls are NaN or masked."""
    if isinstance(dataframe, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy dataframe. Call its collect() or compute() first.")
    if len(dataframe.shape) == 1:
        names, native_dtypes = [dataframe.name], [dataframe.dtype]
    else:
        names = dataframe.columns
        native_dtypes = list(
            dataframe.dtypes if is_pandas(dataframe) else dataframe.schema.dtypes()
        )
    dtypes = {dtype: _get_numpy_dtype(dtype) for dtype in dict.fromkeys(native_dtypes)}
    for dtype in dtypes:
        _check_numeric(name, names[native_dtypes.index(dtype)], dtype)
    values = _convert_values(
        dataframe,
        np.result_type(np.float32, *(d if d.kind in "fc" else np.float64 for d in dtypes.values())),
    )

    # float64 rounds large 64-bit integers, such as nanosecond timestamps.
    long_dtypes = {key for key, d in dtypes.items() if d.kind in "iu" and d.itemsize == 8}
    if not long_dtypes or not (np.abs(values) > 2**53).any():
        return values
    if len(dtypes) == 1:
        return np.ma.array(_convert_values(dataframe, *dtypes.values()), mask=np.isnan(values))
    for index, dtype in enumerate(native_dtypes):
        if dtype in long_dtypes:
            column = (dataframe.iloc if is_pandas(dataframe) else dataframe)[:, index]
            column_name = f"Column {names[index]!r} of {name}"
            check_rounding(to_numpy(column, name)[:, None], np.dtype(float), column_name)
    return values
