"""nnU-Net's image preprocessing, shared by training and inference, and its inverse for the output."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import fill_voids
import numpy as np
import torch
from scipy import ndimage
from torch.nn.functional import interpolate

from pipelines.imaging.volume import Array, Box, get_bounding_box
from pipelines.inference.normalisation import normalise_by_median, normalise_by_z_score
from pipelines.inference.plans import Plans

_ANISOTROPY_THRESHOLD = 3
_NETWORK_FIELDS = ("architecture", "patch_size", "channel_names", "outputs", "has_regions")


@dataclass(frozen=True, eq=False)
class CroppedImages:
    """Images cropped to `box`, with the hole-filled `mask` of their non-zero voxels."""

    images: list[Array]
    mask: Array
    box: Box


def crop_to_nonzero(images: Sequence[Array]) -> CroppedImages:
    """Crop `images` to the bounding box of the voxels that are non-zero in any of them."""
    nonzero = np.logical_or.reduce([image != 0 for image in images])
    box = get_bounding_box(nonzero)
    mask = fill_voids.fill(nonzero[box]).astype(bool)
    return CroppedImages([image[box].astype(np.float32) for image in images], mask, box)


class NetworkInput:
    """The `channels` that a network with `plans` takes for the `cropped` images, whose voxels have `spacing_mm`."""

    def __init__(self, cropped: CroppedImages, spacing_mm: Array, plans: Plans) -> None:
        self._plans = plans
        images = [image.transpose(plans.transpose) for image in cropped.images]
        mask = cropped.mask.transpose(plans.transpose)
        self._shape, self._spacing_mm = mask.shape, spacing_mm[list(plans.transpose)]
        shape = tuple(round(size) for size in self._spacing_mm / plans.spacing_mm * self._shape)
        thick_axis = _find_thick_axis(self._spacing_mm, np.array(plans.spacing_mm), plans.resampling)
        if plans.version == 2:  # v2 normalises and then resamples, and v1 resamples first
            images = self._normalise_images(images, mask)
        if shape != self._shape:
            images = [_resize_image(image, shape, thick_axis, plans.resampling) for image in images]
            mask_channel = torch.from_numpy(mask.astype(np.float32))[None]
            mask = _resize_linearly(mask_channel, shape, thick_axis)[0].numpy() >= 0.5
        images = self._normalise_images(images, mask) if plans.version == 1 else images
        self.channels = torch.from_numpy(np.stack(images))

    def is_compatible(self, plans: Plans) -> bool:
        """Return whether a network with `plans` takes the same input."""
        input_fields = (field.name for field in fields(plans) if field.name not in _NETWORK_FIELDS)
        return all(getattr(plans, name) == getattr(self._plans, name) for name in input_fields)

    def restore_geometry(self, output: torch.Tensor) -> torch.Tensor:
        """Resample and transpose the network's `output` to the grid of the cropped images."""
        if output.shape[1:] != self._shape:
            thick_axis = _find_thick_axis(np.array(self._plans.spacing_mm), self._spacing_mm, self._plans.resampling)
            output = _resize_linearly(output, self._shape, thick_axis)
        return output.permute(0, *(int(axis) + 1 for axis in np.argsort(self._plans.transpose)))

    def _normalise_images(self, images: list[Array], mask: Array) -> list[Array]:
        settings = zip(images, self._plans.normalisations, self._plans.masked, strict=True)
        return [_normalise_image(image, scheme, mask if masked else None) for image, scheme, masked in settings]


def _normalise_image(image: Array, scheme: str, mask: Array | None) -> Array:
    if scheme == "median":
        return normalise_by_median(image, mask)
    if scheme == "0 to 1":
        return np.asarray((image - image.min()) / max(np.ptp(image), 1e-8))
    return normalise_by_z_score(image, mask) if scheme == "z-score" else image


def _find_thick_axis(source_mm: Array, target_mm: Array, resampling: dict[str, Any]) -> int | None:
    """Return the axis with much thicker slices, along which nnU-Net interpolates by nearest neighbour, or None."""
    forced = resampling["force_separate_z"]
    for spacing_mm in (source_mm, target_mm):
        if forced or (forced is None and spacing_mm.max() > _ANISOTROPY_THRESHOLD * spacing_mm.min()):
            (thickest,) = np.nonzero(np.isclose(spacing_mm, spacing_mm.max()))
            return int(thickest[0]) if len(thickest) == 1 else None
    return None


def _zoom_image(image: Array, shape: Sequence[int], order: int) -> Array:
    zoomed = ndimage.zoom(image, np.divide(shape, image.shape), order=order, mode="nearest", grid_mode=True)
    return np.asarray(zoomed.clip(image.min(), image.max()))


def _resize_image(image: Array, shape: tuple[int, ...], thick_axis: int | None, resampling: dict[str, Any]) -> Array:
    if thick_axis is None:
        return _zoom_image(image, shape, resampling["order"])
    in_plane = np.delete(shape, thick_axis).tolist()
    slices = [_zoom_image(plane, in_plane, resampling["order"]) for plane in np.moveaxis(image, thick_axis, 0)]
    return _zoom_image(np.stack(slices, thick_axis), shape, resampling["order_z"])


def _resize_linearly(channels: torch.Tensor, shape: tuple[int, ...], thick_axis: int | None) -> torch.Tensor:
    if thick_axis is not None:
        old_size, new_size = channels.shape[thick_axis + 1], shape[thick_axis]
        nearest = ((torch.arange(new_size, dtype=torch.float64) + 0.5) * (old_size / new_size)).long()
        channels = channels.index_select(thick_axis + 1, nearest.to(channels.device))
    resized: torch.Tensor = interpolate(channels[None], shape, mode="trilinear")[0]
    return resized
