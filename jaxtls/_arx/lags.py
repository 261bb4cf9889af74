"""Signal validation, lagged regressors and the orders of an ARX model."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtls._api.inputs import Inputs
from jaxtls._core.alignment import Alignment, Role
from jaxtls._core.arrays import AnyArray, get_namespace, promote_arrays
from jaxtls._core.validation import (
    MAX_COLUMNS,
    broadcast_batch_shapes,
    check_column_count,
    is_integer,
)
from jaxtls._execution.job import Argument
from jaxtls._execution.readers import RecordReader, WindowReader
from jaxtls._statistics.lags import Tap, Taps
from jaxtls._windows.layout import Layout

# An order that exceeds the record gives `TOO_FEW_ROWS` up to this size. A larger one raises an
# error instead of compiling a wide fit of no rows.
_MAX_ORDER_WITHOUT_ROWS = 128


def read_signal(value: Any, name: str, alignment: Alignment, role: Role = "outputs") -> AnyArray:
    """Convert and align the argument `name` as an array `(..., n, signals)`."""
    array = alignment.read_columns(value, name, role)
    if array.ndim == 0:
        raise ValueError(
            f"{name} must be (..., n, signals), or (n,) for one signal, but got a scalar."
        )
    return array[:, None] if array.ndim == 1 else array


def read_signals(u: Any, y: Any, alignment: Alignment) -> dict[str, AnyArray]:
    """Validate `u` and `y`, and return them by name. The key "u" is absent if `u` is None."""
    signals = {"y": read_signal(y, "y", alignment)}
    if u is not None:
        signals["u"] = read_signal(u, "u", alignment, "regressors")
    y, u = signals["y"], signals.get("u", signals["y"])
    shapes = ", ".join(f"{name} {array.shape}" for name, array in signals.items())
    hint = "Put time on axis -2. For a batch of single signals, pass x[..., None]."
    if u.shape[-2] != y.shape[-2]:
        raise ValueError(
            f"u and y must be equally long, but got {shapes}. Truncate the longer array. {hint}"
        )
    if not y.shape[-1]:
        raise ValueError(f"y needs at least one output, but got {shapes}.")
    max_signal_count = np.clip(y.shape[-2], 32, 256)
    if max(u.shape[-1], y.shape[-1]) > max_signal_count:
        raise ValueError(
            f"Got {shapes}, which is too many signals for one model: with {y.shape[-2]} rows, "
            f"u and y may each have at most {max_signal_count}. {hint}"
        )
    broadcast_batch_shapes({name: array.shape[:-2] for name, array in signals.items()})
    return signals


def read_sample_counts(name: str, value: Any) -> tuple[int, ...]:
    """Convert the argument `name`, one or several non-negative integers, to a tuple."""
    counts = list(itertools.islice(value, MAX_COLUMNS + 1)) if np.iterable(value) else [value]
    if len(counts) > MAX_COLUMNS:
        raise ValueError(f"{name} can have at most {MAX_COLUMNS} entries, but got more.")
    if not all(map(is_integer, counts)):
        raise ValueError(f"{name} must be integers, static under jit, but got {value!r}.")
    if any(count < 0 for count in counts):
        raise ValueError(f"{name} counts past samples and cannot be negative, but got {value!r}.")
    return tuple(map(int, counts))


def delay_signal(signal: AnyArray, lag: int) -> AnyArray:
    """Delay `signal (..., n, signals)` by `lag` rows, and fill the leading rows with NaN."""
    xp, lag = get_namespace(signal), min(lag, signal.shape[-2])
    padding = xp.full_like(signal[..., :lag, :], np.nan)
    return xp.concatenate([padding, signal[..., : signal.shape[-2] - lag, :]], axis=-2)


def lagged(signals: Any, lags: Any) -> AnyArray:
    """Build lagged regressors for any estimator: each row concatenates earlier rows of `signals`.

    Args:
        signals: An array `(..., n, s)`, or `(n,)` for one signal.
        lags: A sequence of lags, which may include 0, or an integer `k` for the lags 1 to `k`.

    Returns:
        An array `(..., n, len(lags) * s)` with every signal at the first lag, then every signal at
        the second, and so on. Samples before the start of the record are NaN, so the rows stay
        aligned with those of `signals`.

    Example:
        >>> lagged([1, 2, 3], 2)
        array([[nan, nan],
               [ 1., nan],
               [ 2.,  1.]])
    """
    delays = read_sample_counts("lags", lags)
    lag_count = len(delays) if np.iterable(lags) else delays[0]
    if not lag_count:
        raise ValueError(f"lags={lags!r} leaves no columns. For the undelayed signals, pass [0].")
    (signals,) = promote_arrays(read_signal(signals, "signals", Alignment()))
    if lag_count * max(signals.shape[-1], 1) > MAX_COLUMNS:
        raise ValueError(
            f"lags must give at most {MAX_COLUMNS} columns, the limit of every estimator, but got "
            f"{lag_count} lags of {signals.shape[-1]} signals. For the single lag k, pass [k]."
        )
    delays = delays if np.iterable(lags) else tuple(range(1, lag_count + 1))
    columns = [delay_signal(signals, delay) for delay in delays]
    return get_namespace(signals).concatenate(columns, axis=-1)


@dataclass(frozen=True)
class Structure:
    """The orders of an ARX model. `nb` and `nk` have one entry per input."""

    output_count: int
    na: int
    nb: tuple[int, ...]
    nk: tuple[int, ...]

    @classmethod
    def from_orders(cls, signals: dict[str, AnyArray], na: Any, nb: Any, nk: Any) -> Structure:
        """Validate `na`, `nb` and `nk` against `signals`, and return the structure."""
        input_count = signals["u"].shape[-1] if "u" in signals else 0
        if nb is None and input_count:
            raise TypeError("nb is missing. Pass the number of samples of each input in the model.")
        if np.iterable(na):
            raise ValueError(f"na must be one integer for all outputs, but got {na!r}.")

        def read_per_input(name: str, value: Any) -> tuple[int, ...]:
            counts = read_sample_counts(name, value)
            if np.iterable(value) and len(counts) != input_count:
                raise ValueError(
                    f"{name} must be one integer, or one for each of {input_count} inputs, "
                    f"but got {value!r}."
                )
            return counts if np.iterable(value) else counts * input_count

        input_orders = read_per_input("nb", 0 if nb is None else nb), read_per_input("nk", nk)
        structure = cls(signals["y"].shape[-1], read_sample_counts("na", na)[0], *input_orders)
        regressor_count = structure.na * structure.output_count + sum(structure.nb)
        if (column_count := regressor_count + structure.output_count) > MAX_COLUMNS:
            raise ValueError(
                f"na={na} and nb={nb} give {column_count} columns of regressors and outputs, but "
                f"jaxtls fits at most {MAX_COLUMNS}. Reduce na or nb."
            )
        row_count = signals["y"].shape[-2]
        if max([structure.na, *structure.nb]) > max(row_count, _MAX_ORDER_WITHOUT_ROWS):
            raise ValueError(
                f"na={na} and nb={nb} reach beyond the {row_count} rows of y. Reduce na or nb."
            )
        if not regressor_count:
            raise ValueError(
                f"na={na} and nb={nb}, with {input_count} inputs, leave no regressors. "
                "Increase na or nb."
            )
        return structure

    @property
    def input_count(self) -> int:
        return len(self.nb)

    @property
    def taps(self) -> Taps:
        """The columns: past outputs by lag, then the samples of each input, then the outputs."""
        d = self.output_count
        output_taps = [Tap("y", i, lag) for lag in range(self.na + 1) for i in range(d)]
        input_taps = [
            Tap("u", i, self.nk[i] + j) for i, nb in enumerate(self.nb) for j in range(nb)
        ]
        return Taps((*output_taps[d:], *input_taps), tuple(output_taps[:d]))

    @property
    def signal_indices(self) -> tuple[int, ...]:
        """The index of each column's signal, where the outputs precede the inputs."""
        return tuple(
            tap.column + self.output_count * (tap.argument == "u") for tap in self.taps.columns
        )

    @property
    def max_input_lag(self) -> int:
        """The largest lag of an input in the model, or 0 if there is none."""
        return max((nk + nb - 1 for nb, nk in zip(self.nb, self.nk, strict=True) if nb), default=0)

    @property
    def max_overlap_lag(self) -> int:
        """The largest distance between two lagged rows that share a sample."""
        return max([self.na, *(nb - 1 for nb in self.nb)])


