"""Checks for postoperative blood, which is bright before and after contrast and is measured as CE without a T1."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.response.decimals import has_risen, to_decimal
from pipelines.response.rules import create_review
from pipelines.response.timeline import Comparison, Timeline
from pipelines.response.visits import Event, EventKind, Visit, get_latest_event
from pipelines.vocabulary import Label, Role

_POSTOPERATIVE_DAYS = 84
# The allowed increase of a reference's CE when its T1 is omitted. The value is a convention, not a measurement.
_TOLERANCE_PERCENT = Decimal(10)


def check_blood(timeline: Timeline, visit: Visit, comparison: Comparison) -> Iterator[QualityFinding]:
    """Yield a finding for each postoperative exam of `comparison` whose CE may include blood.

    `timeline` and `visit` hold the original results, whereas `comparison` may hold remeasurements.
    """
    if (days := _get_days_after_surgery(visit, timeline.events)) is not None:
        message = f"There is no T1, so {days} days after surgery blood cannot be told from enhancement."
        yield create_review(FindingCode.POSSIBLE_BLOOD, message, visit.exam_id)
    original_visits = {compared.exam_id: compared for compared in timeline.visits}
    for compared in (*comparison.references, comparison.visit) if comparison.references else ():
        if not compared.is_remeasured or _get_days_after_surgery(compared, timeline.events) is None:
            continue
        original = original_visits[compared.exam_id]
        remeasured_ml, original_ml = (to_decimal(version.volumes_ml.get(Label.CE)) for version in (compared, original))
        if Role.T1 in original.sequences and has_risen(remeasured_ml, original_ml, _TOLERANCE_PERCENT):
            message = (
                f"Without its T1, the postoperative exam of {compared.date} measures {remeasured_ml:.2f} mL of CE "
                f"instead of {original_ml:.2f} mL. The difference may be blood."
            )
            yield create_review(FindingCode.POSSIBLE_BLOOD, message, compared.exam_id)


def _get_days_after_surgery(visit: Visit, events: Sequence[Event]) -> int | None:
    """Return the days since surgery if `visit` was measured without a T1 within `_POSTOPERATIVE_DAYS`, else None."""
    if not visit.sequences or Role.T1 in visit.sequences or Label.CE not in visit.volumes_ml:
        return None
    surgery = get_latest_event(events, EventKind.SURGERY, visit.date)
    return days if surgery and (days := (visit.date - surgery.date).days) <= _POSTOPERATIVE_DAYS else None
