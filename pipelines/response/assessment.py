"""Assesses each visit of a patient: compares it with its references, then applies the quality policy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.quality.policy import UNVERIFIED, get_open_findings, needs_review
from pipelines.response.blood import check_blood
from pipelines.response.conditions import ComparisonPlan, plan_comparisons
from pipelines.response.decimals import has_risen, to_decimal
from pipelines.response.method_changes import check_method_changes, has_method_change
from pipelines.response.references import check_missing_exams, check_visits_under_review, get_date_range
from pipelines.response.rules import RESPONSES, Category, Rules, Suggestion, create_info, create_review
from pipelines.response.shared_sequences import MatchedComparison, compare_matched
from pipelines.response.timeline import Changes, Comparison, Timeline
from pipelines.response.uncertainty import check_uncertainty
from pipelines.response.visits import Disease, Event, MissingExam, Visit
from pipelines.vocabulary import Label

REFERENCE_NAMES = ("previous", "baseline", "nadir")
_BEST_RESPONSE_ORDER = (*reversed(RESPONSES), Category.STABLE, Category.PROGRESSION)


@dataclass(frozen=True)
class Assessment:
    """The suggestions, volume changes and findings of one visit, after the quality policy is applied."""

    visit: Visit
    rano: Suggestion
    volumetric: Suggestion
    headline: str
    """The text that is displayed instead of `rano.label`."""
    tone: str
    """The colour of `headline`, as in `Suggestion.tone`."""
    changes: Changes = field(default_factory=dict)
    """Keyed by label and an item of `REFERENCE_NAMES`. The nadir is the one before this visit."""
    findings: tuple[QualityFinding, ...] = ()
    """The findings of the comparison, resolved or not, without `visit.findings`."""
    open_findings: Sequence[QualityFinding] = ()
    """The items of `visit.findings` and `findings` that withhold the category."""
    disease: Disease | None = None
    baseline_is_assumed: bool = False
    has_unused_prior: bool = False
    """An exam before the episode's baseline is missing or under review, so the baseline is not the first exam."""
    best_response: Category | None = None
    is_baseline: bool = False
    is_alarming: bool = False
    """The visit needs review, or a rule set gave a category in `ALARMS`, or would have with a baseline."""

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(finding.message for finding in self.findings)

    @property
    def needs_review(self) -> bool:
        return bool(self.open_findings)

    @property
    def summary_line(self) -> str:
        volumes = ", ".join(f"{label.name} {ml:.2f} mL" for label, ml in self.visit.volumes_ml.items())
        return f"{self.visit.date}: {volumes}; {self.rano.label}"

    def get_reference_name(self, reference: str) -> str:
        """Return the display name of `reference`. "baseline" and "nadir" are not used while the baseline is assumed."""
        provisional_names = {"baseline": _get_first_visit_name(self.has_unused_prior), "nadir": "smallest"}
        return provisional_names.get(reference, reference) if self.baseline_is_assumed else reference


@dataclass(frozen=True)
class _Findings:
    """The findings of one comparison, grouped by cause."""

    rules: Sequence[QualityFinding]
    volumes: Sequence[QualityFinding]
    """The visit's volumes may not be comparable with the earlier ones."""
    references: Sequence[QualityFinding]
    """An earlier visit under review could change the category."""
    missing_exams: Sequence[QualityFinding]

    def get_open(self, visit: Visit) -> list[QualityFinding]:
        """Return the open findings, with those of `visit`. Only an acceptance resolves a request of the rules."""
        return [
            *get_open_findings(visit.findings, visit.verification),
            *get_open_findings(self.rules, visit.verification if visit.is_accepted else UNVERIFIED),
            *get_open_findings((*self.volumes, *self.references, *self.missing_exams), visit.verification),
        ]


