"""Summaries of complex rows, computed with the real kernels.

The real and imaginary parts of `m` complex columns are summarized as `2m` real columns. Adding each
centered row a second time, multiplied by i, turns their scatter into the real form of the complex
scatter. A real fit of the pairs is then the real form of the complex fit.
"""

from dataclasses import dataclass

from jax import Array

from jaxtls._backend.barriers import materialize
from jaxtls._backend.config import KernelConfig
from jaxtls._backend.structure import assume_triangular
from jaxtls._linalg.batched import transpose
from jaxtls._linalg.complex import multiply_by_i, swap_pairs
from jaxtls._linalg.qr import compute_factor_update
from jaxtls._statistics.summary import Perturbation, PlainSummary, Source, Summary


def _add_rows_times_i(factor: Array) -> Array:
    """Return `sqrt(2)` times the triangular factor of the rows of `factor` and of `i * factor`."""
    factor = assume_triangular(factor)
    return (
        factor
        + compute_factor_update(factor, materialize(transpose(multiply_by_i(transpose(factor)))))
    ) * 2**0.5


@dataclass(frozen=True)
class ComplexSource:
    """A `Source` with twice the row count, weight and degrees of freedom of the source `pairs`.

    Its scatter is twice the complex scatter. `sigma` is therefore that of the complex noise, and
    each standard error is that of one component, real or imaginary.
    """

    pairs: Source

    @property
    def config(self) -> KernelConfig:
        return self.pairs.config

    @property
    def differentiable(self) -> bool:
        return self.pairs.differentiable

    def summarize(self, fit_intercept: bool) -> Summary:
        """Return the summary of `pairs`, converted to the real form of the complex summary."""
        summary = self.pairs.summarize(fit_intercept)
        factor = self.config.compile_dense(_add_rows_times_i, len(summary.mean))(
            materialize(summary.factor)
        )
        # A solver subtracts one degree of freedom for the intercept, but a complex one has two.
        row_count, effective_count = (
            count if count is None else 2 * count - int(fit_intercept)
            for count in (summary.row_count, summary.effective_count)
        )
        assert row_count is not None
        return PlainSummary(
            row_count,
            2 * summary.weight,
            summary.mean,
            materialize(factor),
            summary.has_bad_value,
            effective_count,
            summary.is_incomplete,
            summary.needs_fallback,
        )

    def compute_perturbation(
        self, summary: Summary, fit_intercept: bool, scale: Array, basis: Array
    ) -> Perturbation:
        """Combine the perturbations of the rows of `pairs` and of those rows multiplied by i."""
        summary = PlainSummary(
            summary.row_count,
            summary.weight / 2,
            summary.mean,
            summary.factor,
            summary.has_bad_value,
        )
        direct = self.pairs.compute_perturbation(summary, fit_intercept, scale, basis)
        rotated = self.pairs.compute_perturbation(
            summary, fit_intercept, swap_pairs(scale), multiply_by_i(basis)
        )
        return direct._replace(
            effective_count=None if direct.effective_count is None else 2 * direct.effective_count,
            weight=2 * direct.weight,
            squares=2 * (direct.squares + swap_pairs(rotated.squares)),
            scatter=2 * (direct.scatter + rotated.scatter),
        )
