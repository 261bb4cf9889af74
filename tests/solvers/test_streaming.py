"""Incremental updates, merges and forgetting of a `Covariance`."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxtls
from jaxtls import Covariance, Exponential, Status
from tests import reference
from tests.support.assertions import assert_matches, assert_same_fits, index_batch
from tests.support.simulation import simulate_data

ROW_COUNT = 24


@given(
    seed=st.integers(0, 2**32 - 1),
    partition_ids=st.lists(st.integers(0, 4), min_size=ROW_COUNT, max_size=ROW_COUNT),
    methods=st.lists(
        st.sampled_from(["update", "update_row", "merge", "reverse merge"]), min_size=5, max_size=5
    ),
)
@example(
    seed=8090472,
    partition_ids=[int(row in (5, 14)) for row in range(ROW_COUNT)],
    methods=["update"] * 5,
)
def test_fit_is_invariant_to_partition_and_merge_order(seed, partition_ids, methods):
    rng = np.random.default_rng(seed)
    X, y = simulate_data(rng, n=ROW_COUNT, p=2, offset=1000)
    weights, state = rng.uniform(0.1, 10, ROW_COUNT), Covariance.empty(2)
    for partition_id, method in enumerate(methods):
        # Mask the other rows with NaN, so that all partitions share one compiled shape.
        is_in_partition = np.equal(partition_ids, partition_id)
        masked_y = np.where(is_in_partition, y, np.nan)
        if method == "update":
            state = state.update(X, masked_y, weights=weights)
        elif method == "update_row":
            for i in rng.permutation(np.flatnonzero(is_in_partition)):
                state = state.update_row(X[i], y[i], weight=weights[i])
        else:
            other = jaxtls.covariance(X, masked_y, weights=weights)
            state = state.merge(other) if method == "merge" else other.merge(state)
    fit = jaxtls.tls(state, noise="equal", cov=True)
    assert_matches(fit, reference.tls(X, y, "equal", weights))


def test_float32_stays_accurate_over_ten_million_row_updates(rng):
    X, y = (a.astype(np.float32) for a in simulate_data(rng, n=10**7, p=1, offset=1000))

    def add_row(state, row):
        return state.update_row(*row), None

    state, _ = jax.lax.scan(add_row, Covariance.empty(1), (jnp.asarray(X), jnp.asarray(y)))
    fit = jaxtls.tls(state, noise="equal")
    assert fit.coef.dtype == np.float32
    expected = reference.tls(X.astype(float), y.astype(float), "equal")
    for name in ("coef", "stderr", "sigma", "count"):
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), 1e-4)


def test_forget_before_each_row_matches_exponential_window(rng, dtype):
    X, y = (jnp.asarray(a, dtype) for a in simulate_data(rng, (3,), n=60, p=2))
    y = y.at[1, 20:30].set(jnp.nan)

    def process_row(state, row):
        state = state.forget(0.5 ** (1 / 7)).update_row(*row)
        return state, jaxtls.ols(state)

    _, fits = jax.lax.scan(process_row, Covariance.empty(2, 3), (X.swapaxes(0, 1), y.T))
    for i, end in ((0, 59), (1, 25), (1, 59), (2, 9)):
        rows = (np.asarray(a[i, : end + 1], float) for a in (X, y))
        expected = reference.ols(*rows, discounts=0.5 ** (np.arange(end, -1, -1) / 7))
        assert_matches(index_batch(fits, (end, i)), expected, 1000 * np.finfo(dtype).eps)
    windowed = jaxtls.ols(X, y, window=Exponential(7))
    np.testing.assert_allclose(fits.coef[9:].swapaxes(0, 1), windowed.coef[:, 9:], 1e-4)


@pytest.mark.parametrize(("xp", "array_type"), [(np, np.ndarray), (jnp, jax.Array)])
def test_empty_state_adopts_array_type_and_dtype_of_first_update(rng, dtype, xp, array_type):
    X, y = (xp.asarray(a, dtype) for a in simulate_data(rng, n=ROW_COUNT, p=2))
    empty = Covariance.empty(2)
    assert jaxtls.ols(empty).status == Status.TOO_FEW_ROWS
    for state in (empty.update(X, y), empty.update_row(X[0], y[0])):
        assert_state_type(state, array_type, dtype)


def assert_state_type(state, array_type, dtype):
    assert all(isinstance(leaf, array_type) for leaf in jax.tree.leaves(state))
    assert state.mean.dtype == dtype


def test_transformed_empty_state_still_adopts_type_of_first_update(rng, dtype):
    """`dtype` sets JAX's x64 mode and the dtype of the JAX arrays."""
    (X, y), empty = simulate_data(rng, n=ROW_COUNT, p=2), Covariance.empty(2)
    for state in (
        jax.tree.map(lambda leaf: leaf, empty),
        pickle.loads(pickle.dumps(empty)),
        jax.jit(lambda state: state)(empty),
        empty.forget(0.5),
        empty.merge(empty),
        index_batch(Covariance.empty(2, 3), 0),
    ):
        for host_dtype in (np.float32, np.float64):
            rows = X.astype(host_dtype), y.astype(host_dtype)
            assert_state_type(state.update(*rows), np.ndarray, host_dtype)
            assert_state_type(state.update_row(*index_batch(rows, 0)), np.ndarray, host_dtype)
        assert_state_type(state.update(1j * X, y), np.ndarray, np.complex128)
        assert_state_type(jaxtls.covariance(X, y).merge(state), np.ndarray, np.float64)
    assert_state_type(jax.device_get(empty).update(X, y), np.ndarray, np.float64)

    rows = jnp.asarray(X, dtype), jnp.asarray(y, dtype)
    scanned, _ = jax.lax.scan(lambda s, row: (s.forget(0.9).update_row(*row), None), empty, rows)
    for state in (
        scanned,
        scanned.update_row(np.float32(X[0]), np.float32(y[0])),
        jax.jit(Covariance.update)(empty, *rows),
        jax.vmap(Covariance.update_row)(Covariance.empty(2, ROW_COUNT), *rows),
    ):
        assert_state_type(state, jax.Array, dtype)


