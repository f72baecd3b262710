"""The second rule set: progression by total volumes, after Kickingereder et al. (Lancet Oncol 20:728, 2019)."""

from collections.abc import Sequence
from decimal import Decimal

from pipelines.response.decimals import format_comparison, has_risen, to_decimal
from pipelines.response.nadir import Nadirs, SizeMeasurement, request_sudden_drop_review
from pipelines.response.new_lesions import NewLesionsByLabel, format_lesions
from pipelines.response.rules import Category, Rules, Suggestion
from pipelines.response.visits import Diagnosis, Event, EventKind, Visit, get_event_value
from pipelines.vocabulary import Label


def evaluate_volumes(
    visit: Visit, new: NewLesionsByLabel, nadirs: Nadirs, events: Sequence[Event], rules: Rules
) -> Suggestion:
    """Return the volumetric suggestion for `visit`, given its `new` lesions and the `nadirs` before it.

    A new lesion that awaits review is not counted.
    """
    diagnosis = get_event_value(events, EventKind.DIAGNOSIS, visit.date)
    is_lower_grade = diagnosis == Diagnosis.LOWER_GRADE
    tracked = [label for label in nadirs if label is Label.CE or is_lower_grade]
    sizes = {label: to_decimal(visit.volumes_ml[label]) for label in nadirs}
    for label in tracked:
        sizes[label] -= sum(to_decimal(lesion.volume_ml) for lesion in new[label].unreviewed)

    def describe_rise(label: Label, percent: Decimal, low: SizeMeasurement | None, name: str = "the nadir") -> str:
        if low and has_risen(sizes[label], low.size, percent) and sizes[label] - low.size >= rules.volumetric_least_ml:
            return f"{label.name} is {format_comparison(sizes[label], low.size, 'mL', name)} ({low.visit.date})"
        return ""

    percents = {
        Label.CE: rules.volumetric_ce_percent,
        Label.NE: rules.volumetric_ne_percent if is_lower_grade else rules.volumetric_ne_glioblastoma_percent,
    }
    signs = [describe_rise(label, percents[label], nadir.lowest) for label, nadir in nadirs.items()]
    requests = []
    for label in tracked:
        if lesions := [lesion for lesion in new[label].accepted if label is Label.CE or lesion.is_measurable]:
            appeared = f"{format_lesions(lesions)} is new"
            if not any(signs) and (request := nadirs[label].check_missed_lesion(label, appeared)):
                requests.append(request)
            else:
                signs.append(appeared)
    if any(signs):
        return Suggestion(Category.PROGRESSION, f"{'; '.join(filter(None, signs))}.")
    if request := next(filter(None, [*requests, *(new[label].request_review() for label in tracked)]), None):
        return request
    for label, nadir in nadirs.items():
        if (low := nadir.withheld) and (text := describe_rise(label, percents[label], low, "the unreviewed low")):
            return request_sudden_drop_review(text, low)
        if label is Label.NE and not diagnosis:
            appeared = f"{format_lesions(new[label].measurable)} is new" if new[label].measurable else ""
            if text := describe_rise(label, rules.volumetric_ne_percent, nadir.lowest) or appeared:
                reason = f"{text}, which is progression unless this is a glioblastoma."
                return Suggestion(Category.GRADE_UNKNOWN, reason)
    return Suggestion(Category.NO_PROGRESSION, "No volume has risen enough on its nadir, and no lesion is new.")
