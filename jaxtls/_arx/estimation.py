"""Estimate the noise variances from the autocovariances of the residuals.

The autocovariances are linear in the noise variances. A fixed-point iteration alternates between
matching them, which gives new variances, and refitting the model with those variances.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._api.covariance import Covariance
from jaxtls._api.tls import tls
from jaxtls._arx.lags import Structure
from jaxtls._arx.mismatch import ResidualStatistics, compute_residual_floor
from jaxtls._arx.noise import SignalNoise, compute_column_stds
from jaxtls._backend.loops import iterate_while
from jaxtls._core.status import Status
from jaxtls._linalg.batched import get_epsilon, multi_dot, safe_reciprocal, safe_sqrt
from jaxtls._solvers.status import select_status

_MAX_ITERATIONS = 100
# An estimate has converged if its last step is below this fraction of the residual variance, which
# is far less than the statistical uncertainty of the variances.
_CONVERGENCE_THRESHOLD = 1e-3


class _Refit(NamedTuple):
    """The intermediate results of one iteration."""

    coef: Array  # (..., p, d)
    autocovariances: Array  # (..., h, d, d) of the residuals, scaled to unit variance
    gram: Array  # (..., variances, variances) of the least squares problem for the variances


def _solve_vector(matrix: Array, rhs: Array) -> Array:
    """Solve `matrix (..., k, k) @ x = rhs (..., k)`."""
    return jnp.linalg.solve(matrix, rhs[..., None])[..., 0]


def _solve_non_negative(gram: Array, rhs: Array) -> Array:
    """Return the `x ≥ 0` that minimizes `x' gram x - 2 rhs' x`, by Murty's pivoting method."""
    size = rhs.shape[-1]

    def solve_free_block(gram: Array, rhs: Array, is_free: Array) -> Array:
        block_mask = is_free[..., :, None] & is_free[..., None, :]
        block = jnp.where(block_mask, gram, jnp.eye(size, dtype=gram.dtype))
        return _solve_vector(block, rhs * is_free)

    primal_gram, primal_rhs = lax.stop_gradient((gram, rhs))

    def pivot_first_violation(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        is_free = state[0]
        x = solve_free_block(primal_gram, primal_rhs, is_free)
        gradient = multi_dot(primal_gram, x[..., None])[..., 0] - primal_rhs
        is_violated = jnp.where(is_free, x < 0, gradient < -8 * get_epsilon(x))
        return is_free != (is_violated & (jnp.cumsum(is_violated, axis=-1) == 1)), is_violated

    all_true = jnp.ones_like(rhs, bool)
    is_free, _ = iterate_while(
        lambda state: state[1], pivot_first_violation, (all_true, all_true), 8 * size
    )
    return jnp.maximum(solve_free_block(gram, rhs, is_free), 0)


def _compute_design(structure: Structure, normals: Array) -> Array:
    """Return the covariance of the residuals at `t` and `t - h` per unit of each noise variance.

    `normals (..., m, d)` maps a row to its residuals. The result is `(..., variances, h, d, d)`,
    and the variances are ordered as outputs, inputs, equation.
    """
    d, taps, lag_count = structure.output_count, structure.taps.columns, structure.max_overlap_lag
    column_indices = {tap: j for j, tap in enumerate(taps)}
    # The column of row `t - h` that has the same sample as each column of row `t`, if any.
    shared_indices = [
        [column_indices.get(tap._replace(lag=tap.lag - h), len(taps)) for tap in taps]
        for h in range(lag_count + 1)
    ]
    padded = jnp.concatenate([normals, jnp.zeros_like(normals[..., :1, :])], axis=-2)
    delayed = padded[..., np.array(shared_indices), :]
    signal_masks = np.eye(d + structure.input_count, dtype=normals.dtype)
    signal_masks = signal_masks[:, structure.signal_indices]
    einsum = functools.partial(jnp.einsum, precision="highest")
    signal_terms = einsum("ki,...ia,...hib->...khab", signal_masks, normals, delayed)
    # With na = 0, equation noise is indistinguishable from output noise.
    lag_mask = ((np.arange(lag_count + 1) == 0) & (structure.na > 0)).astype(normals.dtype)
    outputs = normals[..., -d:, :]
    equation_terms = einsum("h,...ka,...kb->...khab", lag_mask, outputs, outputs)
    return jnp.concatenate([signal_terms, equation_terms], axis=-4)


def _summarize_residuals(
    coef: Array, autocovariances: Array, factor: Array, mean: Array, count: Array
) -> ResidualStatistics:
    """Return the statistics of residuals with unit variance and `autocovariances (..., h, d, d)`.

    `factor (..., rows, m)` is a factor of the columns' covariance, `mean` is `(..., m)`, and
    `count (...)` is the number of rows.
    """
    normals = _make_normals(coef)
    floor = compute_residual_floor(
        jnp.moveaxis(normals, (-2, -1), (0, 1)),
        jnp.moveaxis(jnp.linalg.norm(factor, axis=-2), -1, 0),
        jnp.moveaxis(jnp.abs(mean), -1, 0),
    )
    is_testable = jnp.linalg.norm(multi_dot(factor, normals), axis=-2) > jnp.moveaxis(floor, 0, -1)
    autocorrelation = jnp.diagonal(autocovariances[..., 1:, :, :], axis1=-2, axis2=-1)
    pair_count = jnp.broadcast_to(count[..., None], autocorrelation.shape[:-1]).astype(coef.dtype)
    return ResidualStatistics(coef, autocorrelation, pair_count, is_testable)


def _make_normals(coef: Array) -> Array:
    """Return `[-coef; I] (..., m, d)`, which maps a centered row to its residuals."""
    *batch_shape, _, d = coef.shape
    identity = jnp.broadcast_to(jnp.eye(d, dtype=coef.dtype), (*batch_shape, d, d))
    return jnp.concatenate([-coef, identity], axis=-2)


def _to_signal_noise(variances: Array, structure: Structure) -> SignalNoise:
    """Convert `variances`, ordered as outputs, inputs, equation, to uncorrelated noise."""
    d, std = structure.output_count, safe_sqrt(variances)
    corr = jnp.zeros((*std.shape[:-1], structure.input_count, d), std.dtype)
    return SignalNoise(u=std[..., d:-d], y=std[..., :d], equation=std[..., -d:], corr=corr)


def _solve_linear_map(linear_map: Callable[[Array], Array], rhs: Array) -> Array:
    """Solve `linear_map(x) = rhs (..., k)` for a map that acts on each batch entry separately."""
    identity = jnp.eye(rhs.shape[-1], dtype=rhs.dtype)
    matrix = jax.vmap(lambda row: linear_map(jnp.broadcast_to(row, rhs.shape)), 0, -1)(identity)
    return _solve_vector(matrix, rhs)


def estimate_noise(
    options: tuple[Structure, bool], covariance: Covariance, extended: Covariance
) -> tuple[SignalNoise, Array, ResidualStatistics | None]:
    """Return the estimated noise, the status of the estimation, and the residuals' statistics.

    `options` is `(structure, fit_intercept)`. `covariance` has the columns of `structure.taps`, and
    `extended` also has those that `Taps.append_delayed` adds.
    """
    structure, fit_intercept = options
    d = structure.output_count
    delayed_indices = np.array(structure.taps.append_delayed(structure.max_overlap_lag)[1])
    factor = extended.factor * safe_sqrt(safe_reciprocal(extended.count))[..., None, None]
    if not fit_intercept:
        factor = jnp.concatenate([factor, extended.mean[..., None, :]], axis=-2)
    factor = jnp.where(jnp.isnan(factor), 0, factor)
    dtype, ridge = factor.dtype, get_epsilon(factor) ** 0.75
    is_used = np.array([True] * d + [nb > 0 for nb in structure.nb] + [structure.na > 0] * d)

    def match_autocovariances(variances: Array) -> tuple[Array, Array, _Refit]:
        """Refit with `variances`, and return the new variances, their scales and the refit.

        A variance times its scale is a fraction of the residual variance.
        """
        column_stds = compute_column_stds(_to_signal_noise(variances, structure), structure)
        coef = tls(covariance, noise=column_stds, intercept=fit_intercept).filled(0).coef
        # Scale the normals of the plane so that each residual has unit variance.
        normals = _make_normals(coef)
        unscaled_residuals = multi_dot(factor[..., delayed_indices[0]], normals)
        normals *= safe_reciprocal(safe_sqrt((unscaled_residuals**2).sum(-2, keepdims=True)))
        residuals = jnp.einsum(
            "...rhm,...ma->...hra", factor[..., delayed_indices], normals, precision="highest"
        )
        autocovariances = multi_dot(residuals[..., :1, :, :].mT, residuals)
        observed = autocovariances.reshape(*coef.shape[:-2], -1)
        design = _compute_design(structure, normals).reshape(*variances.shape, -1)
        scales = safe_sqrt((design * design).sum(axis=-1))
        design *= safe_reciprocal(scales)[..., None]
        gram = multi_dot(design, design.mT) + jnp.diag(jnp.where(is_used, ridge, 1).astype(dtype))
        fractions = _solve_non_negative(gram, multi_dot(design, observed[..., None])[..., 0])
        # A perfect fit has no information about the noise, so it keeps the previous variances.
        is_informative = (fractions > 0).any(axis=-1, keepdims=True)
        variances = jnp.where(is_informative, fractions * safe_reciprocal(scales), variances)
        return variances, scales, _Refit(coef, autocovariances, gram)

    def update_variances(
        _: Array, state: tuple[Array, Array, _Refit]
    ) -> tuple[Array, Array, _Refit]:
        variances, scales, refit = match_autocovariances(state[0])
        return variances, (jnp.abs(variances - state[0]) * scales).max(axis=-1), refit

    def find_fixed_point(_: object, initial: Array) -> tuple[Array, tuple[Array, _Refit]]:
        core_shapes = (covariance.regressors, d), (len(delayed_indices), d, d), (len(is_used),) * 2
        refit = _Refit(*(jnp.zeros(initial.shape[:-1] + shape, dtype) for shape in core_shapes))
        initial_state = initial, jnp.ones_like(initial[..., 0]), refit
        tolerance = get_epsilon(initial) ** 0.6
        variances, step_size, refit = iterate_while(
            lambda state: state[1] > tolerance, update_variances, initial_state, _MAX_ITERATIONS
        )
        return variances, (step_size, refit)

    # Start from equation noise only, which gives the least squares fit.
    initial = jnp.zeros((*covariance.batch_shape, len(is_used)), dtype).at[..., -d:].set(1)
    variances, diagnostics = lax.custom_root(
        lambda variances: match_autocovariances(variances)[0] - variances,
        initial,
        find_fixed_point,
        _solve_linear_map,
        has_aux=True,
    )
    step_size, (coef, autocovariances, gram) = lax.stop_gradient(diagnostics)
    is_singular = jnp.linalg.eigvalsh(gram)[..., 0] < 4 * ridge
    is_unidentifiable = is_singular | (extended.count <= len(delayed_indices[0]))
    status = select_status(is_unidentifiable, Status.WEAK)
    status = select_status(~(step_size < _CONVERGENCE_THRESHOLD), Status.NOT_CONVERGED, status)
    residuals = None
    if structure.max_overlap_lag:
        columns = lax.stop_gradient((factor[..., delayed_indices[0]], covariance.mean))
        residuals = _summarize_residuals(coef, autocovariances, *columns, extended.count)
    return _to_signal_noise(variances, structure), status, residuals
