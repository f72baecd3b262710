"""The second reader's findings, and the intervals that its volumes give."""

import numpy as np
import pytest

from node.outputs.summary import create_summary
from node.outputs.summary_reader import read_alternatives
from pipelines.chain.segmentation import Models, segment_images
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.quality.second_reader import SecondReading, check_brain_masks
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label, Role
from tests.support.stub_models import StubBrainModel, StubTumourModel

GRID = Grid.from_steps((10, 10, 300), AXIAL_LPS, np.zeros(3))


def create_labels(*ranges):
    """Return a label map from `ranges` of (label, start column, stop column). Ten columns are 1 mL."""
    array = np.zeros(GRID.shape, np.uint8)
    for label, start, stop in ranges:
        array[..., start:stop] = label
    return Volume(array, GRID)


CE, NE, CORE = Label.CE, Label.NE, Label.CORE


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([(CE, 0, 50)], [(CE, 0, 69)], None),
        ([(CE, 0, 50)], [(CE, 0, 70)], "finds 7.00 mL of CE against 5.00 mL"),
        ([(CE, 0, 5)], [(CE, 0, 12)], None),
        ([], [(CE, 0, 4)], None),
        ([], [(CE, 0, 5)], "finds a CE lesion of 0.50 mL that this outline lacks"),
        ([(CE, 0, 50), (CE, 90, 96)], [(CE, 0, 50)], "does not find this outline's CE lesion of 0.60 mL"),
        ([(CE, 0, 50)], [(CE, 30, 80)], "outlines CE differently, with a Dice coefficient of 0.40"),
        ([(NE, 0, 100)], [(NE, 0, 250)], "finds 25.00 mL of NE against 10.00 mL"),
        ([(NE, 0, 100), (CORE, 100, 250)], [(NE, 0, 250)], None),
    ],
)
def test_second_reading_requests_review_for_large_disagreement(first, second, expected):
    findings = SecondReading(create_labels(*first), create_labels(*second), TUMOUR_LABELS, "compact").check_agreement()
    expected_findings = [("review", f"The second reader, compact, {expected}.")] if expected else []
    assert [(finding.severity, finding.message) for finding in findings] == expected_findings


@pytest.mark.parametrize(("second_size", "expected"), [(180, []), (160, ["review"]), (0, ["review"])])
def test_brain_mask_check_requests_review_for_low_overlap(second_size, expected):
    first, second = (Volume(create_labels((1, 0, size)).array > 0, GRID) for size in (200, second_size))
    assert [finding.severity for finding in check_brain_masks(first, second)] == expected


def create_images(head, roles, mask=1):
    return {role: Volume(head.signal[SEQUENCES.index(role)] * mask, head.grid) for role in roles}


def test_second_reader_detects_missed_ce(head, models):
    first = StubTumourModel(Volume(head.labels * (head.labels == NE), head.grid))
    result = segment_images(
        create_images(head, SEQUENCES, head.brain), Models(None, first, None, models.tumour), Stopwatch()
    )
    summary = create_summary(result, Stopwatch())
    assert (summary.ce_ml, summary.needs_review, summary.models["tumour"].name) == (0, True, "stub")
    assert [finding.code for finding in summary.findings] == ["second_reader"]
    # `compact` overestimates the phantom's thin ring by 11 %.
    assert (summary.ce_low_ml, summary.ce_high_ml) == pytest.approx((0, 1.11 * head.get_volume_ml(CE)), rel=0.04)
    assert summary.second_reader_models == (models.tumour.identity.fingerprint,)
    assert read_alternatives(summary) == result.alternative_volumes_ml


def test_second_brain_mask_reveals_tumour_outside_first_mask(head):
    tumour_model = StubTumourModel(Volume(head.labels, head.grid), minimal_channels=[[Role.T1C]])
    slices, rows, columns = np.indices(head.grid.shape, sparse=True)
    is_cut = (abs(slices - 110) < 20) & (abs(rows - 120) < 20) & (columns < 72)
    first, second = (StubBrainModel(Volume(mask, head.grid)) for mask in (head.brain & ~is_cut, head.brain))
    result = segment_images(create_images(head, [Role.T1C]), Models(first, tumour_model, second), Stopwatch())
    assert result.volumes_ml[CE] < 0.6 * head.get_volume_ml(CE)
    assert result.intervals_ml[CE][1] == pytest.approx(head.get_volume_ml(CE))
    assert "second_reader" in [finding.code for finding in result.findings]


def test_second_reader_is_different_model_with_sufficient_sequences():
    first, second = StubTumourModel(create_labels(), channels=[Role.T1C]), StubTumourModel(create_labels())
    assert Models(None, first, None, second).select_second_reader(SEQUENCES) is second
    assert Models(None, first, None, second).select_second_reader([Role.T1C]) is None
    assert Models(None, second, None, second).select_second_reader(SEQUENCES) is None
