"""Measures a stored result again under the conditions of another exam."""

import logging

import numpy as np

from db.states import RemeasurementState
from db.tables import Patient, Result
from node.records.headers import read_stacks
from node.records.remeasurements import get_pending_remeasurement, mark_remeasurement_failed
from node.records.reruns import schedule_background_rerun
from node.site import Site
from node.stages.processing.jobs import ModelRunner, ModelUnavailableError, RemeasurementJob
from pipelines.errors import UnusableInputError
from pipelines.imaging.volume import Array
from pipelines.vocabulary import Role

logger = logging.getLogger(__name__)


def run_remeasurement(site: Site, runner: ModelRunner, remeasurement_id: int) -> None:
    """Run remeasurement `remeasurement_id` through `runner` if it is pending, and store its outcome. Idempotent."""
    with site.database.begin_read() as session:
        if (row := get_pending_remeasurement(session, remeasurement_id)) is None:
            return
        result, conditions = row.result, row.conditions
    logger.info("Exam %d is being remeasured.", result.exam_id)
    try:
        steps = {Role(item.role): _read_slice_step(site, item.source, item.role) for item in conditions.slices}
        directory, roles = site.storage.results / result.directory, tuple(map(Role, conditions.sequences))
        output = runner.remeasure(RemeasurementJob(directory, result.summary, conditions.model, roles, steps))
    except UnusableInputError as error:
        with site.database.begin_write() as session:
            if row := get_pending_remeasurement(session, remeasurement_id):
                mark_remeasurement_failed(row, str(error))
                if isinstance(error, ModelUnavailableError) and not conditions.slices:
                    _rerun_exams_with_model(row.result.exam.patient, conditions.model)
        return
    with site.database.begin_write() as session:
        if row := get_pending_remeasurement(session, remeasurement_id):
            row.state, row.summary, row.labels = RemeasurementState.DONE, output.summary, output.labels
            row.result.exam.patient.schedule_comparison()


def _rerun_exams_with_model(patient: Patient, fingerprint: str) -> None:
    """Rerun the exams of `patient` whose automatic result is from the model with `fingerprint`.

    An incomplete exam can retain a result from replaced weights, with which no other exam can be remeasured.
    """
    for exam in patient.all_exams:
        result = exam.trusted_result
        if result and result.model == fingerprint and not (result.author or exam.is_unfinished):
            schedule_background_rerun(exam)


def _read_slice_step(site: Site, result_id: int, role: str) -> Array:
    """Return the vector in mm between the slices of the series that result `result_id` used as `role`."""
    with site.database.begin_read() as session:
        result = session.get(Result, result_id)
    if result:
        series = result.summary.series[role]
        for stack in read_stacks(site, result.exam_id, series.series_instance_uid):
            if stack.grid and list(stack.grid.shape) == series.slices_rows_columns:
                return np.asarray(stack.grid.affine[:3, stack.grid.spacing_mm.argmax()])
    raise UnusableInputError(f"The {Role(role).clinical_name} of result {result_id} is no longer stored.")
