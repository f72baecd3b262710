"""Grouping of instances into series, and splitting of series into stacks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from pipelines.dicom.geometry import are_parallel, arrange_frames, has_duplicate_positions
from pipelines.dicom.header import Contrast, Frame, InstanceHeader
from pipelines.errors import UnusableInputError
from pipelines.imaging.volume import Grid


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the groups of `items` with equal `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


@dataclass(frozen=True, eq=False)
class Stack:
    """The frames of one volume within a series."""

    series: DicomSeries
    frames: tuple[Frame, ...]
    grid: Grid | None
    geometry_error: str = ""
    """The reason that `grid` is None, as a clause about the series."""

    @property
    def contrast(self) -> Contrast:
        return self.frames[0].contrast

    @cached_property
    def instance_by_frame(self) -> list[InstanceHeader]:
        by_path = {instance.path: instance for instance in self.series.instances}
        return [by_path[frame.path] for frame in self.frames]

    @cached_property
    def instances(self) -> list[InstanceHeader]:
        """The distinct instances, in the order of their frames."""
        return list({instance.path: instance for instance in self.instance_by_frame}.values())

    def get_regular_grid(self) -> Grid:
        """Return `grid`. Raises UnusableInputError with `geometry_error` if there is none."""
        if self.grid is None:
            raise UnusableInputError(f"Series {self.series.title} is not one volume: {self.geometry_error}.")
        return self.grid


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """The instances that share a study UID and a series UID."""

    instances: tuple[InstanceHeader, ...]

    @property
    def header(self) -> InstanceHeader:
        """A representative instance, for the attributes that all instances share."""
        return next((instance for instance in self.instances if instance.is_mr_image), self.instances[0])

    @property
    def title(self) -> str:
        prefix = "" if self.header.series_number is None else f"{self.header.series_number} "
        return f'{prefix}"{self.header.description or self.header.protocol_name}"'

    @cached_property
    def acquired_at(self) -> datetime | None:
        return min((instance.acquired_at for instance in self.instances if instance.acquired_at), default=None)

    @cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """The stacks of the series. Empty if it contains no MR image."""
        frames = [frame for instance in self.instances if instance.is_mr_image for frame in instance.frames]
        if not frames:
            return ()
        valid_frames = [frame for frame in frames if frame.has_geometry]
        if self.header.is_colour:
            error = "it is a colour image"
        elif "MOSAIC" in frames[0].contrast.image_type:
            error = "it is a mosaic, with many slices in each image"
        elif not valid_frames:
            error = "its images have no position or orientation"
        else:
            return tuple(map(self._create_stack, _split_frames(_remove_reference_image(valid_frames), _VOLUME_KEYS)))
        return (Stack(self, tuple(frames), None, error),)

    def _create_stack(self, frames: list[Frame]) -> Stack:
        try:
            return Stack(self, *arrange_frames(frames))
        except UnusableInputError as error:
            return Stack(self, tuple(frames), None, str(error))


def _remove_reference_image(frames: list[Frame]) -> list[Frame]:
    """Drop from `frames` the single image in another plane that scanners add to a reformat to locate its slices."""
    if len(frames) > 3 and not are_parallel(frames):
        for candidate in frames[:2]:
            slices = [frame for frame in frames if are_parallel([frame, candidate])]
            if len(slices) == len(frames) - 1 and "DERIVED" in candidate.contrast.image_type:
                return slices
    return frames


# The attributes that distinguish the volumes of a series. Each can vary within a volume, so it is used only if needed.
_VOLUME_KEYS: tuple[Callable[[Frame], Hashable], ...] = (
    lambda frame: frame.contrast.component,
    lambda frame: frame.contrast.echo_ms,
    lambda frame: frame.contrast.inversion_ms,
    lambda frame: frame.contrast.b_value,
    lambda frame: frame.time_point,
    lambda frame: frame.acquisition_number,
    lambda frame: frame.contrast.image_type,
)


def _split_frames(frames: list[Frame], keys: Sequence[Callable[[Frame], Hashable]]) -> list[list[Frame]]:
    echoes_ms = [frame.contrast.echo_ms or 0 for frame in frames]
    is_mixed = max(echoes_ms) > 1.2 * min(echoes_ms) or len({frame.contrast.component for frame in frames}) > 1
    if not keys or not are_parallel(frames) or not (is_mixed or has_duplicate_positions(frames)):
        return [frames]
    return [subgroup for group in group_by(frames, keys[0]) for subgroup in _split_frames(group, keys[1:])]


def group_series(instances: Iterable[InstanceHeader]) -> list[DicomSeries]:
    """Group `instances` into series, in an order that does not depend on the order of the input."""
    ordered = sorted(
        instances, key=lambda item: (item.series_number or 0, item.series_instance_uid, item.sop_instance_uid)
    )
    groups = group_by(ordered, lambda instance: (instance.study_instance_uid, instance.series_instance_uid))
    return [DicomSeries(tuple(group)) for group in groups]
