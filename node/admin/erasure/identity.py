"""Reading and removing the patient identity in a stored DICOM file."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pydicom
from pydicom import DataElement, Dataset

from node.dicom.file_head import HEAD_BYTES, read_file_head
from node.storage import replace_atomically, sync_path
from pipelines.dicom.header import read_header

_PATIENT_NAME_TAG, _PATIENT_ID_TAG = b"\x10\0\x10\0", b"\x10\0\x20\0"
_PATIENT_AND_VISIT_GROUPS = (0x0010, 0x0038)
_EMPTIED_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID")
_DELETED_KEYWORDS = ("OriginalAttributesSequence", "RequestAttributesSequence", "ReferencedPatientSequence")
_TEXT_VRS = ("LO", "SH", "LT", "ST", "UT", "UC", "PN")
_MIN_IDENTIFIER_LENGTH = 4  # a shorter identifier, such as "T1" or "3", also occurs in descriptions by chance


@dataclass(frozen=True)
class FileIdentity:
    """The patient and study attributes of a DICOM file."""

    patient_id: str
    issuer: str | None
    """None if the header is too damaged to read it."""
    name: str
    study_uid: str = ""


def read_identity(file: IO[bytes], default_issuers: Mapping[str, str]) -> FileIdentity | None:
    """Return the identity in `file`, or None if it has none. `default_issuers` maps sending AE titles to issuers.

    Unlike `read_header`, it accepts truncated and damaged files.
    """
    with suppress(Exception):  # pydicom raises many exception types on damaged files
        head = read_file_head(file)
        keywords = ("PatientID", "IssuerOfPatientID", "PatientName", "StudyInstanceUID")
        patient_id, issuer, name, study_uid = (_get_text(head.dataset, keyword) for keyword in keywords)
        if "PatientID" in head.dataset:
            default_issuer = default_issuers.get(_get_text(head.file_meta, "SendingApplicationEntityTitle"), "")
            return FileIdentity(patient_id, issuer or default_issuer, name, study_uid)
    file.seek(0)
    content = file.read(HEAD_BYTES)
    patient_id, name = _find_raw_value(content, _PATIENT_ID_TAG), _find_raw_value(content, _PATIENT_NAME_TAG)
    return FileIdentity(patient_id, None, name) if patient_id or name else None


def remove_identity(path: Path, identifiers: Collection[str]) -> None:
    """Rewrite `path` without patient, visit and private attributes, and without `identifiers` in any text value.

    Pixel data, geometry and UIDs are unchanged. The age is kept, since the models' age limit depends on it.
    """
    dataset, age_years = pydicom.dcmread(path), read_header(path).age_years
    patterns = [
        r"[\s^,]+".join(map(re.escape, identifier.replace("^", " ").split()))
        for identifier in identifiers
        if len(identifier.replace("^", "").strip()) >= _MIN_IDENTIFIER_LENGTH
    ]
    pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(patterns)})(?![^\W_])", re.IGNORECASE)

    def clean_element(parent: Dataset, element: DataElement) -> None:
        if element.tag.group in _PATIENT_AND_VISIT_GROUPS or element.keyword in _DELETED_KEYWORDS:
            del parent[element.tag]
        elif patterns and element.VR in _TEXT_VRS and element.keyword != "CodeValue" and not element.is_empty:
            text = "\\".join(map(str, element.value)) if element.VM > 1 else str(element.value)
            if pattern.search(text):
                element.value = pattern.sub("", text).strip()

    dataset.remove_private_tags()
    dataset.walk(clean_element)
    for keyword in _EMPTIED_KEYWORDS:
        setattr(dataset, keyword, "")
    if age_years:
        dataset.PatientAge = f"{max(1, int(age_years)):03}Y"
    dataset.preamble = bytes(128)
    with replace_atomically(path) as temporary_path:
        dataset.save_as(temporary_path)
        sync_path(temporary_path)
    sync_path(path.parent)


def _get_text(dataset: Dataset, keyword: str) -> str:
    """Return the value of `keyword`, normalised as in `read_header`."""
    if keyword not in dataset or (element := dataset[keyword]).is_empty:
        return ""
    return "\\".join(map(str, element.value if element.VM > 1 else [element.value])).replace("\0", "").strip()


def _find_raw_value(content: bytes, tag: bytes) -> str:
    """Return the value of the first short text element with the little-endian `tag`, in explicit or implicit VR."""
    match = re.search(re.escape(tag) + rb"(?:(?:LO|PN)(.)\x00|(.)\x00\x00\x00)", content, re.DOTALL)
    if not match:
        return ""
    return content[match.end() : match.end() + ord(match[1] or match[2])].decode(errors="replace").strip("\0 ")
