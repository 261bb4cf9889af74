"""Plots of fits. Each function draws on `ax`, or on a new figure, and returns the axes."""

from jaxtls._core.extras import require_extra

with require_extra("plot"):
    from jaxtls.plot._sensor_map import sensor_map
    from jaxtls.plot._series import coefficients, simulation
    from jaxtls.plot._single_fit import fit, spectrum

__all__ = ["coefficients", "fit", "sensor_map", "simulation", "spectrum"]
