"""Comparison of two files with the same SOP Instance UID."""

import filecmp
import hashlib
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from pipelines.dicom.header import InstanceHeader
from pipelines.dicom.pixels import read_pixels
from pipelines.errors import UnusableInputError


class DuplicateKind(Enum):
    """The relation of a new file to the stored file with the same UID."""

    SAME = auto()
    """The same image, possibly in another encoding or with tags that a PACS added."""
    BETTER = auto()
    """The stored file is damaged or lossy and the new file is not."""
    CONFLICT = auto()
    """The patient, study, geometry or pixel data differ."""


def classify_duplicate(stored: InstanceHeader, new: InstanceHeader) -> DuplicateKind:
    """Return how `new` relates to `stored`, which has the same SOP Instance UID."""
    if filecmp.cmp(stored.path, new.path, shallow=False):
        return DuplicateKind.SAME
    if _get_identity(stored) != _get_identity(new) or len({stored.patient.issuer, new.patient.issuer} - {""}) > 1:
        return DuplicateKind.CONFLICT
    if not stored.is_mr_image:
        return DuplicateKind.SAME
    try:
        new_pixels = read_pixels(new.path)
    except UnusableInputError:
        return DuplicateKind.SAME
    try:
        stored_pixels = read_pixels(stored.path)
    except UnusableInputError:
        return DuplicateKind.BETTER
    if _get_geometry(stored) != _get_geometry(new):
        return DuplicateKind.CONFLICT
    if stored.is_lossy != new.is_lossy:
        return DuplicateKind.BETTER if stored.is_lossy else DuplicateKind.SAME
    return DuplicateKind.SAME if np.array_equal(stored_pixels, new_pixels) else DuplicateKind.CONFLICT


def fingerprint_owner(instance: InstanceHeader) -> tuple[str, str, str]:
    """Return hashes of the study UID and patient ID of `instance`: alone, with issuer, and with birth date and sex."""
    patient, owner = instance.patient, (instance.study_instance_uid, instance.patient.id)
    demographics = patient.birth_date, patient.sex
    return _hash_values(*owner), _hash_values(*owner, patient.issuer), _hash_values(*owner, *demographics)


def fingerprint_conflict(stored: InstanceHeader, new: InstanceHeader) -> str:
    """Return a hash of what makes `new` conflict with `stored`. It is the same for any lossless encoding of `new`."""
    (stored_id, _, stored_demographics), (by_id, by_issuer, by_demographics) = map(fingerprint_owner, (stored, new))
    if by_id != stored_id:
        return by_id
    if len({stored.patient.issuer, new.patient.issuer} - {""}) > 1:
        return by_issuer
    if by_demographics != stored_demographics:
        return by_demographics
    uids = new.series_instance_uid, new.sop_instance_uid
    if _get_geometry(stored) != _get_geometry(new):
        return _hash_values(*uids, _get_geometry(new))
    return _hash_values(*uids, hashlib.sha256(read_pixels(new.path).astype(np.float32).tobytes()).hexdigest())


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _get_identity(instance: InstanceHeader) -> object:
    """Return the patient and study UID without the name and issuer, which a PACS may correct or add."""
    return replace(instance.patient, name="", issuer=""), instance.study_instance_uid


def _get_geometry(instance: InstanceHeader) -> object:
    return [(frame.position, frame.orientation, frame.pixel_spacing_mm) for frame in instance.frames]
