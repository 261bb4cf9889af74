"""scikit-learn regressors that wrap the estimators, for pipelines and hyperparameter searches."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

import jaxtls
from jaxtls._core.arrays import promote_arrays
from jaxtls._core.conversion import as_array
from jaxtls._core.dataframes import as_dataframe, is_pandas
from jaxtls._core.extras import require_extra
from jaxtls._core.labels import get_axes, get_column_names

with require_extra("sklearn"):
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.metrics import r2_score
    from sklearn.utils import Tags, check_array, check_consistent_length
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

__all__ = ["FitWarning", "PCRRegressor", "StepwiseRegressor", "TLSRegressor"]

# The estimators detect non-finite values, so scikit-learn's check would be a redundant pass.
_ARRAY_CHECKS: dict[str, Any] = {"ensure_all_finite": False, "dtype": [np.float64, np.float32]}
_Y_CHECKS = _ARRAY_CHECKS | {"ensure_2d": False}


def _select_input(original: Any, validated: np.ndarray, name: str) -> Any:
    """Return the argument `name` with the labels, mask and digits that `validated` has lost."""
    has_labels = get_axes(original) or get_column_names(original)
    try:
        array = as_array(original, name)
    except TypeError:
        # Unlike the estimators, scikit-learn accepts numbers of dtype object or category.
        if is_pandas(original):
            return original.astype(validated.dtype)
        if has_labels:
            raise
        return np.ma.array(validated, mask=np.ma.getmask(original))
    if has_labels:
        return original
    return validated if isinstance(array, jax.Array) else array


def _get_single_column(y: Any) -> Any:
    """Return `y (n, 1)` as `(n,)`, with its labels or mask."""
    if is_pandas(y):
        return y.iloc[:, 0]
    if isinstance(y, Sequence):
        return [value for (value,) in y]
    return (y if (dataframe := as_dataframe(y)) is None else dataframe)[:, 0]


def _to_float_array(array: Any) -> np.ndarray:
    """Return `array` as a floating NumPy array, with NaN for masked entries."""
    return np.asarray(promote_arrays(array)[0])


class FitWarning(UserWarning):
    """Warning that a fit produced estimates, but its status is not `OK`."""


class _Regressor(RegressorMixin, BaseEstimator):
    """Base class that passes its parameters to `_estimator` as keyword arguments."""

    _estimator: ClassVar[Callable[..., jaxtls.Fit]]

    def fit(self, X: Any, y: Any, weights: Any = None) -> Self:
        """Fit the model, excluding every row that contains a NaN or a masked value.

        The labels of X, y, `weights` and `noise` are matched as in `jaxtls.tls`.

        Args:
            X: `(n, p)` regressors.
            y: `(n,)` outputs, or `(n, d)` for `TLSRegressor`.
            weights: `(n,)` inverse variances. Unlike `sample_weight`, they are not row counts.

        Raises:
            ValueError: If the coefficients are NaN. Any other status except `OK` emits a
                `FitWarning`.
        """
        X_array, y_array = validate_data(self, X, y, validate_separately=(_ARRAY_CHECKS, _Y_CHECKS))
        X, y = _select_input(X, X_array, "X"), _select_input(y, y_array, "y")
        options = self.get_params()
        if y_array.ndim == 2 and self.__sklearn_tags__().target_tags.multi_output:
            options["multi_output"] = True
        elif y_array.ndim == 2:
            column_or_1d(y_array, warn=True)  # Raises for several columns, and warns for one.
            y = _get_single_column(y)
        options["intercept"] = options.pop("fit_intercept")
        result = type(self)._estimator(X, y, weights=weights, **options)

        status = jaxtls.Status(result.status.item())
        if np.isnan(result.coef).any():
            raise ValueError(f"Cannot fit {len(y_array)} samples. {status.name}: {status.meaning}.")
        if not result.ok:
            warnings.warn(f"{status.name}: {status.meaning}.", FitWarning, stacklevel=2)
        self.result_ = result
        self.coef_, self.intercept_ = result.coef.T, result.intercept[()]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return `X @ coef_.T + intercept_`, which is NaN for a row with a missing value."""
        X = self._read_regressors(X)
        return self.result_.predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the complete rows, averaged over the outputs.

        Args:
            X: `(n, p)` regressors.
            y: `(n,)` or `(n, d)` outputs.
            sample_weight: `(n,)` weights of the rows in R².

        Raises:
            ValueError: If a value is infinite, or if every row has a NaN or a masked value in X,
                y or `sample_weight`.
        """
        X, y_array = self._read_regressors(X), check_array(y, input_name="y", **_Y_CHECKS)
        y = _select_input(y, y_array, "y")
        alignment = self.result_._make_alignment()
        X = alignment.read_columns(X, "X", "regressors")
        y = _to_float_array(alignment.read_columns(y, "y", "outputs"))
        if sample_weight is not None:
            sample_weight = _to_float_array(alignment.read(sample_weight, "sample_weight", "rows"))
        check_consistent_length(X, y, sample_weight)
        if np.isinf(X).any() or np.isinf(y).any():
            raise ValueError("Cannot score: X or y contains an infinity. Mark bad values as NaN.")

        predictions = self.result_.predict(X)
        columns = (y, predictions) if sample_weight is None else (y, predictions, sample_weight)
        is_complete = ~np.isnan(np.column_stack(columns)).any(axis=1)
        if not is_complete.any():
            raise ValueError(f"Cannot score: all {len(y)} rows have a missing value.")
        sample_weight = None if sample_weight is None else sample_weight[is_complete]
        return r2_score(y[is_complete], predictions[is_complete], sample_weight=sample_weight)

    def _read_regressors(self, X: Any) -> Any:
        """Validate `X` against the fitted regressors, and return it with its labels or mask."""
        check_is_fitted(self)
        return _select_input(X, validate_data(self, X, reset=False, **_ARRAY_CHECKS), "X")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class TLSRegressor(_Regressor):
    """Total least squares regressor, with the options of `jaxtls.tls`.

    `noise` is required. The columns of a 2-D y are fitted jointly.

    Attributes:
        coef_: Coefficients `(p,)`, or `(d, p)` for a 2-D y.
        intercept_: A scalar, or `(d,)` for a 2-D y.
        result_: The `Fit`, which includes the standard errors and the status.
    """

    _estimator = jaxtls.tls

    def __init__(
        self,
        noise: Any = None,
        *,
        rank: int | None = None,
        alpha: float | None = None,
        noise_tolerance: float = 0.1,
        robust: bool = False,
        stderr: jaxtls.HAC | None = None,
        fit_intercept: bool = True,
    ) -> None:
        self.noise = noise
        self.rank = rank
        self.alpha = alpha
        self.noise_tolerance = noise_tolerance
        self.robust = robust
        self.stderr = stderr
        self.fit_intercept = fit_intercept

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class PCRRegressor(_Regressor):
    """Principal component regressor, with the options of `jaxtls.pcr`.

    It has the same fitted attributes as `TLSRegressor`.
    """

    _estimator = jaxtls.pcr

    def __init__(
        self,
        alpha: float | None = None,
        *,
        rank: int | None = None,
        scale: bool = True,
        pool: bool = True,
        fit_intercept: bool = True,
    ) -> None:
        self.alpha = alpha
        self.rank = rank
        self.scale = scale
        self.pool = pool
        self.fit_intercept = fit_intercept


class StepwiseRegressor(_Regressor):
    """Stepwise regressor, with the options of `jaxtls.stepwise`.

    It has the same fitted attributes as `TLSRegressor`.
    """

    _estimator = jaxtls.stepwise

    def __init__(
        self,
        alpha_enter: float = 0.05,
        alpha_remove: float = 0.10,
        *,
        force: Sequence[int] | None = None,
        fit_intercept: bool = True,
    ) -> None:
        self.alpha_enter = alpha_enter
        self.alpha_remove = alpha_remove
        self.force = force
        self.fit_intercept = fit_intercept
