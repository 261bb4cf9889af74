"""The protocol between the solvers and the executors, and the steps that solvers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import apply_fallback
from jaxtls._linalg.implicit import make_perturbation
from jaxtls._solvers.problem import Problem
from jaxtls._statistics.summary import Parameters, Perturbation, Source, Summary


@dataclass(frozen=True)
class Model:
    """The static description of the model to fit and of the fields to return."""

    regressor_count: int
    fit_intercept: bool
    multi_output: bool
    cov: bool
    component_count: int = 1  # 2 if the columns are pairs of real and imaginary parts


class Solver(ABC):
    """Computes the results of one tile of fits, as a pytree of arrays with the batch axis last.

    A solver is hashable, and is a static argument of the compiled program. The planner selects code
    paths only by the capabilities that are declared here.
    """

    # `solve` copies the rows of a `RowSource`, so it needs whole records and small tiles.
    copies_rows: ClassVar[bool] = False
    # The parameters that can have an entry for each row.
    row_parameters: ClassVar[tuple[str, ...]] = ()
    # `solve_fast` is implemented.
    has_fast_path: ClassVar[bool] = False

    @property
    def summary_solver(self) -> SummarySolver | None:
        """This solver if it can be given a summary instead of the rows, and otherwise None."""
        return None

    @abstractmethod
    def solve(self, source: Any, parameters: Parameters) -> Any:
        """Return the result for every fit of `source`, a `Source`."""

    def solve_fast(self, source: Any, parameters: Parameters) -> tuple[Any, Array | None]:
        """Return the result without the code for rare fits, and the mask `needs_fallback (batch,)`.

        The result is valid where the mask is false, and everywhere if the mask is None.
        """
        return self.solve(source, parameters), None


@dataclass(frozen=True)
class FunctionSolver(Solver):
    """Adapts `function(source, parameters)`, which needs no capability, to the protocol."""

    function: Callable[[Any, Parameters], Any]

    def solve(self, source: Any, parameters: Parameters) -> Any:
        return self.function(source, parameters)


@dataclass(frozen=True)
class SummarySolver(Solver):
    """A solver that needs only a summary: it solves without tangents, and then attaches them."""

    model: Model

    @property
    def summary_solver(self) -> Self:
        return self

    @abstractmethod
    def get_basis(self, summary: Summary, solution: Any) -> tuple[Array, Array]:
        """Return the `scale` and `basis` for `Source.compute_perturbation`."""

    @abstractmethod
    def build_result(
        self,
        summary: Summary,
        parameters: Parameters,
        solution: Any,
        perturbation: Perturbation | None = None,
    ) -> Any:
        """Return the result of `solution`, with the tangents of any `perturbation`."""

    def prepare_design(self, design: Problem, config: KernelConfig) -> Any:
        """Return the part of the solution that depends only on a shared X, or None if none does.

        `design` is a batch of one, whose `p` outputs are the columns of X's orthonormal basis.
        """
        return None

    def solve_channels(
        self, prepared: Any, problem: Problem, input_status: Array, rss: Array
    ) -> Any:
        """Return the results for channels of a shared X, if `prepare_design` returned `prepared`.

        `problem.factor` holds only its last column, whose last entry is accurate enough only for
        significance tests. `rss (batch,)` is the square of that entry at full precision.
        """
        raise NotImplementedError(f"{type(self).__name__} does not prepare a shared design.")

    def solve(self, source: Source, parameters: Parameters) -> Any:
        return self.solve_summary(source, source.summarize(self.model.fit_intercept), parameters)

    @abstractmethod
    def solve_summary(self, source: Source, summary: Summary, parameters: Parameters) -> Any:
        """Return the result for a `summary` that was already computed from `source`."""

    def _compute_perturbation(
        self, source: Source, summary: Summary, solution: Any
    ) -> Perturbation | None:
        if not source.differentiable:
            return None
        scale, basis = self.get_basis(summary, solution)
        return source.compute_perturbation(summary, self.model.fit_intercept, scale, basis)


@dataclass(frozen=True)
class DirectSolver(SummarySolver):
    """A solver with one method for all fits. Most estimators derive from this class."""

    @abstractmethod
    def find_solution(
        self, config: KernelConfig, summary: Summary, parameters: Parameters, differentiable: bool
    ) -> Any:
        """Return the factorization and any discrete choices. No argument has tangents."""

    def solve_summary(self, source: Source, summary: Summary, parameters: Parameters) -> Any:
        solution = self.find_solution(
            source.config, summary, lax.stop_gradient(parameters), source.differentiable
        )
        perturbation = self._compute_perturbation(source, summary, solution)
        return self.build_result(summary, parameters, solution, perturbation)


@dataclass(frozen=True)
class LinearSolver(SummarySolver):
    """A solver for `tls` or `ols`, which the solvers for `HAC`, `robust` and `arx` can wrap."""

    # Called as `extend_fit(fit, ...)` with the solver's intermediate values, to add to the result.
    extend_fit: Callable[..., Any] | None = field(default=None, kw_only=True)

    has_noisy_regressors: ClassVar[bool] = False
    has_full_rank: ClassVar[bool] = True

    @abstractmethod
    def with_influence(self) -> Self:
        """Return a copy that returns an `Influence` instead of a `Fit`."""


type Finish = Callable[[Summary, Parameters, Any], Any]


@dataclass(frozen=True)
class CertifiedSolver(LinearSolver):
    """A solver with a fast method that certifies its solutions, and a fallback for other fits.

    The fallback takes as long to compile as the rest of the program.
    """

    has_fast_path = True

    @abstractmethod
    def run_fast_method(
        self,
        config: KernelConfig,
        summary: Summary,
        parameters: Parameters,
        finish: Finish,
        is_fast_path: bool,
    ) -> tuple[Any, Array]:
        """Return `finish(summary, parameters, solution)` and `needs_fallback (batch,)`.

        `finish` is called inside the method's kernel, so that the solution stays in registers.
        """

    @abstractmethod
    def solve_fallback(
        self,
        config: KernelConfig,
        summary: Summary,
        parameters: Parameters,
        perturbation: Perturbation | None,
    ) -> Any:
        """Return the result at any rank. `perturbation` is in the basis of the scaled columns."""

    def _solve_certified(
        self, source: Source, summary: Summary, parameters: Parameters, is_fast_path: bool
    ) -> tuple[Any, Array, Perturbation | None]:
        """Return the fast method's result, `needs_fallback`, and the summary's perturbation."""
        config, primal = source.config, lax.stop_gradient(parameters)
        if not source.differentiable:
            return *self.run_fast_method(
                config, summary, primal, self.build_result, is_fast_path
            ), None

        def build_result(
            summary: Summary, parameters: Parameters, solution: Any, zeros: Any
        ) -> Any:
            # This lets a fused kernel omit the operations on the perturbation's values.
            perturbation = jax.tree.map(make_perturbation, zeros)
            return self.build_result(summary, parameters, solution, perturbation)

        solution, needs_fallback = self.run_fast_method(
            config,
            summary,
            primal,
            lambda _, __, solution: solution.mask_uncertified(),
            is_fast_path,
        )
        perturbation = self._compute_perturbation(source, summary, solution)
        build = config.compile_dense(build_result, len(summary.mean), differentiable=True)
        return build(summary, parameters, solution, perturbation), needs_fallback, perturbation

    def solve_fast(self, source: Source, parameters: Parameters) -> tuple[Any, Array]:
        summary = source.summarize(self.model.fit_intercept)
        result, needs_fallback, _ = self._solve_certified(source, summary, parameters, True)
        if summary.needs_fallback is not None:
            needs_fallback |= summary.needs_fallback
        return result, needs_fallback

    def solve_summary(self, source: Source, summary: Summary, parameters: Parameters) -> Any:
        result, needs_fallback, perturbation = self._solve_certified(
            source, summary, parameters, False
        )
        return apply_fallback(
            result,
            needs_fallback,
            lambda *operands: self.solve_fallback(source.config, *operands),
            *(summary, parameters, perturbation),
            group_size=source.config.get_fallback_group_size(len(needs_fallback)),
        )
