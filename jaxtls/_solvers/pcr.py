"""Least squares on the statistically significant principal components."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.matmul import matmul
from jaxtls._core.distributions import compute_critical_f
from jaxtls._linalg.batched import (
    compute_ranks,
    index_axis,
    make_identity,
    make_vector_indices,
    matvec,
    max_axis0,
    multiply_outer,
    safe_reciprocal,
    safe_sqrt,
    sum_axis0,
    sum_terms,
    transpose,
)
from jaxtls._linalg.eigenbasis import invert_form_block, multiply_form, rotate_form
from jaxtls._linalg.implicit import make_perturbation
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import DirectSolver
from jaxtls._solvers.components import Components, PerturbedComponents, find_components
from jaxtls._solvers.inference.classical import CovarianceFactors
from jaxtls._solvers.inference.critical_values import compute_critical_ratio
from jaxtls._solvers.problem import (
    Problem,
    compute_column_scales,
    estimate_residual_rounding,
    make_normalized_problem,
)
from jaxtls._solvers.report import build_least_squares_fit
from jaxtls._solvers.status import get_input_status, is_invalid_input
from jaxtls._statistics.summary import Parameters, Perturbation, Summary

_DEFAULT_ALPHA = 0.05
# By default, a component is screened if the largest singular value exceeds its own by this factor.
_MAX_CONDITION_INDEX = 30


class _EliminationOrder(NamedTuple):
    """The order of the F tests: null components, rejected ones, then by ascending `explained`."""

    position: Array  # (p, batch) each component's index in that order
    is_tested: Array  # (p, batch) nonzero and, in a perfect fit, explains more than `rss_floor`
    rss_floor: Array  # (batch,) the squared rounding error of the residuals
    is_rejected: Array | None  # (p, batch) dropped by the screening test, or None without that test

    @classmethod
    def from_squares(
        cls, problem: Problem, components: Components, explained: Array, rss: Array, screen: bool
    ) -> _EliminationOrder:
        """Order the components by `explained (p, batch)`, given the full model's `rss`."""
        is_nonzero = components.is_nonzero
        rss_floor = (4 * estimate_residual_rounding(problem, len(is_nonzero))[0]) ** 2
        is_tested = is_nonzero & ((rss > rss_floor) | (explained > rss_floor))
        keys, is_rejected = jnp.where(is_nonzero, explained, -2), None
        if screen:
            tested_squares = jnp.where(is_tested, explained, 0)
            is_rejected = _screen_components(
                problem, components, tested_squares, jnp.maximum(rss, rss_floor)
            )
            keys = jnp.where(is_rejected, -1, keys)
        return cls(compute_ranks(keys), is_tested, rss_floor, is_rejected)


def _compute_full_dof(problem: Problem, is_nonzero: Array) -> Array:
    """Return the residual degrees of freedom `(1, batch)` of the fit on all nonzero components."""
    dtype = problem.mean.dtype
    return (problem.total_dof.astype(dtype) - sum_axis0(is_nonzero.astype(dtype)))[None]


def _screen_components(
    problem: Problem, components: Components, explained: Array, rss: Array
) -> Array:
    """Return the mask `(p, batch)` of the ill-conditioned components that fail a Bonferroni test.

    One false positive among them would dominate `coef`, so they share `_DEFAULT_ALPHA`. Each
    `explained (p, batch)` is tested against the full model's `rss (batch,)`.
    """
    values, is_nonzero = components.singular_values, components.is_nonzero
    is_screened = is_nonzero & (values * _MAX_CONDITION_INDEX < values[:1])
    screened_count = sum_axis0(is_screened.astype(np.int32))
    dof = _compute_full_dof(problem, is_nonzero)[0]
    tests = tuple((_DEFAULT_ALPHA / count, 1) for count in range(1, len(values)))
    critical_ratio = compute_critical_ratio(tests, screened_count - 1, dof)
    # `multiply_outer` materializes the ratios, which a shared design then computes only once.
    ratios = jnp.where(is_screened & (dof > 0), critical_ratio, 0)
    return explained < multiply_outer(ratios, rss[None, None])[:, 0]


class _Solution(NamedTuple):
    """The regression on the kept components, for the scaled columns."""

    coef: Array  # (p, batch)
    covariance_factors: CovarianceFactors
    rss: Array  # (batch,) the residual sum of squares
    kept: Array  # (p, batch)
    singular_values: Array  # (p, batch)
    f_statistic: Array  # (p, batch)


type _Selection = tuple[Components, _Solution, _EliminationOrder]


