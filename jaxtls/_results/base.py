"""The base class and the pytree registration of results."""

import dataclasses
from typing import Any

import jax

from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._core.groups import Groups
from jaxtls._core.labels import NO_LABELS, Axis, ColumnNames, Labels
from jaxtls._core.status import Status
from jaxtls._windows.axis import AddedAxis, WindowAxis


class BatchResult:
    """A batch of results with one status each. The last batch axis may hold windows or groups."""

    status: AnyArray
    _axis: AddedAxis | None

    @property
    def ok(self) -> AnyArray:
        """`(...)` whether the status is `Status.OK`."""
        return self.status == Status.OK.value

    @property
    def rows(self) -> AnyArray | None:
        """`(windows,)` the index of the row of each window, or None without windows.

        It is the window's last row, except that a centered window of time or of a group has the
        row at its center.
        """
        if not isinstance(axis := self._intact_axis, WindowAxis):
            return None
        return axis.get_public_rows(get_namespace(self.status))

    @property
    def groups(self) -> Any:
        """The sorted labels of `by`, as a pandas index or a NumPy array, or None without groups."""
        return get_group_labels(self._intact_axis)

    @property
    def _intact_axis(self) -> AddedAxis | None:
        """`_axis`, or None if indexing has removed or shortened it."""
        axis = self._axis
        return axis if axis is not None and self.status.shape[-1:] == (len(axis),) else None

    def _get_group_axis(self) -> Axis | None:
        """Return the labels of the last batch axis if it holds groups, and otherwise None."""
        axis = self._intact_axis
        return Axis(axis.labels) if isinstance(axis, Groups) else None


def get_group_labels(axis: AddedAxis | None) -> Any:
    """Return the labels of the groups of `axis`, or None if it has none."""
    groups = axis.groups if isinstance(axis, WindowAxis) else axis
    return None if groups is None else groups.labels


def get_axis_labels(axis: AddedAxis, labels: Labels) -> Any:
    """Return the group labels, or each window's row label, or None if the rows have none."""
    if not isinstance(axis, WindowAxis):
        return axis.labels
    return None if labels.rows.labels is None else labels.rows.labels[axis.row_index]


def restore_labels(labels: Labels, names: ColumnNames) -> Labels:
    """Return `labels`, or only the column `names` if a tree operation has reset them."""
    if labels is not NO_LABELS or names == ColumnNames():
        return labels
    return Labels(Axis(names.regressors), Axis(names.outputs))


def register_result_dataclass[T](cls: type[T]) -> type[T]:
    """Register the dataclass `cls` as a pytree whose tree operations reset `_labels`.

    A tree operation may reorder the batch, which would invalidate the labels. Fields with the
    metadata `transient` are also reset to their defaults, so they never affect the tree structure.
    """
    data_fields, static_fields, dropped_fields = [], [], []
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if field.name == "_labels" or field.metadata.get("transient"):
            dropped_fields.append(field.name)
        elif field.metadata.get("static"):
            static_fields.append(field.name)
        else:
            data_fields.append(field.name)
    return jax.tree_util.register_dataclass(cls, data_fields, static_fields, dropped_fields)
