"""Host memory that JAX can read in place."""

import collections
import contextlib
import math
from collections.abc import Generator

import numpy as np

from jaxtls._backend.config import CPU
from jaxtls._execution.job import get_fill_value

# JAX reads an array in place if its address is a multiple of this. NumPy's large arrays are not.
_ALIGNMENT = 64
# The page faults of new memory take longer than fitting the data that is copied into it.
_buffer_pool: collections.deque[np.ndarray] = collections.deque(maxlen=3 * CPU.thread_count)


def _view_aligned(buffer: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _ALIGNMENT)


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return `numpy.empty(shape, dtype)` at an aligned address."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return _view_aligned(buffer, shape, dtype)


@contextlib.contextmanager
def _borrow_buffer(byte_count: int, chunk_bytes: int) -> Generator[np.ndarray]:
    """Provide at least `byte_count` bytes after alignment, from the pool if that size suits it."""
    if not chunk_bytes // 64 < byte_count <= chunk_bytes:
        yield np.empty(byte_count + _ALIGNMENT, np.uint8)
        return
    buffer = np.empty(0, np.uint8)
    with contextlib.suppress(IndexError):
        buffer = _buffer_pool.pop()
    if len(buffer) < chunk_bytes + _ALIGNMENT:
        buffer = np.empty(chunk_bytes + _ALIGNMENT, np.uint8)
    yield buffer
    _buffer_pool.append(buffer)


@contextlib.contextmanager
def stage_array(
    array: np.ndarray,
    dtype: np.dtype,
    padding: tuple[int, int],
    batch_padding: int,
    chunk_bytes: int,
) -> Generator[np.ndarray]:
    """Provide `array (..., rows, columns)` as an aligned array of `dtype`, copied only if needed.

    Masked values are NaN, and `padding` rows are added before and after the others. The first
    `batch_padding` entries of the first batch axis are repeated at its end.
    """
    is_plain = array.dtype == dtype and array.flags.c_contiguous and not np.ma.is_masked(array)
    if is_plain and not (any(padding) or batch_padding) and array.ctypes.data % _ALIGNMENT == 0:
        yield array.view(np.ndarray)
        return
    *batch_shape, row_count, column_count = array.shape
    if batch_padding:
        batch_shape[0] += batch_padding
    shape = (*batch_shape, row_count + sum(padding), column_count)
    with _borrow_buffer(math.prod(shape) * dtype.itemsize, chunk_bytes) as buffer:
        copy = _view_aligned(buffer, shape, dtype)
        fits, stop = copy[: -batch_padding or None], padding[0] + row_count
        rows = fits[..., padding[0] : stop, :]
        np.copyto(rows, array, casting="unsafe")
        if any(padding):
            fits[..., : padding[0], :] = fits[..., stop:, :] = get_fill_value(dtype)
        if np.ma.is_masked(array):
            np.copyto(rows, np.nan, where=np.ma.getmaskarray(array))
        if batch_padding:
            copy[-batch_padding:] = copy[:batch_padding]
        yield copy