@dataclass(frozen=True)
class PrincipalComponents(DirectSolver):
    """Regression on the `rank` largest components, or on those left by backward elimination.

    If `rank` and `alpha` are both None, `_screen_components` runs before the elimination.
    """

    rank: int | None
    alpha: float | None
    scale: bool
    pool: bool

    def _compute_dof(self, problem: Problem, is_nonzero: Array, position: Array) -> Array:
        """Return the denominator degrees of freedom of the F test at each `position`."""
        null_count = sum_axis0((~is_nonzero).astype(position.dtype))[None]
        pooled_count = position if self.pool else null_count
        return (problem.total_dof - len(is_nonzero) + pooled_count).astype(problem.mean.dtype)

    def _compute_f_statistic(
        self,
        problem: Problem,
        is_nonzero: Array,
        order: _EliminationOrder,
        explained: Array,
        rss: Array,
    ) -> Array:
        """Return each component's F statistic `(p, batch)`, or NaN if the full model has no dof.

        `explained` must be zero for null components, whose squares are included in `rss`.
        """
        position, pooled_rss = (
            order.position,
            jnp.where(rss > order.rss_floor, rss, order.rss_floor),
        )
        dof = self._compute_dof(problem, is_nonzero, position)
        if self.pool:
            earlier_squares = sum_terms(
                len(is_nonzero),
                lambda j: jnp.where(
                    index_axis(position, j) < position, index_axis(explained, j), 0
                ),
            )
            if order.is_rejected is not None:
                # The screening test pools nothing.
                earlier_squares = jnp.where(order.is_rejected, 0, earlier_squares)
                dof = jnp.where(order.is_rejected, _compute_full_dof(problem, is_nonzero), dof)
            pooled_rss += earlier_squares
        f_statistic = jnp.where(order.is_tested, explained * dof * safe_reciprocal(pooled_rss), 0)
        has_dof = problem.total_dof > sum_axis0(is_nonzero.astype(position.dtype))
        return jnp.where(has_dof | ~is_nonzero, f_statistic, jnp.nan)

    def _select_components(
        self, problem: Problem, is_nonzero: Array, order: _EliminationOrder, f_statistic: Array
    ) -> Array:
        """Return the mask `(p, batch)` of the components to keep."""
        p, position = len(is_nonzero), order.position
        indices = make_vector_indices(p)
        if self.rank is not None:
            return jnp.broadcast_to(is_nonzero & (indices < self.rank), position.shape)
        dof = self._compute_dof(problem, is_nonzero, indices)
        critical_f = compute_critical_f(self.alpha or _DEFAULT_ALPHA, dof)
        if self.pool:
            critical_f = jnp.take_along_axis(critical_f, position, 0, mode="clip")
        # Without degrees of freedom `f_statistic` is NaN, which keeps every nonzero component.
        is_significant = is_nonzero & ~(f_statistic < critical_f)
        if order.is_rejected is not None:
            is_significant &= ~order.is_rejected
        # Elimination stops at the first significant component.
        return position > p - 1 - max_axis0(jnp.where(is_significant, p - position, 0))

    def _solve_primal(
        self, problem: Problem, components: Components, projection: Array, orthogonal_rss: Array
    ) -> tuple[_Solution, _EliminationOrder]:
        """Select the components and regress on them, without tangents.

        `projection (p, batch)` is `U'y`, and `orthogonal_rss (batch,)` is the sum of squares of
        the part of y that is orthogonal to `U`.
        """
        is_nonzero, V = components.is_nonzero, components.vectors
        squares = projection * projection
        explained = jnp.where(is_nonzero, squares, 0)
        full_rss = problem.factor[-1, -1] ** 2 + sum_axis0(jnp.where(is_nonzero, 0, squares))
        screen = self.rank is None and self.alpha is None and len(is_nonzero) > 1
        order = _EliminationOrder.from_squares(problem, components, explained, full_rss, screen)
        f_statistic = self._compute_f_statistic(problem, is_nonzero, order, explained, full_rss)
        kept = self._select_components(problem, is_nonzero, order, f_statistic)

        inverse_values = safe_reciprocal(jnp.where(is_nonzero, components.singular_values, 0))
        slopes = jnp.where(kept, projection * inverse_values, 0)
        solution = _Solution(
            coef=matvec(V, slopes),
            covariance_factors=CovarianceFactors(V, V, jnp.ones(()), kept * inverse_values**2),
            rss=orthogonal_rss + sum_axis0(jnp.where(kept, 0, squares)),
            kept=kept,
            singular_values=components.singular_values,
            f_statistic=f_statistic,
        )
        return solution, order

    def _attach_tangents(
        self,
        problem: Problem,
        perturbed: PerturbedComponents,
        scatter_perturbation: Array,
        primal: _Solution,
        order: _EliminationOrder,
    ) -> _Solution:
        """Return `primal` with tangents.

        `scatter_perturbation (m, m, batch)` must be expressed in the basis from `_make_basis`.
        """
        components, S = perturbed.components, perturbed.scatter
        is_nonzero, kept, p = components.is_nonzero, primal.kept, len(primal.kept)
        full_slopes = _compute_full_slopes(components)
        null_projection = jnp.where(is_nonzero, 0, components.projections[:, 0])
        # Products of the components with the residuals of the full model.
        cross = components.singular_values * null_projection + scatter_perturbation[:p, p]

        # Solving for a correction to the primal slopes avoids cancellation in a near-perfect fit.
        Q = perturbed.compute_rotation(kept)
        primal_slopes = jnp.where(kept, full_slopes, 0)
        inverse = invert_form_block(rotate_form(S, Q), kept)
        right_side = matvec(S, full_slopes - matvec(Q, primal_slopes)) + cross
        slopes = matvec(Q, primal_slopes + matvec(inverse, matvec(transpose(Q), right_side)))
        omitted = full_slopes - slopes
        rss = primal.rss + make_perturbation(
            scatter_perturbation[p, p] + sum_axis0(omitted * (matvec(S, omitted) + 2 * cross))
        )
        V = matmul(components.vectors, Q)

        # The singular values and F statistics need every component decoupled from the others.
        full_rotation = perturbed.compute_rotation()
        squares, metric = perturbed.compute_diagonals(full_rotation)
        products = matvec(transpose(full_rotation), matvec(S, full_slopes) + cross)
        explained = products**2 * safe_reciprocal(jnp.where(is_nonzero, squares, 0))
        full_rss = make_perturbation(rss - sum_axis0(jnp.where(kept, 0, explained)))
        full_rss += problem.factor[p, p] ** 2 + sum_axis0(null_projection**2)
        singular_values = safe_sqrt(jnp.where(is_nonzero, squares / metric, 0))
        return _Solution(
            coef=primal.coef + make_perturbation(matvec(components.vectors, slopes)),
            covariance_factors=CovarianceFactors(multiply_form(V, inverse), V, jnp.ones(())),
            rss=rss,
            kept=kept,
            singular_values=components.singular_values + make_perturbation(singular_values),
            f_statistic=self._compute_f_statistic(problem, is_nonzero, order, explained, full_rss),
        )

    def _build_fit(
        self,
        problem: Problem,
        input_status: Array,
        value_scale: Array,
        solution: _Solution,
        differentiable: bool,
    ) -> Fit:
        """Convert `solution` to a `Fit`. `value_scale (batch,)` multiplies the singular values."""
        fit = build_least_squares_fit(
            self.model,
            problem,
            solution.coef[:, None],
            solution.covariance_factors._replace(outputs=solution.rss[None, None]),
            sum_axis0(solution.kept.astype(problem.max_rank.dtype)),
            input_status,
            differentiable,
        )
        is_invalid = is_invalid_input(fit.status)
        return dataclasses.replace(
            fit,
            kept=solution.kept & ~is_invalid,
            singular_values=jnp.where(is_invalid, jnp.nan, solution.singular_values * value_scale),
            f_statistic=jnp.where(is_invalid, jnp.nan, solution.f_statistic),
        )

    def prepare_design(self, design: Problem, config: KernelConfig) -> Components:
        """Return the components of a `design` that many channels share."""
        p = self.model.regressor_count
        return find_components(design, p, self.scale, config, complete=False)

    def solve_channels(
        self, prepared: Components, problem: Problem, input_status: Array, rss: Array
    ) -> Fit:
        """Fit the channels in `problem`, given the `components` of their shared design.

        `rss (batch,)` is the sum of squares of the part of y that is orthogonal to the design.
        """
        components = prepared
        projection = matvec(components.projections, problem.factor[:-1, -1])
        solution, _ = self._solve_primal(problem, components, projection, rss)
        return self._build_fit(
            problem, input_status, components.value_scale, solution, differentiable=False
        )

    def find_solution(
        self, config: KernelConfig, summary: Summary, parameters: Parameters, differentiable: bool
    ) -> _Selection:
        p = self.model.regressor_count
        problem = make_normalized_problem(summary, self.model.fit_intercept)
        components = find_components(problem, p, self.scale, config, complete=differentiable)
        projection, rss = components.projections[:, 0], problem.factor[p, p] ** 2
        return components, *self._solve_primal(problem, components, projection, rss)

    def get_basis(self, summary: Summary, solution: _Selection) -> tuple[Array, Array]:
        return compute_column_scales(summary), _make_basis(solution[0])

    def build_result(
        self,
        summary: Summary,
        parameters: Parameters,
        solution: _Selection,
        perturbation: Perturbation | None = None,
    ) -> Fit:
        p, (components, regression, order) = self.model.regressor_count, solution
        problem = make_normalized_problem(summary, self.model.fit_intercept, perturbation)
        if perturbation is not None:
            scatter = perturbation.scatter
            perturbed = PerturbedComponents.from_perturbation(
                components, scatter[:p, :p], perturbation.squares[:p], self.scale
            )
            regression = self._attach_tangents(problem, perturbed, scatter, regression, order)
        input_status, differentiable = get_input_status(summary, 1), perturbation is not None
        return self._build_fit(
            problem, input_status, components.value_scale, regression, differentiable
        )


def _compute_full_slopes(components: Components) -> Array:
    """Return the slopes `(p, batch)` of y on all nonzero components, and 0 for the null ones."""
    singular_values = jnp.where(components.is_nonzero, components.singular_values, 0)
    return components.projections[:, 0] * safe_reciprocal(singular_values)


def _make_basis(components: Components) -> Array:
    """Return the basis `(m, m, batch)` of the components and the residual of the full model."""
    coef = matvec(components.vectors, _compute_full_slopes(components))
    x_rows = lax.concatenate([components.vectors, -coef[:, None]], 1)
    return lax.concatenate([x_rows, make_identity(len(coef) + 1, coef)[-1:]], 0)
