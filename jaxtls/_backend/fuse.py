"""Compilation of a scalar graph to XLA kernels that keep each fit's values in registers.

XLA has one operation that reliably becomes a single kernel with many results: the variadic
reduction. Its reducer is compiled as a unit, and is vectorized along the batch axis. Each kernel
here is therefore a reduction over an axis of length 2, with the graph as its reducer.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxtls._backend.loops import unify_varying_axes
from jaxtls._backend.reducers import KeyedReducer
from jaxtls._backend.scalarize import (
    Constant,
    DataDependentControlFlowError,
    Node,
    Scalar,
    ScalarGraph,
    scalarize,
)

# JAX 0.12 on a CPU does not fuse the operands of a reduction that has about 100 of them.
MAX_OPERANDS = 88
# XLA does not inline a reducer of 4,000 operations, and then compiles it for minutes.
_MAX_OPERATIONS = 3000
# The cost of one more kernel, in values that cross a kernel boundary.
_KERNEL_COST = 50

# The tag of an element of the reduction says what it holds.
_EMPTY, _INPUTS, _RESULTS = np.int8(0), np.int8(1), np.int8(2)


class _Kernel(NamedTuple):
    """Consecutive operations of a graph, with the scalars that they read and write."""

    inputs: list[Node]
    operations: list[Node]
    outputs: list[Node]

    @property
    def slot_dtypes(self) -> list[np.dtype]:
        """The dtype of each operand of the reduction. The outputs reuse the inputs' slots."""
        inputs, outputs = (Counter(a.dtype for a in nodes) for nodes in (self.inputs, self.outputs))
        return list((inputs | outputs).elements())


def make_graph_key(inputs: list[Node], operations: list[Node], outputs: list[Node]) -> Hashable:
    """Return a value that is equal only for graphs with the same operations."""
    indices = {node: index for index, node in enumerate([*inputs, *operations])}

    def describe(a: Scalar) -> int | str:
        return f"{a.dtype}({a.value!r})" if isinstance(a, Constant) else indices[a]

    return (
        tuple(node.dtype for node in inputs),
        tuple((a.primitive, repr(a.parameters), *map(describe, a.operands)) for a in operations),
        tuple(map(describe, outputs)),
    )


def _make_kernels(segments: Iterable[list[Node]], results: Iterable[Scalar]) -> list[_Kernel]:
    """Return a kernel for each of the consecutive `segments` of a graph with these `results`."""
    kernels, live = [], set(results)
    for operations in reversed(list(segments)):
        defined = set(operations)
        operands = dict.fromkeys(a for node in operations for a in node.operands)
        inputs = [a for a in operands if isinstance(a, Node) and a not in defined]
        kernels.append(_Kernel(inputs, operations, [node for node in operations if node in live]))
        live.update(inputs)
    return kernels[::-1]


def _split_operations(operations: list[Node]) -> list[list[Node]]:
    """Split `operations` into segments of limited length, minimizing the live values at cuts."""
    operations = sorted(operations, key=lambda node: node.position)
    count = len(operations)
    positions = {node: index for index, node in enumerate(operations)}
    last_uses = {a: index for index, node in enumerate(operations) for a in node.operands}
    changes = np.zeros(count + 1)
    for node, last_use in last_uses.items():
        if isinstance(node, Node):
            changes[positions.get(node, -1) + 1] += 1
            changes[last_use + 1] -= 1
    live_counts = changes.cumsum()

    costs, previous_cuts = np.zeros(count + 1), np.zeros(count + 1, int)
    for cut in range(1, count + 1):
        earliest = max(cut - _MAX_OPERATIONS, 0)
        previous_cuts[cut] = earliest + costs[earliest:cut].argmin()
        costs[cut] = costs[previous_cuts[cut]] + live_counts[cut] + _KERNEL_COST
    cuts = [count]
    while cuts[-1]:
        cuts.append(previous_cuts[cuts[-1]])
    return [operations[start:stop] for start, stop in itertools.pairwise(reversed(cuts))]


def assign_slots(nodes: list[Node], dtypes: list[np.dtype]) -> list[int]:
    """Return a distinct slot of the right dtype for each of `nodes`."""
    free = {
        dtype: iter([i for i, t in enumerate(dtypes) if t == dtype])
        for dtype in dict.fromkeys(dtypes)
    }
    return [next(free[node.dtype]) for node in nodes]


def bind_operations(operations: list[Node], values: dict[Node, Any]) -> None:
    """Trace `operations` on the scalars in `values`, and add their results to `values`."""
    for node in operations:
        operands = (
            a.dtype.type(a.value) if isinstance(a, Constant) else values[a] for a in node.operands
        )
        values[node] = node.primitive.bind(*operands, **node.parameters)


def stack_scalars(graph: ScalarGraph, get_value: Callable[[Node], Array], tile_size: int) -> Any:
    """Return the result of `graph`, given a function from a node to its values `(batch,)`."""

    @functools.cache
    def get_row(node: Scalar) -> Array:
        if isinstance(node, Constant):
            return jnp.full((1, tile_size), node.value, node.dtype)
        return lax.reshape(get_value(node), (1, tile_size))

    leaves = [
        lax.concatenate([get_row(node) for node in leaf.flat], 0).reshape(
            *leaf.shape[:-1], tile_size
        )
        for leaf in graph.results
    ]
    return jax.tree.unflatten(graph.result_structure, leaves)


