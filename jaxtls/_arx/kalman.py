"""The steady-state Kalman filter of an ARX model whose outputs are all observed.

The Riccati equation is solved by Newton's method (Hewer's iteration), which alternates between the
error covariance of a stable filter and the best gain for that covariance. It converges in a few
steps for any poles, and allows a singular `R`.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtls._arx.state_space import StateSpace
from jaxtls._backend.loops import iterate_while, unify_varying_axes
from jaxtls._linalg.batched import get_epsilon, multi_dot

# In the slowest case each iteration gains one bit, so neither loop needs this many in float64.
_MAX_ITERATIONS = 128


class _NewtonState(NamedTuple):
    gain: Array  # (..., states, d) the best gain so far
    variances: Array  # (..., d) of the innovations with `gain`
    next_gain: Array  # (..., states, d)
    is_active: Array  # (...)


def _sum_lyapunov_series(F: Array, W: Array) -> Array:
    """Return `Σ F^k W F'^k` for `(..., states, states)` arrays, doubling the terms in each step."""

    def double_terms(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, power, is_active = state
        increment = jnp.where(is_active, multi_dot(power, total, power.mT), 0)
        is_changed = jnp.abs(increment) > get_epsilon(total) * jnp.abs(total)
        return total + increment, multi_dot(power, power), is_changed.any((-2, -1), keepdims=True)

    initial_state = W, F, jnp.ones_like(W[..., :1, :1], bool)
    return iterate_while(lambda state: state[2], double_terms, initial_state, _MAX_ITERATIONS)[0]


def _solve_lyapunov(F: Array, W: Array) -> Array:
    """Solve `P = F P F' + W` for a stable `F`. The derivatives solve the same equation."""
    return lax.custom_linear_solve(
        lambda P: P - multi_dot(F, P, F.mT),
        W,
        solve=lambda _, rhs: _sum_lyapunov_series(F, rhs),
        transpose_solve=lambda _, rhs: _sum_lyapunov_series(F.mT, rhs),
    )


def _compute_newton_step(model: StateSpace, gain: Array) -> tuple[Array, Array]:
    """Return the correction to `gain`, and the variances `(..., d)` of its innovations."""
    C, F = model.C, model.A - multi_dot(gain, model.C)
    cross_covariance = model.S - multi_dot(gain, model.R)
    W = model.Q - multi_dot(gain, model.S.mT) - multi_dot(cross_covariance, gain.mT)
    P = _solve_lyapunov(F, W)
    covariance = multi_dot(C, P, C.mT) + model.R
    identity = jnp.eye(C.shape[-2], dtype=P.dtype)
    # Noise-free combinations of the outputs make `covariance` singular, and keep their gain.
    ridge = jnp.where(covariance > 0, 8 * get_epsilon(P) * covariance, 1)
    ridge *= jnp.broadcast_to(identity, ridge.shape)
    step = jnp.linalg.solve(covariance + ridge, (multi_dot(F, P, C.mT) + cross_covariance).mT).mT
    return step, jnp.diagonal(covariance, axis1=-2, axis2=-1)


def _iterate_newton(model: StateSpace, initial_gain: Array) -> Array:
    """Improve each stabilizing `initial_gain` until the variances of its innovations converge."""
    eps = get_epsilon(initial_gain)

    def update_gain(_: Array, state: _NewtonState) -> _NewtonState:
        step, variances = _compute_newton_step(model, state.next_gain)
        # The variances can increase only if rounding errors have made the filter unstable.
        is_stable = (jnp.abs(variances) <= (1 + eps**0.5) * state.variances).all(axis=-1)
        is_accepted = state.is_active & is_stable
        has_improved = (variances < (1 - 8 * eps) * state.variances).any(axis=-1)
        gain = jnp.where(is_accepted[..., None, None], state.next_gain, state.gain)
        is_active = is_accepted & has_improved
        next_gain = jnp.where(is_active[..., None, None], gain + step, gain)
        return _NewtonState(gain, variances, next_gain, is_active)

    variances = jnp.full_like(initial_gain[..., 0, :], jnp.inf)
    is_active = jnp.ones_like(variances[..., 0], bool)
    state = _NewtonState(initial_gain, variances, initial_gain, is_active)
    return iterate_while(lambda state: state.is_active, update_gain, state, _MAX_ITERATIONS).gain


def solve_steady_state_filter(model: StateSpace) -> tuple[Array, Array]:
    """Return the stabilizing Kalman gain `(..., states, d)` and the innovations' variances."""
    compute_step = functools.partial(_compute_newton_step, model)
    # The gain of the one-step predictor leaves `A - gain C` nilpotent, and so stable for any poles.
    initial_gain, _ = unify_varying_axes((multi_dot(model.A, model.C.mT), model))
    gain = lax.custom_root(
        lambda gain: compute_step(gain)[0],
        initial_gain,
        lambda _, gain: _iterate_newton(model, gain),
        # The Jacobian of a Newton step at its root is minus the identity.
        lambda _, rhs: -rhs,
    )
    return gain, compute_step(gain)[1]


def compute_innovations(
    model: StateSpace, gain: Array, initial_state: Array, u: Array, y: Array
) -> Array:
    """Return the innovations `(..., n, d)` of the filter with `gain`, 0 where `y` is missing."""

    def matvec(matrix: Array, vector: Array) -> Array:
        return (matrix * vector[..., None, :]).sum(axis=-1)

    def update_state(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        u, y = row
        innovation = jnp.where(jnp.isfinite(y), y - matvec(model.C, state) - matvec(model.D, u), 0)
        state = matvec(model.A, state) + matvec(model.B, u) + matvec(gain, innovation)
        return state + model.state_offset, innovation

    rows = jnp.moveaxis(u, -2, 0), jnp.moveaxis(y, -2, 0)
    return jnp.moveaxis(lax.scan(update_state, initial_state, rows)[1], 0, -2)
