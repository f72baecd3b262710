"""User actions on an exam. They only write to the database, and a running node then performs the work."""

from collections.abc import Mapping, Sequence
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import queries
from db.states import DeliveryState, FetchState, InstanceState
from db.tables import Exam, Instance, Patient, Prior, utc_now
from node.records.deliveries import create_deliveries, requires_acceptance
from node.records.headers import read_headers
from node.records.lookup import find_patient, get_exam_by_id
from node.records.reruns import get_expected_model, schedule_background_rerun
from node.records.state_machine import schedule_recheck, update_exam_state, withdraw_result
from node.site import Site
from node.stages.ingest.conflicts import pair_with_used_images, record_overruled_copies, resolve_patient_conflicts
from node.stages.ingest.indexing import reindex_instances
from node.stages.ingest.removal import close_exam_if_empty, delete_unused_series, remove_instances
from pipelines.dicom.duplicates import fingerprint_owner
from pipelines.errors import ConflictError, UnusableInputError
from pipelines.quality.findings import FindingCode
from pipelines.vocabulary import Role


def reprocess_exam(
    site: Site,
    exam_id: int,
    use: Literal["first", "latest"] | None,
    selected_series: Mapping[Role, str] | None = None,
    *,
    withhold_priors: bool = False,
) -> None:
    """Schedule a new result for the exam `exam_id` from its current images.

    `use` selects among images that share a UID. `selected_series` gives the series UID for each role, and also applies
    to later reruns. With `withhold_priors`, the result of a prior is not sent.
    """
    with site.database.begin_write() as session:
        exam = get_exam_with_images(session, exam_id)
        conflicts = queries.list_instances(session, [exam], InstanceState.CONFLICTING)
        if conflicts and use is None:
            raise UnusableInputError(f"Exam {exam_id} has two copies of some images. Add --use first or --use latest.")
        if exam.has_correction and not exam.result_is_withdrawn:
            raise ConflictError(f"A reader has corrected exam {exam_id}. Reject that result first, to replace it.")
        if selected_series is not None:
            if not set(selected_series.values()) <= {series.series_instance_uid for series in exam.series}:
                raise UnusableInputError(f"A chosen series is not one of exam {exam_id}.")
            if len(set(selected_series.values())) < len(selected_series):
                raise UnusableInputError("One series was chosen for two sequences. Each needs its own.")
            exam.series_overrides = {role.value: uid for role, uid in selected_series.items()}
        exam.is_rerun_requested, exam.is_background = True, withhold_priors and queries.is_prior(session, exam)
        schedule_recheck(exam)
        site.add_audit_entry(session, "reprocess", exam.patient, f"exam {exam_id}")
        if use == "latest":
            _use_latest_copies(site, session, exam, conflicts)
        else:
            _use_first_copies(site, session, exam, conflicts)


def reprocess_cohort(
    site: Site, patient: tuple[str, str | None] | None, *, only_outdated: bool, send: bool
) -> tuple[int, int]:
    """Schedule reruns for `patient` (an ID and its issuer), or for all patients if it is None.

    Return the numbers of scheduled exams and of exams skipped because a reader corrected them. `only_outdated` skips
    results of the current model, and `send` has the new results delivered.
    """
    fingerprints = {}
    if only_outdated:
        from node.models.loading import load_tumour_model

        models = site.settings.models
        fingerprints = {name: load_tumour_model(models, name).identity.fingerprint for name in models.tumour_models}
    with site.database.begin_read() as session:
        root_ids = select(Patient.id).where(Patient.merged_into_id.is_(None))
        patient_ids = [find_patient(session, *patient).id] if patient else session.scalars(root_ids).all()
    due_count = corrected_count = 0
    for patient_id in patient_ids:
        with site.database.begin_write() as session:
            exams = [
                exam
                for exam in session.get_one(Patient, patient_id).all_exams
                if (result := exam.trusted_result)
                and (result.model != fingerprints.get(get_expected_model(site, result)) or not result.has_anatomy)
            ]
            for exam in (exam for exam in exams if not exam.has_correction):
                schedule_background_rerun(exam)
                exam.is_background, due_count = exam.is_background and not send, due_count + 1
                site.add_audit_entry(session, "reprocess", exam.patient, f"exam {exam.id}")
            corrected_count += sum(exam.has_correction for exam in exams)
    return due_count, corrected_count


def resend_exam(site: Site, exam_id: int) -> None:
    """Send the outputs of the exam `exam_id` again, with the same UIDs, to every configured destination.

    For an exam without a result, its notices are sent, and only to their original destinations.
    """
    with site.database.begin_write() as session:
        exam, names = get_exam_by_id(session, exam_id), [destination.name for destination in site.settings.destinations]
        if result := exam.trusted_result:
            if requires_acceptance(site, result):
                raise ConflictError(f"Exam {exam_id} is sent once a reviewer accepts it.")
            result.is_for_pacs, result.destinations = True, names
            create_deliveries(site, result)
        elif not exam.current_notices:
            raise UnusableInputError(f"Exam {exam_id} is {exam.state} and has no result to send.")
        for delivery in exam.deliveries:
            if delivery.destination in names and (result or delivery.output.is_notice):
                delivery.state, delivery.first_attempt_at = DeliveryState.PENDING, None
                delivery.due_at, delivery.detail = utc_now(), ""
        update_exam_state(site, exam)
        exam.patient.schedule_comparison()  # issues any missing outputs
        site.add_audit_entry(session, "resend", exam.patient, f"exam {exam_id}")


