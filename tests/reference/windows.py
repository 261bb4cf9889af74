"""Windowed fits, computed by refitting the rows of each window."""

import numpy as np


def compute_discounts(window, end, n):
    """Return the discount of each of `n` rows in the window that ends at row `end`."""
    age = end - np.arange(n)
    is_in_window = (age >= 0) & (age < getattr(window, "size", np.inf))
    return is_in_window * 0.5 ** (np.abs(age) / getattr(window, "halflife", np.inf))


def refit_window(estimator, X, y, window, end, weights=None, **options):
    """Return the fit of `estimator` on the discounted rows of the window that ends at row `end`."""
    row_discounts = compute_discounts(window, end, len(X))
    is_in_window = row_discounts > 0
    weights = None if weights is None else weights[is_in_window]
    return estimator(
        X[is_in_window],
        y[is_in_window],
        weights=weights,
        discounts=row_discounts[is_in_window],
        **options,
    )
