"""The reference point of a fit whose data had offsets that its dtype cannot resolve."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._linalg.batched import safe_sqrt


class Origin(NamedTuple):
    """The offsets that were subtracted, each as two `split_terms`, and the intercept there.

    The prediction is `(X - x) @ coef + intercept + y`. Every field has the batch axes of the fit.
    """

    x: AnyArray  # (..., p, 2)
    y: AnyArray  # (..., d, 2)
    intercept: AnyArray  # (..., d)

    def replace_missing(self, intercept: AnyArray) -> Origin:
        """Move the origin of each NaN fit to zero, where it takes the given `intercept`."""
        xp, is_missing = get_namespace(*self), self.intercept != self.intercept
        is_fit_missing = is_missing.any(axis=-1)[..., None, None]
        return Origin(
            xp.where(is_fit_missing, 0, self.x),
            xp.where(is_fit_missing, 0, self.y),
            xp.where(is_missing, intercept.reshape(is_missing.shape), self.intercept),
        )


def _zero_nan(array: Array) -> Array:
    return jnp.where(jnp.isnan(array), 0, array)


def _shift_covariance(cov: Array, x: Array) -> Array:
    """Return `cov (..., p + 1, d, p + 1, d)` for an intercept reduced by `x (..., p) @ coef`."""
    for factor in x, x.conj():
        shift = (cov[..., :-1, :, :, :] * factor[..., None, None, None]).sum(axis=-4)
        cov = jnp.moveaxis(cov.at[..., -1, :, :, :].subtract(shift), (-4, -3), (-2, -1))
    return cov


def restore_offsets(keeps_cov: bool, fit: Any, x: Array, y: Array) -> Any:
    """Convert the `Fit` of data from which the offsets `x` and `y` were subtracted.

    The offsets broadcast to those of `Origin`. Unless `x` is zero, `fit` must have a `cov`.
    """
    batch_shape, p = fit.status.shape, x.shape[-2]
    d = fit.intercept.shape[-1] if fit._is_multi_output else 1
    origin = Origin(
        jnp.broadcast_to(x, (*batch_shape, p, 2)),
        jnp.broadcast_to(y, (*batch_shape, d, 2)),
        fit.intercept.reshape(*batch_shape, d),
    )
    x, coef = origin.x.sum(axis=-1), _zero_nan(fit.coef).reshape(*batch_shape, p, d)
    intercept = origin.intercept + origin.y.sum(axis=-1) - (x[..., None] * coef).sum(axis=-2)
    fit = dataclasses.replace(fit, intercept=intercept.reshape(fit.intercept.shape), _origin=origin)
    if fit.cov is None:
        return fit
    cov = _shift_covariance(_zero_nan(fit.cov).reshape(*batch_shape, p + 1, d, p + 1, d), x)
    variance = jnp.diagonal(cov[..., -1, :, -1, :], axis1=-2, axis2=-1).real
    stderr = safe_sqrt(variance).reshape(fit.intercept.shape)
    cov = jnp.where(jnp.isnan(fit.cov), jnp.nan, cov.reshape(fit.cov.shape))
    return dataclasses.replace(
        fit,
        intercept_stderr=jnp.where(jnp.isnan(fit.intercept_stderr), jnp.nan, stderr),
        cov=cov if keeps_cov else None,
    )
