"""The implementations of `Source`: rows, accumulators, and existing summaries."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize, materialize_together, materialize_tree
from jaxtls._backend.config import KernelConfig
from jaxtls._backend.fold import fold_rows
from jaxtls._backend.structure import assume_triangular
from jaxtls._linalg.batched import get_diagonal, make_identity, safe_reciprocal, transpose_matmul
from jaxtls._linalg.implicit import make_perturbation
from jaxtls._linalg.qr import compute_factor_update
from jaxtls._statistics.accumulator import (
    Accumulator,
    make_empty_accumulator,
    make_row_accumulator,
    merge_accumulators,
    transform_perturbation,
)
from jaxtls._statistics.cholesky_qr import summarize_rows
from jaxtls._statistics.perturbation import perturb_rows
from jaxtls._statistics.summary import Perturbation, PlainSummary, Summary
from jaxtls._statistics.views import Rows, Span, View
from jaxtls._statistics.whitening import WhiteningBasis, transform_to_basis


def _accumulate_by_passes(rows: Rows, config: KernelConfig) -> tuple[Accumulator, Array | None]:
    """Return the accumulator of `rows` from `summarize_rows`, and `needs_fallback`."""
    summary = summarize_rows(rows, True, config, exact_mean=True)
    assert summary.mean_low is not None
    accumulator = Accumulator(
        summary.row_count,
        summary.has_bad_value,
        summary.weight,
        summary.concentration,
        summary.mean,
        summary.mean_low,
        summary.factor,
    )
    return accumulator, summary.needs_fallback


def _accumulate_sequentially(rows: Rows) -> tuple[Accumulator, Array]:
    """Return the same from one Householder update per row, which needs no preconditioner."""
    m, span = rows.column_count, Span(0, rows.row_count)
    columns, weights = rows.read_columns(span), rows.read_weights(span)

    def add_row(accumulator: Accumulator, row: Array) -> Accumulator:
        weight = None if weights is None else row[m]
        return merge_accumulators(accumulator, make_row_accumulator(row[:m], weight))

    empty = make_empty_accumulator(m, 1, columns[0].dtype, differentiable=False)
    return fold_rows(add_row, empty, columns if weights is None else [*columns, weights])


def _compute_whitening_basis(factor: Array) -> tuple[Array, Array]:
    whitening = WhiteningBasis.from_factor(assume_triangular(factor))
    return whitening.column_scales, whitening.basis


@dataclass(frozen=True)
class RowSource:
    """Whole records."""

    rows: Rows
    config: KernelConfig
    differentiable: bool

    def summarize(self, fit_intercept: bool) -> Summary:
        if not self.config.folds_rows:
            return summarize_rows(self.rows.stop_gradient(), fit_intercept, self.config)
        accumulator, needs_fallback = _accumulate_sequentially(self.rows.stop_gradient())
        summary = AccumulatorSource(accumulator, self.config).summarize(fit_intercept)
        return PlainSummary(
            summary.row_count,
            summary.weight,
            summary.mean,
            summary.factor,
            summary.has_bad_value,
            needs_fallback=needs_fallback,
        )

    def compute_perturbation(
        self, summary: Summary, fit_intercept: bool, scale: Array, basis: Array
    ) -> Perturbation:
        return perturb_rows(self.rows, summary, fit_intercept, scale, basis, self.config)

    def with_weights(self, weights: Array) -> RowSource:
        """Return the same rows with other `weights (batch, n)`."""
        return replace(self, rows=replace(self.rows, weights=View.from_array(materialize(weights))))

    def accumulate(self) -> tuple[Accumulator, Array | None]:
        """Return the accumulator of the rows, and `Summary.needs_fallback`."""
        rows, config = self.rows.stop_gradient(), self.config
        primal, needs_fallback = (
            _accumulate_sequentially(rows)
            if config.folds_rows
            else _accumulate_by_passes(rows, config)
        )
        if not self.differentiable:
            return primal, needs_fallback
        compute_basis = config.compile_dense(_compute_whitening_basis, rows.column_count)
        perturbation = self.compute_perturbation(primal, True, *compute_basis(primal.factor))
        assert perturbation.squared_weight is not None
        relative_weight = 1 + perturbation.weight * safe_reciprocal(primal.weight)
        accumulator = primal._replace(
            weight=primal.weight + perturbation.weight,
            concentration=(primal.concentration + perturbation.squared_weight) / relative_weight**2,
            mean=primal.mean + perturbation.mean,
            perturbation=perturbation.scatter,
        )
        return accumulator, needs_fallback


def _compute_uncentered_factor(accumulator: Accumulator) -> Array:
    factor, mean_row = assume_triangular(accumulator.factor), accumulator.mean[None]
    return factor + compute_factor_update(factor, jnp.sqrt(accumulator.weight) * mean_row)


@dataclass(frozen=True)
class AccumulatorSource:
    """Rows that were accumulated earlier: a stream or a window."""

    accumulator: Accumulator
    config: KernelConfig

    @property
    def differentiable(self) -> bool:
        return self.accumulator.perturbation is not None

    def summarize(self, fit_intercept: bool) -> Accumulator:
        accumulator = lax.stop_gradient(self.accumulator._replace(perturbation=None))
        if fit_intercept:
            return accumulator
        compute_factor = self.config.compile_dense(
            _compute_uncentered_factor, len(accumulator.mean)
        )
        return accumulator._replace(
            mean=jnp.zeros_like(accumulator.mean), factor=compute_factor(accumulator)
        )

    def accumulate(self) -> tuple[Accumulator, None]:
        """Return the accumulator, which never needs a fallback."""
        return self.accumulator, None

    def compute_perturbation(
        self, summary: Summary, fit_intercept: bool, scale: Array, basis: Array
    ) -> Perturbation:
        accumulator = self.accumulator

        def compute_scatter(basis: Array) -> Array:
            centered = transform_perturbation(accumulator, scale, basis)
            if fit_intercept:
                return centered
            mean = transform_to_basis(accumulator.mean[None], scale, basis)
            return centered + accumulator.weight * transpose_matmul(mean, mean)

        perturbation = Perturbation(
            accumulator.effective_count,
            accumulator.weight,
            squared_weight=None,
            mean=accumulator.mean if fit_intercept else summary.mean,
            squares=get_diagonal(compute_scatter(make_identity(len(scale), scale))),
            scatter=compute_scatter(basis),
        )
        return jax.tree.map(make_perturbation, perturbation)


@dataclass(frozen=True)
class LeadingColumns:
    """The first `column_count` columns of `source`."""

    source: AccumulatorSource
    column_count: int

    @property
    def config(self) -> KernelConfig:
        return self.source.config

    @property
    def differentiable(self) -> bool:
        return self.source.differentiable

    def summarize(self, fit_intercept: bool) -> Summary:
        accumulator, m = self.source.summarize(fit_intercept), self.column_count
        mean, mean_low = materialize_together(accumulator.mean[:m], accumulator.mean_low[:m])
        factor = materialize(accumulator.factor[:m, :m])
        return accumulator._replace(mean=mean, mean_low=mean_low, factor=factor)

    def compute_perturbation(
        self, summary: Summary, fit_intercept: bool, scale: Array, basis: Array
    ) -> Perturbation:
        m = self.column_count
        padding = (0, len(self.source.accumulator.mean) - m)
        perturbation = self.source.compute_perturbation(
            self.source.summarize(fit_intercept),
            fit_intercept,
            jnp.pad(scale, (padding, (0, 0)), constant_values=1),
            jnp.pad(basis, (padding, (0, 0), (0, 0))),
        )
        return perturbation._replace(mean=perturbation.mean[:m], squares=perturbation.squares[:m])


@dataclass(frozen=True)
class SummarySource:
    """A summary that was already computed. It has no tangents."""

    summary: Summary
    config: KernelConfig
    differentiable = False

    def summarize(self, fit_intercept: bool) -> Summary:
        # A fused kernel on a CPU is not vectorized unless its inputs are in memory.
        return materialize_tree(self.summary)

    def compute_perturbation(
        self, summary: Summary, fit_intercept: bool, scale: Array, basis: Array
    ) -> Perturbation:
        raise TypeError("A SummarySource has no tangents, because it has no rows.")
