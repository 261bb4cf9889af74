"""Check jaxtls on a GPU against the NumPy reference, and time it against other libraries.

python -m benchmarks.gpu                                 # at most 8 minutes on 16 CPU cores
python -m benchmarks.gpu --cases 256x3 --no-baselines
python -m benchmarks.gpu --small --cases ols             # smoke test on a CPU

The exit status is 1 if a case differs from the reference, raises an exception or is not run.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback

# JAX must not preallocate the GPU memory, which it shares with the worker processes (they inherit
# this variable), PyTorch and CuPy.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_baselines import compile_jax_baselines, time_baselines
from benchmarks.gpu_cases import CASES, FUNCTIONS, Case, check_result, simulate_inputs
from benchmarks.timing import (
    Table,
    compute_geometric_mean,
    describe_machine,
    time_call,
    time_interleaved,
)

# Compilation is abandoned after COMPILE_TIMEOUT_SECONDS, and nothing starts after DEADLINE_SECONDS.
COMPILE_TIMEOUT_SECONDS, DEADLINE_SECONDS = 270, 440
# The limit for all baselines together.
BASELINE_TIMEOUT_SECONDS = 120


def enable_compilation_cache(directory: str) -> None:
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def lower_case(case: Case, fit_count: int) -> jax.stages.Lowered:
    """Lower the jaxtls call of `case` without allocating its inputs."""
    jax.clear_caches()  # The program, and so its cache key, must not depend on earlier cases.
    with jax.enable_x64(case.dtype == "float64"):
        inputs = simulate_inputs.eval_shape(0, case, fit_count)
        specs = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs)
        return jax.jit(FUNCTIONS[case.workload]).lower(*specs)


def compile_case(case: Case, fit_count: int) -> float:
    """Add the jaxtls call of `case` to the cache, and return the seconds to lower and compile."""
    start = time.perf_counter()
    with jax.enable_x64(case.dtype == "float64"):
        lower_case(case, fit_count).compile()
    return time.perf_counter() - start


def compile_auxiliary_programs(case: Case, fit_count: int, include_baselines: bool) -> None:
    """Add the simulation of `case`, and optionally its JAX baselines, to the cache."""
    with jax.enable_x64(case.dtype == "float64"):
        simulate_inputs.lower(0, case, fit_count).compile()
        if include_baselines and case.scenario == "clean":
            compile_jax_baselines(case, fit_count)


def compile_in_parallel(
    fit_counts: dict[Case, int], cache_directory: str, include_baselines: bool
) -> dict[Case, tuple[jax.stages.Lowered, float]]:
    """Fill the cache from worker processes, and return each lowered case and its compile seconds.

    A case that raises an exception or exceeds the timeout is reported on stderr and omitted.
    """
    deadline = time.monotonic() + COMPILE_TIMEOUT_SECONDS
    process_count = max(min((os.process_cpu_count() or 1) - 1, 2 * len(fit_counts)), 1)
    context = multiprocessing.get_context("spawn")
    lowered_cases, programs = {}, {}
    with context.Pool(process_count, enable_compilation_cache, (cache_directory,)) as pool:
        # Cases with more regressors take longer to compile, so they start first.
        tasks = {
            case: pool.apply_async(compile_case, (case, fit_counts[case]))
            for case in sorted(fit_counts, key=lambda case: -case.regressor_count)
        }
        auxiliary_tasks = [
            pool.apply_async(compile_auxiliary_programs, (case, fit_count, include_baselines))
            for case, fit_count in fit_counts.items()
        ]
        # The cache does not store traces, so this process lowers the cases while it waits.
        for case, fit_count in fit_counts.items():
            try:
                if time.monotonic() < deadline:
                    lowered_cases[case] = lower_case(case, fit_count)
            except Exception:
                print(f"{case.name}: lowering failed\n{traceback.format_exc()}", file=sys.stderr)
        for case, lowered in lowered_cases.items():
            try:
                programs[case] = lowered, tasks[case].get(max(deadline - time.monotonic(), 0))
            except Exception as error:
                print(f"{case.name}: compilation failed with {error!r:.500}", file=sys.stderr)
        for task in auxiliary_tasks:
            task.wait(max(deadline - time.monotonic(), 0))
    return programs


def measure_copy_bandwidth(byte_count: int) -> float:
    """Return the bytes per second that an elementwise kernel reads and writes."""
    buffer = jnp.ones(byte_count // 4, np.float32)
    copy_buffer = functools.partial(jax.jit(lambda array: array + 1), buffer)
    time_call(copy_buffer)
    return 2 * byte_count / time_interleaved({"copy": copy_buffer}, 3)["copy"]


def run_cases(
    fit_counts: dict[Case, int],
    programs: dict[Case, tuple[jax.stages.Lowered, float]],
    bandwidth: float,
    deadline: float,
) -> dict[Case, float]:
    """Check, time and print each case. Return the seconds of those that match the reference."""
    header = "fits", "jaxtls ms", "share of bandwidth", "compile s", "cache load s", "max error"
    table, times = Table("case".rjust(30), *header, "check"), {}
    for case, fit_count in fit_counts.items():
        if case not in programs or time.monotonic() > deadline:
            table.print_row(case.name, fit_count, *["-"] * 5, "NOT RUN")
            continue
        lowered, compile_seconds = programs[case]
        try:
            with jax.enable_x64(case.dtype == "float64"):
                start = time.perf_counter()
                executable = lowered.compile()
                load_seconds = time.perf_counter() - start
                inputs = simulate_inputs(0, case, fit_count)
                call = functools.partial(executable, *inputs)
                result = call()
                max_error, mismatches = check_result(case, inputs, result)
                seconds = time_interleaved({"jaxtls": call}, 3)["jaxtls"]
        except Exception:
            traceback.print_exc()
            table.print_row(case.name, fit_count, *["-"] * 5, "EXCEPTION")
            continue
        io_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((inputs, result)))
        table.print_row(
            *(case.name, fit_count, 1e3 * seconds, f"{io_bytes / seconds / bandwidth:.1%}"),
            *(compile_seconds, load_seconds, f"{max_error:.1e}"),
            f"MISMATCH in {', '.join(mismatches)}" if mismatches else "ok",
        )
        if not mismatches:
            times[case] = seconds
    return times


def run_baselines(fit_counts: dict[Case, int], times: dict[Case, float], deadline: float) -> None:
    """Print the speedup over the fastest baseline of each clean case in `times`."""
    table, speedups = Table("case".rjust(30), "fastest baseline", "speedup", "baselines, ms"), []
    for case in (case for case in times if case.scenario == "clean"):
        baseline_times = {}
        try:
            if time.monotonic() < deadline:
                with jax.enable_x64(case.dtype == "float64"):
                    X, y = simulate_inputs(0, case, fit_counts[case])
                    baseline_times = time_baselines(case, X, y, deadline)
        except Exception as error:  # A failed baseline can invalidate the CUDA context.
            print(f"{case.name}: the baselines raised {error!r:.200}", file=sys.stderr)
        if not baseline_times:
            table.print_row(case.name, "not run", "-", "-")
            continue
        fastest = min(baseline_times, key=baseline_times.__getitem__)
        speedups.append(baseline_times[fastest] / times[case])
        details = ", ".join(f"{name} {1e3 * value:.1f}" for name, value in baseline_times.items())
        table.print_row(case.name, fastest, speedups[-1], details)
    if speedups:
        print(f"\nGeometric mean of the speedups: {compute_geometric_mean(speedups):.3g}.")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--small", action="store_true", help="use 1 MiB of data instead of 1 GiB")
    parser.add_argument(
        "--cases", nargs="+", default=[""], metavar="SUBSTRING", help="select cases by name"
    )
    parser.add_argument("--no-baselines", action="store_true", help="run only jaxtls")
    arguments = parser.parse_args()
    byte_count = 1 << (20 if arguments.small else 30)
    fit_counts = {
        case: case.count_fits(byte_count)
        for case in CASES
        if any(substring in case.name for substring in arguments.cases)
    }
    if not fit_counts:
        parser.error(f"--cases matches none of: {', '.join(case.name for case in CASES)}")

    start = time.monotonic()
    deadline = start + DEADLINE_SECONDS
    with tempfile.TemporaryDirectory() as cache_directory:
        enable_compilation_cache(cache_directory)
        bandwidth = measure_copy_bandwidth(byte_count)
        print(f"{describe_machine()}. Copy bandwidth (read + write): {bandwidth / 1e9:.0f} GB/s.")
        programs = compile_in_parallel(fit_counts, cache_directory, not arguments.no_baselines)
        print(f"Compiled {len(programs)} cases in {time.monotonic() - start:.0f} s.", flush=True)
        times = run_cases(fit_counts, programs, bandwidth, deadline)
        # The baselines run last, so that a failure in one cannot affect the results of jaxtls.
        if not arguments.no_baselines:
            baseline_deadline = min(deadline, time.monotonic() + BASELINE_TIMEOUT_SECONDS)
            run_baselines(fit_counts, times, baseline_deadline)
    print(f"\n{len(times)} of {len(fit_counts)} cases passed, in {time.monotonic() - start:.0f} s.")
    return int(len(times) < len(fit_counts))


if __name__ == "__main__":
    sys.exit(main())
