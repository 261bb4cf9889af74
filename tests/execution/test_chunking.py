"""Chunked execution of host arrays, and extreme input sizes."""

import dataclasses
import itertools
import signal
import sys
import time

import numpy as np
import pytest

import jaxtls
from jaxtls._execution.staging import stage_array
from tests import reference
from tests.support.assertions import (
    assert_each_matches,
    assert_matches,
    assert_same_fits,
    index_batch,
)
from tests.support.execution import override_chunk_bytes, override_config, record_compilations
from tests.support.simulation import simulate_data


@pytest.fixture
def small_chunks():
    """Use chunks of 100 rows of two columns."""
    with override_chunk_bytes(1600) as config:
        yield config


def test_row_chunks_match_reference(rng, small_chunks, plans):
    X, y = simulate_data(rng, (3,), n=1234, p=1, offset=1e6)
    y[1, :700], y[2, 1233] = np.nan, np.inf
    fit = jaxtls.tls(X, np.ma.masked_invalid(y[:2])[[0, 1, 1]], noise=[[1, 2], [2, 1], [-1, 1]])
    partition = plans[0].chunks.row_partition
    assert (partition.part_count, partition.part_length) == (13, 100)
    assert fit.count.tolist() == [1234, 534, 534]
    assert fit.count.dtype == np.int32
    assert fit.status[2] == jaxtls.Status.BAD_VALUE
    fit = dataclasses.replace(fit, status=fit.status[:2])
    assert_each_matches(fit, lambda i: reference.tls(X[i], y[i], [[1, 2], [2, 1]][i]), 1e-8)
    assert jaxtls.tls(X, y, noise=np.ones((3, 2))).status[2] == jaxtls.Status.BAD_VALUE


@pytest.mark.parametrize(
    "window",
    [jaxtls.Sliding(30, step=3, center=True), jaxtls.Expanding(7), jaxtls.Exponential(20)],
    ids=["sliding", "expanding", "exponential"],
)
def test_chunked_windows_match_unchunked_windows(rng, plans, window):
    X, y = simulate_data(rng, (2,), n=1234, p=1)
    y[1, 150:420] = np.nan
    unchunked_fit = jaxtls.ols(X, y, window=window)
    with override_chunk_bytes(1600), record_compilations() as compilations:
        fit = jaxtls.ols(X, y, window=window)
    # At most one program each accumulates, merges, solves and refits all the parts.
    assert len(compilations) <= 4
    assert plans[-1].chunks.row_partition.part_count >= 12
    assert_same_fits(fit, unchunked_fit, 1e-7)
    np.testing.assert_array_equal(fit.rows, unchunked_fit.rows)


def test_exponential_window_keeps_mean_across_nan_chunks(rng, small_chunks):
    X, y = simulate_data(rng, n=1000, p=1)
    y[200:] += 5
    y[210:] = np.nan
    # The discounts underflow float32 within one chunk.
    state = jaxtls.covariance(*map(np.float32, (X, y)), window=jaxtls.Exponential(0.5, step=50))
    expected = np.average(y[:210], weights=4.0 ** np.arange(210))
    np.testing.assert_allclose(state.mean[4:, 1], expected, 1e-5)


def test_sigint_stops_within_few_chunks_and_leaves_memory_map_unchanged(
    rng, small_chunks, tmp_path, monkeypatch
):
    np.save(tmp_path / "rows.npy", rng.normal(size=(100_000, 2)))
    original_bytes = (tmp_path / "rows.npy").read_bytes()
    chunk_counter = itertools.count(1)

    def stage_slowly(array, *arguments):
        """Raise SIGINT when the tenth chunk of y is read."""
        if not np.shares_memory(array, rows[:, 0]):
            if next(chunk_counter) == 10:
                signal.raise_signal(signal.SIGINT)
            time.sleep(0.01)
        return stage_array(array, *arguments)

    monkeypatch.setattr("jaxtls._execution.chunking.stage_array", stage_slowly)
    rows = np.load(tmp_path / "rows.npy", "r+")
    # A background process ignores SIGINT, so install the default handler.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        jaxtls.ols(rows[:, 0], rows[:, 1])
    signal.signal(signal.SIGINT, previous_handler)
    assert next(chunk_counter) - 1 <= 10 + 3 * small_chunks.thread_count
    rows.flush()
    assert (tmp_path / "rows.npy").read_bytes() == original_bytes


def test_fit_with_500_columns_matches_reference(rng):
    X, y = simulate_data(rng, n=1500, p=500)
    assert_matches(jaxtls.tls(X, y, noise="equal"), reference.tls(X, y, "equal"), 1e-7)


def test_column_count_above_limit_raises():
    with pytest.raises(ValueError, match="at most 2048 columns"):
        jaxtls.ols(np.zeros((3, 2048)), np.zeros(3))
    with pytest.raises(ValueError, match="at most 2048 columns"):
        jaxtls.Covariance.empty(5000)


def test_progress_bar_follows_tty_unless_overridden(rng, small_chunks, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    rows = rng.normal(size=(2, 1000))

    def shows_progress_bar():
        with override_config(progress_delay_seconds=0):
            jaxtls.ols(*rows)
        return "0/10" in capsys.readouterr().err

    assert not shows_progress_bar()
    with jaxtls.progress(True):
        assert shows_progress_bar()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert shows_progress_bar()
    with jaxtls.progress(False):
        assert not shows_progress_bar()


def test_row_counts_in_one_bucket_compile_once(rng, small_chunks, plans):
    for index, n in enumerate((3, 40, 97)):
        X, y = simulate_data(rng, n=n, p=1)
        with record_compilations() as compilations:
            assert_matches(jaxtls.pcr(X, y, rank=1), reference.ols(X, y))
        assert bool(compilations) == (index == 0)
        assert n + plans[-1].chunks.row_padding == 256


@pytest.mark.parametrize("window", [jaxtls.Sliding(9, center=True), jaxtls.Expanding(3)])
def test_windowed_row_counts_in_one_bucket_compile_once(rng, small_chunks, window):
    for index, n in enumerate((20, 41, 97)):
        X, y = simulate_data(rng, n=n, p=1)
        with override_config(thread_count=1), record_compilations() as compilations:
            fit = jaxtls.ols(X, y, window=window)
        assert bool(compilations) == (index == 0)
        last_index = np.flatnonzero(fit.ok)[-1]
        end, size = fit.rows[last_index] + 1, getattr(window, "size", n)
        assert end == n - n % window.step
        rows = slice(max(end - size, 0), end)
        assert_matches(index_batch(fit, last_index), reference.ols(X[rows], y[rows]))
