"""Text and HTML summaries of a `Fit`."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtls._core.status import Status
from jaxtls._results.terms import Terms


class UnquotedString(str):
    """A string whose `repr` is its content, so that a REPL prints it without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class SummaryTable(NamedTuple):
    """Caption lines, followed by a table whose first row and first column are headers."""

    caption_lines: list[str]
    cells: list[list[str]]

    def to_text(self) -> UnquotedString:
        widths = [max(map(len, column)) for column in zip(*self.cells, strict=True)]
        rows = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
            for row in self.cells
        ]
        return UnquotedString("\n".join(self.caption_lines + rows))

    def to_html(self) -> str:
        def format_cell(row_index: int, column_index: int, text: str) -> str:
            tag = "td" if row_index and column_index else "th"
            return f"<{tag}>{html.escape(text)}</{tag}>"

        caption = "<br>".join(html.escape(line.strip()) for line in self.caption_lines if line)
        rows = (
            "".join(format_cell(i, j, text) for j, text in enumerate(row))
            for i, row in enumerate(self.cells)
        )
        return f"<p>{caption}</p><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _format_cells(
    header: Sequence[str], row_names: list[str], columns: Iterable[Any]
) -> list[list[str]]:
    """Return the header row and one row per name, with 6 significant digits per value."""
    rows = zip(row_names, *columns, strict=True)
    return [["", *header], *([name, *(f"{value:.6g}" for value in row)] for name, *row in rows)]


def _format_values(values: np.ndarray) -> str:
    """Join `values` with spaces: floats with 6 significant digits, and integers in full."""
    return " ".join(f"{value:.6g}" if values.dtype.kind == "f" else str(value) for value in values)


def _summarize_single_fit(fit: Any, terms: Terms) -> SummaryTable:
    """Return the status and fit statistics, and a table with one row per term."""
    statistics = {
        name: np.ravel(getattr(fit, name)) for name in ("count", "dof", "rank", "sigma", "r2")
    }
    if not fit._has_intercept:
        statistics["uncentered r2"] = statistics.pop("r2")
    if fit.outliers is not None:
        statistics["outliers"] = np.ravel(np.sum(fit.outliers))
    statistics_line = ", ".join(
        f"{name} {_format_values(values)}" for name, values in statistics.items()
    )
    status = Status(fit.status.item())
    header = "estimate", "stderr", "p-value", "2.5%", "97.5%"
    cells = _format_cells(header, terms.names, map(np.ravel, terms.compute_statistics().values()))
    return SummaryTable([f"{status.name}: {status.meaning}", statistics_line, ""], cells)


def _summarize_batch(terms: Terms) -> SummaryTable:
    """Return the count of each status, and each term's percentiles over the `OK` fits."""
    fit = terms.fit
    lines = [f"{fit.status.size:,} fits"]
    for code, count in zip(*np.unique_counts(fit.status), strict=True):
        lines.append(f"{count:>11,}  {Status(code).name}: {Status(code).meaning}")
    if not fit.ok.any():
        return SummaryTable(lines, [])
    finite_stderrs = (column[np.isfinite(column)] for column in fit.stderr[fit.ok].T)
    median_stderrs = [np.median(column) if column.size else np.nan for column in finite_stderrs]
    columns = *np.percentile(fit.coef[fit.ok], [5, 50, 95], axis=0), median_stderrs
    cells = _format_cells(["5%", "median", "95%", "median stderr"], terms.names, columns)
    return SummaryTable([*lines, "", "Among those that are OK:"], cells)


def make_summary_table(fit: Any) -> SummaryTable:
    """Return the summary of `fit`, which is a single fit or a batch of any size."""
    terms = Terms.from_fit(fit)
    return _summarize_single_fit(fit, terms) if fit.status.size == 1 else _summarize_batch(terms)
