"""Groups as padded records, for the solvers that read their rows again."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._core.integers import round_up_to_bucket
from jaxtls._execution.dispatch import execute
from jaxtls._execution.gathering import has_rows, take_entries, take_rows
from jaxtls._execution.job import Argument, Job
from jaxtls._execution.readers import RecordReader
from jaxtls._windows.sorting import SortedRows

# A bucket's padding may equal its rows plus this many, which take less time than a compilation.
_FREE_PADDING_ROWS = 1 << 17


def _insert_group_axis(argument: Argument) -> Argument:
    return argument._replace(array=argument.array[..., None, *[slice(None)] * len(argument.axes)])


def _plan_buckets(sizes: np.ndarray, min_length: int) -> Iterator[tuple[slice, int]]:
    """Divide groups of descending `sizes` into slices, each with a padded length."""
    start = 0
    while start < len(sizes):
        length = round_up_to_bucket(max(int(sizes[start]), min_length), 4)
        padded_rows = length * np.arange(1, len(sizes) - start + 1)
        is_affordable = padded_rows <= 2 * sizes[start:].cumsum() + _FREE_PADDING_ROWS
        count = int(np.flatnonzero(is_affordable).max(initial=0)) + 1
        yield slice(start, start + count), length
        start += count


def _gather_bucket(
    job: Job,
    arguments: Mapping[str, Argument],
    rows: AnyArray,
    is_padding: AnyArray,
    row_count: int,
) -> dict[str, Argument]:
    """Return `arguments` with a last batch axis of groups, whose rows are `rows (groups, k)`."""
    gathered = {}
    for name, argument in arguments.items():
        if has_rows(job, name, argument, row_count):
            array = take_rows(job, name, argument, rows)
        else:
            array = _insert_group_axis(argument).array
        if name == "y":
            xp = get_namespace(array)
            mask = xp.broadcast_to(is_padding[..., *[None] * (len(argument.axes) - 1)], array.shape)
            if xp is np:
                array = np.ma.array(array, mask=mask)
            else:
                array = jnp.where(mask, np.nan, array.astype(job.get_operand_dtype(name)))
        gathered[name] = argument._replace(array=array)
    return gathered


def solve_buckets(
    job: Job, arguments: Mapping[str, Argument], runs: SortedRows, group_count: int, batch_rank: int
) -> Any:
    """Fit each group as a record, in a few batches of groups of similar size."""
    xp, n = get_namespace(runs.codes), runs.row_count
    starts, sizes = runs.find_group_ranges(group_count)
    groups = xp.argsort(-sizes, stable=True).astype(np.int32)
    # Traced sizes are unknown, but the k-th largest is at most n / k.
    bounds = sizes[groups] if xp is np else n // np.arange(1, group_count + 1)
    taps = job.reader.taps
    job = dataclasses.replace(job, reader=RecordReader(job.reader.column_count, taps))
    if not (n and group_count):
        # Every group, if there is any, has the result of a record without rows.
        empty = {
            name: _insert_group_axis(
                a._replace(array=a.array[..., :0, *[slice(None)] * (len(a.axes) - 1)])
                if has_rows(job, name, a, n)
                else a
            )
            for name, a in arguments.items()
        }
        return take_entries(execute(job, empty), np.zeros(group_count, int), batch_rank)
    results, row_results = [], []
    for bucket, length in _plan_buckets(bounds, 2 * taps.max_lag + 1 if taps else 1):
        offsets = xp.arange(length, dtype=np.int32)[None]
        rows = runs.to_input_rows(xp.minimum(starts[groups[bucket], None] + offsets, n - 1))
        is_padding = offsets >= sizes[groups[bucket], None]
        result = execute(job, _gather_bucket(job, arguments, rows, is_padding, n))
        if (outliers := getattr(result, "outliers", None)) is not None:
            row_results.append((outliers, rows, is_padding))
            result = dataclasses.replace(result, outliers=None)
        results.append(result)
    xp = get_namespace(*jax.tree.leaves(results))
    merged = jax.tree.map(lambda *leaves: xp.concatenate(leaves, batch_rank), *results)
    merged = take_entries(merged, get_namespace(groups).argsort(groups), batch_rank)
    if not row_results:
        return merged
    return dataclasses.replace(merged, outliers=_scatter_outliers(row_results, n))


def _scatter_outliers(
    buckets: list[tuple[AnyArray, AnyArray, AnyArray]], row_count: int
) -> AnyArray:
    """Return the mask `(..., n)` of the input rows, from each bucket's mask, rows and padding."""
    xp = get_namespace(buckets[0][0])
    mask = xp.zeros((*buckets[0][0].shape[:-2], row_count + 1), bool)
    for outliers, rows, is_padding in buckets:
        index = (..., xp.where(is_padding, row_count, rows))
        if xp is np:
            mask[index] = outliers
        else:
            mask = mask.at[index].set(outliers)
    return mask[..., :-1]
