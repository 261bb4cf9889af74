"""Durations of a fixed length, as text or as the types of Python, NumPy and pandas."""

import datetime
import re
from fractions import Fraction
from typing import Any

import numpy as np

_SECOND = 10**9
_UNIT_NANOSECONDS = {
    unit: nanoseconds
    for units, nanoseconds in {
        "w week": 7 * 86400 * _SECOND,
        "d day": 86400 * _SECOND,
        "h hr hour": 3600 * _SECOND,
        "m min minute": 60 * _SECOND,
        "s sec second": _SECOND,
        "ms millisecond": 10**6,
        "us µs microsecond": 10**3,
        "ns nanosecond": 1,
    }.items()
    for unit in units.split()
}
_TERM = r"\s*(\d+\.?\d*|\.\d+)?\s*([^\W\d]+)\s*"
# In pandas these are months, which differ from minutes and milliseconds only by their case.
_MONTH_UNITS = ("M", "MS")


def is_duration(value: Any) -> bool:
    """Return whether `value` has a type that `to_nanoseconds` reads."""
    is_pandas_offset = hasattr(type(value), "nanos")
    return is_pandas_offset or isinstance(value, str | datetime.timedelta | np.timedelta64)


def get_tick_nanoseconds(dtype: np.dtype) -> Fraction:
    """Return the resolution of a `datetime64` or `timedelta64` dtype of fixed length."""
    unit, count = np.datetime_data(dtype)
    if unit in ("ps", "fs", "as"):
        return Fraction(count, 1000 ** (1 + ("ps", "fs", "as").index(unit)))
    return Fraction(count * _get_unit_nanoseconds(unit))


def _get_unit_nanoseconds(unit: str) -> int:
    name = unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower()
    if unit in _MONTH_UNITS or name not in _UNIT_NANOSECONDS:
        raise ValueError(f"{unit!r} is not a unit of fixed length")
    return _UNIT_NANOSECONDS[name]


def _convert_duration(value: Any) -> Fraction:
    if isinstance(value, str):
        if not re.fullmatch(f"(?>{_TERM})+", value):
            raise ValueError("it is not a number followed by a unit")
        terms = re.findall(_TERM, value)
        return Fraction(sum(Fraction(k or 1) * _get_unit_nanoseconds(unit) for k, unit in terms))
    value = value.to_timedelta64() if hasattr(value, "to_timedelta64") else value
    if isinstance(value, np.timedelta64):
        return int(value.astype(np.int64)) * get_tick_nanoseconds(value.dtype)
    if isinstance(value, datetime.timedelta):
        return Fraction(1000 * (value // datetime.timedelta(microseconds=1)))
    return Fraction(value.nanos)


def to_nanoseconds(value: Any, name: str) -> Fraction:
    """Return the length of the duration `value`, which must be positive, of the option `name`."""
    try:
        if (nanoseconds := _convert_duration(value)) <= 0:
            raise ValueError("it is not positive")
    except ValueError as error:
        raise ValueError(
            f'{name} must be a duration of fixed length, such as "30D", "12h", "15min" or "500ms", '
            f"but got {value!r}: {error}."
        ) from None
    return nanoseconds
