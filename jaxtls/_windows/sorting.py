"""The order in which the rows of each group are adjacent, on the host or traced."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtls._core.arrays import AnyArray, get_namespace


def find_first_rows(starts: AnyArray, row_count: int) -> AnyArray:
    """Return for each row the last of the ascending `starts` at or before it. The first is 0."""
    if get_namespace(starts) is np:
        return np.repeat(starts.astype(np.int32), np.diff(starts, append=row_count))
    return lax.cummax(jnp.zeros(row_count, np.int32).at[starts].set(starts, mode="drop"))


class SortedRows(NamedTuple):
    """Rows in runs, one for each group. Rows without a group are in the last run."""

    order: AnyArray | None  # (n,) the input row of each sorted row, or None if they are the same
    codes: AnyArray  # (n,) in sorted order
    run_starts: AnyArray  # the first row of each run, ascending. If traced, it is padded with n.

    @classmethod
    def from_codes(cls, codes: AnyArray) -> SortedRows:
        """Sort rows stably by `codes (n,)`, unless the rows of each group are adjacent."""
        row_count, xp = len(codes), get_namespace(codes)
        order: AnyArray
        is_first: AnyArray
        starts: AnyArray
        if xp is jnp:
            order = jnp.argsort(codes.astype(np.uint32)).astype(np.int32)
            codes = codes[order]
            is_first = jnp.ones(row_count, bool).at[1:].set(codes[1:] != codes[:-1])
            starts = jnp.sort(jnp.where(is_first, lax.iota(np.int32, row_count), row_count))
            return cls(order, codes, starts)
        is_first = np.concatenate([np.ones(min(row_count, 1), bool), codes[1:] != codes[:-1]])
        if np.count_nonzero(is_first) <= (code_count := codes.max(initial=0) + 1):
            run_codes = codes[starts := np.flatnonzero(is_first)]
            if run_codes.min(initial=0) >= 0 and len(np.unique(run_codes)) == len(starts):
                return cls(None, codes, starts)
        # NumPy sorts 16-bit keys in linear time. A negative code wraps around to the largest key.
        keys = codes.astype(np.uint16 if code_count < 2**16 else np.uint32)
        order = np.argsort(keys, stable=True)
        sizes = np.roll(np.bincount(codes + 1), -1)
        run_codes = np.append(np.arange(len(sizes) - 1), -1).astype(np.int32)
        return cls(order, np.repeat(run_codes, sizes), (sizes.cumsum() - sizes)[sizes > 0])

    @property
    def row_count(self) -> int:
        return len(self.codes)

    @property
    def run_stops(self) -> AnyArray:
        xp = get_namespace(self.run_starts)
        return xp.append(self.run_starts, np.int32(self.row_count))[1:]

    def find_first_rows(self) -> AnyArray:
        """Return the first row of the run of each sorted row."""
        return find_first_rows(self.run_starts, self.row_count)

    def find_last_rows(self) -> AnyArray:
        """Return the last row of the run of each sorted row."""
        n = self.row_count
        return n - 1 - find_first_rows(n - self.run_stops[::-1], n)[::-1]

    def find_group_ranges(self, group_count: int) -> tuple[AnyArray, AnyArray]:
        """Return the first sorted row and the row count of each group, by code."""
        xp, starts = get_namespace(self.codes), self.run_starts
        ranges = xp.stack([starts, self.run_stops - starts]).astype(np.int32)
        table = xp.zeros((2, group_count + 1), np.int32)
        if xp is np:
            table[:, self.codes[starts]] = ranges
        elif self.row_count:
            table = table.at[:, self.codes.at[starts].get(mode="fill", fill_value=-1)].set(ranges)
        return table[0, :-1], table[1, :-1]

    def find_positions(self) -> AnyArray:
        """Return the sorted row of each input row."""
        rows = get_namespace(self.codes).arange(self.row_count, dtype=np.int32)
        if self.order is None:
            return rows
        if isinstance(rows, np.ndarray):
            positions = np.empty_like(rows)
            positions[self.order] = rows
            return positions
        return rows.at[self.order].set(rows, unique_indices=True)

    def to_input_rows(self, rows: AnyArray) -> AnyArray:
        """Return the input row of each of the sorted `rows`."""
        return rows if self.order is None else self.order[rows]
