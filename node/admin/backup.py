"""Backup and restore of a site. A backup can run beside the node, and always stores its database as SQLite."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from db.states import InstanceState
from db.tables import Instance, Output, Result
from node.admin.transfer import check_database_empty, load_database
from node.site import DATABASE_FILE, Site
from node.storage import hold_file_lock, replace_atomically, sync_path
from pipelines.errors import SetupError, UnusableInputError

_MARKER_FILE = "glionode-backup"
_DATA_DIRECTORIES = ("images", "results")


def create_backup(site: Site, directory: Path, on_progress: Callable[[str], None]) -> None:
    """Back up `site` to `directory`. An existing backup is updated incrementally, including deletions.

    Copying the inbox, the database and the stored files in that order loses nothing: a file leaves the inbox only once
    the database references it, and the database references only complete files.
    """
    root = site.storage.root
    if directory.resolve().is_relative_to(root.resolve()):
        raise UnusableInputError(f"{directory} lies inside data_dir. Choose a directory on another disk.")
    if any(path.name != "lost+found" for path in directory.glob("*")) and not (directory / _MARKER_FILE).exists():
        raise UnusableInputError(f"{directory} is not empty and is not a backup. Choose a new or empty directory.")
    site.check_database_matches_storage()
    directory.mkdir(0o700, parents=True, exist_ok=True)
    (directory / _MARKER_FILE).touch()
    with hold_file_lock(directory / "backup.lock", f"Another backup is being written to {directory}."):
        _check_same_site(site, directory)
        for path in directory.glob(".*.sqlite*"):  # left by an interrupted backup
            path.unlink()
        referenced = _list_referenced_paths(site)
        on_progress("Copying the inbox")
        copied = _copy_files(root, directory, ["inbox"])
        on_progress("Copying the database")
        with replace_atomically(directory / DATABASE_FILE) as path:
            site.database.copy_to_sqlite(path)
            sync_path(path)
            on_progress("Copying images and results")
            copied |= _copy_files(root, directory, _DATA_DIRECTORIES)
        sync_path(directory)
        if missing := referenced - copied - {path.parent for path in copied}:
            missing &= _list_referenced_paths(site)  # exclude files that were erased during the backup
        for path in _list_files(directory, ("inbox", *_DATA_DIRECTORIES)) - copied:
            if referenced.isdisjoint((path, path.parent)):
                (directory / path).unlink()
    if missing:
        raise SetupError(
            f"{len(missing)} images and results that the database names are missing from {root}, "
            f"such as {min(missing)}. All others are backed up. Earlier copies are kept: copy them from {directory}."
        )
    site.storage.backup_stamp.touch()


def _list_referenced_paths(site: Site) -> set[Path]:
    """Return the images and result directories that the database references, relative to data_dir."""
    with site.database.begin_read() as session:
        hashes = session.scalars(select(Instance.sha256).where(Instance.state == InstanceState.IN_USE))
        paths = [site.storage.get_image_path(sha256) for sha256 in hashes]
        paths += [
            site.storage.results / name
            for table in (Result, Output)
            for name in session.scalars(select(table.directory).where(table.directory != ""))
        ]
    return {path.relative_to(site.storage.root) for path in paths}


def restore_backup(site: Site, directory: Path, on_progress: Callable[[str], None]) -> None:
    """Restore the backup in `directory` into `site`, which must have no patients."""
    if not (directory / _MARKER_FILE).exists() or not (directory / DATABASE_FILE).exists():
        raise UnusableInputError(
            f"{directory} holds no finished backup. Give the directory that `glionode backup` wrote."
        )
    with site.storage.hold_serve_lock():
        check_database_empty(site, "Restore into an empty data_dir and database.")
        on_progress("Copying images and results")
        _copy_files(directory, site.storage.root, ("inbox", *_DATA_DIRECTORIES))
        on_progress("Copying the database")
        with site.storage.create_workspace() as workspace:  # an older format is upgraded there, not in the backup
            load_database(site, shutil.copyfile(directory / DATABASE_FILE, workspace / DATABASE_FILE), "restore")
        site.storage.site_id_file.write_text((directory / _MARKER_FILE).read_text())  # allows further backups there


def _check_same_site(site: Site, directory: Path) -> None:
    """Refuse another site's backup, which a scheduled backup of a new, empty site would otherwise empty."""
    marker, site_id = directory / _MARKER_FILE, site.storage.get_site_id()
    if marker.read_text() not in ("", site_id):
        raise UnusableInputError(f"{directory} holds the backup of another data_dir. Choose a new or empty directory.")
    marker.write_text(site_id)


def _list_files(root: Path, subdirectories: Iterable[str]) -> set[Path]:
    paths = (path for name in subdirectories for path in (root / name).glob("*" if name == "inbox" else "*/*"))
    return {path.relative_to(root) for path in paths}


def _copy_files(source: Path, target: Path, subdirectories: Iterable[str]) -> set[Path]:
    """Copy new and changed files in `subdirectories`. Return the paths that `source` and `target` now share."""
    copied, modified_directories = set(), set()
    for path in _list_files(source, subdirectories):
        with suppress(FileNotFoundError):  # indexed or erased since it was listed
            if path.name.startswith("."):  # a partially written file
                continue
            # Only `erase` rewrites a file, when it removes a patient's attributes from a moved exam.
            if not (target / path).exists() or (target / path).stat().st_size != (source / path).stat().st_size:
                with replace_atomically(target / path) as temporary_path:
                    sync_path(shutil.copyfile(source / path, temporary_path))
                modified_directories |= {(target / path).parent, (target / path).parent.parent}
            copied.add(path)
    for directory in modified_directories:
        sync_path(directory)
    return copied
