"""Rows of lagged signals, read from the signal arrays without a copy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._statistics.views import Rows, Span, View

# Entry `[h][j]` is the index of the column that equals column `j` delayed by `h` rows.
type DelayedIndices = tuple[tuple[int, ...], ...]


class Tap(NamedTuple):
    """A lagged column, whose row `t` is `argument[t - lag, column]`."""

    argument: str
    column: int
    lag: int


class Taps(NamedTuple):
    """The taps that form the columns of `[X y]`."""

    X: tuple[Tap, ...]
    y: tuple[Tap, ...]

    @property
    def columns(self) -> tuple[Tap, ...]:
        """The taps of `X` followed by those of `y`."""
        return self.X + self.y

    @property
    def max_lag(self) -> int:
        """The largest lag, which is the number of leading rows without a complete history."""
        return max(tap.lag for tap in self.columns)

    def append_delayed(self, max_delay: int) -> tuple[Taps, DelayedIndices]:
        """Append to `y` every distinct tap that is a column delayed by 1 to `max_delay` rows.

        Return the extended taps and the `(max_delay + 1, m)` indices of the delayed columns.
        """
        taps_by_delay = [
            [tap._replace(lag=tap.lag + delay) for tap in self.columns]
            for delay in range(max_delay + 1)
        ]
        columns = tuple(dict.fromkeys(tap for taps in taps_by_delay for tap in taps))
        delayed_indices = tuple(tuple(map(columns.index, taps)) for taps in taps_by_delay)
        return Taps(self.X, columns[len(self.X) :]), delayed_indices

    def make_rows(self, views: Mapping[str, View]) -> Rows:
        """Return the lagged rows of `views` that have a complete history."""
        signals = {tap.argument: views[tap.argument] for tap in self.columns}
        X, y = (_LaggedColumns(signals, taps, self.max_lag) for taps in (self.X, self.y))
        return Rows(X, y, None)


@dataclass(frozen=True)
class _LaggedColumns:
    """A `Columns` implementation that reads `taps`. Its row 0 is row `max_lag` of `signals`."""

    signals: Mapping[str, View]
    taps: tuple[Tap, ...]
    max_lag: int

    @property
    def array(self) -> Array:
        return self.signals[self.taps[0].argument].array

    @property
    def tile_size(self) -> int:
        return self.signals[self.taps[0].argument].tile_size

    @property
    def row_count(self) -> int:
        return self.array.shape[1] - self.max_lag

    @property
    def column_count(self) -> int:
        return len(self.taps)

    def read(self, span: Span, column: int | None = None) -> Array:
        if column is None:
            return jnp.stack([self.read(span, j) for j in range(self.column_count)], axis=2)
        tap = self.taps[column]
        first_row = span.first_row + (self.max_lag - tap.lag)
        return self.signals[tap.argument].read(span._replace(first_row=first_row), tap.column)

    def map_views(self, transform: Callable[[View], View]) -> _LaggedColumns:
        signals = {name: transform(view) for name, view in self.signals.items()}
        return _LaggedColumns(signals, self.taps, self.max_lag)
