"""The shard executor: each device runs a job on its own shard of the operands.

Only accumulators and the halos of windows move between devices.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jaxtls._execution.job import (
    RECORD_OPERANDS,
    Job,
    Operands,
    get_batch_shape,
    get_fill_value,
    get_shapes,
)
from jaxtls._execution.row_partition import RowPartition, select_record_operands
from jaxtls._statistics.accumulator import Accumulator

# The mesh axes over which one axis of an array is sharded.
type AxisNames = tuple[str, ...]
# Runs a job on the operands of one device.
type RunJob = Callable[[Job, Operands], Any]

# A record with fewer rows per device is more likely one entry of a `vmap` than sharded itself.
_MIN_SHARD_ROWS = 256


def _gather_invariant(value: Array, names: AxisNames, axis: int) -> Array:
    """Gather `axis` of length 1 from all devices, by a sum, which JAX knows to be replicated."""
    shape = (lax.axis_size(names), *[1] * (value.ndim - axis - 1))
    is_local = lax.broadcasted_iota(np.int32, shape, 0) == lax.axis_index(names)
    return lax.psum(jnp.where(is_local, value, jnp.zeros_like(value)), names).astype(value.dtype)


def _exchange_halo(array: Array, halo: tuple[int, int], names: AxisNames) -> Array:
    """Extend the rows of `array` with those of the neighboring devices, or NaN at the ends."""
    device_count, index, (before, after) = lax.axis_size(names), lax.axis_index(names), halo

    def shift(rows: Array, offset: int) -> Array:
        pairs = [(i, i + offset) for i in range(device_count) if 0 <= i + offset < device_count]
        received = lax.ppermute(rows, names, pairs) if rows.size else rows
        has_neighbor = (index - offset >= 0) & (index - offset < device_count)
        return jnp.where(has_neighbor, received, get_fill_value(rows.dtype))

    last_rows, first_rows = array[..., array.shape[-2] - before :, :], array[..., :after, :]
    return jnp.concatenate([shift(last_rows, 1), array, shift(first_rows, -1)], axis=-2)


def _run_row_shard(
    run: RunJob, partition: RowPartition, names: AxisNames, operands: Operands
) -> Any:
    """Return the results on one device, if the rows are sharded over the mesh axes `names`."""
    batch_rank = operands["y"].ndim - 2

    def accumulate(job: Job, rows: Operands) -> tuple[Accumulator, Accumulator]:
        gather = functools.partial(_gather_invariant, names=names, axis=batch_rank)
        return partition.merge_parts(jax.tree.map(gather, run(job, rows)))

    def solve_windows(job: Job, preceding: Accumulator | None) -> Any:
        extended = {
            name: _exchange_halo(array.astype(job.get_operand_dtype(name)), partition.halo, names)
            for name, array in select_record_operands(operands).items()
            if partition.is_sliding
        }
        context = partition.get_context(lax.axis_index(names), preceding, batch_rank)
        return run(job, operands | extended | context)

    return partition.solve(operands, accumulate, run, solve_windows)


class ShardLayout(NamedTuple):
    """The mesh axes over which a job's batch axes and rows are sharded."""

    job: Job
    batch_axes: tuple[AxisNames, ...]
    row_axes: AxisNames = ()
    row_partition: RowPartition | None = None

    @classmethod
    def from_specs(
        cls, job: Job, operands: Mapping[str, Any], mesh: Any, specs: Mapping[str, Any]
    ) -> ShardLayout:
        """Follow the operands' `specs` as far as `job` allows. Columns are never sharded."""
        batch_shape, used_names = get_batch_shape(get_shapes(operands)), set[str]()
        largest_first = sorted(operands, key=lambda name: -math.prod(operands[name].shape))

        def count_devices(names: AxisNames) -> int:
            return math.prod(mesh.shape[name] for name in names)

        def assign_axes(axis: int, length: int, candidates: Iterable[str]) -> AxisNames:
            """Take the unused mesh axes of the first of the operands `candidates` that has any."""
            for operand in candidates:
                entry = (*specs[operand], *[None] * (axis + 1))[axis]
                names = (entry,) if isinstance(entry, str) else tuple(entry or ())
                count = count_devices(names)
                if count > 1 and length % count == 0 and used_names.isdisjoint(names):
                    used_names.update(names)
                    return names
            return ()

        batch_axes = [assign_axes(axis, n, largest_first) for axis, n in enumerate(batch_shape)]
        row_operands = [name for name in largest_first if name in job.reader.row_operands]
        row_count = operands[row_operands[0]].shape[-2] if row_operands else 0
        if row_axes := assign_axes(len(batch_shape), row_count, row_operands):
            partition = RowPartition.from_job(job, row_count // count_devices(row_axes), row_count)
            is_selection = job.reader.windows and job.reader.windows.is_selection
            is_even = partition and partition.part_length * count_devices(row_axes) == row_count
            if is_even and not is_selection:
                return cls(job, tuple(batch_axes), row_axes, partition)
            # The job needs whole records, so shard a batch axis over those devices instead.
            for axis, length in enumerate(batch_shape):
                if length % count_devices(batch_axes[axis] + row_axes) == 0:
                    batch_axes[axis] += row_axes
                    break
        return cls(job, tuple(batch_axes))

    @classmethod
    def infer(cls, job: Job, operands: Operands, mesh: Any) -> ShardLayout:
        """Return the layout at trace time, when only Explicit axes are in the operands' types.

        Auto axes are assumed to shard the first batch axis that they divide, or else long rows.
        """

        def infer_spec(array: Array) -> Any:
            if mesh.explicit_axes:
                return jax.typeof(array).sharding.spec
            *batch_shape, row_count, _ = array.shape
            lengths = [*batch_shape, row_count if row_count >= _MIN_SHARD_ROWS * mesh.size else 1]
            return [None if length % mesh.size else mesh.axis_names for length in lengths]

        specs = {name: infer_spec(array) for name, array in operands.items()}
        return cls.from_specs(job, operands, mesh, specs)

    @property
    def is_sharded(self) -> bool:
        return any(self.batch_axes) or bool(self.row_axes)

    @property
    def result_spec(self) -> PartitionSpec:
        window_axes = (self.row_axes,) if self.row_partition and self.row_partition.windows else ()
        return PartitionSpec(*(names or None for names in self.batch_axes + window_axes))

    def get_operand_specs(self, operands: Mapping[str, Any]) -> dict[str, PartitionSpec]:
        """Return the sharding that each of `operands` must have."""

        def get_spec(name: str, shape: tuple[int, ...]) -> PartitionSpec:
            axes = (*self.batch_axes, self.row_axes if name in RECORD_OPERANDS else (), ())
            pairs = zip(axes, shape, strict=True)
            return PartitionSpec(*(names if names and n > 1 else None for names, n in pairs))

        return {name: get_spec(name, array.shape) for name, array in operands.items()}

    def run_shard(self, run: RunJob, operands: Operands) -> Any:
        """Return the results on one device."""
        if self.row_partition is None:
            return run(self.job, operands)
        return _run_row_shard(run, self.row_partition, self.row_axes, operands)

    def map_shards(self, run: RunJob, operands: Operands, mesh: Any) -> Any:
        """Return the results on all devices of `mesh`."""
        specs, run_shard = self.get_operand_specs(operands), functools.partial(self.run_shard, run)
        with jax.sharding.use_abstract_mesh(mesh):
            operands = jax.reshard(operands, specs) if mesh.explicit_axes else operands
            if not self.is_sharded:
                # A `vmap` may have taken every mesh axis, which `shard_map` rejects.
                return self.with_auto_axes(run_shard, mesh)(operands)
            return jax.shard_map(run_shard, in_specs=(specs,), out_specs=self.result_spec)(operands)

    def with_auto_axes(self, function: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
        """Return `function`, which computes the results, with Explicit axes hidden from it."""
        if not mesh.explicit_axes:
            return function
        return jax.sharding.auto_axes(function, out_sharding=self.result_spec)


def _make_sharding_rule(
    job: Job, names: list[str], mesh: Any, arguments: list[Any], results: list[Any]
) -> tuple[str, dict[str, int]]:
    """Return the rule for `custom_partitioning`, in which axes with one label share a sharding."""
    operands = dict(zip(names, arguments, strict=True))
    unique_labels = (f"own{i}" for i in itertools.count())
    batch_shape = get_batch_shape(get_shapes(operands))
    windows = job.reader.windows
    end_rows = windows.end_rows if windows and not windows.is_selection else range(0)
    # Windows are sharded like their rows if each corresponds to the same number of rows.
    is_regular = end_rows and len(end_rows) * end_rows.step == operands["y"].shape[-2]
    step = end_rows.step if is_regular else 0

    def label_axes(array: Any, row_label: str | None) -> str:
        labels = [
            f"batch{axis}" if array.shape[axis] == length else next(unique_labels)
            for axis, length in enumerate(batch_shape)
        ]
        labels += [row_label] if row_label else []
        return " ".join([*labels, *(next(unique_labels) for _ in array.shape[len(labels) :])])

    row_label = "(rows step)" if step > 1 else "rows"
    inputs = (
        label_axes(a, row_label if k in RECORD_OPERANDS else None) for k, a in operands.items()
    )
    outputs = (label_axes(result, "rows" if step else None) for result in results)
    return f"{', '.join(inputs)} -> {', '.join(outputs)}", {"step": step} if step > 1 else {}


def run_shards(run: RunJob, job: Job, operands: Operands, mesh: Any) -> Any:
    """Return `run(job, operands)` on `mesh`, without derivatives.

    For Auto axes, the layout is chosen once the compiler has propagated the shardings.
    """
    if mesh.explicit_axes:
        return ShardLayout.infer(job, operands, mesh).map_shards(run, operands, mesh)
    names = list(operands)

    def name_arrays(arrays: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(names, arrays, strict=True))

    def partition(mesh: Any, arguments: Any, results: Any) -> tuple[Any, ...]:
        types = name_arrays(arguments)
        specs = {name: array.sharding.spec for name, array in types.items()}
        layout = ShardLayout.from_specs(job, types, mesh, specs)
        return (
            mesh,
            lambda *arrays: layout.run_shard(run, name_arrays(arrays)),
            jax.tree.map(lambda _: NamedSharding(mesh, layout.result_spec), results),
            tuple(NamedSharding(mesh, spec) for spec in layout.get_operand_specs(types).values()),
        )

    # `custom_partitioning` rejects constants, unless they are inside a `jit`.
    partitioned = custom_partitioning(
        lambda *arrays: jax.jit(run, static_argnums=0)(job, name_arrays(arrays))
    )
    rule = functools.partial(_make_sharding_rule, job, names)
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned(*operands.values())
