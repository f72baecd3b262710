"""The GliGAN model, and lesion insertion with it."""

import numpy as np
import torch
from scipy import ndimage
from torch import nn
from torch.nn.functional import interpolate

from pipelines.imaging.volume import Array, get_bounding_box
from pipelines.research.cases import Case
from pipelines.research.synthesis.arrays import ExamArrays
from pipelines.research.synthesis.gligan import encoding, networks
from pipelines.research.synthesis.paste import extract_lesion, find_insertion_box

_STRIDE = 32  # Swin UNETR needs sizes that are multiples of its total stride


class GliGan(nn.Module):
    """One image generator and discriminator per sequence, and a label generator with its encoder and critics."""

    def __init__(self, preset: networks.Preset, sequence_count: int) -> None:
        super().__init__()
        self.preset, self.region_count = preset, encoding.count_regions(sequence_count)
        self.generators = nn.ModuleList(
            networks.build_generator(preset, self.region_count) for _ in range(sequence_count)
        )
        self.discriminators = nn.ModuleList(
            networks.build_critic(1 + self.region_count, preset.critic_features) for _ in range(sequence_count)
        )
        widths = networks.get_label_widths(preset)[:0:-1]
        self.label_generator = networks.build_label_generator(preset, self.region_count)
        self.label_encoder = networks.build_critic(self.region_count, widths, networks.LATENT_SIZE, is_spectral=False)
        self.label_critic = networks.build_critic(self.region_count, widths, is_spectral=False)
        self.code_critic = networks.build_code_critic(8 * preset.label_features)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def generate_images(self, noised: torch.Tensor, regions: torch.Tensor) -> torch.Tensor:
        """Generate a batch of images from `noised` and `regions`. Each generator gets only its own sequence."""
        pairs = zip(self.generators, torch.split(noised, 1, 1), strict=True)
        return torch.cat([generator(torch.cat([image, regions], 1)) for generator, image in pairs], 1)

    @torch.no_grad()
    def generate_labels(self, rng: np.random.Generator) -> Array:
        """Return the label map of a tumour, generated from a latent vector drawn from `rng`."""
        latent = torch.from_numpy(rng.standard_normal((1, networks.LATENT_SIZE), np.float32)).to(self.device)
        regions = interpolate(self.label_generator(latent), [encoding.CROP_SIZE_MM] * 3, mode="trilinear")[0]
        return encoding.decode_regions((regions + 1) / 2)

    @torch.no_grad()
    def inpaint_lesion(self, z_scores: Array, labels: Array, brain_mask: Array, rng: np.random.Generator) -> Array:
        """Return the `z_scores` of a crop with a generated lesion where `labels` is non-zero."""
        box = get_bounding_box(labels > 0)
        centre = np.array([(span.start + span.stop) / 2 for span in box])
        size_mm = max(span.stop - span.start for span in box)
        mask = encoding.sample_noise_mask(labels > 0, brain_mask, centre, size_mm, rng)
        noised = encoding.apply_noise(encoding.encode_intensities(z_scores), mask, rng)
        inputs = noised, encoding.encode_regions(labels, self.region_count)
        padding = [width for size in labels.shape[::-1] for width in (0, max(-size % _STRIDE, 2 * _STRIDE - size))]
        padded = (nn.functional.pad(tensor[None], padding, "replicate").to(self.device) for tensor in inputs)
        generated = encoding.decode_intensities(self.generate_images(*padded)[0][:, *map(slice, labels.shape)])
        # The networks shift intensities slightly. The offset is measured on the voxels that were not noised.
        if (context := brain_mask & ~mask).any():
            generated += (z_scores[:, context] - generated[:, context]).mean(axis=1)[:, None, None, None]
        return generated

    def insert_lesion(self, exam: ExamArrays, donor: Case, rng: np.random.Generator) -> Array | None:
        """Inpaint a lesion into `exam`, and return only its labels, or None if it is empty or does not fit.

        The labels are generated or taken from `donor`, with equal probability.
        """
        labels = self.generate_labels(rng) if rng.random() < 0.5 else extract_lesion(donor, rng.uniform(0.5, 1), rng)[0]
        if not labels.any():
            return None
        labels = np.pad(ndimage.median_filter(labels[get_bounding_box(labels > 0)], 3), 6)
        if not (box := find_insertion_box(labels > 0, exam.brain_mask, exam.labels, rng)):
            return None
        z_scores = np.stack([image[box] for image in exam.images.values()])
        generated = self.inpaint_lesion(z_scores, labels * exam.brain_mask[box], exam.brain_mask[box], rng)
        return exam.blend_lesion(labels, generated, box)
