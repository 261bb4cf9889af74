"""Measure how time and memory scale, and fit a file 4 times the process's memory limit.

python -m benchmarks.scale                # needs Linux and 8 GB of disk space
python -m benchmarks.scale wide shapes    # only these tables

On a busy machine, set OPENBLAS_NUM_THREADS=1, because BLAS threads spin while they wait.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxtls
from benchmarks.timing import Table, describe_machine, time_call, time_interleaved

FILE_ROW_COUNT = 1_000_000_007
MEMORY_LIMIT_BYTES = 2 * 10**9
tls = functools.partial(jaxtls.tls, noise="equal")
# For each scaled dimension: the estimator, and the shape of X as a function of the scale factor.
WORKLOADS = {
    "channels": (tls, lambda scale: (10_000 * scale, 256, 3)),
    "rows": (tls, lambda scale: (1, 2_560_000 * scale, 3)),
    "windows": (functools.partial(tls, window=256), lambda scale: (1, 250_000 * scale, 3)),
}
# The rows and regressors of each wide record, and whether one regressor duplicates another.
WIDE_RECORDS = [
    (1000, 256, False),
    (4200, 1024, False),
    (2500, 2047, False),
    (2000, 512, True),
    (300, 512, False),
]
SHAPE_COUNT, SHAPE_STEP = 200, 40


def run_in_subprocess(function, *arguments):
    """Return `function(*arguments)`, evaluated in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def simulate_rows(row_count, p):
    """Return float32 X `(row_count, p)` and y, which repeat after a million rows."""
    signal, noise = np.random.default_rng(0).standard_normal(
        (2, min(row_count, 10**6), p + 1), np.float32
    )
    X, y = signal[:, :p] + noise[:, :p] / 10, signal[:, :p].sum(axis=1) + noise[:, p] / 10
    return np.resize(X, (row_count, p)), np.resize(y, row_count)


def read_memory_megabytes(field):
    """Return `field` of `/proc/self/status` in megabytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def measure_workload(name, scale):
    """Return the shape, input MB, seconds and extra peak MB of `WORKLOADS[name]` at `scale`."""
    estimator, get_shape = WORKLOADS[name]
    fit_count, n, p = get_shape(scale)
    X, y = simulate_rows(fit_count * n, p)
    call = functools.partial(estimator, X.reshape(fit_count, n, p), y.reshape(fit_count, n))
    initial_megabytes = read_memory_megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Reset the peak resident size, VmHWM.
    call()
    elapsed = min(time_call(call), time_call(call))
    extra_megabytes = read_memory_megabytes("VmHWM") - initial_megabytes
    return f"{fit_count} x {n} x {p}", (X.nbytes + y.nbytes) / 1e6, elapsed, extra_megabytes


def measure_out_of_core(path, shape):
    """Fit the file at `path` within `MEMORY_LIMIT_BYTES`.

    Return the GB/s from disk, from the page cache and from memory, then `count` and `coef`.
    """
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    X, y = (array[: np.prod(shape)].reshape(shape) for array in np.load(path, mmap_mode="r"))
    X, subset = X[..., None], slice(len(y) // 16)
    in_memory_arrays = np.array(X[subset]), np.array(y[subset])
    calls = {"memmap": lambda: tls(X, y), "memory": lambda: tls(*in_memory_arrays)}
    calls["memory"]()
    with open(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cold_time, times = time_call(calls["memmap"]), time_interleaved(calls, 2)
    gigabytes, fit = 2 * y.nbytes / 1e9, calls["memmap"]()
    rates = gigabytes / cold_time, gigabytes / times["memmap"], gigabytes / 16 / times["memory"]
    return *rates, fit.count, fit.coef


def measure_wide_record(row_count, p, is_collinear):
    """Return the minimum wall and CPU seconds of `ols`, and then those of `lstsq`."""
    X, y = (array.astype(np.float64) for array in simulate_rows(row_count, p))
    if is_collinear:
        X[:, 1] = X[:, 0]

    def time_solver(solve):
        start = time.process_time()
        return time_call(lambda: solve(X, y)), time.process_time() - start

    jaxtls.ols(X, y)
    rounds = [(*time_solver(jaxtls.ols), *time_solver(np.linalg.lstsq)) for _ in range(3)]
    return np.min(rounds, axis=0)


def measure_many_shapes(to_array, varies_rows):
    """Return the MB added since the first call, after every `SHAPE_STEP` batch shapes."""
    megabytes = []
    for index in range(SHAPE_COUNT):
        fit_count, n = 20 + index, 50 + varies_rows * index
        X, y = simulate_rows(fit_count * n, 1)
        arrays = map(to_array, (X.reshape(fit_count, n, 1), y.reshape(fit_count, n)))
        jax.block_until_ready(jaxtls.ols(*arrays))
        megabytes.append(read_memory_megabytes("VmRSS"))
    return [value - megabytes[0] for value in megabytes[SHAPE_STEP - 1 :: SHAPE_STEP]]


def print_wide_records():
    table = Table("rows x regressors", "ols s", "ols CPU s", "lstsq s", "lstsq CPU s")
    for n, p, is_collinear in WIDE_RECORDS:
        name = f"{n} x {p}" + ", collinear" * is_collinear
        table.print_row(name, *measure_wide_record(n, p, is_collinear))


def print_many_shapes():
    counts = range(SHAPE_STEP, SHAPE_COUNT + 1, SHAPE_STEP)
    table = Table("extra MB after shapes", *map(str, counts))
    for name, *arguments in ("NumPy, fits", np.asarray, False), ("JAX, both", jax.device_put, True):
        table.print_row(name, *run_in_subprocess(measure_many_shapes, *arguments))


def print_workloads():
    table = Table("scaled", "fits x rows x regressors", "input MB", "seconds", "extra memory MB")
    for name in WORKLOADS:
        for scale in 1, 10, 100:
            table.print_row(name, *run_in_subprocess(measure_workload, name, scale))


def print_out_of_core():
    table = Table("8 GB file, 2 GB limit", "disk GB/s", "cached GB/s", "in memory GB/s")
    X, y = simulate_rows(10**6, 1)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "rows.npy"
        memmap = np.lib.format.open_memmap(path, "w+", np.float32, (2, FILE_ROW_COUNT))
        for start in range(0, FILE_ROW_COUNT, 10**6):
            memmap[:, start : start + 10**6] = np.stack([X[:, 0], y])[:, : FILE_ROW_COUNT - start]
        memmap.flush()
        del memmap
        for shape in (FILE_ROW_COUNT // 1000, 1000), (FILE_ROW_COUNT,):
            *rates, row_count, coef = run_in_subprocess(measure_out_of_core, path, shape)
            table.print_row(" x ".join(map(str, shape)), *rates)
    error = abs(coef / tls(X.astype(float), y.astype(float)).coef - 1).item()
    print(f"\nSingle fit: count {row_count}, relative slope error {error:.1g}.")


def main():
    tables = {
        "workloads": print_workloads,
        "file": print_out_of_core,
        "wide": print_wide_records,
        "shapes": print_many_shapes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=tables, help="by default, all of them")
    names = parser.parse_args().tables or tables
    print(describe_machine())
    for name in names:
        tables[name]()


if __name__ == "__main__":
    main()
