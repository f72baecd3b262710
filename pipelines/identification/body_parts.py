"""Classification of MR studies by body part. Any single attribute can be wrong, so an uncertain case is never OTHER."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pipelines.dicom.header import Anatomy, Contrast, InstanceHeader
from pipelines.dicom.series import DicomSeries
from pipelines.identification.body_part_names import BodyPart, find_body_parts, has_only_other_parts, normalise_name
from pipelines.identification.names import parse_other_kind, parse_weighting
from pipelines.identification.weighting import classify_weighting
from pipelines.vocabulary import Role

MIN_BRAIN_EXTENT_MM = 115
"""The minimum extent, along every axis, of a series that covers a whole brain."""
# The longer side of a slice. Joints are scanned with up to 160 mm, the trunk with over 300 mm.
_HEAD_FIELD_OF_VIEW_MM = (165, 305)
_FLAIR_NAME, _BRAIN_T1_NAME = re.compile(r"flair|dark[ -]?fl"), re.compile(r"mp[ -]?2?rage|bravo")


@dataclass(frozen=True)
class SeriesHints:
    """The attributes of a series that indicate its body part, from a header or from an archive's query response."""

    name: str
    anatomy: Anatomy
    contrast: Contrast | None = None
    field_of_view_mm: float | None = None


def classify_series(hints: SeriesHints) -> BodyPart:
    """Return the body part from `hints`: by the name, else by a brain-only sequence, else by the other attributes."""
    if named_parts := find_body_parts(hints.name):
        return BodyPart.HEAD if BodyPart.HEAD in named_parts else BodyPart.OTHER
    anatomy = hints.anatomy
    tag_parts, study_parts = find_body_parts(anatomy.body_part), find_body_parts(anatomy.procedure)
    if study_parts == {BodyPart.HEAD} or (BodyPart.HEAD in tag_parts and study_parts != {BodyPart.OTHER}):
        return BodyPart.HEAD
    is_other_setup = anatomy.is_feet_first or has_only_other_parts(anatomy.coil)
    other_vote_count = sum((tag_parts == {BodyPart.OTHER}, study_parts == {BodyPart.OTHER}, is_other_setup))
    fits_head = _fits_head(hints)
    if _is_t2_flair(hints) and (other_vote_count < 2 or fits_head is not False):
        return BodyPart.HEAD
    is_head_coil = find_body_parts(anatomy.coil) == {BodyPart.HEAD}
    is_brain_setup = _BRAIN_T1_NAME.search(normalise_name(hints.name)) or is_head_coil
    if is_brain_setup and other_vote_count <= bool(fits_head):
        return BodyPart.HEAD
    is_undisputed = other_vote_count > 0 and BodyPart.HEAD not in tag_parts | study_parts
    return BodyPart.OTHER if is_undisputed or fits_head is False else BodyPart.UNKNOWN


def classify_image(image: InstanceHeader) -> BodyPart:
    """Return the body part of the MR instance `image`."""
    frame = image.frames[0]
    sides_mm = [count * step for count, step in zip(frame.size, frame.pixel_spacing_mm, strict=False)]
    name = image.description or image.protocol_name
    return classify_series(SeriesHints(name, image.anatomy, frame.contrast, max(sides_mm, default=None)))


def combine_body_parts(series: Iterable[tuple[BodyPart, bool]]) -> BodyPart:
    """Return a study's body part from `series`, which pairs each body part with whether it could be a brain volume."""
    series = list(series)
    parts = {part for part, _ in series}
    if BodyPart.HEAD in parts:
        return BodyPart.HEAD
    if BodyPart.OTHER in parts and (BodyPart.UNKNOWN, True) not in series:
        return BodyPart.OTHER
    return BodyPart.UNKNOWN


def classify_study(series: Iterable[DicomSeries]) -> BodyPart:
    """Return the body part of the study that consists of the MR `series`."""
    parts = {member: classify_image(member.header) for member in series}
    return combine_body_parts(
        (part, part is BodyPart.UNKNOWN and _may_be_brain_volume(member)) for member, part in parts.items()
    )


def _may_be_brain_volume(series: DicomSeries) -> bool:
    """Return whether `series` is structural and may cover a brain. A stack without a grid may only lack some slices."""
    return any(
        classify_weighting(stack).role is not Role.OTHER
        and (stack.grid is None or stack.grid.extent_mm.min() >= MIN_BRAIN_EXTENT_MM)
        for stack in series.stacks
    )


def _fits_head(hints: SeriesHints) -> bool | None:
    """Return whether the field of view fits a head, or None if it is unknown or is a localizer's or projection's."""
    if hints.field_of_view_mm is None or parse_other_kind(hints.name) in ("a localizer", "a projection"):
        return None
    return _HEAD_FIELD_OF_VIEW_MM[0] <= hints.field_of_view_mm <= _HEAD_FIELD_OF_VIEW_MM[1]


def _is_t2_flair(hints: SeriesHints) -> bool:
    """Return whether `hints` indicate a T2 FLAIR, not the short-TI STIR or T1 FLAIR of spines and joints."""
    if hints.contrast and hints.contrast.inversion_ms and hints.contrast.echo_ms:
        return hints.contrast.inversion_ms >= 1300 and hints.contrast.echo_ms >= 60
    return bool(_FLAIR_NAME.search(normalise_name(hints.name))) and parse_weighting(hints.name) is Role.FLAIR
