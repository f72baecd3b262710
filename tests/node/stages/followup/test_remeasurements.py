"""Exams that differ in their sequences or slices are compared through remeasurements."""

from dataclasses import replace
from datetime import date, timedelta
from functools import partial

import numpy as np
import pytest
from sqlalchemy import select, update

from db.database import Database
from db.states import ReviewState
from db.tables import Remeasurement, Result, utc_now
from node.admin.backup import create_backup
from node.admin.retention import apply_retention
from node.records.label_encoding import decode_labels
from node.records.orphaned_tasks import reschedule_orphaned_tasks
from node.review import exam_actions
from node.review.corrections import relabel_lesion
from node.review.decisions import review_result
from node.review.events import add_event, parse_event
from node.site import DATABASE_FILE, get_sqlite_url
from pipelines.imaging.volume import AXIAL_LPS, Grid
from pipelines.provenance import ModelIdentity
from pipelines.quality.alternatives import Alternative
from pipelines.vocabulary import Label, Role
from tests.node.conftest import add_radiotherapy_end
from tests.node.stages.followup.test_findings import get_last_report
from tests.support.environment import invoke_cli
from tests.support.stepped import CUBE_GRID, draw_cubes

BASELINE, SECOND, THIRD = "2025-01-29", "2025-04-23", "2025-06-18"
NO_T2, NO_T1 = (Role.T1, Role.T1C, Role.FLAIR), (Role.T1C, Role.FLAIR)
THICK_SLICE_GRID = Grid.from_steps(CUBE_GRID.shape, AXIAL_LPS * (4, 3, 3), CUBE_GRID.affine[:3, 3])


@pytest.fixture
def baseline_node(node):
    """A node with a complete baseline exam of 3.375 mL CE."""
    node.run_until_idle(node.scan_visit(BASELINE, (5, 2, 2)))
    add_radiotherapy_end(node)
    return node


def get_finding(node, index, code):
    return next(finding for finding in node.get_volume_fields("findings")[index] if finding["code"] == code)


def list_remeasurement_states(node):
    with node.site.database.begin_read() as session:
        return session.scalars(select(Remeasurement.state).order_by(Remeasurement.id)).all()


def run_until_remeasurement(node, images):
    """Receive `images` and run all tasks except remeasurements, which are returned dispatched but not run."""
    node.receive_images(images)
    deferred = []
    while tasks := node.take_due_tasks():
        for task in tasks:
            deferred.append(task) if task.kind == "remeasure" else node.run_task(task)
    return deferred


def test_incomplete_and_complete_exams_are_compared_on_shared_sequences(baseline_node, tmp_path):
    node = baseline_node
    # The model measures a larger volume without the T2.
    node.remeasured_masks |= {BASELINE: draw_cubes((6, 2, 2)), THIRD: draw_cubes((6, 2, 2))}
    node.run_until_idle(node.scan_visit(SECOND, (6, 2, 2), roles=NO_T2))
    node.run_until_idle(node.scan_visit(THIRD, (5, 2, 2)))
    assert node.get_volume_fields("ce_ml", "ce_from_previous_percent", "ce_from_baseline_percent", "suggestion") == [
        (3.375, None, None, "baseline"),
        (5.832, 0, 0, "stable disease"),
        (3.375, 0, 0, "stable disease"),
    ]
    assert f"CE is then 5.83 mL, against 5.83 mL on {BASELINE}" in get_finding(node, 1, "sequence_change")["message"]
    lesions = [(row[0]["lesion"], row[0]["change"], row[0]["previous_ml"]) for row in node.get_volume_fields("lesions")]
    assert lesions == [("L1", "first seen", None), ("L1", "stable", 5.832), ("L1", "stable", None)]
    assert [(str(job.summary.date), set(job.roles)) for job in node.remeasurements] == [
        (BASELINE, set(NO_T2)),
        (THIRD, set(NO_T2)),
    ]

    create_backup(node.site, tmp_path / "backup", print)
    with Database(get_sqlite_url(tmp_path / "backup" / DATABASE_FILE)).begin_read() as session:
        contents = session.scalars(select(Remeasurement.labels))
        assert [decode_labels(content).grid.matches(CUBE_GRID) for content in contents] == [True, True]
    assert invoke_cli("erase", "P1", "--yes", "--config", node.config).exit_code == 0
    assert list_remeasurement_states(node) == []


