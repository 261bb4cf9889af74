"""The basis in which an accumulator stores the derivatives of its scatter."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.barriers import materialize
from jaxtls._backend.matmul import matmul
from jaxtls._linalg.batched import (
    get_diagonal,
    get_epsilon,
    make_identity,
    make_matrix_indices,
    max_axis0,
    safe_reciprocal,
    transpose,
)
from jaxtls._linalg.ldl import back_substitute


class WhiteningBasis(NamedTuple):
    """A well-conditioned basis, derived from a factor only, that nearly whitens its rows.

    The coordinates `u` of a row `z` solve `u @ unit_upper = z / column_scales`.
    """

    column_scales: Array  # (m, batch) the largest magnitude in each column of the factor, or 1
    unit_upper: Array  # (m, m, batch) unit upper triangular

    @classmethod
    def from_factor(cls, factor: Array) -> WhiteningBasis:
        """Return the whitening basis of an upper triangular `factor (m, m, batch)`."""
        factor = lax.stop_gradient(factor)
        column_scales = max_axis0(jnp.abs(factor))
        column_scales = materialize(jnp.where(column_scales > 0, column_scales, 1))
        scaled = materialize(factor / column_scales[None])
        # Bounding the entries limits the rounding error of a round trip through the basis.
        min_pivots = max_axis0(transpose(jnp.abs(scaled))) * get_epsilon(factor) ** 0.2
        unit_upper = (
            scaled * safe_reciprocal(jnp.maximum(get_diagonal(scaled), min_pivots))[:, None]
        )
        row_indices, column_indices = make_matrix_indices(len(factor))
        return cls(
            column_scales,
            materialize(
                jnp.where(
                    column_indices > row_indices, unit_upper, make_identity(len(factor), factor)
                )
            ),
        )

    @property
    def basis(self) -> Array:
        """Return the inverse of `unit_upper`."""
        return back_substitute(
            self.unit_upper, make_identity(len(self.unit_upper), self.unit_upper)
        )


def transform_to_basis(rows: Array, scale: Array, basis: Array) -> Array:
    """Return `(rows / scale) @ basis` for `rows (k, m, batch)` and `scale (m, batch)`."""
    return matmul(materialize(rows / scale[None]), basis)
