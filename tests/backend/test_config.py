"""Invariants of the kernel configurations, which hold for any tuning of their constants."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxtls._backend.config import CPU, GPU, get_default_config
from jaxtls._core.validation import MAX_COLUMNS
from tests.backend.lowering import count_reductions

ROW_COUNTS = [*range(1, 130), 1000, 10**5, 10**8]
COLUMN_COUNTS = [*range(1, 20), 33, 100, MAX_COLUMNS]
TILE_SIZES = [*range(1, 300), 4096, 10**6]


@pytest.fixture(params=[CPU, GPU], ids=["cpu", "gpu"])
def config(request):
    return request.param


def test_default_config_is_that_of_the_default_backend():
    assert get_default_config() is (CPU if jax.default_backend() == "cpu" else GPU)


def test_subsample_is_the_whole_record_or_overdetermined(config):
    for n, m in itertools.product(ROW_COUNTS, COLUMN_COUNTS):
        size = config.get_subsample_size(n, m)
        assert size == n or m < size < n, (n, m)
        assert size < n or n < 10**5, (n, m)


@pytest.mark.parametrize("method", ["get_dense_tile_size", "get_scan_tile_size"])
def test_matrix_tile_size_is_positive_and_decreases_with_matrix_size(config, method):
    sizes = np.array([[getattr(config, method)(m, size) for size in (4, 8)] for m in COLUMN_COUNTS])
    assert (sizes >= 1).all()
    assert (np.diff(sizes, axis=0) <= 0).all()
    assert (np.diff(sizes, axis=1) <= 0).all()
    assert (sizes[:, 0] * np.square(COLUMN_COUNTS) < 2**31).all()


@pytest.mark.parametrize("copies_rows", [False, True])
def test_record_tile_size_is_positive_and_limits_copies(config, copies_rows):
    cases = itertools.product(ROW_COUNTS, COLUMN_COUNTS, [4, 8], [0, 1, 10**6])
    for n, m, itemsize, fit_count in cases:
        size = config.get_record_tile_size(n, m, itemsize, copies_rows, fit_count)
        assert size >= 1
        if copies_rows or m > config.max_fused_row_columns:
            assert size == 1 or size * n * m * itemsize <= config.pass_bytes, (n, m)


def test_channel_tile_size_is_positive_and_decreases_with_row_count(config):
    sizes = [config.get_channel_tile_size(n, 4, 4) for n in ROW_COUNTS]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] >= 1


def test_group_sizes_are_within_the_tile_size(config):
    for size in TILE_SIZES:
        assert 1 <= config.get_active_set_size(size) <= size
        assert 0 <= config.get_newton_active_set_size(size) <= size
        group_size = config.get_fallback_group_size(size)
        assert group_size <= size <= group_size * config.fallback_group_count
        assert all(1 <= config.get_refit_group_size(size, m) <= size for m in COLUMN_COUNTS)


def test_fixed_step_config_changes_only_the_step_count():
    tall, short = GPU.make_fixed_step_config(1000, 4), GPU.make_fixed_step_config(6, 4)
    assert tall.fixed_step_count >= short.fixed_step_count >= 1
    assert dataclasses.replace(tall, fixed_step_count=None) == GPU


def test_only_narrow_functions_without_derivatives_can_be_fused(config):
    assert config.can_fuse(config.max_fused_columns)
    assert not config.can_fuse(config.max_fused_columns + 1)
    assert not config.can_fuse(2, differentiable=True)
    assert not config.make_fallback_config().can_fuse(2)


def test_fallback_uses_jacobi_svd_only_beyond_the_library_limit(config):
    assert config.uses_jacobi_svd(config.max_jacobi_columns, is_fallback=False)
    assert not config.uses_jacobi_svd(config.max_library_svd_columns, is_fallback=True)
    assert config.uses_jacobi_svd(config.max_library_svd_columns + 1, is_fallback=True)


def test_compile_dense_fuses_only_narrow_functions(config):
    for m, expected_count in (config.max_fused_columns, 1), (config.max_fused_columns + 1, 0):
        square = config.compile_dense(lambda a: a * a, m)
        assert count_reductions(square, np.zeros((2, 5), np.float32)) == expected_count


@pytest.mark.parametrize("is_reverse_only", [False, True])
def test_compile_dense_keeps_requested_derivatives(is_reverse_only):
    config = dataclasses.replace(GPU.make_fixed_step_config(99, 2), is_reverse_only=is_reverse_only)
    square = config.compile_dense(lambda a: a * a, 2, differentiable=True)
    values = np.arange(10, dtype=np.float32).reshape(2, 5)
    assert_allclose(jax.jit(jax.grad(lambda a: square(a).sum()))(values), 2 * values)
