"""A result with an open finding has no response category in the database, the exports or PACS."""

import copy
import io
import json
from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest

from db.states import ReviewState
from node.records.views.worklist import WorklistFilters, find_exams
from node.review import exam_actions
from node.review.corrections import relabel_lesion
from node.review.decisions import review_result
from node.review.events import add_event, parse_event
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import Label, Role
from tests.node.conftest import add_radiotherapy_end
from tests.support.environment import invoke_cli
from tests.support.images import create_noise, create_visit, flatten_series
from tests.support.stepped import CUBE_GRID, draw_cubes

CATEGORIES = ("stable disease", "progressive disease", "partial response", "complete response")
WEAK_ALIGNMENT = QualityFinding(FindingCode.POOR_ALIGNMENT, Severity.REVIEW, "The T2 matches only weakly.")


def get_last_report(pacs, exam_date):
    reports = [dataset for dataset in pacs.stored if dataset.Modality == "SR"]
    return [report for report in reports if report.StudyDate == exam_date.replace("-", "")][-1].to_json()


def list_exam_ids_needing_attention(node):
    with node.site.database.begin_read() as session:
        return sorted(exam.id for exam in find_exams(session, WorklistFilters(needs_attention=True), 9))


@pytest.fixture
def treated_node(make_node, pacs):
    """A node with a delivered baseline exam of 3.375 mL CE."""
    node = make_node(listener="quiet_seconds = 0\nincomplete_seconds = 0")
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    add_radiotherapy_end(node)
    node.attempt_deliveries()
    return node


def test_review_finding_withholds_category_everywhere_until_accepted(make_node, pacs, tmp_path):
    node = make_node(objects='["seg", "sr", "summary", "contours"]')
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (4, 2, 2)))
    add_radiotherapy_end(node)
    node.attempt_deliveries()
    assert not any("UNVERIFIED" in dataset.SeriesDescription for dataset in pacs.stored)
    pacs.stored.clear()
    node.edits["2025-04-23"] = lambda segmentation: replace(segmentation, findings=(WEAK_ALIGNMENT,))
    node.run_until_idle(node.scan_visit("2025-04-23", (6, 2, 2)))
    node.attempt_deliveries()
    assert {(dataset.SeriesNumber, dataset.SeriesDescription.split()[0]) for dataset in pacs.stored} == {
        (series_number, "UNVERIFIED") for series_number in (9001, 9002, 9003, 9004)
    }
    assert not any(category in get_last_report(pacs, "2025-04-23") for category in CATEGORIES)
    row = json.loads(invoke_cli("volumes", "P1", "--json", "--config", node.config).stdout)[1]
    assert (row["suggestion"], row["volumetric_suggestion"], row["needs_review"]) == ("needs review",) * 2 + (True,)
    assert row["findings"] == [{"code": "poor_alignment", "severity": "review", "message": WEAK_ALIGNMENT.message}]
    assert (row["warnings"], row["best_response"]) == ([WEAK_ALIGNMENT.message], None)
    stored = json.loads((node.get_volume_fields("folder")[1] / "result.json").read_text())
    assert (stored["findings"], stored["needs_review"]) == (row["findings"], True)
    table = pd.read_csv(io.StringIO(invoke_cli("export", "--config", node.config).stdout))
    assert (table.needs_review.tolist(), table.findings[1]) == ([False, True], "review:poor_alignment")
    assert list_exam_ids_needing_attention(node) == [2]

    review_result(node.site, 2, ReviewState.ACCEPTED)
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion", "needs_review")[1] == ("progressive disease", False)
    assert "progressive disease" in get_last_report(pacs, "2025-04-23")
    assert "UNVERIFIED" not in pacs.stored[-1].SeriesDescription
    assert list_exam_ids_needing_attention(node) == []


def test_correction_resolves_segmentation_finding(treated_node):
    node = treated_node
    node.edits["2025-04-23"] = lambda segmentation: replace(segmentation, findings=(WEAK_ALIGNMENT,))
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2), (2, 12, 17)))
    relabel_lesion(node.site, 2, "L2", None)
    node.run_until_idle()
    assert node.get_volume_fields("suggestion", "needs_review")[1] == ("stable disease", False)


def hold_by_conflict(node, images):
    image = copy.deepcopy(images[0])
    image.PatientID = "P2"
    node.run_until_idle([image])


@pytest.mark.parametrize("is_accepted", [False, True])
@pytest.mark.parametrize(
    "remove_nadir",
    [
        hold_by_conflict,
        lambda node, _: review_result(node.site, 2, ReviewState.REJECTED),
        lambda node, _: exam_actions.discard_exam(node.site, 2, []),
    ],
    ids=["held", "rejected", "discarded"],
)
def test_removed_nadir_never_turns_progression_into_stable_disease(treated_node, pacs, remove_nadir, is_accepted):
    node = treated_node
    node.run_until_idle(nadir_images := node.scan_visit("2025-04-23", (4, 2, 2)))
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    if is_accepted:
        review_result(node.site, 3, ReviewState.ACCEPTED)
    node.attempt_deliveries()
    assert "progressive disease" in get_last_report(pacs, "2025-06-18")
    remove_nadir(node, nadir_images)
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion", "needs_review")[-1] == ("needs review", True)
    report = get_last_report(pacs, "2025-06-18")
    assert "Exam 2 of 2025-04-23" in report
    assert any(category in report for category in CATEGORIES) is False
    assert 3 in list_exam_ids_needing_attention(node)

    review_result(node.site, 3, ReviewState.ACCEPTED)
    node.attempt_deliveries()
    assert "stable disease" in get_last_report(pacs, "2025-06-18")


