"""The chunk executor: host arrays of any size, in chunks of one shape, which compile once.

While one thread's chunk is fitted, the other threads copy theirs. The threads also divide the dense
work, which one XLA program would run on one core.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtls._backend.config import KernelConfig, get_default_config
from jaxtls._execution.evaluation import evaluate, run_on_host
from jaxtls._execution.job import RECORD_OPERANDS, CodePath, Job, Shape, get_batch_shape, get_shapes
from jaxtls._execution.plan import Plan, make_chunk_plan, make_traced_plan
from jaxtls._execution.progress import track_progress
from jaxtls._execution.readers import WindowReader
from jaxtls._execution.row_partition import RowPartition, select_record_operands
from jaxtls._execution.shared_design import sample_fits
from jaxtls._execution.staging import allocate_aligned, stage_array
from jaxtls._execution.transforms import run_design, run_primal
from jaxtls._solvers.shared_design import SharedDesign
from jaxtls._statistics.accumulator import Accumulator
from jaxtls._windows.series import WINDOW_ROWS

type HostOperands = dict[str, np.ndarray]
type _Fits = slice | np.ndarray
type _Padding = tuple[int, int]

# Marked fits are refitted in groups of this fraction of the batch, which compile once.
_REFIT_GROUP_COUNT = 32
_MIN_REFIT_RECORDS = 16


def _call_staged(
    function: Callable[..., Any],
    plan: Plan,
    operands: HostOperands,
    padding: _Padding,
    *extras: Any,
    batch_padding: int = 0,
) -> Any:
    """Return `function(plan, operands, *extras)`, with the paddings of `stage_array`."""
    chunk_bytes = (plan.config or get_default_config()).chunk_bytes
    with contextlib.ExitStack() as stack:
        staged = {}
        for name, array in operands.items():
            dtype = plan.job.get_operand_dtype(name)
            rows = padding if name in RECORD_OPERANDS else (0, 0)
            fits = batch_padding if len(array) > 1 else 0
            staged[name] = stack.enter_context(stage_array(array, dtype, rows, fits, chunk_bytes))
        return run_on_host(function, plan, staged, *extras)


def _select_fits(operands: HostOperands, batch_shape: Shape, fits: _Fits) -> HostOperands:
    """Return the operands of some `fits` of the flattened batch, without a copy if possible."""

    def select(array: np.ndarray) -> np.ndarray:
        operand_batch, core_shape = array.shape[:-2], array.shape[-2:]
        if math.prod(operand_batch) == 1:
            return array.reshape(1, *core_shape)
        if operand_batch == batch_shape:
            with contextlib.suppress(ValueError):
                return array.reshape(-1, *core_shape, copy=False)[fits]
        indices = np.unravel_index(np.r_[fits], batch_shape)
        return array[tuple(i % size for i, size in zip(indices, operand_batch, strict=True))]

    return {name: select(array) for name, array in operands.items()}


class _Parts(NamedTuple):
    """The row ranges of the chunks. Each part fills a range of the results' first core axis."""

    partition: RowPartition
    halo: _Padding
    result_length: int  # of that axis
    get_context: Callable[[int], HostOperands]

    def select(self, operands: HostOperands, part: int) -> tuple[HostOperands, _Padding]:
        """Return the operands of `part`, and the rows that it lacks at each end of the record."""
        start = part * self.partition.part_length - self.halo[0]
        stop = (part + 1) * self.partition.part_length + self.halo[1]
        records = select_record_operands(operands)
        rows = {name: array[..., max(start, 0) : stop, :] for name, array in records.items()}
        padding = max(-start, 0), max(stop - self.partition.row_count, 0)
        return operands | rows | self.get_context(part), padding


