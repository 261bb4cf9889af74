"""Implicit derivatives, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._linalg.implicit import (
    attach_root_tangents,
    make_perturbation,
    make_whitening_correction,
)
from tests.linalg.matrices import make_diagonal, make_positive_definite, map_batch, multiply

pytestmark = pytest.mark.usefixtures("x64")


def differentiate_twice(function, value, tangent):
    """Return `function(value)` and its first two derivatives in the direction `tangent`."""

    def differentiate(value):
        return jax.jvp(function, (value,), (tangent,))

    (result, first), (_, second) = jax.jit(lambda a: jax.jvp(differentiate, (a,), (tangent,)))(
        value
    )
    return result, first, second


def test_perturbation_is_zero_with_the_derivatives_of_its_argument():
    values = np.array([2, np.inf, np.nan])
    zeros, derivatives = jax.jit(jax.vmap(jax.value_and_grad(lambda a: make_perturbation(3 * a))))(
        values
    )
    assert_array_equal(zeros, 0)
    assert_array_equal(derivatives, 3)


@pytest.mark.parametrize("jacobian", [1.0, 0.6, 1.4])
def test_root_has_the_derivatives_of_the_square_root(rng, jacobian):
    def find_root(a):
        root = jnp.sqrt(lax.stop_gradient(a))
        return attach_root_tangents(
            lambda x: jacobian * (x * x - a) / (2 * root), root, has_identity_jacobian=jacobian == 1
        )

    a = rng.uniform(1, 2, (2, 2, 3))
    root, first, second = differentiate_twice(find_root, a, np.ones_like(a))
    assert_allclose(root, a**0.5, 1e-15)
    assert_allclose(first, 0.5 * a**-0.5, 1e-13)
    assert_allclose(second, -0.25 * a**-1.5, 1e-13)
    assert_allclose(jax.jit(jax.grad(lambda a: find_root(a).sum()))(a), first, 1e-13)


def test_whitening_correction_whitens_to_second_order(rng):
    E = make_positive_definite(rng, 3, 2)
    K, dK, d2K = map(np.asarray, differentiate_twice(make_whitening_correction, 0 * E, E))
    assert_array_equal(K, make_diagonal(np.ones((3, 2))))
    for derivative in dK, d2K:
        assert_array_equal(derivative, map_batch(np.triu, derivative))
    # The first two derivatives of `K' (I + t E) K` at `t = 0` are `A + A'` for these `A`.
    for A in dK + E / 2, d2K + multiply(dK.swapaxes(0, 1) + 2 * E, dK):
        assert_allclose(A + A.swapaxes(0, 1), 0, 0, 1e-14)
