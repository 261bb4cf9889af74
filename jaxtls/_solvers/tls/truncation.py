"""The basis and the dimension of the noise subspace of total least squares.

The vectors `v` diagonalize the scatter and the noise covariance together: `v'Sv = a` and
`v'Σv = b`. Those with the smallest eigenvalues `a / b` span the noise subspace. Its dimension
starts at the value that the caller or a sphericity test selects, and grows until the subspace
contains exactly one minimum-norm solution (Van Huffel and Vandewalle's treatment of nongeneric
problems).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import iterate
from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import (
    compute_ranks,
    dot_rows,
    get_epsilon,
    index_axis,
    make_identity,
    make_vector_indices,
    matmul_transpose,
    max_axis0,
    safe_reciprocal,
    safe_sqrt,
    sum_axis0,
    transpose,
)
from jaxtls._linalg.ldl import invert_symmetric
from jaxtls._linalg.svd import compute_generalized_svd
from jaxtls._solvers.base import Model
from jaxtls._solvers.problem import Problem, get_rank_tolerance
from jaxtls._solvers.tls.noise import Noise

# A rank is unstable if the predicted relative error of its plane exceeds this value.
_MAX_STABLE_ERROR = 0.5


@dataclass(frozen=True)
class Truncation:
    """The signal's `rank`, or the significance level `alpha` of the test that selects it."""

    rank: int | None
    alpha: float | None = None
    noise_tolerance: float = 0.0  # the relative uncertainty of the noise std


class SubspaceSplit(NamedTuple):
    """The generalized eigenvectors, in order of ascending eigenvalue `a / b`.

    Where `has_solution` is false, the first four fields hold finite placeholders.
    """

    vectors: Array  # (m, m, batch) one vector in each column
    a: Array  # (m, batch) v'Sv
    b: Array  # (m, batch) v'Σv
    noise_dimension: Array  # (batch,)
    is_generic: Array  # (batch,) the initial dimension had exactly one solution
    has_solution: Array  # (batch,)


def _compute_squared_column_norms(matrix: Array) -> Array:
    """Return the squared norms `(k, batch)` of the columns of `matrix (j, k, batch)`."""
    return dot_rows(transpose(matrix), transpose(matrix))


def _compute_clamped_eigenvalues(problem: Problem, vectors: Array, a: Array, b: Array) -> Array:
    """Return `a / b`, with one common floor for all values that are within rounding error."""
    offset_error = get_epsilon(a) * safe_sqrt(problem.weight) * jnp.abs(problem.mean)
    column_error = get_rank_tolerance(vectors) + offset_error
    a_error = _compute_squared_column_norms(vectors * column_error[:, None])
    return jnp.maximum(a / b, max_axis0(jnp.where(a <= a_error, a_error / b, 0)))


def _find_spherical_dimension(
    alpha: float, component_count: int, problem: Problem, eigenvalues: Array, noise_rank: Array
) -> Array:
    """Return the largest number of leading `eigenvalues` that pass Bartlett's test of equality.

    With fewer rows than columns, some eigenvalues are zero for any noise, and rows and columns
    swap roles in the test. Complex data has each eigenvalue twice, and its own test statistic.
    """
    m = len(eigenvalues)
    dimensions = make_vector_indices(m) + 1
    zero_count = jnp.clip(m - problem.max_rank, 0, m - 1)
    tested_count = jnp.maximum(dimensions - zero_count, 1)
    q = tested_count.astype(eigenvalues.dtype)
    # Differences from the smallest tested eigenvalue stay accurate at any row count.
    smallest = sum_axis0(jnp.where(dimensions == zero_count + 1, eigenvalues, 0))
    excess = jnp.where(dimensions > zero_count + 1, (eigenvalues - smallest) / smallest, 0)
    # This is q log(arithmetic mean / geometric mean) of the tested eigenvalues.
    log_mean_ratio = q * jnp.log1p(jnp.cumsum(excess, 0) / q) - jnp.cumsum(jnp.log1p(excess), 0)
    sample_count = jnp.where(zero_count > 0, m, problem.total_dof).astype(q.dtype)
    k = np.arange(1, m + 1)
    if component_count == 1:
        correction = (2 * q * q + q + 2) / (6 * q)
        dof = (k + 2) * (k - 1) // 2
    else:
        correction = (q * q + 2) / (3 * q)
        dof = k * k // 4 - 1
    statistic = (sample_count - (m - dimensions) - correction) * log_mean_ratio / component_count

    critical_values = jnp.asarray(scipy.special.chdtri(np.maximum(dof, 1), alpha), q.dtype)
    passes = (statistic < critical_values[tested_count - 1]) | (tested_count <= component_count)
    is_candidate = passes & (dimensions <= noise_rank) & (dimensions % component_count == 0)
    return max_axis0(jnp.where(is_candidate, dimensions, 0))


