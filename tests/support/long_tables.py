"""Simulated long tables, with one row for each station and time."""

import numpy as np
import pandas as pd


def simulate_long_table(rng, sizes=(150, 40, 9, 1)):
    """Return interleaved stations of these `sizes`, with repeated times and gaps."""
    station = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    hours = rng.choice([0, 1, 2, 30], len(station), p=[0.2, 0.5, 0.27, 0.03]).cumsum()
    # The table spans the end of daylight saving time.
    time = pd.Timestamp("2021-10-25", tz="Europe/Berlin") + pd.to_timedelta(hours, "h")
    x = rng.normal(size=len(station))
    y = (1 + station) * x + 0.1 * rng.normal(size=len(x))
    y[rng.random(len(y)) < 0.05] = np.nan
    names = np.array(["west", "north", "south", "east"])[station]
    return pd.DataFrame({"station": names, "time": time, "x": x, "y": y})


def find_window_rows(table, row, size, center=False):
    """Return the mask of the station's rows in the window of duration `size` at `row`."""
    ages, size = (table.time.iloc[row] - table.time), pd.Timedelta(size)
    if center:
        is_in_window = (ages < size / 2) & (ages >= -size / 2)
    else:
        is_in_window = (ages < size) & (np.arange(len(table)) <= row)
    return (is_in_window & (table.station == table.station.iloc[row])).to_numpy()
