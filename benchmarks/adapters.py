"""Measure the overhead of each adapter on a large fit, relative to plain NumPy arrays.

python -m benchmarks.adapters
"""

import functools

import numpy as np
import pandas as pd
import polars as pl
import xarray as xr

import jaxtls
from benchmarks.timing import Table, describe_machine, time_interleaved
from jaxtls.sklearn import TLSRegressor

tls = functools.partial(jaxtls.tls, noise="equal")


def main():
    print(describe_machine())
    rng, column_names = np.random.default_rng(0), ["a", "b", "c"]
    X = rng.normal(size=(10_240_000, 3))
    y = X.sum(axis=1) + rng.normal(size=len(X))
    dataframe, series = pd.DataFrame(X, columns=column_names), pd.Series(y)
    X_from_pandas = dataframe.to_numpy()
    polars_inputs = pl.DataFrame(X, column_names), pl.Series(y)
    batch = X.reshape(-1, 256, 3), y.reshape(-1, 256)
    xarray_inputs = (
        xr.DataArray(batch[0], dims=("site", "time", "band")),
        xr.DataArray(batch[1], dims=("site", "time")),
    )
    subset = slice(1_000_000)
    cases = {
        "pandas, single fit": (
            lambda: tls(dataframe, series).to_frame(),
            lambda: tls(X_from_pandas, y),
        ),
        "pandas, windows": (
            lambda: tls(dataframe[subset], series[subset], window=256).to_frame(),
            lambda: tls(X_from_pandas[subset], y[subset], window=256),
        ),
        "polars, single fit": (lambda: tls(*polars_inputs), lambda: tls(X_from_pandas, y)),
        "xarray, batch": (
            lambda: jaxtls.xarray.fit(tls, *xarray_inputs, "time"),
            lambda: tls(*batch),
        ),
        "scikit-learn, single fit": (lambda: TLSRegressor("equal").fit(X, y), lambda: tls(X, y)),
    }
    table = Table("adapter", "NumPy ms", "adapter / NumPy")
    for name, (adapter_call, numpy_call) in cases.items():
        adapter_call(), numpy_call()
        times = time_interleaved({"adapter": adapter_call, "NumPy": numpy_call}, 9)
        table.print_row(name, 1e3 * times["NumPy"], times["adapter"] / times["NumPy"])


if __name__ == "__main__":
    main()
