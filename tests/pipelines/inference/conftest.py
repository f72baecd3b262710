import numpy as np
import pytest
import torch

from pipelines.imaging.volume import Volume
from pipelines.inference.engine import Model
from pipelines.inference.results_directory import create_manifest


@pytest.fixture
def cropped_images(head):
    """Return four skull-stripped images of part of the tumour and the brain's edge, which span several tiles."""
    noise = np.random.default_rng(0).normal(0, 15, (4, 40, 47, 52)).astype(np.float32)
    box = (slice(95, 135), slice(100, 147), slice(18, 70))
    return [
        Volume((signal[box] + channel_noise) * head.brain[box], head.grid.crop(box))
        for signal, channel_noise in zip(head.signal, noise, strict=True)
    ]


@pytest.fixture
def load_model():
    """Return a function that writes a manifest into a results directory, and loads the model."""

    def write_manifest_and_load(directory, manifest=None, device="cpu", **options):
        (manifest or create_manifest(directory, [], {}, name="test")).with_hashes(directory).write_json(directory)
        return Model(directory, torch.device(device), **options)

    return write_manifest_and_load