def assess_visits(
    visits: Sequence[Visit], events: Sequence[Event], rules: Rules, missing_exams: Sequence[MissingExam] = ()
) -> list[Assessment]:
    """Return one assessment for each of `visits`, which must be in date order."""
    visits = [_mark_not_compared(visit) if _has_missing_prior(visit, missing_exams) else visit for visit in visits]
    assessments: list[Assessment] = []
    categories_by_baseline: dict[int, set[Category]] = defaultdict(set)
    timeline = Timeline(visits, events, rules)
    for comparison, findings in _check_comparisons(timeline, missing_exams):
        baseline = comparison.episode.baseline or comparison.visit
        has_unused_prior = _has_missing_prior(baseline, missing_exams) or any(
            earlier.needs_review and earlier.visit.date <= baseline.date for earlier in assessments
        )
        assessment = _apply_policy(comparison, findings, rules, has_unused_prior=has_unused_prior)
        if comparison.references and not comparison.baseline_is_assumed:
            categories = categories_by_baseline[comparison.references[0].exam_id]
            assessment = replace(assessment, best_response=_update_best_response(categories, assessment.rano))
        assessments.append(assessment)
    return assessments


def _check_comparisons(
    timeline: Timeline, missing_exams: Sequence[MissingExam]
) -> Iterator[tuple[Comparison, _Findings]]:
    """Yield each visit's comparison and findings. A visit with open findings is restricted for the later ones."""
    comparisons, plans = timeline.compare_visits(), plan_comparisons(timeline.visits, timeline.events)
    needs_method_check = bool(plans) or has_method_change(timeline.visits)
    missing_exams = list(missing_exams)
    doubtful_exams: set[int] = set()
    previous: Visit | None = None
    for index, visit in enumerate(timeline.visits):
        comparison = next(comparisons)
        if not visit.volumes_ml:
            yield comparison, _Findings((), (), (), ())
            continue
        plan = plans.get(visit.exam_id, ComparisonPlan())
        matched, previous = compare_matched(timeline, comparison, plan, previous), visit
        comparison = matched.comparison
        is_assessed = bool(comparison.references) or comparison.starts_episode
        unusable_exams = {exam.subject: exam for exam in (*matched.missing_exams, *missing_exams)}.values()
        findings = _Findings(
            _get_rule_findings(comparison),
            [
                *matched.findings,
                *(_check_methods(matched, plan) if needs_method_check else ()),
                *check_blood(timeline, visit, comparison),
                *check_uncertainty(matched.timeline, comparison),
                *_check_contrast(comparison),
                *_check_small_lesions(matched.visit, timeline.rules),
            ],
            [*check_visits_under_review(*matched.complete, doubtful_exams)] if is_assessed and doubtful_exams else (),
            [*check_missing_exams(matched.timeline, comparison, list(unusable_exams))] if is_assessed else (),
        )
        yield replace(comparison, visit=matched.visit), findings
        if comparison.rano.category is Category.NOT_COMPARABLE:  # later visits cannot use it as their nadir either
            description = f"The exam of {visit.date} is not comparable"
            missing_exams.append(MissingExam(f"exam-{visit.exam_id}", description, visit.date))
        if not findings.get_open(visit):
            continue
        if needs_review((*visit.findings, *findings.volumes), visit.verification):
            doubtful_exams.add(visit.exam_id)
        elif not needs_review(findings.references, visit.verification):
            timeline.nadir_only_exams.add(visit.exam_id)
            continue
        timeline.excluded_exams.add(visit.exam_id)
        comparisons = islice(timeline.compare_visits(), index + 1, None)


def _check_methods(matched: MatchedComparison, plan: ComparisonPlan) -> list[QualityFinding]:
    """Return the method change findings of `matched`, at most one per code.

    A reference that the comparison omits because it changes no category could still change one at another slice
    spacing, so protocol changes are also checked in `matched.complete`.
    """
    simulation = plan.coarsest_slices.get(matched.comparison.visit.conditions)
    direct_findings = check_method_changes(matched.timeline, matched.comparison, simulation)
    findings = {finding.code: finding for finding in direct_findings}
    timeline, complete = matched.complete
    if complete.visit.conditions != matched.comparison.visit.conditions:
        for finding in check_method_changes(timeline, complete, plan.coarsest_slices.get(complete.visit.conditions)):
            is_open = finding.code in findings and findings[finding.code].severity is Severity.REVIEW
            if finding.code is FindingCode.PROTOCOL_CHANGE and not is_open:
                findings[finding.code] = finding
    return list(findings.values())


