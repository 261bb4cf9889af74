"""The artists that `jaxtls.plot` draws."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure

import jaxtls
from jaxtls._windows.axis import WindowAxis
from tests.support.assertions import index_batch
from tests.support.simulation import simulate_data


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    ax.figure.draw_without_rendering()


def find_artist(ax, label):
    """Return the first line or collection of `ax` whose label starts with `label`."""
    artists = [*ax.lines, *ax.collections]
    return next(artist for artist in artists if artist.get_label().startswith(label))


def test_confidence_band_matches_statsmodels(rng, ax):
    X, y = simulate_data(rng, p=2)
    dataframe = pd.DataFrame(X, columns=["a", r"$\cost$"])
    assert (
        jaxtls.plot.fit(jaxtls.ols(dataframe, y, cov=True), dataframe, y, r"$\cost$", ax=ax) is ax
    )
    point = [1, X[:, 0].mean(), X[:, 1].max()]
    expected = sm.OLS(y, sm.add_constant(X)).fit().get_prediction(point).conf_int()[0]
    x, edge = find_artist(ax, "95% band").get_paths()[0].vertices.T
    np.testing.assert_allclose(np.unique(edge[x == x.max()]), expected)


def test_spectrum_plot_marks_dropped_components(ax):
    ones = np.ones(3)
    spectrum = jaxtls.Spectrum(
        np.array([9, 2, 0.0]), np.eye(3), np.inf, 2, 40, np.int32(0) * ones[0]
    )
    jaxtls.plot.spectrum(spectrum, kept=1, ax=ax)
    assert list(find_artist(ax, "dropped").get_ydata()) == [2, 0]


def build_fit_batch(rng, fit_count):
    """Return `fit_count` copies of one fit, with the batch index as the first coefficient."""
    single_fit = jaxtls.ols(*simulate_data(rng, p=2), cov=True)
    fit = index_batch(index_batch(single_fit, None), np.zeros(fit_count, int))
    fit.coef[:, 0] = np.arange(fit_count)
    return fit


def test_downsampling_preserves_extremes_and_flagged_windows(rng, ax):
    fit = dataclasses.replace(
        build_fit_batch(rng, 10**6), _axis=WindowAxis(range(10**6), range(10**6))
    )
    fit.coef[123_456, 0], fit.coef[700_001, 0], fit.status[700_001] = -5e6, 1e9, jaxtls.Status.WEAK
    jaxtls.plot.coefficients(fit, times=pd.date_range("2026", periods=10**6, freq="min"), ax=ax)
    values = find_artist(ax, "estimate").get_ydata()
    assert (len(values), values.min(), values.max()) == (3000, -5e6, 10**6 - 1)
    assert len(find_artist(ax, "flagged: 1 of 1,000,000").get_xdata()) == 1


def test_sensor_map_marks_flagged_fits(rng, ax):
    fit = build_fit_batch(rng, 5)
    fit.status[3] = jaxtls.Status.WEAK
    positions = pd.DataFrame(rng.uniform(size=(5, 2)), columns=["lon", "lat"])
    jaxtls.plot.sensor_map(fit, positions, ax=ax)
    assert list(ax.collections[0].get_array()) == [0, 1, 2, 4]
    np.testing.assert_array_equal(find_artist(ax, "WEAK").get_offsets(), positions[3:4])
    assert ax.get_xlabel() == "lon"


def test_invalid_plot_arguments_raise_with_hint(rng):
    fit, figure_numbers = build_fit_batch(rng, 5), plt.get_fignums()
    with pytest.raises(ValueError, match="Pick one"):
        jaxtls.plot.fit(fit, *simulate_data(rng, p=2))
    with pytest.raises(ValueError, match="window="):
        jaxtls.plot.coefficients(fit)
    with pytest.raises(ValueError, match="no term 'gain'"):
        jaxtls.plot.sensor_map(fit, term="gain")
    assert plt.get_fignums() == figure_numbers
