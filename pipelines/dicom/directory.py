"""Discovery of the DICOM files under a directory, regardless of their names and of other files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from pydicom.misc import is_dicom

from pipelines.dicom.duplicates import DuplicateKind, classify_duplicate
from pipelines.dicom.header import InstanceHeader, read_header
from pipelines.dicom.series import DicomSeries, group_series
from pipelines.errors import UnusableInputError
from pipelines.limits import MAX_FILES, MAX_UNPACKED_BYTES


@dataclass(frozen=True)
class DirectoryContent:
    """The series that were read from a directory."""

    series: list[DicomSeries]
    read_errors: list[str]
    """A message for each DICOM file that could not be read."""


@contextmanager
def open_as_directory(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a directory. Otherwise extract it as a zip file and yield the temporary directory."""
    if path.is_dir():
        yield path
        return
    with TemporaryDirectory() as directory:
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
                # zipfile never reads more of a member than the size that it declares.
                if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                    raise UnusableInputError(
                        f"{path} unpacks to more than {MAX_FILES:,} files or {MAX_UNPACKED_BYTES // 10**9} GB. "
                        "Give fewer exams at a time."
                    )
                archive.extractall(directory)
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:  # RuntimeError: password, unknown method
            raise UnusableInputError(
                f"{path} is not a directory or a readable zip file ({error}). Give a directory."
            ) from error
        yield Path(directory)


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the DICOM files under `directory`, except DICOMDIR files."""
    if len(paths := list(islice(directory.rglob("*"), MAX_FILES + 1))) > MAX_FILES:
        raise UnusableInputError(f"{directory} holds more than {MAX_FILES:,} files. Give fewer exams at a time.")
    return [path for path in sorted(paths) if path.is_file() and path.name.upper() != "DICOMDIR" and is_dicom(path)]


def read_directory(directory: Path) -> DirectoryContent:
    """Read the headers of the DICOM files under `directory` and group them into series.

    Raises UnusableInputError if no file is readable, or if two files with the same UID conflict.
    """
    instances: dict[tuple[str, str], InstanceHeader] = {}
    read_errors = []
    for path in list_dicom_files(directory):
        try:
            instance = read_header(path)
        except UnusableInputError as error:
            read_errors.append(str(error))
            continue
        # Some anonymisers repeat instance UIDs across series.
        key = instance.series_instance_uid, instance.sop_instance_uid
        kind = classify_duplicate(instances[key], instance) if key in instances else DuplicateKind.BETTER
        if kind is DuplicateKind.CONFLICT:
            raise UnusableInputError(
                f"{instances[key].path} and {path} have the same UID but differ in patient, position or pixels. "
                "Remove the wrong one."
            )
        if kind is DuplicateKind.BETTER:
            instances[key] = instance
    if not instances:
        detail = read_errors[0] if read_errors else "Give the directory that the scanner or PACS exported, unpacked."
        raise UnusableInputError(f"{directory} holds no readable DICOM file. {detail}")
    return DirectoryContent(group_series(instances.values()), read_errors)