def test_discarded_exam_does_not_affect_exams_received_later(treated_node):
    node = treated_node
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2)))
    exam_actions.discard_exam(node.site, 2, [])
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    assert node.get_volume_fields("suggestion", "needs_review", "flags")[-1] == ("stable disease", False, [])


def test_report_after_incomplete_prior_does_not_claim_first_exam(make_node, pacs):
    node = make_node(listener="quiet_seconds = 0\nincomplete_seconds = 0")
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29")[:-8])
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2)))
    node.attempt_deliveries()
    report = get_last_report(pacs, "2025-04-23")
    assert "It is the first exam" not in report
    assert "First seen" not in report
    assert "Exam 1 of 2025-01-29 is held" in report


def create_row_blanker(role, rows):
    def blank_rows(segmentation):
        image = segmentation.aligned_images[role].with_array(segmentation.aligned_images[role].array.copy())
        image.array[:, rows] = 0
        return replace(segmentation, aligned_images={**segmentation.aligned_images, role: image})

    return blank_rows


def crop_rows(segmentation):
    box = np.s_[0:8, 10:24, 0:24]
    aligned = {role: image.crop(box) for role, image in segmentation.aligned_images.items()}
    masks = {name: getattr(segmentation, name).crop(box) for name in ("brain", "aligned_labels")}
    return replace(segmentation, aligned_images=aligned, **masks)


@pytest.mark.parametrize(
    "reduce_coverage", [create_row_blanker(Role.FLAIR, np.s_[:10]), crop_rows], ids=["FLAIR", "T1Gd"]
)
def test_exam_that_omits_earlier_lesion_site_is_not_evaluable(treated_node, pacs, reduce_coverage):
    node = treated_node
    pacs.stored.clear()
    node.edits["2025-04-23"] = reduce_coverage
    exam = node.run_until_idle(node.scan_visit("2025-04-23"))[1]
    node.attempt_deliveries()
    assert (exam["state"], exam["ce_ml"]) == ("held", None)
    assert "the CE lesion of 3.38 mL in the exam of 2025-01-29 lies outside" in exam["reason"]
    assert [" NO RESULT " in dataset.SeriesDescription for dataset in pacs.stored] == [True]
    row = json.loads(invoke_cli("export", "--json", "--config", node.config).stdout)[1]
    assert (row["suggestion"], row["ce_ml"]) == ("not evaluable", None)
    assert [(finding["code"], finding["severity"]) for finding in row["findings"]] == [
        ("lesion_outside_field_of_view", "error")
    ]
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    assert [(lesion["lesion"], lesion["change"]) for lesion in node.get_volume_fields("lesions")[-1]] == [
        ("L1", "stable")
    ]


def test_coverage_hold_follows_changes_to_earlier_exam(node, pacs):
    pacs.start()
    node.edits["2025-04-23"] = create_row_blanker(Role.T2, np.s_[:10])
    node.run_until_idle(node.scan_visit("2025-04-23"))
    node.attempt_deliveries()
    node.run_until_idle(node.scan_visit("2025-01-29", (3, 2, 2), (3, 14, 14)))
    node.attempt_deliveries()
    assert "RESULT WITHDRAWN" in get_last_report(pacs, "2025-04-23")
    unseen_lesion = next(
        lesion["lesion"] for lesion in node.get_volume_fields("lesions")[0] if lesion["centre_lps"][1] < 0
    )
    relabel_lesion(node.site, 2, unseen_lesion, None)
    node.attempt_deliveries()
    assert [exam["state"] for exam in node.list_exams()] == ["delivered"] * 2
    assert "RESULT WITHDRAWN" not in get_last_report(pacs, "2025-04-23")


def test_new_ne_lesion_is_progression_if_accepted_and_stable_if_removed(treated_node):
    node = treated_node
    add_event(node.site, 1, parse_event(node.list_exams()[0]["date"], "diagnosis", "lower-grade"))
    images = node.scan_visit("2025-04-23", (5, 2, 2))
    node.masks["2025-04-23"][2:6, 2:8, 14:20] = Label.NE
    node.run_until_idle(images)
    assert [(lesion["lesion"], lesion["change"]) for lesion in node.get_volume_fields("ne_lesions")[1]] == [
        ("N1", "stable"),
        ("N2", "new"),
    ]
    assert [
        finding.get("lesion") for finding in node.get_volume_fields("findings")[1] if finding["severity"] == "review"
    ] == ["N2"]
    review_result(node.site, 2, ReviewState.ACCEPTED)
    assert node.get_volume_fields("suggestion")[1] == "progressive disease"
    relabel_lesion(node.site, 2, "N2", None)
    node.run_until_idle()
    assert node.get_volume_fields("ne_ml", "suggestion")[1] == (20.736, "stable disease")


