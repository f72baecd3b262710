"""Comparison of a patient's exams over time, through the node's workflows."""

import io
import json

import numpy as np
import pandas as pd
import pydicom
import pytest
from matplotlib.path import Path as PolygonPath

from db.states import ReviewState
from db.tables import Exam
from node.records.views.listings import list_audit_rows
from node.review import exam_actions, merges
from pipelines.errors import UnusableInputError
from pipelines.provenance import ModelIdentity
from tests.node.conftest import add_radiotherapy_end
from tests.support import readers
from tests.support.environment import find_debian_program, invoke_cli, run_program
from tests.support.stepped import CUBE_GRID

ALL_OUTPUT_KINDS = '["seg", "sr", "summary", "contours", "pdf", "rtstruct"]'


def list_reports(pacs):
    return [dataset for dataset in pacs.stored if dataset.Modality == "SR"]


def test_outputs_are_valid_and_report_identical_measurements(make_node, pacs, tmp_path):
    node = make_node(objects=ALL_OUTPUT_KINDS)
    identity = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Prüfung^$x^2$", "IssuerOfPatientID": "North"}
    node.run_until_idle(node.scan_visit("2025-01-29", (4, 2, 2), (2, 12, 2), **identity))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2), (2, 12, 18), **identity))
    pacs.start()
    assert (node.attempt_deliveries(), [exam["state"] for exam in node.list_exams()]) == ([], ["delivered"] * 2)
    sent = {dataset.SeriesNumber: dataset for dataset in pacs.stored if dataset.StudyDate == "20250423"}
    assert sorted(sent) == [9001, 9002, 9003, 9004, 9005, 9006]
    for series_number, dataset in sent.items():
        dataset.save_as(tmp_path / f"{series_number}.dcm", enforce_file_format=True)
        assert (dataset.PatientName, dataset.IssuerOfPatientID) == ("Prüfung^$x^2$", "North")
        assert readers.list_dciodvfy_errors(tmp_path / f"{series_number}.dcm") == []
    report = tmp_path / "9002.dcm"
    assert readers.list_dsrdump_errors(report) + readers.list_pixelmed_errors(report) == []

    ((ce_ml, ne_ml, percent, suggestion, lesions),) = node.get_volume_fields(
        "ce_ml", "ne_ml", "ce_from_nadir_percent", "suggestion", "lesions"
    )[1:]
    assert (ce_ml, percent, suggestion) == (3.591, 84.7, "progressive disease")
    assert [(lesion["lesion"], lesion["side"], lesion["change"]) for lesion in lesions] == [
        ("L1", "right", "grown"), ("L3", "left", "new"), ("L2", None, "gone")
    ]  # fmt: skip
    assert readers.read_dcmqi_volumes(report, tmp_path) == {"CE": ce_ml, "NE": ne_ml, "L1": 3.375, "L3": 0.216}
    masks = readers.read_dcmqi_masks(tmp_path / "9001.dcm", tmp_path / "masks")
    assert masks["CE"].get_nonzero_ml() == pytest.approx(ce_ml)
    dump_text = run_program(find_debian_program("dsrdump"), "+Pl", report, errors="replace").stdout
    for text in ('"84.7"', "progressive disease", "2025-01-29: CE 1.94 mL", "L2 has gone", lesions[0]["tracking_uid"]):
        assert text in dump_text
    (tmp_path / "page.pdf").write_bytes(sent[9005].EncapsulatedDocument)
    page = run_program(find_debian_program("pdftotext"), tmp_path / "page.pdf", "-").stdout
    for text in ("3.59 mL", "+84.7 %", "Progressive disease", "Prüfung $x 2$", "Mind this.", "research use"):
        assert text in page

    centres, contour_mask = np.argwhere(np.ones(CUBE_GRID.shape[1:])), np.zeros(CUBE_GRID.shape, bool)
    for contour in sent[9006].ROIContourSequence[0].ContourSequence:
        points = CUBE_GRID.to_index(np.reshape(contour.ContourData, (-1, 3)).astype(float))
        contour_mask[round(points[0, 0])] ^= (
            PolygonPath(points[:, 1:]).contains_points(centres).reshape(CUBE_GRID.shape[1:])
        )
    assert np.array_equal(contour_mask, node.masks["2025-04-23"] == 2)


