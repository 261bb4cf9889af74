"""The entry point of execution: plan a job, and pass it to the plan's executor."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxtls._backend.config import get_default_device
from jaxtls._core.arrays import AnyArray, get_namespace, to_host_array
from jaxtls._core.programs import jit_with_eviction
from jaxtls._core.validation import broadcast_batch_shapes
from jaxtls._execution.chunking import HostOperands, refit_marked, run_chunks
from jaxtls._execution.job import Argument, CodePath, Job, Shape, insert_missing_axes
from jaxtls._execution.plan import Executor, Plan, make_chunk_plan, make_plan
from jaxtls._execution.readers import WindowReader
from jaxtls._execution.single_fit import run_single_fit
from jaxtls._execution.transforms import run_traced

_logger = logging.getLogger("jaxtls")

type _Axes = tuple[tuple[str, str], ...]


def _get_operand_shape(argument: Argument, batch_rank: int) -> Shape:
    """Return the shape `(..., rows, columns)` that `_to_operands` gives `argument`."""
    batch_shape = argument.batch_shape
    sizes = dict(zip(argument.axes, argument.array.shape[len(batch_shape) :], strict=True))
    padding = (1,) * (batch_rank - len(batch_shape))
    return *padding, *batch_shape, sizes.get("r") or 1, sizes.get("c", 1)


def _to_operands(arrays: Mapping[str, AnyArray], axes: _Axes) -> dict[str, AnyArray]:
    """Give each array a row axis, a column axis and equally many batch axes, without a copy."""
    batch_rank = max(arrays[name].ndim - len(core_axes) for name, core_axes in axes)
    operands = {}
    for name, core_axes in axes:
        array = insert_missing_axes(arrays[name], core_axes)
        array = array[(None,) * (batch_rank + 2 - array.ndim)]
        if array.shape[-2] == 0:
            # A record without rows is fitted as one NaN row.
            array = get_namespace(array).full((*array.shape[:-2], 1, array.shape[-1]), np.nan)
        operands[name] = array
    return operands


def _to_host_operands(arrays: Mapping[str, AnyArray], axes: _Axes) -> HostOperands:
    return _to_operands({name: np.asanyarray(array) for name, array in arrays.items()}, axes)


def _to_device(results: Any, arrays: Mapping[str, AnyArray]) -> Any:
    """Put `results` on the default device. As in JAX, they are committed if any of `arrays` is."""
    is_committed = any(isinstance(a, jax.Array) and a.committed for a in arrays.values())
    return jax.device_put(results, get_default_device() if is_committed else None)


@jit_with_eviction
def _run_compiled(static: tuple[Plan, _Axes], arrays: dict[str, Array]) -> Any:
    plan, axes = static
    return run_traced(plan, _to_operands(arrays, axes))


def _run_with_deferred_fallback(plan: Plan, axes: _Axes, arrays: dict[str, AnyArray]) -> Any:
    fast_plan = dataclasses.replace(plan, job=plan.job.with_code_path(CodePath.FAST))
    results, needs_fallback = _run_compiled((fast_plan, axes), arrays)
    if needs_fallback is None or not (mask := np.asarray(needs_fallback)).any():
        return results
    return _to_device(refit_marked(plan, _to_host_operands(arrays, axes), results, mask), arrays)


def execute(job: Job, arguments: Mapping[str, Argument]) -> Any:
    """Return the results of `job` for every fit of the batch, as JAX arrays if any argument is."""
    batch_shapes = {name: argument.batch_shape for name, argument in arguments.items()}
    batch_rank = len(broadcast_batch_shapes(batch_shapes))
    shapes = {
        name: _get_operand_shape(argument, batch_rank) for name, argument in arguments.items()
    }
    if isinstance(job.reader, WindowReader):
        reader = dataclasses.replace(job.reader, windows=job.reader.windows.clamp(shapes["y"][-2]))
        job = dataclasses.replace(job, reader=reader)
    arrays = {name: argument.array for name, argument in arguments.items()}
    axes = tuple((name, argument.axes) for name, argument in arguments.items())
    plan, returns_numpy = make_plan(job, arrays, shapes), get_namespace(*arrays.values()) is np
    _logger.debug("%s", plan)

    if plan.executor is Executor.SINGLE_FIT:
        if (result := run_single_fit(job, _to_operands(arrays, axes))) is not None:
            return result
        plan = make_chunk_plan(job, plan.config, shapes)
        _logger.debug("%s", plan)
    if plan.executor is Executor.CHUNKS:
        results = run_chunks(plan, _to_host_operands(arrays, axes))
        return results if returns_numpy else _to_device(results, arrays)
    for name, array in arrays.items():
        if not isinstance(array, jax.Array):
            arrays[name] = to_host_array(array, job.get_operand_dtype(name))
    if plan.defers_fallback:
        return _run_with_deferred_fallback(plan, axes, arrays)
    return _run_compiled((plan, axes), arrays)
