"""The number of programs that a loop over many shapes compiles and keeps."""

import gc

import jax
import jax.extend
import numpy as np
import pytest

import jaxtls
from jaxtls._backend.config import CPU, GPU
from jaxtls._core.programs import MAX_PROGRAM_COUNT
from jaxtls._execution.evaluation import evaluate
from tests import reference
from tests.execution.test_plan import make_ols_plan
from tests.support.assertions import assert_each_matches
from tests.support.execution import override_config, record_compilations
from tests.support.simulation import simulate_data


def count_live_executables():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


def test_only_most_recently_used_programs_stay_alive():
    def scale(factor, values):
        return factor * values

    initial_count = count_live_executables()
    with record_compilations() as compilations:
        for length in range(1, MAX_PROGRAM_COUNT + 11):
            assert evaluate(scale, 2, np.ones(length)).sum() == 2 * length
            assert evaluate(scale, 2, np.ones(1)) == 2
    assert len(compilations) == MAX_PROGRAM_COUNT + 10
    assert count_live_executables() <= initial_count + MAX_PROGRAM_COUNT


def find_reducers(jaxpr):
    """Yield the traced reducer of each variadic reduction in `jaxpr`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in {"reduce", "reduce_window"}:
            yield equation.params["jaxpr"]
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from find_reducers(inner)


@pytest.mark.parametrize("config", [CPU, GPU], ids=["cpu", "gpu"])
def test_programs_of_different_shapes_share_their_reducers(config):
    def trace_reducers(*shape):
        X, y = (jax.ShapeDtypeStruct(s, np.float32) for s in ((*shape, 1), shape))
        with override_config(config):
            return list(find_reducers(jax.make_jaxpr(jaxtls.ols)(X, y).jaxpr))

    first, second = trace_reducers(20, 50), trace_reducers(21, 51)
    assert first
    assert set(map(id, second)) == set(map(id, first))


def test_batch_sizes_in_one_bucket_compile_once(rng):
    for index, fit_count in enumerate((17, 29, 32)):
        X, y = simulate_data(rng, (fit_count,), n=11, p=1)
        y = np.ma.masked_array(y, np.eye(fit_count, 11, dtype=bool))
        weights = rng.uniform(0.5, 2, 11)
        with record_compilations() as compilations:
            fit = jaxtls.ols(X, y, weights=weights)
        assert bool(compilations) == (index == 0)
        assert fit.coef.shape == (fit_count, 1)
        expected = [reference.ols(*data, weights) for data in zip(X, y.filled(np.nan), strict=True)]
        assert_each_matches(fit, expected.__getitem__)


@pytest.mark.parametrize("fit_count", [1025, 4097, 6001])
def test_padding_of_large_batch_is_at_most_one_sixteenth(fit_count):
    layout = make_ols_plan((fit_count, 64, 3)).chunks
    solved_count = len(layout.get_slices(fit_count)) * layout.chunk_size + layout.batch_padding
    assert fit_count <= solved_count <= fit_count * 17 / 16
