import json
import os
import pickle
import shutil
import sys
import zipfile
from dataclasses import replace
from functools import partial

import pytest
import torch

from node.cli.lifecycle import init_site
from node.models.catalogue import CATALOGUE
from node.models.install import install_model
from node.models.store import ModelStore
from node.settings import load_settings
from pipelines.errors import SetupError, TryAgainError, UnusableInputError
from pipelines.inference.manifest import hash_file, read_manifest
from tests.support import environment
from tests.support.environment import invoke_cli, run_glionode
from tests.support.networks import write_v2_model, zip_directory


def install_published(name, archive=None):
    checksum = f"sha256:{hash_file(archive)}" if archive else ""
    install_model(name, load_settings(None).models, lambda _: None, archive=archive, checksum=checksum)


def list_installed(store):
    return sorted(path.name for path in store.glob("[!.]*"))


@pytest.mark.slow
@pytest.mark.usefixtures("shared_conversion_cache")
def test_init_installs_and_configures_default_models_and_shows_licences(server, store, tmp_path, capsys, monkeypatch):
    init_site(tmp_path / "node")
    stderr = capsys.readouterr().err
    assert "non-commercial use only" in stderr
    assert "Downloading hd_glio_v2_params.zip: 100%" in stderr
    assert (list_installed(store), list(store.glob(".downloads/*"))) == (["hd-bet", "hd-glio"], [])
    models = load_settings(tmp_path / "node" / "glionode.toml").models
    assert (models.brain, models.tumour, models.mirroring) == ("hd-bet", "hd-glio", torch.cuda.is_available())
    monkeypatch.chdir(tmp_path / "node")
    passed_checks = {row["check"] for row in json.loads(invoke_cli("doctor", "--json").stdout) if row["ok"]}
    assert passed_checks >= {"disk", "database", "device", "model hd-bet", "model hd-glio"}


@pytest.mark.slow
def test_init_without_network_fails_and_creates_no_directory(tmp_path):
    process = run_glionode("init", "node")
    assert (process.returncode, "Traceback" in process.stderr, (tmp_path / "node").exists()) == (1, False, False)
    assert all(part in process.stderr for part in ("cannot be reached", "--offline", "--from release_v1.5.0.zip"))


@pytest.mark.slow
@pytest.mark.parametrize("honours_ranges", [True, False])
def test_download_resumes_after_interruption(server, store, honours_ranges):
    server.truncate_at, server.honours_ranges = 5000, honours_ranges
    with pytest.raises(TryAgainError, match="was interrupted"):
        install_published("hd-glio")
    assert list_installed(store) == []
    install_published("hd-glio")
    assert (server.range_starts, list_installed(store)) == ([0, 5000 * honours_ranges], ["hd-glio"])


@pytest.mark.slow
def test_download_reuses_complete_file(server, store, archives):
    (store / ".downloads").mkdir(parents=True)
    shutil.copy(archives["hd-glio"], store / ".downloads")
    install_published("hd-glio")
    assert (server.range_starts, list_installed(store)) == ([archives["hd-glio"].stat().st_size], ["hd-glio"])


@pytest.mark.slow
def test_download_with_wrong_checksum_is_rejected_and_not_resumed(server, store):
    (store / ".downloads").mkdir(parents=True)
    (store / ".downloads" / CATALOGUE["hd-glio"].file_name).write_bytes(b"wrong start")
    with pytest.raises(UnusableInputError, match="has the checksum md5:"):
        install_published("hd-glio")
    assert list_installed(store) == []
    install_published("hd-glio")
    assert list_installed(store) == ["hd-glio"]


@pytest.mark.slow
def test_install_from_file_requires_matching_checksum(store, archives):
    archive = archives["hd-glio"]
    refused_process = run_glionode("models", "install", "--from", archive)
    assert (refused_process.returncode, "65704898365b11630887389a90c10122" in refused_process.stderr) == (3, True)
    checksum = f"MD5:{hash_file(archive, 'md5').upper()}"
    invocation = invoke_cli("models", "install", "--from", archive, "--checksum", checksum)
    assert invocation.exit_code == 0, invocation.stderr
    rows = {row["name"]: row["installed"] for row in json.loads(invoke_cli("models", "list", "--json").stdout)}
    assert rows == {"hd-bet": False, "hd-glio": True, "brats2024": False, "deepbet": True, "compact": True}
    assert archive.exists()


