"""Benchmark ARX models with every field computed: `python -m benchmarks.dynamics`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from statsmodels.tsa.api import ARDL

import jaxtls
from benchmarks.timing import Table, describe_machine, measure_temp_bytes, time_interleaved

ROUND_COUNT = 3


def simulate_systems(model_count: int, n: int, output_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return u `(model_count, n, 1)` and y `(model_count, n, output_count)` of a stable system.

    The input is white, and every signal has measurement noise of standard deviation 0.1.
    """
    rng = np.random.default_rng(0)
    u = rng.normal(size=(model_count, n))
    if output_count == 1:
        filters = [([0, 1, 0.6], [1, -1, 0.5])]
    else:
        filters = [([0, *rng.normal(size=5)], [1, a]) for a in np.linspace(-0.9, 0.9, output_count)]
    y = np.stack([scipy.signal.lfilter(b, a, u) for b, a in filters], axis=2)
    return tuple(signal + 0.1 * rng.normal(size=signal.shape) for signal in (u[..., None], y))


def fit_arx_gram(xp, na: int, nb: int, use_tls: bool, u, y):
    """Return only the ARX coefficients, from the Gram matrix of the lagged signals."""
    n, start, d = u.shape[1], max(na, nb), y.shape[2]
    lags = [(y, k) for k in range(1, na + 1)] + [(u, k) for k in range(1, nb + 1)] + [(y, 0)]
    Z = xp.concatenate([signal[:, start - k : n - k].mT for signal, k in lags], axis=1)
    mean = Z.mean(axis=2)
    gram = Z @ Z.mT / (n - start) - mean[:, :, None] * mean[:, None]
    if not use_tls:
        return xp.linalg.solve(gram[:, :-d, :-d], gram[:, :-d, -d:])
    normals = xp.linalg.eigh(gram)[1][:, :, :d]
    return -normals[:, :-d] @ xp.linalg.inv(normals[:, -d:])


def map_chunks(baseline, u, y):
    """Apply `baseline` to chunks of 100 models, which is faster than to the whole batch."""
    if isinstance(u, np.ndarray):
        return np.concatenate(
            [baseline(u[i : i + 100], y[i : i + 100]) for i in range(0, len(u), 100)]
        )
    chunks = [signal.reshape(-1, 100, *signal.shape[1:]) for signal in (u, y)]
    return jnp.concatenate(jax.lax.map(lambda chunk: baseline(*chunk), chunks))


def compare_fits() -> None:
    """Print the speedups of `arx` over the Gram baselines and a statsmodels loop."""
    table = Table(
        *("models x samples", "outputs, na, nb", "noise", "arx ms", "speedup", "from NumPy"),
        *("vs statsmodels", "memory / input"),
    )
    for model_count, n, d, na, nb in ((10_000, 2000, 1, 2, 2), (2000, 2000, 3, 1, 5)):
        host_arrays = simulate_systems(model_count, n, d)
        device_arrays = jax.device_put(host_arrays)
        for noise in ("equation", "equal"):
            fit_arx = functools.partial(jaxtls.arx, na=na, nb=nb, noise=noise)
            fit_numpy, fit_jax = (
                functools.partial(
                    map_chunks, functools.partial(fit_arx_gram, xp, na, nb, noise == "equal")
                )
                for xp in (np, jnp)
            )
            calls = {
                "jaxtls": functools.partial(fit_arx, *device_arrays),
                "from NumPy": functools.partial(fit_arx, *host_arrays),
                "NumPy": functools.partial(fit_numpy, *host_arrays),
                "JAX": functools.partial(jax.jit(fit_jax), *device_arrays),
            }
            results = {name: call() for name, call in calls.items()}
            expected = results["jaxtls"].a[:, 0].mT
            for name in ("NumPy", "JAX"):
                if not np.median(np.abs(results[name][:, :d] - expected)) < 1e-6:
                    raise SystemExit(f"{name} disagrees with jaxtls.")
            if d == 1:
                u, y = (signal[:20] for signal in host_arrays)
                calls["loop"] = lambda u=u, y=y, na=na, nb=nb: [
                    ARDL(y[i, :, 0], na, u[i], nb, causal=True).fit().params for i in range(20)
                ]
            times = time_interleaved(calls, ROUND_COUNT)
            table.print_row(
                *(f"{model_count} x {n}", f"{d}, {na}, {nb}", noise, 1e3 * times["jaxtls"]),
                min(times["NumPy"], times["JAX"]) / times["jaxtls"],
                times["NumPy"] / times["from NumPy"],
                times["loop"] / 20 * model_count / times["jaxtls"] if d == 1 else "",
                measure_temp_bytes(fit_arx, *device_arrays) / sum(a.nbytes for a in host_arrays),
            )


def compare_simulation() -> None:
    """Print the speedup of `ARX.simulate` over a loop of `scipy.signal.lfilter` calls."""
    table = Table("models x samples", "simulate ms", "vs lfilter")
    for model_count, n in ((10_000, 2000), (1, 2_000_000)):
        u, y = simulate_systems(model_count, n, 1)
        model = jaxtls.arx(u, y, na=2, nb=2, noise="equation")

        def run_lfilter(u=u, model=model):
            filters = zip(model.a[..., 0, 0], model.b[..., 0, 0], u[..., 0], strict=True)
            return [scipy.signal.lfilter([0, *b], [1, *-a], x) for a, b, x in filters]

        run_jaxtls = functools.partial(model.simulate, jax.device_put(u))
        run_jaxtls()
        times = time_interleaved({"jaxtls": run_jaxtls, "loop": run_lfilter}, ROUND_COUNT)
        speedup = times["loop"] / times["jaxtls"]
        table.print_row(f"{model_count} x {n}", 1e3 * times["jaxtls"], speedup)


def compare_orders() -> None:
    """Print the time to score 16 order combinations, relative to one fit at the highest order."""
    table = Table("models x samples", "arx_orders ms", "time / one fit")
    u, y = jax.device_put(simulate_systems(1000, 20_000, 1))
    calls = {
        "orders": functools.partial(jaxtls.arx_orders, u, y, na=range(1, 5), nb=range(1, 5)),
        "fit": functools.partial(jaxtls.arx, u, y, na=4, nb=4, noise="equation"),
    }
    time_interleaved(calls, 1)
    times = time_interleaved(calls, ROUND_COUNT)
    table.print_row("1000 x 20000", 1e3 * times["orders"], times["orders"] / times["fit"])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    compare_fits()
    compare_simulation()
    compare_orders()
