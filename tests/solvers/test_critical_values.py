"""The table of critical values against SciPy's F distribution."""

import numpy as np
import pytest
import scipy.stats

from jaxtls._solvers.inference.critical_values import compute_critical_ratio


@pytest.mark.parametrize(
    "tests",
    [
        tuple((0.05 / count, 1) for count in range(1, 2048)),
        tuple((1e-6, numerator_dof) for numerator_dof in range(1, 2048)),
        ((1e-6, 1), (1e-6, 2)),
    ],
    ids=["bonferroni", "joint", "joint-narrow"],
)
def test_critical_ratio_matches_f_quantile(rng, dtype, tests):
    index = (np.geomspace(1, len(tests) + 0.5, 500) - 1).astype(np.int32)
    dof = rng.permutation(np.geomspace(1, 1e7, 500))
    alpha, numerator_dof = np.array(tests)[index].T
    expected = scipy.stats.f.isf(alpha, numerator_dof, dof) * numerator_dof / dof
    actual = compute_critical_ratio(tests, index, dof.astype(dtype))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
