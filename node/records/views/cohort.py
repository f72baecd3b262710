"""The rows of a cohort export, loaded in batches of patients."""

import hashlib
import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlalchemy import select

from db import queries
from db.tables import Exam, Patient
from node.records.history.patient_history import History
from node.records.lookup import find_patient
from node.records.views.rows import LESION_COLUMNS, PORTABLE_COLUMNS, Row, build_lesion_rows, build_volume_row
from node.site import Site

_BATCH_SIZE = 100
_NO_VOLUMES_MESSAGE = "The exam has no volumes."
_PATIENT_COLUMNS: dict[str, type] = dict.fromkeys(("patient_id", "issuer"), str)
EXAM_TABLE = _PATIENT_COLUMNS | PORTABLE_COLUMNS
_EXAM_KEYS = ("date", "study_instance_uid", "exam")
_EXAM_CONTEXT = ("model", "model_fingerprint", "review", "is_corrected", "flags", "needs_review")
LESION_TABLE = _PATIENT_COLUMNS | {column: EXAM_TABLE[column] for column in _EXAM_KEYS} | LESION_COLUMNS
LESION_TABLE |= {column: EXAM_TABLE[column] for column in _EXAM_CONTEXT}


@dataclass(frozen=True)
class ExportSubject:
    """A patient in an export."""

    history: History
    project: str | None
    """The pseudonymisation project, if any. Pseudonyms are stable within a project, and unlinkable across projects."""

    def compute_keyed_hash(self, text: str) -> int:
        """Return a 128-bit HMAC of `project` and `text` under the patient's tracking key."""
        key = self.history.patient.tracking_key.bytes
        return int.from_bytes(hmac.digest(key, f"{self.project}\n{text}".encode(), hashlib.sha256)[:16])

    @property
    def name(self) -> str:
        """The pseudonym, or the patient ID if `project` is None."""
        if self.project is None:
            return self.history.patient.dicom_id
        return f"P{self.compute_keyed_hash('patient') % 16**12:012X}"

    def to_exam_row(self, exam: Exam) -> Row:
        """Return the row of `exam`, pseudonymised unless `project` is None."""
        row: Row = {"patient_id": self.name, "issuer": self.history.patient.issuer}
        row |= build_volume_row(self.history, exam)
        if self.project is None:
            return row
        if not exam.trusted_result:  # the reason for a hold can quote series names, dates and exam IDs
            row["findings"] = [finding | {"message": _NO_VOLUMES_MESSAGE} for finding in row["findings"]]
            row["warnings"] = [finding["message"] for finding in row["findings"]]
        ordinal = self.history.exams.index(exam) + 1
        return row | {"issuer": None, "exam": ordinal, "study_instance_uid": self._mask_uid(row["study_instance_uid"])}

    def to_lesion_rows(self, exam: Exam) -> list[Row]:
        """Return one row for each CE lesion of `exam`, with the fields of its exam row."""
        context, lesions = self.to_exam_row(exam), build_lesion_rows(self.history, exam)
        return [context | lesion | {"tracking_uid": self._mask_uid(lesion["tracking_uid"])} for lesion in lesions]

    def _mask_uid(self, uid: str | None) -> str | None:
        return f"2.25.{self.compute_keyed_hash(uid)}" if uid and self.project is not None else uid


def iterate_subjects(
    site: Site, patient_ids: Sequence[str], issuer: str | None, project: str | None
) -> Iterator[ExportSubject]:
    """Yield the patients with `patient_ids` and `issuer`, or all if there are no IDs, as subjects of `project`.

    Each batch has its own short transaction, so that a long export blocks nothing.
    """
    with site.database.begin_read() as session:
        selected_ids = {find_patient(session, dicom_id, issuer).id for dicom_id in patient_ids}
    query = select(Patient).where(Patient.id.in_(selected_ids) if selected_ids else Patient.merged_into_id.is_(None))
    last_id = 0
    while True:
        with site.database.begin_read() as session:
            patients = session.scalars(query.where(Patient.id > last_id).order_by(Patient.id).limit(_BATCH_SIZE)).all()
            batch = [_load_subject(site, patient, project) for patient in queries.preload_patients(session, patients)]
        if not batch:
            return
        yield from batch  # outside the transaction, since the caller may block on its output
        last_id = patients[-1].id


def _load_subject(site: Site, patient: Patient, project: str | None) -> ExportSubject:
    """The caller must hold the session of `patient`, which the returned subject no longer needs."""
    subject = ExportSubject(History(patient, site.settings.response), project)
    if project is not None:  # the rules then write the shifted dates into their sentences too
        date_shift = -timedelta(days=1 + subject.compute_keyed_hash("dates") % 365)
        subject = replace(subject, history=replace(subject.history, date_shift=date_shift))
    _ = subject.history.assessments  # caches them while the session is open
    return subject
