"""Generic total least squares by Newton's method, as a correction to least squares.

The plane has normals `θ = [-coef; I]`. It is stationary where `S θ = Σ θ Λ`, for the scatter `S`
and the noise covariance `Σ`, and optimal where `Λ` has the smallest eigenvalues of that pencil.
Write `coef = least squares coef + W δ`, where `W` is the whitener of X. The X rows then become

    δ + G Λ = 0,    G = W'(Σθ)ₓ,    Λ = Ω⁻¹ θ'Sθ,    Ω = θ'Σθ.

Neither `Σ` nor the residual scatter is inverted, so noise-free columns and perfect fits need no
special case.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtls._backend.loops import iterate
from jaxtls._backend.matmul import matmul
from jaxtls._backend.structure import assume_symmetric
from jaxtls._linalg.batched import (
    get_diagonal,
    get_epsilon,
    make_identity,
    sum_axis0,
    transpose,
    transpose_matmul,
)
from jaxtls._linalg.implicit import attach_root_tangents
from jaxtls._linalg.ldl import invert_normalized, invert_symmetric
from jaxtls._solvers.problem import Regression, make_normals
from jaxtls._solvers.tls.noise import Noise

# Enough steps to bisect a relative eigenvalue gap of 1e-4 and then converge.
_MAX_NEWTON_STEPS = 24


class Pencil(NamedTuple):
    """`S` and `Σ` in the basis of the whitened regressors and the least squares residuals."""

    residual_scatter: Array  # (d, d, batch) S is diag(I, residual_scatter)
    noise_xx: Array  # (p, p, batch)
    noise_xy: Array  # (p, d, batch)
    noise_yy: Array  # (d, d, batch)


class Plane(NamedTuple):
    """A value of `δ` and the matrices derived from it."""

    delta: Array  # (p, d, batch) δ
    coupling: Array  # (p, d, batch) G
    omega: Array  # (d, d, batch) Ω
    scatter: Array  # (d, d, batch) θ'Sθ
    rayleigh_quotient: Array  # (d, d, batch) Λ

    @property
    def output_count(self) -> int:
        """The number of outputs, `d`."""
        return len(self.omega)

    @property
    def mean_eigenvalue(self) -> Array:
        """The mean eigenvalue of `Λ`, shape `(batch,)`."""
        return sum_axis0(get_diagonal(self.rayleigh_quotient)) / self.output_count

    @property
    def stationarity_error(self) -> Array:
        """`δ + G Λ`, which is zero at a stationary plane."""
        return self.delta + matmul(self.coupling, self.rayleigh_quotient)

    def shift_quotient(self, shift: Array) -> Array:
        """Return `Λ - shift I`."""
        identity = make_identity(self.output_count, self.rayleigh_quotient)
        return self.rayleigh_quotient - shift * identity


def make_pencil(regression: Regression, noise: Noise) -> Pencil:
    """Return the pencil of the scatter and `noise` in the basis of `regression`."""
    W, coef, residual_scatter = regression
    theta = make_normals(coef)
    noise_theta = noise.multiply_vectors(theta)
    return Pencil(
        residual_scatter,
        noise_xx=assume_symmetric(transpose_matmul(W, noise.multiply_vectors(W))),
        noise_xy=transpose_matmul(W, noise_theta[: len(coef)]),
        noise_yy=transpose_matmul(theta, noise_theta),
    )


@jax.jit
def _evaluate_plane(pencil: Pencil, delta: Array) -> Plane:
    """Return the plane at `delta (p, d, batch)`."""
    return _make_plane(pencil, delta, pencil.noise_xy - matmul(pencil.noise_xx, delta))


def _make_plane(pencil: Pencil, delta: Array, G: Array) -> Plane:
    """Return the plane at `delta (p, d, batch)`, where the coupling is `G`."""
    omega = pencil.noise_yy - transpose_matmul(delta, pencil.noise_xy) - transpose_matmul(G, delta)
    scatter = pencil.residual_scatter + transpose_matmul(delta, delta)
    return Plane(delta, G, omega, scatter, matmul(invert_symmetric(omega), scatter))


def _compute_resolvent(pencil: Pencil, plane: Plane, shift: Array) -> Array:
    """Return the inverse of `S - shift Σ` restricted to `plane`, shape `(p, p, batch)`.

    The result is NaN if `shift` exceeds the next eigenvalue after those of `Λ`.
    """
    hessian = make_identity(len(pencil.noise_xx), shift) - shift * pencil.noise_xx
    if plane.output_count > 1:
        G = plane.coupling
        deviation = plane.shift_quotient(plane.mean_eigenvalue)
        hessian -= matmul(matmul(G, matmul(deviation, invert_symmetric(plane.omega))), transpose(G))
    return invert_normalized(assume_symmetric(hessian))


def _compute_inner_product(a: Array, b: Array) -> Array:
    """Return the Frobenius inner product of two `(j, k, batch)` matrices."""
    return sum_axis0(sum_axis0(a * b))


def _compute_squared_norm(matrix: Array) -> Array:
    """Return the squared Frobenius norm of `matrix (j, k, batch)`."""
    return _compute_inner_product(matrix, matrix)


class NewtonState(NamedTuple):
    """The state of the Newton iteration for each fit."""

    delta: Array  # (p, d, batch)
    lower_bound: Array  # (batch,) a shift known to be below the smallest eigenvalue
    upper_bound: Array  # (batch,) a shift known to be above the next eigenvalue
    step_count: Array  # (batch,)
    pending: Array  # (batch,) the fit needs another step
    certified: Array  # (batch,) the plane is proved optimal

    @classmethod
    def make_initial(cls, p: int, d: int, like: Array) -> NewtonState:
        """Return the state at `δ = 0`, with the batch size and dtype of `like (batch,)`."""
        zeros, all_false = jnp.zeros_like(like), jnp.zeros_like(like, bool)
        return cls(
            delta=jnp.broadcast_to(zeros, (p, d, len(like))),
            lower_bound=zeros,
            upper_bound=zeros + jnp.inf,
            step_count=zeros,
            pending=~all_false,
            certified=all_false,
        )


def take_newton_step(
    pencil: Pencil, state: NewtonState | None, is_active: Array, fixed_point_ratio: float
) -> tuple[Plane, Array, NewtonState]:
    """Return the plane, resolvent and state after one step. Only very noisy data needs more steps.

    The step is Newton's method on the eigenvalue, with bisection where that would overshoot. A
    positive definite resolvent proves that no smaller eigenvalue was missed. A plane is never
    certified outside `is_active (batch,)`, or if it is or nearly is non-unique or non-finite.
    Without a `state`, the step starts from least squares.
    """
    is_first_step, (p, d, _) = state is None, pencil.noise_xy.shape
    state = state or NewtonState.make_initial(p, d, pencil.noise_xy[0, 0])
    eps = get_epsilon(state.delta)

    def take_fixed_point_step(plane: Plane) -> tuple[Plane, Array]:
        # The iteration δ ← -G Λ diverges near the next eigenvalue, so skip it after an overshoot.
        is_unbracketed = state.upper_bound == jnp.inf
        next_delta = -matmul(plane.coupling, plane.rayleigh_quotient)
        return plane, jnp.where(is_unbracketed, next_delta, plane.delta)

    # Each fixed-point step scales the eigenvalue error by the squared noise-to-signal variance
    # ratio.
    fixed_point_steps = math.ceil((3 if eps > 1e-10 else 6) * fixed_point_ratio)
    carry = Plane(state.delta, state.delta, *[pencil.residual_scatter] * 3), state.delta
    if is_first_step:
        carry = take_fixed_point_step(_make_plane(pencil, state.delta, pencil.noise_xy))
    start, _ = iterate(
        fixed_point_steps - is_first_step,
        lambda _, carry: take_fixed_point_step(_evaluate_plane(pencil, carry[1])),
        carry,
        like=pencil,
    )

    shift = jnp.where(
        start.mean_eigenvalue < state.upper_bound,
        start.mean_eigenvalue,
        (state.lower_bound + state.upper_bound) / 2,
    )
    resolvent = _compute_resolvent(pencil, start, shift)
    is_definite = jnp.isfinite(resolvent[0, 0])
    error = start.delta + matmul(
        start.coupling, start.shift_quotient(start.mean_eigenvalue - shift)
    )
    delta = jnp.where(is_definite, start.delta - matmul(resolvent, error), start.delta)
    plane = _evaluate_plane(pencil, delta)

    eigenvalue, tolerance = plane.mean_eigenvalue, 16 * eps
    converged = is_definite & (jnp.abs(eigenvalue - shift) <= tolerance * eigenvalue)
    is_separated = is_active & (sum_axis0(get_diagonal(resolvent)) < eps**-0.5)
    if plane.output_count > 1:
        G, quotient = plane.coupling, plane.rayleigh_quotient
        error_scale = _compute_squared_norm(G) * _compute_squared_norm(quotient)
        converged &= _compute_squared_norm(plane.stationarity_error) <= tolerance**2 * error_scale
        # The largest eigenvalue of Λ must also lie well below the next eigenvalue of the pencil.
        deviation = plane.shift_quotient(eigenvalue)
        inverse_gap = _compute_inner_product(resolvent, pencil.noise_xx)
        squared_spread = _compute_inner_product(deviation, transpose(deviation))
        is_separated &= squared_spread * inverse_gap**2 < 1 / 16
    # A certified fit stays converged, despite rounding, while the other fits take more steps.
    converged |= state.certified
    next_state = NewtonState(
        delta,
        lower_bound=jnp.where(is_definite & (eigenvalue > shift), shift, state.lower_bound),
        upper_bound=jnp.where(is_definite, state.upper_bound, shift),
        step_count=state.step_count + 1,
        pending=is_active
        & state.pending
        & ~converged
        & jnp.isfinite(eigenvalue)
        & (state.step_count < _MAX_NEWTON_STEPS),
        certified=is_separated & converged,
    )
    return plane, resolvent, next_state


def attach_plane_tangents(pencil: Pencil, delta: Array, resolvent: Array) -> tuple[Plane, Array]:
    """Return the plane and resolvent from `take_newton_step` with the tangents of `pencil`."""
    delta = attach_root_tangents(
        lambda delta: matmul(resolvent, _evaluate_plane(pencil, delta).stationarity_error),
        delta,
        has_identity_jacobian=delta.shape[1] == 1,
    )
    plane = _evaluate_plane(pencil, delta)
    return plane, _compute_resolvent(pencil, plane, plane.mean_eigenvalue)
