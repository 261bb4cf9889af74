"""Textbook selection procedures, which refit the model for every significance test."""

import numpy as np
import scipy.stats

from tests.reference.centered_data import CenteredData
from tests.reference.total_least_squares import build_noise_covariance


def _compute_rss(X, y):
    """Return the residual sum of squares of the least squares fit of `y` on `X`."""
    return np.sum((y - X @ np.linalg.lstsq(X, y, rcond=0)[0]) ** 2)


def _compute_partial_f(X, y, other_columns, column, total_dof):
    """Return the partial F statistic and p-value of `column`, given `other_columns`."""
    dof = total_dof - len(other_columns) - 1
    reduced_rss, full_rss = (
        _compute_rss(X[:, columns], y) for columns in (other_columns, [*other_columns, column])
    )
    f_statistic = (reduced_rss - full_rss) * dof / full_rss
    return f_statistic, scipy.stats.f.sf(f_statistic, 1, dof)


def _fit_on_basis(data, basis, **fields):
    """Return the least squares fit on the columns of `X @ basis`."""
    q, r = np.linalg.qr(data.X @ basis)
    inverse_factor = np.linalg.solve(r.T, basis.T).T
    coef, rank = inverse_factor @ (q.T @ data.Y), basis.shape[1]
    dof = data.dof - rank
    variance = ((data.Y - data.X @ coef) ** 2).sum(keepdims=True) / dof
    sigma = np.sqrt(variance[0, 0])
    return data.build_fit(
        coef, inverse_factor @ inverse_factor.T, variance, sigma=sigma, dof=dof, rank=rank, **fields
    )


def pcr(
    X, y, alpha=None, rank=None, scale=True, pool=True, weights=None, intercept=True, discounts=None
):
    """Return the principal component regression, by backward elimination or at a given `rank`."""
    data = CenteredData(X, y, weights, intercept, discounts)
    column_norms = np.linalg.norm(data.X, axis=0) if scale else np.ones_like(data.X[0])
    _, s, Vt = np.linalg.svd(data.X / column_norms, full_matrices=len(data.X) < data.p)
    s, basis = np.pad(s, (0, data.p - len(s))), Vt.T / column_norms[:, None]
    scores = data.X @ basis
    nonzero_components = [j for j in range(data.p) if s[j] > 1e-13 * s[0]]
    kept = nonzero_components[:rank]
    failed_tests = {}
    if rank is None and alpha is None:
        alpha, screened = 0.05, [j for j in kept if s[0] / s[j] > 30]
        for j in screened:
            test = _compute_partial_f(scores, data.Y, [k for k in kept if k != j], j, data.dof)
            if test[1] > alpha / len(screened):
                failed_tests[j] = test
        kept = [j for j in kept if j not in failed_tests]
    while kept and rank is None:
        model = kept if pool else nonzero_components
        f_tests = {
            j: _compute_partial_f(scores, data.Y, [k for k in model if k != j], j, data.dof)
            for j in kept
        }
        least_significant = min(kept, key=f_tests.get)
        if f_tests[least_significant][1] <= alpha:
            break
        kept.remove(least_significant)
    fields = {"kept": np.isin(range(data.p), kept), "singular_values": s}
    if rank is None and pool:
        fields["f_statistic"] = np.zeros_like(s)
        for j, (f_statistic, _) in failed_tests.items():
            fields["f_statistic"][j] = f_statistic
        # Test each other component given those that explain more variance.
        remaining = (j for j in nonzero_components if j not in failed_tests)
        order = sorted(remaining, key=lambda j: _compute_rss(scores[:, [j]], data.Y))
        for i, j in enumerate(order):
            fields["f_statistic"][j] = _compute_partial_f(scores, data.Y, order[:i], j, data.dof)[0]
    return _fit_on_basis(data, basis[:, kept], **fields)


def _fit_on_columns(data, model):
    """Return the fit on the columns `model`, and refit with each other column for its `stderr`."""
    identity = np.eye(data.p, dtype=data.X.dtype)
    fit = _fit_on_basis(data, identity[:, model], kept=np.isin(range(data.p), model))
    fit.entry_coef = fit.coef.copy()
    for j in np.flatnonzero(~fit.kept):
        entry_fit = _fit_on_basis(data, identity[:, [*model, j]])
        fit.entry_coef[j], fit.stderr[j] = entry_fit.coef[j], entry_fit.stderr[j]
    return fit


