import ast

import pytest

from db.states import ExamState
from db.tables import Exam, Patient
from node.records import state_machine
from node.records.state_machine import TRANSITIONS, InvalidTransitionError
from pipelines.quality.findings import FindingCode
from tests.support.environment import ROOT


def create_exam(state):
    return Exam(id=1, state=state, interruption_count=0, patient=Patient())


def list_state_assignments(path):
    """Return the lines of `path` that assign the `state` of an exam, or an ExamState to any `state`."""
    lines = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Assign):
            targets = [ast.unparse(part) for target in node.targets for part in ast.walk(target)]
            states = [target for target in targets if target.endswith(".state")]
            if any("exam.state" in target for target in states) or (states and "ExamState." in ast.unparse(node.value)):
                lines.append(node.lineno)
        elif isinstance(node, ast.keyword) and node.arg == "state" and "ExamState." in ast.unparse(node.value):
            lines.append(node.lineno)
    return lines


@pytest.mark.slow
def test_exam_state_is_assigned_in_one_statement():
    paths = [path for package in ("node", "db") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in paths for _ in list_state_assignments(path)] == ["state_machine.py"]


def test_transitions_reach_every_state():
    assert {transition.target for transition in TRANSITIONS.values()} == set(ExamState)


@pytest.mark.parametrize("state", [ExamState.HELD, ExamState.FAILED, ExamState.RECEIVING, ExamState.DELIVERED])
@pytest.mark.parametrize("apply_event", [state_machine.mark_processing, state_machine.mark_processed])
def test_unvalidated_exam_cannot_be_processed(state, apply_event):
    with pytest.raises(InvalidTransitionError, match=f"exam 1 in state {state}"):
        apply_event(exam := create_exam(state))
    assert exam.state is state


def test_held_exam_keeps_result_withdrawn_until_processed_again():
    state_machine.hold_exam(exam := create_exam(ExamState.RECEIVING), "No FLAIR.", FindingCode.MISSING_SEQUENCE)
    assert (exam.state, exam.reason, exam.hold_code) == ("held", "No FLAIR.", "missing_sequence")
    steps = []
    for apply_event in (
        state_machine.schedule_recheck,
        state_machine.mark_queued,
        state_machine.mark_processing,
        state_machine.mark_processed,
    ):
        apply_event(exam)
        steps.append((exam.state, exam.result_is_withdrawn))
    assert steps == [("receiving", True), ("queued", True), ("processing", True), ("ready", False)]


def test_record_interruption_fails_exam_at_third_and_changes_revision_each_time():
    exam, revisions = create_exam(ExamState.PROCESSING), {}
    for _ in range(3):
        state_machine.record_interruption(exam, "Timeout.")
        revisions[exam.revision] = exam.state
    assert list(revisions.values()) == ["receiving", "receiving", "failed"]
