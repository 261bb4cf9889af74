"""The features that `tls` and `ols` share: complex inputs, `robust` and `stderr`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtls._api.estimator import run_estimator
from jaxtls._api.inputs import Inputs
from jaxtls._api.options import read_stderr
from jaxtls._core.validation import check_flags
from jaxtls._execution.job import Argument
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import LinearSolver, Solver
from jaxtls._solvers.complex import ComplexSolver, to_real_model
from jaxtls._solvers.inference.hac import NeweyWest
from jaxtls._solvers.robust.solver import Robust
from jaxtls._windows.axis import WindowAxis


def _check_option_support(option: str, inputs: Inputs, solver: LinearSolver) -> None:
    """Raise `ValueError` if `option` is combined with windows, a `Covariance` or truncation."""
    if inputs.layout and isinstance(inputs.axis, WindowAxis):
        raise ValueError(
            f"{option} needs whole records, and cannot be combined with window=. Pass the windows "
            "as a batch, for example from numpy.lib.stride_tricks.sliding_window_view."
        )
    if not inputs.reader.row_operands:
        raise ValueError(f"{option} needs the rows, which a Covariance lacks. Pass X and y.")
    if not solver.has_full_rank:
        raise ValueError(f"{option} needs the full rank. Omit rank and alpha.")


def fit_linear(
    inputs: Inputs,
    base_solver: LinearSolver,
    parameters: Mapping[str, Argument],
    robust: bool,
    stderr: Any,
) -> Fit:
    """Run `base_solver`, wrapped in the solvers for complex inputs, `stderr` and `robust`."""
    check_flags(robust=robust)
    hac = None
    if robust or stderr is not None:
        _check_option_support("robust=True" if robust else "stderr=HAC", inputs, base_solver)
        hac = read_stderr(stderr, inputs.row_count)

    def wrap_solver(base_solver: LinearSolver) -> Solver:
        model, is_real = base_solver.model, inputs.component_count == 1
        if not is_real:
            base_solver = dataclasses.replace(base_solver, model=to_real_model(model))
        real_solver = base_solver.with_influence() if hac else base_solver
        solver: Solver = real_solver if is_real else ComplexSolver(real_solver, model)
        if hac:
            solver = NeweyWest(solver, hac.lags, model.fit_intercept)
        return Robust(solver, base_solver) if robust else solver

    result = run_estimator(inputs, base_solver, parameters, wrap_solver)
    if robust and not inputs.row_count:
        # Input without rows is fitted as one NaN row, which `outliers` must not include.
        return dataclasses.replace(result, outliers=result.outliers[..., :0])
    return result
