import numpy as np

from pipelines.research.synthesis.vessels import insert_vessels
from pipelines.vocabulary import Label, Role
from tests.support.patches import create_patch


def test_vessels_are_elongated_and_preserve_ce_and_labels():
    labels = np.full((64, 64, 64), Label.NE, np.uint8)
    labels[:, :, 50:] = Label.CE
    extents_mm = []
    for seed in range(5):
        patch = create_patch(labels, seed)
        insert_vessels(patch, np.array([32, 32, 32]))
        t1c = patch.images[Role.T1C].numpy()
        bright_indices = np.argwhere(t1c > 1.3)
        extents_mm.append(np.ptp(bright_indices, axis=0).max() if len(bright_indices) else 0)
        assert len(bright_indices) < 0.01 * labels.size
        assert (t1c[:, :, 50:] == 1).all()
        assert np.array_equal(patch.labels, labels)
    assert np.median(extents_mm) > 15
