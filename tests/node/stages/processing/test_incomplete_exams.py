"""Segmentation of exams that lack a sequence: eligibility, model selection and findings."""

import copy

import pytest

from node.outputs.uids import generate_uid
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.quality.policy import QualityError
from pipelines.vocabulary import SEQUENCES, Role
from tests.support.images import CE_VOXELS, create_visit, flatten_series
from tests.support.peers import HOLD_INCOMPLETE


def select_images(series_by_role, *roles):
    return flatten_series({role: series_by_role[role] for role in roles})


def get_findings(node, code):
    return [finding for finding in node.get_volume_fields("findings")[0] if finding["code"] == code]


def set_attributes(images, **attributes):
    for image in images:
        image.update(attributes)


def test_incomplete_exam_of_replaced_weights_is_rerun_before_it_is_compared(two_model_node):
    node = two_model_node
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), roles=(Role.T1C, Role.FLAIR)))
    node.weights = "1"
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2)))
    assert node.models == ["compact", "large", "compact"]
    assert node.get_volume_fields("ce_from_previous_percent") == [None, 0]


def test_compact_model_processes_incomplete_exam_and_main_model_reruns_it(two_model_node, pacs):
    node, series_by_role = two_model_node, create_visit()
    pacs.start()
    node.run_until_idle(select_images(series_by_role, Role.T1C, Role.FLAIR))
    node.attempt_deliveries()
    (finding,) = get_findings(node, "missing_sequence")
    assert finding["severity"] == "info"
    assert "lacks T1 and T2," in finding["message"]
    assert "lacks T1 and T2" in pacs.stored[1].to_json()

    node.run_until_idle(select_images(series_by_role, Role.T1, Role.T2))
    node.attempt_deliveries()
    assert (node.models, get_findings(node, "missing_sequence")) == (["compact", "large"], [])
    assert [dataset.Modality for dataset in pacs.stored] == ["SEG", "SR"] * 2


def test_report_of_incomplete_exam_waits_for_missing_sequence(make_node, pacs):
    node, series_by_role = make_node(listener="quiet_seconds = 0\nincomplete_seconds = 600"), create_visit()
    (exam,) = node.run_until_idle(select_images(series_by_role, Role.T1, Role.T1C, Role.T2))
    assert (exam["state"], exam["deliveries"]) == ("ready", [])
    assert exam["ce_ml"] == pytest.approx(CE_VOXELS * 0.00135, abs=5e-4)
    (exam,) = node.run_until_idle(series_by_role[Role.FLAIR])
    assert [delivery["kind"] for delivery in exam["deliveries"]] == ["seg", "sr"]


def test_incomplete_exam_is_held_when_configured(make_node):
    (exam,) = make_node(rest=HOLD_INCOMPLETE).run_until_idle(
        select_images(create_visit(), Role.T1, Role.T1C, Role.FLAIR)
    )
    assert exam["state"] == "held"
    assert "lacks T2" in exam["reason"]


def test_sequence_with_gap_holds_exam_although_other_sequences_suffice(node):
    series_by_role = create_visit()
    del series_by_role[Role.T2][3]
    (exam,) = node.run_until_idle(flatten_series(series_by_role))
    assert exam["state"] == "held"
    assert "The T2" in exam["reason"]


@pytest.mark.parametrize("fault", ["wrong timings", "two volumes"])
def test_unidentified_sequence_needs_review(node, fault):
    series_by_role = create_visit()
    if fault == "wrong timings":
        set_attributes(series_by_role[Role.FLAIR], InversionTime=200)
    else:
        repeat = copy.deepcopy(series_by_role[Role.FLAIR])
        for image in repeat:
            image.update({"SOPInstanceUID": generate_uid(), "AcquisitionNumber": 2, "TemporalPositionIdentifier": 2})
        series_by_role[Role.FLAIR] += repeat
    node.run_until_idle(flatten_series(series_by_role))
    (finding,) = get_findings(node, "missing_sequence")
    assert node.get_volume_fields("needs_review") == [True]
    assert "could be the FLAIR" in finding["message"]


@pytest.mark.parametrize(
    ("t1_agent", "flair_agent", "expected_state"), [("", "", "held"), ("Gd", "Gd", "held"), ("Gd", "", "ready")]
)
def test_single_t1_is_t1gd_only_if_contrast_is_known(node, t1_agent, flair_agent, expected_state):
    series_by_role = create_visit()
    set_attributes(series_by_role[Role.T1], ContrastBolusAgent=t1_agent)
    set_attributes(series_by_role[Role.FLAIR], ContrastBolusAgent=flair_agent)
    (exam,) = node.run_until_idle(select_images(series_by_role, Role.T1, Role.FLAIR))
    assert exam["state"] == expected_state


def test_late_unidentified_sequence_needs_review(node):
    series_by_role = create_visit()
    set_attributes(series_by_role[Role.FLAIR], InversionTime=200)
    node.run_until_idle(select_images(series_by_role, Role.T1, Role.T1C, Role.T2))
    assert node.get_volume_fields("needs_review") == [False]
    node.run_until_idle(series_by_role[Role.FLAIR])
    assert node.get_volume_fields("needs_review") == [True]


@pytest.mark.parametrize(
    ("roles", "incomplete_seconds", "expected_state"),
    [(SEQUENCES[:3], 600, "receiving"), (SEQUENCES[:3], 0, "held"), (SEQUENCES, 600, "held")],
)
def test_quality_error_holds_incomplete_exam_only_after_timeout(make_node, roles, incomplete_seconds, expected_state):
    """Two T1 series without contrast can be classified as T1 and T1Gd while the actual T1Gd is still being acquired."""

    def raise_contrast_error():
        raise QualityError(QualityFinding(FindingCode.CONTRAST_UNCONFIRMED, Severity.ERROR, "No contrast."))

    node = make_node(listener=f"quiet_seconds = 0\nincomplete_seconds = {incomplete_seconds}")
    node.during_job = raise_contrast_error
    (exam,) = node.run_until_idle(select_images(create_visit(), *roles))
    assert (exam["state"], exam["reason"]) == (expected_state, "No contrast.")
    assert bool(exam["deliveries"]) == (expected_state == "held")
