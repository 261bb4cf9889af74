"""Helpers that register the rules of the package's JAX primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def register_lowerings(
    primitive: Primitive, *, cpu: Callable[..., Any], accelerator: Callable[..., Any]
) -> None:
    """Lower `primitive` by tracing `cpu` on a CPU, and `accelerator` on any other platform."""
    for platform, function in ("cpu", cpu), (None, accelerator):
        lowering = mlir.lower_fun(function, multiple_results=primitive.multiple_results)
        mlir.register_lowering(primitive, lowering, platform)


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Use `rule(axis_size, arguments, axes, **parameters)` under `vmap`, if an axis is mapped."""

    def apply_rule(
        axis_data: Any, arguments: Sequence[Array], axes: Sequence[int | None], **parameters: Any
    ) -> Any:
        if any(axis is not None for axis in axes):
            return rule(axis_data.size, arguments, axes, **parameters)
        results = primitive.bind(*arguments, **parameters)
        return results, jax.tree.map(lambda _: None, results)

    batching.fancy_primitive_batchers[primitive] = apply_rule


def define_identity(
    name: str,
    *,
    cpu: Callable[..., Any] | None = None,
    accelerator: Callable[..., Any] | None = None,
) -> Primitive:
    """Return a primitive that returns its arguments, and does not apply to their tangents.

    `cpu` and `accelerator` are implementations for those platforms, which return the same values.
    """

    def return_arguments(*arguments: Any, **parameters: Any) -> list[Any]:
        return list(arguments)

    def differentiate(primals: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
        return primitive.bind(*primals, **parameters), list(tangents)

    def map_axis(
        axis_size: int, arguments: Sequence[Array], axes: Sequence[int | None], **parameters: Any
    ) -> Any:
        pairs = zip(arguments, axes, strict=True)
        moved = [batching.bdim_at_front(array, axis, axis_size) for array, axis in pairs]
        return primitive.bind(*moved, **parameters), [0] * len(moved)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(return_arguments)
    primitive.def_abstract_eval(return_arguments)
    ad.primitive_jvps[primitive] = differentiate
    register_batching(primitive, map_axis)
    register_lowerings(
        primitive, cpu=cpu or return_arguments, accelerator=accelerator or return_arguments
    )
    return primitive
