"""Identities that declare the structure of a matrix `(rows, columns, batch)`.

`scalarize` uses them to omit operations on known entries. They have no effect on compiled arrays.
"""

from jax import Array

from jaxtls._backend.primitives import define_identity

structure_p = define_identity("jaxtls_structure")


def assume_symmetric(matrix: Array) -> Array:
    """Declare that `matrix` is symmetric, so that only its upper triangle is computed."""
    return structure_p.bind(matrix, structure="symmetric")[0]


def assume_triangular(matrix: Array) -> Array:
    """Declare that `matrix` has zeros below its diagonal."""
    return structure_p.bind(matrix, structure="triangular")[0]


def assume_unit_triangular(matrix: Array) -> Array:
    """Declare that `matrix` has ones on its diagonal and zeros below it."""
    return structure_p.bind(matrix, structure="unit_triangular")[0]
