"""The alignment layer: each labeled argument is matched by name, or raises `ValueError`.

An axis without labels is matched by position.
"""

import copy
from typing import Any, Literal

import jax
import numpy as np

from jaxtls._core.arrays import AnyArray
from jaxtls._core.conversion import as_array, is_dataarray
from jaxtls._core.dataframes import is_pandas
from jaxtls._core.labels import (
    NO_LABELS,
    Axis,
    Labels,
    RowKeys,
    are_equal,
    get_axes,
    get_series_name,
)
from jaxtls._core.matching import describe_mismatch, has_only_positions, match_labels, match_rows

# "columns" is the regressors followed by the outputs. A batch axis has a negative integer role.
type Role = Literal["rows", "regressors", "outputs", "columns"]


class Alignment:
    """Reads the arguments of one call. The first labels of each axis set its order."""

    def __init__(
        self, labels: Labels = NO_LABELS, source: str = "", added_axis: Axis | None = None
    ) -> None:
        """Start from the `labels` of the result called `source`.

        `added_axis` is given if the arguments have a batch axis for its windows or groups.
        """
        self._has_added_axis = added_axis is not None
        self._references: dict[Role | int, tuple[str, Axis]] = {}
        if labels is not NO_LABELS or (added_axis and added_axis.has_labels):
            batch = labels.batch if added_axis is None else (*labels.batch, added_axis)
            axes: dict[Any, Axis] = dict(zip(range(-len(batch), 0), batch, strict=True))
            axes |= {"regressors": labels.regressors, "outputs": labels.outputs}
            self._references = {role: (source, axis) for role, axis in axes.items()}
        self._source_rows, self._keys = labels.rows, labels.keys
        # The last argument whose rows have no labels, and the last whose rows were reordered.
        self._unlabeled_name = self._reordered_name = ""

    @property
    def labels(self) -> Labels:
        """The labels of the source and of the arguments so far."""
        if not self._references and self._keys is NO_LABELS.keys:
            return NO_LABELS
        batch_rank = -min((role for role in self._references if isinstance(role, int)), default=0)
        batch = tuple(map(self._get_axis, range(-batch_rank, -self._has_added_axis)))
        rows = self._source_rows if self._has_added_axis else self._get_axis("rows")
        regressors, outputs = self._get_axis("regressors"), self._get_axis("outputs")
        return Labels(regressors, outputs, rows, batch, self._keys)

    def without_rows(self) -> Alignment:
        """Return a copy for an argument that has other rows than those so far."""
        other = copy.copy(self)
        other._references = {role: a for role, a in self._references.items() if role != "rows"}
        other._unlabeled_name = other._reordered_name = ""
        return other

    def read(self, value: Any, name: str, *roles: Role, real: bool = True) -> AnyArray:
        """Convert and `align` the argument `name`, whose last axes have these `roles`."""
        return self.align(as_array(value, name, real), get_axes(value), name, *roles)

    def read_columns(self, value: Any, name: str, role: Role, real: bool = True) -> AnyArray:
        """Convert and align `value (..., n, columns)`, or `(n,)` for one column with its name."""
        array = as_array(value, name, real)
        if array.ndim > 1:
            return self.align(array, get_axes(value), name, "rows", role)
        return self._align_series(array, value, name, role)

    def read_outputs(self, y: Any, multi_output: bool, real: bool = True) -> AnyArray:
        """Convert and align `y (..., n)`, or `(..., n, d)` with `multi_output`."""
        if multi_output:
            return self.read_columns(y, "y", "outputs", real)
        return self._align_series(as_array(y, "y", real), y, "y", "outputs")

    def align(
        self,
        array: AnyArray,
        axes: tuple[Axis, ...],
        name: str,
        *roles: Role | None,
        allow_extra: bool = False,
    ) -> AnyArray:
        """Return `array`, whose last axes are `axes`, in the order of the labels so far.

        Args:
            roles: the meaning of the last axes, or None for one that no other argument has. The
                axes before them are batch axes.
            allow_extra: whether to drop the entries whose labels the other arguments lack.
        """
        for index in range(-1, -len(axes) - 1, -1):
            role = roles[index] if -index <= len(roles) else index + len(roles)
            if role is None:
                continue
            if role == "columns":
                self._complete_columns(axes[index], name)
            try:
                order = self._match(axes[index], name, role, allow_extra)
            except ValueError:
                self._check_orientation(axes, index, name, role)
                raise
            if order is not None:
                array = array.take(order, axis=index)
                self._reordered_name = name if role == "rows" else self._reordered_name
        if "rows" in roles:
            self._check_row_order(array, axes, name, roles.index("rows") - len(roles))
        return array

    def get_row_key(self, value: Any, name: str) -> Any:
        """Return `by` or `time`, or the level of the row labels that it names."""
        if not isinstance(value, str):
            return value
        index: Any = self._get_axis("rows").labels
        if value not in (names := [level for level in getattr(index, "names", ()) if level]):
            raise ValueError(
                f"{name}={value!r} is not a level of the index of the rows, which has {names}. "
                f"For a column, pass its values: {name}=table[{value!r}]."
            )
        return index.get_level_values(value)

    def align_row_key(self, array: AnyArray, value: Any, name: str, row_count: int) -> AnyArray:
        """Return the `array (n,)` of `by` or `time` in the order of the rows."""
        if len(array) != row_count:
            raise ValueError(
                f"{name} must have one entry per row, {row_count} in all, but has {len(array)}."
            )
        has_index = is_pandas(value) or is_dataarray(value)
        return self.align(array, get_axes(value)[:1] if has_index else (), name, "rows")

    def set_row_keys(self, keys: RowKeys) -> None:
        """Add `keys` to `labels`, without the arrays that are traced."""
        if isinstance(keys.codes, jax.core.Tracer):
            keys = keys._replace(codes=None)
        if keys.is_index_time or isinstance(keys.times.values, jax.core.Tracer):
            keys = keys._replace(times=None)
        if keys.codes is not None or keys.times is not None:
            self._keys = keys

    def match_result(
        self, labels: Labels, name: str, has_added_axis: bool
    ) -> dict[int, np.ndarray]:
        """Match the `labels` of the result `name`, and return the batch axes' permutations.

        The keys count from the end. Columns cannot be reordered, so another order raises.
        """
        role: Role
        for role, axis in ("regressors", labels.regressors), ("outputs", labels.outputs):
            if self._match(axis, name, role) is not None:
                source, reference = self._references[role]
                mismatch = describe_mismatch(name, axis.labels, source, reference.labels)
                raise ValueError(f"{mismatch} Summarize its rows with the columns in that order.")
        indices = range(-len(labels.batch) - has_added_axis, -has_added_axis)
        orders = {i: self._match(a, name, i) for i, a in zip(indices, labels.batch, strict=True)}
        return {index: order for index, order in orders.items() if order is not None}

    def check_source_rows(self, name: str, reason: str) -> None:
        """Raise unless the rows so far and those of the source start with the same labels."""
        actual, expected = self._get_axis("rows").labels, self._source_rows.labels
        if actual is None or expected is None:
            return
        row_count = min(len(actual), len(expected))
        if not are_equal(actual[:row_count], expected[:row_count]):
            mismatch = describe_mismatch(name, actual, "the fitted series", expected)
            raise ValueError(f"{name} must start with the fitted rows, {reason}. {mismatch}")

    def _align_series(self, array: AnyArray, value: Any, name: str, role: Role) -> AnyArray:
        """Align the `array (..., n)` of `value`, whose name labels the only column of `role`."""
        axes = get_axes(value)
        if array.ndim == 1 and (column := get_series_name(value)).labels is not None:
            # The name of one row of a table is its row label.
            is_row = axes and are_equal(axes[0].labels, self._get_axis(role).labels)
            channels = self._get_axis(-1 - self._has_added_axis).labels
            if role == "outputs" and channels is not None and column.labels[0] in channels:
                # The data of one channel must not be broadcast to the others.
                self._match(column, name, -1 - self._has_added_axis)
            elif not is_row:
                self._match(column, name, role)
        return self.align(array, axes, name, "rows")

    def _get_axis(self, role: Role | int) -> Axis:
        return self._references[role][1] if role in self._references else Axis()

    def _complete_columns(self, axis: Axis, name: str) -> None:
        """Set the labels of `[X y]`. Unnamed columns take the other labels of `axis`, in order."""
        if "columns" in self._references or axis.labels is None:
            return
        labels = tuple(map(str, axis.labels))
        x_names, y_names = (
            part.labels if part.labels and (part.names or {*part.labels} <= {*labels}) else ()
            for part in (self._get_axis("regressors"), self._get_axis("outputs"))
        )
        if axis.has_default_labels and sorted(x_names + y_names) != sorted(labels):
            return
        others = tuple(label for label in labels if label not in x_names + y_names)
        expected = (x_names or others) + (y_names or (others if x_names else ()))
        self._references["columns"] = "[X y]" if x_names or y_names else name, Axis(expected)

    def _check_row_order(
        self, array: AnyArray, axes: tuple[Axis, ...], name: str, index: int
    ) -> None:
        """Raise `ValueError` if rows without labels could follow either of two orders."""
        has_rows = array.ndim >= -index and array.shape[index] > 1
        if has_rows and not (len(axes) >= -index and axes[index].has_labels):
            self._unlabeled_name = name
        if self._unlabeled_name and self._reordered_name:
            raise ValueError(
                f"{self._references['rows'][0]} and {self._reordered_name} order their row labels "
                f"differently, and {self._unlabeled_name} has none. Label it, or sort them."
            )

    def _check_orientation(
        self, axes: tuple[Axis, ...], index: int, name: str, role: Role | int
    ) -> None:
        """Raise `ValueError` if `axes[index]` failed to match because a table is transposed."""
        expected = self._get_axis(role).labels
        if role != "rows" or index != -1 or len(axes) != 2 or expected is None:
            return
        if are_equal(axes[0].labels, expected):
            raise ValueError(
                f"{name} has one column per channel. Pass {name}.T to fit each separately, "
                "or multi_output=True to fit the columns of y jointly."
            ) from None

    def _match(
        self, axis: Axis, name: str, role: Role | int, allow_extra: bool = False
    ) -> np.ndarray | None:
        """Record `axis`, and return the indices that reorder it, or None if it is in order."""
        source, reference = self._references.get(role, (name, Axis()))
        noun = "channel" if isinstance(role, int) else role.removesuffix("s")
        if (
            role != "columns"
            and None not in (axis.dim, reference.dim)
            and axis.dim != reference.dim
        ):
            raise ValueError(
                f"The {noun} axis is the dimension {axis.dim!r} in {name}, but {reference.dim!r} "
                f"in {source}. Transpose or rename them, or call jaxtls.xarray.fit."
            )
        if axis.element_labels and role != "rows":
            first, *others = axis.element_labels
            other = next(labels for labels in others if not are_equal(labels, first))
            mismatch = describe_mismatch("another", other, "the first", first)
            raise ValueError(f"The elements of {name} must have equal {noun} labels: {mismatch}")
        if role == "rows" and isinstance(axis.labels, tuple) and axis.has_default_labels:
            axis = Axis()  # A transposed polars frame has no index to keep.
        elif role != "rows" and not isinstance(role, int) and axis.labels is not None:
            axis = axis._replace(labels=tuple(map(str, axis.labels)))

        order, dim = None, axis.dim if reference.dim is None else reference.dim
        if not reference.has_labels:
            source, reference = name if axis.has_labels else source, axis
        elif axis.has_labels and role == "rows":
            order = match_rows(axis, name, reference, source)
        elif axis.has_labels:
            order = match_labels(axis, name, reference, source, noun, allow_extra)
            if (
                order is None
                and not axis.has_default_labels
                and has_only_positions(reference, axis)
            ):
                source, reference = name, axis
        self._references[role] = source, reference._replace(dim=dim)
        return order
