"""Export of a cohort's skull-stripped images and masks in nnU-Net's raw layout."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from db.states import ReviewState
from db.tables import Exam, Result
from node.outputs.tables import write_csv
from node.records.result_files import load_segmentation
from node.records.views.cohort import ExportSubject
from node.site import Site
from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.resampling import get_mask_box
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.research.labels.datasets import write_dataset_json
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS

_CASE_COLUMNS = ("case", "patient", "date", "labelled_by")


def write_dataset(
    site: Site,
    subjects: Iterable[ExportSubject],
    directory: Path,
    on_progress: Callable[[str], None],
    *,
    accepted_only: bool,
) -> tuple[int, int]:
    """Write the exams of `subjects` to `directory`, and return the numbers of written and skipped exams.

    Only the labels CE and NE, which all models share, are written. `accepted_only` skips results that no reader has
    accepted.
    """
    written_count = skipped_count = 0

    def write_cases() -> Iterator[dict[str, object]]:
        nonlocal written_count, skipped_count
        for subject in subjects:
            for exam in subject.history.exams:
                result = _get_exportable_result(exam, accepted_only)
                if not result or subject.history.has_outline_finding(exam):
                    skipped_count += 1
                    continue
                written_count += 1
                on_progress(f"Writing case {written_count}")
                _write_case(site, result, directory, case_name := f"case_{written_count:05}")
                acceptance = ", accepted by a reader" if result.review is ReviewState.ACCEPTED else ""
                origin = f"model {result.model}{', corrected by a reader' if result.author else ''}{acceptance}"
                patient = subject.name if subject.project is not None else subject.history.patient.title
                values = case_name, patient, subject.to_exam_row(exam)["date"], origin
                yield dict(zip(_CASE_COLUMNS, values, strict=True))

    directory.mkdir(0o700, parents=True, exist_ok=True)
    with (directory / "cases.csv").open("w", encoding="utf-8") as file:
        write_csv(write_cases(), _CASE_COLUMNS, file)
    if not written_count:
        raise UnusableInputError(
            "No exam has an eligible result with all four sequences. There are no images to export."
        )
    write_dataset_json(directory, SEQUENCES, TUMOUR_LABELS, written_count)
    return written_count, skipped_count


def _get_exportable_result(exam: Exam, accepted_only: bool) -> Result | None:
    result = exam.trusted_result
    if not result or not result.has_anatomy or len(result.summary.series) < len(SEQUENCES):
        return None
    has_both_labels = None not in (result.summary.ce_ml, result.summary.ne_ml)
    return result if has_both_labels and (result.review is ReviewState.ACCEPTED or not accepted_only) else None


def _write_case(site: Site, result: Result, directory: Path, case_name: str) -> None:
    """Write the images and labels of `result`, without the face and without scanner coordinates."""
    segmentation = load_segmentation(site, result)
    labels = segmentation.aligned_labels.array * (segmentation.aligned_labels.array <= max(TUMOUR_LABELS))
    mask = segmentation.brain.with_array(segmentation.brain.array | (labels > 0))
    box = get_mask_box(mask, 2)
    grid = Grid.from_steps(labels[box].shape, AXIAL_LPS * mask.grid.spacing_mm, mask.grid.spacing_mm * 0)
    write_nifti(Volume(labels[box], grid), directory / "labelsTr" / f"{case_name}.nii.gz")
    for index, role in enumerate(SEQUENCES):
        stripped = (segmentation.aligned_images[role].array * mask.array)[box]
        write_nifti(Volume(stripped, grid), directory / "imagesTr" / f"{case_name}_{index:04}.nii.gz")
