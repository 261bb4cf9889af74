"""The sizes of host chunks: small enough for memory, enough for the threads, and of few shapes."""

import math
from typing import NamedTuple

from jaxtls._backend.config import KernelConfig
from jaxtls._core.integers import ceil_divide, round_up
from jaxtls._execution.job import Job, Shapes, get_batch_shape
from jaxtls._execution.row_partition import RowPartition, select_record_operands

# A record larger than this many chunks is partitioned by rows. Sharing a design needs it whole.
_MAX_RECORD_CHUNKS, _MAX_SHARED_RECORD_CHUNKS = 4, 32
# Up to these lengths, the rows of a record and of a series cost less than a call, so lengths are
# padded to a power of two. The shortest length bucket is `_MIN_BUCKET_LENGTH`.
_MAX_COARSE_RECORD_BUCKET, _MAX_COARSE_SERIES_BUCKET, _MIN_BUCKET_LENGTH = 1 << 14, 1 << 11, 256
# Up to this many fits take far longer to compile than to run, so they use length buckets.
_MAX_BUCKETED_FITS = 16
# The padding of a record may cost this many multiplications, or else a fine bucket.
_MAX_PADDING_PRODUCTS = 1 << 24
# The padding of a batch may have this size, which costs less than a call, or else a fine bucket.
_MAX_PADDING_BYTES = 32 << 10
# The sizes up to a power of two are divided into this many fine buckets.
_FINE_BUCKET_COUNT = 32
# A part has this many rows per column, so that merging it costs less than summarizing it.
_MIN_PART_ROWS_PER_COLUMN = 8
# A chunk that starts at a multiple of this many fits is aligned in memory if the array is.
_ALIGNED_FITS = 16


class ChunkLayout(NamedTuple):
    """The division of host operands into chunks of one shape."""

    chunk_size: int  # the fits in a chunk
    stride: int  # the fits between the starts of chunks. The last chunk ends with the batch.
    row_padding: int = 0  # the NaN rows that complete the length bucket
    row_partition: RowPartition | None = None  # if set, a chunk is one part of one fit
    batch_padding: int = 0  # the repeated entries that complete the first batch axis's bucket

    def __str__(self) -> str:
        if partition := self.row_partition:
            return f"{partition.part_count} parts of {partition.part_length} rows"
        return f"{self.chunk_size} fits each, with {self.row_padding} rows of padding"

    def get_slices(self, fit_count: int) -> list[slice]:
        """Return the fits of each chunk."""
        last = fit_count - self.chunk_size
        return [slice(i, i + self.chunk_size) for i in (*range(0, last, self.stride), last)]


def _count_bytes(job: Job, shapes: Shapes, axes: slice) -> int:
    """Return the size of the given `axes` of operands with these `shapes`."""
    return sum(
        math.prod(shape[axes]) * job.get_operand_dtype(name).itemsize
        for name, shape in shapes.items()
    )


