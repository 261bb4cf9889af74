"""Fit ARX models."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtls._api.covariance import summarize_inputs
from jaxtls._api.grouping import Grouping, read_layout
from jaxtls._api.tls import read_truncation, tls
from jaxtls._arx.arguments import (
    align_noise,
    align_orders,
    remove_signal_offsets,
    restore_intercept,
)
from jaxtls._arx.estimation import estimate_noise
from jaxtls._arx.lags import Structure, make_lagged_inputs, read_signals
from jaxtls._arx.mismatch import ResidualStatistics, detect_noise_mismatch
from jaxtls._arx.model import ARX
from jaxtls._arx.noise import (
    SignalNoise,
    broadcast_noise,
    check_noise,
    compute_column_stds,
    is_correlated,
    make_noise_parameters,
)
from jaxtls._arx.overlap import OverlapSolver, add_filters
from jaxtls._arx.response import System
from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import AnyArray, get_namespace
from jaxtls._core.status import Status
from jaxtls._core.validation import check_flags, check_rank_or_alpha
from jaxtls._execution.evaluation import evaluate
from jaxtls._linalg.batched import safe_reciprocal, safe_sqrt
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import Model
from jaxtls._solvers.ols import LeastSquares
from jaxtls._solvers.pcr import PrincipalComponents
from jaxtls._solvers.problem import get_rank_tolerance
from jaxtls._solvers.status import select_status
from jaxtls._solvers.tls.solver import make_tls_solver
from jaxtls._statistics.lags import Tap
from jaxtls._windows.axis import WindowAxis
from jaxtls._windows.layout import Layout
from jaxtls._windows.specs import Window


def _merge_statuses(a: Array, b: Array) -> Array:
    """Return the status that takes precedence: the lower code, unless that code is `OK`."""
    return jnp.where((a == Status.OK) | (b == Status.OK), a + b, jnp.minimum(a, b))


def _merge_outputs(has_added_axis: bool, fit: Fit) -> Fit:
    """Convert a `pcr` fit with a batch axis of outputs to a multi-output fit."""
    output_axis = fit.status.ndim - 1 - has_added_axis
    assert fit.singular_values is not None
    # `pcr` accepts a constant signal, but here it leaves part of the dynamics unidentified.
    singular_values = jnp.moveaxis(fit.singular_values, -1, 0)
    is_deficient = singular_values[-1] <= get_rank_tolerance(singular_values) * singular_values[0]
    status = _merge_statuses(fit.status, select_status(is_deficient, Status.RANK_DEFICIENT))
    fields: dict[str, Any] = {
        name: jnp.moveaxis(getattr(fit, name), output_axis, -1)
        for name in ("coef", "intercept", "stderr", "sigma")
    }
    fields |= {name: getattr(fit, name).max(output_axis) for name in ("count", "rank", "dof")}
    return dataclasses.replace(fit, status=status.max(output_axis), **fields)


def _transfer_stderr(_: None, fit: Fit, stderr_fit: Fit) -> Fit:
    """Return `fit` with the rescaled `stderr` of `stderr_fit`, which has slightly fewer rows."""
    dtype = fit.coef.dtype
    dof_ratio = stderr_fit.dof.astype(dtype) * safe_reciprocal(fit.dof.astype(dtype))
    is_finite = jnp.isfinite(stderr_fit.stderr) & jnp.isfinite(fit.coef)
    stderr = jnp.where(is_finite, stderr_fit.stderr, 0) * safe_sqrt(dof_ratio)[..., None, None]
    is_weak = ~is_finite.all(axis=(-1, -2)) & (fit.rank == fit.coef.shape[-2])
    status = _merge_statuses(fit.status, select_status(is_weak, Status.WEAK))
    return dataclasses.replace(fit, stderr=jnp.where(is_finite, stderr, jnp.nan), status=status)


def _build_model(
    options: tuple[Structure, bool],
    fit: Fit,
    relative_noise: SignalNoise,
    estimation_status: Array | None,
    residuals: ResidualStatistics | None,
) -> ARX:
    """Convert `fit` to an `ARX` whose noise is `relative_noise` times `fit.sigma`.

    `options` is `(structure, has_correlation)`. `estimation_status` is the status of
    the noise estimation, or None if the noise was not estimated. `residuals` is None if the noise
    model is not tested.
    """
    structure, has_correlation = options
    na, d, batch_shape = structure.na, structure.output_count, fit.status.shape
    p, nb = fit.coef.shape[-2], np.array(structure.nb, int)
    sample_indices = np.arange(nb.max(initial=0))[:, None]
    # The row of `coef` for each entry of `b`. Index p selects a row of zero padding.
    b_indices = np.where(sample_indices < nb, na * d + np.cumsum(nb) - nb + sample_indices, p)

    def split_coef(coef: Array) -> tuple[Array, Array]:
        padded = jnp.concatenate([coef, jnp.zeros_like(coef[..., :1, :])], axis=-2)
        a = coef[..., : na * d, :].reshape(*batch_shape, na, d, d).mT
        return a, padded[..., b_indices, :].mT

    def scale_std(relative_std: Array, sigma: Array) -> Array:
        is_finite = jnp.isfinite(sigma) & jnp.isfinite(relative_std)
        std = jnp.where(is_finite, relative_std, 0) * jnp.where(is_finite, sigma, 0)
        return jnp.where(is_finite, std, jnp.nan)

    sigma = fit.sigma.reshape(*batch_shape, -1 if fit.sigma.size else 1)
    noise = SignalNoise(
        u=scale_std(relative_noise.u, sigma[..., :1]),
        y=scale_std(relative_noise.y, sigma),
        equation=scale_std(relative_noise.equation, sigma),
        corr=jnp.broadcast_to(relative_noise.corr, (*batch_shape, structure.input_count, d)),
    )
    if estimation_status is None:
        stderr, noise_status = fit.stderr, select_status(fit.dof == 0, Status.WEAK)
    else:
        stderr, noise_status = jnp.full_like(fit.stderr, jnp.nan), estimation_status
    status = _merge_statuses(fit.status, noise_status)
    if residuals is not None:
        system = System(*split_coef(residuals.coef), fit.intercept, noise)
        is_mismatch = detect_noise_mismatch(structure, system, has_correlation, residuals)
        status = _merge_statuses(status, select_status(is_mismatch, Status.NOISE_MISMATCH))
    (a, b), (a_stderr, b_stderr) = split_coef(fit.coef), split_coef(stderr)
    return ARX(
        a=a,
        b=b,
        intercept=fit.intercept,
        a_stderr=a_stderr,
        b_stderr=b_stderr,
        noise=noise,
        count=fit.count,
        rank=fit.rank,
        status=status,
        _structure=structure,
    )


def _to_signal_noise(column_stds: AnyArray, structure: Structure) -> SignalNoise:
    """Convert `column_stds (..., m)` to noise per signal, with 0 for an input whose `nb` is 0."""
    d, signal_indices = structure.output_count, structure.signal_indices
    input_columns = [signal_indices.index(d + i) if nb else 0 for i, nb in enumerate(structure.nb)]
    input_stds = column_stds[..., np.array(input_columns, int)]
    is_used = np.broadcast_to(np.array(structure.nb) > 0, input_stds.shape)
    input_stds = get_namespace(column_stds).where(is_used, input_stds, 0)
    return SignalNoise(u=input_stds, y=column_stds[..., -d:])


@dataclasses.dataclass(frozen=True)
class _Request:
    """The validated arguments of `arx`, with one method per estimator."""

    signals: dict[str, AnyArray]
    structure: Structure
    layout: Layout | None
    model: Model
    rank: int | None
    alpha: float | None
    has_correlation: bool  # between the noise on an input and the noise on an output

    def fit_least_squares(self) -> Fit:
        """Fit by ordinary least squares, or as `pcr` does if `rank` or `alpha` is set."""
        taps, layout = self.structure.taps, self.layout
        if self.rank is None and self.alpha is None:
            return make_lagged_inputs(self.signals, taps, layout).solve(LeastSquares(self.model))
        # Each output selects its own components, so the outputs become a batch axis.
        signals = {name: array[..., None, :, :] for name, array in self.signals.items()}
        signals["target"] = self.signals["y"].swapaxes(-1, -2)[..., None]
        model = dataclasses.replace(self.model, multi_output=False)
        solver = PrincipalComponents(model, self.rank, self.alpha, scale=True, pool=True)
        inputs = make_lagged_inputs(signals, taps._replace(y=(Tap("target", 0, 0),)), layout)
        return evaluate(_merge_outputs, layout is not None, inputs.solve(solver))

    def fit_total_least_squares(
        self, noise: SignalNoise | None, noise_tolerance: float
    ) -> tuple[Fit, SignalNoise, ResidualStatistics | None]:
        """Return the TLS fit, its noise divided by `sigma`, and the statistics of its residuals.

        `noise=None` standardizes.
        """
        structure, taps, layout = self.structure, self.structure.taps, self.layout
        has_correlation = self.has_correlation
        noise = noise and broadcast_noise(noise, structure)
        parameters = make_noise_parameters(noise, structure, has_correlation) if noise else {}
        truncation = read_truncation(
            self.rank, self.alpha, noise_tolerance, self.model.regressor_count
        )
        solver = make_tls_solver(
            self.model,
            truncation,
            standardize=noise is None,
            noise_groups=structure.signal_indices,
            extend_fit=add_filters,
        )
        max_lag = taps.max_lag if has_correlation else structure.max_overlap_lag
        if taps.max_lag >= self.signals["y"].shape[-2]:
            max_lag = 0  # No row is complete, so there are no lagged products to sum.
        inputs = make_lagged_inputs(self.signals, taps, layout)
        if layout is None or not isinstance(layout.axis, WindowAxis):
            fit, relative_std, residuals = inputs.solve(
                OverlapSolver(solver, len(taps.columns), max_lag), parameters
            )
        else:
            lagged_fit = inputs.solve(solver, parameters)
            # The standard errors come from rows with the delayed columns appended. Their windows
            # are `max_lag` rows shorter, so that they cover the same samples.
            extended_taps, delayed_indices = taps.append_delayed(max_lag)
            extended_inputs = make_lagged_inputs(self.signals, extended_taps, layout.trim(max_lag))
            stderr_solver = OverlapSolver(solver, len(taps.columns), max_lag, delayed_indices)
            stderr_fit, _, residuals = extended_inputs.solve(stderr_solver, parameters)
            fit = evaluate(_transfer_stderr, None, lagged_fit.fit, stderr_fit)
            relative_std = lagged_fit.relative_std
        if noise is None:
            return fit, _to_signal_noise(relative_std, structure), residuals
        # Insert any axis of windows or groups after the batch axes.
        index = (slice(None),) * (noise.y.ndim - 1) + (None,) * (layout is not None)
        noise = SignalNoise(**{name: array[index] for name, array in vars(noise).items()})
        return fit, noise, residuals

    def fit_with_estimated_noise(
        self,
    ) -> tuple[Fit, SignalNoise, AnyArray, ResidualStatistics | None]:
        """Return the TLS fit, followed by the results of `estimate_noise`."""
        structure, fit_intercept = self.structure, self.model.fit_intercept
        extended_taps, _ = structure.taps.append_delayed(structure.max_overlap_lag)
        covariance = summarize_inputs(make_lagged_inputs(self.signals, structure.taps, self.layout))
        extended = summarize_inputs(make_lagged_inputs(self.signals, extended_taps, self.layout))
        options = structure, fit_intercept
        noise, status, residuals = evaluate(estimate_noise, options, covariance, extended)
        fit = tls(covariance, noise=compute_column_stds(noise, structure), intercept=fit_intercept)
        return fit, noise, status, residuals


def arx(
    u: Any,
    y: Any,
    *,
    na: int,
    nb: Any = None,
    nk: Any = 1,
    noise: Any = None,
    intercept: bool = True,
    window: Window | None = None,
    by: Any = None,
    time: Any = None,
    group_count: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    noise_tolerance: float = 0.1,
) -> ARX:
    """Fit a dynamic model to the measured inputs and outputs of each entry of a batch.

        y[t] = a[0] @ y[t - 1] + ... + a[na - 1] @ y[t - na]
             + b[0] @ u[t - nk] + ... + b[nb - 1] @ u[t - nk - nb + 1] + intercept

    Rows whose history contains a NaN are excluded. Invalid values never raise an exception; they
    are reported in `ARX.status`, as is a total least squares fit that contradicts its `noise`.

    Args:
        u: The inputs `(..., n, inputs)`, `(n,)` for one input, or None for an autoregression.
        y: The outputs `(..., n, outputs)`, or `(n,)` for one output.
        na: The number of past outputs.
        nb: The number of samples of each input: one integer, or one per input.
        nk: The delay of each input, which may be 0: one integer, or one per input.
        noise: Required. "equation" selects classic least squares. For total least squares, pass
            "equal", "standardize", a `SignalNoise`, or "estimate" to estimate the standard
            deviations from the residuals.
        intercept: Whether the equation has a constant term.
        window: As for `tls`. Its size counts equations, each of which also uses earlier samples.
        by: As for `tls`. A group's rows must be consecutive samples. No lag crosses groups.
        time: As for `tls`. It delimits windows, but the lags always count rows.
        group_count: As for `tls`.
        rank: Truncate to this rank, as `tls` does, or as `pcr` does with `noise="equation"`.
        alpha: Truncate to the rank that a test at this significance level selects.
        noise_tolerance: As for `tls`.

    Returns:
        The fitted models.

    Example:
        >>> model = arx([1, 0, 0, 1, 0, 0], [0, 2, 1, 0.5, 2.25, 1.125], na=1, nb=1, noise="equal")
        >>> model.a.round(3), model.b.round(3)
        (array([[[0.5]]]), array([[[2.]]]))
    """
    check_noise(noise)
    check_flags(intercept=intercept)
    alignment = Alignment()
    signals, noise = read_signals(u, y, alignment), align_noise(noise, alignment)
    nb, nk = align_orders(nb, "nb", alignment), align_orders(nk, "nk", alignment)
    structure = Structure.from_orders(signals, na, nb, nk)
    regressor_count = len(structure.taps.X)
    grouping = Grouping(window, by, time, group_count)
    layout = read_layout(grouping, signals["y"].shape[-2], alignment)
    model = Model(regressor_count, bool(intercept), multi_output=True, cov=False)
    rank, alpha = check_rank_or_alpha(rank, alpha, regressor_count)
    signals, offsets = remove_signal_offsets(signals, noise, bool(intercept), layout)
    has_correlation = isinstance(noise, SignalNoise) and is_correlated(noise)
    request = _Request(signals, structure, layout, model, rank, alpha, has_correlation)

    estimation_status = residuals = None
    if noise == "equation":
        fit, relative_noise = request.fit_least_squares(), SignalNoise(equation=1)
    elif noise != "estimate":
        signal_noise = {"equal": SignalNoise(1, 1), "standardize": None}.get(noise, noise)
        fit, relative_noise, residuals = request.fit_total_least_squares(
            signal_noise, noise_tolerance
        )
    elif window is None and rank is None and alpha is None:
        fit, relative_noise, estimation_status, residuals = request.fit_with_estimated_noise()
    else:
        raise ValueError(
            'noise="estimate" needs a whole record at full rank. First fit without window, rank '
            "or alpha, then pass noise=model.noise."
        )
    fields = vars(broadcast_noise(relative_noise, structure)).values()
    relative_noise = SignalNoise(*(field.astype(fit.sigma.dtype) for field in fields))
    options = structure, has_correlation
    result = evaluate(_build_model, options, fit, relative_noise, estimation_status, residuals)
    result = evaluate(restore_intercept, None, result, offsets) if offsets else result
    labels, axis = alignment.labels, layout.axis if layout else None
    return dataclasses.replace(result, _axis=axis, _names=labels.names, _labels=labels)
