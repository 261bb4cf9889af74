"""The executor for one small fit of host arrays: LAPACK's QR, and the solver on Python floats."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtls._backend.config import CPU
from jaxtls._backend.python_codegen import compile_to_python
from jaxtls._core.arrays import to_host_array, use_standard_promotion
from jaxtls._core.programs import MAX_PROGRAM_COUNT
from jaxtls._execution.evaluation import use_host_settings
from jaxtls._execution.job import Job, Shape
from jaxtls._statistics.host_qr import summarize_on_host
from jaxtls._statistics.sources import SummarySource
from jaxtls._statistics.summary import Parameters, PlainSummary

# The Newton steps of each attempt. Only very noisy data needs the second.
_STEP_COUNTS = (1, 5)
_FLOAT64 = np.dtype(np.float64)


@functools.lru_cache(MAX_PROGRAM_COUNT)
def _compile_solver(
    job: Job, batch_rank: int, parameter_shapes: tuple[Shape, ...], step_count: int
) -> Callable[..., Any]:
    """Return the job's fast path as a Python function of the summary and the parameters."""
    config = dataclasses.replace(CPU, max_fused_columns=0, fixed_step_count=step_count)

    def solve(summary: PlainSummary, parameters: Parameters) -> Any:
        return job.solver.solve_fast(SummarySource(summary, config), parameters)

    def make_leaf(*shape: int, dtype: Any = job.dtype) -> np.ndarray:
        return np.empty((*shape, 1), dtype)

    m = job.reader.column_count
    summary = PlainSummary(
        make_leaf(dtype=np.int32), make_leaf(), make_leaf(m), make_leaf(m, m), make_leaf(dtype=bool)
    )
    shapes = zip(job.parameter_names, parameter_shapes, strict=True)
    parameters = {name: make_leaf(*shape) for name, shape in shapes}
    with use_host_settings(), use_standard_promotion():
        return compile_to_python(solve, summary, parameters, batch_shape=(1,) * batch_rank)


@np.errstate(all="ignore")
def run_single_fit(job: Job, operands: dict[str, np.ndarray]) -> Any:
    """Return the result, or None if the record is invalid or needs the solver's fallback."""
    assert job.solver.summary_solver is not None
    arrays = {k: to_host_array(a, _FLOAT64).reshape(a.shape[-2:]) for k, a in operands.items()}
    row_count, p = operands["X"].shape[-2:]
    columns = np.empty((job.reader.column_count, row_count))
    columns[:p], columns[p:] = arrays["X"].T, arrays["y"].T
    weights = arrays["weights"][:, 0] if "weights" in arrays else None
    summary = summarize_on_host(columns, weights, job.solver.summary_solver.model.fit_intercept)
    if summary is None:
        return None
    parameters = [arrays[name] for name in job.parameter_names]
    shapes, batch_rank = tuple(array.shape for array in parameters), operands["y"].ndim - 2
    leaves = [np.ravel(leaf).tolist() for leaf in (*summary, *parameters) if leaf is not None]
    with contextlib.suppress(ArithmeticError):
        for step_count in _STEP_COUNTS:
            result, needs_fallback = _compile_solver(job, batch_rank, shapes, step_count)(*leaves)
            if not needs_fallback:
                return result
    return None
