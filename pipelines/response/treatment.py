"""Qualifies a response with the steroid dose and anti-angiogenic drugs."""

from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal

from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.response.rules import RESPONSES, Category, Rules, create_info
from pipelines.response.visits import Event, EventKind, get_latest_event

_ANTI_ANGIOGENIC_DRUGS = ("bevacizumab", "avastin")


def get_excluded_responses(
    events: Sequence[Event], baseline_date: date, visit_date: date, rules: Rules
) -> dict[Category, QualityFinding]:
    """Return the responses that the steroid dose on `visit_date` rules out, each with its cause."""
    initial = get_latest_event(events, EventKind.STEROIDS, baseline_date)
    current = get_latest_event(events, EventKind.STEROIDS, visit_date)
    if initial and current and Decimal(current.value) > Decimal(initial.value):
        message = f"Steroids rose from {initial.value} to {current.value} mg a day, so overall this is no response."
        return dict.fromkeys(RESPONSES, create_info(FindingCode.STEROID_DOSE, message))
    if current and Decimal(current.value) > rules.replacement_steroid_mg:
        message = (
            f"Steroids are at {current.value} mg a day, above the replacement dose of "
            f"{rules.replacement_steroid_mg} mg, so the response is at best partial."
        )
        return {Category.COMPLETE: create_info(FindingCode.STEROID_DOSE, message)}
    return {}


def check_treatment(events: Sequence[Event], baseline_date: date, visit_date: date) -> Iterator[QualityFinding]:
    """Yield the findings that accompany a response on `visit_date`."""
    if get_latest_event(events, EventKind.STEROIDS, baseline_date) is None:
        message = "The steroid dose at baseline is unknown. A higher dose since would bar a response."
        yield create_info(FindingCode.STEROID_DOSE_UNKNOWN, message)
    drugs = (event.value.casefold() for event in events if event.kind is EventKind.DRUG and event.date <= visit_date)
    if any(name in drug for drug in drugs for name in _ANTI_ANGIOGENIC_DRUGS):
        message = "Bevacizumab reduces enhancement whether or not the tumour responds. Look at NE too."
        yield create_info(FindingCode.ANTI_ANGIOGENIC_DRUG, message)
