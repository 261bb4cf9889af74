"""Prediction, simulation, poles and frequency response of an ARX model, in JAX."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._arx.lags import Structure, delay_signal
from jaxtls._backend.platform import select_by_platform

# The number of models that a CPU simulates at once, chosen so that their records stay in cache.
_CPU_BATCH_SIZE = 8


class System(NamedTuple):
    """The arrays of an `ARX`, with NaN replaced by 0 so that no NaN reaches a gradient."""

    a: Array  # (..., na, outputs, outputs)
    b: Array  # (..., nb, outputs, inputs)
    intercept: Array  # (..., outputs), which stays NaN to mark a failed fit
    noise: Any  # a `SignalNoise`, or None where it is unused

    @property
    def offset(self) -> Array:
        """The intercept with NaN replaced by 0."""
        return jnp.where(jnp.isnan(self.intercept), 0, self.intercept)

    def mask_failed_fits(self, values: Array, core_ndim: int) -> Array:
        """Set `values` to NaN where the fit failed. `core_ndim` is the number of non-batch axes."""
        has_failed = jnp.isnan(self.intercept[..., 0])
        return jnp.where(has_failed[..., *[None] * core_ndim], jnp.nan, values)

    def align_b_by_lag(self, structure: Structure) -> Array:
        """Return `b` as `(..., lags, outputs, inputs)`, indexed by lag from 0 to the largest."""
        lag_count = structure.max_input_lag + 1
        b = jnp.zeros((*self.b.shape[:-3], lag_count, *self.b.shape[-2:]), self.b.dtype)
        for i, (nb, nk) in enumerate(zip(structure.nb, structure.nk, strict=True)):
            if nb:
                b = b.at[..., nk : nk + nb, :, i].set(self.b[..., :nb, :, i])
        return b


def stack_coef(structure: Structure, system: System) -> Array:
    """Return `a` and `b` as one matrix `(..., p, outputs)`, in the order of `structure.taps.X`."""
    d = structure.output_count
    a = system.a.mT.reshape(*system.a.shape[:-3], structure.na * d, d)
    b_by_input = (system.b[..., :nb, :, i] for i, nb in enumerate(structure.nb))
    return jnp.concatenate([a, *b_by_input], axis=-2)


def predict_outputs(structure: Structure, system: System, signals: dict[str, Array]) -> Array:
    """Return one-step predictions `(..., n, outputs)`, NaN in rows with an incomplete history."""
    coef, y = stack_coef(structure, system), system.offset[..., None, :]
    is_complete = jnp.ones((), bool)
    for j, (argument, column, lag) in enumerate(structure.taps.X):
        regressor = delay_signal(signals[argument][..., column : column + 1], lag)
        is_complete &= jnp.isfinite(regressor)
        y += jnp.where(jnp.isfinite(regressor), regressor, 0) * coef[..., j, None, :]
    return system.mask_failed_fits(jnp.where(is_complete, y, jnp.nan), 2)


def _solve_steady_state(a: Array, forcing: Array) -> Array:
    """Return the steady state `(d,)` under a constant `forcing`, or 0 if `I - Σa` is singular."""
    identity = jnp.eye(len(forcing), dtype=a.dtype)
    denominator = identity - a.sum(axis=0)
    is_invertible = jnp.linalg.slogdet(lax.stop_gradient(denominator))[0] != 0
    steady_state = jnp.linalg.solve(jnp.where(is_invertible, denominator, identity), forcing)
    return jnp.where(is_invertible, steady_state, 0)


def _simulate_record(
    structure: Structure, start_row: int, system: System, u: Array, y0: Array | None
) -> Array:
    """Simulate one model on `u (n, inputs)`, which is extended backward with its first row."""
    a, na, d = system.a, structure.na, structure.output_count
    forcing = jnp.broadcast_to(system.offset, (len(u), d))
    for i, (nb, nk) in enumerate(zip(structure.nb, structure.nk, strict=True)):
        padding = jnp.broadcast_to(u[:1, i], min(nk, len(u)) + nb)
        padded_input = jnp.concatenate([padding, u[:, i]])
        for j in range(nb):
            forcing += padded_input[nb - j : nb - j + len(u), None] * system.b[j, :, i]

    def advance_state(
        history: tuple[Array, ...], forcing: Array
    ) -> tuple[tuple[Array, ...], Array]:
        terms = (a[k, :, i] * history[k][i] for k in reversed(range(na)) for i in range(d))
        y = sum(terms, forcing)
        return (y, *history)[:na], y

    history = (_solve_steady_state(a, forcing[0]),) * na if y0 is None else tuple(y0[::-1])
    return system.mask_failed_fits(lax.scan(advance_state, history, forcing[start_row:])[1], 2)


def simulate_outputs(
    structure: Structure, system: System, u: Array, y0: Array | None, start_row: int = 0
) -> Array:
    """Return the simulated outputs `(..., n - start_row, d)` from `start_row` on.

    `y0 (..., na, d)` contains the outputs before that row, oldest first.
    """
    batch_shape = np.broadcast_shapes(
        system.intercept.shape[:-1], u.shape[:-2], () if y0 is None else y0.shape[:-2]
    )

    def flatten_batch(array: Array, core_ndim: int) -> Array:
        core_shape = array.shape[array.ndim - core_ndim :]
        array = jnp.broadcast_to(array, batch_shape + core_shape)
        return array.reshape(math.prod(batch_shape), *core_shape)

    a, b = flatten_batch(system.a, 3), flatten_batch(system.b, 3)
    system = System(a, b, flatten_batch(system.intercept, 1), None)
    operands = system, flatten_batch(u, 2), None if y0 is None else flatten_batch(y0, 2)
    simulate_record = functools.partial(_simulate_record, structure, start_row)

    def simulate_on_cpu(*operands: Any) -> Any:
        return lax.map(lambda entry: simulate_record(*entry), operands, batch_size=_CPU_BATCH_SIZE)

    y = select_by_platform(*operands, cpu=simulate_on_cpu, accelerator=jax.vmap(simulate_record))
    return y.reshape(*batch_shape, *y.shape[1:])


def make_companion_matrix(a: Array) -> Array:
    """Return the matrix `(..., na * d, na * d)` that advances `[y[t], y[t - 1], ...]` one step."""
    *batch_shape, na, d, _ = a.shape
    top_rows = jnp.moveaxis(a, -3, -2).reshape(*batch_shape, d, na * d)
    shift = jnp.broadcast_to(jnp.eye(na * d, dtype=a.dtype), (*batch_shape, na * d, na * d))
    return jnp.concatenate([top_rows, shift], axis=-2)[..., : na * d, :]


def compute_poles(structure: Structure, system: System) -> Array:
    """Return the poles `(..., na * outputs)` in order of decreasing magnitude."""
    poles = jnp.linalg.eigvals(make_companion_matrix(system.a))
    order = jnp.argsort(-jnp.abs(lax.stop_gradient(poles)), axis=-1)
    return system.mask_failed_fits(jnp.take_along_axis(poles, order, axis=-1), 1)


def compute_frequency_response(structure: Structure, system: System, w: Array) -> Array:
    """Return the response `(..., frequencies, outputs, inputs)` at `w (frequencies,)`."""

    def evaluate_polynomial(coefficients: Array, first_lag: int) -> Array:
        lags = jnp.arange(first_lag, first_lag + coefficients.shape[-3], dtype=w.dtype)
        phasors = jnp.exp(-1j * w[:, None] * lags)
        return jnp.einsum("wk,...kij->...wij", phasors, coefficients, precision="highest")

    denominator = jnp.eye(structure.output_count, dtype=w.dtype) - evaluate_polynomial(system.a, 1)
    delays = jnp.asarray([float(nk) for nk in structure.nk], w.dtype)
    numerator = evaluate_polynomial(system.b, 0)
    numerator *= jnp.broadcast_to(jnp.exp(-1j * w[:, None, None] * delays), numerator.shape)
    return system.mask_failed_fits(jnp.linalg.solve(denominator, numerator), 3)
