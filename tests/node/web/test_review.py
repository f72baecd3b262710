"""Tests of review and correction through the API."""

import json

import nibabel
import numpy as np
import pydicom
import pytest

from db.states import ReviewState
from node.outputs.uids import generate_uid
from node.review.decisions import review_result
from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.response.rules import Category
from tests.node.conftest import add_radiotherapy_end
from tests.support import readers
from tests.support.environment import VENV_BIN, run_glionode, run_program
from tests.support.images import save_images
from tests.support.stepped import CUBE_GRID, draw_cubes


def post_decision(client, path, decision):
    return client.post(f"/api/{path}/review", json={"decision": decision})


def test_new_lesion_is_progression_when_accepted_and_excluded_when_rejected(served, client, pacs):
    reviewer = client("reviewer")
    assert served.get_volume_fields("suggestion")[1] == "possible new lesion, needs review"
    assert [exam["exam"] for exam in reviewer.get("/api/exams?needs_person=true").json()["items"]] == [2]
    assert post_decision(reviewer, "results/2", "accepted").json()["reviewer"] == "reviewer"
    served.attempt_deliveries()
    assert (served.get_volume_fields("suggestion")[1], "progressive disease" in pacs.stored[-1].to_json()) == (
        "progressive disease",
        True,
    )
    assert reviewer.get("/api/exams?needs_person=true").json()["items"] == []
    post_decision(reviewer, "results/2", "rejected")
    assert (served.get_volume_fields("exam"), reviewer.get("/api/volumes").json()["items"][1]["ce_ml"]) == ([1], None)


def test_rejection_removes_nadir_and_updates_pacs(make_node, pacs):
    node = make_node(objects='["summary"]')
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2)))
    node.run_until_idle(node.scan_visit("2025-06-18", (5, 2, 2)))
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion")[-1] == "progressive disease"
    review_result(node.site, 2, ReviewState.REJECTED)
    node.attempt_deliveries()
    assert node.get_volume_fields("suggestion") == ["baseline", "needs review"]
    assert sorted((dataset.StudyDate, "REJECTED" in dataset.SeriesDescription) for dataset in pacs.stored[3:]) == [
        ("20250423", True), ("20250618", False)
    ]  # fmt: skip


def test_stale_request_cannot_override_another_readers_rejection(served, client):
    first, second = client("reviewer"), client("admin")
    first.post("/api/results/2/lesions/L2", json={"label": "none"})
    served.run_until_idle()
    stale = {"review_token": first.get("/api/exams/2").json()["review_token"]}
    assert post_decision(second, "results/3", "rejected").status_code == 200
    requests = {"review": {"decision": "accepted"}, "undo": None}
    for reader, params in ((first, stale), (first, {}), (second, stale)):
        for action, body in requests.items():
            response = reader.post(f"/api/results/3/{action}", json=body, params=params)
            assert (response.status_code, "admin has rejected" in response.json()["detail"]) == (409, True)
    exam = first.get("/api/exams/2").json()
    assert (exam["result"], exam["review"]) == (3, "rejected")
    current = {"review_token": exam["review_token"]}
    assert first.post("/api/results/3/review", json=requests["review"], params=current).json()["review"] == "accepted"


def test_after_review_release_sends_nothing_before_acceptance(make_node, pacs):
    node = make_node(top='release = "after-review"')
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    node.attempt_deliveries()
    assert (pacs.offered_uids, run_glionode("resend", "1", "--config", node.config).returncode) == ([], 3)
    review_result(node.site, 1, ReviewState.ACCEPTED)
    node.attempt_deliveries()
    assert [dataset.Modality for dataset in pacs.stored] == ["SEG", "SR"]


