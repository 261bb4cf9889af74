"""A job: what to compute for each fit of a batch, independent of how it is executed."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._core.arrays import AnyArray
from jaxtls._solvers.base import Solver
from jaxtls._statistics.accumulator import FIELD_DTYPES
from jaxtls._statistics.lags import Taps
from jaxtls._statistics.summary import Parameters
from jaxtls._statistics.views import View
from jaxtls._windows.series import ELAPSED, OFFSET_OPERANDS, WINDOW_ROWS, Windows

type Shape = tuple[int, ...]
# Arrays `(..., rows, columns)` by name, with equally many batch axes, which broadcast.
type Operands = dict[str, Array]
type Shapes = Mapping[str, Shape]
type Views = Mapping[str, View]

# The operands that hold a record, and are divided by a row partition.
RECORD_OPERANDS = ("X", "y", "weights", ELAPSED, *OFFSET_OPERANDS)
# The operand that holds the first row of a series and the row after its last, relative to a part.
ROW_BOUNDS = "row_bounds"


class Argument(NamedTuple):
    """An array, and its axes after the batch axes: "r" for rows and "c" for columns."""

    array: AnyArray
    axes: str
    is_complex: bool = False  # it is converted to complex, and each column is read as two real ones

    @property
    def batch_shape(self) -> Shape:
        """The leading axes."""
        return self.array.shape[: self.array.ndim - len(self.axes)]


def insert_missing_axes(array: AnyArray, axes: str) -> AnyArray:
    """Return `array`, which ends in `axes` as for `Argument`, as `(..., rows, columns)`."""
    return array[..., *(slice(None) if axis in axes else None for axis in "rc")]


def get_fill_value(dtype: np.dtype) -> float:
    """Return the value of the rows that pad an operand: NaN for data, and 0 for an offset."""
    return 0 if dtype.kind == "i" else np.nan


def get_shapes(operands: Mapping[str, Any]) -> Shapes:
    """Return the shape of each of `operands`."""
    return {name: tuple(array.shape) for name, array in operands.items()}


def get_batch_shape(shapes: Shapes) -> Shape:
    """Return the batch shape that operands of these `shapes` broadcast to."""
    return np.broadcast_shapes(*(shape[:-2] for shape in shapes.values()))


class Reader(Protocol):
    """Builds the sources of a solver from the operands of a tile. It must be hashable."""

    @property
    def column_count(self) -> int:
        """The number of real columns of `[X y]`."""

    @property
    def row_operands(self) -> tuple[str, ...]:
        """The names of the operands that can hold rows of data."""

    @property
    def taps(self) -> Taps | None:
        """The lagged columns, or None if the operands are X and y themselves."""

    @property
    def windows(self) -> Windows | None:
        """The windows, or None if each entry of the batch is one fit."""

    @property
    def supports_fixed_steps(self) -> bool:
        """Whether `solve` reports `needs_fallback` for a `KernelConfig.fixed_step_count`."""

    def get_tile_size(
        self, shapes: Shapes, itemsize: int, config: KernelConfig, copies_rows: bool
    ) -> int:
        """Return the largest suitable tile size for operands of these `shapes`."""

    def solve(self, job: Job, views: Views, config: KernelConfig, differentiable: bool) -> Any:
        """Return `job.solve` for one tile. Its results have tangents only if `differentiable`."""


class CodePath(enum.Enum):
    """How a program treats the rare fits that its solver's fast path cannot finish."""

    # On an accelerator, run `FAST`, and then `COMPLETE` on those fits. On a CPU, run `COMPLETE`.
    AUTOMATIC = enum.auto()
    # Return `(results, needs_fallback)`.
    FAST = enum.auto()
    # Iterate and fall back inside the solver.
    COMPLETE = enum.auto()


@dataclass(frozen=True)
class Job:
    """A solver, the reader of its data, and the types of its operands."""

    reader: Reader
    solver: Solver
    parameter_names: tuple[str, ...]  # the operands that the solver receives directly
    dtype: np.dtype  # the real dtype of the computation
    complex_names: tuple[str, ...]
    code_path: CodePath = CodePath.AUTOMATIC

    @property
    def reads_plain_records(self) -> bool:
        """Whether each fit needs only a summary of the whole of X and y."""
        reader = self.reader
        is_record = bool(reader.row_operands) and not (reader.taps or reader.windows)
        return is_record and not self.solver.copies_rows

    def with_code_path(self, code_path: CodePath) -> Job:
        """Return the same job with another `code_path`."""
        return replace(self, code_path=code_path)

    def get_operand_dtype(self, name: str) -> np.dtype:
        """Return the dtype in which the operand `name` is read."""
        if name in self.complex_names:
            return np.result_type(self.dtype, 1j)
        if name in (ROW_BOUNDS, WINDOW_ROWS, *OFFSET_OPERANDS):
            return np.dtype(np.int32)
        # The fields of an accumulator are named `prefix.field`.
        return FIELD_DTYPES.get(name.partition(".")[2], self.dtype)

    def read_parameters(self, views: Views) -> Parameters:
        """Return the solver's parameters for the tile of `views`."""
        return {name: views[name].read_batch_last() for name in self.parameter_names}

    @property
    def solve(self) -> Any:
        """The solver's method for `code_path`, which takes a source and the parameters."""
        return self.solver.solve_fast if self.code_path is CodePath.FAST else self.solver.solve