def _count_useful_threads(job: Job, config: KernelConfig, byte_count: int) -> int:
    """Return how many threads `byte_count` of input can occupy. Windows cost far more per byte."""
    bytes_per_thread = max(config.chunk_bytes // (64 if job.reader.windows else 8), 1)
    return min(config.thread_count, byte_count // bytes_per_thread)


def needs_threads(job: Job, config: KernelConfig, shapes: Shapes) -> bool:
    """Return whether one XLA program would leave CPU cores idle for long."""
    reader, is_batch = job.reader, math.prod(get_batch_shape(shapes)) > 1
    if reader.windows:
        is_serial = is_batch or reader.windows.size is not None
    else:
        is_wide = reader.column_count > config.max_fully_fused_columns
        is_serial = is_batch and bool(reader.row_operands) and (job.solver.copies_rows or is_wide)
    return (
        is_serial and _count_useful_threads(job, config, _count_bytes(job, shapes, slice(None))) > 1
    )


def _get_chunk_length(job: Job, config: KernelConfig, count: int, item_bytes: int) -> int:
    """Return how many of `count` fits or rows, of `item_bytes` each, form a chunk."""
    thread_count = _count_useful_threads(job, config, count * item_bytes)
    length = max(config.chunk_bytes // max(item_bytes, 1), 1)
    if thread_count > 1 and count < 4 * thread_count * length:
        # A few chunks are made equal and divisible among the threads, so that none is idle.
        return ceil_divide(count, round_up(ceil_divide(count, length), thread_count))
    return length


def _get_bucket_length(row_count: int, max_coarse_length: int) -> int:
    """Round `row_count` up to a power of two or, past `max_coarse_length`, by at most 25%."""
    power = max(1 << (row_count - 1).bit_length(), _MIN_BUCKET_LENGTH)
    return round_up(row_count, power if power <= max_coarse_length else power // 8)


def _get_fine_bucket_size(count: int, max_free_padding: int) -> int:
    """Round `count` up by at most 1/16 or `max_free_padding`, and not past a power of two."""
    power, free_step = 1 << (count - 1).bit_length(), (1 << max_free_padding.bit_length()) // 2
    return round_up(count, min(max(power // _FINE_BUCKET_COUNT, free_step, 1), power))


def _get_row_padding(job: Job, row_count: int, fit_count: int) -> int:
    """Return the NaN rows that complete a record's bucket, which is finer if its rows are wide."""
    max_free_padding = _MAX_PADDING_PRODUCTS // (max(fit_count, 1) * job.reader.column_count**2)
    length = _get_bucket_length(row_count, _MAX_COARSE_RECORD_BUCKET)
    if length > max_free_padding:
        length = min(length, _get_fine_bucket_size(row_count, max_free_padding))
    return length - row_count


def _get_batch_padding(job: Job, length: int, byte_count: int) -> int:
    """Return the entries that complete the bucket of a batch axis of `length` and `byte_count`."""
    is_cheap = not (job.reader.windows or job.solver.copies_rows)
    max_free_padding = is_cheap * _MAX_PADDING_BYTES * length // max(byte_count, 1)
    return _get_fine_bucket_size(length, max_free_padding) - length


def _make_row_partition(
    job: Job, config: KernelConfig, shapes: Shapes, fit_count: int, shares_design: bool
) -> RowPartition | None:
    """Partition a record that is too long for a chunk, or the windows of a single series."""
    if not (job.reader.row_operands and fit_count):
        return None
    row_count = shapes["y"][-2]
    row_bytes = _count_bytes(job, select_record_operands(shapes), slice(-1, None))
    partition = RowPartition.from_job(job, max(config.chunk_bytes // row_bytes, 1), row_count)
    if partition is None:
        return None
    # Sliding windows need no accumulators, so they are partitioned as soon as threads would help.
    length = _get_chunk_length(job, config, row_count, row_bytes)
    has_idle_threads = partition.is_sliding and fit_count < config.thread_count
    if has_idle_threads and row_count > (length := max(length, 4 * partition.halo[0])):
        return RowPartition.from_job(job, _get_bucket_length(length, 0), row_count)
    max_chunks = _MAX_SHARED_RECORD_CHUNKS if shares_design else _MAX_RECORD_CHUNKS
    if row_count > max_chunks * partition.part_length:
        min_length = _MIN_PART_ROWS_PER_COLUMN * job.reader.column_count
        if partition.windows or partition.part_length >= min_length:
            return partition
        # The parts of a wide record are about equal, so that the last is not mostly padding.
        if (part_count := row_count // min_length) > 1:
            length = _get_fine_bucket_size(ceil_divide(row_count, part_count), 0)
            return RowPartition.from_job(job, length, row_count)
    if partition.windows and fit_count == 1 and (partition.windows.size or 0) <= row_count:
        length = _get_bucket_length(row_count, _MAX_COARSE_SERIES_BUCKET)
        return RowPartition.from_job(job, length, row_count)
    return None


def make_chunk_layout(
    job: Job, config: KernelConfig, shapes: Shapes, shares_design: bool, is_zero_copy: bool
) -> ChunkLayout:
    """Return the chunks for operands of `shapes`, which need no staging copy if `is_zero_copy`."""
    batch_shape = get_batch_shape(shapes)
    fit_count = math.prod(batch_shape)
    if partition := _make_row_partition(job, config, shapes, fit_count, shares_design):
        return ChunkLayout(1, 1, row_partition=partition)
    batched = {name: shape for name, shape in shapes.items() if math.prod(shape[:-2]) > 1}
    fit_bytes = _count_bytes(job, batched, slice(-2, None))
    thread_count = _count_useful_threads(job, config, fit_count * fit_bytes)
    thread_count = min(thread_count, fit_count // _ALIGNED_FITS)
    if is_zero_copy and thread_count and not job.reader.windows:
        # Each call costs a millisecond or two, so each thread gets one.
        stride = fit_count // (thread_count * _ALIGNED_FITS) * _ALIGNED_FITS
        return ChunkLayout(fit_count - (thread_count - 1) * stride, stride)
    size = min(_get_chunk_length(job, config, fit_count, fit_bytes), fit_count)
    row_padding = batch_padding = 0
    if size < fit_count:
        if (size + 1) * fit_bytes <= config.chunk_bytes:
            # The size was derived from `fit_count`.
            size = min(_get_fine_bucket_size(size, 0), config.chunk_bytes // fit_bytes)
    elif fit_count <= _MAX_BUCKETED_FITS:
        if job.reads_plain_records:
            row_padding = _get_row_padding(job, shapes["y"][-2], fit_count)
    elif not is_zero_copy:
        batch_padding = _get_batch_padding(job, batch_shape[0], fit_count * fit_bytes)
    return ChunkLayout(size, max(size, 1), row_padding, batch_padding=batch_padding)
