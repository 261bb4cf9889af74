"""Conversion of a function of small matrices to a graph of scalar operations.

The function is traced for a batch of one, and its jaxpr is interpreted on NumPy arrays of graph
nodes. Slices, masks and fixed-length loops then cost nothing, operations on known zeros are
omitted, and equal expressions share one node. No other module reads the equations of a jaxpr.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxtls._backend.barriers import materialize_p
from jaxtls._backend.matmul import matmul_p
from jaxtls._backend.structure import structure_p


class DataDependentControlFlowError(Exception):
    """The function has a conditional or a loop of unknown length, so it has no scalar graph."""


@dataclass(frozen=True, eq=False)
class Node:
    """A scalar: `primitive` applied to `operands`, or an input if `primitive` is None."""

    dtype: np.dtype
    primitive: Any = None
    parameters: Any = None
    operands: tuple[Scalar, ...] = ()
    position: int = -1  # in the order of the traced program


@dataclass(frozen=True)
class Constant:
    """A scalar that is known at trace time."""

    dtype: np.dtype
    value: Any


type Scalar = Node | Constant

_CONSTANT_FOLDING_RULES: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "convert_element_type": lambda value: value,
}
_REDUCTIONS = {"reduce_sum": lax.add_p, "reduce_and": lax.and_p, "reduce_or": lax.or_p}


def _make_constants(array: Any, dtype: np.dtype) -> np.ndarray:
    """Return an object array with a `Constant` for each entry of `array`."""
    wrap = np.frompyfunc(lambda value: Constant(dtype, value), 1, 1)
    return np.asarray(wrap(np.asarray(array, dtype)), object)


def _simplify(name: str, dtype: np.dtype, operands: tuple[Scalar, ...]) -> Scalar | None:
    """Return the result of primitive `name` if it needs no operation, and otherwise None.

    A constant zero times any value is zero, as in a sparse matrix.
    """
    values = [a.value if isinstance(a, Constant) else None for a in operands]
    if name in _CONSTANT_FOLDING_RULES and None not in values:
        return Constant(dtype, dtype.type(_CONSTANT_FOLDING_RULES[name](*values)).item())
    if name == "select_n" and (values[0] is not None or operands[1] == operands[2]):
        return operands[1 + int(values[0] or 0)]
    if name == "convert_element_type" and operands[0].dtype == dtype:
        return operands[0]
    is_integer_bitwise = name in ("and", "or") and dtype.kind != "b"
    for side, value in enumerate(values if len(values) == 2 and not is_integer_bitwise else []):
        if (name, value) in (("mul", 0), ("and", False), ("or", True)):
            return operands[side]
        if (name, value) in (("mul", 1), ("add", 0), ("and", True), ("or", False)):
            return operands[1 - side]
        if (name, side, value) in (("sub", 1, 0), ("div", 1, 1), ("div", 0, 0)):
            return operands[0]
    return None


def _make_window(starts: Sequence[np.ndarray], shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the index of a block of `shape` whose corner is the constants `starts`."""
    corner = [start.item().value for start in starts]
    return tuple(slice(i, i + size) for i, size in zip(corner, shape, strict=True))


