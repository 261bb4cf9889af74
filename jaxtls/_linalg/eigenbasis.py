"""Quadratic forms expressed in their eigenbasis, and the derivatives of invariant subspaces.

The value of such a form is diagonal. It is stored as its diagonal `(k, batch)`, or as a dense
matrix `(k, k, batch)` when it carries derivatives, which need not be diagonal.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxtls._backend.barriers import materialize
from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import make_identity, multi_dot, sum_axis0, transpose_matmul
from jaxtls._linalg.implicit import attach_root_tangents, make_perturbation


@jax.custom_jvp
def invert_matrix_block(matrix: Array, in_block: Array) -> Array:
    """Invert the principal submatrix of `matrix (k, k)` that the mask `in_block (k,)` selects.

    The result is zero outside that block. The value of `matrix` must be diagonal; its derivatives
    need not be.
    """
    return jnp.diag(jnp.where(in_block, 1 / jnp.where(in_block, jnp.diagonal(matrix), 1), 0))


@invert_matrix_block.defjvp
def _invert_matrix_block_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    inverse = invert_matrix_block(*primals)
    return inverse, -multi_dot(inverse, tangents[0], inverse)


def multiply_form(rows: Array, form: Array) -> Array:
    """Return the product of `rows (j, k, batch)` and a diagonal or dense `form`."""
    return materialize(rows * form[None] if form.ndim == 2 else matmul(rows, form))


def compute_product_trace(a: Array, b: Array) -> Array:
    """Return `trace(a b)`, of shape `(batch,)`, for two diagonal forms or two dense forms."""
    return sum_axis0(a * b if a.ndim == 2 else (a * b).sum(axis=1))


def invert_form_block(form: Array, in_block: Array) -> Array:
    """Invert the block of `form` that the mask `in_block (k, batch)` selects, and zero the rest."""
    if form.ndim == 2:
        return materialize(jnp.where(in_block, 1 / jnp.where(in_block, form, 1), 0))
    return jax.vmap(invert_matrix_block, -1, -1)(form, in_block)


def perturb_form(diagonal: Array, perturbation: Array) -> Array:
    """Return the dense form with `diagonal` and the derivatives of `perturbation (k, k, batch)`."""
    return make_identity(len(diagonal), diagonal) * diagonal[None] + make_perturbation(perturbation)


def rotate_form(form: Array, rotation: Array) -> Array:
    """Return `rotation' form rotation` for a dense `form`."""
    return transpose_matmul(rotation, matmul(form, rotation))


def compute_decoupling_rotation(
    a_diagonal: Array, b_diagonal: Array, a_form: Array, b_form: Array, is_off_block: Array
) -> Array:
    """Return the identity, with the derivatives that keep `a_form` and `b_form` block diagonal.

    `a_diagonal` and `b_diagonal` are the primal diagonals of the forms, and the mask
    `is_off_block (k, k, batch)` selects the entries that must stay zero. Only those entries are
    divided by their eigenvalue gap, so repeated eigenvalues within a block are allowed.
    """
    identity = make_identity(len(a_diagonal), a_diagonal)
    gaps = jnp.where(
        is_off_block,
        a_diagonal[:, None] * b_diagonal[None] - b_diagonal[:, None] * a_diagonal[None],
        1,
    )

    def compute_residual(rotation: Array) -> Array:
        coupling = (
            rotate_form(a_form, rotation) * b_diagonal[None]
            - rotate_form(b_form, rotation) * a_diagonal[None]
        )
        return jnp.where(is_off_block, coupling / gaps, rotation - identity)

    return attach_root_tangents(compute_residual, identity + make_perturbation(gaps))
