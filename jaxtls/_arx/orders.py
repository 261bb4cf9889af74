"""Score a grid of ARX orders in one pass over the data."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtls._api.covariance import Covariance, summarize_inputs
from jaxtls._api.ols import ols
from jaxtls._arx.arguments import remove_signal_offsets
from jaxtls._arx.lags import Structure, make_lagged_inputs, read_sample_counts, read_signals
from jaxtls._core.alignment import Alignment
from jaxtls._core.arrays import AnyArray
from jaxtls._core.validation import check_flags, check_probability
from jaxtls._execution.evaluation import evaluate
from jaxtls._linalg.batched import multi_dot
from jaxtls._statistics.lags import Taps

_CRITERIA = ("aic", "bic", "holdout")
_MAX_CANDIDATES = 2**15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Orders:
    """The scores `(..., candidates)` of least squares fits. Lower is better; a failed fit is NaN.

    Attributes:
        aic: `n log det(residual covariance) + 2 k`, for `k` coefficients and `n` rows.
        bic: `n log det(residual covariance) + k log n`.
        holdout: The RMS one-step error on the last rows, for a fit to the preceding rows. With
            several outputs it is the geometric mean of their errors.
        candidates: `(na, nb, nk)` for each score.
    """

    aic: AnyArray
    bic: AnyArray
    holdout: AnyArray
    candidates: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    def best(self, criterion: str = "bic") -> dict[str, int]:
        """Return the keywords for `arx` with the lowest mean score over the batch.

        This method does not work under `jit`. To select orders per batch entry, index `candidates`
        with the `argmin` of a score.

        Args:
            criterion: "aic", "bic" or "holdout".
        """
        if criterion not in _CRITERIA:
            raise ValueError(f"criterion must be one of {_CRITERIA}, but got {criterion!r}.")
        scores = np.asarray(getattr(self, criterion)).reshape(-1, len(self.candidates))
        scores = scores[~np.isnan(scores).all(axis=1)]
        if not len(scores):
            raise ValueError("No candidate could be fitted. Try lower orders, or more rows.")
        index = np.argmin(np.where(np.isnan(scores), np.inf, scores).mean(axis=0))
        return dict(zip(("na", "nb", "nk"), self.candidates[index], strict=True))


def _score_candidates(
    options: tuple[tuple[tuple[bool, ...], ...], bool], training: Covariance, holdout: Covariance
) -> list[Array]:
    """Return the AIC, BIC and holdout error `(..., candidates)`, computed from the R factors.

    `options` is `(masks, fit_intercept)`, with one mask over the regressors per candidate.
    """
    (masks, fit_intercept), p, merged = options, training.regressors, training.merge(holdout)

    def make_factor(covariance: Covariance, origin: Covariance) -> Array:
        """Return a factor of the scatter about `origin.mean`, or about 0 without an intercept."""
        offset = covariance.mean - origin.mean if fit_intercept else covariance.mean
        offset = jnp.sqrt(covariance.count)[..., None, None] * offset[..., None, :]
        return jnp.concatenate([covariance.factor, offset], axis=-2)

    # On axis 0, index 0 serves the information criteria and index 1 the holdout error.
    fit_factors = jnp.stack([make_factor(merged, merged), make_factor(training, training)])
    test_factors = jnp.stack([fit_factors[0], make_factor(holdout, training)])
    column_count = fit_factors.shape[-1]
    # One identity row per excluded regressor fixes its coefficient at 0 and keeps the rank full.
    identity_rows = jnp.eye(p, column_count, dtype=fit_factors.dtype)
    identity_rows += jnp.zeros_like(fit_factors[..., :1, :])

    def score_candidate(mask: Array) -> list[Array]:
        is_included = jnp.pad(mask, (0, column_count - p), constant_values=True)
        rows = jnp.concatenate(
            [jnp.where(is_included, fit_factors, 0), jnp.where(is_included, 0, identity_rows)], -2
        )
        coef = ols(rows[..., :p], rows[..., p:], intercept=False, multi_output=True).coef
        residuals, test_residuals = test_factors[..., p:] - multi_dot(test_factors[..., :p], coef)
        n, d = merged.count, coef.shape[-1]
        term_count = mask.sum(dtype=coef.dtype) + fit_intercept
        residual_covariance = multi_dot(residuals.mT, residuals) / n[..., None, None]
        deviance = n * jnp.linalg.slogdet(residual_covariance)[1]
        deviance = jnp.where(n >= term_count + d, deviance, jnp.nan)
        mean_squares = (test_residuals**2).sum(axis=-2) / holdout.count[..., None]
        holdout_error = jnp.exp(jnp.log(mean_squares).mean(-1) / 2)
        return [
            deviance + 2 * term_count * d,
            deviance + jnp.log(n) * term_count * d,
            jnp.where(training.count > term_count, holdout_error, jnp.nan),
        ]

    return [jnp.moveaxis(score, 0, -1) for score in lax.map(score_candidate, jnp.array(masks))]


def arx_orders(
    u: Any,
    y: Any,
    *,
    na: Any,
    nb: Any = 0,
    nk: Any = 1,
    intercept: bool = True,
    holdout: float = 0.25,
) -> Orders:
    """Score every combination of the given orders, by least squares on the rows common to all.

    Noise on the measured signals biases least squares toward orders that are too high, so choose
    the lowest orders whose score is close to the best.

    Args:
        u: The inputs, as for `arx`.
        y: The outputs, as for `arx`.
        na: The values of `na` to try, such as `range(1, 5)`, or a single value.
        nb: The values of `nb` to try. Each value applies to every input.
        nk: The values of `nk` to try. Each value applies to every input.
        intercept: Whether the equation has a constant term.
        holdout: The fraction of the rows, at the end, on which `Orders.holdout` is measured.

    Returns:
        The scores of every candidate.
    """
    check_flags(intercept=intercept)
    holdout_fraction = check_probability("holdout", holdout)
    signals = read_signals(u, y, Alignment())
    signals, _ = remove_signal_offsets(signals, None, bool(intercept), None)
    grid = [read_sample_counts(name, value) for name, value in (("na", na), ("nb", nb), ("nk", nk))]
    if "u" not in signals:
        grid[1:] = (0,), (1,)
    if (candidate_count := math.prod(map(len, grid))) > _MAX_CANDIDATES:
        raise ValueError(
            f"na, nb and nk give {candidate_count} combinations, but at most {_MAX_CANDIDATES} can "
            "be scored. Pass fewer values, such as a range with a step."
        )
    candidates = tuple(orders for orders in itertools.product(*grid) if any(orders[:2]))
    if not candidates:
        raise ValueError(
            f"na={na!r} and nb={nb!r} leave no model with a regressor. Increase na or nb."
        )
    row_count = signals["y"].shape[-2]
    max_lag = max(max(na, nk + nb - 1 if nb else 0) for na, nb, nk in candidates)
    if max_lag >= row_count:
        raise ValueError(
            f"na, nb and nk reach back {max_lag} rows, but y has {row_count}, so no row is common "
            "to all candidates. Pass lower values."
        )
    candidate_taps = [Structure.from_orders(signals, *orders).taps for orders in candidates]
    regressor_taps = tuple(dict.fromkeys(tap for taps in candidate_taps for tap in taps.X))
    all_taps = Taps(regressor_taps, candidate_taps[0].y)

    def summarize_rows(rows: slice) -> Covariance:
        sliced_signals = {name: array[..., rows, :] for name, array in signals.items()}
        return summarize_inputs(make_lagged_inputs(sliced_signals, all_taps))

    split_row = row_count - round(holdout_fraction * max(row_count - all_taps.max_lag, 0))
    training_covariance = summarize_rows(slice(split_row))
    holdout_covariance = summarize_rows(slice(max(split_row - all_taps.max_lag, 0), None))
    tap_sets = (set(taps.X) for taps in candidate_taps)
    masks = tuple(tuple(tap in tap_set for tap in regressor_taps) for tap_set in tap_sets)
    aic, bic, holdout_error = evaluate(
        _score_candidates, (masks, bool(intercept)), training_covariance, holdout_covariance
    )
    return Orders(aic, bic, holdout_error, candidates)
