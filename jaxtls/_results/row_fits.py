"""The window or the group whose fit predicts each row."""

from typing import Any

import numpy as np

from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import AnyArray
from jaxtls._core.groups import Groups, read_groups
from jaxtls._core.validation import is_integer
from jaxtls._windows.axis import AddedAxis, WindowAxis, get_index_namespace


def read_row_codes(
    axis: AddedAxis | None, alignment: Alignment, row_count: int, by: Any
) -> AnyArray | None:
    """Return the group code of each row, or None if `axis` has no groups."""
    if not (isinstance(axis, Groups) or (axis is not None and axis.is_grouped)):
        if by is not None:
            raise ValueError("by requires a fit that was computed with by=. Omit by.")
        return None
    groups = axis if isinstance(axis, Groups) else axis.groups
    fitted_codes = alignment.labels.keys.codes
    if by is None:
        if fitted_codes is None or len(fitted_codes) < row_count:
            raise ValueError("This fit has groups. Pass the group of each row as by=.")
        return fitted_codes[:row_count]
    by = alignment.get_row_key(by, "by")
    codes = read_groups(by, None)[1] if groups is None else groups.find_codes(by, "the fit")
    codes = alignment.align_row_key(codes, by, "by", row_count)
    can_compare = fitted_codes is not None and isinstance(codes, np.ndarray)
    if can_compare and not np.array_equal(codes[: len(fitted_codes)], fitted_codes[:row_count]):
        raise ValueError(
            "by must start with the groups of the fitted rows, because each row uses an "
            "earlier window of its group. Append new rows to the fitted ones."
        )
    return codes


def find_row_fits(
    axis: AddedAxis | None, alignment: Alignment, X: AnyArray, name: str, ahead: Any, by: Any
) -> AnyArray | None:
    """Return the entry of `axis`, or -1, for each row of `X`, which is the argument `name`."""
    row_count = X.shape[-2:][0] if X.ndim else 0
    codes = read_row_codes(axis, alignment, row_count, by)
    if not isinstance(axis, WindowAxis):
        if ahead is not None:
            raise ValueError(f"ahead={ahead!r} requires a fit computed with window=. Omit ahead.")
        return codes
    if ahead is not None and not is_integer(ahead):
        raise ValueError(
            f"ahead must be an integer number of rows, but got {ahead!r}. "
            "Under jit it must be a static argument."
        )
    alignment.check_source_rows(name, "because each row uses an earlier window")
    ahead = 1 if ahead is None else int(ahead)
    return axis.find_latest_windows(row_count, codes, ahead, get_index_namespace(X))
