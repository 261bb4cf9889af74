"""The labels of `by`, from any container, as sorted groups and an integer code for each row."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas

from jaxtls._core.arrays import AnyArray
from jaxtls._core.conversion import to_pandas_index
from jaxtls._core.dataframes import as_dataframe
from jaxtls._core.labels import are_equal
from jaxtls._core.matching import format_labels
from jaxtls._core.validation import check_positive_integers

# The code of a row whose label is missing.
NO_GROUP = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """The sorted labels of the groups. It is hashable, so that it can be static under `jit`."""

    labels: Any  # a pandas Index or a NumPy array
    name: Hashable = None

    def __len__(self) -> int:
        return len(self.labels)

    def __hash__(self) -> int:
        return hash((len(self), self.name))

    def __eq__(self, other: object) -> bool:
        is_similar = isinstance(other, Groups) and self.name == other.name
        return self is other or (is_similar and are_equal(self.labels, other.labels))  # type: ignore[attr-defined]

    def to_index(self) -> Any:
        """Return the labels as a pandas index. pandas must have been imported."""
        if hasattr(self.labels, "nlevels") and any(self.labels.names):
            return self.labels
        return get_pandas().Index(self.labels, name=self.name or "group", tupleize_cols=False)

    def find_codes(self, by: Any, source: str) -> AnyArray:
        """Return the codes of new rows in these groups of `source`. A traced `by` holds codes."""
        if isinstance(by, jax.core.Tracer):
            return read_groups(by, len(self))[1]
        groups, codes = read_groups(by, None)
        assert groups is not None
        labels, known_labels = _to_list(groups.labels), _to_list(self.labels)
        indices = {label: index for index, label in enumerate(known_labels)}
        if unknown := [label for label in labels if label not in indices]:
            raise ValueError(
                f"by has the labels {format_labels(unknown)}, but {source} has only the groups "
                f"{format_labels(known_labels)}. Drop those rows, or make their labels missing."
            )
        return np.array([*map(indices.get, labels), NO_GROUP], np.int32)[codes]


def _to_list(labels: Any) -> list[Any]:
    """Return `labels` as objects whose hashes do not depend on the container."""
    pandas = get_pandas()
    return list(pandas.Index(labels) if pandas and labels.dtype.kind in "mM" else labels)


def _is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    # pandas' NA is neither equal nor unequal to itself.
    return (
        label is None or not isinstance(is_equal := label == label, bool | np.bool_) or not is_equal
    )


def _sort_labels(labels: Iterable[Any]) -> list[Any]:
    """Sort the `labels` that are not missing. Those that cannot be compared are sorted as text."""
    present = [label for label in labels if not _is_missing(label)]
    try:
        return sorted(present)
    except TypeError:
        return sorted(present, key=lambda label: (type(label).__name__, str(label)))


def _factorize_objects(values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    try:
        labels = _sort_labels(set(values))
    except TypeError as error:
        raise TypeError(f"by must hold one hashable label for each row: {error}.") from None
    indices = {label: index for index, label in enumerate(labels)}
    codes = np.fromiter((indices.get(value, NO_GROUP) for value in values), np.int32, len(values))
    is_uniform = len(set(map(type, labels))) == 1 and isinstance(labels[0], int | float | str)
    return np.array(labels) if is_uniform else np.fromiter(labels, object, len(labels)), codes


def _factorize_array(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype.kind in "OV" or np.ma.is_masked(values) or not len(values):
        return _factorize_objects(values.tolist())
    values = np.asarray(values)
    is_new = np.concatenate([[True], values[1:] != values[:-1]])
    if 4 * np.count_nonzero(is_new) < len(values):
        starts = np.flatnonzero(is_new)
        labels, codes = _factorize_array(values[starts])
        return labels, np.repeat(codes, np.diff(starts, append=len(values)))
    if values.dtype.kind == "i" and values.min() >= 0 and values.max() < 2 * len(values):
        is_present = np.bincount(values) > 0
        return np.flatnonzero(is_present), (is_present.cumsum(dtype=np.int32) - 1)[values]
    labels = np.unique(values[is_present := values == values])
    return labels, np.where(is_present, np.searchsorted(labels, values), NO_GROUP).astype(np.int32)


def _factorize_pandas(index: Any) -> tuple[Any, np.ndarray]:
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iu":
        labels, codes = _factorize_array(index.values)
        return get_pandas().Index(labels, name=index.name), codes
    codes, labels = index.factorize()
    if getattr(labels.dtype, "ordered", False):
        order = labels.argsort()
    else:
        indices = {label: i for i, label in enumerate(labels)}
        order = np.array([indices[label] for label in _sort_labels(indices)], int)
    new_codes = np.full(len(labels) + 1, NO_GROUP, np.int32)
    new_codes[order] = np.arange(len(order))
    return labels[order].set_names(index.names), new_codes[codes]


def _factorize_series(series: Any) -> tuple[np.ndarray, np.ndarray]:
    """Factorize a narwhals `series`, without converting each row to a Python object."""
    if series.dtype.is_numeric() and not series.null_count():
        return _factorize_array(series.to_numpy())
    values = series.drop_nulls().unique().to_list()
    labels, codes = _factorize_objects(values)
    if not values:
        return labels, np.full(len(series), NO_GROUP, np.int32)
    codes = series.replace_strict(values, codes.tolist(), return_dtype=nw.Int32)
    return labels, codes.fill_null(NO_GROUP).to_numpy()


def _factorize(by: Any) -> tuple[Any, np.ndarray]:
    """Return the sorted labels of `by`, and the index in them of each row's label."""
    by = to_pandas_index(by)
    if pandas := get_pandas():
        if isinstance(by, pandas.DataFrame):
            by = pandas.MultiIndex.from_frame(by) if by.shape[1] > 1 else by.iloc[:, 0]
        if isinstance(by, pandas.Series | pandas.api.extensions.ExtensionArray):
            by = pandas.Index(by, tupleize_cols=False)
        if isinstance(by, pandas.Index):
            return _factorize_pandas(by)
    if isinstance(table := as_dataframe(by), nw.DataFrame):
        return _factorize_objects(table.rows()) if table.shape[1] > 1 else _factorize(table[:, 0])
    if isinstance(table, nw.Series):
        return _factorize_series(table)
    if isinstance(by, list | tuple):
        return _factorize_objects(list(by))
    if (values := np.asanyarray(by)).ndim != 1:
        raise ValueError(f"by must be (n,), with one label for each row, but got {values.shape}.")
    return _factorize_array(values)


