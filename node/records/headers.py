"""Reads the headers of stored objects, and groups them into stacks and exams."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import queries
from db.states import InstanceState
from db.tables import Exam, Instance, Series
from node.settings.preferences import build_preferences
from node.site import Site
from pipelines.dicom.header import InstanceHeader, read_header
from pipelines.dicom.series import Stack, group_series
from pipelines.errors import UnusableInputError
from pipelines.identification.exams import DicomExam, group_exams
from pipelines.identification.preferences import Preferences
from pipelines.vocabulary import Role


@lru_cache(maxsize=10_000)
def _read_cached_header(path: Path, _modified_ns: int) -> InstanceHeader:
    """Cache the header, which is read again after the quiet period. Only `erase` rewrites a stored file."""
    return read_header(path)


def read_stored_header(site: Site, sha256: str) -> InstanceHeader:
    """Return the header of object `sha256`, with its sender's default issuer if it has none.

    Raise UnusableInputError if the file is missing or unreadable.
    """
    path = site.storage.get_image_path(sha256)
    try:
        header = _read_cached_header(path, path.stat().st_mtime_ns)
    except FileNotFoundError as error:
        raise UnusableInputError(f"{path.name} is missing from data_dir. Send the image again.") from error
    issuer = header.patient.issuer or site.settings.listener.default_issuers.get(header.sender, "")
    return replace(header, patient=replace(header.patient, issuer=issuer))


def read_stacks(site: Site, exam_id: int, series_uid: str) -> list[Stack]:
    """Return the stacks of series `series_uid` of exam `exam_id`, from those of its images that are in use."""
    in_series = Series.exam_id == exam_id, Series.series_instance_uid == series_uid
    with site.database.begin_read() as session:
        query = select(Instance.sha256).join(Series).where(*in_series, Instance.state == InstanceState.IN_USE)
        image_hashes = session.scalars(query).all()
    headers = (read_stored_header(site, sha256) for sha256 in image_hashes)
    return [stack for series in group_series(headers) for stack in series.stacks]


def read_headers(site: Site, rows: Iterable[Instance]) -> dict[Instance, InstanceHeader]:
    """Return the header of each of `rows` whose file is readable."""
    headers = {}
    for row in rows:
        with suppress(UnusableInputError):
            headers[row] = read_stored_header(site, row.sha256)
    return headers


def list_image_hashes(session: Session, exams: Iterable[Exam]) -> list[str]:
    """Return the SHA-256 of each image of `exams` that is in use."""
    return [instance.sha256 for instance in queries.list_instances(session, exams, InstanceState.IN_USE)]


def get_exam_preferences(site: Site, exam: Exam) -> Preferences:
    """Return the series preferences for `exam`, from the settings, the previous result and the user's overrides."""
    summaries = {
        (prior.date, prior.id): prior.trusted_result.summary
        for prior in exam.patient.all_exams
        if prior.trusted_result and prior.date and exam.date and prior.date < exam.date
    }
    assigned_roles = {uid: Role(role) for role, uid in (exam.series_overrides or {}).items()}
    previous_summary = summaries[max(summaries)] if summaries else None
    return replace(build_preferences(site.settings, previous_summary), assigned_roles=assigned_roles)


def read_exams(site: Site, image_hashes: list[str], preferences: Preferences) -> list[DicomExam]:
    """Group the stored images with `image_hashes` into exams, and select their series by `preferences`."""
    return group_exams(group_series(read_stored_header(site, sha256) for sha256 in image_hashes), preferences)
