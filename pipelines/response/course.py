"""RANO 2.0 for one label, CE or NE: thresholds, confirmation and pseudoprogression."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

from pipelines.measurement.lesion_types import Lesion
from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.response.decimals import format_comparison, has_fallen, has_risen, to_decimal
from pipelines.response.nadir import Nadir, SizeMeasurement, SizesByExam, request_sudden_drop_review
from pipelines.response.new_lesions import format_lesions, get_present_lesions
from pipelines.response.rules import RESPONSES, Category, Certainty, Rules, Suggestion, create_info, request_review
from pipelines.response.visits import Event, EventKind, Visit, get_latest_event
from pipelines.vocabulary import Label

# The RANO guide gives the pseudoprogression window as both "12 weeks" and "3 months".
_NEAR_WINDOW_DAYS = 8
_MAX_RADIOTHERAPY_DURATION = timedelta(days=45)


@dataclass(frozen=True)
class Observation:
    """The target sum and the new lesions of one label at one visit."""

    measurement: SizeMeasurement
    is_measurable: bool
    is_resolved: bool
    new_lesions: Sequence[tuple[date, Lesion]] = ()
    """The measurable lesions that are new since the baseline, each with the date on which it became measurable."""
    merged_sizes: SizesByExam = field(default_factory=dict)
    """The earlier sizes of the non-target lesions that have merged with a target at this visit."""
    omitted_sizes: SizesByExam = field(default_factory=dict)
    """The earlier sizes of the lesions that became targets by growing. The sums of those exams omit them."""

    def format_new_lesions(self, after: date) -> str:
        """Return the names and volumes of the `new_lesions` that are dated later than `after`."""
        return format_lesions(lesion for first_date, lesion in self.new_lesions if first_date > after)


def is_ne_rise_measurable(visit: Visit, reference: Visit, rules: Rules) -> bool:
    """Return whether NE is measurable in both `reference` and `visit`, or has risen by `rules.small_lesion_ml`.

    A percentage of a non-measurable volume is unreliable.
    """
    rise_ml = to_decimal(visit.volumes_ml.get(Label.NE)) - to_decimal(reference.volumes_ml.get(Label.NE))
    return bool(visit.ne_products_mm2 and reference.ne_products_mm2) or rise_ml >= rules.small_lesion_ml


@dataclass
class CourseEvaluator:
    """Evaluates the observations of one label after `baseline`, in date order."""

    label: Label
    rules: Rules
    events: Sequence[Event]
    baseline: Observation
    _unconfirmed: SizeMeasurement | None = None
    _confirmed_from: date | None = None
    _cleared_until: date = date.min
    """New lesions up to this date were classified as pseudoprogression."""
    _responding_since: dict[Category, date] = field(default_factory=dict)
    _exclusions: Mapping[Category, QualityFinding] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._subject = "Target CE" if self.label is Label.CE else self.label.name
        self._nadir = Nadir.from_baseline(self.baseline.measurement, self.rules)
        self._save_confirmations()
        rules = self.rules
        by_volume = "mL", rules.progression_volume_percent, rules.partial_volume_percent, rules.minor_volume_percent
        by_area = "mm2", rules.progression_2d_percent, rules.partial_2d_percent, rules.minor_2d_percent
        thresholds = by_volume if rules.method == "volume" else by_area
        self._unit, self._rise_percent, self._partial_percent, self._minor_percent = thresholds

    def evaluate_observation(
        self, observation: Observation, exclusions: Mapping[Category, QualityFinding]
    ) -> Suggestion:
        """Return the suggestion for `observation`, and update the nadir and the confirmation state.

        `exclusions` maps each response that the treatment rules out to its cause.
        """
        self._add_merged_sizes(observation.merged_sizes)
        self._save_confirmations()
        self._exclusions = exclusions
        suggestion = (
            self._evaluate_confirmation(observation)
            or self._evaluate_progression(observation)
            or self._evaluate_response(observation)
        )
        if suggestion.category not in RESPONSES:
            self._responding_since = {}
        self._nadir.add_measurement(observation.measurement)
        if not observation.merged_sizes:
            return suggestion
        size = f"{observation.merged_sizes.get(self.baseline.measurement.visit.exam_id, 0):.2f} {self._unit}"
        message = f"A target has merged with other CE. What that measured then is added to baseline ({size}) and nadir."
        return suggestion.add_findings(create_info(FindingCode.TARGET_MERGED, message))

    def skip_observation(self, observation: Observation) -> None:
        """Record `observation` without using it as a reference for later visits."""
        self._add_merged_sizes(observation.merged_sizes)
        self._nadir.skip_visit(observation.measurement.visit)

    def revoke_confirmations(self) -> None:
        """Undo the confirmations that the last evaluated visit completed or started. Its refutations remain."""
        unconfirmed, confirmed_from, start_dates = self._saved_confirmations
        if self._unconfirmed or self._confirmed_from != confirmed_from:
            self._unconfirmed, self._confirmed_from = unconfirmed, confirmed_from
        self._responding_since = {key: start for key, start in start_dates.items() if key in self._responding_since}

    def _save_confirmations(self) -> None:
        self._saved_confirmations = self._unconfirmed, self._confirmed_from, self._responding_since

    def _add_merged_sizes(self, sizes: SizesByExam) -> None:
        """Add the merged lesions' `sizes` to all references, since volume that existed before a merge is not growth."""
        if sizes:
            self.baseline = replace(self.baseline, measurement=self.baseline.measurement + sizes)
            self._unconfirmed = self._unconfirmed and self._unconfirmed + sizes
            self._nadir.add_merged_sizes(sizes)

    def _format_change(self, observation: Observation, reference: SizeMeasurement, reference_name: str) -> str:
        sizes = format_comparison(observation.measurement.size, reference.size, self._unit, reference_name)
        omitted = observation.omitted_sizes.get(reference.visit.exam_id)
        note = f", which leaves out {omitted:.2f} {self._unit} that became a target only by growing" if omitted else ""
        return f"{self._subject} is {sizes} ({reference.visit.date}){note}"

    def _has_grown(self, observation: Observation, reference: SizeMeasurement) -> bool:
        """Return whether the rise on `reference` is progression. A non-measurable sum also needs an absolute rise."""
        size = observation.measurement.size
        if self.label is Label.NE:
            is_significant = is_ne_rise_measurable(observation.measurement.visit, reference.visit, self.rules)
        else:
            has_absolute_rise = self._unit == "mL" and size - reference.size >= self.rules.small_lesion_ml
            is_significant = observation.is_measurable or has_absolute_rise
        return is_significant and has_risen(size, reference.size, self._rise_percent)

    def _describe_progression(self, observation: Observation) -> str:
        if new_lesions := observation.format_new_lesions(self._cleared_until):
            return f"{new_lesions} is new and measurable"
        if self._has_grown(observation, self._nadir.lowest):
            return self._format_change(observation, self._nadir.lowest, "the nadir")
        return ""

    def _get_days_after_radiotherapy(self, visit_date: date) -> int | None:
        end = get_latest_event(self.events, EventKind.RADIOTHERAPY_END, visit_date)
        return (visit_date - end.date).days if end else None

    def _is_outside_field(self, observation: Observation) -> bool:
        visit_date = observation.measurement.visit.date
        return any((event.date, event.kind) == (visit_date, EventKind.OUTSIDE_FIELD) for event in self.events)

    def _format_grown_new_lesions(self, observation: Observation, first: Visit) -> str:
        """Name the new lesions that have grown since `first`. Beside a large target, they barely change the sum."""
        first_ml = {lesion.number: to_decimal(lesion.volume_ml) for lesion in get_present_lesions(first, self.label)}
        return format_lesions(
            lesion
            for _, lesion in observation.new_lesions
            if lesion.number in first_ml
            and to_decimal(lesion.volume_ml) - first_ml[lesion.number] >= self.rules.small_lesion_ml
            and has_risen(to_decimal(lesion.volume_ml), first_ml[lesion.number], self.rules.progression_volume_percent)
        )

    def _evaluate_confirmation(self, observation: Observation) -> Suggestion | None:
        """Confirm or refute the preliminary progression. Return None if there is none or `observation` does neither."""
        if (first := self._unconfirmed) is None:
            return None
        change = self._format_change(observation, first, "the preliminary progression")
        if (observation.measurement.visit.date - first.visit.date).days < self.rules.confirmation_days:
            if self._describe_progression(observation):
                return None
        elif (new := observation.format_new_lesions(first.visit.date)) or self._has_grown(observation, first):
            self._unconfirmed, self._confirmed_from = None, first.visit.date
            signs = f"{new} is new and measurable" if new else change
            reason = f"{signs}, which confirms the progression of {first.visit.date}."
            return Suggestion(Category.PROGRESSION, reason, Certainty.CONFIRMED, progression_date=first.visit.date)
        if self._is_outside_field(observation) and self._describe_progression(observation):
            return None
        if self._get_days_after_radiotherapy(first.visit.date) is None:  # it may have needed no confirmation
            self._unconfirmed = first if self._describe_progression(observation) else None
            return None
        if grown := self._format_grown_new_lesions(observation, first.visit):
            reason = f"{grown} was new and has grown further, though {change}."
            return request_review(FindingCode.NEW_LESION_GROWTH, reason)
        self._unconfirmed, self._cleared_until = None, first.visit.date
        self._nadir = Nadir.from_baseline(first, self.rules)
        suggestion = self._evaluate_response(observation)
        if observation.measurement.size >= first.size:
            message = "The preliminary progression has not receded, though it has not grown enough to be confirmed."
            suggestion = suggestion.add_findings(create_info(FindingCode.UNCONFIRMED_PROGRESSION, message))
        return replace(suggestion, reason=f"{suggestion.reason} {change}, so that counts as pseudoprogression.")

    def _evaluate_progression(self, observation: Observation) -> Suggestion | None:
        visit_date = observation.measurement.visit.date
        if not (signs := self._describe_progression(observation)):
            if (withheld := self._nadir.withheld) and self._has_grown(observation, withheld):
                change = self._format_change(observation, withheld, "the unreviewed low")
                return request_sudden_drop_review(change, withheld)
            return None
        has_grown = self._has_grown(observation, self._nadir.lowest)
        if not has_grown and (request := self._nadir.check_missed_lesion(self.label, signs)):
            return request
        days, window = self._get_days_after_radiotherapy(visit_date), self.rules.radiotherapy_window_days
        is_unknown = days is None and not get_latest_event(self.events, EventKind.NO_RADIOTHERAPY)
        needs_confirmation = self._unconfirmed or is_unknown or (days is not None and days <= window)
        if self._is_outside_field(observation):
            signs += ", outside the field of radiotherapy"
        elif needs_confirmation and not self._confirmed_from:
            self._unconfirmed = self._unconfirmed or observation.measurement
            if is_unknown:
                return Suggestion(Category.WINDOW_UNKNOWN, f"{signs}; soon after radiotherapy that needs confirming.")
            wait = f"a scan at least {self.rules.confirmation_days} days after {self._unconfirmed.visit.date}"
            reason = f"{signs}, {days} days after radiotherapy, so {wait} must confirm it."
            return Suggestion(Category.PROGRESSION, reason, Certainty.PRELIMINARY)
        self._unconfirmed, self._confirmed_from = None, self._confirmed_from or visit_date
        suggestion = Suggestion(Category.PROGRESSION, f"{signs}.", progression_date=self._confirmed_from)
        notes = self._get_timing_notes(visit_date, days)
        return suggestion.add_findings(*(create_info(FindingCode.RADIOTHERAPY_TIMING, note) for note in notes))

    def _get_timing_notes(self, visit_date: date, days: int | None) -> Iterator[str]:
        if days is not None and 0 < days - self.rules.radiotherapy_window_days <= _NEAR_WINDOW_DAYS:
            yield f"Day {days} after radiotherapy is just outside the window for pseudoprogression."
        end = get_latest_event(self.events, EventKind.RADIOTHERAPY_END, visit_date + _MAX_RADIOTHERAPY_DURATION)
        if end and end.date > visit_date:
            ended = f"Radiotherapy ended {(end.date - visit_date).days} days later"
            yield f"{ended}. Growth after its start can be pseudoprogression."

    def _evaluate_response(self, observation: Observation) -> Suggestion:
        if not self.baseline.is_measurable:
            reason = f"{self._subject} was not measurable at baseline, so nothing better than stable can be said."
            return Suggestion(Category.STABLE, reason)
        baseline = self.baseline.measurement
        size, visit_date = observation.measurement.size, observation.measurement.visit.date
        sizes = self._format_change(observation, baseline, "the baseline")
        is_reached: dict[Category, bool] = {
            Category.MINOR: self.label is Label.NE and has_fallen(size, baseline.size, self._minor_percent),
            Category.PARTIAL: has_fallen(size, baseline.size, self._partial_percent),
            Category.COMPLETE: observation.is_resolved,
        }
        reached = [response for response in RESPONSES if is_reached[response]]
        causes = tuple(self._exclusions[response] for response in reached[-1:] if response in self._exclusions)
        allowed = [response for response in reached if response not in self._exclusions]
        self._responding_since = {response: self._responding_since.get(response, visit_date) for response in allowed}
        if not self._responding_since:
            if causes:
                reason = f"{sizes}, but the steroid dose rules out a response."
            else:
                reason = f"{sizes}, and meets no threshold for progression or response."
            return Suggestion(Category.STABLE, reason, info_findings=causes)
        category, since = list(self._responding_since.items())[-1]
        held_days = {response: (visit_date - start).days for response, start in self._responding_since.items()}
        confirmed = [response for response, days in held_days.items() if days >= self.rules.confirmation_days]
        if category in confirmed:
            certainty, reason = Certainty.CONFIRMED, f"{sizes}, and the response has held since {since}."
        else:
            wait = f"a scan at least {self.rules.confirmation_days} days after {since} must confirm it"
            certainty, reason = Certainty.PRELIMINARY, f"{sizes}; {wait}."
        return Suggestion(category, reason, certainty, causes, confirmed_response=confirmed[-1] if confirmed else None)
