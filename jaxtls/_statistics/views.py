"""The rows of one tile of fits, read on demand from the caller's arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._backend.loops import fold_tiles, make_output_zeros
from jaxtls._linalg.complex import to_pairs


class Span(NamedTuple):
    """`row_count` rows from `first_row`, `stride` apart. The first `overlap` are ignored."""

    first_row: Any  # an int or a scalar integer array
    row_count: int
    stride: int = 1
    overlap: Array | None = None

    def mask_overlap(self, values: Array) -> Array:
        """Return `values (batch, rows, ...)` with NaN in the ignored rows."""
        if self.overlap is None:
            return values
        row_indices = lax.broadcasted_iota(np.int32, values.shape, 1)
        return jnp.where(row_indices < self.overlap, np.nan, values)


class Columns(Protocol):
    """Some columns of the rows of a tile."""

    @property
    def array(self) -> Array:
        """One of the underlying arrays."""

    @property
    def tile_size(self) -> int: ...

    @property
    def row_count(self) -> int: ...

    @property
    def column_count(self) -> int: ...

    def read(self, span: Span, column: int | None = None) -> Array:
        """Return the values `(batch, rows, columns)` of `span`, or `(batch, rows)` of `column`."""

    def map_views(self, transform: Callable[[View], View]) -> Columns:
        """Return the same columns, with `transform` applied to each underlying view."""


class View(NamedTuple):
    """The part of an operand `(fits, n, columns)` that belongs to one tile. It is a `Columns`.

    Slicing as late as possible lets XLA read the caller's array in place. An array with one column
    is stored without that axis, for which XLA could copy it into another layout.
    """

    array: Array
    fit_indices: Array  # the first of consecutive fits (), or each fit (batch,)
    tile_size: int
    dtype: np.dtype  # of the values. A complex column is read as two real ones.
    perturbation: Array | None = None  # zeros that carry the tangents of this tile only

    @classmethod
    def from_array(cls, array: Array) -> View:
        """Return a view of the whole of `array (batch, n, ...)`."""
        return cls(array, jnp.zeros((), np.int32), len(array), array.dtype)

    @property
    def row_count(self) -> int:
        return self.array.shape[1]

    @property
    def column_count(self) -> int:
        return self._stored_column_count * (2 if self.dtype.kind == "c" else 1)

    @property
    def _stored_column_count(self) -> int:
        return self.array.shape[2] if self.array.ndim == 3 else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tile's part of `array`."""
        return self.tile_size, *self.array.shape[1:]

    def read(self, span: Span | None = None, column: int | None = None) -> Array:
        """Return the real values `(batch, rows, columns)`, or `(batch, rows)` of one `column`."""
        if self.dtype.kind != "c":
            return self.read_values(span, column)
        if column is None:
            return to_pairs(self.read_values(span))
        return (jnp.imag if column % 2 else jnp.real)(self.read_values(span, column // 2))

    def read_values(self, span: Span | None = None, column: int | None = None) -> Array:
        """Return the same as `read`, but leave complex values complex."""
        span = span or Span(0, self.row_count)
        # A strided span has a static start, and is taken from whole records in one slice.
        first_row, extent = (
            (span.first_row, span.row_count) if span.stride == 1 else (0, self.row_count)
        )
        column_count = self._stored_column_count if column is None else 1

        def slice_fits(first_fit: Array, fit_count: int) -> Array:
            offsets = (jnp.asarray(i, first_fit.dtype) for i in (first_row, column or 0))
            starts = [first_fit, *offsets][: self.array.ndim]
            sizes = (fit_count, extent, column_count)[: self.array.ndim]
            return lax.dynamic_slice(self.array, starts, sizes, allow_negative_indices=False)

        if self.fit_indices.ndim:
            block = jax.vmap(lambda index: slice_fits(index, 1)[0])(self.fit_indices)
        else:
            block = slice_fits(self.fit_indices, min(self.tile_size, len(self.array)))
        if span.stride > 1:
            stop = span.first_row + (span.row_count - 1) * span.stride + 1
            block = lax.slice_in_dim(block, span.first_row, stop, span.stride, axis=1)
        block = block.astype(self.dtype)
        shape = (span.row_count, column_count) if column is None else (span.row_count,)
        block = jnp.broadcast_to(block.reshape(-1, *shape), (self.tile_size, *shape))
        if self.perturbation is None:
            return block
        return block + View.from_array(self.perturbation).read_values(span, column)

    def read_batch_last(self) -> Array:
        """Return all the real values as `(n, columns, batch)`."""
        return jnp.moveaxis(self.read(), 0, 2)

    def gather(self, indices: Array) -> View:
        """Return a view of a contiguous copy of the tile's fits at `indices`."""
        view = self._replace(tile_size=len(indices))
        if len(self.array) == 1:
            return view
        is_list = self.fit_indices.ndim > 0
        fit_indices = self.fit_indices[indices] if is_list else self.fit_indices + indices
        values = view._replace(fit_indices=fit_indices).read_values()
        return View.from_array(materialize(values.reshape(view.shape)))

    def map_views(self, transform: Callable[[View], View]) -> View:
        return transform(self)


@dataclass(frozen=True)
class Rows:
    """The rows of `[X y]` and their weights."""

    X: Columns
    y: Columns
    weights: Columns | None

    @classmethod
    def from_views(cls, views: Mapping[str, View]) -> Rows:
        """Return the rows of the views named "X", "y" and, optionally, "weights"."""
        return cls(views["X"], views["y"], views.get("weights"))

    @property
    def tile_size(self) -> int:
        return self.X.tile_size

    @property
    def row_count(self) -> int:
        return self.X.row_count

    @property
    def column_count(self) -> int:
        return self.X.column_count + self.y.column_count

    def _map(self, transform: Callable[[Columns], Columns]) -> Rows:
        return Rows(transform(self.X), transform(self.y), self.weights and transform(self.weights))

    def stop_gradient(self) -> Rows:
        """Return the same rows without tangents."""

        def detach(view: View) -> View:
            return view._replace(array=lax.stop_gradient(view.array), perturbation=None)

        return self._map(lambda columns: columns.map_views(detach))

    def with_distinct_indices(self, key: Array | int) -> Rows:
        """Return the same rows, through indices that XLA cannot equate with those of another `key`.

        XLA would store the expressions that two kernels or two loop iterations have in common,
        which costs more than computing them again.
        """
        bound = jnp.asarray(np.iinfo(np.int32).max - 1 - key, np.int32)

        def clamp(view: View) -> View:
            return view._replace(fit_indices=jnp.minimum(view.fit_indices, bound))

        return self._map(lambda columns: columns.map_views(clamp))

    def copy_span(self, span: Span) -> Rows:
        """Return a contiguous copy of `span`. A tight loop fetches many scattered rows at once."""

        def copy(columns: Columns) -> View:
            column = 0 if columns.column_count == 1 else None
            return View.from_array(materialize(columns.read(span, column)))

        return self._map(copy)

    def read_columns(self, span: Span) -> list[Array]:
        """Return each column of `span` as `(batch, rows)`."""
        *columns, last = [
            part.read(span, j) for part in (self.X, self.y) for j in range(part.column_count)
        ]
        return [*columns, span.mask_overlap(last)]

    def read_block(self, span: Span) -> Array:
        """Return the rows of `span` as `(batch, rows, m)`."""
        return jnp.concatenate([self.X.read(span), span.mask_overlap(self.y.read(span))], axis=2)

    def read_weights(self, span: Span) -> Array | None:
        """Return the weights of `span` as `(batch, rows)`, or None if there are none."""
        return self.weights.read(span, 0) if self.weights else None

    def read_row(self, index: int, by_column: bool) -> tuple[Array, Array | None]:
        """Return one row `(m, batch)` and its weight. Fused kernels read it fastest `by_column`."""
        span = Span(index, 1)
        weight = self.weights.read(span, 0)[:, 0] if self.weights else None
        if by_column:
            return jnp.stack([column[:, 0] for column in self.read_columns(span)]), weight
        return self.read_block(span)[:, 0].T, weight

    def reduce_spans[T](
        self, span_length: int, compute: Callable[[Span], T], combine: Callable[[T, T], T]
    ) -> T:
        """Combine `compute(span)` over spans that cover the rows. Zeros must be neutral."""
        if span_length >= self.row_count:
            return compute(Span(0, self.row_count))

        def add_span(first_row: Array, overlap: Array, total: T) -> T:
            return combine(total, compute(Span(first_row, span_length, overlap=overlap)))

        zeros = make_output_zeros(lambda: compute(Span(0, span_length)))
        return fold_tiles(self.row_count, span_length, add_span, zeros, like=self.X.array)
