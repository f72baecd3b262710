from types import SimpleNamespace

import numpy as np

from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.resampling import resample
from pipelines.imaging.volume import Volume
from pipelines.longitudinal.alignment import align_visits
from pipelines.measurement.overlap import compute_dice
from pipelines.vocabulary import Role
from tests.support.environment import get_public_data


def test_align_visits_registers_same_patient_and_rejects_other_head(head):
    first, second = (
        SimpleNamespace(
            aligned_images={Role.FLAIR: read_nifti(directory / "flair.nii.gz")},
            brain=read_nifti(directory / "brain_on_flair.nii.gz"),
        )
        for directory in sorted(get_public_data("heads").iterdir())
    )
    matrix = align_visits(first, second)
    assert compute_dice(resample(second.brain, first.brain.grid, matrix).array > 0.5, first.brain.array > 0) > 0.985
    assert np.isclose(np.linalg.det(matrix), 1)
    assert align_visits(first, SimpleNamespace(aligned_images={Role.FLAIR: Volume(head.signal[3], head.grid)})) is None
