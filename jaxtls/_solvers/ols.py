"""Ordinary least squares from a summary."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import any_in_batch, apply_fallback, select_tree, unify_varying_axes
from jaxtls._core.status import Status
from jaxtls._linalg.batched import get_diagonal, matmul_transpose, matvec, transpose_matmul
from jaxtls._linalg.svd import compute_svd
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import CertifiedSolver, Finish
from jaxtls._solvers.inference.classical import CovarianceFactors
from jaxtls._solvers.inference.influence import Influence, build_influence
from jaxtls._solvers.minimum_norm import LeastSquaresSolution, solve_minimum_norm
from jaxtls._solvers.problem import (
    Problem,
    Regression,
    compute_column_scales,
    make_normalized_problem,
    solve_regression,
)
from jaxtls._solvers.report import build_least_squares_fit
from jaxtls._solvers.status import get_input_status, is_invalid_input, select_status
from jaxtls._solvers.underdetermined import get_underdetermined_rows, solve_underdetermined
from jaxtls._statistics.summary import Parameters, Perturbation, Source, Summary


def _to_full_rank_solution(regression: Regression) -> LeastSquaresSolution:
    """Return `regression` as a solution of rank `p`."""
    whitener, coef, residual_scatter = regression
    rank = jnp.full_like(coef[0, 0], len(coef), jnp.int32)
    return LeastSquaresSolution(coef, residual_scatter, whitener, whitener, rank)


class _FullRankSolution(NamedTuple):
    """The result of back substitution."""

    regression: Regression
    is_full_rank: Array  # (batch,)

    def mask_uncertified(self) -> _FullRankSolution:
        return self._replace(regression=self.regression.mask(self.is_full_rank))


def _add_influence(fit: Fit, problem: Problem, solution: LeastSquaresSolution) -> Influence:
    coef, residual_scatter, left, right, _ = solution
    sensitivity = jnp.concatenate([matmul_transpose(left, right), jnp.zeros_like(coef)], axis=1)
    return build_influence(fit, problem, coef, sensitivity, get_diagonal(residual_scatter))


@dataclass(frozen=True)
class LeastSquares(CertifiedSolver):
    """Solves by back substitution, with an SVD fallback where X may be rank deficient."""

    def with_influence(self) -> Self:
        return replace(self, extend_fit=_add_influence)

    def _solve_by_svd(
        self, config: KernelConfig, problem: Problem, scatter_perturbation: Array | None = None
    ) -> LeastSquaresSolution:
        """Return the minimum-norm solution of `problem`, at any rank."""
        x_rows = problem.factor[: self.model.regressor_count]
        decomposition = compute_svd(x_rows, config, complete=True, is_fallback=True)
        return jax.vmap(solve_minimum_norm, -1, -1)(problem, decomposition, scatter_perturbation)

    def _build_fit(
        self,
        problem: Problem,
        input_status: Array,
        solution: LeastSquaresSolution,
        differentiable: bool,
    ) -> Any:
        """Convert `solution` to a fit, which is `RANK_DEFICIENT` if its rank is below `p`."""
        coef, residual_scatter, left, right, rank = solution
        rank_status = select_status(rank < self.model.regressor_count, Status.RANK_DEFICIENT)
        status = jnp.where(is_invalid_input(input_status), input_status, rank_status)
        covariance_factors = CovarianceFactors(left, right, residual_scatter)
        fit = build_least_squares_fit(
            self.model, problem, coef, covariance_factors, rank, status, differentiable
        )
        return self.extend_fit(fit, problem, solution) if self.extend_fit else fit

    def _fit_underdetermined(self, source: Source) -> tuple[Fit, Array] | None:
        """Return the fits from the rows and `needs_fallback`, or None if a summary is better."""
        if self.extend_fit or (rows := get_underdetermined_rows(source)) is None:
            return None
        problem, solution, certified = solve_underdetermined(rows, self.model.fit_intercept)
        input_status = jnp.full_like(solution.rank, Status.OK)
        return self._build_fit(problem, input_status, solution, differentiable=False), ~certified

    def solve_fast(self, source: Source, parameters: Parameters) -> tuple[Any, Array]:
        return self._fit_underdetermined(source) or super().solve_fast(source, parameters)

    def solve(self, source: Source, parameters: Parameters) -> Any:
        solve_from_summary = functools.partial(super().solve, source, parameters)
        if (result := self._fit_underdetermined(source)) is None:
            return solve_from_summary()
        fit, needs_fallback = unify_varying_axes(result)
        return lax.cond(
            any_in_batch(needs_fallback),
            lambda: select_tree(needs_fallback, solve_from_summary(), fit),
            lambda: fit,
        )

    def run_fast_method(
        self,
        config: KernelConfig,
        summary: Summary,
        parameters: Parameters,
        finish: Finish,
        is_fast_path: bool,
    ) -> tuple[Any, Array]:
        def substitute(summary: Summary) -> tuple[Any, Array]:
            problem = make_normalized_problem(summary, self.model.fit_intercept)
            solution = _FullRankSolution(*solve_regression(problem, self.model.regressor_count))
            is_valid = get_input_status(summary, 1) == Status.OK
            return finish(summary, {}, solution), is_valid & ~solution.is_full_rank

        return config.compile_dense(substitute, len(summary.mean))(summary)

    def get_basis(self, summary: Summary, solution: _FullRankSolution) -> tuple[Array, Array]:
        return compute_column_scales(summary), solution.regression.make_basis(solution.is_full_rank)

    def build_result(
        self,
        summary: Summary,
        parameters: Parameters,
        solution: _FullRankSolution,
        perturbation: Perturbation | None = None,
    ) -> Any:
        regression = solution.regression
        if perturbation is not None:
            regression = regression.attach_tangents(perturbation)
        problem = make_normalized_problem(summary, self.model.fit_intercept, perturbation)
        input_status, differentiable = get_input_status(summary, 1), perturbation is not None
        return self._build_fit(
            problem, input_status, _to_full_rank_solution(regression), differentiable
        )

    def solve_fallback(
        self,
        config: KernelConfig,
        summary: Summary,
        parameters: Parameters,
        perturbation: Perturbation | None,
    ) -> Any:
        primal_problem = make_normalized_problem(summary, self.model.fit_intercept)
        solution = self._solve_by_svd(config, primal_problem, perturbation and perturbation.scatter)
        problem = make_normalized_problem(summary, self.model.fit_intercept, perturbation)
        input_status = get_input_status(summary, 1)
        return self._build_fit(problem, input_status, solution, perturbation is not None)

    def prepare_design(self, design: Problem, config: KernelConfig) -> LeastSquaresSolution:
        regression, is_full_rank = solve_regression(design, self.model.regressor_count)
        fallback = functools.partial(self._solve_by_svd, config)
        return apply_fallback(_to_full_rank_solution(regression), ~is_full_rank, fallback, design)

    def solve_channels(
        self,
        prepared: LeastSquaresSolution,
        problem: Problem,
        input_status: Array,
        rss: Array,
    ) -> Fit:
        """Return the fits of a tile of channels as linear combinations of `prepared`'s outputs."""
        y_projection = problem.factor[:-1, -1]
        # For orthonormal outputs, the residual scatter projects onto the complement of X's range.
        unexplained = matvec(prepared.residual_scatter, y_projection)[:, None]
        solution = prepared._replace(
            residual_scatter=rss + transpose_matmul(unexplained, unexplained),
            coef=matvec(prepared.coef, y_projection)[:, None],
        )
        return self._build_fit(problem, input_status, solution, differentiable=False)
