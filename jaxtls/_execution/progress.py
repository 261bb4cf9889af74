"""A progress bar for host arrays that are fitted in many chunks."""

import contextlib
import contextvars
import sys
from collections.abc import Generator, Iterable

from jaxtls._core.validation import check_flags

_is_enabled: contextvars.ContextVar[bool | None] = contextvars.ContextVar("progress", default=None)


@contextlib.contextmanager
def progress(show: bool) -> Generator[None]:
    """Enable or disable the progress bar inside this block.

    The bar appears once NumPy arrays have been processed in chunks for two seconds. By default it
    is enabled in a terminal and in a notebook, and disabled elsewhere.
    """
    check_flags(show=show)
    with _is_enabled.set(show):
        yield


def track_progress[T](chunks: Iterable[T], chunk_count: int, delay_seconds: float) -> Iterable[T]:
    """Return `chunks`, with a progress bar after `delay_seconds` if it is enabled."""
    is_enabled = _is_enabled.get()
    if is_enabled is None:
        is_enabled = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not is_enabled:
        return chunks
    from tqdm import tqdm

    return tqdm(chunks, "jaxtls", chunk_count, leave=False, unit="chunk", delay=delay_seconds)
