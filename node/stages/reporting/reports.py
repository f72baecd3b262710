"""Builds the DICOM objects for the destinations from a stored result and its assessment."""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pydicom
from PIL import Image
from pydicom import Dataset

from db.tables import Exam, Output, Result, Search, utc_now
from node.outputs.captures import CONTOUR_SERIES_NUMBER, SUMMARY_SERIES_NUMBER, build_captures, build_pdf
from node.outputs.files import DICOM_FILES
from node.outputs.rtstruct import build_rtstruct
from node.outputs.seg import format_seg_description
from node.outputs.segments import format_title
from node.outputs.source import format_patient, renew_uids
from node.outputs.sr import ReportContext, build_sr
from node.outputs.summary_reader import read_lesion_measurements
from node.records.deliveries import get_destinations, read_output
from node.records.history.patient_history import History
from node.records.result_files import get_exam_transform, load_segmentation, read_seg_header
from node.records.views.rows import format_search_notes
from node.settings.output_kinds import OutputKind
from node.site import Site
from node.stages.reporting.versions import format_edition, get_next_version, read_sent_objects
from pipelines.measurement.lesion_types import create_first_seen_lesions
from pipelines.plotting.comparison import create_visit_columns
from pipelines.plotting.contours import draw_contour_images
from pipelines.plotting.figures import render_figure
from pipelines.plotting.page import SummaryPage, draw_notice, draw_page
from pipelines.provenance import SOFTWARE, SOFTWARE_VERSION
from pipelines.quality.findings import FindingCode
from pipelines.quality.policy import UNVERIFIED_NOTE
from pipelines.response.rules import Category
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import Label


def get_missing_output_kinds(site: Site, history: History, exam: Exam) -> list[OutputKind]:
    """Return the kinds that the destinations require and the result of `exam` lacks or has with outdated content."""
    result = exam.trusted_result
    if not result or exam.is_unfinished or not result.has_anatomy or not result.is_for_pacs:
        return []
    required = {kind for destination in get_destinations(site, result) for kind in destination.objects}
    content_key = _compute_content_key(history, exam)
    current = {output.kind for output in result.current_outputs if output.content_key in ("", content_key)}
    return [kind for kind in OutputKind if kind in required - current]


def cancel_stale_deliveries(history: History, exam: Exam) -> None:
    """Supersede the undelivered reports of `exam` that `history` has outdated, even if their successors must wait."""
    reports = {delivery.output for delivery in exam.pending_deliveries if not delivery.output.is_notice}
    for report in reports:
        if report.content_key and report.content_key != _compute_content_key(history, exam):
            report.supersede()


def _compute_content_key(history: History, exam: Exam) -> str:
    """Return the RANO label and a digest of the content of the report on `exam`. A change causes a new version.

    The key is stored, so its format must not change. It omits `info` findings and the wording of reasons.
    """
    parts: list[object] = [exam.trusted_result is None]
    if assessment := history.assessments.get(exam.id):
        parts += [assessment.rano.label, assessment.volumetric.label]
        parts += [
            (label.name, name, str(change.reference.date), change.delta_ml)
            for (label, name), change in assessment.changes.items()
        ]
    findings = history.get_open_findings(exam)
    parts += sorted(finding.key for finding in findings if finding.code is not FindingCode.NEW_LESION)
    return f"{assessment.rano.label if assessment else ''}|{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def contradicts_sent_report(history: History, exam: Exam) -> bool:
    """Return whether the suggestion for `exam` in `history` differs from that in the last report sent.

    If so, the result of a background rerun is sent too.
    """
    sent = [output for output in exam.outputs if output.content_key and not output.is_notice and output.may_be_in_pacs]
    if not sent or not exam.trusted_result or exam.id not in history.assessments:
        return False
    assessment = history.assessments[exam.id]
    if assessment.rano.category is Category.PENDING:
        return False
    versions = [version.content for version in exam.assessments if version.created_at <= sent[-1].created_at]
    has_volumetric_changed = bool(versions) and versions[-1]["volumetric_suggestion"] != assessment.volumetric.label
    return has_volumetric_changed or not sent[-1].content_key.startswith(f"{assessment.rano.label}|")


