"""The execution of channels that share one X, which is factored once."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import apply_fallback
from jaxtls._execution.job import (
    CodePath,
    Job,
    Operands,
    Shapes,
    Views,
    get_batch_shape,
    get_shapes,
)
from jaxtls._execution.readers import RecordReader
from jaxtls._execution.tiling import Tiling
from jaxtls._solvers.shared_design import SharedDesign
from jaxtls._statistics.shared_design import project_channels
from jaxtls._statistics.views import Rows

# The median weight of this many channels is taken as the design's weight for each row.
_SAMPLE_SIZE = 9


def sample_fits(fit_count: int) -> np.ndarray:
    """Return the indices of the fits that determine the design's gaps and weights."""
    return np.linspace(0, fit_count - 1, _SAMPLE_SIZE).round().astype(np.int32)


def factor_shared_design(job: Job, config: KernelConfig, operands: Operands) -> SharedDesign:
    """Do the work on X that all fits of `operands` share."""
    assert job.solver.summary_solver is not None
    batch_shape = get_batch_shape(get_shapes(operands))
    indices = jnp.asarray(sample_fits(math.prod(batch_shape)))
    views = Tiling(job, batch_shape, _SAMPLE_SIZE).bind_views(operands)(indices)
    return SharedDesign.from_sample(job.solver.summary_solver, Rows.from_views(views), config)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ChannelReader(RecordReader):
    """Projects each y onto `shared`. A channel with other gaps or weights is fitted as a record."""

    shared: SharedDesign

    supports_fixed_steps = False

    def get_tile_size(
        self, shapes: Shapes, itemsize: int, config: KernelConfig, copies_rows: bool
    ) -> int:
        size = config.get_channel_tile_size(shapes["y"][-2], self.column_count, itemsize)
        if self.shared.prepared is not None:
            return size
        return min(size, config.get_dense_tile_size(self.column_count, itemsize))

    def solve(self, job: Job, views: Views, config: KernelConfig, differentiable: bool) -> Any:
        rows, shared, solver = Rows.from_views(views), self.shared, job.solver.summary_solver
        assert solver is not None
        is_fused = (
            self.column_count <= 2 * config.max_fused_row_columns and not config.is_accelerator
        )
        responses = project_channels(shared.design, rows, solver.model.fit_intercept, is_fused)
        if shared.prepared is None:
            results = job.solve(shared.make_source(responses, config), job.read_parameters(views))
        else:
            results = shared.solve_channels(solver, responses)
            if job.code_path is CodePath.FAST:
                results = results, jnp.zeros(rows.tile_size, bool)

        def refit_records(indices: Array) -> Any:
            gathered = {name: view.gather(indices) for name, view in views.items()}
            return RecordReader.solve(self, job, gathered, config, differentiable)

        indices = jnp.arange(rows.tile_size, dtype=np.int32)
        group_size = config.get_refit_group_size(rows.tile_size, self.column_count)
        return apply_fallback(
            results, responses.needs_refit, refit_records, indices, group_size=group_size
        )
