"""Rows copied to column-major storage, for solvers that reweight them repeatedly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.barriers import materialize
from jaxtls._linalg.batched import all_axis0
from jaxtls._statistics.masks import find_complete_entries, mask_weights
from jaxtls._statistics.views import Rows, Span, View


@dataclass(frozen=True)
class _StackedColumns:
    """`Columns` that are stored consecutively along the fit axis of a single-column `View`."""

    first_column: View
    column_count: int

    @property
    def array(self) -> Array:
        return self.first_column.array

    @property
    def tile_size(self) -> int:
        return self.first_column.tile_size

    @property
    def row_count(self) -> int:
        return self.first_column.row_count

    def read(self, span: Span, column: int | None = None) -> Array:
        """Return the values `(batch, rows, columns)` of `span`, or `(batch, rows)` of `column`."""
        if column is not None:
            return self.first_column._replace(
                fit_indices=self.first_column.fit_indices + column * self.tile_size
            ).read(span, 0)
        stacked = self.first_column._replace(tile_size=self.column_count * self.tile_size).read(
            span, 0
        )
        return jnp.moveaxis(stacked.reshape(self.column_count, self.tile_size, -1), 0, 2)

    def map_views(self, transform: Callable[[View], View]) -> _StackedColumns:
        """Return the same columns, with `transform` applied to the underlying view."""
        return _StackedColumns(transform(self.first_column), self.column_count)


class MaterializedRows(NamedTuple):
    """The finite values of `[X y]`, with weights that are 0 for unused rows."""

    columns: Array  # (m, batch, n)
    weights: Array  # (batch, n)

    def select_rows(self, is_selected: Array) -> MaterializedRows:
        """Return these rows with weight 0 where `is_selected (batch, n)` is false."""
        return self._replace(weights=jnp.where(is_selected, self.weights, 0))

    def to_rows(self) -> Rows:
        """Return `Rows` for the summary kernels, which do not depend on where y starts.

        The last column is passed as y, and all other columns as X.
        """
        m, tile_size, n = self.columns.shape
        view = View.from_array(materialize(self.columns).reshape(m * tile_size, n))._replace(
            tile_size=tile_size
        )
        last_column = view._replace(fit_indices=view.fit_indices + np.int32((m - 1) * tile_size))
        return Rows(
            _StackedColumns(view, m - 1), last_column, View.from_array(materialize(self.weights))
        )


def materialize_rows(rows: Rows, is_active: Array | bool = True) -> tuple[MaterializedRows, Array]:
    """Copy the valid `rows` among those that the mask `is_active (batch, n)` selects.

    Also return a mask `(batch, n)` of the selected rows that have an infinite value or an invalid
    weight.
    """
    span = Span(0, rows.row_count)
    columns = jnp.moveaxis(rows.read_block(span), 2, 0)
    is_complete = find_complete_entries(columns) & is_active
    is_used, weights = mask_weights(is_complete, rows.read_weights(span), columns.dtype)
    is_valid = materialize(all_axis0(jnp.isfinite(columns)) & jnp.isfinite(weights) & (weights > 0))
    materialized = MaterializedRows(
        materialize(jnp.where(is_valid, columns, 0)), materialize(jnp.where(is_valid, weights, 0))
    )
    return materialized, is_used & ~is_valid
