"""Products, reductions and indexing with the batch axis last, against NumPy."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.matmul import MAX_FOLDED_TERMS, MAX_UNROLLED_TERMS
from jaxtls._linalg import batched
from tests.linalg.matrices import map_batch

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    ("function", "reference", "shapes"),
    [
        (batched.transpose, np.transpose, [(2, 3)]),
        (batched.transpose_matmul, lambda a, b: a.T @ b, [(3, 2), (3, 4)]),
        (batched.matmul_transpose, lambda a, b: a @ b.T, [(2, 3), (4, 3)]),
        (batched.matvec, np.matvec, [(2, 3), (3,)]),
        (batched.get_diagonal, np.diag, [(1, 1)]),
        (batched.get_diagonal, np.diag, [(3, 3)]),
        (batched.compute_reciprocal, np.reciprocal, [(3,)]),
        (lambda a: batched.make_identity(3, a), lambda _: np.eye(3), [(2,)]),
    ],
)
def test_matrix_function_matches_numpy(rng, function, reference, shapes):
    arguments = [rng.normal(size=(*shape, 5)) for shape in shapes]
    expected = map_batch(reference, *arguments)
    assert_allclose(jax.jit(function)(*arguments), expected, 1e-13, strict=True)


def test_batch_axis_moves_in_each_leaf(rng):
    tree = rng.normal(size=(2, 3, 5)), rng.normal(size=5)
    moved = jax.jit(batched.move_batch_first)(tree)
    assert_array_equal(moved[0], tree[0].transpose(2, 0, 1))
    jax.tree.map(assert_array_equal, jax.jit(batched.move_batch_last)(moved), tree)


def test_indices_match_numpy():
    assert_array_equal(batched.make_matrix_indices(3), np.indices((3, 3, 1))[:2])
    assert_array_equal(batched.make_vector_indices(3), [[0], [1], [2]])


@pytest.mark.parametrize("length", [1, 4, MAX_FOLDED_TERMS + 1])
def test_reductions_match_numpy(rng, length):
    a = rng.normal(size=(length, 5))
    a[-1, :2] = np.nan, -np.inf
    assert_allclose(batched.sum_axis0(a), a.sum(axis=0), 1e-12)
    assert_array_equal(batched.max_axis0(a), a.max(axis=0))
    assert_array_equal(batched.all_axis0(np.isfinite(a)), np.isfinite(a).all(axis=0))


@pytest.mark.parametrize("length", [1, 4, MAX_FOLDED_TERMS + 1])
def test_dot_rows_and_its_gradients_match_numpy(rng, length):
    a, b = rng.normal(size=(3, length, 5)), rng.normal(size=(1, length, 5))
    assert_allclose(batched.dot_rows(a, b), (a * b).sum(axis=1), 1e-12)
    differentiate = jax.grad(lambda a, b: batched.sum_axis0(batched.dot_rows(a, b)).sum(), (0, 1))
    a_gradient, b_gradient = jax.jit(differentiate)(a, b)
    assert_allclose(a_gradient, np.broadcast_to(b, a.shape), 1e-12)
    assert_allclose(b_gradient, a.sum(axis=0, keepdims=True), 1e-12)


@pytest.mark.parametrize("length", [1, 4, MAX_UNROLLED_TERMS + 1])
def test_sum_terms_matches_numpy(rng, length):
    a = rng.normal(size=(2, length, 5))
    add = jax.jit(lambda a: batched.sum_terms(length, lambda j: batched.index_axis(a, j, 1)))
    assert_allclose(add(a), a.sum(axis=1), 1e-12)


@pytest.mark.parametrize("length", [1, 4, MAX_UNROLLED_TERMS + 1])
def test_ranks_and_permutation_give_a_stable_sort(rng, length):
    keys, values = rng.choice([-np.inf, 0, 1.5], (length, 5)), rng.normal(size=(length, 2, 5))
    order, ranks = np.argsort(keys, axis=0, stable=True), batched.compute_ranks(keys)
    assert_array_equal(ranks, np.argsort(order, axis=0))
    sorted_keys, sorted_values = jax.jit(batched.permute_axis0)(ranks, keys, values)
    assert_array_equal(sorted_keys, np.sort(keys, axis=0))
    assert_array_equal(sorted_values, np.take_along_axis(values, order[:, None], 0))


@pytest.mark.parametrize(
    ("function", "value", "derivative"),
    [(batched.safe_reciprocal, 1 / 4, -1 / 16), (batched.safe_sqrt, 2, 1 / 4)],
)
def test_safe_function_is_zero_unless_its_argument_is_positive(function, value, derivative):
    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(function)))(
        np.array([4, 0, -1, np.nan])
    )
    assert_array_equal(values, [value, 0, 0, 0])
    assert_array_equal(derivatives, [derivative, 0, 0, 0])


def test_two_sum_is_exact(rng):
    a, b = rng.normal(size=(2, 50)) * 10.0 ** rng.integers(-20, 20, (2, 50))
    rounded, error = np.array(jax.jit(batched.two_sum)(a, b))
    assert_array_equal(rounded, a + b)
    to_fractions = np.frompyfunc(Fraction, 1, 1)
    assert (to_fractions(rounded) + to_fractions(error) == to_fractions(a) + to_fractions(b)).all()


def test_multi_dot_matches_numpy(rng):
    matrices = [rng.normal(size=shape) for shape in [(2, 3), (3, 4), (4,)]]
    assert_allclose(jax.jit(batched.multi_dot)(*matrices), np.linalg.multi_dot(matrices), 1e-12)
