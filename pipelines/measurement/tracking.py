"""Assigns persistent numbers to lesions, and classifies the change of each since the previous exam."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pipelines.imaging.volume import Array, transform_points
from pipelines.measurement.lesion_types import Lesion, LesionMeasurement, LesionStatus
from pipelines.measurement.lesions import LesionComponent
from pipelines.measurement.matching import Links, match_lesions
from pipelines.vocabulary import Label

_MIN_CHANGE_RATIO = 1.2
# A lesion is new if the subthreshold components at its site had less than this fraction of its volume.
_MIN_PRECURSOR_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class TrackingInput:
    """The components and measurements of one label in one exam."""

    components: list[LesionComponent]
    measurements: list[LesionMeasurement]
    """One for each component that is not subthreshold. Those come first in `components`."""
    to_frame: Array
    """The 4x4 matrix from this exam's patient coordinates to the common frame."""
    stored_lesions: Sequence[Lesion] = ()
    """This exam's lesions as they were last numbered, possibly for an earlier result."""

    @cached_property
    def points(self) -> list[Array]:
        return [transform_points(self.to_frame, component.points) for component in self.components]


@dataclass(eq=False)
class _Track:
    """One lesion over time. Its number is assigned after all exams have been processed."""

    stored_numbers: list[int] = field(default_factory=list)
    number: int = 0


@dataclass(frozen=True)
class _Entry:
    track: _Track
    lesion: Lesion
    parents: tuple[_Track, ...] = ()
    merged_into: _Track | None = None


def track_lesions(
    exams: Sequence[TrackingInput], used_numbers: set[int], free_numbers: Iterator[int], label: Label = Label.CE
) -> list[list[Lesion]]:
    """Return the tracked lesions of each of `exams`, which must be in date order, and update `used_numbers`.

    `exams`, `used_numbers` and `free_numbers` all belong to `label`, since each label is numbered separately. A lesion
    keeps its stored number, so that a late prior or a rerun renames no reported lesion.
    """
    entries_by_exam, tracks, new_indices = [], dict[int, _Track](), set[int]()
    for previous, exam in zip([None, *exams], exams, strict=False):
        links = match_lesions(previous.points, exam.points) if previous else {}
        # A lesion is also new if it grew from a subthreshold component that appeared after the first exam.
        old_indices = {after for before, after in links if before not in new_indices}
        new_indices = set(range(len(exam.components))) - old_indices if previous else set()
        entries, tracks = _advance_tracks(previous, tracks, exam, links, new_indices)
        new_indices -= tracks.keys()
        entries_by_exam.append(entries)
    all_tracks = list(dict.fromkeys(entry.track for entries in entries_by_exam for entry in entries))
    for track in sorted(all_tracks, key=lambda track: min(track.stored_numbers, default=np.inf)):
        track.number = min(set(track.stored_numbers) - used_numbers, default=0) or next(free_numbers)
        used_numbers.add(track.number)
    return [[replace(_resolve_numbers(entry), label=label) for entry in entries] for entries in entries_by_exam]


def _resolve_numbers(entry: _Entry) -> Lesion:
    parents = tuple(sorted(parent.number for parent in entry.parents))
    merged_into = entry.merged_into.number if entry.merged_into else None
    return replace(entry.lesion, number=entry.track.number, parents=parents, merged_into=merged_into)


def _advance_tracks(
    previous: TrackingInput | None, tracks: dict[int, _Track], exam: TrackingInput, links: Links, new_indices: set[int]
) -> tuple[list[_Entry], dict[int, _Track]]:
    """Return the entries of `exam` and its tracks by component index. `tracks` holds those of `previous`."""
    earlier = previous.components if previous else []
    predecessors = _select_predecessors({pair: overlap for pair, overlap in links.items() if pair[0] in tracks})
    entries, updated = [], {}
    for index, component in enumerate(exam.components):
        if component.is_subthreshold and index not in predecessors:
            continue
        updated[index] = track = tracks[predecessors[index]] if index in predecessors else _Track()
        track.stored_numbers += _find_stored_numbers(component, exam.stored_lesions)
        sources = [before for before, after in links if after == index]
        parents = [before for before in sources if before in tracks]
        previous_ml = round(sum(earlier[before].volume_ml for before in sources), 3)
        children = {after for before, after in links if before in parents}
        sibling_count = sum(not exam.components[child].is_subthreshold for child in children)
        status = LesionStatus.FIRST_SEEN
        if previous:
            status = _classify_status(component.volume_ml, previous_ml, len(parents), sibling_count)
        status = LesionStatus.NEW if index in new_indices else status
        is_fragment = status is LesionStatus.SPLIT and index not in predecessors
        lesion = Lesion(0, status, component.volume_ml, previous_ml if previous and not is_fragment else None)
        measured = {"centre_lps": component.centre} if component.is_subthreshold else vars(exam.measurements[index])
        entries.append(_Entry(track, replace(lesion, **measured), tuple(tracks[before] for before in parents)))
    for before in sorted(tracks.keys() - predecessors.values()):
        target = next((updated[after] for source, after in links if source == before and after in updated), None)
        status = LesionStatus.MERGED if target else LesionStatus.GONE
        ended = Lesion(0, status, None if target else 0.0, earlier[before].volume_ml)
        entries.append(_Entry(tracks[before], ended, merged_into=target))
    return entries, updated


def _select_predecessors(links: Links) -> dict[int, int]:
    """Map each later component to the earlier one whose track it continues, greedily by the overlap in `links`."""
    predecessors: dict[int, int] = {}
    for before, after in sorted(links, key=lambda pair: (-links[pair], pair)):
        if after not in predecessors and before not in predecessors.values():
            predecessors[after] = before
    return predecessors


def _classify_status(volume_ml: float, previous_ml: float, parent_count: int, sibling_count: int) -> LesionStatus:
    if not parent_count and previous_ml < _MIN_PRECURSOR_FRACTION * volume_ml:
        return LesionStatus.NEW
    if parent_count > 1 or sibling_count > 1:
        return LesionStatus.MERGED if parent_count > 1 else LesionStatus.SPLIT
    if volume_ml >= _MIN_CHANGE_RATIO * previous_ml:
        return LesionStatus.GROWN
    return LesionStatus.SHRUNK if previous_ml >= _MIN_CHANGE_RATIO * volume_ml else LesionStatus.STABLE


def _find_stored_numbers(component: LesionComponent, stored_lesions: Sequence[Lesion]) -> list[int]:
    """Return a list with the number of the nearest of `stored_lesions`, or an empty one if none is near `component`."""
    radius_mm = max(3.0, float(np.ptp(component.points, axis=0).mean()) / 4)
    centres = {lesion.number: lesion.centre_lps for lesion in stored_lesions if lesion.centre_lps}
    offsets_mm = {number: np.linalg.norm(np.subtract(centre, component.centre)) for number, centre in centres.items()}
    return sorted((number for number in offsets_mm if offsets_mm[number] <= radius_mm), key=offsets_mm.__getitem__)[:1]
