"""The labels of the axes of dataframes and DataArrays, and those that a result keeps."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtls._core.conversion import is_dataarray
from jaxtls._core.dataframes import as_dataframe, is_pandas

_UNLABELED_TYPES = (np.ndarray, jax.Array, int, float, complex, np.generic, str, range)


class Axis(NamedTuple):
    """What an argument says about one of its axes. Each field is None if it says nothing."""

    labels: Any = None  # a pandas Index, or a tuple of names
    dim: Hashable | None = None  # the name of an xarray dimension
    # The labels of each element of a list, if they differ. Only rows may.
    element_labels: tuple[Any, ...] | None = None

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or self.element_labels is not None

    @property
    def has_default_labels(self) -> bool:
        """Whether the labels are 0, 1, ..., as pandas and polars generate for an array."""
        return self.labels is not None and all(
            str(label).removeprefix("column_") == str(index)
            for index, label in enumerate(self.labels)
        )

    @property
    def names(self) -> tuple[str, ...] | None:
        """The labels as text, or None if there are none or they are pandas' defaults."""
        if self.labels is None:
            return None
        names = tuple(map(str, self.labels))
        return None if names == tuple(map(str, range(len(names)))) else names


class ColumnNames(NamedTuple):
    """The column names of X and y. Each field is None if that argument had no names."""

    regressors: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None


class RowKeys(NamedTuple):
    """The group and the time of each row, in input order. Each is None if the call has none."""

    groups: Any = None  # `Groups`. Traced codes can lack them.
    codes: Any = None  # (n,) the index of each row's group
    times: Any = None  # `Times`
    is_index_time: bool = False  # the times are those of the row labels

    @property
    def has_numeric_time(self) -> bool:
        """Whether `time` holds numbers, which are then the unit of a window's lengths."""
        return not (self.is_index_time or self.times is None or self.times.tick_nanoseconds)


class Labels(NamedTuple):
    """The labels of the arguments of a call. For an ARX model, the regressors are the inputs."""

    regressors: Axis = Axis()
    outputs: Axis = Axis()
    rows: Axis = Axis()
    batch: tuple[Axis, ...] = ()  # the last batch axes, without an axis of windows or groups
    keys: RowKeys = RowKeys()  # only for windows

    @property
    def names(self) -> ColumnNames:
        """The part that is hashable, and that no tree operation can invalidate."""
        return ColumnNames(self.regressors.names, self.outputs.names)


NO_LABELS = Labels()


def are_equal(a: Any, b: Any) -> bool:
    """Return whether two values of `Axis.labels` hold the same labels in the same order."""
    if a is None or b is None:
        return a is b
    if hasattr(a, "equals") and hasattr(b, "equals") and a.equals(b):
        return True
    # Sets compare by identity and hash first, which is also defined for missing labels.
    return len(a) == len(b) and all({i} == {j} for i, j in zip(a, b, strict=True))


def _get_element_axes(elements: Sequence[Any]) -> tuple[Axis, ...]:
    """Return the trailing axes of the array that stacks the nested `elements`."""
    leaves = jax.tree.leaves(list(elements))
    if all(issubclass(cls, _UNLABELED_TYPES) for cls in set(map(type, leaves))):
        return ()
    axes = []
    for group in zip(*(axes[::-1] for axes in map(get_axes, leaves) if axes), strict=False):
        dims = tuple(dict.fromkeys(axis.dim for axis in group if axis.dim is not None))
        labels = tuple(axis.labels for axis in group if axis.labels is not None)
        axis = Axis(dim=dims if len(dims) > 1 else next(iter(dims), None))
        if all(are_equal(labels[0], other) for other in labels):
            axes.append(axis._replace(labels=next(iter(labels), None)))
        else:
            axes.append(axis._replace(element_labels=labels))
    return tuple(axes[::-1])


def get_axes(value: Any) -> tuple[Axis, ...]:
    """Return the last axes of `as_array(value)`. Leading axes without labels may be omitted."""
    if isinstance(value, _UNLABELED_TYPES):
        return ()
    if is_pandas(value):
        return tuple(map(Axis, value.axes))
    if is_dataarray(value):
        indexes = getattr(value, "indexes", {})
        return tuple(
            Axis(indexes.get(dim), None if re.fullmatch(r"dim_\d+", str(dim)) else dim)
            for dim in value.dims
        )
    if isinstance(value, Sequence):
        return _get_element_axes(value)
    columns = getattr(as_dataframe(value), "columns", None)
    return () if columns is None else (Axis(tuple(columns)),)


def get_series_name(value: Any) -> Axis:
    """Return the name of a one-dimensional `value`, as the label of its only column."""
    name = getattr(value, "name", None)
    if name is None or (isinstance(name, str) and not name):
        return Axis()
    # Other arrays use `name` for a storage path or a task key, which a DataArray can inherit.
    if is_dataarray(value):
        return Axis() if name == getattr(value.data, "name", None) else Axis((name,))
    return Axis() if as_dataframe(value) is None else Axis((name,))


def get_column_names(value: Any) -> tuple[str, ...] | None:
    """Return the names of the columns of a table or a series, or None if it has none."""
    axes = get_axes(value)
    return (
        axes[-1] if axes and len(getattr(value, "shape", ())) != 1 else get_series_name(value)
    ).names
