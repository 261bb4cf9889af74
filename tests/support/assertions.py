"""Indexing of batched results, and comparisons of fits."""

import jax
import numpy as np


def index_batch(tree, index):
    """Return `tree` with `index` applied to every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def assert_matches(fit, expected, rtol=1e-9):
    """Assert that `fit` matches each field of `expected`, within `rtol` of its largest entry."""
    for name, value in vars(expected).items():
        if (actual := getattr(fit, name)) is not None:
            assert np.shape(actual) == np.shape(value), name
            actual, value = np.asarray(actual, complex), np.asarray(value, complex)
            # r2 is 1 minus a ratio and may be exactly 0, so its scale is at least 1.
            scale = max(np.abs(value).max(), name == "r2")
            np.testing.assert_allclose(actual, value, 0, rtol * scale, False, name)


def assert_each_matches(fit, get_expected, rtol=1e-9):
    """Assert that fit `i` of the batch `fit` matches `get_expected(i)`, for every `i`."""
    for i in range(len(fit.status)):
        assert_matches(index_batch(fit, i), get_expected(i), rtol)


def assert_same_fits(fit, expected, rtol=1e-9):
    """Assert that every array field of `fit` is elementwise close to that of `expected`."""
    for name, value in vars(expected).items():
        if isinstance(value, np.ndarray | jax.Array):
            np.testing.assert_allclose(getattr(fit, name), value, rtol, rtol / 10, err_msg=name)
