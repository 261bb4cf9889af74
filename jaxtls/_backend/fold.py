"""A sequential loop over a few rows as one kernel, with each fit's state in registers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.fuse import assign_slots, bind_operations, make_graph_key, stack_scalars
from jaxtls._backend.reducers import KeyedReducer
from jaxtls._backend.scalarize import Node, scalarize

# The tag of an element of the reduction. The initial value, 0, is the empty state.
_ROW, _STATE, _OUT_OF_ORDER = np.int8(1), np.int8(2), np.int8(3)


def fold_rows[T](step: Callable[[T, Array], T], zeros: T, columns: list[Array]) -> tuple[T, Array]:
    """Apply `step(state, row (k, batch))` to each row of the `k` arrays `columns (batch, n)`.

    `zeros` is the initial state, which must be zero, and must have `k` entries with the dtype of
    the rows. `step` must meet the conditions of `fuse`, and must check the order of the rows
    if it depends on it by more than rounding.

    The loop is the reducer of a windowed reduction, which XLA's kernels apply to one row at a time.
    XLA does not promise that, so a mask `(batch,)` is also returned of any fits where it did not.
    """
    tile_size, row_count = columns[0].shape
    row = jax.ShapeDtypeStruct((len(columns), 1), columns[0].dtype)
    graph = scalarize(step, zeros, row)
    *state_inputs, row_inputs = graph.inputs
    old, new = (
        [node for leaf in leaves for node in leaf.flat] for leaves in (state_inputs, graph.results)
    )
    # An entry that `step` sets to a constant, such as a zero of a triangle, needs no slot.
    updates = {a: b for a, b in zip(old, new, strict=True) if isinstance(b, Node)}
    dtypes = [node.dtype for node in updates]
    row_slots = assign_slots(list(row_inputs.flat), dtypes)

    def combine(left: list[Array], right: list[Array]) -> list[Any]:
        values: dict[Node, Any] = {node: node.dtype.type(0) for node in old}
        values.update(zip(updates, left, strict=False))
        values.update(zip(row_inputs.flat, (right[slot] for slot in row_slots), strict=True))
        bind_operations(graph.operations, values)
        is_in_order = (right[-1] == _ROW) & (left[-1] != _ROW) & (left[-1] != _OUT_OF_ORDER)
        return [
            *(values[node] for node in updates.values()),
            lax.select(is_in_order, _STATE, _OUT_OF_ORDER),
        ]

    blank = {dtype: jnp.zeros_like(columns[0], dtype) for dtype in dict.fromkeys(dtypes)}
    operands = [*(blank[dtype] for dtype in dtypes), jnp.full_like(columns[0], _ROW, np.int8)]
    for slot, column in zip(row_slots, columns, strict=True):
        operands[slot] = column
    initial = [np.zeros((), operand.dtype) for operand in operands]
    key = make_graph_key([*old, *row_inputs.flat], graph.operations, [*updates, *updates.values()])
    reducer = KeyedReducer(("fold", len(columns), key), combine)
    reduced = lax.reduce_window(operands, initial, reducer, (1, row_count), (1, 1), "VALID")
    *results, tags = (array[:, 0] for array in lax.optimization_barrier(reduced))
    values = dict(zip(updates.values(), results, strict=True))
    return stack_scalars(graph, values.__getitem__, tile_size), tags != _STATE
