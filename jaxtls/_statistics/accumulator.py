"""Mergeable summaries of rows, from which streams and windows are built.

A merge only adds rows to a triangular factor and never downdates it. It is therefore as stable as a
QR factorization of all the rows, and a row outside the merged accumulators has no effect.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.config import KernelConfig
from jaxtls._backend.fuse import MAX_OPERANDS, fuse
from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_triangular
from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._linalg.batched import (
    all_axis0,
    safe_reciprocal,
    transpose_matmul,
    two_sum,
)
from jaxtls._linalg.implicit import make_perturbation
from jaxtls._linalg.qr import compute_factor_update
from jaxtls._statistics.masks import find_complete_entries, mask_weights
from jaxtls._statistics.summary import Parameters
from jaxtls._statistics.whitening import WhiteningBasis, transform_to_basis

# `row_count` saturates at this value, so that the sum of two counts fits in int32.
MAX_ROW_COUNT = 2**30 - 1


class Accumulator(NamedTuple):
    """A centered `Summary` with the state that merging needs. Unused optional fields are None.

    Discounts `d` are not inverse variances. The weight of each row is multiplied by
    `d / discount_scale`, where `discount_scale = Σd² / Σd`, so the accumulator has the statistics
    of `effective_count = Σd / discount_scale` undiscounted rows. Discounting all rows equally
    changes only `discount_scale`, so no other field decays during a run of missing rows.
    """

    row_count: Array  # (batch,)
    has_bad_value: Array  # (batch,)
    weight: Array  # (batch,)
    concentration: Array  # (batch,) sum of squared weights, divided by `weight**2`
    mean: Array  # (m, batch)
    mean_low: Array  # (m, batch) rounding error of `mean`
    factor: Array  # (m, m, batch), or (0, m, batch) for a single row. It has no derivatives.
    effective_count: Array | None = None  # (batch,)
    discount_scale: Array | None = None  # (batch,)
    bad_value_discount: Array | None = None  # (batch,) of the latest bad value, or 0
    # Compensation terms, without which the running sums would stagnate in a long stream.
    effective_count_low: Array | None = None
    weight_low: Array | None = None
    factor_low: Array | None = None
    # Zeros (m, m, batch) with the derivatives of the scatter, in the factor's `WhiteningBasis`.
    perturbation: Array | None = None
    # (batch,) whether this is a window that lacks required rows. A merge resets it to None.
    is_incomplete: Array | None = None

    @property
    def needs_fallback(self) -> None:
        """None, because an accumulator is only built from summaries that are accurate."""

    @property
    def discounts(self) -> tuple[Array, Array]:
        """Return `effective_count` and `discount_scale`, which must not be None."""
        assert self.effective_count is not None
        assert self.discount_scale is not None
        return self.effective_count, self.discount_scale


# The non-batch axes of each non-scalar field: "r" for rows and "c" for columns.
FIELD_AXES = {
    "mean": "c",
    "mean_low": "c",
    "factor": "rc",
    "factor_low": "rc",
    "perturbation": "rc",
}
# The dtype of each field that is not floating-point.
FIELD_DTYPES: dict[str, np.dtype] = {
    "row_count": np.dtype(np.int32),
    "has_bad_value": np.dtype(bool),
    "is_incomplete": np.dtype(bool),
}


def get_named_fields(prefix: str, accumulator: Accumulator) -> dict[str, tuple[AnyArray, str]]:
    """Map `prefix.field` to the array and `FIELD_AXES` of each field that is not None."""
    fields = accumulator._asdict().items()
    return {
        f"{prefix}.{name}": (array, FIELD_AXES.get(name, ""))
        for name, array in fields
        if array is not None
    }


def unpack_accumulator(arrays: Parameters, prefix: str) -> Accumulator:
    """Build an accumulator from the `arrays (rows, columns, batch)` named `prefix.field`."""
    fields: dict[str, Any] = {}
    for name in Accumulator._fields:
        if (array := arrays.get(f"{prefix}.{name}")) is not None:
            fields[name] = array[(0,) * (2 - len(FIELD_AXES.get(name, "")))]
    return Accumulator(**fields)


def transform_perturbation(accumulator: Accumulator, scale: Array, basis: Array) -> Array:
    """Return `accumulator.perturbation` in the coordinates `(row / scale) @ basis`."""
    assert accumulator.perturbation is not None
    column_scales, unit_upper = WhiteningBasis.from_factor(accumulator.factor)
    change_of_basis = transform_to_basis(unit_upper * column_scales[None], scale, basis)
    return transpose_matmul(change_of_basis, matmul(accumulator.perturbation, change_of_basis))


def make_empty_accumulator(
    column_count: int, tile_size: int, dtype: np.dtype, differentiable: bool
) -> Accumulator:
    """Return an accumulator of no rows, with a perturbation if `differentiable` is true."""
    row = make_row_accumulator(jnp.full((column_count, tile_size), np.nan, dtype), None)
    zeros = jnp.zeros((column_count, column_count, tile_size), dtype)
    return row._replace(factor=zeros, perturbation=zeros if differentiable else None)


def make_row_accumulator(values: Array, weight: Array | None) -> Accumulator:
    """Return the accumulator of one row, `values (m, batch)`, which may be missing or invalid."""
    is_present, weight = mask_weights(find_complete_entries(values), weight, values.dtype)
    is_valid = is_present & all_axis0(jnp.isfinite(values)) & jnp.isfinite(weight) & (weight > 0)
    return Accumulator(
        row_count=is_present.astype(np.int32),
        has_bad_value=is_present & ~is_valid,
        weight=jnp.where(is_valid, weight, 0),
        concentration=is_valid.astype(values.dtype),
        mean=jnp.where(is_valid, values, 0),
        mean_low=jnp.zeros_like(values),
        factor=jnp.zeros((0, *values.shape), values.dtype),
    )


def enable_discounts(accumulator: Accumulator) -> Accumulator:
    """Return `accumulator` with its discount fields initialized, if they are None."""
    if accumulator.discount_scale is not None:
        return accumulator
    return accumulator._replace(
        effective_count=accumulator.row_count.astype(accumulator.weight.dtype),
        discount_scale=jnp.ones_like(accumulator.weight),
        bad_value_discount=accumulator.has_bad_value.astype(accumulator.weight.dtype),
    )


def scale_discount(discount_scale: AnyArray, factor: AnyArray) -> AnyArray:
    """Return `discount_scale * factor`, clamped below at `finfo.tiny`.

    The clamp prevents underflow, so the last fit is kept through any number of missing rows.
    """
    return get_namespace(discount_scale, factor).maximum(
        discount_scale * factor, np.finfo(discount_scale.dtype).tiny
    )


def discount_bad_values(accumulator: Accumulator, factor: AnyArray) -> Accumulator:
    """Multiply the discounts of the bad values by `factor`. They expire below the dtype's eps."""
    assert accumulator.bad_value_discount is not None
    discount = accumulator.bad_value_discount * factor
    discount = lax.stop_gradient(discount) if isinstance(discount, Array) else discount
    return accumulator._replace(
        bad_value_discount=discount, has_bad_value=discount >= np.finfo(discount.dtype).eps
    )


