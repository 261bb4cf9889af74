"""The product of small matrices, as a primitive whose derivatives are also such products.

JAX's own transposes of the product would be reductions, which XLA's CPU backend runs ten times
slower.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxtls._backend.barriers import materialize
from jaxtls._backend.loops import iterate, unify_varying_axes
from jaxtls._backend.primitives import register_batching, register_lowerings

# Up to this length, a sum is unrolled term by term, which XLA vectorizes along the batch axis.
MAX_UNROLLED_TERMS = 25
# The same limit where the alternative is a reduction instead of a library matrix product.
MAX_FOLDED_TERMS = 72
# XLA would distribute a product with more scalar multiplications over the cores, which costs more
# than it saves. A loop stays on one core.
_MAX_UNROLLED_PRODUCTS = 1000
# On an accelerator, larger matrices go to the libraries, whose launch count is constant.
MAX_ACCELERATOR_UNROLLED_SIZE = 13

matmul_p = Primitive("jaxtls_matmul")


def matmul(a: Array, b: Array) -> Array:
    """Return the materialized product of `a (i, k, batch)` and `b (k, j, batch)`.

    An operand with a batch of one is broadcast, but then has no derivative.
    """
    return matmul_p.bind(*unify_varying_axes((a, b)))


def _multiply_unrolled(a: Array, b: Array) -> Array:
    terms = [lax.mul(lax.slice_in_dim(a, n, n + 1, axis=1), b[n : n + 1]) for n in range(len(b))]
    return functools.reduce(lax.add, terms)


def _multiply_by_library(a: Array, b: Array) -> Array:
    if a.shape[2] < b.shape[2]:
        # XLA's products are fastest with the long axis first.
        product = jnp.einsum("bjk,ik->bji", materialize(b.T), a[..., 0], precision="highest")
        return materialize(product).T
    return jnp.einsum("ikb,kjb->ijb", a, b, precision="highest")


def _multiply_on_cpu(a: Array, b: Array) -> Array:
    i, k, j = len(a), *b.shape[:2]
    has_vector = 1 in (i, j) and a.shape[2] >= b.shape[2]
    if k > (MAX_FOLDED_TERMS if has_vector else MAX_UNROLLED_TERMS):
        return materialize(_multiply_by_library(a, b))
    if i * k * j <= _MAX_UNROLLED_PRODUCTS:
        return materialize(_multiply_unrolled(a, b))

    def compute_term(n: Any) -> Array:
        take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return take(a, n, 1, 1) * take(b, n, 1, 0)

    zeros = jnp.zeros_like(compute_term(0))
    return iterate(k, lambda n, partial_sum: partial_sum + compute_term(n), zeros)


def _multiply_on_accelerator(a: Array, b: Array) -> Array:
    if len(b) <= MAX_ACCELERATOR_UNROLLED_SIZE:
        return _multiply_unrolled(a, b)
    if 1 in (len(a), b.shape[1]) and a.shape[2] == b.shape[2]:
        return (a[:, :, None] * b[None]).sum(axis=1)
    return _multiply_by_library(a, b)


@matmul_p.def_abstract_eval
def _get_result_type(a: Any, b: Any) -> Any:
    return a.update(shape=(a.shape[0], b.shape[1], max(a.shape[2], b.shape[2])), weak_type=False)


def _transpose(cotangent: Any, a: Any, b: Any) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(a):
        return [matmul_p.bind(cotangent, b.swapaxes(0, 1)), None]
    return [None, matmul_p.bind(a.swapaxes(0, 1), cotangent)]


def _map_axis(
    axis_size: int, operands: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Array, int]:
    """Merge the mapped axis into the batch axis."""
    pairs = zip(operands, axes, strict=True)
    a, b = (x[:, :, None] if axis is None else jnp.moveaxis(x, axis, 2) for x, axis in pairs)
    batch_shape = (axis_size, max(a.shape[3], b.shape[3]))
    a, b = (
        jnp.broadcast_to(x, x.shape[:2] + batch_shape).reshape(*x.shape[:2], -1) for x in (a, b)
    )
    return matmul_p.bind(a, b).reshape(len(a), b.shape[1], *batch_shape), 2


matmul_p.def_impl(_multiply_on_cpu)
ad.defjvp(matmul_p, lambda da, a, b: matmul_p.bind(da, b), lambda db, a, b: matmul_p.bind(a, db))
ad.primitive_transposes[matmul_p] = _transpose
register_batching(matmul_p, _map_axis)
register_lowerings(matmul_p, cpu=_multiply_on_cpu, accelerator=_multiply_on_accelerator)
