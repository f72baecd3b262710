"""Selects which of a patient's studies to retrieve from the archive."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Protocol

from pydicom import Dataset

from pipelines.dicom.header import Anatomy
from pipelines.errors import UnusableInputError
from pipelines.identification.body_part_names import BodyPart, find_body_parts
from pipelines.identification.body_parts import SeriesHints, classify_series, combine_body_parts
from pipelines.identification.names import parse_other_kind

_STUDY_KEYS = (
    "StudyInstanceUID StudyDate StudyDescription ModalitiesInStudy IssuerOfPatientID PatientBirthDate PatientSex"
)


class Archive(Protocol):
    """The query and retrieve operations of an archive, over DIMSE or DICOMweb."""

    def find_matches(self, level: str, keys: dict[str, str]) -> list[Dataset]:
        """Return the matches for `keys` at the query `level`."""

    def retrieve_study(self, study_instance_uid: str) -> int:
        """Retrieve study `study_instance_uid` into the inbox, and return the number of instances that failed."""

    def probe_services(self) -> str:
        """Test the connection with a query, and return a status message."""


@dataclass(frozen=True)
class StudyCriteria:
    """The patient whose studies are requested, the date that they must precede, and the study UIDs to omit."""

    dicom_id: str
    issuer: str | None
    birth_date: str
    sex: str
    before: date | None
    known_studies: Collection[str]
    skipped_studies: Collection[str] = ()
    """The studies that an earlier search skipped because of `max_visits`. This search skips them too."""


@dataclass(frozen=True)
class StudySelection:
    """The result of `select_studies`."""

    selected: dict[str, date | None]
    """The dates of the studies to retrieve by UID, newest first."""
    skipped: dict[str, date | None]
    """The dates of the studies beyond `max_visits`, by UID."""
    note: str
    """A message for users about the studies that are not retrieved."""


def select_studies(archive: Archive, criteria: StudyCriteria, max_visits: int) -> StudySelection:
    """Query `archive` for brain MRI that matches `criteria`, and select the studies of the latest `max_visits` dates.

    Raises UnusableInputError if the patient ID contains a wildcard or a value delimiter.
    """
    if re.search(r"[*?\\]", criteria.dicom_id):
        raise UnusableInputError("The patient ID holds *, ? or a backslash, which an archive reads as a pattern.")
    matches = archive.find_matches("STUDY", {"PatientID": criteria.dicom_id} | dict.fromkeys(_STUDY_KEYS.split(), ""))
    selected, skipped, mismatches = dict[str, date | None](), dict[str, date | None](), 0
    for study in sorted(matches, key=lambda study: _parse_study_date(study) or date.min, reverse=True):
        study_uid, study_date = _get_text(study, "StudyInstanceUID"), _parse_study_date(study)
        is_earlier = criteria.before is None or (study_date is not None and study_date < criteria.before)
        if _get_text(study, "PatientID") != criteria.dicom_id or not study_uid or not is_earlier:
            continue
        if study_uid in criteria.known_studies or not _may_be_brain_mri(archive, study):
            continue
        if _is_other_patient(study, criteria):
            mismatches += 1
        elif study_uid in criteria.skipped_studies or len({*selected.values(), study_date}) > max_visits:
            skipped[study_uid] = study_date
        else:
            selected[study_uid] = study_date
    mismatch_note = f"{mismatches} studies with this ID have another issuer, birth date or sex, and were not retrieved."
    limit_note = f"Only the latest {max_visits} visits were retrieved (max_visits under [archive])."
    notes = {mismatch_note: mismatches, limit_note: len(skipped)}
    return StudySelection(selected, skipped, " ".join(note for note, applies in notes.items() if applies))


def _get_text(match: Dataset, keyword: str) -> str:
    return str(match.get(keyword) or "").strip(" \0")


def _parse_study_date(study: Dataset) -> date | None:
    with suppress(ValueError):
        return date.fromisoformat(_get_text(study, "StudyDate").replace(".", ""))
    return None


def _is_other_patient(study: Dataset, criteria: StudyCriteria) -> bool:
    pairs = (
        (_get_text(study, "IssuerOfPatientID"), criteria.issuer),
        (_get_text(study, "PatientBirthDate"), criteria.birth_date),
        (_get_text(study, "PatientSex").upper().strip("OU"), criteria.sex),
    )
    return any(actual and expected and actual != expected for actual, expected in pairs)


def _may_be_brain_mri(archive: Archive, study: Dataset) -> bool:
    """Return whether `study` may be a brain MRI. Unknown body parts pass, since a missed prior can hide the nadir."""
    modalities, description = _get_text(study, "ModalitiesInStudy"), _get_text(study, "StudyDescription")
    if modalities and "MR" not in modalities:
        return False
    if modalities and BodyPart.HEAD in find_body_parts(description):
        return True
    keys = dict.fromkeys(("SeriesInstanceUID", "Modality", "BodyPartExamined", "SeriesDescription"), "")
    series = archive.find_matches("SERIES", {"StudyInstanceUID": _get_text(study, "StudyInstanceUID")} | keys)
    mr_series = [match for match in series if _get_text(match, "Modality") in ("MR", "")]
    hints = [
        SeriesHints(_get_text(match, "SeriesDescription"), Anatomy(_get_text(match, "BodyPartExamined"), description))
        for match in mr_series or [Dataset()]
    ]
    body_part = combine_body_parts((classify_series(hint), not parse_other_kind(hint.name)) for hint in hints)
    return bool(mr_series or not series) and body_part is not BodyPart.OTHER