def apply_discount(accumulator: Accumulator, factor: AnyArray) -> Accumulator:
    """Multiply the discounts of `accumulator` by `factor`."""
    discount_scale = scale_discount(accumulator.discount_scale, factor)
    return discount_bad_values(accumulator._replace(discount_scale=discount_scale), factor)


def _add_compensated(
    high: Array, low: Array | None, increment: Array
) -> tuple[Array, Array | None]:
    """Add `increment` to `high`, with the compensation term `low` unless it is None."""
    return (high + increment, None) if low is None else two_sum(high, increment + low)


def _merge_discount_scales(a: Accumulator, b: Accumulator) -> tuple[Array, Array, Array]:
    """Return the merged `discount_scale`, and the multipliers for the weights of `a` and `b`."""
    (a_count, a_scale), (b_count, b_scale) = a.discounts, b.discounts
    scales = jnp.where(a_count > 0, a_scale, 0), jnp.where(b_count > 0, b_scale, 0)
    max_scale = lax.stop_gradient(jnp.maximum(*scales))
    max_scale = jnp.where(max_scale > 0, max_scale, 1)
    a_ratio, b_ratio = (
        jnp.where(scale == max_scale, 1 + make_perturbation(scale / max_scale), scale / max_scale)
        for scale in scales
    )
    b_fraction = b_count * b_ratio * safe_reciprocal(a_count * a_ratio + b_count * b_ratio)
    merged_ratio = jnp.where(
        b_fraction > 0.5,
        b_ratio + (a_ratio - b_ratio) * (1 - b_fraction),
        a_ratio + (b_ratio - a_ratio) * b_fraction,
    )
    return materialize_together(
        merged_ratio * max_scale,
        a_ratio * safe_reciprocal(merged_ratio),
        b_ratio * safe_reciprocal(merged_ratio),
    )


