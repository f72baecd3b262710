"""Post-operative changes, inserted into a patch with all four sequences. Only gliosis is labelled as tumour (NE)."""

from dataclasses import dataclass

import numpy as np
import torch

from pipelines.imaging.volume import Array
from pipelines.research.synthesis.arrays import Patch
from pipelines.research.synthesis.space import blur_volume, compute_signed_distance
from pipelines.vocabulary import Label, Role

type Range = tuple[float, float]


@dataclass(frozen=True)
class CavityContent:
    """The range of a cavity's fluid fraction in each weighting. See `TissueIntensities.get_fluid_level`."""

    t1: Range
    t2: Range
    flair: Range


CSF = CavityContent(t1=(0.75, 1.3), t2=(0.8, 1.3), flair=(0.35, 1.3))
PROTEIN = CavityContent(t1=(0.15, 1.0), t2=(0.85, 1.45), flair=(-1.5, 0.5))
BLOOD = CavityContent(t1=(-1.3, 0.3), t2=(-0.4, 1.2), flair=(-1.5, 0.6))


def generate_cavity_mask(patch: Patch, centre: Array, outward: Array) -> torch.Tensor:
    """Return a resection of the tumour core or a blob at `centre`, with a tract along the unit vector `outward`."""
    space, rng = patch.space, patch.space.rng
    radius_mm = rng.uniform(5, 30)
    mask = space.generate_blob(centre, radius_mm)
    roughness = 1 + space.generate_noise(rng.uniform(7, 18)) * rng.uniform(0.06, 0.28)
    if rng.random() < 0.45:
        core = blur_volume(patch.core_mask, 2.5)
        resection = core * roughness > rng.uniform(0.08, 0.45)
        if rng.random() < 0.5:  # a partial resection
            resection &= space.compute_radius(centre) < (radius_mm + 8) * roughness
        mask = torch.where(resection.any(), resection, mask)
    if rng.random() < 0.5:
        projection = np.outer(outward, outward)
        tract = (np.eye(3) - projection) / rng.uniform(2.5, 4 + 0.5 * radius_mm) + projection / 32
        mask |= space.compute_radius(centre + 25 * outward, tract) < roughness
    return mask


def insert_cavity(patch: Patch, mask: torch.Tensor, content: CavityContent | None = None) -> None:
    """Fill `mask` with fluid or blood and label it CAVITY. A thin enhancing wall is background."""
    rng = patch.space.rng
    distance_mm = -compute_signed_distance(mask)
    is_inside = distance_mm < 0
    residue = (patch.labels == Label.CE) & ~is_inside
    is_nodular = blur_volume(blur_volume(residue, 1.2) > 0.75, 1.5) > 0.04
    is_thin_residue = residue & ~is_nodular & (distance_mm < 2.5)
    patch.labels.masked_fill_(is_thin_residue, 0)
    if rng.random() < 0.65:
        _insert_gliosis(patch, distance_mm, (patch.labels == 0) & ~residue & patch.brain_mask)
    if rng.random() < 0.65:
        _insert_wall(patch, distance_mm)
    alpha = (0.5 - distance_mm / rng.uniform(1, 2)).clamp_(0, 1)
    _fill_cavity(patch, alpha, content or (CSF, PROTEIN, BLOOD)[rng.choice(3, p=(0.32, 0.56, 0.12))])
    if rng.random() < 0.25:  # a clot
        _fill_cavity(patch, alpha * (2.5 * patch.space.generate_noise(9) - 1.5).clamp_(0, 1), BLOOD)
    patch.labels.masked_fill_(is_inside & patch.brain_mask, Label.CAVITY)


