"""Benchmark `pcr`, `stepwise` and truncated `tls`: `python -m benchmarks.selection`."""

import argparse
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

import jaxtls
from benchmarks.loop_baselines import fit_statsmodels_stepwise
from benchmarks.selection_baselines import fit_jax_pcr, fit_jax_truncated_tls, fit_numpy_pcr
from benchmarks.timing import Table, compute_geometric_mean, describe_machine, time_interleaved


def simulate_low_rank(fit_count: int, n: int, p: int, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Return X and y that mix `(p + 1) // 2` unit-variance signals, with noise of 0.1."""
    rng, rank = np.random.default_rng(0), (p + 1) // 2
    signals = rng.standard_normal((fit_count, n, rank), dtype)
    Z = signals @ rng.standard_normal((fit_count, rank, p + 1), dtype) + 1
    Z += 0.1 * rng.standard_normal(Z.shape, dtype)
    return Z[..., :p].copy(), Z[..., p].copy()


def check_and_time(calls: Mapping[str, Callable[[], Any]], round_count: int) -> dict[str, float]:
    """Check the coefficients of `calls` against the first call, and return the times in seconds.

    Calls whose names start with "other" compute something else and are not checked.
    """
    results = {name: call() for name, call in calls.items()}
    expected, *coefs = (np.asarray(getattr(result, "coef", result)) for result in results.values())
    for name, coef in zip(list(calls)[1:], coefs, strict=True):
        if not name.startswith("other") and not np.median(np.abs(coef - expected)) < 1e-3:
            raise SystemExit(f"{name} disagrees with jaxtls.")
    times = time_interleaved(calls, round_count)
    jax.clear_caches()
    return times


def compare_shared(round_count: int) -> None:
    """Print the speedups over NumPy PCR for a shared design, in float64."""
    table = Table(
        *("channels x rows x regressors", "noise", "pcr ms", "speedup", "under jit"),
        *("coef only", "from NumPy", "ols", "time / matmul", "gaps / no gaps"),
    )
    rng = np.random.default_rng(0)
    shapes = [(50_000, 512, 24), (50_000, 128, 6), (10_000, 1000, 100), (4000, 2000, 400)]
    for (fit_count, n, p), noise_std in [(shapes[0], 2.0), *((shape, 0.1) for shape in shapes)]:
        X = rng.normal(size=(n, p))
        coef = rng.normal(size=(fit_count, p)) * (rng.uniform(size=(fit_count, p)) < 4 / p)
        y = coef @ X.T + 1 + noise_std * rng.normal(size=(fit_count, n))
        y_with_gaps = y.copy()
        y_with_gaps[rng.choice(fit_count, fit_count // 1000), 5] = np.nan
        device_arrays, y_with_gaps = jax.device_put(((X, y), y_with_gaps))
        calls = {
            "pcr": functools.partial(jaxtls.pcr, *device_arrays),
            "baseline": functools.partial(fit_numpy_pcr, X, y),
            "jit": functools.partial(jax.jit(jaxtls.pcr), *device_arrays),
            "coef": functools.partial(jax.jit(lambda X, y: jaxtls.pcr(X, y).coef), *device_arrays),
            "from NumPy": functools.partial(jaxtls.pcr, X, y),
            "other ols": functools.partial(jaxtls.ols, *device_arrays),
            "other matmul": functools.partial(np.matmul, y, X),
            "other gaps": functools.partial(jaxtls.pcr, device_arrays[0], y_with_gaps),
        }
        times = check_and_time(calls, round_count)
        names = "pcr", "jit", "coef", "from NumPy", "other ols"
        table.print_row(
            *(f"{fit_count} x {n} x {p}", noise_std, 1e3 * times["pcr"]),
            *(times["baseline"] / times[name] for name in names),
            *(times["pcr"] / times["other matmul"], times["other gaps"] / times["pcr"]),
        )


def compare_separate(round_count: int) -> None:
    """Print the speedups over a batched SVD in JAX, with a separate design for each fit."""
    table = Table(
        *("fits x rows x regressors", "dtype", "pcr µs", "speedup", "under jit"),
        *("tls µs", "speedup", "under jit"),
    )
    cases = [(n, p, np.float64) for p in (3, 8, 16) for n in (64, 256)]
    cases += [(128, p, np.float32) for p in (4, 12)]
    cases += [(500, 100, np.float64), (1000, 400, np.float64)]
    all_metrics = []
    for n, p, dtype in cases:
        fit_count, metrics = (4_000_000 // (n * (p + 1))) | 1, []
        with jax.enable_x64(dtype is np.float64):
            arrays = jax.device_put(simulate_low_rank(fit_count, n, p, dtype))
            for estimator, baseline in (
                (jaxtls.pcr, fit_jax_pcr),
                (
                    functools.partial(jaxtls.tls, noise="equal", alpha=0.01),
                    functools.partial(fit_jax_truncated_tls, rank=(p + 1) // 2),
                ),
            ):
                functions = {"direct": estimator, "jit": jax.jit(estimator), "baseline": baseline}
                calls = {name: functools.partial(fit, *arrays) for name, fit in functions.items()}
                times = check_and_time(calls, round_count)
                metrics += [1e6 * times["direct"] / fit_count]
                metrics += [times["baseline"] / times[name] for name in ("direct", "jit")]
        table.print_row(f"{fit_count} x {n} x {p}", dtype.__name__, *metrics)
        if p <= 16:
            all_metrics.append(metrics)
    means = map(compute_geometric_mean, zip(*all_metrics, strict=True))
    table.print_row("geometric mean, p <= 16", "", *means)


def compare_stepwise(round_count: int) -> None:
    """Print the speedups of `stepwise` on float64 NumPy arrays over a statsmodels loop.

    The loop is timed on at most 5 fits, and is skipped at 400 regressors.
    """
    table = Table("fits x rows x regressors", "stepwise µs", "vs statsmodels")
    for fit_count, n, p in (
        (20_001, 64, 3),
        (5001, 128, 8),
        (2001, 256, 16),
        (65, 500, 100),
        (9, 1000, 400),
    ):
        X, y = simulate_low_rank(fit_count, n, p, np.float64)
        calls = {"jaxtls": functools.partial(jaxtls.stepwise, X, y)}
        expected, loop_count = calls["jaxtls"]().coef, 5 if p <= 16 else 1
        if p <= 100:
            calls["loop"] = lambda X=X[:loop_count], y=y[:loop_count]: list(
                map(fit_statsmodels_stepwise, X, y, strict=True)
            )
            np.testing.assert_allclose(calls["loop"](), expected[:loop_count], atol=1e-8)
        times = time_interleaved(calls, round_count if p <= 16 else 1)
        time_per_fit = times["jaxtls"] / fit_count
        speedup = times["loop"] / loop_count / time_per_fit if "loop" in times else ""
        table.print_row(f"{fit_count} x {n} x {p}", 1e6 * time_per_fit, speedup)


def main() -> None:
    suites = {"shared": compare_shared, "separate": compare_separate, "stepwise": compare_stepwise}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    for name in options.parts:
        suites[name](options.rounds)


if __name__ == "__main__":
    main()
