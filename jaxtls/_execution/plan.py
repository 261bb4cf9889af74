"""The planner: every choice of executor and of partitioning, as one immutable value."""

import contextlib
import enum
import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxtls._backend.config import CPU, KernelConfig, get_default_config, get_default_device
from jaxtls._execution.chunk_sizes import ChunkLayout, make_chunk_layout, needs_threads
from jaxtls._execution.job import Job, Shapes, get_batch_shape, get_shapes


class Executor(enum.Enum):
    """The strategies for running a job."""

    TRACED = enum.auto()  # one XLA program, which is part of any program of the caller's
    SHARDS = enum.auto()  # that program on each device of a mesh
    CHUNKS = enum.auto()  # that program on chunks of host arrays, in threads
    SINGLE_FIT = enum.auto()  # LAPACK and Python floats, without XLA


@dataclass(frozen=True)
class Plan:
    """How to run `job`. It is a function of the job and of the types of the operands only."""

    job: Job
    executor: Executor
    # None selects the configuration of the platform that the program is compiled for.
    config: KernelConfig | None = None
    # X is factored once for all fits.
    shares_design: bool = False
    # The host reads `needs_fallback`, so the code for rare fits is compiled only if one occurs.
    defers_fallback: bool = False
    mesh: Any = None  # for `SHARDS`
    chunks: ChunkLayout | None = None  # for `CHUNKS`

    def __str__(self) -> str:
        names = "config", "shares_design", "defers_fallback", "mesh", "chunks"
        choices = (f", {name}={value}" for name in names if (value := getattr(self, name)))
        return f"{type(self.job.solver).__name__}: {self.executor.name}{''.join(choices)}"


# Unlike a context variable, this is part of the key of JAX's caches.
_overrides = jax.make_user_context((None, None))


@contextlib.contextmanager
def override_plan(
    *, config: KernelConfig | None = None, executor: Executor | None = None
) -> Generator[None]:
    """Force the `config`, the `executor` or both in this thread, for tests and benchmarks."""
    outer_config, outer_executor = _overrides.value
    with _overrides((config or outer_config, executor or outer_executor)):
        yield


def _can_share_design(job: Job, shapes: Shapes, config: KernelConfig | None) -> bool:
    """Return whether one X serves enough fits of a single output."""
    if not (job.reads_plain_records and job.solver.summary_solver):
        return False
    *x_batch_shape, row_count, regressor_count = shapes["X"]
    if math.prod(x_batch_shape) > 1 or shapes["y"][-1] > 1:
        return False
    saved_products = (math.prod(get_batch_shape(shapes)) - 1) * row_count * regressor_count**2
    return saved_products >= max((config or CPU).min_shared_design_products, 1)


def _can_defer_fallback(job: Job) -> bool:
    """Return whether the fast path is likely to suffice. Partial windows are rank deficient."""
    windows = job.reader.windows
    return job.solver.has_fast_path and not (windows and windows.has_partial_windows)


def _is_small_single_fit(job: Job, shapes: Shapes, config: KernelConfig) -> bool:
    if not (job.reads_plain_records and job.solver.summary_solver and job.solver.has_fast_path):
        return False
    m = job.reader.column_count
    return (
        all(math.prod(shape[:-2]) == 1 for shape in shapes.values())
        and m <= config.max_single_fit_columns
        and shapes["y"][-2] * m <= config.max_single_fit_values
    )


def _find_mesh(arrays: Mapping[str, Any]) -> Any:
    """Return the mesh of `arrays`, or None if they are on one device or inside a `shard_map`."""
    sharded = (array for array in arrays.values() if isinstance(array, jax.Array))
    meshes = [jax.typeof(array).sharding.mesh for array in sharded]
    for mesh in [jax.sharding.get_abstract_mesh(), *meshes]:
        if mesh.manual_axes:
            return None
        if mesh.explicit_axes or mesh.size > 1:
            return mesh
    return None


def _are_in_host_memory(arrays: Mapping[str, Any]) -> bool:
    """Return whether `arrays` are concrete, and JAX would run them on a default CPU device."""
    jax_arrays = [array for array in arrays.values() if isinstance(array, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in jax_arrays):
        return False
    device = get_default_device()
    return device.platform == "cpu" and all(
        not array.committed or array.devices() == {device} for array in jax_arrays
    )


def make_traced_plan(
    job: Job, config: KernelConfig | None, shapes: Shapes, mesh: Any = None
) -> Plan:
    """Return the plan for operands of `shapes` inside a program: a chunk, a shard or a `vmap`."""
    if mesh is not None:
        return Plan(job, Executor.SHARDS, config, mesh=mesh)
    return Plan(job, Executor.TRACED, config, _can_share_design(job, shapes, config))


def make_chunk_plan(
    job: Job, config: KernelConfig | None, shapes: Shapes, is_zero_copy: bool = False
) -> Plan:
    """Return the plan for host operands of `shapes`, which are JAX buffers if `is_zero_copy`."""
    shares_design = _can_share_design(job, shapes, config)
    layout = make_chunk_layout(
        job, config or get_default_config(), shapes, shares_design, is_zero_copy
    )
    return Plan(
        job, Executor.CHUNKS, config, shares_design, _can_defer_fallback(job), chunks=layout
    )


def make_plan(job: Job, arrays: Mapping[str, Any], shapes: Shapes) -> Plan:
    """Return the plan for the caller's `arrays`, whose operands have these `shapes`."""
    config, executor = _overrides.value
    has_jax_array = any(isinstance(array, jax.Array) for array in arrays.values())
    mesh = _find_mesh(arrays) if has_jax_array else None
    is_on_host = mesh is None and _are_in_host_memory(arrays)
    config = config or (CPU if is_on_host else None)

    # The possible executors, best first.
    if not has_jax_array:
        is_small = _is_small_single_fit(job, shapes, config or get_default_config())
        candidates = [Executor.SINGLE_FIT] * is_small + [Executor.CHUNKS]
    elif not is_on_host:
        candidates = [Executor.TRACED if mesh is None else Executor.SHARDS]
    elif needs_threads(job, config or CPU, shapes):
        candidates = [Executor.CHUNKS, Executor.TRACED]
    else:
        candidates = [Executor.TRACED, Executor.CHUNKS]
    if executor not in (None, *candidates):
        names = [candidate.name for candidate in candidates]
        raise ValueError(f"Executor {executor.name} cannot run this call. Use one of {names}.")

    match executor or candidates[0]:
        case Executor.SINGLE_FIT:
            return Plan(job, Executor.SINGLE_FIT, config)
        case Executor.CHUNKS:
            return make_chunk_plan(job, config, shapes, is_zero_copy=has_jax_array)
        case _:
            plan = make_traced_plan(job, config, shapes, mesh)
            return replace(plan, defers_fallback=is_on_host and _can_defer_fallback(job))


def remake_traced_plan(job: Job, config: KernelConfig | None, operands: Mapping[str, Any]) -> Plan:
    """Return `make_traced_plan` for traced `operands`, on their mesh if they have one."""
    return make_traced_plan(job, config, get_shapes(operands), _find_mesh(operands))
