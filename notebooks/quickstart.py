"""Calibrate a simulated array of 100,000 sensors, or fit the columns of a CSV file.

python notebooks/quickstart.py
python notebooks/quickstart.py readings.csv --x raw temperature --y reference --noise 2 0 0.5
"""

import argparse
import contextlib
import csv
import itertools
import re
import time
from pathlib import Path

import numpy as np

import jaxtls

MISSING_MARKERS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
NOISE_CHOICES = (
    "a standard deviation for each x and then y, 'equal' if all columns are equally noisy, or "
    "'standardize' if each column's noise is proportional to its spread"
)


def calibrate_sensors(sensor_count: int = 100_000, row_count: int = 64) -> None:
    """Calibrate simulated noisy sensors against a noisy reference, and compare TLS with OLS."""
    rng = np.random.default_rng(0)
    gain, offset = rng.uniform(0.8, 1.2, (sensor_count, 1)), rng.normal(size=(sensor_count, 1))
    signal = rng.normal(size=(sensor_count, row_count))
    raw = signal + 0.3 * rng.normal(size=signal.shape)
    reference = gain * signal + offset + 0.1 * rng.normal(size=signal.shape)

    fault_draw = rng.uniform(size=sensor_count)
    raw[fault_draw < 0.005] = np.nan  # no data
    raw[(fault_draw >= 0.005) & (fault_draw < 0.01)] = 0  # constant output
    raw[(fault_draw > 0.9)[:, None] & (rng.uniform(size=raw.shape) < 0.25)] = np.nan  # gaps

    for label in ("The first call, which compiles,", "Each later call"):
        start = time.perf_counter()
        fit = jaxtls.tls(raw[..., None], reference, noise=[0.3, 0.1])
        print(f"{label} takes {time.perf_counter() - start:.3f} s.")
    print(f"\n{fit.summary()}\n")

    print("Sensor noise biases the least squares gain toward zero. TLS corrects for it.")
    for name, result in (("least squares", jaxtls.ols(raw[..., None], reference)), ("TLS", fit)):
        lower, upper = result.conf_int(0.95)
        bias = np.mean((result.coef / gain - 1)[fit.ok])
        coverage = np.mean(((lower < gain) & (gain < upper))[fit.ok])
        print(f"{name:>15}: bias {bias:+.1%}, coverage of 95% confidence intervals {coverage:.1%}")


def read_table(path: Path, names: list[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header, the first line with all of `names`, and the `(line_number, row)` pairs."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    for start, separator in itertools.product(range(min(len(lines), 100)), ",;\t| "):
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        header = [cell.strip().casefold() for cell in next(reader)]
        if {name.casefold() for name in names} <= set(header):
            rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
            return header, [(i, row) for i, row in rows if any(row) and row[0][:1] != "#"]
    first_line = next((line for line in lines if line.strip()), "")
    raise ValueError(
        f"no line names all of the columns {names}. The file starts with {first_line!r}"
    )


def parse_number(cell: str) -> float:
    """Parse `cell` as a float, or NaN if it is missing. Accept an unambiguous decimal comma."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError("could have a decimal or a thousands comma. Save it with neither")
    if re.fullmatch(r"-?\d{1,3}([,.'\s]\d{3})+[.,]\d+", cell):
        raise ValueError("has a thousands separator. Save it without one")
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return np.nan if cell.casefold() in MISSING_MARKERS else float(cell.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number. Write it like -12.5, or leave the cell empty") from None


def read_columns(path: Path, names: list[str]) -> np.ndarray:
    """Return the columns `names` as an array `(row_count, len(names))`, with NaN where missing."""
    header, rows = read_table(path, names)
    if not rows:
        raise ValueError("there are no rows below the header")
    for name in names:
        if header.count(name.casefold()) > 1:
            raise ValueError(f"several columns are called {name!r}. Rename all but one")
    values = np.full((len(rows), len(names)), np.nan)
    has_decimal_comma, ambiguous_cell = False, None
    for i, (line, row) in enumerate(rows):
        if any(row[len(header) :]):
            raise ValueError(f"line {line} has {len(row)} cells, but the header has {len(header)}")
        if re.fullmatch(r"(grand |sub)?totals?:?", row[0], re.IGNORECASE):
            raise ValueError(f"line {line} holds totals, which are not a reading. Delete it")
        cells = dict(zip(header, row, strict=False))
        for j, name in enumerate(names):
            cell = cells.get(name.casefold(), "")
            try:
                values[i, j] = parse_number(cell)
            except ValueError as error:
                raise ValueError(f"line {line}: {cell!r} in {name!r} {error}") from None
            has_decimal_comma |= "," in cell
            if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell):
                ambiguous_cell = f"line {line}: {cell!r} in {name!r}"
    if has_decimal_comma and ambiguous_cell:
        raise ValueError(
            f"{ambiguous_cell} could have a thousands point, because other cells have a decimal "
            "comma. Save the file without thousands separators"
        )
    return values


def parse_noise(words: list[str], column_count: int) -> str | list[float]:
    """Return the `noise` of `tls` for the `words` of `--noise`."""
    if words in (["equal"], ["standardize"]):
        return words[0]
    with contextlib.suppress(ValueError):
        stds = [float(word) for word in words]
        if len(stds) == column_count and all(0 <= std < np.inf for std in stds) and any(stds):
            return stds
    raise ValueError(
        f"--noise {' '.join(words)} is not valid for {column_count} columns. Pass {NOISE_CHOICES}"
    )


def fit_csv_file(path: Path, x_names: list[str], y_name: str, noise: list[str] | None) -> None:
    """Print the least squares fit of column `y_name` on `x_names`, and TLS if `noise` is given."""
    values = read_columns(path, [*x_names, y_name])
    X, y = values[:, :-1], values[:, -1]
    model = f"{y_name} on " + ", ".join(f"x{i} = {name}" for i, name in enumerate(x_names))
    if noise is None:
        print(f"No TLS fit, because its slopes depend on --noise. Pass {NOISE_CHOICES}.")
    else:
        fit = jaxtls.tls(X, y, noise=parse_noise(noise, len(x_names) + 1))
        print(f"TLS of {model}, with noise {' '.join(noise)}\n\n{fit.summary()}")
    fit = jaxtls.ols(X, y)
    print(f"\nLeast squares of {model}, which assumes that X is noise-free\n\n{fit.summary()}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="a CSV file with a header row")
    parser.add_argument("--x", nargs="+", metavar="NAME", help="the regressor columns")
    parser.add_argument("--y", metavar="NAME", help="the response column")
    parser.add_argument("--noise", nargs="+", help=f"needed for TLS: {NOISE_CHOICES}")
    options = parser.parse_args()
    if not (options.file or options.x or options.y or options.noise):
        calibrate_sensors()
    elif not (options.file and options.x and options.y):
        parser.error("to fit a file, give its path and name its columns with --x and --y")
    else:
        try:
            fit_csv_file(options.file, options.x, options.y, options.noise)
        except UnicodeError:
            parser.exit(1, f"{options.file}: the text is not UTF-8. Save it as CSV UTF-8.\n")
        except (OSError, ValueError, csv.Error) as error:
            parser.exit(1, f"{options.file}: {error}\n")


if __name__ == "__main__":
    main()