def test_destination_that_refuses_seg_receives_captures(make_node, pacs):
    node = make_node(objects='["SEG", "summary", "contours"]')
    pacs.start(refused_class=pydicom.uid.SegmentationStorage)
    node.run_until_idle(node.scan_visit("2025-01-29", (4, 2, 2)))
    node.attempt_deliveries()
    assert {dataset.SeriesNumber for dataset in pacs.stored} == {9003, 9004}
    contour_masks = [
        (dataset.pixel_array == (255, 150, 0)).all(axis=-1)[:-22]
        for dataset in pacs.stored
        if dataset.SeriesNumber == 9004
    ]
    columns = np.flatnonzero(np.any(contour_masks, axis=(0, 1)))
    assert (sum(mask.any() for mask in contour_masks), columns.min(), columns[columns < 144].max()) == (4, 12, 35)


@pytest.fixture
def two_visit_node(node, pacs):
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    node.attempt_deliveries()
    return node


def accept_result(node, exam_id):
    with node.site.database.begin_write() as session:
        session.get_one(Exam, exam_id).result.review = ReviewState.ACCEPTED
        session.get_one(Exam, exam_id).patient.schedule_comparison()


def test_late_prior_changes_later_assessment_and_reissues_report(two_visit_node, pacs):
    node = two_visit_node
    assert node.get_volume_fields("suggestion") == ["baseline", "stable disease"]
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2)))
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion") == ["baseline", "stable disease", "progressive disease"]
    old, new = (dataset for dataset in list_reports(pacs) if dataset.StudyDate == "20250618")
    assert old.SOPInstanceUID in str(new.PredecessorDocumentsSequence[0].to_json())
    assert " v1 " in old.SeriesDescription
    assert " v2 " in new.SeriesDescription
    assert (node.job_count, len(pacs.stored) - len(list_reports(pacs))) == (3, 3)
    with node.site.database.begin_read() as session:
        versions = [(row.version, row.content["suggestion"]) for row in session.get_one(Exam, 2).assessments]
    assert versions == [(1, "stable disease"), (2, "progressive disease")]
    accept_result(node, 2)
    node.attempt_deliveries()
    assert len(list_reports(pacs)) == 4


def test_new_model_reruns_priors_without_delivering_them(two_visit_node, pacs):
    node, stored_count = two_visit_node, len(pacs.stored)
    (uid,) = {lesions[0]["tracking_uid"] for lesions in node.get_volume_fields("lesions")}
    node.weights = "1"
    node.receive_images(node.scan_visit("2025-08-13", (6, 2, 2)))
    node.run_task(*node.take_due_tasks())
    assert node.get_volume_fields("suggestion", "ce_from_previous_ml")[-1] == ("not comparable", None)
    node.attempt_deliveries()
    assert (node.job_count, set(node.get_volume_fields("model_fingerprint"))) == (5, {"drawn:111111111111"})
    assert (node.get_volume_fields("suggestion")[-1], len(pacs.stored) - stored_count) == ("progressive disease", 2)
    assert {lesions[0]["tracking_uid"] for lesions in node.get_volume_fields("lesions")} == {uid}


def test_cohort_reprocessing_delivers_nothing_until_resend(two_visit_node, pacs):
    assert "2 exams are due" in invoke_cli("reprocess", "--patient", "P1", "--config", two_visit_node.config).stderr
    two_visit_node.attempt_deliveries()
    assert (two_visit_node.job_count, len(pacs.stored)) == (4, 4)
    exam_actions.resend_exam(two_visit_node.site, 2)
    two_visit_node.attempt_deliveries()
    assert [dataset.Modality for dataset in pacs.stored[4:]] == ["SEG", "SR"]


def test_exams_that_fail_alignment_are_not_comparable(two_visit_node, monkeypatch):
    monkeypatch.setattr("node.stages.followup.alignment.align_visits", lambda *_: None)
    two_visit_node.run_until_idle(two_visit_node.scan_visit("2025-08-13", (6, 2, 2)))
    assert two_visit_node.get_volume_fields("suggestion", "ce_from_baseline_ml")[-1] == ("not comparable", None)