def write_report_outputs(site: Site, history: History, exam: Exam, searches: Sequence[Search]) -> list[Output]:
    """Write the missing objects of `exam`, noting incomplete `searches`, and return rows for the caller to store."""
    assert exam.result
    builder, outputs = ReportBuilder(site, history, exam, exam.result, format_search_notes(searches)), []
    kinds = get_missing_output_kinds(site, history, exam)
    with site.storage.create_workspace() as workspace:
        for kind in kinds:
            if kind is OutputKind.SEG and builder.seg_header == read_seg_header(site, exam.result):
                seg_uid = builder.seg_header.SOPInstanceUID
                outputs.append(Output(kind=kind, directory=exam.result.directory, sop_instance_uid=seg_uid))
                continue
            for instance_number, dataset in enumerate(builder.build_objects(kind), 1):
                dataset.save_as(workspace / f"{kind}-{instance_number:03}.dcm", enforce_file_format=True)
                if instance_number == 1:
                    outputs.append(Output(kind=kind, directory=workspace.name, sop_instance_uid=dataset.SOPInstanceUID))
                    outputs[-1].content_key = _compute_content_key(history, exam) if kind.depends_on_assessment else ""
        if any(workspace.iterdir()):
            site.storage.publish_workspace(workspace)
    return outputs


