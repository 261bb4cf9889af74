"""Diagnostics that compare an ARX model and its noise model with a record."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtls._arx.kalman import compute_innovations, solve_steady_state_filter
from jaxtls._arx.lags import Structure
from jaxtls._arx.response import System, predict_outputs, simulate_outputs
from jaxtls._arx.state_space import to_state_space
from jaxtls._core.arrays import AnyArray

_MAX_LJUNG_BOX_LAGS = 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """Diagnostics `(..., outputs)`. The innovations are those of the model's Kalman filter.

    Attributes:
        fit: `1 - |y - simulation| / |y - mean|`. It is 1 for a perfect simulation, and 0 for one
            that is no better than the mean.
        multiplier: The factor on the one-step predictions that fits `y` best. With noisy signals
            it is below 1 even for a correct model, so do not rescale the model by it.
        simulation_multiplier: The factor on the simulation that fits `y` best.
        variance_ratio: The mean square of the innovations divided by the variance that the model
            predicts. It should be 1, and an offset in the innovations increases it.
        whiteness: The p-value of a Ljung-Box test on 20 lags of the centered innovations. A very
            small value means that the orders or `noise` are wrong.
    """

    fit: AnyArray
    multiplier: AnyArray
    simulation_multiplier: AnyArray
    variance_ratio: AnyArray
    whiteness: AnyArray


def _forward_fill(signal: Array) -> Array:
    """Forward-fill the gaps in `signal (..., n, signals)`, and backward-fill a leading gap."""
    is_finite, axis = jnp.isfinite(signal), signal.ndim - 2
    row_indices = lax.broadcasted_iota(jnp.int32, signal.shape, axis)
    first_finite = jnp.argmax(is_finite, axis=axis, keepdims=True).astype(row_indices.dtype)
    source_indices = lax.cummax(jnp.where(is_finite, row_indices, first_finite), axis)
    return jnp.take_along_axis(signal, source_indices, axis)


def _center_columns(values: Array, mask: Array) -> Array:
    """Center `values (..., n, d)` over the rows where `mask` is True, and zero the other rows."""
    values = jnp.where(mask, values, 0)
    return jnp.where(mask, values - values.sum(-2, keepdims=True) / mask.sum(-2, keepdims=True), 0)


def _fit_multiplier(y: Array, predicted: Array) -> Array:
    """Return the slope `(..., d)` of `y` on `predicted`, over the rows where both are finite."""
    is_finite = jnp.isfinite(y) & jnp.isfinite(predicted)
    y, predicted = _center_columns(y, is_finite), _center_columns(predicted, is_finite)
    return (y * predicted).sum(axis=-2) / (predicted * predicted).sum(axis=-2)


def _compute_ljung_box_p_value(innovations: Array, is_observed: Array) -> Array:
    """Return the p-values `(..., d)` of `innovations (..., n, d)` in the rows `is_observed`."""
    centered = _center_columns(innovations, is_observed)
    count, squares = is_observed.sum(axis=-2, dtype=centered.dtype), (centered**2).sum(axis=-2)
    statistic, dof = jnp.zeros_like(count), jnp.zeros_like(count)
    for lag in range(1, min(_MAX_LJUNG_BOX_LAGS, centered.shape[-2] // 4) + 1):
        lagged_product = (centered[..., lag:, :] * centered[..., :-lag, :]).sum(axis=-2)
        is_pair = is_observed[..., lag:, :] & is_observed[..., :-lag, :]
        pair_count = is_pair.sum(axis=-2, dtype=count.dtype)
        statistic += (lagged_product / squares) ** 2 / jnp.maximum(pair_count, 1)
        dof += jnp.minimum(pair_count, 1)
    return jax.scipy.special.gammaincc(dof / 2, count * (count + 2) * statistic / 2)


def _fill_signals(signals: dict[str, Array]) -> tuple[Array, Array]:
    """Return the inputs and the outputs `(..., n, signals)` without gaps."""
    y = signals["y"]
    return _forward_fill(signals.get("u", y[..., :0])), _forward_fill(y)


def simulate_from_history(structure: Structure, system: System, signals: dict[str, Array]) -> Array:
    """Return the simulation `(..., n - max_lag, d)` that continues the first `max_lag` rows."""
    start_row, (u, y) = structure.taps.max_lag, _fill_signals(signals)
    y0 = y[..., start_row - structure.na : start_row, :]
    return simulate_outputs(structure, system, u, y0, start_row)


def compute_diagnostics(structure: Structure, system: System, signals: dict[str, Array]) -> Check:
    """Evaluate `system` on `signals`, whose first rows initialize the simulation and the filter."""
    model = to_state_space((structure, tuple(range(structure.output_count))), system)
    start_row, (u, filled_y) = structure.taps.max_lag, _fill_signals(signals)
    simulated = simulate_from_history(structure, system, signals)
    predicted = predict_outputs(structure, system, signals)[..., start_row:, :]

    # The filter starts from the state of the simulation.
    state_blocks = [
        simulated[..., 0, :] - (model.D * u[..., start_row, None, :]).sum(axis=-1),
        *(filled_y[..., start_row - lag, :] for lag in range(1, structure.na)),
        *(u[..., start_row - lag, :] for lag in range(1, structure.max_input_lag)),
    ]
    batch_shape = simulated.shape[:-2]
    initial_state = jnp.concatenate(
        [jnp.broadcast_to(block, (*batch_shape, block.shape[-1])) for block in state_blocks], -1
    )
    y = jnp.broadcast_to(signals["y"][..., start_row:, :], simulated.shape)
    gain, expected_variance = solve_steady_state_filter(model)
    innovations = compute_innovations(model, gain, initial_state, u[..., start_row:, :], y)

    is_observed = jnp.isfinite(y)
    count = is_observed.sum(axis=-2).astype(y.dtype)
    error_squares = (jnp.where(is_observed, y - simulated, 0) ** 2).sum(axis=-2)
    total_squares = (_center_columns(y, is_observed) ** 2).sum(axis=-2)
    diagnostics = Check(
        fit=1 - jnp.sqrt(error_squares / total_squares),
        multiplier=_fit_multiplier(y, predicted),
        simulation_multiplier=_fit_multiplier(y, simulated),
        variance_ratio=(innovations**2).sum(axis=-2) / count / expected_variance,
        whiteness=_compute_ljung_box_p_value(innovations, is_observed),
    )
    return jax.tree.map(lambda field: system.mask_failed_fits(field, 1), diagnostics)
