import json

import numpy as np
import pytest
from fill_voids import fill

from node.cli.console import archive_previous_outputs
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.research.cases import Dataset
from pipelines.research.synthesis.run import create_exam_arrays, create_synthetic_case
from pipelines.research.synthesis.surgery import CavityContent, insert_cavity
from pipelines.vocabulary import Label
from tests.support.cases import create_labels, create_volume, write_cases
from tests.support.environment import get_public_data, invoke_cli, run_glionode


@pytest.mark.slow
def test_evaluate_scores_file_pair_and_rejects_unknown_label(tmp_path):
    for name, spec in (("reference", "c5"), ("predicted", "c7"), ("brats", "RC:c5")):
        write_nifti(create_labels(spec), tmp_path / f"{name}.nii.gz")
    scores = json.loads(run_glionode("evaluate", "reference.nii.gz", "predicted.nii.gz", "--json", cwd=tmp_path).stdout)
    assert [scores["CE"][key] for key in ("dice", "hd95", "error_ml")] == [0.8, 2, 0]
    assert scores["NE"]["is_empty"]
    rejected = run_glionode("evaluate", "brats.nii.gz", "predicted.nii.gz", cwd=tmp_path)
    assert (rejected.returncode, "holds label 4" in rejected.stderr) == (3, True)


@pytest.mark.slow
def test_evaluate_compares_two_models_with_size_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (write_cases(tmp_path / "cases", 7) / "cases.tsv").unlink()
    for path in tmp_path.glob("cases/*/seg.nii.gz"):
        labels = np.array([0, 0, 1, 0, 2], np.uint8)[read_nifti(path).array]
        write_nifti(create_volume(np.roll(labels, 2, 0)), tmp_path / "worse" / f"{path.parent.name}.nii.gz")
        labels[0, 0, :3] = 2
        write_nifti(create_volume(labels), tmp_path / "better" / f"{path.parent.name}.nii.gz")
    options = "--against worse --sweep 5 --reference-labels brats2021 --out scores --json"
    report = json.loads(invoke_cli("evaluate", "cases", "better", *options.split()).stdout)
    ce = {
        name: next(row for row in report[name] if row["region"] == "CE over 1 mL")
        for name in ("summary", "sweep", "comparison")
    }
    assert 0.99 < ce["summary"]["median_dice_low"] <= ce["summary"]["median_dice"] < ce["sweep"]["median_dice"] == 1
    assert (ce["comparison"]["signed_rank_p"], ce["comparison"]["rank_sum_p"] < 0.003) == (round(2 / 2**7, 4), True)
    assert {"cases.csv", "summary.csv", "sweep.csv", "dice.png"} <= {
        path.name for path in (tmp_path / "scores").iterdir()
    }


@pytest.fixture
def run_evaluate(tmp_path, monkeypatch):
    """Run `evaluate` on the cases a and b. The prediction matches a and misses b."""
    monkeypatch.chdir(tmp_path)
    for name, spec in {"cases/a": "c5", "cases/b": "c5", "predicted/a": "c5", "predicted/b": ""}.items():
        write_nifti(create_labels(spec), tmp_path / f"{name}.nii.gz")
    return lambda *options: invoke_cli("evaluate", "cases", "predicted", "--json", *options)


def test_evaluate_overwrites_scores_but_not_case_tables(run_evaluate, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "cases.csv").write_text("case\na\n")
    assert [run_evaluate("--out", output).exit_code for output in ("other", "cases", "predicted")] == [2, 2, 2]
    assert [path.read_text() for path in tmp_path.glob("*/cases.csv")] == ["case\na\n"]
    assert [run_evaluate("--out", "scores").exit_code for _ in range(2)] == [0, 0]


def test_evaluate_scores_training_cases_only_on_request(run_evaluate, tmp_path):
    (tmp_path / "cases" / "cases.csv").write_text("case,split\na,training\nb,validation\n")
    result = run_evaluate()
    assert (list(json.loads(result.stdout)["cases"]), "--all-cases" in result.stderr) == (["b"], True)
    assert list(json.loads(run_evaluate("--all-cases").stdout)["cases"]) == ["a", "b"]


@pytest.mark.parametrize(
    "description",
    [
        {"labels": {"background": 0, "enhancing": 1, "edema": 2}},
        {"labels": {"background": 0, "whole tumor": [1, 2], "enhancing": [1]}, "regions_class_order": [2, 1]},
    ],
)
def test_evaluate_reads_prediction_labels_from_dataset_json(run_evaluate, tmp_path, description):
    write_nifti(create_labels("c5", 1), tmp_path / "predicted" / "a.nii.gz")
    (tmp_path / "predicted" / "dataset.json").write_text(json.dumps(description))
    reports = (json.loads(run_evaluate(*options).stdout) for options in ([], ["--prediction-labels", "glionode"]))
    assert [report["cases"]["a"]["CE"]["dice"] for report in reports] == [1, 0]


def test_evaluate_ignores_unknown_label_names_and_archived_outputs(run_evaluate, tmp_path):
    before = run_evaluate().stdout
    (tmp_path / "predicted" / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "thing": 1}}))
    for directory in [path for path in tmp_path.iterdir() if path.is_dir()]:
        write_nifti(create_labels("c5", 1), directory / "old-seg.nii.gz")
        archive_previous_outputs([directory / "old-seg.nii.gz"])
    after = run_evaluate()
    assert (after.stdout, "read as glionode" in after.stderr) == (before, True)


def test_summary_counts_missed_tumour_as_without_hd95(run_evaluate):
    row = json.loads(run_evaluate().stdout)["summary"][0]
    assert (row["region"], row["mean_hd95"], row["without_hd95"]) == ("CE", 0, 1)


@pytest.mark.slow
def test_evaluate_measures_labels_in_cavity_of_real_brain(tmp_path):
    dataset = Dataset.from_directory(get_public_data("glioma"))
    case, rng = dataset.read_case(dataset.validation_cases[2]), np.random.default_rng(0)
    exam = create_exam_arrays(case, fill(case.nonzero_mask) > 0)
    patch = exam.to_patch(rng)
    insert_cavity(
        patch,
        patch.space.generate_blob(np.argwhere(case.labels.array == Label.CE).mean(axis=0), 14),
        CavityContent((1.2, 1.2), (1, 1), (1, 1)),
    )
    cavity_mask = exam.labels == Label.CAVITY
    postoperative = create_synthetic_case(exam, case)
    exam.labels[exam.labels > Label.CE] = 0  # shared with `postoperative`, whose reference then has no cavity
    for name, volume in (postoperative.images | {"seg": postoperative.labels}).items():
        write_nifti(volume, tmp_path / "cases" / "a" / f"{name}.nii.gz")
    write_nifti(case.labels.with_array(cavity_mask.astype(np.uint8)), tmp_path / "predicted" / "a.nii.gz")
    scores = json.loads(invoke_cli("evaluate", tmp_path / "cases", tmp_path / "predicted", "--json").stdout)["cavities"]
    assert scores["over_1_ml"]["count"] == 1
    assert scores["most_labelled_ml"] == pytest.approx(cavity_mask.sum() / 1000, rel=0.1)
