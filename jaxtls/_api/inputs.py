"""Conversion and validation of the data arguments X, y and weights."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxtls._api.grouping import NO_GROUPING, Grouping, read_layout
from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import AnyArray, get_compute_dtype, get_namespace, is_complex
from jaxtls._core.precision import can_lose_digits, is_narrowing, split_terms
from jaxtls._core.validation import check_column_count, check_flags, check_record_shapes
from jaxtls._execution.dispatch import execute
from jaxtls._execution.grouping import execute_layout
from jaxtls._execution.job import Argument, Job, Reader
from jaxtls._execution.readers import RecordReader, WindowReader
from jaxtls._solvers.base import Solver
from jaxtls._windows.axis import AddedAxis
from jaxtls._windows.layout import Layout

# "real" rejects complex X and y, "either" accepts both, and "complex" converts real to complex.
type NumberKind = Literal["real", "either", "complex"]


class Inputs(NamedTuple):
    """The validated data arguments of a batch of fits, and the reader that loads them."""

    reader: Reader
    alignment: Alignment  # for the other arguments of the call
    arguments: dict[str, Argument]
    precision_arrays: list[AnyArray]  # their dtypes determine the compute dtype
    regressor_count: int
    output_count: int
    multi_output: bool
    axis: AddedAxis | None = None  # the windows or groups that the results have
    component_count: int = 1  # 2 if each column is complex, and is stored as two real columns
    has_exact_mean: bool = False  # for a `Covariance`, see its field of this name
    layout: Layout | None = None  # if the rows are divided into windows or groups

    @property
    def row_count(self) -> int:
        """The number of rows of y. It is not defined for the inputs of a `Covariance`."""
        y = self.arguments["y"]
        return y.array.shape[-len(y.axes)]

    def get_dtype(self, parameters: Mapping[str, Argument] | None = None) -> np.dtype:
        """Return the real dtype of a computation on these inputs and `parameters`."""
        arguments = (*self.arguments.values(), *(parameters or {}).values())
        operands = self.layout.operands.values() if self.layout else ()
        xp = get_namespace(*(argument.array for argument in arguments), *operands)
        return get_compute_dtype(self.precision_arrays, xp)

    def with_precision_of(self, arrays: list[AnyArray]) -> Inputs:
        """Return these inputs with a compute dtype that also suits `arrays`."""
        return self._replace(precision_arrays=self.precision_arrays + arrays)

    def can_lose_digits(self, parameters: Mapping[str, Argument]) -> bool:
        """Return whether a computation with `parameters` may round any of `precision_arrays`."""
        dtype = self.get_dtype(parameters)
        return any(can_lose_digits(array, dtype) for array in self.precision_arrays)

    def solve(self, solver: Solver, parameters: Mapping[str, Argument] | None = None) -> Any:
        """Return the results of `solver`, given its `parameters`, for every fit of the batch."""
        arguments, dtype = {**self.arguments, **(parameters or {})}, self.get_dtype(parameters)
        for name, mean in [*arguments.items()]:
            if name.endswith(".mean") and is_narrowing(mean.array.dtype, dtype):
                # An accumulator has a second field for the rounding error of its mean.
                high, low = split_terms(mean.array, dtype)
                arguments[name] = mean._replace(array=high)
                arguments[f"{name}_low"] = mean._replace(array=low)
        complex_names = tuple(name for name, argument in arguments.items() if argument.is_complex)
        job = Job(self.reader, solver, tuple(parameters or ()), dtype, complex_names)
        if self.layout is None:
            return execute(job, arguments)
        return execute_layout(job, arguments, self.layout)


def read_rows(
    X: Any,
    y: Any,
    weights: Any,
    multi_output: bool,
    grouping: Grouping = NO_GROUPING,
    number_kind: NumberKind = "real",
    alignment: Alignment | None = None,
) -> Inputs:
    """Convert, align and validate `X`, `y`, `weights` and `grouping`, which are as for `tls`."""
    check_flags(multi_output=multi_output)
    if y is None:
        raise TypeError("y is missing. Pass X and y, or a Covariance instead of both.")
    alignment, is_real = alignment or Alignment(), number_kind == "real"
    X = alignment.read_columns(X, "X", "regressors", is_real)
    y = alignment.read_outputs(y, multi_output, is_real)
    weights = None if weights is None else alignment.read(weights, "weights", "rows")
    check_record_shapes(X, y, weights, multi_output)
    component_count = 2 if number_kind == "complex" or is_complex(X, y) else 1
    arguments = {
        "X": Argument(X, "rc" if X.ndim > 1 else "r", component_count == 2),
        "y": Argument(y, "rc" if multi_output else "r", component_count == 2),
    }
    if weights is not None:
        arguments["weights"] = Argument(weights, "r")
    regressor_count = X.shape[-1] if X.ndim > 1 else 1
    output_count = y.shape[-1] if multi_output else 1
    column_count = component_count * (regressor_count + output_count)
    check_column_count(column_count)
    layout = read_layout(grouping, y.shape[-1 - multi_output], alignment)
    return Inputs(
        reader=WindowReader(column_count, layout.windows) if layout else RecordReader(column_count),
        alignment=alignment,
        arguments=arguments,
        precision_arrays=[X, y],
        regressor_count=regressor_count,
        output_count=output_count,
        multi_output=bool(multi_output),
        axis=layout.axis if layout else None,
        component_count=component_count,
        layout=layout,
    )
