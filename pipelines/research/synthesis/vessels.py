"""Synthetic vessels. Near a tumour, and especially in thick slices, real ones are mistaken for CE."""

import torch

from pipelines.imaging.volume import Array
from pipelines.research.synthesis.arrays import Patch
from pipelines.research.synthesis.space import blur_volume
from pipelines.vocabulary import Label, Role


def insert_vessels(patch: Patch, centre: Array) -> None:
    """Insert enhancing tubes around `centre`, along the curves where two random fields are zero. Labels are kept."""
    space, rng = patch.space, patch.space.rng
    wavelength_mm, radius_mm = rng.uniform(22, 40), rng.uniform(0.5, 1.4)
    distance_mm = torch.hypot(space.generate_noise(wavelength_mm), space.generate_noise(wavelength_mm)) * wavelength_mm
    window = ((rng.uniform(25, 50) - space.compute_radius(centre)) / 12).clamp_(0, 1)
    alpha = blur_volume((radius_mm + 0.5 - distance_mm).clamp_(0, 1) * window, 0.5) * (patch.labels <= Label.NE)
    patch.blend_image(Role.T1C, alpha, patch.tissues.get_enhancement_level(rng.uniform(0.6, 1.8)))
    patch.blend_image(Role.T2, alpha * rng.uniform(0, 0.8), patch.tissues.get_fluid_level(Role.T2, -0.35))
    if rng.random() < 0.4:  # inflow makes arteries bright before contrast, and a flow void makes them dark
        patch.blend_image(Role.T1, alpha, patch.tissues.get_fluid_level(Role.T1, rng.uniform(-1.2, 0.6)))
