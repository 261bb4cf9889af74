"""Baselines that compute rolling least squares coefficients, with an intercept, in polars."""

import numpy as np
import polars as pl
import polars_ds
import polars_ols


def build_dataframe(X: np.ndarray, y: np.ndarray) -> pl.DataFrame:
    """Return X `(series_count, n, p)` and y in long format, with a `series` index column."""
    columns = {f"x{i}": np.ascontiguousarray(X[..., i]).ravel() for i in range(X.shape[2])}
    series_index = np.repeat(np.arange(len(y)), y.shape[1])
    return pl.DataFrame({**columns, "y": y.ravel(), "series": series_index}).set_sorted("series")


def _evaluate_per_series(dataframe: pl.DataFrame, expression: pl.Expr) -> pl.Series:
    has_multiple_series = dataframe["series"][-1] > 0
    expression = expression.over("series") if has_multiple_series else expression
    return dataframe.select(expression).to_series()


def fit_polars_ols(dataframe: pl.DataFrame, window_size: int) -> pl.Series:
    """Return a struct of coefficients for each row of `dataframe`, using polars-ols."""
    options = polars_ols.RollingKwargs(window_size=window_size, min_periods=window_size)
    regressors = dataframe.columns[:-2]
    expression = polars_ols.compute_rolling_least_squares(
        "y", *regressors, add_intercept=True, mode="coefficients", rolling_kwargs=options
    )
    return _evaluate_per_series(dataframe, expression)


def fit_polars_ds(dataframe: pl.DataFrame, window_size: int) -> pl.Series:
    """Return a struct with a list of coefficients for each row of `dataframe`, using polars-ds."""
    expression = polars_ds.rolling_lin_reg(
        *dataframe.columns[:-2], target="y", window_size=window_size, add_bias=True
    )
    return _evaluate_per_series(dataframe, expression)