def _launch(
    kernel: _Kernel, arrays: list[Array], tile_size: int, is_accelerator: bool
) -> list[Array]:
    """Return the outputs `(batch,)` of `kernel`, given `arrays (batch,)` for its inputs."""
    dtypes = kernel.slot_dtypes
    input_slots, output_slots = (assign_slots(a, dtypes) for a in (kernel.inputs, kernel.outputs))

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        # In any order of reduction, an element with inputs is the right operand at least once.
        values = {node: right[slot] for node, slot in zip(kernel.inputs, input_slots, strict=True)}
        bind_operations(kernel.operations, values)
        has_inputs, is_filled = lax.eq(right[-1], _INPUTS), lax.ne(right[-1], _EMPTY)
        state = [lax.select(is_filled, b, a) for a, b in zip(left, right, strict=True)]
        results: list[Any] = [*(values[node] for node in kernel.outputs), _RESULTS]
        for value, slot in zip(results, [*output_slots, -1], strict=True):
            state[slot] = lax.select(has_inputs, value, state[slot])
        return state

    zeros = {dtype: jnp.zeros((2, tile_size), dtype) for dtype in dict.fromkeys(dtypes)}
    operands = [*(zeros[dtype] for dtype in dtypes), jnp.full((2, tile_size), _INPUTS)]
    for array, slot in zip(arrays, input_slots, strict=True):
        operands[slot] = lax.broadcast(array, (2,))
    initial = [np.zeros((), operand.dtype) for operand in operands]
    reducer = KeyedReducer(make_graph_key(*kernel), combine)
    if is_accelerator:
        # For a plain reduction, XLA's GPU compiler also tries other kernels, at twice the time.
        reduced = lax.reduce_window(operands, initial, reducer, (2, 1), (1, 1), "VALID")
    else:
        reduced = lax.reduce(operands, initial, reducer, (0,))
    # StableHLO's search for unused results takes time exponential in the depth of the reducer.
    reduced = lax.optimization_barrier(reduced)
    return [reduced[slot].reshape(tile_size) for slot in output_slots]


def fuse[T](function: Callable[..., T], split: bool = False) -> Callable[..., T]:
    """Return `function` of `(..., batch)` arrays as fused kernels, which have no derivatives.

    `function` may use elementwise operations, static slices and loops of fixed length, but no
    arrays other than its arguments. Each fit must depend only on its own entries. If it is too
    large for one kernel, it is divided among several if `split`, and is otherwise not fused: on a
    CPU, several kernels spend their time on passing values to each other. A function with
    data-dependent control flow is never fused.
    """

    @jax.jit
    @functools.wraps(function)
    def call_fused(*arguments: Any) -> T:
        leaves = jax.tree.leaves(arguments)
        tile_size = leaves[0].shape[-1]
        try:
            graph = scalarize(function, *arguments)
        except DataDependentControlFlowError:
            return function(*arguments)
        kernels = _make_kernels(
            _split_operations(graph.operations) if split else [graph.operations],
            (node for result in graph.results for node in result.flat),
        )
        if not split and (
            len(graph.operations) > _MAX_OPERATIONS or len(kernels[0].slot_dtypes) > MAX_OPERANDS
        ):
            return function(*arguments)

        locations: dict[Node, tuple[Array, int]] = {}
        for leaf, nodes in zip(leaves, graph.inputs, strict=True):
            table = leaf.reshape(nodes.size, tile_size)
            locations |= {node: (table, index) for index, node in enumerate(nodes.flat)}
        computed: dict[Node, Array] = {}

        @functools.cache
        def get_value(node: Node) -> Array:
            return (
                computed[node] if node.primitive else lax.index_in_dim(*locations[node], 0, False)
            )

        for kernel in kernels:
            outputs = _launch(kernel, [get_value(node) for node in kernel.inputs], tile_size, split)
            computed.update(zip(kernel.outputs, outputs, strict=True))
        return stack_scalars(graph, get_value, tile_size)

    return call_fused


def fuse_pullback[T](function: Callable[..., T], split: bool) -> Callable[..., T]:
    """Return `function` with a fused reverse-mode derivative, and with no other derivatives.

    The pullback evaluates `function` again, for only the results that have cotangents.
    """

    def run_forward(*arguments: Any) -> tuple[T, Any]:
        leaves, structure = jax.tree.flatten(arguments)
        indices = [index for index, leaf in enumerate(leaves) if leaf.perturbed]
        values = [leaf.value for leaf in leaves]
        pullback = jax.tree_util.Partial(functools.partial(pull_back, structure, indices), values)
        return function(*jax.tree.unflatten(structure, values)), pullback

    def pull_back(structure: Any, indices: list[int], values: list[Array], cotangents: Any) -> Any:
        leaves = enumerate(jax.tree.leaves(cotangents))
        nonzero = {index: leaf for index, leaf in leaves if not isinstance(leaf, SymbolicZero)}

        def compute_cotangents(values: Sequence[Array], nonzero: dict[int, Array]) -> Any:
            def call(perturbed: dict[int, Array]) -> dict[int, Array]:
                merged = [perturbed.get(index, value) for index, value in enumerate(values)]
                results = jax.tree.leaves(function(*jax.tree.unflatten(structure, merged)))
                return {index: results[index] for index in nonzero}

            return jax.vjp(call, {index: values[index] for index in indices})[1](nonzero)[0]

        results = fuse(compute_cotangents, split)(values, nonzero)
        results, _ = unify_varying_axes((results, values))
        return jax.tree.unflatten(structure, [results.get(index) for index in range(len(values))])

    fused = jax.custom_vjp(function)
    fused.defvjp(
        run_forward, lambda pullback, cotangents: pullback(cotangents), symbolic_zeros=True
    )
    return fused
