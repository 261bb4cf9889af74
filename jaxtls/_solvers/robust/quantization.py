"""The quantization step of each output, which bounds the outlier threshold from below.

If most quantized readings lie exactly on a hyperplane, their residuals have no variance, although
a reading that is one step away is no outlier. Exact data can also lie on a lattice, so a spacing
counts as a step only if some residuals have that size.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._backend.loops import any_in_batch, iterate
from jaxtls._linalg.batched import get_epsilon, safe_reciprocal
from jaxtls._linalg.reductions import sum_rows
from jaxtls._solvers.robust.masks import count_rows, find_min
from jaxtls._statistics.materialized import MaterializedRows

# A residual between 0.5 and 1.5 steps is a deviation by one step.
MAX_RESIDUAL_STEPS = 1.5
_MIN_RESIDUAL_STEPS = 0.5
# A value is on a lattice within its rounding error plus this fraction of the spacing.
_LATTICE_TOLERANCE = 1e-3
# Each iteration replaces the spacing with the smallest remainder of all rows, so few are needed.
_EUCLID_ITERATIONS = 3


def _compute_remainders(offsets: Array, spacing: Array, rounding: Array) -> Array:
    """Return the distances of `offsets` from the multiples of `spacing`, or 0 if negligible.

    `rounding` is the error of `offsets` and of `spacing`. A `spacing` of 0 has only the multiple 0.
    """
    multiples = jnp.round(offsets * safe_reciprocal(spacing))
    remainders = jnp.abs(offsets - multiples * spacing)
    tolerance = jnp.minimum(rounding * jnp.abs(multiples), spacing / 8) + rounding
    return jnp.where(remainders > tolerance + _LATTICE_TOLERANCE * spacing, remainders, 0)


def _find_lattice(offsets: Array, inliers: Array, rounding: Array) -> tuple[Array, Array]:
    """Return the greatest common divisor `(d, batch, 1)` of the inliers' `offsets (d, batch, n)`.

    It is 0 if they are all 0. Also return whether Euclid's algorithm has found a divisor.
    """

    def find_min_remainder(spacing: Array) -> Array:
        remainders = _compute_remainders(offsets, spacing, rounding)
        return find_min(remainders, inliers & (remainders > 0))

    def reduce_spacing(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        remainder = find_min_remainder(state[0])
        is_divisor = jnp.isinf(remainder)
        return jnp.where(is_divisor, state[0], remainder), is_divisor

    initial_state = jnp.zeros_like(rounding), jnp.zeros_like(rounding, bool)
    return iterate(_EUCLID_ITERATIONS + 1, reduce_spacing, initial_state, like=offsets)


def _find_min_repeated(values: Array, rounding: Array) -> Array:
    """Return the smallest of `values (..., n)` that occurs twice, or infinity: `(..., 1)`."""
    values = jnp.sort(values, axis=-1)
    is_repeated = jnp.diff(values, axis=-1, append=jnp.full_like(rounding, jnp.inf)) <= rounding
    return find_min(values, is_repeated)


def estimate_steps(
    rows: MaterializedRows, residuals: Array, inliers: Array, is_eligible: Array
) -> Array:
    """Return the quantization step `(d, batch)` of each output of `rows`, or 0 if it has none.

    `residuals (d, batch, n)` are those of the fit of `inliers (batch, n)`. Only the residuals of
    the rows in `is_eligible (batch, n)` are evidence of a step.
    """
    y = jnp.where(rows.weights > 0, rows.columns[-len(residuals) :], jnp.nan)

    def compute_mean(values: Array, mask: Array) -> Array:
        return (sum_rows(jnp.where(mask, values, 0)) / count_rows(mask, y.dtype))[..., None]

    # The inliers with small residuals define the lattice, since the others may be off it.
    residuals, inliers = jnp.abs(residuals), inliers[None]
    inliers &= residuals <= (1 + _LATTICE_TOLERANCE) * compute_mean(residuals, inliers)
    # Levels are densest near the mean, so the first remainder is usually the step itself.
    origin = find_min(y, inliers & (y >= compute_mean(y, inliers)))
    origin = jnp.where(jnp.isinf(origin), find_min(y, inliers), origin)
    offsets, rounding = y - origin, -4 * get_epsilon(y) * find_min(-jnp.abs(y), inliers)
    spacing, is_lattice = _find_lattice(offsets, inliers, rounding)

    def find_steps() -> Array:
        # The inliers may skip levels, so a row between their levels proposes a finer step.
        remainders = _compute_remainders(offsets, spacing, rounding)
        proposals = jnp.where(remainders > 0, remainders, spacing)
        is_one_step = is_lattice & is_eligible[None] & (residuals > _MIN_RESIDUAL_STEPS * proposals)
        is_one_step &= residuals < MAX_RESIDUAL_STEPS * proposals
        step = find_min(proposals, is_one_step & (remainders == 0))
        is_finer = is_one_step & (remainders > 0)
        is_finer &= _compute_remainders(spacing, remainders, rounding) == 0
        finer_step = _find_min_repeated(jnp.where(is_finer, remainders, jnp.inf), rounding)
        # Equal outliers also propose a step, which the readings between its levels disprove.
        is_below_step = (remainders > 0) & (remainders < _MIN_RESIDUAL_STEPS * finer_step)
        is_at_step = is_finer & (remainders < MAX_RESIDUAL_STEPS * finer_step) & ~is_below_step
        is_supported = count_rows(is_at_step, y.dtype) > count_rows(is_below_step, y.dtype)
        step = jnp.minimum(step[..., 0], jnp.where(is_supported, finer_step[..., 0], jnp.inf))
        return jnp.where(jnp.isfinite(step), step, 0)

    return lax.cond(any_in_batch(is_lattice), find_steps, lambda: jnp.zeros_like(spacing[..., 0]))
