"""Benchmark batched `tls` with every field computed: `python -m benchmarks.batches`."""

import argparse
import functools
import itertools

import jax
import numpy as np

import jaxtls
from benchmarks import baselines
from benchmarks.data import simulate_batch
from benchmarks.numba_baseline import fit_tls_numba
from benchmarks.timing import (
    Table,
    build_gradient,
    compute_geometric_mean,
    describe_machine,
    measure_temp_bytes,
    time_call,
    time_interleaved,
)

LIBRARY_BASELINES = ("NumPy SVD", "JAX SVD", "NumPy Gram", "JAX Gram", "JAX Gram from NumPy")
tls = functools.partial(jaxtls.tls, noise="equal")


def choose_batch_size(n: int, p: int) -> int:
    """Return an odd batch size that gives about 16 million values, capped near 100,000 fits."""
    return min(16_000_000 // (n * (p + 1)), 100_000) | 7


def measure_case(n: int, p: int, dtype: type, round_count: int) -> dict[str, float]:
    """Check that all implementations agree, and return the time of each in seconds."""
    host_arrays = simulate_batch(choose_batch_size(n, p), n, p, dtype)
    device_arrays = jax.block_until_ready(jax.device_put(host_arrays))
    calls = {
        "jaxtls": functools.partial(tls, *device_arrays),
        "JAX Gram": functools.partial(baselines.fit_jax_gram, *device_arrays),
        "vmap": functools.partial(jax.jit(jax.vmap(tls)), *device_arrays),
        "from NumPy": functools.partial(tls, *host_arrays),
        "JAX Gram from NumPy": functools.partial(baselines.fit_jax_gram, *host_arrays),
        "NumPy Gram": functools.partial(baselines.fit_numpy_gram, *host_arrays),
        "JAX SVD": functools.partial(baselines.fit_jax_svd, *device_arrays),
        "NumPy SVD": functools.partial(baselines.fit_numpy_svd, *host_arrays),
        "Numba": functools.partial(fit_tls_numba, *host_arrays),
    }
    first_call_times = {f"first {name}": time_call(calls[name]) for name in ("jaxtls", "JAX Gram")}
    expected = np.asarray(calls["jaxtls"]().coef)
    for name, call in calls.items():
        result = call()
        error = np.abs(getattr(result, "coef", result) - expected).max(axis=1)
        if not np.quantile(error, 0.99) < np.finfo(dtype).eps ** 0.5 * 10:
            raise SystemExit(f"{name} disagrees with jaxtls at {n} rows and {p} regressors.")
    calls["read"] = functools.partial(baselines.sum_inputs, *device_arrays)
    calls["read"]()
    return time_interleaved(calls, round_count, LIBRARY_BASELINES) | first_call_times


def compare_speed(row_counts: list[int], regressor_counts: list[int], round_count: int) -> None:
    """Print the speedups (baseline time / jaxtls time) and first-call costs for each shape."""
    table = Table(
        *("fits x rows x regressors", "dtype", "jaxtls ms", "fastest baseline", "speedup"),
        *("via vmap", "from NumPy", "vs Numba", "first call s", "time / read", "first call / Gram"),
    )
    all_metrics = []
    for n, p, dtype in itertools.product(row_counts, regressor_counts, (np.float32, np.float64)):
        with jax.enable_x64(dtype is np.float64):
            times = measure_case(n, p, dtype, round_count)
        jax.clear_caches()
        fastest, jaxtls_time = min(LIBRARY_BASELINES, key=times.__getitem__), times["jaxtls"]
        host_baseline_time = min(times[name] for name in LIBRARY_BASELINES if "NumPy" in name)
        metrics = [
            times[fastest] / jaxtls_time,
            times[fastest] / times["vmap"],
            host_baseline_time / times["from NumPy"],
            times["Numba"] / jaxtls_time,
            times["first jaxtls"],
            jaxtls_time / times["read"],
            times["first jaxtls"] / times["first JAX Gram"],
        ]
        label = f"{choose_batch_size(n, p)} x {n} x {p}"
        table.print_row(label, dtype.__name__, 1e3 * jaxtls_time, fastest, *metrics)
        all_metrics.append(metrics)
    means = map(compute_geometric_mean, zip(*all_metrics, strict=True))
    table.print_row("geometric mean", "", "", "", *means)


def measure_scaling(round_count: int) -> None:
    """Print temporary memory, and the relative time for 10 times the fits or rows, in float32."""
    table = Table(
        *("fits x rows x regressors", "memory / input", "gradient memory / input"),
        *("10x fits", "10x rows"),
    )
    gradient = build_gradient(lambda X, y: tls(X, y).coef)
    for fit_count, n, p in ((100_003, 64, 1), (20_011, 256, 3), (5003, 512, 8)):
        shapes = {"base": (fit_count, n), "fits": (10 * fit_count, n), "rows": (fit_count, 10 * n)}
        inputs = {
            name: jax.device_put(simulate_batch(*shape, p, np.float32))
            for name, shape in shapes.items()
        }
        calls = {name: functools.partial(tls, *arrays) for name, arrays in inputs.items()}
        for call in calls.values():
            time_call(call)
        times = time_interleaved(calls, round_count)
        input_bytes = sum(array.nbytes for array in inputs["base"])
        memory_ratios = [
            measure_temp_bytes(function, *inputs["base"]) / input_bytes
            for function in (tls, gradient)
        ]
        time_ratios = [times[name] / times["base"] for name in ("fits", "rows")]
        table.print_row(f"{fit_count} x {n} x {p}", *memory_ratios, *time_ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[512, 128, 32])
    parser.add_argument("--regressors", type=int, nargs="+", default=[1, 3, 8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine())
    compare_speed(options.rows, options.regressors, options.rounds)
    measure_scaling(options.rounds)


if __name__ == "__main__":
    main()
