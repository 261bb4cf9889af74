"""Selection of code by the platform that a program is compiled for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jaxtls._backend.config import CPU, GPU, KernelConfig, get_default_config

type _TraceFunction = Callable[[KernelConfig], Any]


def register_configured_lowerings(
    primitive: Primitive, evaluate: Callable[..., list[Array]]
) -> None:
    """Lower `primitive` by tracing `evaluate(config, ...)`, with the target platform's `config`."""

    def lower(config: KernelConfig, context: Any, *arguments: Any, **parameters: Any) -> Any:
        if config.is_accelerator and context.module_context.lowering_parameters.for_export:
            # `jax.export` rejects the layout constraint that the fused row kernel needs.
            config = dataclasses.replace(config, max_fused_row_columns=0)
        return mlir.lower_fun(functools.partial(evaluate, config))(
            context, *arguments, **parameters
        )

    for platform, config in ("cpu", CPU), (None, GPU):
        mlir.register_lowering(primitive, functools.partial(lower, config), platform)


_configured_call_p = Primitive("jaxtls_configured_call")
_configured_call_p.multiple_results = True


def _evaluate(config: KernelConfig, *leaves: Array, trace: _TraceFunction) -> list[Array]:
    return jaxpr_as_fun(trace(config)[0])(*leaves)


_configured_call_p.def_impl(
    lambda *leaves, trace: _evaluate(get_default_config(), *leaves, trace=trace)
)
_configured_call_p.def_abstract_eval(lambda *_, trace: trace(get_default_config())[0].out_avals)
register_configured_lowerings(_configured_call_p, _evaluate)


def call_with_platform_config[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(config, *arguments)`, with the configuration of the compilation target.

    The target is unknown until lowering. Only the default backend's program is traced now, and any
    other when it is lowered. The call has no derivative or batching rule, and `function` must not
    close over traced values.
    """
    leaves, structure = jax.tree.flatten(arguments)
    types = [jax.typeof(leaf) for leaf in leaves]

    @functools.cache
    def trace(config: KernelConfig) -> Any:
        def call(*leaves: Array) -> T:
            return function(config, *jax.tree.unflatten(structure, leaves))

        return jax.make_jaxpr(call, return_shape=True)(*types)

    result_structure = jax.tree.structure(trace(get_default_config())[1])
    return jax.tree.unflatten(result_structure, _configured_call_p.bind(*leaves, trace=trace))


def select_by_platform[T](
    *arguments: Any, cpu: Callable[..., T], accelerator: Callable[..., T]
) -> T:
    """Call the implementation for the compilation target. Both implementations are traced."""
    return lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)