def test_update_row_matches_reference_on_large_multi_output_batch(rng):
    X, y = simulate_data(rng, (5003,), n=8, p=2, output_count=2)
    X[7, 3, 0], y[8, 4, 1] = np.nan, np.inf
    state = Covariance.empty(2, 5003, outputs=2)
    for t in range(8):
        state = state.update_row(X[:, t], y[:, t])
    fit = jaxtls.ols(state)
    assert np.flatnonzero(~fit.ok).tolist() == [8]
    for i in (0, 7, 9, 5002):
        assert_matches(index_batch(fit, i), reference.ols(X[i], y[i]))


def test_forget_zero_clears_bad_value(rng):
    X, y = simulate_data(rng, n=ROW_COUNT, p=2)
    invalid_state = jaxtls.covariance(1e9 * X, y).update_row(X[0], np.inf)
    assert jaxtls.ols(invalid_state.forget(0.5).update(X, y)).status == Status.BAD_VALUE
    assert_matches(jaxtls.ols(invalid_state.forget(0).update(X, y)), reference.ols(X, y))


def test_invalid_forget_factor_invalidates_only_its_channel(rng):
    state = jaxtls.covariance(*simulate_data(rng, (3,), n=ROW_COUNT, p=2))
    fit = jaxtls.ols(state.forget([0.3, 1.5, np.nan]))
    assert fit.status.tolist() == [Status.OK, Status.BAD_VALUE, Status.BAD_VALUE]
    assert_same_fits(index_batch(fit, 0), index_batch(jaxtls.ols(state), 0))


make_empty_state = functools.partial(Covariance.empty, 2, 5)


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: make_empty_state().update(np.ones((5, 2)), np.ones(5)), "call update_row"),
        (lambda: make_empty_state().update(np.ones((9, 3)), np.ones(9)), "the same columns"),
        (lambda: make_empty_state().update_row(np.ones((5, 3)), np.ones(5)), r"x \(..., 2\)"),
        (lambda: Covariance.empty(2).update_row(np.ones((9, 2)), np.ones(9)), "call update for"),
        (lambda: make_empty_state().merge(Covariance.empty(3)), "the same columns"),
        (lambda: make_empty_state().forget(2), "from 0 to 1"),
        (lambda: Covariance.empty(0), "positive integer"),
    ],
)
def test_invalid_arguments_raise_with_hint(call, hint):
    with pytest.raises(ValueError, match=hint):
        call()
