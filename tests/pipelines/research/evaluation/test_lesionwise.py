import numpy as np
import pytest
import surface_distance
import torch

from pipelines.measurement.overlap import compute_hd95
from pipelines.research.evaluation.protocols import score_prediction
from pipelines.research.synthesis.space import VoxelSpace
from pipelines.vocabulary import Label
from tests.support.cases import create_labels


@pytest.mark.parametrize(
    ("region", "reference", "prediction", "expected"),
    [
        ("ET", "c5", "c5", (1, 0, 0, 1, 0)),
        ("ET", "c5", "c7", (1, 0, 0, 0.8, 2)),
        ("ET", "c5", "c5 3x3x3", (1, 1, 0, 0.5, 168.5)),
        ("ET", "c5", "c5 1x2x5", (1, 0, 0, 1, 0)),
        ("ET", "c5", "c5 11x1x1", (1, 1, 0, 0.5, 168.5)),
        ("ET", "c5 3x3x3", "c5", (1, 0, 1, 0.5, 168.5)),
        ("ET", "c5 1x2x5", "c5", (1, 0, 0, 1, 0)),
        ("ET", "c5 c21", "c5", (1, 0, 0, 0.6667, 16)),
        ("ET", "c5 c22", "c5", (1, 0, 1, 0.5, 168.5)),
        ("ET", "", "", (0, 0, 0, 1, 0)),
        ("ET", "", "c5", (0, 1, 0, 0, 337)),
        ("ET", "c5", "", (0, 0, 1, 0, 337)),
        ("ET", "c5", "c17", (1, 0, 0, 0, 12)),
        ("ET", "c5", "c18", (0, 1, 1, 0, 337)),
        ("ET", "c5 c25", "30x10x10@5", (2, 0, 0, 0.5, 20)),
        ("ET", "c5 c35 RC:20x10x10@15", "c5 RC:20x10x10@15", (1, 0, 0, 0.6667, 30)),
        ("SNFH", "c5 c23", "c5", (1, 0, 1, 0.5, 168.5)),
        ("RC", "c5 c25", "c5", (1, 0, 0, 0.6667, 20)),
        ("GTV", "c5", "c5 c45", (1, 1, 0, 1, 0)),
        ("GTV", "c5 c45", "c5", (1, 0, 1, 0.5, 42.7083)),
        ("GTV", "", "c5", (0, 1, 0, 1, 0)),
    ],
)
def test_lesionwise_scores_match_challenge_code(region, reference, prediction, expected):
    label = {"SNFH": Label.NE, "RC": Label.CAVITY}.get(region, Label.CE)
    protocol = "meningioma" if region == "GTV" else "brats2024"
    scores = score_prediction(create_labels(reference, label), create_labels(prediction, label), protocol)
    assert [scores[region][key] for key in ("tp", "fp", "fn", "dice", "hd95")] == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
def test_hd95_matches_surface_distance_on_anisotropic_voxels(seed):
    rng, spacing_mm = np.random.default_rng(seed), np.array([3, 0.6, 0.9])
    space = VoxelSpace((30, 40, 36), torch.device("cpu"), rng)
    first, second = (space.generate_blob(rng.uniform(10, 20, 3), 9).numpy() for _ in range(2))
    distances = surface_distance.compute_surface_distances(first.T, second.T, spacing_mm[::-1])
    assert compute_hd95(first, second, spacing_mm) == pytest.approx(
        surface_distance.compute_robust_hausdorff(distances, 95)
    )