def test_pseudonymised_export_hides_date_and_id_of_missing_exam(treated_node):
    node = treated_node
    node.edits["2025-04-23"] = crop_rows
    node.run_until_idle(node.scan_visit("2025-04-23"))
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    exported = invoke_cli("export", "--pseudonymise", "--json", "--config", node.config).stdout
    assert [row["needs_review"] for row in json.loads(exported)] == [False, False, True]
    assert not any(text in exported for text in ("2025-01-29", "2025-04-23", "Exam 2"))


def test_incomparable_exam_as_possible_nadir_requires_review(treated_node, monkeypatch):
    node, matrices = treated_node, [None, np.eye(4), None]
    monkeypatch.setattr("node.stages.followup.alignment.align_visits", lambda *_: matrices.pop(0))
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2)))
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    assert node.get_volume_fields("suggestion") == ["baseline", "not comparable", "needs review"]


def test_growth_explainable_by_thicker_slices_is_not_reported_as_progression(treated_node, pacs):
    node, grid = treated_node, CUBE_GRID.with_spacing(np.array([6, 3, 3]))
    node.masks["2025-04-23"] = mask = np.zeros(grid.shape, np.uint8)
    mask[:, 20:, :], mask[1:4, 2:7, 2:8] = Label.NE, Label.CE
    node.remeasured_masks["2025-01-29"] = draw_cubes((6, 2, 2))
    node.run_until_idle(flatten_series(create_visit(datetime(2025, 4, 23, 9), volume=create_noise(grid))))
    node.attempt_deliveries()
    assert node.get_volume_fields("ce_from_nadir_percent", "suggestion", "needs_review")[1] == (
        44,
        "needs review",
        True,
    )
    assert [
        finding["code"] for finding in node.get_volume_fields("findings")[1] if finding["severity"] == "review"
    ] == ["protocol_change"]
    assert not any(category in get_last_report(pacs, "2025-04-23") for category in CATEGORIES)


def test_withdrawn_baseline_is_replaced_and_later_categories_need_review(treated_node, pacs):
    node = treated_node
    for exam_date in ("2025-04-23", "2025-06-18"):
        node.run_until_idle(node.scan_visit(exam_date, (6, 2, 2)))
    node.attempt_deliveries()
    exam_actions.discard_exam(node.site, 1, [])
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion") == ["baseline", "needs review"]
    assert "Exam 1 of 2025-01-29 was withdrawn" in get_last_report(pacs, "2025-06-18")


def test_stale_report_is_not_delivered_while_successor_is_delayed(make_node, pacs):
    node = make_node()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2))[:-8])
    add_event(node.site, 1, parse_event(date(2025, 2, 1), "drug", "temozolomide"))
    pacs.start()
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion")[-1] == "needs review"
    assert not any("stable disease" in dataset.to_json() for dataset in pacs.stored if dataset.Modality == "SR")


def test_lesion_that_becomes_new_through_late_prior_needs_review_again(node):
    node.run_until_idle(node.scan_visit("2025-06-18", (6, 2, 2), (4, 12, 14)))
    add_radiotherapy_end(node)
    review_result(node.site, 1, ReviewState.ACCEPTED)
    node.run_until_idle(node.scan_visit("2025-01-29", (6, 2, 2)))
    assert node.get_volume_fields("suggestion", "needs_review")[1] == ("possible new lesion, needs review", True)
    review_result(node.site, 1, ReviewState.ACCEPTED)
    assert node.get_volume_fields("suggestion", "needs_review")[1] == ("progressive disease", False)


def test_coverage_hold_of_rejected_result_ends_when_cause_is_removed(treated_node):
    node = treated_node
    node.edits["2025-04-23"] = crop_rows
    node.run_until_idle(node.scan_visit("2025-04-23"))
    review_result(node.site, 2, ReviewState.REJECTED)
    relabel_lesion(node.site, 1, "L1", None)
    node.run_until_idle()
    review_result(node.site, 2, ReviewState.ACCEPTED)
    assert node.get_volume_fields("exam") == [1, 2]


def test_background_rerun_is_delivered_when_only_volumetric_suggestion_changes(treated_node, pacs):
    node = treated_node
    add_event(node.site, 1, parse_event(date(2025, 1, 1), "diagnosis", "glioblastoma"))
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2)))
    node.attempt_deliveries()
    node.masks["2025-04-23"][:, 14:, :] = Label.NE
    exam_actions.reprocess_cohort(node.site, None, only_outdated=False, send=False)
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion", "volumetric_suggestion")[1] == ("stable disease", "progressive disease")
    assert "progressive disease" in get_last_report(pacs, "2025-04-23")
