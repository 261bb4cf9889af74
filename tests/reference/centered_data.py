"""The steps that all reference estimators share: centering, weighting and standard errors."""

from types import SimpleNamespace

import numpy as np


class CenteredData:
    """The complete rows of `[X y]`, centered and scaled by the square roots of their weights."""

    def __init__(self, X, y, weights, intercept, discounts=None):
        Z = np.column_stack([X, y])
        self.p = Z.shape[1] - np.size(y[0])
        self.is_single_output = y.ndim == 1
        self.intercept = intercept
        w = np.ones(len(Z), Z.dtype) if weights is None else weights
        is_included = ~np.isnan(Z).any(axis=1) & (w > 0)
        Z, w, self.count = Z[is_included], w[is_included], int(is_included.sum())
        if discounts is not None:
            d = discounts[is_included]
            w, self.count = w * d * d.sum() / (d * d).sum(), d.sum() ** 2 / (d * d).sum()
        self.weight_sum = w.sum()
        self.mean = np.zeros_like(Z[0])
        if intercept:
            # The second pass corrects the rounding error of the first.
            initial_mean = w @ Z / self.weight_sum
            correction = w @ (Z - initial_mean) / self.weight_sum
            Z, self.mean = Z - initial_mean - correction, initial_mean + correction
        self.Z = Z * np.sqrt(w)[:, None]
        self.X, self.Y = self.Z[:, : self.p], self.Z[:, self.p :]
        self.dof = self.count - intercept

    def build_fit(self, coef, slope_cov, residual_cov, extra_cov=None, **fields):
        """Return a fit with `Cov(coef[i, a], coef[j, b]) = slope_cov[i, j] * residual_cov[a, b]`.

        `extra_cov` is a second such pair of matrices, whose product is added.
        """
        p = self.p
        # The intercept is mean(y) - mean(X) @ coef, and mean(y) is independent of coef.
        jacobian = np.vstack([np.eye(p, dtype=coef.dtype), -self.mean[:p]])
        term_cov = jacobian @ slope_cov @ jacobian.T
        term_cov[p, p] += self.intercept / self.weight_sum
        cov = np.einsum("ij,ab->iajb", term_cov, residual_cov)
        if extra_cov is not None:
            cov += np.einsum("ij,ab->iajb", jacobian @ extra_cov[0] @ jacobian.T, extra_cov[1])
        stderr = np.sqrt(np.einsum("iaia->ia", cov))
        by_output = {
            "coef": coef,
            "intercept": self.mean[p:] - self.mean[:p] @ coef,
            "stderr": stderr[:p],
            "intercept_stderr": stderr[p],
            "r2": 1 - ((self.Y - self.X @ coef) ** 2).sum(axis=0) / (self.Y**2).sum(axis=0),
        }
        if self.is_single_output:
            by_output = {name: value[..., 0] for name, value in by_output.items()}
            cov = cov[:, 0, :, 0]
        return SimpleNamespace(**by_output, **fields, cov=cov, count=self.count)
