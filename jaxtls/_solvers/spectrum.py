"""The singular values and right singular vectors of a summary."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import make_identity, max_axis0, safe_reciprocal, safe_sqrt, sum_axis0
from jaxtls._linalg.implicit import make_perturbation
from jaxtls._results.spectrum import Spectrum
from jaxtls._solvers.base import DirectSolver
from jaxtls._solvers.components import Components, PerturbedComponents, find_components
from jaxtls._solvers.problem import compute_column_scales, make_normalized_problem
from jaxtls._solvers.status import get_input_status, is_invalid_input
from jaxtls._statistics.summary import Parameters, Perturbation, Summary


def _compute_signs(vectors: Array) -> Array:
    """Return the signs `(k, batch)` that make each vector's largest-magnitude entry positive."""
    return jnp.where(max_axis0(vectors) * 1.001 >= max_axis0(-vectors), 1, -1).astype(vectors.dtype)


@dataclass(frozen=True)
class SingularValues(DirectSolver):
    """The SVD of the first `model.regressor_count` columns, scaled to unit norm if `scale`."""

    scale: bool

    def find_solution(
        self, config: KernelConfig, summary: Summary, parameters: Parameters, differentiable: bool
    ) -> Components:
        problem = make_normalized_problem(summary, self.model.fit_intercept)
        return find_components(
            problem, self.model.regressor_count, self.scale, config, complete=True
        )

    def get_basis(self, summary: Summary, solution: Components) -> tuple[Array, Array]:
        k, scale = self.model.regressor_count, compute_column_scales(summary)
        return scale, make_identity(len(scale), scale).at[:k, :k].set(solution.vectors)

    def build_result(
        self,
        summary: Summary,
        parameters: Parameters,
        solution: Components,
        perturbation: Perturbation | None = None,
    ) -> Spectrum:
        k, components = self.model.regressor_count, solution
        problem = make_normalized_problem(summary, self.model.fit_intercept, perturbation)
        values, is_nonzero = components.singular_values, components.is_nonzero
        vectors = components.vectors * components.column_scale[:, None]
        signs = _compute_signs(vectors)
        if perturbation is not None:
            perturbed = PerturbedComponents.from_perturbation(
                components, perturbation.scatter[:k, :k], perturbation.squares[:k], self.scale
            )
            rotation = perturbed.compute_rotation()
            squares, metric = perturbed.compute_diagonals(rotation)
            values += make_perturbation(safe_sqrt(jnp.where(is_nonzero, squares / metric, 0)))
            vectors = matmul(vectors, rotation) / jnp.sqrt(metric)[None]
            if self.scale:
                relative_squares = 1 + perturbation.squares[:k] / components.column_scale**2
                vectors *= jnp.sqrt(relative_squares)[:, None]

        status = get_input_status(summary, 1)
        is_valid, is_full_rank = ~is_invalid_input(status), is_nonzero[-1]
        condition = values[0] * safe_reciprocal(jnp.where(is_full_rank, values[-1], 0))
        return Spectrum(
            singular_values=jnp.where(is_valid, values * components.value_scale, jnp.nan),
            vectors=jnp.where(is_valid, vectors * signs[None], jnp.nan),
            condition=jnp.where(is_valid, jnp.where(is_full_rank, condition, jnp.inf), jnp.nan),
            rank=sum_axis0((is_nonzero & is_valid).astype(np.int32)),
            count=problem.effective_count,
            status=status,
        )
