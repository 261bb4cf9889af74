"""Plots of a single fit or spectrum."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxtls._core.arrays import to_host_array
from jaxtls._core.distributions import compute_critical_t
from jaxtls._core.integers import ceil_divide
from jaxtls._core.status import Status
from jaxtls._core.validation import check_probability, check_record_shapes
from jaxtls._results.fit import Fit
from jaxtls._results.spectrum import Spectrum
from jaxtls._results.terms import Terms
from jaxtls.plot._style import (
    BLUE,
    GRAY,
    VERMILION,
    add_legend,
    check_unbatched,
    escape_mathtext,
    get_or_create_axes,
)

# Rows are subsampled to at most this many points, since more would only overplot.
_MAX_POINTS = 20_000
# The number of points at which the fitted line and its confidence band are evaluated.
_GRID_SIZE = 100


def fit(
    result: Fit, X: Any, y: Any, term: int | str = 0, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Plot the rows, the fitted line and its confidence band against one regressor.

    Any other regressors are fixed at their means, and y is adjusted for them.

    Args:
        result: A single real fit of one output, computed with `cov=True`.
        X: `(n, p)` regressors that were fitted.
        y: `(n,)` outputs that were fitted.
        term: The name or index of the regressor on the horizontal axis.
        level: The confidence level of the band.
        ax: The axes to draw on. If None, a new figure is created.
    """
    check_unbatched(result, "fit")
    if result.cov is None:
        raise ValueError("The confidence band requires result.cov, which is None. Pass cov=True.")
    if result.intercept.ndim or np.iscomplexobj(result.coef):
        raise ValueError("This plot requires a fit of one real output. Fit that output separately.")
    alignment = result._make_alignment()
    arrays = alignment.read_columns(X, "X", "regressors"), alignment.read_outputs(y, False)
    if result.outliers is not None:
        alignment.check_source_rows("X", "to mark their outliers")
    X, y = (to_host_array(np.asanyarray(array), np.dtype(float)) for array in arrays)
    terms, result = Terms.from_fit(result), jax.tree.map(np.asarray, result)
    column = Terms(terms.fit, terms.names[:-1]).find_index(term) % len(result.coef)
    check_record_shapes(X, y, None, False)
    X = X.reshape(len(y), -1)
    is_complete = np.isfinite(X).all(axis=1) & np.isfinite(y)
    is_outlier = is_complete & (False if result.outliers is None else result.outliers)
    is_inlier = is_complete & ~is_outlier
    if np.isnan(result.coef).any() or not is_inlier.any():
        status = Status(result.status.item())
        raise ValueError(f"There is no fit to plot. {status.name}: {status.meaning}.")

    x = X[:, column]
    grid_x = np.linspace(x[is_inlier].min(), x[is_inlier].max(), _GRID_SIZE)
    grid_design = np.tile(np.append(X[is_inlier].mean(axis=0), 1), (_GRID_SIZE, 1))
    grid_design[:, column] = grid_x
    other_regressors = np.delete(X - grid_design[0, :-1], column, axis=1)
    adjusted_y = y - other_regressors @ np.delete(result.coef, column)
    fitted_y = grid_design @ terms.fit.coef
    critical_t = compute_critical_t(1 - check_probability("level", level), result.dof.astype(float))
    fitted_variance = np.vecdot(grid_design @ result.cov, grid_design)
    half_width = critical_t * np.sqrt(np.maximum(fitted_variance, 0))

    ax = get_or_create_axes(ax)
    subsample = np.flatnonzero(is_inlier)[:: ceil_divide(is_inlier.sum(), _MAX_POINTS)]
    opacity = float(np.clip(20 / np.sqrt(len(subsample)), 0.1, 1))
    ax.plot(
        x[subsample], adjusted_y[subsample], ".", color=GRAY, alpha=opacity, zorder=1, label="rows"
    )
    if is_outlier.any():
        ax.plot(x[is_outlier], adjusted_y[is_outlier], "x", color=VERMILION, label="outliers")
    line_label = "fit" if result.ok else f"fit ({Status(result.status.item()).name})"
    ax.plot(grid_x, fitted_y, color=BLUE, label=line_label)
    ax.fill_between(
        grid_x,
        fitted_y - half_width,
        fitted_y + half_width,
        color=BLUE,
        alpha=0.25,
        lw=0,
        label=f"{100 * level:g}% band",
    )
    y_label = (result._names.outputs or ["y"])[0] + (", adjusted" if other_regressors.size else "")
    ax.set(xlabel=escape_mathtext(terms.names[column]), ylabel=escape_mathtext(y_label))
    add_legend(ax)
    return ax


def spectrum(result: Spectrum | Fit, kept: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the singular values, and mark each as kept or dropped.

    Args:
        result: A single `Spectrum`, or a single fit from `pcr`.
        kept: A boolean mask, or the number of leading components, such as the `rank` of a
            truncated fit. The default is `result.kept` for a `pcr` fit, and the numerical rank
            `result.rank` for a `Spectrum`.
        ax: The axes to draw on. If None, a new figure is created.
    """
    check_unbatched(result, "spectrum")
    if result.singular_values is None:
        raise ValueError(
            "result.singular_values is None: only pcr returns it. "
            "Pass jaxtls.spectrum(X, y) and kept=fit.rank."
        )
    values = np.asarray(result.singular_values)
    if kept is None:
        kept = result.kept if isinstance(result, Fit) else result.rank
    components, ax = np.arange(1, len(values) + 1), get_or_create_axes(ax)
    kept = np.asarray(kept, bool) if np.ndim(kept) else components <= int(kept)
    ax.plot(components, values, color=GRAY, lw=0.8)
    ax.plot(components[kept], values[kept], "o", color=BLUE, label="kept")
    ax.plot(components[~kept], values[~kept], "o", color=VERMILION, mfc="white", label="dropped")
    ax.set(xlabel="component", ylabel="singular value")
    positive_values = values[values > 0]
    if len(positive_values) < len(values):
        # A logarithmic axis cannot show 0.
        ax.set_yscale("symlog", linthresh=positive_values.min() if positive_values.size else 1)
    elif values[0] > 10 * values[-1]:
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(ax)
    return ax
