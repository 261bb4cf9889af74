"""Derivatives of a summary: the general form against NumPy, and the reverse-only kernels."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.config import CPU, GPU
from jaxtls._statistics.perturbation import perturb_rows
from jaxtls._statistics.summary import Perturbation, PlainSummary
from jaxtls._statistics.views import Rows, View
from tests.statistics.records import summarize_record

pytestmark = pytest.mark.usefixtures("x64")


def summarize_tile(records, weights, fit_intercept):
    """Return the summary of `records`, computed with NumPy. An infinite record counts as empty."""
    has_bad_value = np.isinf(records).any(axis=(1, 2))
    records = np.where(has_bad_value[:, None, None], np.nan, records)
    weights = np.ones(records.shape[:2]) if weights is None else weights
    summaries = map(summarize_record, records, weights, [fit_intercept] * len(records), strict=True)
    fields = (np.stack(a, axis=-1) for a in zip(*summaries, strict=True))
    row_count, weight, concentration, mean, factor = fields
    return PlainSummary(row_count, weight, mean, factor, has_bad_value), concentration


def make_inputs(rng, column_count):
    """Return records (plain, with gaps, empty and infinite), weights, a scale and a basis."""
    records, weights = rng.normal(3, 1, (4, 20, column_count)), rng.uniform(0.5, 2, (4, 20))
    records[1, 2, 0], records[1, 5, -1], weights[1, 7], weights[1, 9] = np.nan, np.nan, 0, np.nan
    records[2], records[3, 4, 1] = np.nan, np.inf
    scale = rng.uniform(0.5, 2, (column_count, 4))
    return records, weights, scale, rng.normal(size=(column_count, column_count, 4))


def perturb(config, fit_intercept, y_count, records, weights, summary, scale, basis):
    X, y = map(View.from_array, (records[..., :-y_count], records[..., -y_count:]))
    rows = Rows(X, y, None if weights is None else View.from_array(weights))
    return perturb_rows(rows, summary, fit_intercept, scale, basis, config)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_general_form_is_zero_with_the_tangents_of_the_statistics(rng, fit_intercept):
    records, weights, scale, basis = make_inputs(rng, 3)
    summary, _ = summarize_tile(records, weights, fit_intercept)
    tangents = rng.normal(size=records.shape), rng.normal(size=weights.shape) * (weights > 0)

    def compute_expected(step):
        shifted, concentration = summarize_tile(
            records + step * tangents[0], weights + step * tangents[1], fit_intercept
        )
        relative_weight = shifted.weight / np.where(summary.weight > 0, summary.weight, 1)
        factor = shifted.factor / scale
        whitened = np.einsum("kib,ijb->kjb", factor, basis)
        return Perturbation(
            effective_count=None,
            weight=shifted.weight,
            squared_weight=concentration * relative_weight**2,
            mean=shifted.mean,
            squares=(factor**2).sum(axis=0),
            scatter=np.einsum("kib,kjb->ijb", whitened, whitened),
        )

    @jax.jit
    def differentiate(primals, tangents, *constants):
        return jax.jvp(lambda *a: perturb(CPU, fit_intercept, 1, *a, *constants), primals, tangents)

    zeros, derivatives = differentiate((records, weights), tangents, summary, scale, basis)
    jax.tree.map(lambda leaf: assert_array_equal(leaf, 0), zeros)
    jax.tree.map(
        lambda derivative, above, below: assert_allclose(
            derivative, (above - below) / 2e-5, 1e-6, 1e-6
        ),
        derivatives,
        compute_expected(1e-5),
        compute_expected(-1e-5),
    )


@pytest.mark.parametrize(
    ("config", "column_count", "y_count", "fit_intercept", "is_weighted"),
    [
        (CPU, 3, 1, True, False),
        (CPU, 3, 1, False, True),
        (GPU, 4, 2, True, True),
        # More than 12 columns use matrix products.
        (CPU, 13, 2, True, True),
        (GPU, 13, 1, False, False),
    ],
    ids=str,
)
def test_reverse_only_kernel_matches_derivative_of_general_form(
    rng, config, column_count, y_count, fit_intercept, is_weighted
):
    records, weights, scale, basis = make_inputs(rng, column_count)
    weights = weights if is_weighted else None
    summary, _ = summarize_tile(records, weights, fit_intercept)
    shapes = (4,), (4,), scale.shape, scale.shape, basis.shape
    cotangent = Perturbation(None, *(rng.normal(size=shape) for shape in shapes))

    @jax.jit(static_argnums=0)
    def pull_back(config, primals, cotangent, *constants):
        zeros, pullback = jax.vjp(
            lambda *a: perturb(config, fit_intercept, y_count, *a, *constants), *primals
        )
        return zeros, pullback(cotangent)

    arguments = (records, weights), cotangent, summary, scale, basis
    actual = pull_back(dataclasses.replace(config, is_reverse_only=True), *arguments)
    expected = pull_back(config, *arguments)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, 1e-10, 1e-10, equal_nan=False), actual, expected
    )