@pytest.mark.slow
def test_install_reuses_hd_bet_package_weights_if_hashes_match(store, archives, tmp_path, monkeypatch):
    directory = shutil.copytree(archives["hd-bet"].with_name("hd-bet"), tmp_path / "hd-bet_params" / "release_2.0.0")
    with pytest.raises(TryAgainError, match="cannot be reached"):
        install_published("hd-bet")
    hashes = {path: hash_file(directory / path) for path in CATALOGUE["hd-bet"].file_sha256}
    monkeypatch.setitem(CATALOGUE, "hd-bet", replace(CATALOGUE["hd-bet"], file_sha256=hashes))
    compared_models = []
    monkeypatch.setattr(
        "node.models.hd_bet_check.check_against_package", lambda model, _: compared_models.append(model)
    )
    install_published("hd-bet")
    assert (read_manifest(store / "hd-bet").sha256, len(compared_models)) == (hashes, 1)


def test_models_list_imports_neither_torch_nor_nnunet():
    script = "import sys, node.cli.main; node.cli.main.app(['models', 'list', '--json'], standalone_mode=False)\n"
    script += "print({'torch', 'nnunetv2', 'HD_BET'} & set(sys.modules))"
    assert environment.run_program(sys.executable, "-c", script).stdout.endswith("]\nset()\n")


@pytest.mark.slow
def test_install_extracts_only_model_files(store, archives, tmp_path):
    archive = shutil.copy(archives["hd-glio"], tmp_path / "more.zip")
    with zipfile.ZipFile(archive, "a") as zip_file:
        zip_file.writestr("../../outside", "text")
    install_published("hd-glio", archive)
    names = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert names == {"more.zip", "manifest.json", "plans.pkl", "model_final_checkpoint.model"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "save"),
    [
        ("plans.pkl", pickle.dump),
        ("fold_0/model_final_checkpoint.model", pickle.dump),
        ("fold_0/model_final_checkpoint.model", torch.save),
        ("fold_0/model_final_checkpoint.model", partial(torch.save, _use_new_zipfile_serialization=False)),
    ],
    ids=["plans", "plain pickle", "zip checkpoint", "legacy checkpoint"],
)
def test_install_refuses_pickle_with_code_and_keeps_installed_model(store, archives, tmp_path, file_name, save):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    install_published("hd-glio", archives["hd-glio"])
    directory = shutil.copytree(archives["hd-glio"].with_name("hd-glio"), tmp_path / "changed")
    with (directory / file_name).open("wb") as file:
        save({"state_dict": DirectoryCreator()}, file)
    with pytest.raises(SetupError, match="holds more than"):
        install_published("hd-glio", zip_directory(directory, tmp_path / "changed.zip"))
    assert not (tmp_path / "created").exists()
    read_manifest(store / "hd-glio").verify_files(ModelStore(store).get_directory("hd-glio"))
    assert [path.name for path in store.iterdir()] == ["hd-glio"]


@pytest.mark.parametrize(("subdirectory", "has_manifest"), [(".", False), (".", True), ("results", True)])
def test_models_add_does_not_replace_user_directory_in_store(store, subdirectory, has_manifest):
    directory = write_v2_model(store / "ours" / subdirectory)
    (directory / "notes.txt").write_text("mine")
    if has_manifest:
        CATALOGUE["hd-glio"].manifest.write_json(store / "ours")
    with pytest.raises(UnusableInputError, match="out of the store"):
        invoke_cli("models", "add", directory, "--name", "ours", "--replace")
    assert (directory / "notes.txt").exists()


def test_install_does_not_replace_user_directory_in_store(store, archives):
    (store / "hd-glio").mkdir(parents=True)
    (store / "hd-glio" / "notes.txt").write_text("mine")
    with pytest.raises(UnusableInputError, match="out of the store"):
        install_published("hd-glio", archives["hd-glio"])
    assert [path.name for path in (store / "hd-glio").iterdir()] == ["notes.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("damaged_name", ["manifest.json", "plans.pkl"])
def test_install_replaces_damaged_model(store, archives, damaged_name):
    install_published("hd-glio", archives["hd-glio"])
    (store / "hd-glio" / damaged_name).write_text("damaged")
    install_published("hd-glio", archives["hd-glio"])
    assert (store / "hd-glio" / damaged_name).read_bytes() != b"damaged"
