from datetime import date

from pipelines.response.visits import Event, EventKind, get_event_value


def test_event_value_prefers_later_entry_for_same_date():
    events = [Event(date(2025, 1, 1), EventKind.DIAGNOSIS, value) for value in ("lower-grade", "glioblastoma")]
    assert {get_event_value(events, EventKind.DIAGNOSIS, date(year, 6, 1)) for year in (2024, 2025)} == {"glioblastoma"}
