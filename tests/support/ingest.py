"""Copies, rejection notes and database checks for the tests of intake."""

import copy
from collections import Counter
from datetime import timedelta

import highdicom
from pydicom.sr.coding import Code
from sqlalchemy import func, select

from db.tables import Instance
from node.admin.retention import apply_retention
from node.outputs.uids import generate_uid

NOTE_TITLES = {
    "113000": "Of Interest",
    "113001": "Rejected for Quality Reasons",
    "113037": "Rejected for Patient Safety Reasons",
    "113038": "Incorrect Modality Worklist Entry",
    "113039": "Data Retention Policy Expired",
}


def copy_with_tags(images, **tags):
    images = copy.deepcopy(images)
    for image in images:
        image.update(tags)
    return images


def create_rejection_note(objects, code="113037"):
    """Return a Key Object Selection with the title `code`, written by highdicom."""
    content = highdicom.ko.KeyObjectSelection(Code(code, "DCM", NOTE_TITLES[code]), objects)
    return highdicom.ko.KeyObjectSelectionDocument(objects, content, generate_uid(), 900, generate_uid(), 1)


def get_states(exams):
    return [exam["state"] for exam in exams]


def count_rows(node, table):
    with node.site.database.begin_read() as session:
        return session.scalar(select(func.count()).select_from(table))


def count_instance_states(node):
    """Return the number of instances in each state, after checking that rows and files agree."""
    with node.site.database.begin_read() as session:
        rows = session.scalars(select(Instance)).all()
    assert {row.sha256 for row in rows} == {path.stem for path in node.site.storage.root.glob("images/*/*")}
    return Counter(row.state.value for row in rows)


def age_instances(node, days):
    """Move the start of every retention period back by `days`, and apply retention."""
    with node.site.database.begin_write() as session:
        for instance in session.scalars(select(Instance)):
            instance.received_at -= timedelta(days=days)
    apply_retention(node.site)
