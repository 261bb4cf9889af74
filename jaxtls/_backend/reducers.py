"""Variadic reductions of the last axis, written so that XLA compiles each to one pass."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive

from jaxtls._backend.primitives import define_identity, register_lowerings


@dataclass(frozen=True)
class KeyedReducer:
    """A reducer that equals any other with the same `key`, which must determine its operations.

    JAX keeps thousands of traced reducers, so a new closure for each shape would accumulate.
    """

    key: Hashable
    combine: Callable[..., Any] = field(compare=False)

    def __call__(self, left: Any, right: Any) -> Any:
        return self.combine(left, right)


def _add_by_reduction(a: Array, b: Array) -> Array:
    """Return `a + b` in a form that lets LLVM vectorize the enclosing reduction on a CPU.

    XLA allows reassociation only in a reducer that is a single operation. The reducer of a variadic
    reduction is not, but it can nest one such reduction per result, and runs 2 to 8 times faster.
    """
    is_first = lax.eq(lax.iota(np.int32, 2), np.int32(0))
    pair = lax.select(is_first, lax.broadcast(a, (2,)), lax.broadcast(b, (2,)))
    return lax.reduce(pair, np.array(-0.0, a.dtype), KeyedReducer("add", lax.add), (0,))


# It is used only on the scalars of a reducer, so it needs no other rules.
_associative_add_p = Primitive("jaxtls_associative_add")
_associative_add_p.def_impl(lax.add)
_associative_add_p.def_abstract_eval(lambda a, b: a)
register_lowerings(_associative_add_p, cpu=_add_by_reduction, accelerator=lax.add)


def _constrain_to_row_major(*arrays: Array) -> list[Array]:
    return [with_layout_constraint(array, Layout(tuple(range(array.ndim)))) for array in arrays]


# If the rows are not contiguous, XLA's GPU kernel needs 4 kB of shared memory for each result, and
# a reduction with dozens of results fails to compile.
_row_major_p = define_identity("jaxtls_row_major", accelerator=_constrain_to_row_major)


def _reduce_rows(operands: list[Array], combine: KeyedReducer) -> Sequence[Array]:
    """Reduce the last axis of `operands` from zeros, and keep XLA from dropping unused results."""
    zeros = [np.zeros((), operand.dtype) for operand in operands]
    return lax.optimization_barrier(lax.reduce(operands, zeros, combine, (operands[0].ndim - 1,)))


def sum_variadic(*terms: Array) -> list[Array]:
    """Sum each of `terms`, which have one shape, over the last axis."""

    def add_elements(left: list[Array], right: list[Array]) -> list[Array]:
        return list(map(_associative_add_p.bind, left, right, strict=True))

    # XLA's CPU backend would materialize the operand of a reduction that has only one result.
    operands = [*terms, terms[0] * 2] if len(terms) == 1 else list(terms)
    return list(_reduce_rows(operands, KeyedReducer("sums", add_elements))[: len(terms)])


def max_rows(terms: Array) -> Array:
    """Return the maximum of the non-negative integers `terms` over the last axis.

    The unused second result of the reduction prevents XLA from materializing `terms`.
    """
    combine = KeyedReducer("max", lambda a, b: [lax.max(a[0], b[0]), a[1]])
    return _reduce_rows([terms, terms], combine)[0]


def reduce_mapped_rows(
    compute_terms: Callable[..., tuple[list[Array], list[Array]]], *arguments: Any
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Reduce the last axis of two lists of terms, to sums and to maxima of non-negative integers.

    `compute_terms(*arguments)` is elementwise, and the leaves of `arguments` have one shape. It is
    evaluated inside the reducer, on the elements that a flag marks as rows and not partial results,
    so XLA cannot materialize its intermediate values.
    """
    leaves, structure = jax.tree.flatten(arguments)
    if leaves[0].shape[-1] == 1:
        # XLA simplifies a reduction of one element to that element, without calling the reducer.
        return jax.tree.map(lambda terms: terms[..., 0], compute_terms(*arguments))
    scalars = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((), leaf.dtype), arguments)
    jaxpr, (sum_types, max_types) = jax.make_jaxpr(compute_terms, return_shape=True)(*scalars)
    # Each leaf shares its slot with a result of the same dtype, where there is one.
    dtypes = [result.dtype for result in (*sum_types, *max_types)]
    slots: list[int] = []
    for leaf in leaves:
        free = [i for i, dtype in enumerate(dtypes) if dtype == leaf.dtype and i not in slots]
        slots.append(free[0] if free else len(dtypes))
        dtypes += [] if free else [leaf.dtype]
    sum_count, result_count = len(sum_types), len(sum_types) + len(max_types)

    def combine(left: list[Array], right: list[Array]) -> list[Any]:
        sums, maxima = compute_terms(*jax.tree.unflatten(structure, [right[i] for i in slots]))
        pairs = zip([*sums, *maxima], right, strict=False)
        terms = [lax.select(right[-1], term, partial) for term, partial in pairs]
        # XLA's kernels pass only partial results on the left. A row there would give NaN.
        terms[0] = lax.select(left[-1], dtypes[0].type(np.nan), terms[0])
        return [
            *map(_associative_add_p.bind, left[:sum_count], terms[:sum_count], strict=True),
            *map(lax.max, left[sum_count:result_count], terms[sum_count:], strict=True),
            *(dtype.type(0) for dtype in dtypes[result_count:]),
            np.False_,
        ]

    zeros = {dtype: jnp.zeros_like(leaves[0], dtype) for dtype in dict.fromkeys(dtypes)}
    operands = [*(zeros[dtype] for dtype in dtypes), jnp.ones_like(leaves[0], bool)]
    for slot, leaf in zip(slots, leaves, strict=True):
        operands[slot] = leaf
    reducer = KeyedReducer((str(jaxpr), sum_count), combine)
    results = _reduce_rows(_row_major_p.bind(*operands), reducer)
    return results[:sum_count], results[sum_count:result_count]


def multiply_pairs(factors: list[Array], pairs: list[tuple[int, int]]) -> list[Array]:
    """Return `factors[i] * factors[j]` for each `(i, j)` of `pairs`."""
    return [lax.mul(factors[i], factors[j]) for i, j in pairs]


def sum_products(
    factors: list[Array], magnitudes: list[Array], pairs: list[tuple[int, int]]
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Return the sums of `factors[i] * factors[j]` for `pairs`, and the maxima of `magnitudes`.

    JAX 0.12 on a CPU does not fuse a reduction with a hundred distinct operands, so only the
    factors are operands, and the reducer multiplies them.
    """
    return reduce_mapped_rows(lambda a, b: (multiply_pairs(a, pairs), b), factors, magnitudes)
