"""Quadratic forms in their eigenbasis, against dense NumPy matrices."""

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._linalg.eigenbasis import (
    compute_decoupling_rotation,
    compute_product_trace,
    invert_form_block,
    multiply_form,
    perturb_form,
    rotate_form,
)
from tests.linalg.matrices import make_diagonal, make_positive_definite, map_batch, multiply

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("make_form", [np.asarray, make_diagonal], ids=["diagonal", "dense"])
def test_form_operations_match_numpy(rng, make_form):
    a, b = rng.uniform(1, 2, (2, 3, 4))
    rows, in_block = rng.normal(size=(2, 3, 4)), np.tri(3, 4, dtype=bool)
    a[0, 1] = 0  # outside the block
    assert_allclose(jax.jit(multiply_form)(rows, make_form(a)), rows * a)
    assert_allclose(jax.jit(compute_product_trace)(make_form(a), make_form(b)), (a * b).sum(axis=0))
    expected = np.divide(1, a, out=np.zeros_like(a), where=in_block)
    assert_allclose(jax.jit(invert_form_block)(make_form(a), in_block), make_form(expected))


def test_rotate_form_matches_numpy(rng):
    form, rotation = make_positive_definite(rng, 3, 4), rng.normal(size=(3, 3, 4))
    expected = multiply(rotation.swapaxes(0, 1), form, rotation)
    assert_allclose(jax.jit(rotate_form)(form, rotation), expected)


def test_block_inverse_has_off_diagonal_derivatives(rng):
    diagonal, tangent = rng.uniform(1, 2, (3, 4)), make_positive_definite(rng, 3, 4)
    in_block = np.tri(3, 4, dtype=bool)

    def invert(perturbation, in_block):
        return invert_form_block(perturb_form(diagonal, perturbation), in_block)

    differentiate = jax.jit(lambda a, mask: jax.jvp(lambda a: invert(a, mask), (a,), (a,)))
    inverse, derivative = differentiate(tangent, in_block)
    expected = make_diagonal(in_block / diagonal)
    assert_allclose(inverse, expected)
    assert_allclose(derivative, -multiply(expected, tangent, expected))


def test_decoupling_rotation_follows_an_eigenvector_despite_repeated_eigenvalues(rng):
    b = rng.uniform(1, 2, (3, 2))
    a = b * [[0.5], [2], [2]]
    tangents = make_positive_definite(rng, 3, 2), make_positive_definite(rng, 3, 2)
    is_first = np.arange(3) == 0
    is_off_block = np.broadcast_to((is_first[:, None] != is_first)[..., None], (3, 3, 2))

    def compute_rotation(da, db):
        forms = perturb_form(a, da), perturb_form(b, db)
        return compute_decoupling_rotation(a, b, *forms, is_off_block)

    def compute_eigenvectors(step):
        forms = make_diagonal(a) + step * tangents[0], make_diagonal(b) + step * tangents[1]
        vectors = map_batch(lambda A, B: scipy.linalg.eigh(A, B)[1][:, 0], *forms)
        return vectors / vectors[0]

    rotation, derivative = jax.jit(lambda *a: jax.jvp(compute_rotation, a, a))(*tangents)
    assert_array_equal(rotation, make_diagonal(np.ones((3, 2))))
    expected = (compute_eigenvectors(1e-6) - compute_eigenvectors(-1e-6)) / 2e-6
    assert_allclose(derivative[:, 0], expected, 0, 1e-8)
    for diagonal, tangent in zip((a, b), tangents, strict=True):
        half = diagonal[:, None] * np.asarray(derivative)
        assert_allclose((half + half.swapaxes(0, 1) + tangent)[is_off_block], 0, 0, 1e-14)