def test_new_lesion_of_incomplete_exam_keeps_number_and_acceptance(baseline_node):
    node = baseline_node
    node.run_until_idle(node.scan_visit(SECOND, (5, 2, 2), (4, 12, 14), roles=NO_T1))
    assert node.get_volume_fields("suggestion")[1] == "possible new lesion, needs review"
    review_result(node.site, 2, ReviewState.ACCEPTED)
    node.run_until_idle(node.scan_visit(THIRD, (5, 2, 2), (4, 12, 14)))
    assert node.get_volume_fields("suggestion", "progression_date")[1:] == [("progressive disease", SECOND)] * 2
    assert [(row["lesion"], row["change"]) for row in node.get_volume_fields("lesions")[2]] == [
        ("L1", "stable"),
        ("L2", "stable"),
    ]


def test_lesion_missing_from_remeasured_prior_is_not_new(node):
    node.run_until_idle(node.scan_visit(BASELINE, (5, 2, 2), (4, 12, 14)))
    add_radiotherapy_end(node)
    node.remeasured_masks[BASELINE] = draw_cubes((5, 2, 2))
    node.run_until_idle(node.scan_visit(SECOND, (5, 2, 2), (4, 12, 14), roles=NO_T1))
    assert node.get_volume_fields("suggestion")[1] == "needs review"
    assert node.get_volume_fields("lesions")[1][1]["change"] == "not compared"
    assert f"The remeasurement of {BASELINE} lacks L2" in get_finding(node, 1, "sequence_change")["message"]


def test_category_is_withheld_while_remeasurement_is_pending_or_failed(baseline_node, pacs):
    node = baseline_node
    pacs.start()
    (dispatched,) = run_until_remeasurement(node, node.scan_visit(SECOND, (6, 2, 2), roles=NO_T1))
    reschedule_orphaned_tasks(node.site, {dispatched.key})
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion", "ce_from_baseline_percent")[1] == ("comparison pending", None)
    assert {dataset.StudyDate for dataset in pacs.stored} == {BASELINE.replace("-", "")}

    for _ in range(2):  # simulate worker crashes
        reschedule_orphaned_tasks(node.site, [])
        assert "remeasure" in [task.kind for task in node.take_due_tasks()]
    reschedule_orphaned_tasks(node.site, [])
    node.run_until_idle()
    assert node.get_volume_fields("suggestion", "ce_from_previous_percent")[1] == ("not comparable", None)

    exam_actions.reprocess_exam(node.site, 2, None)
    node.attempt_deliveries()
    assert "progressive disease" in get_last_report(pacs, SECOND)


def test_remeasurement_simulates_thicker_slices_and_reports_volumes(baseline_node):
    node = baseline_node
    node.remeasured_masks[BASELINE] = draw_cubes((7, 2, 2))
    node.run_until_idle(node.scan_visit(SECOND, (6, 2, 2), grid=THICK_SLICE_GRID))
    assert node.get_volume_fields("ce_ml", "suggestion") == [(3.375, "baseline"), (7.776, "needs review")]
    assert f"CE is then 7.78 mL, against 9.26 mL on {BASELINE}" in get_finding(node, 1, "protocol_change")["message"]
    (job,) = node.remeasurements
    assert [np.abs(step).round().tolist() for step in job.slice_steps.values()] == [[0, 0, 4]] * 4

    with node.site.database.begin_write() as session:
        session.execute(update(Result).where(Result.id == 1).values(superseded_at=utc_now() - timedelta(days=31)))
    assert list_remeasurement_states(node) == ["done"]
    apply_retention(node.site)
    assert list_remeasurement_states(node) == []


