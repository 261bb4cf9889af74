"""A job on windows or groups: its rows are sorted, and its results put back in order."""

from collections.abc import Mapping
from typing import Any

from jaxtls._core.groups import Groups
from jaxtls._core.validation import broadcast_batch_shapes
from jaxtls._execution.buckets import solve_buckets
from jaxtls._execution.dispatch import execute
from jaxtls._execution.gathering import has_rows, take_entries, take_rows
from jaxtls._execution.job import Argument, Job
from jaxtls._windows.layout import Layout
from jaxtls._windows.series import HALFLIFE


def execute_layout(job: Job, arguments: Mapping[str, Argument], layout: Layout) -> Any:
    """Return the results along `layout.axis` of `job`, whose reader has `layout.windows`."""
    operands = {
        name: Argument(array, "" if name == HALFLIFE else "r")
        for name, array in layout.operands.items()
    }
    batch_shapes = {name: a.batch_shape for name, a in {**arguments, **operands}.items()}
    batch_rank, runs = len(broadcast_batch_shapes(batch_shapes)), layout.runs
    needs_records = (
        job.solver.copies_rows
        or job.reader.taps
        or not (len(layout.axis) and runs and runs.row_count)
    )
    if runs is not None and isinstance(layout.axis, Groups) and needs_records:
        return solve_buckets(job, arguments, runs, len(layout.axis), batch_rank)
    if runs is not None and runs.order is not None:
        arguments = {
            name: a._replace(array=take_rows(job, name, a, runs.order))
            if has_rows(job, name, a, runs.row_count)
            else a
            for name, a in arguments.items()
        }
    results = execute(job, {**arguments, **operands})
    if layout.result_order is None:
        return results
    return take_entries(results, layout.result_order, batch_rank)
