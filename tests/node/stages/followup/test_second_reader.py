"""Propagation of volume intervals and second reader volumes from the stored result to the rows and corrections."""

from dataclasses import replace
from functools import partial

from db.states import ReviewState
from node.review.corrections import relabel_lesion, undo_correction
from node.review.decisions import review_result
from pipelines.quality.alternatives import Alternative
from pipelines.vocabulary import Label
from tests.node.conftest import add_radiotherapy_end

FIELDS = "ce_ml", "ce_low_ml", "ce_high_ml", "suggestion"


def scan_with_second_reader(node, exam_date, side_voxels, second_ce_ml):
    node.edits[exam_date] = partial(
        replace, alternative_volumes_ml={Alternative.SECOND_READER: {Label.CE: second_ce_ml}}
    )
    node.run_until_idle(node.scan_visit(exam_date, (side_voxels, 2, 2)))


def test_second_reader_progression_withholds_stable_disease(make_node):
    node = make_node()
    scan_with_second_reader(node, "2025-01-29", 5, 2.9)
    add_radiotherapy_end(node)
    scan_with_second_reader(node, "2025-04-23", 5, 4.3)
    assert node.get_volume_fields(*FIELDS) == [(3.375, 2.9, 3.375, "baseline"), (3.375, 3.375, 4.3, "needs review")]
    assert [finding["code"] for finding in node.get_volume_fields("findings")[1]] == [
        "model_limitation",
        "uncertain_category",
    ]
    review_result(node.site, 2, ReviewState.ACCEPTED)
    node.run_until_idle()
    assert node.get_volume_fields("suggestion")[1] == "stable disease"


def test_correction_has_no_interval_until_undone(make_node):
    node = make_node()
    scan_with_second_reader(node, "2025-01-29", 5, 2.9)
    corrected_id = relabel_lesion(node.site, 1, "L1", None)
    node.run_until_idle()
    assert node.get_volume_fields(*FIELDS[:3]) == [(0, None, None)]
    undo_correction(node.site, corrected_id)
    node.run_until_idle()
    assert node.get_volume_fields(*FIELDS[:3]) == [(3.375, 2.9, 3.375)]
