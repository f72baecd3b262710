"""The directory of installed models. Installation is atomic, and completes only after a test run."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pipelines
from node.models.catalogue import CATALOGUE
from node.settings.model_names import HD_BET, OFFLINE_BRAIN_MODEL, OFFLINE_TUMOUR_MODEL
from node.storage import sync_path
from pipelines.errors import SetupError, UnusableInputError
from pipelines.inference.manifest import MANIFEST_FILE, Manifest, read_manifest

_OFFLINE_MODELS = (OFFLINE_BRAIN_MODEL, OFFLINE_TUMOUR_MODEL)
_COMPACT_DIRECTORY = Path(pipelines.__file__).parent / "models" / OFFLINE_TUMOUR_MODEL


class ModelStore:
    """The models installed under `root`, and the offline models that ship with glionode."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.cache_directory = root / ".converted"

    def has_model(self, name: str) -> bool:
        """Return whether the model `name` is installed."""
        return name in _OFFLINE_MODELS or (self._resolve_name(name) / MANIFEST_FILE).is_file()

    def get_directory(self, name: str) -> Path:
        """Return the directory of the model `name`, which may be a path. Raise SetupError if it is not installed."""
        if name == OFFLINE_BRAIN_MODEL or not self.has_model(name):
            command = f"glionode models install {name}" if name in CATALOGUE else "glionode models list"
            hint = "glionode models add" if self._resolve_name(name).is_dir() else command
            raise SetupError(f'The model "{name}" is not installed in {self.root}. Run `{hint}`.')
        return self._resolve_name(name)

    def check_kind(self, name: str, kind: str) -> None:
        """Raise SetupError unless the model `name` is of `kind`, "brain" or "tumour"."""
        actual = "brain" if name == OFFLINE_BRAIN_MODEL else read_manifest(self.get_directory(name)).kind
        if actual != kind:
            raise SetupError(f'"{name}" is a {actual} model, but a {kind} model is needed there.')

    def read_tumour_manifest(self, name: str) -> Manifest:
        """Return the manifest of `name`. Raise SetupError unless it is an installed tumour model."""
        self.check_kind(name, "tumour")
        return read_manifest(self.get_directory(name))

    def list_models(self) -> list[dict[str, Any]]:
        """Return a JSON record for each published, offline and added model."""
        deepbet = Manifest(name=OFFLINE_BRAIN_MODEL, kind="brain", channels=(), licence="MIT")
        installed_names = sorted(path.parent.name for path in self.root.glob(f"[!.]*/{MANIFEST_FILE}"))
        manifests = {name: published.manifest for name, published in CATALOGUE.items()} | {OFFLINE_BRAIN_MODEL: deepbet}
        for name in (OFFLINE_TUMOUR_MODEL, *installed_names):
            manifests[name] = read_manifest(self.get_directory(name))
        return [
            {
                "name": name,
                "installed": self.has_model(name),
                **manifest.model_dump(mode="json", include={"kind", "channels", "licence", "citation", "caveat"}),
                "labels": [label.name for label in manifest.reported_labels],
                "members": {member.name: member.folds for member in manifest.members},
            }
            for name, manifest in manifests.items()
        ]

    def check_name_is_available(self, name: str, *, replace: bool) -> None:
        """Raise UnusableInputError if `name` is an offline model, or is installed and `replace` is false."""
        if name in _OFFLINE_MODELS:
            raise UnusableInputError(f'"{name}" ships with glionode. Choose another name.')
        if self.has_model(name) and not replace:
            raise UnusableInputError(f'"{name}" is installed already. Choose another name, or add --replace.')

    def add_model(self, manifest: Manifest, copy_file: Callable[[Path, Path], object], device: str) -> None:
        """Copy the files of `manifest` into the store and test the model on `device`, replacing any of its name.

        `copy_file` takes a file's path within the model, and its destination. No other path is written.
        """
        from node.models.hd_bet_check import check_against_package
        from pipelines.inference.runners import select_device
        from pipelines.self_test import record_phantom_outputs

        self._check_no_unrelated_files(manifest)
        self.root.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".installing-", dir=self.root) as workspace:
            directory, target = Path(workspace, "new"), self.root / manifest.name
            for path in manifest.files:
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                copy_file(path, directory / path)
            manifest.with_hashes(directory).write_json(directory)
            model = record_phantom_outputs(directory, select_device(device))
            if manifest.name == HD_BET:
                check_against_package(model, directory)
            for path in (*directory.rglob("*"), directory):
                sync_path(path)
            if target.exists():
                shutil.move(target, Path(workspace, "old"))
            directory.rename(target)
        sync_path(self.root)

    def _check_no_unrelated_files(self, manifest: Manifest) -> None:
        """Refuse to replace the directory `manifest.name` if it holds other files, which may be the user's."""
        directory, model_files = self.root / manifest.name, list[Path]()
        if (directory / MANIFEST_FILE).is_file():
            try:
                model_files = [Path(MANIFEST_FILE), *read_manifest(directory).files]
            except SetupError:  # a damaged model can still be reinstalled
                model_files = [Path(MANIFEST_FILE), *manifest.files]
        for path in (directory, *directory.rglob("*")):
            if path.is_file() and path.relative_to(directory) not in model_files:
                raise UnusableInputError(
                    f"{path} is not part of an installed model, and would be lost. "
                    f"Move {directory} out of the store first."
                )

    def _resolve_name(self, name: str) -> Path:
        return _COMPACT_DIRECTORY if name == OFFLINE_TUMOUR_MODEL else Path(name) if "/" in name else self.root / name
