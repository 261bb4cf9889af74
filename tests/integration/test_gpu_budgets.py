"""The budgets for launches, host syncs and memory traffic of programs compiled for an H100."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax

from benchmarks.gpu_cost_model import configure_jax, estimate_costs, has_cuda_plugin
from benchmarks.gpu_costs import CASES, Budget, estimate_case_costs

pytestmark = pytest.mark.skipif(
    not has_cuda_plugin(), reason='The CUDA plugin of JAX is absent. Run: pip install ".[cuda]"'
)


@pytest.fixture(scope="module")
def executor():
    """Yield a new process, because `configure_jax` must run before JAX initializes a backend."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), configure_jax) as executor:
        yield executor


@pytest.mark.parametrize(
    "name",
    [
        "tls-256x3-float32",
        "tls-256x8-float64",
        "sliding-30000-4000000x4-float32",
        "covariance-256x8-float32",
        "tls-weights-256x3-float32",
        "tls-32x8-float32",
        "tls-512x16-float32",
        "gradient-tls-256x3-float32",
    ],
)
def test_costs_are_within_budget(executor, name):
    report = executor.submit(estimate_case_costs, CASES[name]).result()
    assert report.traffic_ratio >= 0.99, "The model missed a kernel that reads the arguments."
    assert not CASES[name].budget.list_violations(report), report.format_slowest_kernels()


def scale_in_one_pass(x):
    return 2 * x + 1


def scale_in_two_passes(x):
    return lax.optimization_barrier(2 * x) + 1


def scale_until_converged(x):
    return lax.while_loop(lambda x: x[0] > 1, lambda x: x / 2, x)


def test_model_detects_extra_pass_and_loop_of_unknown_length(executor):
    spec = jax.ShapeDtypeStruct((1 << 24,), np.float32)
    one_pass, two_passes, loop = (
        executor.submit(estimate_costs, function, spec).result()
        for function in (scale_in_one_pass, scale_in_two_passes, scale_until_converged)
    )
    assert (one_pass.launch_count, one_pass.host_sync_count, one_pass.traffic_ratio) == (1, 0, 1)
    budget = Budget(launch_count=1, host_sync_count=0, traffic_ratio=1)
    assert not budget.list_violations(one_pass)
    assert budget.list_violations(two_passes) == ["launch_count 2 > 1", "traffic_ratio 2 > 1"]
    assert "host_sync_count 2 > 0" in budget.list_violations(loop)
