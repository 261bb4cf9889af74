"""The `Fit` result type, which every estimator returns."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import AnyArray, get_namespace, is_complex
from jaxtls._core.distributions import compute_critical_t, compute_two_sided_pvalue
from jaxtls._core.labels import NO_LABELS, ColumnNames, Labels
from jaxtls._core.status import Status
from jaxtls._core.validation import check_probability
from jaxtls._results import prediction
from jaxtls._results.base import (
    BatchResult,
    register_result_dataclass,
    restore_labels,
)
from jaxtls._results.formatting import make_summary_table
from jaxtls._results.origin import Origin
from jaxtls._results.row_fits import find_row_fits
from jaxtls._windows.axis import AddedAxis

_ESTIMATE_FIELDS = (
    *("coef", "intercept", "stderr", "intercept_stderr", "sigma", "r2", "cov"),
    *("singular_values", "f_statistic", "entry_coef"),
)


def _is_concrete_array(value: Any) -> bool:
    """Return whether `value` is an array whose elements this process can read."""
    if isinstance(value, np.ndarray | np.generic):
        return True
    return (
        isinstance(value, jax.Array)
        and not isinstance(value, jax.core.Tracer)
        and value.is_fully_addressable
    )


@register_result_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(BatchResult):
    """A batch of fits of `y ≈ X @ coef + intercept`, as an immutable pytree.

    Every array has the batch axes first, followed by any axis of windows or groups. The
    output axis `d` exists only with `multi_output=True`. An estimate that could not be computed is
    NaN and has a zero derivative.

    Attributes:
        coef: `(..., p, d)` regression coefficients.
        intercept: `(..., d)` intercept, which is 0 with `intercept=False`.
        stderr: `(..., p, d)` standard errors of `coef`. They assume independent rows, unless
            `stderr=HAC()`. The real and imaginary parts of a complex estimate each have the
            standard error `stderr / √2`.
        intercept_stderr: `(..., d)` standard error of `intercept`.
        sigma: `(..., d)` residual standard deviation at weight 1. For `tls`, the factor `(...)`
            that converts `noise` to standard deviations.
        r2: `(..., d)` fraction of the scatter of y that the predictions explain: about its mean,
            or about 0 with `intercept=False`. It is NaN for a constant y.
        count: `(...)` number of rows used.
        dof: `(...)` residual degrees of freedom.
        rank: `(...)` rank of the model, excluding the intercept.
        status: `(...)` `Status` code.
        cov: With `cov=True`, the covariance `(..., p + 1, p + 1)` of `coef` followed by
            `intercept`, or `(..., p + 1, d, p + 1, d)`. Otherwise None.
        kept: `(..., p)` mask of the components that `pcr` selected, or of the columns that
            `stepwise` selected.
        singular_values: `(..., p)` for `pcr`, in descending order, which is also that of `kept`.
        f_statistic: `(..., p)` for `pcr`, each component's F statistic at the step that tests it.
        entry_coef: `(..., p)` for `stepwise`, the coefficient that each dropped column would have
            on entering the final model, and `coef` for a kept column. `stderr`, `pvalue` and
            `conf_int` describe this estimate.
        outliers: `(..., n)` with `robust=True`, the mask of the rows excluded as outliers. It has
            no axis of groups.
        lags: `(...)` with `stderr=HAC(...)`, the number of lags that the standard errors include.
    """

    coef: AnyArray
    intercept: AnyArray
    stderr: AnyArray
    intercept_stderr: AnyArray
    sigma: AnyArray
    r2: AnyArray
    count: AnyArray
    dof: AnyArray
    rank: AnyArray
    status: AnyArray
    cov: AnyArray | None = None
    kept: AnyArray | None = None
    singular_values: AnyArray | None = None
    f_statistic: AnyArray | None = None
    outliers: AnyArray | None = None
    lags: AnyArray | None = None
    entry_coef: AnyArray | None = None
    _origin: Origin | None = None
    _has_intercept: bool = dataclasses.field(default=True, metadata={"static": True})
    _axis: AddedAxis | None = dataclasses.field(default=None, metadata={"static": True})
    _names: ColumnNames = dataclasses.field(default=ColumnNames(), metadata={"static": True})
    _labels: Labels = NO_LABELS

    @property
    def pvalue(self) -> AnyArray:
        """The two-sided p-value of each coefficient against 0, with the shape of `coef`."""
        xp = get_namespace(self.coef)
        has_positive_stderr = self.stderr > 0
        coef = xp.where(has_positive_stderr, self._tested_coef, 0)
        stderr = xp.where(has_positive_stderr, self.stderr, 1)
        dof = self._safe_dof
        if is_complex(coef):
            # The survival function of F(2, 2 dof).
            f_statistic = (coef.real / stderr) ** 2 + (coef.imag / stderr) ** 2
            pvalue = xp.exp(-dof * xp.log1p(f_statistic / dof))
        else:
            pvalue = compute_two_sided_pvalue(coef / stderr, dof)
        # In an exact fit, a nonzero coefficient has p-value 0 and a zero coefficient has NaN.
        is_exact_nonzero = (self.stderr == 0) & (self._tested_coef != 0)
        return xp.where(is_exact_nonzero, 0, xp.where(has_positive_stderr, pvalue, np.nan))

    def conf_int(self, level: float = 0.95) -> tuple[AnyArray, AnyArray]:
        """Return each coefficient's confidence interval, from Student's t distribution.

        Args:
            level: Confidence level, between 0 and 1.

        Returns:
            The lower and upper bounds, each with the shape of `coef`. For a complex coefficient,
            their real parts bound its real part and their imaginary parts its imaginary part.
        """
        level = check_probability("level", level)
        xp, has_stderr = get_namespace(self.coef), self.stderr >= 0
        component_count = 2 if is_complex(self.coef) else 1
        critical_t = compute_critical_t(1 - level, component_count * self._safe_dof)
        half_width = critical_t * xp.where(has_stderr, self.stderr, 0)
        if component_count == 2:
            half_width = half_width.astype(self.coef.dtype) * ((1 + 1j) / 2**0.5)
        return (
            xp.where(has_stderr, self._tested_coef - half_width, np.nan),
            xp.where(has_stderr, self._tested_coef + half_width, np.nan),
        )

    def predict(self, X: Any, ahead: int | None = None, *, by: Any = None) -> AnyArray:
        """Return `X @ coef + intercept`.

        Args:
            X: `(..., n, p)` regressors. For a windowed fit, X starts at the same row as the
                fitted series. Labeled columns and channels are matched by name.
            ahead: For a windowed fit only. Row `t` uses the latest window that ends at or before
                `t - ahead`. The default is 1, so that no row contributes to its own prediction.
            by: `(n,)` the group of each row, for a grouped fit. With windows, it is needed only if
                X has more rows than were fitted, and `ahead` counts the rows of the group.

        Returns:
            `(..., n, d)` predictions, which are NaN where the row of X or the fit is missing.
        """
        return self._compute_predictions(X, None, ahead, by)

    def residuals(self, X: Any, y: Any, ahead: int | None = None, *, by: Any = None) -> AnyArray:
        """Return `y - predict(X, ahead, by=by)`, which is NaN where either operand is missing.

        Labeled rows and channels are returned in the order of X and of the fit.
        """
        if y is None:
            raise TypeError("y is missing. For the fitted values, call predict(X).")
        return self._compute_predictions(X, y, ahead, by)

    def filled(self, value: Any) -> Fit:
        """Return a copy with each NaN estimate replaced by `value`. `status` is unchanged."""
        if np.ndim(value):
            raise ValueError(f"value must be a scalar, but has the shape {np.shape(value)}.")

        def fill_nan(array: AnyArray) -> AnyArray:
            xp = get_namespace(array, value)
            return xp.where(array == array, array, value).astype(array.dtype)

        estimates = {name: getattr(self, name) for name in _ESTIMATE_FIELDS}
        fit = dataclasses.replace(self, **jax.tree.map(fill_nan, estimates))
        origin = self._origin and self._origin.replace_missing(fit.intercept)
        return dataclasses.replace(fit, _origin=origin)

    def summary(self) -> str:
        """Return a text table of one fit's terms, or of a batch's statuses and percentiles.

        It reads the array values, so it cannot be called under `jit`.
        """
        return make_summary_table(self).to_text()

    def to_frame(self) -> Any:
        """Return a pandas DataFrame, labeled with the column names and the index of the input.

        A single fit has one row per term, with its `coef`, `stderr`, `pvalue`, and the `lower` and
        `upper` bounds of its 95% confidence interval. A batch has one row per fit, group or window,
        and its `["coef"]` and `["stderr"]` groups have one column per term.
        """
        from jaxtls._results.dataframe import to_dataframe

        return to_dataframe(self)

    def __repr__(self) -> str:
        if self._can_summarize:
            return self.summary()
        return f"Fit(coef={self.coef!r}, status={self.status!r}, ...)"

    def _repr_html_(self) -> str | None:
        return make_summary_table(self).to_html() if self._can_summarize else None

    def _make_alignment(self, has_group_axis: bool = False) -> Alignment:
        """Return the `Alignment` that matches new data to the fitted labels."""
        labels = restore_labels(self._labels, self._names)
        return Alignment(labels, "the fit", self._get_group_axis() if has_group_axis else None)

    def _compute_predictions(self, X: Any, y: Any, ahead: int | None, by: Any) -> AnyArray:
        """Return the predictions for `X`, or the residuals unless `y` is None."""
        alignment = self._make_alignment()
        X = alignment.read_columns(X, "X", "regressors", real=False)
        if y is not None:
            y = alignment.read_outputs(y, self._is_multi_output, real=False)
        row_fits = find_row_fits(self._intact_axis, alignment, X, "X", ahead, by)
        plane = prediction.Plane(self.coef, self.intercept, self._origin)
        return prediction.predict_rows(plane, self._is_multi_output, X, y, row_fits)

    @property
    def _can_summarize(self) -> bool:
        """Whether the leaves are concrete fit results. `jax.tree.map` can store anything."""
        if not all(map(_is_concrete_array, (self.coef, self.stderr, self.status, self.dof))):
            return False
        if self.status.dtype.kind != "i" or self.coef.ndim <= self.status.ndim:
            return False
        return bool(np.isin(self.status, list(Status)).all())

    @property
    def _tested_coef(self) -> AnyArray:
        """The estimate that `stderr` describes."""
        return self.coef if self.entry_coef is None else self.entry_coef

    @property
    def _is_multi_output(self) -> bool:
        return self.intercept.ndim > self.status.ndim

    @property
    def _safe_dof(self) -> AnyArray:
        """The degrees of freedom of `stderr`, or 1 if nonpositive, shaped to broadcast with it."""
        xp, dof = get_namespace(self.dof), self.dof.astype(self.stderr.dtype)
        dof = dof.reshape(dof.shape + (1,) * (self.coef.ndim - dof.ndim))
        if self.entry_coef is not None:
            dof = xp.where(self.kept, dof, dof - 1)  # An entering column uses one more.
        return xp.where(dof > 0, dof, 1)
