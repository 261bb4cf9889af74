"""The row kernels, against sums of explicitly whitened rows."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxtls._backend.config import CPU, GPU
from jaxtls._statistics.moments import Preconditioner, compute_moments, is_in_range
from jaxtls._statistics.views import Span
from tests.statistics.records import make_rows

CONFIGS = {
    "cpu": CPU,
    "gpu": GPU,
    "fixed_step": GPU.make_fixed_step_config(40, 3),
    "wide_fixed_step": dataclasses.replace(GPU, fixed_step_count=1, max_fused_row_columns=0),
    "matmul": dataclasses.replace(CPU, max_fused_row_columns=0),
}


def assert_moments_match(moments, records, weights, preconditioner):
    shift, inverse_scale, inverse_weight, unit_upper, _ = preconditioner
    is_used = ~np.isnan(records).any(axis=2) & (True if weights is None else weights > 0)
    w = np.where(is_used, 1 if weights is None else weights, 0)
    z = np.where(is_used[..., None], records - (0 if shift is None else shift.T[:, None]), 0)
    u = z * inverse_scale.T[:, None]
    if unit_upper is not None:
        u = u @ np.linalg.inv(unit_upper.transpose(2, 0, 1))
    assert_array_equal(moments.row_count, is_used.sum(axis=1))
    assert_allclose(moments.weight, w.sum(axis=1), 1e-12)
    assert_allclose(moments.squared_weight, (w * w).sum(axis=1) * inverse_weight**2, 1e-12)
    assert_allclose(moments.sums, np.einsum("br,bri->ib", w, u), 1e-10)
    upper = np.triu_indices(3)
    products = np.einsum("br,bri,brj->ijb", w, u, u)
    assert_allclose(np.asarray(moments.products)[upper], products[upper], 1e-10)
    if moments.maxima is not None:
        maxima = np.abs(np.sqrt(w)[..., None] * z).max(axis=1).T
        assert_allclose(np.asarray(moments.maxima).view(np.float64), maxima, 1e-14)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("row_count", "is_general"),
    # The longest record has several blocks, padding or overlapping spans.
    [(1, True), (40, False), (2101, True)],
)
def test_moments_match_numpy(rng, name, row_count, is_general):
    records, weights = rng.normal(size=(4, row_count, 3)), rng.uniform(1, 2, (4, row_count))
    records[1], records[2, ::3, 0], records[2, 1::5, 2] = np.nan, np.nan, np.nan
    weights[3, ::2], weights[3, ::3] = 0, np.nan
    unit_upper = np.triu(rng.normal(size=(4, 3, 3)), 1) + np.eye(3)
    preconditioner = Preconditioner(
        rng.normal(size=(3, 4)),
        rng.uniform(1, 2, (3, 4)),
        rng.uniform(1, 2, 4),
        unit_upper.T.swapaxes(0, 1),
    )
    if is_general:
        records[3, 0] = np.inf  # in an unused row
    else:
        weights, preconditioner = None, preconditioner._replace(shift=None, unit_upper=None)

    @jax.jit
    def compute(records, weights, preconditioner):
        return compute_moments(make_rows(records, weights), preconditioner, CONFIGS[name])

    moments = compute(records, weights, preconditioner)
    assert (moments.maxima is None) == name.endswith("fixed_step")
    assert_moments_match(moments, records, weights, preconditioner)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["cpu", "gpu", "matmul"])
def test_moments_of_a_span_omit_the_other_rows(rng, name):
    records = rng.normal(size=(4, 40, 3))
    preconditioner = Preconditioner(None, np.ones((3, 4)), np.ones(4), None)
    compute = jax.jit(
        lambda a, b: compute_moments(make_rows(a), b, CONFIGS[name], Span(2, 5, stride=7))
    )
    assert_moments_match(compute(records, preconditioner), records[:, 2:31:7], None, preconditioner)


def test_is_in_range_accepts_zero_and_moderate_magnitudes():
    assert jax.jit(is_in_range)(np.float32([0, 1e-8, 1, 1e8])).all()
    assert not jax.jit(is_in_range)(np.float32([1e-20, 1e20, np.inf, np.nan])).any()
