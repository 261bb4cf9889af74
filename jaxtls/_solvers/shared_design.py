"""Solver entry points for channels that share one design matrix X."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._backend.config import KernelConfig
from jaxtls._solvers.base import SummarySolver
from jaxtls._solvers.problem import Problem, make_normalized_problem
from jaxtls._solvers.status import get_input_status
from jaxtls._statistics.shared_design import Design, Responses, factor_design
from jaxtls._statistics.sources import SummarySource
from jaxtls._statistics.summary import PlainSummary
from jaxtls._statistics.views import Rows


def _make_summary(design: Design, mean: Array, factor: Array) -> PlainSummary:
    """Return a summary of any columns of a factor. Its shared fields have a batch of one."""
    row_count = (design.weights > 0).sum(dtype=np.int32)
    weight = design.weights.sum()
    return PlainSummary(row_count[None], weight[None], mean, factor, jnp.zeros(1, bool))


def _broadcast_batch[T](tree: T, tile_size: int) -> T:
    """Broadcast the batch axis of each leaf of `tree` to `tile_size`."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leaf.shape[:-1], tile_size)), tree)


def _make_regressor_summary(design: Design) -> PlainSummary:
    """Return X's columns of the summary, as a batch of one."""
    factor = jnp.pad(design.factor, ((0, 1), (0, 0)))
    return _make_summary(design, design.mean[:, None], factor[..., None])


def _concatenate_columns(x: Array, y: Array) -> Array:
    """Concatenate the shared columns `x (..., p, 1)` and the columns `y (..., d, batch)`."""
    return jnp.concatenate([_broadcast_batch(x, y.shape[-1]), y], axis=-2)


def _make_joint_summary(design: Design, y_mean: Array, y_factor: Array) -> PlainSummary:
    """Return the summary of `[X y]`, given y's columns of the mean and of the factor."""
    x_summary = _make_regressor_summary(design)
    mean = _concatenate_columns(x_summary.mean, y_mean)
    factor = _concatenate_columns(x_summary.factor, y_factor)
    return _make_summary(design, mean, factor)


class SharedDesign(NamedTuple):
    """The work on X that all channels share."""

    design: Design
    x_problem: Problem
    prepared: Any  # from `SummarySolver.prepare_design`

    @classmethod
    def from_sample(cls, solver: SummarySolver, sample: Rows, config: KernelConfig) -> SharedDesign:
        """Factor the X of the channels in `sample`, and call `solver.prepare_design`."""
        fit_intercept = solver.model.fit_intercept
        design = factor_design(sample, fit_intercept)
        p, dtype = len(design.mean), design.mean.dtype
        basis = jnp.zeros((p, 1), dtype), jnp.eye(p + 1, p, dtype=dtype)[..., None]
        problem = make_normalized_problem(_make_joint_summary(design, *basis), fit_intercept)
        x_problem = make_normalized_problem(_make_regressor_summary(design), fit_intercept)
        return cls(design, x_problem, solver.prepare_design(problem, config))

    def make_source(self, responses: Responses, config: KernelConfig) -> SummarySource:
        """Return the whole summary of each channel, for a solver that has prepared nothing."""
        summary = _make_joint_summary(
            self.design, *_get_y_column(responses, responses.residual_norm)
        )
        return SummarySource(_broadcast_batch(summary, len(responses.mean)), config)

    def solve_channels(self, solver: SummarySolver, responses: Responses) -> Any:
        """Return the results of the channels in `responses`, in O(p²) operations for each."""
        y_column = _get_y_column(responses, responses.approximate_residual_norm)
        y_summary = _make_summary(self.design, *y_column)
        x, y = self.x_problem, make_normalized_problem(y_summary, solver.model.fit_intercept)
        problem = y._replace(
            scale=_concatenate_columns(x.scale, y.scale),
            squares=_concatenate_columns(x.squares, y.squares),
            mean=_concatenate_columns(x.mean, y.mean),
        )
        rss = (responses.residual_norm / y.scale[0]) ** 2
        results = solver.solve_channels(self.prepared, problem, get_input_status(y_summary, 1), rss)
        return _broadcast_batch(results, len(rss))


def _get_y_column(responses: Responses, residual_norm: Array) -> tuple[Array, Array]:
    """Return y's column of the mean `(1, batch)` and of the factor `(m, 1, batch)`."""
    return responses.mean[None], jnp.concatenate([responses.projection, residual_norm[None]])[
        :, None
    ]
