"""The `stderr` option of `tls` and `ols`, and the `noise` option of `tls`."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxtls._api.inputs import Inputs
from jaxtls._core.validation import is_integer
from jaxtls._execution.job import Argument


@jax.tree_util.register_static
@dataclass(frozen=True)
class HAC:
    """Heteroscedasticity- and autocorrelation-consistent standard errors.

    This is the Newey-West estimator, with Bartlett weights and no small-sample correction. The rows
    must be in time order and evenly spaced, with NaN for missing rows.

    Attributes:
        lags: the maximum lag, in rows, at which residuals may be correlated. 0 allows only unequal
            variances. With None, each fit selects it from its residuals and sets `Fit.lags`.
    """

    lags: int | None = None

    def __post_init__(self) -> None:
        if self.lags is not None and not (is_integer(self.lags) and self.lags >= 0):
            raise ValueError(
                f"HAC lags must be a nonnegative integer, static under jit, but got {self.lags!r}. "
                "Omit lags to select it automatically for each fit."
            )


def read_stderr(stderr: Any, row_count: int) -> HAC | None:
    """Validate and return `stderr`, whose lags must be fewer than `row_count`."""
    if stderr is not None and not isinstance(stderr, HAC):
        raise ValueError(
            f"stderr must be None, jaxtls.HAC() or jaxtls.HAC(lags), but got {stderr!r}. "
            "For heteroscedastic but uncorrelated residuals, pass HAC(0)."
        )
    if stderr is not None and stderr.lags and stderr.lags >= row_count:
        raise ValueError(
            f"HAC({stderr.lags}) needs more rows than lags, but X has {row_count} rows. "
            "Pass fewer lags, or HAC() to select lags automatically."
        )
    return stderr


_NOISE_HELP = """noise is the noise level of each column of [X y], up to a common factor:
  noise="equal"            the same in every column, as for identical sensors in the same units
  noise="standardize"      proportional to each column's standard deviation
  noise=[0.1, 0, 0.5]      standard deviations, with 0 for an exact column; estimates suffice
  noise=Correlated(matrix) a covariance matrix
If X is exact, call jaxtls.ols instead."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Correlated:
    """Noise that is correlated between columns, and independent between rows.

    Attributes:
        covariance: `(..., p + d, p + d)`, the noise covariance of `[X y]`, up to a common factor.
            It may be singular. A fit whose matrix is not symmetric positive semidefinite gets
            `Status.BAD_VALUE`. For complex inputs it is Hermitian, as `numpy.cov` returns it.
    """

    covariance: Any


def read_noise(noise: Any, inputs: Inputs) -> dict[str, Argument]:
    """Validate `noise`, and return its array, if any, as a solver parameter."""
    m = inputs.regressor_count + inputs.output_count
    column_order = f"{inputs.regressor_count} of X and then {inputs.output_count} of y"
    if noise is None:
        raise MissingNoiseError(
            f"tls needs noise=, because no default is correct for all inputs.\n{_NOISE_HELP}"
        )
    if isinstance(noise, str):
        if noise not in ("equal", "standardize"):
            raise ValueError(f"Unknown noise={noise!r}.\n{_NOISE_HELP}")
        return {}
    if isinstance(noise, Correlated):
        matrix = inputs.alignment.read(
            noise.covariance, "noise", "columns", "columns", real=inputs.component_count == 1
        )
        if matrix.shape[-2:] != (m, m):
            raise ValueError(
                f"noise=Correlated(covariance) must be (..., {m}, {m}), for the columns "
                f"{column_order}, but got {matrix.shape}. For standard deviations, pass the array "
                "itself as noise."
            )
        return {"noise_covariance": Argument(matrix, "rc", inputs.component_count == 2)}
    std = inputs.alignment.read(noise, "noise", "columns")
    if std.shape[-1:] != (m,):
        raise ValueError(
            f"noise must be (..., {m}), one standard deviation per column, {column_order}, "
            f"but got {std.shape}.\n{_NOISE_HELP}"
        )
    return {"noise_std": Argument(std, "c")}


class MissingNoiseError(TypeError, ValueError):
    """`noise` was omitted (a `TypeError`) or passed as None (a `ValueError`)."""
