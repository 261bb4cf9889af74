"""Configure JAX for the tests: x64 off, strict rank and dtype promotion, and four CPU devices."""

import atexit
import os
import tempfile

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxtls._backend.config import CPU, GPU
from tests.support.execution import override_config, record_plans

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)

# Modules reuse each other's programs. Each process has its own directory, since JAX's writes to
# the cache are not atomic.
_cache_directory = tempfile.TemporaryDirectory()
atexit.register(_cache_directory.cleanup)
jax.config.update(
    "jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", _cache_directory.name)
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

os.environ["MPLBACKEND"] = "agg"

# Disable the deadline, because the first example of each property includes compilation. The
# fixtures that properties use only select a configuration, so their examples can share them.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Yield float32 and float64 in turn, with JAX's x64 mode enabled only for float64."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture(params=["cpu", "gpu"])
def kernels(request):
    """Use the CPU's and the GPU's kernels in turn, on any platform and also for one small fit.

    `parametrize_kernels` can also select "default", which runs such a fit on Python floats.
    """
    if request.param == "default":
        yield
        return
    with override_config({"cpu": CPU, "gpu": GPU}[request.param], max_single_fit_values=0):
        yield


@pytest.fixture
def plans():
    """Yield a list that receives the `Plan` of each call."""
    with record_plans() as plans:
        yield plans


@pytest.fixture(scope="module")
def fast_compilation():
    """Skip LLVM's optimizations, in a module that does not test the rounding of CPU kernels."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Clear JAX's caches after each module, so that kernels do not exhaust the memory mappings."""
    yield
    jax.clear_caches()
