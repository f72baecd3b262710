import io
import json
from datetime import date

import pandas as pd
import pytest

from pipelines.imaging.nifti import read_nifti
from tests.node.conftest import add_radiotherapy_end
from tests.support.environment import invoke_cli

FORMULA_ID = "=1+1"


@pytest.fixture
def run_export(node):
    baseline = node.scan_visit("2025-01-29", (4, 2, 2), PatientID=FORMULA_ID)
    node.run_until_idle(baseline + node.scan_visit("2025-04-23", (5, 2, 2), PatientID=FORMULA_ID))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-06-18", PatientID="007")[:8])

    def invoke_export(*options):
        result = invoke_cli("export", *options, "--config", node.config)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return invoke_export


def test_export_writes_same_values_to_csv_and_parquet_and_leaves_missing_blank(run_export, tmp_path):
    csv = pd.read_csv(io.StringIO(run_export()), dtype={"patient_id": str})
    run_export("--out", tmp_path / "cohort.parquet")
    parquet = pd.read_parquet(tmp_path / "cohort.parquet")
    assert (csv.patient_id.tolist(), parquet.patient_id.tolist()) == (
        [f"'{FORMULA_ID}"] * 2 + ["007"],
        [FORMULA_ID, FORMULA_ID, "007"],
    )
    for table in (csv, parquet):
        assert table.ce_ml.fillna(-1).tolist() == [1.728, 3.375, -1]
        assert table.suggestion.tolist() == ["baseline", "progressive disease", "not evaluable"]
        assert (table.review[0], table.model[0], table.state[2]) == ("unreviewed", "drawn", "held")
    lesions = json.loads(run_export("--rows", "lesions", "--json", "--patient", FORMULA_ID))
    assert [(row["lesion"], row["change"], row["previous_ml"]) for row in lesions] == [
        ("L1", "first seen", None), ("L1", "grown", 1.728)
    ]  # fmt: skip


def test_pseudonymised_export_keeps_date_intervals_and_omits_identifiers(run_export, node, tmp_path):
    text = run_export("--pseudonymise", "--json", "--images", tmp_path / "raw")
    first, second, other_patient = json.loads(text)
    text += (tmp_path / "raw" / "cases.csv").read_text() + run_export("--pseudonymise", "--rows", "lesions")
    identifiers = [FORMULA_ID, '"007"', "2025-04-23", *node.get_volume_fields("study_instance_uid", patient=FORMULA_ID)]
    identifiers.append(node.get_volume_fields("lesions", patient=FORMULA_ID)[0][0]["tracking_uid"])
    assert [identifier for identifier in identifiers if identifier in text] == []
    assert first["patient_id"] == second["patient_id"] != other_patient["patient_id"]
    assert (date.fromisoformat(second["date"]) - date.fromisoformat(first["date"])).days == 84
    assert (first["date"] < "2025-01-29", first["date"] in second["suggestion_reason"]) == (True, True)
    assert first["patient_id"] not in run_export("--pseudonymise", "--project", "another")
    assert json.loads((tmp_path / "raw" / "dataset.json").read_text())["numTraining"] == 2
    labels = read_nifti(tmp_path / "raw/labelsTr/case_00002.nii.gz")
    image = read_nifti(tmp_path / "raw/imagesTr/case_00002_0003.nii.gz")
    assert ((labels.array == 2).sum(), labels.grid.matches(image.grid)) == (125, True)


@pytest.mark.parametrize(
    ("command", "required_option"),
    [
        ("export --issuer North", "--patient"),
        ("export --accepted", "--images"),
        ("reprocess --all --issuer North", "--patient"),
        ("audit --issuer North", "--patient"),
    ],
)
def test_filter_option_is_rejected_without_its_required_option(node, command, required_option):
    result = invoke_cli(*command.split(), "--config", node.config)
    assert (result.exit_code, f"It requires {required_option}" in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["cohort.csv", "cohort.parquet"])
def test_export_overwrites_only_earlier_export(node, tmp_path, name):
    command = "export", "--out", tmp_path / name, "--config", node.config
    (tmp_path / name).touch()
    assert [invoke_cli(*command, "--rows", rows).exit_code for rows in ("exams", "lesions", "exams")] == [0, 0, 0]
    extension = name.partition(".")[2]
    annotated = getattr(pd, f"read_{extension}")(tmp_path / name).assign(notes="")
    getattr(annotated, f"to_{extension}")(tmp_path / name, index=False)
    for content in ((tmp_path / name).read_bytes(), b"patient_id,date,event\n", b"\xff\xfe"):
        (tmp_path / name).write_bytes(content)
        assert (invoke_cli(*command).exit_code, (tmp_path / name).read_bytes()) == (2, content)