def _rearrange(
    name: str, parameters: dict[str, Any], arrays: list[np.ndarray], shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return the result of primitive `name` if it only moves entries, and otherwise None."""
    match name:
        case "slice":
            bounds = parameters["start_indices"], parameters["limit_indices"]
            strides = parameters["strides"] or (1,) * len(shape)
            return arrays[0][tuple(map(slice, *bounds, strides, strict=True))]
        case "dynamic_slice":
            return arrays[0][_make_window(arrays[1:], shape)]
        case "dynamic_update_slice":
            result = arrays[0].copy()
            result[_make_window(arrays[2:], arrays[1].shape)] = arrays[1]
            return result
        case "pad":
            result = np.full(shape, arrays[1].item(), object)
            axes = zip(parameters["padding_config"], shape, strict=True)
            result[*(slice(low, n - high, gap + 1) for (low, high, gap), n in axes)] = arrays[0]
            return result
        case "broadcast_in_dim":
            sizes = dict(zip(parameters["broadcast_dimensions"], arrays[0].shape, strict=True))
            expanded = arrays[0].reshape([sizes.get(axis, 1) for axis in range(len(shape))])
            return np.broadcast_to(expanded, shape)
        case "reshape" | "squeeze" | "stop_gradient":
            return arrays[0].reshape(shape)
        case "transpose":
            return arrays[0].transpose(parameters["permutation"])
        case "concatenate":
            return np.concatenate(arrays, parameters["dimension"])
        case "stack":
            return np.stack(arrays, parameters["axis"])
        case "iota":
            return _make_constants(np.indices(shape)[parameters["dimension"]], parameters["dtype"])
    return None


def _apply_structure(matrix: np.ndarray, structure: str) -> np.ndarray:
    """Replace the entries of `matrix (rows, columns, 1)` that its `structure` determines."""
    row_count, column_count, _ = matrix.shape
    is_known = np.tri(row_count, column_count, -(structure == "triangular"), bool)[..., None]
    if structure == "symmetric":
        return np.where(is_known, matrix.swapaxes(0, 1), matrix)
    identity = _make_constants(np.eye(row_count, column_count)[..., None], matrix.flat[0].dtype)
    return np.where(is_known, identity, matrix)


class _Interpreter:
    """Evaluates jaxprs on arrays of scalars, and creates each distinct operation once."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}

    def _apply(self, primitive: Any, parameters: Any, dtype: np.dtype, *operands: Scalar) -> Scalar:
        name = primitive.name
        if (simplified := _simplify(name, dtype, operands)) is not None:
            return simplified
        key = (name, dtype, parameters.get("y"), frozenset(operands) if name == "mul" else operands)
        node = Node(dtype, primitive, parameters, operands, len(self._nodes))
        return self._nodes.setdefault(key, node)

    def _make_ufunc(self, primitive: Any, dtype: np.dtype) -> Any:
        """Return a NumPy ufunc that applies a binary `primitive`."""
        parameters = {"out_dtype": None} if primitive is lax.mul_p else {}
        return np.frompyfunc(functools.partial(self._apply, primitive, parameters, dtype), 2, 1)

    def _evaluate_equation(self, equation: Any, arrays: list[np.ndarray]) -> Sequence[Any]:
        primitive, parameters = equation.primitive, equation.params
        name, result_type = primitive.name, equation.outvars[0].aval
        if name in ("while", "cond"):
            raise DataDependentControlFlowError(name)
        if name == "scan":
            constant_count = len(arrays) - len(equation.outvars)
            state = arrays[constant_count:]
            for _ in range(parameters["length"]):
                state = self.evaluate(parameters["jaxpr"], arrays[:constant_count] + state)
            return state
        if name == "custom_linear_solve":
            counts = parameters["const_lengths"]
            constants = arrays[counts.matvec + counts.vecmat :][: counts.solve]
            return self.evaluate(parameters["jaxprs"].solve, constants + arrays[sum(counts) :])
        if callee := parameters.get("jaxpr", parameters.get("call_jaxpr")):
            return self.evaluate(callee, arrays)
        if primitive is materialize_p:
            return arrays
        if primitive is structure_p:
            return [_apply_structure(arrays[0], parameters["structure"])]
        if name == "unstack":
            return list(np.moveaxis(arrays[0], parameters["axis"], 0))
        if name == "split":
            return np.split(arrays[0], np.cumsum(parameters["sizes"])[:-1], parameters["axis"])
        if (moved := _rearrange(name, parameters, arrays, result_type.shape)) is not None:
            return [moved]

        dtype = result_type.dtype
        if primitive is matmul_p:
            terms = self._make_ufunc(lax.mul_p, dtype)(arrays[0][:, :, None], arrays[1][None])
            return [self._make_ufunc(lax.add_p, dtype).reduce(terms, 1)]
        if name == "add_any":
            return [self._make_ufunc(lax.add_p, dtype)(*arrays)]
        if name in _REDUCTIONS:
            reduce = self._make_ufunc(_REDUCTIONS[name], dtype).reduce
            return [functools.reduce(reduce, sorted(parameters["axes"], reverse=True), arrays[0])]
        # A scalar cannot have the sharding of the array that it came from.
        parameters = {
            key: value.update(spec=jax.P()) if isinstance(value, jax.NamedSharding) else value
            for key, value in parameters.items()
        }
        apply = functools.partial(self._apply, primitive, parameters, dtype)
        return [np.frompyfunc(apply, len(arrays), 1)(*arrays)]

    def evaluate(self, closed_jaxpr: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Evaluate `closed_jaxpr`. Primitives without a case above must be elementwise."""
        jaxpr: Any = closed_jaxpr.jaxpr
        values = dict(zip(jaxpr.invars, arrays, strict=True))
        for variable, value in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
            values[variable] = _make_constants(value, variable.aval.dtype)

        def read(atom: Any) -> np.ndarray:
            dtype = atom.aval.dtype
            if isinstance(atom, Literal):
                return _make_constants(atom.val, dtype)
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._evaluate_equation(equation, [read(atom) for atom in equation.invars])
            for variable, result in zip(equation.outvars, results, strict=True):
                values[variable] = np.asarray(result, object)
                if values[variable].shape != variable.aval.shape:
                    raise NotImplementedError(f"Cannot scalarize {equation.primitive.name}.")
        return [read(atom) for atom in jaxpr.outvars]


def _sort_topologically(results: Sequence[Scalar]) -> list[Node]:
    """Return the operations that `results` depend on, in depth-first postorder."""
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(results)]
    while stack:
        node, is_expanded = stack.pop()
        if isinstance(node, Constant) or node.primitive is None or node in order:
            continue
        if is_expanded:
            order[node] = None
        else:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(order)


class ScalarGraph(NamedTuple):
    """A function of one fit, as scalar operations."""

    inputs: list[np.ndarray]  # an array of `Node` for each leaf of the arguments
    operations: list[Node]  # in topological order
    results: list[np.ndarray]  # an array of `Scalar` for each leaf of the result
    result_structure: Any


def scalarize(function: Callable[..., Any], *arguments: Any) -> ScalarGraph:
    """Return the graph of `function` for one fit of `arguments`, which have the batch axis last."""
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct((*a.shape[:-1], 1), a.dtype), arguments)
    # Without `jit`, JAX would run loops in Python on traced counters.
    with jax.disable_jit(False):
        traced = jax.jit(function).trace(*types)
        # `lojax` expands composite primitives, such as that of `custom_root`.
        jaxpr, result_types = traced.lojax.jaxpr, traced.out_info
    inputs = [
        np.array([Node(leaf.dtype) for _ in range(leaf.size)], object).reshape(leaf.shape)
        for leaf in jax.tree.leaves(types)
    ]
    results = _Interpreter().evaluate(jaxpr, inputs)
    operations = _sort_topologically([node for result in results for node in result.flat])
    return ScalarGraph(inputs, operations, results, jax.tree.structure(result_types))
