"""The commands that add, install and run models."""

import json
import shutil

import numpy as np
import pydicom
import pytest
import torch

from pipelines.errors import SetupError, UnusableInputError
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import Volume
from pipelines.inference.manifest import hash_file
from pipelines.vocabulary import SEQUENCES, Label
from tests.support import readers
from tests.support.environment import ROOT, invoke_cli, run_glionode
from tests.support.networks import write_brats_model, write_v2_model, zip_directory
from tests.support.peers import write_config


def invoke_successfully(*arguments):
    invocation = invoke_cli(*arguments)
    assert invocation.exit_code == 0, invocation.stderr
    return invocation


def add_model(directory, *options):
    return invoke_successfully("models", "add", directory, *options)


def write_t1c_only_compact(directory):
    """Write `compact` with only its T1Gd channel to `directory`. It is inaccurate, but gives small, smooth masks."""
    shutil.copytree(ROOT / "pipelines" / "models" / "compact", directory)
    plans, dataset = (json.loads((directory / name).read_text()) for name in ("plans.json", "dataset.json"))
    plans["configurations"]["3d_fullres"] |= {
        "normalization_schemes": ["MedianNormalization"],
        "use_mask_for_norm": [True],
    }
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset | {"channel_names": {"0": "T1Gd"}}))
    checkpoint = torch.load(directory / "fold_all" / "checkpoint_final.pth")
    weights = checkpoint["network_weights"]
    weights |= {name: tensor[:, 1:2].clone() for name, tensor in weights.items() if tensor.shape[1:2] == (4,)}
    torch.save(checkpoint, directory / "fold_all" / "checkpoint_final.pth")
    return directory


@pytest.mark.usefixtures("shared_conversion_cache")
def test_process_with_t1gd_only_model_reports_no_ne(head_directory, tmp_path):
    options = [f"--label={name}=none" for name in ("NE", "CORE", "CAVITY")]
    assert "1 is left out, 2 is CE" in add_model(write_t1c_only_compact(tmp_path / "gd"), *options).stderr
    assert run_glionode("models", "add", "gd").returncode == 3
    invocation = invoke_successfully("process", head_directory / "t1c", "--out", "out", "--model", "gd", "--json")
    result = json.loads(invocation.stdout)
    assert (result["ne_ml"], list(result["series"]), result["ce_ml"]) == (None, ["t1c"], pytest.approx(13.9, rel=0.05))
    assert "not validated after surgery" in result["warnings"][0]
    assert list(readers.read_dcmqi_masks(tmp_path / "out" / "seg.dcm", tmp_path / "masks")) == ["CE"]


@pytest.mark.usefixtures("shared_conversion_cache")
def test_segment_uses_installed_default_and_requires_its_sequences(archives, head, tmp_path):
    archive = archives["hd-glio"]
    invoke_cli("models", "install", "--from", archive, "--checksum", f"sha256:{hash_file(archive)}")
    inputs = []
    for role, signal in zip(SEQUENCES, head.signal, strict=True):
        write_nifti(Volume(signal * head.brain, head.grid), tmp_path / f"{role}.nii")
        inputs += [f"--{role}", f"{role}.nii"]
    assert "needs --flair" in invoke_cli("segment", *inputs[:4], "--out", "out.nii").stderr
    invocation = invoke_successfully("segment", *inputs, "--prepared", "--out", "out.nii", "--json")
    model = json.loads(invocation.stdout)["models"]["tumour"]
    assert (model["name"], model["mirroring"]) == ("hd-glio", False)
    assert f"The tumour model was hd-glio, on {model['device']}" in invocation.stderr
    assert read_nifti(tmp_path / "out.nii").grid.matches(head.grid)


@pytest.mark.usefixtures("shared_conversion_cache")
def test_process_writes_all_ensemble_classes_to_seg_and_sr(head_directory, tmp_path):
    archive = zip_directory(write_brats_model(tmp_path / "brats", ["nnunet-real"], spacing=6.0), tmp_path / "brats.zip")
    options = ("brats2024", "--from", archive, "--checksum", f"md5:{hash_file(archive, 'md5')}")
    with pytest.raises(UnusableInputError, match="lacks Dataset242"):
        invoke_cli("models", "install", *options)
    invoke_successfully("models", "install", *options, "--members", "nnunet-real")
    invocation = invoke_successfully(
        "process", head_directory, "--out", "out", "--model", "brats2024", "--folds", "0,1", "--json"
    )
    result, labels = json.loads(invocation.stdout), read_nifti(tmp_path / "out" / "labels.nii.gz")
    volumes = {label.name: result[label.volume_key] for label in Label}
    assert min(volumes.values()) > 0  # the weights are random
    assert result["models"]["tumour"]["folds"] == ["nnunet-real/0", "nnunet-real/1"]
    lesions = {f"L{lesion_number}": lesion["volume_ml"] for lesion_number, lesion in enumerate(result["lesions"], 1)}
    assert readers.read_dcmqi_volumes(tmp_path / "out" / "sr.dcm", tmp_path) == volumes | lesions
    for name, mask in readers.read_dcmqi_masks(tmp_path / "out" / "seg.dcm", tmp_path / "masks").items():
        np.testing.assert_array_equal(mask.reorient(labels.grid.directions).array, labels.array == Label[name])
    for file_name in ("seg.dcm", "sr.dcm"):
        assert readers.list_dciodvfy_errors(tmp_path / "out" / file_name) == []
        coding_scheme = pydicom.dcmread(tmp_path / "out" / file_name).CodingSchemeIdentificationSequence[0]
        assert coding_scheme.CodingSchemeDesignator == "99GLIONODE"


@pytest.mark.slow
@pytest.mark.usefixtures("shared_conversion_cache")
def test_doctor_and_serve_refuse_modified_model(store, tmp_path):
    add_model(write_v2_model(tmp_path / "custom"))
    write_config(tmp_path, pacs_port=None, models='brain = "deepbet"\ntumour = "custom"')
    with (store / "custom" / "fold_0" / "checkpoint_final.pth").open("ab") as file:
        file.write(b"0")
    invocation = invoke_cli("doctor")
    assert (invocation.exit_code, "SHA-256" in invocation.output, "Traceback" in invocation.output) == (1, True, False)
    process = run_glionode("serve")
    assert (process.returncode, "SHA-256" in process.stderr, "Traceback" in process.stderr) == (1, True, False)


@pytest.mark.slow
def test_models_add_refuses_nan_output_and_mismatched_weights(store, tmp_path):
    path = write_v2_model(tmp_path / "bad") / "fold_0" / "checkpoint_final.pth"
    checkpoint = torch.load(path, weights_only=False)
    for bias, cause in ((torch.full([3], torch.nan), "NaN or infinite"), (torch.zeros(5), "do not fit")):
        checkpoint["network_weights"]["decoder.seg_layers.1.bias"] = bias
        torch.save(checkpoint, path)
        with pytest.raises(SetupError, match=cause):
            add_model("bad")
        assert list(store.iterdir()) == []
