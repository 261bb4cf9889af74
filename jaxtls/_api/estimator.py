"""The steps that all estimators share: read the inputs, run the solver and label the result."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxtls._api.covariance import Covariance
from jaxtls._api.grouping import Grouping
from jaxtls._api.inputs import Inputs, NumberKind, read_rows
from jaxtls._api.offsets import remove_offsets
from jaxtls._core.conversion import ComplexDataError
from jaxtls._core.labels import NO_LABELS
from jaxtls._core.validation import check_flags
from jaxtls._execution.evaluation import evaluate
from jaxtls._execution.job import Argument
from jaxtls._results.fit import Fit
from jaxtls._results.origin import restore_offsets
from jaxtls._solvers.base import Model, Solver


def read_inputs(
    X: Any,
    y: Any,
    weights: Any,
    multi_output: bool,
    grouping: Grouping,
    number_kind: NumberKind = "real",
) -> Inputs:
    """Convert and validate an estimator's data arguments. `X` holds rows or is a `Covariance`."""
    if not isinstance(X, Covariance):
        return read_rows(X, y, weights, multi_output, grouping, number_kind)
    if number_kind == "real" and X._component_count == 2:
        raise ComplexDataError("This Covariance is complex. Only tls and ols can fit it.")
    for name, value in {"y": y, "weights": weights, **grouping._asdict()}.items():
        if value is not None:
            raise ValueError(
                f"A Covariance has no rows to apply {name} to. Pass {name} to covariance() instead."
            )
    if multi_output and not X.multi_output:
        raise ValueError(
            "This Covariance has a single y. Pass multi_output=True to covariance() instead."
        )
    return X._to_inputs()


def read_model(inputs: Inputs, intercept: bool, cov: bool) -> Model:
    """Validate `intercept` and `cov`, and return the `Model` that configures a solver."""
    check_flags(intercept=intercept, cov=cov)
    return Model(inputs.regressor_count, bool(intercept), inputs.multi_output, bool(cov))


def run_estimator(
    inputs: Inputs,
    solver: Any,
    parameters: Mapping[str, Argument] | None = None,
    wrap_solver: Callable[[Any], Solver] = lambda solver: solver,
) -> Any:
    """Run `wrap_solver(solver)` on `inputs`, and attach the added axis and labels to the result.

    `solver` is a dataclass with a `model`.
    """
    model = solver.model
    inputs, offsets = remove_offsets(inputs, inputs.get_dtype(parameters), model.fit_intercept)
    if offsets and offsets.has_x:
        # Moving the intercept changes its standard error by its covariance with the coefficients.
        solver = dataclasses.replace(solver, model=dataclasses.replace(model, cov=True))
    result = inputs.solve(wrap_solver(solver), parameters)
    fields: dict[str, Any] = {} if inputs.axis is None else {"_axis": inputs.axis}
    if isinstance(result, Fit):
        if offsets:
            result = evaluate(restore_offsets, model.cov, result, offsets.x, offsets.y)
        if (labels := inputs.alignment.labels) is not NO_LABELS:
            fields |= {"_names": labels.names, "_labels": labels}
        if not model.fit_intercept:
            fields["_has_intercept"] = False
    return dataclasses.replace(result, **fields) if fields else result
