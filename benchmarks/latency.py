"""Measure the latency of one small NumPy fit: warm, on the first call, and over many lengths.

python -m benchmarks.latency
"""

import functools

import jax
import numpy as np
import statsmodels.api as sm

import jaxtls
from benchmarks.baselines import fit_jax_gram
from benchmarks.batches import tls
from benchmarks.data import simulate_batch
from benchmarks.timing import Table, describe_machine, time_call, time_interleaved


def main() -> None:
    print(describe_machine())
    # Exclude the compiler's one-time initialization from the first-call times.
    time_call(functools.partial(jax.jit(lambda a: a + 1), np.ones(3)))
    table = Table(
        *("rows x regressors", "call", "warm µs", "time / statsmodels"),
        *("first call s", "first call / Gram"),
    )
    for n, p in (50, 1), (200, 3), (1000, 8):
        X, y = simulate_batch(1, n, p, np.float64)
        with jax.enable_x64(True):
            gram_first_time = time_call(functools.partial(fit_jax_gram, X, y))
        estimators = {"tls": tls, "ols": jaxtls.ols}
        calls = {name: functools.partial(fit, X[0], y[0]) for name, fit in estimators.items()}
        first_times = {name: time_call(call) for name, call in calls.items()}
        design = sm.add_constant(X[0])
        calls["statsmodels"] = lambda X=design, y=y[0]: sm.OLS(y, X).fit().bse
        times = time_interleaved(calls, 9)
        for name in estimators:
            table.print_row(
                *(f"{n} x {p}", name, 1e6 * times[name], times[name] / times["statsmodels"]),
                *(first_times[name], first_times[name] / gram_first_time),
            )

    X, y = simulate_batch(1, 1000, 2, np.float64)
    table = Table("lengths", "calls", "seconds")
    row_counts = range(20, 1000, 5)
    elapsed = time_call(lambda: [tls(X[0, :n], y[0, :n]) for n in row_counts])
    table.print_row(f"{row_counts[0]} to {row_counts[-1]} rows", len(row_counts), elapsed)


if __name__ == "__main__":
    main()
