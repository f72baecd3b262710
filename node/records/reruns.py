"""Reruns a patient's earlier exams after a change of model, because results of two models are never compared."""

from collections.abc import Sequence

from db.states import DeliveryState
from db.tables import Exam, Result
from node.models.selection import select_model
from node.records.state_machine import schedule_recheck
from node.site import Site
from pipelines.dicom.series import group_by
from pipelines.vocabulary import SEQUENCES, Role


def rerun_outdated_exams(site: Site, exams: Sequence[Exam]) -> None:
    """Rerun each exam whose result is older than, and from another model than, the newest of its expected model."""
    results = [result for exam in exams if (result := exam.trusted_result) and not result.author]
    for group in group_by(results, lambda result: get_expected_model(site, result)):
        _rerun_outdated_results(group)


def get_expected_model(site: Site, result: Result) -> str:
    """Return the name of the tumour model that would now process the sequences of the exam of `result`."""
    settings = site.settings.models
    if len(settings.tumour_models) == 1 or len(result.sequences) == len(SEQUENCES):
        return settings.tumour
    roles = {*(series.role for series in result.exam.series if series.role), *result.sequences}
    return select_model(settings, set(map(Role, roles))).name


def _rerun_outdated_results(results: Sequence[Result]) -> None:
    """Rerun the outdated among `results`. A background rerun is never the reference, so this terminates."""
    restored = {result for result in results if result.summary.corrects}  # by an undo, so older than their ID
    references = (row for row in results if row.has_anatomy and (row.is_for_pacs or row is row.exam.results[0]))
    if newest := max(set(references) - restored, key=lambda result: result.id, default=None):
        for result in results:
            is_older = result.id < newest.id or result in restored
            is_outdated = is_older and (result.model != newest.model or not result.has_anatomy)
            if is_outdated and not result.exam.is_unfinished:
                schedule_background_rerun(result.exam)


def schedule_background_rerun(exam: Exam) -> None:
    """Schedule a rerun of `exam`. The new result is sent only if the current one still awaits delivery."""
    is_undelivered = False
    if (result := exam.result) and result.is_for_pacs:
        is_undelivered = not result.outputs or any(row.state is DeliveryState.PENDING for row in result.deliveries)
    exam.is_rerun_requested, exam.is_background = True, not is_undelivered
    schedule_recheck(exam)
