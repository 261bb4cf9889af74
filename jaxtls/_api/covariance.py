"""The covariance of `[X y]`: a mergeable summary that estimators accept instead of the rows."""

import dataclasses
import operator
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtls._api.grouping import Grouping
from jaxtls._api.inputs import Inputs, NumberKind, read_rows
from jaxtls._api.offsets import remove_offsets
from jaxtls._core.alignment import Alignment, Role
from jaxtls._core.arrays import (
    AnyArray,
    get_namespace,
    is_complex,
    promote_arrays,
    use_standard_promotion,
)
from jaxtls._core.conversion import ComplexDataError, as_array
from jaxtls._core.groups import Groups
from jaxtls._core.labels import NO_LABELS, Axis, Labels, are_equal, get_axes
from jaxtls._core.matching import describe_mismatch
from jaxtls._core.precision import check_rounding, split_terms
from jaxtls._core.validation import (
    broadcast_batch_shapes,
    check_column_count,
    check_flags,
    check_positive_integers,
)
from jaxtls._execution.evaluation import evaluate
from jaxtls._execution.job import Argument, insert_missing_axes
from jaxtls._execution.readers import AccumulatorReader
from jaxtls._linalg.complex import from_pairs
from jaxtls._results.base import get_axis_labels, get_group_labels, register_result_dataclass
from jaxtls._solvers import streaming
from jaxtls._solvers.base import FunctionSolver
from jaxtls._statistics.accumulator import (
    FIELD_AXES,
    FIELD_DTYPES,
    Accumulator,
    get_named_fields,
)
from jaxtls._windows.axis import AddedAxis
from jaxtls._windows.specs import Window


