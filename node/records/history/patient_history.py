"""A patient's exams with their assessments, which are computed on each read and so are never outdated."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from uuid import UUID

from sqlalchemy.orm import Session

from db import queries, tables
from db.documents import TrackedGroup
from db.states import RemeasurementState, ReviewState
from db.tables import Patient
from node.outputs.summary_reader import read_alternatives, read_findings, read_volumes
from node.records.history import missing_exams
from node.records.history.acceptance import ALL_LESIONS_KEY, get_implicitly_accepted_labels
from node.records.history.measurements import get_ne_products_mm2, read_lesions
from node.records.history.unfetched import get_unfetched_exams
from node.site import Site
from pipelines.provenance import get_model_name
from pipelines.quality.alternatives import AlternativeVolumes, Interval, get_intervals, get_ratios
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.quality.policy import Verification, get_open_findings, needs_review
from pipelines.response.assessment import Assessment, assess_visits
from pipelines.response.conditions import get_remeasurement_conditions, plan_comparisons
from pipelines.response.rules import Rules
from pipelines.response.visits import Conditions, Event, EventKind, SliceProtocol, Visit, get_new_lesion_key
from pipelines.vocabulary import REPORTED_LABELS, Label, Role

# Remeasurements start from images of this spacing, so finer slices make no difference to them.
_ALIGNED_SPACING_MM = 1.0


@dataclass(frozen=True)
class ChainEntry:
    """A trusted result in the date-ordered chain of compared results. `basis` hashes the chain up to it."""

    exam: tables.Exam
    result: tables.Result
    model: str
    basis: str

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.model, frozenset(map(Role, self.result.sequences)))


@dataclass(frozen=True)
class GroupMember:
    """An exam in a group that is compared under one set of conditions."""

    entry: ChainEntry
    required_conditions: Conditions | None = None
    """The conditions of its remeasurement. None if its own result is used."""
    remeasurement: tables.Remeasurement | None = None
    basis: str = ""
    """A hash of the measurements up to this one. Its tracked lesions are valid only while it is unchanged."""

    @property
    def is_measured(self) -> bool:
        state = self.remeasurement and self.remeasurement.state
        return self.entry.result.has_anatomy and (self.required_conditions is None or state is RemeasurementState.DONE)

    @property
    def has_failed(self) -> bool:
        state = self.remeasurement and self.remeasurement.state
        return not self.entry.result.has_anatomy or state is RemeasurementState.FAILED


@dataclass(frozen=True)
class History:
    """The exams, events and assessments of the root patient `patient` under `rules`, computed lazily."""

    patient: tables.Patient
    rules: Rules
    date_shift: timedelta = timedelta()
    """The offset of all dates in a pseudonymised export."""

    @cached_property
    def exams(self) -> list[tables.Exam]:
        return self.patient.all_exams

    @cached_property
    def stored_events(self) -> list[tables.Event]:
        events = (event for record in self.patient.records for event in record.events)
        return sorted(events, key=lambda event: (event.date, event.id))

    @cached_property
    def events(self) -> list[Event]:
        return [Event(event.date + self.date_shift, EventKind(event.kind), event.value) for event in self.stored_events]

    @cached_property
    def chain(self) -> dict[int, ChainEntry]:
        """The entries by exam ID. A reader's correction outranks any model, so it is compared with the model in use."""
        results = {exam: result for exam in self.exams if exam.date and (result := exam.trusted_result)}
        models_in_use = _get_models_in_use(list(results.values()))
        chain, basis = {}, str(self.patient.id)
        for exam, result in results.items():
            model = models_in_use[frozenset(result.sequences)] if result.author else result.model
            basis = extend_basis(basis, result.id, model)
            chain[exam.id] = ChainEntry(exam, result, model, basis)
        return chain

    @cached_property
    def groups(self) -> dict[Conditions, list[GroupMember]]:
        """The exams that are compared under each set of conditions that some do not meet, in date order."""
        exam_ids = defaultdict[Conditions, set[int]](set)
        for plan in plan_comparisons(list(self._visits.values()), self.events).values():
            for group in plan.groups:
                exam_ids[group.conditions].update(visit.exam_id for visit in group.visits)
        return {conditions: self._list_members(conditions, ids) for conditions, ids in exam_ids.items()}

    def _list_members(self, conditions: Conditions, exam_ids: set[int]) -> list[GroupMember]:
        members, basis = [], ""
        for entry in self.chain.values():
            if entry.exam.id in exam_ids or entry.conditions == conditions:
                required = get_remeasurement_conditions(self._visits[entry.exam.id], conditions)
                row = next((row for row in entry.result.remeasurements if required and row.key == required.key), None)
                basis = extend_basis(basis, entry.result.id, f"{row.id} {row.state}" if row else "")
                members.append(GroupMember(entry, required, row, basis))
        return members

    def get_tracked_lesions(self, member: GroupMember, conditions: Conditions) -> TrackedGroup | None:
        """Return the lesions of `member` as tracked under `conditions`, or None if they are missing or outdated."""
        comparison = self.get_comparison(member.entry.exam.id)
        group = comparison.content.groups.get(conditions.key) if comparison else None
        return group if group and member.is_measured and group.basis == member.basis else None

    @cached_property
    def assessments(self) -> dict[int, Assessment]:
        """The assessments by exam ID, in date order. An exam without a date has none."""
        remeasured = defaultdict[int, dict[Conditions, Visit | None]](dict)
        for conditions, members in self.groups.items():
            for member in members:
                if member.has_failed:
                    remeasured[member.entry.exam.id][conditions] = None
                elif lesions := self.get_tracked_lesions(member, conditions):
                    remeasured[member.entry.exam.id][conditions] = self._create_group_visit(member, conditions, lesions)
        measured = {exam_id: replace(visit, remeasured=remeasured[exam_id]) for exam_id, visit in self._visits.items()}
        shift = self.date_shift
        visits = [measured.get(exam.id) or Visit(exam.id, exam.date + shift, {}) for exam in self.exams if exam.date]
        missing = [*missing_exams.get_missing_exams(self.exams, shift), *get_unfetched_exams(self.patient, shift)]
        assessments = assess_visits(visits, self.events, self.rules, missing)
        return {assessment.visit.exam_id: assessment for assessment in assessments}

    def get_assessments_up_to(self, exam: tables.Exam) -> list[Assessment]:
        """Return the assessments up to and including that of `exam`, or an empty list if it has none."""
        assessments = list(self.assessments.values())
        return assessments[: list(self.assessments).index(exam.id) + 1] if exam.id in self.assessments else []

    def get_comparison(self, exam_id: int) -> tables.Comparison | None:
        """Return the stored comparison of exam `exam_id`, or None unless it is based on the trusted results."""
        entry = self.chain.get(exam_id)
        comparison = entry and entry.result.comparison
        return comparison if entry and comparison and comparison.basis == entry.basis else None

    def get_findings(self, exam: tables.Exam) -> list[QualityFinding]:
        """Return the findings of `exam` alone and then those of its comparison, or else why it has no volumes."""
        if result := exam.trusted_result:
            return [*read_findings(result.summary), *self.get_comparison_findings(exam)]
        return [finding] if (finding := missing_exams.get_error_finding(exam)) else []

    def get_comparison_findings(self, exam: tables.Exam) -> list[QualityFinding]:
        """Return the findings from the comparison of `exam` with earlier exams."""
        if exam.id not in self.chain:
            return []
        irrelevant_keys = self._get_irrelevant_keys(self.chain[exam.id].result)
        return [finding for finding in self.assessments[exam.id].findings if finding.key not in irrelevant_keys]

    def get_open_findings(self, exam: tables.Exam) -> list[QualityFinding]:
        """Return the findings for which `exam` needs review."""
        if exam.id in self.chain:
            return list(self.assessments[exam.id].open_findings)
        result = exam.trusted_result
        return get_open_findings(read_findings(result.summary), self._get_verification(result)) if result else []

    def has_outline_finding(self, exam: tables.Exam) -> bool:
        """Return whether `exam` needs review for a finding of its own result, regardless of its comparison."""
        result = exam.trusted_result
        return result is not None and needs_review(read_findings(result.summary), self._get_verification(result))

    def get_review_keys(self, exam: tables.Exam) -> list[str]:
        """Return the keys to store when a reader accepts or corrects the result of `exam` as it is shown now."""
        findings = self.get_comparison_findings(exam)
        new_lesion_findings = [finding for finding in findings if finding.code is FindingCode.NEW_LESION]
        findings = [*get_open_findings(findings), *new_lesion_findings]
        accepted_keys = (exam.result.accepted_findings if exam.result else None) or ()
        return sorted({*accepted_keys, *(finding.key for finding in findings)} - {ALL_LESIONS_KEY})

    def get_review_token(self, exam: tables.Exam) -> str | None:
        """Return a value that changes with each decision on the result of `exam`, and with its open findings."""
        if (result := exam.result) is None:
            return None
        state = result.id, result.review.value, result.reviewer, str(result.reviewed_at), self.get_review_keys(exam)
        return hashlib.sha256(repr(state).encode()).hexdigest()[:16]

    def _get_irrelevant_keys(self, result: tables.Result) -> set[str]:
        exams = (exam for exam in self._discarded_exams if missing_exams.was_discarded_before(exam, result))
        subjects = map(missing_exams.get_finding_subject, exams)
        return {QualityFinding(FindingCode.MISSING_EXAM, Severity.REVIEW, "", subject=name).key for name in subjects}

    @cached_property
    def _discarded_exams(self) -> list[tables.Exam]:
        return list(filter(missing_exams.is_discarded, self.exams))

    def get_implicit_lesion_keys(self, result: tables.Result) -> set[str]:
        """Return the keys of the lesions that an implicit acceptance of `result` covers."""
        labels = get_implicitly_accepted_labels(result, self.exams)
        content = comparison.content if labels and (comparison := self.get_comparison(result.exam_id)) else None
        return {get_new_lesion_key(lesion) for label in labels for lesion in read_lesions(content, label) or ()}

    def _get_verification(self, result: tables.Result) -> Verification:
        lesion_keys = self.get_implicit_lesion_keys(result)
        return Verification(
            is_outline_verified=result.review is ReviewState.ACCEPTED or bool(result.author),
            accepted_keys={*(result.accepted_findings or ()), *self._get_irrelevant_keys(result), *lesion_keys},
        )

    @cached_property
    def _visits(self) -> dict[int, Visit]:
        """The visits by exam ID, as measured by their own results."""
        return {exam_id: self._create_visit(entry) for exam_id, entry in self.chain.items()}

    def _create_group_visit(self, member: GroupMember, conditions: Conditions, lesions: TrackedGroup) -> Visit:
        original = self._visits[member.entry.exam.id]
        visit = replace(
            original,
            model=conditions.model,
            sequences=conditions.sequences,
            slices=[protocol for protocol in original.slices if protocol.role in conditions.sequences],
            slice_spacing_mm=_get_slice_spacings_mm(member.entry.result, conditions.sequences),
            lesions=read_lesions(lesions, Label.CE),
            ne_lesions=read_lesions(lesions, Label.NE),
        )
        if member.remeasurement is None:  # a correction is used unchanged
            is_from_other_model = original.is_from_other_model or original.conditions != visit.conditions
            return replace(visit, is_from_other_model=is_from_other_model)
        summary = member.remeasurement.summary
        volumes_ml = read_volumes(summary)
        # The ratios are relative to `original.model`.
        original_ratios = original.alternative_ratios if original.model == conditions.model else {}
        return replace(
            visit,
            volumes_ml=volumes_ml,
            alternative_ratios={**original_ratios, **get_ratios(volumes_ml, read_alternatives(summary))},
            ne_products_mm2=get_ne_products_mm2(summary),
            is_remeasured=True,
        )

    def _create_visit(self, entry: ChainEntry) -> Visit:
        assert entry.exam.date
        summary, comparison = entry.result.summary, self.get_comparison(entry.exam.id)
        series, content = summary.series, comparison.content if comparison else None
        source_id = entry.result.automatic_result.id if entry.result.author else entry.result.id
        volumes_ml = get_result_volumes(entry.result)
        return Visit(
            exam_id=entry.exam.id,
            date=entry.exam.date + self.date_shift,
            volumes_ml=volumes_ml,
            intervals_ml=get_result_intervals(entry.result),
            alternative_ratios=get_ratios(volumes_ml, _get_alternatives(entry.result)),
            lesions=read_lesions(content, Label.CE),
            ne_lesions=read_lesions(content, Label.NE),
            ne_products_mm2=get_ne_products_mm2(summary),
            model=entry.model,
            frame=comparison.frame if comparison else 0,
            slice_spacing_mm=_get_slice_spacings_mm(entry.result, entry.conditions.sequences),
            sequences=entry.conditions.sequences,
            slices=[
                SliceProtocol(Role(role), round(max(*source.spacing_mm, _ALIGNED_SPACING_MM), 1), source_id)
                for role, source in series.items()
            ],
            brain_model=summary.models["brain"].name if "brain" in summary.models else "",
            is_from_other_model=entry.model != entry.result.model,
            uncorrected_volumes_ml=get_result_volumes(entry.result.automatic_result) if entry.result.author else {},
            findings=read_findings(summary),
            verification=self._get_verification(entry.result),
            is_accepted=entry.result.review is ReviewState.ACCEPTED,
            is_corrected=bool(entry.result.author),
        )


