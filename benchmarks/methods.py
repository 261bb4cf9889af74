"""Compare the prediction error of `ols`, `pcr` and `stepwise`: `python -m benchmarks.methods`.

The problems are of the types on which Haines and Fiori (2013) compare the three methods.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.special

import jaxtls
from benchmarks.timing import Table

TRIAL_COUNT = 2000
# A fit is wild if the norm of its coefficients exceeds the true norm by this factor.
WILD_NORM_RATIO = 100


class Problem(NamedTuple):
    """A training design, a test design, and the true coefficients of each trial."""

    name: str
    X_train: np.ndarray  # (n, p)
    X_test: np.ndarray  # (k, p), from a different distribution than X_train
    coef: np.ndarray  # (TRIAL_COUNT, p)


def generate_collinear_problems(rng: np.random.Generator) -> Iterator[Problem]:
    """Yield problems with 10 columns, the last 4 being noisy combinations of the first 6."""
    base, mixing = rng.normal(size=(50, 6)), rng.normal(size=(6, 4)) / 6**0.5
    X_test, dense_coef = rng.normal(size=(500, 10)), rng.normal(size=(TRIAL_COUNT, 10))
    sparse_coef = np.pad(rng.choice([-1.0, 1.0], (TRIAL_COUNT, 2)), ((0, 0), (0, 8)))

    def build_design(noise_std: float) -> np.ndarray:
        return np.hstack([base, base @ mixing + noise_std * rng.normal(size=(50, 4))])

    yield Problem("singular", build_design(0), X_test, dense_coef)
    yield Problem("nearly singular", build_design(1e-3), X_test, dense_coef)
    yield Problem("nearly singular, 2 terms", build_design(1e-3), X_test, sparse_coef)
    yield Problem("well conditioned", build_design(1), X_test, dense_coef)


def sample_harmonics(
    rng: np.random.Generator, point_count: int, cap_degrees: float, max_degree: int = 5
) -> np.ndarray:
    """Return the nonconstant real spherical harmonics at random points in a polar cap."""
    colatitude = np.arccos(rng.uniform(np.cos(np.radians(cap_degrees)), 1, point_count))
    longitude = rng.uniform(0, 2 * np.pi, point_count)
    columns = []
    for n in range(1, max_degree + 1):
        for m in range(n + 1):
            value = scipy.special.sph_harm_y(n, m, colatitude, longitude) * (4 * np.pi) ** 0.5
            columns += [value.real * 2**0.5, value.imag * 2**0.5] if m else [value.real]
    return np.column_stack(columns)


def generate_field_problems(rng: np.random.Generator) -> Iterator[Problem]:
    """Yield degree-5 fields (35 coefficients), sampled at 100 stations and tested globally."""
    degrees = np.repeat(np.arange(1, 6), 2 * np.arange(1, 6) + 1)
    coef, X_test = rng.normal(size=(TRIAL_COUNT, 35)) / degrees**2, sample_harmonics(rng, 2000, 180)
    for name, cap_degrees in (("whole globe", 180), ("hemisphere", 90), ("40° cap", 40)):
        yield Problem(f"field, {name}", sample_harmonics(rng, 100, cap_degrees), X_test, coef)


def main() -> None:
    """Print the median RMS errors of the predicted signal, and the percentage of wild fits."""
    rng = np.random.default_rng(0)
    estimators = {"ols": jaxtls.ols, "pcr": jaxtls.pcr, "stepwise": jaxtls.stepwise}
    metrics = "train", "test", "wild %", "terms"
    header = (f"{name}, {metric}" for metric in metrics for name in estimators)
    table = Table("problem", *header)
    problems = *generate_collinear_problems(rng), *generate_field_problems(rng)
    for name, X_train, X_test, coef in problems:
        y = coef @ X_train.T + 0.1 * rng.normal(size=(TRIAL_COUNT, len(X_train)))
        fits = [estimator(X_train, y) for estimator in estimators.values()]
        errors = [
            np.median(np.sqrt(np.mean(fit.residuals(X[None], coef @ X.T) ** 2, axis=1)))
            for X in (X_train, X_test)
            for fit in fits
        ]
        max_norm = WILD_NORM_RATIO * np.linalg.norm(coef, axis=1)
        wild_shares = [100 * np.mean(np.linalg.norm(fit.coef, axis=1) > max_norm) for fit in fits]
        table.print_row(name, *errors, *wild_shares, *(np.median(fit.rank) for fit in fits))


if __name__ == "__main__":
    main()