@pytest.mark.parametrize(
    ("label", "ne_ml", "suggestion"), [("none", 20.736, "stable disease"), ("NE", 22.464, Category.GRADE_UNKNOWN)]
)
def test_relabel_lesion_creates_result_that_reruns_preserve(served, client, pacs, tmp_path, label, ne_ml, suggestion):
    reviewer, (old_seg, old_report) = client("reviewer"), pacs.stored[-2:]
    result = reviewer.post("/api/results/2/lesions/L2", json={"label": label}).json()
    assert (result["result"], result["author"], result["ce_ml"], result["ne_ml"]) == (3, "reviewer", 3.375, ne_ml)
    assert post_decision(reviewer, "results/2", "accepted").status_code == 409
    served.attempt_deliveries()
    seg, report = pacs.stored[-2:]
    assert seg.SourceInstanceSequence[0].ReferencedSOPInstanceUID == old_seg.SOPInstanceUID
    assert old_report.SOPInstanceUID in report.PredecessorDocumentsSequence[0].to_json()
    seg.save_as(tmp_path / "seg.dcm", enforce_file_format=True)
    assert readers.list_dciodvfy_errors(tmp_path / "seg.dcm") == []
    mask = readers.read_dcmqi_masks(tmp_path / "seg.dcm", tmp_path / "masks")["CE"]
    assert mask.get_nonzero_ml() == pytest.approx(3.375)

    assert reviewer.post("/api/exams/2/rerun").status_code == 409
    served.weights = "1"
    served.run_until_idle(served.scan_visit("2025-06-18", (5, 2, 2)))
    assert served.get_volume_fields("ce_ml", "is_corrected", "suggestion")[1:] == [
        (3.375, True, suggestion),
        (3.375, False, "stable disease"),
    ]
    assert "from another model or other sequences was kept" in " ".join(served.get_volume_fields("flags")[2])
    assert reviewer.post("/api/results/3/undo").json()["ce_ml"] == 5.103
    served.run_until_idle()  # the restored mask is the old model's, so the exam is rerun
    assert served.get_volume_fields("is_corrected", "model_fingerprint") == [(False, "drawn:111111111111")] * 3


def upload_mask(client, path):
    return client.post("/api/results/2/proposals", content=path.read_bytes())


def test_nifti_proposal_in_any_axis_order_applies_only_when_accepted(served, client, tmp_path):
    reviewer, mask = client("reviewer"), Volume(draw_cubes((3, 2, 2)), CUBE_GRID)
    write_nifti(mask.crop(np.s_[0:8, 1:24, 0:24]).reorient(-AXIAL_LPS[:, ::-1]), tmp_path / "mask.nii.gz")
    proposal = upload_mask(reviewer, tmp_path / "mask.nii.gz").json()
    assert proposal["volumes"][0] == {"label": "CE", "before_ml": 5.103, "after_ml": 0.729}
    assert served.get_volume_fields("ce_ml")[1] == 5.103
    assert post_decision(reviewer, "proposals/1", "accepted").json()["review"] == "accepted"
    assert post_decision(reviewer, "proposals/1", "accepted").status_code == 409
    served.run_until_idle()
    assert served.get_volume_fields("ce_ml", "suggestion")[1] == (0.729, "preliminary partial response")
    (tmp_path / "back.nii.gz").write_bytes(reviewer.get("/api/results/3/files/labels.nii.gz").content)
    assert np.array_equal(np.asarray(nibabel.load(tmp_path / "back.nii.gz").dataobj).T, mask.array)


def test_proposal_rejects_mismatched_mask_with_cause(served, client, tmp_path):
    reviewer, array = client("reviewer"), draw_cubes((3, 2, 2))
    shifted_grid, finer_grid = (
        Grid(CUBE_GRID.shape, CUBE_GRID.affine + np.outer([1, 0, 0, 0], [0, 0, 0, 1])),
        CUBE_GRID.with_spacing(np.array([3, 3, 2.99])),
    )
    masks = {
        "this exam's voxels": Volume(array, shifted_grid),
        "lie on this exam": Volume(array, Grid(finer_grid.shape, finer_grid.affine * [1, 1.1, 1, 1])),
        "holds the value 4": Volume(array * 2, CUBE_GRID),
        "nothing to correct": Volume(served.masks["2025-04-23"], CUBE_GRID),
    }
    for cause, mask in masks.items():
        write_nifti(mask, tmp_path / "mask.nii")
        assert cause in upload_mask(reviewer, tmp_path / "mask.nii").json()["detail"]
    (tmp_path / "other.dcm").write_bytes(reviewer.get("/api/results/1/files/seg.dcm").content)
    assert "another study or series" in upload_mask(reviewer, tmp_path / "other.dcm").json()["detail"]
    assert "cannot be read as NIfTI" in upload_mask(reviewer, served.config).json()["detail"]
    assert reviewer.get("/api/exams/2").json()["proposals"] == []


