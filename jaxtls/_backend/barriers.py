"""Fusion barriers for XLA's CPU compiler. On an accelerator they are identities.

XLA's CPU compiler duplicates cheap-looking expressions into each consumer, which raises the cost of
a chain of small matrix products from cubic to quartic or worse. On an accelerator a barrier would
cost a kernel launch, and the compiler's own cost model makes better choices.
"""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxtls._backend.primitives import define_identity


def _select_flagged(left: list[Array], right: list[Array]) -> list[Array]:
    values = [lax.select(right[0], b, a) for a, b in zip(left[1:], right[1:], strict=True)]
    return [lax.bitwise_or(left[0], right[0]), *values]


def _store(*arrays: Array) -> list[Array]:
    """Return `arrays` through a variadic reduction, which XLA never fuses into a consumer.

    The reduction selects the flagged element of a pair of copies, and compiles to a plain store.
    """
    pairs = [lax.broadcast(array, (2,)) for array in arrays]
    flags = lax.broadcasted_iota(np.int32, pairs[0].shape, 0) == 0

    operands = [flags, *pairs]
    return lax.reduce(operands, [np.zeros((), a.dtype) for a in operands], _select_flagged, (0,))[
        1:
    ]


materialize_p = define_identity("jaxtls_materialize", cpu=_store)


def materialize_together(*arrays: Array) -> tuple[Any, ...]:
    """Compute `arrays`, which have one shape, in one kernel and store them in memory."""
    return tuple(materialize_p.bind(*arrays))


def materialize(array: Array) -> Array:
    """Compute `array` in its own kernel and store it in memory."""
    return materialize_together(array)[0]


def materialize_tree[T](tree: T) -> T:
    """Apply `materialize` to each leaf of `tree`."""
    return jax.tree.map(materialize, tree)
