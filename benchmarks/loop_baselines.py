"""Baselines that fit one X `(n, p)` and y `(n,)` with standard errors, called in a loop."""

import numpy as np
import odrpack
import statsmodels.api as sm


def fit_odrpack(X, y, x_std, y_std):
    """Fit a linear model with odrpack, using analytic Jacobians and a least squares start."""
    n, p = X.shape

    def predict(x, beta):
        return beta[:p] @ x.reshape(p, n) + beta[p]

    x_shape = (p, n) if p > 1 else (n,)
    return odrpack.odr_fit(
        predict,
        X.T.reshape(x_shape),
        y,
        np.linalg.lstsq(np.column_stack([X, np.ones(n)]), y)[0],
        weight_x=x_std.T.reshape(x_shape) ** -2,
        weight_y=y_std**-2,
        jac_beta=lambda x, _: np.vstack([x, np.ones(n)]),
        jac_x=lambda _, beta: np.repeat(beta[:p], n).reshape(x_shape),
    )


def fit_statsmodels_rlm(X, y):
    """Return the parameters and standard errors of statsmodels' robust linear model."""
    fit = sm.RLM(y, sm.add_constant(X)).fit()
    return fit.params, fit.bse


def fit_statsmodels_hac(X, y):
    """Return the HAC standard errors, with 4 lags, of statsmodels' OLS."""
    return sm.OLS(y, sm.add_constant(X)).fit(cov_type="HAC", cov_kwds={"maxlags": 4}).bse


def fit_statsmodels_stepwise(X, y):
    """Return the stepwise regression slopes, refitting OLS for each candidate column."""
    selected = []

    def fit_columns(columns):
        return sm.OLS(y, np.column_stack([np.ones(len(y)), X[:, columns]])).fit()

    while True:
        current_fit = fit_columns(selected)
        if selected and current_fit.pvalues[1:].max() > 0.1:
            del selected[current_fit.pvalues[1:].argmax()]
            continue
        trials = {j: fit_columns([*selected, j]) for j in range(X.shape[1]) if j not in selected}
        best_column = max(trials, key=lambda j: abs(trials[j].tvalues[-1]), default=None)
        if best_column is None or trials[best_column].pvalues[-1] >= 0.05:
            coef = np.zeros(X.shape[1])
            coef[selected] = current_fit.params[1:]
            return coef
        selected.append(best_column)
