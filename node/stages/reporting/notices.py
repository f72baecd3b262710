"""Builds the notices that an exam has no result, or that a result that was sent is retracted."""

import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import pydicom
from pydicom import Dataset

from db import queries
from db.states import DeliveryState, ExamState, InstanceState
from db.tables import Delivery, Exam, Output, Patient, Result, utc_now
from node.outputs.notices import Notice
from node.records.deliveries import belongs_to_patient, requires_acceptance
from node.records.history.missing_exams import get_error_finding
from node.records.result_files import read_seg_header
from node.settings.dicom import Destination
from node.settings.output_kinds import OutputKind
from node.site import Site
from node.stages.reporting.versions import format_edition, get_next_version, read_sent_objects
from pipelines.quality.findings import FindingCode, QualityFinding, Severity

_MOVED_FINDING = QualityFinding(
    FindingCode.PATIENT_IDENTITY, Severity.ERROR, "The exam has been assigned to another patient than the one it names."
)
_REPLACED_FINDING = QualityFinding(
    FindingCode.EXAM_WITHDRAWN, Severity.ERROR, "A newer result, which is filed in another study, replaces it."
)
_AWAITS_ACCEPTANCE_FINDING = QualityFinding(
    FindingCode.EXAM_WITHDRAWN, Severity.ERROR, "A newer result replaces it, and is sent once a reader accepts it."
)


@dataclass(frozen=True)
class DueNotice:
    """The notice that the destinations of an exam require."""

    finding: QualityFinding
    retracted: Result | None
    """The last result that was sent, if any. The notice has the same patient and study."""
    destinations: Sequence[Destination]
    """The destinations that have not been notified yet."""


def get_due_notice(site: Site, root_patient: Patient, exam: Exam) -> DueNotice | None:
    """Return the notice that `exam` of `root_patient` requires, or None if its result is valid.

    The notice is derived from the stored state alone, regardless of which operation changed it.
    """
    sent_results = [result for result in exam.results if any(output.may_be_in_pacs for output in result.outputs)]
    if finding := get_error_finding(exam):
        retracted, stale_results = sent_results[-1] if sent_results else None, sent_results
        is_first_notice = all(notice.content_key != finding.code for notice in exam.current_notices)
        notifies_all = _needs_hold_notice(site, exam) and is_first_notice
    elif displaced := _find_displaced_result(site, root_patient, exam, sent_results):
        finding, retracted = displaced
        stale_results, notifies_all = [retracted], False
    else:
        return None
    notices = (notice for notice in exam.current_notices if notice.content_key == finding.code)
    notified_names = {delivery.destination for notice in notices for delivery in notice.deliveries}
    destinations = [
        destination
        for destination in site.settings.destinations
        if destination.name not in notified_names
        if (notifies_all or _has_unretracted_result(exam, stale_results, destination))
        and _select_notice_kinds(exam, destination)
    ]
    return DueNotice(finding, retracted, destinations)


def build_notices(site: Site, exam: Exam, due: DueNotice) -> list[Output]:
    """Return the output rows, with deliveries, of the notice `due` for `exam`. The caller stores them."""
    header = read_seg_header(site, due.retracted) if due.retracted else _read_image_header(site, exam)
    if header is None:
        return []
    notice = Notice(header, due.finding, due.retracted is not None, format_edition(get_next_version(exam)))
    outputs, created_at = dict[OutputKind, Output](), utc_now()
    for destination in due.destinations:
        for kind in _select_notice_kinds(exam, destination):
            if kind not in outputs:
                predecessors = [] if kind is OutputKind.CONTOURS else read_sent_objects(site, exam, kind)
                dataset = notice.build_object(kind, predecessors)
                dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
                outputs[kind] = Output(
                    kind=kind,
                    directory="",
                    content=zlib.compress(file.getvalue()),
                    sop_instance_uid=dataset.SOPInstanceUID,
                    content_key=due.finding.code,
                    created_at=created_at,
                )
            outputs[kind].deliveries.append(Delivery(destination=destination.name))
    return list(outputs.values())


def is_last_sent_output_notice(exam: Exam) -> bool:
    """Return whether the latest output of `exam` that may be in PACS is a notice."""
    return next((output.is_notice for output in reversed(exam.outputs) if output.may_be_in_pacs), False)


def _needs_hold_notice(site: Site, exam: Exam) -> bool:
    """Return whether all destinations must be notified that `exam` is held or has failed.

    No reader expects the result of a prior. An exam that was held before notices existed has no `hold_code`.
    """
    is_stopped = exam.state in (ExamState.HELD, ExamState.FAILED)
    has_cause = exam.hold_code not in ("", FindingCode.EXAM_WITHDRAWN)
    return is_stopped and has_cause and not exam.is_background and site.settings.release != "after-review"


def _find_displaced_result(
    site: Site, root_patient: Patient, exam: Exam, sent_results: Sequence[Result]
) -> tuple[QualityFinding, Result] | None:
    """Return a finding and a sent result whose successor has another patient or study, or awaits release."""
    if (current := exam.result) is None:
        return None
    for result in reversed(sent_results):
        if exam.was_moved and not belongs_to_patient(read_seg_header(site, result), root_patient.records):
            return _MOVED_FINDING, result
        if current.is_for_pacs and result.summary.study_instance_uid != current.summary.study_instance_uid:
            return _REPLACED_FINDING, result
    if sent_results and current not in sent_results and current.is_for_pacs and requires_acceptance(site, current):
        return _AWAITS_ACCEPTANCE_FINDING, sent_results[-1]
    return None


def _has_unretracted_result(exam: Exam, results: Sequence[Result], destination: Destination) -> bool:
    for output in reversed(exam.outputs):
        for delivery in (delivery for delivery in output.deliveries if delivery.destination == destination.name):
            if output.is_notice and delivery.state is DeliveryState.DELIVERED:
                return False
            if output.result_id in {result.id for result in results} and delivery.was_attempted:
                return True
    return False


def _select_notice_kinds(exam: Exam, destination: Destination) -> list[OutputKind]:
    """Return the notice kinds among those that `destination` accepts: text, else contours, else its mask, retitled."""
    if text_kinds := [kind for kind in destination.objects if kind.depends_on_assessment]:
        return text_kinds
    if OutputKind.CONTOURS in destination.objects:
        return [OutputKind.CONTOURS]
    sent_kinds = {output.kind for output in exam.outputs if output.may_be_in_pacs}
    return [kind for kind in destination.objects if kind in sent_kinds]


def _read_image_header(site: Site, exam: Exam) -> Dataset | None:
    """Return the header of an image of `exam`, preferring the T1Gd, whose study would have received the result."""
    with site.database.begin_read() as session:
        stored_exam = session.get(Exam, exam.id)
        images = queries.list_instances(session, [stored_exam], InstanceState.IN_USE) if stored_exam else ()
        image = max(images, key=lambda image: bool(image.series and image.series.role == "t1c"), default=None)
    return pydicom.dcmread(site.storage.get_image_path(image.sha256), stop_before_pixels=True) if image else None
