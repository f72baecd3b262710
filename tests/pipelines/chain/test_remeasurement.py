from types import SimpleNamespace

import numpy as np
import pytest

from pipelines.chain import remeasurement
from pipelines.chain.prediction import Outline
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.inference.manifest import Manifest
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label, Role


@pytest.mark.parametrize(("slice_step", "expected_ml"), [((0, 0, 6), 0), ((0.5, 6, 0), 0.288)])
def test_remeasurement_simulates_slices_in_plane_of_coarser_exam(monkeypatch, slice_step, expected_ml):
    """An axial plate of 2 mm is diluted by thick axial slices, and not by coronal ones."""
    grid = Grid.from_steps((24, 24, 24), AXIAL_LPS, np.zeros(3))
    plate = Volume(np.zeros(grid.shape, np.float32), grid)
    plate.array[8:10, 6:18, 6:18] = 1
    brain = plate.with_array(np.ones(grid.shape, bool))
    stored = Segmentation(brain, TUMOUR_LABELS, 0, {}, {}, (), dict.fromkeys(SEQUENCES, plate), brain, brain)
    roles = (Role.T1C, Role.FLAIR)
    model = SimpleNamespace(manifest=Manifest(name="threshold", channels=roles, labels={1: 1, 2: 2}))

    def segment_by_threshold(_model, images, _brain):
        assert (tuple(images), images[Role.FLAIR]) == (roles, plate)
        labels = plate.with_array((images[Role.T1C].array > 0.5) * np.uint8(Label.CE))
        return Outline(labels, dict.fromkeys(TUMOUR_LABELS, (0, 1)), [])

    monkeypatch.setattr(remeasurement, "segment_aligned_images", segment_by_threshold)
    result = remeasurement.remeasure_segmentation(stored, model, roles, {Role.T1C: np.array(slice_step)})
    assert result.volumes_ml[Label.CE] == pytest.approx(expected_ml, abs=0.005)
    assert result.intervals_ml[Label.CE] == pytest.approx((expected_ml, expected_ml + 1), abs=0.005)
    assert result.labels.grid.spacing_mm.max() == pytest.approx(6, abs=0.05)
