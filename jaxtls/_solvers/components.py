"""Principal components of the leading columns of a problem, and their derivatives."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._linalg.batched import (
    compute_reciprocal,
    get_diagonal,
    make_vector_indices,
    max_axis0,
    safe_sqrt,
    transpose_matmul,
)
from jaxtls._linalg.eigenbasis import compute_decoupling_rotation, perturb_form, rotate_form
from jaxtls._linalg.svd import compute_svd
from jaxtls._solvers.problem import Problem, get_rank_tolerance


class Components(NamedTuple):
    """The SVD of `k` columns, each divided by its `column_scale`, in descending order."""

    column_scale: Array  # (k, batch)
    singular_values: Array  # (k, batch)
    vectors: Array  # (k, k, batch) right singular vectors, with rows divided by `column_scale`
    projections: Array  # (k, j, batch) U' times the remaining columns of the factor
    is_nonzero: Array  # (k, batch) the singular value exceeds the rank tolerance
    value_scale: Array  # (batch,) converts `singular_values` to the caller's units


def find_components(
    problem: Problem, k: int, normalize: bool, config: KernelConfig, complete: bool
) -> Components:
    """Return the components of the first `k` columns of `problem`, which has no tangents.

    If `normalize`, scale the columns to unit norm first. Unless `complete`, the vector of a
    vanishing singular value may be zero.
    """
    is_varying = problem.squares[:k] > 0
    if normalize:
        value_scale = jnp.ones_like(problem.weight)
        column_scale = safe_sqrt(problem.squares[:k])
    else:
        value_scale = max_axis0(jnp.where(is_varying, problem.scale[:k], 0))
        column_scale = value_scale / problem.scale[:k]
    column_scale = jnp.where(is_varying, column_scale, 1)
    inverse_scale = compute_reciprocal(column_scale)
    R = problem.factor
    rows = jnp.concatenate([R[:k, :k] * inverse_scale[None], R[:k, k:]], axis=1)
    singular_values, vectors, projections = compute_svd(rows, config, complete)
    is_nonzero = singular_values > get_rank_tolerance(R) * singular_values[:1]
    is_nonzero &= make_vector_indices(k) < problem.max_rank
    # Rounding error must not give a constant column a loading on a nonzero component.
    vectors = jnp.where(
        is_varying[:, None] | ~is_nonzero[None], vectors * inverse_scale[:, None], 0
    )
    return Components(column_scale, singular_values, vectors, projections, is_nonzero, value_scale)


class PerturbedComponents(NamedTuple):
    """The pencil `(scatter, metric)` in the basis of the components, with tangents."""

    components: Components
    scatter: Array  # (k, k, batch)
    metric: Array  # (k, k, batch) the diagonal matrix of squared column scales, in that basis

    @classmethod
    def from_perturbation(
        cls, components: Components, scatter: Array, squares: Array, normalize: bool
    ) -> PerturbedComponents:
        """Attach two perturbations to `components`.

        `scatter (k, k, batch)` perturbs the scatter in the basis of the components, and
        `squares (k, batch)` each column's sum of squares, which matters only if `normalize`.
        """
        singular_values, V = components.singular_values, components.vectors
        metric = transpose_matmul(V, V * squares[:, None]) if normalize else jnp.zeros_like(scatter)
        return cls(
            components,
            perturb_form(singular_values**2, scatter),
            perturb_form(jnp.ones_like(singular_values), metric),
        )

    def compute_rotation(self, groups: Array | None = None) -> Array:
        """Return the identity, with the tangents that keep `groups (k, batch)` decoupled.

        By default each component is its own group. Tied components do not rotate into each other.
        """
        values, is_nonzero = self.components.singular_values, self.components.is_nonzero
        tolerance = get_rank_tolerance(values) * values[0]
        is_decoupled = jnp.abs(values[:, None] - values[None]) > tolerance
        is_decoupled &= is_nonzero[:, None] | is_nonzero[None]
        if groups is not None:
            is_decoupled &= groups[:, None] != groups[None]
        return compute_decoupling_rotation(
            values**2, jnp.ones_like(values), self.scatter, self.metric, is_decoupled
        )

    def compute_diagonals(self, rotation: Array) -> tuple[Array, Array]:
        """Return the diagonals `(k, batch)` of `scatter` and `metric` after `rotation`.

        Their ratios are the squared singular values.
        """
        return (
            get_diagonal(rotate_form(self.scatter, rotation)),
            get_diagonal(rotate_form(self.metric, rotation)),
        )
