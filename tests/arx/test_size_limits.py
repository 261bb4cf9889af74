"""Orders, delays and lengths that are far larger than the record."""

import itertools

import numpy as np
import pytest

import jaxtls
from jaxtls import SignalNoise, Status

HUGE = 10**9
SIGNAL = np.random.default_rng(0).normal(size=300)


@pytest.mark.parametrize("lags", [HUGE, range(HUGE), itertools.count()], ids=type)
def test_lagged_rejects_too_many_columns(lags):
    with pytest.raises(ValueError, match="at most 2048"):
        jaxtls.lagged(SIGNAL, lags)


def test_single_huge_lag_gives_missing_column():
    np.testing.assert_array_equal(jaxtls.lagged(SIGNAL, [HUGE]), np.full((300, 1), np.nan))


def test_huge_delay_gives_too_few_rows():
    model = jaxtls.arx(SIGNAL, SIGNAL, na=1, nb=1, nk=HUGE, noise=SignalNoise(1, 1, corr=0.5))
    assert model.status == Status.TOO_FEW_ROWS
    assert model.nk == (HUGE,)
    assert np.isnan(model.simulate(SIGNAL)).all()
    assert np.isnan(model.predict(SIGNAL, SIGNAL)).all()
    assert np.isnan(model.frequency_response(0.1)).all()
    with pytest.raises(ValueError, match="at most 2048 states"):
        model.state_space()
    with pytest.raises(ValueError, match="longer than the model's"):
        model.check(SIGNAL, SIGNAL)


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ({"na": range(HUGE)}, "at most 2048 entries"),
        ({"na": HUGE}, "no row is common"),
        ({"nk": [1, HUGE]}, "no row is common"),
        ({"na": range(99), "nb": range(99), "nk": range(99)}, "970299 combinations"),
    ],
)
def test_arx_orders_rejects_huge_grid(orders, message):
    with pytest.raises(ValueError, match=message):
        jaxtls.arx_orders(SIGNAL, SIGNAL, **{"na": 1, "nb": 1} | orders)


def test_simulate_rejects_huge_step_count():
    with pytest.raises(ValueError, match="steps must be at most"):
        jaxtls.arx(None, SIGNAL, na=1, noise="equation").simulate(None, steps=HUGE)
