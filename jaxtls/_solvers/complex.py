"""Complex fits, computed by a real solver on the real form of the problem."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxtls._linalg.complex import combine_pair_products, from_pairs, to_real_form
from jaxtls._results.fit import Fit
from jaxtls._solvers.base import LinearSolver, Model, Solver
from jaxtls._solvers.inference.influence import Influence
from jaxtls._statistics.complex import ComplexSource
from jaxtls._statistics.summary import Parameters, Source


def to_real_model(model: Model) -> Model:
    """Return the model of the real and imaginary parts of the complex `model`'s columns."""
    return dataclasses.replace(
        model, regressor_count=2 * model.regressor_count, multi_output=True, component_count=2
    )


def to_real_noise(parameters: Parameters) -> Parameters:
    """Return the noise `parameters` for the real and imaginary parts of the columns."""
    if "noise_covariance" in parameters:
        # The scatter of the rows is the conjugate of their covariance.
        conjugate = parameters["noise_covariance"].at[:, 1::2].multiply(-1)
        return {"noise_covariance": to_real_form(conjugate)}
    return {name: jnp.repeat(std, 2, axis=1) for name, std in parameters.items()}


def _to_complex_covariance(cov: Array) -> Array:
    """Convert the real `cov (2p + 1, 2d, 2p + 1, 2d, batch)` to `(p + 1, d, p + 1, d, batch)`.

    The real form contains each coefficient twice, and the intercept once.
    """

    def merge_copies(cov: Array, phase: complex) -> Array:
        merged = cov[:-1:2] + phase * cov[1:-1:2]
        return jnp.concatenate([merged, cov[-1:]]).swapaxes(0, 2)

    cov = merge_copies(merge_copies(combine_pair_products(cov, 1, 3), -1j), 1j)
    return cov.at[:-1, :, :-1].divide(2)


def _divide_count(count: Array, divisor: int) -> Array:
    """Return `count / divisor`, by floor division if `count` has an integer dtype."""
    return count // divisor if count.dtype.kind == "i" else count / divisor


@dataclass(frozen=True)
class ComplexSolver(Solver):
    """Fits `complex_model` with a `solver` of its real form that returns a `Fit` or `Influence`."""

    solver: LinearSolver
    complex_model: Model

    @property
    def has_fast_path(self) -> bool:  # type: ignore[override]
        return self.solver.has_fast_path

    def _to_complex_fit(self, fit: Fit) -> Fit:
        """Convert the `fit` of the real form to the fit of `complex_model`."""
        is_tls = fit.sigma.ndim == 1
        output_fields = {
            "coef": from_pairs(fit.coef[::2], 1),
            "intercept": from_pairs(fit.intercept, 0),
            "stderr": fit.stderr[::2, ::2] * 2**0.5,
            "intercept_stderr": fit.intercept_stderr[::2] * 2**0.5,
            "r2": fit.r2[::2],
        }
        if not is_tls:
            output_fields["sigma"] = fit.sigma[::2]
        cov = None if fit.cov is None else _to_complex_covariance(fit.cov)
        if not self.complex_model.multi_output:
            output_fields = {name: array[..., 0, :] for name, array in output_fields.items()}
            cov = None if cov is None else cov[:, 0, :, 0]
        return dataclasses.replace(
            fit,
            **output_fields,
            cov=cov,
            count=_divide_count(fit.count + int(self.complex_model.fit_intercept), 2),
            # In total least squares, dof is proportional to both the rows and the outputs.
            dof=_divide_count(fit.dof, 4 if is_tls else 2),
            rank=_divide_count(fit.rank, 2),
        )

    def solve(self, source: Source, parameters: Parameters) -> Fit | Influence:
        return self._to_complex(self.solver.solve(ComplexSource(source), to_real_noise(parameters)))

    def solve_fast(self, source: Source, parameters: Parameters) -> tuple[Any, Array | None]:
        result, needs_fallback = self.solver.solve_fast(
            ComplexSource(source), to_real_noise(parameters)
        )
        return self._to_complex(result), needs_fallback

    def _to_complex(self, result: Any) -> Fit | Influence:
        if self.solver.extend_fit is None:
            return self._to_complex_fit(result)
        # The scatter and the weight of the real form are twice the complex ones.
        return result._replace(
            fit=self._to_complex_fit(result.fit),
            sensitivity=2 * from_pairs(result.sensitivity, 0).conj(),
            normals=from_pairs(result.normals, 0),
            x_mean=from_pairs(result.x_mean, 0),
            inverse_weight=2 * result.inverse_weight,
            is_perfect=result.is_perfect[::2],
        )
