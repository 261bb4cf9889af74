"""The row kernels: one pass that sums the products of approximately whitened rows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._backend.config import KernelConfig
from jaxtls._backend.reducers import max_rows, multiply_pairs, reduce_mapped_rows, sum_products
from jaxtls._core.integers import ceil_divide
from jaxtls._linalg.batched import move_batch_first, move_batch_last, sum_axis0
from jaxtls._linalg.reductions import sum_rows, sum_rows_together
from jaxtls._statistics.masks import find_complete_entries, find_complete_rows, mask_weights
from jaxtls._statistics.views import Rows, Span

# A longer sequence of additions would lose precision, so long records are summed in blocks.
_BLOCK_ROWS = 512
# float32 counts the rows of this many blocks exactly.
_MAX_SPAN_BLOCKS = 2**24 // _BLOCK_ROWS


class Preconditioner(NamedTuple):
    """Maps a row `z` to the `u` that solves `u @ unit_upper = (z - shift) * inverse_scale`.

    Substitution, unlike a product with the inverse, is backward stable for any `unit_upper`.
    """

    shift: Array | None  # (m, batch), or None for moments about zero
    inverse_scale: Array  # (m, batch)
    inverse_weight: Array  # (batch,) keeps the squared weights in floating-point range
    unit_upper: Array | None  # (m, m, batch) unit upper triangular, or None for the identity
    # (batch,) only the last column of `unit_upper` differs from the identity. None if unknown.
    is_residual_only: Array | None = None


class Moments(NamedTuple):
    """Sums over the used rows, each with its weight `w`."""

    row_count: Array  # (batch,)
    weight: Array  # (batch,) w
    squared_weight: Array  # (batch,) (w * inverse_weight)²
    sums: Array  # (m, batch) w u
    products: Array  # (m, m, batch) w u u', of which only the upper triangle is meaningful
    # (m, batch) the largest √w |z - shift| as an ordered integer. A fixed-step program omits it.
    maxima: Array | None


def _to_ordered_integer(values: Array) -> Array:
    """Return `abs(values)` as integers with the same order, in which NaN is the largest."""
    return lax.bitcast_convert_type(lax.abs(values), np.dtype(f"i{values.dtype.itemsize}"))


def is_in_range(magnitudes: Array) -> Array:
    """Return whether `magnitudes` are 0, or they and their rounding errors can be squared."""
    limit = float(jnp.finfo(magnitudes.dtype).max) ** 0.25
    return (magnitudes == 0) | ((magnitudes > 1 / limit) & (magnitudes < limit))


def _whiten_row(
    values: list[Array],
    weight: Array | None,
    shift: list[Array] | None,
    inverse_scale: list[Array],
    inverse_weight: Array | None,
    unit_upper: dict[tuple[int, int], Array],
) -> tuple[list[Array], list[Array]]:
    """Return the factors of a row's products, and the magnitudes for `Moments.maxima`.

    The arguments are the entries of the row and of its `Preconditioner`, as scalars or as arrays of
    one shape. The factors are `√w u`, `√w` and, with a `weight`, 1 and `w * inverse_weight`.
    """
    dtype = values[0].dtype
    is_used, masked_weight = mask_weights(find_complete_entries(values), weight, dtype)
    root_weight = masked_weight if weight is None else jnp.sqrt(masked_weight)
    zero = jnp.zeros_like(root_weight)
    factors: list[Array] = []
    magnitudes = []
    for j, z in enumerate(values):
        z = lax.select(is_used, z if shift is None else lax.sub(z, shift[j]), zero)
        z = z if weight is None else lax.mul(z, root_weight)
        u = lax.mul(z, inverse_scale[j])
        for i, previous in enumerate(factors if unit_upper else []):
            u = lax.sub(u, lax.mul(previous, unit_upper[i, j]))
        factors.append(u)
        magnitudes.append(_to_ordered_integer(z))
    factors.append(root_weight)
    if inverse_weight is not None:
        factors += [is_used.astype(dtype), masked_weight * inverse_weight]
    return factors, magnitudes


def _compute_fused_moments(
    rows: Rows, preconditioner: Preconditioner, config: KernelConfig, span: Span
) -> Moments:
    """Compute every moment in one reduction of the caller's arrays, with each row in registers."""
    m, tile_size, has_maxima = rows.column_count, rows.tile_size, not config.fixed_step_count
    block_count = (
        ceil_divide(span.row_count, _BLOCK_ROWS) if span.row_count > 2 * _BLOCK_ROWS else 1
    )
    block_rows = ceil_divide(span.row_count, block_count)
    shape = (tile_size, block_count, block_rows) if block_count > 1 else (tile_size, block_rows)

    def to_blocks(column: Array) -> Array:
        if padding := block_count * block_rows - span.row_count:
            column = jnp.pad(column, ((0, 0), (0, padding)), constant_values=np.nan)
        return lax.reshape(column, shape)

    def broadcast_entry(array: Array, index: int) -> Array:
        table = lax.reshape(array, (array.size // tile_size, tile_size))
        return lax.broadcast_in_dim(lax.index_in_dim(table, index, keepdims=False), shape, (0,))

    shift, inverse_scale, inverse_weight, unit_upper, _ = preconditioner
    weights = rows.read_weights(span)
    upper_indices = [(i, j) for j in range(m) for i in range(j)]
    entries = (
        [to_blocks(column) for column in rows.read_columns(span)],
        None if weights is None else to_blocks(weights),
        None if shift is None else [broadcast_entry(shift, j) for j in range(m)],
        [broadcast_entry(inverse_scale, j) for j in range(m)],
        None if weights is None else broadcast_entry(inverse_weight, 0),
        {}
        if unit_upper is None
        else {(i, j): broadcast_entry(unit_upper, i * m + j) for i, j in upper_indices},
    )
    pairs = [(i, j) for i in range(m + 1) for j in range(i, m + 1)]
    pairs += [] if weights is None else [(m + 1, m + 1), (m + 2, m + 2)]

    def compute_terms(*entries: Any) -> tuple[list[Array], list[Array]]:
        factors, magnitudes = _whiten_row(*entries)
        return multiply_pairs(factors, pairs), magnitudes * has_maxima

    if config.is_accelerator:
        # XLA's GPU compiler stores the whitened rows unless they are computed in the reducer.
        sums, maxima = reduce_mapped_rows(compute_terms, *entries)
    else:
        sums, maxima = sum_products(*_whiten_row(*entries), pairs)
    sum_of = dict(zip(pairs, sums, strict=True))

    def stack(parts: Sequence[Array], reduce_blocks: Any = jnp.sum) -> Array:
        stacked = lax.concatenate([lax.expand_dims(part, (0,)) for part in parts], 0)
        return reduce_blocks(stacked, axis=2) if block_count > 1 else stacked

    weight = stack([sum_of[m, m]])[0]
    row_count, squared_weight = weight, weight * inverse_weight**2
    if weights is not None:
        row_count, squared_weight = (stack([part])[0] for part in sums[-2:])
    products = stack([sum_of[min(i, j), max(i, j)] for i in range(m) for j in range(m)])
    return Moments(
        row_count.astype(np.int32),
        weight,
        squared_weight,
        sums=stack([sum_of[j, m] for j in range(m)]),
        products=products.reshape(m, m, -1),
        maxima=stack(maxima, jnp.max) if has_maxima else None,
    )


def _multiply_by_transpose(u: Array) -> Array:
    """Return `u u'` for `u (batch, m, n)`. A narrow product would sum sequentially."""
    tile_size, m, n = u.shape
    block_count = n // _BLOCK_ROWS if n > 2 * _BLOCK_ROWS and m <= _BLOCK_ROWS // 8 else 1
    blocks = jnp.moveaxis(u.reshape(tile_size, m, block_count, -1), 2, 0)
    blocks = blocks.reshape(block_count * tile_size, m, -1)
    products = jnp.einsum("bir,bjr->bij", blocks, blocks, precision="highest")
    return sum_axis0(products.reshape(block_count, tile_size, m, m))


def _eliminate_first_column(u: Array, unit_upper: Array) -> tuple[Array, Array]:
    """Take the first step of the substitution for `u (batch, m, n)` and `(batch, m, m)` factors.

    Return the rows and the factors for the remaining steps. A library solve sums all the terms of a
    column before it subtracts them, so a signal common to all columns would be rounded `m` times.
    """
    is_multiplier = (np.arange(u.shape[1]) > 0) & (np.arange(u.shape[1]) == 0)[:, None]
    multipliers = jnp.where(is_multiplier[0], unit_upper[:, 0], 0)
    return u - multipliers[..., None] * u[:, :1], jnp.where(is_multiplier, 0, unit_upper)


def _compute_matmul_moments(
    rows: Rows, preconditioner: Preconditioner, config: KernelConfig, span: Span
) -> Moments:
    """Compute the moments by matrix products, whose compile time does not depend on `m`."""
    shift, inverse_scale, inverse_weight, unit_upper, _ = preconditioner
    parts = rows.X.read(span), span.mask_overlap(rows.y.read(span))
    is_used, weights = mask_weights(
        find_complete_rows(*parts), rows.read_weights(span), inverse_scale.dtype
    )
    root_weights = materialize(jnp.sqrt(weights))[:, None]
    # With the rows on the last axis, every sum over them is vectorized.
    z = jnp.concatenate([materialize(part.mT) for part in parts], axis=1)
    z = (
        jnp.where(is_used[:, None], z if shift is None else z - shift.T[..., None], 0)
        * root_weights
    )
    u = z * inverse_scale.T[..., None]
    if unit_upper is not None:
        u, unit_upper = _eliminate_first_column(u, move_batch_first(unit_upper))
        u = lax.linalg.triangular_solve(unit_upper, u.mT, unit_diagonal=True).mT
    weight, squared_weight = sum_rows_together(weights, (weights * inverse_weight[:, None]) ** 2)
    return Moments(
        row_count=is_used.sum(axis=1, dtype=np.int32),
        weight=weight,
        squared_weight=squared_weight,
        sums=sum_rows(u * root_weights).T,
        products=move_batch_last(_multiply_by_transpose(u)),
        maxima=max_rows(_to_ordered_integer(z)).T,
    )


def _compute_accelerator_moments(
    rows: Rows, preconditioner: Preconditioner, config: KernelConfig, span: Span
) -> Moments:
    """Compute the moments of wide rows from one copy of them, with a column of ones appended.

    If every fit `is_residual_only`, the residual is computed by the pass that finds the NaN rows,
    and the triangular solve is skipped.
    """
    shift, inverse_scale, inverse_weight, unit_upper, is_residual_only = preconditioner
    m, p = rows.column_count, rows.X.column_count

    def scale_columns(values: Array, columns: slice) -> Array:
        values = values if shift is None else values - shift[columns].T[:, None]
        return values * inverse_scale[columns].T[:, None]

    def sum_outer_products(
        last_column: Array | None, unit_upper: Array | None
    ) -> tuple[Array, ...]:
        X = scale_columns(rows.X.read(span), slice(p))
        y = scale_columns(span.mask_overlap(rows.y.read(span)), slice(p, None))
        is_complete = ~jnp.isnan(X).any(axis=2) & ~jnp.isnan(y).any(axis=2)
        if last_column is not None:
            slopes = last_column.T[:, None]
            fitted = (X * slopes[..., :p]).sum(axis=2) + (y[..., :-1] * slopes[..., p:]).sum(axis=2)
            y = jnp.concatenate([y[..., :-1], (y[..., -1] - fitted)[..., None]], axis=2)
        is_used, weights = mask_weights(is_complete, rows.read_weights(span), X.dtype)
        u = jnp.concatenate([X, y, jnp.ones_like(y[..., :1])], axis=2)
        u = jnp.where(is_used[..., None], u, 0) * jnp.sqrt(weights)[..., None]
        if unit_upper is not None:
            padded = jnp.pad(move_batch_first(unit_upper), ((0, 0), (0, 1), (0, 1)))
            u, padded = _eliminate_first_column(u.mT, padded)
            u = lax.linalg.triangular_solve(
                padded, u, left_side=True, transpose_a=True, unit_diagonal=True
            ).mT
        products = _multiply_by_transpose(u.mT)
        squared_weight = ((weights * inverse_weight[:, None]) ** 2).sum(axis=1)
        return products, is_used.sum(axis=1, dtype=np.int32), squared_weight

    if unit_upper is None or is_residual_only is None:
        products, row_count, squared_weight = sum_outer_products(None, unit_upper)
    else:
        products, row_count, squared_weight = lax.cond(
            ~is_residual_only.all(),
            lambda: sum_outer_products(None, unit_upper),
            lambda: sum_outer_products(unit_upper[:-1, -1], None),
        )
    products = move_batch_last(products)
    return Moments(
        row_count, products[m, m], squared_weight, products[:m, m], products[:m, :m], None
    )


def _add_moments(a: Moments, b: Moments) -> Moments:
    sums = jax.tree.map(jnp.add, a._replace(maxima=None), b._replace(maxima=None))
    return sums._replace(maxima=jax.tree.map(jnp.maximum, a.maxima, b.maxima))


def compute_moments(
    rows: Rows, preconditioner: Preconditioner, config: KernelConfig, span: Span | None = None
) -> Moments:
    """Return the moments of the rows in `span`, by default all of them."""
    is_fused = rows.column_count <= config.max_fused_row_columns
    wide_kernel = (
        _compute_accelerator_moments if config.fixed_step_count else _compute_matmul_moments
    )
    kernel = functools.partial(
        _compute_fused_moments if is_fused else wide_kernel, rows, preconditioner, config
    )
    if span is not None:
        return kernel(span)
    span_length = rows.row_count
    if span_length > 2 * _BLOCK_ROWS:
        itemsize = preconditioner.inverse_scale.dtype.itemsize
        block_bytes = _BLOCK_ROWS * rows.tile_size * rows.column_count * itemsize
        max_blocks = min(max(2 * config.pass_bytes // block_bytes, 1), _MAX_SPAN_BLOCKS)
        # Spans have equal numbers of whole blocks, so that their overlap is small. Only the fused
        # kernel on an accelerator pads a single span at no cost.
        block_count = ceil_divide(span_length, _BLOCK_ROWS)
        min_span_count = 1 if is_fused and config.is_accelerator else 2
        span_count = max(ceil_divide(block_count, max_blocks), min_span_count)
        span_length = ceil_divide(block_count, span_count) * _BLOCK_ROWS
    return rows.reduce_spans(span_length, kernel, _add_moments)
