"""Inputs that are sharded across devices or processes."""

import functools
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxtls
from jaxtls._backend.config import GPU
from tests import reference
from tests.support.assertions import assert_each_matches, assert_matches, index_batch
from tests.support.datasets import PROJECT_ROOT
from tests.support.execution import override_config
from tests.support.simulation import simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")

MESH_AXES = ("a", "b")
parametrize_axis_type = pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), MESH_AXES, (getattr(AxisType, axis_type),) * 2)


@pytest.fixture
def dataset(rng, x64):
    X, y = simulate_data(rng, (4,), n=1024, p=1, offset=1e3)
    y[1, :300] = np.nan
    return X, y


def run_sharded(function, mesh, spec, *arrays):
    """Run `function` on `arrays` sharded by `spec`, and return `(results, sharding, collectives)`.

    `results` holds NumPy arrays. `sharding` is that of the result, or of its `status` if it has
    one. `collectives` maps each collective operation in the program to its largest element count.
    """
    arrays = jax.device_put(arrays, NamedSharding(mesh, spec))
    program = jax.jit(function).lower(*arrays).compile()
    results = program(*arrays)
    pattern = r"= (.*) (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    collectives = {}
    for shapes, name in re.findall(pattern, program.as_text()):
        sizes = (np.prod(list(map(int, a.split(",")))) for a in re.findall(r"\[([\d,]+)]", shapes))
        collectives[name] = max([collectives.get(name, 1), *sizes])
    return (
        jax.tree.map(np.asarray, results),
        getattr(results, "status", results).sharding,
        collectives,
    )


def has_sharding(sharding, mesh, spec):
    return sharding.is_equivalent_to(NamedSharding(mesh, spec), len(spec))


@parametrize_axis_type
def test_batch_sharding_uses_no_collectives(dataset, axis_type):
    (X, y), mesh = dataset, make_mesh(axis_type)
    fit, sharding, collectives = run_sharded(
        jax.vmap(functools.partial(jaxtls.tls, noise=[1, 2])), mesh, P(MESH_AXES), X, y
    )
    assert_each_matches(fit, lambda i: reference.tls(X[i], y[i], [1, 2]))
    assert has_sharding(sharding, mesh, P(MESH_AXES))
    assert not collectives


@parametrize_axis_type
def test_row_sharding_all_reduces_only_summaries(dataset, axis_type):
    (X, y), mesh = dataset, make_mesh(axis_type)
    fit, sharding, collectives = run_sharded(jaxtls.ols, mesh, P("a", "b"), X, y)
    assert_each_matches(fit, lambda i: reference.ols(X[i], y[i]))
    assert fit.count.dtype == np.int32
    assert has_sharding(sharding, mesh, P("a"))
    assert collectives.keys() == {"all-reduce"}
    assert collectives["all-reduce"] <= 16


@pytest.mark.parametrize(
    ("axis_type", "window", "collective"),
    [
        ("Auto", jaxtls.Sliding(41, step=32, center=True), "collective-permute"),
        ("Explicit", jaxtls.Exponential(100, step=32), "all-reduce"),
    ],
)
def test_windowed_results_keep_row_sharding(dataset, axis_type, window, collective):
    fit_windows, mesh = functools.partial(jaxtls.ols, window=window), make_mesh(axis_type)
    fit, sharding, collectives = run_sharded(fit_windows, mesh, P(None, MESH_AXES), *dataset)
    expected = fit_windows(*dataset)
    np.testing.assert_array_equal(fit.status, expected.status)
    np.testing.assert_allclose(fit.stderr, expected.stderr, 1e-9)
    assert has_sharding(sharding, mesh, P(None, MESH_AXES))
    assert collectives.keys() == {collective}
    assert collectives[collective] <= 4 * 20


def sum_slopes(X, y):
    return jaxtls.ols(X, y).coef.sum()


def compute_expected_gradient(X, y):
    x = np.where(np.isnan(y), np.nan, X[..., 0])
    x = x - np.nanmean(x, axis=-1, keepdims=True)
    return np.nan_to_num(x / np.nansum(x * x, axis=-1, keepdims=True))


@pytest.mark.parametrize(
    ("axis_type", "spec", "use_vmap"),
    [
        ("Auto", P(MESH_AXES, None), False),
        ("Explicit", P(MESH_AXES, None), True),
        ("Explicit", P("a", "b"), False),
    ],
)
def test_gradient_keeps_input_sharding(dataset, axis_type, spec, use_vmap):
    compute_gradient, mesh = jax.grad(sum_slopes, 1), make_mesh(axis_type)
    actual, sharding, collectives = run_sharded(
        jax.vmap(compute_gradient) if use_vmap else compute_gradient, mesh, spec, *dataset
    )
    np.testing.assert_allclose(actual, compute_expected_gradient(*dataset), 1e-8)
    assert has_sharding(sharding, mesh, spec)
    assert collectives.keys() <= (set() if axis_type == "Auto" else {"all-reduce"})