def compute_joint_pvalue(X, y, kept):
    """Return the p-value of the F test of the columns `kept` against all, with an intercept."""
    X, y = X - X.mean(axis=0), y - y.mean()
    U, s, _ = np.linalg.svd(X, full_matrices=False)
    span = U[:, s > 1e-10 * s[0]]
    numerator_dof, dof = span.shape[1] - np.sum(kept), len(y) - 1 - span.shape[1]
    reduced_rss, full_rss = _compute_rss(X[:, kept], y), _compute_rss(span, y)
    f_statistic = (reduced_rss - full_rss) * dof / (full_rss * numerator_dof)
    return scipy.stats.f.sf(f_statistic, numerator_dof, dof)


def stepwise(
    X, y, alpha_enter=0.05, alpha_remove=0.1, force=(), weights=None, intercept=True, discounts=None
):
    """Return the stepwise regression, which tries a removal before each addition."""
    data = CenteredData(X, y, weights, intercept, discounts)
    X, y, model = data.X, data.Y, list(force)

    def run_f_test(j):
        return _compute_partial_f(X, y, [k for k in model if k != j], j, data.dof)

    def can_enter(j):
        rss = _compute_rss(X[:, model], X[:, j])
        return data.dof - len(model) >= 2 and rss > 1.5e-8 * X[:, j] @ X[:, j]

    while True:
        least_significant = min((j for j in model if j not in force), key=run_f_test, default=None)
        if least_significant is not None and run_f_test(least_significant)[1] > alpha_remove:
            model.remove(least_significant)
            continue
        most_significant = max(filter(can_enter, range(data.p)), key=run_f_test, default=None)
        if most_significant is None or run_f_test(most_significant)[1] >= alpha_enter:
            return _fit_on_columns(data, model)
        model.append(most_significant)


def _is_spherical(eigenvalues, total_dof, m, alpha):
    """Return whether Bartlett's test at `alpha` accepts that `eigenvalues` are equal."""
    q = len(eigenvalues)
    correction = total_dof - (m - q) - (2 * q * q + q + 2) / (6 * q)
    statistic = -correction * np.log(eigenvalues / eigenvalues.mean()).sum()
    return q == 1 or scipy.stats.chi2.sf(statistic, (q + 2) * (q - 1) / 2) > alpha


def truncated_tls(
    X,
    y,
    noise,
    rank=None,
    alpha=None,
    noise_tolerance=0.1,
    weights=None,
    intercept=True,
    discounts=None,
):
    """Return the truncated TLS fit from the SVD of the whitened rows. No column may be exact."""
    data = CenteredData(X, y, weights, intercept, discounts)
    p, m = data.p, data.Z.shape[1]
    whitening = np.linalg.inv(np.linalg.cholesky(build_noise_covariance(noise, data))).T
    _, s, Vt = np.linalg.svd(data.Z @ whitening, full_matrices=len(data.Z) < m)
    V, eigenvalues = whitening @ Vt.T, np.pad(s * s, (0, m - len(s)))

    def compute_noise_terms(rank):
        noise_eigenvalue, P = eigenvalues[rank:].mean(), V[:, rank:] @ V[:, rank:].T
        return noise_eigenvalue, noise_eigenvalue / (data.dof - rank), P, np.linalg.inv(P[p:, p:])

    def is_stable(rank):
        noise_eigenvalue, variance, _, omega = compute_noise_terms(rank)
        leverage = 1 + np.einsum("ai,ab,bi->i", V[p:, :rank], omega, V[p:, :rank])
        perturbation_variance = (
            variance * eigenvalues[:rank] + (2 * noise_tolerance * noise_eigenvalue) ** 2
        )
        return (
            np.sum(perturbation_variance * leverage / (eigenvalues[:rank] - noise_eigenvalue) ** 2)
            <= 0.25
        )

    if rank is None:
        rank = next(r for r in range(m) if _is_spherical(eigenvalues[r:], data.dof, m, alpha))
        rank = next(r for r in range(min(rank, p), -1, -1) if is_stable(r))

    noise_eigenvalue, variance, P, omega = compute_noise_terms(rank)
    coef = -P[:p, p:] @ omega
    K = (
        V[:, :rank]
        * (eigenvalues[:rank] / (eigenvalues[:rank] - noise_eigenvalue) ** 2)
        @ V[:, :rank].T
    )
    J, dof = np.hstack([np.eye(p, dtype=coef.dtype), coef]), (m - rank) * (data.dof - rank)
    fields = {"sigma": np.sqrt(variance), "dof": dof, "rank": rank}
    extra_cov = J @ P @ J.T, variance * omega @ K[p:, p:] @ omega
    return data.build_fit(coef, J @ K @ J.T, variance * omega, extra_cov, **fields)
