"""Scoring of one prediction against its reference."""

from typing import Any, Literal

import cc3d
import numpy as np

from pipelines.imaging.volume import Volume, get_bounding_box
from pipelines.measurement.overlap import compute_dice, compute_hd95
from pipelines.research.evaluation import lesionwise
from pipelines.vocabulary import Label

type ScoringProtocol = Literal["two-label", "brats2024", "meningioma"]
type Scores = dict[str, dict[str, Any]]

_REGIONS: dict[ScoringProtocol, dict[str, tuple[Label, ...]]] = {
    "two-label": {"CE": (Label.CE,), "NE": (Label.NE,), "WT": (Label.CE, Label.NE, Label.CORE)},
    "brats2024": {name: region.labels for name, region in lesionwise.GLIOMA_REGIONS.items()},
    "meningioma": {"GTV": lesionwise.GTV_REGION.labels},
}


def score_prediction(
    reference: Volume, prediction: Volume, protocol: ScoringProtocol, min_volume_mm3: float = 0
) -> Scores:
    """Return the scores of `prediction` against `reference` for each region of `protocol`.

    Both must hold `Label` values. Predicted components under `min_volume_mm3` are removed first, label by label.
    """
    foreground, grid = (reference.array > 0) | (prediction.array > 0), reference.grid
    box = get_bounding_box(foreground, lesionwise.MARGIN_VOXELS) if foreground.any() else (slice(0, 2),) * 3
    expected, actual = np.ascontiguousarray(reference.array[box]), prediction.array[box].copy()
    for label in Label if min_volume_mm3 else ():
        components = cc3d.connected_components(actual == label)
        is_small = np.bincount(components.ravel()) * grid.voxel_ml * 1000 < min_volume_mm3 - 1e-6
        actual[(components > 0) & is_small[components]] = 0
    scorer = {"brats2024": lesionwise.score_glioma, "meningioma": lesionwise.score_meningioma}.get(protocol)
    scores = scorer(expected, actual, grid) if scorer else {}
    for name, labels in _REGIONS[protocol].items():
        expected_mask, actual_mask = (lesionwise.select_labels(array, labels) for array in (expected, actual))
        if name == "NE":  # BraTS's core is partly necrosis and partly NE, so it is excluded from both masks
            actual_mask &= expected != Label.CORE
        reference_ml = int(np.count_nonzero(expected_mask)) * grid.voxel_ml
        prediction_ml = int(np.count_nonzero(actual_mask)) * grid.voxel_ml
        dice = compute_dice(expected_mask, actual_mask)
        if scorer:
            row = scores[name] | {"plain_dice": dice}
        else:
            hd95 = compute_hd95(expected_mask, actual_mask, grid.spacing_mm)
            row = {"dice": dice, "hd95": hd95, "is_empty": not (reference_ml or prediction_ml)}
        row |= {"reference_ml": reference_ml, "prediction_ml": prediction_ml, "error_ml": prediction_ml - reference_ml}
        scores[name] = {key: round(value, 6) if isinstance(value, float) else value for key, value in row.items()}
    return scores