def test_gradient_with_gpu_config_stays_on_each_device(dataset):
    with override_config(GPU):
        actual, _, collectives = run_sharded(
            jax.grad(sum_slopes, 1), make_mesh("Auto"), P(MESH_AXES, None), *dataset
        )
    np.testing.assert_allclose(actual, compute_expected_gradient(*dataset), 1e-8)
    assert not collectives


def test_fit_inside_shard_map_uses_no_collectives(dataset):
    (X, y), mesh = dataset, make_mesh("Auto")
    fit_shards = jax.shard_map(jaxtls.ols, mesh=mesh, in_specs=P(MESH_AXES), out_specs=P(MESH_AXES))
    fit, sharding, collectives = run_sharded(fit_shards, mesh, P(MESH_AXES), X, y)
    assert_each_matches(fit, lambda i: reference.ols(X[i], y[i]))
    assert has_sharding(sharding, mesh, P(MESH_AXES))
    assert not collectives


@parametrize_axis_type
def test_eager_call_and_result_methods_keep_batch_sharding(dataset, axis_type):
    (X, y), mesh = dataset, make_mesh(axis_type)
    with jax.set_mesh(mesh):
        channels = jax.device_put(y, P(MESH_AXES))
        state = jaxtls.covariance(X[0], channels).forget(0.5)
        fit = jaxtls.ols(state)
        derived = fit.pvalue, fit.conf_int()[0], fit.residuals(X[0], channels), state.mean
        assert all(array.sharding.shard_shape(array.shape)[0] == 1 for array in derived)
        host_fit = jaxtls.ols(X[0], y[0])
    assert_matches(host_fit, reference.ols(X[0], y[0]))
    np.testing.assert_allclose(np.asarray(fit.coef)[0], host_fit.coef, 1e-9)


def test_hac_reshards_rows_to_batch_with_all_to_all(dataset):
    (X, y), mesh = dataset, make_mesh("Explicit")
    fit_hac = functools.partial(jaxtls.ols, stderr=jaxtls.HAC(0))
    fit, sharding, collectives = run_sharded(fit_hac, mesh, P(None, MESH_AXES), X, y)
    np.testing.assert_allclose(fit.stderr, fit_hac(X, y).stderr, 1e-9)
    assert has_sharding(sharding, mesh, P(MESH_AXES))
    assert collectives.keys() == {"all-to-all"}


@pytest.mark.parametrize(
    "function",
    [
        lambda X, y: jaxtls.ols(X, y, robust=True).coef,
        lambda X, y: jaxtls.wtls(X, y, x_std=X * X, y_std=1).coef,
        lambda X, y: jaxtls.arx(X, y[..., None], na=1, nb=1, noise="equal").simulate(X),
    ],
    ids=["robust", "wtls", "arx"],
)
def test_iterative_solvers_keep_explicit_batch_sharding(dataset, function):
    arrays = jax.device_put(dataset, NamedSharding(make_mesh("Explicit"), P(MESH_AXES)))
    assert jax.jit(function).trace(*arrays).out_info.sharding.spec[0] == MESH_AXES


WORKER_SCRIPT = """
import sys
import jax, numpy as np, jaxtls

rank, address, directory = int(sys.argv[1]), *sys.argv[2:]
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
local_arrays = (np.split(np.load(f"{directory}/{name}.npy"), 2)[rank] for name in "Xy")
X, y = (jax.make_array_from_process_local_data(sharding, array) for array in local_arrays)
fit = jaxtls.tls(X, y, noise=[1, 2])
np.savez(f"{directory}/{rank}.npz", **{k: a for k, a in vars(fit).items() if hasattr(a, "shape")})
jax.distributed.shutdown()
"""


def test_two_process_fit_matches_reference(dataset, tmp_path):
    X, y = index_batch(dataset, 1)
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", y)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    commands = ([sys.executable, "-c", WORKER_SCRIPT, rank, address, tmp_path] for rank in "01")
    processes = [subprocess.Popen(command, cwd=PROJECT_ROOT) for command in commands]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in "01":
        with np.load(tmp_path / f"{rank}.npz") as fields:
            assert_matches(jaxtls.Fit(**fields), reference.tls(X, y, [1, 2]))
