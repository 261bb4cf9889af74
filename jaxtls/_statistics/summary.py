"""The interface between the data and the solvers: summaries, their tangents and their sources."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._core.arrays import AnyArray

# A solver's own arrays by name, each `(rows, columns, batch)`.
type Parameters = Mapping[str, Array]


class Summary(Protocol):
    """A pytree that describes the rows of `[X y]` of each fit, by finite primal values."""

    @property
    def row_count(self) -> Array:
        """The number of used rows, `(batch,)`."""

    @property
    def effective_count(self) -> Array | None:
        """`(Σd)² / Σd²` for the discounts `d`, `(batch,)`, or None if no row is discounted."""

    @property
    def weight(self) -> Array:
        """The sum of the weights, `(batch,)`."""

    @property
    def mean(self) -> Array:
        """The weighted mean `(m, batch)`, or zeros if no intercept is fitted."""

    @property
    def factor(self) -> Array:
        """The upper triangular `R (m, m, batch)` for which `R'R` is the scatter about `mean`."""

    @property
    def has_bad_value(self) -> Array:
        """Whether a used value is infinite or a weight is negative, `(batch,)`."""

    @property
    def is_incomplete(self) -> Array | None:
        """Whether a window lacks required rows, `(batch,)`, or None if no rows are required."""

    @property
    def needs_fallback(self) -> Array | None:
        """Where a fixed number of passes did not suffice, `(batch,)`, or None if not fixed."""


class PlainSummary(NamedTuple):
    """A `Summary` that stores each property as a field."""

    row_count: AnyArray
    weight: AnyArray
    mean: AnyArray
    factor: AnyArray
    has_bad_value: AnyArray
    effective_count: Array | None = None
    is_incomplete: Array | None = None
    needs_fallback: Array | None = None


class Perturbation(NamedTuple):
    """Zeros that carry the tangents of a summary.

    A triangular factor has no derivative at a perfect fit or for collinear columns. The scatter `S`
    always has one, which keeps its precision in a basis that whitens the rows.
    """

    effective_count: Array | None  # (batch,)
    weight: Array  # (batch,)
    # (batch,) Σ(w / W)², where the total weight W is held constant. Only rows provide it.
    squared_weight: Array | None
    mean: Array  # (m, batch)
    squares: Array  # (m, batch) the diagonal of S, for the scaled columns
    scatter: Array  # (m, m, batch) basis' S basis, for the scaled columns


class Source(Protocol):
    """The data of one tile of fits."""

    @property
    def config(self) -> KernelConfig:
        """The configuration of the kernels."""

    @property
    def differentiable(self) -> bool:
        """Whether the results must carry tangents."""

    def summarize(self, fit_intercept: bool) -> Summary:
        """Return the summary about the mean if `fit_intercept`, and otherwise about zero."""

    def compute_perturbation(
        self, summary: Summary, fit_intercept: bool, scale: Array, basis: Array
    ) -> Perturbation:
        """Return the tangents of `summary`, for columns divided by `scale` and times `basis`."""
