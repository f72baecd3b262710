from datetime import date

import pytest

from pipelines.dates import parse_date
from pipelines.errors import UnusableInputError


@pytest.mark.parametrize(
    "text", ["20250331", "2025/3/31", "31st March 2025", "Monday, March 31, 2025", "2025-03-31T00:00"]
)
def test_parse_date_accepts_common_formats(text):
    assert parse_date(text) == date(2025, 3, 31)


def test_parse_date_uses_given_order_and_never_guesses():
    assert parse_date("03/04/25", "mdy") == date(2025, 3, 4)
    for text, order in (("25/03/24", None), ("03/25/2025", "dmy")):
        with pytest.raises(UnusableInputError):
            parse_date(text, order)


def test_parse_date_expands_two_digit_years():
    assert [parse_date(text) for text in ("31.03.19", "31.03.98")] == [date(2019, 3, 31), date(1998, 3, 31)]
