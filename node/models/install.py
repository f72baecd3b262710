"""Installation of a published model from its archive into the store."""

import shutil
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from node.models.catalogue import CATALOGUE, PublishedModel
from node.models.download import download_file
from node.models.store import ModelStore
from node.settings import ModelSettings
from pipelines.errors import TryAgainError, UnusableInputError
from pipelines.inference.manifest import Manifest, hash_file


def install_model(
    name: str,
    settings: ModelSettings,
    on_progress: Callable[[str], None],
    *,
    archive: Path | None = None,
    members: Sequence[str] = (),
    checksum: str = "",
) -> None:
    """Install `members` of the catalogue's model `name` from `archive`, or else from a download.

    `checksum` overrides the catalogue's. No file is loaded as a model before its checksum has been verified.
    """
    published, store = CATALOGUE[name], ModelStore(settings.directory)
    manifest = _select_members(published, members or published.default_members)
    upstream_path = Path(published.upstream_directory).expanduser()
    if archive is None and _has_verified_files(upstream_path, published):
        on_progress(f"Testing the {name} in {upstream_path}")
        store.add_model(manifest, lambda path, target: shutil.copyfile(upstream_path / path, target), settings.device)
        return
    source = archive or _download_archive(published, settings, on_progress)
    algorithm, _, expected = (checksum or published.checksum).lower().partition(":")
    on_progress(f"Verifying {source.name}")
    if (actual := hash_file(source, algorithm)) != expected:
        # A download is kept for inspection, under another name so that the next download does not resume it.
        rejected_path = source if archive else source.replace(source.with_suffix(".rejected"))
        raise UnusableInputError(
            f"{rejected_path} has the checksum {algorithm}:{actual}, but {name}'s is {algorithm}:{expected}. "
            "Download it again, or, if its authors publish the first checksum, give that with --checksum."
        )
    on_progress(f"Extracting and testing {name}")
    try:
        with zipfile.ZipFile(source) as zip_file:
            store.add_model(manifest, lambda path, target: _extract_file(zip_file, path, target), settings.device)
    except zipfile.BadZipFile as error:
        raise UnusableInputError(f"{source} is not a zip file. Give {published.file_name}.") from error
    if archive is None:
        source.unlink()


def _select_members(published: PublishedModel, names: Sequence[str]) -> Manifest:
    members = {member.name: member for member in published.manifest.members}
    if unknown := set(names) - members.keys():
        raise UnusableInputError(f'There is no member "{min(unknown)}". Choose from {", ".join(members)}.')
    return published.manifest.model_copy(update={"members": tuple(members[name] for name in members if name in names)})


def _has_verified_files(directory: Path, published: PublishedModel) -> bool:
    hashes = {directory / path: sha256 for path, sha256 in published.file_sha256.items()}
    return bool(hashes) and all(path.is_file() and hash_file(path) == sha256 for path, sha256 in hashes.items())


def _download_archive(published: PublishedModel, settings: ModelSettings, on_progress: Callable[[str], None]) -> Path:
    path = settings.directory / ".downloads" / published.file_name
    path.parent.mkdir(parents=True, exist_ok=True)
    url = f"{settings.download_from.rstrip('/')}/{path.name}" if settings.download_from else published.url
    try:
        download_file(url, path, on_progress)
    except TryAgainError as error:
        raise TryAgainError(
            f"{error} With no network, fetch the file elsewhere and run `glionode models install "
            f"{published.manifest.name} --from {path.name}`, or use the offline models: `glionode init DIR --offline`."
        ) from error
    return path


def _extract_file(archive: zipfile.ZipFile, path: Path, target: Path) -> None:
    """Copy the entry of `archive` whose name ends with `path` to `target`. Enclosing directories are ignored."""
    names = [name for name in archive.namelist() if f"/{name}".endswith(f"/{path}")]
    if not names:
        raise UnusableInputError(f"{archive.filename} lacks {path}. Give the complete published archive.")
    with archive.open(min(names, key=len)) as source, target.open("wb") as file:
        shutil.copyfileobj(source, file)