@dataclass(frozen=True)
class ReportBuilder:
    """Builds the DICOM objects and the summary page of one version of the report on `result`."""

    site: Site
    history: History
    exam: Exam
    result: Result
    missing_priors: Sequence[str]
    is_issued: bool = True
    """False for a preview, which has no version number."""

    @cached_property
    def seg_header(self) -> Dataset:
        """The header of the SEG that the destinations have or will receive, which the other objects reference.

        The description of the stored SEG reflects the exam alone; the comparison or a reader's acceptance can change
        it. A SEG that is reissued after a retraction needs new UIDs, because PACS ignores a known SOP Instance UID.
        """
        issued = [output for output in self.result.outputs if output.kind == OutputKind.SEG]
        if issued and issued[-1].superseded_at is None:
            return read_output(self.site, issued[-1], headers_only=True)[0]
        seg, edition = read_seg_header(self.site, self.result), ""
        if any(output.may_be_in_pacs for output in issued):
            renew_uids(seg)
            edition = format_edition(self._version)
        seg.SeriesDescription = format_seg_description(self._segmentation, edition, is_unverified=self._needs_review)
        return seg

    @cached_property
    def _needs_review(self) -> bool:
        return bool(self.history.get_open_findings(self.exam))

    @cached_property
    def _segmentation(self) -> Segmentation:
        return load_segmentation(self.site, self.result)

    @cached_property
    def _version(self) -> int:
        return get_next_version(self.exam)

    @cached_property
    def _notes(self) -> list[str]:
        result, findings = self.result, self.history.get_comparison_findings(self.exam)
        notes = [*(finding.message for finding in findings), *self.missing_priors]
        if self._version > 1 and self.is_issued:
            notes.insert(0, f"This is version {self._version}. It replaces the earlier reports on this exam.")
        if result.author:
            notes.append(f"Corrected by {result.author} on {result.created_at:%Y-%m-%d}.")
        return notes

    def build_objects(self, kind: OutputKind) -> Iterable[Dataset]:
        """Return the DICOM objects of the series of `kind`."""
        edition = format_edition(self._version)
        if kind is OutputKind.SEG:
            seg = pydicom.dcmread(self.site.storage.results / self.result.directory / DICOM_FILES[OutputKind.SEG])
            seg.update(self.seg_header)
            seg.file_meta = self.seg_header.file_meta
            return [seg]
        if kind is OutputKind.SR:
            return [build_sr(self.seg_header, self._segmentation, self._create_report_context(edition))]
        content = {OutputKind.RTSTRUCT: "structures", OutputKind.CONTOURS: "contours"}.get(kind, "summary")
        title = format_title(self._segmentation, content, is_unverified=self._needs_review)
        if kind is OutputKind.RTSTRUCT:
            return [build_rtstruct(self.seg_header, self._segmentation, title, edition)]
        if kind is OutputKind.CONTOURS:
            images = draw_contour_images(self._segmentation, is_unverified=self._needs_review)
            return build_captures(self.seg_header, images, CONTOUR_SERIES_NUMBER, title, edition)
        if kind is OutputKind.PDF:
            return [build_pdf(self.seg_header, self.render_page("pdf"), title, edition)]
        image = Image.open(io.BytesIO(self.render_page("png")))
        predecessors = read_sent_objects(self.site, self.exam, kind)
        return build_captures(self.seg_header, [image], SUMMARY_SERIES_NUMBER, title, edition, predecessors)

    def render_page(self, file_format: str) -> bytes:
        """Return the summary page in `file_format` ("pdf" or "png"). An undated exam's page has no comparison."""
        patient, result = format_patient(self.seg_header), self.result
        review = f"{result.review} by {result.reviewer}" if result.reviewer else "not reviewed by a reader"
        version = f"Version {self._version}" if self.is_issued else "As"
        edition = f"{version} of {utc_now():%Y-%m-%d %H:%M} UTC, {review}"
        page = self._create_summary_page(patient, edition) if self.exam.date else None
        return render_figure(
            lambda: draw_page(page) if page else draw_notice(patient, edition, self._format_undated_lines()),
            file_format,
        )

    def _format_undated_lines(self) -> list[str]:
        volumes = ", ".join(f"{label.name} {ml:.2f} mL" for label, ml in self._segmentation.volumes_ml.items())
        notes = [UNVERIFIED_NOTE] * self._needs_review + ["The exam has no date, so it is compared with no other."]
        return [volumes, *notes, *self._segmentation.warnings]

    def _create_summary_page(self, patient: str, edition: str) -> SummaryPage:
        history, assessments = self.history, self.history.get_assessments_up_to(self.exam)
        current, names_by_exam_id = assessments[-1], dict[int, list[str]]()
        for reference in ("baseline", "previous"):
            if change := current.changes.get((Label.CE, reference)) or current.changes.get((Label.NE, reference)):
                names_by_exam_id.setdefault(change.reference.exam_id, []).append(current.get_reference_name(reference))
        earlier = []
        for exam_id, names in names_by_exam_id.items():
            prior = history.chain[exam_id]
            if (matrix := get_exam_transform(history, self.exam.id, exam_id)) is not None:
                prior_title = f"{' and '.join(names).capitalize()}, {prior.exam.date}"
                earlier.append((prior_title, load_segmentation(self.site, prior.result), matrix))
        title = f"Current, {self.exam.date}"
        columns = create_visit_columns(earlier, title, self._segmentation, current.visit.lesions or ())
        legend = "Hollow points: not yet accepted by a reader."
        source = f"{SOFTWARE} {SOFTWARE_VERSION}, model {self.result.model}. {legend}"
        notes = [*self._notes, *self._segmentation.warnings]
        return SummaryPage(patient, edition, assessments, history.events, columns, notes, source)

    def _create_report_context(self, edition: str) -> ReportContext:
        assessments = self.history.get_assessments_up_to(self.exam)
        unmatched = create_first_seen_lesions(read_lesion_measurements(self.result.summary, Label.CE))
        return ReportContext(
            study_date=self.exam.date,
            lesions=assessments[-1].visit.lesions or () if assessments else unmatched,
            tracking_key=self.history.patient.tracking_key if assessments else self.exam.revision,
            needs_review=self._needs_review,
            assessments=assessments,
            notes=self._notes,
            edition=edition,
            previous_versions=read_sent_objects(self.site, self.exam, OutputKind.SR),
        )
