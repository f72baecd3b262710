import pickle

import numpy as np
import pytest

from db.documents import ResultSummary
from node.outputs.summary_reader import read_findings
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.preprocessing.registration import Alignment
from pipelines.quality import gates
from pipelines.quality.policy import QualityError, enforce_findings
from pipelines.vocabulary import Label, Role

GRID = Grid.from_steps((50, 50, 50), AXIAL_LPS, np.zeros(3))


def check_cube(side, covered_slices=50, brain_slices=50, first_slice=20):
    labels = np.zeros(GRID.shape, np.uint8)
    labels[first_slice:30, 10 : 10 + side, 10 : 10 + side] = Label.CE
    brain, coverage_mask = (np.indices(GRID.shape)[0] < count for count in (brain_slices, covered_slices))
    volume = Volume(labels, GRID)
    return [
        *gates.check_tumour_truncation(volume, coverage_mask, is_cropped=False),
        *gates.check_surface_contact(volume, brain),
    ]


def parse_warnings(*warnings):
    """Return the findings of a result from release 0.3.0, which stored only `warnings`."""
    summary = ResultSummary(ce_ml=0, ne_ml=0, brain_ml=1400, transforms={}, warnings=[*warnings], series={}, models={})
    return read_findings(summary)


def get_outcomes(findings):
    return [(finding.code, finding.severity) for finding in findings]


def test_tumour_truncation_is_graded_by_contact_area():
    assert check_cube(20, covered_slices=31) == []
    assert get_outcomes(check_cube(4, covered_slices=30)) == [("tumour_truncated", "review")]
    with pytest.raises(QualityError, match=r"over 4\.0 cm2") as raised:
        enforce_findings(check_cube(20, covered_slices=30))
    assert pickle.loads(pickle.dumps(raised.value)).finding == raised.value.finding


@pytest.mark.parametrize(("first_slice", "severity"), [(20, "info"), (27, "review")])
def test_surface_contact_needs_review_for_thin_ce_layer(first_slice, severity):
    findings = check_cube(20, brain_slices=30, first_slice=first_slice)
    assert get_outcomes(findings) == [("ce_at_brain_surface", severity)]


@pytest.mark.parametrize(("fraction", "severities"), [(0.89, ["error"]), (0.9, ["review"]), (0.98, [])])
def test_incomplete_coverage_is_review_or_error(fraction, severities):
    assert [finding.severity for finding in gates.check_coverage(Role.FLAIR, fraction)] == severities


@pytest.mark.parametrize(("ce_ml", "severities"), [(0, []), (0.4, ["info"]), (1, [])])
def test_ce_under_1_ml_gives_info_finding(ce_ml, severities):
    assert [finding.severity for finding in gates.check_volumes({Label.CE: ce_ml, Label.NE: 20})] == severities


@pytest.mark.parametrize(("side_mm", "severity"), [(50, "info"), (70, "review"), (80, "error")])
def test_brain_truncation_is_graded_by_cut_area(side_mm, severity):
    brain = Volume(np.ones((side_mm,) * 3, bool), Grid.from_steps((side_mm,) * 3, AXIAL_LPS, np.zeros(3)))
    (finding,) = gates.check_brain_truncation(brain, Role.T1C)
    assert finding.severity == severity
    assert severity == "error" or parse_warnings(finding.message) == (finding,)


@pytest.mark.parametrize(
    ("scores", "severity"),
    [((0.23, 0.17, 0.2), "info"), ((0.27, 0.19, 0.31), "review"), ((0.16, 0.14, 0.16), "review")],
)
def test_weak_alignment_needs_review_unless_it_has_a_clear_peak(scores, severity):
    alignment = Alignment(np.eye(4), *scores)
    findings = gates.check_alignment(Role.T2, Role.T1C, alignment, prepared=True)
    assert [finding.severity for finding in findings] == [severity]


def test_stored_warnings_parse_to_gate_findings():
    thick = Volume(
        np.random.default_rng(0).random((20, 20, 20)), Grid.from_steps((20,) * 3, AXIAL_LPS * 5, np.zeros(3))
    )
    findings = [
        *gates.check_images({Role.T1C: thick}),
        *gates.check_brain_truncation(Volume(np.ones(GRID.shape, bool), GRID), Role.T1C),
        *gates.check_coverage(Role.FLAIR, 0.93),
        *gates.check_volumes({Label.CE: 0.4}),
        *check_cube(4, covered_slices=30),
        *check_cube(20, brain_slices=30),
    ]
    assert len(findings) == 6
    assert list(parse_warnings(*(finding.message for finding in findings))) == findings
    assert get_outcomes(parse_warnings("The model x is new.")) == [("model_limitation", "info")]