def test_received_dcmqi_seg_becomes_proposal(served, client, pacs, tmp_path):
    reviewer, node_seg = client("reviewer"), pacs.stored[-2]
    source_uid = node_seg.ReferencedSeriesSequence[0].SeriesInstanceUID
    stored = map(pydicom.dcmread, served.site.storage.root.glob("images/*/*"))
    save_images([image for image in stored if image.SeriesInstanceUID == source_uid], tmp_path / "t1c")
    write_nifti(Volume(draw_cubes((4, 2, 2)), CUBE_GRID), tmp_path / "edited.nii")
    tissue = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}
    segment = dict.fromkeys(("SegmentedPropertyCategoryCodeSequence", "SegmentedPropertyTypeCodeSequence"), tissue)
    segments = [
        segment | {"labelID": value, "SegmentLabel": name, "SegmentDescription": name, "SegmentAlgorithmType": "MANUAL"}
        for value, name in ((1, "NE"), (2, "CE"))
    ]
    (tmp_path / "meta.json").write_text(json.dumps({"segmentAttributes": [segments], "ContentCreatorName": "Reader"}))
    options = "--inputImageList edited.nii --inputDICOMDirectory t1c --inputMetadata meta.json --outputDICOM seg.dcm"
    assert run_program(VENV_BIN / "itkimage2segimage", *options.split(), cwd=tmp_path).returncode == 0
    partial = pydicom.dcmread(tmp_path / "seg.dcm")
    partial.SegmentSequence = [item for item in partial.SegmentSequence if item.SegmentLabel == "CE"]
    partial.save_as(tmp_path / "partial.dcm")
    assert "The SEG has no segment NE" in upload_mask(reviewer, tmp_path / "partial.dcm").json()["detail"]
    foreign_seg = pydicom.dcmread(tmp_path / "seg.dcm")
    foreign_seg.PatientID, foreign_seg.SOPInstanceUID = "P2", generate_uid()
    served.run_until_idle([node_seg, foreign_seg, pydicom.dcmread(tmp_path / "seg.dcm")])
    exam = reviewer.get("/api/exams/2").json()
    proposals = {item["problem"]: item["proposal"] for item in exam["proposals"]}
    assert (exam["ce_ml"], exam["needs"], sorted(proposals)) == (
        5.103,
        "check proposed mask",
        ["", "The SEG names another patient."],
    )
    result = post_decision(reviewer, f"proposals/{proposals['']}", "accepted").json()
    assert (result["ce_ml"], result["ne_ml"]) == (1.728, 20.736)


def test_api_paginates_tables_and_replaces_events(served, client):
    reviewer = client("reviewer")
    first = reviewer.get("/api/lesions", params={"limit": 1}).json()
    second = reviewer.get("/api/lesions", params={"after": first["next"]}).json()
    assert ([row["lesion"] for row in first["items"] + second["items"]], second["next"]) == (["L1", "L1", "L2"], None)
    assert reviewer.put("/api/patients/1/events/1", json={"date": "2025-04-23", "event": "baseline"}).status_code == 200
    patient = reviewer.get("/api/patients/1").json()
    assert [row["suggestion"] for row in patient["volumes"]] == ["not assessed", "baseline"]
    assert "enhancing tumour 5.10 mL (+51.2 % since 2025-01-29)" in patient["sentence"]
    assert reviewer.get("/api/exams/2/summary.pdf").content.startswith(b"%PDF")


def test_api_conforms_to_openapi_document(served, client, tmp_path):
    admin = client("admin")
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
    )
    completed = run_program(
        *(VENV_BIN / "schemathesis", "run", f"{admin.base_url}/api/openapi.json", "--checks", checks, "--seed", 1),
        *("--header", f"Authorization: {admin.headers['Authorization']}", "--max-examples", 6, "--no-color"),
        *("--phases", "examples,fuzzing", "--exclude-path-regex", "summary.pdf|curves.svg"),
        cwd=tmp_path,
    )
    assert (completed.returncode, "Tested: 2" in completed.stdout or "Tested: 3" in completed.stdout) == (0, True), (
        completed.stdout
    )


def test_proposal_survives_edit_and_unverifiable_seg_does_not_block_ingest(served, client, pacs, tmp_path):
    reviewer, seg = client("reviewer"), pacs.stored[0]
    write_nifti(Volume(draw_cubes((3, 2, 2)), CUBE_GRID), tmp_path / "mask.nii")
    upload_mask(reviewer, tmp_path / "mask.nii")
    reviewer.post("/api/results/2/lesions/L2", json={"label": "none"})
    assert reviewer.get("/api/exams/2").json()["proposals"][0]["volumes"][0]["before_ml"] == 3.375
    assert post_decision(reviewer, "proposals/1", "accepted").json()["ce_ml"] == 0.729
    served.run_until_idle()
    (served.get_volume_fields("folder")[0] / "seg.dcm").unlink()
    seg.SOPInstanceUID = generate_uid()
    assert served.run_until_idle([seg, *served.scan_visit("2025-05-01", PatientID="P2")])[-1]["state"] == "ready"
