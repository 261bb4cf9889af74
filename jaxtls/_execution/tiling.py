"""The loop over the tiles of a batch, for a job's results or for their derivatives."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._backend.config import KernelConfig
from jaxtls._backend.loops import fold_tiles, recompute_marked, unify_varying_axes
from jaxtls._core.integers import ceil_divide, round_up
from jaxtls._execution.job import CodePath, Job, Operands, Shape, Views, get_batch_shape, get_shapes
from jaxtls._linalg.batched import move_batch_first, move_batch_last
from jaxtls._statistics.views import View

# A tile is a whole number of SIMD vectors.
_VECTOR_LENGTH = 16


def get_inexact_leaves(results: Any) -> list[Array]:
    """Return the leaves of `results` that have derivatives."""
    return [leaf for leaf in jax.tree.leaves(results) if leaf.dtype.kind in "fc"]


def _find_operand_fits(operand_batch: Shape, batch_shape: Shape, fits: Array, count: int) -> Array:
    """Return `View.fit_indices` in an operand, for `count` fits of the flattened `batch_shape`."""
    if math.prod(operand_batch) == 1:
        return jnp.zeros((), fits.dtype)
    if operand_batch == batch_shape:
        return fits
    indices = fits if fits.ndim else fits + jnp.arange(count, dtype=fits.dtype)
    return jnp.ravel_multi_index(
        jnp.unravel_index(indices, batch_shape), operand_batch, mode="clip"
    )


def _write_tile(batch: Array, tile: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(batch, tile, start, 0, allow_negative_indices=False)


class Tiling(NamedTuple):
    """The division of the flattened `batch_shape` into tiles of `tile_size` fits."""

    job: Job
    batch_shape: Shape
    tile_size: int

    @classmethod
    def from_operands(
        cls,
        job: Job,
        config: KernelConfig,
        operands: Operands,
        batch_shape: Shape,
        differentiable: bool,
    ) -> Tiling:
        """Return equal tiles of at most about the size that the job's reader allows."""
        shapes, fit_count = get_shapes(operands), math.prod(batch_shape)
        # A derivative copies the rows, except for an accelerator's fused reverse pass.
        is_fused_reverse = config.is_reverse_only and _gathers_fallback(job, config)
        copies_rows = job.solver.copies_rows or (differentiable and not is_fused_reverse)
        shapes = {name: batch_shape + shape[-2:] for name, shape in shapes.items()}
        if _gathers_fallback(job, config):
            # Only a group of the fallback reaches the libraries that limit the size.
            max_tile_size = config.max_tile_size * config.fallback_group_count
            config = dataclasses.replace(config, max_tile_size=max_tile_size)
        limit = job.reader.get_tile_size(shapes, job.dtype.itemsize, config, copies_rows)
        size = ceil_divide(fit_count, ceil_divide(fit_count, limit))
        if size > _VECTOR_LENGTH:
            size = min(round_up(size, _VECTOR_LENGTH), fit_count)
        return cls(job, batch_shape, size)

    def bind_views(self, operands: Operands) -> Callable[[Array], dict[str, View]]:
        """Return a function from a tile's `fit_indices` to its views of `operands`."""

        def flatten(array: Array) -> Array:
            row_count, column_count = array.shape[-2:]
            return array.reshape(-1, row_count, *(column_count,) * (column_count > 1))

        # The operands are reshaped once, outside any loop.
        flattened = jax.tree.map(flatten, operands)

        def make_view(name: str, fits: Array) -> View:
            fits = _find_operand_fits(
                operands[name].shape[:-2], self.batch_shape, fits, self.tile_size
            )
            return View(flattened[name], fits, self.tile_size, self.job.get_operand_dtype(name))

        return lambda fits: {name: make_view(name, fits) for name in operands}

    def collect(self, solve_tile: Callable[[Array], Any], like: Any) -> Any:
        """Return `solve_tile(start)` for the whole batch. Its leaves have the batch axis first."""
        fit_count, compiled = math.prod(self.batch_shape), jax.jit(solve_tile)
        shapes = compiled.eval_shape(jnp.zeros((), np.int32))

        def write(start: Array, overlap: Array, results: Any) -> Any:
            return jax.tree.map(
                functools.partial(_write_tile, start=start), results, compiled(start)
            )

        empty = jax.tree.map(
            lambda leaf: jnp.empty((fit_count, *leaf.shape[1:]), leaf.dtype), shapes
        )
        results = fold_tiles(fit_count, self.tile_size, write, empty, like=like)
        return jax.tree.map(lambda leaf: leaf.reshape(self.batch_shape + leaf.shape[1:]), results)


