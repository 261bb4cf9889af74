"""A job whose rows are divided into equal parts: chunks of a host array, or shards.

Each part is accumulated. A record is then fitted from the merge of all the accumulators. The
windows of a part are fitted from its rows, a halo of its neighbors' rows, and the merge of the
accumulators before it.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.loops import unify_varying_axes
from jaxtls._core.arrays import AnyArray, get_namespace, use_standard_promotion
from jaxtls._core.integers import ceil_divide, round_up, round_up_to_bucket
from jaxtls._execution.job import RECORD_OPERANDS, ROW_BOUNDS, Job, insert_missing_axes
from jaxtls._execution.readers import (
    PRECEDING_PREFIX,
    STORED_PREFIX,
    AccumulatorReader,
    RecordReader,
    WindowReader,
)
from jaxtls._solvers.streaming import AccumulatePart
from jaxtls._statistics.accumulator import (
    MAX_ROW_COUNT,
    Accumulator,
    get_named_fields,
)
from jaxtls._statistics.blocks import Block, merge_blocks
from jaxtls._windows.series import ELAPSED, HALFLIFE, SEGMENT_OFFSETS, Windows

# Fewer selected windows in a part are padded to this many, so that they share a program.
_MIN_SLOT_COUNT = 16

# The last segment of a part, and whether it starts before the part.
type _Part = tuple[Block, Array]


def _to_operands(prefix: str, accumulator: Accumulator) -> dict[str, AnyArray]:
    """Return the fields of `accumulator`, which has its batch axes first, as operands."""
    fields = get_named_fields(prefix, accumulator)
    return {name: insert_missing_axes(*field) for name, field in fields.items()}


def select_record_operands[T](operands: Mapping[str, T]) -> dict[str, T]:
    """Return the entries of `operands` whose rows are partitioned."""
    return {name: value for name, value in operands.items() if name in RECORD_OPERANDS}


class RowPartition(NamedTuple):
    """A `job` on `row_count` rows, divided into parts of `part_length` rows."""

    job: Job
    part_length: int
    row_count: int

    @classmethod
    def from_job(cls, job: Job, part_length: int, row_count: int) -> RowPartition | None:
        """Return None if `job` needs whole records. A part is lengthened to suit any windows."""
        if job.reads_plain_records:
            return cls(job, part_length, row_count)
        windows = job.reader.windows
        if not (windows and windows.end_rows) or job.reader.taps:
            return None
        part_length = round_up(max(part_length, windows.size or 0), windows.end_rows.step)
        return cls(job, part_length, row_count)

    @property
    def part_count(self) -> int:
        return ceil_divide(self.row_count, self.part_length)

    @property
    def windows(self) -> Windows | None:
        return self.job.reader.windows

    @property
    def is_sliding(self) -> bool:
        return self.windows is not None and self.windows.size is not None

    @property
    def halo(self) -> tuple[int, int]:
        """The number of rows before and after a part that its windows include."""
        assert self.windows is not None
        end_rows, size = self.windows.end_rows, self.windows.size or 0
        after = end_rows.start + 1 - end_rows.step + self.windows.max_end_offset
        return max(size - 1 - end_rows.start, 0), after

    def solve(
        self,
        operands: Mapping[str, Any],
        accumulate: Callable[[Job, dict[str, Any]], tuple[Accumulator, Accumulator]],
        solve_record: Callable[[Job, dict[str, Any]], Any],
        solve_windows: Callable[[Job, Accumulator | None], Any],
    ) -> Any:
        """Return the results of `job`, from an executor's implementation of each step.

        Args:
            operands: the operands of `job`.
            accumulate: runs a job on each part of the given operands, and returns `merge_parts`.
            solve_record: runs a job on the given operands, which have no rows.
            solve_windows: runs a job on each part, with its `halo` and `get_context`.
        """
        job, m, preceding = self.job, self.job.reader.column_count, None
        if not self.is_sliding and self.part_count > 1:
            names = tuple(name for name in (SEGMENT_OFFSETS, ELAPSED, HALFLIFE) if name in operands)
            accumulation_job = dataclasses.replace(
                job, reader=RecordReader(m), solver=AccumulatePart(), parameter_names=names
            )
            rows = select_record_operands(operands) | {name: operands[name] for name in names}
            preceding, all_parts = accumulate(accumulation_job, rows)
        if self.windows is None:
            parameters = {name: operands[name] for name in job.parameter_names}
            record_job = dataclasses.replace(job, reader=AccumulatorReader(m))
            return solve_record(record_job, _to_operands(STORED_PREFIX, all_parts) | parameters)
        windows = self.windows
        if not windows.is_selection:
            first, step = self.halo[0] + windows.end_rows.start, windows.end_rows.step
            windows = windows._replace(end_rows=range(first, first + self.part_length, step))
        return solve_windows(dataclasses.replace(job, reader=WindowReader(m, windows)), preceding)

    def merge_parts(self, parts: _Part) -> tuple[Accumulator, Accumulator]:
        """Return the merge of the `parts (..., parts)` before each one, and the merge of all."""
        (blocks, is_joined), batch_shape = parts, parts[1].shape[:-1]
        if blocks.leading is None and self.row_count <= MAX_ROW_COUNT:
            names = "effective_count", "discount_scale", "bad_value_discount", "effective_count_low"
            unused: dict[str, Any] = dict.fromkeys(names)
            blocks = Block(blocks.accumulator._replace(**unused))

        def flatten_batch(leaf: Array) -> Array:
            core_shape = leaf.shape[len(batch_shape) :]
            return jnp.moveaxis(leaf.reshape(math.prod(batch_shape), *core_shape), 0, -1)

        def restore_batch(leaf: Array) -> Array:
            return jnp.moveaxis(leaf, -1, 0).reshape(*batch_shape, *leaf.shape[:-1])

        def add_part(older: Block, part: _Part) -> tuple[Block, Accumulator]:
            return merge_blocks(older.mask(part[1]), part[0]), older.to_accumulator()

        parts = unify_varying_axes(jax.tree.map(flatten_batch, (blocks, is_joined)))
        empty = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), parts[0])
        with use_standard_promotion():
            all_parts, preceding = lax.scan(add_part, empty, parts)
        return jax.tree.map(restore_batch, (preceding, all_parts.accumulator))

    def divide_selection(self, window_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each part's `WINDOW_ROWS (parts, k)`, and each window's flat index in them."""
        rows, inverse = np.unique_inverse(window_rows)
        parts = np.maximum(rows, 0) // self.part_length
        slots = np.arange(len(rows)) - np.searchsorted(parts, parts)
        slot_count = round_up_to_bucket(max(int(slots.max()) + 1, _MIN_SLOT_COUNT), 1)
        table = np.full((self.part_count, slot_count), -1, np.int32)
        table[parts, slots] = rows - parts * self.part_length + self.halo[0]
        return table, (parts * slot_count + slots)[inverse]

    def get_context(
        self, part: Any, preceding: Accumulator | None, batch_rank: int
    ) -> dict[str, AnyArray]:
        """Return the operands that describe the other parts to the windows of part index `part`."""
        if preceding is not None:
            index = (*[slice(None)] * batch_rank, part)
            return _to_operands(PRECEDING_PREFIX, jax.tree.map(lambda leaf: leaf[index], preceding))
        xp, first = get_namespace(part), self.halo[0]
        # No window reaches more than two parts away, so clamping keeps the bounds within int32.
        earlier, later = xp.minimum(part, 2), xp.minimum(self.part_count - 1 - part, 2)
        last_length = self.row_count - (self.part_count - 1) * self.part_length
        start, stop = (
            first - earlier * self.part_length,
            first + later * self.part_length + last_length,
        )
        return {ROW_BOUNDS: xp.stack([start, stop]).reshape((1,) * (batch_rank + 1) + (2,))}
