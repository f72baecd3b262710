"""Models that return given masks, for tests of the stages around the networks."""

import numpy as np

from pipelines.imaging.resampling import regrid_labels, resample
from pipelines.inference.engine import Prediction
from pipelines.inference.manifest import Manifest
from pipelines.provenance import ModelIdentity
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS


class StubTumourModel:
    """Returns `labels` on the grid of its input, with full confidence."""

    finest_spacing_mm = 1.0

    def __init__(self, labels, name="stub", **manifest_fields):
        self.labels, self.identity = labels, ModelIdentity(name, "0" * 64)
        fields = {"channels": SEQUENCES, "labels": {label: label for label in TUMOUR_LABELS}} | manifest_fields
        self.manifest = Manifest(name=name, **fields)

    def predict_with_confidence(self, images):
        labels = regrid_labels(self.labels, images[0].grid)
        return Prediction(labels, {label: (labels.array == label) * np.uint8(100) for label in TUMOUR_LABELS})


class StubBrainModel:
    """Returns `mask` on the grid of its input."""

    def __init__(self, mask, name="stub-brain"):
        self.mask, self.identity = mask, ModelIdentity(name, "1" * 64)

    def predict(self, images):
        return images[0].with_array(resample(self.mask, images[0].grid).array > 0.5)
