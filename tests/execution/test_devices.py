"""The device that a call runs on, and that holds its results."""

import jax
import jax.numpy as jnp
import pytest

import jaxtls
from jaxtls._execution.plan import Executor, override_plan
from tests import reference
from tests.support.assertions import assert_matches, index_batch
from tests.support.execution import override_chunk_bytes
from tests.support.simulation import simulate_data


@pytest.fixture
def used_devices(monkeypatch):
    """Return a set that receives the devices of the results that any thread waits for."""
    devices, block_until_ready = set(), jax.block_until_ready

    def record_devices(results):
        devices.update(*(leaf.devices() for leaf in jax.tree.leaves(results)))
        return block_until_ready(results)

    monkeypatch.setattr(jax, "block_until_ready", record_devices)
    return devices


def simulate_fallback_batch(rng):
    """Return 40 fits, of which the first needs the fallback."""
    X, y = simulate_data(rng, (40,), n=10, p=1)
    X[0] = 0.7
    return X, y


def test_chunks_and_their_fallback_run_on_default_device(rng, used_devices):
    (X, y), device = simulate_fallback_batch(rng), jax.devices("cpu")[2]
    with override_chunk_bytes(1600), jax.default_device(device):
        fit = jaxtls.ols(X, y)
    assert used_devices == {device}
    assert fit.status[0] == jaxtls.Status.RANK_DEFICIENT
    assert_matches(index_batch(fit, 39), reference.ols(X[39], y[39]))


@pytest.mark.parametrize("window", [None, jaxtls.Sliding(50, step=50)], ids=["record", "windows"])
def test_row_partition_runs_on_default_device(rng, used_devices, plans, window):
    device = jax.devices("cpu")[2]
    with override_chunk_bytes(1600), jax.default_device(device):
        assert jaxtls.ols(*simulate_data(rng, n=1000, p=1), window=window).ok.all()
    assert plans[0].chunks.row_partition.part_count > 4
    assert used_devices == {device}


@pytest.mark.parametrize(
    ("committed_index", "executor"),
    [(None, None), (None, Executor.CHUNKS), (2, None), (2, Executor.CHUNKS), (0, None)],
)
def test_results_are_placed_like_those_of_jax(rng, committed_index, executor):
    devices = jax.devices("cpu")
    X, y = map(jnp.asarray, simulate_fallback_batch(rng))
    if committed_index is not None:
        y = jax.device_put(y, devices[committed_index])
    with jax.default_device(devices[2]), override_plan(executor=executor):
        fit, expected = jaxtls.ols(X, y), X[..., 0] + y
    for leaf in jax.tree.leaves(fit):
        assert (leaf.devices(), leaf.committed) == (expected.devices(), expected.committed)
