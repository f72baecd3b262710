"""Rejection notes of IHE Imaging Object Change Management (RAD-66): Key Object Selections with special titles."""

from dataclasses import dataclass
from enum import StrEnum

import pydicom
from pydicom import Dataset, uid

from pipelines.dicom.header import InstanceHeader
from pipelines.errors import UnusableInputError


class RejectionReason(StrEnum):
    """The DCM codes of the titles. 113039, "Data Retention Policy Expired", reports no error and is not a rejection."""

    QUALITY = "113001"
    PATIENT_SAFETY = "113037"
    INCORRECT_WORKLIST_ENTRY = "113038"


@dataclass(frozen=True)
class RejectionNote:
    """The reason for a rejection, and the objects that it applies to."""

    reason: RejectionReason
    references: frozenset[tuple[str, str]]
    """Series and SOP instance UIDs. The series UID is empty where the note does not give it."""
    whole_series_uids: frozenset[str]
    """The series that are referenced without instances. The standard requires instances, but the intent is clear."""
    whole_study_uids: frozenset[str]
    """The studies that are referenced without series."""


def read_rejection_note(instance: InstanceHeader) -> RejectionNote | None:
    """Return the rejection note in `instance`, or None if it is another object, such as a key image note."""
    if instance.sop_class_uid != uid.KeyObjectSelectionDocumentStorage:
        return None
    try:
        return _parse_note(pydicom.dcmread(instance.path))
    except Exception as error:  # pydicom raises many exception types on damaged files
        raise UnusableInputError(f"{instance.path.name} is a damaged Key Object Selection. Send it again.") from error


def _parse_note(dataset: Dataset) -> RejectionNote | None:
    title = next(iter(dataset.get("ConceptNameCodeSequence", [])), Dataset())
    if title.get("CodingSchemeDesignator") != "DCM" or title.get("CodeValue") not in RejectionReason:
        return None
    studies = dataset.get("CurrentRequestedProcedureEvidenceSequence", [])
    series = [item for study in studies for item in study.get("ReferencedSeriesSequence", [])]
    references = {(str(item.get("SeriesInstanceUID") or ""), sop_uid) for item in series for sop_uid in _get_uids(item)}
    content_uids = {sop_uid for item in dataset.get("ContentSequence", []) for sop_uid in _get_uids(item)}
    references |= {("", sop_uid) for sop_uid in content_uids - {sop_uid for _, sop_uid in references}}
    reason = RejectionReason(title.CodeValue)
    if references:
        return RejectionNote(reason, frozenset(references), frozenset(), frozenset())
    series_uids = {str(item.SeriesInstanceUID) for item in series}
    study_uids = {str(study.StudyInstanceUID) for study in studies if not study.get("ReferencedSeriesSequence")}
    return RejectionNote(reason, frozenset(), frozenset(series_uids), frozenset(study_uids))


def _get_uids(item: Dataset) -> list[str]:
    return [str(reference.ReferencedSOPInstanceUID) for reference in item.get("ReferencedSOPSequence", [])]