def _has_missing_prior(visit: Visit, missing_exams: Sequence[MissingExam]) -> bool:
    return any(first <= last for first, last in (get_date_range(exam, visit.date) for exam in missing_exams))


def _mark_not_compared(visit: Visit) -> Visit:
    def mark_lesions(lesions: Sequence[Lesion] | None) -> Sequence[Lesion] | None:
        return lesions and [
            replace(lesion, status=LesionStatus.NOT_COMPARED) if lesion.status is LesionStatus.FIRST_SEEN else lesion
            for lesion in lesions
        ]

    return replace(visit, lesions=mark_lesions(visit.lesions), ne_lesions=mark_lesions(visit.ne_lesions))


def _get_rule_findings(comparison: Comparison) -> list[QualityFinding]:
    """Return the findings of both rule sets. Of those with one key, the first that requests a review is kept."""
    requests: dict[str, QualityFinding] = {}
    for finding in (*comparison.rano.review_findings, *comparison.volumetric.review_findings):
        if finding.lesion or not comparison.baseline_is_assumed:  # without a baseline, there is no category to review
            requests.setdefault(finding.key, finding)
    notes = (finding for finding in comparison.rano.info_findings if finding.key not in requests)
    return [*requests.values(), *notes, *comparison.findings]


def _check_contrast(comparison: Comparison) -> Iterator[QualityFinding]:
    """Request a review of a response if contrast is unchecked, since a T1Gd without contrast agent shows no CE."""
    visit = comparison.visit
    if (
        comparison.rano.category in RESPONSES
        and comparison.disease is not Disease.NON_ENHANCING
        and any(finding.code is FindingCode.CONTRAST_UNCHECKED for finding in visit.findings)
    ):
        message = "The contrast agent could not be checked, and its absence would explain a fall in CE."
        yield create_review(FindingCode.RESPONSE_CONTRAST_UNCHECKED, message, visit.exam_id)


def _check_small_lesions(visit: Visit, rules: Rules) -> Iterator[QualityFinding]:
    names = [
        lesion.name
        for lesion in visit.get_lesions(Label.CE)
        if lesion.status not in (LesionStatus.FIRST_SEEN, LesionStatus.NOT_COMPARED, LesionStatus.STABLE)
        and to_decimal(max(lesion.volume_ml or 0, lesion.previous_ml or 0)) < rules.small_lesion_ml
    ]
    if names and not visit.is_accepted:
        message = f"The change in {', '.join(names)} is uncertain, as lesions under {rules.small_lesion_ml} mL are."
        yield create_info(FindingCode.SMALL_LESION_CHANGE, message)


def _apply_policy(comparison: Comparison, findings: _Findings, rules: Rules, *, has_unused_prior: bool) -> Assessment:
    visit = comparison.visit
    open_findings = findings.get_open(visit) if visit.volumes_ml else []
    rano, volumetric = (
        _withhold_category(suggestion, comparison, open_findings)
        if open_findings
        else _qualify_assumed_baseline(suggestion, comparison, _get_first_visit_name(has_unused_prior))
        for suggestion in comparison.suggestions
    )
    headline, tone = rano.label, rano.tone
    if comparison.baseline_is_assumed and rano.category in (Category.NO_BASELINE, Category.REVIEW):
        headline = f"{_format_leading_change(comparison, rules)}; {rano.label}"
        if comparison.is_alarming and not open_findings:
            tone = "bad" if any(suggestion.tone == "bad" for suggestion in comparison.suggestions) else "doubtful"
    return Assessment(
        visit,
        rano,
        volumetric,
        headline,
        tone,
        changes=comparison.changes,
        findings=(*findings.rules, *findings.volumes, *findings.references, *findings.missing_exams),
        open_findings=open_findings,
        disease=comparison.disease,
        baseline_is_assumed=comparison.baseline_is_assumed,
        has_unused_prior=has_unused_prior,
        is_baseline=comparison.starts_episode and bool(comparison.episode.baseline_reason) and not open_findings,
        is_alarming=comparison.is_alarming or bool(open_findings),
    )


