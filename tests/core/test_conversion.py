"""The same data gives the same fit in every container, and other objects raise with the cause."""

import collections

import astropy.units
import dask.array
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xarray as xr
from astropy.utils.masked import Masked

import jaxtls
from tests import reference
from tests.support.assertions import assert_matches, index_batch


def to_masked(values):
    """Mask the NaNs of `values`, and store a fill value under the mask."""
    return np.ma.array(np.nan_to_num(values, nan=-9999), mask=np.isnan(values))


def to_table(library, values):
    return library.Series(values) if values.ndim == 1 else library.DataFrame(values)


CONTAINERS = {
    "list": np.ndarray.tolist,
    "deque": collections.deque,
    "big-endian": lambda values: values.astype(">f8"),
    "longdouble": lambda values: values.astype(np.longdouble),
    "masked": to_masked,
    "masked integers": lambda values: to_masked(values).astype(np.int64),
    "list of masked": lambda values: list(to_masked(values)),
    "tuple of lists": lambda values: tuple(
        row if row.ndim == 0 else [*row] for row in to_masked(values)
    ),
    "quantity": lambda values: values * astropy.units.percent,
    "masked quantity": lambda values: Masked(
        to_masked(values).data * astropy.units.percent, np.isnan(values)
    ),
    "dask of masked": lambda values: dask.array.from_array(to_masked(values), 7),
    "pandas": lambda values: to_table(pd, values),
    "nullable pandas": lambda values: to_table(pd, values).astype("Int64"),
    "nullable array": lambda values: pd.array(values, "Int32") if values.ndim == 1 else values,
    "polars": lambda values: to_table(pl, values).fill_nan(None).cast(pl.Int64),
    "DataArray": xr.DataArray,
    "nullable DataArray": lambda values: xr.DataArray(
        pd.array(values, "Int64") if values.ndim == 1 else values
    ),
    "DataArray of dask": lambda values: xr.DataArray(dask.array.from_array(to_masked(values))),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_fit_alone_and_in_a_batch(rng, container):
    convert = CONTAINERS[container]
    X, weights = rng.integers(-50, 50, (30, 2)).astype(float), rng.integers(1, 4, 30).astype(float)
    y = X @ [2, -1] + rng.integers(-5, 5, (3, 30))
    X[3, 1] = y[:, 7] = weights[11] = np.nan
    expected = reference.ols(X, y[1], np.nan_to_num(weights))

    fit = jaxtls.ols(convert(X), convert(y[1]), weights=convert(weights))
    assert_matches(fit, expected)
    for batch in convert(y), [convert(channel) for channel in y]:
        assert_matches(index_batch(jaxtls.ols(convert(X), batch, weights=weights), 1), expected)
    on_device = jaxtls.ols(convert(X), convert(y[1]), weights=jnp.asarray(weights))
    np.testing.assert_allclose(on_device.coef, expected.coef, 1e-5)
    stream = jaxtls.Covariance.empty(2).update(convert(X), convert(y[1]), weights=convert(weights))
    np.testing.assert_allclose(jaxtls.ols(stream).coef, expected.coef)
    residuals = fit.residuals(convert(X), convert(y[1]))
    assert type(residuals) is np.ndarray
    np.testing.assert_allclose(residuals, y[1] - X @ expected.coef - expected.intercept)


def test_masked_forgetting_factor_flags_only_its_channel():
    state = jaxtls.covariance([0, 1, 2], [[0, 2, 4], [0, 1, 2]])
    fit = jaxtls.ols(state.forget(np.ma.array([0.5, 0.5], mask=[False, True])))
    assert [*fit.status] == [jaxtls.Status.OK, jaxtls.Status.BAD_VALUE]


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        (pl.LazyFrame({"x": [1, 2, 3]}), "collect"),
        (scipy.sparse.csr_matrix(np.eye(3)), "toarray"),
        (scipy.sparse.csr_array(np.eye(3)), "toarray"),
        (pd.DataFrame({"x": [1, 2, 3]}).groupby("x"), "labels as by="),
        (pl.DataFrame({"x": [1, 2, 3]}).group_by("x"), "labels as by="),
        (np.arange(3).astype("M8[s]"), "elapsed seconds"),
        (pd.date_range("2026", periods=3, tz="UTC"), "elapsed seconds"),
        ([*pd.date_range("2026", periods=3)], "elapsed seconds"),
        (xr.DataArray(pd.date_range("2026", periods=3)), "elapsed seconds"),
        (xr.Dataset({"x": ("time", [1, 2, 3])}), "is a Dataset"),
        ({"x": [1, 2, 3]}, "is a dict"),
        (iter([1, 2, 3]), "is a list_iterator"),
        (["1", "2", "3"], "holds text"),
        (np.array([1, 2, 3], object), "astype"),
        (np.zeros(3, "f8,f8"), "structured"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_unsupported_container_raises_with_the_cause(X, cause):
    with pytest.raises(TypeError, match=cause):
        jaxtls.ols(X, [1, 2, 3])
