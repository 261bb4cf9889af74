"""The batch axis that `window=` or `by=` adds to a result, and the entry that predicts each row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._core.groups import Groups
from jaxtls._windows.sorting import SortedRows


def _to_array(rows: range | np.ndarray, xp: Any = np) -> AnyArray:
    if isinstance(rows, range):
        return xp.arange(rows.start, rows.start + len(rows) * rows.step, rows.step)
    return xp.asarray(rows)


@dataclasses.dataclass(frozen=True, eq=False)
class WindowAxis:
    """The windows of a result. It is hashable, so that it can be static under `jit`."""

    rows: range | np.ndarray  # the input row that labels each window
    # The last input row of each window, or None if it was traced. A range can extend past the data.
    end_rows: range | np.ndarray | None
    is_grouped: bool = False
    groups: Groups | None = None  # None if they are not grouped, or the codes were traced

    def __len__(self) -> int:
        return len(self.rows)

    def __hash__(self) -> int:
        return hash((len(self), self.groups))

    def __eq__(self, other: object) -> bool:
        def are_equal(a: Any, b: Any) -> bool:
            return np.array_equal(a, b) if np.ndarray in (type(a), type(b)) else a == b

        return isinstance(other, WindowAxis) and all(
            are_equal(value, getattr(other, name)) for name, value in vars(self).items()
        )

    @property
    def row_index(self) -> slice | np.ndarray:
        """The index that selects `rows` from an array."""
        rows = self.rows
        return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def get_public_rows(self, xp: Any) -> AnyArray:
        """Return the value of `Fit.rows`."""
        return _to_array(self.end_rows if isinstance(self.end_rows, range) else self.rows, xp)

    def find_latest_windows(
        self, row_count: int, codes: AnyArray | None, ahead: int, xp: Any
    ) -> AnyArray:
        """Return for each row the latest window that ends `ahead` rows before it, or -1.

        With `codes (n,)`, the windows and the rows are those of the row's group.
        """
        if (end_rows := self.end_rows) is None:
            raise ValueError(
                "Centered windows of a traced time or by cannot predict, because their last rows "
                "are not stored. Omit center=True, or pass time and by as constants."
            )
        if codes is None and isinstance(end_rows, range):
            shift = min(max(ahead + end_rows.start, -len(self) * end_rows.step), row_count)
            return xp.clip((xp.arange(row_count) - shift) // end_rows.step, -1, len(self) - 1)
        runs = SortedRows.from_codes(np.zeros(row_count, np.int32) if codes is None else codes)
        xp, ends, positions = get_namespace(runs.codes), _to_array(end_rows), runs.find_positions()
        first_rows, last_rows = runs.find_first_rows()[positions], runs.find_last_rows()[positions]
        windows = np.flatnonzero(ends < row_count)
        order = xp.argsort(end_positions := positions[ends[windows]], stable=True)
        limits = xp.minimum(positions - max(min(ahead, row_count), -row_count), last_rows)
        # The first entry stands for the absence of an earlier window.
        none = xp.full(1, -1)
        end_positions = xp.concatenate([none, end_positions[order].astype(none.dtype)])
        latest = xp.searchsorted(end_positions[1:], limits.astype(none.dtype), "right")
        is_found = end_positions[latest] >= first_rows.astype(none.dtype)
        is_found &= runs.codes[positions] >= 0
        return xp.where(is_found, xp.concatenate([none, xp.asarray(windows)[order]])[latest], -1)


type AddedAxis = WindowAxis | Groups


def get_index_namespace(*arrays: AnyArray) -> Any:
    """Return `jax.numpy` if any of `arrays` is traced. Otherwise indices are cheaper in NumPy."""
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np
