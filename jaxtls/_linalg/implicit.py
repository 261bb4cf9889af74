"""Implicit differentiation of results that were computed without derivatives.

Factorizations and iterative searches run on primal values. Derivatives of every order then come
from the equation that the result satisfies, so they do not depend on the algorithm.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._backend.loops import iterate_while
from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import get_epsilon, make_identity, make_matrix_indices, transpose_matmul

_ArrayFunction = Callable[[Array], Array]


@jax.custom_jvp
def make_perturbation(value: Array) -> Array:
    """Return zeros that have the derivatives of `value`. XLA never computes `value` itself."""
    # Under `vmap`, constant zeros would lack the mapped axis that their tangents have.
    return lax.select(jnp.zeros_like(value, bool), value, jnp.zeros_like(value))


make_perturbation.defjvp(lambda primals, tangents: (make_perturbation(*primals), tangents[0]))


def _solve_iteratively(jacobian: _ArrayFunction, rhs: Array) -> Array:
    """Solve `jacobian(x) = rhs` by Richardson iteration, given `norm(jacobian - I) <= 1/2`."""

    def compute_max_norm(a: Array) -> Array:
        return jnp.abs(a).max(axis=(0, 1))

    def refine_solution(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        correction = rhs - jacobian(state[0])
        return state[0] + correction, correction

    tolerance = 4 * get_epsilon(rhs) * compute_max_norm(rhs)
    return iterate_while(
        lambda state: compute_max_norm(state[1]) > tolerance, refine_solution, (rhs, rhs), limit=56
    )[0]


def attach_root_tangents(
    residual: _ArrayFunction, root: Array, *, has_identity_jacobian: bool = True
) -> Array:
    """Return `root`, a known root of `residual`, with the derivatives that keep it a root.

    The Jacobian of `residual` at `root` must be the identity or, if `has_identity_jacobian` is
    false, within 1/2 of it in norm. Under `vmap`, `root` must be mapped if `residual` is.
    """
    solve = (lambda _, rhs: rhs) if has_identity_jacobian else _solve_iteratively

    def solve_tangents(jacobian: _ArrayFunction, rhs: Array) -> Array:
        return lax.custom_linear_solve(jacobian, rhs, solve, transpose_solve=solve)

    return lax.custom_root(residual, root, lambda _, root: root, solve_tangents)


def make_whitening_correction(perturbation: Array) -> Array:
    """Return the upper triangular `K` that satisfies `K' (I + perturbation) K = I`.

    The value of `perturbation (m, m, batch)` must be zero.
    """
    row_indices, column_indices = make_matrix_indices(len(perturbation))
    identity = make_identity(len(perturbation), perturbation)

    def compute_residual(K: Array) -> Array:
        deviation = transpose_matmul(K, materialize(K + matmul(perturbation, K))) - identity
        return jnp.where(
            row_indices > column_indices,
            K,
            jnp.where(row_indices == column_indices, deviation / 2, deviation),
        )

    return attach_root_tangents(compute_residual, identity + make_perturbation(perturbation))
