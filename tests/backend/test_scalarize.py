"""Scalar graphs. `scalarize` reads jaxpr internals, so each of its special cases has a test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxtls._backend.barriers import materialize_together
from jaxtls._backend.loops import iterate
from jaxtls._backend.matmul import matmul
from jaxtls._backend.python_codegen import compile_to_python
from jaxtls._backend.scalarize import DataDependentControlFlowError, scalarize
from jaxtls._backend.structure import assume_symmetric, assume_triangular, assume_unit_triangular

pytestmark = pytest.mark.usefixtures("x64")

MATRIX = np.random.default_rng(0).normal(size=(3, 3, 1))
INDICES = np.arange(3.0)[:, None, None]


def run_scan(a):
    """Run a loop with closed-over constants, two state arrays and a counter that is an index."""

    def step(index, state):
        row = lax.dynamic_index_in_dim(a, index, keepdims=False)
        return state[1], state[0] * a[0] + row

    return jnp.stack(iterate(3, step, (a[1], a[2])))


def compute_scan_reference(a):
    first, second = a[1], a[2]
    for row in a:
        first, second = second, first * a[0] + row
    return np.stack([first, second])


def solve_diagonal_system(a):
    """Solve `2 a[0] x = a[1]`. Each callback closes over a different array."""
    doubled, reciprocal, tripled = 2 * a[0], 0.5 / a[0], 3 * a[0]
    return lax.custom_linear_solve(
        lambda x: doubled * x,
        a[1],
        solve=lambda _, rhs: rhs * reciprocal,
        transpose_solve=lambda _, rhs: rhs * 1.5 / tripled,
    )


def find_square_root(a):
    target = jnp.abs(a)
    return lax.custom_root(
        lambda x: x * x - target,
        target,
        lambda _, guess: jnp.sqrt(guess),
        lambda jacobian, rhs: rhs / jacobian(jnp.ones_like(rhs)),
    )


@jax.custom_jvp
def double_with_jvp(a):
    return 2 * a


@jax.custom_vjp
def double_with_vjp(a):
    return 2 * a


double_with_jvp.defjvps(lambda tangent, _, a: 2 * tangent)
double_with_vjp.defvjp(lambda a: (2 * a, None), lambda _, cotangent: (2 * cotangent,))

# For each primitive: a function whose jaxpr contains it, and the same function in NumPy.
PRIMITIVE_CASES = {
    "slice": (
        lambda a: lax.slice(a, (0, 1, 0), (3, 3, 1), (2, 1, 1)) + a[1:, :2],
        lambda a: a[::2, 1:] + a[1:, :2],
    ),
    "dynamic_slice": (lambda a: lax.dynamic_slice(a, (1, 0, 0), (2, 2, 1)), lambda a: a[1:, :2]),
    "dynamic_update_slice": (
        lambda a: lax.dynamic_update_slice(a, a[:1], (2, 0, 0)) - a,
        lambda a: a[[0, 1, 0]] - a,
    ),
    "pad": (
        lambda a: lax.pad(a, 7.0, [(1, 2, 0), (0, 0, 1), (0, 0, 0)]),
        lambda a: np.pad(np.insert(a, [1, 2], 7, 1), [(1, 2), (0, 0), (0, 0)], constant_values=7),
    ),
    "broadcast_in_dim": (
        lambda a: lax.broadcast_in_dim(a[0], (3, 2, 1), (0, 2)),
        lambda a: np.stack([a[0], a[0]], 1),
    ),
    "reshape": (lambda a: a.reshape(9, 1), lambda a: a.reshape(9, 1)),
    "squeeze": (lambda a: lax.squeeze(a[1:2], (0,)), lambda a: a[1]),
    "stop_gradient": (lax.stop_gradient, lambda a: a),
    "transpose": (lambda a: a.transpose(1, 0, 2), lambda a: a.transpose(1, 0, 2)),
    "concatenate": (lambda a: jnp.hstack([a, a[:, :1]]), lambda a: np.hstack([a, a[:, :1]])),
    "stack": (lambda a: jnp.stack([a, -a], 1), lambda a: np.stack([a, -a], 1)),
    "unstack": (lambda a: jnp.unstack(a, axis=1)[2], lambda a: a[:, 2]),
    "split": (lambda a: lax.split(a, (1, 2), axis=1)[1], lambda a: a[:, 1:]),
    "iota": (lambda a: a * lax.broadcasted_iota(a.dtype, a.shape, 0), lambda a: a * INDICES),
    "reduce_sum": (
        lambda a: a.sum(axis=(0, 1))[None] * a.sum(axis=1),
        lambda a: a.sum() * a.sum(axis=1),
    ),
    "reduce_and": (lambda a: (a > -0.6).all(axis=1), lambda a: (a > -0.6).all(axis=1)),
    "reduce_or": (lambda a: (a < 0).any(axis=0), lambda a: (a < 0).any(axis=0)),
    "add_any": (jax.grad(lambda a: (a * a * a).sum()), lambda a: 3 * a**2),
    "scan": (run_scan, compute_scan_reference),
    "custom_linear_solve": (solve_diagonal_system, lambda a: a[1] / (2 * a[0])),
    "jit": (jax.jit(lambda a: a + INDICES), lambda a: a + INDICES),
    "custom_jvp": (double_with_jvp, lambda a: 2 * a),
    "custom_vjp": (double_with_vjp, lambda a: 2 * a),
    "jaxtls_materialize": (lambda a: materialize_together(a, -a)[1], lambda a: -a),
    "jaxtls_matmul": (lambda a: matmul(a[:2], a), lambda a: np.einsum("ikb,kjb->ijb", a[:2], a)),
}


def evaluate_graph(function, matrix):
    """Return `function(matrix)`, evaluated on its scalar graph, with the batch axis last."""
    evaluate = compile_to_python(function, matrix, batch_shape=())
    return evaluate(matrix.ravel().tolist())[..., None]


@pytest.mark.parametrize("primitive", PRIMITIVE_CASES)
def test_primitive_matches_numpy(primitive):
    function, compute_expected = PRIMITIVE_CASES[primitive]
    assert primitive in str(jax.jit(function).trace(MATRIX).lojax.jaxpr)
    assert_allclose(evaluate_graph(function, MATRIX), compute_expected(MATRIX), 1e-14, strict=True)


def test_custom_root_and_its_derivative_match_numpy():
    root = np.sqrt(np.abs(MATRIX))
    assert_allclose(evaluate_graph(find_square_root, MATRIX), root, 1e-14)
    tangent = evaluate_graph(lambda a: jax.jvp(find_square_root, (a,), (a,))[1], MATRIX)
    assert_allclose(tangent, root / 2, 1e-14)


def test_transposed_linear_solve_matches_numpy():
    gradient = evaluate_graph(jax.grad(lambda a: solve_diagonal_system(a).sum()), MATRIX)
    a, b, _ = MATRIX
    assert_allclose(gradient, [-b / (2 * a * a), 1 / (2 * a), 0 * a], 1e-14)


@pytest.mark.parametrize(
    ("assume", "compute_expected"),
    [
        (assume_symmetric, lambda a: np.triu(a) + np.triu(a, 1).T),
        (assume_triangular, np.triu),
        (assume_unit_triangular, lambda a: np.triu(a, 1) + np.eye(3)),
    ],
    ids=["symmetric", "triangular", "unit_triangular"],
)
def test_structure_replaces_known_entries_only_in_the_graph(assume, compute_expected):
    assert_allclose(evaluate_graph(assume, MATRIX)[..., 0], compute_expected(MATRIX[..., 0]), 0)
    assert_allclose(jax.jit(assume)(MATRIX), MATRIX, 0)


@pytest.mark.parametrize(
    ("function", "operation_count"),
    [
        (lambda a: (a * 1 + 0 - 0) / 1, 0),
        (lambda a: a * 0 + 0 / a, 0),
        (lambda a: jnp.where(INDICES > 0, a, 2.0), 0),
        (lambda a: jnp.where(a > 0, a, a), 0),
        (lambda a: ((a > 0) & False) | ((a > 1) | True), 0),
        (lambda a: a * a.swapaxes(0, 1), 6),
        (lambda a: (a * a)[0], 3),
        (lambda a: matmul(assume_triangular(a), assume_triangular(a)), 14),
    ],
    ids=["neutral", "zero", "mask", "select", "logic", "commuted", "unused", "triangular"],
)
def test_redundant_operations_are_omitted(function, operation_count):
    matrix = MATRIX * np.tri(3).T[..., None] + 1e-300
    assert len(scalarize(function, matrix).operations) == operation_count
    assert_allclose(evaluate_graph(function, matrix), jax.jit(function)(matrix), 1e-14, 1e-200)


def test_operations_are_in_topological_order():
    graph = scalarize(run_scan, MATRIX)
    defined = set(graph.inputs[0].flat)
    for node in graph.operations:
        assert defined.issuperset(node.operands)
        defined.add(node)
    assert defined.issuperset(graph.results[0].flat)


def test_loop_is_scalarized_with_jit_disabled():
    with jax.disable_jit():
        assert_allclose(evaluate_graph(run_scan, MATRIX), compute_scan_reference(MATRIX), 1e-14)


@pytest.mark.parametrize(
    ("primitive", "function"),
    [
        ("while", lambda a: lax.while_loop(lambda a: a.sum() < 9, lambda a: a + 1, a)),
        ("cond", lambda a: lax.cond(a.sum() > 0, jnp.negative, jnp.abs, a)),
    ],
)
def test_data_dependent_control_flow_raises(primitive, function):
    with pytest.raises(DataDependentControlFlowError, match=primitive):
        scalarize(function, MATRIX)


def test_unsupported_reduction_raises():
    with pytest.raises(NotImplementedError, match="reduce_max"):
        scalarize(lambda a: a.max(axis=0), MATRIX)
