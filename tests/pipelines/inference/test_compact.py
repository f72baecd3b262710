import json
import shutil

import numpy as np
import pytest

from pipelines.imaging.volume import Volume, get_bounding_box
from pipelines.inference.normalisation import MEDIAN_SCHEME, normalise_by_median
from pipelines.measurement.overlap import compute_dice
from pipelines.research.cases import Dataset
from pipelines.research.training.validation import validate_model
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label
from tests.pipelines.inference.test_engine import assert_labels_agree, predict_with_nnunet
from tests.support.environment import ROOT, get_public_data

COMPACT_DIRECTORY = ROOT / "pipelines" / "models" / "compact"


def test_compact_matches_size_and_dice_of_model_card(models):
    assert sum(path.stat().st_size for path in COMPACT_DIRECTORY.rglob("*")) < 10**7
    dataset = Dataset.from_directory(get_public_data("glioma"))
    record = json.loads((COMPACT_DIRECTORY / "training.json").read_text())
    assert set(record["training_cases"]) >= {case.name for case in dataset.training_cases}
    assert set(record["training_cases"]).isdisjoint(case.name for case in dataset.validation_cases)
    metrics = validate_model(models.tumour, map(dataset.read_case, dataset.validation_cases))
    assert metrics["median_ne_dice"] >= 0.88
    assert metrics["median_ce_dice_over_1_ml"] >= 0.77
    for key in ("median_ne_dice", "median_ce_dice_over_1_ml"):
        assert metrics[key] == pytest.approx(record["validation"][key], abs=0.005)
        assert f"{record['validation'][key]:.2f}" in (COMPACT_DIRECTORY / "MODEL_CARD.md").read_text()


def test_compact_matches_nnunet_on_normalised_images(head, models, tmp_path):
    """nnU-Net has no median normalisation, and does not map the auxiliary classes to background."""
    directory = shutil.copytree(COMPACT_DIRECTORY, tmp_path / "compact")
    plans_path = directory / "plans.json"
    plans_path.write_text(plans_path.read_text().replace(MEDIAN_SCHEME, "NoNormalization"))
    box = get_bounding_box(head.labels, 30)
    images = [Volume(signal * head.brain, head.grid).crop(box) for signal in head.signal]
    normalised = [image.with_array(normalise_by_median(image.array, head.brain[box])) for image in images]
    expected = predict_with_nnunet(directory, normalised, folds=["all"])
    expected[expected > Label.CE] = 0
    assert np.count_nonzero(expected) > 20_000
    assert_labels_agree(models.tumour.predict(images).array, expected)


def test_compact_gives_similar_outline_for_incomplete_exam(models):
    dataset = Dataset.from_directory(get_public_data("glioma"))
    case = dataset.read_case(next(files for files in dataset.validation_cases if files.name == "Brats18_CBICA_ASY_1"))
    complete, with_flair, with_t2 = (
        models.tumour.predict([image.with_array(image.array * (role in roles)) for role, image in case.images.items()])
        for roles in (SEQUENCES, *models.tumour.manifest.minimal_channels)
    )
    assert min(compute_dice(complete.array == label, with_flair.array == label) for label in TUMOUR_LABELS) > 0.88
    assert min(compute_dice(complete.array == label, with_t2.array == label) for label in TUMOUR_LABELS) > 0.6
