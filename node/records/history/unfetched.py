"""The studies that the archive has, or may have, for a patient and that are not among the patient's exams."""

from datetime import date, timedelta
from uuid import uuid5

from db.tables import Patient, Search
from pipelines.response.visits import MissingExam


def get_unfetched_exams(patient: Patient, date_shift: timedelta = timedelta()) -> list[MissingExam]:
    """Return the unfetched studies of `patient` and its merged IDs by date, then one entry if no search was answered.

    All dates are shifted by `date_shift`. No query is needed once `db.queries.preload_patients` has loaded `patient`.
    """
    exams: dict[str, MissingExam] = {}
    unanswered: list[Search] = []
    exam_ids = {exam.id for exam in patient.all_exams}
    for record in patient.root_patient.records:
        searches = [search for search in record.searches if search.issuer in (None, record.issuer)]
        unanswered += [] if any(search.was_answered for search in searches) else searches
        for prior in (prior for search in searches for prior in search.priors):
            if prior.is_unfetched:
                state = "has not been retrieved from the archive"
            elif prior.unmoved_exam_id and prior.unmoved_exam_id not in exam_ids:
                state = "came from the archive under another patient ID or issuer, which `patients merge` can join"
            else:
                continue
            study_date = prior.date and prior.date + date_shift
            name = f"The study of {study_date}" if study_date else "A study without a date"
            subject = f"study {uuid5(record.tracking_key, prior.study_instance_uid).hex[:12]}"
            exams.setdefault(prior.study_instance_uid, MissingExam(subject, f"{name} {state}", study_date))
    studies = sorted(exams.values(), key=lambda exam: (exam.date or date.min, exam.subject))
    if not unanswered:
        return studies
    upper_bound = max(search.before or date.max for search in unanswered)
    before = None if upper_bound == date.max else upper_bound + date_shift
    description = "The archive has not answered the search for earlier exams"
    return [*studies, MissingExam("archive search", description, None, before)]
