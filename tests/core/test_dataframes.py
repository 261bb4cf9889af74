"""pandas and polars inputs, and the labels of dataframe and text outputs."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxtls
from tests import reference
from tests.support.assertions import assert_matches, index_batch
from tests.support.simulation import simulate_data

COLUMN_NAMES = ["raw", "<b>&temp"]


@pytest.fixture
def data(rng):
    X, y = simulate_data(rng, p=2)
    time = pd.date_range("2026-01-01", periods=40, name="time", tz="UTC")
    return pd.DataFrame(X, time, COLUMN_NAMES), pd.Series(y, time, name="reference")


def test_single_fit_dataframe_has_one_row_per_term(data):
    fit = jaxtls.ols(*data)
    dataframe, expected = fit.to_frame(), reference.ols(*(a.to_numpy() for a in data))
    assert list(dataframe.index) == [*COLUMN_NAMES, "intercept"]
    np.testing.assert_allclose(dataframe["stderr"], [*expected.stderr, expected.intercept_stderr])
    np.testing.assert_allclose(dataframe["upper"][:2], fit.conf_int()[1])
    assert "<b>&temp" in repr(fit) == fit.summary()
    assert "<th>&lt;b&gt;&amp;temp</th>" in fit._repr_html_()
    assert "<b>" not in fit._repr_html_()


def test_to_frame_keeps_window_and_channel_labels(data):
    X, y = data
    channels = pd.DataFrame({"north": y, "south": 2 * y, "missing": np.nan}).T
    fit = jaxtls.ols(X, channels, window=jaxtls.Sliding(9, step=4, center=True))
    dataframe = fit.to_frame()
    assert dataframe.index.equals(pd.MultiIndex.from_product([channels.index, X.index[3::4]]))
    expected = reference.ols(X.to_numpy()[7:16], 2 * y.to_numpy()[7:16])
    np.testing.assert_allclose(
        dataframe["coef"].loc["south", X.index[11]][COLUMN_NAMES], expected.coef
    )
    assert (dataframe.loc["missing"]["status"] == "TOO_FEW_ROWS").all()
    assert "14  TOO_FEW_ROWS: too few complete rows: supply more" in repr(fit)

    # Indexing may reorder the channels, so it preserves only the column names.
    reordered = index_batch(fit, np.array([2, 1, 0])).to_frame()
    assert list(reordered.index[0]) == [0, 3]
    assert list(reordered["coef"]) == [*COLUMN_NAMES, "intercept"]


def test_covariance_keeps_column_names(data):
    assert "raw" in jaxtls.ols(jaxtls.Covariance.empty(2).update(*data)).summary()


def test_assigning_into_dataframe_leaves_fit_unchanged(data):
    fit = jaxtls.ols(*data, window=jaxtls.Sliding(9, step=4, center=True))
    expected, dataframe = jax.tree.map(np.copy, fit), fit.to_frame()
    dataframe.iloc[:, :-1] = 0
    dataframe.iloc[:, -1] = "WEAK"
    jax.tree.map(np.testing.assert_array_equal, fit, expected)


def test_summary_names_uncentered_r2(data):
    X, y = data
    expected = 1 - np.linalg.lstsq(X, y)[1][0] / (y @ y)
    fit = jaxtls.ols(X, y, intercept=False)
    assert f"uncentered r2 {expected:.6g}" in jax.device_get(fit).summary()
    assert "uncentered" not in jaxtls.ols(X, y).summary()


def test_repr_accepts_non_array_and_traced_leaves(data):
    fit = jaxtls.ols(*data)
    assert repr(jax.tree.map(np.shape, fit)) == "Fit(coef=(2,), status=(), ...)"
    jax.eval_shape(lambda traced: repr(traced).index("Fit("), fit)


def test_polars_nulls_are_missing_values(data):
    X, y = (a.to_numpy().copy() for a in data)
    X[:, 0] = np.round(100 * X[:, 0])
    X[3, 0] = np.nan
    dataframe = pl.DataFrame(X, COLUMN_NAMES).fill_nan(None).cast({"raw": pl.Int16})
    fit = jaxtls.ols(dataframe, pl.Series("reference", y))
    assert_matches(fit, reference.ols(X, y))
    assert "raw" in fit.summary()


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize(
    ("values", "hint"),
    [(np.arange(3).astype("M8[ms]"), "elapsed seconds"), (["a", "b", "c"], "convert it")],
)
def test_non_numeric_column_error_names_the_column(library, values, hint):
    with pytest.raises(TypeError, match=f"column 'invalid'.*{hint}"):
        jaxtls.ols(library.DataFrame({"x": [1.0, 2, 3], "invalid": values}), [1, 2, 3])


def test_transposed_channel_dataframe_raises_with_hint(data):
    with pytest.raises(ValueError, match=r"y\.T"):
        jaxtls.ols(data[0], data[0])


SCRIPT_WITHOUT_EXTRAS = """
import sys
import jaxtls
libraries = ["pandas", "polars", "xarray", "sklearn", "matplotlib", "tqdm"]
print([name for name in libraries if name in sys.modules])
sys.modules.update(dict.fromkeys(libraries))
for expression in "jaxtls.plot", "jaxtls.sklearn", "jaxtls.xarray", "jaxtls.Fit.to_frame(None)":
    try:
        eval(expression)
    except ImportError as error:
        print(str(error).split()[-1])
"""


def test_optional_dependencies_are_imported_lazily():
    lines = subprocess.check_output(
        [sys.executable, "-c", SCRIPT_WITHOUT_EXTRAS], text=True
    ).split()
    assert lines == [
        "[]",
        *(f'"jaxtls[{extra}]"' for extra in ("plot", "sklearn", "xarray", "pandas")),
    ]
