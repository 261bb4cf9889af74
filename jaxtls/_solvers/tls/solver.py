"""The solvers for total least squares at full rank and at a truncated rank."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import iterate_active_set, make_output_zeros, unify_varying_axes
from jaxtls._backend.matmul import matmul
from jaxtls._core.status import Status
from jaxtls._linalg.batched import (
    get_diagonal,
    make_identity,
    matmul_transpose,
)
from jaxtls._linalg.eigenbasis import rotate_form
from jaxtls._linalg.ldl import invert_symmetric
from jaxtls._solvers.base import CertifiedSolver, DirectSolver, Finish, Model
from jaxtls._solvers.inference.classical import CovarianceFactors
from jaxtls._solvers.problem import (
    Regression,
    solve_regression,
)
from jaxtls._solvers.tls.base import Setup, TLSSolver
from jaxtls._solvers.tls.newton import (
    NewtonState,
    Plane,
    attach_plane_tangents,
    make_pencil,
    take_newton_step,
)
from jaxtls._solvers.tls.subspace import TLSSolution, solve_in_subspace
from jaxtls._solvers.tls.truncation import SubspaceSplit, Truncation, split_subspaces
from jaxtls._statistics.summary import Parameters, Perturbation, Summary

# The fast path's limit on steps of a whole tile. Fits that need more are left to the fallback.
_MAX_FAST_PATH_STEPS = 3


def _build_generic_solution(regression: Regression, plane: Plane, resolvent: Array) -> TLSSolution:
    """Return the full-rank solution for a `plane` from Newton's method.

    Its covariance is `H⁻¹ Ŝ H⁻¹`, where `H⁻¹` is `resolvent` and `Ŝ` is the scatter of the fitted
    regressors.
    """
    W, G = regression.whitener, plane.coupling
    right = matmul(W, resolvent)
    noise_weights = matmul(plane.rayleigh_quotient, invert_symmetric(plane.omega))
    left = right - matmul_transpose(matmul(matmul(right, G), noise_weights), G)
    coef = regression.coef + matmul(W, plane.delta)

    def compute_influence() -> Array:
        residual_term = matmul(matmul(right, G), invert_symmetric(plane.omega))
        x_columns = matmul_transpose(right, W) + matmul_transpose(residual_term, coef)
        return jnp.concatenate([x_columns, -residual_term], axis=1)

    eigenvalue = plane.mean_eigenvalue
    return TLSSolution(
        coef=coef,
        covariance_factors=(CovarianceFactors(left, right, plane.omega),),
        mean_eigenvalue=eigenvalue,
        residual_squares=get_diagonal(plane.scatter),
        rank=jnp.full_like(eigenvalue, len(right), jnp.int32),
        is_generic=jnp.ones_like(eigenvalue, bool),
        has_solution=jnp.ones_like(eigenvalue, bool),
        compute_influence=compute_influence,
    )


class _NewtonSolution(NamedTuple):
    """The result of Newton's method."""

    scale: Array  # (m, batch)
    regression: Regression
    plane: Plane
    resolvent: Array  # (p, p, batch)
    certified: Array  # (batch,)

    def mask_uncertified(self) -> _NewtonSolution:
        """Zero the uncertified fits, and the fields that `attach_plane_tangents` recomputes."""
        plane = jax.tree.map(jnp.zeros_like, self.plane)
        return self._replace(
            regression=self.regression.mask(self.certified),
            plane=plane._replace(delta=jnp.where(self.certified, self.plane.delta, 0)),
            resolvent=jnp.where(self.certified, self.resolvent, 0),
        )


type _Carry = tuple[tuple[Any, Array], NewtonState]


