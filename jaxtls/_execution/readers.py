"""The three kinds of input: whole records, windows of a series, and stored accumulators."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import apply_fallback
from jaxtls._core.validation import check_row_count
from jaxtls._execution.job import (
    RECORD_OPERANDS,
    ROW_BOUNDS,
    CodePath,
    Job,
    Shapes,
    Views,
    get_batch_shape,
)
from jaxtls._statistics.accumulator import Accumulator, unpack_accumulator
from jaxtls._statistics.lags import Taps
from jaxtls._statistics.sources import AccumulatorSource, RowSource
from jaxtls._statistics.summary import Parameters
from jaxtls._statistics.views import Rows
from jaxtls._windows.engine import get_channel_count, solve_windows
from jaxtls._windows.series import Series, Windows

# The prefixes of the operands that hold a `Covariance`, and the rows before a part of a series.
STORED_PREFIX, PRECEDING_PREFIX = "Covariance", "preceding"


def _read_accumulator(views: Views, prefix: str, differentiable: bool) -> Accumulator | None:
    """Return the accumulator in the views named `prefix.field`, or None if there are none."""
    arrays = {
        name: view.read_batch_last() for name, view in views.items() if name.startswith(prefix)
    }
    if not arrays:
        return None
    accumulator = unpack_accumulator(arrays, prefix)
    return accumulator if differentiable else accumulator._replace(perturbation=None)


def _get_row_operands(taps: Taps | None) -> tuple[str, ...]:
    return ("y", *(tap.argument for tap in taps.columns)) if taps else RECORD_OPERANDS


@dataclass(frozen=True)
class RecordReader:
    """Reads one fit from all the rows of X and y, or of the lagged signals in `taps`."""

    column_count: int
    taps: Taps | None = None

    windows = None
    supports_fixed_steps = True

    @property
    def row_operands(self) -> tuple[str, ...]:
        return _get_row_operands(self.taps)

    def get_tile_size(
        self, shapes: Shapes, itemsize: int, config: KernelConfig, copies_rows: bool
    ) -> int:
        row_count, fit_count = shapes["y"][-2], math.prod(get_batch_shape(shapes))
        check_row_count(row_count)
        return config.get_record_tile_size(
            row_count, self.column_count, itemsize, copies_rows, fit_count
        )

    def solve(self, job: Job, views: Views, config: KernelConfig, differentiable: bool) -> Any:
        rows = self.taps.make_rows(views) if self.taps else Rows.from_views(views)
        return job.solve(RowSource(rows, config, differentiable), job.read_parameters(views))


def _solve_accumulator(
    job: Job, config: KernelConfig, accumulator: Accumulator, parameters: Parameters
) -> Any:
    """Return `job.solve`. An accelerator takes a fixed number of steps, and gathers the rest."""
    source, m = AccumulatorSource(accumulator, config), len(accumulator.mean)
    has_fixed_steps = config.is_accelerator and job.solver.has_fast_path
    if job.code_path is not CodePath.AUTOMATIC or source.differentiable or not has_fixed_steps:
        return job.solve(source, parameters)

    def solve_completely(accumulator: Accumulator, parameters: Parameters) -> Any:
        return job.solve(AccumulatorSource(accumulator, config.make_fallback_config()), parameters)

    source = replace(source, config=config.make_fixed_step_config(m, m))
    results, needs_fallback = job.solver.solve_fast(source, parameters)
    if needs_fallback is None:
        return results
    return apply_fallback(results, needs_fallback, solve_completely, accumulator, parameters)


@dataclass(frozen=True)
class WindowReader:
    """Reads one fit for each window. The results have a new first axis of windows."""

    column_count: int
    windows: Windows
    taps: Taps | None = None

    supports_fixed_steps = False

    @property
    def row_operands(self) -> tuple[str, ...]:
        return _get_row_operands(self.taps)

    def get_tile_size(
        self, shapes: Shapes, itemsize: int, config: KernelConfig, copies_rows: bool
    ) -> int:
        row_count = shapes["y"][-2]
        check_row_count(row_count)
        return get_channel_count(
            self.windows, row_count, self.column_count, itemsize, config, copies_rows
        )

    def solve(self, job: Job, views: Views, config: KernelConfig, differentiable: bool) -> Any:
        series = Series(
            {
                name: view.read()
                for name, view in views.items()
                if name not in (*job.parameter_names, ROW_BOUNDS)
                and not name.startswith(PRECEDING_PREFIX)
            },
            self.windows,
            self.taps,
            config,
            differentiable,
            views[ROW_BOUNDS].read_batch_last()[0, :, 0] if ROW_BOUNDS in views else None,
            _read_accumulator(views, PRECEDING_PREFIX, differentiable),
        )
        solve = functools.partial(_solve_accumulator, job, config)
        return solve_windows(series, solve, job.read_parameters(views))


@dataclass(frozen=True)
class AccumulatorReader:
    """Reads one fit from the accumulator of a `Covariance`."""

    column_count: int

    row_operands = ()
    taps = None
    windows = None
    supports_fixed_steps = False

    def get_tile_size(
        self, shapes: Shapes, itemsize: int, config: KernelConfig, copies_rows: bool
    ) -> int:
        m = self.column_count
        return config.get_record_tile_size(m, m, itemsize, copies_rows)

    def solve(self, job: Job, views: Views, config: KernelConfig, differentiable: bool) -> Any:
        accumulator = _read_accumulator(views, STORED_PREFIX, differentiable)
        assert accumulator is not None
        return job.solve(AccumulatorSource(accumulator, config), job.read_parameters(views))
