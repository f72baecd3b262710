"""RANO 2.0 from the images alone: evaluates the CE and NE sums, and combines their suggestions."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise

from pipelines.quality.findings import FindingCode
from pipelines.response.course import CourseEvaluator, is_ne_rise_measurable
from pipelines.response.decimals import format_comparison, has_risen, to_decimal
from pipelines.response.nadir import Nadirs
from pipelines.response.new_lesions import NewLesions, NewLesionsByLabel, format_lesions, get_present_lesions
from pipelines.response.rules import ALARMS, RESPONSES, Category, Rules, Suggestion, create_info, request_review
from pipelines.response.targets import NonEnhancingSum, TargetSum
from pipelines.response.treatment import check_treatment, get_excluded_responses
from pipelines.response.visits import Diagnosis, Disease, Event, EventKind, Visit, get_event_value
from pipelines.vocabulary import TUMOUR_LABELS, Label

_PRECEDENCE = (*ALARMS, *reversed(RESPONSES), Category.STABLE)


@dataclass
class _Step:
    """The inputs that are needed to replay one visit."""

    visit: Visit
    new: NewLesionsByLabel
    is_excluded: bool
    is_revoked: bool = False


class RanoEvaluator:
    """Evaluates the visits after `baseline`, in date order."""

    def __init__(self, baseline: Visit, events: Sequence[Event], rules: Rules) -> None:
        self._baseline, self._events, self._rules = baseline, events, rules
        self.disease = _get_disease(baseline, events)
        self._steps: list[_Step] = []
        self._reset_courses()

    def _reset_courses(self) -> None:
        max_targets = 2 if self.disease is Disease.MIXED else 3
        self._targets = TargetSum(self._baseline, max_targets, self._rules)
        self._sums: dict[Label, TargetSum | NonEnhancingSum] = {
            Label.CE: self._targets,
            Label.NE: NonEnhancingSum(self._baseline, max_targets, self._rules),
        }
        self._courses = {
            label: CourseEvaluator(label, self._rules, self._events, label_sum.baseline_observation)
            for label, label_sum in self._sums.items()
            if label is Label.CE or self.disease is not Disease.ENHANCING
        }

    def evaluate_visit(self, visit: Visit, new: NewLesionsByLabel, nadirs: Nadirs) -> Suggestion:
        """Return the suggestion for `visit` with its `new` lesions. `nadirs` are of the total volumes before it."""
        parts = self._add_step(visit, new, is_excluded=False)
        if missing := [label.name for label in self.disease.labels if label not in visit.volumes_ml]:
            return Suggestion(Category.NOT_EVALUABLE, f"The model does not measure {missing[0]}.")
        ce = self._check_non_targets(parts[Label.CE], visit, new[Label.CE], nadirs)
        if self.disease is Disease.ENHANCING:
            suggestion = self._check_ne_growth(ce, visit, new[Label.NE], nadirs)
        else:
            ne = new[Label.NE].qualify_suggestion(parts[Label.NE])
            is_ne_only = self.disease is Disease.NON_ENHANCING and ce.category not in ALARMS
            suggestion = ne.add_findings(*ce.info_findings) if is_ne_only else _combine_suggestions(ce, ne)
        if suggestion.category in RESPONSES:
            return suggestion.add_findings(*check_treatment(self._events, self._baseline.date, visit.date))
        return suggestion

    def skip_visit(self, visit: Visit, new: NewLesionsByLabel) -> None:
        """Track the targets and `new` lesions through `visit` without using its sizes as a reference."""
        self._add_step(visit, new, is_excluded=True)

    def revoke_confirmations(self) -> None:
        """Undo the confirmations that the last evaluated visit completed or started."""
        self._steps[-1].is_revoked = True
        for course in self._courses.values():
            course.revoke_confirmations()

    def _add_step(self, visit: Visit, new: NewLesionsByLabel, *, is_excluded: bool) -> dict[Label, Suggestion]:
        """Append and apply the step of `visit`.

        A lesion that is accepted late was already tumour when it appeared, so the earlier steps are then replayed.
        """
        self._steps.append(_Step(visit, {label: copy(lesions) for label, lesions in new.items()}, is_excluded))
        needs_replay = False
        for later, earlier in pairwise(reversed(self._steps)):
            if not sum(earlier.new[label].accept_parents(later.new[label]) for label in self._courses):
                break
            needs_replay, earlier.is_revoked = True, False
        if needs_replay:
            self._reset_courses()
            for step in self._steps[:-1]:
                self._apply_step(step)
        return self._apply_step(self._steps[-1])

    def _apply_step(self, step: _Step) -> dict[Label, Suggestion]:
        """Return the suggestion for each label's sum, or none for an excluded step."""
        visit, suggestions = step.visit, {}
        excluded = get_excluded_responses(self._events, self._baseline.date, visit.date, self._rules)
        for label, course in self._courses.items():
            observation = self._sums[label].add_visit(visit, step.new[label], is_excluded=step.is_excluded)
            if step.is_excluded:
                course.skip_observation(observation)
                continue
            if self.disease is Disease.MIXED and any(map(visit.volumes_ml.get, TUMOUR_LABELS)):
                # The absence of one label is only a partial response while the other label remains.
                observation = replace(observation, is_resolved=False)
            suggestions[label] = course.evaluate_observation(observation, excluded)
            if step.is_revoked:
                course.revoke_confirmations()
        return suggestions

    def _check_ne_growth(self, ce: Suggestion, visit: Visit, new: NewLesions, nadirs: Nadirs) -> Suggestion:
        """Qualify `ce` with the growth of NE, which would be progression in a lower-grade glioma."""
        rise = self._describe_rise(visit, Label.NE, nadirs)
        signs = rise or (f"{format_lesions(new.measurable)} is new" if new.measurable else "")
        is_known = any(event.kind in (EventKind.DIAGNOSIS, EventKind.DISEASE) for event in self._events)
        if signs and not is_known and ce.category not in ALARMS:
            reason = f"{signs}, which is progression unless this is a glioblastoma. {ce.reason}"
            return Suggestion(Category.GRADE_UNKNOWN, reason, info_findings=ce.info_findings)
        message = f"{rise}, but only CE is judged."
        return ce.add_findings(create_info(FindingCode.TOTAL_NE_GROWTH, message)) if rise else ce

    def _check_non_targets(self, suggestion: Suggestion, visit: Visit, new: NewLesions, nadirs: Nadirs) -> Suggestion:
        """Qualify `suggestion` with new foci and non-target CE, which the sum omits. Their growth is not "stable"."""
        if new.unreviewed or suggestion.is_progression:
            return new.qualify_suggestion(suggestion)
        if foci := [lesion for lesion in new.accepted if lesion not in self._targets.lesions]:
            code, text = FindingCode.NEW_LESION_NOT_MEASURABLE, f"{format_lesions(foci)} is new but not measurable"
            if not self._targets.lesions and self._targets.baseline_observation.is_measurable:
                return request_review(code, f"{text}, and no target is left.")
            suggestion = suggestion.add_findings(create_info(code, f"{text}."))
        *earlier_ml, non_target_ml = self._targets.non_target_ml
        low_ml, rules = min(earlier_ml), self._rules
        has_absolute_rise = non_target_ml - low_ml >= rules.small_lesion_ml
        has_grown = has_absolute_rise and has_risen(non_target_ml, low_ml, rules.progression_volume_percent)
        if has_grown and suggestion.category not in ALARMS:
            reason = f"CE that RANO does not measure is {format_comparison(non_target_ml, low_ml, 'mL', 'its low')}."
            return request_review(FindingCode.NON_TARGET_GROWTH, reason).add_findings(*suggestion.info_findings)
        if rise := self._describe_rise(visit, Label.CE, nadirs):
            return suggestion.add_findings(create_info(FindingCode.TOTAL_CE_GROWTH, f"{rise}."))
        return suggestion

    def _describe_rise(self, visit: Visit, label: Label, nadirs: Nadirs) -> str:
        """Describe the rise of the total volume of `label` if it meets the progression threshold, else return ""."""
        if label not in nadirs:
            return ""
        total_ml, nadir = to_decimal(visit.volumes_ml.get(label)), nadirs[label].lowest
        if not has_risen(total_ml, nadir.size, self._rules.progression_volume_percent):
            return ""
        if label is Label.NE and not is_ne_rise_measurable(visit, nadir.visit, self._rules):
            return ""
        return f"All {label.name} is {format_comparison(total_ml, nadir.size, 'mL', 'its nadir')}"


def _get_disease(baseline: Visit, events: Sequence[Event]) -> Disease:
    if entered := get_event_value(events, EventKind.DISEASE, baseline.date):
        return Disease(entered)
    if get_event_value(events, EventKind.DIAGNOSIS, baseline.date) != Diagnosis.LOWER_GRADE:
        return Disease.ENHANCING
    has_measurable_ce = any(lesion.is_measurable for lesion in get_present_lesions(baseline))
    return Disease.MIXED if has_measurable_ce else Disease.NON_ENHANCING


def _combine_suggestions(ce: Suggestion, ne: Suggestion) -> Suggestion:
    """Combine `ce` and `ne`. Progression in either has precedence, followed by the deeper response."""
    first, second = sorted((ce, ne), key=lambda part: (_PRECEDENCE.index(part.category), part.is_preliminary))
    confirmed = [part.confirmed_response for part in (ce, ne) if part.confirmed_response]
    return replace(
        first.add_findings(*second.info_findings),
        reason=f"{first.reason} {second.reason}",
        review_findings=first.review_findings and (*first.review_findings, *second.review_findings),
        confirmed_response=max(confirmed, key=RESPONSES.index, default=None) if first.category in RESPONSES else None,
    )
