"""The status code of each fit."""

import enum


class Status(enum.IntEnum):
    """The status code of one fit. If several conditions apply, the lowest nonzero code is used."""

    OK = 0
    BAD_VALUE = 1
    TOO_FEW_ROWS = 2
    NO_SOLUTION = 3
    RANK_DEFICIENT = 4
    NONGENERIC = 5
    NOT_CONVERGED = 6
    WEAK = 7
    NOISE_MISMATCH = 8

    @property
    def meaning(self) -> str:
        """A description of the condition, with its consequence or a suggested fix."""
        return _MEANINGS[self]


_MEANINGS = {
    Status.OK: "valid",
    Status.BAD_VALUE: "an infinity, or an invalid weight or noise level: mark bad values as NaN",
    Status.TOO_FEW_ROWS: "too few complete rows: supply more, or drop a column with many NaNs",
    Status.NO_SOLUTION: "exact columns are collinear or constant, or no column is noisy",
    Status.RANK_DEFICIENT: "collinear or constant columns: the minimum-norm solution is returned",
    Status.NONGENERIC: "no unique solution, as with a constant column: solved at lower rank",
    Status.NOT_CONVERGED: "the iteration limit was reached: the last iterate is returned",
    Status.WEAK: "poorly determined: needs more rows, more signal or fewer columns",
    Status.NOISE_MISMATCH: "the residuals contradict the noise model: change noise, or the orders",
}
