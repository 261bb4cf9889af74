"""The cases of `benchmarks.gpu`: their data, their jaxtls calls and their reference checks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxtls
from benchmarks.timing import build_gradient
from tests import reference
from tests.reference.centered_data import CenteredData
from tests.support.finite_differences import differentiate_numerically, sample_direction

WINDOW_SIZE = 64
# In the "stuck" and "late-start" scenarios, every fit whose index is a multiple of this is faulty.
FAULT_STRIDE = 100
# The maximum error of a field, relative to its largest element in the same fit.
TOLERANCES = {"float32": 1e-4, "float64": 1e-10}
# In float64, the tolerance is set by the error of the finite differences.
GRADIENT_TOLERANCES = {"float32": 1e-3, "float64": 1e-6}


class Case(NamedTuple):
    workload: str  # a key of `FUNCTIONS`
    row_count: int
    regressor_count: int
    dtype: str = "float32"
    scenario: str = "clean"  # or "weights-nan", "noisy", "stuck", "late-start"

    @property
    def name(self) -> str:
        name = f"{self.workload}-{self.row_count}x{self.regressor_count}-{self.dtype}"
        return f"{name}-{self.scenario}"

    def count_fits(self, byte_count: int) -> int:
        """Return the batch size at which X and y have about `byte_count` bytes."""
        if self.workload == "windows":
            byte_count //= 8  # The results are several times larger than the inputs.
        value_count = self.row_count * (self.regressor_count + 1)
        return max(byte_count // (value_count * np.dtype(self.dtype).itemsize), 2)


CASES = [
    Case("tls", 256, 3),
    Case("tls", 256, 8),
    Case("tls", 256, 1),
    Case("tls", 1024, 3),
    Case("tls", 32, 3),
    Case("tls", 32, 8),
    Case("tls", 512, 16),
    Case("tls", 512, 32),
    Case("tls", 256, 3, "float64"),
    Case("tls", 256, 8, "float64"),
    Case("ols", 256, 3),
    Case("covariance", 256, 3),
    Case("gradient", 256, 3),
    Case("gradient", 256, 8),
    Case("windows", 4096, 3),
    Case("pcr", 128, 8),
    Case("tls", 256, 3, scenario="weights-nan"),
    Case("tls", 256, 3, scenario="noisy"),
    Case("tls", 256, 3, scenario="stuck"),
    Case("tls", 256, 3, scenario="late-start"),
]


def fit_tls(X: Any, y: Any, weights: Any = None, **options: Any) -> jaxtls.Fit:
    return jaxtls.tls(X, y, noise="equal", weights=weights, **options)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tls": fit_tls,
    "ols": jaxtls.ols,
    "covariance": jaxtls.covariance,
    "gradient": build_gradient(lambda X, y: fit_tls(X, y).coef),
    "windows": functools.partial(fit_tls, window=WINDOW_SIZE),
    "pcr": jaxtls.pcr,
}


@functools.partial(jax.jit, static_argnums=(1, 2))
def simulate_inputs(seed: int, case: Case, fit_count: int) -> tuple[jax.Array, ...]:
    """Return X `(fit_count, n, p)` and y, and in the "weights-nan" scenario also the weights."""
    n, p = case.row_count, case.regressor_count
    keys = jax.random.split(jax.random.key(seed), 6)
    noise_std = 0.7 if case.scenario == "noisy" else 0.1
    signal = jax.random.normal(keys[0], (fit_count, n, p), case.dtype)
    coef = jax.random.uniform(keys[1], (fit_count, 1, p), case.dtype, 0.5, 1.5)
    X = signal + noise_std * jax.random.normal(keys[2], signal.shape, case.dtype)
    y = (signal * coef).sum(axis=2)
    y += noise_std * jax.random.normal(keys[3], y.shape, case.dtype)

    is_faulty = (jnp.arange(fit_count) % FAULT_STRIDE == 0)[:, None, None]
    if case.scenario == "stuck":
        X = jnp.where(is_faulty & (jnp.arange(p) == 0), 0.7, X)
    elif case.scenario == "late-start":
        X = jnp.where(is_faulty & (jnp.arange(n) < n * 7 // 8)[:, None], jnp.nan, X)
    elif case.scenario == "weights-nan":
        y = jnp.where(jax.random.bernoulli(keys[4], 0.1, y.shape), jnp.nan, y)
        return X, y, jax.random.uniform(keys[5], y.shape, case.dtype, 0.5, 2)
    return X, y


def select_fit_indices(fit_count: int) -> np.ndarray:
    """Return up to 48 indices spread over the batch, with the first, the last and faulty fits."""
    indices = np.linspace(0, fit_count - 1, 36).astype(np.int32)
    return np.union1d(indices, indices[2::3] // FAULT_STRIDE * FAULT_STRIDE)


@jax.jit
def gather_fits(tree: Any, indices: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def compute_relative_error(actual: Any, expected: Any) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def fit_reference(case: Case, X: np.ndarray, y: np.ndarray, weights: Any = None) -> Any:
    """Return the reference fit of one record."""
    if case.workload in ("ols", "pcr"):
        return getattr(reference, case.workload)(X, y)
    if np.ptp(X[:, 0]) == 0:
        return reference.truncated_tls(X, y, "equal", rank=case.regressor_count - 1)
    return reference.tls(X, y, "equal", weights)


type Records = Sequence[tuple[np.ndarray, ...]]
type Errors = Iterator[tuple[str, float]]


def compare_fits(case: Case, records: Records, fit: jaxtls.Fit) -> Errors:
    """Yield the errors of `coef`, `stderr` and `sigma`, for one window of each windowed record."""
    window_ends = np.linspace(WINDOW_SIZE - 1, case.row_count - 1, len(records)).astype(int)
    for i, (record, end) in enumerate(zip(records, window_ends, strict=True)):
        index, rows = i, slice(None)
        if case.workload == "windows":
            index, rows = (i, end), slice(end + 1 - WINDOW_SIZE, end + 1)
        expected = fit_reference(case, *(array[rows] for array in record))
        for name in "coef", "stderr", "sigma":
            yield name, compute_relative_error(getattr(fit, name)[index], getattr(expected, name))


def compare_covariances(case: Case, records: Records, covariance: jaxtls.Covariance) -> Errors:
    """Yield the errors of `matrix` and `mean`."""
    matrices, means = covariance.matrix, covariance.mean
    for record, matrix, mean in zip(records, matrices, means, strict=True):
        data = CenteredData(*record, weights=None, intercept=True)
        yield "matrix", compute_relative_error(matrix, data.Z.T @ data.Z / data.dof)
        yield "mean", compute_relative_error(mean, data.mean)


def compare_gradients(case: Case, records: Records, gradients: Sequence[np.ndarray]) -> Errors:
    """Yield the errors of the derivatives along Gaussian directions, over the gradient's norm."""
    rng = np.random.default_rng(0)

    def compute_loss(X: np.ndarray, y: np.ndarray) -> float:
        return (fit_reference(case, X, y).coef ** 2).sum()

    for record, *gradient in zip(records, *gradients, strict=True):
        direction = sample_direction(rng, record)
        expected = differentiate_numerically(compute_loss, record, direction, step=1e-3)
        actual = sum(map(np.vdot, gradient, direction, strict=True))
        norm = np.hypot(*map(np.linalg.norm, gradient))
        yield "gradient", float(abs(actual - expected) / norm)


def check_result(case: Case, inputs: Sequence[jax.Array], result: Any) -> tuple[float, list[str]]:
    """Return the maximum error against the float64 reference, and the fields over tolerance."""
    indices = select_fit_indices(len(inputs[0]))
    inputs, result = jax.device_get(gather_fits((inputs, result), indices))
    records = list(zip(*(array.astype(np.float64) for array in inputs), strict=True))
    comparisons = {"covariance": compare_covariances, "gradient": compare_gradients}
    errors = list(comparisons.get(case.workload, compare_fits)(case, records, result))
    tolerance = (GRADIENT_TOLERANCES if case.workload == "gradient" else TOLERANCES)[case.dtype]
    # The negated comparison also reports NaN errors.
    mismatches = sorted({name for name, error in errors if not error <= tolerance})
    return float(np.max([error for _, error in errors])), mismatches