@register_result_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Covariance:
    """The row count, mean and triangular factor of `[X y]`, for each entry of a batch.

    It is an immutable pytree whose leaves all have leading batch axes. Estimators accept it
    instead of `X` and `y`. Create one with `covariance` or `Covariance.empty`.

    Attributes:
        regressors: the number of columns of X.
        multi_output: whether y has an output axis.
    """

    _accumulator: Accumulator
    regressors: int = dataclasses.field(metadata={"static": True})
    multi_output: bool = dataclasses.field(metadata={"static": True})
    _axis: AddedAxis | None = dataclasses.field(default=None, metadata={"static": True})
    _component_count: int = dataclasses.field(default=1, metadata={"static": True})
    _labels: Labels = NO_LABELS
    # Rows had more digits than the dtype, which only `mean` and `mean_low` together hold.
    _has_exact_mean: bool = dataclasses.field(default=False, metadata={"transient": True})
    # True until the first update, which sets the array type and the dtype. It cannot be static,
    # because the tree structure of a `lax.scan` carry must not change. A tree operation therefore
    # resets it to None (unknown), and `_resolve_is_empty` recomputes it.
    _is_empty: bool | None = dataclasses.field(default=None, metadata={"transient": True})

    @classmethod
    def empty(
        cls,
        p: int,
        batch_shape: int | tuple[int, ...] = (),
        outputs: int | None = None,
        *,
        complex: bool = False,
    ) -> Covariance:
        """Return a `Covariance` without rows.

        It takes the array type (NumPy or JAX) and the precision of the first rows that are added.

        Args:
            p: the number of columns of X.
            batch_shape: the shape of the leading axes, such as `(channels,)`.
            outputs: the number of columns of y, to fit them jointly. None if y has no output axis.
            complex: whether the data is complex. Complex first rows also make it complex, except
                in a `lax.scan` carry or an argument of a jitted function, which need this option.
        """
        check_positive_integers(p=p, outputs=1 if outputs is None else outputs)
        check_flags(complex=complex)
        component_count = 2 if complex else 1
        batch_shape = np.broadcast_shapes(batch_shape)
        column_count = component_count * int(p + (outputs or 1))
        check_column_count(column_count)
        shapes = {
            name: batch_shape + (column_count,) * len(FIELD_AXES.get(name, ""))
            for name in Accumulator._fields
            if name != "is_incomplete"
        }
        # A Python scalar gives weakly typed leaves, which JAX promotes to the dtype of the rows.
        fields = {
            name: jnp.full(shape, 0.0, FIELD_DTYPES.get(name)) for name, shape in shapes.items()
        }
        return cls(
            Accumulator(**fields),
            int(p),
            outputs is not None,
            _component_count=component_count,
            _is_empty=True,
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the leading (batch) axes."""
        return self._accumulator.row_count.shape

    @property
    def count(self) -> AnyArray:
        """`(...)` the number of rows used, as a float. With discounts `d`, it is `(Σd)² / Σd²`."""
        return self._accumulator.effective_count

    @property
    def mean(self) -> AnyArray:
        """`(..., m)` the weighted mean of each column. NaN without rows, or after a bad value."""
        accumulator = self._accumulator
        is_valid = streaming.has_valid_rows(accumulator, 1)
        mean = get_namespace(accumulator.mean).where(is_valid[..., None], accumulator.mean, np.nan)
        return mean if self._component_count == 1 else from_pairs(mean, -1)

    @property
    def factor(self) -> AnyArray:
        """`(..., m, m)` the upper triangular `R` with `RᴴR = ZᴴZ`, for the centered `Z = [X y]`."""
        return self._to_inputs().solve(
            FunctionSolver(
                streaming.compute_complex_factor
                if self._component_count == 2
                else streaming.compute_discounted_factor
            )
        )

    @property
    def matrix(self) -> AnyArray:
        """`(..., m, m)` the `numpy.cov` of `[X y]`, with `aweights` = weights × discounts."""
        return self._to_inputs().solve(
            FunctionSolver(
                streaming.compute_complex_covariance
                if self._component_count == 2
                else streaming.compute_covariance
            )
        )

    @property
    def groups(self) -> Any:
        """The sorted labels of `by`, or None without groups."""
        return get_group_labels(self._axis)

    def update(self, X: Any, y: Any, *, weights: Any = None, by: Any = None) -> Covariance:
        """Return a new `Covariance` with a block of rows added.

        Args:
            X: `(..., n, p)`, or `(n,)` for one regressor. Rows with a NaN are skipped.
            y: `(..., n)`, or `(..., n, d)` for joint outputs.
            weights: `(..., n)` inverse variances, up to a common factor.
            by: `(n,)` the group of each row, for a `Covariance` that was computed with `by`.
        """
        if isinstance(X, Covariance):
            raise TypeError("update takes rows, but X is a Covariance. Call merge instead.")
        groups = self._axis if isinstance(self._axis, Groups) else None
        if (by is None) != (groups is None):
            raise ValueError(
                "update takes by= exactly if the Covariance has groups. Create one that has with "
                "covariance(X, y, by=...), and pass the groups of all later rows."
            )
        alignment, batch_shape = self._make_alignment(), self.batch_shape
        if groups is not None:
            alignment, batch_shape = Alignment(self._labels, "the Covariance"), batch_shape[:-1]
        shape = X.shape if hasattr(X, "shape") else as_array(X, "X", real=False).shape
        if batch_shape and shape in ((*batch_shape, self.regressors), batch_shape):
            raise ValueError(
                f"X {shape} is ambiguous for a Covariance with batch shape {batch_shape}. For "
                "one row per channel, call update_row(X, y). For rows that all channels share, "
                "pass X[None]."
            )
        grouping = Grouping(by=by, known_groups=groups)
        inputs = read_rows(X, y, weights, self.multi_output, grouping, self._number_kind, alignment)
        state = self._prepare_update(inputs.component_count)
        state._check_columns("The rows have", inputs)
        # Rows of lower precision are summarized in the precision of the accumulator.
        block = summarize_inputs(inputs.with_precision_of(state._get_precision_arrays()))
        return state._add_covariance(block, alignment)

    def update_row(self, x: Any, y: Any, *, weight: Any = None) -> Covariance:
        """Return a new `Covariance` with one row added to each batch entry, in O(m²) operations.

        Args:
            x: `(..., p)`. With one regressor, also `(...)`.
            y: `(...)`, or `(..., d)` for joint outputs.
            weight: `(...)`, an inverse variance.
        """
        x_axes, y_axes = get_axes(x), get_axes(y)
        x, y = as_array(x, "x", real=False), as_array(y, "y", real=False)
        p, d = self.regressors, self._output_count
        is_scalar_x = p == 1 and (x.shape[-1:] != (1,) or x.shape == self.batch_shape)
        is_x_valid = is_scalar_x or x.shape[-1:] == (p,)
        is_y_valid = not self.multi_output or y.shape[-1:] == (d,)
        if not (is_x_valid and is_y_valid):
            expected_y_shape = f"(..., {d})" if self.multi_output else "(...)"
            raise ValueError(
                f"A row must be x (..., {p}) and y {expected_y_shape}, but "
                f"got x {x.shape} and y {y.shape}. To add several rows, call update."
            )
        alignment = self._make_alignment()
        x_roles: list[Role] = [] if is_scalar_x else ["regressors"]
        y_roles: list[Role] = ["outputs"] if self.multi_output else []
        x, y = alignment.align(x, x_axes, "x", *x_roles), alignment.align(y, y_axes, "y", *y_roles)
        state = self._prepare_update(2 if is_complex(x, y) else 1)
        row = {
            "x": Argument(x, "" if is_scalar_x else "c", state._component_count == 2),
            "y": Argument(y, "c" if self.multi_output else "", state._component_count == 2),
        }
        if weight is not None:
            row["weight"] = Argument(alignment.read(weight, "weight"), "")
        self._check_batch_shapes({name: argument.batch_shape for name, argument in row.items()})
        inputs = state._to_inputs().with_precision_of([x, y])
        if is_rounded := inputs.can_lose_digits(row):
            dtype = inputs.get_dtype(row)
            for name, argument in ("x", row["x"]), ("y", row["y"]):
                terms = split_terms(argument.array, dtype)
                row[name], row[f"{name}_low"] = (argument._replace(array=a) for a in terms)
        accumulator = inputs.solve(FunctionSolver(streaming.add_row), row)
        return state._replace_accumulator(accumulator, alignment, is_rounded)

    def merge(self, other: Covariance) -> Covariance:
        """Return a new `Covariance` with the rows of `other` added. The batch shapes broadcast."""
        if not isinstance(other, Covariance):
            raise TypeError(
                f"merge takes a Covariance, but got {type(other).__name__}. For rows, call update."
            )
        alignment = self._make_alignment()
        if (
            isinstance(self._axis, Groups)
            and isinstance(other._axis, Groups)
            and not are_equal(self.groups, other.groups)
        ):
            mismatch = describe_mismatch("other", other.groups, "this Covariance", self.groups)
            raise ValueError(f"The groups do not match: {mismatch} Add its rows with update(by=).")
        if other._labels is not NO_LABELS:
            order = alignment.match_result(other._labels, "other", other._axis is not None)
            for axis, indices in order.items():
                axis += len(other.batch_shape)
                fields = jax.tree.map(
                    operator.methodcaller("take", indices, axis), other._accumulator
                )
                other = dataclasses.replace(other, _accumulator=fields)
        return self._add_covariance(other, alignment)

    def forget(self, factor: Any) -> Covariance:
        """Return a new `Covariance` in which all rows so far are discounted by `factor`.

        The fit is unchanged until new rows are added, which then have more relative weight.

        Args:
            factor: `(...)` from 0, which drops the rows, to 1, which has no effect. In an array, a
                factor outside this range gives its batch entry `Status.BAD_VALUE`.
        """
        if isinstance(factor, Real) and not 0 <= float(factor) <= 1:
            raise ValueError(
                "forget takes a factor from 0 to 1, such as 0.5 ** (1 / halflife), "
                f"but got {factor}."
            )
        factor, accumulator = self._make_alignment().read(factor, "factor"), self._accumulator
        factor = promote_arrays(factor)[0] if isinstance(factor, np.ma.MaskedArray) else factor
        self._check_batch_shapes({"factor": factor.shape})
        return dataclasses.replace(self, _accumulator=streaming.forget_rows(accumulator, factor))

    def __repr__(self) -> str:
        # A tree operation can replace the leaves with arbitrary objects.
        leaf = self._accumulator.mean
        if not hasattr(leaf, "shape"):
            return f"Covariance({leaf})"
        return f"Covariance(batch {self.batch_shape}, {_describe_columns(*self._column_layout)})"

    @property
    def _output_count(self) -> int:
        return self._accumulator.mean.shape[-1] // self._component_count - self.regressors

    @property
    def _column_layout(self) -> tuple[int, int, bool, int]:
        """The arguments of `_describe_columns`, which must be equal for a merge."""
        return self.regressors, self._output_count, self.multi_output, self._component_count

    @property
    def _number_kind(self) -> NumberKind:
        return "complex" if self._component_count == 2 else "either"

    @property
    def _is_traced(self) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in self._accumulator)

    def _make_empty(self, batch_shape: tuple[int, ...], component_count: int) -> Covariance:
        """Return an empty `Covariance` with the same columns."""
        outputs = self._output_count if self.multi_output else None
        return self.empty(self.regressors, batch_shape, outputs, complex=component_count == 2)

    def _resolve_is_empty(self) -> Covariance:
        """Recompute `_is_empty` from the row counts, if a tree operation has reset it.

        This synchronizes with the device once. It applies only to concrete JAX leaves without
        windows, which is what `empty` creates. Other leaves follow ordinary dtype promotion.
        """
        if self._is_empty is not None or self._axis is not None or self._is_traced:
            return self
        row_count, has_bad_value = self._accumulator.row_count, self._accumulator.has_bad_value
        if not (isinstance(row_count, jax.Array) and row_count.is_fully_addressable):
            return self
        row_count, has_bad_value = jax.device_get((row_count, has_bad_value))
        return dataclasses.replace(self, _is_empty=not (row_count.any() or has_bad_value.any()))

    def _prepare_update(self, component_count: int) -> Covariance:
        """Return an equivalent `Covariance` that accepts data with `component_count` components.

        Only an empty `Covariance` can change from real to complex.
        """
        state = self._resolve_is_empty()
        if component_count <= state._component_count:
            return state
        if not state._is_empty:
            raise ComplexDataError(
                "Cannot add complex data to a real Covariance. "
                "Create it with Covariance.empty(p, complex=True)."
            )
        return state._make_empty(state.batch_shape, component_count)

    def _get_precision_arrays(self) -> list[AnyArray]:
        """Return the accumulator's contribution to `Inputs.precision_arrays`.

        Promotion with float32, the lowest compute dtype, keeps the dtype of accumulated rows. It
        maps the weakly typed leaves of a traced `empty` to float32, so the rows set the precision.
        """
        if self._is_empty:
            return []
        factor = self._accumulator.factor
        if not isinstance(factor, jax.Array):
            return [factor]
        with use_standard_promotion():
            return [np.empty(0, jax.dtypes.result_type(factor, np.float32))]

    def _to_inputs(self, argument_name: str = "Covariance") -> Inputs:
        """Return the accumulator as `Inputs`, with arguments named `{argument_name}.{field}`."""
        accumulator = self._accumulator
        if self._is_empty and not self._is_traced:
            # With NumPy leaves, the other arguments determine the array type of the result.
            accumulator = jax.tree.map(np.asarray, accumulator)
        fields = get_named_fields(argument_name, accumulator)
        return Inputs(
            AccumulatorReader(accumulator.mean.shape[-1]),
            self._make_alignment(),
            {name: Argument(*field) for name, field in fields.items()},
            self._get_precision_arrays(),
            self.regressors,
            self._output_count,
            self.multi_output,
            self._axis,
            self._component_count,
            self._has_exact_mean,
        )

    def _make_alignment(self) -> Alignment:
        """Return the `Alignment` that matches new arguments to the labels so far."""
        added_axis = None if self._axis is None else Axis(get_axis_labels(self._axis, self._labels))
        return Alignment(self._labels, "the Covariance", added_axis)

    def _add_covariance(self, other: Covariance, alignment: Alignment) -> Covariance:
        """Return the merge with `other`, whose labels were already matched by `alignment`."""
        state = self._prepare_update(other._component_count)
        other = other._prepare_update(self._component_count)
        inputs = other._to_inputs("other")
        state._check_columns("other has", inputs)
        if state._is_empty and other._is_empty:
            batch_shape = broadcast_batch_shapes(
                {"Covariance": state.batch_shape, "other": other.batch_shape}
            )
            return state._make_empty(batch_shape, state._component_count)
        own_inputs = state._to_inputs().with_precision_of(inputs.precision_arrays)
        is_rounded = other._has_exact_mean or own_inputs.can_lose_digits(inputs.arguments)
        accumulator = own_inputs.solve(FunctionSolver(streaming.add_accumulator), inputs.arguments)
        if state._axis is None and isinstance(other._axis, Groups):
            state = dataclasses.replace(state, _axis=other._axis)
        return state._replace_accumulator(accumulator, alignment, is_rounded)

    def _replace_accumulator(
        self, accumulator: Accumulator, alignment: Alignment, is_rounded: bool
    ) -> Covariance:
        """Return the state after an update, whose rows had more digits if `is_rounded`."""
        return dataclasses.replace(
            self,
            _accumulator=accumulator,
            _labels=alignment.labels,
            _has_exact_mean=self._has_exact_mean or is_rounded,
            _is_empty=False,
        )

    def _check_columns(self, message_prefix: str, inputs: Inputs) -> None:
        """Raise `ValueError` unless `inputs` has the same column layout."""
        layout = (
            inputs.regressor_count,
            inputs.output_count,
            inputs.multi_output,
            inputs.component_count,
        )
        if layout != self._column_layout:
            raise ValueError(
                f"{message_prefix} {_describe_columns(*layout)}, but this Covariance has "
                f"{_describe_columns(*self._column_layout)}. Both must have the same columns. "
                "For a single row, call update_row."
            )

    def _check_batch_shapes(self, batch_shapes: dict[str, tuple[int, ...]]) -> None:
        """Raise `ValueError` unless `batch_shapes` broadcast to `batch_shape`.

        A larger batch usually means that a block of rows was passed where one row is expected.
        """
        broadcast_shape = broadcast_batch_shapes({"Covariance": self.batch_shape, **batch_shapes})
        if broadcast_shape != self.batch_shape:
            actual = ", ".join(f"{name} {shape}" for name, shape in batch_shapes.items())
            raise ValueError(
                f"The leading axes ({actual}) must broadcast to this Covariance's batch shape "
                f"{self.batch_shape}. Use Covariance.empty(p, batch_shape) for several channels, "
                "or call update for several rows."
            )


def _describe_columns(
    regressor_count: int, output_count: int, multi_output: bool, component_count: int
) -> str:
    regressors = "complex regressors" if component_count == 2 else "regressors"
    outputs = f"{output_count} joint outputs" if multi_output else "one y"
    return f"{regressor_count} {regressors} and {outputs}"


def covariance(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    window: Window | None = None,
    by: Any = None,
    time: Any = None,
    group_count: int | None = None,
    multi_output: bool = False,
) -> Covariance:
    """Summarize `[X y]`, with the accuracy of a QR factorization of the centered rows.

    Args:
        X: `(..., n, p)`, or `(n,)` for one regressor. Rows with a NaN are skipped.
        y: `(..., n)`. Its leading axes broadcast with those of X. X and y may be complex.
        weights: `(..., n)` inverse variances, up to a common factor. Rows of weight 0 are skipped.
        window, by, time, group_count: as for `tls`. The axis of windows or of groups becomes the
            last batch axis.
        multi_output: whether y is `(..., n, d)`, with `d` outputs to fit jointly.

    Returns:
        A `Covariance`, which can be updated, merged, and passed to an estimator instead of X and y.

    Example:
        >>> covariance([0, 1, 2, 3], [0, 1, 1, 2]).matrix.round(3)
        array([[1.667, 1.   ],
               [1.   , 0.667]])
    """
    grouping = Grouping(window, by, time, group_count)
    return summarize_inputs(read_rows(X, y, weights, multi_output, grouping, "either"))


def summarize_inputs(inputs: Inputs) -> Covariance:
    """Return the `Covariance` of the validated rows in `inputs`."""
    dtype = inputs.get_dtype()
    shifted_inputs, offsets = remove_offsets(inputs, dtype, has_intercept=True)
    accumulator = shifted_inputs.solve(streaming.Accumulate())
    if offsets:
        for name, (array, axes, _) in inputs.arguments.items():
            if name != "weights":
                check_rounding(insert_missing_axes(array, axes), dtype, name, term_count=2)
        accumulator = evaluate(streaming.add_offsets, None, accumulator, offsets.x, offsets.y)
    return Covariance(
        accumulator,
        inputs.regressor_count,
        inputs.multi_output,
        inputs.axis,
        inputs.component_count,
        inputs.alignment.labels,
        _has_exact_mean=offsets is not None,
        _is_empty=False,
    )
