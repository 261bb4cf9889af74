"""The window specifications that `window=` accepts."""

import datetime
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtls._core.durations import is_duration, to_nanoseconds
from jaxtls._core.validation import check_flags, check_positive_integers

# A number of rows, a duration such as "7D", or a number in the units of a numeric `time=`.
type Length = float | str | datetime.timedelta | np.timedelta64


def _check_length(name: str, value: Any, number: str = "integer") -> None:
    """Raise `ValueError` unless `value` is a valid `Length`."""
    if is_duration(value):
        to_nanoseconds(value, name)
    elif not isinstance(value, numbers.Real) or isinstance(value, bool) or not value > 0:  # type: ignore[operator]
        raise ValueError(
            f'{name} must be a positive {number} of rows, a duration such as "7D", or a number in '
            f"the units of time=, but got {value!r}."
            + " Under jit it must be a static argument."
            * (number == "integer")
        )


@dataclass(frozen=True)
class Sliding:
    """Windows of the last `size` rows, or of the time `(t - size, t]` up to each row.

    Attributes:
        size: The number of rows in a window, including missing rows, or a duration such as "7D".
            With a numeric `time=`, it is in the units of `time`.
        step: The integer 1 gives a window at every row. Another number of rows gives those at rows
            `step - 1, 2 * step - 1, ...` of each group. A duration, or a number with a numeric
            `time=`, gives those at the last row of each interval of that length.
        min_count: The minimum number of complete rows in a window. If None, a window of rows that
            extends outside the data has `Status.TOO_FEW_ROWS`, and any other window needs only
            enough rows to fit.
        center: Whether to center each window on its row, as pandas does. A window of rows then
            ends `(size - 1) // 2` rows later, and a window of time at `t + size / 2`.
    """

    size: Length
    step: Length = 1
    min_count: int | None = None
    center: bool = False

    def __post_init__(self) -> None:
        _check_length("window size", self.size)
        _check_length("step", self.step)
        check_flags(center=self.center)
        if self.min_count is not None:
            check_positive_integers(min_count=self.min_count)


@dataclass(frozen=True)
class Expanding:
    """Windows of all the rows so far. `step` is as for `Sliding`."""

    step: Length = 1

    def __post_init__(self) -> None:
        _check_length("step", self.step)


@dataclass(frozen=True)
class Exponential:
    """Expanding windows in which a row's discount `d` halves with every `halflife`.

    Missing rows also count as elapsed time. A fit's `count` is the effective row count
    `(Σd)² / Σd²` over the rows used. A bad value expires once its discount is under eps.

    Attributes:
        halflife: A number of rows, a duration, or a number in the units of a numeric `time=`. It
            may be traced and differentiated. An array `(...)` has one for each channel, and an
            entry that is not positive gives its channel `Status.BAD_VALUE`.
        step: As for `Sliding`.
    """

    halflife: Any
    step: Length = 1

    def __post_init__(self) -> None:
        _check_length("step", self.step)
        is_array = hasattr(self.halflife, "shape") or isinstance(self.halflife, list | tuple)
        if not is_array or isinstance(self.halflife, np.generic):
            _check_length("halflife", self.halflife, "number")


type WindowSpec = Sliding | Expanding | Exponential
type Window = Length | WindowSpec


def to_window_spec(window: Window) -> WindowSpec:
    """Return `window`, or the `Sliding` window that a length stands for."""
    return window if isinstance(window, Sliding | Expanding | Exponential) else Sliding(window)