def _scale_weights(accumulator: Accumulator, multiplier: Array) -> Accumulator:
    """Multiply each weight by `multiplier`. The caller must scale the perturbation."""
    sqrt_multiplier = materialize(jnp.sqrt(lax.stop_gradient(multiplier)))
    multipliers = {"effective_count": multiplier, "weight": multiplier, "factor": sqrt_multiplier}
    multipliers |= {f"{name}_low": lax.stop_gradient(value) for name, value in multipliers.items()}
    fields = accumulator._asdict()
    return accumulator._replace(
        row_count=jnp.where(multiplier > 0, accumulator.row_count, 0),
        **{
            name: fields[name] * value
            for name, value in multipliers.items()
            if fields[name] is not None
        },
    )


def _merge_perturbations(
    operands: list[tuple[Accumulator, Array | float]],
    cross_weight: Array,
    mean_difference: Array,
    factor: Array,
) -> Array:
    """Return the perturbation of the merged scatter, in the `WhiteningBasis` of `factor`.

    That scatter is the sum of the scatters of `operands`, each times its multiplier, plus
    `cross_weight` times the outer product of `mean_difference`.
    """
    whitening = WhiteningBasis.from_factor(factor)
    column_scales, basis = whitening.column_scales, whitening.basis
    whitened_difference = transform_to_basis(mean_difference[None], column_scales, basis)
    scatter = cross_weight * transpose_matmul(whitened_difference, whitened_difference)
    for operand, multiplier in operands:
        if len(operand.factor):
            scatter += multiplier * transform_perturbation(operand, column_scales, basis)
        if len(operand.factor) and operand.discount_scale is not None:
            rows = transform_to_basis(lax.stop_gradient(operand.factor), column_scales, basis)
            scatter += multiplier * transpose_matmul(rows, rows)
    return make_perturbation(scatter)


def _update_factor(
    factor: Array, low: Array | None, rows: Array, other_factor: Array
) -> tuple[Array, Array | None]:
    """Add `rows` and `other_factor` to `factor`, and return it with its compensation term `low`.

    `other_factor` holds the leading rows of an upper triangular factor, and may be empty.
    """
    rows = jnp.concatenate([rows, assume_triangular(other_factor)]) if len(other_factor) else rows
    factor, low = jax.tree.map(assume_triangular, (factor, low))
    return _add_compensated(factor, low, compute_factor_update(factor, rows))


def _update_factor_in_two_kernels(
    factor: Array, low: None, rows: Array, other_factor: Array
) -> tuple[Array, None]:
    """Run `_update_factor` as two fused kernels, for two factors that exceed `MAX_OPERANDS`."""
    m = len(factor)
    operand_budget = MAX_OPERANDS - m * (m + 1) // 2 - m
    split_index = int(np.searchsorted(np.cumsum(range(m, 0, -1)), operand_budget, "right"))

    def add_leading_rows(factor: Array, rows: Array, other_factor: Array) -> Array:
        return _update_factor(factor, None, rows, other_factor[:split_index])[0]

    def add_trailing_rows(factor: Array, other_factor: Array) -> Array:
        trailing_block = _update_factor(
            factor[split_index:, split_index:],
            None,
            other_factor[:0, split_index:],
            other_factor[split_index:, split_index:],
        )[0]
        return lax.dynamic_update_slice(
            assume_triangular(factor), trailing_block, (split_index, split_index, 0)
        )

    factor = fuse(add_leading_rows)(factor, materialize(rows), other_factor)
    return (
        factor if split_index == m else fuse(add_trailing_rows)(materialize(factor), other_factor)
    ), None


