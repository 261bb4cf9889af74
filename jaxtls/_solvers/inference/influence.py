"""The first-order influence of each row on the coefficients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._linalg.batched import safe_reciprocal, transpose
from jaxtls._results.fit import Fit
from jaxtls._solvers.problem import Problem, make_normals
from jaxtls._solvers.report import is_perfect_fit


class Influence(NamedTuple):
    """A fit and its influence function.

    With `z = (row - mean) / scale`, a row of weight `w` adds `w (sensitivity z) (normals z)'` to
    `coef`.
    """

    fit: Fit
    sensitivity: Array  # (p, m, batch)
    normals: Array  # (d, m, batch) maps z to the residuals
    mean: Array  # (m, batch)
    scale: Array  # (m, batch)
    x_mean: Array  # (p, batch)
    inverse_weight: Array  # (batch,) the sensitivity of y's mean to any row
    is_perfect: Array  # (d, batch) the residuals are within rounding error


def build_influence(
    fit: Fit, problem: Problem, coef: Array, sensitivity: Array, residual_squares: Array
) -> Influence:
    """Return the influence in the caller's units, given a solution for the scaled columns."""
    p, scale = len(coef), problem.scale
    has_stderr = fit.dof > 0
    mean = problem.mean * scale
    return Influence(
        fit,
        sensitivity=jnp.where(has_stderr, sensitivity, 0) / scale[:p, None],
        normals=jnp.where(has_stderr, transpose(make_normals(coef)), 0) * scale[p:, None],
        mean=mean,
        scale=scale,
        x_mean=mean[:p],
        inverse_weight=safe_reciprocal(problem.weight),
        is_perfect=is_perfect_fit(problem, coef, residual_squares),
    )
