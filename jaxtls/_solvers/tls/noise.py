"""The noise covariance of the scaled columns, from any form of the `noise` argument."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import (
    all_axis0,
    dot_rows,
    get_diagonal,
    get_epsilon,
    make_identity,
    max_axis0,
    safe_reciprocal,
    safe_sqrt,
    scale_rows,
    sum_axis0,
    transpose,
)
from jaxtls._linalg.ldl import factor_ldl
from jaxtls._solvers.problem import Problem, get_rank_tolerance


class Noise(NamedTuple):
    """A noise covariance, normalized so that its largest variance is about 1."""

    covariance: Array  # (m, m, batch), or its diagonal (m, batch)
    std_scale: Array  # (batch,) converts a multiplier of this noise's std to one of the caller's

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return the leading `(k, k)` block of the covariance times `vectors (k, j, batch)`."""
        k = len(vectors)
        if self.covariance.ndim == 2:
            return scale_rows(self.covariance[:k], vectors)
        return matmul(self.covariance[:k, :k], vectors)

    def compute_trace(self, left: Array, right: Array) -> Array:
        """Return the trace `(batch,)` of `multiply_vectors(left) @ right'`."""
        if self.covariance.ndim == 2:
            return sum_axis0(self.covariance[: len(left)] * dot_rows(left, right))
        return sum_axis0(dot_rows(self.multiply_vectors(left), right))

    def compute_factor(self) -> tuple[Array, Array]:
        """Return `L (m, m, batch)` such that `L'L` is the covariance, and its rank `(batch,)`."""
        covariance = self.covariance
        if covariance.ndim == 2:
            L = make_identity(len(covariance), covariance) * safe_sqrt(covariance)[None]
            return L, sum_axis0((covariance > 0).astype(jnp.int32))
        std = safe_sqrt(get_diagonal(covariance))
        correlation = covariance * safe_reciprocal(std[:, None] * std[None])
        eigenvalues, eigenvectors = jax.vmap(jnp.linalg.eigh, -1, -1)(correlation)
        is_nonzero = eigenvalues > get_rank_tolerance(covariance) * eigenvalues[-1]
        L = safe_sqrt(eigenvalues * is_nonzero)[:, None] * transpose(eigenvectors) * std[None]
        return L, sum_axis0(is_nonzero.astype(jnp.int32))


def _is_covariance(matrix: Array) -> Array:
    """Return whether `matrix (m, m, batch)` is symmetric positive semidefinite, within rounding."""
    m = len(matrix)
    tolerance = max(32 * m * get_epsilon(matrix), 1e-6)
    std = jnp.sqrt(get_diagonal(matrix))
    std_products = std[:, None] * std[None]
    is_valid_entry = (jnp.abs(matrix) <= (1 + tolerance) * std_products) & jnp.isfinite(matrix)
    is_valid_entry &= jnp.abs(matrix - transpose(matrix)) <= tolerance * std_products
    correlation = matrix * safe_reciprocal(std_products) + tolerance * make_identity(m, matrix)
    pivots = factor_ldl(correlation, jnp.zeros_like(std))[1]
    return all_axis0(all_axis0(is_valid_entry) & (pivots > 0))


class NoiseSpec(NamedTuple):
    """The caller's `noise` argument, replaced by equal noise in the fits where it is invalid."""

    std: Array | None  # (m, batch), or None to standardize
    covariance: Array | None  # (m, m, batch), or None if the noise is uncorrelated
    is_valid: Array  # (batch,)

    @classmethod
    def from_parameters(
        cls, parameters: Mapping[str, Array], standardize: bool, like: Array
    ) -> NoiseSpec:
        """Validate the noise in `parameters`. It defaults to ones shaped as `like (m, batch)`."""
        if "noise_covariance" in parameters:
            covariance = parameters["noise_covariance"]
            is_valid = _is_covariance(lax.stop_gradient(covariance))
            covariance = jnp.where(is_valid, covariance, make_identity(len(covariance), covariance))
            std = safe_sqrt(get_diagonal(covariance))
            return cls(std, (covariance + transpose(covariance)) / 2, is_valid)
        std = parameters["noise_std"][0] if "noise_std" in parameters else jnp.ones_like(like)
        is_valid = all_axis0(jnp.isfinite(std) & (std >= 0))
        return cls(None if standardize else jnp.where(is_valid, std, 1), None, is_valid)

    def compute_column_scales(self, column_sizes: Array) -> Array:
        """Return `column_sizes (m, batch)`, with a scale from the noise for constant columns."""
        if self.std is None:
            return jnp.where(column_sizes > 0, column_sizes, 1)
        std = lax.stop_gradient(self.std)
        max_ratio = max_axis0(std * safe_reciprocal(column_sizes))
        scale_from_noise = jnp.where(std > 0, std / jnp.where(max_ratio > 0, max_ratio, 1), 1)
        return jnp.where(column_sizes > 0, column_sizes, scale_from_noise)

    def make_scaled_noise(self, problem: Problem) -> Noise:
        """Return the normalized noise covariance of the scaled columns of `problem`."""
        if self.std is None:
            dof = problem.total_dof.astype(problem.squares.dtype)
            m = len(problem.squares)
            return Noise(problem.squares / m, safe_sqrt(dof / m))
        scaled_std = self.std / problem.scale
        normalization = safe_reciprocal(max_axis0(lax.stop_gradient(scaled_std)))
        if self.covariance is None:
            return Noise((scaled_std * normalization) ** 2, normalization)
        inverse_scale = normalization / problem.scale
        return Noise(self.covariance * inverse_scale[:, None] * inverse_scale[None], normalization)
