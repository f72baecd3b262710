"""Uniform patches for tests of synthesis and augmentation."""

import numpy as np

from pipelines.research.synthesis.arrays import ExamArrays, TissueIntensities
from pipelines.vocabulary import SEQUENCES

TISSUES = TissueIntensities(
    brain=dict.fromkeys(SEQUENCES, 1.0),
    fluid=dict(zip(SEQUENCES, (0.4, 0.4, 2.5, 0.3), strict=True)),
    oedema=dict(zip(SEQUENCES, (0.9, 0.9, 1.6, 1.7), strict=True)),
    deviation=dict.fromkeys(SEQUENCES, 0.25),
    vessel=2.5,
)


def create_patch(labels, seed=0):
    """Return a patch with `labels`, in which every voxel is brain with intensity 1."""
    images = {role: np.ones(labels.shape, np.float32) for role in SEQUENCES}
    return ExamArrays(images, labels.copy(), np.ones(labels.shape, bool), TISSUES).to_patch(np.random.default_rng(seed))
