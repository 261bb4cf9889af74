"""The `Spectrum` result type, which `spectrum` returns."""

import dataclasses

import jax

from jaxtls._core.arrays import AnyArray
from jaxtls._results.base import BatchResult
from jaxtls._windows.axis import AddedAxis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Spectrum(BatchResult):
    """The singular value decomposition of `m` columns, for each entry of a batch.

    Attributes:
        singular_values: `(..., m)`, in descending order.
        vectors: `(..., m, m)` right singular vectors as columns, in the same order. The
            largest entry of each is positive.
        condition: `(...)` ratio of the largest singular value to the smallest. It is infinite if
            `rank` is less than `m`.
        rank: `(...)` numerical rank: the number of singular values above the rounding error.
        count: `(...)` number of rows used.
        status: `(...)` `OK`, `BAD_VALUE` or `TOO_FEW_ROWS`. Unless it is `OK`, the decomposition
            is NaN.
    """

    singular_values: AnyArray
    vectors: AnyArray
    condition: AnyArray
    rank: AnyArray
    count: AnyArray
    status: AnyArray
    _axis: AddedAxis | None = dataclasses.field(default=None, repr=False, metadata={"static": True})
