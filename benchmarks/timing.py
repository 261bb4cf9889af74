"""Timing utilities and Markdown output shared by the benchmarks."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

# Within a round, a call is repeated until its total time reaches this many seconds.
_MIN_ROUND_SECONDS = 0.05
# A baseline this many times slower than the fastest baseline is skipped in later rounds.
_MAX_SLOWDOWN = 3


def time_call(call: Callable[[], Any]) -> float:
    """Return the wall time of `call()` in seconds, including its asynchronous work."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def time_interleaved(
    calls: Mapping[str, Callable[[], Any]], round_count: int, baseline_names: Iterable[str] = ()
) -> dict[str, float]:
    """Return the median time in seconds of each of `calls`, which must already be compiled.

    Each round runs every call, so that background load affects all of them equally. Slow calls
    among `baseline_names` are skipped in later rounds.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    active_calls = dict(calls)
    for _ in range(round_count):
        for name, call in active_calls.items():
            samples = [time_call(call)]
            while sum(samples) < _MIN_ROUND_SECONDS:
                samples.append(time_call(call))
            times[name].append(float(np.median(samples)))
        min_times = {name: min(times[name]) for name in baseline_names}
        active_calls = {
            name: call
            for name, call in active_calls.items()
            if name not in min_times or min_times[name] < _MAX_SLOWDOWN * min(min_times.values())
        }
    return {name: float(np.median(values)) for name, values in times.items()}


def build_gradient(compute_coef: Callable[..., Any]) -> Callable[..., Any]:
    """Return the jitted gradient of `sum(compute_coef(X, y) ** 2)` with respect to X and y.

    The square makes the backward pass depend on the result of the forward pass.
    """
    return jax.jit(jax.grad(lambda X, y: (compute_coef(X, y) ** 2).sum(), (0, 1)))


def measure_temp_bytes(function: Callable[..., Any], *arguments: Any) -> int:
    """Return the bytes that XLA allocates for `function`, excluding arguments and results."""
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def compute_geometric_mean(values: Iterable[float]) -> float:
    """Return the geometric mean of the positive `values`."""
    return float(np.exp(np.mean(np.log(list(values)))))


def describe_machine() -> str:
    """Return a one-line description of the hardware and the library versions."""
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"Python {platform.python_version()}, JAX {jax.__version__}, NumPy {np.__version__}"
    )


class Table:
    """A Markdown table that is printed one row at a time."""

    def __init__(self, *header: str) -> None:
        self._widths = [max(len(name), 6) for name in header]
        self._widths[0] = max(self._widths[0], 24)
        print()
        self.print_row(*header)
        self.print_row(*("-" * width for width in self._widths))

    def print_row(self, *cells: str | float) -> None:
        """Print `cells`, with numbers below 100 rounded to 3 digits and the others to integers."""
        texts = (c if isinstance(c, str) else f"{c:.0f}" if c >= 100 else f"{c:.3g}" for c in cells)
        print("|", " | ".join(map(str.rjust, texts, self._widths, strict=True)), "|", flush=True)