def make_lagged_inputs(
    signals: dict[str, AnyArray], taps: Taps, layout: Layout | None = None
) -> Inputs:
    """Return the `Inputs` that read the rows of `taps` from `signals` without storing them."""
    arrays = {tap.argument: signals[tap.argument] for tap in taps.columns} | {"y": signals["y"]}
    unpadded, column_count = list(arrays.values()), len(taps.columns)
    if taps.max_lag >= (row_count := signals["y"].shape[-2]):
        # The record is too short for its orders. Pad it so that it yields one missing row, in
        # which every lag that reaches the start of the record is equivalent.
        taps = Taps(
            *(tuple(tap._replace(lag=min(tap.lag, row_count)) for tap in part) for part in taps)
        )
        for name, array in zip(list(arrays), promote_arrays(*unpadded), strict=True):
            pad_widths = [(0, 0)] * (array.ndim - 2) + [(0, 1), (0, 0)]
            arrays[name] = get_namespace(array).pad(array, pad_widths, constant_values=np.nan)
    check_column_count(column_count)
    reader = (
        WindowReader(column_count, layout.windows, taps)
        if layout
        else RecordReader(column_count, taps)
    )
    arguments = {name: Argument(array, "rc") for name, array in arrays.items()}
    counts, axis = (len(taps.X), len(taps.y)), layout.axis if layout else None
    return Inputs(reader, Alignment(), arguments, unpadded, *counts, True, axis, layout=layout)
