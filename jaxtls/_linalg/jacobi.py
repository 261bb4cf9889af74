"""One-sided Jacobi SVD: rotate pairs of rows until all rows are orthogonal.

The rows of `U'A` are then the right singular vectors of `A`, scaled by its singular values. Columns
appended to `A` are also multiplied by `U'`, so neither `U` nor `V` is accumulated.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxtls._backend.barriers import materialize, materialize_together
from jaxtls._backend.loops import iterate, iterate_while
from jaxtls._linalg.batched import dot_rows, get_epsilon, max_axis0

# Convergence is quadratic. Random matrices with 24 rows need 9 sweeps.
_MAX_SWEEPS = 40


def get_zero_threshold(like: Array) -> float:
    """Return the norm up to which a row is not rotated and has no meaningful direction."""
    return 16 * get_epsilon(like) ** 2


def _get_row_scale(like: Array) -> float:
    """Return a power-of-two scale for the rows that keeps their norms' fourth powers in range."""
    return 2.0 ** (3 * jnp.finfo(like.dtype).maxexp // 16)


def _compute_rotations(left: Array, right: Array) -> tuple[Array, ...]:
    """Return the cosine and sine that orthogonalize each pair of rows of `left` and `right`.

    The third result is 1 where the rotation is large enough to disturb earlier pairs, otherwise 0.
    """
    eps, min_squared_norm = (
        get_epsilon(left),
        (get_zero_threshold(left) * _get_row_scale(left)) ** 2,
    )
    a, b, g = materialize_together(
        dot_rows(left, left), dot_rows(right, right), dot_rows(left, right)
    )
    needs_rotation = (
        (g * g > (2 * eps) ** 2 * (a * b)) & (a > min_squared_norm) & (b > min_squared_norm)
    )
    gap, hypotenuse = b - a, jnp.sqrt((b - a) ** 2 + 4 * g * g)
    tangent = jnp.where(
        needs_rotation, 2 * g / (gap + jnp.where(gap < 0, -hypotenuse, hypotenuse)), 0
    )
    # XLA would rewrite `1 / sqrt(x)` to `rsqrt`, which it cannot vectorize.
    cosine = jnp.sqrt(1 + tangent * tangent) / (1 + tangent * tangent)
    is_large = needs_rotation & ((g * g > eps * (a * b)) | (tangent * tangent > eps))
    return materialize_together(cosine, cosine * tangent, is_large.astype(g.dtype))


def _run_sweep(column_count: int, rows: Array) -> tuple[Array, Array]:
    """Rotate each pair of `rows` once, in round-robin order.

    Return the rotated rows and a mask `(batch,)` of the matrices that need another sweep.
    """
    row_count, pair_count = len(rows), len(rows) // 2

    def rotate_pairs(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, large_counts = state
        left, right = rows[:pair_count], rows[pair_count : 2 * pair_count]
        cosine, sine, is_large = _compute_rotations(left[:, :column_count], right[:, :column_count])
        cosine, sine = cosine[:, None], sine[:, None]
        left, right = materialize_together(
            cosine * left - sine * right, sine * left + cosine * right
        )
        if row_count % 2:
            next_order = [rows[-1:], left[:-1], right[1:], left[-1:], right[:1]]
        else:
            next_order = [left[:1], right[:1], left[1:-1], right[1:], left[1:][-1:]]
        return jnp.concatenate(
            [block for block in next_order if len(block)]
        ), large_counts + is_large

    rows, large_counts = iterate(
        row_count - 1 + row_count % 2, rotate_pairs, (rows, jnp.zeros_like(rows[:pair_count, 0]))
    )
    return rows, max_axis0(large_counts) > 0


def orthogonalize_rows(
    rows: Array, column_count: int, compile_dense: Callable[..., Callable]
) -> Array:
    """Rotate `rows (k, j, batch)` until they are orthogonal in their first `column_count` columns.

    The largest entry of those columns must be about 1. `compile_dense` compiles one sweep.
    """
    if len(rows) == 1:
        return rows
    run_sweep = compile_dense(functools.partial(_run_sweep, column_count))
    initial_state = (materialize(rows * _get_row_scale(rows)), jnp.ones_like(rows[0, 0], bool))
    rotated, _ = iterate_while(
        lambda state: state[1], lambda _, state: run_sweep(state[0]), initial_state, _MAX_SWEEPS
    )
    return rotated / _get_row_scale(rows)
