"""Compilation of a scalar graph to a Python function of floats.

One small fit then takes less time than a call into XLA, and needs no XLA compilation.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtls._backend.scalarize import Constant, Node, Scalar, scalarize

_INFIX_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_TEMPLATES = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX_OPERATORS.items()} | {
    "neg": "-{0}",
    "not": "not {0}",
    "abs": "abs({0})",
    "sqrt": "sqrt({0}) if {0} >= 0 else nan",
    "square": "{0} * {0}",
    "integer_pow": "{0} ** {exponent}",
    "is_finite": "isfinite({0})",
    "max": "{0} if {0} > {1} or {0} != {0} else {1}",
    "min": "{0} if {0} < {1} or {0} != {0} else {1}",
    "select_n": "{2} if {0} else {1}",
    "convert_element_type": "{python_type}({0})",
}
_PYTHON_TYPES = {"f": "float", "i": "int", "b": "bool"}


def compile_to_python(
    function: Callable[..., Any], *arguments: Any, batch_shape: tuple[int, ...]
) -> Callable[..., Any]:
    """Return a Python implementation of `function` for one fit shaped like `arguments`.

    The implementation takes each leaf as a flat list. It returns NumPy arrays whose leading axes
    are `batch_shape`, a tuple of ones. Where XLA would divide by zero, it raises `ArithmeticError`.
    """
    inputs, operations, results, result_structure = scalarize(function, *arguments)
    names: dict[Node, str] = {}

    def format_scalar(node: Scalar) -> str:
        if isinstance(node, Constant):
            return f"({np.asarray(node.value).item()})"
        return names.setdefault(node, f"v{len(names)}")

    def format_leaves(leaves: list[np.ndarray]) -> str:
        return ", ".join(f"[{', '.join(map(format_scalar, leaf.flat))}]" for leaf in leaves)

    lines = [f"[{format_leaves(inputs)}] = leaves"]
    for node in operations:
        expression = _TEMPLATES[node.primitive.name].format(
            *map(format_scalar, node.operands),
            exponent=node.parameters.get("y"),
            python_type=_PYTHON_TYPES[node.dtype.kind],
        )
        lines.append(f"{format_scalar(node)} = {expression}")
    lines.append(f"return [{format_leaves(results)}]")
    namespace = dict(vars(math))
    exec("\n ".join(["def evaluate(leaves):", *lines]), namespace)
    types = [(batch_shape + result.shape[:-1], result.flat[0].dtype) for result in results]

    def evaluate(*leaves: list[Any]) -> Any:
        pairs = zip(namespace["evaluate"](leaves), types, strict=True)
        arrays = [np.array(values, dtype).reshape(shape) for values, (shape, dtype) in pairs]
        return jax.tree.unflatten(result_structure, arrays)

    return evaluate
