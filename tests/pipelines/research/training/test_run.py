import json
import shutil
from dataclasses import replace

import pytest
import torch

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.inference.engine import Model
from pipelines.inference.manifest import read_manifest
from pipelines.inference.pickles import read_checkpoint
from pipelines.research.options import TrainingOptions
from pipelines.research.training import fit, run
from pipelines.research.training.architectures import PRESETS, Schedule
from pipelines.research.training.patches import Batch
from pipelines.research.training.run import TrainingRun
from pipelines.vocabulary import Label, Role
from tests.support.cases import write_cases
from tests.support.environment import ROOT, invoke_cli

TINY_OPTIONS = TrainingOptions(size="tiny", surgery=False, device="cpu")
COMPACT_DIRECTORY, WEIGHTS_PATH = ROOT / "pipelines" / "models" / "compact", "fold_all/checkpoint_final.pth"


@pytest.fixture(autouse=True)
def small_compact_presets(monkeypatch):
    """The test cases measure 32 mm, so whole-brain tiles and large patches would hold only padding."""
    for size in ("tiny", "full"):
        schedule = Schedule((Batch(2, (32, 32, 32)) if size == "tiny" else Batch(1, (32, 32, 32), is_paired=True),), 1)
        preset = replace(PRESETS["compact", size], tile_shape=(32, 32, 32), cpu_schedule=schedule)
        monkeypatch.setitem(PRESETS, ("compact", size), preset)


@pytest.fixture
def cases(tmp_path):
    return write_cases(tmp_path / "cases", 3)


@pytest.fixture
def no_validation(cases):
    (cases / "cases.tsv").write_text("case\tsplit\nc0\ttraining\nc1\ttraining\n")


@pytest.fixture
def no_self_test(monkeypatch):
    monkeypatch.setattr(run, "record_phantom_outputs", lambda *_: None)


@pytest.mark.slow
@pytest.mark.usefixtures("no_self_test")
@pytest.mark.parametrize(
    ("architecture", "steps"), [("compact", 50), ("mednext", 25), ("swin-unetr", 12), ("nnunet", 40)]
)
def test_training_learns_phantom_with_each_architecture(cases, tmp_path, architecture, steps):
    options = replace(TINY_OPTIONS, architectures=(architecture,), steps=steps)
    record = TrainingRun(cases, tmp_path / "custom", options, print).train_model()
    (row,) = record["validation"]["cases"]
    assert (record["training_cases"], row["case"]) == (["c0", "c1"], "c2")
    assert min(row["ce_dice"], row["ne_dice"]) > 0.88
    selected_channels = read_manifest(tmp_path / "custom").select_channels({Role.T1C, Role.FLAIR})
    assert selected_channels == (None if architecture == "nnunet" else (Role.T1C, Role.FLAIR))


@pytest.mark.slow
def test_train_writes_three_label_ensemble_that_models_add_accepts(tmp_path, monkeypatch):
    options = (
        "--architecture compact,mednext --folds 1 --target three-label --size tiny --minutes 0.001 --device cpu --json"
    )
    result = invoke_cli("train", write_cases(tmp_path / "cases", 6), "--out", tmp_path / "custom", *options.split())
    record = json.loads(result.stdout)
    (row,) = record["cross_validation"]["1"]["cases"]
    assert (len(record["training_cases"]), row["case"] in record["training_cases"]) == (4, False)
    assert set(record["completed_steps"]) == {"compact/1", "mednext/1"}
    with pytest.raises(UnusableInputError, match="already holds a trained model"):
        TrainingRun(tmp_path / "cases", tmp_path / "custom", TINY_OPTIONS, print)
    (tmp_path / "glionode.toml").write_text('[models]\ndirectory = "models"')
    monkeypatch.chdir(tmp_path)
    assert invoke_cli("models", "add", "custom").exit_code == 0
    model = Model(tmp_path / "models" / "custom", torch.device("cpu"))
    assert (model.identity.folds, Label.CORE in model.manifest.reported_labels) == (("compact/1", "mednext/1"), True)


@pytest.mark.slow
@pytest.mark.usefixtures("no_self_test")
def test_training_learns_gtv_from_t1gd_only(cases, tmp_path):
    for path in cases.glob("*/seg.nii.gz"):
        labels = read_nifti(path)
        write_nifti(labels.with_array((labels.array == 4).astype("uint8")), path.with_name("gtv.nii.gz"))
        path.unlink(), path.with_name("t2.nii.gz").unlink()
    with pytest.raises(UnusableInputError, match="unfit for --target four-label"):
        TrainingRun(cases, tmp_path / "custom", replace(TINY_OPTIONS, target="four-label"), print)
    record = TrainingRun(cases, tmp_path / "custom", replace(TINY_OPTIONS, steps=40), print).train_model()
    assert record["validation"]["median_ce_dice_over_1_ml"] > 0.9


@pytest.mark.slow
@pytest.mark.usefixtures("no_self_test", "no_validation")
@pytest.mark.parametrize("scheme", ["MedianNormalization", "ZScoreNormalization"])
def test_refinement_loads_initial_weights_and_rescales_z_scores(cases, tmp_path, scheme):
    start = shutil.copytree(COMPACT_DIRECTORY, tmp_path / "start")
    plans = json.loads((start / "plans.json").read_text())
    plans["configurations"]["3d_fullres"] |= {"normalization_schemes": [scheme] * 4, "patch_size": [32] * 3}
    (start / "plans.json").write_text(json.dumps(plans))
    read_manifest(start).with_hashes(start).write_json(start)
    options = TrainingOptions(steps=1, start=start, device="cpu")
    record = TrainingRun(cases, tmp_path / "custom", options, print).train_model()
    before, after = (read_checkpoint(path / WEIGHTS_PATH)["network_weights"] for path in (start, tmp_path / "custom"))
    first_name = next(iter(before))
    # The T1 of the test cases has a median of 500 and noise with a standard deviation of 25.
    expected_factor = 500 / 25 if scheme == "ZScoreNormalization" else 1
    assert after[first_name][:, 0].norm() / before[first_name][:, 0].norm() == pytest.approx(expected_factor, rel=0.05)
    for name in (name for name in before if not before[name].equal(before[first_name])):
        torch.testing.assert_close(after[name], before[name], atol=2e-3, rtol=0)
    assert len(record["started_from"]["training_cases"]) > 30


@pytest.mark.slow
@pytest.mark.usefixtures("no_self_test", "no_validation")
def test_training_resumes_to_same_weights_after_interruption(cases, tmp_path, monkeypatch):
    def raise_interrupt(message):
        if "step 2 " in message:
            raise KeyboardInterrupt

    monkeypatch.setattr(fit, "_REPORTS_PER_CHECKPOINT", 1)
    monkeypatch.setitem(fit._REPORT_INTERVAL_STEPS, "cpu", 2)
    options, messages = replace(TINY_OPTIONS, steps=4, surgery=True), []
    TrainingRun(cases, tmp_path / "uninterrupted", options, print).train_model()
    with pytest.raises(KeyboardInterrupt):
        TrainingRun(cases, tmp_path / "resumed", options, raise_interrupt).train_model()
    with pytest.raises(UnusableInputError, match="other cases or options"):
        TrainingRun(cases, tmp_path / "resumed", replace(options, seed=1), print).train_model()
    TrainingRun(cases, tmp_path / "resumed", options, messages.append).train_model()
    assert not any("step 2 " in message for message in messages)
    weights = (
        read_checkpoint(tmp_path / name / WEIGHTS_PATH)["network_weights"] for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