def _gathers_fallback(job: Job, config: KernelConfig) -> bool:
    """Return whether a tile runs a fixed-step program, and then gathers the fits that need more."""
    is_supported = job.solver.has_fast_path and job.reader.supports_fixed_steps
    return job.code_path is CodePath.AUTOMATIC and config.is_accelerator and is_supported


def _get_fast_config(job: Job, config: KernelConfig, views: Views) -> KernelConfig:
    if not (config.is_accelerator and job.reader.supports_fixed_steps):
        return config
    return config.make_fixed_step_config(views["y"].row_count, job.reader.column_count)


def _run_with_fallback(
    job: Job, config: KernelConfig, views: Views, run: Callable[..., Any], *extras: Array
) -> Any:
    """Return `run(job, config, views, *extras)` for one tile, by the job's code path.

    `run` must return `(results, needs_fallback)` for a job on the fast path. The leaves of the
    results and `extras` have the batch axis first.
    """
    if job.code_path is CodePath.FAST:
        return run(job, _get_fast_config(job, config, views), views, *extras)
    if not _gathers_fallback(job, config):
        return run(job, config, views, *extras)

    def recompute(indices: Array) -> Any:
        gathered = {name: view.gather(indices) for name, view in views.items()}
        complete_job = job.with_code_path(CodePath.COMPLETE)
        return run(
            complete_job, config.make_fallback_config(), gathered, *(a[indices] for a in extras)
        )

    fast_job = job.with_code_path(CodePath.FAST)
    results, needs_fallback = run(fast_job, _get_fast_config(job, config, views), views, *extras)
    group_size = config.get_fallback_group_size(len(needs_fallback))
    return recompute_marked(results, needs_fallback, recompute, group_size)


def _solve_views(job: Job, config: KernelConfig, views: Views) -> Any:
    return move_batch_first(job.reader.solve(job, views, config, False))


def map_tiles(job: Job, config: KernelConfig, operands: Operands) -> Any:
    """Return the job's results for the whole batch, which is never copied or padded."""
    operands = unify_varying_axes(operands)
    batch_shape = get_batch_shape(get_shapes(operands))
    tiling = Tiling.from_operands(job, config, operands, batch_shape, differentiable=False)
    get_views = tiling.bind_views(operands)
    return tiling.collect(
        lambda start: _run_with_fallback(job, config, get_views(start), _solve_views), operands
    )


def _as_function_of_perturbations(
    job: Job, config: KernelConfig, views: Views, names: Collection[str]
) -> tuple[Callable[[Operands], Any], Operands]:
    """Return a tile's results as a function of perturbations of the operands `names`, and zeros."""

    def solve(perturbations: Operands) -> Any:
        perturbed = {
            name: views[name]._replace(perturbation=a) for name, a in perturbations.items()
        }
        return job.reader.solve(job, {**views, **perturbed}, config, True)

    def make_zeros(view: View) -> Array:
        return jnp.zeros_like(view.array, shape=view.shape, dtype=view.dtype)

    return solve, {name: make_zeros(views[name]) for name in names}


