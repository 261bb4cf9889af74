"""A job's derivative as a linear JAX primitive, so that reverse mode has its own loop over tiles.

JAX's transpose of the forward-mode loop would have slow kernels and copies of the whole input. The
primitive also merges the axis of a `vmap` into the batch, in both directions.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxtls._backend.config import KernelConfig, get_default_config
from jaxtls._backend.loops import unify_varying_axes
from jaxtls._backend.platform import register_configured_lowerings
from jaxtls._backend.primitives import register_batching
from jaxtls._core.arrays import use_standard_promotion
from jaxtls._execution.job import Job, Operands, Shape, get_batch_shape, get_shapes
from jaxtls._execution.tiling import map_cotangents, map_tangents


class _Derivative(NamedTuple):
    """The primitive's static parameter. Its arguments are the operands, then the (co)tangents."""

    job: Job
    config: KernelConfig | None  # as in `Plan`
    operand_names: tuple[str, ...]
    tangent_batches: tuple[tuple[str, Shape], ...]  # for each operand that has a tangent
    result_types: tuple[tuple[Shape, np.dtype], ...]  # of the inexact leaves, without batch axes
    cotangent_indices: tuple[int, ...] | None = None  # the leaves with cotangents, if transposed

    def split_arguments(self, arguments: Sequence[Any]) -> tuple[dict[str, Any], Sequence[Any]]:
        """Return the operands by name, and the linear arguments."""
        count = len(self.operand_names)
        return dict(zip(self.operand_names, arguments[:count], strict=True)), arguments[count:]

    def evaluate(self, config: KernelConfig, *arguments: Array) -> list[Array]:
        """Return the tangents of the results, or the cotangents of the operands."""
        (operands, linear), batches = self.split_arguments(arguments), dict(self.tangent_batches)
        with use_standard_promotion():
            if self.cotangent_indices is None:
                return map_tangents(
                    self.job, config, operands, dict(zip(batches, linear, strict=True))
                )
            cotangents = dict(zip(self.cotangent_indices, linear, strict=True))
            gradients = map_cotangents(self.job, config, operands, cotangents, batches)
            return [gradients[name] for name in batches]


_derivative_p = Primitive("jaxtls_derivative")
_derivative_p.multiple_results = True


@_derivative_p.def_impl
def _evaluate_differentiably(*arguments: Array, derivative: _Derivative) -> list[Array]:
    return derivative.evaluate(derivative.config or get_default_config(), *arguments)


def _lower(
    platform_config: KernelConfig, *arguments: Array, derivative: _Derivative
) -> list[Array]:
    """Evaluate the derivative during lowering, when no further derivative can follow."""
    is_reverse = derivative.cotangent_indices is not None
    config = dataclasses.replace(derivative.config or platform_config, is_reverse_only=is_reverse)
    return derivative.evaluate(config, *arguments)


@_derivative_p.def_abstract_eval
def _get_result_types(*arguments: Any, derivative: _Derivative) -> list[Any]:
    operands, like = derivative.split_arguments(arguments)[0], arguments[0]
    batches = dict(derivative.tangent_batches)
    if derivative.cotangent_indices is None:
        batch_shape = np.broadcast_shapes(get_batch_shape(get_shapes(operands)), *batches.values())
        types = [(batch_shape + shape, dtype) for shape, dtype in derivative.result_types]
    else:
        types = [(batches[k] + operands[k].shape[-2:], operands[k].dtype) for k in batches]
    sharding = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
        for shape, dtype in types
    ]


def _select_nonzero(tangents: Sequence[Any]) -> dict[int, Array]:
    return {index: a for index, a in enumerate(tangents) if not isinstance(a, ad.Zero)}


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Any], *, derivative: _Derivative
) -> Any:
    def evaluate(perturbed: dict[int, Array]) -> list[Array]:
        arguments = (perturbed.get(index, primal) for index, primal in enumerate(primals))
        return _evaluate_differentiably(*arguments, derivative=derivative)

    nonzero = _select_nonzero(tangents)
    return jax.jvp(evaluate, ({index: primals[index] for index in nonzero},), (nonzero,))


def _transpose(cotangents: Sequence[Any], *arguments: Any, derivative: _Derivative) -> list[Any]:
    if not (nonzero := _select_nonzero(cotangents)):
        return [None] * len(arguments)
    operands, tangents = derivative.split_arguments(arguments)
    is_linear = [ad.is_undefined_primal(tangent) for tangent in tangents]
    transposed = derivative._replace(
        tangent_batches=tuple(itertools.compress(derivative.tangent_batches, is_linear)),
        cotangent_indices=tuple(nonzero),
    )
    gradients = iter(
        _derivative_p.bind(*operands.values(), *nonzero.values(), derivative=transposed)
    )
    return [None] * len(operands) + [next(gradients) if flag else None for flag in is_linear]


def _map_axis(
    axis_size: int,
    arguments: Sequence[Array],
    axes: Sequence[int | None],
    *,
    derivative: _Derivative,
) -> Any:
    if not axis_size:
        evaluate = functools.partial(_evaluate_differentiably, derivative=derivative)
        results = jax.vmap(evaluate, tuple(axes))(*arguments)
        return results, [0] * len(results)
    pairs = zip(arguments, axes, strict=True)
    moved = [a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    operands, linear = derivative.split_arguments(moved)
    linear = [jnp.broadcast_to(array, (axis_size, *array.shape[1:])) for array in linear]
    batches = tuple((name, (axis_size, *shape)) for name, shape in derivative.tangent_batches)
    mapped = derivative._replace(tangent_batches=batches)
    results = _derivative_p.bind(*operands.values(), *linear, derivative=mapped)
    return results, [0] * len(results)


ad.primitive_jvps[_derivative_p] = _differentiate
ad.primitive_transposes[_derivative_p] = _transpose
register_batching(_derivative_p, _map_axis)
register_configured_lowerings(_derivative_p, _lower)


def compute_tangents(
    job: Job,
    config: KernelConfig | None,
    operands: Operands,
    tangents: Operands,
    leaves: list[Array],
) -> list[Array]:
    """Return the tangents of the job's inexact result `leaves`, given those of some operands."""
    batch_rank = len(get_batch_shape(get_shapes(operands)))
    derivative = _Derivative(
        job,
        config,
        tuple(operands),
        tuple((name, tangent.shape[:-2]) for name, tangent in tangents.items()),
        tuple((leaf.shape[batch_rank:], leaf.dtype) for leaf in leaves),
    )
    arguments = unify_varying_axes([*operands.values(), *tangents.values()])
    return _derivative_p.bind(*arguments, derivative=derivative)