def _get_models_in_use(results: list[tables.Result]) -> dict[frozenset[str], str]:
    """Return the fingerprint of the model for each set of sequences among `results`.

    A corrected result is never rerun, and nothing can be remeasured with replaced weights. So where all results from
    some sequences are corrected, it is the newest fingerprint that any result has recorded under their model's name.
    """
    newest_last = sorted(results, key=lambda result: result.automatic_result.id if result.author else result.id)
    fingerprints_by_name = {
        get_model_name(fingerprint): fingerprint
        for result in newest_last
        for fingerprint in (*result.summary.second_reader_models, result.model)
    }
    return {
        frozenset(result.sequences): fingerprints_by_name[get_model_name(result.model)]
        if result.author
        else result.model
        for result in sorted(results, key=lambda result: (not result.author, result.id))
    }


def _get_alternatives(result: tables.Result) -> AlternativeVolumes:
    """Return the alternative volumes of `result`. A reader's correction has none."""
    return {} if result.author else read_alternatives(result.summary)


def _get_slice_spacings_mm(result: tables.Result, roles: frozenset[Role]) -> dict[Label, float]:
    """Return the largest voxel spacing of the sequence among `roles` that defines each label."""
    label_roles = {Label.CE: Role.T1C, Label.NE: Role.FLAIR if Role.FLAIR in roles else Role.T2}
    return {label: max(result.summary.series[role].spacing_mm) for label, role in label_roles.items() if role in roles}


