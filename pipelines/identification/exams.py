"""Grouping of series into exams. An exam is one visit of one patient."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property, partial
from itertools import pairwise

from pipelines.dicom.series import DicomSeries, Stack, group_by
from pipelines.errors import UnusableInputError
from pipelines.identification.preferences import NO_PREFERENCES, Preferences
from pipelines.identification.selection import SeriesSelection, select_series
from pipelines.vocabulary import SEQUENCES, Role

EXAM_SPAN = timedelta(hours=3)


@dataclass(frozen=True, eq=False)
class DicomExam:
    """The series of one visit, and the preferences for selecting among them."""

    series: tuple[DicomSeries, ...]
    preferences: Preferences = NO_PREFERENCES

    @cached_property
    def selection(self) -> SeriesSelection:
        return select_series(self.series, self.preferences)

    @property
    def _dating_series(self) -> list[DicomSeries]:
        """The series that determine the exam's date. Maps that a workstation derived can carry any date."""
        selected = [choice.series for choice in self.selection.selected.values()]
        return selected or [series for series in self.series if series.stacks]

    @property
    def started_at(self) -> datetime | None:
        return min(filter(None, (series.acquired_at for series in self._dating_series)), default=None)

    @property
    def date(self) -> date | None:
        return min(filter(None, (series.header.acquired_on for series in self._dating_series)), default=None)

    def get_checked_stacks(self, needed: Collection[Role] = SEQUENCES) -> dict[Role, Stack]:
        """Return the selected stack of each `needed` role.

        Raises UnusableInputError if the images differ in patient, or a stack is missing or irregular.
        """
        self._check_single_patient()
        return self.selection.get_stacks(needed)

    def _check_single_patient(self) -> None:
        images = [instance for series in self.series for instance in series.instances if instance.is_mr_image]
        for field in ("id", "issuer", "birth_date", "sex"):
            values = {getattr(image.patient, field) for image in images}
            if len(values if field == "id" else values - {""}) > 1:
                raise UnusableInputError(
                    f"The images of this exam differ in the patient's {field.replace('_', ' ')}. "
                    "Correct them at their source and send them again."
                )


def group_exams(series: Sequence[DicomSeries], preferences: Preferences = NO_PREFERENCES) -> list[DicomExam]:
    """Group `series` into exams that select with `preferences`.

    Each study is an exam, except that a patient's incomplete studies within `EXAM_SPAN` are merged, and a study is
    split at longer gaps.
    """
    by_study = group_by(series, lambda member: member.header.study_instance_uid)
    studies = [exam for study in by_study for exam in _split_study(DicomExam(tuple(study), preferences))]
    return [exam for group in group_by(studies, _get_patient_key) for exam in _join_split_studies(group)]


def _get_patient_key(exam: DicomExam) -> tuple[str, str]:
    return exam.series[0].header.patient.issuer, exam.series[0].header.patient.id


def _split_study(study: DicomExam) -> list[DicomExam]:
    """Split `study` at gaps longer than `EXAM_SPAN`. A PACS can store pre- and postoperative scans under one UID."""
    selection = study.selection
    # Unselected series count too, or one scan would replace the other. Reformats do not: they can be made at any time.
    scans = [
        choice.series
        for choice in selection.choices
        if choice.role is not Role.OTHER and (choice.is_original or not selection.selected[choice.role].is_original)
    ]
    times = sorted(series.acquired_at for series in scans if series.acquired_at and series.header.has_acquisition_time)
    for earlier, later in pairwise(times):
        if later - earlier > EXAM_SPAN:
            groups = group_by(study.series, partial(_is_after, earlier + (later - earlier) / 2))
            return [exam for group in groups for exam in _split_study(DicomExam(tuple(group), study.preferences))]
    return [study]


def _is_after(cutoff: datetime, series: DicomSeries) -> bool:
    return (series.acquired_at or cutoff) > cutoff


def _is_whole_exam(study: DicomExam, studies: Sequence[DicomExam]) -> bool:
    """Return whether `study` needs none of the other `studies`.

    A second unenhanced T1 can be taken for the T1Gd, so that guess does not count if a nearby study has a T1Gd.
    """
    if study.started_at is None:
        return True
    has_nearby_t1c = any(
        neighbour.started_at
        and abs(neighbour.started_at - study.started_at) <= EXAM_SPAN
        and Role.T1C in neighbour.selection.selected
        and not neighbour.selection.has_all_sequences
        for neighbour in studies
    )
    return study.selection.has_all_sequences and not (study.selection.is_t1_order_guessed and has_nearby_t1c)


def _join_split_studies(studies: Sequence[DicomExam]) -> list[DicomExam]:
    """Merge the incomplete `studies` of one patient that start within `EXAM_SPAN`, and return all exams by time."""
    exams, visits = [], list[tuple[datetime, list[DicomSeries]]]()
    for study in sorted(studies, key=lambda study: study.started_at or datetime.min):
        if study.started_at is None or _is_whole_exam(study, studies):
            exams.append(study)
        elif visits and study.started_at - visits[-1][0] <= EXAM_SPAN:
            visits[-1][1].extend(study.series)
        else:
            visits.append((study.started_at, list(study.series)))
    exams += [DicomExam(tuple(series), studies[0].preferences) for _, series in visits]
    return sorted(exams, key=lambda exam: exam.started_at or datetime.min)


def get_single_exam(
    series: Sequence[DicomSeries],
    is_sufficient: Callable[[Collection[Role]], bool] = frozenset(SEQUENCES).issubset,
    preferences: Preferences = NO_PREFERENCES,
) -> DicomExam:
    """Return the only exam in `series`. `is_sufficient` tests whether a model can run on a set of roles.

    Raises UnusableInputError if there are several patients or complete exams, or the sequences span several visits.
    """
    combined = DicomExam(tuple(series), preferences)
    exams = [exam for exam in group_exams(series, preferences) if any(member.stacks for member in exam.series)]
    exams = exams or [combined]
    if len(patients := set(map(_get_patient_key, exams))) > 1:
        raise UnusableInputError(f"The directory holds images of {len(patients)} patients. Give one exam at a time.")
    complete = [exam for exam in exams if is_sufficient(exam.selection.selected)]
    if len(complete) > 1:
        dates = ", ".join(str(exam.started_at or exam.date or "undated") for exam in complete)
        raise UnusableInputError(f"The directory holds {len(complete)} exams ({dates}). Give one exam at a time.")
    if not complete and len(exams) > 1 and is_sufficient(combined.selection.selected):
        raise UnusableInputError(
            "The sequences were acquired more than three hours apart, or lie in several studies whose times are "
            "missing. Give the series of one visit."
        )
    return max(complete or exams, key=lambda exam: len(exam.selection.selected))
