"""NumPy operations on matrices `(rows, columns, batch)`, for the expected values of tests."""

import functools

import numpy as np


def map_batch(function, *arrays):
    """Apply `function` to each fit of `arrays`, and stack the results on the last axis."""
    fit_count = arrays[0].shape[-1]
    results = [function(*(np.asarray(a)[..., i] for a in arrays)) for i in range(fit_count)]
    return np.stack(results, axis=-1)


def multiply(*matrices):
    """Return the product of `matrices` for each fit."""
    return functools.reduce(functools.partial(map_batch, np.matmul), matrices)


def compute_gram(matrix):
    """Return `matrix' matrix` for each fit, in float64."""
    return map_batch(lambda a: a.T @ a, np.asarray(matrix, np.float64))


def make_diagonal(values):
    """Return the diagonal matrices with the entries `values (m, batch)`."""
    return map_batch(np.diag, values)


def make_positive_definite(rng, size, tile_size):
    """Return well-conditioned positive definite matrices whose diagonals are about 1."""
    return compute_gram(rng.normal(size=(8 * size, size, tile_size))) / (8 * size)
