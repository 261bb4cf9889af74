"""Window parameters that far exceed the length of the series."""

import numpy as np
import pytest

import jaxtls
from jaxtls import Expanding, Exponential, Sliding, Status
from jaxtls._core.labels import RowKeys
from jaxtls._windows.layout import make_layout
from tests import reference
from tests.support.assertions import assert_each_matches, index_batch
from tests.support.simulation import simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")

ROW_COUNT = 300


@pytest.fixture
def data(rng):
    return simulate_data(rng, n=ROW_COUNT, p=1)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("step", [1, 3])
def test_clamped_windows_select_same_rows(step, center):
    def select_rows(windows):
        ages = np.array(windows.end_rows)[:, None] - np.arange(10)
        return (ages >= 0) & (ages < windows.size)

    for size in (*range(1, 30), 10**9):
        windows = make_layout(Sliding(size, step, center=center), 10, RowKeys()).windows
        clamped = windows.clamp(10)
        np.testing.assert_array_equal(select_rows(clamped), select_rows(windows))
        assert min(size, 11) <= clamped.size <= 21


@pytest.mark.parametrize("size", [10**9, 2 * 10**9])
def test_huge_centered_windows_equal_fit_of_whole_record(data, size):
    fit = jaxtls.ols(*data, window=Sliding(size, min_count=5, center=True))
    expected = reference.ols(*data)
    assert_each_matches(fit, lambda _: expected)
    np.testing.assert_array_equal(fit.rows, np.arange(ROW_COUNT) + (size - 1) // 2)


@pytest.mark.parametrize(
    "window", [Sliding(10**30, step=100, min_count=5), Exponential(10**400, step=100)]
)
def test_huge_trailing_windows_equal_expanding_windows(data, window):
    fit = jaxtls.ols(*data, window=window)
    assert fit.rows.tolist() == [99, 199, 299]
    for index, end in enumerate(fit.rows):
        expected = reference.ols(*(array[: end + 1] for array in data))
        np.testing.assert_allclose(index_batch(fit, index).coef, expected.coef, 1e-9)


def test_huge_min_count_flags_every_window(data):
    fit = jaxtls.ols(*data, window=Sliding(10**12, step=100, min_count=10**11))
    assert fit.status.tolist() == [Status.TOO_FEW_ROWS] * 3


def test_huge_step_gives_no_windows(data):
    fit = jaxtls.ols(*data, window=Expanding(10**30))
    assert (fit.coef.shape, fit.rows.shape) == ((0, 1), (0,))


def test_centered_window_past_int32_raises(data):
    with pytest.raises(ValueError, match="too large for center=True on 300 rows"):
        jaxtls.ols(*data, window=Sliding(10**12, min_count=5, center=True))