def test_exam_without_t1_needs_review_again_after_recent_surgery_is_added(node):
    node.run_until_idle(node.scan_visit(BASELINE, (5, 2, 2), roles=NO_T1))
    review_result(node.site, 1, ReviewState.ACCEPTED)
    add_event(node.site, 1, parse_event(date.fromisoformat(BASELINE) - timedelta(days=85), "surgery", ""))
    assert node.get_volume_fields("suggestion") == ["baseline"]
    add_event(node.site, 1, parse_event(date.fromisoformat(BASELINE) - timedelta(days=84), "surgery", ""))
    assert node.get_volume_fields("suggestion") == ["needs review"]
    assert get_finding(node, 0, "possible_blood")["severity"] == "review"
    review_result(node.site, 1, ReviewState.ACCEPTED)
    assert node.get_volume_fields("suggestion") == ["baseline"]


def test_result_of_old_weights_stays_readable_and_is_not_compared_with_new_weights(node):
    node.run_until_idle(node.scan_visit(BASELINE, (5, 2, 2), roles=NO_T1))
    add_radiotherapy_end(node)
    old_fingerprint, node.weights = node.get_volume_fields("model_fingerprint")[0], "1"
    node.receive_images(node.scan_visit(SECOND, (6, 2, 2), roles=NO_T1))
    for task in node.take_due_tasks():
        node.run_task(task)
    assert node.get_volume_fields("ce_ml", "model_fingerprint")[0] == (3.375, old_fingerprint)
    assert node.get_volume_fields("suggestion", "ce_from_previous_ml", "ce_from_baseline_ml")[1] == (
        "not comparable",
        None,
        None,
    )
    node.masks[BASELINE] = draw_cubes((6, 2, 2))
    node.run_until_idle()
    assert node.get_volume_fields("suggestion")[1] == "stable disease"
    assert old_fingerprint not in node.get_volume_fields("model_fingerprint")


def use_large_model(node, exam_date, **fields):
    node.edits[exam_date] = partial(replace, models={"tumour": ModelIdentity("large", "f" * 64)}, **fields)


def test_corrected_incomplete_exam_stays_comparable_after_weights_change(two_model_node):
    node = two_model_node
    node.run_until_idle(node.scan_visit(BASELINE, (5, 2, 2), (2, 12, 14), roles=NO_T2))
    add_radiotherapy_end(node)
    relabel_lesion(node.site, 1, "L2", None)
    node.weights = "1"
    use_large_model(node, SECOND, second_reader_models=(ModelIdentity("drawn", "1" * 64).fingerprint,))
    node.run_until_idle(node.scan_visit(SECOND, (7, 2, 2)))
    assert node.get_volume_fields("suggestion") == ["baseline", "progressive disease"]
    assert get_finding(node, 1, "method_change")["severity"] == "info"


@pytest.mark.parametrize(("upper_ml", "expected"), [(4, "stable disease"), (6, "needs review")])
def test_remeasurement_by_other_model_uses_only_its_own_uncertainty(two_model_node, upper_ml, expected):
    node = two_model_node
    use_large_model(node, BASELINE, alternative_volumes_ml={Alternative.SECOND_READER: {Label.CE: 2.4}})
    node.run_until_idle(node.scan_visit(BASELINE, (5, 2, 2)))
    add_radiotherapy_end(node)
    node.remeasured_alternatives[BASELINE] = {Alternative.UPPER: {Label.CE: 4}}
    alternatives = {Alternative.SECOND_READER: {Label.CE: 3.4}, Alternative.UPPER: {Label.CE: upper_ml}}
    node.edits[SECOND] = partial(replace, alternative_volumes_ml=alternatives)
    node.run_until_idle(node.scan_visit(SECOND, (5, 2, 2), roles=NO_T2))
    assert node.get_volume_fields("suggestion")[1] == expected
