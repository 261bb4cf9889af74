"""Data without outliers on which a robust scale or a robust start is likely to degenerate."""

import numpy as np

COEF = np.array([1, -0.5, 2])


def simulate_line_family(rng, family, shape=(300, 200)):
    """Return `X (*shape, 1)`, `y` and the true slope."""
    x, x_noise, y_noise = rng.normal(size=(3, *shape))
    uniform = rng.uniform(size=shape)
    signal, is_on = x * (uniform < 0.3), 1.0 * (uniform < 0.2)
    counts, levels = np.round(10 * x), np.floor(5 * uniform)
    extended = np.where(np.arange(shape[1]) == 7, 1000, x)
    x, y, slope = {
        "quantized y": (x, np.round(20 + 0.4 * x + 0.2 * y_noise), 0.4),
        "quantized y in volts": (x, 1013.2 + 0.033 * np.round(0.5 * x + 0.3 * y_noise), 0.0165),
        "quantized x and y": (counts, np.round(1.02 * counts + 0.3 * y_noise), 1.02),
        "five levels": (levels, 0.1 * np.round(10.03 * levels + 0.3 * y_noise), 1.003),
        "at rest": (signal + 0.01 * x_noise, 2 * signal + 0.01 * y_noise, 2),
        "at rest, steep": (signal + 0.001 * x_noise, 5 - 30 * signal + 0.001 * y_noise, -30),
        "at rest, quantized": (
            np.round(100 * signal + 0.4 * x_noise),
            np.round(200 * signal + 0.4 * y_noise),
            2,
        ),
        "tied at rest": (signal, 2 * signal + 0.1 * y_noise * (signal != 0), 2),
        "zero-inflated": (signal, 2 * signal + 0.1 * y_noise, 2),
        "dummy": (is_on, 5 * is_on + 0.1 * y_noise, 5),
        "noisy dummy": (is_on + 0.01 * x_noise, 2 * is_on + 0.01 * y_noise, 2),
        "lognormal": (np.exp(2 * x), 2 * np.exp(2 * x) + y_noise, 2),
        "extended range": (extended, 2 * extended + 0.5 * y_noise, 2),
    }[family]
    return x[..., None], y, slope


def simulate_plane_family(rng, family, shape=(600, 120)):
    """Return `X (*shape, 3)` and `y`, whose true coefficients are `COEF`."""
    signal, x_noise = rng.normal(size=(2, *shape, 3))
    uniform, y_noise = rng.uniform(size=(*shape, 3)), 0.01 * rng.normal(size=shape)
    signal, x_std = {
        "independently at rest": (signal * (uniform < 0.3), 0.005),
        "jointly at rest": (signal * (uniform[..., :1] < 0.3), 0.005),
        "one at rest": (signal * (uniform < [1, 0.25, 1]), 0.005),
        "one-hot": (1.0 * (np.floor(4 * uniform[..., :1]) == np.arange(3)), 0),
    }[family]
    return signal + x_std * x_noise, signal @ COEF + y_noise
