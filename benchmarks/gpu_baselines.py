"""The baselines of `benchmarks.gpu`, in JAX and, if installed, PyTorch and CuPy."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.baselines import (
    compute_scatter,
    fit_sliding_tls,
    fit_tls_gram,
    fit_tls_svd,
    solve_ols,
    solve_pcr,
)
from benchmarks.gpu_cases import WINDOW_SIZE, Case
from benchmarks.timing import build_gradient, time_call

# A baseline runs on a subset of the batch. The subset grows until a call takes
# MIN_CALL_SECONDS or reaches MAX_MATRIX_COUNT, which keeps cuSOLVER from overflowing.
MIN_CALL_SECONDS, MAX_MATRIX_COUNT = 0.02, 1 << 18

type Baseline = Callable[[ModuleType, Any, Any], Any]
type Call = Callable[[], Any]


def fit_ols_gram(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the least squares slopes from the normal equations."""
    return solve_ols(xp, compute_scatter(xp, X, y))


def fit_pcr_svd(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the PCR slopes from the SVD of X, keeping every component and running no F tests."""
    U, s, Vt = xp.linalg.svd(X - X.mean(axis=1, keepdims=True), full_matrices=False)
    return xp.einsum("lk,lkp->lp", xp.einsum("lnk,ln->lk", U, y) / s, Vt)


def fit_pcr_gram(xp: ModuleType, X: Any, y: Any) -> Any:
    """Return the PCR slopes from Gram matrices and `eigh`."""
    return solve_pcr(xp, compute_scatter(xp, X, y))


BASELINES: dict[str, dict[str, Baseline]] = {
    "tls": {"eigh": fit_tls_gram, "SVD": fit_tls_svd},
    "ols": {"Gram": fit_ols_gram},
    "covariance": {"Gram": compute_scatter},
    "gradient": {"eigh": fit_tls_gram, "SVD": fit_tls_svd},
    "windows": {"eigh": functools.partial(fit_sliding_tls, window_size=WINDOW_SIZE)},
    "pcr": {"eigh": fit_pcr_gram, "SVD": fit_pcr_svd},
}


def list_batch_sizes(case: Case, fit_count: int) -> list[int]:
    """Return the increasing sizes of the subsets that a baseline may run on."""
    max_size = MAX_MATRIX_COUNT // (case.row_count if case.workload == "windows" else 1)
    return sorted({min(fit_count, max(max_size // divisor, 1)) for divisor in (1024, 32, 1)})


def build_jax_call(baseline: Baseline, is_gradient: bool, X: Any, y: Any) -> Call:
    """Compile `baseline`, or its gradient, and return a call that runs it in JAX."""
    function = functools.partial(baseline, jnp)
    jitted = build_gradient(function) if is_gradient else jax.jit(function)
    specs = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (X, y))
    with jax.default_matmul_precision("highest"):
        return functools.partial(jitted.lower(*specs).compile(), X, y)


def build_torch_call(baseline: Baseline, is_gradient: bool, X: Any, y: Any) -> Call | None:
    """Return a call that runs `baseline`, or its gradient, in PyTorch, or None if unsupported."""
    if is_gradient and baseline is fit_tls_svd:
        return None  # `torch.linalg.qr(mode="r")` is not differentiable.
    torch = importlib.import_module("torch")
    tensors = [torch.from_dlpack(array).requires_grad_(is_gradient) for array in (X, y)]

    def run_baseline() -> float:
        coef = baseline(torch, *tensors)
        result = torch.autograd.grad((coef**2).sum(), tensors)[0] if is_gradient else coef
        return result[(0,) * result.ndim].item()  # Reading one value synchronizes with the GPU.

    return run_baseline


def build_cupy_call(baseline: Baseline, is_gradient: bool, X: Any, y: Any) -> Call | None:
    """Return a call that runs `baseline` in CuPy, or None for a gradient."""
    cupy = importlib.import_module("cupy")
    arrays = [cupy.from_dlpack(array) for array in (X, y)]
    return None if is_gradient else lambda: baseline(cupy, *arrays).ravel()[0].item()


CALL_BUILDERS = {"jax": build_jax_call, "torch": build_torch_call, "cupy": build_cupy_call}


def compile_jax_baselines(case: Case, fit_count: int) -> None:
    """Add the JAX baselines of `case` to the persistent compilation cache."""
    for baseline in BASELINES[case.workload].values():
        for batch_size in list_batch_sizes(case, fit_count):
            X = jax.ShapeDtypeStruct((batch_size, case.row_count, case.regressor_count), case.dtype)
            y = jax.ShapeDtypeStruct(X.shape[:2], case.dtype)
            with contextlib.suppress(Exception):  # `time_baselines` reports the exception.
                build_jax_call(baseline, case.workload == "gradient", X, y)


def release_cached_memory() -> None:
    """Return the unused memory in the pools of PyTorch and CuPy to the device."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def time_baselines(case: Case, X: jax.Array, y: jax.Array, deadline: float) -> dict[str, float]:
    """Return the seconds of each baseline by name, extrapolated to the whole batch.

    No baseline starts after `deadline`, a `time.monotonic` value. An exception is printed to
    stderr, and the baseline keeps its time from a smaller subset, if it has one.
    """
    times: dict[str, float] = {}
    subsets = [(X[:size], y[:size]) for size in list_batch_sizes(case, len(y))]
    jax.block_until_ready(subsets)
    libraries = list(filter(importlib.util.find_spec, CALL_BUILDERS))
    for method, baseline in BASELINES[case.workload].items():
        for library in libraries:
            if time.monotonic() > deadline:
                return times
            name = f"{library} {method}"
            try:
                release_cached_memory()
                for subset in subsets:
                    call = CALL_BUILDERS[library](baseline, case.workload == "gradient", *subset)
                    if call is None:
                        break
                    seconds = min(time_call(call) for _ in range(3))
                    times[name] = seconds * len(y) / len(subset[1])
                    if seconds > MIN_CALL_SECONDS:
                        break
            except Exception as error:
                print(f"{case.name}: {name} raised {error!r:.200}", file=sys.stderr)
    return times
