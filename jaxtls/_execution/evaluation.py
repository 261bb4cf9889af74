"""Calls of compiled functions on NumPy arrays, in float64 whatever JAX's x64 mode."""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxtls._core.arrays import get_namespace, use_standard_promotion
from jaxtls._core.programs import jit_with_eviction

_compile = functools.cache(jit_with_eviction)


@contextlib.contextmanager
def use_host_settings() -> Generator[None]:
    """Leave any trace or mesh of the caller's, and enable float64, in this thread."""
    with (
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.enable_x64(True),
        jax.transfer_guard("allow"),
    ):
        yield


def run_on_host(function: Callable[..., Any], static: Any, *arguments: Any) -> Any:
    """Compile `function(static, *arguments)`, and wait for a call under `use_host_settings`."""
    with use_host_settings():
        return jax.block_until_ready(_compile(function)(static, *arguments))


def _find_explicit_type(arguments: Any) -> Any:
    """Return the type of the first leaf that is sharded over Explicit axes, or None."""
    types = (jax.typeof(leaf) for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    return next((array_type for array_type in types if any(array_type.sharding.spec)), None)


def _call_with_auto_axes(static: tuple[Callable[..., Any], Any], *arguments: Any) -> Any:
    """Let the compiler shard a call. A result keeps the first axis of the sharded argument."""
    call, like = functools.partial(static[0], static[1]), _find_explicit_type(arguments)
    unsharded = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    specs = jax.tree.map(
        lambda leaf: jax.P(like.sharding.spec[0]) if leaf.shape[:1] == like.shape[:1] else jax.P(),
        jax.eval_shape(call, *unsharded),
    )
    with jax.sharding.use_abstract_mesh(like.sharding.mesh):
        return jax.sharding.auto_axes(call, out_sharding=specs)(*arguments)


def evaluate(function: Callable[..., Any], static: Any, *arguments: Any) -> Any:
    """Compile and call `function(static, *arguments)`. NumPy arguments give NumPy results."""
    with use_standard_promotion():
        if get_namespace(*jax.tree.leaves(arguments)) is np:
            return jax.tree.map(np.array, run_on_host(function, static, *arguments))
        if _find_explicit_type(arguments) is not None:
            return _compile(_call_with_auto_axes)((function, static), *arguments)
        return _compile(function)(static, *arguments)
