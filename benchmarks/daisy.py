"""Score ARX simulations on held-out DaISy data: `python -m benchmarks.daisy DIRECTORY`.

DIRECTORY contains one CSV file per record, with columns named u, u1, ... and y, y1, ...
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import scipy.signal
from nfoursid.nfoursid import NFourSID

import jaxtls
from benchmarks.timing import Table

# The fraction at the start of the held-out half that is excluded from the score.
BURN_IN_FRACTION = 0.1


def format_score(y: np.ndarray, simulated: np.ndarray) -> str:
    """Return `100 (1 - |error| / |y - mean|)` on the held-out rows, averaged over the outputs."""
    y, simulated = (a[int(len(y) * (1 + BURN_IN_FRACTION) / 2) :] for a in (y, simulated))
    with np.errstate(all="ignore"):
        score = 100 * np.mean(1 - np.sqrt(np.mean((y - simulated) ** 2, axis=0)) / y.std(axis=0))
    return f"{score:.0f}" if score > -999 else "diverges"


def simulate_n4sid(u: np.ndarray, y: np.ndarray, train_count: int, order: int) -> np.ndarray:
    """Fit N4SID to the first `train_count` standardized rows, and simulate y from a zero state."""
    signals, input_count = np.hstack([u, y]), u.shape[1]
    mean, std = signals[:train_count].mean(axis=0), signals[:train_count].std(axis=0)
    dataframe = pd.DataFrame((signals - mean) / std).rename(columns=str)
    names = list(dataframe.columns)
    block_row_count = max(min(10, train_count // 25), order // y.shape[1] + 1)
    n4sid = NFourSID(
        dataframe[:train_count], names[input_count:], names[:input_count], block_row_count
    )
    n4sid.subspace_identification()
    system, _ = n4sid.system_identification(rank=order)
    with np.errstate(all="ignore"):
        _, simulated, _ = scipy.signal.dlsim(
            (system.a, system.b, system.c, system.d, 1), dataframe.values[:, :input_count]
        )
    return simulated * std[input_count:] + mean[input_count:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    data_directory = parser.parse_args().directory
    table = Table("record", "na, nb, nk", "equation", "standardize", "estimate", "N4SID")
    for path in sorted(data_directory.glob("*.csv")):
        dataframe = pd.read_csv(path, sep=None, engine="python").dropna(how="all")
        u, y = (dataframe.filter(regex=rf"(?i)^\s*{name}\d*\s*$").to_numpy(float) for name in "uy")
        if not (u.size and y.size):
            print(f"Skipping {path.name}: it needs both u and y columns.")
            continue
        train_count, candidates = len(y) // 2, range(1, 7 if y.shape[1] == 1 else 3)
        train_data = u[:train_count], y[:train_count]
        orders = jaxtls.arx_orders(*train_data, na=candidates, nb=candidates, nk=range(4)).best()
        scores = []
        for noise in ("equation", "standardize", "estimate"):
            model = jaxtls.arx(*train_data, noise=noise, **orders)
            status_suffix = "" if model.ok else f" ({jaxtls.Status(model.status).name})"
            scores.append(format_score(y, model.simulate(u)) + status_suffix)
        scores.append(format_score(y, simulate_n4sid(u, y, train_count, orders["na"] * y.shape[1])))
        table.print_row(path.stem, ", ".join(map(str, orders.values())), *scores)
        jax.clear_caches()


if __name__ == "__main__":
    main()
