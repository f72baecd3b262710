"""Finds rows by the identifiers that users give, or raises NotFoundError."""

from sqlalchemy.orm import Session

from db import queries
from db.tables import Exam, Patient, Proposal, Result
from pipelines.errors import NotFoundError, UnusableInputError


def find_record(session: Session, dicom_id: str, issuer: str | None) -> Patient:
    """Return the record with `dicom_id` and `issuer`, even if it is merged into another.

    Raise UnusableInputError if the ID exists and `issuer` does not select exactly one record.
    """
    records = queries.find_patients_by_id(session, dicom_id.strip())
    matches = [patient for patient in records if issuer is None or patient.issuer == issuer.strip()]
    if len(matches) == 1:
        return matches[0]
    if not records:
        raise NotFoundError(f'No patient has the ID "{dicom_id}". `glionode status` lists the latest exams.')
    issuers = ", ".join(f'"{patient.issuer}"' for patient in records)
    raise UnusableInputError(f'The ID "{dicom_id}" is known from the issuers {issuers}. Choose one with --issuer.')


def find_patient(session: Session, dicom_id: str, issuer: str | None) -> Patient:
    """Return the root patient for `dicom_id` and `issuer`, which may be None if all records with the ID are merged."""
    roots = {patient.root_patient for patient in queries.find_patients_by_id(session, dicom_id.strip())}
    return roots.pop() if len(roots) == 1 and issuer is None else find_record(session, dicom_id, issuer).root_patient


def get_patient_by_id(session: Session, patient_id: int) -> Patient:
    """Return the root patient of the row `patient_id`."""
    return _get_row(session, Patient, patient_id, f"There is no patient {patient_id}.").root_patient


def get_exam_by_id(session: Session, exam_id: int) -> Exam:
    """Return exam `exam_id`."""
    return _get_row(session, Exam, exam_id, f"There is no exam {exam_id}. `glionode status` lists them.")


def get_result_by_id(session: Session, result_id: int) -> Result:
    """Return result `result_id`."""
    return _get_row(session, Result, result_id, f"There is no result {result_id}.")


def get_proposal_by_id(session: Session, proposal_id: int) -> Proposal:
    """Return proposal `proposal_id`."""
    return _get_row(session, Proposal, proposal_id, f"There is no proposal {proposal_id}.")


def _get_row[Row](session: Session, table: type[Row], row_id: int, error_message: str) -> Row:
    if row := session.get(table, row_id):
        return row
    raise NotFoundError(error_message)
