"""Conversion of a `Fit` to a pandas DataFrame."""

from typing import Any

import numpy as np

from jaxtls._core.extras import require_extra
from jaxtls._core.labels import Labels
from jaxtls._core.status import Status
from jaxtls._results.base import get_axis_labels, get_group_labels
from jaxtls._results.terms import Terms
from jaxtls._windows.axis import WindowAxis

with require_extra("pandas"):
    import pandas as pd
    from pandas.api.extensions import take


def _make_window_index(axis: WindowAxis, labels: Labels) -> pd.Index:
    """Return the time, row label or row of each window, after its group unless that is a level."""
    _, codes, times, _ = labels.keys
    if times is not None:
        index = times.take(axis.row_index).to_index()
    elif (row_labels := get_axis_labels(axis, labels)) is not None:
        index = row_labels if isinstance(row_labels, pd.Index) else pd.Index(row_labels, name="row")
    else:
        index = pd.Index(np.r_[axis.row_index], name="row")
    if codes is None or axis.groups is None:
        return index
    groups = axis.groups.to_index()
    if {*groups.names} <= {*index.names}:
        return index
    levels = [
        pd.Index(take(level.array, codes[axis.row_index], allow_fill=True), name=level.name)
        for level in _get_levels(groups)
    ]
    return pd.MultiIndex.from_arrays([*levels, *_get_levels(index)])


def _get_levels(index: pd.Index) -> list[pd.Index]:
    return [index.get_level_values(level) for level in range(index.nlevels)]


def _make_index(fit: Any) -> pd.Index:
    """Return a row index with one level per batch axis of `fit`, and those of its added axis."""
    shape, added_axis = fit.status.shape, fit._intact_axis
    levels = [pd.RangeIndex(size, name=f"axis {axis}") for axis, size in enumerate(shape)]
    if isinstance(added_axis, WindowAxis):
        levels[-1] = _make_window_index(added_axis, fit._labels)
    elif added_axis is not None:
        levels[-1] = added_axis.to_index()
    batch_axes = range(len(shape) - (added_axis is not None))
    for axis, (labels, dim, _) in zip(batch_axes[::-1], fit._labels.batch[::-1], strict=False):
        if labels is not None and len(labels) == shape[axis]:
            levels[axis] = labels
        elif dim is not None:
            levels[axis] = levels[axis].rename(dim)
    if len(levels) == 1:
        return levels[0]
    if get_group_labels(added_axis) is None or levels[-1].nlevels == 1:
        flat_levels = [level.to_flat_index() for level in levels]
        return pd.MultiIndex.from_product(flat_levels, names=[level.name for level in levels])
    *positions, last = np.indices(shape).reshape(len(shape), -1)
    batch_levels = [a.to_flat_index()[i] for a, i in zip(levels[:-1], positions, strict=True)]
    return pd.MultiIndex.from_arrays([*batch_levels, *_get_levels(levels[-1][last])])


def to_dataframe(fit: Any) -> pd.DataFrame:
    """Return the DataFrame that `Fit.to_frame` documents."""
    terms = Terms.from_fit(fit)
    if not fit.status.ndim:
        return pd.DataFrame(terms.compute_statistics(), pd.Index(terms.names, name="term"))
    keys, columns = [], []
    for field in "coef", "stderr", "sigma", "r2", "count", "dof", "rank":
        is_per_term = field in ("coef", "stderr")
        values = np.asarray(getattr(terms.fit if is_per_term else fit, field))
        names = terms.names if is_per_term else [""]
        if field in ("sigma", "r2") and values.ndim > fit.status.ndim:
            names = fit._names.outputs or [f"y{j}" for j in range(values.shape[-1])]
        keys += [(field, name) for name in names]
        columns += [*values.reshape(fit.status.size, len(names)).T]
    statuses = pd.Categorical.from_codes(
        terms.fit.status.ravel(), [status.name for status in Status], validate=False
    )
    # Construct with integer keys, because the input's column names can contain duplicates.
    dataframe = pd.DataFrame(dict(enumerate([*columns, statuses])), _make_index(fit), copy=True)
    dataframe.columns = pd.MultiIndex.from_tuples([*keys, ("status", "")])
    return dataframe
