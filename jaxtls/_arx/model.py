"""The result of `arx`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtls._arx.check import Check, compute_diagnostics, simulate_from_history
from jaxtls._arx.lags import Structure, delay_signal, read_signal, read_signals
from jaxtls._arx.noise import SignalNoise
from jaxtls._arx.response import (
    System,
    compute_frequency_response,
    compute_poles,
    predict_outputs,
    simulate_outputs,
    stack_coef,
)
from jaxtls._arx.state_space import StateSpace, to_state_space
from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import AnyArray, get_compute_dtype, get_namespace, promote_arrays
from jaxtls._core.conversion import as_array
from jaxtls._core.groups import Groups
from jaxtls._core.labels import NO_LABELS, ColumnNames, Labels
from jaxtls._core.precision import MIN_SPREAD_ROWS, check_rounding
from jaxtls._core.validation import broadcast_batch_shapes, check_indices, check_positive_integers
from jaxtls._execution.evaluation import evaluate
from jaxtls._execution.gathering import take_entries
from jaxtls._results.base import BatchResult, register_result_dataclass, restore_labels
from jaxtls._results.prediction import Plane, predict_rows
from jaxtls._results.row_fits import find_row_fits, read_row_codes
from jaxtls._statistics.lags import Tap
from jaxtls._windows.axis import AddedAxis, WindowAxis
from jaxtls._windows.sorting import SortedRows

# The longest simulation without inputs, whose size no argument's size bounds.
_MAX_STEPS = 10**8


def _stack_lags(
    signals: dict[str, AnyArray], taps: tuple[Tap, ...], codes: AnyArray | None
) -> AnyArray:
    """Return the columns `taps` of `signals`. With group `codes (n,)`, no lag crosses a group."""
    runs = None if codes is None else SortedRows.from_codes(codes)
    if runs is not None and runs.order is not None:
        signals = take_entries(signals, runs.order, -2)
    xp = get_namespace(signals["y"], codes)
    columns = (delay_signal(signals[name][..., [column]], lag) for name, column, lag in taps)
    X = xp.concatenate(xp.broadcast_arrays(*columns), axis=-1)
    if runs is None:
        return X
    offsets = xp.arange(runs.row_count, dtype=np.int32) - runs.find_first_rows()
    has_history = xp.broadcast_to((offsets >= max(tap.lag for tap in taps))[:, None], X.shape)
    return take_entries(xp.where(has_history, X, np.nan), runs.find_positions(), -2)


@register_result_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ARX(BatchResult):
    """A batch of dynamic models, as an immutable pytree.

        y[t] = a[0] @ y[t - 1] + ... + b[0] @ u[t - nk] + ... + intercept

    Every array starts with the batch axes, followed by any axis of windows or groups.

    Attributes:
        a: `(..., na, outputs, outputs)` the coefficients of the past outputs.
        b: `(..., nb, outputs, inputs)` the coefficients of the inputs. `b[j, :, i]` multiplies
            `u[t - nk[i] - j, i]`, and is 0 for `j >= nb[i]`.
        intercept: `(..., outputs)` the constant term.
        a_stderr: The standard errors of `a`. NaN for estimated noise, and for TLS below full rank.
        b_stderr: The standard errors of `b`.
        noise: The fitted noise standard deviations.
        count: `(...)` the number of rows used.
        rank: `(...)` the rank of the regression, or the largest rank among the outputs.
        status: `(...)` a `Status` code.
    """

    a: AnyArray
    b: AnyArray
    intercept: AnyArray
    a_stderr: AnyArray
    b_stderr: AnyArray
    noise: SignalNoise
    count: AnyArray
    rank: AnyArray
    status: AnyArray
    _structure: Structure = dataclasses.field(repr=False, metadata={"static": True})
    _axis: AddedAxis | None = dataclasses.field(default=None, repr=False, metadata={"static": True})
    _names: ColumnNames = dataclasses.field(
        default=ColumnNames(), repr=False, metadata={"static": True}
    )
    _labels: Labels = dataclasses.field(default=NO_LABELS, repr=False)

    @property
    def nk(self) -> tuple[int, ...]:
        """The delay of each input."""
        return self._structure.nk

    @property
    def poles(self) -> AnyArray:
        """The complex poles `(..., na * outputs)`, in order of decreasing magnitude."""
        return self._evaluate_system(compute_poles)

    @property
    def stable(self) -> AnyArray:
        """`(...)` whether the fit has a solution with every pole inside the unit circle."""
        has_solution = self.intercept[..., 0] == self.intercept[..., 0]  # False for NaN
        return (abs(self.poles) < 1).all(axis=-1) & has_solution

    def frequency_response(self, w: Any) -> AnyArray:
        """Return the complex frequency response `(..., len(w), outputs, inputs)`.

        Args:
            w: Frequencies in radians per sample. For a scalar, the result has no frequency axis.
        """
        w = as_array(w, "w")
        if w.ndim > 1:
            raise ValueError(f"w must be a scalar or one-dimensional, but got shape {w.shape}.")
        gains = self._evaluate_system(compute_frequency_response, w.reshape(-1))
        return gains if w.ndim else gains[..., 0, :, :]

    def simulate(self, u: Any, y0: Any = None, *, steps: int | None = None) -> AnyArray:
        """Return the noise-free outputs `(..., n, outputs)` for the inputs `u`.

        Args:
            u: The inputs `(..., n, inputs)`. Samples before the record equal its first row.
            y0: The outputs `(..., na, outputs)` before the record, oldest first. Only the last `na`
                rows of a longer history are used. The default is the steady state.
            steps: The number of rows to simulate if the model has no inputs and `u` is None.
        """
        na = self._structure.na
        if u is None and not self._structure.input_count:
            check_positive_integers(steps=steps)
            if (steps or 0) > _MAX_STEPS:
                raise ValueError(
                    f"steps must be at most {_MAX_STEPS}, but got {steps}. To continue a "
                    "simulation, pass its result as y0."
                )
            u = np.zeros((steps or 0, 0), np.float32)
        alignment = self._make_alignment()
        signals = {"u": read_signal(u, "u", alignment, "regressors")}
        if y0 is not None:
            # The rows of `y0` precede those of `u`, so only its other labels are matched.
            alignment, array = alignment.without_rows(), as_array(y0, "y0")
            output_count = self._structure.output_count
            if not array.ndim or (array.shape == (output_count,) and output_count > 1):
                y0 = alignment.read(y0, "y0", "outputs").reshape(1, -1)
            else:
                y0 = read_signal(y0, "y0", alignment)
            if y0.shape[-2] < na:
                raise ValueError(f"y0 must contain the last {na} outputs, but got {y0.shape}.")
            signals["y0"] = y0[..., y0.shape[-2] - na :, :]
        signals = self._align_signals(signals)
        return self._evaluate_system(simulate_outputs, signals["u"], signals.get("y0"))

    def predict(self, u: Any, y: Any, *, by: Any = None) -> AnyArray:
        """Return one-step predictions `(..., n, outputs)`, NaN in rows with an incomplete history.

        For a windowed model, row `t` uses the latest window that ends before `t`.

        Args:
            u: The inputs, as for `arx`.
            y: The measured outputs, as for `arx`.
            by: The group of each row, as for `Fit.predict`.
        """
        alignment, axis = self._make_alignment(has_group_axis=False), self._intact_axis
        signals = read_signals(u, y, alignment)
        aligned_signals = self._align_signals(signals, has_group_axis=False)
        row_fits = find_row_fits(axis, alignment, signals["y"], "y", None, by)
        if row_fits is None:
            return self._evaluate_system(predict_outputs, aligned_signals)
        signals = dict(zip(signals, promote_arrays(*signals.values()), strict=True))
        codes = read_row_codes(axis, alignment, len(row_fits), by)
        X = _stack_lags(signals, self._structure.taps.X, codes)
        coef = self._evaluate_system(stack_coef)
        return predict_rows(Plane(coef, self.intercept, None), True, X, None, row_fits)

    def check(self, u: Any, y: Any) -> Check:
        """Evaluate the model and its `noise` on a record, preferably one not used in the fit.

        Args:
            u: The inputs, as for `arx`. Gaps are forward-filled.
            y: The measured outputs, as for `arx`. Gaps are skipped.
        """
        signals = read_signals(u, y, self._make_alignment())
        return self._evaluate_system(compute_diagnostics, self._align_record(signals))

    def state_space(self, observed: Any = None) -> StateSpace:
        """Return the state-space matrices for a Kalman filter.

        Args:
            observed: The indices of the outputs that the filter measures. The default is all.
        """
        output_count = self._structure.output_count
        observed = range(output_count) if observed is None else observed
        indices = check_indices("observed", observed, output_count)
        return evaluate(to_state_space, (self._structure, indices), *self._make_operands())

    def _make_alignment(self, has_group_axis: bool = True) -> Alignment:
        """Return the `Alignment` that matches new signals to the fitted labels."""
        added_axis = self._get_group_axis() if has_group_axis else None
        return Alignment(restore_labels(self._labels, self._names), "the model", added_axis)

    def _simulate_from_history(self, signals: dict[str, AnyArray]) -> AnyArray:
        """Return the simulation that `check` scores. It lacks the rows that initialize it."""
        return self._evaluate_system(simulate_from_history, self._align_record(signals))

    def _align_record(self, signals: dict[str, AnyArray]) -> dict[str, AnyArray]:
        """Validate and align a record whose first rows initialize a simulation."""
        max_lag, axis = self._structure.taps.max_lag, self._intact_axis
        if isinstance(axis, Groups) and signals["y"].shape[-3:-2] != (len(axis),):
            raise ValueError(
                f"The model has {len(axis)} groups, so y must be (..., {len(axis)}, n, outputs), "
                f"but got {signals['y'].shape}. Pass one record for each group, padded with NaN."
            )
        if (row_count := signals["y"].shape[-2]) <= max_lag:
            raise ValueError(
                f"The record must be longer than the model's {max_lag} lags, "
                f"but y has {row_count} rows."
            )
        return self._align_signals(signals)

    def _align_signals(
        self, signals: dict[str, AnyArray], has_group_axis: bool = True
    ) -> dict[str, AnyArray]:
        """Validate the shapes and precision of `signals`, and insert any axis that they lack."""
        structure = self._structure
        signal_counts = {"u": 0} | {name: array.shape[-1] for name, array in signals.items()}
        for name, actual in signal_counts.items():
            expected = structure.input_count if name == "u" else structure.output_count
            if actual != expected:
                raise ValueError(
                    f"{name} must be (..., n, {expected}), as in the fit, but has {actual} signals."
                )
        arrays = [self.intercept, *signals.values()]
        dtype = get_compute_dtype(arrays, get_namespace(*arrays))
        for name, array in signals.items():
            if array.shape[-2] >= MIN_SPREAD_ROWS:
                check_rounding(array, dtype, name)
        axis = self._intact_axis
        if isinstance(axis, WindowAxis) or not (axis is None or has_group_axis):
            signals = {name: array[..., None, :, :] for name, array in signals.items()}
        batch_shapes = {name: array.shape[:-2] for name, array in signals.items()}
        broadcast_batch_shapes({"the model": self.status.shape} | batch_shapes)
        return signals

    def _make_operands(self, *arguments: Any) -> tuple[Any, ...]:
        """Return the model as a `System`, followed by `arguments`, all promoted to one dtype."""
        leaves, treedef = jax.tree.flatten((self.a, self.b, self.noise, self.intercept, arguments))
        *parameters, intercept, arguments = jax.tree.unflatten(treedef, promote_arrays(*leaves))
        a, b, noise = jax.tree.map(lambda x: get_namespace(x).where(x == x, x, 0), parameters)
        return System(a, b, intercept, noise), *arguments

    def _evaluate_system(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Compile and call `function(structure, system, *arguments)`."""
        return evaluate(function, self._structure, *self._make_operands(*arguments))
