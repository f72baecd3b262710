from itertools import count

import numpy as np
import pytest

from pipelines.measurement.lesions import find_components, measure_lesions
from pipelines.measurement.tracking import TrackingInput, track_lesions
from pipelines.vocabulary import Label
from tests.pipelines.measurement.spheres import MIDLINE, create_spheres


def track_spheres(*exams, stored_lesions=None):
    """Track the CE spheres of `exams`. `stored_lesions` maps an exam's index to its previously numbered lesions."""
    stored_lesions, inputs = stored_lesions or {}, []
    for index, spheres in enumerate(exams):
        labels = create_spheres(*spheres)
        components, measurements = find_components(labels, Label.CE), measure_lesions(labels, Label.CE, MIDLINE)
        inputs.append(TrackingInput(components, measurements, np.eye(4), stored_lesions.get(index, ())))
    max_number = max((lesion.number for lesions in stored_lesions.values() for lesion in lesions), default=0)
    return track_lesions(inputs, set(), count(max_number + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([(-20, 8), (20, 6)], [(-20, 10), (20, 4)], ["L1 grown", "L2 shrunk"]),
        ([(-20, 8)], [(-20, 8), (20, 5)], ["L1 stable", "L2 new"]),
        ([(-20, 6)], [(0, 6)], ["L2 new", "L1 gone"]),
        ([(-9, 7), (9, 5)], [(0, 16)], ["L1 merged with L2", "L2 merged into L1"]),
        ([(0, 16)], [(-9, 7), (9, 5)], ["L1 split", "L2 split from L1"]),
        ([(0, 18, 15)], [(0, 4)], ["L1 shrunk"]),
        ([(0, 3.5)], [(9, 3.5)], ["L1 stable"]),
        ([(-9, 7), (9, 7)], [(-9, 7.3), (9, 6.8)], ["L1 stable", "L2 stable"]),
        ([(0, 1)], [(0, 8)], ["L1 new"]),
        ([(0, 2.6)], [(0, 3.2)], ["L1 grown"]),
        ([(0, 8)], [(0, 1.5)], ["L1 shrunk"]),
    ],
)
def test_tracking_classifies_lesion_status(first, second, expected):
    assert [f"{lesion.name} {lesion.status_text}" for lesion in track_spheres(first, second)[1]] == expected


@pytest.mark.slow
def test_tracking_never_reuses_or_changes_numbers():
    assert [[lesion.name for lesion in exam] for exam in track_spheres([(0, 6)], [], [(0, 6)])] == [
        ["L1"],
        ["L1"],
        ["L2"],
    ]
    (current,) = track_spheres([(20, 6)])
    prior, retracked = track_spheres([(-20, 9), (20, 4)], [(20, 6)], stored_lesions={1: current})
    assert ([lesion.name for lesion in prior], [lesion.name for lesion in retracked]) == (["L2", "L1"], ["L1", "L2"])


def test_tracking_reports_growth_from_new_subthreshold_component_as_new():
    assert [[lesion.status for lesion in exam] for exam in track_spheres([], [(0, 2.4)], [(0, 3.3)], [(0, 8)])] == [
        [],
        [],
        ["new"],
        ["grown"],
    ]


@pytest.mark.slow
def test_tracking_covers_every_ne_lesion():
    inputs, old_shapes = [], [(-36, 7), (-18, 6), (-2, 5), (12, 3.5)]
    for shapes in (old_shapes, [*old_shapes, (32, 6.5)]):
        labels = create_spheres(*shapes)
        labels.array[labels.array > 0] = Label.NE
        inputs.append(
            TrackingInput(find_components(labels, Label.NE), measure_lesions(labels, Label.NE, MIDLINE), np.eye(4))
        )
    lesions = track_lesions(inputs, set(), count(1), Label.NE)[1]
    assert [f"{lesion.name} {lesion.status_text}" for lesion in lesions] == [
        "N1 stable", "N5 new", "N2 stable", "N3 stable", "N4 stable"
    ]  # fmt: skip
    assert (lesions[1].is_measurable, lesions[4].is_measurable) == (True, False)
    assert (lesions[4].long_mm, lesions[4].short_mm) == pytest.approx((7.5, 7.5), abs=0.3)
