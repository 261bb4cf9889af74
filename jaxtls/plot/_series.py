"""Time series plots. A long series is downsampled to the minimum and maximum of each bin."""

import itertools
from typing import Any

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes

from jaxtls._arx.lags import read_signals
from jaxtls._arx.model import ARX
from jaxtls._core.integers import ceil_divide
from jaxtls._core.times import find_index_times
from jaxtls._results.base import get_axis_labels
from jaxtls._results.fit import Fit
from jaxtls._results.terms import Terms
from jaxtls._windows.axis import WindowAxis
from jaxtls.plot._style import (
    BLUE,
    GRAY,
    GROUP_COLORS,
    ORANGE,
    add_legend,
    check_unbatched,
    escape_mathtext,
    get_or_create_axes,
)

_MAX_BINS = 1500


class _TimeSeriesPlotter:
    """Draws series against a shared time axis, in at most `_MAX_BINS` bins of consecutive rows."""

    def __init__(self, ax: Axes, times: Any, axis_name: Any = None) -> None:
        axis_name = axis_name or getattr(times, "name", None)
        times = times.to_timestamp() if hasattr(times, "to_timestamp") else times
        dtype_kind = "M" if hasattr(times, "tz") else np.asarray(times[:0]).dtype.kind
        if dtype_kind not in "iufM":
            times, axis_name = np.arange(len(times)), None
        self.ax = ax
        self.bin_starts = np.arange(0, len(times), max(ceil_divide(len(times), _MAX_BINS), 1))
        self.bin_times = times[self.bin_starts]
        self.is_downsampled = len(times) > _MAX_BINS
        ax.set_xlabel(escape_mathtext(axis_name or ("time" if dtype_kind == "M" else "row")))
        if dtype_kind == "M":
            ax.xaxis.set_major_formatter(
                matplotlib.dates.ConciseDateFormatter(matplotlib.dates.AutoDateLocator())
            )
        ax.margins(x=0)

    def _compute_envelope(
        self, lower: np.ndarray, upper: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum of `lower` and the maximum of `upper` in each bin, ignoring NaN."""
        return np.fmin.reduceat(lower, self.bin_starts), np.fmax.reduceat(upper, self.bin_starts)

    def draw_line(self, values: np.ndarray, **style: Any) -> None:
        if self.is_downsampled:
            extrema = np.ravel(self._compute_envelope(values, values), "F")
            self.ax.plot(self.bin_times.repeat(2), extrema, lw=0.8, **style)
        else:
            self.ax.plot(self.bin_times, values, lw=1.2, **style)

    def draw_band(self, lower: np.ndarray, upper: np.ndarray, **style: Any) -> None:
        self.ax.fill_between(self.bin_times, *self._compute_envelope(lower, upper), lw=0, **style)

    def draw_rug(self, mask: np.ndarray, **style: Any) -> None:
        """Draw a tick at the bottom of the axes for each bin in which `mask` has a true entry."""
        times = self.bin_times[np.logical_or.reduceat(mask, self.bin_starts)]
        heights = np.full(len(times), 0.02)
        self.ax.plot(times, heights, "|", ms=9, transform=self.ax.get_xaxis_transform(), **style)


def _get_window_times(result: Fit, axis: WindowAxis) -> tuple[Any, Any]:
    """Return the time, the row label or the row of each window, and any name of that axis."""
    labels = get_axis_labels(axis, result._labels)
    if (times := result._labels.keys.times) is not None:
        times = times.take(axis.row_index)
    elif getattr(labels, "nlevels", 1) == 1 or (times := find_index_times(labels)) is None:
        return np.r_[axis.row_index] if labels is None else labels, None
    return times.values if times.local_values is None else times.local_values, times.name or "time"


def _split_windows(result: Fit, axis: WindowAxis, group: Any) -> dict[Any, Any]:
    """Return the indices of the windows of each group to draw, by its label."""
    codes = result._labels.keys.codes
    if not axis.is_grouped and group is None:
        return {None: slice(len(axis))}
    if codes is None or axis.groups is None:
        raise ValueError(
            "result does not have the group of each window. Fit with by=, and plot the fit itself, "
            "not the result of jit or jax.tree.map."
        )
    selected = (
        range(len(axis.groups)) if group is None else axis.groups.find_codes([group], "result")
    )
    codes = codes[axis.row_index]
    order = np.argsort(codes, stable=True)
    bounds = np.searchsorted(codes[order], np.arange(len(axis.groups) + 1))
    return {axis.groups.labels[k]: order[bounds[k] : bounds[k + 1]] for k in selected}


def _limit_band_range(ax: Axes, coef: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    """Keep the wide bands of the few shortest windows from compressing the vertical axis."""
    if not (is_finite := np.isfinite(upper - lower)).any():
        return
    bottom = min(np.nanmin(coef), np.quantile(lower[is_finite], 0.02))
    top = max(np.nanmax(coef), np.quantile(upper[is_finite], 0.98))
    if (height := top - bottom) < np.ptp(ax.get_ylim()) / 2 and height > 0:
        ax.set_ylim(bottom - height / 10, top + height / 10)


def coefficients(
    result: Fit,
    term: int | str = 0,
    *,
    level: float = 0.95,
    times: Any = None,
    group: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one coefficient and its confidence band for each window.

    A window whose status is not `OK` is shown as a tick on the time axis, without its estimate.
    A grouped fit has one line for each group. Up to seven groups also have bands and a legend.

    Args:
        result: A windowed fit of a single series or long table.
        term: A regressor's name or index, or "intercept".
        level: The confidence level of the band.
        times: One label per window. The default is the fit's `time` or pandas index.
        group: The label of the only group to plot.
        ax: The axes to draw on. If None, a new figure is created.
    """
    if not (isinstance(axis := result._intact_axis, WindowAxis) and len(axis)):
        raise ValueError("This plot requires windows, but result has none. Fit with window=.")
    check_unbatched(result, "series", window_ndim=1)
    terms, groups = Terms.from_fit(result), _split_windows(result, axis, group)
    term_index, ok = terms.find_index(term), terms.fit.ok
    if times is not None and len(times) != len(ok):
        raise ValueError(f"times must have {len(ok)} entries, one per window, not {len(times)}.")
    times, axis_name = (
        _get_window_times(result, axis) if times is None else (np.asarray(times), None)
    )
    ax, is_detailed = get_or_create_axes(ax), len(groups) <= len(GROUP_COLORS)
    coef, lower, upper = (
        np.where(ok, values[:, term_index], np.nan)
        for values in (terms.fit.coef, *terms.fit.conf_int(level))
    )
    for (label, windows), color in zip(groups.items(), itertools.cycle(GROUP_COLORS), strict=False):
        plotter, is_flagged = _TimeSeriesPlotter(ax, times[windows], axis_name), ~ok[windows]
        name: str | None = "estimate" if label is None else escape_mathtext(label)
        plotter.draw_line(coef[windows], color=color, label=name, alpha=1 if is_detailed else 0.6)
        if is_detailed:
            name = f"{100 * level:g}% band" if len(groups) == 1 else None
            plotter.draw_band(lower[windows], upper[windows], color=color, alpha=0.25, label=name)
        if len(groups) == 1 and is_flagged.any():
            name = f"flagged: {is_flagged.sum():,} of {len(is_flagged):,}"
            plotter.draw_rug(is_flagged, color=ORANGE, label=name)
    _limit_band_range(ax, *(a[np.r_[*groups.values()]] for a in (coef, lower, upper)))
    ax.set_ylabel(escape_mathtext(terms.get_axis_label(term_index)))
    if is_detailed:
        add_legend(ax)
    return ax


def simulation(model: ARX, u: Any, y: Any, output: int = 0, *, ax: Axes | None = None) -> Axes:
    """Plot one measured output and its simulation, which is the one that `ARX.check` scores.

    The simulation starts after the rows that the model's lags need, from the measured outputs.

    Args:
        model: A single model.
        u: The measured inputs, or None if the model has none.
        y: The measured outputs.
        output: The index of the output to plot.
        ax: The axes to draw on. If None, a new figure is created.
    """
    check_unbatched(model, "model")
    alignment = model._make_alignment()
    signals = read_signals(u, y, alignment)
    measured = np.ma.filled(np.asanyarray(signals["y"], float), np.nan)
    simulated = np.asarray(model._simulate_from_history(signals))
    pad_widths = (len(measured) - len(simulated), 0), (0, 0)
    simulated = np.pad(simulated, pad_widths, constant_values=np.nan)
    ax = get_or_create_axes(ax)
    row_index = alignment.labels.rows.labels
    plotter = _TimeSeriesPlotter(ax, np.arange(len(measured)) if row_index is None else row_index)
    plotter.draw_line(measured[:, output], color=GRAY, alpha=0.7, label="record")
    plotter.draw_line(simulated[:, output], color=BLUE, label="simulation")
    output_names = alignment.labels.names.outputs
    ax.set_ylabel(escape_mathtext(output_names[output] if output_names else f"output {output}"))
    add_legend(ax)
    return ax