def extend_basis(basis: str, result_id: int, variant: str) -> str:
    """Return the hash of the previous hash `basis`, `result_id` and `variant`: its model or its remeasurement."""
    return hashlib.sha256(f"{basis} {result_id} {variant}".encode()).hexdigest()[:16]


def get_result_volumes(result: tables.Result) -> dict[Label, float]:
    """Return the volumes of `result` in mL, without the labels that its model does not measure."""
    volumes_ml = {volume.label: volume.volume_ml for volume in result.volumes}
    return {label: volumes_ml[label.name] for label in REPORTED_LABELS if label.name in volumes_ml}


def get_result_intervals(result: tables.Result) -> dict[Label, Interval]:
    """Return the range in mL that each volume of `result` and its alternatives span."""
    return get_intervals(get_result_volumes(result), _get_alternatives(result))


def load_current_history(site: Site, session: Session, patient_id: int, revision: UUID) -> History | None:
    """Load the history of patient `patient_id` with its outputs. Return None if `revision` is outdated."""
    patient = queries.get_patient_at_revision(session, patient_id, revision)
    return load_history(site, session, patient, with_outputs=True) if patient and not patient.merged_into else None


def load_history(site: Site, session: Session, patient: Patient, *, with_outputs: bool = False) -> History:
    """Load the history of the root patient of `patient`, optionally `with_outputs`."""
    (root_patient,) = queries.preload_patients(session, [patient.root_patient], with_outputs=with_outputs)
    return History(root_patient, site.settings.response)
