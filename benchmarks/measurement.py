"""Benchmark `wtls`, `robust=True`, `HAC` and complex data against loops over single fits.

python -m benchmarks.measurement
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxtls
from benchmarks.loop_baselines import fit_odrpack, fit_statsmodels_hac, fit_statsmodels_rlm
from benchmarks.timing import Table, describe_machine, time_interleaved

FIT_COUNT = 10_000
SHAPES = [(30, 1), (100, 2), (256, 3), (200, 5)]
# A loop baseline is timed on this many fits, and the time is extrapolated to FIT_COUNT.
LOOP_FIT_COUNT = 40


def simulate_heteroscedastic(rng, fit_count, n, p, noise_rms):
    """Return `(X, y, x_std, y_std)` for unit-variance regressors with heteroscedastic noise.

    The noise standard deviations span a factor of 4 and have root mean square `noise_rms`.
    """
    std = 4 ** rng.uniform(size=(fit_count, n, p + 1))
    std *= noise_rms / np.sqrt(np.mean(std**2))
    signal, coef = rng.normal(size=(fit_count, n, p)), np.resize([1, -0.5, 2], p)
    Z = np.dstack([signal, signal @ coef + 1]) + std * rng.normal(size=std.shape)
    return tuple(map(np.ascontiguousarray, (Z[..., :p], Z[..., p], std[..., :p], std[..., p])))


def compare_estimator(table, label, estimator, baseline, plain_estimator, *arrays):
    """Print the time per fit of `estimator` and its speedups over a loop of `baseline` calls.

    The last column is its time relative to `plain_estimator`. `baseline` may be None.
    """
    device_arrays = [jnp.asarray(array) for array in arrays]
    calls = {
        "direct": lambda: estimator(*device_arrays),
        "jit": functools.partial(jax.jit(estimator), *device_arrays),
        "from NumPy": lambda: estimator(*arrays),
        "plain": lambda: plain_estimator(*device_arrays[:2]),
    }

    def run_loop():
        for i in range(LOOP_FIT_COUNT):
            baseline(*(array[i] for array in arrays))

    if baseline:
        calls["loop"] = run_loop
    jax.block_until_ready([call() for call in calls.values()])
    times = time_interleaved(calls, round_count=3)
    loop_time = times.get("loop", np.nan) / LOOP_FIT_COUNT * FIT_COUNT
    speedups = (loop_time / times[name] for name in ("direct", "jit", "from NumPy"))
    microseconds_per_fit = (1e6 / FIT_COUNT * time for time in (times["direct"], loop_time))
    table.print_row(label, *microseconds_per_fit, *speedups, times["direct"] / times["plain"])


def main():
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    rng, tls = np.random.default_rng(0), functools.partial(jaxtls.tls, noise="equal")
    header = "µs per fit", "loop µs", "speedup", "under jit", "from NumPy", "time / plain fit"

    def wtls(X, y, x_std, y_std):
        return jaxtls.wtls(X, y, x_std=x_std, y_std=y_std)

    table = Table("wtls: rows x p, noise", *header)
    for (n, p), noise_rms in [*((shape, 0.1) for shape in SHAPES), (SHAPES[1], 0.7)]:
        arrays = simulate_heteroscedastic(rng, FIT_COUNT, n, p, noise_rms)
        compare_estimator(table, f"{n} x {p}, {noise_rms}", wtls, fit_odrpack, tls, *arrays)

    table = Table("10% outliers: rows x p", *header)
    robust_ols, robust_tls = (functools.partial(fit, robust=True) for fit in (jaxtls.ols, tls))
    for n, p in SHAPES:
        X, y, *_ = simulate_heteroscedastic(rng, FIT_COUNT, n, p, 0.1)
        y += 10 * rng.normal(size=y.shape) * (rng.uniform(size=y.shape) < 0.1)
        label = f"ols {n} x {p}"
        compare_estimator(table, label, robust_ols, fit_statsmodels_rlm, jaxtls.ols, X, y)
    compare_estimator(table, f"tls {n} x {p}", robust_tls, None, tls, X, y)

    table = Table("256 x 3", *header)
    X, y, *_ = simulate_heteroscedastic(rng, FIT_COUNT, 256, 3, 0.1)
    for hac, baseline in (jaxtls.HAC(4), fit_statsmodels_hac), (jaxtls.HAC(), None):
        hac_ols = functools.partial(jaxtls.ols, stderr=hac)
        compare_estimator(table, f"ols, HAC({hac.lags or ''})", hac_ols, baseline, jaxtls.ols, X, y)
    X, y = X + 1j * X[::-1], y + 1j * y[::-1]
    real_arrays = [jnp.asarray(array.real) for array in (X, y)]

    def compute_svd(X, y):
        Z = np.column_stack([X, y])
        return np.linalg.svd(Z - Z.mean(axis=0), full_matrices=False)

    compare_estimator(table, "complex tls", tls, compute_svd, lambda *_: tls(*real_arrays), X, y)


if __name__ == "__main__":
    main()
