"""Total least squares at any rank: the minimum-norm solution in a noise subspace."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import dot_rows, make_vector_indices, matmul_transpose, transpose_matmul
from jaxtls._linalg.eigenbasis import (
    compute_decoupling_rotation,
    compute_product_trace,
    invert_form_block,
    multiply_form,
    perturb_form,
    rotate_form,
)
from jaxtls._linalg.ldl import invert_symmetric
from jaxtls._solvers.inference.classical import CovarianceFactors
from jaxtls._solvers.tls.noise import Noise
from jaxtls._solvers.tls.truncation import SubspaceSplit


class TLSSolution(NamedTuple):
    """A total least squares solution. `covariance_factors` assume a noise variance of 1."""

    coef: Array  # (p, d, batch)
    covariance_factors: tuple[CovarianceFactors, ...]
    mean_eigenvalue: Array  # (batch,) the mean eigenvalue in the noise subspace
    residual_squares: Array  # (d, batch)
    rank: Array  # (batch,)
    is_generic: Array  # (batch,)
    has_solution: Array  # (batch,)
    # Returns the `(p, m, batch)` map from a row to its weight in the error of `coef` at full rank.
    compute_influence: Callable[[], Array]


def solve_in_subspace(
    p: int, split: SubspaceSplit, noise: Noise, scatter_perturbation: Array | None
) -> TLSSolution:
    """Return the minimum-norm solution for `p` regressors in the noise subspace of `split`.

    `scatter_perturbation (m, m, batch)` carries the scatter's tangents, if any, in the basis
    `V = split.vectors`.
    """
    # A = V'SV and B = V'ΣV. They are stored as diagonals unless they have tangents.
    V, A, B, noise_dimension, is_generic, has_solution = split
    m = len(A)
    is_noise = make_vector_indices(m) < noise_dimension
    if scatter_perturbation is not None:
        perturbed_A = perturb_form(A, scatter_perturbation)
        perturbed_B = perturb_form(B, transpose_matmul(V, noise.multiply_vectors(V)))
        is_cross_block = is_noise[:, None] != is_noise[None]
        rotation = compute_decoupling_rotation(A, B, perturbed_A, perturbed_B, is_cross_block)
        V = matmul(V, rotation)
        A = rotate_form(perturbed_A, rotation)
        B = rotate_form(perturbed_B, rotation)

    noise_inverse = invert_form_block(B, is_noise)
    eigenvalue = compute_product_trace(noise_inverse, A) / noise_dimension.astype(A.dtype)
    resolvent = invert_form_block(A - eigenvalue * B, ~is_noise)

    def multiply_signal_covariance(rows: Array) -> Array:
        """Return `rows @ resolvent @ A @ resolvent`."""
        return multiply_form(multiply_form(multiply_form(rows, resolvent), A), resolvent)

    V_x, V_y = V[:p], V[p:]
    weighted_V_y = multiply_form(V_y, noise_inverse)
    omega = invert_symmetric(matmul_transpose(weighted_V_y, V_y))
    normals = matmul(omega, weighted_V_y)
    coef = jnp.where(noise_dimension < m, -matmul_transpose(V_x, normals), 0)

    # The rows of [I coef] span the plane. Express them in the basis V.
    in_plane = V_x + matmul(coef, V_y)
    omega_V_y = matmul(omega, V_y)
    covariance_factors = (
        CovarianceFactors(multiply_signal_covariance(in_plane), in_plane, omega),
        CovarianceFactors(
            multiply_form(in_plane, noise_inverse),
            in_plane,
            matmul_transpose(multiply_signal_covariance(omega_V_y), omega_V_y),
        ),
    )
    return TLSSolution(
        coef=coef,
        covariance_factors=covariance_factors,
        mean_eigenvalue=eigenvalue,
        residual_squares=dot_rows(multiply_form(normals, A), normals),
        rank=m - noise_dimension,
        is_generic=is_generic,
        has_solution=has_solution,
        compute_influence=lambda: matmul_transpose(multiply_form(in_plane, resolvent), V),
    )
