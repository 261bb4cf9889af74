"""Benchmark sliding windows and streams with every field computed.

python -m benchmarks.windows
"""

import argparse
import functools
import itertools

import jax
import numpy as np

import jaxtls
from benchmarks.baselines import fit_jax_cumsum
from benchmarks.batches import tls
from benchmarks.data import simulate_batch
from benchmarks.rolling_baselines import build_dataframe, fit_polars_ds, fit_polars_ols
from benchmarks.timing import (
    Table,
    compute_geometric_mean,
    describe_machine,
    measure_temp_bytes,
    time_call,
    time_interleaved,
)

# (series count, rows per series, window size)
LAYOUTS = ((1, 500_003, 256), (2003, 250, 40))


def check_agreement(calls: dict, p: int) -> None:
    """Exit if a baseline in `calls` disagrees with jaxtls on the last window of the last series."""
    tls_coef, ols_coef = (calls[name]().coef[-1, -1] for name in ("tls", "ols"))
    comparisons = {
        "cumsum + eigh": (calls["cumsum + eigh"]()[-1, -1], tls_coef),
        "polars-ols": (list(calls["polars-ols"]()[-1].values())[:p], ols_coef),
        "polars-ds": (calls["polars-ds"]()[-1]["coeffs"][:p], ols_coef),
    }
    for name, (actual, expected) in comparisons.items():
        if not np.allclose(actual, expected, 1e-5, 1e-5):
            raise SystemExit(f"{name} disagrees with jaxtls at {p} regressors.")


def compare_speed(regressor_counts: list[int], round_count: int) -> None:
    """Print the time per window and the speedups (baseline time / jaxtls time)."""
    table = Table(
        *("series x rows x regressors", "window", "tls ns", "vs cumsum + eigh", "ols ns"),
        *("vs polars", "from NumPy", "first call s", "memory / input"),
    )
    all_metrics = []
    for (series_count, n, window_size), p in itertools.product(LAYOUTS, regressor_counts):
        host_arrays = simulate_batch(series_count, n, p, np.float64)
        X, y = jax.device_put(host_arrays)
        dataframe = build_dataframe(*host_arrays)
        calls = {
            "tls": functools.partial(tls, X, y, window=window_size),
            "cumsum + eigh": functools.partial(fit_jax_cumsum, X, y, window_size),
            "ols": functools.partial(jaxtls.ols, X, y, window=window_size),
            "from NumPy": functools.partial(jaxtls.ols, *host_arrays, window=window_size),
            "polars-ols": functools.partial(fit_polars_ols, dataframe, window_size),
            "polars-ds": functools.partial(fit_polars_ds, dataframe, window_size),
        }
        first_call_time = time_call(calls["tls"])
        calls["from NumPy"]()
        check_agreement(calls, p)
        times = time_interleaved(calls, round_count)
        polars_time = min(times["polars-ols"], times["polars-ds"])
        temp_bytes = measure_temp_bytes(functools.partial(tls, window=window_size), X, y)
        metrics = [
            1e9 * times["tls"] / y.size,
            times["cumsum + eigh"] / times["tls"],
            1e9 * times["ols"] / y.size,
            polars_time / times["ols"],
            polars_time / times["from NumPy"],
            first_call_time,
            temp_bytes / (X.nbytes + y.nbytes),
        ]
        table.print_row(f"{series_count} x {n} x {p}", str(window_size), *metrics)
        all_metrics.append(metrics)
        jax.clear_caches()
    means = map(compute_geometric_mean, zip(*all_metrics, strict=True))
    table.print_row("geometric mean", "", *means)


def compare_window_sizes(round_count: int) -> None:
    """Print the time per window for two sizes, on which it should not depend, and by time."""
    X, y = jax.device_put(simulate_batch(1, 500_003, 3, np.float64))
    calls = {str(size): functools.partial(tls, X, y, window=size) for size in (300, 30_000)}
    seconds = np.random.default_rng(0).exponential(size=y.size).cumsum()
    time = np.datetime64("2026-01-01") + (1e9 * seconds).astype("m8[ns]")
    for size in "300s", "30000s":
        calls[size] = functools.partial(tls, X, y, window=size, time=time)
    for call in calls.values():
        time_call(call)
    table = Table("window, 3 regressors", "tls ns")
    for label, duration in time_interleaved(calls, round_count).items():
        table.print_row(label, 1e9 * duration / y.size)


def time_stream_updates(round_count: int) -> None:
    """Print the time of one jitted `forget` and `update_row`, without and with a `tls` fit."""

    def update_state(state: jaxtls.Covariance, x: jax.Array, y: jax.Array) -> jaxtls.Covariance:
        return state.forget(0.99).update_row(x, y)

    def update_and_fit(*arguments: jax.Array) -> tuple[jaxtls.Covariance, jaxtls.Fit]:
        state = update_state(*arguments)
        return state, tls(state)

    table = Table("channels, 3 regressors", "update µs", "update and tls µs")
    for channel_count in (1, 10_000):
        X, y = jax.device_put(simulate_batch(channel_count, 32, 3, np.float64))
        arguments = jaxtls.covariance(X, y), X[:, 0], y[:, 0]
        calls = {
            function.__name__: functools.partial(jax.jit(function), *arguments)
            for function in (update_state, update_and_fit)
        }
        for call in calls.values():
            time_call(call)
        times = time_interleaved(calls, round_count)
        table.print_row(str(channel_count), *(1e6 * time for time in times.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regressors", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine())
    with jax.enable_x64(True):
        compare_speed(options.regressors, options.rounds)
        compare_window_sizes(options.rounds)
        time_stream_updates(options.rounds)


if __name__ == "__main__":
    main()