def map_tangents(
    job: Job, config: KernelConfig, operands: Operands, tangents: Operands
) -> list[Array]:
    """Return the tangents of the inexact leaves of `map_tiles`, given those of some operands."""
    batch_shape = np.broadcast_shapes(
        *(get_batch_shape(get_shapes(a)) for a in (operands, tangents))
    )
    tiling = Tiling.from_operands(job, config, operands, batch_shape, differentiable=True)
    get_views, get_tangents = tiling.bind_views(operands), tiling.bind_views(tangents)

    @jax.checkpoint
    def push_forward(start: Array) -> list[Array]:
        solve, zeros = _as_function_of_perturbations(job, config, get_views(start), tangents)
        directions = {
            name: view.read_values().reshape(zeros[name].shape)
            for name, view in get_tangents(start).items()
        }
        _, results = jax.jvp(
            lambda zeros: get_inexact_leaves(solve(zeros)), (zeros,), (directions,)
        )
        return move_batch_first(results)

    return tiling.collect(push_forward, operands)


def map_cotangents(
    job: Job,
    config: KernelConfig,
    operands: Operands,
    cotangents: Mapping[int, Array],
    tangent_batches: Mapping[str, Shape],
) -> Operands:
    """Return the transpose of `map_tangents`, for tangents with the batch shapes `tangent_batches`.

    `cotangents` is indexed by inexact leaf. Nothing is stored by the forward pass, so each tile is
    solved again.
    """
    batch_shape = np.broadcast_shapes(
        get_batch_shape(get_shapes(operands)), *tangent_batches.values()
    )
    if not config.is_reverse_only:
        # The gathered fallback has no derivatives.
        job = job.with_code_path(CodePath.COMPLETE)
    tiling = Tiling.from_operands(job, config, operands, batch_shape, differentiable=True)
    get_views, tile_size = tiling.bind_views(operands), tiling.tile_size
    flattened = [a.reshape(-1, *a.shape[len(batch_shape) :]) for a in cotangents.values()]

    def pull_back_views(
        job: Job, config: KernelConfig, views: Views, *tile_cotangents: Array
    ) -> Any:
        solve, zeros = _as_function_of_perturbations(job, config, views, tangent_batches)
        is_fast = job.code_path is CodePath.FAST

        def select_leaves(zeros: Operands) -> tuple[list[Array], Array | None]:
            results, needs_fallback = solve(zeros) if is_fast else (solve(zeros), None)
            leaves = get_inexact_leaves(results)
            return [leaves[index] for index in cotangents], needs_fallback

        _, pull_back, needs_fallback = jax.vjp(select_leaves, zeros, has_aux=True)
        (gradients,) = pull_back(move_batch_last(list(tile_cotangents)))
        return (gradients, needs_fallback) if is_fast else gradients

    @jax.checkpoint
    def pull_back_tile(start: Array) -> Operands:
        tile_cotangents = (lax.dynamic_slice_in_dim(a, start, tile_size) for a in flattened)
        return _run_with_fallback(job, config, get_views(start), pull_back_views, *tile_cotangents)

    def add_tile(start: Array, overlap: Array, gradient_sums: Operands) -> Operands:
        def add(name: str, gradient: Array) -> Array:
            gradient_sum = gradient_sums[name]
            dtype = gradient_sum.dtype
            gradient = (gradient if dtype.kind == "c" else gradient.real).astype(dtype)
            gradient = gradient.reshape(tile_size, *gradient_sum.shape[1:])
            if tangent_batches[name] == batch_shape:
                return _write_tile(gradient_sum, gradient, start)
            is_repeated = lax.broadcasted_iota(np.int32, gradient.shape, 0) < overlap
            gradient = jnp.where(is_repeated, 0, gradient)
            fits = _find_operand_fits(tangent_batches[name], batch_shape, start, tile_size)
            return gradient_sum.at[fits].add(gradient if fits.ndim else gradient.sum(axis=0))

        return {name: add(name, gradient) for name, gradient in pull_back_tile(start).items()}

    shapes = {name: shape + operands[name].shape[-2:] for name, shape in tangent_batches.items()}
    zeros = {
        name: jnp.zeros((math.prod(shape[:-2]), *shape[-2:]), operands[name].dtype)
        for name, shape in shapes.items()
    }
    gradient_sums = fold_tiles(math.prod(batch_shape), tile_size, add_tile, zeros, like=operands)
    return {
        name: gradient_sum.reshape(shapes[name]) for name, gradient_sum in gradient_sums.items()
    }
