"""Fusion barriers: identities that lower to a reduction only on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxtls._backend.barriers import materialize, materialize_together, materialize_tree
from tests.backend.lowering import count_reductions

VALUES = np.array([1.5, -0.0, np.nan, np.inf, -np.inf], np.float32)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_materialize_together_preserves_every_bit(transform):
    arrays = VALUES, VALUES > 0, np.arange(-2, 3, dtype=np.int32), VALUES.astype(np.complex64)
    for actual, expected in zip(transform(materialize_together)(*arrays), arrays, strict=True):
        assert actual.dtype == expected.dtype
        assert actual.tobytes() == expected.tobytes()


def test_materialize_tree_accepts_leaves_of_different_shapes():
    tree = {"vector": VALUES, "scalar": np.float32(2), "empty": VALUES[:0], "absent": None}
    jax.tree.map(assert_array_equal, jax.jit(materialize_tree)(tree), tree)


def test_vmap_broadcasts_unmapped_arguments(rng):
    matrix = rng.normal(size=(5, 3)).astype(np.float32)
    mapped, unmapped = jax.jit(jax.vmap(materialize_together, (1, None)))(matrix, VALUES)
    assert_array_equal(mapped, matrix.T)
    assert_array_equal(unmapped, np.tile(VALUES, (3, 1)))


def test_derivatives_are_those_of_the_identity():
    def compute_loss(a):
        cube, constant = materialize_together(materialize(a) ** 3, jnp.ones_like(a))
        return (cube * constant).sum()

    a = np.arange(3, dtype=np.float32)
    assert_array_equal(jax.jit(jax.grad(compute_loss))(a), 3 * a**2)
    assert_array_equal(jax.jit(jax.hessian(compute_loss))(a), np.diag(6 * a))


@pytest.mark.parametrize(("platform", "expected_count"), [("cpu", 1), ("cuda", 0)])
def test_barrier_is_a_reduction_only_on_a_cpu(platform, expected_count):
    assert count_reductions(materialize, VALUES, platform=platform) == expected_count
    assert (
        count_reductions(materialize_together, VALUES, VALUES, platform=platform) == expected_count
    )
