"""Random training patches: anatomy from the cases, with synthetic lesions and post-operative changes."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn.functional import grid_sample

from pipelines.imaging.volume import Array
from pipelines.research.synthesis.arrays import Patch
from pipelines.research.synthesis.space import VoxelSpace, blur_volume, compute_signed_distance
from pipelines.research.synthesis.surgery import generate_cavity_mask, insert_cavity, insert_dura
from pipelines.research.synthesis.vessels import insert_vessels
from pipelines.research.training.scanner import simulate_exam
from pipelines.research.training.sources import BACKGROUND, PatchSource
from pipelines.vocabulary import SEQUENCES, Label, Role


@dataclass(frozen=True)
class Batch:
    """The number and shape of the patches in one training step."""

    patch_count: int
    shape: tuple[int, int, int]
    is_paired: bool = False
    """Each patch appears twice: with a fine protocol in the batch's first half, and a coarse one in its second."""


def sample_batch(
    sources: list[PatchSource], batch: Batch, device: torch.device, rng: np.random.Generator, *, surgery: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the normalised images and labels of a random `batch` from `sources`.

    `surgery` adds synthetic cavities, vessels and dura.
    """
    space = VoxelSpace(batch.shape, device, rng)
    patches = [
        _sample_patch(sources, space, is_on_tumour=index % 2 == 0, surgery=surgery)
        for index in range(batch.patch_count)
    ]
    if batch.is_paired:
        views = [(patch, is_coarse) for is_coarse in (False, True) for patch in patches]
    else:
        views = [(patch, rng.random() < 0.5) for patch in patches]
    images = [simulate_exam(patch, is_coarse=is_coarse) for patch, is_coarse in views]
    return torch.stack(images), torch.stack([patch.labels for patch, _ in views])


def _sample_patch(sources: list[PatchSource], space: VoxelSpace, *, is_on_tumour: bool, surgery: bool) -> Patch:
    rng = space.rng
    source = sources[rng.integers(len(sources))]
    is_glioma = source.roles == SEQUENCES  # other cases are not skull-stripped
    matrix, offset, elastic_mm = _sample_transform(source, space, is_on_tumour=is_on_tumour)
    is_symmetric = is_glioma and not is_on_tumour and rng.random() < 0.25
    patch = _resample_source(source, space, matrix, offset, elastic_mm, is_symmetric=is_symmetric)
    if not is_glioma:
        return patch

    def sample_point(*labels: int) -> Array:
        """Return a patch index of the first of `labels` that the case has, inside the patch if possible."""
        label = next((label for label in labels if label in source.points and not is_symmetric), BACKGROUND)
        points = (source.points[label] - offset) @ np.linalg.inv(matrix).T
        inside = points[((points >= 0) & (points < space.shape)).all(1)]
        return np.asarray(rng.choice(inside if len(inside) else points))

    donors = [donor for donor in sources if Label.CE in donor.points]
    if donors and rng.random() < 0.25:
        _paste_lesion(patch, donors[rng.integers(len(donors))], sample_point(), rng.uniform(0.3, 1), core_only=False)
    craniotomy_site = sample_point() if rng.random() < 0.15 else None
    recurrence_site = sample_point(Label.NE) if rng.random() < 0.7 else sample_point()
    if surgery and rng.random() < 0.55:
        centre = sample_point(Label.CORE, Label.CE, Label.NE) if rng.random() < 0.75 else sample_point()
        outward = centre - np.linalg.solve(matrix, source.shape / 2 - offset) + rng.normal(0, 8, 3)
        outward /= np.linalg.norm(outward)
        insert_cavity(patch, generate_cavity_mask(patch, centre, outward))
        craniotomy_site, recurrence_site = centre + 25 * outward, centre + rng.normal(0, 11, 3)
    if donors and rng.random() < 0.3:
        _paste_lesion(patch, donors[rng.integers(len(donors))], recurrence_site, rng.uniform(0.18, 0.6), core_only=True)
    if surgery and rng.random() < 0.25:
        insert_vessels(patch, sample_point(Label.NE))
    depth_mm = compute_signed_distance(patch.brain_mask)
    _insert_skull(patch, depth_mm)
    if surgery:
        insert_dura(patch, depth_mm, craniotomy_site)
    if rng.random() < 0.55:  # brain extractors differ by a few millimetres
        margin_mm = rng.uniform(-0.8, 2.2) + rng.uniform(0, 3 if rng.random() < 0.3 else 1) * space.generate_noise(30)
        patch.brain_mask = (depth_mm + margin_mm.clamp_(-1.5, 6.3) > 0) | (patch.labels > 0)
    return patch


def _sample_transform(source: PatchSource, space: VoxelSpace, *, is_on_tumour: bool) -> tuple[Array, Array, float]:
    """Return the matrix and offset from patch indices to source indices, and the elastic amplitude in mm."""
    rng, shape = space.rng, np.array(space.shape)
    label = rng.choice([Label.CE] * 3 + [Label.NE] if is_on_tumour else [BACKGROUND, Label.NE, Label.CAVITY])
    points = source.points.get(int(label), source.points.get(Label.NE, source.points[BACKGROUND]))
    if not is_on_tumour and source.hard_negatives and rng.random() < 0.45:
        points = source.hard_negatives[rng.integers(len(source.hard_negatives))]
    max_offset = np.maximum((source.shape - shape) / 2, 0) + shape / 10
    centre = rng.choice(points) + rng.uniform(-shape / 4, shape / 4)
    centre = np.clip(centre, source.shape / 2 - max_offset, source.shape / 2 + max_offset)
    matrix = np.diag([1.0, 1.0, rng.choice([-1.0, 1.0])])
    if rng.random() < 0.35:  # interpolation blurs, so some patches stay on the voxel lattice
        return matrix, (centre - matrix @ shape / 2).round(), 0
    scales = np.exp(rng.uniform(-0.18, 0.22) + rng.normal(0, 0.05, 3))
    matrix = Rotation.from_rotvec(rng.normal(0, [0.17, 0.14, 0.24])).as_matrix() @ matrix * scales
    return matrix, centre - matrix @ shape / 2, rng.uniform(0, 3) if rng.random() < 0.6 else 0


def _resample_source(
    source: PatchSource,
    space: VoxelSpace,
    matrix: Array,
    offset: Array,
    elastic_mm: float = 0,
    *,
    is_symmetric: bool = False,
) -> Patch:
    """Return the patch of `source` under the transform given by `matrix`, `offset` and `elastic_mm`.

    `is_symmetric` mirrors the hemisphere with less tumour onto the other, which mostly gives a tumour-free brain.
    """
    scales = 2 / np.maximum(source.shape - 1, 1)  # grid_sample's coordinates run from -1 to 1
    coordinates = [
        space.project_indices(matrix[axis] * scales[axis], offset[axis] * scales[axis] - 1) for axis in range(3)
    ]
    for coordinate, scale in zip(coordinates, scales, strict=True) if elastic_mm else ():
        coordinate.add_(space.generate_noise(26), alpha=elastic_mm * scale)
    if is_symmetric:
        tumour_column = source.points.get(Label.NE, source.points[BACKGROUND])[:, 2].mean()
        coordinates[2].abs_().mul_(-1 if tumour_column > source.shape[2] / 2 else 1)
    grid, voxels = torch.stack(coordinates[::-1], -1)[None], source.voxels.to(space.device).float()[None]
    linear = grid_sample(voxels[:, :-1], grid, align_corners=True)[0]
    brain_mask, labels = grid_sample(voxels[:, -2:], grid, mode="nearest", align_corners=True)[0]
    images = linear[:-1] / linear[-1].clamp_(min=0.3)  # undoes the darkening where interpolation leaves the brain mask
    return Patch(dict(zip(source.roles, images, strict=True)), labels.byte(), brain_mask > 0, source.tissues, space)


def _paste_lesion(patch: Patch, donor: PatchSource, target: Array, scale: float, *, core_only: bool) -> None:
    """Paste the tumour of `donor`, rotated and resized by `scale`, with one of its CE voxels at the index `target`."""
    rng = patch.space.rng
    matrix = Rotation.random(rng=rng).as_matrix() / scale * rng.choice([-1, 1])
    lesion = _resample_source(donor, patch.space, matrix, rng.choice(donor.points[Label.CE]) - matrix @ target)
    mask = lesion.core_mask if core_only else lesion.labels > 0
    is_free = patch.brain_mask & ~patch.core_mask
    alpha = torch.maximum(blur_volume(mask, 0.9 if core_only else 1.6).mul_(2).clamp_(max=1), mask.float())
    alpha *= is_free & lesion.brain_mask
    for role, image in lesion.images.items():
        contrast = patch.tissues.deviation[role] / donor.tissues.deviation[role]
        patch.blend_image(role, alpha, (blur_volume(image, 0.4 if scale < 0.7 else 0) - 1) * contrast + 1)
    patch.labels = torch.where(mask & is_free, lesion.labels, patch.labels)


def _insert_skull(patch: Patch, depth_mm: torch.Tensor) -> None:
    """Fill the outside of the brain with CSF, bone and marrow, which thick slices and a loose brain mask expose."""
    space, rng = patch.space, patch.space.rng
    outside = (~patch.brain_mask).float()
    bone = (0.5 * space.generate_noise(14) - rng.uniform(0.3, 1.8) - depth_mm).clamp_(0, 1) * outside
    marrow = (-depth_mm - rng.uniform(2, 6)).clamp_(0, 1) * outside
    texture, fat_level = 1 + 0.2 * space.generate_noise(2.5), rng.uniform(0.4, 2.4)
    for role in patch.images:
        marrow_level = fat_level * rng.uniform(0.8, 1.25) if role in (Role.T1, Role.T1C) else rng.uniform(0.3, 1.6)
        patch.blend_image(role, outside, patch.tissues.get_fluid_level(role, rng.uniform(0.2, 1)) * texture)
        patch.blend_image(role, bone, rng.uniform(0.08, 0.45) * texture)
        patch.blend_image(role, marrow, marrow_level * texture)
