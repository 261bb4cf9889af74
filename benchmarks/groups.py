"""Benchmark grouped `ols` on a long table, with every field computed. It needs Linux.

python -m benchmarks.groups
"""

import argparse
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import polars_ols

import jaxtls
from benchmarks.data import simulate_batch
from benchmarks.timing import Table, describe_machine, time_interleaved


def measure_peak_bytes(call: Callable[[], Any]) -> int:
    """Return the peak resident memory that `call()` adds."""

    def read_peak_bytes() -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak to the current usage.
    initial_bytes = read_peak_bytes()
    call()
    return read_peak_bytes() - initial_bytes


def solve_group(rows: pd.DataFrame) -> np.ndarray:
    """Return the coefficients and the intercept of the last column of `rows` on the others."""
    values = rows.to_numpy()
    return np.linalg.lstsq(np.column_stack([values[:, :-1], np.ones(len(rows))]), values[:, -1])[0]


def compare_speed(X: np.ndarray, y: np.ndarray, by: np.ndarray, round_count: int) -> list[float]:
    """Return the time of jaxtls, its speedups over polars and pandas, and its relative memory."""
    columns = {f"x{i}": X[:, i] for i in range(X.shape[1])}
    polars_table = pl.DataFrame({**columns, "y": y, "by": by})
    pandas_table = pd.DataFrame({**columns, "y": y, "by": by})
    expression = polars_ols.compute_least_squares(
        "y", *columns, add_intercept=True, mode="coefficients"
    )
    calls = {
        "jaxtls": functools.partial(jaxtls.ols, X, y, by=by),
        "polars": functools.partial(polars_table.select, expression.over("by")),
        "pandas": lambda: pandas_table.groupby("by").apply(solve_group),
    }
    fit, expected = calls["jaxtls"](), np.stack(calls["pandas"]().tolist())
    if not np.allclose(fit.coef[fit.ok], expected[fit.ok, :-1], 1e-8, 1e-8):
        raise SystemExit("pandas disagrees with jaxtls.")
    peak_bytes = measure_peak_bytes(calls["jaxtls"])
    times = time_interleaved(calls, round_count)
    speedups = (times[name] / times["jaxtls"] for name in ("polars", "pandas"))
    return [times["jaxtls"], *speedups, peak_bytes / (X.nbytes + y.nbytes + by.nbytes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--groups", type=int, default=10**4)
    parser.add_argument("--regressors", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine())
    rng = np.random.default_rng(0)
    shares = rng.lognormal(size=options.groups)
    by = np.repeat(np.arange(options.groups), rng.multinomial(options.rows, shares / shares.sum()))
    (X,), (y,) = simulate_batch(1, options.rows, options.regressors, np.float64)
    table = Table("rows of a group", "seconds", "vs polars-ols", "vs pandas", "memory / input")
    for name, labels in ("adjacent", by), ("shuffled", rng.permutation(by)):
        table.print_row(name, *compare_speed(X, y, labels, options.rounds))


if __name__ == "__main__":
    main()
