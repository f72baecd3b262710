"""Starts automatic archive searches, and finds the exams that the archive may be able to complete."""

from sqlalchemy.orm import Session

from db import queries
from db.states import ExamState, FetchState
from db.tables import Exam, Patient, Search
from node.site import Site
from pipelines.quality.findings import FindingCode


def confirm_brain_exam(site: Site, session: Session, exam: Exam) -> None:
    """Mark `exam` as a brain exam. The first call starts a search, so that priors are retrieved during its arrival.

    A patient is searched for once, and again if the last search failed or an earlier exam is incomplete.
    """
    if exam.is_brain:
        return
    exam.is_brain, patient, archive = True, exam.patient, site.settings.archive
    if not (archive and archive.automatic and patient.dicom_id and exam.date):
        return
    if any(queries.is_requested_study(session, study_uid) for study_uid in exam.study_uids):
        return
    searches = queries.list_searches(session, patient)
    if any(search.state is FetchState.PENDING for search in searches):
        return
    earlier_exams = [prior for prior in patient.exams if prior.date and prior.date < exam.date]
    incomplete_studies = {uid for prior in earlier_exams if may_lack_images(prior) for uid in prior.study_uids}
    if not searches or searches[-1].state is FetchState.FAILED or incomplete_studies - get_discarded_studies(patient):
        session.add(Search(dicom_id=patient.dicom_id, issuer=patient.issuer, before=exam.date))
        patient.schedule_comparison()


def may_lack_images(exam: Exam) -> bool:
    """Return whether `exam` waits for images, or is held for a reason that more images can remove."""
    if exam.state is ExamState.RECEIVING:
        return bool(exam.reason)
    return exam.state is ExamState.HELD and exam.hold_code != FindingCode.PATIENT_IDENTITY


def get_discarded_studies(patient: Patient) -> set[str]:
    """Return the UIDs of the studies of `patient` and its merged records that a user has discarded images of."""
    return {study_uid for record in patient.root_patient.records for study_uid in record.discarded_studies or ()}
