"""Textbook implementations of the estimators: NumPy, one fit at a time, based on the SVD.

They share no code with the package. Each function computes in the precision of its input.
"""

from tests.reference.least_squares import ols
from tests.reference.selection import pcr, stepwise, truncated_tls
from tests.reference.total_least_squares import minimum_norm_tls, tls

__all__ = ["minimum_norm_tls", "ols", "pcr", "stepwise", "tls", "truncated_tls"]
