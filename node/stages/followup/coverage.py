"""Detects an exam whose field of view omits the site of an earlier lesion, which would be misread as resolved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from db.states import ReviewState
from db.tables import Exam, Result
from node.outputs.files import LABELS_FILE
from node.records.history.patient_history import extend_basis
from node.records.result_files import load_segmentation
from node.site import Site
from node.stages.followup.alignment import AlignedResult, align_results
from pipelines.imaging.nifti import read_nifti
from pipelines.longitudinal.coverage import LesionSite, find_unseen_lesion, get_lesion_sites


@dataclass(frozen=True)
class CoverageCheck:
    """New values for a result's columns `coverage_basis` and `coverage_error`."""

    result_id: int
    basis: str
    error: str


def check_coverage(site: Site, exams: Sequence[Exam]) -> list[CoverageCheck]:
    """Return a check for each of a patient's `exams` (in date order) whose earlier results changed since its last."""
    results = [
        result
        for exam in exams
        if exam.date and not exam.result_is_withdrawn and (result := exam.result)
        if result.has_anatomy and (result.review is not ReviewState.REJECTED or result.coverage_error)
    ]
    get_aligned = cache(lambda: {aligned.result: aligned for aligned in align_results(site, results)})
    results_directory = site.storage.results
    get_sites = cache(lambda result: get_lesion_sites(read_nifti(results_directory / result.directory / LABELS_FILE)))
    checks, passed, basis = [], list[Result](), ""
    for result in results:
        error = result.coverage_error
        if result.coverage_basis != basis:
            aligned = get_aligned()
            error = _describe_unseen_lesion(site, aligned[result], [aligned[prior] for prior in passed], get_sites)
            checks.append(CoverageCheck(result.id, basis, error))
        if not error and result.review is not ReviewState.REJECTED:
            passed.append(result)
            basis = extend_basis(basis, result.id, "")
    return checks


def _describe_unseen_lesion(
    site: Site, current: AlignedResult, priors: Sequence[AlignedResult], get_sites: Callable[[Result], list[LesionSite]]
) -> str:
    segmentation = load_segmentation(site, current.result)
    for prior in reversed([prior for prior in priors if prior.frame == current.frame]):
        matrix = current.from_frame @ np.linalg.inv(prior.from_frame)
        if lesion := find_unseen_lesion(get_sites(prior.result), segmentation, matrix):
            return (
                f"It is not evaluable: the {lesion.label.name} lesion of {lesion.volume_ml:.2f} mL in the exam of "
                f"{prior.result.exam.date} lies outside its field of view, wholly or in part. Send series that cover "
                "the whole brain, or correct the earlier result if that lesion is false."
            )
    return ""
