"""The choice of namespace (NumPy or JAX) and compute dtype, and casts to them."""

import contextlib
from collections.abc import Generator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A JAX or NumPy array. Results hold JAX arrays if any argument is one, and otherwise NumPy arrays.
type AnyArray = Any


def get_namespace(*arrays: Any) -> ModuleType:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


@contextlib.contextmanager
def use_standard_promotion() -> Generator[None]:
    """Allow the library's intended rank and dtype promotions, whatever the caller's JAX config."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_complex(*arrays: AnyArray) -> bool:
    """Return whether any of `arrays` has a complex dtype."""
    return any(array.dtype.kind == "c" for array in arrays)


def _is_single_precision(dtype: Any) -> bool:
    """Return whether `dtype` is a floating or complex dtype of at most single precision."""
    if dtype.kind == "c":
        return dtype.itemsize <= 8
    return dtype.kind not in "biu" and dtype.itemsize <= 4


def get_compute_dtype(arrays: list[AnyArray], xp: ModuleType) -> np.dtype:
    """Return float32 if all `arrays` have at most single precision, and otherwise float64.

    An empty list gives float64. If `xp` is `jax.numpy` and x64 is off, the result is float32.
    """
    is_single_precision = arrays and all(_is_single_precision(array.dtype) for array in arrays)
    dtype = np.dtype(np.float32 if is_single_precision else np.float64)
    return dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype)


def to_host_array(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `array` as a plain `numpy.ndarray` of `dtype`, with NaN for masked entries.

    The result is always a new object, because JAX caches the dtype that it last assigned to each
    array object, which must not affect the caller's array.
    """
    array = array.astype(dtype, copy=False)
    return (array.filled(np.nan) if np.ma.is_masked(array) else array).view(np.ndarray)  # type: ignore[attr-defined]


def promote_arrays(*arrays: AnyArray) -> list[AnyArray]:
    """Convert `arrays` to a common namespace and a common floating or complex dtype."""
    xp = get_namespace(*arrays)
    dtype = get_compute_dtype(list(arrays), xp)
    dtype = np.result_type(dtype, 1j) if is_complex(*arrays) else dtype
    unmasked = (
        array if isinstance(array, jax.Array) else to_host_array(np.asanyarray(array), dtype)
        for array in arrays
    )
    return [xp.asarray(array, dtype) for array in unmasked]