def test_merge_joins_histories_until_unmerge(two_visit_node):
    node = two_visit_node
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2), PatientID="TEMP", PatientSex="F"))
    merges.merge_patients(node.site, ("TEMP", None), ("P1", None), force=False)
    node.run_until_idle(node.scan_visit("2025-08-13", (5, 2, 2), PatientID="TEMP"))
    assert node.get_volume_fields("exam") == node.get_volume_fields("exam", patient="TEMP") == [1, 3, 2, 4]
    assert node.get_volume_fields("suggestion")[2] == "progressive disease"
    with pytest.raises(UnusableInputError, match="one patient already"):
        merges.merge_patients(node.site, ("P1", None), ("TEMP", None), force=False)
    assert invoke_cli("patients", "unmerge", "TEMP", "--config", node.config).exit_code == 0
    node.run_until_idle(node.scan_visit("2025-01-02", PatientID="OTHER", PatientSex="M"))
    assert node.get_volume_fields("suggestion") == ["baseline", "stable disease"]
    assert node.get_volume_fields("exam", patient="TEMP") == [3, 4]
    with pytest.raises(UnusableInputError, match="differ in sex"):
        merges.merge_patients(node.site, ("OTHER", None), ("TEMP", None), force=False)
    with node.site.database.begin_read() as session:
        audit_rows = list_audit_rows(session, merges.find_patient(session, "TEMP", None), 9, None)
    assert [row["action"] for row in audit_rows] == ["unmerge", "merge"]


def test_volumes_command_writes_table_csv_json_and_plot(two_visit_node, tmp_path):
    options = "P1", "--config", two_visit_node.config
    table = invoke_cli("volumes", *options, "--plot", tmp_path / "curves.svg").stdout
    assert table.splitlines()[3].split()[:6] == ["2025-06-18", "2", "3.38", "+0.0", "+0.0", "+0.0"]
    assert "End of radiotherapy" in (tmp_path / "curves.svg").read_text()
    rows = pd.read_csv(io.StringIO(invoke_cli("volumes", *options, "--csv").stdout))
    assert (rows.ce_from_previous_ml.isna().tolist(), rows.core_ml.isna().all()) == ([True, False], True)
    assert json.loads(invoke_cli("volumes", *options, "--json").stdout)[1]["baseline_date"] == "2025-01-29"


def test_background_rerun_keeps_acceptance_and_is_delivered_on_contradiction(two_visit_node, pacs):
    accept_result(node := two_visit_node, 2)
    exam_actions.reprocess_cohort(node.site, None, only_outdated=False, send=False)
    node.attempt_deliveries()
    assert (node.get_volume_fields("review"), len(pacs.stored)) == (["unreviewed", "accepted"], 4)
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2)))
    node.attempt_deliveries()
    assert (
        "progressive disease"
        in [dataset for dataset in list_reports(pacs) if dataset.StudyDate == "20250618"][-1].to_json()
    )


def test_alignment_merges_frames_that_one_exam_aligns_with(two_visit_node, monkeypatch):
    matrices = [None, None, np.eye(4), np.eye(4)]
    monkeypatch.setattr("node.stages.followup.alignment.align_visits", lambda *_: matrices.pop(0))
    for exam_date in ("2025-08-13", "2025-10-13"):
        two_visit_node.run_until_idle(two_visit_node.scan_visit(exam_date, (5, 2, 2)))
    assert two_visit_node.get_volume_fields("suggestion")[1:] == ["stable disease"] * 3


def test_comparison_flags_change_of_brain_extractor(make_node):
    node = make_node()
    for exam_date, name in {"2025-01-29": "deepbet", "2025-04-29": "deepbet", "2025-07-29": "hd-bet"}.items():
        node.brain_model = {"brain": ModelIdentity(name, "0" * 64)}
        node.run_until_idle(node.scan_visit(exam_date, (5, 2, 2)))
    flags_by_exam = node.get_volume_fields("flags")
    assert ["skull-stripped by different models" in " ".join(flags) for flags in flags_by_exam] == [False, False, True]