def discard_exam(site: Site, exam_id: int, series_uids: list[str]) -> None:
    """Remove the series `series_uids`, or all if it is empty, from an exam. Their files expire under retention."""
    with site.database.begin_write() as session:
        exam = get_exam_with_images(session, exam_id)
        if unknown := set(series_uids) - {series.series_instance_uid for series in exam.series}:
            raise UnusableInputError(f"Exam {exam_id} has no series {min(unknown)}. `status --json` lists them.")
        series = [row for row in exam.series if not series_uids or row.series_instance_uid in series_uids]
        is_discarded = Instance.series_id.in_([row.id for row in series])
        # Duplicate copies are included, because receiving any of them again must undo the discard.
        is_copy = Instance.sop_instance_uid.in_(select(Instance.sop_instance_uid).where(is_discarded))
        is_set_aside = (Instance.state == InstanceState.SET_ASIDE) & Instance.series_id.is_(None)
        instances = session.scalars(select(Instance).where(is_discarded | (is_copy & is_set_aside))).all()
        study_uids = {row.study_instance_uid for row in series}
        exam.patient.discarded_studies = sorted(study_uids.union(exam.patient.discarded_studies or ()))
        for prior in session.scalars(select(Prior).where(Prior.study_instance_uid.in_(study_uids))):
            prior.was_sent = not queries.is_requested_study(session, prior.study_instance_uid)
            prior.state, prior.is_indexed = FetchState.DONE, True  # stops waiting for its remaining images
        site.add_audit_entry(session, "discard", exam.patient, f"exam {exam_id} {' '.join(series_uids)}".strip())
        remove_instances(session, exam, instances, InstanceState.OVERRULED, "Its images were discarded.")


def move_exam(site: Site, exam_id: int, patient_id: str, issuer: str | None) -> None:
    """Assign the exam `exam_id` to the patient with `patient_id` and `issuer`, who is created if necessary.

    Moving an exam to its current patient confirms that assignment.
    """
    with site.database.begin_write() as session:
        exam, matches = get_exam_with_images(session, exam_id), queries.find_patients_by_id(session, patient_id)
        if issuer is None and len(matches) > 1:
            raise UnusableInputError(f'Several issuers use the ID "{patient_id}". Choose one with --issuer.')
        patient = next((record for record in matches if issuer in (None, record.issuer)), None)
        source = exam.patient
        exam.patient = patient or Patient(dicom_id=patient_id, issuer=issuer or "", name=source.name)
        session.flush()
        for record in {source, exam.patient}:
            record.schedule_comparison()
            site.add_audit_entry(session, "move", record, f"exam {exam_id} from {source.title} to {exam.patient.title}")
        exam.is_background = queries.is_prior(session, exam)
        exam.was_moved = exam.is_rerun_requested = True  # tracking UIDs belong to the patient
        withdraw_result(exam, FindingCode.PATIENT_IDENTITY)
        resolve_patient_conflicts(site, session, exam)
        schedule_recheck(exam)


def get_exam_with_images(session: Session, exam_id: int) -> Exam:
    """Return the exam `exam_id`. Raise UnusableInputError if it has no images."""
    exam = get_exam_by_id(session, exam_id)
    if not exam.series:
        raise UnusableInputError(f"Exam {exam_id} has no images. {exam.reason}")
    return exam


def _use_first_copies(site: Site, session: Session, exam: Exam, copies: Sequence[Instance]) -> None:
    pairs = pair_with_used_images(site, session, exam, copies)
    record_overruled_copies(exam, ((used, image) for _, used, image in pairs.values()))
    for copy in copies:
        copy.mark_unused(InstanceState.OVERRULED)


def _use_latest_copies(site: Site, session: Session, exam: Exam, copies: Sequence[Instance]) -> None:
    """Replace images of `exam` with their latest `copies`. A copy with another patient or study is reindexed."""
    latest = {(copy.series, copy.sop_instance_uid): copy for copy in copies}
    superseded = {
        row: successor
        for row in (*queries.list_instances(session, [exam], InstanceState.IN_USE), *copies)
        if (successor := latest.get((row.series, row.sop_instance_uid))) and successor is not row
    }
    headers = read_headers(site, [*superseded, *latest.values()])
    pairs = [
        (headers[successor], headers[row])
        for row, successor in superseded.items()
        if {row, successor} <= headers.keys()
    ]
    replacements = {
        successor
        for row, successor in superseded.items()
        if row.state is InstanceState.IN_USE
        and {row, successor} <= headers.keys()
        and fingerprint_owner(headers[row]) == fingerprint_owner(headers[successor])
    }
    for row in (*superseded, *latest.values()):
        row.mark_unused(InstanceState.OVERRULED)
    for copy in replacements:
        copy.state = InstanceState.IN_USE
    if latest:
        exam.result_is_withdrawn = True
        exam.patient.schedule_comparison()
    delete_unused_series(session, exam)
    reindex_instances(site, session, [copy for copy in latest.values() if copy not in replacements])
    for successor_exam in queries.find_exams_by_study(
        session, {successor.study_instance_uid for successor, _ in pairs}
    ):
        successor_exam.add_overruled_copies(exam.overruled_copies or ())
        record_overruled_copies(successor_exam, pairs)
    close_exam_if_empty(session, exam, "Its images belong to another patient or study.")
