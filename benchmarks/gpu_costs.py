"""Print the modelled costs of jaxtls on an H100, and their budgets. No GPU is needed.

python -m benchmarks.gpu_costs                    # 15 to 60 CPU seconds for each case
python -m benchmarks.gpu_costs --cases ols 32x3

The exit status is 1 if a case exceeds its budget. See `benchmarks.gpu_cost_model` for the model.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxtls
from benchmarks.gpu_cost_model import CostReport, configure_jax, estimate_costs, has_cuda_plugin
from benchmarks.timing import Table

RECORD_BYTES = 1 << 30  # of X and y together


class Budget(NamedTuple):
    """Upper bounds on the `CostReport` attributes of the same names."""

    launch_count: int
    host_sync_count: int
    traffic_ratio: float

    def list_violations(self, report: CostReport) -> list[str]:
        """Return a description of each cost in `report` that exceeds its bound."""
        return [
            f"{name} {getattr(report, name):.4g} > {bound}"
            for name, bound in self._asdict().items()
            if getattr(report, name) > bound
        ]


DEFAULT_BUDGET = Budget(40, 3, 2)  # up to 8 regressors, at 256 rows or more
SHORT_RECORD_BUDGET = Budget(40, 3, 4)  # up to 8 regressors, at 32 rows
WIDE_MODEL_BUDGET = Budget(300, 3, 10)  # 16 and 32 regressors, at 512 rows
GRADIENT_BUDGET = Budget(100, 6, 4)  # up to 8 regressors
SLIDING_BUDGET = Budget(200, 4, 30)  # up to 4 regressors, for any window
CUMULATIVE_BUDGET = Budget(300, 4, 30)  # expanding and exponential windows

fit_tls = functools.partial(jaxtls.tls, noise="equal")

WORKLOADS: dict[str, Callable[..., Any]] = {
    "tls": fit_tls,
    "ols": jaxtls.ols,
    "covariance": jaxtls.covariance,
    "tls-cov": functools.partial(fit_tls, cov=True),
    "tls-weights": lambda X, y, weights: fit_tls(X, y, weights=weights),
    "tls-standardize": functools.partial(jaxtls.tls, noise="standardize"),
    "tls-noise-std": lambda X, y, std: jaxtls.tls(X, y, noise=std),
    "tls-correlated": lambda X, y, matrix: jaxtls.tls(X, y, noise=jaxtls.Correlated(matrix)),
}
WINDOW_WORKLOADS: dict[str, Callable[..., Any]] = {
    "sliding-64": functools.partial(fit_tls, window=64),
    "sliding-30000": functools.partial(fit_tls, window=30_000),
    "sliding-time": lambda X, y: fit_tls(
        X, y, window=64.0, time=np.random.default_rng(0).exponential(size=y.shape[-1]).cumsum()
    ),
    "expanding": functools.partial(fit_tls, window=jaxtls.Expanding()),
    "exponential": functools.partial(fit_tls, window=jaxtls.Exponential(64)),
}


class Case(NamedTuple):
    workload: str  # a key of `WORKLOADS` or `WINDOW_WORKLOADS`
    row_count: int
    regressor_count: int
    dtype: str
    budget: Budget = DEFAULT_BUDGET
    is_gradient: bool = False

    @property
    def name(self) -> str:
        prefix = "gradient-" if self.is_gradient else ""
        return f"{prefix}{self.workload}-{self.row_count}x{self.regressor_count}-{self.dtype}"


def list_cases(dtype: str) -> list[Case]:
    return [
        *(Case(workload, 256, 3, dtype) for workload in WORKLOADS),
        *(Case(workload, 256, 8, dtype) for workload in ("tls", "ols", "covariance")),
        Case("tls-weights", 256, 8, dtype),
        Case("tls", 256, 1, dtype),
        Case("tls", 5000, 3, dtype),
        *(Case("tls", 32, p, dtype, SHORT_RECORD_BUDGET) for p in (3, 8)),
        *(Case("tls", 512, p, dtype, WIDE_MODEL_BUDGET) for p in (16, 32)),
        *(Case("tls", 256, p, dtype, GRADIENT_BUDGET, is_gradient=True) for p in (3, 8)),
        Case("ols", 256, 3, dtype, GRADIENT_BUDGET, is_gradient=True),
        Case("sliding-64", 4096, 3, dtype, SLIDING_BUDGET),
        Case("sliding-30000", 4_000_000, 4, dtype, SLIDING_BUDGET),
        Case("sliding-time", 4096, 4, dtype, SLIDING_BUDGET),
        Case("expanding", 4096, 4, dtype, CUMULATIVE_BUDGET),
        Case("exponential", 4_000_000, 4, dtype, CUMULATIVE_BUDGET),
    ]


CASES = {case.name: case for dtype in ("float32", "float64") for case in list_cases(dtype)}


def build_argument_specs(case: Case) -> list[jax.ShapeDtypeStruct]:
    """Return the specs of X, y and the workload's third argument, if it has one."""
    n, p = case.row_count, case.regressor_count
    # The results of windows are several times larger than their inputs.
    byte_count = RECORD_BYTES // (16 if case.workload in WINDOW_WORKLOADS else 1)
    # One additional fit prevents a batch size that is a power of two, which needs no padding.
    fit_count = byte_count // (n * (p + 1) * np.dtype(case.dtype).itemsize) + 1
    additional_shapes = {
        "tls-weights": [(fit_count, n)],
        "tls-noise-std": [(p + 1,)],
        "tls-correlated": [(p + 1, p + 1)],
    }
    shapes = (fit_count, n, p), (fit_count, n), *additional_shapes.get(case.workload, [])
    return [jax.ShapeDtypeStruct(shape, case.dtype) for shape in shapes]


def estimate_case_costs(case: Case) -> CostReport:
    """Return the costs of every result field, or of the gradient of `sum(coef ** 2)`."""
    function = (WORKLOADS | WINDOW_WORKLOADS)[case.workload]
    gradient = jax.grad(lambda *arguments: (function(*arguments).coef ** 2).sum(), (0, 1))
    jax.clear_caches()  # The compile time must not depend on earlier cases.
    with jax.enable_x64(case.dtype == "float64"):
        specs = build_argument_specs(case)
        return estimate_costs(gradient if case.is_gradient else function, *specs)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--cases", nargs="+", default=[""], metavar="SUBSTRING", help="select cases by name"
    )
    substrings = parser.parse_args().cases
    cases = [case for case in CASES.values() if any(text in case.name for text in substrings)]
    if not cases:
        parser.error(f"--cases matches none of: {', '.join(CASES)}")
    if not has_cuda_plugin():
        parser.error('the CUDA plugin of JAX is not installed. Run: pip install ".[cuda]"')
    configure_jax()

    header = "launches", "host syncs", "traffic", "modelled share of bandwidth", "compile s"
    table = Table("case".rjust(max(map(len, CASES))), *header, "budget".rjust(13), "within budget")
    has_violations = False
    for case in cases:
        report = estimate_case_costs(case)
        violations = case.budget.list_violations(report)
        has_violations |= bool(violations)
        table.print_row(
            *(case.name, report.launch_count, report.host_sync_count),
            *(f"{report.traffic_ratio:.2f}x", f"{report.bandwidth_share:.1%}"),
            *(report.compile_seconds, "{} / {} / {}x".format(*case.budget)),
            f"NO: {', '.join(violations)}" if violations else "yes",
        )
    return int(has_violations)


if __name__ == "__main__":
    sys.exit(main())
