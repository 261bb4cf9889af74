"""Solvers that create, update and read the accumulator of a `Covariance`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.loops import select_tree
from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._linalg.batched import (
    get_diagonal,
    get_epsilon,
    make_identity,
    move_batch_first,
    move_batch_last,
    safe_reciprocal,
    safe_sqrt,
    transpose_matmul,
    two_sum,
)
from jaxtls._linalg.complex import combine_pair_products, from_pairs, to_pairs
from jaxtls._linalg.implicit import make_perturbation, make_whitening_correction
from jaxtls._linalg.ldl import back_substitute
from jaxtls._solvers.base import Solver
from jaxtls._statistics.accumulator import (
    Accumulator,
    apply_discount,
    enable_discounts,
    make_row_accumulator,
    merge_accumulators,
    transform_perturbation,
    unpack_accumulator,
)
from jaxtls._statistics.blocks import Block, summarize_block
from jaxtls._statistics.complex import ComplexSource
from jaxtls._statistics.sources import AccumulatorSource, RowSource
from jaxtls._statistics.summary import Parameters, Source, Summary
from jaxtls._statistics.views import Span
from jaxtls._statistics.whitening import WhiteningBasis
from jaxtls._windows.series import ELAPSED, HALFLIFE, SEGMENT_OFFSETS, compute_log_discounts


def _fill_optional_fields(accumulator: Accumulator) -> Accumulator:
    """Return `accumulator` with its discount, compensation and perturbation fields present."""
    accumulator = enable_discounts(accumulator)
    templates = {
        "effective_count_low": accumulator.weight,
        "weight_low": accumulator.weight,
        "factor_low": accumulator.factor,
        "perturbation": accumulator.factor,
    }
    missing_fields = {
        name: jnp.zeros_like(template)
        for name, template in templates.items()
        if getattr(accumulator, name) is None
    }
    return accumulator._replace(**missing_fields)


def has_valid_rows(accumulator: Accumulator, min_row_count: int) -> AnyArray:
    """Return where `accumulator` is complete, with `min_row_count` rows and no bad value."""
    is_valid = (accumulator.row_count >= min_row_count) & ~accumulator.has_bad_value
    return is_valid if accumulator.is_incomplete is None else is_valid & ~accumulator.is_incomplete


@dataclass(frozen=True)
class Accumulate(Solver):
    """Returns the accumulator of the rows of a source, with every optional field."""

    has_fast_path = True

    def solve(self, source: RowSource | AccumulatorSource, parameters: Parameters) -> Accumulator:
        return self.solve_fast(source, parameters)[0]

    def solve_fast(
        self, source: RowSource | AccumulatorSource, parameters: Parameters
    ) -> tuple[Accumulator, Array | None]:
        accumulator, needs_fallback = source.accumulate()
        return _fill_optional_fields(accumulator), needs_fallback


@dataclass(frozen=True)
class AccumulatePart(Solver):
    """A solver that summarizes one row partition. Its results have a leading axis of length 1.

    It returns the `Block` of the part's last segment, and whether that starts before the part. Its
    parameters are those of `SEGMENT_OFFSETS`, `ELAPSED` and `HALFLIFE` that the windows have.
    """

    def solve(self, source: RowSource, parameters: Parameters) -> tuple[Block, Array]:
        rows, log_discounts = source.rows, None
        shape, is_joined = (rows.tile_size, rows.row_count), jnp.ones(rows.tile_size, bool)
        if SEGMENT_OFFSETS in parameters:
            first_rows = rows.row_count - 1 - parameters[SEGMENT_OFFSETS][-1, 0]
            is_in_segment = lax.broadcasted_iota(np.int32, shape, 1) >= first_rows[:, None]
            weights = rows.read_weights(Span(0, rows.row_count))
            ones = jnp.ones_like(rows.y.read(Span(0, 1), 0))
            weights = jnp.where(is_in_segment, ones if weights is None else weights, 0)
            source = source.with_weights(weights)
            is_joined = first_rows < 0
        if HALFLIFE in parameters:
            elapsed = parameters[ELAPSED][:, 0].T if ELAPSED in parameters else 1
            log_discounts = compute_log_discounts(elapsed, parameters[HALFLIFE][0].T)
            log_discounts = jnp.broadcast_to(log_discounts, shape)
        block = summarize_block(source, log_discounts)
        block = block._replace(accumulator=_fill_optional_fields(block.accumulator))
        return jax.tree.map(lambda leaf: leaf[None], (block, is_joined))


def _merge_row(accumulator: Accumulator, parameters: Parameters) -> Accumulator:
    """Merge the row `[x y]` into `accumulator`. Each parameter is `(1, columns, batch)`."""

    def read_row(suffix: str) -> Array:
        return jnp.concatenate([parameters[f"x{suffix}"][0], parameters[f"y{suffix}"][0]])

    weight = parameters["weight"][0, 0] if "weight" in parameters else None
    row = make_row_accumulator(read_row(""), weight)
    if "x_low" in parameters:
        row = row._replace(mean_low=jnp.where(row.weight > 0, read_row("_low"), 0))
    return merge_accumulators(accumulator, row)


def add_row(source: AccumulatorSource, parameters: Parameters) -> Accumulator:
    """Return the accumulator of `source`, updated with the row in `parameters`.

    They are `x` and `y`, optionally their rounding errors `x_low` and `y_low`, and any `weight`.
    """
    accumulator = source.accumulator
    merge_row = source.config.compile_dense(
        _merge_row, len(accumulator.mean), source.differentiable
    )
    return _fill_optional_fields(merge_row(accumulator, parameters))


def add_accumulator(source: AccumulatorSource, parameters: Parameters) -> Accumulator:
    """Return the accumulator of `source`, merged with the one packed in `parameters`."""
    current = source.accumulator._replace(is_incomplete=None)
    other = unpack_accumulator(parameters, "other")._replace(is_incomplete=None)
    if not source.differentiable:
        other = other._replace(perturbation=None)
    assert current.discount_scale is not None
    assert other.discount_scale is not None
    # Only the first operand is summed with compensation, so it should have the larger weight.
    is_larger = current.weight * current.discount_scale >= other.weight * other.discount_scale
    larger = select_tree(is_larger, current, other)
    smaller = select_tree(is_larger, other, current)
    return _fill_optional_fields(merge_accumulators(larger, smaller))


def add_offsets(_: None, accumulator: Accumulator, x: Array, y: Array) -> Accumulator:
    """Add the offsets of an `Origin` to the means of `accumulator`, whose batch axes are first."""
    batch_shape = accumulator.row_count.shape
    offsets = [jnp.broadcast_to(a, (*batch_shape, *a.shape[-2:])) for a in (x, y)]
    high, low = jnp.unstack(jnp.concatenate(offsets, axis=-2), axis=-1)
    if high.shape != accumulator.mean.shape:
        high, low = (to_pairs(term.astype(jnp.result_type(term, 1j))) for term in (high, low))
    low, error = two_sum(accumulator.mean, low)
    high, low = two_sum(low, high)
    mean, mean_low = two_sum(high, low + (error + accumulator.mean_low))
    return accumulator._replace(mean=mean, mean_low=mean_low)


def compute_covariance(source: AccumulatorSource, _: Parameters) -> Array:
    """Return the unbiased covariance `(m, m, batch)`, or NaN where it is undefined."""
    accumulator = source.accumulator
    inverse_divisor = safe_reciprocal(accumulator.weight * (1 - accumulator.concentration))
    # Scaling the factor before squaring it keeps the products in range whenever the result is.
    scale = lax.stop_gradient(jnp.where(inverse_divisor > 0, safe_sqrt(inverse_divisor), 1))
    R = lax.stop_gradient(accumulator.factor) * scale
    covariance = transpose_matmul(R, R)
    if source.differentiable:
        covariance += transform_perturbation(
            accumulator, jnp.broadcast_to(1 / scale, R.shape[1:]), make_identity(len(R), R)
        )
        covariance *= 1 + make_perturbation(inverse_divisor / scale / scale)
    return jnp.where(has_valid_rows(accumulator, 2) & (inverse_divisor > 0), covariance, jnp.nan)


def compute_complex_covariance(source: AccumulatorSource, parameters: Parameters) -> Array:
    """Return `compute_covariance` for complex columns that are stored as real pairs."""
    return combine_pair_products(compute_covariance(source, parameters), 0, 1)


def _compute_factor_perturbation(source: Source, summary: Summary) -> Array:
    """Return zeros with the tangents of `summary.factor`, omitting rows with a vanishing pivot."""
    factor, m = summary.factor, len(summary.factor)
    column_scale = WhiteningBasis.from_factor(factor).column_scales
    R, identity = factor / column_scale[None], make_identity(m, factor)
    has_pivot = (get_diagonal(R) > 8 * m * get_epsilon(factor))[:, None]
    R = jnp.where(has_pivot, R, identity)
    whitener = back_substitute(R, identity)
    perturbation = source.compute_perturbation(summary, True, column_scale, whitener)
    K = make_whitening_correction(perturbation.scatter)
    return make_perturbation(jnp.where(has_pivot, back_substitute(K, R) * column_scale[None], 0))


def _apply_discount_scale(accumulator: Accumulator, factor: Array) -> Array:
    """Return `factor * sqrt(discount_scale)`, or NaN where `accumulator` is invalid."""
    assert accumulator.discount_scale is not None
    return jnp.where(
        has_valid_rows(accumulator, 0), factor * safe_sqrt(accumulator.discount_scale), jnp.nan
    )


def compute_discounted_factor(source: AccumulatorSource, _: Parameters) -> Array:
    """Return the R factor of the scatter, with each row's weight multiplied by its discount."""
    summary = source.summarize(True)
    perturbation = _compute_factor_perturbation(source, summary) if source.differentiable else 0
    return _apply_discount_scale(source.accumulator, summary.factor + perturbation)


