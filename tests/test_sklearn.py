"""The scikit-learn regressors."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxtls.sklearn import FitWarning, PCRRegressor, StepwiseRegressor, TLSRegressor
from tests import reference
from tests.support.simulation import simulate_data

pytestmark = pytest.mark.usefixtures("fast_compilation")


@pytest.mark.filterwarnings("ignore::jaxtls.sklearn.FitWarning")
@pytest.mark.parametrize(
    "regressor", [TLSRegressor("equal"), PCRRegressor(), StepwiseRegressor()], ids=repr
)
def test_regressors_pass_check_estimator(regressor):
    results = check_estimator(regressor, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_grid_search_over_pipeline_matches_reference(rng):
    X, y = simulate_data(rng, n=60)
    X = pd.DataFrame(X, columns=["a", "b", "c"])
    scaler = StandardScaler().set_output(transform="pandas")
    grid = {"tlsregressor__noise": [[9, 0, 0, 0.01], [1, 1, 1, 1]]}
    search = GridSearchCV(make_pipeline(scaler, TLSRegressor()), grid, cv=3).fit(X, y)
    best_regressor = search.best_estimator_[-1]
    expected = reference.tls(scaler.fit_transform(X).to_numpy(), y, best_regressor.noise)
    np.testing.assert_allclose(best_regressor.coef_, expected.coef)
    assert search.score(X, y) == pytest.approx(expected.r2)
    assert list(best_regressor.result_.to_frame().index) == ["a", "b", "c", "intercept"]


def test_non_ok_status_warns_or_raises(rng):
    X, y = simulate_data(rng)
    with pytest.warns(FitWarning, match="NONGENERIC"):
        TLSRegressor("equal").fit(X[:, [0, 0, 1]], y)
    X[0, 0] = np.inf
    with pytest.raises(ValueError, match="BAD_VALUE"):
        TLSRegressor("equal").fit(X, y)


@pytest.mark.parametrize("output_count", [None, 2])
def test_cross_validation_scores_complete_rows(rng, output_count):
    X, y = simulate_data(rng, n=120, output_count=output_count)
    X[::40, 1], y.reshape(120, -1)[7::40, -1] = np.nan, np.nan
    is_complete, expected = ~np.isnan(np.column_stack([X, y])).any(axis=1), []
    for train, test in KFold(3).split(X):
        fit, test = reference.tls(X[train], y[train], "equal"), test[is_complete[test]]
        expected.append(r2_score(y[test], X[test] @ fit.coef + fit.intercept))
    np.testing.assert_allclose(cross_val_score(TLSRegressor("equal"), X, y, cv=3), expected)


def test_grid_search_with_missing_rows_selects_best_candidate(rng):
    X, y = simulate_data(rng, n=120)
    X[::20, 0] = np.nan
    pipeline = make_pipeline(StandardScaler(), PCRRegressor())
    search = GridSearchCV(pipeline, {"pcrregressor__rank": [0, 3]}, cv=3).fit(X, y)
    assert search.best_params_ == {"pcrregressor__rank": 3}


def test_score_applies_sample_weight_to_complete_rows(rng):
    (X, y), sample_weight = simulate_data(rng), rng.uniform(1, 9, 40)
    regressor = TLSRegressor("equal").fit(X, y)
    expected = r2_score(y[3:], regressor.predict(X[3:]), sample_weight=sample_weight[3:])
    X[0, 0], y[1], sample_weight[2] = np.nan, np.nan, np.nan
    for outputs in (y, y[:, None], pd.DataFrame(y)):
        assert regressor.score(X, outputs, sample_weight) == pytest.approx(expected)
    assert regressor.score(X, np.full(40, 2.0)) == 0
    with pytest.raises(ValueError, match="all 2 rows have a missing value"):
        regressor.score(X[:2], y[:2])
    with pytest.raises(ValueError, match="infinity"):
        regressor.score(X, np.where(np.arange(40) == 5, np.inf, y))


def test_masked_values_are_missing_in_every_method(rng):
    (X, y), weights = simulate_data(rng), rng.uniform(1, 2, 40)
    expected = reference.tls(X[3:], y[3:], "equal", weights=weights[3:])
    predictions = X[3:] @ expected.coef + expected.intercept
    X[0, 1] = y[1] = weights[2] = -9999
    X, y, weights = (np.ma.masked_equal(array, -9999) for array in (X, y, weights))
    regressor = TLSRegressor("equal").fit(X, y, weights)
    np.testing.assert_allclose(regressor.coef_, expected.coef)
    np.testing.assert_allclose(regressor.fit(list(X), y, weights).coef_, expected.coef)
    assert np.flatnonzero(np.isnan(regressor.predict(X))).tolist() == [0]
    expected_score = r2_score(y[3:], predictions, sample_weight=weights[3:])
    assert regressor.score(X, y, weights) == pytest.approx(expected_score)


@pytest.mark.parametrize("argument", ["y", "weights"])
def test_mismatched_row_labels_are_refused(rng, argument):
    (X, y), weights = simulate_data(rng), rng.uniform(1, 2, 40)
    expected = reference.tls(X, y, "equal", weights=weights)
    score = r2_score(y, X @ expected.coef + expected.intercept, sample_weight=weights)
    X = pd.DataFrame(X, columns=["a", "b", "c"]).astype({"b": object})
    arguments = {"y": pd.Series(y), "weights": pd.Series(weights)}
    regressor = TLSRegressor("equal").fit(X, *arguments.values())
    np.testing.assert_allclose(regressor.coef_, expected.coef)
    assert regressor.score(X, *arguments.values()) == pytest.approx(score)
    arguments[argument] = arguments[argument][::-1]
    for method in (regressor.score, regressor.fit):
        with pytest.raises(ValueError, match="different pandas indexes"):
            method(X, *arguments.values())


def test_column_labels_are_matched_or_refused(rng):
    (X, y), noise = simulate_data(rng, output_count=2), [1, 2, 3, 4, 5]
    expected = reference.tls(X, y, noise)
    X, y = pd.DataFrame(X, columns=["a", "b", "c"]), pd.DataFrame(y, columns=["u", "v"])
    regressor = TLSRegressor(pd.Series(noise, [*X, *y])[::-1]).fit(X, y)
    np.testing.assert_allclose(regressor.coef_, expected.coef.T)
    assert regressor.score(X, y[["v", "u"]]) == pytest.approx(expected.r2.mean())
    with pytest.raises(ValueError, match="labels"):
        regressor.score(X, y.rename(columns={"v": "w"}))
    # scikit-learn checks only column names that are strings.
    X.columns = [10, 20, 30]
    regressor = TLSRegressor(noise).fit(X, y)
    np.testing.assert_allclose(regressor.predict(X[[30, 10, 20]]), regressor.predict(X))
