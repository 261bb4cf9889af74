"""The noise on the signals of a system, and the noise that it implies on a lagged row."""

import dataclasses
import numbers
from typing import Any

import jax
import numpy as np

from jaxtls._api.options import MissingNoiseError
from jaxtls._arx.lags import Structure
from jaxtls._core.arrays import AnyArray, get_namespace, promote_arrays
from jaxtls._core.conversion import as_array
from jaxtls._core.validation import broadcast_batch_shapes
from jaxtls._execution.job import Argument

_NOISE_NAMES = ("equation", "equal", "standardize", "estimate")
_NOISE_HELP = """The options for noise are:
  noise="equation"            noise in the equation only: classic least squares
  noise=SignalNoise(u=, y=)   standard deviations of the signals' noise, up to a common factor
  noise="equal"               the same standard deviation on every signal
  noise="standardize"         the same fraction of each signal's standard deviation
  noise="estimate"            estimate the standard deviations from the residuals"""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SignalNoise:
    """Standard deviations of white noise. Each field may be a scalar, and 0 means no noise.

    Attributes:
        u: `(..., inputs)` the noise on the measured inputs.
        y: `(..., outputs)` the noise on the measured outputs.
        equation: `(..., outputs)` the disturbance that enters the system itself.
        corr: `(..., inputs, outputs)` the correlation between the noise on an input and the noise
            on an output at the same time step.
    """

    u: Any = 0
    y: Any = 0
    equation: Any = 0
    corr: Any = 0


def is_correlated(noise: SignalNoise) -> bool:
    """Return True unless `noise.corr` is the scalar number 0. Array values are not inspected."""
    return not (isinstance(noise.corr, numbers.Real) and noise.corr == 0)


def check_noise(noise: Any) -> None:
    """Raise an error unless `noise` is a `SignalNoise` or one of `_NOISE_NAMES`."""
    if noise is None:
        raise MissingNoiseError(
            f"arx needs noise=, because no default suits all data.\n{_NOISE_HELP}"
        )
    if not (isinstance(noise, SignalNoise) or (isinstance(noise, str) and noise in _NOISE_NAMES)):
        raise ValueError(f"Unknown noise={noise!r}.\n{_NOISE_HELP}")


def broadcast_noise(noise: SignalNoise, structure: Structure) -> SignalNoise:
    """Broadcast each field of `noise` to its core shape and to a common batch shape."""
    input_count, output_count = structure.input_count, structure.output_count
    core_shapes = {
        "u": (input_count,),
        "y": (output_count,),
        "equation": (output_count,),
        "corr": (input_count, output_count),
    }
    fields = vars(noise) | ({"u": 0} if noise.u is None else {})
    promoted = promote_arrays(*(as_array(fields[name], name) for name in core_shapes))
    arrays = dict(zip(core_shapes, promoted, strict=True))
    for name, core_shape in core_shapes.items():
        shape = arrays[name].shape
        size_pairs = zip(shape[::-1], core_shape[::-1], strict=False)
        if any(actual not in (1, expected) for actual, expected in size_pairs):
            raise ValueError(
                f"SignalNoise.{name} must be a scalar or have the trailing shape {core_shape}, for "
                f"{input_count} inputs and {output_count} outputs, but got {shape}. For one value "
                "per batch entry, pass std[..., None]."
            )
    batch_shape = broadcast_batch_shapes(
        {name: array.shape[: -len(core_shapes[name])] for name, array in arrays.items()}
    )
    xp = get_namespace(*arrays.values())
    return SignalNoise(
        **{name: xp.broadcast_to(arrays[name], batch_shape + core_shapes[name]) for name in arrays}
    )


def compute_column_stds(noise: SignalNoise, structure: Structure) -> AnyArray:
    """Return the noise standard deviations `(..., m)` of the columns of a lagged row.

    A negative value in `noise` gives a negative result, which the solver reports as invalid.
    """
    xp = get_namespace(noise.y)
    variance = noise.y**2 + noise.equation**2
    output_std = xp.where(variance == 0, 0, xp.sqrt(xp.where(variance == 0, 1, variance)))
    output_std = xp.where((noise.y < 0) | (noise.equation < 0), -1, output_std)
    regressor_signals = np.array(structure.signal_indices[: -structure.output_count])
    regressor_std = xp.concatenate([noise.y, noise.u], axis=-1)[..., regressor_signals]
    return xp.concatenate([regressor_std, output_std], axis=-1)


def make_noise_parameters(
    noise: SignalNoise, structure: Structure, has_correlation: bool
) -> dict[str, Argument]:
    """Return the noise parameters of a TLS solver. `noise` must come from `broadcast_noise`."""
    std = compute_column_stds(noise, structure)
    if not has_correlation or not structure.input_count:
        return {"noise_std": Argument(std, "c")}
    xp, taps = get_namespace(std), structure.taps.columns
    # Entry (i, j) is True if column i is an input and column j is an output at the same lag.
    is_simultaneous = np.array(
        [[(a.argument, b.argument, a.lag) == ("u", "y", b.lag) for b in taps] for a in taps]
    )
    input_indices, output_indices = (
        np.array([tap.column * (tap.argument == name) for tap in taps]) for name in ("u", "y")
    )
    cross_covariance = noise.corr * noise.u[..., :, None] * noise.y[..., None, :]
    cross_covariance = xp.where(xp.abs(noise.corr) <= 1, cross_covariance, np.nan)
    off_diagonal = cross_covariance[..., input_indices[:, None], output_indices[None]]
    off_diagonal = xp.where(xp.broadcast_to(is_simultaneous, off_diagonal.shape), off_diagonal, 0)
    is_diagonal = xp.broadcast_to(np.eye(len(taps), dtype=bool), off_diagonal.shape)
    signed_variance = (std * xp.abs(std))[..., None]
    covariance = xp.where(is_diagonal, signed_variance, off_diagonal + off_diagonal.mT)
    return {"noise_covariance": Argument(covariance, "rc")}
