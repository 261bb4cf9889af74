"""A fit's coefficients and intercept as a flat list of named terms, for tables and plots."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtls._core.validation import is_integer
from jaxtls._linalg.complex import to_pairs


def _resolve_names(names: tuple[str, ...] | None, count: int, prefix: str) -> list[str]:
    """Return `names` if there are `count` of them, and otherwise `prefix` with each index."""
    return list(names) if names and len(names) == count else [f"{prefix}{i}" for i in range(count)]


class Terms(NamedTuple):
    """A fit whose `coef` and `stderr` are real NumPy arrays `(..., terms)`, and the term names."""

    fit: Any
    names: list[str]

    @classmethod
    def from_fit(cls, fit: Any) -> Terms:
        """Append the intercept to the coefficients, and flatten the outputs and complex parts."""
        fit = jax.tree.map(np.asarray, fit)
        term_axis, dof = fit.status.ndim, fit.dof
        regressor_names = _resolve_names(fit._names.regressors, fit.coef.shape[term_axis], "x")
        names = [*regressor_names, "intercept"]
        if fit.intercept.ndim > term_axis:
            output_names = _resolve_names(fit._names.outputs, fit.coef.shape[-1], "y")
            names = [f"{name} ({output})" for name in names for output in output_names]
        shape = *fit.status.shape, len(names)

        def append_intercept(slopes: np.ndarray, intercept: np.ndarray) -> np.ndarray:
            return np.append(slopes, np.expand_dims(intercept, term_axis), term_axis).reshape(shape)

        coef: Any = append_intercept(fit.coef, fit.intercept)
        stderr = append_intercept(fit.stderr, fit.intercept_stderr)
        if fit.entry_coef is not None:
            entry_coef = append_intercept(fit.entry_coef, fit.intercept)
            kept = append_intercept(fit.kept, np.ones_like(fit.intercept, bool))
            fit = dataclasses.replace(fit, entry_coef=entry_coef, kept=kept)
        if np.iscomplexobj(coef):
            names = [f"{name} {part}" for name in names for part in ("real", "imag")]
            coef, stderr, dof = to_pairs(coef), np.repeat(stderr, 2, -1) / 2**0.5, 2 * dof
        return cls(dataclasses.replace(fit, coef=coef, stderr=stderr, dof=dof), names)

    def compute_statistics(self) -> dict[str, np.ndarray]:
        """Return the estimates, standard errors, p-values and 95% bounds, each `(..., terms)`."""
        fit = self.fit
        lower, upper = fit.conf_int()
        return {
            "coef": fit.coef,
            "stderr": fit.stderr,
            "pvalue": fit.pvalue,
            "lower": lower,
            "upper": upper,
        }

    def find_index(self, term: int | str) -> int:
        """Return the index of `term`, which is a name or a possibly negative index."""
        if term in self.names:
            return self.names.index(term)
        if (
            isinstance(term, str)
            or not is_integer(term)
            or not -len(self.names) <= term < len(self.names)
        ):
            raise ValueError(f"There is no term {term!r}. Pass one of {self.names}, or its index.")
        return int(term)

    def get_axis_label(self, index: int) -> str:
        """Return the plot label for the estimate of the term at `index`."""
        name = self.names[index]
        return name if name.startswith("intercept") else f"coefficient of {name}"