def compute_complex_factor(source: AccumulatorSource, _: Parameters) -> Array:
    """Return `compute_discounted_factor` for complex columns that are stored as real pairs."""
    rows = from_pairs(source.summarize(True).factor, 1)
    factor = move_batch_last(jnp.linalg.qr(move_batch_first(rows), "r"))
    factor *= jnp.where(get_diagonal(factor).real < 0, -1, 1)[:, None]
    if source.differentiable:
        complex_source = ComplexSource(source)
        perturbation = _compute_factor_perturbation(complex_source, complex_source.summarize(True))
        factor += from_pairs(perturbation[::2], 1) / 2**0.5
    return _apply_discount_scale(source.accumulator, factor)


def _discount_fields(accumulator: Accumulator, factor: AnyArray) -> dict[str, AnyArray]:
    """Return the new values of the fields of `accumulator` that discounting by `factor` changes."""
    assert accumulator.discount_scale is not None
    xp, dtype = get_namespace(factor, accumulator.discount_scale), accumulator.discount_scale.dtype
    is_valid, keeps_rows = (factor >= 0) & (factor <= 1), factor != 0
    discounted = apply_discount(accumulator, xp.where(is_valid, factor, 1).astype(dtype))
    names = "discount_scale", "row_count", "effective_count", "weight"
    fields = {name: getattr(discounted, name) for name in names}
    fields = {
        name: xp.where(keeps_rows, array, xp.zeros_like(array)) for name, array in fields.items()
    }
    return fields | {
        "has_bad_value": discounted.has_bad_value | ~is_valid,
        "bad_value_discount": xp.where(is_valid, discounted.bad_value_discount, 1),
    }


_discount_fields_jit = jax.jit(_discount_fields)


def forget_rows(accumulator: Accumulator, factor: AnyArray) -> Accumulator:
    """Return `accumulator`, whose batch axes are first, with its rows discounted by `factor`."""
    is_numpy = get_namespace(factor, accumulator.factor) is np
    fields = (_discount_fields if is_numpy else _discount_fields_jit)(accumulator, factor)
    return accumulator._replace(**fields)
