"""The traced executor: a job as a JAX function, with batching and derivative rules."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxtls._backend.config import KernelConfig, get_default_config
from jaxtls._backend.platform import call_with_platform_config
from jaxtls._core.arrays import use_standard_promotion
from jaxtls._execution.derivatives import compute_tangents
from jaxtls._execution.job import Job, Operands, get_batch_shape, get_shapes
from jaxtls._execution.plan import Plan, make_traced_plan, remake_traced_plan
from jaxtls._execution.sharding import ShardLayout, run_shards
from jaxtls._execution.shared_design import ChannelReader, factor_shared_design
from jaxtls._execution.tiling import get_inexact_leaves, map_tangents, map_tiles
from jaxtls._solvers.shared_design import SharedDesign


def _solve_batch(
    plan: Plan, config: KernelConfig, operands: Operands, shared: SharedDesign | None
) -> Any:
    job = plan.job
    with use_standard_promotion():
        if plan.shares_design:
            shared = shared or factor_shared_design(job, config, operands)
            reader = ChannelReader(job.reader.column_count, shared=shared)
            job = dataclasses.replace(job, reader=reader)
        return map_tiles(job, config, operands)


def _call_with_config(plan: Plan, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(plan, config, *arguments)`, with the plan's or the platform's `config`."""
    if plan.config:
        return function(plan, plan.config, *arguments)
    return call_with_platform_config(functools.partial(function, plan), *arguments)


def run_primal(plan: Plan, operands: Operands, shared: SharedDesign | None = None) -> Any:
    """Return the job's results, without transformation rules. `shared` is from `run_design`."""
    batch_shape = get_batch_shape(get_shapes(operands))
    if not math.prod(batch_shape):
        one_fit = {k: jax.ShapeDtypeStruct(a.shape[-2:], a.dtype) for k, a in operands.items()}
        shapes = jax.eval_shape(functools.partial(_run_local, plan.config, plan.job), one_fit)
        return jax.tree.map(lambda leaf: jnp.zeros(batch_shape + leaf.shape, leaf.dtype), shapes)
    if plan.mesh is not None:
        return run_shards(functools.partial(_run_local, plan.config), plan.job, operands, plan.mesh)
    return _call_with_config(plan, _solve_batch, operands, shared)


def run_design(plan: Plan, sample: Operands) -> SharedDesign:
    """Return the work on a shared X, for a batch that is solved in chunks."""

    def factor(plan: Plan, config: KernelConfig, sample: Operands) -> SharedDesign:
        with use_standard_promotion():
            return factor_shared_design(plan.job, config, sample)

    return _call_with_config(plan, factor, sample)


def _run_local(config: KernelConfig | None, job: Job, operands: Operands) -> Any:
    """Return `run_primal` on one device."""
    return run_primal(make_traced_plan(job, config, get_shapes(operands)), operands)


def _replan_and_run(config: KernelConfig | None, job: Job, operands: Operands) -> Any:
    return run_traced(remake_traced_plan(job, config, operands), operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run_traced(plan: Plan, operands: Operands) -> Any:
    """Return the job's results, with the batch axes first, under any JAX transformation."""
    run = jax.custom_batching.custom_vmap(functools.partial(run_primal, plan))

    @run.def_vmap
    def map_axis(axis_size: int, is_mapped: list[dict[str, bool]], operands: Operands) -> Any:
        # The mapped axis becomes a batch axis, so `vmap` reaches the same kernels.
        operands = {name: a if is_mapped[0][name] else a[None] for name, a in operands.items()}
        results = _replan_and_run(plan.config, plan.job, operands)
        return results, jax.tree.map(lambda _: True, results)

    return run(operands)


def _compute_sharded_tangents(plan: Plan, operands: Operands, tangents: Operands) -> list[Array]:
    # The compiler reports Auto shardings too late for a function that is to be transposed.
    layout = ShardLayout.infer(plan.job, operands, plan.mesh)

    def solve(perturbed: Operands, operands: Operands) -> list[Array]:
        run, mesh = (
            functools.partial(_replan_and_run, plan.config),
            jax.sharding.get_abstract_mesh(),
        )
        return get_inexact_leaves(layout.map_shards(run, operands | perturbed, mesh))

    def push_forward(operands: Operands, tangents: Operands) -> list[Array]:
        if not layout.is_sharded:
            # A `vmap` may hold the sharded axis, which must then stay out of the tiles.
            with use_standard_promotion():
                return map_tangents(
                    plan.job, plan.config or get_default_config(), operands, tangents
                )
        primals = {name: operands[name] for name in tangents}
        return jax.jvp(functools.partial(solve, operands=operands), (primals,), (tangents,))[1]

    with jax.sharding.use_abstract_mesh(plan.mesh):
        return layout.with_auto_axes(push_forward, plan.mesh)(operands, tangents)


@functools.partial(run_traced.defjvp, symbolic_zeros=True)
def _differentiate(
    plan: Plan, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[Any, Any]:
    (operands,), results = primals, run_traced(plan, *primals)
    nonzero = {name: a for name, a in tangents[0].items() if not isinstance(a, SymbolicZero)}
    if not math.prod(get_batch_shape(get_shapes(operands))):
        return results, zero_from_primal(results, True)
    if plan.mesh is None:
        leaves = compute_tangents(
            plan.job, plan.config, operands, nonzero, get_inexact_leaves(results)
        )
    else:
        leaves = _compute_sharded_tangents(plan, operands, nonzero)
    remaining = iter(leaves)
    return results, jax.tree.map(
        lambda leaf: next(remaining) if leaf.dtype.kind in "fc" else zero_from_primal(leaf, True),
        results,
    )
