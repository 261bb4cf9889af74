"""Colors, axes setup and validation shared by the plots."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# Okabe and Ito's colors, which are distinguishable under each type of color blindness.
BLUE, ORANGE, VERMILION, GRAY = "#0072B2", "#E69F00", "#D55E00", "#777777"
GROUP_COLORS = BLUE, VERMILION, "#009E73", "#CC79A7", "#56B4E9", ORANGE, "#000000"


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    return plt.subplots(figsize=(7, 4), layout="constrained")[1] if ax is None else ax


def escape_mathtext(label: Any) -> str:
    """Return `str(label)` with `$` escaped, so that matplotlib does not parse it as mathtext."""
    return str(label).replace("$", r"\$")


def add_legend(ax: Axes, **style: Any) -> None:
    """Add a legend above `ax`, where it covers no data and needs no `loc="best"` search."""
    ax.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=4,
        frameon=False,
        borderaxespad=0.2,
        columnspacing=1.2,
        **style,
    )


def check_unbatched(result: Any, result_name: str, window_ndim: int = 0) -> None:
    """Raise `ValueError` if `result.status` has any axis besides its `window_ndim` window axes."""
    if result.status.ndim > window_ndim:
        raise ValueError(
            f"This plot requires a single {result_name}, but got a batch of shape "
            f"{result.status.shape}. Pick one with jax.tree.map(lambda a: a[index], result)."
        )
