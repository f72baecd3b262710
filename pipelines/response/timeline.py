"""Compares each visit with its baseline and nadir by both rule sets, without applying the quality policy."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.response.decimals import compute_percent_change, to_decimal
from pipelines.response.episodes import Episode, split_episodes
from pipelines.response.nadir import Nadir, SizeMeasurement
from pipelines.response.new_lesions import NewLesions
from pipelines.response.rano import RanoEvaluator
from pipelines.response.rules import ALARMS, Category, Rules, Suggestion, create_info
from pipelines.response.visits import Disease, Event, Visit
from pipelines.response.volumetric import evaluate_volumes
from pipelines.vocabulary import TUMOUR_LABELS, Label


@dataclass(frozen=True)
class Change:
    """The change of one label's volume since `reference`. `percent` is None if the reference volume is 0."""

    reference: Visit
    delta_ml: float
    percent: float | None
    is_remeasured: bool = False
    """The two exams differ in their sequences, so both volumes were measured from the shared sequences."""

    @property
    def percent_text(self) -> str:
        return "" if self.percent is None else f"{self.percent:+.1f} %"

    def format_text(self) -> str:
        """Return text such as "+40.0 % since 2025-01-29", in mL if the reference volume is 0."""
        amount = self.percent_text or f"{self.delta_ml:+.2f} mL"
        return f"{amount} since {self.reference.date}{' as remeasured' * self.is_remeasured}"


type Changes = dict[tuple[Label, str], Change]


@dataclass(frozen=True)
class Comparison:
    """The suggestions of both rule sets for one visit, before the quality policy is applied."""

    visit: Visit
    episode: Episode
    rano: Suggestion
    volumetric: Suggestion
    changes: Changes = field(default_factory=dict)
    findings: tuple[QualityFinding, ...] = ()
    """The findings that belong to neither suggestion."""
    disease: Disease | None = None
    references: Sequence[Visit] = ()
    """The baseline and the later visits that the rules used. Empty if the rules did not evaluate `visit`."""
    baseline_is_assumed: bool = False
    is_alarming: bool = False

    @property
    def suggestions(self) -> tuple[Suggestion, Suggestion]:
        return self.rano, self.volumetric

    @property
    def starts_episode(self) -> bool:
        """Whether the visit is the episode's baseline, entered or assumed."""
        return self.episode.baseline is not None and self.visit.exam_id == self.episode.baseline.exam_id

    def agrees_with(self, alternative: Comparison) -> bool:
        """Return whether both categories are those of `alternative`, and neither claims more certainty."""
        return all(
            ours.category is theirs.category and (ours.is_preliminary or not theirs.is_preliminary)
            for ours, theirs in zip(self.suggestions, alternative.suggestions, strict=True)
        )