def _withhold_category(
    suggestion: Suggestion, comparison: Comparison, open_findings: Sequence[QualityFinding]
) -> Suggestion:
    """Replace `suggestion` with a request for review. The reason is sent to PACS, so it names no category."""
    if {finding.key for finding in open_findings} <= {finding.key for finding in suggestion.review_findings}:
        return suggestion
    sentences = list(_format_changes(comparison.visit, comparison.changes))
    if suggestion.is_progression:
        sentences.append("The progression threshold is met.")
    elif suggestion.category is Category.NOT_COMPARABLE:
        sentences.append(suggestion.reason)
    sentences += [finding.message for finding in open_findings]
    has_new_lesion = any(finding.code is FindingCode.NEW_LESION for finding in open_findings)
    return Suggestion(Category.NEW_FOCUS if has_new_lesion else Category.REVIEW, " ".join(sentences))


def _format_changes(visit: Visit, changes: Changes) -> Iterable[str]:
    """Yield a sentence per label with its changes from baseline and nadir, or else from the previous visit."""
    for label in (Label.CE, Label.NE):
        if label in visit.volumes_ml:
            names = ("baseline", "nadir") if (label, "baseline") in changes else ("previous",)
            texts = dict.fromkeys(changes[label, name].format_text() for name in names if (label, name) in changes)
            yield ", ".join([f"{label.name} is {visit.volumes_ml[label]:.2f} mL", *texts]) + "."


def _get_first_visit_name(has_unused_prior: bool) -> str:
    return "first usable exam" if has_unused_prior else "first exam"


def _qualify_assumed_baseline(suggestion: Suggestion, comparison: Comparison, first_visit_name: str) -> Suggestion:
    """Replace the category with NO_BASELINE if the baseline is assumed, since a resection would count as a response."""
    if suggestion.category is Category.NO_BASELINE:
        return replace(suggestion, reason=f"It is the {first_visit_name}, and no baseline has been entered.")
    if not (comparison.baseline_is_assumed and comparison.references):
        return suggestion
    reason = f'If the {first_visit_name} is the baseline, this is "{suggestion.label}": {suggestion.reason}'
    return Suggestion(Category.NO_BASELINE, reason, info_findings=suggestion.info_findings)


def _format_leading_change(comparison: Comparison, rules: Rules) -> str:
    """Format a rise on the nadir that meets the progression threshold, or else the change from the first visit."""

    def rank_change(key: tuple[Label, str]) -> tuple[bool, bool, bool, bool]:
        label, name = key
        earlier = to_decimal(comparison.changes[key].reference.volumes_ml[label])
        current = earlier + to_decimal(comparison.changes[key].delta_ml)
        is_rise = comparison.is_alarming and has_risen(current, earlier, rules.progression_volume_percent)
        return is_rise, bool(current or earlier), label is Label.CE, name == "baseline"

    key = max((key for key in comparison.changes if key[1] != "previous"), key=rank_change)
    return f"{key[0].name} {comparison.changes[key].format_text()}"


def _update_best_response(categories: set[Category], rano: Suggestion) -> Category | None:
    """Add `rano` to `categories` until progression, and return the best. An unconfirmed response counts as stable."""
    if Category.PROGRESSION not in categories:
        if rano.category in RESPONSES:
            categories.add(rano.confirmed_response or Category.STABLE)
        elif not rano.is_preliminary:
            categories.add(rano.category)
    return next((category for category in _BEST_RESPONSE_ORDER if category in categories), None)
