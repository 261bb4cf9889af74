"""The planner's choices, and the agreement of the executors that it chooses from."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxtls
from jaxtls import Status
from jaxtls._backend.config import CPU, GPU
from jaxtls._execution.plan import Executor, make_plan, override_plan
from tests import reference
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.execution import override_config, record_compilations, record_plans
from tests.support.simulation import simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")

# On an accelerator, JAX arrays always run as one traced program that includes the fallback.
IS_CPU_BACKEND = jax.default_backend() == "cpu"


def make_ols_plan(x_shape, y_shape=None, to_array=np.asarray, **options):
    """Return the plan of `ols` for float32 arrays of these shapes, without compiling it."""
    y_shape = y_shape or x_shape[:-1]
    with record_plans() as plans:
        types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (x_shape, y_shape))
        jax.eval_shape(functools.partial(jaxtls.ols, **options), *types)
    shapes = {"X": x_shape, "y": (*y_shape, 1)}
    arrays = {k: to_array(np.broadcast_to(np.float32(0), shape)) for k, shape in shapes.items()}
    with override_config(CPU, thread_count=2):
        return make_plan(plans[0].job, arrays, shapes)


def shard_batch(arrays):
    """Return `arrays` with their first axis sharded over all devices."""
    mesh = jax.make_mesh((jax.device_count(),), ("fits",), (AxisType.Explicit,))
    return jax.device_put(arrays, NamedSharding(mesh, jax.P("fits")))


@pytest.mark.parametrize(
    ("x_shape", "to_array", "expected"),
    [
        ((40, 2), np.asarray, Executor.SINGLE_FIT),
        ((30_000, 2), np.asarray, Executor.CHUNKS),
        ((40, 13), np.asarray, Executor.CHUNKS),
        ((4, 40, 2), np.asarray, Executor.CHUNKS),
        ((40, 2), jnp.asarray, Executor.TRACED),
        ((4000, 40, 2), jnp.asarray, Executor.TRACED),
        ((4000, 40, 7), jnp.asarray, Executor.CHUNKS if IS_CPU_BACKEND else Executor.TRACED),
        ((4, 40, 2), shard_batch, Executor.SHARDS),
    ],
)
def test_executor_follows_array_type_and_size(x_shape, to_array, expected):
    assert make_ols_plan(x_shape, to_array=to_array).executor is expected


def test_chunk_layout_follows_fit_count_and_row_count():
    few_fits = make_ols_plan((4, 300, 1)).chunks
    assert (few_fits.chunk_size, few_fits.row_padding, few_fits.row_partition) == (4, 212, None)

    many_fits = make_ols_plan((100_000, 256, 1)).chunks
    assert (many_fits.chunk_size, many_fits.row_padding) == (CPU.chunk_bytes // (256 * 8), 0)
    slices = many_fits.get_slices(100_000)
    assert {fits.stop - fits.start for fits in slices} == {many_fits.chunk_size}
    np.testing.assert_array_equal(np.unique(np.r_[*slices]), np.arange(100_000))

    partition = make_ols_plan((10 * CPU.chunk_bytes // 8, 1)).chunks.row_partition
    assert (partition.part_count, partition.part_length) == (10, CPU.chunk_bytes // 8)


def test_design_is_shared_only_by_enough_fits():
    assert make_ols_plan((1, 200, 3), (1000, 200)).shares_design
    assert not make_ols_plan((1, 200, 3), (10, 200)).shares_design
    assert not make_ols_plan((1000, 200, 3)).shares_design


def test_fallback_is_deferred_only_for_concrete_arrays_and_complete_windows(plans):
    assert make_ols_plan((4, 40, 1)).defers_fallback
    assert make_ols_plan((4, 40, 1), to_array=jnp.asarray).defers_fallback == IS_CPU_BACKEND
    assert not make_ols_plan((4, 40, 1), window=jaxtls.Expanding()).defers_fallback
    # These are the plans of the calls under `eval_shape`.
    assert {(plan.executor, plan.defers_fallback) for plan in plans} == {(Executor.TRACED, False)}


def test_plan_is_printable_and_hashable():
    plan, same_plan, other_plan = (make_ols_plan((count, 300, 1)) for count in (4, 4, 5))
    assert len({plan, same_plan, other_plan}) == 2
    for text in ("LeastSquares", "CHUNKS", "cpu", "4 fits each, with 212 rows of padding"):
        assert text in str(plan)


@pytest.mark.parametrize(
    ("executor", "to_array"),
    [
        (Executor.SINGLE_FIT, np.asarray),
        (Executor.TRACED, np.asarray),
        (Executor.SHARDS, jnp.asarray),
        (Executor.CHUNKS, shard_batch),
    ],
)
def test_forcing_impossible_executor_raises(rng, executor, to_array):
    X, y = map(to_array, simulate_data(rng, (4,)))
    with (
        override_plan(executor=executor),
        pytest.raises(ValueError, match=f"{executor.name} cannot run this call"),
    ):
        jaxtls.ols(X, y)


def fit_equal_noise(X, y, **options):
    return jaxtls.tls(X, y, noise="equal", **options)


def simulate_fallback_batch(rng):
    """Return 100 fits of which 3 need the fallback, because X is constant for 25 or more rows."""
    X, y = simulate_data(rng, (100,), n=60, p=1)
    X[0], X[57], X[99, 10:35] = 0.7, 0, 0.7
    return jnp.asarray(X), jnp.asarray(y)


def test_plan_and_program_do_not_depend_on_earlier_calls(rng, x64, plans):
    X, y = map(jnp.asarray, simulate_data(rng, (100,), n=60, p=1))

    def lower_program():
        return jax.jit(lambda X, y: fit_equal_noise(X, y)).lower(X, y).as_text()

    first_program, first_fit = lower_program(), fit_equal_noise(X, y)
    assert not fit_equal_noise(*simulate_fallback_batch(rng)).ok.all()
    with record_compilations() as compilations:
        second_fit = fit_equal_noise(X, y)
    assert not compilations
    assert plans[1] == plans[2] == plans[3]
    assert_same_fits(second_fit, first_fit, 0)
    assert lower_program() == first_program


@pytest.mark.parametrize("window", [None, jaxtls.Sliding(20, step=4)], ids=["records", "sliding"])
def test_direct_call_with_deferred_fallback_matches_jit(rng, x64, plans, window):
    X, y = simulate_fallback_batch(rng)
    estimator = functools.partial(fit_equal_noise, window=window)
    fit = estimator(X, y)
    assert plans[0].defers_fallback == IS_CPU_BACKEND
    is_nongeneric = np.reshape(fit.status == Status.NONGENERIC, (100, -1)).any(axis=1)
    assert np.flatnonzero(is_nongeneric).tolist() == ([0, 57, 99] if window else [0, 57])
    assert isinstance(fit.coef, jax.Array)
    assert_same_fits(fit, jax.jit(estimator)(X, y))


def test_all_executors_and_kernels_agree_with_reference(rng, x64, plans):
    X, y = simulate_data(rng, (8,), n=120, p=2)
    weights = rng.uniform(0.5, 2, (8, 120))
    X[1, ::3, 0], y[1, 50:70], weights[1, 1:3] = np.nan, np.nan, (0, np.nan)
    X[2], y[2] = X[2] + 1e5, y[2] - 1e5
    y[3, :100] = np.nan
    X[4], y[4] = simulate_data(rng, n=120, p=2, noise_std=3)
    X[5, :, 1], weights[5] = 0.7, 1
    X[6, 119, 0] = np.inf
    y[7] = np.nan
    arrays, fit_bytes = (X, y, weights), 120 * 4 * 8

    def estimate(X, y, weights):
        return fit_equal_noise(X, y, weights=weights, cov=True)

    def run_executor(executor, function, arrays, **fields):
        plans.clear()
        with override_config(thread_count=1, **fields):
            fit = function(*arrays)
        assert plans[0].executor is executor
        return jax.device_get(fit)

    single_fits = [
        run_executor(Executor.SINGLE_FIT, estimate, index_batch(arrays, i)) for i in range(8)
    ]
    fits = {"single fit": jax.tree.map(lambda *leaves: np.stack(leaves), *single_fits)}
    for config in CPU, GPU:
        with override_config(config):
            for name, executor, function, operands in (
                ("direct", Executor.TRACED, estimate, jax.device_put(arrays)),
                ("jit", Executor.TRACED, jax.jit(estimate), arrays),
                ("shards", Executor.SHARDS, estimate, shard_batch(arrays)),
            ):
                fits[config, name] = run_executor(executor, function, operands)
            run_chunks = functools.partial(run_executor, Executor.CHUNKS, estimate, arrays)
            fits[config, "chunks of fits"] = run_chunks(chunk_bytes=3 * fit_bytes)
            assert plans[0].chunks.chunk_size == 3
            fits[config, "chunks of rows"] = run_chunks(chunk_bytes=fit_bytes // 5)
            assert plans[0].chunks.row_partition.part_count == 5

    expected = [reference.tls(X[i], y[i], "equal", weights[i]) for i in range(5)]
    for name, fit in fits.items():
        try:
            assert_same_fits(fit, fits[CPU, "jit"], 1e-7)
            assert fit.ok[:4].all()
            assert list(fit.status[5:]) == [
                Status.NONGENERIC,
                Status.BAD_VALUE,
                Status.TOO_FEW_ROWS,
            ]
            for i in range(5):
                assert_matches(index_batch(fit, i), expected[i], 1e-8)
            minimum_norm_coef = reference.minimum_norm_tls(X[5], y[5], 1)
            np.testing.assert_allclose(fit.coef[5], minimum_norm_coef, atol=1e-10)
        except AssertionError as error:
            error.add_note(f"Code path: {name}")
            raise
