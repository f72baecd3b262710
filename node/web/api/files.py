"""API routes that return files and images."""

import io
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from db import queries
from db.states import InstanceState
from node.outputs.files import ALIGNED_LABELS_FILE, BRAIN_MASK_FILE
from node.outputs.tables import write_csv
from node.records.headers import read_stored_header
from node.records.history.patient_history import load_history
from node.records.lookup import get_exam_by_id, get_patient_by_id, get_proposal_by_id, get_result_by_id
from node.records.result_files import get_exam_transform, load_segmentation
from node.records.views.rows import VOLUME_COLUMNS, build_volume_row, format_search_notes
from node.records.views.worklist import get_result_files
from node.stages.reporting.reports import ReportBuilder
from node.web.access_log import record_access
from node.web.api.schemas import RowId
from node.web.guard import Viewer
from pipelines.dicom.pixels import read_pixels
from pipelines.errors import NotFoundError
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.resampling import resample, transform_labels
from pipelines.plotting.curves import create_curve_figure
from pipelines.plotting.figures import render_figure
from pipelines.plotting.slices import create_thumbnail
from pipelines.vocabulary import Role

router = APIRouter(tags=["files"], default_response_class=Response)
_OCTET_STREAM = "application/octet-stream"


def _describe_content(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {} for media_type in media_types}}}


def _name_attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


@router.get("/results/{result}/files/{name}", responses=_describe_content(_OCTET_STREAM))
def get_file(site: Viewer, result: RowId, name: str) -> Response:
    """Download the file `name`, one of the `files` of `result`."""
    with site.database.begin_read() as session:
        row = get_result_by_id(session, result)
        if (path := get_result_files(site, row).get(name)) is None:
            raise NotFoundError(f"Result {result} has no such file.")
        patient_id = row.exam.patient_id
    record_access(site, f"files of exam {row.exam_id}", [patient_id])
    return FileResponse(path, media_type=_OCTET_STREAM, headers=_name_attachment(f"exam-{row.exam_id}-{name}"))


@router.get("/exams/{exam}/summary.pdf", responses=_describe_content("application/pdf"))
def get_summary(site: Viewer, exam: RowId) -> Response:
    """Render the current summary page of `exam`, whether or not it has been sent."""
    with site.database.begin_read() as session:
        row = get_exam_by_id(session, exam)
        history = load_history(site, session, row.patient, with_outputs=True)
        if not row.trusted_result or not row.trusted_result.has_anatomy:
            raise NotFoundError(f"Exam {exam} has no result to make a summary of.")
        notes = format_search_notes(queries.list_searches(session, history.patient))
        page = ReportBuilder(site, history, row, row.trusted_result, notes, is_issued=False).render_page("pdf")
    record_access(site, f"files of exam {exam}", [row.patient_id])
    return Response(page, media_type="application/pdf", headers=_name_attachment(f"exam-{exam}-summary.pdf"))


@router.get("/exams/{exam}/aligned/{other}/{image}.nii", responses=_describe_content(_OCTET_STREAM))
def get_aligned(
    site: Viewer, exam: RowId, other: RowId, image: Literal["t1", "t1c", "t2", "flair", "labels"]
) -> Response:
    """Return `image` of the same patient's exam `other`, resampled to the grid of the aligned images of `exam`."""
    with site.database.begin_read() as session:
        row = get_exam_by_id(session, exam)
        history = load_history(site, session, row.patient)
        matrix = get_exam_transform(history, exam, other)
    record_access(site, f"files of exam {other}", [row.patient_id])
    if matrix is None:
        raise NotFoundError(f"Exam {other} is not aligned with exam {exam}.")
    grid = read_nifti(site.storage.results / history.chain[exam].result.directory / BRAIN_MASK_FILE).grid
    segmentation = load_segmentation(site, history.chain[other].result)
    if image == "labels":
        resampled = transform_labels(segmentation.aligned_labels, grid, matrix)
    elif Role(image) in segmentation.aligned_images:
        resampled = resample(segmentation.aligned_images[Role(image)], grid, matrix)
        resampled = resampled.with_array(resampled.array.round().astype("int16"))
    else:
        raise NotFoundError(f"Exam {other} has no {Role(image).clinical_name}.")
    with site.storage.create_workspace() as workspace:
        write_nifti(resampled, workspace / "moved.nii")
        return Response((workspace / "moved.nii").read_bytes(), media_type=_OCTET_STREAM)


@router.get("/proposals/{proposal}/labels.nii.gz", responses=_describe_content(_OCTET_STREAM))
def get_proposed_labels(site: Viewer, proposal: RowId) -> Response:
    """Return the labels of `proposal` on the grid of its exam's aligned images."""
    with site.database.begin_read() as session:
        row = get_proposal_by_id(session, proposal)
        patient_id = row.exam.patient_id
    record_access(site, f"files of exam {row.exam_id}", [patient_id])
    if row.error_message:
        raise NotFoundError(row.error_message)
    return FileResponse(site.storage.results / row.directory / ALIGNED_LABELS_FILE, media_type=_OCTET_STREAM)


@router.get("/exams/{exam}/series/{series}/thumbnail.png", responses=_describe_content("image/png"))
def get_thumbnail(site: Viewer, exam: RowId, series: RowId) -> Response:
    """Render the middle slice of `series`."""
    with site.database.begin_read() as session:
        row = get_exam_by_id(session, exam)
        instances = queries.list_instances(session, [row], InstanceState.IN_USE)
        images = [instance.sha256 for instance in instances if instance.series_id == series]
    record_access(site, f"files of exam {exam}", [row.patient_id])
    if not images:
        raise NotFoundError(f"Exam {exam} has no series {series} with images.")
    frames = [frame for sha256 in images[:: len(images) // 15 + 1] for frame in read_stored_header(site, sha256).frames]
    frames = [frame for frame in frames if frame.has_geometry] or frames
    extents = [max(values) - min(values) for values in zip(*(frame.position for frame in frames), strict=False)]
    frames.sort(key=lambda frame: frame.position[extents.index(max(extents))] if extents else 0)
    middle_frame = frames[len(frames) // 2]
    pixels, file = read_pixels(middle_frame.path), io.BytesIO()
    create_thumbnail(pixels[min(middle_frame.index, len(pixels) - 1)]).save(file, "png")
    return Response(file.getvalue(), media_type="image/png")


@router.get("/patients/{patient}/curves.svg", responses=_describe_content("image/svg+xml"))
def get_curves(site: Viewer, patient: RowId) -> Response:
    """Plot the volumes of `patient` over time."""
    with site.database.begin_read() as session:
        history = load_history(site, session, get_patient_by_id(session, patient))
    record_access(site, "patient", [history.patient.id])
    assessments = list(history.assessments.values())
    svg = render_figure(lambda: create_curve_figure(assessments, history.events, (9, 4.2)), "svg")
    return Response(svg, media_type="image/svg+xml")


@router.get("/patients/{patient}/volumes.csv", responses=_describe_content("text/csv"))
def get_volumes_as_csv(site: Viewer, patient: RowId) -> Response:
    """Download the volumes of `patient`, with one row per exam that has a result."""
    with site.database.begin_read() as session:
        history, file = load_history(site, session, get_patient_by_id(session, patient)), io.StringIO()
    record_access(site, "volumes", [history.patient.id])
    rows = (build_volume_row(history, exam) for exam in history.exams if exam.trusted_result)
    write_csv(rows, (column for column in VOLUME_COLUMNS if column != "folder"), file)
    return Response(file.getvalue(), media_type="text/csv", headers=_name_attachment(f"patient-{patient}-volumes.csv"))