@dataclass(frozen=True)
class Timeline:
    """A patient's visits in date order, and the restrictions on their use as references."""

    visits: Sequence[Visit]
    events: Sequence[Event]
    rules: Rules
    excluded_exams: set[int] = field(default_factory=set)
    """Exams that are used for lesion tracking, but not as baseline, nadir or confirmation."""
    nadir_only_exams: set[int] = field(default_factory=set)
    """Exams that can be the nadir, but neither complete nor start a confirmation."""

    def compare_visits(self) -> Iterator[Comparison]:
        """Yield one comparison per visit.

        The caller may add the visit just yielded to `nadir_only_exams`. Adding one to `excluded_exams` invalidates
        the iterator.
        """
        follow_up: _FollowUp | None = None
        for episode in split_episodes(self.visits, self.events, self.excluded_exams):
            earlier, follow_up = follow_up, None
            for visit in episode.visits:
                if not visit.volumes_ml:
                    reason = "The exam has no result that counts."
                    yield _create_unevaluated(visit, episode, Category.NOT_EVALUABLE, reason)
                elif follow_up:
                    yield follow_up.compare_visit(visit)
                elif visit is episode.baseline:
                    follow_up = _FollowUp(self, episode, visit)
                    yield _compare_baseline(visit, episode, earlier)
                else:
                    reason = "It comes before the baseline of its treatment."
                    yield _create_unevaluated(visit, episode, Category.NOT_ASSESSED, reason)

    def compare_alternative(
        self, visit: Visit, replacements: Iterable[Visit], included_exams: Collection[int] = ()
    ) -> Comparison:
        """Compare `visit` again, with `replacements` substituted by exam and `included_exams` not excluded."""
        excluded_exams = self.excluded_exams.difference(included_exams)
        return replace(self.replace_visits(replacements), excluded_exams=excluded_exams).compare_visit(visit)

    def compare_visit(self, visit: Visit) -> Comparison:
        """Return the comparison of the exam of `visit`, using the measurements in this timeline."""
        visit_count = 1 + [member.exam_id for member in self.visits].index(visit.exam_id)
        *_, comparison = replace(self, visits=self.visits[:visit_count]).compare_visits()
        return comparison

    def replace_visits(self, replacements: Iterable[Visit]) -> Timeline:
        """Return a timeline with `replacements` substituted by exam."""
        by_exam = {replacement.exam_id: replacement for replacement in replacements}
        return replace(self, visits=[by_exam.get(member.exam_id, member) for member in self.visits])

    def exclude_exams(self, exam_ids: Iterable[int]) -> Timeline:
        """Return a timeline with `exam_ids` added to `excluded_exams`."""
        return replace(self, excluded_exams=self.excluded_exams.union(exam_ids))


def compute_changes(visit: Visit, references: Mapping[tuple[Label, str], Visit | None]) -> Changes:
    """Return the change of `visit` from each of `references` that has the same conditions and measures the label."""
    changes = {}
    for (label, name), reference in references.items():
        if not reference or reference.conditions != visit.conditions:
            continue
        if label in visit.volumes_ml and label in reference.volumes_ml:
            current, earlier = to_decimal(visit.volumes_ml[label]), to_decimal(reference.volumes_ml[label])
            changes[label, name] = Change(reference, float(current - earlier), compute_percent_change(current, earlier))
    return changes


def format_volume_pairs(visit: Visit, changes: Changes) -> str:
    """Format the volumes of `visit` and of the references in `changes`, one sentence per label.

    An example is "CE is then 7.00 mL, against 5.00 mL on 2025-01-29."
    """
    sentences = []
    for label in (Label.CE, Label.NE):
        references = {change.reference.exam_id: change.reference for key, change in changes.items() if key[0] is label}
        ordered = sorted(references.values(), key=lambda prior: prior.date)
        if earlier := " and ".join(f"{prior.volumes_ml[label]:.2f} mL on {prior.date}" for prior in ordered):
            sentences.append(f"{label.name} is then {visit.volumes_ml[label]:.2f} mL, against {earlier}.")
    return " ".join(sentences)


def _create_unevaluated(visit: Visit, episode: Episode, category: Category, reason: str) -> Comparison:
    suggestion = Suggestion(category, reason)
    findings = () if category in (Category.NOT_EVALUABLE, Category.NOT_ASSESSED) else episode.findings
    return Comparison(visit, episode, suggestion, suggestion, findings=findings)


def _compare_baseline(visit: Visit, episode: Episode, earlier: _FollowUp | None) -> Comparison:
    """Return the comparison of the baseline `visit`.

    The exam that shows a recurrence is often selected as the next baseline, so it keeps an alarming category from the
    `earlier` follow-up.
    """
    if not episode.baseline_reason:
        return _create_unevaluated(visit, episode, Category.NO_BASELINE, "No baseline has been entered.")
    last = earlier.compare_visit(visit) if episode.is_user_selected and earlier else None
    if last and last.rano.category in ((Category.NEW_FOCUS,) if last.baseline_is_assumed else ALARMS):
        findings = [finding for finding in last.findings if finding not in last.episode.findings]
        findings.append(create_info(FindingCode.NEW_BASELINE, "It is the baseline for the exams after it."))
        return replace(last, episode=episode, findings=tuple(findings))
    return _create_unevaluated(visit, episode, Category.BASELINE, f"It is the baseline: {episode.baseline_reason}.")


