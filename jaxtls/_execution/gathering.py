"""The selection and reordering of rows and of results, on the host or on a device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.config import CPU
from jaxtls._core.arrays import AnyArray, get_namespace, to_host_array
from jaxtls._execution.evaluation import evaluate
from jaxtls._execution.job import Argument, Job

# The entries that a thread gathers at once.
_TAKE_LENGTH = 1 << 16


def _take_on_device(axis: int, tree: Any, indices: Array) -> Any:
    return jax.tree.map(lambda leaf: jnp.take(leaf, indices, axis, mode="clip"), tree)


def _take_on_host(array: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    """Return `array.take(indices, axis)`. Threads overlap the cache misses of a large one."""
    if len(indices) < 2 * _TAKE_LENGTH or indices.ndim > 1 or np.ma.isMaskedArray(array):
        return array.take(indices, axis, mode="clip")
    axis %= array.ndim
    result = np.empty((*array.shape[:axis], len(indices), *array.shape[axis + 1 :]), array.dtype)

    def copy_entries(start: int) -> None:
        entries, batch = slice(start, start + _TAKE_LENGTH), (slice(None),) * axis
        if array.flags.c_contiguous:
            result[*batch, entries] = array.take(indices[entries], axis, mode="clip")
        else:  # `take` would copy the whole array.
            result[*batch, entries] = array.swapaxes(0, axis)[indices[entries]].swapaxes(0, axis)

    with ThreadPoolExecutor(CPU.thread_count) as pool:
        list(pool.map(copy_entries, range(0, len(indices), _TAKE_LENGTH)))
    return result


def take_entries(tree: Any, indices: AnyArray, axis: int) -> Any:
    """Return the entries `indices` along `axis` of each leaf, in JAX if either is a JAX array."""
    if get_namespace(indices, *jax.tree.leaves(tree)) is np:
        return jax.tree.map(lambda leaf: _take_on_host(leaf, indices, axis), tree)
    return evaluate(_take_on_device, axis, tree, indices.astype(np.int32))


def take_rows(job: Job, name: str, argument: Argument, rows: AnyArray) -> AnyArray:
    """Return the `rows`, of any shape, of the argument `name`."""
    array = argument.array
    if isinstance(rows, jax.Array) and not isinstance(array, jax.Array):
        array = to_host_array(array, jax.dtypes.canonicalize_dtype(job.get_operand_dtype(name)))
    return take_entries(array, rows, -len(argument.axes))


def has_rows(job: Job, name: str, argument: Argument, row_count: int) -> bool:
    """Return whether the argument `name` has an entry for each row of the data."""
    is_data = name not in job.parameter_names or name in job.solver.row_parameters
    return (
        is_data and "r" in argument.axes and argument.array.shape[-len(argument.axes)] >= row_count
    )
