"""A spatial plot of a batch of fits, with one point or grid cell per sensor."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxtls._core.arrays import to_host_array
from jaxtls._core.conversion import as_array
from jaxtls._core.labels import get_axes, get_column_names
from jaxtls._core.status import Status
from jaxtls._results.fit import Fit
from jaxtls._results.terms import Terms
from jaxtls.plot._style import VERMILION, add_legend, escape_mathtext, get_or_create_axes

# Marker shapes identify the statuses, so that the plot does not rely on color for them.
_STATUS_MARKERS = dict(zip(list(Status)[1:], "PXsDv*^p", strict=True))


def _read_positions(result: Fit, positions: Any) -> np.ndarray:
    """Return `positions` as `(sensors, 2)`. A DataFrame is aligned to the fits by its index."""
    axes = get_axes(positions)
    coordinates = as_array(positions, "positions")
    coordinates = result._make_alignment(has_group_axis=True).align(
        coordinates, axes, "positions", None, allow_extra=True
    )
    coordinates = to_host_array(np.asanyarray(coordinates), np.dtype(float))
    expected_shape = *result.status.shape, 2
    if coordinates.shape != expected_shape:
        raise ValueError(
            f"positions must be {expected_shape}, with x and y on the last axis, "
            f"but got {coordinates.shape}."
        )
    return coordinates.reshape(-1, 2)


def _draw_status_markers(
    ax: Axes, x: np.ndarray, y: np.ndarray, statuses: np.ndarray, marker_area: float
) -> None:
    """Draw a marker at `(x, y)` for each status that is not `OK`, labeled with its count."""
    for status, marker in _STATUS_MARKERS.items():
        if (has_status := statuses == status).any():
            ax.scatter(
                x[has_status],
                y[has_status],
                marker_area,
                marker=marker,
                label=f"{status.name}: {has_status.sum():,}",
                color=VERMILION,
                edgecolors="white",
                linewidths=marker_area / 100,
            )


def sensor_map(
    result: Fit, positions: Any = None, term: int | str = 0, *, ax: Axes | None = None
) -> Axes:
    """Plot one coefficient of each fit as a color, with a marker for each status other than `OK`.

    The color scale spans the 1st to the 99th percentile of the values.

    Args:
        result: A batch of fits.
        positions: `(..., 2)` x and y coordinates of each fit. If None, a batch with two axes is
            drawn as a grid, and a batch with one axis is wrapped into a square grid.
        term: A regressor's name or index, or "intercept".
        ax: The axes to draw on. If None, a new figure is created.
    """
    terms = Terms.from_fit(result)
    term_index, statuses = terms.find_index(term), terms.fit.status.ravel()
    fit_count = statuses.size
    if not fit_count or (positions is None and result.status.ndim not in (1, 2)):
        raise ValueError(
            "A grid requires a nonempty batch with one or two axes, but got the batch shape "
            f"{result.status.shape}. For any other number of axes, pass positions."
        )
    values = np.where(statuses == Status.OK, terms.fit.coef[..., term_index].ravel(), np.nan)
    ax = get_or_create_axes(ax)
    is_valid = np.isfinite(values)
    vmin, vmax = np.percentile(values[is_valid], [1, 99]) if is_valid.any() else (0, 1)
    color_options: dict[str, Any] = {"cmap": "viridis", "vmin": vmin, "vmax": vmax}
    point_area = float(np.clip(20_000 / fit_count, 4, 70))

    mappable: Any
    if positions is None:
        is_wrapped = result.status.ndim == 1
        width = int(np.ceil(np.sqrt(fit_count))) if is_wrapped else result.status.shape[1]
        y, x = np.divmod(np.arange(fit_count), width)
        grid = np.pad(values, (0, -fit_count % width), constant_values=np.nan).reshape(-1, width)
        mappable = ax.imshow(grid, aspect="auto", interpolation="nearest", **color_options)
        labels = (f"sensor mod {width}", f"sensor // {width}") if is_wrapped else ("column", "row")
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_locator(MaxNLocator(integer=True))
    else:
        x, y = _read_positions(result, positions).T
        mappable = ax.scatter(
            x[is_valid], y[is_valid], point_area, values[is_valid], linewidths=0, **color_options
        )
        labels = get_column_names(positions) or ("x", "y")  # type: ignore[assignment]

    # Enlarge the status markers when there are few, so that they are visible among many sensors.
    marker_area = max(point_area, min(2000 / max(np.sum(~is_valid), 1), 40))
    _draw_status_markers(ax, x, y, statuses, marker_area)
    colorbar_label = escape_mathtext(terms.get_axis_label(term_index))
    ax.figure.colorbar(mappable, ax=ax, extend="both", label=colorbar_label)
    ax.set(xlabel=escape_mathtext(labels[0]), ylabel=escape_mathtext(labels[1]))
    if not is_valid.all():
        add_legend(ax, markerscale=(50 / marker_area) ** 0.5)
    return ax