def get_wide_merge(
    config: KernelConfig, column_count: int, differentiable: bool
) -> Callable[[Accumulator, Accumulator], Accumulator] | None:
    """Return a merge in two fused kernels if one cannot hold it, and otherwise None.

    It is for accumulators that do not use compensated summation.
    """
    is_too_wide = column_count > config.max_fully_fused_columns and not config.is_accelerator
    if is_too_wide and config.can_fuse(column_count, differentiable):
        return functools.partial(merge_accumulators, update_factor=_update_factor_in_two_kernels)
    return None


def merge_accumulators(
    a: Accumulator,
    b: Accumulator,
    update_factor: Callable[..., tuple[Array, Array | None]] = _update_factor,
) -> Accumulator:
    """Return the accumulator of the rows of `a` and `b`, with the optional fields of `a`.

    `a` must have a square factor, so only `b` may come from `make_row_accumulator`.
    """
    operands: list[tuple[Accumulator, Array | float]] = [(a, 1.0), (b, 1.0)]
    discount_scale = effective_count = effective_count_low = bad_value_discount = None
    if a.discount_scale is not None:
        b = enable_discounts(b)
        assert a.bad_value_discount is not None
        assert b.bad_value_discount is not None
        bad_value_discount = jnp.maximum(a.bad_value_discount, b.bad_value_discount)
        discount_scale, *multipliers = _merge_discount_scales(a, b)
        operands = list(zip((a, b), multipliers, strict=True))
        a, b = map(_scale_weights, (a, b), multipliers, strict=True)
        effective_count, effective_count_low = _add_compensated(
            a.discounts[0], a.effective_count_low, b.discounts[0]
        )

    weight, weight_low = _add_compensated(a.weight, a.weight_low, b.weight)
    a_fraction, b_fraction = materialize_together(
        a.weight * safe_reciprocal(weight), b.weight * safe_reciprocal(weight)
    )
    high_difference, low_difference = b.mean - a.mean, lax.stop_gradient(b.mean_low - a.mean_low)
    mean_difference = materialize(high_difference + low_difference)
    # Updating the mean of the operand with more weight keeps a constant column exactly constant.
    is_b_heavier = b_fraction > a_fraction
    low = lax.stop_gradient(jnp.where(is_b_heavier, b.mean_low, a.mean_low))
    mean_update = jnp.where(is_b_heavier, -a_fraction, b_fraction) * mean_difference
    mean, mean_low = materialize_together(
        *two_sum(jnp.where(is_b_heavier, b.mean, a.mean), mean_update + low)
    )

    cross_weight = a.weight * b_fraction
    # As a fused multiply-add, this rounds once less than a multiple of `mean_difference` would.
    scale = jnp.sqrt(cross_weight)
    row = scale * low_difference + scale * high_difference
    primals = lax.stop_gradient((a.factor, a.factor_low, row[None], b.factor))
    factor, factor_low = update_factor(*primals)
    return Accumulator(
        row_count=jnp.minimum(a.row_count + b.row_count, MAX_ROW_COUNT),
        has_bad_value=a.has_bad_value | b.has_bad_value,
        weight=weight,
        concentration=a.concentration * a_fraction * a_fraction
        + b.concentration * b_fraction * b_fraction,
        mean=mean,
        mean_low=mean_low,
        factor=factor,
        effective_count=effective_count,
        discount_scale=discount_scale,
        bad_value_discount=bad_value_discount,
        effective_count_low=effective_count_low,
        weight_low=weight_low,
        factor_low=factor_low,
        perturbation=None
        if a.perturbation is None
        else _merge_perturbations(operands, cross_weight, mean_difference, factor),
    )
