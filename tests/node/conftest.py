from datetime import date

import numpy as np
import pytest

from node.review.events import add_event, parse_event
from pipelines.inference.manifest import Manifest
from pipelines.measurement.diameters import measure_diameters
from pipelines.measurement.midline import Midline
from pipelines.vocabulary import SEQUENCES
from tests.support.peers import OFFLINE_MODELS
from tests.support.stepped import SteppedNode


def memoise_by_mask(function):
    """Cache the results of the pure `function`, whose first argument is a mask. Most test exams have the same masks."""
    results = {}

    def call(mask, *args, **kwargs):
        key = mask.array.shape, mask.array.tobytes(), mask.grid.affine.tobytes(), args, *kwargs.items()
        if key not in results:
            results[key] = function(mask, *args, **kwargs)
        return results[key]

    return call


measure_diameters_cached = memoise_by_mask(measure_diameters)
find_midline_cached = memoise_by_mask(Midline.from_brain_mask)


@pytest.fixture
def make_node(tmp_path, pacs, monkeypatch):
    """Return a factory of stepped nodes. Their images are noise, so registration is replaced by the identity."""
    monkeypatch.setattr("node.stages.followup.alignment.align_visits", lambda *_: np.eye(4))
    monkeypatch.setattr("pipelines.measurement.lesions.measure_diameters", measure_diameters_cached)
    monkeypatch.setattr(Midline, "from_brain_mask", find_midline_cached)
    return lambda **settings: SteppedNode(tmp_path, pacs.port, **settings)


@pytest.fixture
def node(make_node):
    return make_node()


@pytest.fixture
def two_model_node(make_node, tmp_path):
    """The model "large" processes complete exams, and `compact` the others."""
    (tmp_path / "models" / "large").mkdir(parents=True)
    Manifest(name="large", channels=SEQUENCES, labels={1: 1, 2: 2}).write_json(tmp_path / "models" / "large")
    return make_node(models=OFFLINE_MODELS.replace("compact", "large"), rest='directory = "models"')


def add_radiotherapy_end(node, patient=1):
    """Makes an exam of 2025-01-29 the baseline."""
    add_event(node.site, patient, parse_event(date(2025, 1, 1), "radiotherapy-end", ""))
