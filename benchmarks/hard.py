"""Benchmark `tls` on each kind of data, and its gradient, against Gram + eigh on clean data.

python -m benchmarks.hard
"""

import argparse
import functools

import jax
import numpy as np

from benchmarks.baselines import fit_jax_gram
from benchmarks.batches import tls
from benchmarks.data import DATA_KINDS, simulate_batch
from benchmarks.timing import (
    Table,
    build_gradient,
    compute_geometric_mean,
    describe_machine,
    time_call,
    time_interleaved,
)


def measure_speedups(n: int, p: int, dtype: str, include_gradient: bool) -> list[float]:
    """Return the speedup for each of `DATA_KINDS`, then that of the gradient on clean data."""
    shape = (8_000_000 // (n * (p + 1)) | 7, n, p)
    inputs = {kind: jax.device_put(simulate_batch(*shape, dtype, kind)) for kind in DATA_KINDS}
    calls = {kind: functools.partial(tls, *arrays) for kind, arrays in inputs.items()}
    calls["Gram"] = functools.partial(fit_jax_gram, *inputs["clean"])
    if include_gradient:
        functions = {"tls gradient": lambda X, y: tls(X, y).coef, "Gram gradient": fit_jax_gram}
        for name, compute_coef in functions.items():
            calls[name] = functools.partial(build_gradient(compute_coef), *inputs["clean"])
    for call in calls.values():
        time_call(call)
    times = time_interleaved(calls, round_count=3)
    return [
        *(times["Gram"] / times[kind] for kind in DATA_KINDS),
        times["Gram gradient"] / times["tls gradient"] if include_gradient else np.nan,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = "48 1 float32", "200 2 float64", "100 4 float32", "64 7 float64", "300 12 float32"
    parser.add_argument("--shapes", nargs="+", default=shapes, help="rows, regressors and dtype")
    parser.add_argument("--gradient", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print(describe_machine())
    table, speedups = Table("rows x regressors", *DATA_KINDS, "gradient"), []
    for n, p, dtype in map(str.split, options.shapes):
        with jax.enable_x64(dtype == "float64"):
            speedups.append(measure_speedups(int(n), int(p), dtype, options.gradient))
        table.print_row(f"{n} x {p}, {dtype}", *speedups[-1])
    table.print_row("geometric mean", *map(compute_geometric_mean, zip(*speedups, strict=True)))


if __name__ == "__main__":
    main()
