"""Imports studies from a directory, a disc or a zip file."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import select

from db import queries
from db.states import FetchState, InstanceState
from db.tables import Instance, Prior
from node.site import Site
from pipelines.dicom import header
from pipelines.dicom.directory import list_dicom_files, open_as_directory
from pipelines.dicom.rejection_notes import read_rejection_note
from pipelines.errors import UnusableInputError


@dataclass
class ImportSummary:
    """The number of images and the studies that `import_files` copied, and the errors of unreadable files."""

    image_count: int = 0
    study_uids: set[str] = field(default_factory=set)
    read_errors: list[str] = field(default_factory=list)


def import_files(
    site: Site, path: Path, on_progress: Callable[[str], None], *, send: bool, is_brain: bool = False
) -> ImportSummary:
    """Copy the MR images and rejection notes under `path` into the inbox, reporting to `on_progress`.

    Unless `send` is true, new studies are recorded as priors, whose results are not sent. With `is_brain`, no study is
    excluded as another body part. Raises UnusableInputError if there is nothing to import.
    """
    summary, note_study_uids = ImportSummary(), set()
    with open_as_directory(path) as directory:
        files = list_dicom_files(directory)
        for index, file in enumerate(files):
            if index % 200 == 0:
                on_progress(f"Copying file {index + 1:,} of {len(files):,}")
            try:
                instance = header.read_header(file)
                note = read_rejection_note(instance)
            except UnusableInputError as error:
                summary.read_errors.append(str(error))
                continue
            if not (instance.is_mr_image or note):
                continue
            if note:
                note_study_uids.add(instance.study_instance_uid)
            else:
                summary.image_count += 1
                if instance.study_instance_uid not in summary.study_uids:
                    summary.study_uids.add(instance.study_instance_uid)
                    _record_imported_study(site, instance.study_instance_uid, is_prior=not send)
                    if is_brain:
                        _declare_brain(site, instance)
            site.storage.receive_file(file)
    summary.study_uids |= note_study_uids
    if not summary.study_uids:
        cause = next(iter(summary.read_errors), "Specify the directory or zip file that the scanner or PACS exported.")
        raise UnusableInputError(f"{path} holds no readable MR image in DICOM. {cause}")
    return summary


def _declare_brain(site: Site, image: header.InstanceHeader) -> None:
    """Set `is_declared_brain` on the row of `image`. A new row gets a state that is reindexed when the file arrives."""
    with image.path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    with site.database.begin_write() as session:
        row = session.scalar(select(Instance).where(Instance.sha256 == sha256)) or Instance(
            sha256=sha256, sop_instance_uid=image.sop_instance_uid, state=InstanceState.OTHER_BODY_PART
        )
        row.study_instance_uid, row.is_declared_brain = image.study_instance_uid, True
        session.add(row)


def _record_imported_study(site: Site, study_uid: str, *, is_prior: bool) -> None:
    with site.database.begin_write() as session:
        prior = session.get(Prior, study_uid)
        if is_prior and not prior and not queries.find_exams_by_study(session, [study_uid]):
            session.add(Prior(study_instance_uid=study_uid, state=FetchState.DONE))
        elif prior and is_prior and prior.state is FetchState.SKIPPED and not prior.has_exam:
            prior.state = FetchState.DONE
        elif prior and not is_prior:
            prior.was_sent = True
