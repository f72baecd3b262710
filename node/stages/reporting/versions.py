"""Derives version numbers and predecessor references from the outputs that were sent for an exam."""

from pydicom import Dataset

from db.tables import Exam, utc_now
from node.records.deliveries import read_output
from node.settings.output_kinds import OutputKind
from node.site import Site


def get_next_version(exam: Exam) -> int:
    """Return the version number of the next report or notice for `exam`.

    The outputs of one report share a directory, and those of one notice share a timestamp.
    """
    sent = (output for output in exam.outputs if output.may_be_in_pacs)
    reports = (output for output in sent if output.is_notice or OutputKind(output.kind).depends_on_assessment)
    return 1 + len({output.directory or output.created_at for output in reports})


def format_edition(version: int) -> str:
    """Return `version` and the current UTC date as a suffix for series descriptions."""
    return f"v{version} {utc_now():%Y-%m-%d}"


def read_sent_objects(site: Site, exam: Exam, kind: OutputKind) -> list[Dataset]:
    """Return the objects of `kind` for `exam` that a destination may have, oldest first. Only SEGs include pixels."""
    outputs = (output for output in exam.outputs if output.kind == kind and output.may_be_in_pacs)
    headers_only = kind is not OutputKind.SEG
    return [dataset for output in outputs for dataset in read_output(site, output, headers_only=headers_only)]
