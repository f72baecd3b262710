"""A synthetic head with a glioma of known volume, built on the MNI152 template that nilearn ships.

The self-test compares each installed model with its recorded output on this phantom, so the voxels must not change.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from pipelines.imaging.resampling import resample, resample_averaged
from pipelines.imaging.volume import AXIAL_LPS, Array, Grid, Volume, get_bounding_box
from pipelines.preprocessing.atlas import load_template
from pipelines.vocabulary import SEQUENCES, Label, Role

# Signal in T1, T1Gd, T2 and FLAIR.
_SIGNAL = {
    "fluid": (110, 120, 1000, 90),
    "grey": (400, 430, 480, 500),
    "white": (560, 560, 320, 380),
    "vein": (330, 1250, 200, 260),
    "bone": (50, 55, 30, 30),
    "marrow": (520, 560, 300, 300),
    "muscle": (330, 420, 190, 220),
    "fat": (950, 950, 650, 600),
    "oedema": (400, 400, 720, 820),
    "enhancing": (370, 850, 620, 720),
    "necrosis": (250, 270, 900, 560),
}
# The outer boundary of each layer, in mm from the brain surface.
_LAYERS = (("fluid", 1.5), ("bone", 4), ("marrow", 5.5), ("bone", 8), ("muscle", 10), ("fat", 13.5), ("muscle", 15))
_TUMOUR_CENTRE_LPS = np.array([-29.0, 22.0, 30.0])
_NOISE_SIGMA = 14


@dataclass(frozen=True)
class Tumour:
    """An enhancing rim around necrosis, within oedema, in the right hemisphere. A radius of 0 omits that part."""

    enhancing_radius_mm: float
    oedema_radius_mm: float


@dataclass(frozen=True, eq=False)
class HeadPhantom:
    """The noise-free signal of a head in each sequence, with its brain mask and true labels."""

    signal: Array
    """The axes are (sequence, z, y, x)."""
    grid: Grid
    brain: Array
    labels: Array

    @classmethod
    def create_healthy(cls) -> Self:
        """Return a head without a tumour, on an axial 1 mm grid."""
        grid = Grid.from_steps((186, 230, 196), AXIAL_LPS, np.array([-97.5, -98, -80]))
        grey, white, mask = (
            resample(load_template(kind), grid).array for kind in ("gm_template", "wm_template", "brain_mask")
        )
        brain = ndimage.binary_fill_holes(mask > 0.5)
        distance_mm = ndimage.gaussian_filter(ndimage.distance_transform_edt(~brain).astype(np.float32), 1)
        signal = np.zeros((len(SEQUENCES), *grid.shape), np.float32)
        for tissue, outer_mm in reversed(_LAYERS):
            signal[:, distance_mm < outer_mm] = _get_signal(tissue)
        # The template is a population average, so its tissue borders are sharpened to resemble an individual brain.
        fractions = np.stack([np.clip(1 - grey - white, 0, 1), grey, white])[:, brain] ** 2
        tissue_signals = np.hstack([_get_signal(name) for name in ("fluid", "grey", "white")])
        signal[:, brain] = tissue_signals @ (fractions / fractions.sum(0))
        signal[:, _compute_vein_mask(grid, brain, grey + white)] = _get_signal("vein")
        return cls(signal, grid, brain, np.zeros(grid.shape, np.uint8))

    def with_tumour(self, tumour: Tumour) -> HeadPhantom:
        """Return a copy with `tumour` added to the signal and the labels."""
        distance_mm = np.linalg.norm(_compute_positions(self.grid) - _TUMOUR_CENTRE_LPS.astype(np.float32), axis=-1)
        distance_mm[~ndimage.binary_erosion(self.brain, iterations=4)] = np.inf
        box = get_bounding_box(distance_mm < 1.6 * max(tumour.oedema_radius_mm, tumour.enhancing_radius_mm, 1))
        rng, shape = np.random.default_rng(3), distance_mm[box].shape
        perturbed_mm = distance_mm[box] * (1 + 0.08 * _generate_texture(shape, 5, rng))
        masks = {
            "oedema": distance_mm[box] * (1 + 0.11 * _generate_texture(shape, 5, rng)) < tumour.oedema_radius_mm,
            "enhancing": perturbed_mm < tumour.enhancing_radius_mm,
            "necrosis": perturbed_mm * (1 + 0.1 * _generate_texture(shape, 2, rng)) < tumour.enhancing_radius_mm - 5.5,
        }
        signal, labels = self.signal.copy(), self.labels.copy()
        for (tissue, mask), label in zip(masks.items(), (Label.NE, Label.CE, 0), strict=True):
            textured = _get_signal(tissue)[..., None, None] * (1 + 0.06 * _generate_texture(shape, 1.5, rng))
            fraction = ndimage.gaussian_filter(mask.astype(np.float32), 0.7)
            signal[(slice(None), *box)] += fraction * (textured - signal[(slice(None), *box)])
            labels[box][mask] = label
        return HeadPhantom(signal, self.grid, self.brain, labels)

    def get_volume_ml(self, label: Label) -> float:
        """Return the true volume of `label`."""
        return np.count_nonzero(self.labels == label) * self.grid.voxel_ml

    def simulate_scan(self, role: Role, grid: Grid, pose: Array, rng: np.random.Generator) -> Volume:
        """Return a scan of `role` on `grid`, with Rician noise from `rng`. `pose` maps scanner to head coordinates."""
        head = Volume(ndimage.gaussian_filter(self.signal[SEQUENCES.index(role)], 0.5), self.grid)
        image = resample_averaged(head, grid, pose, step_mm=1.5).array
        noise = rng.standard_normal((2, *grid.shape), np.float32) * _NOISE_SIGMA
        return Volume(np.hypot(image + noise[0], noise[1]).round().astype(np.uint16), grid)


def _get_signal(tissue: str) -> Array:
    return np.array(_SIGNAL[tissue], np.float32)[:, None]


def _compute_positions(grid: Grid) -> Array:
    indices = np.moveaxis(np.indices(grid.shape, np.float32), 0, -1)
    return np.asarray(indices @ grid.affine[:3, :3].T.astype(np.float32) + grid.affine[:3, 3].astype(np.float32))


def _generate_texture(shape: tuple[int, ...], sigma_mm: float, rng: np.random.Generator) -> Array:
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma_mm, mode="wrap")
    return np.asarray(field / field.std())


def _compute_vein_mask(grid: Grid, brain: Array, tissue: Array) -> Array:
    """Return a mask of the sagittal and transverse sinuses, and of small vessels in the sulci and on the surface."""
    left, posterior, superior = np.moveaxis(_compute_positions(grid), -1, 0)
    surface = ndimage.binary_dilation(brain) & ~ndimage.binary_erosion(brain, iterations=4)
    sinuses = surface & (((abs(left) < 4) & (superior > -20)) | ((abs(superior + 24) < 4) & (posterior > 45)))
    vessels = abs(_generate_texture(grid.shape, 6, np.random.default_rng(1))) < 0.13
    return np.asarray(sinuses | (vessels & brain & (tissue < 0.6) & (np.hypot(left, (superior - 12) * 0.8) > 34)))
