"""Simulation of ARX systems with an explicit loop over time."""

import numpy as np


def simulate_outputs(a, b, u, nk=1, intercept=0.0, disturbance=None):
    """Return the outputs `(..., n, d)` for the inputs `u`, from zero initial conditions.

    `a` is `(na, d, d)`, `b` is `(nb, d, input_count)` and `u` is `(..., n, input_count)`.
    """
    a, b = np.asarray(a), np.asarray(b)
    y = np.zeros((*u.shape[:-1], b.shape[1])) + intercept
    y += 0 if disturbance is None else disturbance
    for t in range(u.shape[-2]):
        for k in range(min(len(a), t)):
            y[..., t, :] += y[..., t - 1 - k, :] @ a[k].T
        for k in range(min(len(b), t - nk + 1)):
            y[..., t, :] += u[..., t - nk - k, :] @ b[k].T
    return y


# The coefficients of a second-order system with one input and one output.
A, B = np.reshape([1.0, -0.5], (2, 1, 1)), np.reshape([1.0, 0.6], (2, 1, 1))


def simulate_measurements(rng, batch, n, u_std=0.3, y_std=0.3, equation_std=0.0, a=A, b=B, nk=1):
    """Return the noisy inputs and outputs of a system that is driven by white noise."""
    inputs = rng.normal(size=(*batch, n, b.shape[2]))
    disturbance = equation_std * rng.normal(size=(*batch, n, b.shape[1]))
    outputs = simulate_outputs(a, b, inputs, nk, 1.0, disturbance)
    noisy_inputs = inputs + u_std * rng.normal(size=inputs.shape)
    return noisy_inputs, outputs + y_std * rng.normal(size=outputs.shape)
