"""Benchmark a random sample of estimators, windows, interfaces and sizes, lowest speedup first.

python -m benchmarks.sweep --seed 7
python -m benchmarks.sweep --case "tls sliding grad float32 clean 30000 64 3"
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

import jaxtls
from benchmarks import baselines, loop_baselines
from benchmarks.cases import ESTIMATORS, Case, sample_cases
from benchmarks.data import simulate_batch
from benchmarks.rolling_baselines import build_dataframe, fit_polars_ds, fit_polars_ols
from benchmarks.selection_baselines import fit_numpy_pcr
from benchmarks.timing import (
    Table,
    build_gradient,
    compute_geometric_mean,
    describe_machine,
    time_call,
    time_interleaved,
)

_SCATTER_SOLVERS = {
    "tls": baselines.solve_tls,
    "ols": baselines.solve_ols,
    "pcr": baselines.solve_pcr,
    "truncated": baselines.solve_truncated_tls,
}
_LOOP_BASELINES = {
    "stepwise": loop_baselines.fit_statsmodels_stepwise,
    "wtls": lambda X, y: loop_baselines.fit_odrpack(X, y, 0 * X + 0.1, 0 * y + 0.1),
    "robust": loop_baselines.fit_statsmodels_rlm,
    "HAC": loop_baselines.fit_statsmodels_hac,
}
_HOST_INTERFACES = ("NumPy", "pandas", "xarray")


def build_jaxtls_call(case: Case, X: np.ndarray, y: np.ndarray) -> Callable[[], Any]:
    """Return a call that runs `case.estimator` on X and y through `case.interface`."""
    fit = ESTIMATORS[case.estimator]
    fit = functools.partial(fit, window=case.window) if case.window else fit
    is_shared = len(X) < len(y)
    match case.interface:
        case "NumPy":
            return functools.partial(fit, X, y)
        case "pandas":
            y_pandas = pd.DataFrame(y) if is_shared else pd.Series(y[0])
            return functools.partial(fit, pd.DataFrame(X[0]), y_pandas)
        case "xarray":
            X = xr.DataArray(X, dims=("site", "time", "band"))
            arrays = X[0] if is_shared else X, xr.DataArray(y, dims=("site", "time"))
            return lambda: jaxtls.xarray.fit(fit, *arrays, "time")["status"].data
        case "vmap":
            fit = jax.jit(jax.vmap(fit, (None if is_shared else 0, 0)))
            X = X[0] if is_shared else X
        case "grad":
            fit = build_gradient(lambda X, y, fit=fit: fit(X, y).filled(0).coef)
    return functools.partial(fit, *jax.device_put((X, y)))


def _fit_array_baseline(case: Case, xp: Any, X: Any, y: Any) -> Any:
    """Return the slopes for `case` from scatter matrices or a pseudoinverse, using module `xp`."""
    if case.layout == "shared" and case.estimator != "tls":
        return baselines.fit_shared_ols(xp, X, y)
    if case.layout == "shared":
        scatter = baselines.compute_shared_scatter(xp, X, y)
    elif case.window:
        window_size = case.row_count if case.layout == "sliding" else None
        decay = 0.5 ** (1 / case.row_count) if case.layout == "exponential" else 1
        scatter = baselines.compute_window_scatter(xp, X, y, window_size, decay)
    else:
        scatter = baselines.compute_scatter(xp, X, y)
    return _SCATTER_SOLVERS[case.estimator](xp, scatter)


def build_baseline_calls(case: Case, X: np.ndarray, y: np.ndarray) -> dict[str, tuple[Any, float]]:
    """Return `{name: (call, call_count)}`, where `call_count` calls would compute all the fits."""
    if fit_single := _LOOP_BASELINES.get(case.estimator):
        first_record = (array[0, : case.row_count].astype(float) for array in (X, y))
        call_count = y.size if case.window else len(y)
        return {"loop": (functools.partial(fit_single, *first_record), call_count)}
    if (case.estimator, case.layout) == ("pcr", "shared") and case.interface != "grad":
        return {"NumPy": (functools.partial(fit_numpy_pcr, X[0], y), 1)}
    fit_jax = functools.partial(_fit_array_baseline, case, jnp)
    fit_jax = build_gradient(fit_jax) if case.interface == "grad" else jax.jit(fit_jax)
    is_on_host = case.interface in _HOST_INTERFACES
    calls = {"JAX": functools.partial(fit_jax, *((X, y) if is_on_host else jax.device_put((X, y))))}
    if is_on_host and case.layout != "exponential":
        calls["NumPy"] = functools.partial(_fit_array_baseline, case, np, X, y)
    if (case.estimator, case.layout) == ("ols", "sliding") and case.interface != "grad":
        dataframe = build_dataframe(X.astype(float), y.astype(float))
        calls["polars-ols"] = functools.partial(fit_polars_ols, dataframe, case.row_count)
        calls["polars-ds"] = functools.partial(fit_polars_ds, dataframe, case.row_count)
    return {name: (call, 1) for name, call in calls.items()}


class Result(NamedTuple):
    """The timings of one case, against its fastest baseline."""

    speedup: float
    case: Case
    baseline_name: str
    jaxtls_ms: float
    baseline_ms: float
    read_write_ms: float  # A lower bound: the time to read the input and write the output.
    first_call_seconds: float


def measure_case(case: Case, round_count: int) -> Result:
    """Time `case`. The baselines get clean data, as they cannot handle gaps or constant columns."""
    simulate = functools.partial(
        simulate_batch, *case.shape, case.dtype, is_shared=case.layout == "shared"
    )
    clean_arrays = simulate()
    arrays = clean_arrays if case.data_kind == "clean" else simulate(kind=case.data_kind)
    jaxtls_call = build_jaxtls_call(case, *arrays)
    del arrays  # Free the host copy if the call holds device arrays.
    first_call_time = time_call(jaxtls_call)
    baseline_calls = build_baseline_calls(case, *clean_arrays)
    output_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(jaxtls_call()))

    @jax.jit
    def read_and_write(X: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
        return X.sum(), y.sum(), jnp.full(output_bytes // 4, y[0, 0], "f4")

    calls = {name: call for name, (call, _) in baseline_calls.items()}
    calls["read + write"] = functools.partial(read_and_write, *jax.device_put(clean_arrays))
    for call in calls.values():
        time_call(call)
    times = time_interleaved({"jaxtls": jaxtls_call} | calls, round_count, baseline_calls)
    baseline_time, baseline_name = min(
        (times[name] * call_count, name) for name, (_, call_count) in baseline_calls.items()
    )
    milliseconds = (1e3 * time for time in (times["jaxtls"], baseline_time, times["read + write"]))
    speedup = baseline_time / times["jaxtls"]
    return Result(speedup, case, baseline_name, *milliseconds, first_call_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument(
        "--case", type=Case.parse, nargs="+", help="run these instead of a random sample"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine())
    results = []
    for case in options.case or itertools.islice(sample_cases(options.seed), options.count):
        with jax.enable_x64(case.dtype == "float64"):
            results.append(measure_case(case, options.rounds))
        jax.clear_caches()
        print(f"{results[-1].speedup:8.2f}  {case}", file=sys.stderr, flush=True)
    table = Table(
        "call, interface, data, fits, rows and regressors".rjust(62),
        *("speedup", "baseline".rjust(10), "jaxtls ms", "baseline ms"),
        *("read + write ms", "first call s"),
    )
    for speedup, case, *other_fields in sorted(results):
        table.print_row(str(case), speedup, *other_fields)
    batch_speedups = [
        result.speedup
        for result in results
        if result.case.fit_count >= 1000 and result.baseline_name != "loop"
    ]
    if batch_speedups:
        mean = compute_geometric_mean(batch_speedups)
        print(f"\nGeometric mean {mean:.3g}, excluding single fits and loop baselines.")


if __name__ == "__main__":
    main()