class _FollowUp:
    """Compares the visits after one baseline, in date order."""

    def __init__(self, timeline: Timeline, episode: Episode, baseline: Visit) -> None:
        self._timeline, self._episode, self._references = timeline, episode, [baseline]
        self._rano = RanoEvaluator(baseline, timeline.events, timeline.rules)
        self._new = {label: NewLesions(label) for label in TUMOUR_LABELS}
        measurements = _get_measurements(baseline)
        self._nadirs = {label: Nadir.from_baseline(measurements[label], timeline.rules) for label in measurements}
        self._is_pending = baseline.lesions is None
        self._last_evaluated_id: int | None = None

    def compare_visit(self, visit: Visit) -> Comparison:
        if self._last_evaluated_id in self._timeline.nadir_only_exams:
            self._rano.revoke_confirmations()
        self._last_evaluated_id = None
        baseline, episode, measurements = self._references[0], self._episode, _get_measurements(visit)
        if visit.sequences != baseline.sequences:
            reason = f"It cannot be measured from the same sequences as the baseline of {baseline.date}."
            return _create_unevaluated(visit, episode, Category.NOT_COMPARABLE, reason)
        if visit.model != baseline.model or measurements.keys() != self._nadirs.keys():
            reason = f"Another model measured the baseline of {baseline.date}, and two models are never compared."
            return _create_unevaluated(visit, episode, Category.NOT_COMPARABLE, reason)
        self._is_pending |= visit.lesions is None
        if not self._is_pending and visit.frame != baseline.frame:
            reason = f"It cannot be aligned with the baseline of {baseline.date}. Check that both show this patient."
            return replace(_create_unevaluated(visit, episode, Category.NOT_COMPARABLE, reason), is_alarming=True)
        for new_lesions in self._new.values():
            new_lesions.add_visit(visit)
        if visit.exam_id in self._timeline.excluded_exams:
            self._rano.skip_visit(visit, self._new)
            for nadir in self._nadirs.values():
                nadir.skip_visit(visit)
            return _create_unevaluated(visit, episode, Category.NOT_ASSESSED, "It is excluded as a reference.")
        references: dict[tuple[Label, str], Visit] = {}
        for label, nadir in self._nadirs.items():
            references |= {(label, "baseline"): baseline, (label, "nadir"): nadir.lowest.visit}
        if self._is_pending:
            reason = "The lesions have not yet been compared with those of earlier exams."
            comparison = _create_unevaluated(visit, episode, Category.PENDING, reason)
        else:
            comparison = self._evaluate_visit(visit)
        findings = (*episode.findings, *self._update_nadirs(measurements))
        self._references.append(visit)
        changes = compute_changes(visit, references)
        return replace(comparison, changes=changes, findings=findings, baseline_is_assumed=not episode.baseline_reason)

    def _evaluate_visit(self, visit: Visit) -> Comparison:
        self._last_evaluated_id = visit.exam_id
        rano = self._rano.evaluate_visit(visit, self._new, self._nadirs)
        volumetric = evaluate_volumes(visit, self._new, self._nadirs, self._timeline.events, self._timeline.rules)
        return Comparison(
            visit,
            self._episode,
            rano,
            volumetric,
            disease=self._rano.disease,
            references=tuple(self._references),
            is_alarming=rano.category in ALARMS or volumetric.category in ALARMS,
        )

    def _update_nadirs(self, measurements: dict[Label, SizeMeasurement]) -> list[QualityFinding]:
        findings = []
        for label, measurement in measurements.items():
            self._nadirs[label].add_measurement(measurement)
            if low := self._nadirs[label].withheld:
                drop = f"The sudden drop of {label.name} on {low.visit.date}"
                message = f"{drop} is not the nadir until a reader accepts that result."
                findings.append(create_info(FindingCode.SUDDEN_DROP, message))
        return findings


def _get_measurements(visit: Visit) -> dict[Label, SizeMeasurement]:
    labels = (label for label in (Label.CE, Label.NE) if label in visit.volumes_ml)
    return {label: SizeMeasurement(visit, to_decimal(visit.volumes_ml[label])) for label in labels}
