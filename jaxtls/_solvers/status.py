"""The selection of each fit's `Status` inside a kernel."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._core.status import Status
from jaxtls._statistics.summary import Summary


def select_status(condition: Array, status: Status, otherwise: Array | Status = Status.OK) -> Array:
    """Return `status` where `condition` is true and `otherwise` elsewhere, as int32."""
    default = np.int32(otherwise) if isinstance(otherwise, Status) else otherwise
    return jnp.where(condition, np.int32(status), default)


def get_input_status(summary: Summary, min_row_count: int, invalid: Array | bool = False) -> Array:
    """Return `BAD_VALUE`, `TOO_FEW_ROWS` or `OK` for each fit's input, shape `(batch,)`.

    `invalid` marks additional fits as `BAD_VALUE`.
    """
    has_too_few_rows = summary.row_count < min_row_count
    if summary.is_incomplete is not None:
        has_too_few_rows |= summary.is_incomplete
    return select_status(
        summary.has_bad_value | invalid,
        Status.BAD_VALUE,
        select_status(has_too_few_rows, Status.TOO_FEW_ROWS),
    )


def is_invalid_input(status: Array) -> Array:
    """Return whether `status` reports input that cannot be fitted."""
    return (status == Status.BAD_VALUE) | (status == Status.TOO_FEW_ROWS)
