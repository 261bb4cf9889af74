"""The state-space form of an ARX model, for a Kalman filter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._arx.lags import Structure
from jaxtls._arx.response import System, make_companion_matrix
from jaxtls._core.arrays import AnyArray
from jaxtls._core.validation import MAX_COLUMNS
from jaxtls._linalg.batched import multi_dot


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class StateSpace:
    """A model of the measured outputs `y` given the measured inputs `u`, as an immutable pytree.

        x[t + 1] = A @ x[t] + B @ u[t] + state_offset + w[t]
        y[t] = C @ x[t] + D @ u[t] + output_offset + v[t]

    The state starts with every true output at `t`, observed or not, minus the direct feedthrough
    of the true `u[t]`. The true outputs before `t` follow, then the true inputs, newest first.

    Attributes:
        Q: The covariance of `w`.
        R: The covariance of `v`.
        S: The covariance of `w` with `v`. It is 0 unless `nk` is 0 or `corr` is nonzero.
    """

    A: AnyArray
    B: AnyArray
    C: AnyArray
    D: AnyArray
    Q: AnyArray
    R: AnyArray
    S: AnyArray
    state_offset: AnyArray
    output_offset: AnyArray


def _make_diagonal_covariance(std: Array) -> Array:
    """Return the covariance `(..., k, k)` of independent noise with `std (..., k)`."""
    return std[..., None] ** 2 * jnp.eye(std.shape[-1], dtype=std.dtype)


def to_state_space(options: tuple[Structure, tuple[int, ...]], system: System) -> StateSpace:
    """Convert `system` to state-space form. `options` is `(structure, observed output indices)`."""
    (structure, observed), noise = options, system.noise
    d, input_count, batch_shape = structure.output_count, structure.input_count, system.a.shape[:-3]
    output_state_count = max(structure.na, 1) * d
    input_state_count = max(structure.max_input_lag - 1, 0) * input_count
    state_count = output_state_count + input_state_count
    if state_count > MAX_COLUMNS:
        raise ValueError(
            f"The state-space form can have at most {MAX_COLUMNS} states, but na={structure.na}, "
            f"nb={structure.nb} and nk={structure.nk} need {state_count}. To remove a long delay, "
            "shift u by it and fit with nk=1."
        )
    b, dtype = system.align_b_by_lag(structure), system.a.dtype
    a = system.a if structure.na else jnp.zeros((*batch_shape, 1, d, d), dtype)
    companion, D = make_companion_matrix(a), b[..., 0, :, :]
    # The coefficients of the inputs at t, t - 1, ... in the outputs at t + 1.
    input_coef = jnp.moveaxis(b[..., 1:, :, :], -3, -2).reshape(
        *batch_shape, d, (b.shape[-3] - 1) * input_count
    )

    # [B A] with its columns in the order u[t], input states, output states.
    output_start = input_count + input_state_count
    BA = jnp.zeros((*batch_shape, state_count, input_count + state_count), dtype)
    BA = BA.at[..., :d, : input_coef.shape[-1]].set(input_coef)
    input_shift = jnp.eye(input_state_count, dtype=dtype)
    BA = BA.at[..., output_state_count:, :input_state_count].set(input_shift)
    BA = BA.at[..., :output_state_count, :input_count].add(multi_dot(companion[..., :d], D))
    BA = BA.at[..., :output_state_count, output_start:].set(companion)
    A = jnp.concatenate([BA[..., output_start:], BA[..., input_count:output_start]], axis=-1)
    B, output_selector = BA[..., :input_count], jnp.eye(d, state_count, dtype=dtype)

    input_covariance = _make_diagonal_covariance(noise.u)
    cross_covariance = noise.corr * noise.u[..., :, None] * noise.y[..., None, :]
    cross_term = multi_dot(D, cross_covariance)
    R = _make_diagonal_covariance(noise.y) + multi_dot(D, input_covariance, D.mT)
    R = R - cross_term - cross_term.mT
    Q = multi_dot(B, input_covariance, B.mT)
    Q += multi_dot(output_selector.T, _make_diagonal_covariance(noise.equation), output_selector)
    S = multi_dot(B, multi_dot(input_covariance, D.mT) - cross_covariance)

    indices = np.array(observed, np.int32)
    C = jnp.broadcast_to(output_selector[indices], (*batch_shape, len(indices), state_count))
    matrices = A, B, C, D[..., indices, :], Q, R[..., indices[:, None], indices], S[..., indices]
    offsets = multi_dot(system.offset, output_selector), jnp.zeros_like(system.offset[..., indices])
    return StateSpace(
        *(system.mask_failed_fits(matrix, 2) for matrix in matrices),
        *(system.mask_failed_fits(offset, 1) for offset in offsets),
    )
