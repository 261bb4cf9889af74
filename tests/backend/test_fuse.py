"""Fused kernels and their pullbacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.fuse import MAX_OPERANDS, fuse, fuse_pullback
from jaxtls._backend.loops import iterate
from jaxtls._backend.matmul import matmul
from jaxtls._backend.scalarize import scalarize
from tests.backend.lowering import count_reductions

pytestmark = pytest.mark.usefixtures("x64")

ITERATION_COUNT = 520


def compute_mixed_results(xp, matrix, counts, mask):
    """Return computed, repeated, unchanged and constant results of three dtypes."""
    product = xp.where(mask[None, None], matrix * matrix.swapaxes(0, 1), xp.sqrt(abs(matrix)))
    return {
        "product": product,
        "repeated": product[0],
        "unchanged": matrix[1],
        "constant": xp.ones_like(matrix[0]),
        "counts": counts + mask.astype(np.int32),
        "is_positive": matrix.sum(axis=0) > 0,
    }


def run_recurrence(a):
    return iterate(ITERATION_COUNT, lambda _, state: state * a + 1, a)


@pytest.mark.parametrize(("tile_size", "split"), [(1, False), (67, False), (67, True)])
def test_fused_function_matches_numpy(rng, tile_size, split):
    counts = rng.integers(9, size=tile_size, dtype=np.int32)
    arguments = rng.normal(size=(3, 3, tile_size)), counts, counts % 2 == 0
    arguments[0][0, 1, -1] = np.nan
    fused = fuse(lambda *arguments: compute_mixed_results(jnp, *arguments), split)
    assert count_reductions(fused, *arguments) == 1
    actual = fused(*arguments)
    for name, expected in compute_mixed_results(np, *arguments).items():
        assert_allclose(actual[name], expected, 1e-15, strict=True, err_msg=name)


@pytest.mark.parametrize("split", [False, True])
def test_function_without_operations_is_supported(rng, split):
    a = rng.normal(size=(3, 5))
    assert_array_equal(fuse(lambda a: a[1:], split)(a), a[1:])


@pytest.mark.parametrize(("split", "kernel_count"), [(False, 0), (True, 2)])
def test_large_graph_is_split_or_left_unfused(rng, split, kernel_count):
    # Near 1, an omitted or repeated iteration changes the result.
    a = rng.uniform(0.999, 1, (3, 5))
    assert len(scalarize(run_recurrence, a).operations) > 3000
    fused = fuse(run_recurrence, split)
    assert count_reductions(fused, a) == kernel_count
    assert_allclose(fused(a), a ** (ITERATION_COUNT + 1) + np.polyval([1] * ITERATION_COUNT, a))


@pytest.mark.parametrize(("size", "kernel_count"), [(MAX_OPERANDS, 1), (MAX_OPERANDS + 1, 0)])
def test_function_with_too_many_operands_is_left_unfused(size, kernel_count):
    assert count_reductions(fuse(lambda a: a * a), np.zeros((size, 5))) == kernel_count


def test_data_dependent_loop_is_left_unfused():
    def double_until_large(a):
        return lax.while_loop(lambda a: a[0, 0] < 10, lambda a: 2 * a, a)

    assert_array_equal(fuse(double_until_large)(np.ones((3, 5))), np.full((3, 5), 16))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("argnums", [(0, 1), (1,)], ids=["all_arguments", "one_argument"])
def test_fused_pullback_matches_grad(rng, split, argnums):
    def compute_results(matrix, scale, counts):
        product = matmul(matrix, matrix) / scale[None]
        # The derivative of the unused result is infinite, so it must not get a zero cotangent.
        return {"counts": counts + 1, "product": product, "unused": jnp.sqrt(scale - scale)}

    def differentiate(function):
        def compute_loss(*arguments):
            return jnp.sin(function(*arguments)["product"]).sum()

        return jax.jit(jax.value_and_grad(compute_loss, argnums))

    arguments = rng.normal(size=(3, 3, 5)), rng.uniform(1, 2, (3, 5)), np.arange(5)
    actual = differentiate(fuse_pullback(compute_results, split))(*arguments)
    expected = differentiate(compute_results)(*arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 0, 1e-12), actual, expected)
