"""Finite-difference checks of derivatives."""

import jax
import jax.numpy as jnp
import numpy as np


def differentiate_numerically(function, point, direction, step=1e-5):
    """Return the fourth-order central difference of `function` at `point` along `direction`.

    `point` and `direction` are tuples of float64 or complex128 arrays with matching shapes.
    """

    def evaluate_at(step_count):
        pairs = zip(point, direction, strict=True)
        return function(*(array + step_count * step * tangent for array, tangent in pairs))

    numerator = 8 * (evaluate_at(1) - evaluate_at(-1)) - (evaluate_at(2) - evaluate_at(-2))
    return numerator / (12 * step)


def sample_direction(rng, point):
    """Return one Gaussian array per array of `point`, of the same shape, and complex if it is."""

    def sample_like(array):
        real = rng.normal(size=array.shape)
        return real + 1j * rng.normal(size=array.shape) if np.iscomplexobj(array) else real

    return tuple(map(sample_like, point))


def cast_arrays(arrays, dtype):
    return tuple(jnp.asarray(array, dtype) for array in arrays)


def assert_close(actual, expected, rtol):
    """Assert that `actual` equals `expected` within `rtol * max(abs(expected))`, with no NaN."""
    np.testing.assert_allclose(actual, expected, 0, rtol * np.abs(expected).max(), equal_nan=False)


def assert_derivatives(function, point, rng, rtol=1e-6, second_order=False):
    """Check the reverse-mode gradient of the scalar `function` against finite differences.

    If `second_order` is true, also check the forward-over-reverse second derivative.
    """
    direction = sample_direction(rng, point)
    compute_gradient = jax.grad(function, range(len(point)))

    def compute_slope(*point):
        gradients = compute_gradient(*point)
        return sum((a * b).real.sum() for a, b in zip(gradients, direction, strict=True))

    arrays = tuple(map(jnp.asarray, point))
    if second_order:
        compute_slope_and_curvature = jax.jit(
            lambda *arguments: jax.jvp(compute_slope, arguments, tuple(map(jnp.asarray, direction)))
        )
        actual, curvature = compute_slope_and_curvature(*arrays)
        assert_close(
            curvature,
            differentiate_numerically(
                lambda *arguments: compute_slope_and_curvature(*arguments)[0], arrays, direction
            ),
            rtol,
        )
    else:
        actual = jax.jit(compute_slope)(*arrays)
    assert_close(actual, differentiate_numerically(jax.jit(function), arrays, direction), rtol)