def read_groups(by: Any, group_count: int | None) -> tuple[Groups | None, AnyArray]:
    """Return the groups of `by` and the int32 codes `(n,)`. Only a traced `by` can have no groups.

    If `by` is traced or `group_count` is given, `by` holds codes, of which a negative is missing.
    """
    is_traced = isinstance(by, jax.core.Tracer)
    if group_count is None and not is_traced:
        labels, codes = _factorize(by)
        series = as_dataframe(by)
        return Groups(
            labels,
            (series.name or None)
            if isinstance(series, nw.Series)
            else getattr(labels, "name", None),
        ), codes
    codes = by if is_traced else np.asarray(by)
    if codes.dtype.kind not in "iu" or codes.ndim != 1:
        raise ValueError(
            "Under jit or with group_count, by must hold one integer code for each row, but it is "
            f"{codes.dtype} {codes.shape}. Use numpy.unique(by, return_inverse=True)."
        )
    if group_count is None:
        return None, jax.numpy.maximum(codes.astype(np.int32), NO_GROUP)
    check_positive_integers(group_count=group_count)
    if not is_traced and codes.max(initial=0) >= group_count:
        raise ValueError(f"by has the code {codes.max()}, but group_count is {group_count}.")
    xp, codes = jax.numpy if is_traced else np, codes.astype(np.int32)
    is_valid = (codes >= 0) & (codes < group_count)
    return Groups(np.arange(group_count)), xp.where(is_valid, codes, NO_GROUP)
