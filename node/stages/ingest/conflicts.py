"""Records and applies a reader's decisions between conflicting copies of an image.

An exam stores fingerprints of the overruled copies, so a decision applies to any encoding and outlasts their files.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from sqlalchemy.orm import Session

from db import queries
from db.states import InstanceState
from db.tables import Exam, Instance, Patient
from node.records.headers import read_headers
from node.records.state_machine import schedule_recheck
from node.site import Site
from pipelines.dicom import header
from pipelines.dicom.duplicates import DuplicateKind, classify_duplicate, fingerprint_conflict, fingerprint_owner


def record_overruled_copies(exam: Exam, pairs: Iterable[tuple[header.InstanceHeader, header.InstanceHeader]]) -> None:
    """Store on `exam` a fingerprint for each conflict among `pairs`, which are (copy in use, overruled copy)."""
    conflicts = (pair for pair in pairs if classify_duplicate(*pair) is DuplicateKind.CONFLICT)
    exam.add_overruled_copies(fingerprint_conflict(used, overruled) for used, overruled in conflicts)


def is_overruled_copy(exam: Exam, used: header.InstanceHeader, image: header.InstanceHeader) -> bool:
    """Return whether a reader has already resolved the conflict between `used`, which `exam` uses, and `image`."""
    if exam.overruled_copies and fingerprint_conflict(used, image) in exam.overruled_copies:
        return True
    return exam.was_moved and _matches_patient(image, exam.patient) and _differs_only_in_patient(used, image)


def has_overruled_owner(session: Session, image: header.InstanceHeader) -> bool:
    """Return whether a reader has decided that the study of `image` does not belong to the patient in its header."""
    exams = queries.find_exams_by_study(session, [image.study_instance_uid])
    by_id, by_issuer, by_demographics = fingerprint_owner(image)
    has_matching_exam = any(_matches_patient(image, exam.patient) for exam in exams)
    fingerprints = {by_demographics} if has_matching_exam else {by_id, by_issuer, by_demographics}
    return any(fingerprints.intersection(exam.overruled_copies or ()) for exam in exams)


def pair_with_used_images(
    site: Site, session: Session, exam: Exam, copies: Collection[Instance]
) -> dict[Instance, tuple[Instance, header.InstanceHeader, header.InstanceHeader]]:
    """Map each readable row of `copies` to (row of `exam` in use with its UID, that row's header, its own header)."""
    rows = queries.list_instances(session, [exam], InstanceState.IN_USE)
    in_use = {(row.series, row.sop_instance_uid): row for row in rows}
    used_rows = {copy: used_row for copy in copies if (used_row := in_use.get((copy.series, copy.sop_instance_uid)))}
    headers = read_headers(site, [*used_rows, *used_rows.values()])
    return {
        copy: (used_row, headers[used_row], headers[copy])
        for copy, used_row in used_rows.items()
        if {copy, used_row} <= headers.keys()
    }


def resolve_patient_conflicts(site: Site, session: Session, exam: Exam) -> None:
    """Overrule the conflicting copies in the moved `exam` that differ only in the patient, which the move decided."""
    conflicts = queries.list_instances(session, [exam], InstanceState.CONFLICTING)
    for copy, (_, used, image) in pair_with_used_images(site, session, exam, conflicts).items():
        if _differs_only_in_patient(used, image):
            copy.mark_unused(InstanceState.OVERRULED)
            exam.add_overruled_copies([fingerprint_conflict(used, image)])
    adopt_corrected_copies(site, session, exam)


def adopt_corrected_copies(site: Site, session: Session, exam: Exam) -> None:
    """Switch the moved `exam` to the copies that match its new patient, so that its result can be sent.

    Nothing changes until every image with the old patient has such a copy.
    """
    in_use = read_headers(site, queries.list_instances(session, [exam], InstanceState.IN_USE))
    outdated = {row for row, image in in_use.items() if not _matches_patient(image, exam.patient)}
    copies = queries.list_instances(session, [exam], InstanceState.OVERRULED)
    corrections = {
        row: (copy, used, image)
        for copy, (row, used, image) in pair_with_used_images(site, session, exam, copies).items()
        if row in outdated and _matches_patient(image, exam.patient)
    }
    if not outdated or corrections.keys() != outdated:
        return
    if not all(_differs_only_in_patient(used, image) for _, used, image in corrections.values()):
        return
    for row, (copy, _, image) in corrections.items():
        assert copy.series
        row.mark_unused(InstanceState.OVERRULED)
        copy.state = InstanceState.IN_USE
        copy.series.birth_date, copy.series.sex = image.patient.birth_date, image.patient.sex
    exam.add_overruled_copies(fingerprint_conflict(image, used) for _, used, image in corrections.values())
    schedule_recheck(exam)


def _matches_patient(image: header.InstanceHeader, patient: Patient) -> bool:
    return any(record.matches_id(image.patient.id, image.patient.issuer) for record in patient.root_patient.records)


def _differs_only_in_patient(used: header.InstanceHeader, image: header.InstanceHeader) -> bool:
    return classify_duplicate(used, replace(image, patient=used.patient)) is not DuplicateKind.CONFLICT
