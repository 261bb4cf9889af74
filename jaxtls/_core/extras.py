"""Import errors for the optional dependencies of the adapters."""

import contextlib
from collections.abc import Generator


@contextlib.contextmanager
def require_extra(extra: str) -> Generator[None]:
    """Re-raise a `ModuleNotFoundError` in the block with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This part of jaxtls needs {error.name}. Run: pip install "jaxtls[{extra}]"',
            name=error.name,
        ) from error