@dataclass(frozen=True)
class TotalLeastSquares(TLSSolver, CertifiedSolver):
    """Solves by Newton's method, with a generalized SVD as the fallback for uncertified fits."""

    def run_fast_method(
        self,
        config: KernelConfig,
        summary: Summary,
        parameters: Parameters,
        finish: Finish,
        is_fast_path: bool,
    ) -> tuple[Any, Array]:
        p, m, tile_size = self.model.regressor_count, *summary.mean.shape

        def take_steps(
            summary: Summary, parameters: Parameters, state: NewtonState | None = None
        ) -> _Carry:
            setup = self.make_setup(summary, parameters)
            regression, is_full_rank = solve_regression(setup.problem, p)
            pencil, is_valid = make_pencil(regression, setup.noise), setup.input_status == Status.OK
            for _ in range(config.fixed_step_count or 1):
                plane, resolvent, state = take_newton_step(
                    pencil, state, is_valid & is_full_rank, config.fixed_point_ratio
                )
            assert state is not None
            scale, certified = setup.problem.scale, state.certified
            solution = _NewtonSolution(scale, regression, plane, resolvent, certified)
            return (finish(summary, parameters, solution), is_valid & ~certified), state

        operands = summary, parameters
        if config.fixed_step_count:
            run = config.compile_dense(
                lambda summary, parameters: take_steps(summary, parameters)[0], m
            )
            return run(*operands)

        compiled_step = config.compile_dense(take_steps, m)
        state = NewtonState.make_initial(p, m - p, summary.weight)
        carry = make_output_zeros(compiled_step, *operands, state)[0], state
        # On very noisy data most fits take 2 or 3 steps, and a few take 20.
        group_size = config.get_newton_active_set_size(tile_size)

        def update_carry(carry: _Carry, *operands: Any) -> _Carry:
            return compiled_step(*operands, carry[1])

        def needs_tile_step(carry: _Carry) -> Array:
            _, state = carry
            if group_size and is_fast_path:
                return (state.pending & (state.step_count < _MAX_FAST_PATH_STEPS)).any()
            return state.pending.sum() > 2 * group_size

        carry = lax.while_loop(
            needs_tile_step,
            lambda carry: unify_varying_axes((update_carry(carry, *operands), operands))[0],
            unify_varying_axes((carry, operands))[0],
        )
        if group_size and not is_fast_path:
            carry = iterate_active_set(
                lambda carry: carry[1].pending, update_carry, carry, group_size, fixed=operands
            )
        return carry[0]

    def get_basis(self, summary: Summary, solution: _NewtonSolution) -> tuple[Array, Array]:
        return solution.scale, solution.regression.make_basis(solution.certified)

    def build_result(
        self,
        summary: Summary,
        parameters: Parameters,
        solution: _NewtonSolution,
        perturbation: Perturbation | None = None,
    ) -> Any:
        scale, regression, plane, resolvent, certified = solution
        setup = self.make_setup(summary, parameters, perturbation)
        if perturbation is not None:
            regression = regression.attach_tangents(perturbation)
            pencil = make_pencil(regression, setup.noise)
            # The identity keeps Ω invertible in the uncertified fits.
            identity = make_identity(len(pencil.noise_yy), scale)
            pencil = pencil._replace(noise_yy=jnp.where(certified, pencil.noise_yy, identity))
            plane, resolvent = attach_plane_tangents(pencil, plane.delta, resolvent)
        generic_solution = _build_generic_solution(regression, plane, resolvent)
        return self.build_fit(setup, generic_solution, perturbation is not None)

    def solve_fallback(
        self,
        config: KernelConfig,
        summary: Summary,
        parameters: Parameters,
        perturbation: Perturbation | None,
    ) -> Any:
        model, p = self.model, self.model.regressor_count
        setup = self.make_setup(summary, parameters, perturbation)
        problem, noise, _ = lax.stop_gradient(setup)
        full_rank = Truncation(p // model.component_count)
        split = split_subspaces(full_rank, model, problem, noise, config, is_fallback=True)
        scatter_perturbation = perturbation and rotate_form(perturbation.scatter, split.vectors)
        solution = solve_in_subspace(p, split, setup.noise, scatter_perturbation)
        return self.build_fit(setup, solution, perturbation is not None)


@dataclass(frozen=True)
class TruncatedTotalLeastSquares(TLSSolver, DirectSolver):
    """Solves by a generalized SVD, at the rank that `truncation` specifies or selects."""

    truncation: Truncation

    has_full_rank = False

    def find_solution(
        self, config: KernelConfig, summary: Summary, parameters: Parameters, differentiable: bool
    ) -> tuple[Setup, SubspaceSplit]:
        setup = self.make_setup(summary, parameters)
        return setup, split_subspaces(
            self.truncation, self.model, setup.problem, setup.noise, config
        )

    def get_basis(
        self, summary: Summary, solution: tuple[Setup, SubspaceSplit]
    ) -> tuple[Array, Array]:
        setup, split = solution
        return setup.problem.scale, split.vectors

    def build_result(
        self,
        summary: Summary,
        parameters: Parameters,
        solution: tuple[Setup, SubspaceSplit],
        perturbation: Perturbation | None = None,
    ) -> Any:
        setup, split = solution
        if perturbation is not None:
            setup = self.make_setup(summary, parameters, perturbation)
        subspace_solution = solve_in_subspace(
            self.model.regressor_count, split, setup.noise, perturbation and perturbation.scatter
        )
        return self.build_fit(setup, subspace_solution, perturbation is not None)


def make_tls_solver(model: Model, truncation: Truncation | None, **options: Any) -> TLSSolver:
    """Return the solver for `truncation`, or for full rank if None. `options` are its fields."""
    if truncation is None:
        return TotalLeastSquares(model, **options)
    return TruncatedTotalLeastSquares(model, truncation, **options)
