"""Parsing of dates in the formats that users and spreadsheets write. Ambiguous dates are rejected."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import Literal

from pipelines.errors import UnusableInputError

DateOrder = Literal["dmy", "mdy"]

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_TIME = r"[T\s,]+\d{1,2}:\d\d(:\d\d(\.\d+)?)?\s*([ap]m)?(z|[+-]\d\d:?\d\d)?$"
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b"
_YEARS = range(1900, 2100)


def parse_date(text: str, order: DateOrder | None = None) -> date:
    """Return the date in `text`. `order` resolves a numeric date whose year is not first.

    Raises UnusableInputError if `text` is not a date, is ambiguous, or is invalid in `order`.
    """
    dates_by_order = _parse_all_orders(text)
    if not dates_by_order:
        raise UnusableInputError(f'"{text}" is no date. Write it as in 2025-03-31.')
    if order in dates_by_order:
        return dates_by_order[order]
    dates = sorted(set(dates_by_order.values()))
    if len(dates) > 1:
        raise UnusableInputError(
            f'"{text}" can mean {" or ".join(map(str, dates))}. Write it as one of those, or give --date-order.'
        )
    if order and "" not in dates_by_order:
        raise UnusableInputError(f'"{text}" is no date in the order {order}. Write it as in 2025-03-31.')
    return dates[0]


def infer_date_order(texts: Iterable[str]) -> DateOrder | None:
    """Return the order of those `texts` that are valid in one order only, or None if there are none or they differ."""
    orders = {next(iter(dates)) for dates in map(_parse_all_orders, texts) if len(dates) == 1} - {""}
    return "dmy" if orders == {"dmy"} else "mdy" if orders == {"mdy"} else None


def _parse_all_orders(text: str) -> dict[str, date]:
    """Return the valid interpretations of `text` by field order. The key "" marks one that assumes no order."""
    cleaned = re.sub(rf"{_TIME}|{_WEEKDAY}|(?<=\d)(st|nd|rd|th)\b", "", text.strip(), flags=re.IGNORECASE).casefold()
    parts = re.findall(r"\d{1,8}|[^\W\d_]+", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", cleaned))
    names = [part for part in parts if not part.isdecimal()]
    if len(parts) != 3 or len(names) > 1:
        return {}
    if names:
        numbers = [part for part in parts if part.isdecimal()]
        months = (index for index, name in enumerate(_MONTHS, 1) if len(names[0]) > 2 and name.startswith(names[0]))
        month = str(next(months, 0))
        year, day = numbers if len(numbers[0]) == 4 else reversed(numbers)
        candidates = {"": (year, month, day)}
    elif len(parts[0]) == 4:
        candidates = {"": (parts[0], parts[1], parts[2])}
    else:
        candidates = {"dmy": (parts[2], parts[1], parts[0]), "mdy": (parts[2], parts[0], parts[1])}
        if len(parts[2]) == len(parts[0]) == 2 and _expand_year(parts[0]) <= date.today().year:
            candidates["ymd"] = (parts[0], parts[1], parts[2])
    dates_by_order = {}
    for order, (year, month, day) in candidates.items():
        with suppress(ValueError):
            if _expand_year(year) in _YEARS:
                dates_by_order[order] = date(_expand_year(year), int(month), int(day))
    return dates_by_order


def _expand_year(digits: str) -> int:
    """Return the year for `digits`. Two digits map to 1969 to 2068, as in POSIX."""
    return 1969 + (int(digits) - 69) % 100 if len(digits) == 2 else int(digits)