@dataclasses.dataclass(frozen=True)
class _ChunkedBatch:
    """The operands of a job, from which tasks select some fits and a part of their rows."""

    job: Job
    config: KernelConfig | None
    operands: HostOperands
    row_padding: int = 0
    parts: _Parts | None = None
    shared: SharedDesign | None = None

    @property
    def batch_shape(self) -> Shape:
        return get_batch_shape(get_shapes(self.operands))

    def solve(self, fits: _Fits | None, part: int = 0, batch_padding: int = 0) -> Any:
        """Return the results of one chunk as read-only arrays. `fits=None` keeps the batch axes."""
        operands, padding = self.operands, (0, self.row_padding)
        if self.parts:
            operands, padding = self.parts.select(operands, part)
        if fits is not None:
            operands = _select_fits(operands, self.batch_shape, fits)
        plan = make_traced_plan(self.job, self.config, get_shapes(operands))
        if self.shared is not None:
            plan = dataclasses.replace(plan, shares_design=True)
        results = _call_staged(
            run_primal, plan, operands, padding, self.shared, batch_padding=batch_padding
        )
        if batch_padding:
            return jax.tree.map(lambda leaf: np.asarray(leaf)[:-batch_padding], results)
        return jax.tree.map(np.asarray, results)

    def run_tasks(self, tasks: Sequence[tuple[_Fits, int]], results: Any = None) -> Any:
        """Solve each `(fits, part)`, and write it to `results (fits, ...)` or to new arrays."""
        config, parts = self.config or get_default_config(), self.parts
        # The setting of `jax.default_device` is thread-local.
        device = jax.config.jax_default_device

        def solve_task(task: tuple[_Fits, int]) -> Any:
            with jax.default_device(device):
                return self.solve(*task)

        def allocate(leaf: np.ndarray) -> np.ndarray:
            core_shape = (parts.result_length, *leaf.shape[2:]) if parts else leaf.shape[1:]
            return allocate_aligned((math.prod(self.batch_shape), *core_shape), leaf.dtype)

        def store(fits: _Fits, part: int, chunk: Any) -> None:
            for target, values in zip(
                jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True
            ):
                if parts:
                    target = target[:, part * values.shape[1] :][:, : values.shape[1]]
                    values = values[:, : target.shape[1]]
                target[fits] = values

        with ThreadPoolExecutor(config.thread_count) as pool:
            chunks = pool.map(solve_task, tasks, buffersize=config.thread_count + 1)
            with contextlib.closing(chunks):  # type: ignore[type-var]
                # The progress bar starts after the first chunk, which includes the compilation.
                first = next(chunks)
                results = jax.tree.map(allocate, first) if results is None else results
                pairs = zip(tasks, itertools.chain([first], chunks), strict=True)
                for task, chunk in track_progress(pairs, len(tasks), config.progress_delay_seconds):
                    store(*task, chunk)
        return results

    def refit(self, results: Any, needs_fallback: np.ndarray | None, max_group_size: int) -> Any:
        """Overwrite the fast path's `results` where `needs_fallback`, by the complete code path."""
        if needs_fallback is None or not needs_fallback.any():
            return results
        fit_count, batch_rank = math.prod(self.batch_shape), len(self.batch_shape)
        needs_fallback = needs_fallback.reshape(fit_count, -1)
        tasks: list[tuple[_Fits, int]]
        if self.parts:
            assert self.job.reader.windows is not None
            fits, windows = np.nonzero(needs_fallback)
            pairs = np.stack([fits, windows // len(self.job.reader.windows.end_rows)], axis=1)
            tasks = [(slice(fit, fit + 1), part) for fit, part in np.unique(pairs, axis=0).tolist()]
        else:
            minimum = 1 if self.job.reader.windows else _MIN_REFIT_RECORDS
            size = min(max(fit_count // _REFIT_GROUP_COUNT, minimum), max_group_size)
            is_marked = needs_fallback.any(axis=1)
            marked = np.flatnonzero(is_marked)
            # Unmarked fits, which are cheap, pad the last group.
            padded = np.concatenate([marked, np.flatnonzero(~is_marked), marked])
            tasks = [(padded[start : start + size], 0) for start in range(0, len(marked), size)]
        complete = dataclasses.replace(
            self,
            job=self.job.with_code_path(CodePath.COMPLETE),
            config=self.config and dataclasses.replace(self.config, fallback_group_count=4),
        )
        flattened = jax.tree.map(
            lambda a: a.reshape(fit_count, *a.shape[batch_rank:], copy=False), results
        )
        complete.run_tasks(tasks, flattened)
        return results


def refit_marked(
    plan: Plan, operands: HostOperands, results: Any, needs_fallback: np.ndarray
) -> Any:
    """Return a copy of the fast path's `results`, refitted where `needs_fallback` is true."""
    batch = _ChunkedBatch(plan.job, plan.config, operands)
    return batch.refit(
        jax.tree.map(np.array, results), needs_fallback, math.prod(batch.batch_shape)
    )


def _solve_batch(plan: Plan, job: Job, operands: HostOperands, parts: _Parts | None = None) -> Any:
    """Return the results of `job`, which is the plan's own or one step of its row partition."""
    layout, is_deferred = plan.chunks, plan.defers_fallback and job.solver.has_fast_path
    assert layout is not None
    job = job.with_code_path(CodePath.FAST) if is_deferred else job
    batch = _ChunkedBatch(job, plan.config, operands, layout.row_padding, parts)
    batch_shape = batch.batch_shape
    fit_count = math.prod(batch_shape)
    if fit_count <= layout.chunk_size and not parts:
        results = jax.tree.map(np.array, batch.solve(None, batch_padding=layout.batch_padding))
    else:
        if plan.shares_design and not parts:
            sample = _select_fits(operands, batch_shape, sample_fits(fit_count))
            design_plan = make_traced_plan(job, plan.config, get_shapes(sample))
            batch = dataclasses.replace(
                batch, shared=_call_staged(run_design, design_plan, sample, (0, 0))
            )
        part_indices = range(parts.partition.part_count if parts else 1)
        results = batch.run_tasks(
            list(itertools.product(layout.get_slices(fit_count), part_indices))
        )
        results = jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[1:]), results)
    return batch.refit(*results, layout.chunk_size) if is_deferred else results  # type: ignore[call-arg]


def run_chunks(plan: Plan, operands: HostOperands) -> Any:
    """Return the job's results as NumPy arrays."""
    assert plan.chunks is not None
    partition = plan.chunks.row_partition
    if partition is None:
        return _solve_batch(plan, plan.job, operands)

    def accumulate(job: Job, rows: HostOperands) -> tuple[Accumulator, Accumulator]:
        parts = _Parts(partition, (0, 0), partition.part_count, lambda part: {})
        return evaluate(RowPartition.merge_parts, partition, _solve_batch(plan, job, rows, parts))

    def solve_record(job: Job, operands: HostOperands) -> Any:
        return run_chunks(make_chunk_plan(job, plan.config, get_shapes(operands)), operands)

    def solve_windows(job: Job, preceding: Accumulator | None) -> Any:
        def get_context(part: int) -> HostOperands:
            return partition.get_context(part, preceding, batch_rank)

        windows, batch_rank = partition.windows, operands["y"].ndim - 2
        assert windows is not None
        if not windows.is_selection:
            parts = _Parts(partition, partition.halo, len(windows.end_rows), get_context)
            return _solve_batch(plan, job, operands, parts)
        table, indices = partition.divide_selection(operands[WINDOW_ROWS].ravel())
        reader = WindowReader(
            job.reader.column_count, windows._replace(end_rows=range(table.shape[1]))
        )
        table = table.reshape(len(table), *[1] * batch_rank, -1, 1)
        parts = _Parts(
            partition,
            partition.halo,
            table.size,
            lambda i: get_context(i) | {WINDOW_ROWS: table[i]},
        )
        results = _solve_batch(plan, dataclasses.replace(job, reader=reader), operands, parts)
        return jax.tree.map(lambda leaf: leaf.take(indices, batch_rank), results)

    return partition.solve(operands, accumulate, solve_record, solve_windows)
