"""Merging and unmerging of patient records."""

from sqlalchemy.orm import Session

from db import queries
from db.states import ExamState
from db.tables import Patient
from node.records.lookup import find_patient, find_record
from node.records.state_machine import schedule_recheck
from node.site import Site
from pipelines.errors import UnusableInputError


def merge_patients(site: Site, source: tuple[str, str | None], target: tuple[str, str | None], *, force: bool) -> None:
    """Merge the record `source` into the patient `target`. Each is a patient ID and its issuer.

    Unless `force` is set, a difference in birth date or sex raises UnusableInputError.
    """
    with site.database.begin_write() as session:
        alias, root = find_record(session, *source), find_patient(session, *target)
        if alias.root_patient is root:
            raise UnusableInputError("These IDs are one patient already.")
        if alias.merged_into:
            raise UnusableInputError(
                f'"{alias.dicom_id}" is merged into "{alias.root_patient.dicom_id}". Unmerge it first.'
            )
        for field in ("birth_date", "sex") if not force else ():
            first, second = (queries.get_first_series_value(record.all_exams, field) for record in (alias, root))
            if first and second and first != second:
                raise UnusableInputError(
                    f"They differ in {field.replace('_', ' ')} ({first} and {second}). Add --force to merge anyway."
                )
        alias.merged_into = root
        _record_change(site, session, "merge", alias, root)


def unmerge_patient(site: Site, dicom_id: str, issuer: str | None) -> None:
    """Undo the merge of the record with `dicom_id` and `issuer`. Exams and events return to their original IDs."""
    with site.database.begin_write() as session:
        alias = find_record(session, dicom_id, issuer)
        if not (root := alias.merged_into):
            alias_ids = ", ".join(f'"{record.dicom_id}"' for record in alias.aliases)
            remedy = f" Name one that was merged into it: {alias_ids}." if alias_ids else ""
            raise UnusableInputError(f'"{dicom_id}" is not merged into another patient.{remedy}')
        alias.merged_into = None
        _record_change(site, session, "unmerge", alias, root)


def _record_change(site: Site, session: Session, action: str, alias: Patient, root: Patient) -> None:
    for record in (alias, root):
        site.add_audit_entry(session, action, record, f"{alias.title} and {root.title}")
        record.schedule_comparison()
        for exam in record.exams:
            if exam.state is ExamState.HELD and exam.series:  # the other record may have caused the hold
                schedule_recheck(exam)
