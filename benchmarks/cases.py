"""The cases of `benchmarks.sweep`, and their random sampling."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import jaxtls
from benchmarks.data import DATA_KINDS

_tls = functools.partial(jaxtls.tls, noise="equal")
ESTIMATORS: dict[str, Callable[..., Any]] = {
    "tls": _tls,
    "ols": jaxtls.ols,
    "pcr": jaxtls.pcr,
    "truncated": lambda X, y, **options: _tls(X, y, rank=X.shape[-1] - 1, **options),
    "stepwise": jaxtls.stepwise,
    "wtls": functools.partial(jaxtls.wtls, x_std=0.1, y_std=0.1),
    "robust": functools.partial(jaxtls.ols, robust=True),
    "HAC": functools.partial(jaxtls.ols, stderr=jaxtls.HAC(4)),
}
_WINDOW_LAYOUTS = ("sliding", "expanding", "exponential")
_LAYOUTS = ("records", "shared", *_WINDOW_LAYOUTS)
_INTERFACES = ("JAX", "vmap", "NumPy", "pandas", "xarray", "grad")
# (estimator, layout) pairs. They are sampled round-robin, so duplicates raise a pair's frequency.
_WORKLOADS = [
    *itertools.product(["tls", "ols"], ["records", "records", "sliding", *_LAYOUTS]),
    *itertools.product(["tls", "pcr", "truncated", "stepwise", "wtls", "robust"], ["records"]),
    *itertools.product(["pcr"], ["records", "shared", "sliding"]),
    ("stepwise", "sliding"),
    ("HAC", "records"),
]
# The size limit for the input, and for the scatter matrices that a baseline allocates.
_MAX_BYTES = 300 << 20


class Case(NamedTuple):
    """One benchmark configuration.

    For a window layout, `fit_count` is the number of windows and `row_count` is the window size
    or half-life.
    """

    estimator: str
    layout: str
    interface: str
    dtype: str
    data_kind: str
    fit_count: int
    row_count: int
    regressor_count: int

    @classmethod
    def parse(cls, text: str) -> Case:
        """Return the case whose fields `text` lists, separated by spaces."""
        return cls._make(int(token) if token.isdigit() else token for token in text.split())

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @property
    def window(self) -> Any:
        """The estimator's `window` argument, or None if the layout has no windows."""
        windows = self.row_count, jaxtls.Expanding(), jaxtls.Exponential(self.row_count)
        return dict(zip(_WINDOW_LAYOUTS, windows, strict=True)).get(self.layout)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of records or series, of rows in each, and of regressors."""
        if not self.window:
            return self.fit_count, self.row_count, self.regressor_count
        series_count = 1 if self.interface == "pandas" else max(round(self.fit_count**0.5 / 30), 1)
        series_length = max(self.fit_count // series_count, 2 * self.row_count)
        return series_count, series_length, self.regressor_count

    @property
    def is_valid(self) -> bool:
        """Whether the case is within `_MAX_BYTES`, and jaxtls and a baseline both support it."""
        m = self.regressor_count + 1
        input_size = self.row_count * (1 if self.layout == "shared" else m) * (not self.window)
        scatter_size = m * m * (self.layout != "shared")
        byte_count = self.fit_count * max(input_size, scatter_size) * np.dtype(self.dtype).itemsize
        has_loop_baseline = self.estimator in ("stepwise", "wtls", "robust", "HAC")
        return (
            byte_count <= _MAX_BYTES
            # A dataframe holds only one design matrix.
            and (self.interface != "pandas" or self.layout != "records" or self.fit_count == 1)
            and (self.fit_count > 1 or self.layout == "records")
            and (self.estimator != "truncated" or m > 2)
            # The loop baselines are not differentiable.
            and not (has_loop_baseline and self.interface == "grad")
        )


def sample_cases(seed: int) -> Iterator[Case]:
    """Yield valid cases, cycling through workloads and interfaces with random other fields.

    About half of the cases use clean data.
    """
    rng = np.random.default_rng(seed)

    def sample_log_uniform(low: float, high: float) -> int:
        return round(low * (high / low) ** rng.uniform())

    interfaces = itertools.cycle(rng.permutation(_INTERFACES).tolist())
    for estimator, layout in itertools.cycle(rng.permutation(_WORKLOADS).tolist()):
        for interface in interfaces:
            p = sample_log_uniform(0.75, 64)
            min_fit_count = int(rng.choice([1, 1000, 1000, 30_000, 30_000, 10**6]))
            case = Case(
                *(estimator, layout, interface, str(rng.choice(["float32", "float64"]))),
                str(rng.choice(DATA_KINDS)) if rng.uniform() < 0.5 else "clean",
                1 if min_fit_count == 1 else sample_log_uniform(min_fit_count, 1.5 * min_fit_count),
                sample_log_uniform(2 * p + 14, 8 * p + 500),
                p,
            )
            if case.is_valid:
                yield case
                break