def _has_independent_rows(rows: Array, tolerance: float) -> Array:
    """Return whether all Gram-Schmidt residual norms of `rows (d, m, batch)` exceed `tolerance`."""

    def project_out_row(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, is_independent = state
        row = index_axis(rows, j)[None]
        products = dot_rows(rows, row)
        squared_norm = index_axis(products, j)
        rows = rows - (products * safe_reciprocal(squared_norm))[:, None] * row
        return rows, is_independent & (squared_norm > tolerance**2)

    return iterate(len(rows), project_out_row, (rows, jnp.ones_like(rows[0, 0], bool)))[1]


def _predict_squared_error(
    std_tolerance: float, total_dof: Array, V_y: Array, a: Array, b: Array, noise_dimension: Array
) -> Array:
    """Return the predicted squared relative error of the plane, shape `(batch,)`.

    `std_tolerance` is the relative uncertainty of the noise std. `V_y (d, m, batch)` holds the
    output rows of the eigenvectors.
    """
    m = len(a)
    is_noise = make_vector_indices(m) < noise_dimension
    noise_inverse = jnp.where(is_noise, 1 / b, 0)
    eigenvalue = sum_axis0(a * noise_inverse) / noise_dimension.astype(a.dtype)
    variance = eigenvalue * safe_reciprocal((total_dof - (m - noise_dimension)).astype(a.dtype))
    omega = invert_symmetric(matmul_transpose(V_y * noise_inverse[None], V_y))
    leverage = b + sum_axis0(V_y * matmul(omega, V_y))
    squared_coupling = variance * a + (2 * std_tolerance * eigenvalue) ** 2 * b
    terms = squared_coupling * leverage / (a - eigenvalue * b) ** 2
    return sum_axis0(jnp.where(is_noise, 0, terms))


def _select_noise_dimension(
    truncation: Truncation,
    model: Model,
    initial: SubspaceSplit,
    cosines: Array,
    noise_rank: Array,
    total_dof: Array,
) -> tuple[Array, Array]:
    """Return the smallest admissible dimension, or 0, and whether the initial one is admissible.

    An admissible dimension is at least `initial.noise_dimension`, separates no tied `cosines`,
    and gives a subspace whose output rows have full rank. If `truncation.alpha` is set, the result
    must also be stable, unless no admissible dimension is.
    """
    p, m, eps = model.regressor_count, len(cosines), get_epsilon(cosines)
    V = initial.vectors
    normalized_V_y = V[p:] / jnp.sqrt(_compute_squared_column_norms(V))[None]
    gaps = jnp.concatenate([cosines[1:], cosines[-1:]]) - cosines

    def try_dimension(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        selected, is_generic = state
        dimension = m - step * model.component_count
        is_admissible = (index_axis(gaps, dimension - 1) > 4 * m * eps) | (dimension == noise_rank)
        is_admissible &= (dimension >= initial.noise_dimension) & (dimension <= noise_rank)
        output_rows = jnp.where(make_vector_indices(m) < dimension, normalized_V_y, 0)
        is_admissible &= _has_independent_rows(output_rows, 100 * m * eps)
        is_accepted = is_admissible
        if truncation.alpha is not None:
            std_tolerance = truncation.noise_tolerance / model.component_count**0.5
            squared_error = _predict_squared_error(
                std_tolerance, total_dof, V[p:], initial.a, initial.b, dimension
            )
            is_accepted &= (squared_error <= _MAX_STABLE_ERROR**2) | (selected == 0)
        selected = jnp.where(is_accepted, dimension, selected)
        return selected, is_generic | (is_admissible & (dimension == initial.noise_dimension))

    initial_state = (jnp.zeros_like(initial.noise_dimension), ~initial.is_generic)
    return iterate(p // model.component_count + 1, try_dimension, initial_state, like=cosines)


def _balance_noise_factor(noise_factor: Array, rank: int) -> Array:
    """Scale `noise_factor` so that the column variance at ascending index `rank` is 1, if nonzero.

    This keeps the noise subspace well separated even if noise dominates one column.
    """
    variances = _compute_squared_column_norms(noise_factor)
    reference_variance = sum_axis0(jnp.where(compute_ranks(variances) == rank, variances, 0))
    return noise_factor / jnp.sqrt(jnp.where(reference_variance > 0, reference_variance, 1))


def split_subspaces(
    truncation: Truncation,
    model: Model,
    problem: Problem,
    noise: Noise,
    config: KernelConfig,
    is_fallback: bool = False,
) -> SubspaceSplit:
    """Separate the noise and signal subspaces. `problem` and `noise` must have no tangents.

    `is_fallback` tells the SVD that it will run rarely.
    """
    p, m = model.regressor_count, len(problem.scale)
    rank = None if truncation.rank is None else truncation.rank * model.component_count
    L, noise_rank = noise.compute_factor()
    balanced_L = L if rank in (None, p) else _balance_noise_factor(L, rank)
    V, cosines = compute_generalized_svd(problem.factor, balanced_L, config, is_fallback)
    a = cosines * cosines
    b = _compute_squared_column_norms(matmul(L, V))
    if truncation.alpha is None:
        dimension = jnp.full_like(noise_rank, m - (rank or 0))
    else:
        eigenvalues = _compute_clamped_eigenvalues(problem, V, a, b)
        dimension = _find_spherical_dimension(
            truncation.alpha, model.component_count, problem, eigenvalues, noise_rank
        )
        dimension = jnp.maximum(dimension, m - p)

    is_bounded = sum_axis0(_compute_squared_column_norms(V)) < get_rank_tolerance(V) ** -2
    initial = SubspaceSplit(V, a, b, dimension, jnp.ones_like(is_bounded), is_bounded)
    dimension, is_generic = _select_noise_dimension(
        truncation, model, initial, cosines, noise_rank, problem.total_dof
    )
    has_solution = is_bounded & (dimension > 0)
    return SubspaceSplit(
        vectors=jnp.where(has_solution, V, make_identity(m, cosines)),
        a=jnp.where(has_solution, a, 0),
        b=jnp.where(has_solution, b, 1),
        noise_dimension=jnp.where(has_solution, dimension, m),
        is_generic=is_generic,
        has_solution=has_solution,
    )
