"""Python implementations of scalar graphs, against NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.python_codegen import compile_to_python

pytestmark = pytest.mark.usefixtures("x64")

SCALAR = np.zeros(1)


def apply_operations(xp, a, b):
    """Apply every supported elementwise operation with the array namespace `xp`."""
    arithmetic = [a + b, a - b, a * b, a / 3, -a, abs(a), xp.sqrt(a), xp.square(a), a**3, a - -2.0]
    comparisons = [a == b, a != b, a < b, a <= b, a > b, a >= b, xp.isfinite(a)]
    logic = [(a > 0) & (b > 0), (a > 0) | (b > 0), ~(a > 0)]
    selections = [xp.maximum(a, b), xp.minimum(a, b), xp.where(a > 0, b, np.nan), a + np.inf]
    conversions = [(a > 0).astype(np.int32), (a > 0).astype(np.float64), a.astype(bool)]
    return arithmetic + comparisons + logic + selections + conversions


def test_elementwise_operations_match_numpy_on_special_values():
    evaluate = compile_to_python(
        lambda a, b: apply_operations(jnp, a, b), SCALAR, SCALAR, batch_shape=(1,)
    )
    for a, b in itertools.product([-1.5, 0.0, 2.0, np.inf, -np.inf, np.nan], repeat=2):
        with np.errstate(invalid="ignore"):
            expected = apply_operations(np, np.array([a]), np.array([b]))
        for actual, value in zip(evaluate([a], [b]), expected, strict=True):
            assert_allclose(actual, value, 1e-15, strict=True, err_msg=f"{a=}, {b=}")


def test_results_keep_their_tree_structure_after_the_batch_shape():
    def scale(inputs):
        return {"scaled": inputs["matrix"] * inputs["scale"][None, None], "absent": None}

    inputs = {"matrix": np.zeros((2, 3, 1)), "scale": SCALAR}
    result = compile_to_python(scale, inputs, batch_shape=(1, 1))(list(range(6)), [2.0])
    assert result["absent"] is None
    assert_array_equal(result["scaled"], 2.0 * np.arange(6).reshape(1, 1, 2, 3), strict=True)


def test_division_by_zero_raises():
    evaluate = compile_to_python(lambda a: 1 / a, SCALAR, batch_shape=())
    with pytest.raises(ArithmeticError):
        evaluate([0.0])
