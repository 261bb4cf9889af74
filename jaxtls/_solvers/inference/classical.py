"""Variances of the coefficients and the intercept, for independent rows with equal noise."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._linalg.batched import (
    dot_rows,
    get_diagonal,
    make_matrix_indices,
    matmul_transpose,
    matvec,
    safe_reciprocal,
    sum_axis0,
    transpose,
    transpose_matmul,
)
from jaxtls._solvers.base import Model
from jaxtls._solvers.problem import Problem


class CovarianceFactors(NamedTuple):
    """One term of `Cov(coef[i, a], coef[j, b])`: `(left right')[i, j] * outputs[a, b]`.

    The factored form gives the intercept's variance without cancellation.
    """

    left: Array  # (p, k, batch)
    right: Array  # (p, k, batch)
    outputs: Array  # (d, d, batch)
    column_weights: Array | None = None  # (k, batch) multiplies the columns of `left`


class Variances(NamedTuple):
    """The variances of the estimates for the scaled columns."""

    coef: Array  # (p, d, batch)
    intercept: Array  # (d, batch)
    joint: Array | None  # (p + 1, d, p + 1, d, batch), or None unless `Model.cov` is set


def compute_variances(
    model: Model, problem: Problem, covariance_factors: Sequence[CovarianceFactors]
) -> Variances:
    """Return the variances summed over the terms in `covariance_factors`.

    The first term's `outputs` must be the covariance of a row's residuals.
    """
    p = model.regressor_count
    # The factors of a shared design have a batch of one, and its channels share X's mean too.
    x_mean = problem.mean[:p, None, : covariance_factors[0].left.shape[-1]]
    y_mean_variance = safe_reciprocal(problem.weight) * model.fit_intercept
    terms = []
    for left, right, outputs, column_weights in covariance_factors:
        # The intercept is mean(y) - mean(X) @ coef, and mean(y) is independent of coef.
        intercept_left = -transpose_matmul(x_mean, left)
        intercept_right = -transpose_matmul(x_mean, right)
        if column_weights is None:
            coef_variance = dot_rows(left, right)
        else:
            coef_variance = matvec(left * right, column_weights)
            left = left * column_weights[None]
            intercept_left = intercept_left * column_weights[None]
        intercept_variance = sum_axis0(intercept_left[0] * intercept_right[0]) + y_mean_variance
        output_variance = get_diagonal(outputs)
        joint = None
        if model.cov:
            joint_left = jnp.concatenate([left, intercept_left])
            joint_right = jnp.concatenate([right, intercept_right])
            covariance = matmul_transpose(joint_right, joint_left)
            is_intercept_entry = sum(make_matrix_indices(p + 1)) == 2 * p
            covariance += jnp.where(is_intercept_entry, y_mean_variance, 0)
            covariance = (covariance + transpose(covariance)) / 2
            joint = covariance[:, None, :, None] * outputs[None, :, None]
        terms.append(
            Variances(
                coef_variance[:, None] * output_variance[None],
                intercept_variance * output_variance,
                joint,
            )
        )
        # Only the first term includes the variance of mean(y).
        y_mean_variance = jnp.zeros_like(y_mean_variance)
    return Variances._make(
        None if first is None else sum(rest, first) for first, *rest in zip(*terms, strict=True)
    )
