"""Factors of float32 records, against a float64 QR factorization of the same values."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxtls._backend.config import CPU, GPU
from jaxtls._statistics.cholesky_qr import summarize_rows
from tests.statistics.records import assert_summary_matches, make_rows, summarize_record

ROW_COUNT = 200
# A Cholesky factorization of the unwhitened products of "close_fit" has errors of about 1e-4.
RTOL = 5e-6
FIXED_STEP = GPU.make_fixed_step_config(ROW_COUNT, 3)
MATMUL_OPTIONS = {"max_fused_row_columns": 0, "max_fused_columns": 0}
# The configuration, whether there are weights, and `fit_intercept`.
ADAPTIVE_VARIANTS = {
    "cpu": (CPU, False, True),
    "cpu_weighted_uncentered": (CPU, True, False),
    "gpu_weighted": (GPU, True, True),
    "matmul_weighted": (dataclasses.replace(CPU, **MATMUL_OPTIONS), True, True),
}
FIXED_STEP_VARIANTS = {
    "fixed_step": (FIXED_STEP, False, True),
    "fixed_step_weighted_uncentered": (FIXED_STEP, True, False),
    "fixed_step_matmul_weighted": (dataclasses.replace(FIXED_STEP, **MATMUL_OPTIONS), True, True),
}
VARIANTS = ADAPTIVE_VARIANTS | FIXED_STEP_VARIANTS

ORDINARY_CASES = ["gaussian", "close_fit", "offset", "gaps", "all_nan"]
DIFFICULT_CASES = [
    "late_start",
    "late_start_with_offset",
    "outlier",
    "outlier_row",
    "constant_column",
    "zero_column",
    "tiny_values",
    "huge_values",
    "mixed_scales",
]


def make_tile(rng, case):
    """Return 16 float32 records of `case`, and weights for them."""
    records, weights = rng.normal(size=(16, ROW_COUNT, 3)), rng.uniform(1, 2, (16, ROW_COUNT))
    records[..., 2] = records[..., :2] @ [1, -2] + 0.1 * records[..., 2]
    # The affected row is in the subsample for some fits, and not for others.
    single_rows = np.arange(16), np.arange(16) + 10
    match case:
        case "close_fit":
            records[..., 2] = records[..., :2] @ [1, -2] + 1e-3 * rng.normal(size=weights.shape)
        case "offset":
            records += [100, -300, 50]
        case "gaps":
            records[:, 1::9, 0], records[:, 30:45, 2], weights[:, 2::11] = np.nan, np.nan, 0
        case "all_nan":
            records[:] = np.nan
        case "late_start" | "late_start_with_offset":
            records[:, :-10] = np.nan
            records += 1e4 * (case == "late_start_with_offset")
        case "outlier":
            records[*single_rows, 0] = 1e6
        case "outlier_row":
            records[single_rows] = 1e4, 2e4, -1e4
        case "constant_column":
            records[..., 1] = 0.7
        case "zero_column":
            records[..., 0] = 0
        case "tiny_values":
            records *= 1e-30
        case "huge_values":
            records *= 1e30
        case "mixed_scales":
            records *= [1e30, 1, 1e-30]
        case "infinity":
            records[*single_rows, np.arange(16) % 3] = np.inf
        case "negative_weight":
            weights[single_rows] = -1
        case "infinite_weight":
            weights[single_rows] = np.inf
    return records.astype(np.float32), weights.astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def summarize_tile(variant, records, weights):
    config, _, fit_intercept = VARIANTS[variant]
    summary = summarize_rows(make_rows(records, weights), fit_intercept, config, exact_mean=True)
    return summary._asdict() | {"factor": summary.factor}


def summarize_case(rng, variant, case):
    """Yield the summary of each record of `case`, and the arguments of `summarize_record`."""
    _, is_weighted, fit_intercept = VARIANTS[variant]
    records, weights = make_tile(rng, case)
    fields = jax.device_get(summarize_tile(variant, records, weights if is_weighted else None))
    for fit, record in enumerate(records):
        summary = {name: a if a is None else a[..., fit] for name, a in fields.items()}
        yield (
            SimpleNamespace(**summary),
            (record, weights[fit] if is_weighted else None, fit_intercept),
        )


@pytest.mark.parametrize("case", ORDINARY_CASES + DIFFICULT_CASES)
@pytest.mark.parametrize("variant", ADAPTIVE_VARIANTS)
def test_adaptive_summary_is_accurate(rng, variant, case):
    for summary, arguments in summarize_case(rng, variant, case):
        expected = summarize_record(*arguments)
        assert summary.needs_fallback is None
        assert_summary_matches(summary, expected, RTOL)
        assert_allclose(summary.concentration, expected.concentration, RTOL)


@pytest.mark.parametrize("case", ORDINARY_CASES)
@pytest.mark.parametrize("variant", FIXED_STEP_VARIANTS)
def test_ordinary_record_needs_no_fallback(rng, variant, case):
    for summary, arguments in summarize_case(rng, variant, case):
        assert not summary.needs_fallback
        assert_summary_matches(summary, summarize_record(*arguments), RTOL)


@pytest.mark.parametrize("case", DIFFICULT_CASES)
@pytest.mark.parametrize("variant", FIXED_STEP_VARIANTS)
def test_difficult_record_is_accurate_or_needs_fallback(rng, variant, case):
    for summary, arguments in summarize_case(rng, variant, case):
        if not summary.needs_fallback:
            assert_summary_matches(summary, summarize_record(*arguments), RTOL)


@pytest.mark.parametrize(
    ("variant", "case"),
    [
        (variant, case)
        for variant, (_, is_weighted, _) in VARIANTS.items()
        for case in ["infinity", *["negative_weight", "infinite_weight"] * is_weighted]
    ],
)
def test_bad_value_is_reported(rng, variant, case):
    for summary, _ in summarize_case(rng, variant, case):
        if variant in FIXED_STEP_VARIANTS:
            assert summary.needs_fallback
        else:
            assert summary.has_bad_value
            assert np.isfinite([*summary.factor.flat, *summary.mean, summary.weight]).all()


@pytest.mark.parametrize("variant", ["cpu", "gpu_weighted", "fixed_step"])
def test_mean_low_corrects_the_rounding_of_the_mean(rng, variant):
    for summary, arguments in summarize_case(rng, variant, "offset"):
        mean = summary.mean.astype(np.float64) + summary.mean_low
        assert_allclose(mean, summarize_record(*arguments).mean, 0, 1e-6)
