"""One X shared by many channels, some of which have their own gaps, weights or invalid values."""

import re

import jax
import numpy as np
import pytest

import jaxtls
from jaxtls import Status
from jaxtls._backend.config import CPU
from tests import reference
from tests.support.accuracy import compute_error_ratio
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.execution import override_chunk_bytes, override_config
from tests.support.families import DATA_FAMILIES, simulate_family


@pytest.fixture(autouse=True)
def _share_small_designs():
    with override_config(min_shared_design_products=0):
        yield


def simulate_shared_design(rng, fit_count=300, n=50, p=3):
    X = rng.normal(size=(n, p)) + 3
    noise = np.geomspace(1e-6, 10, fit_count)[:, None] * rng.normal(size=(fit_count, n))
    return X, (rng.normal(size=(fit_count, p)) * (np.arange(p) != 1)) @ X.T + 5 + noise


@pytest.mark.parametrize(
    ("name", "options"), [("ols", {}), ("pcr", {"intercept": False}), ("stepwise", {})]
)
def test_channels_with_distinct_masks_and_weights_match_reference(rng, plans, name, options):
    (X, y), weights = simulate_shared_design(rng), np.tile(rng.uniform(1, 2, 50), (300, 1))
    X[3, 2], y[:, 7], weights[:, 8] = np.nan, np.nan, 0
    y[0, 0], y[149, ::2], y[150, 7], weights[151, 4], weights[299, 8] = np.nan, np.nan, 1, 7, 1
    y[1, 3], y[1, 8], y[152] = np.inf, np.inf, y[152] * 1e140
    y[20], y[21, 0], weights[22, 0], y[23] = np.nan, np.inf, -1, 0.7
    with override_chunk_bytes(100_000):
        fit = getattr(jaxtls, name)(X, y, weights=weights, cov=True, **options)
    assert plans[0].shares_design
    assert [Status(code).name for code in fit.status[20:23]] == [
        "TOO_FEW_ROWS",
        "BAD_VALUE",
        "BAD_VALUE",
    ]
    assert fit.ok.sum() == 297
    for i in (0, 1, 2, 100, 149, 150, 151, 152, 200, 299):
        expected = getattr(reference, name)(X, y[i], weights=weights[i], **options)
        assert_matches(index_batch(fit, i), expected, 1e-7)
    if not options:
        assert (fit.intercept[23], fit.sigma[23], *fit.coef[23]) == (0.7, 0, 0, 0, 0)


def test_rank_deficient_designs_under_vmap_match_pseudoinverse(rng, x64):
    X, y = simulate_shared_design(rng, 40, 6, 7)
    fit_channels = jax.jit(jax.vmap(jaxtls.ols, (None, 0)))
    X[:, 2], X[:, 3] = 2 * X[:, 0], 0.7
    for design, rank in ((X, 5), (X[:, [0, 0, 0, 1, 2, 3, 4]], 3)):
        fit = jax.device_get(fit_channels(design, y))
        assert (fit.status == Status.RANK_DEFICIENT).all()
        assert (fit.rank == rank).all()
        expected = np.linalg.pinv(design - design.mean(axis=0), 1e-10) @ y.T
        np.testing.assert_allclose(fit.coef, expected.T, atol=1e-11)
    assert_matches(index_batch(fit, 30), reference.ols(design, y[30], rank=3))


def test_tls_with_per_channel_noise_matches_unshared_fit(rng):
    (X, y), noise = simulate_shared_design(rng, 40, p=2), rng.uniform(1, 2, (40, 3))
    y[5, 0] = np.nan
    fit = jaxtls.tls(X, y, noise=noise)
    assert_same_fits(
        index_batch(fit, slice(4, 7)), jaxtls.tls(np.stack([X] * 3), y[4:7], noise=noise[4:7]), 1e-7
    )


def test_shared_design_is_factored_once():
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((300, 30), (200, 300)))
    with override_config(CPU):
        program = jax.jit(jaxtls.pcr).trace(*shapes).lower(lowering_platforms=("cpu",)).as_text()
    # One SVD factors the shared X. The other refits the remaining channels, in small tiles.
    batch_sizes = re.findall(r"gesdd.*: \(tensor<(\d+)x30x30", program)
    assert 1 in map(int, batch_sizes)
    assert max(map(int, batch_sizes)) < 10


@pytest.mark.parametrize("family", DATA_FAMILIES)
@pytest.mark.parametrize("n", [256, 5000])
def test_median_error_is_within_ten_times_svd_error(rng, dtype, family, n):
    fits, datasets = [], []
    for _ in range(9):
        X, y, column_scales = simulate_family(family, rng, dtype, 1, n, 3)
        fits.append(index_batch(jaxtls.ols(X[0], np.tile(y, (8, 1))), 0))
        datasets.append((X[0], y[0]))
    assert (
        compute_error_ratio(fits, datasets, column_scales, np.eye(4)[3], reference.ols) < 10
    ).all()
