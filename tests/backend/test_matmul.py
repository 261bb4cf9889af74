"""The matrix product primitive, at sizes on each side of its thresholds."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxtls._backend.matmul import (
    MAX_ACCELERATOR_UNROLLED_SIZE,
    MAX_FOLDED_TERMS,
    MAX_UNROLLED_TERMS,
    matmul,
)
from tests.backend.lowering import lower_to_text

pytestmark = pytest.mark.usefixtures("x64")


def multiply(a, b):
    return np.einsum("...ikb,...kjb->...ijb", a, b)


@pytest.mark.parametrize(
    ("i", "k", "j", "operation"),
    [
        (2, 1, 3, None),
        (10, 10, 10, None),
        (10, 10, 11, "while"),
        (2, MAX_UNROLLED_TERMS, 3, None),
        (2, MAX_UNROLLED_TERMS + 1, 3, "dot_general"),
        (2, MAX_FOLDED_TERMS, 1, None),
        (2, MAX_FOLDED_TERMS + 1, 1, "dot_general"),
    ],
)
def test_product_and_derivatives_match_numpy(rng, i, k, j, operation):
    a, da = rng.normal(size=(2, i, k, 5))
    b, db = rng.normal(size=(2, k, j, 5))
    cotangent = rng.normal(size=(i, j, 5))
    text = lower_to_text(matmul, a, b)
    for name in "while", "dot_general":
        assert (f"stablehlo.{name}" in text) == (name == operation)

    @jax.jit
    def differentiate(a, b, da, db, cotangent):
        gradients = jax.grad(lambda a, b: (matmul(a, b) * cotangent).sum(), (0, 1))(a, b)
        return *jax.jvp(matmul, (a, b), (da, db)), *gradients

    product, tangent, a_gradient, b_gradient = differentiate(a, b, da, db, cotangent)
    assert_allclose(product, multiply(a, b), 0, 1e-12)
    assert_allclose(tangent, multiply(da, b) + multiply(a, db), 0, 1e-12)
    assert_allclose(a_gradient, multiply(cotangent, b.swapaxes(0, 1)), 0, 1e-12)
    assert_allclose(b_gradient, multiply(a.swapaxes(0, 1), cotangent), 0, 1e-12)


@pytest.mark.parametrize(
    "shape", [(2, 3, 4), (10, 10, 11), (2, MAX_UNROLLED_TERMS + 1, 1)], ids=str
)
@pytest.mark.parametrize(("a_batch", "b_batch"), [(1, 5), (5, 1)])
def test_batch_of_one_is_broadcast(rng, shape, a_batch, b_batch):
    a, b = rng.normal(size=(*shape[:2], a_batch)), rng.normal(size=(*shape[1:], b_batch))
    assert_allclose(jax.jit(matmul)(a, b), multiply(a, b), 0, 1e-12)


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 3), (1, 2)], ids=str)
@pytest.mark.parametrize("k", [3, MAX_UNROLLED_TERMS + 1])
def test_vmap_matches_numpy(rng, in_axes, k):
    operands = rng.normal(size=(4, 2, k, 5)), rng.normal(size=(4, k, 3, 5))
    pairs = list(zip(operands, in_axes, strict=True))
    mapped = [a[0] if axis is None else np.moveaxis(a, 0, axis) for a, axis in pairs]
    expected = multiply(*(a[0] if axis is None else a for a, axis in pairs))
    assert_allclose(jax.jit(jax.vmap(matmul, in_axes))(*mapped), expected, 0, 1e-12)


@pytest.mark.parametrize(
    ("k", "j", "operation"),
    [
        (MAX_ACCELERATOR_UNROLLED_SIZE, 3, None),
        (MAX_ACCELERATOR_UNROLLED_SIZE + 1, 3, "dot_general"),
        (MAX_ACCELERATOR_UNROLLED_SIZE + 1, 1, "reduce"),
    ],
)
def test_cuda_lowering_depends_on_size(k, j, operation):
    text = lower_to_text(matmul, np.zeros((2, k, 5)), np.zeros((k, j, 5)), platform="cuda")
    for name in "while", "dot_general", "reduce":
        assert (f"stablehlo.{name}" in text) == (name == operation)
