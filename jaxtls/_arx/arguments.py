"""The labels of the options of `arx`, and the offsets of its signals."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._api.offsets import remove_offset
from jaxtls._arx.model import ARX
from jaxtls._arx.noise import SignalNoise
from jaxtls._core.alignment import Alignment, Role
from jaxtls._core.arrays import AnyArray, get_compute_dtype, get_namespace
from jaxtls._core.labels import get_axes
from jaxtls._windows.layout import Layout

_NOISE_ROLES: dict[str, tuple[Role, ...]] = {
    "u": ("regressors",),
    "y": ("outputs",),
    "equation": ("outputs",),
    "corr": ("regressors", "outputs"),
}


def align_orders(value: Any, name: str, alignment: Alignment) -> Any:
    """Return `nb` or `nk` in the order of the inputs, if it is labeled."""
    axes = get_axes(value)
    return alignment.align(np.asarray(value), axes, name, "regressors").tolist() if axes else value


def align_noise(noise: Any, alignment: Alignment) -> Any:
    """Return `noise` with each labeled field of a `SignalNoise` in the order of the signals."""
    if not isinstance(noise, SignalNoise):
        return noise
    fields = {
        name: alignment.read(value, f"noise.{name}", *_NOISE_ROLES[name])
        for name, value in vars(noise).items()
        if get_axes(value)
    }
    return dataclasses.replace(noise, **fields)


def remove_signal_offsets(
    signals: dict[str, AnyArray], noise: Any, has_intercept: bool, layout: Layout | None
) -> tuple[dict[str, AnyArray], dict[str, AnyArray]]:
    """Apply `remove_offset` to `signals`. Return them, and the offsets of those that have one."""
    xp = get_namespace(*signals.values(), *jax.tree.leaves(noise))
    dtype, shifted_signals, offsets = get_compute_dtype([*signals.values()], xp), {}, {}
    for name, signal in signals.items():
        shifted_signals[name], offset = remove_offset(signal, name, dtype, has_intercept, layout)
        if offset is not None:
            offsets[name] = offset if layout is None else offset[..., None, :, :]
    return shifted_signals, offsets


def restore_intercept(_: None, model: ARX, offsets: dict[str, Array]) -> ARX:
    """Return the model of the original signals, given that of the signals minus `offsets`."""
    intercept = model.intercept
    for name, terms in offsets.items():
        gain = (model.a if name == "y" else model.b).sum(axis=-3)
        gain = jnp.where(jnp.isnan(gain), 0, gain)
        gain -= jnp.eye(gain.shape[-1], dtype=gain.dtype) if name == "y" else 0
        intercept -= (gain * terms.sum(axis=-1)[..., None, :]).sum(axis=-1)
    return dataclasses.replace(model, intercept=intercept)
