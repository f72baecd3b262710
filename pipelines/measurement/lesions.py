"""Splits the voxels of one label into lesion components, and measures them."""

from dataclasses import dataclass
from functools import cached_property

import cc3d
import numpy as np
from scipy import ndimage

from pipelines.imaging.resampling import get_mask_box, has_thick_slices
from pipelines.imaging.volume import Array, Grid, Volume
from pipelines.measurement.diameters import measure_diameters
from pipelines.measurement.lesion_types import LesionMeasurement
from pipelines.measurement.midline import Midline
from pipelines.vocabulary import MIN_LESION_ML, Label

_MAX_GAP_MM = 3
_MIN_MEASURABLE_MM = 10
_NE_TARGET_COUNT, _SMALL_NE_ML = 3, 0.4


@dataclass(frozen=True, eq=False)
class LesionComponent:
    """A connected component of one label. It counts as a lesion unless it `is_subthreshold`."""

    mask: Volume
    """Cropped, with the measurement planes along the first axis."""

    @cached_property
    def volume_ml(self) -> float:
        return round(self.mask.get_nonzero_ml(), 3)

    @property
    def is_subthreshold(self) -> bool:
        return self.volume_ml < MIN_LESION_ML

    @cached_property
    def points(self) -> Array:
        """Sample points in patient coordinates, about 1 mm apart, also within thick slices."""
        subdivisions = np.round(self.mask.grid.spacing_mm).clip(1)
        offsets = (np.array(list(np.ndindex(*subdivisions.astype(int)))) + 0.5) / subdivisions - 0.5
        return self.mask.grid.to_patient((np.argwhere(self.mask.array)[:, None] + offsets).reshape(-1, 3))

    def get_indices(self, grid: Grid) -> tuple[Array, ...]:
        """Return the indices of the component's voxels in `grid`, which must be the grid of its label map."""
        return tuple(grid.to_index(self.mask.grid.to_patient(np.argwhere(self.mask.array))).round().astype(int).T)

    @cached_property
    def centre(self) -> list[float]:
        return list(self.points.mean(axis=0).round(1).tolist())


def find_components(labels: Volume, label: Label) -> list[LesionComponent]:
    """Return the components of `label` in `labels`, largest first.

    A ring is often fragmented, so fragments that touch after dilation form one component.
    """
    mask = labels.with_array(labels.array == label).reorient()
    if not mask.array.any():
        return []
    mask = _orient_for_measurement(mask.crop(get_mask_box(mask, 0)))
    # The dilation extends just under 1.5 mm beyond a voxel's face, which closes gaps of about 3 mm.
    dilation_mm = (_MAX_GAP_MM + mask.grid.spacing_mm.min()) / 2 - 0.01
    ids = cc3d.connected_components(ndimage.distance_transform_edt(~mask.array, mask.grid.spacing_mm) <= dilation_mm)
    ids *= mask.array
    boxes = enumerate(ndimage.find_objects(ids), 1)
    components = [LesionComponent(Volume(ids[box] == index, mask.grid.crop(box))) for index, box in boxes]
    return sorted(components, key=lambda component: -component.volume_ml)


def _orient_for_measurement(axial: Volume) -> Volume:
    """Return `axial` with the measurement planes first: the acquired slices if they are thick, otherwise axial."""
    slice_axis = int(axial.grid.spacing_mm.argmax()) if has_thick_slices(axial.grid) else 0
    order = (slice_axis, *(axis for axis in range(3) if axis != slice_axis))
    return Volume(np.ascontiguousarray(axial.array.transpose(order)), axial.grid.reorder_axes(order, ()))


def measure_lesions(labels: Volume, label: Label, midline: Midline) -> list[LesionMeasurement]:
    """Measure each component of `label` in `labels` that is not subthreshold, in the order of `find_components`.

    `midline` determines the side. FLAIR can show dozens of small foci, so those that cannot be targets get coarse
    diameters.
    """
    measurements = []
    for index, component in enumerate(find_components(labels, label)):
        if not component.is_subthreshold:
            is_coarse = label is Label.NE and index >= _NE_TARGET_COUNT and component.volume_ml < _SMALL_NE_ML
            measurements.append(_measure_component(component, midline, is_coarse=is_coarse))
    return measurements


def _measure_component(component: LesionComponent, midline: Midline, *, is_coarse: bool) -> LesionMeasurement:
    grid = component.mask.grid
    min_mm = max(_MIN_MEASURABLE_MM, 2 * grid.spacing_mm[0])
    diameters = measure_diameters(component.mask, min_mm, is_coarse=is_coarse)
    has_min_depth = grid.shape[0] >= 2 and grid.extent_mm[0] >= _MIN_MEASURABLE_MM - 0.01
    return LesionMeasurement(
        volume_ml=component.volume_ml,
        side=midline.classify_side(component.points[::5]),
        long_mm=diameters.long_mm,
        short_mm=diameters.short_mm,
        is_measurable=bool(has_min_depth and diameters.short_mm >= min_mm),
        centre_lps=component.centre,
        long_axis_lps=diameters.long_axis.round(2).tolist(),
        short_axis_lps=diameters.short_axis.round(2).tolist(),
    )
