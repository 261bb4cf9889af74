"""The rules by which the labels of two axes correspond, and the messages if they do not."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtls._core.labels import Axis, are_equal

_MAX_LISTED_LABELS = 12


def format_labels(labels: Sequence[Any]) -> str:
    """Return `labels` as a list, of which a long one shows only its start and its length."""
    items = [repr(str(a)) if isinstance(a, str) else str(a) for a in labels[:_MAX_LISTED_LABELS]]
    if len(labels) > _MAX_LISTED_LABELS:
        items.append(f"... ({len(labels)} in all)")
    return f"[{', '.join(items)}]"


def describe_mismatch(name: str, actual: Any, source: str, expected: Any) -> str:
    """Return a sentence with the labels of `name` and of `source`, and how they differ."""
    description = f"{name} has {format_labels(actual)}, but {source} has {format_labels(expected)}"
    actual_set, expected_set = set(actual), set(expected)
    if missing := [label for label in expected if label not in actual_set]:
        return f"{description}, so {name} lacks {format_labels(missing)}."
    if extra := [label for label in actual if label not in expected_set]:
        return f"{description}, so {source} lacks {format_labels(extra)}."
    is_unique = len(actual_set) == len(actual) and len(expected_set) == len(expected)
    return f"{description}, in another order{'' if is_unique else ' and with repeated labels'}."


def find_order(actual: Any, expected: Any, allow_extra: bool = False) -> np.ndarray | None:
    """Return the index in `actual` of each of `expected`, or None if they do not correspond.

    Unless `allow_extra` is true, they must be permutations of each other.
    """
    if len(actual) != len(expected) and not allow_extra:
        return None
    indices = {label: index for index, label in enumerate(actual)}
    order = [indices.get(label, -1) for label in expected]
    is_complete = allow_extra or len(set(order)) == len(actual)
    is_valid = is_complete and -1 not in order and len(indices) == len(actual)
    return np.array(order, int) if is_valid else None


def has_only_positions(axis: Axis, other: Axis) -> bool:
    """Return whether `axis` has default labels that say nothing about the labels of `other`."""
    return axis.has_default_labels and (
        other.has_default_labels
        or not any(re.fullmatch(r"(column_)?\d+", str(label)) for label in other.labels)
    )


def match_rows(axis: Axis, name: str, reference: Axis, source: str) -> np.ndarray | None:
    """Return the indices that put the rows of `axis` in the order of `reference`, if any differ."""
    actual, expected = (side.element_labels or (side.labels,) for side in (axis, reference))
    for index in range(max(len(actual), len(expected))):
        labels, expected_labels = actual[index % len(actual)], expected[index % len(expected)]
        if are_equal(labels, expected_labels):
            continue
        # Windows and lags depend on the order, so only a sorted index can decide it. A default
        # index beside a shuffled one usually means that one of them was reset.
        is_sorted = getattr(expected_labels, "is_monotonic_increasing", False)
        is_reliable = is_sorted and not reference.has_default_labels
        order = find_order(labels, expected_labels) if len(actual) == len(expected) == 1 else None
        if order is not None and is_reliable:
            return order
        raise ValueError(
            f"{source} and {name} have different pandas indexes for their rows: "
            f"{describe_mismatch(name, labels, source, expected_labels)} Align them first, as with "
            'X, y = X.align(y, join="outer", axis=0), or pass .to_numpy() to match by position.'
        )
    return None


def match_labels(
    axis: Axis, name: str, reference: Axis, source: str, noun: str, allow_extra: bool = False
) -> np.ndarray | None:
    """Return the same for an axis other than the rows, whose entries are called `noun`."""
    if are_equal(axis.labels, reference.labels):
        return None
    order = find_order(axis.labels, reference.labels, allow_extra)
    if order is None and not (
        has_only_positions(axis, reference) or has_only_positions(reference, axis)
    ):
        raise ValueError(
            f"The {noun} labels do not match: "
            f"{describe_mismatch(name, axis.labels, source, reference.labels)} "
            "Select or rename them, or pass .to_numpy() to match by position."
        )
    return order
