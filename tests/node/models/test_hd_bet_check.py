"""The comparison with the hd-bet package. test_install.py covers a successful installation."""

import pytest

from node.models import hd_bet_check, loading
from node.models.catalogue import CATALOGUE
from node.settings import load_settings
from pipelines.errors import SetupError
from pipelines.inference.manifest import Member, hash_file
from tests.support.environment import invoke_cli
from tests.support.networks import HD_BET_CONFIGURATION, edit_plans, write_hd_bet_model, zip_directory


def install_directory(directory):
    archive = zip_directory(directory, directory.with_suffix(".zip"))
    invoke_cli("models", "install", "hd-bet", "--from", archive, "--checksum", f"sha256:{hash_file(archive)}")


@pytest.mark.slow
def test_package_check_refuses_mismatch_without_writing_to_store_or_home(store, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    nearest_neighbour = {"is_seg": False, "order": 0, "order_z": 0, "force_separate_z": None}  # the engine's is linear
    directory = write_hd_bet_model(tmp_path / "model")
    edit_plans(directory, HD_BET_CONFIGURATION, resampling_fn_probabilities_kwargs=nearest_neighbour)
    with pytest.raises(SetupError, match=r"disagree on \d+\.\d+% of the brain voxels"):
        install_directory(directory)
    assert (list(store.iterdir()), list(home.iterdir())) == ([], [])


@pytest.mark.slow
def test_package_check_reports_package_failure(store, tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text("raise RuntimeError('trainer not found')")
    monkeypatch.setattr(hd_bet_check.hd_bet_reference, "__file__", str(tmp_path / "failing.py"))
    with pytest.raises(SetupError, match=r"exit code 1, .*RuntimeError: trainer not found"):
        install_directory(write_hd_bet_model(tmp_path / "model"))
    assert list(store.iterdir()) == []


@pytest.mark.slow
def test_package_check_refuses_untrusted_class_path(store, tmp_path):
    plans_path = write_hd_bet_model(tmp_path / "model") / "plans.json"
    plans_path.write_text(plans_path.read_text().replace("torch.nn.LeakyReLU", "custom_layers.LeakyReLU"))
    with pytest.raises(SetupError, match=r"custom_layers\.LeakyReLU, which is not imported"):
        install_directory(plans_path.parent)
    assert list(store.iterdir()) == []


@pytest.mark.slow
def test_0_3_0_installation_uses_checkpoint_configuration_and_is_compared_once(store, monkeypatch):
    # The real trainer is unknown. Looking up a variant imports all of nnU-Net's trainers, and timm.
    directory, compared_directories = write_hd_bet_model(store / "hd-bet", trainer_name="nnUNetTrainerDA5"), []
    fields_of_0_3_0 = {"members": (Member(configuration="3d_fullres"),), "phantom_answers": {"nnunet/all": [0.0] * 16}}
    CATALOGUE["hd-bet"].manifest.model_copy(update=fields_of_0_3_0).with_hashes(directory).write_json(directory)

    def record_comparison(model, model_directory):
        compared_directories.append(model_directory)
        hd_bet_check.check_against_package(model, model_directory)

    monkeypatch.setattr(loading, "check_against_package", record_comparison)
    settings = load_settings(None).models.model_copy(update={"mirroring": True})
    model = loading.load_brain_model(settings)
    assert model.checkpoints[0].plans.spacing_mm == (1, 1, 1)
    assert [loading.run_self_test(model, settings) for _ in range(2)] == [True, False]
    assert compared_directories == [directory]