def insert_dura(patch: Patch, depth_mm: torch.Tensor, craniotomy_site: Array | None) -> None:
    """Insert enhancing dura near `depth_mm` = 0, the brain surface. It is thicker around `craniotomy_site`."""
    space, rng = patch.space, patch.space.rng
    dura_depth_mm = -rng.uniform(0.3, 1.8) + 0.5 * space.generate_noise(14)
    thickness_mm = rng.uniform(0.3, 1.3) * (1 + 0.4 * space.generate_noise(12))
    if craniotomy_site is not None:
        flap_weight = ((rng.uniform(30, 60) - space.compute_radius(craniotomy_site)) / 12).clamp_(0, 1)
        thickness_mm.add_(flap_weight, alpha=rng.uniform(0, 3.5))
        dura_depth_mm.add_(flap_weight, alpha=rng.uniform(0, 2))
    alpha = (thickness_mm / 2 + 0.5 - (depth_mm - dura_depth_mm).abs_()).clamp_(0, 1) * (patch.labels != Label.CE)
    for role, limits in {Role.T1: (0, 0.6), Role.T2: (-0.4, 0.5), Role.FLAIR: (-0.9, 0.5)}.items():
        patch.blend_image(role, alpha, patch.tissues.get_fluid_level(role, rng.uniform(*limits)))
    strength = rng.uniform(-0.1, 1.1) + 0.25 * space.generate_noise(2.5)
    patch.blend_image(Role.T1C, alpha, patch.tissues.get_enhancement_level(strength))
    patch.labels.masked_fill_(alpha > 0.5, 0)


def _insert_gliosis(patch: Patch, distance_mm: torch.Tensor, is_healthy: torch.Tensor) -> None:
    space, rng, tissues = patch.space, patch.space.rng, patch.tissues
    width_mm = (rng.uniform(0.5, 4) + rng.uniform(0.5, 2) * space.generate_noise(14)).clamp_(max=5)
    alpha = ((width_mm - distance_mm) / 3 + 0.5).clamp_(0, 1) * is_healthy
    above_fluid = patch.images[Role.FLAIR] - tissues.get_fluid_level(Role.FLAIR, 0.6)
    alpha *= (above_fluid / tissues.deviation[Role.FLAIR]).clamp_(0, 1)
    texture = space.generate_noise(3)
    for role, level in tissues.oedema.items():
        variation = tissues.deviation[role] * (0.25 * texture + rng.uniform(-0.1, 0.2))
        patch.blend_image(role, alpha * 0.85, level + variation)
    patch.labels.masked_fill_(alpha > 0.5, Label.NE)


def _insert_wall(patch: Patch, distance_mm: torch.Tensor) -> None:
    rng, tissues = patch.space.rng, patch.tissues
    alpha = (rng.uniform(1.1, 2.2) - distance_mm).clamp_(0, 1) * ~patch.core_mask
    alpha *= (rng.uniform(0.3, 1.5) + 0.5 * patch.space.generate_noise(9)).clamp_(0, 1)
    patch.blend_image(Role.T1C, blur_volume(alpha, 0.5), tissues.get_enhancement_level(rng.uniform(0.35, 1.1)))
    if rng.random() < 0.5:  # haemosiderin
        patch.blend_image(Role.T2, alpha * 0.7, tissues.get_fluid_level(Role.T2, rng.uniform(-0.4, 0.2)))
    if rng.random() < 0.25:  # methaemoglobin, which is bright before contrast too
        patch.blend_image(Role.T1, alpha, tissues.get_fluid_level(Role.T1, rng.uniform(-1.1, -0.15)))
    patch.labels.masked_fill_(alpha > 0.5, 0)


def _fill_cavity(patch: Patch, alpha: torch.Tensor, content: CavityContent) -> None:
    space, rng, tissues = patch.space, patch.space.rng, patch.tissues
    patch.has_blood |= content is BLOOD
    t1, t2, flair = (rng.uniform(*limits) for limits in (content.t1, content.t2, content.flair))
    texture = space.generate_noise(rng.uniform(2.5, 10)) * rng.uniform(0, 0.3 if content is BLOOD else 0.09)
    for role, fraction in {Role.T1: t1, Role.T1C: t1 + rng.normal(-0.03, 0.1), Role.T2: t2, Role.FLAIR: flair}.items():
        noise = space.generate_noise(max(rng.uniform(0.3, 2), 1)) * rng.uniform(0.03, 0.22) * tissues.deviation[role]
        patch.blend_image(role, alpha, tissues.get_fluid_level(role, fraction + texture) + noise)
