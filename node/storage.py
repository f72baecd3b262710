"""The files under `data_dir`. Their names are hashes and random IDs, never values from a sender."""

import errno
import hashlib
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self
from uuid import uuid4

from filelock import FileLock, Timeout

from pipelines.errors import SetupError

PUBLISHED_SUFFIX = ".published"
"""The suffix of a marker in `temp_directory` for a published directory whose row may not be committed."""
_DEFAULT_RESERVE_BYTES, _QUARANTINE_SUFFIX = 2e9, ".unfiled"
_CHUNK_BYTES = 2**20


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` means that the disk or the quota is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync_path(path: Path) -> None:
    """Flush `path` to disk. A new file survives a power failure only once both it and its directory are synced."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a private temporary file beside `path`, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid4().hex}{path.suffix}")
    temp_path.touch(0o600)
    try:
        yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def hold_file_lock(path: Path, error_message: str, timeout_s: float = 1) -> Iterator[None]:
    """Hold the lock file `path`, or raise SetupError with `error_message` after `timeout_s`.

    The operating system releases the lock when the process exits, even if it is killed.
    """
    try:
        lock = FileLock(path, mode=0o600).acquire(timeout=timeout_s)
    except Timeout as error:
        raise SetupError(error_message) from error
    with lock:
        yield


@contextmanager
def _lock_workspace(directory: Path) -> Iterator[None]:
    """Lock the workspace `directory`, or raise Timeout. The lock is a file, as NFS does not share directory locks."""
    lock_path = directory.with_suffix(".lock")
    with FileLock(lock_path, timeout=0, mode=0o600):
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


class Storage:
    """The directories under `root`, with a free space reserve of `reserve_gb`.

    No image is accepted once less than the reserve is free. Half of the reserve may be used to process stored exams.
    """

    def __init__(self, root: Path, reserve_gb: float | None = None) -> None:
        self.root = root
        self.inbox = root / "inbox"
        self.results = root / "results"
        self.upgrade_backups = root / "before-upgrades"
        self.backup_stamp = root / "last-backup"
        self.site_id_file = root / "site-id"
        self._images = root / "images"
        self.temp_directory = root / "unfinished"
        for directory in (root, self.inbox, self.results, self._images, self.temp_directory):
            if not directory.is_dir():
                directory.mkdir(0o700, parents=True, exist_ok=True)
                sync_path(directory.parent)
        default_bytes = min(_DEFAULT_RESERVE_BYTES, shutil.disk_usage(root).total / 10)
        self.reserve_bytes = default_bytes if reserve_gb is None else reserve_gb * 1e9

    def get_site_id(self) -> str:
        """Return a random ID, created on first use, that identifies `root` regardless of its mount point."""
        path = self.site_id_file
        if not path.exists():
            (temp_path := self.temp_directory / uuid4().hex).write_text(uuid4().hex)
            sync_path(temp_path)
            with suppress(FileExistsError):  # another process created it first
                path.hardlink_to(temp_path)
            temp_path.unlink()
        return path.read_text()

    def has_free_space(self, reserve_fraction: float = 1) -> bool:
        """Return whether at least `reserve_fraction` of the reserve is free."""
        return shutil.disk_usage(self.root).free >= reserve_fraction * self.reserve_bytes

    def _check_free_space(self, reserve_fraction: float) -> None:
        if not self.has_free_space(reserve_fraction):
            raise OSError(errno.ENOSPC, "Its disk is nearly full")

    def receive_bytes(self, sha256: str, chunks: Iterable[bytes]) -> None:
        """Write `chunks` to the inbox under the name `sha256`, and sync the file."""
        with InboxFile(self) as inbox_file:
            for chunk in chunks:
                inbox_file.write(chunk)
            inbox_file.commit(sha256)

    def receive_file(self, source: Path) -> None:
        """Copy `source` into the inbox in chunks, named by the SHA-256 of the whole file."""
        digest = hashlib.sha256()
        with source.open("rb") as source_file, InboxFile(self) as inbox_file:
            while chunk := source_file.read(_CHUNK_BYTES):
                digest.update(chunk)
                inbox_file.write(chunk)
            inbox_file.commit(digest.hexdigest())

    def list_inbox_files(self) -> list[Path]:
        """Return the files that await indexing, oldest first."""
        modified_ns = {}
        for path in self.inbox.glob("*.dcm"):
            with suppress(FileNotFoundError):  # a running node may have indexed it meanwhile
                modified_ns[path] = path.stat().st_mtime_ns
        return sorted(modified_ns, key=modified_ns.__getitem__)

    def quarantine_file(self, path: Path) -> None:
        """Rename the inbox file `path`, which cannot be indexed, so that it does not block later files."""
        path.rename(path.with_suffix(_QUARANTINE_SUFFIX))

    def list_quarantined_files(self) -> list[Path]:
        """Return the inbox files that could not be indexed."""
        return list(self.inbox.glob(f"*{_QUARANTINE_SUFFIX}"))

    def requeue_quarantined_files(self) -> None:
        """Restore the names of the quarantined files, so that indexing retries them."""
        for path in self.list_quarantined_files():
            path.rename(path.with_suffix(".dcm"))

    def get_image_path(self, sha256: str) -> Path:
        """Return the permanent path of the object with the hash `sha256`."""
        return self._images / sha256[:2] / f"{sha256}.dcm"

    def has_indexed_images(self) -> bool:
        """Return whether any stored object has left the inbox."""
        return any(not (self.inbox / path.name).exists() for path in self._images.glob("*/*.dcm"))

    def link_inbox_files(self, paths: list[Path]) -> None:
        """Hard-link `paths` to their permanent paths. They also stay in the inbox until their rows are committed."""
        for path in paths:
            self.get_image_path(path.stem).parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                self.get_image_path(path.stem).hardlink_to(path)
        for directory in {self.get_image_path(path.stem).parent for path in paths} | {self._images}:
            sync_path(directory)

    @contextmanager
    def create_workspace(self) -> Iterator[Path]:
        """Yield a new temporary directory, which is deleted at the end of the block unless it was published."""
        self._check_free_space(0.5)
        directory = self.temp_directory / uuid4().hex
        with _lock_workspace(directory):
            directory.mkdir()
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)

    def remove_orphaned_workspaces(self) -> set[str]:
        """Delete the workspaces whose process has died, and return the names of those in use."""
        active_names = set()
        for directory in filter(Path.is_dir, self.temp_directory.iterdir()):
            try:
                with _lock_workspace(directory), suppress(FileNotFoundError):
                    shutil.rmtree(directory)
            except Timeout:
                active_names.add(directory.name)
        return active_names

    def publish_workspace(self, workspace: Path) -> str:
        """Sync `workspace`, move it to `results`, and return its name."""
        for path in (*workspace.iterdir(), workspace):
            sync_path(path)
        workspace.with_suffix(PUBLISHED_SUFFIX).touch()
        workspace.rename(self.results / workspace.name)
        sync_path(self.results)
        return workspace.name

    def delete_result_directories(self, names: Iterable[str]) -> None:
        """Delete the published directories with `names`. No row may refer to them."""
        for name in names:
            shutil.rmtree(self.results / name, ignore_errors=True)

    def hold_serve_lock(self, timeout_s: float = 1) -> AbstractContextManager[None]:
        """Hold the lock that allows only one node on `root`. Raise SetupError after `timeout_s`."""
        error_message = f"A node is already serving {self.root}. Stop it first."
        return hold_file_lock(self.root / "serve.lock", error_message, timeout_s)

    def is_served(self) -> bool:
        """Return whether a node holds the serve lock."""
        try:
            with self.hold_serve_lock(0):
                return False
        except SetupError:
            return True


class InboxFile:
    """A file that is written under `unfinished/`, and either committed to the inbox or deleted.

    `write` raises OSError(ENOSPC) once less than the reserve is free, which it checks after each `_CHUNK_BYTES`.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._path = storage, storage.temp_directory / uuid4().hex
        self._file: BinaryIO | None = None
        self._unchecked_bytes = _CHUNK_BYTES
        self._finalizer: weakref.finalize[..., InboxFile] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def write(self, data: bytes) -> None:
        """Append `data` to the file."""
        if self._unchecked_bytes >= _CHUNK_BYTES:
            self._storage._check_free_space(1)
            self._unchecked_bytes = 0
        self._get_file().write(data)
        self._unchecked_bytes += len(data)

    def commit(self, sha256: str) -> None:
        """Sync the file, and move it into the inbox under the name `sha256`."""
        with self._get_file() as file:
            file.flush()
            os.fsync(file.fileno())
        self._path.replace(self._storage.inbox / f"{sha256}.dcm")
        assert self._finalizer
        self._finalizer.detach()
        sync_path(self._storage.inbox)

    def discard(self) -> None:
        """Delete the file unless it was committed. Garbage collection does the same if the writing thread died."""
        if self._finalizer:
            self._finalizer()

    def _get_file(self) -> BinaryIO:
        if self._file is None:
            self._file = self._path.open("wb")
            self._finalizer = weakref.finalize(self, _close_and_delete, self._file, self._path)
        return self._file


def _close_and_delete(file: BinaryIO, path: Path) -> None:
    with suppress(OSError):  # the flush fails on a full disk
        file.close()
    path.unlink(missing_ok=True)
