"""Complex arrays represented as pairs: real and imaginary parts interleaved along one axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._core.arrays import AnyArray, get_namespace


def _split_pairs(pairs: AnyArray, axis: int) -> tuple[AnyArray, AnyArray]:
    """Return the real and the imaginary parts, which `pairs` interleaves along `axis`."""
    leading_slices = (slice(None),) * (axis % pairs.ndim)
    return pairs[*leading_slices, 0::2], pairs[*leading_slices, 1::2]


def from_pairs(pairs: AnyArray, axis: int) -> AnyArray:
    """Return the complex array whose real and imaginary parts `pairs` interleaves along `axis`."""
    real, imaginary = _split_pairs(pairs, axis)
    if isinstance(pairs, jax.Array) and not np.iscomplexobj(pairs):
        return lax.complex(real, imaginary)
    return real + 1j * imaginary


def to_pairs(array: AnyArray) -> AnyArray:
    """Interleave the real and imaginary parts of `array` along its last axis."""
    components = get_namespace(array).stack([array.real, array.imag], axis=-1)
    return components.reshape(*array.shape[:-1], 2 * array.shape[-1])


def _interleave(even: Array, odd: Array) -> Array:
    """Interleave `even` and `odd` along axis 0."""
    return jnp.stack([even, odd], axis=1).reshape(-1, *even.shape[1:])


def swap_pairs(pairs: Array) -> Array:
    """Swap the two components of each pair along axis 0 of `pairs`."""
    return _interleave(*_split_pairs(pairs, 0)[::-1])


def multiply_by_i(pairs: Array) -> Array:
    """Multiply each pair along axis 0 of `pairs` by the imaginary unit."""
    real, imaginary = _split_pairs(pairs, 0)
    return _interleave(-imaginary, real)


def to_real_form(matrix: Array) -> Array:
    """Return the real form `(2j, 2k, batch)` of a complex `matrix` held as pairs `(j, 2k, batch)`.

    Right-multiplying a row of pairs by the result equals the complex product with `matrix`.
    """
    return _interleave(matrix, multiply_by_i(matrix.swapaxes(0, 1)).swapaxes(0, 1))


def combine_pair_products(products: Array, a_axis: int, b_axis: int) -> Array:
    """Return the means of `a conj(b)` from the mean `products` of the components of `a` and `b`.

    The pairs of `a` lie along `a_axis`, and those of `b` along `b_axis`.
    """
    return from_pairs(from_pairs(products, b_axis).conj(), a_axis)
