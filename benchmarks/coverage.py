"""Simulate the coverage of 95% confidence intervals for `wtls`, `robust=True` and `HAC`.

python -m benchmarks.coverage
"""

import functools

import numpy as np
import scipy.signal
import scipy.stats

import jaxtls
from benchmarks.loop_baselines import fit_odrpack
from benchmarks.measurement import simulate_heteroscedastic
from benchmarks.timing import Table

FIT_COUNT, ODRPACK_FIT_COUNT = 4000, 1000
TRUE_COEF = np.array([1, -0.5])
tls = functools.partial(jaxtls.tls, noise="equal")


def compute_coverage(fit):
    """Return the fraction of the 95% confidence intervals of `fit` that contain `TRUE_COEF`."""
    lower, upper = fit.conf_int()
    return np.mean((lower < TRUE_COEF) & (upper > TRUE_COEF))


def simulate_ar1(rng, *shape):
    """Return a unit-variance AR(1) process with coefficient 0.7 along axis 1 of `shape`."""
    white_noise = rng.normal(size=(shape[0], shape[1] + 50, *shape[2:]))
    return scipy.signal.lfilter([np.sqrt(1 - 0.7**2)], [1, -0.7], white_noise, axis=1)[:, 50:]


def report_wtls_coverage(rng):
    """Print the coverage of `wtls` and odrpack at several signal-to-noise variance ratios."""
    table = Table("rows, signal to noise", "wtls", "odrpack")
    for n in 30, 200:
        for snr in 100, 4, 1:
            X, y, x_std, y_std = arrays = simulate_heteroscedastic(rng, FIT_COUNT, n, 2, snr**-0.5)
            odr_fits = [fit_odrpack(*(a[i] for a in arrays)) for i in range(ODRPACK_FIT_COUNT)]
            t_values = [abs(fit.beta[:2] - TRUE_COEF) / fit.sd_beta[:2] for fit in odr_fits]
            wtls_coverage = compute_coverage(jaxtls.wtls(X, y, x_std=x_std, y_std=y_std))
            odr_coverage = np.mean(t_values < scipy.stats.t.isf(0.025, n - 3))
            table.print_row(f"{n}, {snr}", wtls_coverage, odr_coverage)


def report_robust_coverage(rng):
    """Print the efficiency, coverage and false outlier rate of `robust=True` on clean data."""
    table = Table("robust, clean rows", "efficiency", "coverage", "outlier fraction")
    for n in 20, 50, 200:
        signal, noise = rng.normal(size=(FIT_COUNT, n, 2)), 0.2 * rng.normal(size=(FIT_COUNT, n, 3))
        y = signal @ TRUE_COEF + noise[..., 2]
        cases = ("ols", jaxtls.ols, signal), ("tls", tls, signal + noise[..., :2])
        for name, estimator, X in cases:
            plain_fit, robust_fit = estimator(X, y), estimator(X, y, robust=True)
            plain_mse, robust_mse = (
                np.mean((fit.coef - TRUE_COEF) ** 2) for fit in (plain_fit, robust_fit)
            )
            efficiency, coverage = plain_mse / robust_mse, compute_coverage(robust_fit)
            table.print_row(f"{name}, {n}", efficiency, coverage, robust_fit.outliers.mean())


def report_hac_coverage(rng):
    """Print the coverage of classical and HAC standard errors on autocorrelated rows."""
    table = Table("tls, AR(1) rows", "classical", "HAC()", "median lags")
    for n in 200, 2000:
        signal, noise = simulate_ar1(rng, FIT_COUNT, n, 2), 0.3 * simulate_ar1(rng, FIT_COUNT, n, 3)
        X, y = signal + noise[..., :2], signal @ TRUE_COEF + noise[..., 2]
        hac_fit = tls(X, y, stderr=jaxtls.HAC())
        coverages = compute_coverage(tls(X, y)), compute_coverage(hac_fit)
        table.print_row(str(n), *coverages, np.median(hac_fit.lags))


if __name__ == "__main__":
    for report in report_wtls_coverage, report_robust_coverage, report_hac_coverage:
        report(np.random.default_rng(0))
