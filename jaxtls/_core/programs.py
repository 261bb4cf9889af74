"""A `jax.jit` that keeps only its most recently used programs."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

# The program of an estimator takes about 10 MB.
MAX_PROGRAM_COUNT = 64


def jit_with_eviction[T](function: Callable[..., T]) -> Callable[..., T]:
    """Return `function(static, *arguments)` compiled, for a hashable `static`.

    JAX keeps thousands of programs for each jitted function, and frees them with that function.
    Each `static` and set of shapes therefore has its own function, in an LRU cache.
    """
    # Threads must receive the same function, or each would compile it.
    lock = threading.Lock()

    @functools.lru_cache(MAX_PROGRAM_COUNT)
    def get_program(static: Any, structure: Any, *shapes: Any) -> Callable[..., T]:
        return jax.jit(functools.partial(function, static))

    @functools.wraps(function)
    def call(static: Any, *arguments: Any) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        with lock:
            program = get_program(static, structure, *[getattr(a, "shape", ()) for a in leaves])
        return program(*arguments)

    return call
